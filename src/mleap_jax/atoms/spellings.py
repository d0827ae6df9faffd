"""Rewrites that bring the many spellings of a kink down to a few."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..tracing.jaxprs import (
    CALLS,
    REARRANGING,
    aval,
    equations,
    inlined,
    interpret,
    is_float,
    is_hypot,
    open_jaxpr,
    transformed,
    variables,
    without_repeats,
)
from .branches import Branches
from .edges import Edge, reaches_a_logarithm
from .graph import KINKS, Graph
from .selects import Select
from .sites import Read
from .steps import Step

Rewrite = Callable[[JaxprEqn, Read], list[jax.Array] | None]


def replayed(closed: ClosedJaxpr, rewrite: Rewrite, *args: jax.Array) -> list[jax.Array]:
    """Its results, with each equation offered to a `rewrite` that can read earlier operands."""
    seen: dict[int, jax.Array] = {}

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        seen.update(zip(map(id, eqn.invars), inputs))
        return rewrite(eqn, lambda atom: seen[id(atom)])

    return interpret(closed.jaxpr, closed.consts, args, rule)


def _rewritten(graph: Graph, rewrite: Rewrite) -> Graph:
    closed = jax.make_jaxpr(partial(replayed, graph.closed, rewrite))(*graph.closed.in_avals)
    return Graph(transformed(closed), graph.positions)


def opened(graph: Graph) -> Graph:
    """With the kinks in calls and conditions brought out, and each repeat computed once."""
    closed = {id(eqn) for eqn in graph.sloping if _hides_kinks(eqn) or _is_a_test(eqn, graph)}
    if closed:
        graph = _rewritten(
            graph,
            lambda eqn, read: (
                _open(eqn, list(map(read, eqn.invars))) if id(eqn) in closed else None
            ),
        )
    graph = _with_wheres(_with_wheres(_with_moving_tests(graph), Select), Step)
    once = without_repeats(graph.jaxpr, _equal_indices(graph.closed))
    return Graph(ClosedJaxpr(once, graph.closed.consts), graph.positions)


def _with_moving_tests(graph: Graph) -> Graph:
    """Without any `stop_gradient` that only comparisons read, which would hide an edge's slope."""
    stops = {id(eqn) for eqn in graph.jaxpr.eqns if eqn.primitive.name == "stop_gradient"}
    in_result = set(variables(graph.jaxpr.outvars))
    for eqn in reversed(graph.jaxpr.eqns if stops else []):
        if any(each in in_result and is_float(each) for each in eqn.outvars):
            in_result.update(variables(eqn.invars))
            stops.discard(id(eqn))

    def rewrite(eqn: JaxprEqn, read: Read) -> list[jax.Array] | None:
        return [read(eqn.invars[0])] if id(eqn) in stops else None

    return _rewritten(graph, rewrite) if stops else graph


def _with_wheres(graph: Graph, spelling: type[Select] | type[Step]) -> Graph:
    found = {id(eqn): each for eqn in graph.sloping if (each := spelling.of(eqn, graph))}

    def rewrite(eqn: JaxprEqn, read: Read) -> list[jax.Array] | None:
        return [found[id(eqn)].as_where(read)] if id(eqn) in found else None

    return _rewritten(graph, rewrite) if found else graph


def _equal_indices(closed: ClosedJaxpr) -> dict[Var, Var]:
    """For each constant array of integers, the first that is equal to it, as in `b[k] @ b[k]`."""
    first: dict[Hashable, Var] = {}
    return {
        variable: first.setdefault((aval(variable), np.asarray(value).tobytes()), variable)
        for variable, value in zip(closed.jaxpr.constvars, closed.consts)
        if getattr(aval(variable).dtype, "kind", "") in ("b", "i", "u")
    }


def _hides_kinks(eqn: JaxprEqn) -> bool:
    """A custom derivative stands, as that of `logaddexp` must, unless it is of kinks alone."""
    name = eqn.primitive.name
    if name not in CALLS and name != "cond":
        return name == "clamp"
    bodies = map(open_jaxpr, jaxprs_in_params(eqn.params))
    inner = {each.primitive.name for body in bodies for each in equations(body)}
    if name.startswith("custom"):
        return bool(inner & KINKS) and inner <= {
            *KINKS,
            *CALLS,
            *REARRANGING,
            "convert_element_type",
        }
    return bool(inner & {*KINKS, "sqrt", "select_n"})


