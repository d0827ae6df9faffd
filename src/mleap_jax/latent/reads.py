"""Sets of latent entries, one set for each number in an array.

The array of sets has one more axis, padded with `NONE`, and may broadcast along the others. Sets
that grow too large are replaced by their union, which loses sparsity and never an entry.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..common import Indices, Shape
from .pattern import NONE, distinct

WIDEST = 64  # entries in one set among many; numbers that read more are as good as dense


def merged(sets: Sequence[Indices], axes: int) -> Indices:
    """One set for an array with so many `axes`, with everything in it."""
    entries = sets[0].ravel() if len(sets) == 1 else np.concatenate([s.ravel() for s in sets])
    entries = distinct(entries)
    return entries[entries != NONE].reshape((1,) * axes + (-1,))


def tidied(sets: Indices) -> Indices:
    """Without repeats, and no wider than the largest set needs."""
    if sets.shape[-1] > 1:
        sets = np.sort(sets, axis=-1)
        if (repeated := sets[..., 1:] == sets[..., :-1]).any():
            sets[..., 1:][repeated] = NONE
            sets.sort(axis=-1)
        used = (sets != NONE).reshape(-1, sets.shape[-1]).any(axis=0)
        sets = sets[..., min(int(np.argmax(used)), sets.shape[-1] - 1) :]
    return merged([sets], sets.ndim - 1) if sets.shape[-1] > WIDEST else sets


def union(sets: Sequence[Indices], axes: int) -> Indices:
    """Number by number."""
    sets = [each.reshape((1,) * (axes + 1 - each.ndim) + each.shape) for each in sets]
    if all(np.array_equal(each, sets[0]) for each in sets[1:]):
        return sets[0]
    if any(each.shape[-1] > WIDEST for each in sets):
        return merged(sets, axes)
    shape = np.broadcast_shapes(*(each.shape[:-1] for each in sets))
    return tidied(np.concatenate([in_full(each, shape) for each in sets], axis=-1))


def along(sets: Indices, axes: Sequence[int]) -> Indices:
    """The union along these axes, which keep a length of 1."""
    kept = [axis for axis in range(sets.ndim - 1) if axis not in axes]
    shape = [1 if axis in axes else length for axis, length in enumerate(sets.shape[:-1])]
    return tidied(sets.transpose(*kept, *axes, sets.ndim - 1).reshape(*shape, -1))


def in_full(sets: Indices, shape: Shape) -> Indices:
    return np.broadcast_to(sets, (*shape, sets.shape[-1]))


def widened(sets: Indices, width: int) -> Indices:
    padding = [(0, 0)] * (sets.ndim - 1) + [(width - sets.shape[-1], 0)]
    return np.pad(sets, padding, constant_values=NONE)


def delayed(first: Indices | None, later: Indices | None, shape: Shape, order: slice) -> Indices:
    """Along the first axis in this `order`: the `first` sets, then all but the last `later`."""
    given = [np.array([NONE]) if each is None else each for each in (first, later)]
    if (width := max(each.shape[-1] for each in given)) > WIDEST:
        return merged(given, len(shape))
    head, rest = (in_full(widened(each, width), shape)[order] for each in given)
    return tidied(np.concatenate([head[:1], rest[:-1]])[order])


def collected(places: Indices, sets: Indices, shape: Shape) -> Indices:
    """The union of the `sets` that go to each flat place in an array of this `shape`."""
    span, inside = int(sets.max(initial=0)) + 1, (places < prod(shape))[..., None] & (sets != NONE)
    place, entry = np.divmod(distinct((places[..., None] * span + sets)[inside]), span)
    rank = np.arange(len(place)) - place.searchsorted(place)
    if (width := rank.max(initial=0) + 1) > WIDEST:
        return merged([entry], len(shape))
    result = np.full((prod(shape), width), NONE)
    result[place, rank] = entry
    return result.reshape(*shape, width)


def without_repeats(sets: Indices) -> Indices:
    """The distinct sets, as rows. They are told apart by a 64-bit hash."""
    rows = sets.reshape(-1, sets.shape[-1])
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64)
    return rows[np.unique(rows.astype(np.uint64) @ (2 * factors + 1), return_index=True)[1]]
