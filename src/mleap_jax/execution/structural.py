"""JAX's primitives that move, reduce or factor whole arrays, in NumPy.

Each rule reads an equation once, and returns a function of its operands, or None if it cannot.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from operator import itemgetter, methodcaller

import numpy as np
import scipy
from jax.extend.core import JaxprEqn

from ..common import Shape
from ..linalg import dense
from ..tracing import determinants
from ..tracing.jaxprs import aval
from . import indexed
from .elementwise import Operation

Rule = Callable[[JaxprEqn], Operation | None]


def _shape(eqn: JaxprEqn) -> Shape:
    return aval(eqn.outvars[0]).shape


def _reshape(eqn: JaxprEqn) -> Operation:
    shape = _shape(eqn)
    order = eqn.params["dimensions"]
    if eqn.primitive.name == "reshape" and order is not None:
        return lambda x: x.transpose(order).reshape(shape)
    return methodcaller("reshape", shape)


def _slice(eqn: JaxprEqn) -> Operation:
    start = eqn.params["start_indices"]
    stop = eqn.params["limit_indices"]
    return itemgetter(tuple(map(slice, start, stop, eqn.params["strides"] or [1] * len(start))))


def _split(eqn: JaxprEqn) -> Operation:
    before = (slice(None),) * eqn.params["axis"]
    edges = np.cumsum([0, *eqn.params["sizes"]])
    parts = [(*before, slice(start, stop)) for start, stop in pairwise(edges)]
    return lambda x: [x[part] for part in parts]


def _pad(eqn: JaxprEqn) -> Operation:
    """Negative padding is applied afterwards, as a slice."""
    padded = []
    inside = []
    kept = []
    for size, (low, high, between) in zip(aval(eqn.invars[0]).shape, eqn.params["padding_config"]):
        start = max(low, 0)
        span = size + max(size - 1, 0) * between
        padded.append(start + span + max(high, 0))
        inside.append(slice(start, start + span, between + 1))
        kept.append(slice(start - low, start + span + high))

    def pad(x: np.ndarray, value: np.ndarray) -> np.ndarray:
        result = np.full(padded, value)
        result[tuple(inside)] = x
        return result[tuple(kept)]

    return pad


def _iota(eqn: JaxprEqn) -> Operation:
    counts = np.indices(_shape(eqn), eqn.params["dtype"], sparse=True)[eqn.params["dimension"]]
    return partial(np.full, _shape(eqn), counts)


def _reduction(ufunc: np.ufunc, eqn: JaxprEqn) -> Operation | None:
    if ufunc.identity is None and not aval(eqn.invars[0]).size:
        return None
    return partial(ufunc.reduce, axis=tuple(eqn.params["axes"]), dtype=aval(eqn.outvars[0]).dtype)


def _position(name: str, eqn: JaxprEqn) -> Operation:
    find = methodcaller(name, *eqn.params["axes"])
    dtype = eqn.params["index_dtype"]
    return lambda x: find(x).astype(dtype)


def _cumulative(ufunc: np.ufunc, eqn: JaxprEqn) -> Operation:
    axis = eqn.params["axis"]
    accumulate = partial(ufunc.accumulate, axis=axis, dtype=aval(eqn.outvars[0]).dtype)
    if eqn.params["reverse"]:
        return lambda x: np.flip(accumulate(np.flip(x, axis)), axis)
    return accumulate


def _sort(eqn: JaxprEqn) -> Operation:
    axis = eqn.params["dimension"]
    keys = eqn.params["num_keys"]

    def sort(*operands: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(operands[:keys][::-1], axis)
        return [np.take_along_axis(operand, order, axis) for operand in operands]

    return sort


def _dot_general(eqn: JaxprEqn) -> Operation | None:
    """As a stack of matrix products, which NumPy hands to BLAS."""
    summed, batch = eqn.params["dimension_numbers"]
    left, right, result = map(aval, [*eqn.invars, *eqn.outvars])
    free = [
        [axis for axis in range(operand.ndim) if axis not in (*summed[side], *batch[side])]
        for side, operand in enumerate((left, right))
    ]

    def grouped(shape: Shape, *groups: Sequence[int]) -> tuple[list[int], list[int]]:
        order = [axis for group in groups for axis in group]
        return order, [prod(shape[axis] for axis in group) for group in groups]

    left_order, left_shape = grouped(left.shape, batch[0], free[0], summed[0])
    right_order, right_shape = grouped(right.shape, batch[1], summed[1], free[1])
    multiply: np.ufunc = np.multiply if left_shape[-1] == 1 else np.matmul

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a = a.transpose(left_order).reshape(left_shape)
        b = b.transpose(right_order).reshape(right_shape)
        return multiply(a, b, dtype=result.dtype).reshape(result.shape)

    return dot


def _triangular_solve(eqn: JaxprEqn) -> Operation | None:
    """Each form is turned into U x = b, for which `np.linalg.solve` is back substitution."""
    left = eqn.params["left_side"]
    unit = eqn.params["unit_diagonal"]
    transposed = eqn.params["transpose_a"] == left
    order = slice(None, None, 1 if eqn.params["lower"] == transposed else -1)

    def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        upper = np.triu((a.mT if transposed else a)[..., order, order])
        diagonal = np.einsum("...ii->...i", upper)
        # A zero would raise.
        diagonal[...] = 1 if unit else np.where(diagonal == 0, np.nan, diagonal)
        x = np.linalg.solve(upper, (b if left else b.mT)[..., order, :])[..., order, :]
        return x if left else x.mT

    return None if aval(eqn.outvars[0]).dtype.kind == "c" else solve


def _convolution(eqn: JaxprEqn) -> Operation | None:
    """Without groups or dilation, as `jnp.convolve` and `toeplitz` use it."""
    params = eqn.params
    left, right, out = eqn.params["dimension_numbers"]
    groups = params["feature_group_count"], params["batch_group_count"]
    if {*groups, *params["lhs_dilation"], *params["rhs_dilation"], *params["window_strides"]} != {
        1
    }:
        return None
    if np.min(params["padding"], initial=0) < 0:
        return None
    space = tuple(range(2, len(left)))

    def convolve(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        x = x.transpose(left)
        kernel = kernel.transpose(right)
        x = np.pad(x, [(0, 0), (0, 0), *params["padding"]])
        windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[2:], space)
        result = np.tensordot(windows, kernel, ([1, *range(x.ndim, windows.ndim)], [1, *space]))
        return np.moveaxis(result, -1, 1).transpose(np.argsort(out))

    return convolve


def _lu(eqn: JaxprEqn) -> Operation:
    def factor(matrices: np.ndarray) -> list[np.ndarray]:
        factors, pivots, permutations = (np.empty(v.shape, v.dtype) for v in map(aval, eqn.outvars))
        (getrf,) = scipy.linalg.get_lapack_funcs(["getrf"], [matrices])
        for index in np.ndindex(matrices.shape[:-2]):
            factors[index], pivots[index], _ = getrf(matrices[index])
            order = list(range(matrices.shape[-2]))
            for row, pivot in enumerate(pivots[index]):
                order[row], order[pivot] = order[pivot], order[row]
            permutations[index] = order
        return [factors, pivots, permutations]

    return factor


def _platform_index(eqn: JaxprEqn) -> Operation:
    suits = [names is None or "cpu" in names for names in eqn.params["platforms"]]
    return partial(np.int32, suits.index(True))


def _empty(eqn: JaxprEqn) -> Operation:
    return partial(np.zeros, _shape(eqn), aval(eqn.outvars[0]).dtype)


STRUCTURAL: dict[str, Rule] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda eqn: methodcaller("transpose", eqn.params["permutation"]),
    "rev": lambda eqn: partial(np.flip, axis=eqn.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "concatenate": lambda eqn: lambda *parts: np.concatenate(parts, eqn.params["dimension"]),
    "stack": lambda eqn: lambda *parts: np.stack(parts, eqn.params["axis"]),
    "unstack": lambda eqn: lambda x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    "tile": lambda eqn: partial(np.tile, reps=eqn.params["reps"]),
    "pad": _pad,
    "iota": _iota,
    "empty": _empty,
    "empty2": _empty,
    "platform_index": _platform_index,
    "reduce_sum": partial(_reduction, np.add),
    "reduce_prod": partial(_reduction, np.multiply),
    "reduce_max": partial(_reduction, np.maximum),
    "reduce_min": partial(_reduction, np.minimum),
    "reduce_and": partial(_reduction, np.bitwise_and),
    "reduce_or": partial(_reduction, np.bitwise_or),
    "argmax": partial(_position, "argmax"),
    "argmin": partial(_position, "argmin"),
    "cumsum": partial(_cumulative, np.add),
    "cumprod": partial(_cumulative, np.multiply),
    "cummax": partial(_cumulative, np.maximum),
    "cummin": partial(_cumulative, np.minimum),
    "cumlogsumexp": partial(_cumulative, np.logaddexp),
    "sort": _sort,
    "dot_general": _dot_general,
    "sparse_product": indexed.sparse_product,
    "log_determinant": lambda eqn: partial(determinants.on_host, **eqn.params),
    "conv_general_dilated": _convolution,
    "cholesky": lambda eqn: dense.cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "dynamic_slice": indexed.dynamic_slice,
    "dynamic_update_slice": indexed.dynamic_update_slice,
    "gather": indexed.gather,
    "scatter": partial(indexed.scatter, None),
    "scatter-add": partial(indexed.scatter, np.add),
    "scatter-sub": partial(indexed.scatter, np.subtract),
    "scatter-mul": partial(indexed.scatter, np.multiply),
    "scatter-min": partial(indexed.scatter, np.minimum),
    "scatter-max": partial(indexed.scatter, np.maximum),
}
