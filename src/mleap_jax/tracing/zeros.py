"""Strong zeros: a value that does not reach the loss does not reach its derivatives.

Autodiff multiplies the slope of a discarded branch by 0, and 0 × ∞ is NaN. Here it is 0.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ..common import T
from .jaxprs import aval, bind, rewritten


def with_strong_zeros(function: Callable[[], T]) -> T:
    """`function()` under a trace, with each product 0 if a factor is, and each ratio 0/x too."""
    return rewritten(function, _strong)


def _strong(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    name = eqn.primitive.name
    if name not in ("mul", "div", "dot_general") or aval(eqn.outvars[0]).dtype.kind != "f":
        return None

    def applied(*operands: jax.Array) -> jax.Array:
        typed = [jnp.asarray(x, aval(atom).dtype) for x, atom in zip(operands, eqn.invars)]
        return bind(eqn, typed, eqn.params)[0]

    first, second = map(jnp.asarray, inputs)
    if name != "dot_general":
        vanishes = (first == 0) | ((second == 0) & (name == "mul"))
        return [jnp.where(vanishes, 0, applied(first, second))]
    wild = ~jnp.isfinite(first), ~jnp.isfinite(second)
    spoiled = applied(wild[0], second != 0) + applied(first != 0, wild[1]) > 0
    tame = applied(jnp.where(wild[0], 0, first), jnp.where(wild[1], 0, second))
    return [jnp.where(spoiled, jnp.nan, tame)]
