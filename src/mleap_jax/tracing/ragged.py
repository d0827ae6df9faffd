"""One trace for groups of several sizes, so that a derivative is traced once and not for each.

Where the traces of a function differ only in the lengths of some axes and in some constants, the
longest serves for all. The others' arguments are padded at the end, and whatever would combine the
padding with real entries is masked. Their own traces show which axes those are.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..common import Indices
from ..memory import unpinned
from ..trees import is_key
from .digests import of_array, of_function
from .jaxprs import CALLS, aval, bind, equations, inlined, interpret, is_elementwise, open_jaxpr
from .traced import Traced
from .understood import is_understood

_SIZES = {"shape", "new_sizes", "limit_indices", "slice_sizes"}  # which the operands' shapes show
_KEEP_PLACES = {"broadcast_in_dim", "transpose", "squeeze", "iota", "slice"}
# The number that changes nothing, in each operation that combines the entries along an axis.
_NEUTRAL = {
    **dict.fromkeys(("reduce_sum", "reduce_or", "cumsum", "dot_general"), 0.0),
    **dict.fromkeys(("reduce_prod", "cumprod", "reduce_and"), 1.0),
    **dict.fromkeys(("reduce_max", "argmax", "cummax", "cumlogsumexp"), -np.inf),
    **dict.fromkeys(("reduce_min", "argmin", "cummin"), np.inf),
}


class Merged(NamedTuple):
    """`nll` takes a padded group, and then what tells its size apart from the others."""

    nll: Traced
    constants: list[np.ndarray]  # those further arguments, each with a leading axis of sizes


def with_plain_logsumexp(nll: Traced) -> Traced:
    """Since JAX 0.12 it has a custom derivative, which no mask could reach into.

    With no weights, its own operations have the same derivative.
    """

    def is_logsumexp(eqn: JaxprEqn) -> bool:
        body = eqn.params.get("call_jaxpr")
        name = None if body is None else open_jaxpr(body).debug_info.func_name
        return name == "_logsumexp_impl" and len(eqn.invars) == 1

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        return inlined(eqn, inputs, rule) if is_logsumexp(eqn) else None

    if not any(map(is_logsumexp, nll.jaxpr.eqns)):
        return nll
    return nll.like(lambda *args: interpret(nll.jaxpr, nll.consts, args, rule)[0])


def outline(jaxpr: Jaxpr, is_inner: bool = False) -> Hashable:
    """Equal for traces that differ only in their shapes and their outermost constants."""
    numbers = {v: k for k, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def of_atom(atom: Var | Literal) -> Hashable:
        kind = aval(atom).dtype, aval(atom).ndim
        if isinstance(atom, Literal):
            return kind, is_inner and of_array(atom.val)
        return kind, numbers.setdefault(atom, len(numbers))

    def of_param(param: Any) -> Hashable:
        bodies = list(jaxprs_in_params({"": param}))
        if bodies:
            consts = map(of_array, getattr(param, "consts", ()))
            return *(outline(body, is_inner=True) for body in bodies), *consts
        return of_function(param) if callable(param) or hasattr(param, "f") else param

    def of_equation(eqn: JaxprEqn) -> Hashable:
        params = (of_param(param) for name, param in eqn.params.items() if name not in _SIZES)
        return eqn.primitive, *params, *map(of_atom, [*eqn.invars, *eqn.outvars])

    return *map(of_equation, jaxpr.eqns), *map(of_atom, [*jaxpr.invars, *jaxpr.outvars])


def merged(nlls: Sequence[Traced]) -> Merged | None:
    """Of traces with one `outline`, the longest last. None if padding could change a result."""
    longest = nlls[-1]
    jaxpr = longest.jaxpr
    steps = [_Step(eqns) for eqns in zip(*(nll.jaxpr.eqns for nll in nlls))]
    if aval(jaxpr.outvars[0]).shape or not all(step.can_be_padded for step in steps):
        return None
    if any(is_key(each) for each in longest.consts):
        return None
    varying = _varying_constants(nlls)
    if any(values[-1].ndim > 1 for values in varying.values()):  # each group would need a copy
        return None
    lengths = list({tuple(each) for step in steps for each in step.lengths()})
    constants = [np.stack([padded(v, each[-1].shape) for v in each]) for each in varying.values()]

    def nll(*args: jax.Array) -> jax.Array:
        further = iter(args[len(jaxpr.invars) :])
        given = {place: next(further) for place in varying}
        own = dict(zip(lengths, further))
        values: dict[Var, Any] = dict(zip(jaxpr.invars, args))
        values |= zip(jaxpr.constvars, map(unpinned, longest.consts))
        places = count()

        def read(atom: Var | Literal) -> Any:
            place = next(places)
            if place in given:
                return given[place].astype(aval(atom).dtype)
            return unpinned(atom.val) if isinstance(atom, Literal) else values[atom]

        for step in steps:
            eqn = step.eqn
            inputs = step.masked(list(map(read, eqn.invars)), own)
            values.update(zip(eqn.outvars, bind(eqn, inputs, eqn.params)))
        return read(jaxpr.outvars[0])

    constants += (np.array(each, np.int32) for each in lengths)
    dtype = longest.avals[0].dtype
    kinds = {"f": dtype, "i": f"i{dtype.itemsize}"}
    more = (jax.ShapeDtypeStruct(c.shape[1:], kinds.get(c.dtype.kind, c.dtype)) for c in constants)
    return Merged(longest.like(nll, *more), constants)


def padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Its last axes to this `shape`, by repeating a real entry, at which the model is defined."""
    for axis, length in enumerate(shape, array.ndim - len(shape)):
        if array.shape[axis] < length:
            array = array.take(np.arange(length), axis, mode="clip")
    return array


