"""Catching an index that is out of range, which JAX would silently clamp."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from ..common import Array
from .jaxprs import aval, bind, interpret
from .traced import Traced


def has_indexing(jaxpr: Jaxpr) -> bool:
    """Whether `strictly_indexed` would find anything to check."""
    return any(_clamps(eqn) or _encloses_indexing(eqn) for eqn in jaxpr.eqns)


def strictly_indexed(traced: Traced, *args: Array) -> jax.Array:
    """Evaluate with NaN, not the nearest entry, for an index out of range.

    A read that a `where` discards, as ordinal likelihoods do at their ends, stays harmless.
    """
    return interpret(traced.jaxpr, traced.consts, args, _nan_out_of_range)[0]


def _clamps(eqn: JaxprEqn) -> bool:
    """Whether `eqn` reads floats at an index that it would move into range."""
    unchecked = eqn.primitive.name == "dynamic_slice" or (
        eqn.primitive.name == "gather"
        and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    )
    return unchecked and jnp.issubdtype(aval(eqn.outvars[0]).dtype, jnp.floating)


def _encloses_indexing(eqn: JaxprEqn) -> bool:
    bodies = jaxprs_in_params(eqn.params)
    return eqn.primitive.name in ("scan", "cond") and any(map(has_indexing, bodies))


def _nan_out_of_range(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    if _encloses_indexing(eqn):
        return bind(eqn, inputs, jax.tree.map(_strict_body, eqn.params, is_leaf=_opaque))
    if not _clamps(eqn):
        return None
    if eqn.primitive.name == "gather":
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return bind(eqn, inputs, eqn.params | fill)
    (result,) = bind(eqn, inputs, eqn.params)
    for start, size, length in zip(inputs[1:], result.shape, inputs[0].shape):
        result = jnp.where((start >= 0) & (start <= length - size), result, jnp.nan)
    return [result]


def _opaque(param: object) -> bool:
    return not isinstance(param, dict) and type(param) is not tuple


def _strict_body(body: object) -> object:
    if not isinstance(body, ClosedJaxpr):
        return body
    return jax.make_jaxpr(
        lambda *args: interpret(body.jaxpr, body.consts, args, _nan_out_of_range)
    )(*body.in_avals)
