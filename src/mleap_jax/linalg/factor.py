"""LDLᵀ of a sparse symmetric matrix, with its determinant and its inverse on its pattern."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from .fronts import Front
from .ordering import Clique, Ordering, Round
from .pattern import NONE
from .threads import threads_for

_ROUNDINGS = 100  # epsilons of its diagonal entry: a smaller pivot is what rounding leaves of zero
_INVOLVED = 1e-3  # of the largest component of a direction with no positive curvature
_PROBES = 4  # random vectors, which give the lengths of the pivots' directions within a factor of 3
_FLOAT64 = float(np.finfo(float).eps)
LOG_ROOT_TWO_PI = float(np.log(2 * np.pi) / 2)


class _Panel(NamedTuple):
    """A front's columns of the Cholesky factor."""

    root: Floats  # lower triangular, in the pivots' rows
    below: Floats  # in the others'


class Factor:
    """Curvature that is not positive is replaced by some that is, and its entries are marked."""

    def __init__(self, ordering: Ordering, values: Floats, epsilon: float = _FLOAT64) -> None:
        """`values` are by slot, and have the relative error `epsilon`."""
        size = ordering.size
        self._ordering = ordering
        self._least = _ROUNDINGS * epsilon
        self._diagonal = np.where(values[:size] == 0, 1, np.abs(values[:size]))
        self.pivots = np.ones(size)
        self.flat: Mask = np.zeros(size, bool)
        self.falling: Mask = np.zeros(size, bool)
        self.replaced: Mask = np.zeros(size, bool)  # one entry for each such direction
        values = np.append(values, np.zeros(ordering.length - len(values)))
        self._ratios = [self._eliminate(each, values) for each in ordering.rounds]
        self._roots = np.sqrt(self.pivots)  # 1 in the fronts, whose panels hold their own
        with self._threads():
            self._panels = self._factor_fronts(values)

    def _threads(self) -> AbstractContextManager[None]:
        ordering = self._ordering
        return threads_for(ordering.widest_front) if len(ordering.fronts) > 1 else nullcontext()

    @property
    def definite(self) -> bool:
        return not self.replaced.any()

    @property
    def log_heights(self) -> Floats:
        """By entry. Their sum is the greatest log-density of the Normal with this precision."""
        return np.log(self.pivots) / 2 - LOG_ROOT_TWO_PI

    def within(self, white: Floats) -> Floats:
        """The part of a white vector, or of each row, that is `coloured` to some effect."""
        return white

    @property
    def cancellation(self) -> Floats:
        """The factor by which rounding grows in each pivot, as beside a correlation of 1."""
        return self._diagonal / self.pivots

    def inflation(self) -> Floats:
        """Roughly, that growth with what earlier pivots pass on: 1 over a Rayleigh quotient."""
        probes = np.random.default_rng(0).standard_normal((_PROBES, len(self.pivots)))
        whitened = self.whitened(probes * np.sqrt(self._diagonal))
        return np.maximum(np.mean(whitened**2, axis=0), self.cancellation)

    def largest_ratio(self, product: Callable[[Floats], Floats], steps: int) -> float:
        """Roughly, the largest eigenvalue of H⁻¹ times another matrix, by the power method."""
        white: Floats = np.random.default_rng(0).standard_normal(len(self.pivots))
        for _ in range(steps):
            white = self.whitened(product(self.coloured(white / (np.linalg.norm(white) or 1))))
        return float(np.linalg.norm(white)) or 1.0

    def _eliminate(self, each: Round, values: Floats) -> Floats:
        """The round's columns of L, by link."""
        diagonal = self._diagonal[each.pivots]
        pivots = values[each.pivots]
        flat = ~(np.abs(pivots) > self._least * diagonal)
        self.flat[each.pivots] = flat
        self.falling[each.pivots] = (pivots < 0) & ~flat
        self.replaced[each.pivots] = (pivots < 0) | flat
        pivots = np.where(flat, diagonal, np.abs(pivots))
        self.pivots[each.pivots] = pivots

        linked = values[each.slots]
        ratios = linked / pivots[each.owners]
        if isinstance(each.fill, Clique):
            scaled = _spread(each, each.fill, linked) / np.sqrt(pivots)[:, None]
            values[each.fill.slots] -= scaled.T @ scaled
        else:
            np.subtract.at(values, each.ends, ratios * linked)
            updates = ratios[each.fill.first] * linked[each.fill.second]
            np.subtract.at(values, each.fill.slots, updates)
        return ratios

    def _factor_fronts(self, values: Floats) -> list[_Panel]:
        """All by SciPy's BLAS. NumPy has its own, whose threads would compete with those."""
        fronts = self._ordering.fronts
        panels = []
        updates: list[list[tuple[Indices, Floats]]] = [[] for _ in fronts]
        for front, from_children in zip(fronts, updates):
            flat = np.zeros(front.width**2)
            flat[front.places] = values[front.slots]
            while from_children:
                positions, update = from_children.pop()
                np.add.at(flat, _square(positions, front.width), update.ravel("F"))
            matrix = flat.reshape(front.width, front.width, order="F")
            count = len(front.pivots)
            root = self._cholesky(matrix[:count, :count], front.pivots)
            below = matrix[count:, :count]
            if front.within_parent is not None:
                blas = scipy.linalg.blas
                below = blas.dtrsm(1.0, root, below, side=1, lower=1, trans_a=1)
                update = blas.dsyrk(-1.0, below, 1.0, matrix[count:, count:], lower=1)
                updates[front.parent].append((front.within_parent, update))
            panels.append(_Panel(root, below))
        return panels

    def _cholesky(self, matrix: Floats, entries: Indices) -> Floats:
        root, failed = scipy.linalg.lapack.dpotrf(matrix, lower=1)
        if failed or not (root.diagonal() ** 2 > self._least * self._diagonal[entries]).all():
            root = self._mended(matrix, entries)
        self.pivots[entries] = root.diagonal() ** 2
        return root

    def _mended(self, matrix: Floats, entries: Indices) -> Floats:
        """The Cholesky factor once each eigenvalue has been made positive."""
        unit = np.sqrt(self._diagonal[entries])
        scaled = np.nan_to_num(matrix / unit / unit[:, None], posinf=0, neginf=0)
        curvature, axes = scipy.linalg.eigh(scaled, driver="evd")
        flat = np.abs(curvature) <= self._least * len(unit)
        falling = (curvature < 0) & ~flat
        involved = np.abs(axes) > _INVOLVED * np.abs(axes).max(axis=0)
        self.flat[entries] = involved[:, flat].any(axis=1)
        self.falling[entries] = involved[:, falling].any(axis=1)
        bad = axes[:, flat | falling].T
        if len(bad):
            foremost = scipy.linalg.qr(bad, mode="r", pivoting=True)[1]
            self.replaced[entries[foremost[: len(bad)]]] = True
        rows = axes.T * np.sqrt(np.where(flat, 1, np.abs(curvature)))[:, None] * unit
        return scipy.linalg.qr(rows, mode="r", check_finite=False)[0].T

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ times a vector, or times each row of a matrix."""
        return self.coloured(self.whitened(right))

    def whitened(self, right: Floats) -> Floats:
        """R⁻¹ times a vector or each row, where H = R Rᵀ. Its square is rightᵀ H⁻¹ right."""
        stack = np.array(right, float, order="C", ndmin=2)
        for each, ratios in zip(self._ordering.rounds, self._ratios):
            for x in stack:
                np.subtract.at(x, each.ends, ratios * x[each.pivots][each.owners])
        stack /= self._roots
        for front, (root, below) in zip(self._ordering.fronts if len(stack) else (), self._panels):
            own = scipy.linalg.blas.dtrsm(1.0, root, stack[:, front.pivots].T, lower=1)
            stack[:, front.pivots] = own.T
            if len(below):
                stack[:, front.others] -= scipy.linalg.blas.dgemm(1.0, below, own).T
        return stack.reshape(np.shape(right))

    def coloured(self, white: Floats) -> Floats:
        """R⁻ᵀ times a vector or each row. That gives standard Normal draws the covariance H⁻¹."""
        stack = np.array(white, float, order="C", ndmin=2)
        backwards = zip(self._ordering.fronts[::-1] if len(stack) else (), self._panels[::-1])
        for front, (root, below) in backwards:
            own = stack[:, front.pivots].T
            if len(below):
                later = stack[:, front.others].T
                own = scipy.linalg.blas.dgemm(-1.0, below, later, 1.0, own, trans_a=1)
            stack[:, front.pivots] = scipy.linalg.blas.dtrsm(1.0, root, own, lower=1, trans_a=1).T
        stack /= self._roots
        for each, ratios in zip(self._ordering.rounds[::-1], self._ratios[::-1]):
            for x in stack:
                later = np.bincount(each.owners, ratios * x[each.ends], len(each.pivots))
                x[each.pivots] -= later
        return stack.reshape(np.shape(white))

    def inverse(self) -> Floats:
        """H⁻¹ in every slot, by Takahashi's (1973) recurrence."""
        inverse = np.zeros(self._ordering.length)
        with self._threads():
            self._invert_fronts(inverse)
        for each, ratios in zip(self._ordering.rounds[::-1], self._ratios[::-1]):
            fill = each.fill
            between = inverse[fill.slots]
            if isinstance(fill, Clique):
                sums = (_spread(each, fill, ratios) @ between)[each.owners, fill.places]
            else:
                sums = ratios * inverse[each.ends]
                np.add.at(sums, fill.first, between * ratios[fill.second])
                np.add.at(sums, fill.second, between * ratios[fill.first])
            inverse[each.slots] = -sums
            later = np.bincount(each.owners, ratios * sums, len(each.pivots))
            inverse[each.pivots] = 1 / self.pivots[each.pivots] + later
        return inverse

    def _invert_fronts(self, inverse: Floats) -> None:
        """From the roots down. A front's inverse is kept until its last child has read it."""
        fronts = self._ordering.fronts
        last_readers = {fronts[k].parent: k for k in reversed(range(len(fronts)))}
        kept: dict[int, Floats] = {NONE: np.empty((0, 0))}
        for k in reversed(range(len(fronts))):
            front = fronts[k]
            whole = _inverted(front, self._panels[k], kept[front.parent], k in last_readers)
            inverse[front.slots] = whole.ravel("F")[front.places]
            if k in last_readers:
                kept[k] = whole
            if last_readers[front.parent] == k:
                del kept[front.parent]


