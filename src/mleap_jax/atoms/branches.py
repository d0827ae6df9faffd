"""A `where` whose branches meet, as a function with no kink plus a multiple of `abs`.

If u and v meet where c = 0, with slopes in c that differ by q, then

    where(c > 0, u, v) = where(c > 0, u − q c / 2, v + q c / 2) + q |c| / 2.

That is true of any q, so the function is never changed. At a jump or a smooth join q is 0.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from ..tracing.jaxprs import (
    aval,
    computed,
    dependants,
    is_elementwise,
    is_float,
    leading_to,
    variables,
)
from .graph import Graph
from .sites import Read


@dataclass(frozen=True, eq=False)
class Branches:
    eqn: JaxprEqn
    comparison: JaxprEqn
    pivot: Var  # which moves the comparison and the branches together, number by number
    graph: Graph

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "Branches | None":
        if eqn.primitive.name != "select_n" or len(eqn.invars) != 3:
            return None
        comparison = graph.maker(eqn.invars[0])
        while comparison is not None and comparison.primitive.name == "convert_element_type":
            comparison = graph.maker(comparison.invars[0])
        if comparison is None or not graph.compares_parameters(comparison):
            return None
        candidates = sorted(variables(comparison.invars), key=graph.varies, reverse=True)
        while candidates:
            found = cls(eqn, comparison, candidates.pop(0), graph)
            if found._pivot_serves():
                return found
            maker = graph.maker(found.pivot)
            candidates += variables(maker.invars) if maker and is_elementwise(maker) else []
        return None

    @property
    def _ends(self) -> list[Var | Literal]:
        return [*self.comparison.invars, *self.eqn.invars[1:]]

    @property
    def _between(self) -> list[JaxprEqn]:
        """The equations from the pivot to the comparison and the branches."""
        reached = dependants(self.graph.jaxpr, [self.pivot])
        eqns = leading_to(self.graph.jaxpr, self._ends, {self.pivot})
        return [eqn for eqn in eqns if not reached.isdisjoint(variables(eqn.invars))]

    def _pivot_serves(self) -> bool:
        jaxpr = self.graph.jaxpr
        if aval(self.pivot).shape != aval(self.eqn.outvars[0]).shape or not is_float(self.pivot):
            return False
        branches = variables(self.eqn.invars[1:])
        if dependants(jaxpr, [self.pivot]).isdisjoint(branches):
            return False
        maker = self.graph.maker(self.pivot)
        if maker is not None and is_elementwise(maker):
            earlier = set(filter(self.graph.varies, variables(maker.invars)))
            used = (
                atom for eqn in leading_to(jaxpr, branches, {self.pivot}) for atom in eqn.invars
            )
            if not earlier.isdisjoint(variables([*used, *branches])):
                return False
        return all(is_elementwise(e) or "custom_jvp" in e.primitive.name for e in self._between)

    @property
    def is_angular(self) -> bool:
        """Whether its branches are straight, so that they can only meet at an angle."""
        between = [eqn for eqn in self._between if eqn is not self.comparison]
        return self.graph.is_affine(between, [self.pivot])

    def rewritten(self, read: Read) -> jax.Array:
        side = 1 if self.comparison.primitive.name.startswith("g") else -1
        left, right, otherwise, chosen = map(read, self._ends)
        argument = (side * (left - right)).astype(aval(self.eqn.outvars[0]).dtype)
        half = side * self._change_of_slope(read).astype(argument.dtype) / 2
        finite = jnp.where(half == 0, 0, argument)
        smooth = lax.select_n(
            read(self.eqn.invars[0]), otherwise + half * finite, chosen - half * finite
        )
        return smooth + half * jnp.abs(finite)

    def _change_of_slope(self, read: Read) -> jax.Array:
        """Measured at the threshold, to which one Newton step in the pivot leads."""
        between = self._between
        made = {variable for eqn in between for variable in eqn.outvars}
        needed = variables([*self._ends, *(atom for eqn in between for atom in eqn.invars)])
        known = {v: lax.stop_gradient(read(v)) for v in needed if v not in made}
        jaxpr = self.graph.jaxpr.replace(eqns=between, constvars=[])

        def sides(pivot: jax.Array) -> list[jax.Array]:
            left, right, *branches = computed(jaxpr, (), known | {self.pivot: pivot}, self._ends)
            return [left - right, *branches]

        start = jnp.asarray(known[self.pivot])
        ones = jnp.ones_like(start)
        (gap, *_), (slope, *_) = jax.jvp(sides, (start,), (ones,))
        (_, low, high), (slope, falling, rising) = jax.jvp(sides, (start - gap / slope,), (ones,))
        rounding = jnp.finfo(start.dtype).eps ** 0.5
        turn = rising - falling
        size = abs(low) + abs(high) + abs(turn) * (abs(start) + abs(gap / slope))
        meet = abs(high - low) <= rounding * size
        is_kink = meet & (abs(turn) > rounding * (abs(rising) + abs(falling)))
        return lax.stop_gradient(jnp.where(is_kink & jnp.isfinite(turn / slope), turn / slope, 0))
