"""Sets of entries of the parameters, one set for each number in an array.

The array of sets has one more axis, padded with `NONE`, and may broadcast along the others. Sets
that grow too large are replaced by their union, which loses sparsity and never an entry.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..common import Indices, Shape
from ..linalg.pattern import NONE, distinct

NARROW = 64  # entries in each set, however many sets there are
_MOST_NUMBERS = 2**23  # in an array of wider ones


def are_too_wide(count: int, width: int) -> bool:
    return width > NARROW and count * width > _MOST_NUMBERS


def is_common(sets: Indices) -> bool:
    """Whether one set serves every number."""
    return sets.size == sets.shape[-1]


def is_wide(sets: Indices) -> bool:
    return sets.shape[-1] > NARROW


def is_wide_and_common(sets: Indices) -> bool:
    return is_common(sets) and is_wide(sets)


def would_be_too_wide(sets: Sequence[Indices], count: int, width: int) -> bool:
    """Whether so many sets, so wide, are not worth making from these."""
    return are_too_wide(count, width) or any(map(is_wide_and_common, sets))


def merged(sets: Sequence[Indices], axes: int) -> Indices:
    """One set for an array with so many `axes`, with everything in it."""
    entries = sets[0].ravel() if len(sets) == 1 else np.concatenate([s.ravel() for s in sets])
    entries = distinct(entries)
    return entries[entries != NONE].reshape((1,) * axes + (-1,))


def tidied(sets: Indices) -> Indices:
    """Without repeats, and no wider than the largest set needs."""
    if sets.shape[-1] > 1:
        sets = np.sort(sets, axis=-1)
        repeated = sets[..., 1:] == sets[..., :-1]
        if repeated.any():
            sets[..., 1:][repeated] = NONE
            sets.sort(axis=-1)
        used = (sets != NONE).reshape(-1, sets.shape[-1]).any(axis=0)
        sets = sets[..., int(np.argmax(used)) if used.any() else -1 :]
    if are_too_wide(prod(sets.shape[:-1]), sets.shape[-1]):
        return merged([sets], sets.ndim - 1)
    return sets


def union(sets: Sequence[Indices], axes: int) -> Indices:
    """Number by number."""
    sets = [
        each if each.ndim > axes else each.reshape((1,) * (axes + 1 - each.ndim) + each.shape)
        for each in sets
    ]
    if all(each is sets[0] or np.array_equal(each, sets[0]) for each in sets[1:]):
        return sets[0]
    shape = np.broadcast_shapes(*(each.shape[:-1] for each in sets))
    if would_be_too_wide(sets, prod(shape), sum(each.shape[-1] for each in sets)):
        return merged(sets, axes)
    return tidied(np.concatenate([in_full(each, shape) for each in sets], axis=-1))


def linked_by_product(factors: Sequence[Indices], axes: int) -> Indices:
    """Cliques that cover a product's links. In u * (Q @ u) an entry's neighbours do not meet."""
    single, *others = sorted(factors, key=lambda each: each.shape[-1])
    if len(others) != 1 or single.shape[-1] > 1 or is_wide(others[0]):
        return union(factors, axes)
    return np.stack(np.broadcast_arrays(single, others[0]), axis=-1)


def along(sets: Indices, axes: Sequence[int]) -> Indices:
    """The union along these axes, which keep a length of 1."""
    kept = [axis for axis in range(sets.ndim - 1) if axis not in axes]
    shape = [1 if axis in axes else length for axis, length in enumerate(sets.shape[:-1])]
    return tidied(sets.transpose(*kept, *axes, sets.ndim - 1).reshape(*shape, -1))


def in_full(sets: Indices, shape: Shape) -> Indices:
    return np.broadcast_to(sets, (*shape, sets.shape[-1]))


def widened(sets: Indices, width: int) -> Indices:
    if sets.shape[-1] == width:
        return sets
    padding = [(0, 0)] * (sets.ndim - 1) + [(width - sets.shape[-1], 0)]
    return np.pad(sets, padding, constant_values=NONE)


def delayed(first: Indices | None, later: Indices | None, shape: Shape, order: slice) -> Indices:
    """Along the first axis in this `order`: the `first` sets, then all but the last `later`."""
    given = [np.array([NONE]) if each is None else each for each in (first, later)]
    width = max(each.shape[-1] for each in given)
    if width > NARROW:
        return merged(given, len(shape))
    head, rest = (in_full(widened(each, width), shape)[order] for each in given)
    return tidied(np.concatenate([head[:1], rest[:-1]])[order])


def collected(places: Indices, sets: Indices, shape: Shape) -> Indices:
    """The union of the `sets` that go to each flat place in an array of this `shape`."""
    span = int(sets.max(initial=0)) + 1
    inside = (places < prod(shape))[..., None] & (sets != NONE)
    place, entry = np.divmod(distinct((places[..., None] * span + sets)[inside]), span)
    rank = np.arange(len(place)) - place.searchsorted(place)
    width = rank.max(initial=0) + 1
    if are_too_wide(prod(shape), width):
        return merged([entry], len(shape))
    result = np.full((prod(shape), width), NONE)
    result[place, rank] = entry
    return result.reshape(*shape, width)


def without_repeats(sets: Indices) -> Indices:
    """The distinct sets, as rows. They are told apart by a 64-bit hash."""
    rows = sets.reshape(-1, sets.shape[-1])
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64)
    return rows[np.unique(rows.astype(np.uint64) @ (2 * factors + 1), return_index=True)[1]]
