"""Finding all the atoms of a function, and evaluating it with their multipliers given."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..common import Array, Indices, Mask
from ..tracing.jaxprs import aval, dependants, equations, is_float, live_equations, scan_counts
from ..tracing.traced import Traced
from . import spellings
from .branches import Branches
from .edges import Edge
from .graph import KINKS, Graph
from .norms import Norm
from .sites import Absolute, Evaluated, Given, Largest, Read, Site

_KEEP_POSITIVE = {"add", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim"}
_SIGNS_OF_ATOMS = {*KINKS, "sqrt", "pow", "sign", "lt", "le", "gt", "ge"}


class NormalForm(Protocol):
    """A function's atoms. Arrays have an entry for each number of their arguments."""

    @property
    def kinds(self) -> Indices: ...

    @property
    def owners(self) -> Indices:
        """The first number of each one's atom."""

    @property
    def are_knots(self) -> Mask:
        """Whether it is a kink at a datum, which the function goes on to square or to bend."""

    @property
    def has_branches(self) -> bool:
        """Whether a `where` on the parameters may change the weight of a kink."""

    @property
    def starts(self) -> list[int]:
        """The first number of each site, and then the count of them all."""

    def evaluated(self, args: Sequence[Array], given: Given | None) -> tuple[Any, list[jax.Array]]:
        """The function's results, and the flat arguments site by site."""


@dataclass(frozen=True, eq=False)
class Found:
    """A `NormalForm`, whose rewriting waits until it is needed. Most fits never need it."""

    graph: Graph

    @classmethod
    def of(cls, traced: Traced) -> "Found | None":
        return cls.within(ClosedJaxpr(traced.jaxpr, traced.consts), range(traced.parameters))

    @classmethod
    def within(cls, closed: ClosedJaxpr, varying: Collection[int]) -> "Found | None":
        if _SIGNS_OF_ATOMS.isdisjoint(eqn.primitive.name for eqn in equations(closed.jaxpr)):
            return None
        found = cls(spellings.opened(Graph(closed, varying)))
        return found if found._written or found._branches else None

    @cached_property
    def _written(self) -> list[Site]:
        return _sites(self.graph)

    @cached_property
    def _branches(self) -> list[Branches]:
        return spellings.branches_in(self.graph)

    @cached_property
    def _kinks(self) -> list[JaxprEqn]:
        """The equations that are kinks whatever the numbers are."""
        angles = [each.eqn for each in self._branches if each.is_angular]
        return [site.eqn for site in self._written if not isinstance(site, Edge)] + angles

    @property
    def has_kinks(self) -> bool:
        return bool(self._kinks or self._branches)

    @property
    def has_plain_kinks(self) -> bool:
        return bool(self._kinks)

    @cached_property
    def are_terms(self) -> bool:
        """Whether there are kinks, and they are only scaled and added up: |r| / σ, and not |r|²."""
        loops = (site.body.are_terms for site in self._written if isinstance(site, _Loop))
        results = [variable for eqn in self._kinks for variable in eqn.outvars]
        is_affine = self.graph.is_affine(live_equations(self.graph.jaxpr), results)
        return bool(results) and is_affine and all(loops)

    @cached_property
    def _canonical(self) -> Graph:
        return spellings.canonical(self.graph)

    @cached_property
    def sites(self) -> list[Site]:
        return [site for site in _sites(self._canonical) if len(site.kinds)]

    @cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0, *(len(site.kinds) for site in self.sites)]).tolist()

    @cached_property
    def kinds(self) -> Indices:
        return _joined([site.kinds for site in self.sites])

    @cached_property
    def owners(self) -> Indices:
        return _joined([site.owners + start for site, start in zip(self.sites, self.starts)])

    @cached_property
    def are_knots(self) -> Mask:
        graph = self._canonical
        data = [v for k, v in enumerate(graph.jaxpr.invars) if k not in graph.positions]
        of_data = dependants(graph.jaxpr, data)

        def is_a_knot(site: Site) -> bool:
            onward = dependants(graph.jaxpr, site.eqn.outvars)
            is_within = any(s is not site and s.eqn.outvars[0] in onward for s in self.sites)
            is_bent = is_within or not graph.is_affine(graph.sloping, site.eqn.outvars)
            return isinstance(site, Absolute) and site.eqn.outvars[0] in of_data and is_bent

        return np.repeat(np.array(list(map(is_a_knot, self.sites)), bool), np.diff(self.starts))

    @property
    def has_branches(self) -> bool:
        return any(map(self.graph.compares_parameters, self.graph.jaxpr.eqns))

    def evaluated(self, args: Sequence[Array], given: Given | None) -> tuple[Any, list[jax.Array]]:
        numbers = {id(site.eqn): k for k, site in enumerate(self.sites)}
        arguments = []

        def rewrite(eqn: JaxprEqn, read: Read) -> list[jax.Array] | None:
            if id(eqn) not in numbers:
                return None
            number = numbers[id(eqn)]
            floats = next(filter(is_float, eqn.outvars))
            own = given and given.part(slice(*self.starts[number:][:2]), aval(floats).dtype)
            found = self.sites[number].evaluated(read, own)
            arguments.append(found.arguments.ravel().astype(float))
            typed = zip(found.outputs or (), eqn.outvars)
            return [each.astype(aval(variable).dtype) for each, variable in typed]

        return spellings.replayed(self._canonical.closed, rewrite, *args), arguments  # type: ignore[arg-type]


