"""A squared norm as the sum of squares that it is.

Its root has no derivative at zero, and would seem to link every number in it to every other.
"""

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .jaxprs import Makers, Rule, aval, equations


def without_roots(jaxpr: Jaxpr) -> Rule | None:
    """The rule that rewrites them; None if there are none."""
    makers = Makers(jaxpr)

    def root_in(eqn: JaxprEqn) -> JaxprEqn | None:
        norm = squared(eqn)
        terms = norm and makers.follow(norm, ["sqrt", "reduce_sum"])
        squaring = terms and makers.of(terms)
        return makers.of(norm) if norm and squaring and squared(squaring) else None

    roots = {id(eqn): root for eqn in equations(jaxpr) if (root := root_in(eqn))}
    sums: dict[int, jax.Array] = {}

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        if eqn.primitive.name == "sqrt":
            sums[id(eqn)] = inputs[0]
        if id(eqn) not in roots:
            return None
        return [sums[id(roots[id(eqn)])].astype(aval(eqn.outvars[0]).dtype)]

    return rule if roots else None


def squared(eqn: JaxprEqn) -> Var | None:
    """What it squares, if that is what it does."""
    name = eqn.primitive.name
    if name == "pow":
        power = eqn.invars[1]
        is_square = isinstance(power, Literal) and np.ndim(power.val) == 0 and power.val == 2
    elif name == "mul":
        is_square = eqn.invars[0] is eqn.invars[1]
    else:
        is_square = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
    return eqn.invars[0] if is_square and isinstance(eqn.invars[0], Var) else None
