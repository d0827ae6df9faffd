"""`x @ beta` for a sparse row x, as one primitive that reads the row where it lies.

`nll` is traced as if the row were dense. Its products are then rewritten to take the row's number,
so everything that splits, pads or shuffles rows sees a column of integers and nothing more.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from ..common import Array
from ..sparse import Compressed
from .jaxprs import CALLS, aval, inlined, interpret
from .traced import Traced

# Compiled code takes at once this many times the non-zeros that its rows have on average, so that
# one turn of its loop is nearly always enough; but no more products than this, which take 128 MiB.
_SPARE, _MOST_AT_ONCE = 1.125, 2**24

# Takes a `Compressed` matrix X, row numbers and a dense operand. With no leading axes, it is
# X[rows] @ dense, where `dense` is (width, k); or if `transposed`, X[rows].T @ dense, where it is
# (rows, k). `rows` and `dense` share any leading axes. `label` says which matrix is meant.
product_p = Primitive("sparse_product")


class _Row:
    """Stands for a sparse row, or a group of them, while a jaxpr is rewritten."""

    def __init__(self, number: jax.Array, label: str) -> None:
        self.number = number
        self.label = label


def with_sparse_rows(traced: Traced, labels: Mapping[int, str], name: str) -> Traced:
    """The same function of a row's number, for the inputs at the positions that have `labels`.

    It cannot be evaluated until it is `reading` its matrices.
    """
    if not labels:
        return traced
    avals = traced.avals
    number_type = f"i{avals[min(labels)].dtype.itemsize}"
    for k in labels:
        avals[k] = jax.ShapeDtypeStruct(avals[k].shape[:-1], number_type)
    empty = {
        label: Compressed(np.zeros(1), np.zeros(1, np.int32), np.zeros(1, np.int32))
        for label in labels.values()
    }
    closed = jax.make_jaxpr(partial(_on_sparse_rows, traced, labels, empty, name))(*avals)
    return Traced(closed.jaxpr, closed.consts, traced.parameters, traced, traced.key)


def _on_sparse_rows(
    traced: Traced,
    labels: Mapping[int, str],
    matrices: Mapping[str, Compressed],
    name: str,
    *args: jax.Array,
) -> jax.Array:
    """Evaluate, given row numbers for the inputs that have `labels`."""

    def rule(eqn: JaxprEqn, inputs: list[Any]) -> list[Any] | None:
        sides = [k for k, each in enumerate(inputs) if isinstance(each, _Row)]
        if not sides:
            return None
        row = inputs[sides[0]]
        use = eqn.primitive.name
        if use in ("convert_element_type", "copy") and aval(eqn.outvars[0]).dtype.kind == "f":
            return [row]
        if use in CALLS and not use.startswith("custom"):
            return inlined(eqn, inputs, rule)
        if use == "dot_general" and len(sides) == 1:
            summed, shared = eqn.params["dimension_numbers"]
            if tuple(summed[sides[0]]) == (np.ndim(row.number),) and not shared[0]:
                return [_times(eqn, sides[0], row, matrices[row.label], inputs[1 - sides[0]])]
        raise _misuse(name, row.label, f"in `{use}`")

    given: list[Any] = [_Row(arg, labels[k]) if k in labels else arg for k, arg in enumerate(args)]
    (result,) = interpret(traced.jaxpr, traced.consts, given, rule)
    if isinstance(result, _Row):
        raise _misuse(name, result.label, "as its result")
    return result


def _misuse(name: str, label: str, use: str) -> TypeError:
    return TypeError(
        f"`{name}` uses a row of {label} {use}, but that is sparse, and can only be multiplied by "
        "a vector or a matrix, as in `x @ beta`. Write "
        "`x.sum()` as `x @ jnp.ones(len(x))`. Pass any column that is needed by itself as another "
        "argument."
    )


def _times(eqn: JaxprEqn, side: int, row: _Row, matrix: Compressed, dense: Array) -> jax.Array:
    (axis,) = eqn.params["dimension_numbers"][0][1 - side]
    result = aval(eqn.outvars[0])
    dense = jnp.moveaxis(jnp.asarray(dense, result.dtype), axis, 0)
    rows = jnp.ravel(row.number)
    flat = dense.reshape(len(dense), prod(dense.shape[1:]))
    how = {"label": row.label, "width": len(dense), "transposed": False}
    product = product_p.bind(*matrix, rows, flat, **how)
    return (product.T if side else product).reshape(result.shape)


def products_in(jaxpr: Jaxpr) -> list[JaxprEqn]:
    return [eqn for eqn in jaxpr.eqns if eqn.primitive is product_p]


def reading(traced: Traced, matrices: Mapping[str, Compressed] | None) -> Traced:
    """With the arrays of these matrices in the place of the empty ones that it was traced with."""
    given = {
        variable: array
        for eqn in products_in(traced.jaxpr)
        for variable, array in zip(eqn.invars, (matrices or {})[eqn.params["label"]])
    }
    if not given:
        return traced
    return replace(traced, consts=list(map(given.get, traced.jaxpr.constvars, traced.consts)))


@product_p.def_abstract_eval
def _shape(*avals: Any, label: str, width: int, transposed: bool) -> jax.core.ShapedArray:
    *_, rows, dense = avals
    length = width if transposed else rows.shape[-1]
    return jax.core.ShapedArray((*rows.shape[:-1], length, dense.shape[-1]), dense.dtype)


def _tangent(change: jax.Array, *operands: jax.Array, **how: Any) -> jax.Array:
    return product_p.bind(*operands[:-1], change, **how)


def _transpose(cotangent: Any, *operands: Any, transposed: bool, **how: Any) -> list[Any]:
    pulled = _tangent(ad.instantiate_zeros(cotangent), *operands, transposed=not transposed, **how)
    return [None] * (len(operands) - 1) + [pulled]


def _batched(operands: Sequence[Any], axes: Sequence[Any], **how: Any) -> tuple[jax.Array, int]:
    """An axis that only one operand has joins its rows or its columns, so nothing is repeated."""
    (*matrix, rows, dense) = operands
    (*_, of_rows, of_dense) = axes
    product: Callable[..., jax.Array] = partial(product_p.bind, *matrix, **how)
    if of_rows is None:
        dense = jnp.moveaxis(dense, of_dense, -1)
        result = product(rows, dense.reshape(*dense.shape[:-2], prod(dense.shape[-2:])))
        return result.reshape(*result.shape[:-1], *dense.shape[-2:]), result.ndim
    if of_dense is None and not how["transposed"]:
        rows = jnp.moveaxis(rows, of_rows, -2)
        result = product(rows.reshape(*rows.shape[:-2], prod(rows.shape[-2:])), dense)
        return result.reshape(*rows.shape, dense.shape[-1]), rows.ndim - 2
    rows = jnp.moveaxis(rows, of_rows, 0)
    return product(rows, batching.bdim_at_front(dense, of_dense, len(rows))), 0


def _in_tiles(*operands: jax.Array, label: str, width: int, transposed: bool) -> jax.Array:
    """The non-zeros of all the rows end to end, so that no row is padded to another's length."""
    values, columns, starts, rows, dense = operands
    length = rows.shape[-1]
    wanted = rows.ravel()
    shape = *rows.shape[:-1], width if transposed else length, dense.shape[-1]
    total = jnp.zeros((prod(shape[:-1]), shape[-1]), float)  # a long sum would stall in float32
    if not (values.size and total.size):
        return jnp.zeros(shape, dense.dtype)
    flat = dense.reshape(-1, shape[-1])
    stops = starts[wanted + 1]
    ends = jnp.cumsum(stops - starts[wanted], dtype=int)

    expected = len(values) * len(wanted) / (len(starts) - 1)
    size = max(min(ceil(_SPARE * expected), _MOST_AT_ONCE // shape[-1]), 1)

    def add(tile: jax.Array, total: jax.Array) -> jax.Array:
        place = tile * size + jnp.arange(size)
        endings = jnp.zeros(size, int).at[(ends - tile * size).clip(0)].add(1, mode="drop")
        row = jnp.cumsum(endings).clip(max=len(ends) - 1)
        entry = (stops[row] - ends[row] + place).clip(0, len(values) - 1)
        column = columns[entry] + row // length * width
        source, target = (row, column) if transposed else (column, row)
        terms = values[entry, None].astype(total.dtype) * flat[source]
        return total.at[jnp.where(place < ends[-1], target, len(total))].add(terms, mode="drop")

    return lax.fori_loop(0, -(-ends[-1] // size), add, total).reshape(shape).astype(dense.dtype)


product_p.def_impl(lambda *operands, **how: _in_tiles(*map(jnp.asarray, operands), **how))
ad.defjvp(product_p, None, None, None, None, _tangent)
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batched
mlir.register_lowering(product_p, mlir.lower_fun(_in_tiles, multiple_results=False))
