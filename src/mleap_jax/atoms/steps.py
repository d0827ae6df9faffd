"""A product with a step function, such as `r * (tau - (r < 0))`, as the `where` that it is."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from ..tracing.jaxprs import aval, computed, is_elementwise, is_float, variables
from .graph import Graph
from .sites import Read


@dataclass(frozen=True, eq=False)
class Step:
    eqn: JaxprEqn
    operand: int  # which of its factors is the step
    test: JaxprEqn  # a comparison, or `sign`
    between: list[JaxprEqn]  # from that to the step
    graph: Graph

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "Step | None":
        if eqn.primitive.name != "mul" or not is_float(eqn.outvars[0]):
            return None
        for operand in range(2 * all(map(graph.varies, eqn.invars))):
            way = _way_from_a_test(eqn.invars[operand], graph)
            if way:
                return cls(eqn, operand, way[0], way[1:], graph)
        return None

    def as_where(self, read: Read) -> jax.Array:
        (outcome,) = self.test.outvars
        is_sign = self.test.primitive.name == "sign"
        made = {outcome, *(eqn.outvars[0] for eqn in self.between)}
        operands = variables([atom for eqn in self.between for atom in eqn.invars])
        known = {variable: read(variable) for variable in operands if variable not in made}
        jaxpr = self.graph.jaxpr.replace(eqns=self.between, constvars=[])

        def product(result: int) -> jax.Array:
            given = known | {outcome: jnp.full(aval(outcome).shape, result, aval(outcome).dtype)}
            (step,) = computed(jaxpr, (), given, [self.eqn.invars[self.operand]])
            return step * read(self.eqn.invars[1 - self.operand])

        if not is_sign:
            return jnp.where(read(outcome), product(1), product(0))
        return jnp.where(read(self.test.invars[0]) >= 0, product(1), product(-1))


def _way_from_a_test(atom: Var | Literal, graph: Graph) -> list[JaxprEqn]:
    """The equations by which it depends on the parameters, if that is through one test alone."""
    eqn = graph.maker(atom)
    if eqn is None or not is_elementwise(eqn):
        return []
    if eqn.primitive.name == "sign" or graph.compares_parameters(eqn):
        return [eqn]
    varying = list(filter(graph.varies, eqn.invars))
    earlier = _way_from_a_test(varying[0], graph) if len(varying) == 1 else []
    return [*earlier, eqn] if earlier else []
