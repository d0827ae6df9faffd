"""`jnp.select`, which JAX writes as the first true of some stacked conditions."""

from dataclasses import dataclass
from math import isinf, isnan

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ..tracing.jaxprs import aval, bind
from .graph import Graph
from .sites import Read


@dataclass(frozen=True)
class Select:
    eqn: JaxprEqn
    stack: JaxprEqn  # of the conditions, the first of which is False and stands for the default
    broadcast: JaxprEqn | None  # of the choice, to the shape of the cases
    # As in `uniform.logpdf`: infinite outside, and NaN for a NaN, which fails every condition.
    is_exhaustive: bool

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "Select | None":
        if eqn.primitive.name != "select_n" or not graph.varies(eqn.invars[0]):
            return None
        choice = graph.maker(eqn.invars[0])
        broadcast = None
        if choice is not None and choice.primitive.name == "broadcast_in_dim":
            broadcast, choice = choice, graph.maker(choice.invars[0])
        if choice is None or choice.primitive.name != "argmax" or choice.params["axes"] != (0,):
            return None
        conditions = aval(choice.invars[0])
        stack = graph.maker(choice.invars[0])
        if stack is None or conditions.dtype != bool:
            return None
        along = stack.params.get("axis", stack.params.get("dimension"))
        is_stack = stack.primitive.name in ("stack", "concatenate") and along == 0
        is_one_each = len(stack.invars) == conditions.shape[0] == len(eqn.invars) - 1
        is_default = graph.number(stack.invars[0]) == 0
        if not (is_stack and is_one_each and is_default):
            return None
        default, *others = (graph.number(case) or 0 for case in eqn.invars[1:-1])
        return cls(eqn, stack, broadcast, isnan(default) and any(map(isinf, others)))

    def as_where(self, read: Read) -> jax.Array:
        default, *cases = map(read, self.eqn.invars[1:])
        result = jnp.asarray(cases.pop() if self.is_exhaustive else default)
        for atom, case in reversed(list(zip(self.stack.invars[1:], cases))):
            condition = jnp.reshape(read(atom), aval(self.stack.outvars[0]).shape[1:])
            if self.broadcast is not None:
                (condition,) = bind(self.broadcast, [condition], self.broadcast.params)
            result = lax.select_n(condition, result, case)
        return result
