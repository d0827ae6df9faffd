"""The order in which a sparse Hessian is eliminated, worked out once from its pattern.

Each round eliminates entries that are not linked to each other, and so can be done all at once.
That one rule takes independent blocks a place at a time, nested factors from the finest up, a
series by cyclic reduction, and the largest of crossed factors first. What is left is dense.
"""

from typing import NamedTuple

import numpy as np

from ..common import Indices, Mask
from ..plan import LATENT_DENSE_LIMIT, LATENT_LINKS
from .pattern import Pattern, distinct, refuse_if_dense, scrambled

# Beside one update at computed indices: a multiplication within BLAS, a number in a dense array
# outside it, and a link's share of the bookkeeping here, which is done once for a whole fit.
_BLAS_COST, _DENSE_COST, _LINK_COST = 1 / 400, 1 / 3, 1 / 8
_SWEEPS = 3  # to choose a round's pivots; more would add only a few


class Pairs(NamedTuple):
    """Each pair of links at one pivot, and the slot that eliminating the pivot changes."""

    first: Indices
    second: Indices
    slots: Indices


class Front(NamedTuple):
    """The same for pivots that share most of their neighbours, as a dense matrix."""

    places: Indices  # of each link's other end, among the neighbours
    slots: Indices  # (neighbour, neighbour)


class Round(NamedTuple):
    """Pivots, and their links to what is eliminated later, in order of pivot."""

    pivots: Indices
    slots: Indices
    owners: Indices  # positions among the pivots
    ends: Indices
    fill: Pairs | Front


class Core(NamedTuple):
    """The entries that are left, and the lower triangle of their matrix."""

    entries: Indices
    slots: Indices
    places: Indices  # flat


class Ordering(NamedTuple):
    size: int
    length: int  # the pattern's slots, followed by those that fill in
    rounds: tuple[Round, ...]
    core: Core


def order(pattern: Pattern, kinds: Indices, most_rounds: float) -> Ordering:
    """Entries of one kind, such as the levels of a factor, are best eliminated together."""
    graph, rounds, updates = _Graph(pattern), list[Round](), 0.0
    while len(graph.entries) and len(rounds) < most_rounds:
        degrees = graph.degrees()
        chosen = graph.independent(degrees, kinds[graph.entries])
        left, after = len(degrees), len(degrees) - int(chosen.sum())
        pairs = _pairs(degrees[chosen])
        front = graph.front_cost(chosen)
        cost = min(pairs, front) + _LINK_COST * len(graph.keys)
        if left <= LATENT_DENSE_LIMIT and cost >= _BLAS_COST * (left**3 - after**3):
            break
        # Degrees seldom fall, so this much at least stands between here and a core that fits.
        ahead = _pairs(np.sort(degrees[~chosen])[: max(after - LATENT_DENSE_LIMIT, 0)])
        updates += min(pairs, front)
        if updates + ahead > LATENT_LINKS or after == left:
            refuse_if_dense(left)
            break
        rounds.append(graph.eliminate(chosen, dense=front < pairs))
    return Ordering(pattern.size, graph.length, tuple(rounds), graph.core())


def _pairs(degrees: Indices) -> int:
    return int(degrees @ (degrees - 1)) // 2


class _Graph:
    """The entries that are left, with their links as sorted keys of positions among them."""

    def __init__(self, pattern: Pattern) -> None:
        self.entries, self.length = np.arange(pattern.size), pattern.length
        self.keys, self._slots = pattern.keys, pattern.size + np.arange(len(pattern.keys))
        self._high, self._low = pattern.rows, pattern.columns

    def degrees(self) -> Indices:
        return np.bincount(np.append(self._high, self._low), minlength=len(self.entries))

    def independent(self, degrees: Indices, kinds: Indices) -> Mask:
        """Those that rank below all their neighbours, by Luby's method."""
        size, high, low = len(degrees), self._high, self._low
        typical = (np.bincount(kinds, degrees) / np.bincount(kinds).clip(1))[kinds]
        # One with more links than this costs less in the dense core.
        open_ = degrees**2.0 <= 6 * _BLAS_COST * size**2
        chosen, ties = np.zeros(size, bool), degrees * size + scrambled(size)
        higher = np.where(
            typical[high] == typical[low], ties[high] > ties[low], typical[high] > typical[low]
        )
        worse, better = np.where(higher, high, low), np.where(higher, low, high)
        for _ in range(_SWEEPS):
            winners = open_.copy()
            winners[worse[open_[better]]] = False
            chosen |= winners
            open_ &= ~winners
            open_[worse[winners[better]]] = False
        return chosen

    def front_cost(self, chosen: Mask) -> float:
        ends = np.append(self._low[chosen[self._high]], self._high[chosen[self._low]])
        pivots, width = float(chosen.sum()), float(np.count_nonzero(np.bincount(ends)))
        return pivots * width * (_DENSE_COST + _BLAS_COST * 3 * width) + width**2

    def eliminate(self, chosen: Mask, dense: bool) -> Round:
        high, low, left = self._high, self._low, self.entries[~chosen]
        size, position = len(left), np.cumsum(~chosen) - 1
        touched = chosen[high] | chosen[low]
        # Keys are sorted, so a stable sort leaves each pivot's links in order of their other ends.
        pivot = np.where(chosen[high], high, low)[touched]
        by_pivot = np.argsort(pivot, kind="stable")
        owners = (np.cumsum(chosen) - 1)[pivot[by_pivot]]
        ends = position[((high + low)[touched] - pivot)[by_pivot]]
        pivots, slots = self.entries[chosen], self._slots[touched][by_pivot]
        self.keys = position[high[~touched]] * size + position[low[~touched]]
        self.entries, self._slots = left, self._slots[~touched]

        fill: Pairs | Front
        if dense:
            neighbours = distinct(ends)
            square, (first, second) = (
                np.diag(left[neighbours]),
                np.tril_indices(len(neighbours), -1),
            )
            linked = self._link(neighbours[first] * size + neighbours[second])
            square[first, second] = square[second, first] = linked
            fill = Front(neighbours.searchsorted(ends), square)
        else:
            earlier = np.arange(len(owners)) - owners.searchsorted(owners)
            first = np.repeat(np.arange(len(owners)), earlier)
            second = first - 1 - np.arange(len(first))
            second += np.repeat(np.cumsum(earlier) - earlier, earlier)
            fill = Pairs(first, second, self._link(ends[first] * size + ends[second]))
        self._high, self._low = np.divmod(self.keys, max(size, 1))
        return Round(pivots, slots, owners, left[ends], fill)

    def _link(self, keys: Indices) -> Indices:
        """The slots of these links, with new ones for those that were not there."""
        merged, places = np.unique(np.append(self.keys, keys), return_inverse=True)
        slots = np.full(len(merged), -1)
        slots[places[: len(self.keys)]] = self._slots
        new = np.flatnonzero(slots < 0)
        slots[new] = self.length + np.arange(len(new))
        wanted = slots[places[len(self.keys) :]]
        self.keys, self._slots, self.length = merged, slots, self.length + len(new)
        return wanted

    def core(self) -> Core:
        diagonal = np.arange(len(self.entries)) * (len(self.entries) + 1)
        return Core(
            self.entries, np.append(self.entries, self._slots), np.append(diagonal, self.keys)
        )
