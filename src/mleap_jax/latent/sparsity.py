"""The pattern of a function's Hessian, from its jaxpr.

Each number is marked with the latent entries that it reads. Those that meet in an operation that
is not linear are linked. An operation with no rule here is taken to link all that it reads.
"""

from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from ..common import Array, Indices
from ..execution.elementwise import Operation, elementwise
from ..execution.indexed import destinations
from ..execution.structural import STRUCTURAL
from ..tracing.jaxprs import CALLS, REARRANGING, aval, is_elementwise, open_jaxpr, scan_counts
from ..tracing.understood import is_understood
from . import reads as sets
from .pattern import NONE

_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "copy", "reduce_sum", "cumsum"}
_SCATTERS = {"scatter", "scatter-add", "scatter-sub"}
# A scan's carry that remembers more turns than this, as a running total does, reads everything.
_LONGEST_LAG = 13


class Known(NamedTuple):
    """What is known of one variable."""

    value: Any = None  # if it depends on no parameter
    reads: Indices | None = None  # if it depends on latent ones


class Walk:
    """One pass through a jaxpr. The entries in each row of each of the `cliques` are linked."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Array], inputs: Sequence[Known]) -> None:
        self.jaxpr, self.cliques = jaxpr, list[Indices]()
        self.linear: list[bool] = []  # for each equation
        self._known = dict(zip(jaxpr.invars, inputs))
        self._known.update(zip(jaxpr.constvars, (Known(np.asarray(each)) for each in consts)))
        for eqn in jaxpr.eqns:
            before, operands = len(self.cliques), list(map(self.known, eqn.invars))
            self._known.update(zip(eqn.outvars, self._results(eqn, operands)))
            self.linear.append(len(self.cliques) == before)

    def known(self, atom: Var | Literal) -> Known:
        if isinstance(atom, Literal):
            return Known(np.asarray(atom.val, aval(atom).dtype))
        return self._known.get(atom, Known())

    @property
    def results(self) -> list[Known]:
        return list(map(self.known, self.jaxpr.outvars))

    def _call(self, body: ClosedJaxpr | Jaxpr, inputs: Sequence[Known]) -> list[Known]:
        inner = Walk(open_jaxpr(body), getattr(body, "consts", ()), inputs)
        self.cliques += inner.cliques
        return inner.results

    def _results(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        name, read = eqn.primitive.name, [each.reads is not None for each in operands]
        if name in CALLS:
            return self._call(eqn.params[CALLS[name]], operands)
        if not any(read):
            return _evaluated(eqn, operands)
        if not any(aval(variable).size for variable in eqn.outvars):
            return []
        if name == "custom_linear_solve":
            lengths = eqn.params["const_lengths"]
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self._call(eqn.params["jaxprs"].solve, own + operands[sum(lengths) :])
        if name == "cond" and not read[0]:
            branches = [self._call(branch, operands[1:]) for branch in eqn.params["branches"]]
            return [_either(*results) for results in zip(eqn.outvars, zip(*branches))]
        if name == "scan" and eqn.params["length"]:
            return self._scan(eqn, operands)
        found = self._reads(eqn, operands, [k for k in range(len(read)) if read[k]])
        if found is None:
            self.cliques.append(everything := sets.merged(_present(operands), 0))
            found = [everything.reshape((1,) * aval(v).ndim + (-1,)) for v in eqn.outvars]
        return [Known(reads=each if each.size else None) for each in found]

    def _scan(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        """All its turns at once, with each carry taken from the turn before until none changes."""
        body, (fixed, carried) = eqn.params["jaxpr"], scan_counts(eqn)
        stacked = [v.update(shape=(eqn.params["length"], *v.shape)) for v in body.in_avals[fixed:]]
        turns = jax.vmap(jaxpr_as_fun(body), (None,) * fixed + (0,) * len(stacked))
        at_once = jax.make_jaxpr(turns)(*body.in_avals[:fixed], *stacked)
        order = slice(None, None, -1 if eqn.params["reverse"] else 1)
        carries, unending = [Known()] * carried, set[int]()
        for lag in count():
            inputs = operands[:fixed] + carries + operands[fixed + carried :]
            walk, before = Walk(at_once.jaxpr, at_once.consts, inputs), list(carries)
            for k, (first, later) in enumerate(zip(operands[fixed:], walk.results[:carried])):
                if k not in unending and _present([first, later]):
                    carries[k] = Known(
                        reads=sets.delayed(first.reads, later.reads, stacked[k].shape, order)
                    )
            changed = [k for k in range(carried) if not _same(carries[k], before[k])]
            if not changed:
                break
            for k in changed if lag >= _LONGEST_LAG else ():
                unending.add(k)
                carries[k] = Known(reads=sets.merged(_present(operands), stacked[k].ndim))
        self.cliques += walk.cliques
        last = [None if r is None else r[order][-1] for _, r in walk.results[:carried]]
        return [Known(reads=each) for each in last] + walk.results[carried:]

    def _reads(self, eqn: JaxprEqn, operands: list[Known], read: list[int]) -> list[Indices] | None:
        name, params, present = eqn.primitive.name, eqn.params, _present(operands)
        axes = aval(eqn.outvars[0]).ndim
        if name in REARRANGING:
            return _rearranged(eqn, operands)
        if name in _SCATTERS and is_understood(eqn):
            return _scattered(eqn, operands)
        if name == "dot_general":
            return [self._product(eqn, operands)]
        if is_elementwise(eqn):
            result = sets.union(present, axes)
        elif name.startswith("reduce_") and "axes" in params:
            result = sets.along(present[0], params["axes"]).squeeze(tuple(params["axes"]))
        elif name.startswith("cum"):
            result = sets.along(present[0], [params["axis"]])
        elif name == "triangular_solve" and read == [1]:
            return [sets.along(present[0], [axes - 1 - params["left_side"]])]
        else:
            return None
        linear = name in _LINEAR or (name, read) in (("mul", [0]), ("mul", [1]), ("div", [0]))
        linear |= name == "select_n" and 0 not in read
        if not linear or aval(eqn.outvars[0]).dtype.kind != "f":
            self.cliques.append(result)
        return [result]

    def _product(self, eqn: JaxprEqn, operands: list[Known]) -> Indices:
        """As an elementwise product with axes (batch, left, right, summed), and then a sum."""
        (summed, batch), axes, factors = (
            eqn.params["dimension_numbers"],
            aval(eqn.outvars[0]).ndim,
            [],
        )
        for side, (_, reads) in enumerate(operands):
            if reads is not None:
                free = [k for k in range(reads.ndim - 1) if k not in (*summed[side], *batch[side])]
                first = len(batch[0]) + len(free) * (1 - side)
                others = range(first, first + axes - len(batch[0]) - len(free))
                ordered = reads.transpose(*batch[side], *free, *summed[side], reads.ndim - 1)
                factors.append(np.expand_dims(ordered, tuple(others)))
        last = tuple(range(axes, axes + len(summed[0])))
        terms = sets.union(factors, axes + len(last))
        self.cliques += [terms] * (len(factors) == 2)
        return sets.along(terms, last).squeeze(last)


def _present(operands: Sequence[Known]) -> list[Indices]:
    return [each.reads for each in operands if each.reads is not None]


def _same(first: Known, second: Known) -> bool:
    if first.reads is None or second.reads is None:
        return first.reads is second.reads
    return np.array_equal(first.reads, second.reads)


def _either(variable: Var, results: Sequence[Known]) -> Known:
    present = _present(results)
    return Known(reads=sets.union(present, aval(variable).ndim) if present else None)


def _operation(eqn: JaxprEqn) -> Operation | None:
    """In NumPy."""
    name, params = eqn.primitive.name, eqn.params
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


def _applied(operation: Operation, eqn: JaxprEqn, inputs: Sequence[Any]) -> list[np.ndarray]:
    results = operation(*inputs)
    return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))


def _evaluated(eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
    """Indices are worked out from constants and data."""
    native = eqn.outvars and all(isinstance(aval(v).dtype, np.dtype) for v in eqn.outvars)
    if not native or any(each.value is None for each in operands):
        return []
    operation, values = _operation(eqn), [each.value for each in operands]
    return list(map(Known, _applied(operation, eqn, values))) if operation else []


def _rearranged(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    """The operation is applied to the positions of its operands' numbers."""
    present, moved = _present(operands), REARRANGING[eqn.primitive.name] or len(operands)
    if any(each.reads is not None for each in operands[moved:]):
        return None
    width, operation = max(each.shape[-1] for each in present), _operation(eqn)
    if width > sets.WIDEST or not operation or any(each.value is None for each in operands[moved:]):
        return [sets.merged(present, aval(variable).ndim) for variable in eqn.outvars]
    tables, positions, used = [np.full((1, width), NONE)], [], 1
    for atom, (_, reads) in zip(eqn.invars[:moved], operands):
        places = np.zeros((), int)
        if reads is not None:
            places = used + np.arange(prod(reads.shape[:-1])).reshape(reads.shape[:-1])
            tables.append(sets.widened(reads, width).reshape(-1, width))
            used += places.size
        positions.append(np.broadcast_to(places * 1.0, aval(atom).shape))
    results = _applied(operation, eqn, positions + [each.value for each in operands[moved:]])
    table = np.concatenate(tables)
    return [table[np.nan_to_num(each).clip(0, used - 1).astype(int)] for each in results]


def _scattered(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    (_, old), (indices, moving), (_, new) = operands
    shape, locate = aval(eqn.outvars[0]).shape, destinations(eqn)
    if moving is not None:
        return None
    if new is not None and (indices is None or locate is None or new.shape[-1] > sets.WIDEST):
        new = sets.merged([new], len(shape))
    elif new is not None and locate is not None:
        new = sets.collected(locate(indices), sets.in_full(new, aval(eqn.invars[2]).shape), shape)
    return [sets.union([each for each in (old, new) if each is not None], len(shape))]
