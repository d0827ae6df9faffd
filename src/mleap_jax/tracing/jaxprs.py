"""Walking a jaxpr, and evaluating it under a trace with some operations replaced."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
CHECKPOINTS = {"remat2", "checkpoint"}
_LOOPS_AND_BRANCHES = {"scan", "while", "cond"}
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "eq_to"})
# Each number of the result comes from the same place in every operand.
_ELEMENTWISE = COMPARISONS | {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt", "logistic"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e"),
    *("regularized_incomplete_beta", "floor", "ceil", "round", "is_finite", "and", "or", "not"),
    *("xor", "select_n", "convert_element_type", "copy", "stop_gradient", "nextafter"),
    *("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi", "exp2m1", "log2p1"),
    *("polynomial", "fma", "fmuladd", "igamma_grad_a", "reduce_precision", "mulhi", "clz"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count"),
    *("real", "imag", "conj", "complex"),
}
# They only move numbers: those of so many operands, or of all if 0. Any others are indices.
REARRANGING = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "rev", "slice", "split", "tile"), 1),
    **dict.fromkeys(("broadcast_in_dim", "unstack", "gather", "dynamic_slice"), 1),
    **{"concatenate": 0, "stack": 0, "pad": 0, "dynamic_update_slice": 2},
}

_SHAPING_INDICES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack"}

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


def computed(
    jaxpr: Jaxpr,
    consts: Sequence[Array],
    known: Mapping[Var, Array],
    wanted: Sequence[Var | Literal],
) -> list[jax.Array]:
    """The `wanted` values, by only those equations that lead to them from the `known` ones."""
    values: dict[Var, Any] = dict(zip(jaxpr.constvars, map(unpinned, consts))) | dict(known)

    def read(atom: Var | Literal) -> Any:
        return unpinned(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in leading_to(jaxpr, wanted, known):
        for variable, result in zip(
            eqn.outvars, bind(eqn, list(map(read, eqn.invars)), eqn.params)
        ):
            values.setdefault(variable, result)
    return list(map(read, wanted))


def inlined(call: JaxprEqn, inputs: Sequence[Array], rule: Rule) -> list[jax.Array]:
    """The outputs of one of the `CALLS`, with each equation of its body offered to `rule`."""
    body = call.params[CALLS[call.primitive.name]]
    return interpret(open_jaxpr(body), getattr(body, "consts", ()), inputs, rule)


def throughout(rule: Rule, opened: Collection[str] = CALLS) -> Rule:
    """`rule`, applied within loops, branches and checkpoints, and within the calls to be `opened`.

    Those lose any custom derivative. `one_hot` stays whole, so that its labels can be checked, and
    `hypot` so that it is known for a norm.
    """

    def within(body: object) -> object:
        if not isinstance(body, ClosedJaxpr):
            return body
        function = partial(interpret, body.jaxpr, body.consts, rule=everywhere)
        return jax.make_jaxpr(lambda *args: function(args))(*body.in_avals)

    def run(body: ClosedJaxpr, inputs: list[jax.Array]) -> list[jax.Array]:
        return interpret(body.jaxpr, body.consts, inputs, everywhere)

    def everywhere(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        name = eqn.primitive.name
        outputs = rule(eqn, inputs)
        if outputs is not None:
            return outputs
        if name in opened and not (is_one_hot(eqn) or is_hypot(eqn)):
            return inlined(eqn, inputs, everywhere)
        if name in CHECKPOINTS:
            return checkpointed(eqn, run)(inputs)
        if name in _LOOPS_AND_BRANCHES:
            return bind(eqn, inputs, jax.tree.map(within, eqn.params, is_leaf=_opaque))
        if name == "call_hi_primitive" and not any(map(_is_inexact, eqn.outvars)):
            # An opaque operation, such as `searchsorted`, that has no derivative to lose.
            expansion = partial(eqn.primitive.to_lojax, **eqn.params)
            return run(jax.make_jaxpr(expansion)(*inputs), inputs)
        return None

    return everywhere


def transformed(
    closed: ClosedJaxpr, rule: Rule = lambda *_: None, opened: Collection[str] = ("jit",)
) -> ClosedJaxpr:
    """A new jaxpr, with `rule` applied `throughout`."""
    function = partial(interpret, closed.jaxpr, closed.consts, rule=throughout(rule, opened))
    return jax.make_jaxpr(lambda *args: function(args))(*closed.in_avals)


def checkpointed(eqn: JaxprEqn, run: Callable[[ClosedJaxpr, T], T]) -> Callable[[T], T]:
    """A checkpoint like `eqn`, around `run(body, inputs)`."""
    body = eqn.params["jaxpr"]
    body = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
    prevent_cse = bool(eqn.params["prevent_cse"])
    return jax.checkpoint(partial(run, body), policy=eqn.params["policy"], prevent_cse=prevent_cse)


def is_elementwise(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "bitcast_convert_type":
        return aval(eqn.invars[0]).shape == aval(eqn.outvars[0]).shape
    return eqn.primitive.name in _ELEMENTWISE


def is_one_hot(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == "_one_hot"


def is_hypot(eqn: JaxprEqn) -> bool:
    """JAX's own, and not a function of the user's that has its name."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "hypot":
        return False
    own = jax.make_jaxpr(jnp.hypot)(1.0, 1.0).eqns[0]
    return _origin(eqn) == _origin(own)


