"""Reading a traced likelihood, and running it with some of its operations replaced."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..common import Array
from .tracing import Traced

# Given an equation and its inputs, returns its outputs, or None to leave it as it is.
Rule = Callable[[Any, list[Array]], list[Array] | None]


def interpret(jaxpr: Any, consts: Sequence[Array], args: Sequence[Array], rule: Rule) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

    def read(variable: Any) -> Array:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for eqn in jaxpr.eqns:
        inputs = [read(variable) for variable in eqn.invars]
        values.update(zip(eqn.outvars, rule(eqn, inputs) or _bind(eqn, inputs, eqn.params)))
    return [read(variable) for variable in jaxpr.outvars]


def _bind(eqn: Any, inputs: list[Array], params: dict[str, Any]) -> list[Array]:
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return result if eqn.primitive.multiple_results else [result]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def footprint(traced: Traced, leaves: int) -> tuple[int, int]:
    """The most numbers that one row holds at once, and the most that also vary with θ."""
    arguments = traced.jaxpr.invars[len(traced.consts) :]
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
    return any(map(_clamps, _equations(traced.jaxpr)))


def strictly_indexed(traced: Traced, *args: Array) -> Array:
    """Evaluate with NaN, not the nearest entry, for an index out of range.

    A read that a `where` discards, as ordinal likelihoods do at their ends, stays harmless.
    """
    return interpret(traced.jaxpr, (), [*traced.consts, *args], _nan_out_of_range)[0]


def _nan_out_of_range(eqn: Any, inputs: list[Array]) -> list[Array] | None:
    if eqn.primitive.name == "jit":
        inner = eqn.params["jaxpr"]
        return interpret(inner.jaxpr, inner.consts, inputs, _nan_out_of_range)
    if not _clamps(eqn) or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return None
    if eqn.primitive.name == "gather":
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return _bind(eqn, inputs, eqn.params | fill)
    (result,) = _bind(eqn, inputs, eqn.params)
    for start, size, length in zip(inputs[1:], result.shape, inputs[0].shape):
        result = jnp.where((start >= 0) & (start <= length - size), result, jnp.nan)
    return [result]


def narrowed(traced: Traced, moves: dict[int, tuple[Array, Array]], *args: Array) -> Array:
    """Evaluate with `x @ beta` differentiated through a few columns only.

    `moves` maps the position of a vector argument to the entries that vary, out of range for
    none, and their (zero) displacement, which must be the only source of its derivative.
    """
    arguments = traced.jaxpr.invars[len(traced.consts) :]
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

    return interpret(traced.jaxpr, (), [*traced.consts, *args], rule)[0]
