"""Integer arithmetic that is exact where it fits, and gives the float result where it does not."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from .jaxprs import (
    COMPARISONS,
    REARRANGING,
    Makers,
    aval,
    bind,
    equations,
    is_elementwise,
    wrappings,
)
from .shadows import Read, Shadowed, Shadowing

_PRODUCTS = {"mul", "integer_pow", "square", "dot_general", "reduce_prod", "cumprod"}
_SUMS = {"add", "sub", "reduce_sum", "cumsum", "scatter-add"}
_KEEPING_SIZE = {"neg", "abs", "sign", "max", "min", "clamp", "div", "rem", "sort", "scatter"}
_KEEPING_SIZE |= {"reduce_max", "reduce_min", "cummax", "cummin"}
_EXPONENT_BITS = 6  # all that JAX reads of the exponent in a power of integers


def may_overflow(jaxpr: Jaxpr) -> bool:
    """Whether `Widening` could change anything."""
    return any(map(_is_large_sum, jaxpr.eqns)) or _has_products(jaxpr)


class Widening(Shadowing):
    """The shadow of an integer is NaN where the integer is right, and the float result elsewhere.

    Whatever converts or compares it takes the one that is right. An index takes the integer.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._makers = Makers(jaxpr)
        self._tests_of_indices = {eqn.invars[0] for eqn in wrappings(jaxpr)}

    def blank(self, value: Any) -> jax.Array | None:
        is_integer = jnp.issubdtype(jax.typeof(value).dtype, jnp.signedinteger)
        return jnp.full(jnp.shape(value), jnp.nan, float) if is_integer else None

    def enters(self, eqn: JaxprEqn, inputs: Sequence[Shadowed]) -> bool:
        return _any_shadow(inputs) or any(map(_has_products, jaxprs_in_params(eqn.params)))

    def step(self, eqn: JaxprEqn, read: Read) -> list[Shadowed]:
        inputs = list(map(read, eqn.invars))
        exact = bind(eqn, [each.value for each in inputs], eqn.params)
        if len(exact) != 1:
            return list(map(Shadowed, exact))
        if _is_integer(eqn.outvars[0]):
            return [Shadowed(exact[0], self._shadow(eqn, read, exact[0]))]
        name = eqn.primitive.name
        if not _any_shadow(inputs) or eqn.outvars[0] in self._tests_of_indices:
            return [Shadowed(exact[0])]
        if name == "convert_element_type" or name in COMPARISONS:
            (in_floats,) = bind(eqn, list(map(_as_float, inputs)), eqn.params)
            return [Shadowed(jnp.where(_inherited(eqn, inputs), in_floats, exact[0]))]
        return [Shadowed(exact[0])]

    def _shadow(self, eqn: JaxprEqn, read: Read, exact: jax.Array) -> jax.Array | None:
        name = eqn.primitive.name
        inputs = list(map(read, eqn.invars))
        power = self._power(eqn)
        if power:
            base, exponent = map(read, power)
            unread = exponent.value >> _EXPONENT_BITS != 0  # as it is for a negative one
            wrong = _inherited(eqn, [base, exponent]) | unread
            return _where_wrong(exact, _as_float(base) ** _as_float(exponent), wrong)
        if not (_any_shadow(inputs) or name in _PRODUCTS or _is_large_sum(eqn)):
            return None
        if name in ("convert_element_type", "copy", "stop_gradient"):
            return inputs[0].shadow
        if name == "select_n":
            return lax.select_n(inputs[0].value, *map(self.shadow_of, inputs[1:]))
        if name in REARRANGING:
            moved = REARRANGING[name] or len(inputs)
            indices = [each.value for each in inputs[moved:]]
            return _in_floats(eqn, [*map(self.shadow_of, inputs[:moved]), *indices])
        if name not in _PRODUCTS | _SUMS | _KEEPING_SIZE:
            return None
        floats = list(map(_as_float, inputs))
        if name.startswith("scatter"):
            floats[1] = inputs[1].value
        return _where_wrong(exact, _in_floats(eqn, floats), _inherited(eqn, inputs))

    def _power(self, eqn: JaxprEqn) -> tuple[Var | Literal, Var | Literal] | None:
        """The base and the exponent, if `eqn` ends the squarings that JAX writes for a power."""
        if eqn.primitive.name != "select_n":
            return None
        follow = self._makers.follow
        squarings = _EXPONENT_BITS - 1
        exponent = follow(eqn.invars[0], ["ne", "and", *["shift_right_logical"] * squarings])
        base = follow(eqn.invars[-1], ["mul"] * (1 + squarings), operand=-1)
        return None if base is None or exponent is None else (base, exponent)


def _where_wrong(exact: jax.Array, in_floats: jax.Array, known_wrong: Any) -> jax.Array:
    """Wrapping around changes an integer by far more than rounding changes a float."""
    wrapped = jnp.abs(in_floats - exact.astype(float)) > 2.0 ** (8 * exact.dtype.itemsize - 2)
    return jnp.where(known_wrong | wrapped, in_floats, jnp.nan)


def _inherited(eqn: JaxprEqn, inputs: Sequence[Shadowed]) -> Any:
    """Where the result comes from an integer that is wrong."""
    wrong = [each.shadow == each.shadow for each in inputs if each.shadow is not None]
    if not is_elementwise(eqn):
        wrong = list(map(jnp.any, wrong))
    return reduce(jnp.logical_or, wrong, jnp.array(False))


def _as_float(item: Shadowed) -> jax.Array:
    value = jnp.copy(item.value).astype(float)  # a copy, lest a column seem to be read as floats
    if item.shadow is None:
        return value
    return jnp.where(item.shadow == item.shadow, item.shadow, value)


def _in_floats(eqn: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    name = eqn.primitive.name
    params = eqn.params
    if name.startswith("scatter"):
        scatter: Any = lax.scatter if name == "scatter" else lax.scatter_add
        return scatter(*operands, params["dimension_numbers"], mode=params["mode"])
    typed = {"preferred_element_type": None, "out_dtype": None, "fill_value": jnp.nan}
    (result,) = bind(eqn, operands, {key: typed.get(key, value) for key, value in params.items()})
    return jnp.trunc(result) if name == "div" else result


def _any_shadow(inputs: Sequence[Shadowed]) -> bool:
    return any(each.shadow is not None for each in inputs)


def _is_integer(atom: Var | Literal) -> bool:
    return jnp.issubdtype(aval(atom).dtype, jnp.signedinteger)


def _has_products(jaxpr: Jaxpr) -> bool:
    products = (eqn for eqn in equations(jaxpr) if eqn.primitive.name in _PRODUCTS)
    return any(_is_integer(eqn.outvars[0]) for eqn in products)


def _is_large_sum(eqn: JaxprEqn) -> bool:
    """Two Unix times overflow 32 bits. No sum of data overflows 64, nor a counter's step."""
    if eqn.primitive.name not in _SUMS or aval(eqn.outvars[0]).dtype != jnp.int32:
        return False
    return not any(isinstance(atom, Literal) for atom in eqn.invars)