def _origin(call: JaxprEqn) -> str | None:
    return call.params["jaxpr"].jaxpr.debug_info.func_src_info


def _is_inexact(atom: Var | Literal) -> bool:
    return jnp.issubdtype(aval(atom).dtype, jnp.inexact)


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


def dependants_within(jaxpr: Jaxpr, sources: Sequence[Var]) -> set[Var]:
    """The same, with the variables in the bodies of loops, branches and calls."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        reached = [isinstance(atom, Var) and atom in found for atom in eqn.invars]
        if any(reached):
            found.update(eqn.outvars)
            for body in jaxprs_in_params(eqn.params):
                found |= _dependants_in_body(eqn, body, reached)
    return found


def _dependants_in_body(eqn: JaxprEqn, body: Jaxpr, reached: list[bool]) -> set[Var]:
    carried: Sequence[Var] = ()
    if eqn.primitive.name == "scan":
        fixed, count = scan_counts(eqn)
        carried = body.invars[fixed : fixed + count]
    elif eqn.primitive.name == "while":
        if body is not open_jaxpr(eqn.params["body_jaxpr"]):
            return dependants_within(body, body.invars)
        carried = body.invars[eqn.params["body_nconsts"] :]
    sources = [variable for variable, given in zip(body.invars[::-1], reached[::-1]) if given]
    return carried_dependants(body, sources, carried)


def carried_dependants(body: Jaxpr, sources: list[Var], carried: Sequence[Var]) -> set[Var]:
    """Those in any turn of a loop, whose first results are `carried` into the next."""
    while True:
        found = dependants_within(body, sources)
        returned = (isinstance(atom, Var) and atom in found for atom in body.outvars)
        more = [v for v, is_found in zip(carried, returned) if is_found and v not in found]
        if not more:
            return found
        sources = sources + more


def leading_to(
    jaxpr: Jaxpr, atoms: Sequence[Var | Literal], known: Collection[Var] = ()
) -> list[JaxprEqn]:
    """The equations that these depend on, in order, going no further back than what is `known`."""
    needed = set(map(id, atoms))
    live = []
    for eqn in reversed(jaxpr.eqns):
        if any(id(v) in needed and v not in known for v in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Those that the results depend on, in order."""
    return leading_to(jaxpr, jaxpr.outvars)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """With only those, unless some other has an effect such as printing."""
    return jaxpr if jaxpr.effects else jaxpr.replace(eqns=live_equations(jaxpr))


