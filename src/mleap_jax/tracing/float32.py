"""Rows in float32 within a program that is in float64: what must stay narrow, and what may not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import linear_util
from jax.extend.core import Jaxpr, JaxprEqn

from .jaxprs import aval, equations, open_jaxpr

# The parameters that hold custom derivatives, and whether each gives a jaxpr when it is called.
_RULES = {"jvp_jaxpr_fun": True, "fwd_jaxpr_thunk": True, "bwd": False}


def narrow_custom_rules(jaxpr: Jaxpr) -> None:
    """JAX traces a custom derivative only when it is needed, which is under our float64."""
    for eqn in equations(jaxpr):
        for name in _RULES.keys() & eqn.params.keys():
            rule = eqn.params[name]
            if not isinstance(rule.f, _Narrow):
                narrow = _Narrow(rule.call_wrapped, _RULES[name])
                eqn.params[name] = linear_util.wrap_init(narrow, debug_info=rule.debug_info)


@dataclass(frozen=True, eq=False)
class _Narrow:
    rule: Callable[..., Any]
    gives_jaxpr: bool

    def __call__(self, *args: Any) -> Any:
        with jax.enable_x64(False):
            result = self.rule(*args)
        if self.gives_jaxpr:  # which may call the function again, for the next derivative
            narrow_custom_rules(open_jaxpr(result[0]))
        return result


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