def _varying_constants(nlls: Sequence[Traced]) -> dict[int, list[np.ndarray]]:
    """Such as `len(y)`: its value in each trace, by its place among all the operands."""

    def constants(nll: Traced) -> Iterator[np.ndarray | None]:
        consts = dict(zip(nll.jaxpr.constvars, nll.consts))
        for atom in chain(*(eqn.invars for eqn in nll.jaxpr.eqns), nll.jaxpr.outvars):
            value = atom.val if isinstance(atom, Literal) else consts.get(atom)
            yield None if value is None else np.asarray(value, aval(atom).dtype)

    by_place: Iterator[Any] = zip(*map(constants, nlls))
    return {
        place: list(values)
        for place, values in enumerate(by_place)
        if values[0] is not None and len(set(map(of_array, values))) > 1
    }


class _Step:
    """One equation, as it stands in every trace."""

    def __init__(self, eqns: Sequence[JaxprEqn]) -> None:
        self.eqn = eqns[-1]
        self._name = self.eqn.primitive.name
        by_atom = zip(*([*eqn.invars, *eqn.outvars] for eqn in eqns))
        # For each operand and then each result, its shape by (axis, trace).
        self._shapes = [np.array([aval(a).shape for a in atoms], int).T for atoms in by_atom]
        self._ragged = [set(np.flatnonzero(np.ptp(s, axis=1)).tolist()) for s in self._shapes]

    @property
    def can_be_padded(self) -> bool:
        """Whether the real entries of its results come first, and depend on no padding."""
        eqn = self.eqn
        name = self._name
        ragged = self._ragged
        bodies = list(jaxprs_in_params(eqn.params))
        if bodies and not (name in CALLS and all(map(_is_pointwise, equations(bodies[0])))):
            return False
        if not any(ragged):
            return True
        for shape, axes in zip(self._shapes, ragged):
            lengths = shape[list(axes)]
            if (lengths < 2).any() or (lengths > lengths[:, -1:]).any():  # 1 would broadcast
                return False
        if bodies or not is_understood(eqn):
            return bool(bodies)
        if name == "reshape":
            before, after = (shape[(shape != 1).any(axis=1)] for shape in self._shapes)
            is_leading = not (np.ptp(before[1:], axis=1).any() or np.ptp(after[1:], axis=1).any())
            return not eqn.params["dimensions"] and (is_leading or np.array_equal(before, after))
        if name == "concatenate":
            return not any(eqn.params["dimension"] in axes for axes in ragged[:-2])
        if name == "gather":  # an index that is out of range has been refused, unless it may be
            is_checked = eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
            return is_checked or ragged[0].isdisjoint(eqn.params["dimension_numbers"][2])
        return name in {*_KEEP_PLACES, *_NEUTRAL, "dynamic_slice"} or is_elementwise(eqn)

    def _combined(self) -> list[tuple[int, int]]:
        """The operands, with their axes, whose padding would reach a real entry."""
        params = self.eqn.params
        if self._name == "dot_general":
            by_operand = params["dimension_numbers"][0]
        elif self._name in _NEUTRAL:
            by_operand = [params.get("axes") or [params.get("axis")] * params.get("reverse", False)]
        else:
            return []
        return [(k, a) for k, axes in enumerate(by_operand) for a in axes if a in self._ragged[k]]

    def _last_starts(self) -> dict[int, Indices]:
        """By axis, those to which a dynamic slice is clamped."""
        if self._name != "dynamic_slice":
            return {}
        return {axis: self._shapes[0][axis] - self._shapes[-1][axis] for axis in self._ragged[0]}

    def lengths(self) -> list[Indices]:
        """Those that `masked` needs to be told, by trace."""
        return [self._shapes[k][axis] for k, axis in self._combined()] + [
            *self._last_starts().values()
        ]

    def masked(self, inputs: list[Any], own: dict[tuple[int, ...], jax.Array]) -> list[Any]:
        """Given each of the `lengths` as it is in this group."""
        for k, axis in self._combined():
            operand = inputs[k]
            length = own[tuple(self._shapes[k][axis])]
            is_real = lax.lt(lax.broadcasted_iota(length.dtype, operand.shape, axis), length)
            neutral = lax.full(operand.shape, _neutral(self._name, operand.dtype), operand.dtype)
            inputs[k] = lax.select(is_real, operand, neutral)
        for axis, last in self._last_starts().items():
            start = inputs[1 + axis]
            inputs[1 + axis] = lax.min(start, own[tuple(last)].astype(jnp.result_type(start)))
        return inputs


def _is_pointwise(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in CALLS or name == "broadcast_in_dim" or is_elementwise(eqn)


def _neutral(name: str, dtype: np.dtype) -> Any:
    number = _NEUTRAL[name]
    if name == "reduce_and":
        return ~np.zeros((), dtype)
    if dtype.kind == "b":
        return number > 0
    if np.isinf(number) and jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if number > 0 else jnp.iinfo(dtype).min
    return number
