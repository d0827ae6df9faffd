"""Where the Hessian in the latent variables may be other than zero."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ..common import Floats, Indices, TooLargeError
from ..plan import LATENT_DENSE_LIMIT, LATENT_LINKS, QUADRATURE_LIMIT

NONE = -1  # in the place of an entry's index; as an index, it is the spare last place


class Pattern:
    """A symmetric matrix is held in slots: its diagonal, its links below that, and a spare one."""

    def __init__(self, size: int, keys: Iterable[Indices]) -> None:
        self.size = size
        self.keys = distinct(np.concatenate([np.empty(0, int), *keys]))
        self.rows, self.columns = np.divmod(self.keys, max(size, 1))
        self.length = size + len(self.keys) + 1

    def slots(self, first: Indices, second: Indices) -> Indices:
        """Of these pairs, each of which is in the pattern or has `NONE` in it."""
        high, low = np.maximum(first, second), np.minimum(first, second)
        slots, linked = np.where(low == NONE, self.length - 1, low), (high != low) & (low != NONE)
        slots[linked] = self.size + self.keys.searchsorted(high[linked] * self.size + low[linked])
        return slots

    @cached_property
    def blocks(self) -> Indices:
        """The connected component of each entry, numbered from 0."""
        root = np.arange(self.size)
        while not np.array_equal(high := root[self.rows], low := root[self.columns]):
            np.minimum.at(root, np.maximum(high, low), np.minimum(high, low))
            while not np.array_equal(root, above := root[root]):
                root = above
        return (np.cumsum(root == np.arange(self.size)) - 1)[root]

    @cached_property
    def members(self) -> Indices:
        """The entries of each block as a row, for quadrature, padded with `NONE`."""
        if (width := np.bincount(self.blocks).max()) > QUADRATURE_LIMIT:
            raise ValueError(
                f"`nodes` above 1 needs independent blocks of at most {QUADRATURE_LIMIT} latent "
                f"numbers, but here {width:,} depend on each other, as they do with crossed or "
                "nested effects, in a series and under REML. Use nodes=1, which is Laplace's "
                "approximation."
            )
        entries = np.argsort(self.blocks, kind="stable")
        block = self.blocks[entries]
        members = np.full((block[-1] + 1, width), NONE)
        members[block, np.arange(self.size) - block.searchsorted(block)] = entries
        return members

    def with_dense_blocks(self) -> "Pattern":
        return Pattern(self.size, [clique_links(self.members, self.size)])

    @cached_property
    def degrees(self) -> Indices:
        return np.bincount(np.append(self.rows, self.columns), minlength=self.size)


def distinct(numbers: Indices) -> Indices:
    """`np.unique`, whose hash table is many times slower than sorting on millions of keys."""
    ordered = np.sort(numbers, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def links(first: Indices, second: Indices, size: int) -> Indices:
    """The keys of those pairs that are off the diagonal."""
    refuse_if_many(np.broadcast(first, second).size)
    high, low = np.maximum(first, second), np.minimum(first, second)
    return (high * size + low)[(high != low) & (low != NONE)]


def clique_links(cliques: Indices, size: int) -> Indices:
    """Those among the entries in each row."""
    refuse_if_dense(cliques.shape[1])
    first, second = np.tril_indices(cliques.shape[1], -1)
    refuse_if_many(len(cliques) * len(first))
    return links(cliques[:, first], cliques[:, second], size)


def scrambled(size: int) -> Indices:
    """Ranks that break ties, since in their natural order a chain would yield one at a time."""
    return np.random.default_rng(0).permutation(size)


def add_up(index: Indices, values: Floats, size: int) -> Floats:
    """Sums by `index` along the last axis, in `size` places and a spare one for `NONE`."""
    sums = np.zeros((*values.shape[:-1], size + 1))
    for each in np.ndindex(values.shape[:-1]):
        np.add.at(sums[each], index, values[each])
    return sums


_REMEDY = (
    "Independent groups, nested factors and series may be of any size, and so may the largest of "
    "several crossed factors. Merge levels or use fewer basis functions; index with `u[code]`, not "
    "by a product with a matrix; and write a series in terms of its states, not as a sum of steps."
)


def refuse_if_dense(size: int) -> None:
    if size > LATENT_DENSE_LIMIT:
        raise TooLargeError(
            f"The latent variables are too entangled: {size:,} of them would have to be factored "
            f"as one dense matrix, and the limit is {LATENT_DENSE_LIMIT:,}. {_REMEDY}"
        )


def refuse_if_many(count: int) -> None:
    if count > LATENT_LINKS:
        raise TooLargeError(
            f"The latent variables are too entangled: their Hessian would have {count:,} entries "
            f"off its diagonal, and the limit is {LATENT_LINKS:,.0f}. {_REMEDY}"
        )
