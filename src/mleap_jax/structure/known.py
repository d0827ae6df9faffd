"""What a walk knows of one variable, and how it evaluates the indices that it needs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ..common import Array, Indices, Shape
from ..execution.elementwise import Operation, elementwise
from ..execution.kernels import Kernels
from ..execution.structural import STRUCTURAL
from ..linalg.pattern import NONE
from ..plan import Engine
from ..tracing.jaxprs import aval, bind, carried_dependants, computed, scan_counts
from ..tracing.understood import is_understood
from . import sets


class Known(NamedTuple):
    """Either a value, or the entries that each number depends on, or nothing."""

    value: Callable[[], Any] | None = None  # few are ever needed, so each waits to be asked
    reads: Indices | None = None

    @classmethod
    def of_value(cls, value: Array) -> "Known":
        return cls(partial(np.asarray, value))

    @classmethod
    def of_entries(cls, entries: Indices | None) -> "Known":
        return cls() if entries is None else cls(reads=entries[..., None])

    def in_full(self, shape: Shape) -> Indices:
        """A set for each number."""
        return sets.in_full(np.array([NONE]) if self.reads is None else self.reads, shape)


def values_of(operands: Sequence[Known]) -> list[Any]:
    return [each.value() for each in operands if each.value]


def present(operands: Sequence[Known]) -> list[Indices]:
    """The reads of those that have any."""
    return [each.reads for each in operands if each.reads is not None]


def have_values(operands: Sequence[Known]) -> bool:
    return all(each.value for each in operands)


def evaluated(eqn: JaxprEqn, operands: Sequence[Known]) -> list[Known]:
    """The results of an equation that reads no entry; none if it depends on another parameter."""
    if not (all(map(_is_native, eqn.outvars)) and have_values(operands)):
        return []
    results = cache(lambda: applied(eqn, values_of(operands)))
    return [Known(partial(lambda k: results()[k], k)) for k in range(len(eqn.outvars))]


def carried_values(scan: JaxprEqn, operands: Sequence[Known]) -> list[Known]:
    """Each carry as every turn receives it, if it comes from values alone, as a counter does."""
    body = scan.params["jaxpr"]
    fixed, carried = scan_counts(scan)
    inputs = body.jaxpr.invars
    unknown = [v for v, each in zip(inputs, operands) if not (each.value and _is_native(v))]
    tainted = carried_dependants(body.jaxpr, unknown, inputs[fixed : fixed + carried])
    given = [k for k, variable in enumerate(inputs) if variable not in tainted]
    counters = [k - fixed for k in given if fixed <= k < fixed + carried]

    def by_turn(*values: jax.Array) -> list[jax.Array]:
        known = {inputs[k]: value for k, value in zip(given, values)}
        scanned = [variable for variable in inputs[fixed + carried :] if variable in known]
        own = [inputs[fixed + k] for k in counters]
        wanted = [body.jaxpr.outvars[k] for k in counters]

        def turn(carry: list[jax.Array], row: list[jax.Array]) -> tuple[Any, Any]:
            now = known | dict(zip(own + scanned, carry + row))
            return computed(body.jaxpr, body.consts, now, wanted), carry

        start, rows = ([known[variable] for variable in each] for each in (own, scanned))
        return jax.lax.scan(turn, start, rows, scan.params["length"], scan.params["reverse"])[1]

    @cache
    def results() -> list[np.ndarray]:
        values = values_of([operands[k] for k in given])
        return list(map(np.asarray, Kernels().run(Engine.XLA, by_turn, (), *values)))

    found = [Known()] * carried
    for place, k in enumerate(counters):
        found[k] = Known(partial(lambda place: results()[place], place))
    return found


def applied(eqn: JaxprEqn, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    operation = _in_numpy(eqn)
    if operation is None:

        def primitive(*operands: jax.Array) -> list[jax.Array]:
            return bind(eqn, operands, eqn.params)

        return Kernels().run(Engine.HOST, primitive, (), *map(np.asarray, inputs))
    results = operation(*inputs)
    return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))


def _is_native(variable: Var) -> bool:
    """As a random key is not."""
    return isinstance(aval(variable).dtype, np.dtype)


def _in_numpy(eqn: JaxprEqn) -> Operation | None:
    name = eqn.primitive.name
    params = eqn.params
    if not is_understood(eqn):
        return None
    if name in ("copy", "stop_gradient"):
        return np.asarray
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        new = tuple(axis for axis in range(len(params["shape"])) if axis not in axes)
        return lambda x: np.broadcast_to(
            np.expand_dims(np.transpose(x, np.argsort(axes)), new), params["shape"]
        )
    return STRUCTURAL[name](eqn) if name in STRUCTURAL else elementwise(eqn)
