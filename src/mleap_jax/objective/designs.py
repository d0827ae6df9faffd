"""The algebra of X, Xᵀr and XᵀWX for sparse rows that each have a few inner variables."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..common import Floats, Indices, T
from ..sparse import Compressed, transposed, with_values

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Parts = list[Floats]  # a vector like x, as an array for each `Predictor`'s coordinates
Each = Callable[[Callable[[int], T]], Iterator[T]]  # runs a task for every piece of the rows


class Predictor(NamedTuple):
    """In each row, some inner `variables` change by its features times `dx[coordinates]`."""

    coordinates: Indices  # (feature, variable), where the size of x stands for none
    variables: slice
    family: Hashable  # predictors of one family have the same coordinates


class Piece:
    """Some rows' features, for each predictor. `curvatures` is W, as (variable, variable, row)."""

    def __init__(self, predictors: Sequence[Predictor], features: Sequence["csr_array"]) -> None:
        self._predictors = predictors
        self.features = features
        self._transposes = list(map(transposed, features))

    def pushed(self, parts: Parts) -> Floats:
        """The change in each variable of each row."""
        return np.concatenate([(each @ part).T for each, part in zip(self.features, parts)])

    def pulled(self, slopes: Floats) -> Parts:
        """The gradient, from each row's slope in each variable."""
        pairs = zip(self._transposes, self._predictors)
        return [transpose @ slopes[predictor.variables].T for transpose, predictor in pairs]

    def diagonal(self, curvatures: Floats) -> Parts:
        parts: Parts = [np.zeros(predictor.coordinates.shape) for predictor in self._predictors]
        for (j, one), (k, other) in combinations_with_replacement(enumerate(self._predictors), 2):
            if one.family == other.family:
                left = self.features[j]
                right = self.features[k]
                products = with_values(left, left.data**2) if j == k else 2 * left * right
                parts[j] += (
                    transposed(products) @ curvatures[one.variables, other.variables].diagonal()
                )
        return parts

    def hessian(self, curvatures: Floats, size: int) -> Floats:
        upper = np.zeros((size + 1, size + 1))
        for (j, one), (k, other) in combinations_with_replacement(enumerate(self._predictors), 2):
            left = self._transposes[j].tocsr()
            right = self.features[k]
            count = other.coordinates.shape[1]
            lengths = np.diff(right.indptr)
            columns = (count * right.indices[:, None].astype(int) + np.arange(count)).ravel()
            for rows, weights in zip(one.coordinates.T, curvatures[one.variables, other.variables]):
                values = right.data[:, None] * weights.T.repeat(lengths, axis=0) / (1 + (j == k))
                weighted = Compressed(values.ravel(), columns, count * right.indptr.astype(int))
                block = left @ weighted.matrix(other.coordinates.size)
                upper[np.ix_(rows, other.coordinates.ravel())] += block.toarray()
        return (upper + upper.T)[:-1, :-1]


class Design(NamedTuple):
    """For the coordinates at `chosen`, which rise."""

    chosen: Indices
    predictors: list[Predictor]
    pieces: list[Piece]
    kept: Sequence[Indices] = ()  # each predictor's features, unless it has them all

    def narrowed(self, parts: Parts) -> Parts | None:
        """Arrays for all the features, cut down to its own; None if that leaves out a non-zero."""
        cut = [part[kept] for part, kept in zip(parts, self.kept)]
        return cut if sum(map(np.count_nonzero, cut)) == sum(map(np.count_nonzero, parts)) else None

    def split(self, vector: Floats) -> Parts:
        padded = np.append(vector, 0)
        return [padded[predictor.coordinates] for predictor in self.predictors]

    def total(self, by_piece: Iterable[Parts]) -> Floats:
        """The sum as one vector."""
        parts = [np.zeros(f.coordinates.shape) for f in self.predictors]
        total = np.zeros(len(self.chosen) + 1)
        for found in by_piece:
            for part, more in zip(parts, found):
                part += more
        for predictor, part in zip(self.predictors, parts):
            total[predictor.coordinates] += part
        return total[:-1]

    def among(self, index: Indices, each: Each[Any]) -> "Design":
        """A copy of the features that these coordinates need. One past the last stands for none."""
        place = positions(index, len(self.chosen))
        kept = [
            np.flatnonzero((place[f.coordinates] < len(index)).any(axis=1)) for f in self.predictors
        ]
        predictors = [
            f._replace(coordinates=place[f.coordinates[k]]) for f, k in zip(self.predictors, kept)
        ]

        def narrowed(number: int) -> Piece:
            pairs = zip(self.pieces[number].features, kept)
            return Piece(predictors, [x if len(k) == x.shape[1] else x[:, k] for x, k in pairs])

        return Design(index, predictors, list(each(narrowed)), kept)

    def fill(self) -> Floats:
        """The share of the first piece's rows that use each coordinate."""
        features = self.pieces[0].features
        shares = [
            np.bincount(x.indices, minlength=x.shape[1])[:, None] / x.shape[0] for x in features
        ]
        return self.total([shares])


def positions(index: Indices, size: int) -> Indices:
    """Where each coordinate is in `index`. One past the last stands for none, in both."""
    place = np.full(size + 1, len(index))
    place[index] = np.arange(len(index))
    place[size] = len(index)
    return place
