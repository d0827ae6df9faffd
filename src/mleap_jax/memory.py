"""Host arrays in the forms that suit JAX: aligned for XLA to read in place, or copied."""

from math import prod
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from .common import Array, Shape

ALIGNMENT = 64  # bytes; XLA copies an array that starts anywhere else
_HUGE_PAGE = 2**20  # bytes; a smaller array gains nothing from one


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    spare = np.empty(prod(shape) + ALIGNMENT, dtype)
    first = -spare.ctypes.data % ALIGNMENT // spare.itemsize
    return spare[first : first + prod(shape)].reshape(shape)


def aligned(array: Array) -> Array:
    """A large NumPy array, copied here if XLA would have to copy it.

    NumPy asks for huge pages and XLA does not. They are quicker to fill, and to read at random.
    """
    if not isinstance(array, np.ndarray) or array.nbytes < _HUGE_PAGE:
        return array
    if array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def unpinned(constant: Any) -> Any:
    """JAX pins a NumPy array to the precision of any live trace of it, so leave the user's be."""
    if isinstance(constant, jax.Array | int | float) or getattr(constant, "weak_type", False):
        return constant
    return np.array(constant)


def window(column: object, start: int, size: int) -> tuple[np.ndarray, int] | None:
    """An aligned flat view around `size` rows and where they start in it, if there is room."""
    if not (isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned):
        return None
    flat = np.asarray(column).reshape(-1)
    width = prod(column.shape[1:])
    skew = flat[start * width :].ctypes.data % ALIGNMENT // flat.itemsize
    first = start * width - skew
    last = first + size * width + ALIGNMENT
    return (flat[first:last], skew) if first >= 0 and last <= len(flat) else None


def empty_window(shape: Shape, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """A new window of the same length, and the rows in it, which start at its start."""
    flat = aligned_empty((prod(shape) + ALIGNMENT,), dtype)
    return flat, flat[: prod(shape)].reshape(shape)
