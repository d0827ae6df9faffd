"""JAX's primitives that read or write at computed indices, in NumPy."""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from numpy.lib.stride_tricks import sliding_window_view

from ..common import Indices, Shape
from ..sparse import Compressed
from ..tracing.jaxprs import aval
from .elementwise import Operation


def dynamic_slice(eqn: JaxprEqn) -> Operation:
    sizes = eqn.params["slice_sizes"]
    return lambda x, *starts: x[_window(x.shape, starts, sizes)]


def dynamic_update_slice(eqn: JaxprEqn) -> Operation:
    def update(x: np.ndarray, new: np.ndarray, *starts: np.integer) -> np.ndarray:
        x = np.array(x)
        x[_window(x.shape, starts, new.shape)] = new
        return x

    return update


def gather(eqn: JaxprEqn) -> Operation | None:
    if not all(aval(atom).size for atom in [eqn.invars[0], *eqn.outvars]):
        return None
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]
    return _gather(numbers, sizes, eqn.params["fill_value"] if fills else None)


def destinations(eqn: JaxprEqn) -> Operation | None:
    """From a scatter's indices, the flat place of each update; one past the end if it has none.

    That is the transposed gather, applied to the operand's positions.
    """
    operand, _, updates = map(aval, eqn.invars)
    if not (operand.size and updates.size):
        return None
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (updates.shape[axis] for axis in numbers.update_window_dims)
    locate = _gather(
        lax.GatherDimensionNumbers(
            offset_dims=numbers.update_window_dims,
            collapsed_slice_dims=numbers.inserted_window_dims,
            start_index_map=numbers.scatter_dims_to_operand_dims,
            operand_batching_dims=numbers.operand_batching_dims,
            start_indices_batching_dims=numbers.scatter_indices_batching_dims,
        ),
        [1 if axis in dropped else next(windows) for axis in range(operand.ndim)],
        None if eqn.params["mode"] == lax.GatherScatterMode.CLIP else operand.size,
    )
    return lambda indices: locate(np.arange(operand.size).reshape(operand.shape), indices)


def scatter(combine: np.ufunc | None, eqn: JaxprEqn) -> Operation | None:
    locate = destinations(eqn)
    if locate is None:
        return None

    def write(x: np.ndarray, indices: Indices, new: np.ndarray) -> np.ndarray:
        places = locate(indices).ravel()
        flat = np.append(x, x.flat[0])  # the spare entry takes what is out of range
        if combine is None:
            flat[places] = new.ravel()
        else:
            combine.at(flat, places, new.ravel())
        return flat[:-1].reshape(x.shape)

    return write


def sparse_product(eqn: JaxprEqn) -> Operation:
    """By SciPy. Leading axes make one block-diagonal matrix."""
    width = eqn.params["width"]
    result = aval(eqn.outvars[0])

    def product(*operands: np.ndarray) -> np.ndarray:
        *arrays, rows, dense = operands
        matrix = Compressed.of(Compressed(*arrays).rows(rows.ravel(), width))
        blocks = prod(rows.shape[:-1])
        if blocks > 1:
            lengths = np.diff(matrix.starts[:: rows.shape[-1]])
            columns = matrix.columns + width * np.arange(blocks).repeat(lengths)
            matrix = Compressed(matrix.values, columns, matrix.starts.astype(columns.dtype))
        form = matrix.transpose if eqn.params["transposed"] else matrix.matrix
        found = form(blocks * width) @ dense.reshape(prod(dense.shape[:-1]), dense.shape[-1])
        return np.asarray(found, result.dtype).reshape(result.shape)

    return product


def _window(shape: Shape, starts: Sequence[np.integer], sizes: Shape) -> tuple[slice, ...]:
    firsts = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _gather(
    numbers: lax.GatherDimensionNumbers, sizes: Sequence[int], fill: float | None
) -> Operation:
    """Index a view of all windows of these sizes. One out of range is clamped, or is `fill`."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = [size for axis, size in enumerate(sizes) if axis not in dropped]

    @cache
    def order(axes: int) -> list[int]:
        """That of the result's, which come as those of the batch and then those of a window."""
        batch = [axis for axis in range(axes) if axis not in numbers.offset_dims]
        return np.argsort([*batch, *numbers.offset_dims]).tolist()

    def read(x: np.ndarray, indices: Indices) -> np.ndarray:
        batch = indices.shape[:-1]
        outside = np.False_
        starts = [np.broadcast_to(0, batch)] * x.ndim
        for k, axis in enumerate(numbers.start_index_map):
            wanted = indices[..., k].astype(int, copy=False)
            starts[axis] = wanted
            last = x.shape[axis] - sizes[axis]
            if wanted.min(initial=0) < 0 or wanted.max(initial=0) > last:
                starts[axis] = np.minimum(np.maximum(wanted, 0), last)
                outside = outside | (starts[axis] != wanted)
        for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            starts[axis] = np.indices(batch, sparse=True)[along]
        result = _windows(x, starts, sizes).reshape((*batch, *window))
        if fill is not None and outside.any():
            outside = outside.reshape(batch + (1,) * len(window))
            result = np.where(outside, np.array(fill, x.dtype), result)
        result = result.transpose(order(result.ndim))
        return np.asarray(result, order="C")  # NumPy is slow on operands of mixed layouts

    return read


def _windows(x: np.ndarray, starts: Sequence[Indices], sizes: Sequence[int]) -> np.ndarray:
    """Those that begin at `starts`, whose axes come first."""
    if sizes[-1:] == (1,) and sizes[:-1] == x.shape[:-1]:  # whole columns, read in memory's order
        columns = np.broadcast_arrays(*starts)[-1].ravel()
        return np.moveaxis(x.take(columns, -1), -1, 0)
    windows = x if prod(sizes) == 1 else sliding_window_view(x, tuple(sizes))
    return np.asarray(windows[tuple(starts)])
