"""Stand-ins for special functions that JAX expands at great length, or cannot differentiate."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from .jaxprs import CALLS, Rule, bind, equations, is_float, open_jaxpr

# B₂ₖ / (2k (2k − 1)), the terms of Stirling's series, which reach float64's precision from here.
_STIRLING_TERMS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 10.0
# (−1)ᵏ (2k − 1)!!, the terms of the series for the Normal's tail, which does so from here.
_TAIL_TERMS = (1, -1, 3, -15, 105, -945, 10_395, -135_135, 2_027_025, -34_459_425)
_TAIL_FROM = -15.0


def betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    """log |B(a, b)|, with no cancellation in it or its derivatives where one argument is large."""
    small = jnp.where(a <= b, a, b)
    large = jnp.where(a <= b, b, a)
    asymptotic = (large >= _STIRLING_FROM) & (small > 0)
    p = jnp.where(asymptotic, small, 1)
    q = jnp.where(asymptotic, large, _STIRLING_FROM)
    by_stirling = (
        _stirling_remainder(q)
        - _stirling_remainder(p + q)
        + p * (1 - jnp.log(p + q))
        - (q - 0.5) * jnp.log1p(p / q)
    )
    directly = lax.lgamma(large) - lax.lgamma(small + large)
    return lax.lgamma(small) + jnp.where(asymptotic, by_stirling, directly)


def _stirling_remainder(x: jax.Array) -> jax.Array:
    inverse = 1 / x
    square = inverse * inverse
    total = jnp.full_like(x, _STIRLING_TERMS[-1])
    for term in _STIRLING_TERMS[-2::-1]:
        total = total * square + term
    return total * inverse


def _with_sound_tail(call: JaxprEqn, x: jax.Array) -> jax.Array:
    """`log_ndtr`, whose own second derivative cancels far in the tail before JAX 0.12."""

    @jax.custom_jvp
    def log_ndtr(x: jax.Array) -> jax.Array:
        return bind(call, [x], call.params)[0]

    @log_ndtr.defjvp
    def slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        (x,) = primals
        value = log_ndtr(*primals)
        in_tail = x < _TAIL_FROM
        far = jnp.where(in_tail, x, _TAIL_FROM)
        series = jnp.polyval(jnp.array(_TAIL_TERMS[::-1], x.dtype), 1 / (far * far))
        log_ratio = jnp.where(in_tail, 0, -x * x / 2 - math.log(2 * math.pi) / 2 - value)
        return value, tangents[0] * jnp.where(in_tail, -far / series, jnp.exp(log_ratio))

    return log_ndtr(x)


def stand_ins(jaxpr: Jaxpr) -> Rule:
    """The rule that puts them in."""
    of_gammas = {id(eqn.invars[0]) for eqn in equations(jaxpr) if eqn.primitive.name == "lgamma"}
    extremes = [eqn for eqn in equations(jaxpr) if eqn.primitive.name in ("min", "max")]
    sorting = [eqn for eqn in extremes if id(eqn.outvars[0]) in of_gammas]
    pairs = {(eqn.primitive.name, *map(id, eqn.invars)) for eqn in sorting}
    return partial(_stand_in, pairs)


def _stand_in(
    sorting: set[tuple[object, ...]], eqn: JaxprEqn, inputs: list[jax.Array]
) -> list[jax.Array] | None:
    name = eqn.primitive.name
    operands = tuple(map(id, eqn.invars))
    if name in ("min", "max") and sorting >= {("min", *operands), ("max", *operands)}:
        # Before 0.12, `betaln` sorts its arguments so, and at a tie each gets half of each slope.
        first, second = inputs if name == "min" else inputs[::-1]
        return [jnp.where(inputs[0] <= inputs[1], first, second)]
    if name == "jit" and _is_call_of(eqn, jax.scipy.special.betaln, 2):
        return [betaln(*inputs)]
    if name != "custom_jvp_call":
        return None
    if _is_call_of(eqn, jax.scipy.special.log_ndtr, 1):
        return [_with_sound_tail(eqn, *inputs)]
    for function in (jax.scipy.special.xlogy, jax.scipy.special.xlog1py):
        # Their derivatives trip on an integer.
        if not is_float(*eqn.invars) and _is_call_of(eqn, function, 2):
            return [function(*(jnp.asarray(x, float) for x in inputs))]
    return None


def _is_call_of(call: JaxprEqn, function: Any, arguments: int) -> bool:
    """Whether JAX says the same of its origin as when `function` is traced by itself."""
    origin = _origin(call)
    has_its_name = origin.lstrip("_").startswith(f"{function.__name__} ")
    return has_its_name and origin in _origins_within(function, arguments)


@cache
def _origins_within(function: Callable[..., jax.Array], arguments: int) -> set[str]:
    jaxpr = jax.make_jaxpr(function)(*[1.0] * arguments).jaxpr
    return {_origin(eqn) for eqn in jaxpr.eqns if eqn.primitive.name in CALLS}


def _origin(call: JaxprEqn) -> str:
    return open_jaxpr(call.params[CALLS[call.primitive.name]]).debug_info.func_src_info or ""
