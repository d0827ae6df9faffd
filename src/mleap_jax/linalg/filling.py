"""The two ways of filling a pattern's slots with a Hessian, for rows, priors and densities alike.

Each is a linear map. Its transpose carries a matrix S back, which gives the slopes of tr(S H).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from math import isqrt
from typing import Any

import numpy as np
from jax.tree_util import register_dataclass

from ..common import Floats, Indices, namespace
from .colouring import Colouring
from .pattern import Pattern, added, links
from .readers import Pair, Reader, pair


def upper_triangle(hessians: Any) -> list[Any]:
    """Of each row's, which have axes (variable, variable, row), in the order that is `filled`."""
    return [hessians[a][b] for a, b in combinations_with_replacement(range(len(hessians)), 2)]


@register_dataclass
@dataclass(eq=False)
class ByRows:
    """Σ AᵢᵀHᵢAᵢ, where some readers make up Aᵢ, and Hᵢ is row i's Hessian in what they read."""

    pairs: dict[tuple[int, int], Pair]
    slots: Sequence[Indices] = ()  # of each pair, once it has been placed in a pattern
    size: int = field(default=0, metadata={"static": True})  # that pattern's, as is the next
    length: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, readers: Sequence[Reader]) -> "ByRows":
        both = combinations_with_replacement(range(len(readers)), 2)
        return cls({(a, b): pair(readers[a], readers[b]) for a, b in both})

    def links(self, size: int) -> Iterator[Indices]:
        return (links(*each.places(), size) for each in self.pairs.values())

    def place(self, pattern: Pattern) -> None:
        self.slots = [pattern.slots(*each.places()) for each in self.pairs.values()]
        self.size = int(pattern.size)
        self.length = int(pattern.length)

    def filled(self, triangles: Sequence[Floats]) -> Floats:
        """From the upper triangle of each Hᵢ, with axes (pair, row)."""
        xp = namespace(triangles[0])
        values = xp.zeros(self.length)
        for ((a, b), each), slots, second in zip(self.pairs.items(), self.slots, triangles):
            sums = each.summed(second if a == b else 2 * second)
            values = added(values, slots.ravel(), sums.ravel())
        # A link's slot has had both of its entries.
        return xp.concatenate([values[: self.size], values[self.size :] / 2])

    def transposed(self, matrix: Floats) -> Floats:
        """AᵢSAᵢᵀ, with axes (variable, variable, row)."""
        found = {}
        for ((a, b), each), slots in zip(self.pairs.items(), self.slots):
            found[a, b] = found[b, a] = each.by_row(matrix[slots])
        variables = range(isqrt(len(found)))
        return namespace(matrix).array([[found[a, b] for b in variables] for a in variables])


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
