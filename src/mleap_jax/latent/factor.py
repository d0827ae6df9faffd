"""LDLᵀ of a sparse Hessian, with its determinant and the inverse's entries on its pattern."""

import numpy as np
import scipy

from ..common import Floats, Mask
from .ordering import Front, Ordering, Round

# Of its diagonal entry: a smaller pivot is what rounding leaves of zero.
_LEAST_PIVOT = 100 * np.finfo(float).eps
_INVOLVED = 1e-3  # of the largest component of a direction with no positive curvature


class Factor:
    """Curvature that is not positive is replaced by some that is, and its entries are marked."""

    def __init__(self, ordering: Ordering, values: Floats) -> None:
        self._ordering, size = ordering, ordering.size
        self.pivots = np.empty(size)
        self.flat: Mask = np.zeros(size, bool)
        self.falling: Mask = np.zeros(size, bool)
        self._ratios: list[Floats] = []
        self._diagonal = diagonal = np.where(values[:size] == 0, 1, np.abs(values[:size]))
        values = np.append(values, np.zeros(ordering.length - len(values)))
        for each in ordering.rounds:
            self._eliminate(each, values, diagonal[each.pivots])
        self._root = np.empty((0, 0))
        if len(ordering.core.entries):
            self._factor_core(values, diagonal[ordering.core.entries])

    @property
    def definite(self) -> bool:
        return not (self.flat.any() or self.falling.any())

    @property
    def cancellation(self) -> Floats:
        """The factor by which rounding grows in each pivot, as beside a correlation of 1."""
        return self._diagonal / self.pivots

    def _eliminate(self, each: Round, values: Floats, diagonal: Floats) -> None:
        pivots, linked, fill = values[each.pivots], values[each.slots], each.fill
        self.flat[each.pivots] = flat = ~(np.abs(pivots) > _LEAST_PIVOT * diagonal)
        self.falling[each.pivots] = (pivots < 0) & ~flat
        self.pivots[each.pivots] = pivots = np.where(flat, diagonal, np.abs(pivots))
        self._ratios.append(ratios := linked / pivots[each.owners])
        if isinstance(fill, Front):
            scaled = _spread(each, fill, linked) / np.sqrt(pivots)[:, None]
            values[fill.slots] -= scaled.T @ scaled
        else:
            np.subtract.at(values, each.ends, ratios * linked)
            np.subtract.at(values, fill.slots, ratios[fill.first] * linked[fill.second])

    def _factor_core(self, values: Floats, diagonal: Floats) -> None:
        """LAPACK reads by columns, so to it the lower triangle is the upper."""
        core = self._ordering.core

        def matrix() -> Floats:
            lower = np.zeros(len(diagonal) ** 2)
            lower[core.places] = values[core.slots]
            return lower.reshape(len(diagonal), -1).T

        root, failed = scipy.linalg.lapack.dpotrf(matrix(), overwrite_a=True, clean=False)
        if failed or not (root.diagonal() ** 2 > _LEAST_PIVOT * diagonal).all():
            unit = np.sqrt(diagonal)
            scaled = np.nan_to_num(matrix() / unit / unit[:, None], posinf=0, neginf=0)
            curvature, axes = np.linalg.eigh(scaled, "U")
            flat = np.abs(curvature) <= _LEAST_PIVOT * len(unit)
            for marks, bad in ((self.flat, flat), (self.falling, (curvature < 0) & ~flat)):
                share = np.abs(axes[:, bad]) / np.abs(axes[:, bad]).max(axis=0)
                marks[core.entries] = (share > _INVOLVED).any(axis=1)
            rows = axes.T * np.sqrt(np.where(flat, 1, np.abs(curvature)))[:, None] * unit
            root = np.linalg.qr(rows, "r")
        self._root, self.pivots[core.entries] = root, root.diagonal() ** 2

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ `right`."""
        x, core = np.array(right), self._ordering.core.entries
        steps = list(zip(self._ordering.rounds, self._ratios))
        for each, ratios in steps:
            np.subtract.at(x, each.ends, ratios * x[each.pivots][each.owners])
        if len(core):
            x[core] = scipy.linalg.lapack.dpotrs(self._root, x[core])[0]
        for each, ratios in reversed(steps):
            later = np.bincount(each.owners, ratios * x[each.ends], len(each.pivots))
            x[each.pivots] = x[each.pivots] / self.pivots[each.pivots] - later
        return x

    def inverse(self) -> Floats:
        """H⁻¹ in every slot, by Takahashi's recurrence."""
        inverse, core = np.zeros(self._ordering.length), self._ordering.core
        if len(core.entries):
            inverse[core.slots] = scipy.linalg.lapack.dpotri(self._root)[0].T.ravel()[core.places]
        for each, ratios in zip(self._ordering.rounds[::-1], self._ratios[::-1]):
            if isinstance(fill := each.fill, Front):
                sums = (_spread(each, fill, ratios) @ inverse[fill.slots])[each.owners, fill.places]
            else:
                sums, between = ratios * inverse[each.ends], inverse[fill.slots]
                np.add.at(sums, fill.first, between * ratios[fill.second])
                np.add.at(sums, fill.second, between * ratios[fill.first])
            inverse[each.slots] = -sums
            later = np.bincount(each.owners, ratios * sums, len(each.pivots))
            inverse[each.pivots] = 1 / self.pivots[each.pivots] + later
        return inverse


def _spread(each: Round, front: Front, by_link: Floats) -> Floats:
    """As a matrix of pivots by neighbours."""
    matrix = np.zeros((len(each.pivots), len(front.slots)))
    matrix[each.owners, front.places] = by_link
    return matrix
