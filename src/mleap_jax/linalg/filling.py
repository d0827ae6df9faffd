"""The two ways of filling a pattern's slots with a Hessian, for rows, priors and densities alike.

Each is a linear map. Its transpose carries a matrix S back, which gives the slopes of tr(S H).
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from ..common import Floats, Indices
from .colouring import Colouring
from .pattern import Pattern, links
from .readers import Reader, pair


def upper_triangle(hessians: Any) -> list[Any]:
    """Of each row's, which have axes (variable, variable, row), in the order that is `filled`."""
    return [hessians[a][b] for a, b in combinations_with_replacement(range(len(hessians)), 2)]


class ByRows:
    """Σ AᵢᵀHᵢAᵢ, where the `readers` make up Aᵢ, and Hᵢ is row i's Hessian in what they read."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._count = len(readers)
        self._pairs = {
            (a, b): pair(readers[a], readers[b])
            for a, b in combinations_with_replacement(range(len(readers)), 2)
        }

    def links(self, size: int) -> Iterator[Indices]:
        return (links(*each.places(), size) for each in self._pairs.values())

    def place(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._slots = [pattern.slots(*each.places()) for each in self._pairs.values()]

    def filled(self, triangles: Sequence[Floats]) -> Floats:
        """From the upper triangle of each Hᵢ, with axes (pair, row)."""
        values = np.zeros(self._pattern.length)
        for ((a, b), each), slots, second in zip(self._pairs.items(), self._slots, triangles):
            sums = each.summed(second if a == b else 2 * second)
            np.add.at(values, slots.ravel(), sums.ravel())
        values[self._pattern.size :] /= 2  # a link's slot has had both of its entries
        return values

    def transposed(self, matrix: Floats, rows: int) -> Floats:
        """AᵢSAᵢᵀ, with axes (variable, variable, row)."""
        weights = np.empty((self._count, self._count, rows))
        for ((a, b), each), slots in zip(self._pairs.items(), self._slots):
            weights[a, b] = weights[b, a] = each.by_row(matrix[slots])
        return weights


class ByColours:
    """From the products of one term's Hessian, whose pattern is `own`, with a seed a colour."""

    def __init__(self, own: Pattern) -> None:
        self.colouring = Colouring.of(own)

    def place(self, pattern: Pattern) -> None:
        colours, rows, columns = self.colouring
        self._length = pattern.length
        self._slots = pattern.slots(rows, columns)
        self._places = colours[columns], rows

    def filled(self, products: Floats) -> Floats:
        """They have axes (colour, entry)."""
        values = np.zeros(self._length)
        values[self._slots] = products[self._places]
        return values

    def transposed(self, matrix: Floats, count: int) -> Floats:
        """The weights of so many products in tr(S H)."""
        colours, rows, columns = self.colouring
        weights = np.zeros((count, len(colours)))
        weights[self._places] = np.where(rows == columns, 1, 2) * matrix[self._slots]
        return weights
