"""Host arrays that XLA on the CPU can read in place."""

from math import prod
from typing import Any

import numpy as np

from .common import Array

ALIGNMENT = 64  # bytes; XLA copies an array that starts anywhere else


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    spare = np.empty(prod(shape) + ALIGNMENT, dtype)
    first = -spare.ctypes.data % ALIGNMENT // spare.itemsize
    return spare[first : first + prod(shape)].reshape(shape)


def aligned(array: Array) -> Array:
    """A large NumPy array, copied here if XLA would have to copy it.

    NumPy asks for huge pages and XLA does not. They are quicker to fill, and to read at random.
    """
    if not isinstance(array, np.ndarray) or array.nbytes < 2**20:
        return array
    if array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def window(column: Array, start: int, size: int) -> tuple[Array, int] | None:
    """An aligned flat view around `size` rows and where they start in it, if there is room."""
    if not (isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned):
        return None
    flat, width = np.asarray(column).reshape(-1), prod(column.shape[1:])
    skew = flat[start * width :].ctypes.data % ALIGNMENT // flat.itemsize
    first = start * width - skew
    last = first + size * width + ALIGNMENT
    return (flat[first:last], skew) if first >= 0 and last <= len(flat) else None


def empty_window(shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """A new window of the same length, and the rows in it, which start at its start."""
    flat = aligned_empty((prod(shape) + ALIGNMENT,), dtype)
    return flat, flat[: prod(shape)].reshape(shape)