def _inverted(front: Front, panel: _Panel, of_parent: Floats, in_full: bool) -> Floats:
    """H⁻¹ on a front: the lower triangle of its pivots' columns, or all of it `in_full`."""
    blas = scipy.linalg.blas
    own = scipy.linalg.lapack.dpotri(panel.root, lower=1)[0]
    if in_full:
        own += np.tril(own, -1).T
    if front.within_parent is None:
        return own
    count = len(front.pivots)
    later = of_parent.T[front.within_parent][:, front.within_parent]
    ratios = blas.dtrsm(1.0, panel.root, panel.below, side=1, lower=1)
    across = blas.dgemm(-1.0, later.T, ratios)
    whole = np.empty((front.width, front.width if in_full else count), order="F")
    whole[:count, :count] = blas.dgemm(-1.0, ratios, across, 1.0, own, trans_a=1)
    whole[count:, :count] = across
    if in_full:
        whole[:count, count:] = across.T
        whole[count:, count:] = later
    return whole


def _square(positions: Indices, width: int) -> Indices:
    """The flat places of a submatrix."""
    return (positions[:, None] * width + positions).ravel()


def _spread(each: Round, clique: Clique, by_link: Floats) -> Floats:
    """As a matrix of pivots by neighbours."""
    matrix = np.zeros((len(each.pivots), len(clique.slots)))
    matrix[each.owners, clique.places] = by_link
    return matrix
