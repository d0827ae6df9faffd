"""Walking a jaxpr, and evaluating it under a trace with some operations replaced."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..common import Array, T
from ..memory import unpinned

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_LOOPS_AND_BRANCHES = {"scan", "while", "cond"}
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
# Each number of the result comes from the same place in every operand.
ELEMENTWISE = COMPARISONS | {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt", "logistic"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e"),
    *("regularized_incomplete_beta", "floor", "ceil", "round", "is_finite", "and", "or", "not"),
    *("xor", "select_n", "convert_element_type", "copy", "stop_gradient", "nextafter"),
}
# They only move numbers: those of so many operands, or of all if 0. Any others are indices.
REARRANGING = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "rev", "slice", "split", "tile"), 1),
    **dict.fromkeys(("broadcast_in_dim", "unstack", "gather", "dynamic_slice"), 1),
    **{"concatenate": 0, "stack": 0, "pad": 0, "dynamic_update_slice": 2},
}

# Given an equation and its inputs, returns its outputs, or None to leave it as it is.
Rule = Callable[[JaxprEqn, list[jax.Array]], list[jax.Array] | None]


def interpret(
    jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[Array], rule: Rule
) -> list[jax.Array]:
    """`jax.core.eval_jaxpr`, with each equation offered to `rule` first."""
    values: dict[Var, Any] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(unpinned, consts), *args])
    )

    def read(atom: Var | Literal) -> Any:
        return unpinned(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        values.update(zip(eqn.outvars, rule(eqn, inputs) or bind(eqn, inputs, eqn.params)))
    return [read(atom) for atom in jaxpr.outvars]


def inlined(call: JaxprEqn, inputs: Sequence[Array], rule: Rule) -> list[jax.Array]:
    """The outputs of one of the `CALLS`, with each equation of its body offered to `rule`."""
    body = call.params[CALLS[call.primitive.name]]
    return interpret(open_jaxpr(body), getattr(body, "consts", ()), inputs, rule)


def throughout(rule: Rule) -> Rule:
    """`rule`, applied within calls and loops as well. Calls lose any custom derivative."""

    def within(body: object) -> object:
        if not isinstance(body, ClosedJaxpr):
            return body
        function = partial(interpret, body.jaxpr, body.consts, rule=everywhere)
        return jax.make_jaxpr(lambda *args: function(args))(*body.in_avals)

    def everywhere(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        if eqn.primitive.name in CALLS:
            return inlined(eqn, inputs, everywhere)
        if eqn.primitive.name in _LOOPS_AND_BRANCHES:
            return bind(eqn, inputs, jax.tree.map(within, eqn.params, is_leaf=_opaque))
        return rule(eqn, inputs)

    return everywhere


def rewritten(function: Callable[[], T], rule: Rule) -> T:
    """`function()` under a trace, with `rule` applied `throughout`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = interpret(closed.jaxpr, closed.consts, (), throughout(rule))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _opaque(param: object) -> bool:
    return not isinstance(param, dict) and type(param) is not tuple


def bind(eqn: JaxprEqn, inputs: Sequence[Array], params: dict[str, Any]) -> list[jax.Array]:
    """The outputs of `eqn`'s primitive on other inputs and parameters."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return result if eqn.primitive.multiple_results else [result]


def open_jaxpr(body: ClosedJaxpr | Jaxpr) -> Jaxpr:
    return body.jaxpr if isinstance(body, ClosedJaxpr) else body


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are the same in every turn, and how many are carried."""
    closed = eqn.params["jaxpr"]
    # What is scanned over or stacked has one more axis outside the body than inside it.
    scanned = sum(aval(v).ndim > inner.ndim for v, inner in zip(eqn.invars, closed.in_avals))
    carried = sum(aval(v).ndim == inner.ndim for v, inner in zip(eqn.outvars, closed.out_avals))
    return len(eqn.invars) - scanned - carried, carried


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, those in the bodies of calls and loops included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def dependants(jaxpr: Jaxpr, sources: Sequence[Var]) -> set[Var]:
    """The variables that are computed from any of `sources`, and those themselves."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if any(not isinstance(atom, Literal) and atom in found for atom in eqn.invars):
            found.update(eqn.outvars)
    return found


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Those that the results depend on, in order."""
    needed, live = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def used_inputs(jaxpr: Jaxpr) -> list[int]:
    """The positions of those that the results depend on."""
    used = {id(atom) for eqn in live_equations(jaxpr) for atom in eqn.invars}
    return [k for k, v in enumerate(jaxpr.invars) if id(v) in used or v is jaxpr.outvars[0]]


def aval(atom: Var | Literal) -> jax.core.ShapedArray:
    """The shape and dtype of a variable. Only arrays pass between the equations that we read."""
    return atom.aval  # type: ignore[return-value]
