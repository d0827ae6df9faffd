"""A loss with kinks near one point: a quadratic, plus |a| for each kink that is a valley.

A ridge never holds a minimum, so it keeps its present side. An L1 prior's terms are more valleys.
"""

from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from ..matrices import Matrix, gram, row_norms, scaled, singular_axes, stacked
from ..objective import scaling
from ..objective.active_set import l1_of
from ..objective.generic import TINY, generic
from ..objective.piecewise import Linearised, Piecewise
from .absolute import FLAT, NOT_ZERO, Normals, Quadratic

_ROUNDING = 30  # epsilons, in a kink's argument beside the terms that make it up
_NO_DIRECTION = 1e3  # epsilons of the largest singular value or eigenvalue
_CANCELLED = 1e-9  # of the weights that meet on one kink


class _Distinct(NamedTuple):
    """Rows with one covariate share a broken stick's kink, and only their sum is a valley or not.

    So each kink is a multiple of one of some `leaders`, which has the weight of them all.
    """

    leaders: Indices
    weights: Floats  # 0 for one that no parameter moves
    sides: Floats  # the sign of each leader's argument, or 0 if that is rounding error
    errors: Floats
    resolution: Floats  # the error in each coordinate of x that would account for those
    leader: Indices  # for each kink, a place among them
    orientation: Floats  # and the sign of its multiple

    @classmethod
    def of(cls, kinks: Linearised, x: Floats, epsilon: float) -> "_Distinct":
        arguments, weights, slopes = kinks
        unit = scaling.units_of(row_norms(slopes.T) ** 2)
        lengths = row_norms(slopes, unit)
        # Zeros are evaluated a tiny way off zero.
        rounded = _ROUNDING * np.linalg.norm((epsilon * np.abs(x) + TINY) / unit)
        errors = lengths * rounded + _ROUNDING * epsilon * np.abs(arguments)
        arguments = arguments * (np.abs(arguments) > errors)
        weights = weights * (lengths != 0)
        if not (weights < 0).any():
            every = np.arange(len(weights))
            return cls(
                every,
                weights,
                np.sign(arguments),
                errors,
                rounded * unit,
                every,
                np.ones(len(every)),
            )
        size, shape = (slopes @ (unit * generic(len(x)) ** power) for power in (1, -np.e))
        size = np.where(size == 0, 1, size)
        keys = (arguments / size + 1j * (shape / size)).astype(np.complex64)
        _, leaders, leader = np.unique(keys, return_index=True, return_inverse=True)
        ratio = size / size[leaders][leader]
        net, total = (np.bincount(leader, each * abs(ratio)) for each in (weights, abs(weights)))
        net = net * (np.abs(net) > _CANCELLED * total)
        sides = np.sign(arguments[leaders])
        return cls(
            leaders,
            net.astype(float),
            sides,
            errors[leaders],
            rounded * unit,
            leader,
            np.sign(ratio),
        )

    def by_kink(self, signs: np.ndarray) -> Floats:
        return signs[self.leader] * self.orientation


class Signs(NamedTuple):
    """One between ±1 is the multiplier of a kink that holds x."""

    of_kinks: Floats
    of_l1: Floats  # for each coordinate


