"""A jaxpr interpreter whose operations can be replaced."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..common import Array

# Given an equation and its inputs, returns its outputs, or None to leave it as it is.
Rule = Callable[[Any, list[Array]], list[Array] | None]


def interpret(jaxpr: Any, consts: Sequence[Array], args: Sequence[Array], rule: Rule) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_copy, consts), *args]))

    def read(variable: Any) -> Array:
        return _copy(variable.val) if isinstance(variable, core.Literal) else values[variable]

    for eqn in jaxpr.eqns:
        inputs = [read(variable) for variable in eqn.invars]
        values.update(zip(eqn.outvars, rule(eqn, inputs) or bind(eqn, inputs, eqn.params)))
    return [read(variable) for variable in jaxpr.outvars]


def bind(eqn: Any, inputs: list[Array], params: dict[str, Any]) -> list[Array]:
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return result if eqn.primitive.multiple_results else [result]


def equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def dependants(jaxpr: Any, sources: Sequence[Any]) -> set[Any]:
    """The variables that are computed from any of `sources`, and those themselves."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if any(not isinstance(v, core.Literal) and v in found for v in eqn.invars):
            found.update(eqn.outvars)
    return found


def _copy(constant: Array) -> Array:
    """JAX pins a NumPy array to the precision of any live trace of it, so leave the user's be."""
    if isinstance(constant, jax.Array | int | float) or getattr(constant, "weak_type", False):
        return constant
    return np.array(constant)
