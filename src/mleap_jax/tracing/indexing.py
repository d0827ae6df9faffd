"""Catching an index that is out of range, which JAX would silently clamp or drop."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from ..common import Array
from .jaxprs import aval, bind, equations, interpret, throughout
from .traced import Traced


def has_indexing(jaxpr: Jaxpr) -> bool:
    """Whether `strictly_indexed` would find anything to check."""
    return any(map(_is_unchecked, equations(jaxpr)))


def strictly_indexed(traced: Traced, *args: Array, from_the_end: bool = True) -> jax.Array:
    """Evaluate with NaN for what is read or written at an index out of range.

    A read that a `where` discards, as ordinal likelihoods do at their ends, stays harmless. A
    computed index that is negative is in range only if it may count `from_the_end`.
    """
    unwrapped = set() if from_the_end else _wrappings(traced.jaxpr)

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        return [inputs[1]] if id(eqn) in unwrapped else _nan_out_of_range(eqn, inputs)

    return interpret(traced.jaxpr, traced.consts, args, throughout(rule))[0]


def _wrappings(jaxpr: Jaxpr) -> set[int]:
    """The identity of each `select(i < 0, i + length, i)`, with which JAX begins to index."""
    makers = {id(variable): eqn for eqn in equations(jaxpr) for variable in eqn.outvars}

    def is_made(atom: object, name: str, source: object) -> bool:
        maker = makers.get(id(atom))
        return maker is not None and maker.primitive.name == name and maker.invars[0] is source

    return {
        id(eqn)
        for eqn in equations(jaxpr)
        if eqn.primitive.name == "select_n"
        and aval(eqn.outvars[0]).dtype.kind == "i"
        and is_made(eqn.invars[0], "lt", eqn.invars[1])
        and is_made(eqn.invars[-1], "add", eqn.invars[1])
    }


def _is_unchecked(eqn: JaxprEqn) -> bool:
    """Whether `eqn` would move a read of floats into range, or drop a write that is not in it."""
    name, mode = eqn.primitive.name, eqn.params.get("mode")
    unchecked = (
        name == "dynamic_slice"
        or (name == "gather" and mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS)
        or (name.startswith("scatter") and mode != lax.GatherScatterMode.CLIP)
    )
    return unchecked and jnp.issubdtype(aval(eqn.outvars[0]).dtype, jnp.floating)


def _nan_out_of_range(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    if not _is_unchecked(eqn):
        return None
    if eqn.primitive.name == "gather":
        fill = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return bind(eqn, inputs, eqn.params | fill)
    (result,) = bind(eqn, inputs, eqn.params)
    if eqn.primitive.name != "dynamic_slice":
        zeros, ones = jnp.zeros(result.shape, int), jnp.ones(jnp.shape(inputs[2]), int)
        written = lax.scatter_add(zeros, inputs[1], ones, eqn.params["dimension_numbers"]).sum()
        return [jnp.where(written == ones.size, result, jnp.nan)]
    for start, size, length in zip(inputs[1:], result.shape, inputs[0].shape):
        result = jnp.where((start >= 0) & (start <= length - size), result, jnp.nan)
    return [result]
