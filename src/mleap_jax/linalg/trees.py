"""The elimination tree of a sparse matrix: Davis, Direct Methods for Sparse Linear Systems, ch. 4.

Entries are numbered in the order of their elimination, and each link is given by its two ends.
A root's parent is one past the last entry.
"""

from typing import NamedTuple

import numpy as np
import scipy

from ..common import Indices


class Tree(NamedTuple):
    """In postorder, so that each subtree is a run of entries that ends in its root."""

    place: Indices  # the new number of each entry
    parents: Indices
    counts: Indices  # of the entries below the diagonal, in each column of the factor

    @classmethod
    def of(cls, high: Indices, low: Indices, size: int) -> "Tree":
        old_parents = _parents(high, low, size)
        place, old_sizes = _postorder(old_parents)
        parents = np.empty(size, int)
        parents[place] = np.append(place, size)[old_parents]
        sizes = np.empty(size, int)
        sizes[place] = old_sizes
        return cls(place, parents, _column_counts(place[high], place[low], parents, sizes))


def _parents(high: Indices, low: Indices, size: int) -> list[int]:
    """Liu's algorithm. Only the links that join two components matter, as in Kruskal's."""
    graph = scipy.sparse.csr_array((high * 1.0, (np.int32(high), np.int32(low))), (size, size))
    ends = np.sort(scipy.sparse.csgraph.minimum_spanning_tree(graph).nonzero(), axis=0)
    parents = [size] * size
    ancestors = list(range(size))
    for entry, later in ends.T[np.argsort(ends[1])].tolist():
        while ancestors[entry] != entry:
            ancestors[entry], entry = later, ancestors[entry]
        parents[entry] = ancestors[entry] = later
    return parents


def _postorder(parents: list[int]) -> tuple[Indices, Indices]:
    """Each entry's place in it, and the size of its subtree."""
    size = len(parents)
    sizes = [1] * (size + 1)
    for entry, parent in enumerate(parents):
        sizes[parent] += sizes[entry]
    place = [0] * size
    unused = [size] * (size + 1)  # where the room for each one's children ends
    for entry in reversed(range(size)):
        parent = parents[entry]
        place[entry] = unused[entry] = unused[parent] - 1
        unused[parent] -= sizes[entry]
    return np.array(place), np.array(sizes[:-1])


def _column_counts(high: Indices, low: Indices, parents: Indices, sizes: Indices) -> Indices:
    """By Gilbert, Ng and Peyton's (1994) method: a row fills the paths from its links up to it."""
    size = len(parents)
    rows, columns = np.divmod(np.sort(high * size + low), size)
    follows = rows[1:] == rows[:-1]
    # In postorder, the paths from a and from b > a meet at the highest parent in [a, b).
    meetings = _range_maxima(parents, columns[:-1][follows], columns[1:][follows])
    paths = np.bincount(columns, minlength=size) - np.bincount(meetings, minlength=size)
    paths -= np.bincount(rows, minlength=size) > 0
    totals = np.append(0, np.cumsum(paths))
    return totals[1:] - totals[np.arange(1, size + 1) - sizes]


def _range_maxima(values: Indices, starts: Indices, stops: Indices) -> Indices:
    """Each range is covered by two windows whose length is a power of two."""
    maxima = np.empty(len(starts), int)
    levels = np.log2(stops - starts).astype(int)
    for level in range(levels.max(initial=0) + 1):
        length = 2**level
        now = np.flatnonzero(levels == level)
        maxima[now] = np.maximum(values[starts[now]], values[stops[now] - length])
        values = np.maximum(values[:-length], values[length:])
    return maxima
