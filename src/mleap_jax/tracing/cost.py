"""What one evaluation of a jaxpr costs, for the plan."""

import math

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ..plan import Cost
from .jaxprs import aval, dependants


def cost_of(jaxpr: Jaxpr, parameters: int) -> Cost:
    """The cost of a function of so many parameter leaves, followed by one row."""
    of_params = dependants(jaxpr, jaxpr.invars[:parameters])
    of_row = dependants(jaxpr, jaxpr.invars[parameters:])
    # Printing and the like must happen in order and be left in, which is XLA's business.
    per_row = 0.0
    shared = 0.0
    taped = 0.0
    looped = math.inf if jaxpr.effects else 0.0
    for eqn in jaxpr.eqns:
        numbers, _, repeated = _count(eqn)
        looped += repeated
        if of_row.intersection(eqn.outvars):
            per_row += numbers
            taped += numbers if of_params.intersection(eqn.outvars) else 0
        else:
            shared += numbers
    width, depth = (
        max([1, *(aval(variable).size for variable in found)])
        for found in (of_row, of_row & of_params)
    )
    return Cost(per_row, shared, looped, width, depth, taped)


def _numbers(eqn: JaxprEqn) -> float:
    """Those that NumPy writes for one operation."""
    results = sum(getattr(variable.aval, "size", 0) for variable in eqn.outvars)
    if eqn.primitive.name != "conv_general_dilated":
        return results
    kernel = aval(eqn.invars[1])  # each result needs a copy of its window
    return results * kernel.size / max(kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]], 1)


def _count(eqn: JaxprEqn) -> tuple[float, float, float]:
    """The numbers that `eqn` computes, its operations, and those of them that are in loops."""
    inner = [_count(each) for body in jaxprs_in_params(eqn.params) for each in body.eqns]
    if not inner:
        return _numbers(eqn), 1, 0
    numbers, operations, looped = map(sum, zip(*inner))
    if eqn.primitive.name == "while":
        return numbers, math.inf, math.inf
    if eqn.primitive.name == "scan":
        turns = max(eqn.params["length"], 1)
        return turns * numbers, turns * operations, turns * operations
    return numbers, operations, looped
