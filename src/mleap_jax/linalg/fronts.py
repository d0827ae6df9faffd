"""The plan of a multifrontal factorisation: Liu (1992), The multifrontal method.

A front is a dense matrix. LAPACK eliminates its pivots, and what that leaves on its other entries
is added into its parent's. A matrix that is dense already is a single front.
"""

from typing import NamedTuple

import numpy as np
import scipy

from ..common import Indices
from .pattern import NONE, distinct, refuse_if_dense, refuse_if_many
from .trees import Tree

# Beside one update at computed indices: a multiplication within BLAS, and Python's part in a front.
BLAS_COST = 1 / 400
FRONT_COST = 10_000
_WASTE = 2  # of that, in the zeros of one front; its solves and its inverse pay for Python too
_SMALL = 300  # entries; so few are factored as one front sooner than they are ordered
_DENSE_SHARE = 0.1  # of the pairs; with so many linked, nearly all will fill in
_HUB_DEGREE = 10  # times the root of the size, as in AMD: such entries would stall the ordering
_EXPANDING = 0.25  # of the entries; a lattice never has so many at one distance from a corner


class Graph(NamedTuple):
    """Some entries of a matrix, and their links as positions among them."""

    entries: Indices
    high: Indices
    low: Indices
    slots: Indices  # of the links


class Front(NamedTuple):
    pivots: Indices
    others: Indices  # eliminated later, and linked to the pivots by then
    slots: Indices  # of the matrix's own entries in the pivots' columns
    places: Indices  # of those in the front's lower triangle, flat and by columns
    parent: int = NONE
    within_parent: Indices | None = None  # the position of each of the `others`

    @property
    def width(self) -> int:
        return len(self.pivots) + len(self.others)


def fronts_of(graph: Graph, largest: int) -> tuple[Front, ...]:
    """Each comes before its parent. None may be wider than `largest`."""
    size = len(graph.entries)
    if size <= _SMALL or 2 * len(graph.slots) >= _DENSE_SHARE * size**2:
        refuse_if_dense(size, largest)
        return _assembled(graph, np.arange(size), np.zeros(size, int)) if size else ()
    place = _minimum_degree(graph, largest)
    ends = place[graph.high], place[graph.low]
    tree = Tree.of(np.maximum(*ends), np.minimum(*ends), size)
    refuse_if_dense(int(tree.counts.max()) + 1, largest)
    refuse_if_many(tree.counts.sum())
    place = tree.place[place]
    return _assembled(graph, place, _amalgamated(tree)[place])


def _minimum_degree(graph: Graph, largest: int) -> Indices:
    """Each entry's place in SuperLU's ordering, which SciPy gives only with some factorisation."""
    size = len(graph.entries)
    degrees = np.bincount(np.append(graph.high, graph.low), minlength=size)
    is_hub = degrees > _HUB_DEGREE * np.sqrt(size)
    plain = ~(is_hub[graph.high] | is_hub[graph.low])
    ends = np.int32(graph.high[plain]), np.int32(graph.low[plain])
    lower = scipy.sparse.csc_array((np.ones(plain.sum()), ends), (size, size))
    if size > 2 * largest:
        widest = _widest_level(lower + lower.T, int(np.argmax(degrees * ~is_hub)))
        if widest > _EXPANDING * size:  # which would take minutes to order
            refuse_if_dense(widest // 2, largest)
    incomplete = scipy.sparse.linalg.spilu(
        (lower + size * scipy.sparse.eye_array(size)).tocsc(),
        drop_tol=1.0,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        options={"SymmetricMode": True},
    )
    return np.argsort(np.argsort(incomplete.perm_c + size * is_hub))


def _widest_level(links: "scipy.sparse.sparray", start: int) -> int:
    """The most entries that lie at one distance from `start`."""
    distances = scipy.sparse.csgraph.dijkstra(links, indices=start, unweighted=True)
    return int(np.bincount(distances[np.isfinite(distances)].astype(int)).max())


def _amalgamated(tree: Tree) -> Indices:
    """The front of each entry. One joins its parent's if the zeros cost less than a front does."""
    size = len(tree.parents)
    others = tree.counts.tolist()
    pivots = [1] * size
    top = list(range(size + 1))
    waste = [0.0] * size  # the cost of the zeros that a front holds so far
    for entry, parent in enumerate(tree.parents.tolist()):
        if parent == size:
            continue
        own = others[entry]
        width = pivots[parent] + others[parent]
        zeros = pivots[entry] * (width - own)
        added = zeros * (2 + BLAS_COST * 3 * (pivots[entry] + width + own))
        if added + waste[entry] <= _WASTE * FRONT_COST + own * own:
            waste[parent] += added + waste[entry]
            pivots[parent] += pivots[entry]
            top[entry] = parent
    tops = np.array(top)
    while not np.array_equal(tops, tops[tops]):
        tops = tops[tops]
    return (np.cumsum(tops == np.arange(size + 1)) - 1)[tops[:-1]]


def _assembled(graph: Graph, place: Indices, front_of: Indices) -> tuple[Front, ...]:
    """The fronts, given each entry's `place` in the order of elimination and its front."""
    by_front = np.lexsort((place, front_of))
    entries = graph.entries[by_front]
    front_of = front_of[by_front]
    number = np.argsort(by_front)
    diagonal = np.arange(len(entries))
    ends = np.append(diagonal, number[graph.high]), np.append(diagonal, number[graph.low])
    by_column = np.argsort(np.minimum(*ends), kind="stable")
    rows = np.maximum(*ends)[by_column]
    columns = np.minimum(*ends)[by_column]
    slots = np.append(entries, graph.slots)[by_column]
    starts = front_of.searchsorted(np.arange(front_of[-1] + 2))
    edges = columns.searchsorted(starts).tolist()

    fronts: list[Front] = []
    children: list[dict[int, Indices]] = [{} for _ in starts]
    for k, (start, stop) in enumerate(zip(starts.tolist(), starts[1:].tolist())):
        own = slice(edges[k], edges[k + 1])
        inside = distinct(np.concatenate([rows[own], *children[k].values()]))
        for child, left in children[k].items():
            fronts[child] = fronts[child]._replace(
                parent=k, within_parent=inside.searchsorted(left)
            )
        others = inside[stop - start :]
        if len(others):
            children[front_of[others[0]]][k] = others
        places = (columns[own] - start) * len(inside) + inside.searchsorted(rows[own])
        fronts.append(Front(entries[start:stop], entries[others], slots[own], places))
    return tuple(fronts)
