"""Where a symmetric matrix may be other than zero."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ..common import Floats, Indices, Mask, TooLargeError, namespace
from ..plan import LARGEST_FRONT, MOST_LINKS

NONE = -1  # in the place of an entry's index; as an index, it is the spare last place


class TooDenseError(TooLargeError):
    """A pattern, or its factor, would not fit in memory."""


class Pattern:
    """A matrix is held in slots: its diagonal, its links below that, and a spare one.

    A link's key is `row * size + column`.
    """

    def __init__(self, size: int, keys: Iterable[Indices]) -> None:
        self.size = size
        self.keys = distinct(np.concatenate([np.empty(0, int), *keys]))
        self.rows, self.columns = np.divmod(self.keys, max(size, 1))
        self.length = size + len(self.keys) + 1

    @property
    def spare(self) -> int:
        return self.length - 1

    def slots(self, first: Indices, second: Indices) -> Indices:
        """Of these pairs. One that is not in the pattern, or has `NONE` in it, gets the spare."""
        high = np.maximum(first, second)
        low = np.minimum(first, second)
        slots = np.where(low == NONE, self.spare, low)
        is_link = (high != low) & (low != NONE)
        keys = high[is_link] * self.size + low[is_link]
        places = self.keys.searchsorted(keys)
        is_present = np.append(self.keys, NONE)[places] == keys
        slots[is_link] = np.where(is_present, self.size + places, self.spare)
        return slots

    @cached_property
    def degrees(self) -> Indices:
        return np.bincount(np.append(self.rows, self.columns), minlength=self.size)

    @cached_property
    def blocks(self) -> Indices:
        """The connected component of each entry, numbered from 0."""
        entries = np.arange(self.size)
        root = entries.copy()
        while not np.array_equal(root[self.rows], root[self.columns]):
            ends = root[self.rows], root[self.columns]
            np.minimum.at(root, np.maximum(*ends), np.minimum(*ends))
            while not np.array_equal(root, root[root]):
                root = root[root]
        return (np.cumsum(root == entries) - 1)[root]

    @cached_property
    def hubs(self) -> Indices:
        """The most linked entries: so many that their count plus any other's degree is least."""
        by_degree = np.argsort(-self.degrees, kind="stable")
        width = np.arange(self.size + 1) + np.append(self.degrees[by_degree] + 1, 0)
        return by_degree[: self.size - np.argmin(width[::-1])]

    def without(self, entries: Mask) -> "Pattern":
        """With no link at these."""
        if not entries.any():
            return self
        return Pattern(self.size, [self.keys[~(entries[self.rows] | entries[self.columns])]])

    def outer(self, first: np.ndarray, second: np.ndarray) -> Floats:
        """The symmetric part of two vectors' outer product, in all slots but the spare."""
        below = first[self.rows] * second[self.columns] / 2
        above = second[self.rows] * first[self.columns] / 2
        return np.append(first * second, below + above)

    def matrix(self, values: Floats) -> "scipy.sparse.coo_array":
        entries = np.arange(self.size)
        rows = np.concatenate([entries, self.rows, self.columns])
        columns = np.concatenate([entries, self.columns, self.rows])
        both = np.append(values[:-1], values[self.size : -1])
        return scipy.sparse.coo_array((both, (rows, columns)), (self.size, self.size))


def distinct(numbers: Indices) -> Indices:
    """`np.unique`, whose hash table is many times slower than sorting on millions of keys."""
    ordered = np.sort(numbers, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def links(first: Indices, second: Indices, size: int) -> Indices:
    """The keys of those pairs that are off the diagonal."""
    refuse_if_many(np.broadcast(first, second).size)
    high = np.maximum(first, second)
    low = np.minimum(first, second)
    return (high * size + low)[(high != low) & (low != NONE)]


def clique_links(cliques: Indices, size: int) -> Indices:
    """Those among the entries in each row."""
    refuse_if_dense(cliques.shape[1])
    first, second = np.tril_indices(cliques.shape[1], -1)
    refuse_if_many(len(cliques) * len(first))
    return links(cliques[:, first], cliques[:, second], size)


def ranks_within(groups: Indices) -> Indices:
    """How many earlier entries are in the same group as each."""
    order = np.argsort(groups, kind="stable")
    counts = np.bincount(groups)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def members(groups: Indices) -> Indices:
    """The entries of each group as a row, padded with `NONE`. An entry's group may be `NONE`."""
    entries = np.flatnonzero(groups != NONE)
    places = ranks_within(groups[entries])
    table = np.full((groups.max(initial=NONE) + 1, places.max(initial=NONE) + 1), NONE)
    table[groups[entries], places] = entries
    return table


def scrambled(size: int) -> Indices:
    """Ranks that break ties, since in their natural order a chain would yield one at a time."""
    return np.random.default_rng(0).permutation(size)


def independent_set(worse: Indices, better: Indices, candidates: Mask) -> Mask:
    """A maximal set of `candidates` with no link between any two, by Luby's (1986) method.

    Each link is given by its two ends, of which the `better` is preferred.
    """
    chosen = np.zeros_like(candidates)
    undecided = candidates.copy()
    while undecided.any():
        is_open = undecided[worse] & undecided[better]
        worse = worse[is_open]
        better = better[is_open]
        winners = undecided.copy()
        winners[worse] = False
        chosen |= winners
        undecided &= ~winners
        undecided[worse[winners[better]]] = False
    return chosen


def add_up(index: Indices, values: Floats, size: int) -> Floats:
    """Sums by `index` along the last axis, in `size` places and a spare one for `NONE`."""
    sums = namespace(values).zeros((*values.shape[:-1], size + 1))
    return added(sums, index, values)


def added(sums: Any, index: Indices, values: Floats) -> Floats:
    """With `values` added at `index` along the last axis. NumPy's `sums` change in place."""
    if not isinstance(sums, np.ndarray):
        return sums.at[..., index].add(values)
    for each in np.ndindex(values.shape[:-1]):
        np.add.at(sums[each], index, values[each])
    return sums


def spared(array: Floats) -> Floats:
    """With a zero appended on the last axis, for `NONE` to read."""
    return np.concatenate([array, np.zeros((*array.shape[:-1], 1), array.dtype)], axis=-1)


def refuse_if_dense(size: int, limit: int = LARGEST_FRONT) -> None:
    if size > limit:
        raise TooDenseError(
            f"{size:,} of them would have to be factored as one dense matrix, and the limit is "
            f"{limit:,}"
        )


def refuse_if_many(count: float) -> None:
    if count > MOST_LINKS:
        raise TooDenseError(
            f"their Hessian or its factor would have {count:,.0f} entries off its diagonal, and "
            f"the limit is {MOST_LINKS:,.0f}"
        )
