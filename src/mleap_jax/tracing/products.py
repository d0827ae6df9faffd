"""`(x * b).sum()` as the product `x @ b`, which has quicker derivatives and may be sparse."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from .jaxprs import Makers, aval, dependants, interpret, is_float, pruned, variables
from .traced import Traced


def with_products(traced: Traced) -> Traced:
    """Each sum along a row's vector times something that no row changes is rewritten."""
    jaxpr = traced.jaxpr
    makers = Makers(jaxpr)
    of_params = dependants(jaxpr, jaxpr.invars[: traced.parameters])
    of_row = dependants(jaxpr, jaxpr.invars[traced.parameters :])

    def factors(eqn: JaxprEqn) -> tuple[Var, Var] | None:
        """The vector and what it multiplies."""
        if eqn.primitive.name != "reduce_sum" or len(eqn.params["axes"]) != 1:
            return None
        product = makers.of(eqn.invars[0])
        if product is None or product.primitive.name != "mul" or not is_float(*product.outvars):
            return None
        operands = variables(product.invars)
        data = [v for v in operands if v in of_row and v not in of_params]
        shared = [v for v in operands if v in of_params and v not in of_row]
        if not (data and shared) or aval(shared[0]) != aval(eqn.invars[0]):
            return None
        vector = _vector_along(eqn.params["axes"][0], data[0], makers)
        length = aval(shared[0]).shape[eqn.params["axes"][0]]
        return (vector, shared[0]) if vector is not None and aval(vector).size == length else None

    found = {id(eqn): pair for eqn in jaxpr.eqns if (pair := factors(eqn))}
    if not found:
        return traced

    def evaluate(*args: jax.Array) -> jax.Array:
        seen: dict[int, jax.Array] = {}

        def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
            seen.update(zip(map(id, eqn.invars), inputs))
            if id(eqn) not in found:
                return None
            vector, shared = (seen[id(variable)] for variable in found[id(eqn)])
            product = partial(jnp.tensordot, precision="highest")
            return [product(vector, shared, ((0,), eqn.params["axes"]))]

        return interpret(jaxpr, traced.consts, args, rule)[0]

    closed = jax.make_jaxpr(evaluate)(*traced.avals)
    return Traced(pruned(closed.jaxpr), closed.consts, traced.parameters, key=traced.key)


def _vector_along(axis: int, variable: Var, makers: Makers) -> Var | None:
    """The vector that `variable` is, or spreads along this axis."""
    if aval(variable).ndim == 1:
        return variable
    maker = makers.of(variable)
    if maker is None or maker.primitive.name != "broadcast_in_dim":
        return None
    vector = maker.invars[0]
    is_spread = tuple(maker.params["broadcast_dimensions"]) == (axis,)
    is_same_type = aval(vector).dtype == aval(variable).dtype
    return vector if is_spread and is_same_type and isinstance(vector, Var) else None
