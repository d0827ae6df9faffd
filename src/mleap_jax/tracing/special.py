"""Stand-ins for special functions that JAX expands at great length, or cannot differentiate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .jaxprs import aval, open_jaxpr

# B₂ₖ / (2k (2k − 1)), the terms of Stirling's series, which reach float64's precision from here.
_STIRLING_TERMS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 10.0


def betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    """log |B(a, b)|, with no cancellation in it or its derivatives where one argument is large."""
    small, large = jnp.where(a <= b, a, b), jnp.where(a <= b, b, a)
    asymptotic = (large >= _STIRLING_FROM) & (small > 0)
    p, q = jnp.where(asymptotic, small, 1), jnp.where(asymptotic, large, _STIRLING_FROM)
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
    square, total = inverse * inverse, jnp.full_like(x, _STIRLING_TERMS[-1])
    for term in _STIRLING_TERMS[-2::-1]:
        total = total * square + term
    return total * inverse


# By the name and the module of the jitted function that each stands in for.
SHORT_FORMS: dict[tuple[str, str], Callable[..., jax.Array]] = {
    ("_betaln", "jax/_src/scipy/betaln.py"): betaln
}


def needing_floats(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function behind a custom derivative of JAX's that trips on the integer it was given."""
    source = open_jaxpr(eqn.params["call_jaxpr"]).debug_info.func_src_info or ""
    name = source.partition(" ")[0]
    ours = name in ("xlogy", "xlog1py") and "jax/_src/scipy/special.py" in source
    exact = any(aval(atom).dtype.kind != "f" for atom in eqn.invars)
    return getattr(jax.scipy.special, name) if ours and exact else None
