"""A loss with atoms near one point: a quadratic, plus each atom with its argument made linear.

A ridge never holds a minimum, so it keeps its present side. The quadratic is the Lagrangian's, so
it has the curvature of a concave penalty and of the constraints.
"""

from functools import cached_property

import numpy as np
import scipy

from ..atoms.sites import Kind
from ..common import Floats, Indices, Mask
from ..linalg.matrix_free import MatrixFree
from ..linalg.symmetric import convexified, rescaled
from ..matrices import Matrix, dense, in_units, is_finite, row_norms, scaled, with_diagonal
from ..objective import matrices, rounding, scaling
from ..objective.atoms import Atoms
from ..plan import MATRIX_LIMIT
from . import newton, working_set
from .convex.problem import ROUNDING, Minimum, Problem, Rows
from .expansion import Expansion, Multipliers


class LocalModel(Expansion):
    """Its problem is in the `columns` of x and the maxima that may move, each in its own `unit`."""

    def __init__(
        self, atoms: Atoms, x: Floats, before: Multipliers | None = None, free: Mask | None = None
    ) -> None:
        super().__init__(atoms, x, before)
        self._free = np.ones(len(x), bool) if free is None else free

    @property
    def is_free(self) -> Mask:
        return np.pad(self._free, (0, self.slopes.shape[1] - len(self.x)), constant_values=True)

    @cached_property
    def is_finite(self) -> bool:
        if not self._has_finite_slopes:
            return False
        return is_finite(self._exact.hessian) and is_finite(self._exact.rows.lengths)

    @cached_property
    def _modelled(self) -> tuple[Indices, Rows, Floats]:
        """The numbers of the valleys and constraints, their rows, and the weight of each row."""
        atoms = self.atoms
        weights = self._duplicates.weights
        numbers = np.flatnonzero((weights > 0) | ((atoms.kinds >= Kind.AT_MOST) & (weights != 0)))
        weights = weights[numbers]
        kinds = atoms.kinds[numbers]
        kinds[kinds == Kind.MAX] = Kind.AT_MOST
        kinds[np.isinf(weights)] = Kind.EQUAL  # as at the cusp of √|b|
        factors = np.where(kinds <= Kind.NORM, weights, 1)
        slopes = self.slopes if len(numbers) == len(atoms.kinds) else self.slopes[numbers]
        slopes = slopes if (factors == 1).all() else scaled(slopes, factors)
        given = (
            kinds,
            atoms.owners[numbers],
            self._lengths[numbers] * factors,
            self.errors[numbers] * factors,
        )
        return numbers, Rows(self.arguments[numbers] * factors, slopes, *given), weights / factors

    @cached_property
    def _multipliers(self) -> Floats:
        numbers, _, weights = self._modelled
        signs = self.signs[numbers]
        return np.where(signs == 0, 0, signs * weights)

    @cached_property
    def gradient(self) -> Floats:
        """That of the smooth part."""
        numbers, rows, _ = self._modelled
        in_lagrangian = self._multipliers * (numbers < self.atoms.of_limits.start)
        gradient = -(in_lagrangian @ rows.slopes)
        gradient[: len(self.x)] += self.here.gradient
        return gradient

    @cached_property
    def _working_set(self) -> tuple[Indices, Indices]:
        """The columns that may move, and those that are next in line."""
        numbers, rows, _ = self._modelled
        free = self.is_free
        if self._hessian is not None:
            return np.flatnonzero(free), np.empty(0, int)
        is_zero = np.pad(self.x == 0, (0, len(free) - len(self.x)))
        is_met = self.is_met[numbers]
        is_off = (rows.kinds == Kind.ABS) & ~is_met
        pulls = np.where(is_off, np.sign(rows.offsets), self._multipliers)
        given = self.gradient, pulls, is_met, is_zero
        columns, likely = working_set.of_atoms(rows, *given)
        return columns[free[columns]], likely

    @property
    def columns(self) -> Indices:
        return self._working_set[0]

    @cached_property
    def _unscaled(self) -> tuple[Matrix, Rows, Indices]:
        """The Hessian and the rows in the working set, with the rows' places among all."""
        columns, likely = self._working_set
        own = columns[columns < len(self.x)]
        hessian = self._hessian
        if hessian is None and len(own) > self.atoms.largest_dense:
            hessian = scaling.matrix_free(self.lagrangian, self.x, own)
        elif hessian is None:
            hessian = matrices.among(self.lagrangian, self.x, own, likely)
        elif len(own) < len(self.x):
            hessian = hessian[own][:, own]
        rows = self._modelled[1]
        if len(columns) < len(self.gradient):
            slopes = rows.slopes[:, columns]
            rows = rows._replace(slopes=slopes, lengths=row_norms(slopes))
        is_moved = rows.sizes(rows.lengths) > 0
        hessian, slopes = _in_one_form(hessian, rows.among(is_moved).slopes)
        return hessian, rows.among(is_moved)._replace(slopes=slopes), np.flatnonzero(is_moved)

    @cached_property
    def unit(self) -> Floats:
        """In which curvature, and the kinks that stand for it, are about 1."""
        hessian, rows, _ = self._unscaled
        curvature = np.abs(hessian.diagonal())
        kinks = rows.are_kinks
        steepness = row_norms(rows.among(kinks).slopes.T) ** 2
        is_off = kinks & (np.abs(rows.offsets) > rows.errors)
        spread = np.abs(rows.offsets[is_off]).mean() if is_off.any() else 1.0
        curvature += steepness / spread * ((curvature == 0) | is_off.any())
        extent = np.pad(1 + np.abs(self.x), (0, len(self.gradient) - len(self.x)), "maximum")
        straight = np.abs(self.gradient / extent)[self.columns]
        unit = np.where(curvature > 0, curvature, straight) ** -0.5
        # A maximum moves as its contenders do, and so does what only a constraint reads.
        is_own = np.isfinite(unit) & (self.columns < len(self.x))
        if is_own.all():
            return unit
        lengths = row_norms(rows.slopes, np.where(is_own, unit, 0))
        relative = scaled(rows.slopes, np.where(lengths > 0, 1 / lengths, 0))
        borrowed = dense(abs(relative).max(axis=0)) if len(lengths) else 0 * unit
        return np.where(is_own, unit, np.where(borrowed > 0, 1 / borrowed, 1))

    @cached_property
    def _scales(self) -> Floats:
        """Constraints have no weight, so each is given a length of 1."""
        rows = self._unscaled[1]
        scales = np.ones(len(rows.kinds))
        scales[~rows.are_kinks] = 1 / row_norms(rows.slopes[~rows.are_kinks], self.unit)
        return scales

    @cached_property
    def _exact(self) -> Problem:
        hessian, rows, _ = self._unscaled
        unit = self.unit
        scales = self._scales
        slopes = in_units(rows.slopes, unit)
        slopes = slopes if rows.are_kinks.all() else scaled(slopes, scales)
        given = rows.kinds, rows.owners, row_norms(slopes), rows.errors * scales
        rows = Rows(rows.offsets * scales, slopes, *given)
        hessian = rescaled(hessian, unit)
        return Problem(self.gradient[self.columns] * unit, hessian, rows, self.lagrangian.sparsity)

    @cached_property
    def _convex(self) -> Matrix:
        return convexified(self._exact.hessian)

    def problem(self, damping: float, convex: bool) -> Problem:
        hessian = self._convex if convex else self._exact.hessian
        if damping:
            hessian = with_diagonal(hessian, damping * (self.columns < len(self.x)))
        return self._exact._replace(hessian=hessian)

    @property
    def guess(self) -> Minimum | None:
        """That the same atoms hold as do now. A start that is on them all is no guide."""
        places = self._unscaled[2]
        rows = self._exact.rows
        multipliers = self._multipliers[places] / self._scales
        numbers = self._modelled[0][places]
        held = (self._before.held if self._is_warm else self.is_met)[numbers]
        held |= (rows.kinds == Kind.EQUAL) | (rows.are_kinks & (rows.sizes(multipliers) == 0))
        in_doubt = held[~self.atoms.are_equalities[numbers]]
        has_nothing_to_go_by = not (in_doubt.any() or self._exact.hessian.diagonal().any())
        if ((len(in_doubt) and in_doubt.all()) or has_nothing_to_go_by) and not self._is_warm:
            return None
        return Minimum(np.zeros(len(self.columns)), multipliers, held, gap=self._before.gap)

    def multipliers(self, found: Minimum) -> Multipliers:
        """Atoms that are met hold too, unless they bound a flat direction."""
        numbers, _, weights = self._modelled
        places = self._unscaled[2]
        rows = self._exact.rows
        is_met = rows.sizes(rows.at(found.step)) <= rows.allowance(found.step)
        signs = self.signs.copy()
        signs[numbers[places]] = found.multipliers * self._scales / weights[places]
        held = np.zeros(len(signs), bool)
        held[numbers] = self.is_met[numbers]
        held[numbers[places]] = found.held | (is_met & (not found.cornered))
        _, leader, orientation = self._duplicates
        return Multipliers(signs[leader] * orientation, held[leader], found.gap)

    def move(self, step: Floats) -> Floats:
        """In x."""
        move = np.zeros(len(self.gradient))
        move[self.columns] = self.unit * step
        return move[: len(self.x)]

    @cached_property
    def units(self) -> Floats:
        """Those of all the columns, with a typical one outside the working set."""
        units = np.full(len(self.gradient), np.median(self.unit) if len(self.unit) else 1.0)
        units[self.columns] = self.unit
        return units

    def is_borne_out(self, x: Floats, multipliers: Multipliers) -> bool:
        """Whether the Lagrangian is stationary at its minimum `x`, as for an exact model."""
        atoms = self.atoms
        if (self._weights < 0).any() or atoms.objective.logarithmic.any() or atoms.are_knots.any():
            return False
        here = atoms.lagrangian(multipliers.signs).gradient(x)
        limits = atoms.limits
        pushes = limits.sides * multipliers.signs[atoms.of_limits]
        slope = here.gradient + np.bincount(limits.coordinates, pushes, len(x))
        distance = np.linalg.norm(slope * self.units[: len(x)] * self._free)
        return bool(distance <= ROUNDING * np.sqrt(here.magnitude) + np.sqrt(multipliers.gap))

    @property
    def least_gain(self) -> float:
        """One that rounding could account for, in the loss or in x itself."""
        epsilon = self.atoms.objective.epsilon
        resolution = rounding.resolution(self.x, 1 / self.units[: len(self.x)], epsilon)
        of_x = min(resolution, rounding.COARSEST_RESOLUTION) ** 2
        return float(newton.STALL_ROUNDING * epsilon * self.here.magnitude + of_x)

    def error(self, found: Minimum) -> float:
        """What rounding in the atoms that hold can add to the loss."""
        rows = self._exact.rows
        weights = np.where(rows.are_kinks, 1, np.abs(found.multipliers))
        errors = rows.errors * weights
        # One that is met exactly, and reads one coordinate alone, is never rounded again.
        exact = np.flatnonzero(found.held & (rows.offsets == 0) & (errors > 0))
        errors[exact] *= np.asarray((rows.slopes[exact] != 0).sum(axis=1)) > 1
        return float(errors[found.held].sum())


def _in_one_form(hessian: Matrix, slopes: Matrix) -> tuple[Matrix, Matrix]:
    """With the Hessian padded for the maxima. It is sparse only if the slopes are."""
    size = slopes.shape[1]
    is_dense = isinstance(slopes, np.ndarray) and size <= MATRIX_LIMIT
    added = size - hessian.shape[0]
    if isinstance(hessian, MatrixFree):
        padding = scipy.sparse.eye_array(hessian.shape[0], size)
        return hessian.congruent(padding) if added else hessian, scipy.sparse.csr_array(slopes)
    if is_dense or (isinstance(hessian, np.ndarray) and added <= len(hessian)):
        return np.pad(dense(hessian), (0, added)) if added else dense(hessian), slopes
    hessian = scipy.sparse.csr_array(hessian, copy=bool(added))
    hessian.resize(size, size)
    return hessian, scipy.sparse.csr_array(slopes)
