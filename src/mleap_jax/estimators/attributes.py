"""One attribute's distribution within each class, kept as sums that further batches add to."""

from typing import Any

import numpy as np

from ..common import Floats, Indices
from ..data import is_missing, label_order
from ..matrices import Matrix
from ..sparse import Compressed

_VARIANCE_FLOOR = 1e-9  # as a share of the same column's variance, so that units never matter


def factorise(column: np.ndarray) -> tuple[list[Any], Indices]:
    """Values that include all of the column's, and each row's position among them."""
    if column.dtype.kind in "biu":
        column = column.astype(np.int64)
        low = int(column.min())
        high = int(column.max())
        if high - low < min(len(column), 4096):
            return list(range(low, high + 1)), column - low
    if column.dtype != object:
        distinct, codes = np.unique(column, return_inverse=True)
        return distinct.tolist(), codes
    position = {value: k for k, value in enumerate(dict.fromkeys(column))}
    return list(position), np.fromiter(map(position.__getitem__, column), np.intp, len(column))


def _frequencies(counts: Floats, alpha: float) -> Floats:
    mass = counts + alpha
    mass[~mass.any(axis=1)] = 1
    return mass / mass.sum(axis=1, keepdims=True)


class Multinomial:
    """Each of some `columns` counts one word. A row's total is taken as given."""

    def __init__(self, classes: int, columns: Indices) -> None:
        self.columns = columns
        self.counts = np.zeros((classes, len(columns)))

    def update(self, counts: Matrix, label: Indices, weights: Floats | None) -> None:
        classes, words = self.counts.shape
        rows = len(label)
        weights = np.ones(rows) if weights is None else weights
        if isinstance(counts, np.ndarray):
            added = Compressed(weights, label, np.arange(rows + 1)).transpose(classes) @ counts
        else:  # with a set of columns for each class, one pass adds them all up
            kind = np.promote_types(counts.indptr.dtype, np.min_scalar_type(-classes * words))
            columns = (label * words).astype(kind).repeat(np.diff(counts.indptr))
            columns += counts.indices
            spread = Compressed(counts.data, columns, counts.indptr.astype(kind))
            added = spread.transpose(classes * words) @ weights
        self.counts = self.counts + added.reshape(classes, words)

    def probabilities(self, alpha: float) -> Floats:
        """P(word | class); uniform for a class that has shown no word."""
        return _frequencies(self.counts, alpha)

    def log_density(self, counts: Matrix, alpha: float) -> Floats:
        chances = np.ascontiguousarray(self.probabilities(alpha).T)
        if chances.all():
            return np.asarray(counts @ np.log(chances))
        # A word that no class has shown drops out, and one that does not occur vetoes nothing.
        seen = self.counts.T.any(axis=1, keepdims=True)
        impossible = chances == 0
        density = counts @ np.log(np.where(seen & ~impossible, chances, 1))
        return np.where(counts @ (seen & impossible).astype(float) > 0, -np.inf, density)


class Categorical:
    def __init__(self, classes: int) -> None:
        self.categories: list[Any] = []
        self.counts = np.zeros((classes, 0))

    def update(self, column: np.ndarray, label: Indices, weights: Floats | None) -> None:
        values, codes = factorise(column)
        classes = len(self.counts)
        counts = np.bincount(codes * classes + label, weights, len(values) * classes).reshape(
            -1, classes
        )
        seen = counts.any(axis=1) & ~is_missing(np.fromiter(values, object))
        totals = dict(zip(self.categories, self.counts.T))
        for k in np.flatnonzero(seen):
            totals[values[k]] = totals.get(values[k], 0.0) + counts[k]
        self.categories = sorted(totals, key=label_order)
        self.counts = np.array([totals[value] for value in self.categories]).reshape(-1, classes).T

    def probabilities(self, alpha: float) -> Floats:
        """P(value | class); uniform for a class that never showed this attribute."""
        return _frequencies(self.counts, alpha)

    def log_density(self, column: np.ndarray, alpha: float) -> Floats:
        values, codes = factorise(column)
        with np.errstate(divide="ignore"):
            known = dict(zip(self.categories, np.log(self.probabilities(alpha)).T))
        left_out = np.zeros(len(self.counts))
        return np.array([known.get(value, left_out) for value in values]).take(codes, axis=0)


class Gaussian:
    def __init__(self, classes: int) -> None:
        self.weight, self.mean, self._squares = np.zeros((3, classes))
        self._low = np.inf
        self._high = -np.inf

    def update(self, column: np.ndarray, label: Indices, weights: Floats | None) -> None:
        present = ~np.isnan(column)
        column = column[present]
        label = label[present]
        weights = np.ones(len(column)) if weights is None else weights[present]
        self._low, self._high = column.min(initial=self._low), column.max(initial=self._high)

        def total(values: Floats | float) -> np.ndarray:
            return np.bincount(label, weights * values, len(self.weight))

        # Chan's formula joins two batches' squared deviations with no cancellation.
        weight = total(1.0)
        mean = total(column) / np.where(weight > 0, weight, 1)
        share = weight / np.where(weight > 0, weight + self.weight, 1)
        shift = mean - self.mean
        self._squares = (
            self._squares + total((column - mean[label]) ** 2) + shift**2 * self.weight * share
        )
        self.mean, self.weight = self.mean + shift * share, self.weight + weight

    @property
    def variance(self) -> Floats:
        return self._squares / np.where(self.weight > 0, self.weight, np.nan)

    def log_density(self, column: np.ndarray, alpha: float) -> Floats:
        if not self._low < self._high:  # a constant column tells no class from another
            return np.zeros((len(column), len(self.weight)))
        centre = np.average(self.mean, weights=self.weight)
        pooled = (self._squares.sum() + self.weight @ (self.mean - centre) ** 2) / self.weight.sum()
        mean = np.where(self.weight > 0, self.mean, centre)
        variance = np.where(
            self.weight > 0, np.fmax(self.variance, _VARIANCE_FLOOR * pooled), pooled
        )
        with np.errstate(over="ignore"):
            density = -((column[:, None] - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
        return np.where(np.isnan(column)[:, None], 0.0, density)
