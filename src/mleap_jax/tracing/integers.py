"""Integer arithmetic that ends up as a float, done in floats so that it cannot wrap around."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .jaxprs import aval, bind

_GROWING = {"mul", "integer_pow", "square", "dot_general", "reduce_prod"}
_CARRYING = {
    *("add", "sub", "neg", "abs", "max", "min", "reduce_sum", "cumsum", "div", "select_n"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate"),
}
_ORDERINGS = {"lt", "le", "gt", "ge"}


class Widening:
    """A rule that keeps a float beside each integer product, for whatever converts or orders it.

    An index still takes the integer. What is not used is dropped when the jaxpr is lowered.
    """

    def __init__(self) -> None:
        self._floats: dict[int, tuple[jax.Array, jax.Array]] = {}  # by the integer's identity

    def __call__(self, eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        name, known = eqn.primitive.name, any(id(x) in self._floats for x in inputs)
        if not (known or name in _GROWING) or not eqn.outvars:
            return None
        dtype = aval(eqn.outvars[0]).dtype
        if name == "convert_element_type" and jnp.issubdtype(dtype, jnp.floating):
            return bind(eqn, [self.as_float(inputs[0])], eqn.params)
        if name in _ORDERINGS:
            return bind(eqn, list(map(self.as_float, inputs)), eqn.params)
        followed = name in _GROWING | _CARRYING or name == "convert_element_type"
        if not (followed and jnp.issubdtype(dtype, jnp.signedinteger)):
            return None
        (exact,) = bind(eqn, inputs, eqn.params)
        self._floats[id(exact)] = exact, self._in_floats(eqn, inputs)
        return [exact]

    def as_float(self, array: jax.Array) -> jax.Array:
        return (
            self._floats[id(array)][1] if id(array) in self._floats else jnp.asarray(array, float)
        )

    def _in_floats(self, eqn: JaxprEqn, inputs: list[jax.Array]) -> jax.Array:
        name, floats = eqn.primitive.name, list(map(self.as_float, inputs))
        if name == "convert_element_type":
            return floats[0]
        if name == "select_n":
            return lax.select_n(inputs[0], *floats[1:])
        typed = {key: None for key in ("preferred_element_type", "out_dtype") if key in eqn.params}
        (result,) = bind(eqn, floats, eqn.params | typed)
        return jnp.trunc(result) if name == "div" else result
