"""A few directions whose products with a sparse symmetric matrix reveal all of it.

This is the direct method of Powell and Toint (1979). Each link is read in the row of its less
linked end, so an entry with many links does not need its neighbours to differ from each other.
"""

from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices
from .pattern import NONE, Pattern, independent_set, refuse_if_many, scrambled


class Colouring(NamedTuple):
    """The matrix at (`rows`, `columns`) is entry `rows` of the product for colours[`columns`].

    Those pairs are in the order of the pattern's slots.
    """

    colours: Indices
    rows: Indices
    columns: Indices

    @classmethod
    def of(cls, pattern: Pattern) -> "Colouring":
        entries = np.arange(pattern.size)
        is_hub = np.isin(entries, pattern.hubs, kind="table")
        rank = pattern.degrees + pattern.size * is_hub
        by_row = rank[pattern.rows] <= rank[pattern.columns]
        rows = np.append(entries, np.where(by_row, pattern.rows, pattern.columns))
        columns = np.append(entries, np.where(by_row, pattern.columns, pattern.rows))

        plain = ~(is_hub[rows] | is_hub[columns])
        colours = np.empty(pattern.size, int)
        clashes = _clashes(rows[plain], columns[plain], pattern.size)
        colours[~is_hub] = vertex_colours(*clashes, pattern.size)[~is_hub]
        colours[is_hub] = colours[~is_hub].max(initial=NONE) + 1 + np.arange(is_hub.sum())
        return cls(colours, rows, columns)

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self.colours.max(initial=NONE)) + 1

    def seeds(self, count: int | None = None) -> Floats:
        """The directions, as rows. Any beyond the last colour are zero."""
        return (np.arange(count or self.count)[:, None] == self.colours) * 1.0


def _clashes(rows: Indices, columns: Indices, size: int) -> tuple[Indices, Indices]:
    """An entry that is read in some row must differ in colour from all the others there."""
    is_link = rows != columns
    if not is_link.any():
        return rows[:0], rows[:0]
    read = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    present = (read + read.T).tocsr()
    refuse_if_many(np.diff(read.indptr).astype(float) @ np.diff(present.indptr))
    clashes = read.T @ present
    return scipy.sparse.tril(clashes + clashes.T, -1).coords


def vertex_colours(first: Indices, second: Indices, size: int) -> Indices:
    """Colours that differ at the two ends of each link: one independent set after another."""
    ranks = np.bincount(np.append(first, second), minlength=size) * size + scrambled(size)
    first_leads = ranks[first] > ranks[second]  # the most linked are the hardest to colour late
    better = np.where(first_leads, first, second)
    worse = np.where(first_leads, second, first)
    colours = np.full(size, NONE)
    uncoloured = np.ones(size, bool)
    while uncoloured.any():
        chosen = independent_set(worse, better, uncoloured)
        colours[chosen] = colours.max() + 1
        uncoloured &= ~chosen
        remains = uncoloured[worse] & uncoloured[better]
        worse = worse[remains]
        better = better[remains]
    return colours
