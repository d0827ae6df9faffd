"""Catching an index that is out of range, which JAX would silently clamp."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..common import Array
from .jaxprs import bind, equations, interpret
from .tracing import Traced


def _clamps(eqn: Any) -> bool:
    if eqn.primitive.name == "gather":
        return bool(eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    return bool(eqn.primitive.name == "dynamic_slice")


def has_indexing(traced: Traced) -> bool:
    return any(map(_clamps, equations(traced.jaxpr)))


def strictly_indexed(traced: Traced, *args: Array) -> Array:
    """Evaluate with NaN, not the nearest entry, for an index out of range.

    A read that a `where` discards, as ordinal likelihoods do at their ends, stays harmless.
    """
    return interpret(traced.jaxpr, traced.consts, args, _nan_out_of_range)[0]


def _nan_out_of_range(eqn: Any, inputs: list[Array]) -> list[Array] | None:
    if eqn.primitive.name in ("scan", "cond") and any(
        _clamps(e) for inner in core.jaxprs_in_params(eqn.params) for e in equations(inner)
    ):
        return bind(eqn, inputs, jax.tree.map(_strict_body, eqn.params, is_leaf=_opaque))
    if not _clamps(eqn) or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return None
    if eqn.primitive.name == "gather":
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return bind(eqn, inputs, eqn.params | fill)
    (result,) = bind(eqn, inputs, eqn.params)
    for start, size, length in zip(inputs[1:], result.shape, inputs[0].shape):
        result = jnp.where((start >= 0) & (start <= length - size), result, jnp.nan)
    return [result]


def _opaque(param: Any) -> bool:
    return not isinstance(param, dict) and type(param) is not tuple


def _strict_body(body: Any) -> Any:
    if not isinstance(body, core.ClosedJaxpr):
        return body
    return jax.make_jaxpr(
        lambda *args: interpret(body.jaxpr, body.consts, args, _nan_out_of_range)
    )(*body.in_avals)