def _is_a_test(eqn: JaxprEqn, graph: Graph) -> bool:
    """A `where` in all but name: a `cond` on the parameters, or an indicator in a logarithm."""
    name = eqn.primitive.name
    if name == "convert_element_type" and aval(eqn.invars[0]).dtype == bool:
        return reaches_a_logarithm(eqn, graph)
    return name == "cond" and graph.varies(eqn.invars[0])


def _open(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    def within(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        return _open(eqn, inputs) if _hides_kinks(eqn) else None

    name = eqn.primitive.name
    if is_hypot(eqn):
        first, second = jnp.broadcast_arrays(*inputs)
        return [jnp.sqrt(first**2 + second**2).astype(aval(eqn.outvars[0]).dtype)]
    if name == "clamp":
        return [lax.min(lax.max(inputs[1], inputs[0]), inputs[2])]
    if name == "convert_element_type":
        zeros = jnp.zeros_like(inputs[0], eqn.params["new_dtype"])
        return [lax.select(inputs[0], jnp.ones_like(zeros), zeros)]
    if name == "cond":
        results = (interpret(b.jaxpr, b.consts, inputs[1:], within) for b in eqn.params["branches"])
        return [lax.select_n(inputs[0], *cases) for cases in zip(*results)]
    return inlined(eqn, inputs, within)


def branches_in(graph: Graph) -> list[Branches]:
    others = (eqn for eqn in graph.sloping if Edge.of(eqn, graph) is None)
    return [found for eqn in others if (found := Branches.of(eqn, graph))]


def canonical(graph: Graph) -> Graph:
    """With `abs` for each angle between branches, and one maximum for each nest of them."""
    branches = {id(each.eqn): each for each in branches_in(graph)}
    nests = {id(eqn) for eqn in graph.sloping if _is_a_nest(eqn, graph)}

    def rewrite(eqn: JaxprEqn, read: Read) -> list[jax.Array] | None:
        if id(eqn) in branches:
            return [branches[id(eqn)].rewritten(read)]
        return [_flattened(eqn, graph, read)] if id(eqn) in nests else None

    return _rewritten(graph, rewrite) if branches or nests else graph


def _is_a_nest(eqn: JaxprEqn, graph: Graph) -> bool:
    if eqn.primitive.name not in ("max", "reduce_max") or not is_float(eqn.outvars[0]):
        return False
    inner = {graph.made_by(atom) for atom in eqn.invars if graph.varies(atom)}
    return bool(inner & {"abs", "max"}) or _is_floored_size(eqn, graph)


def _is_floored_size(eqn: JaxprEqn, graph: Graph) -> bool:
    """`max(0, abs(x).max())`, which is how JAX writes the largest absolute value."""
    largest = graph.maker(eqn.invars[-1])
    if largest is None or largest.primitive.name != "reduce_max":
        return False
    return graph.number(eqn.invars[0]) == 0 and graph.made_by(largest.invars[0]) == "abs"


def _flattened(eqn: JaxprEqn, graph: Graph, read: Read) -> jax.Array:
    def contenders(atom: Var | Literal) -> Iterator[jax.Array]:
        maker = graph.maker(atom) if graph.varies(atom) else None
        if maker is not None and maker.primitive.name == "abs":
            yield from (read(maker.invars[0]), -read(maker.invars[0]))
        elif maker is not None and maker.primitive.name == "max":
            for operand in maker.invars:
                yield from contenders(operand)
        else:
            yield read(atom)

    if _is_floored_size(eqn, graph):
        return read(eqn.invars[-1])
    each = [found for atom in eqn.invars for found in contenders(atom)]
    stacked = jnp.stack(jnp.broadcast_arrays(*each), -1, dtype=aval(eqn.outvars[0]).dtype)
    return stacked.max((*eqn.params.get("axes", ()), -1))