class LocalModel:
    """Its `offsets` and `slopes` are the likelihood's valleys, and then the prior's.

    `by_valley` stands for signs in that order, and `guess` is those that were given.
    """

    def __init__(self, piecewise: Piecewise, x: Floats, signs: Signs | None = None) -> None:
        kinks = piecewise.linearised(x)
        self.x = x
        self._epsilon = piecewise.objective.epsilon
        signs = signs or Signs(np.ones(len(kinks.weights)), np.ones(len(x)))
        self._distinct = distinct = _Distinct.of(kinks, x, self._epsilon)
        before = signs.of_kinks[distinct.leaders]
        is_valley = distinct.weights > 0
        held = (np.abs(before) < 1) & is_valley
        touching = distinct.sides == 0
        # What lies on a kink stays as it was, unless it was held by what is a valley no longer.
        stays = np.where(held | (np.abs(before) == 1), before, 1)
        self._sides = np.where(touching, stays, distinct.sides)
        self.touching: Mask = distinct.by_kink(touching & (distinct.weights != 0)) != 0
        self.on_ridges: Mask = distinct.by_kink(touching & (distinct.weights < 0)) != 0

        guess = np.where(held, before, self._sides)
        self.here = piecewise.lagrangian(distinct.by_kink(guess)).hessian(x)
        if not np.array_equal(guess, self._sides):  # the multipliers are for the curvature alone
            true = piecewise.lagrangian(distinct.by_kink(self._sides)).gradient(x)
            self.here = true._replace(hessian=self.here.hessian)

        l1 = l1_of(self.here)
        self._valleys = np.flatnonzero(is_valley)
        self._l1 = np.flatnonzero(l1 > 0)
        self._rows = distinct.leaders[is_valley]
        self._weights = distinct.weights[is_valley]
        self._l1_signs = np.where(np.abs(x) <= distinct.resolution, signs.of_l1, np.sign(x))
        self.guess = np.append(guess[is_valley], self._l1_signs[self._l1])
        self.offsets = np.append(self._offsets(kinks), (l1 * x)[self._l1])
        every = np.array_equal(self._rows, np.arange(len(kinks.weights)))
        self.slopes = scaled(kinks.slopes if every else kinks.slopes[self._rows], self._weights)
        del kinks  # whose slopes are as large as the data
        gradient = self.here.gradient - self._sides[is_valley] @ self.slopes
        if len(self._l1):
            self.slopes = stacked([self.slopes, scipy.sparse.diags_array(l1).tocsr()[self._l1]])
        errors = np.append(
            distinct.errors[is_valley] * self._weights, (l1 * distinct.resolution)[self._l1]
        )
        parts = self.here.hessian, gradient, errors, distinct.weights
        self.finite = all(np.isfinite(part).all() for part in parts)
        if self.finite:
            self._whiten(gradient, errors)

    def _offsets(self, kinks: Linearised) -> Floats:
        return kinks.arguments[self._rows] * self._weights

    def _whiten(self, gradient: Floats, errors: Floats) -> None:
        """Find a `basis` in which valleys and curvature together are alike in every direction."""
        hessian = self.here.hessian
        least = _NO_DIRECTION * self._epsilon
        spread = (np.abs(self.offsets) + errors).mean() if len(errors) else 1.0
        square = gram(self.slopes) / spread
        unit = np.nan_to_num((square.diagonal() + np.abs(hessian.diagonal())) ** -0.5, posinf=1.0)
        curvature, axes = np.linalg.eigh(hessian * unit * unit[:, None])
        root = (axes * np.sqrt(abs(curvature) * (abs(curvature) > least * abs(curvature).max()))).T
        parts = (self.slopes, root / unit * spread**0.5)
        square = square * unit * unit[:, None]
        values, axes = singular_axes(*parts, unit=unit / spread**0.5, square=square + gram(root))
        null = values <= least * values.max()
        slopes: Matrix
        if isinstance(self.slopes, np.ndarray):
            turn = axes / np.where(null, 1, values)
            slopes = self.slopes @ (unit[:, None] * turn * ~null)
        else:  # turning them would fill them in
            turn = np.eye(len(unit))
            slopes = self.slopes @ scipy.sparse.diags_array(unit)
        self.basis = unit[:, None] * turn
        self.unit = unit
        # Directions that the loss knows nothing of are given curvature, so that they stay put.
        idle = gram(axes[:, null].T @ turn)
        self._exact = self.basis.T @ hessian @ self.basis + idle
        convex = gram(root @ turn) + idle
        lengths = row_norms(slopes) + NOT_ZERO
        self._convex = Quadratic(
            gradient @ self.basis, convex, self.offsets, slopes, lengths, errors
        )

    def problem(self, damping: float, convex: bool) -> Quadratic:
        """If it is to be `convex`, negative curvature counts as positive."""
        hessian = self._convex.hessian if convex else self._exact
        return self._convex._replace(hessian=hessian + damping * np.eye(len(hessian)))

    def signs(self, by_valley: Floats) -> Signs:
        sides = self._sides.copy()
        of_l1 = self._l1_signs.copy()
        sides[self._valleys], of_l1[self._l1] = np.split(by_valley, [len(self._valleys)])
        return Signs(self._distinct.by_kink(sides), of_l1)

    def moved(self, step: Floats, by_valley: Floats) -> Floats:
        """x after a step, with exact zeros where the L1 terms hold it."""
        x = self.x + self.basis @ step
        held = np.abs(by_valley[len(self._valleys) :]) < 1
        x[self._l1[held | (np.abs(x) <= self._distinct.resolution)[self._l1]]] = 0
        return x

    def correction(self, there: Linearised, by_valley: Floats) -> Floats:
        """The step from `there` back on to the kinks, which curve away from their tangents."""
        held = np.abs(by_valley) < 1
        misses = np.pad(self._offsets(there), (0, len(self._l1)))
        return -Normals(self._convex.among(held)).move(misses[held])

    def error(self, by_valley: Floats) -> float:
        """What rounding in the kinks that hold x can add to the loss."""
        return float(self._convex.errors[np.abs(by_valley) < 1].sum())

    def holding(self, by_valley: Floats) -> Mask:
        """The likelihood's valleys that hold x."""
        return (np.abs(by_valley) < 1) & (np.arange(len(by_valley)) < len(self._valleys))

    def pins(self, by_valley: Floats) -> tuple[Floats, Floats]:
        """The directions along which only other kinks could stop x, as columns, after the normals.

        Those are rows about one over a standard error long, which would hold x in such directions
        and on the likelihood's kinks.
        """
        across = Normals(self._convex.among(self.holding(by_valley))).across
        along = Normals(self._convex.among(np.abs(by_valley) < 1)).along
        curvature, axes = np.linalg.eigh(along.T @ self._exact @ along)
        level = along @ axes[:, np.abs(curvature) <= FLAT]
        normals = np.linalg.solve((self.basis / self.unit[:, None]).T, np.hstack([across, level]))
        return normals.T / self.unit, self.basis @ level

    @property
    def is_rounding_error(self) -> bool:
        """Whether that is all that the likelihood's valleys add to the loss."""
        own = slice(len(self._valleys))
        return bool(own.stop > 0 and np.abs(self.offsets[own]).sum() <= self._convex.errors.sum())
