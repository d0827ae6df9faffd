"""The Lagrangian and the atoms at one point: their signs, weights and slopes, and which are met."""

from typing import NamedTuple

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..matrices import Matrix, is_finite, row_norms
from ..objective import matrices
from ..objective.atoms import Atoms
from .convex.problem import inner, sizes
from .duplicates import Duplicates

_ROUNDING = 30  # epsilons, in an argument beside the terms that make it up


class Multipliers(NamedTuple):
    """For every number of every atom."""

    signs: Floats  # as the Lagrangian takes them
    held: Mask
    gap: float = 0.0  # that of the minimum that they came from


class Expansion:
    """An atom that is met keeps the multiplier that it had `before`."""

    def __init__(self, atoms: Atoms, x: Floats, before: Multipliers | None = None) -> None:
        self.atoms = atoms
        self.x = x
        self.arguments = atoms.arguments(x)
        kinds = atoms.kinds
        self._before = before or Multipliers(np.zeros(len(kinds)), kinds == Kind.EQUAL)
        self._is_warm = before is not None
        self._expand(self._present_signs())
        revised = self._revised_signs()
        if not np.array_equal(revised, self.signs):
            self._expand(revised)

    def _present_signs(self) -> Floats:
        """Those of the arguments; and where an atom is met, the multipliers that it had."""
        kinds = self.atoms.kinds
        owners = self.atoms.owners
        signs, held, gap = self._before
        lengths = sizes(self.arguments, kinds, owners)
        directions = np.where(kinds == Kind.ABS, np.sign(self.arguments), self.arguments / lengths)
        # The direction of a norm that is within a gap of zero is less certain than its multiplier.
        is_kept = held | (lengths == 0) | (self.atoms.are_equalities & (not self._is_warm))
        if gap:
            is_kept |= (kinds == Kind.NORM) & (
                lengths - inner(self.arguments, signs, kinds, owners) <= gap
            )
        found = np.where(is_kept, signs, directions * (kinds <= Kind.NORM))
        contends = kinds == Kind.MAX
        if contends.any():
            own = owners[contends]
            shares = found[contends]
            shares += (np.bincount(own, shares)[own] <= 0) & (self.arguments[contends] == 0)
            found[contends] = shares / np.bincount(own, shares)[own]
        return np.nan_to_num(found)

    def _revised_signs(self) -> Floats:
        """A ridge must be on one side, and the root of a rounding error need not be real."""
        if not self._has_finite_slopes:
            return np.where(self.is_met & (self.atoms.kinds <= Kind.NORM), 0, self.signs)
        leader, orientation = self._duplicates[1:]
        is_undecided = self.on_ridges & (np.abs(self.signs[leader]) != 1)
        return np.where(is_undecided, orientation, self.signs)

    def _expand(self, signs: Floats) -> None:
        atoms = self.atoms
        x = self.x
        kinds = atoms.kinds
        self.signs = signs
        self.lagrangian = atoms.lagrangian(signs)
        self.here, self._hessian = matrices.expansion(self.lagrangian, x)
        weights = atoms.weights(self.lagrangian, x)
        slopes = atoms.slopes(self.lagrangian, x)
        is_real = np.isfinite(self.arguments) & (weights != 0)
        # An edge that is passed at a finite loss is not in force.
        is_real &= ~(atoms.are_edges & (self.arguments > 0) & ~self._before.held)
        self.slopes = slopes = _without(slopes, ~is_real)
        self.in_force = is_real
        self._weights = np.where(is_real, weights, 0)

        own = np.where(is_real, np.abs(self.arguments) + atoms.constants, 0)
        own *= _ROUNDING * atoms.objective.epsilon
        self.errors = self.rounding(slopes, x) + own
        lengths, allowed = (
            sizes(each, kinds, atoms.owners) for each in (self.arguments, self.errors)
        )
        self.is_met: Mask = is_real & ((lengths <= allowed) | self._before.held)
        self._has_finite_slopes = (
            np.isfinite(self.here.value + self.here.gradient.sum() + self.errors.sum())
            and not np.isnan(self._weights).any()
            and (self._hessian is None or is_finite(self._hessian))
        )
        self._lengths = row_norms(slopes)
        is_moved = sizes(self._lengths, kinds, atoms.owners) > 0
        given = np.where(self.is_met, 0, self.arguments), self._weights * is_moved, slopes
        is_simple = (kinds == Kind.ABS) & is_real & np.isfinite(self._weights)
        self._duplicates = Duplicates.of(*given, is_simple)
        is_ridge = (self._duplicates.weights < 0) & (kinds == Kind.ABS)
        self.on_ridges: Mask = (is_ridge & self.is_met)[self._duplicates.leader]

    def rounding(self, slopes: Matrix, x: Floats) -> Floats:
        """What that of `x` does to arguments with these slopes."""
        objective = self.atoms.objective
        extent = np.pad(np.abs(x) + objective.logarithmic, (0, slopes.shape[1] - len(x)))
        return _ROUNDING * objective.epsilon * row_norms(slopes, extent)

    @property
    def has_cusps(self) -> bool:
        """Whether x is on a ridge of a norm or a maximum, which has too many sides to try."""
        kinds = self.atoms.kinds
        is_met = self.is_met & (self._weights < 0)
        ties = np.bincount(self.atoms.owners[is_met & (kinds == Kind.MAX)])
        return bool((is_met & (kinds == Kind.NORM)).any() or (ties > 1).any())

    @property
    def weights(self) -> Floats:
        return self._duplicates.weights


def _without(slopes: Matrix, rows: Mask) -> Matrix:
    """With zeros in these rows, whatever they held."""
    if isinstance(slopes, np.ndarray):
        slopes[rows] = 0
    elif rows.any():
        slopes.data[rows.repeat(np.diff(slopes.indptr))] = 0
        slopes.eliminate_zeros()
    return slopes
