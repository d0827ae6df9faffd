"""Rows in float32 within a program that is in float64: what must stay narrow, and what may not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from .jaxprs import aval, equations, open_jaxpr

# The parameters that hold custom derivatives, and whether each gives a jaxpr when it is called.
_RULES = {"jvp_jaxpr_fun": True, "fwd_jaxpr_thunk": True, "bwd": False}


def with_narrow_rules(body: Any) -> Any:
    """A copy of a jaxpr, open or closed, whose custom derivatives are traced in float32.

    JAX traces one only when it is needed, which is under our float64.
    """
    jaxpr = open_jaxpr(body)
    if not any(_RULES.keys() & eqn.params.keys() for eqn in equations(jaxpr)):
        return body
    eqns = [
        eqn.replace(params={name: _narrowed(name, param) for name, param in eqn.params.items()})
        for eqn in jaxpr.eqns
    ]
    narrow = jaxpr.replace(eqns=eqns)
    return narrow if body is jaxpr else ClosedJaxpr(narrow, body.consts)


def _narrowed(name: str, param: Any) -> Any:
    if name in _RULES:
        narrow = _Narrow(param.call_wrapped, _RULES[name])
        return linear_util.wrap_init(narrow, debug_info=param.debug_info)
    if isinstance(param, ClosedJaxpr | Jaxpr):
        return with_narrow_rules(param)
    has_bodies = isinstance(param, tuple) and any(jaxprs_in_params({name: param}))
    return jax.tree.map(with_narrow_rules, param) if has_bodies else param


@dataclass(frozen=True, eq=False)
class _Narrow:
    rule: Callable[..., Any]
    gives_jaxpr: bool

    def __call__(self, *args: Any) -> Any:
        with jax.enable_x64(False):
            result = self.rule(*args)
        if not self.gives_jaxpr:
            return result
        jaxpr, *others = result
        return with_narrow_rules(jaxpr), *others  # it may call the function again


def has_lookups(jaxpr: Jaxpr) -> bool:
    """Whether its gradient would add rows up by their codes, as that of `a[g]` does."""
    return any(eqn.primitive.name in ("gather", "dynamic_slice") for eqn in equations(jaxpr))


def wide_scatter(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    """A rule for that sum in float64. It is made a term at a time, so float32 would stall."""
    if eqn.primitive.name != "scatter-add" or aval(eqn.outvars[0]).dtype != np.float32:
        return None
    totals, index, terms = inputs
    options = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    wide = lax.scatter_add(
        jnp.asarray(totals, np.float64),
        index,
        jnp.asarray(terms, np.float64),
        **{name: eqn.params[name] for name in options},
    )
    return [wide.astype(np.float32)]
