"""Reading a traced likelihood, and running it with some of its operations replaced."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..common import Array
from .jaxprs import bind, equations, interpret
from .tracing import Traced

def footprint(traced: Traced, leaves: int) -> tuple[int, int]:
    """The most numbers that one row holds at once, and the most that also vary with θ."""
    arguments = traced.jaxpr.invars
    of_params, of_row = set(arguments[:leaves]), set(arguments[leaves:])
    for eqn in traced.jaxpr.eqns:
        inputs = [v for v in eqn.invars if not isinstance(v, core.Literal)]
        for dependants in (of_params, of_row):
            if not dependants.isdisjoint(inputs):
                dependants.update(eqn.outvars)

    def largest(variables: set[Any]) -> int:
        return max([1, *(getattr(v.aval, "size", 1) for v in variables)])

    return largest(of_row), largest(of_row & of_params)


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
    if eqn.primitive.name in ("scan", "cond") and any(_clamps(e) for inner in core.jaxprs_in_params(eqn.params) for e in equations(inner)):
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
    return jax.make_jaxpr(lambda *args: interpret(body.jaxpr, body.consts, args, _nan_out_of_range))(*body.in_avals)


def narrowed(traced: Traced, moves: dict[int, tuple[Array, Array]], *args: Array) -> Array:
    """Evaluate with `x @ beta` differentiated through a few columns only.

    `moves` maps the position of a vector argument to the entries that vary, out of range for
    none, and their (zero) displacement, which must be the only source of its derivative.
    """
    arguments = traced.jaxpr.invars
    varying = {id(arguments[position]): move for position, move in moves.items()}

    def rule(eqn: Any, inputs: list[Array]) -> list[Array] | None:
        if eqn.primitive.name != "dot_general" or eqn.outvars[0].aval.shape:
            return None
        for side in (0, 1):
            if id(eqn.invars[side]) in varying and inputs[side].ndim == 1:
                index, move = varying[id(eqn.invars[side])]
                vector, row = jax.lax.stop_gradient(inputs[side]), inputs[1 - side]
                move = jnp.where(index < len(vector), move, 0).astype(vector.dtype)
                return [row @ vector + row.at[index].get(mode="clip") @ move]
        return None

    return interpret(traced.jaxpr, traced.consts, args, rule)[0]
