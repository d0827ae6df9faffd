"""Finding where a missing value decides a comparison, and so counts as one of its outcomes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..common import Array
from .jaxprs import COMPARISONS, aval, bind, dependants, equations, interpret, throughout
from .traced import Traced


def compared_inputs(jaxpr: Jaxpr, leaves: int) -> list[int]:
    """The inputs after the parameters whose NaN could meet a comparison, counted from the first.

    A matrix that is only multiplied by parameters is left out, since reading it again is dear.
    """
    of_params, found = dependants(jaxpr, jaxpr.invars[:leaves]), []
    if not any(map(_decides, equations(jaxpr))):
        return []
    for number, column in enumerate(jaxpr.invars[leaves:]):
        reached = {column} if aval(column).dtype.kind == "f" else set()
        for eqn in jaxpr.eqns:
            operands = {atom for atom in eqn.invars if isinstance(atom, Var)}
            predictor = eqn.primitive.name == "dot_general" and operands & of_params
            if predictor or not operands & reached:
                continue
            inner = (each for body in jaxprs_in_params(eqn.params) for each in equations(body))
            if _decides(eqn) or any(map(_decides, inner)):
                found.append(number)
                break
            reached.update(eqn.outvars)
    return found


def decided_otherwise(traced: Traced, *args: Array) -> jax.Array:
    """Evaluate with the opposite outcome wherever a NaN has decided one."""
    return interpret(traced.jaxpr, traced.consts, args, throughout(_opposite))[0]


def _decides(eqn: JaxprEqn) -> bool:
    """Whether `eqn` turns a float into an outcome, other than by asking if it is a number."""
    name = eqn.primitive.name
    if name not in COMPARISONS and name != "convert_element_type":
        return False
    if not jnp.issubdtype(aval(eqn.invars[0]).dtype, jnp.floating):
        return False
    if name == "convert_element_type":
        return aval(eqn.outvars[0]).dtype.kind in "biu"
    return eqn.invars[0] is not eqn.invars[1] and not _has_infinity(eqn.invars)


def _has_infinity(atoms: Sequence[Var | Literal]) -> bool:
    return any(isinstance(atom, Literal) and np.isinf(atom.val).any() for atom in atoms)


def _opposite(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    if not _decides(eqn):
        return None
    (outcome,) = bind(eqn, inputs, eqn.params)
    missing = jnp.isnan(inputs[0]) | jnp.isnan(inputs[-1])
    return [jnp.where(missing, (outcome == 0).astype(outcome.dtype), outcome)]
