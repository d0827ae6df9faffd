"""Edges of the support: a `where` on comparisons, one of whose branches makes the loss infinite."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ..common import Indices
from ..tracing.jaxprs import aval, bind
from .graph import Graph
from .sites import Evaluated, Given, Kind, Read, Site, times

_MOVING = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_KEEP_ZERO = {"mul", "div", "convert_element_type", "reduce_prod", *_MOVING}
_JOINING = {"and": True, "or": False}  # the result for which every operand must have the same
_REDUCING = {"reduce_and": True, "reduce_or": False}


@dataclass(frozen=True, eq=False)
class Edge(Site):
    """Each comparison that keeps it on the finite branch is a constraint."""

    graph: Graph
    wanted: bool  # the predicate on that branch

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "Edge | None":
        if eqn.primitive.name != "select_n" or len(eqn.invars) != 3:
            return None
        for wanted, other in zip((True, False), map(graph.number, eqn.invars[1:])):
            if other is None:
                continue
            if not isfinite(other) or (other == 0 and reaches_a_logarithm(eqn, graph)):
                edge = cls(eqn, graph, wanted)
                return edge if edge._comparisons else None
        return None

    @cached_property
    def _comparisons(self) -> list[JaxprEqn]:
        def within(atom: Var | Literal, wanted: bool) -> Iterator[JaxprEqn]:
            eqn = self.graph.maker(atom)
            if eqn is not None and self.graph.compares_parameters(eqn):
                yield eqn
            for operand, own in self._operands(eqn, wanted):
                yield from within(operand, own)

        return list(within(self.eqn.invars[0], self.wanted))

    def _operands(self, eqn: JaxprEqn | None, wanted: bool) -> list[tuple[Var | Literal, bool]]:
        """Those that a logical operation depends on, with what each must be."""
        name = "" if eqn is None else eqn.primitive.name
        is_passed = name in (*_MOVING, *_JOINING, "not", "convert_element_type")
        if eqn is None or not (is_passed or _REDUCING.get(name) == wanted):
            return []
        is_logical = all(aval(atom).dtype.kind != "f" for atom in eqn.invars)
        return [(atom, wanted != (name == "not")) for atom in eqn.invars] * is_logical

    @property
    def kinds(self) -> Indices:
        return np.full(sum(aval(eqn.outvars[0]).size for eqn in self._comparisons), Kind.AT_MOST)

    def evaluated(self, read: Read, given: Given | None) -> Evaluated:
        dtype = self.result.dtype
        arguments: list[jax.Array] = []

        def pressure(atom: Var | Literal, wanted: bool) -> jax.Array:
            """The sum of s·c over the comparisons that each number of a predicate rests on."""
            eqn = self.graph.maker(atom)
            total = jnp.zeros(aval(atom).shape, dtype)
            if eqn is None:
                return total
            name = eqn.primitive.name
            if self.graph.compares_parameters(eqn):
                left, right = map(read, eqn.invars)
                side = 1 if name.startswith("l") == wanted else -1
                start = sum(map(len, arguments))
                arguments.append(jnp.ravel(total + side * (left - right)).astype(dtype))
                if given is None:
                    return total
                own = given.part(slice(start, start + total.size), dtype)
                return (times(own.signs, arguments[-1]) + own.shifts).reshape(total.shape)
            for k, (operand, own_value) in enumerate(self._operands(eqn, wanted)):
                part = pressure(operand, own_value)
                if name in _MOVING:
                    (part,) = bind(eqn, [part], eqn.params)
                elif name in _REDUCING:
                    part = part.sum(eqn.params["axes"])
                elif name in _JOINING and _JOINING[name] != wanted:  # the other may serve
                    part = jnp.where(read(eqn.invars[1 - k]) == wanted, 0, part)
                total += part
            return total

        total = pressure(self.eqn.invars[0], self.wanted)
        outputs = [read(self.eqn.invars[1 + self.wanted]) + total]
        return Evaluated(jnp.concatenate(arguments), None if given is None else outputs)


def reaches_a_logarithm(eqn: JaxprEqn, graph: Graph) -> bool:
    """Whether a zero in its result would, as that of a density or an indicator does."""
    return any(
        user.primitive.name == "log"
        or (user.primitive.name in _KEEP_ZERO and reaches_a_logarithm(user, graph))
        for user in graph.users(eqn.outvars[0])
    )
