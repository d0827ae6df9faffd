"""The degree of a function that is a polynomial in some of its inputs."""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from ..tracing.jaxprs import REARRANGING, is_float

_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "convert_element_type"}
_KINKS = {"abs", "max", "min"}


def degree(jaxpr: Jaxpr, inputs: Sequence[int], between_kinks: bool = False) -> float:
    """At most; infinite if that is not plain from its equations."""
    known: dict[object, float] = {jaxpr.invars[k]: 1 for k in inputs}

    def of(atom: object) -> float:
        return known.get(atom, 0) if isinstance(atom, Var) else 0

    for eqn in jaxpr.eqns:
        degrees = list(map(of, eqn.invars))
        if any(degrees):
            found = _of_result(eqn, degrees) if is_float(*eqn.outvars) else np.inf
            found = max(degrees) if between_kinks and eqn.primitive.name in _KINKS else found
            known.update(dict.fromkeys(eqn.outvars, found))
    return max(map(of, jaxpr.outvars))


def _of_result(eqn: JaxprEqn, degrees: list[float]) -> float:
    """An index or a condition that depends on the inputs has an infinite degree already."""
    name = eqn.primitive.name
    if name in _SUMS or name in REARRANGING or name in ("select_n", "scatter", "scatter-add"):
        return max(degrees)
    if name in ("mul", "dot_general") or (name == "div" and not degrees[1]):
        return sum(degrees)
    power = {"square": 2, "integer_pow": eqn.params.get("y")}.get(name) or 0
    return power * degrees[0] if power > 0 else np.inf
