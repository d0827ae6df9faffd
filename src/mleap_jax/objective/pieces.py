"""The algebra of X, Xᵀr and XᵀWX for some rows that each have a few inner variables."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..matrices import Matrix
from ..sparse import Compressed, transposed, with_values

Parts = list[Floats]  # a vector like x, as an array for each `Predictor`'s coordinates


class Predictor(NamedTuple):
    """In each row, some inner `variables` change by its features times `dx[coordinates]`."""

    coordinates: Indices  # (feature, variable), where the number of coordinates stands for none
    variables: slice
    family: Hashable  # predictors of one family have the same coordinates


class Columns(NamedTuple):
    """A copy of some of a predictor's features."""

    numbers: Indices
    features: Matrix


class Piece(ABC):
    """The rows' features, for each predictor. `curvatures` is W, as (variable, variable, row)."""

    def __init__(self, predictors: Sequence[Predictor], features: Sequence[Matrix]) -> None:
        self._predictors = predictors
        self.features = features
        self._transposes = list(map(self._transposed, features))

    def pushed(self, parts: Parts) -> Floats:
        """The change in each variable of each row."""
        pairs = zip(self.features, parts)
        return np.concatenate([_times(features, part).T for features, part in pairs])

    def pulled(self, slopes: Floats) -> Parts:
        """The gradient, from each row's slope in each variable."""
        pairs = zip(self._transposes, self._predictors)
        return [_times(transpose, slopes[each.variables].T) for transpose, each in pairs]

    def diagonal(self, curvatures: Floats) -> Parts:
        parts: Parts = [np.zeros(predictor.coordinates.shape) for predictor in self._predictors]
        for (j, one), (k, other) in combinations_with_replacement(enumerate(self._predictors), 2):
            if one.family == other.family:
                weights = curvatures[one.variables, other.variables].diagonal() * (1 + (j != k))
                parts[j] += self._column_products(self.features[j], self.features[k], weights)
        return parts

    def blocks(self, curvatures: Floats, right: "Piece", size: int) -> list[Floats]:
        """Those of XᵀWX with the `right` piece, which has the same rows and `size` coordinates.

        There is one for each of its own variables with each predictor on the right.
        """
        blocks: list[Floats] = []
        lefts = zip(self._predictors, self._transposes)
        rights = zip(right._predictors, right.features)
        for (one, transpose), (other, features) in product(lefts, rights):
            weights = curvatures[one.variables, other.variables]
            blocks += self._blocks(transpose, weights, features, other.coordinates < size)
        return blocks

    @staticmethod
    @abstractmethod
    def columns(features: Matrix, numbers: Indices, known: Columns | None) -> Matrix:
        """A copy of those with these rising `numbers`, of which some may be `known`."""

    @abstractmethod
    def fill(self) -> Parts:
        """For each feature, how nearly it is like an intercept in being used by every row."""

    @staticmethod
    @abstractmethod
    def _transposed(features: Matrix, /) -> Matrix: ...

    @staticmethod
    @abstractmethod
    def _column_products(left: Matrix, right: Matrix, weights: Floats) -> Floats:
        """Σₙ left[n, f] right[n, f] weights[n, v]."""

    @staticmethod
    @abstractmethod
    def _blocks(
        transpose: Matrix, weights: Floats, right: Matrix, is_real: Mask
    ) -> Iterator[Floats]:
        """For each u, Σₙ transpose[e, n] weights[u, v, n] right[n, f] at every real (f, v)."""


class SparsePiece(Piece):
    _transposed = staticmethod(transposed)

    @staticmethod
    def columns(features: Matrix, numbers: Indices, known: Columns | None) -> Matrix:
        return features[:, numbers]

    def fill(self) -> Parts:
        counts = (np.bincount(x.indices, minlength=x.shape[1]) / x.shape[0] for x in self.features)
        return [shares[:, None] for shares in counts]

    @staticmethod
    def _column_products(left: Matrix, right: Matrix, weights: Floats) -> Floats:
        products = with_values(left, left.data**2) if left is right else left * right
        return transposed(products) @ weights

    @staticmethod
    def _blocks(
        transpose: Matrix, weights: Floats, right: Matrix, is_real: Mask
    ) -> Iterator[Floats]:
        left = transpose.tocsr()
        count = is_real.shape[1]
        lengths = np.diff(right.indptr)
        columns = (count * right.indices[:, None].astype(int) + np.arange(count)).ravel()
        for own in weights:
            values = right.data[:, None] * own.T.repeat(lengths, axis=0)
            weighted = Compressed(values.ravel(), columns, count * right.indptr.astype(int))
            block = (left @ weighted.matrix(is_real.size)).toarray()
            yield block if is_real.all() else block[:, is_real.ravel()]


class DensePiece(Piece):
    _transposed = staticmethod(np.transpose)

    @staticmethod
    def columns(features: Matrix, numbers: Indices, known: Columns | None) -> Matrix:
        """A column of the data takes a cache line for each number, and one of a copy does not."""
        if known is None or not len(known.numbers):
            return features.T[numbers].T
        places = known.numbers.searchsorted(numbers).clip(max=len(known.numbers) - 1)
        is_new = known.numbers[places] != numbers
        copy = known.features.T[places]
        copy[is_new] = features.T[numbers[is_new]]
        return copy.T

    def fill(self) -> Parts:
        return [np.full((x.shape[1], 1), x.shape[1] == 1) for x in self.features]

    @staticmethod
    def _column_products(left: Matrix, right: Matrix, weights: Floats) -> Floats:
        return _times((left * right).T, weights)

    @staticmethod
    def _blocks(
        transpose: Matrix, weights: Floats, right: Matrix, is_real: Mask
    ) -> Iterator[Floats]:
        features, variables = np.nonzero(is_real)
        for own in weights:
            weighted = right.T[features]
            weighted *= own if len(own) == 1 else own[variables]
            yield transpose @ weighted.T


def _times(matrix: Matrix, dense: Floats) -> Floats:
    """In the matrix's precision, since the other way round would copy it."""
    return np.asarray(matrix @ dense.astype(matrix.dtype, copy=False), float)
