"""Rows go to a device once, for a fit and for all that is asked of it afterwards.

A copy is known by its contents, so data that have been changed in place are never taken for it.
It lasts while anything uses it, and the latest fit's for as long as that fit does.
"""

import hashlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np

_BYTES_A_THREAD = 2**24  # a digest lets go of Python's lock, and several keep up with a transfer

_copies: WeakValueDictionary[Hashable, jax.Array] = WeakValueDictionary()
_latest: WeakKeyDictionary[object, list[jax.Array]] = WeakKeyDictionary()


def copy_of(
    array: np.ndarray, where: Hashable, send: Callable[[np.ndarray], jax.Array]
) -> jax.Array:
    """The one that is there already, or else `send(array)`."""
    key = where, array.shape, array.dtype, _digest(array)
    found = _copies.get(key)
    if found is None:
        found = _copies[key] = send(array)
    return found


def keep_for(owner: object) -> None:
    """The copies that are in use now stay until the `owner` goes, or another needs the room."""
    _latest[owner] = list(_copies.values())


def make_room_for(owner: object) -> None:
    if owner not in _latest:
        _latest.clear()


def bytes_kept() -> int:
    """On each device. They are as good as free to the owner, who would only send them again."""
    kept = (array for arrays in list(_latest.values()) for array in arrays)
    return sum(array.addressable_shards[0].data.nbytes for array in kept)


def _digest(array: np.ndarray) -> tuple[bytes, ...]:
    def of_part(part: np.ndarray) -> bytes:
        return hashlib.sha1(np.ascontiguousarray(part).data, usedforsecurity=False).digest()

    parts = np.array_split(np.atleast_1d(array), array.nbytes // _BYTES_A_THREAD + 1)
    with ThreadPoolExecutor() as pool:
        return tuple(pool.map(of_part, parts))