def composed(inner: ClosedJaxpr, outer: ClosedJaxpr) -> ClosedJaxpr:
    """With the results of `inner` for the first inputs of `outer`, and nothing traced again."""
    first, then = inner.jaxpr, outer.jaxpr
    given = dict(zip(then.invars, first.outvars))

    def renamed(atoms: Sequence[Var | Literal]) -> list[Var | Literal]:
        return [given.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    jaxpr = then.replace(
        constvars=[*first.constvars, *then.constvars],
        invars=[*first.invars, *then.invars[len(given) :]],
        eqns=[*first.eqns, *(eqn.replace(invars=renamed(eqn.invars)) for eqn in then.eqns)],
        outvars=renamed(then.outvars),
    )
    return ClosedJaxpr(jaxpr, [*inner.consts, *outer.consts])


def differentiated(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the result's gradient passes through, in order."""
    needed = set(map(id, jaxpr.outvars))
    found = []
    for eqn in reversed(jaxpr.eqns):
        real = (v for v in eqn.outvars if jnp.issubdtype(aval(v).dtype, jnp.floating))
        if eqn.primitive.name != "stop_gradient" and not needed.isdisjoint(map(id, real)):
            needed.update(map(id, eqn.invars))
            found.append(eqn)
    return found[::-1]


class Makers:
    """The equation that makes each variable of a jaxpr, or of any body within it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._makers = {id(variable): eqn for eqn in equations(jaxpr) for variable in eqn.outvars}

    def of(self, atom: Var | Literal) -> JaxprEqn | None:
        """Changes of type are passed over."""
        return self._makers.get(id(self.source(atom)))

    def source(self, atom: Var | Literal) -> Var | Literal:
        """What `atom` was before any changes of type."""
        maker = self._makers.get(id(atom))
        if maker is None or maker.primitive.name != "convert_element_type":
            return atom
        return self.source(maker.invars[0])

    def follow(
        self, atom: Var | Literal, names: Sequence[str], operand: int = 0
    ) -> Var | Literal | None:
        """What `atom` is made from by these operations, last first; None if it is not so made."""
        for name in names:
            maker = self.of(atom)
            if maker is None or maker.primitive.name != name:
                return None
            atom = maker.invars[operand]
        return atom


def wrappings(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Each `select(i < 0, i + length, i)`, with which JAX begins to index."""
    makers = Makers(jaxpr)

    def is_wrapping(eqn: JaxprEqn) -> bool:
        test, index, wrapped = eqn.invars
        origins = makers.follow(test, ["lt"]), makers.follow(wrapped, ["add"])
        limit = makers.follow(test, ["lt"], operand=1)
        if any(each is None or makers.source(each) is not makers.source(index) for each in origins):
            return False
        return isinstance(limit, Literal) and not limit.val

    def making(index: Var | Literal) -> Iterator[JaxprEqn]:
        maker = makers.of(index)
        if maker is None:
            return
        if maker.primitive.name in _SHAPING_INDICES:
            for operand in maker.invars:
                yield from making(operand)
        elif maker.primitive.name == "select_n" and len(maker.invars) == 3 and is_wrapping(maker):
            yield maker

    return [found for eqn in equations(jaxpr) for index in _indices(eqn) for found in making(index)]


def _indices(eqn: JaxprEqn) -> Sequence[Var | Literal]:
    name = eqn.primitive.name
    if name.startswith("scatter"):
        return eqn.invars[1:2]
    first = REARRANGING.get(name)
    return eqn.invars[first:] if first else ()


def used_inputs(jaxpr: Jaxpr) -> list[int]:
    """The positions of those that the results depend on."""
    used = {id(atom) for eqn in live_equations(jaxpr) for atom in eqn.invars}
    return [k for k, v in enumerate(jaxpr.invars) if id(v) in used or v is jaxpr.outvars[0]]


def variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_float(*atoms: Var | Literal) -> bool:
    return all(jnp.issubdtype(aval(atom).dtype, jnp.floating) for atom in atoms)


def aval(atom: Var | Literal) -> jax.core.ShapedArray:
    """The shape and dtype of a variable. Only arrays pass between the equations that we read."""
    return atom.aval  # type: ignore[return-value]


def without_repeats(jaxpr: Jaxpr, equal: Mapping[Var, Var] | None = None) -> Jaxpr:
    """A user may write `x @ b` several times, and it is then computed once."""
    first: dict[Hashable, JaxprEqn] = {}
    same = dict(equal or {})
    for eqn in live_equations(jaxpr):
        inputs = [same.get(atom, atom) if isinstance(atom, Var) else atom for atom in eqn.invars]
        is_result = not set(eqn.outvars).isdisjoint(variables(jaxpr.outvars))
        key = eqn.primitive, is_result, *map(_identity, inputs), _parameters(eqn)
        known = first.setdefault(key, eqn.replace(invars=inputs))
        same.update(zip(eqn.outvars, known.outvars))
    return jaxpr.replace(eqns=list(first.values()))


def _parameters(eqn: JaxprEqn) -> Hashable:
    try:
        return frozenset(eqn.params.items())
    except TypeError:  # those of a `custom_vjp`, which is then like no other
        return id(eqn)


def _identity(atom: Var | Literal) -> Hashable:
    return atom if isinstance(atom, Var) else (aval(atom), np.asarray(atom.val).tobytes())