def _joined(parts: Sequence[Indices]) -> Indices:
    return np.concatenate([np.empty(0, int), *parts])


def _sites(graph: Graph) -> list[Site]:
    """Without those that only keep `logsumexp` and its like from overflowing."""
    positive = set[int]()
    for eqn in graph.jaxpr.eqns:
        kept = eqn.primitive.name in _KEEP_POSITIVE and positive.issuperset(map(id, eqn.invars))
        if kept or eqn.primitive.name == "exp":
            positive.add(id(eqn.outvars[0]))

    def site(eqn: JaxprEqn) -> Site | None:
        name = eqn.primitive.name
        if any(getattr(aval(atom).dtype, "kind", None) == "c" for atom in eqn.invars):
            return None
        if name in ("max", "min") or (name == "abs" and id(eqn.invars[0]) not in positive):
            return Absolute(eqn)
        if name in ("reduce_max", "reduce_min"):
            return Largest(eqn)
        return Norm.of(eqn, graph) or Edge.of(eqn, graph) or _Loop.of(eqn, graph)

    return [found for eqn in graph.sloping if (found := site(eqn))]


@dataclass(frozen=True, eq=False)
class _Loop(Site):
    """A `scan`, with the atoms of its body in each turn."""

    body: Found

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "_Loop | None":
        if eqn.primitive.name != "scan":
            return None
        fixed, carried = scan_counts(eqn)
        varying = [
            k
            for k, atom in enumerate(eqn.invars)
            if is_float(atom) and (graph.varies(atom) or fixed <= k < fixed + carried)
        ]
        body = Found.within(eqn.params["jaxpr"], varying)
        return None if body is None else cls(eqn, body)

    @property
    def kinds(self) -> Indices:
        return np.tile(self.body.kinds, self.eqn.params["length"])

    @property
    def owners(self) -> Indices:
        turns = np.arange(self.eqn.params["length"])[:, None]
        return (self.body.owners + turns * len(self.body.owners)).ravel()

    def evaluated(self, read: Read, given: Given | None) -> Evaluated:
        length = self.eqn.params["length"]
        fixed, carried = scan_counts(self.eqn)
        inputs = list(map(read, self.eqn.invars))

        def turn(carry: list[jax.Array], scanned: Any) -> tuple[Any, Any]:
            row, own = scanned
            results, arguments = self.body.evaluated([*inputs[:fixed], *carry, *row], own)
            return results[:carried], (results[carried:], jnp.concatenate(arguments))

        by_turn = jax.tree.map(lambda each: each.reshape(length, -1), given)
        scanned = inputs[fixed + carried :], by_turn
        first = inputs[fixed : fixed + carried]
        last, (stacks, arguments) = lax.scan(
            turn, first, scanned, length, self.eqn.params["reverse"]
        )
        return Evaluated(arguments, [*last, *stacks])
