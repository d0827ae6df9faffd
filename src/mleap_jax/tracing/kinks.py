"""The kinks of a function: each `abs`, `max` or `min` of something that depends on the parameters.

Every kink is |a| for some argument a, since max(b, c) = (b + c + |b − c|) / 2. Writing s·a for |a|,
with a sign s that is given, leaves a smooth function: Griewank's abs-normal form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from ..common import Array
from .jaxprs import (
    CALLS,
    REARRANGING,
    aval,
    dependants,
    differentiated,
    equations,
    inlined,
    interpret,
    live_equations,
    open_jaxpr,
)
from .traced import Traced

_KINKS = {"abs", "max", "min", "clamp"}
_KEEP_POSITIVE = {"add", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim"}
_ADDITIVE = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy"}
_ADDITIVE |= {"convert_element_type", *REARRANGING}


@dataclass(frozen=True, eq=False)
class Kinks:
    """Those of one traced function. Arrays have an entry for each number of each of the `sites`."""

    traced: Traced
    sites: tuple[JaxprEqn, ...]

    @classmethod
    def of(cls, traced: Traced, parameters: int) -> "Kinks | None":
        """Given how many of the inputs are parameters. Loops and branches are not looked into."""
        if not _sites(traced.jaxpr, parameters):
            return None
        opened = traced.like(lambda *args: interpret(traced.jaxpr, traced.consts, args, _opened)[0])
        return cls(opened, sites) if (sites := _sites(opened.jaxpr, parameters)) else None

    @cached_property
    def places(self) -> list[slice]:
        edges = np.cumsum([0, *(aval(eqn.outvars[0]).size for eqn in self.sites)]).tolist()
        return list(map(slice, edges, edges[1:]))

    @property
    def count(self) -> int:
        return int(self.places[-1].stop)

    @cached_property
    def nested(self) -> list[tuple[slice, slice]]:
        """The places of each pair of sites in which the second's argument depends on the first."""
        after = [dependants(self.traced.jaxpr, eqn.outvars) for eqn in self.sites]
        return [
            (self.places[j], self.places[k])
            for j, k in combinations(range(len(self.sites)), 2)
            if self.sites[k].outvars[0] in after[j]
        ]

    @property
    def innermost(self) -> list[slice]:
        return [place for place in self.places if all(place != outer for _, outer in self.nested)]

    @cached_property
    def are_terms(self) -> bool:
        """Whether the kinks are only scaled and added up, as |r| / σ is and as |r|² is not."""
        return _is_affine(self.traced.jaxpr, [eqn.outvars[0] for eqn in self.sites])

    def evaluated(
        self, args: Sequence[Array], signs: Array | None, shifts: Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The function with `signs`·a + `shifts` for each |a|, and the arguments a.

        With no `signs`, they are those of the arguments.
        """
        places = dict(zip(map(id, self.sites), self.places))
        arguments = []

        def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
            if id(eqn) not in places:
                return None
            result = aval(eqn.outvars[0])
            name = eqn.primitive.name
            first, *rest = (jnp.broadcast_to(x, result.shape).astype(result.dtype) for x in inputs)
            arguments.append(argument := first - rest[0] if rest else first)

            def own(numbers: Array) -> jax.Array:
                return jnp.asarray(numbers[places[id(eqn)]], result.dtype).reshape(result.shape)

            sign = jnp.where(argument < 0, -1, 1) if signs is None else own(signs)
            if name == "abs":
                value = sign * first
                scale = 1.0
            else:
                scale = 0.5 if name == "max" else -0.5
                value = _mixture(0.5 + scale * sign, first, *rest)
            return [(value if shifts is None else value + scale * own(shifts)).astype(result.dtype)]

        (value,) = interpret(self.traced.jaxpr, self.traced.consts, args, rule)
        return value, jnp.concatenate([each.ravel().astype(float) for each in arguments])


def _mixture(share: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """One that is left out may be infinite, as a bound may."""
    return jnp.where(share == 0, 0, first) * share + jnp.where(share == 1, 0, second) * (1 - share)


def _sites(jaxpr: Jaxpr, parameters: int) -> tuple[JaxprEqn, ...]:
    """Without those that only keep `logsumexp` and its like from overflowing."""
    varying = dependants(jaxpr, jaxpr.invars[:parameters])
    positive = set[int]()
    for eqn in jaxpr.eqns:
        kept = eqn.primitive.name in _KEEP_POSITIVE and positive.issuperset(map(id, eqn.invars))
        if kept or eqn.primitive.name == "exp":
            positive.add(id(eqn.outvars[0]))
    return tuple(
        eqn
        for eqn in differentiated(jaxpr)
        if (eqn.primitive.name in _KINKS or _is_opened(eqn))
        and not varying.isdisjoint(eqn.outvars)
        and aval(eqn.outvars[0]).size
        and all(aval(atom).dtype.kind != "c" for atom in eqn.invars)
        and not (eqn.primitive.name == "abs" and id(eqn.invars[0]) in positive)
    )


def _is_opened(eqn: JaxprEqn) -> bool:
    """A custom derivative stands, as that of `logaddexp` must, unless it is of kinks alone."""
    name = eqn.primitive.name
    if name not in CALLS:
        return False
    inner = {each.primitive.name for each in equations(open_jaxpr(eqn.params[CALLS[name]]))}
    plain = inner <= {*_KINKS, *CALLS, *REARRANGING, "convert_element_type"}
    return bool(inner & _KINKS) and (plain or not name.startswith("custom"))


def _opened(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
    if eqn.primitive.name == "clamp":
        return [lax.min(lax.max(inputs[1], inputs[0]), inputs[2])]
    return inlined(eqn, inputs, _opened) if _is_opened(eqn) else None


def _is_affine(jaxpr: Jaxpr, sources: Sequence[Var]) -> bool:
    """Whether the result is, in the `sources` and between any further kinks."""
    reached = dependants(jaxpr, sources)
    for eqn in live_equations(jaxpr):
        name = eqn.primitive.name
        used = [k for k, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in reached]
        scaled = (name in ("mul", "dot_general") and len(used) == 1) or (name, used) == ("div", [0])
        if used and not (scaled or name in _ADDITIVE or name in _KINKS):
            return False
    return True
