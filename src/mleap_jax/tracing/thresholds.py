"""Arithmetic that is then rounded or compared, written so that every engine gets the same bits.

XLA divides by a constant through its reciprocal, regroups factors and fuses a product with a sum.
That changes only the last digit, but `floor(t / 0.1)` turns the last digit into a whole bin.
NumPy's logarithm and the like differ from XLA's in that digit too, so those are left to XLA.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from .jaxprs import (
    COMPARISONS,
    Rule,
    aval,
    bind,
    dependants_within,
    equations,
    is_float,
    leading_to,
)

_REGROUPED = {"mul", "div"}
_INEXACT = {"exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "rsqrt", "cbrt", "logistic"}
_INEXACT |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "tanh"}


def left_to_xla(jaxpr: Jaxpr) -> set[Var]:
    """The results of the inexact functions that `sealing` has sealed."""
    tests = (eqn.invars for eqn in jaxpr.eqns if eqn.primitive.name == "eq")
    sealed = {id(left) for left, right in tests if left is right}
    inexact = (eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name in _INEXACT)
    return {variable for variable in inexact if id(variable) in sealed}


def _is_rounding(eqn: JaxprEqn) -> bool:
    """Whether `eqn` takes floats to whole numbers, or to what is left over from them."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        return is_float(eqn.invars[0]) and jnp.issubdtype(eqn.params["new_dtype"], jnp.integer)
    return name in ("floor", "ceil", "round", "rem") and is_float(eqn.invars[0])


def sealing(jaxpr: Jaxpr, parameters: int) -> Rule | None:
    """The rule that does it, given how many inputs are parameters; None if there is no need."""
    if not any(_is_rounding(eqn) or _is_comparison(eqn) for eqn in equations(jaxpr)):
        return None
    of_params = dependants_within(jaxpr, jaxpr.invars[:parameters])
    of_row = dependants_within(jaxpr, jaxpr.invars[parameters:])
    decisive = set(map(id, _decisive(jaxpr, of_params)))

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        if id(eqn) not in decisive:
            return None
        divisor = eqn.invars[-1]
        is_shared = not isinstance(divisor, Var) or divisor not in of_row
        is_shared |= aval(divisor).size < aval(eqn.outvars[0]).size
        if eqn.primitive.name == "div" and is_shared:
            return [_sealed(inputs[0] * _sealed(jnp.reciprocal(inputs[1])))]
        return [_sealed(bind(eqn, inputs, eqn.params)[0])]

    return rule if decisive else None


def _decisive(jaxpr: Jaxpr, of_params: set[Var]) -> Iterator[JaxprEqn]:
    """The products, ratios and inexact functions that lead to a threshold.

    A comparison of what the parameters move is left out: no row stays on its threshold.
    """
    thresholds = [
        eqn
        for eqn in jaxpr.eqns
        if _is_rounding(eqn) or (_is_comparison(eqn) and eqn.outvars[0] not in of_params)
    ]
    thresholds += [eqn for eqn in jaxpr.eqns if _is_a_search(eqn, of_params)]
    for eqn in leading_to(jaxpr, [atom for each in thresholds for atom in each.invars]):
        name = eqn.primitive.name
        is_inexact = name in _INEXACT and eqn.outvars[0] not in of_params
        if (name in _REGROUPED or is_inexact) and is_float(eqn.outvars[0]):
            yield eqn
    for eqn in jaxpr.eqns:
        if not eqn.primitive.name.startswith("custom"):
            for body in jaxprs_in_params(eqn.params):
                yield from _decisive(body, of_params)


def _is_a_search(eqn: JaxprEqn, of_params: set[Var]) -> bool:
    """A loop that only finds positions from the data, as that of `searchsorted` does."""
    is_loop = eqn.primitive.name in ("scan", "while")
    return is_loop and not any(v in of_params or is_float(v) for v in eqn.outvars)


def _sealed(x: jax.Array) -> jax.Array:
    """`x` itself, in a form that XLA cannot merge with the next operation."""
    return lax.select(lax.eq(x, x), x, lax.full_like(x, jnp.nan))


def _is_comparison(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in COMPARISONS and is_float(eqn.invars[0])
