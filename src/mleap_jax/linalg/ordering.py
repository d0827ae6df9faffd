"""The order in which a sparse matrix is eliminated, worked out once from its pattern.

Each round eliminates entries that are not linked to each other, and so can be done all at once.
That one rule takes independent blocks a place at a time, nested factors from the finest up, a
series by cyclic reduction, and the largest of crossed factors first. What is left goes to `fronts`.
"""

from typing import NamedTuple

import numpy as np

from ..common import Indices, Mask
from ..plan import LARGEST_FRONT, MOST_LINKS
from .fronts import BLAS_COST, FRONT_COST, Front, Graph, fronts_of
from .pattern import Pattern, distinct, independent_set, scrambled

# Beside one update at computed indices: a number in a dense array outside BLAS, and a link's share
# of the bookkeeping here, which is done once for a whole fit.
_DENSE_COST = 1 / 3
_LINK_COST = 1 / 8


class Pairs(NamedTuple):
    """Each pair of links at one pivot, and the slot that eliminating the pivot changes."""

    first: Indices
    second: Indices
    slots: Indices


class Clique(NamedTuple):
    """The same for pivots that share most of their neighbours, as a dense matrix."""

    places: Indices  # of each link's other end, among the neighbours
    slots: Indices  # (neighbour, neighbour)


class Round(NamedTuple):
    """Pivots, and their links to what is eliminated later, in order of pivot."""

    pivots: Indices
    slots: Indices
    owners: Indices  # positions among the pivots
    ends: Indices
    fill: Pairs | Clique


class Ordering(NamedTuple):
    size: int
    length: int  # the pattern's slots, followed by those that the rounds fill in
    rounds: tuple[Round, ...]
    fronts: tuple[Front, ...]

    @property
    def widest_front(self) -> int:
        return max((front.width for front in self.fronts), default=0)

    @property
    def work(self) -> float:
        """That of one factorisation, in updates at computed indices."""
        in_fronts = (f.width**2 * (1 + BLAS_COST * len(f.pivots)) + FRONT_COST for f in self.fronts)
        return self.length + sum(each.fill.slots.size for each in self.rounds) + sum(in_fronts)


def order(pattern: Pattern, kinds: Indices, largest: int = LARGEST_FRONT) -> Ordering:
    """Entries of one kind, such as the levels of a factor, are best eliminated together.

    Raises:
        TooDenseError: if a front would be wider than `largest`, or the factor too large.
    """
    graph = _Elimination(pattern)
    rounds: list[Round] = []
    updates = 0.0
    while len(graph.entries):
        degrees = graph.degrees()
        chosen = graph.independent(degrees, kinds[graph.entries])
        pairs = int(degrees[chosen] @ (degrees[chosen] - 1)) // 2
        clique = graph.clique_cost(chosen)
        updates += min(pairs, clique)
        cost = min(pairs, clique) + _LINK_COST * len(graph.keys)
        if updates > MOST_LINKS or cost >= _cost_in_fronts(len(degrees), int(chosen.sum())):
            break
        rounds.append(graph.eliminate(chosen, dense=clique < pairs))
    return Ordering(pattern.size, graph.length, tuple(rounds), fronts_of(graph.rest(), largest))


def _cost_in_fronts(left: int, pivots: int) -> float:
    """Of so many independent pivots: in one dense front, or each in a front with its neighbours."""
    dense = BLAS_COST * (left**3 - (left - pivots) ** 3)
    # The fewer there are, the more of them would share a front, and the more fill a round leaves.
    return min(dense, FRONT_COST * pivots * (pivots / left) ** 2 / 2)


class _Elimination:
    """The entries that are left, with their links as sorted keys of positions among them."""

    def __init__(self, pattern: Pattern) -> None:
        self.entries = np.arange(pattern.size)
        self.length = pattern.length
        self.keys = pattern.keys
        self._slots = pattern.size + np.arange(len(pattern.keys))
        self._high = pattern.rows
        self._low = pattern.columns

    def rest(self) -> Graph:
        return Graph(self.entries, self._high, self._low, self._slots)

    def degrees(self) -> Indices:
        return np.bincount(np.append(self._high, self._low), minlength=len(self.entries))

    def independent(self, degrees: Indices, kinds: Indices) -> Mask:
        """Those of the least linked kind come first, and within a kind the least linked."""
        size = len(degrees)
        high = self._high
        low = self._low
        typical = (np.bincount(kinds, degrees) / np.bincount(kinds).clip(1))[kinds]
        ties = degrees * size + scrambled(size)
        is_higher = np.where(
            typical[high] == typical[low], ties[high] > ties[low], typical[high] > typical[low]
        )
        # One with more links than this costs less in a dense front.
        candidates = degrees**2.0 <= 6 * BLAS_COST * size**2
        worse = np.where(is_higher, high, low)
        return independent_set(worse, high + low - worse, candidates)

    def clique_cost(self, chosen: Mask) -> float:
        ends = np.append(self._low[chosen[self._high]], self._high[chosen[self._low]])
        pivots = float(chosen.sum())
        width = float(np.count_nonzero(np.bincount(ends)))
        return pivots * width * (_DENSE_COST + BLAS_COST * 3 * width) + width**2

    def eliminate(self, chosen: Mask, dense: bool) -> Round:
        high = self._high
        low = self._low
        left = self.entries[~chosen]
        position = np.cumsum(~chosen) - 1
        touched = chosen[high] | chosen[low]
        # Keys are sorted, so a stable sort leaves each pivot's links in order of their other ends.
        pivot = np.where(chosen[high], high, low)[touched]
        by_pivot = np.argsort(pivot, kind="stable")
        owners = (np.cumsum(chosen) - 1)[pivot[by_pivot]]
        ends = position[((high + low)[touched] - pivot)[by_pivot]]
        pivots = self.entries[chosen]
        slots = self._slots[touched][by_pivot]

        self.keys = position[high[~touched]] * len(left) + position[low[~touched]]
        self.entries = left
        self._slots = self._slots[~touched]
        fill = self._clique(ends) if dense else self._pairs(owners, ends)
        self._high, self._low = np.divmod(self.keys, max(len(left), 1))
        return Round(pivots, slots, owners, left[ends], fill)

    def _clique(self, ends: Indices) -> Clique:
        neighbours = distinct(ends)
        slots = np.diag(self.entries[neighbours])
        first, second = np.tril_indices(len(neighbours), -1)
        slots[first, second] = self._link(neighbours[first], neighbours[second])
        slots[second, first] = slots[first, second]
        return Clique(neighbours.searchsorted(ends), slots)

    def _pairs(self, owners: Indices, ends: Indices) -> Pairs:
        earlier = np.arange(len(owners)) - owners.searchsorted(owners)
        first = np.repeat(np.arange(len(owners)), earlier)
        second = first - 1 - np.arange(len(first))
        second += np.repeat(np.cumsum(earlier) - earlier, earlier)
        return Pairs(first, second, self._link(ends[first], ends[second]))

    def _link(self, high: Indices, low: Indices) -> Indices:
        """The slots of these links, with new ones for those that were not there."""
        keys = np.append(self.keys, high * len(self.entries) + low)
        # To give `firsts` it sorts by merging, which is quick on keys that are largely in order.
        merged, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        old, wanted = np.split(places, [len(self.keys)])
        new = np.flatnonzero(firsts >= len(old))
        slots = np.empty(len(merged), int)
        slots[old] = self._slots
        slots[new] = self.length + np.arange(len(new))
        self.keys = merged
        self._slots = slots
        self.length += len(new)
        return slots[wanted]
