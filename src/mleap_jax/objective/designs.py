"""The features of all the rows, in pieces, for all the coordinates or for some."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from ..common import Floats, Indices, T
from .pieces import Columns, Parts, Piece, Predictor

Each = Callable[[Callable[[int], T]], Iterator[T]]  # runs a task for every piece of the rows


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

    def hessian(self, right: "Design", by_piece: Iterable[list[Floats]]) -> Floats:
        """The sum of the pieces' `blocks` as one matrix, with the `right` design's columns."""
        blocks = iter(reduce(lambda sums, more: list(map(iadd, sums, more)), by_piece))
        size = len(right.chosen)
        total = np.zeros((len(self.chosen) + 1, size))
        for one, other in product(self.predictors, right.predictors):
            columns = other.coordinates[other.coordinates < size]
            for rows in one.coordinates.T:
                total[np.ix_(rows, columns)] += next(blocks)
        return total[:-1]

    def among(self, index: Indices, each: Each[Any], earlier: "Design | None" = None) -> "Design":
        """A copy of the features that these coordinates need. One past the last stands for none.

        An `earlier` copy may spare reading some of them again.
        """
        place = positions(index, len(self.chosen))
        kept = [
            np.flatnonzero((place[f.coordinates] < len(index)).any(axis=1)) for f in self.predictors
        ]
        predictors = [
            f._replace(coordinates=place[f.coordinates[k]]) for f, k in zip(self.predictors, kept)
        ]

        def narrowed(number: int) -> Piece:
            piece = self.pieces[number]
            known: Iterable[Columns | None] = [None] * len(kept)
            if earlier is not None:
                known = map(Columns, earlier.kept, earlier.pieces[number].features)
            features = [
                x if len(numbers) == x.shape[1] else piece.columns(x, numbers, some)
                for x, numbers, some in zip(piece.features, kept, known)
            ]
            return type(piece)(predictors, features)

        return Design(index, predictors, list(each(narrowed)), kept)


def positions(index: Indices, size: int) -> Indices:
    """Where each coordinate is in `index`. One past the last stands for none, in both."""
    place = np.full(size + 1, len(index))
    place[index] = np.arange(len(index))
    place[size] = len(index)
    return place
