"""Which entries of the parameters each number in a jaxpr depends on.

Those that meet in an operation that is not linear are linked in the Hessian. An operation with no
rule here is taken to link all that it reads, which loses sparsity and never an entry.
"""

from collections.abc import Sequence
from itertools import count
from math import prod

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from ..common import Array, Indices
from ..execution.indexed import destinations
from ..linalg.pattern import NONE
from ..tracing.jaxprs import (
    CALLS,
    REARRANGING,
    aval,
    is_elementwise,
    is_float,
    live_equations,
    open_jaxpr,
    scan_counts,
)
from ..tracing.sparse import product_p
from ..tracing.understood import is_understood
from . import sets
from .known import Known, applied, evaluated, have_values, values_of
from .links import Links

_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "copy", "reduce_sum", "cumsum"}
_SCATTERS = {"scatter", "scatter-add", "scatter-sub"}
# A scan's carry that remembers more turns than this, as a running total does, reads everything.
_LONGEST_LAG = 13


class Walk:
    """One pass through a jaxpr, which adds what meets to any `links`."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[Array],
        inputs: Sequence[Known],
        links: Links | None = None,
    ) -> None:
        self.jaxpr = jaxpr
        self.linear: list[bool] = []  # for each equation
        self._links = links
        self._meetings = 0
        self._known = dict(zip(jaxpr.invars, inputs))
        self._known.update(zip(jaxpr.constvars, map(Known.of_value, consts)))
        for eqn in jaxpr.eqns:
            before = self._meetings
            operands = list(map(self.known, eqn.invars))
            self._known.update(zip(eqn.outvars, self._results(eqn, operands)))
            self.linear.append(self._meetings == before)

    def known(self, atom: Var | Literal) -> Known:
        if isinstance(atom, Literal):
            return Known.of_value(np.asarray(atom.val, aval(atom).dtype))
        return self._known.get(atom, Known())

    @property
    def results(self) -> list[Known]:
        return list(map(self.known, self.jaxpr.outvars))

    def _meet(self, cliques: Indices) -> None:
        self._meetings += 1
        if self._links is not None:
            self._links.add(cliques)

    def _call(self, body: ClosedJaxpr | Jaxpr, inputs: Sequence[Known]) -> list[Known]:
        inner = Walk(open_jaxpr(body), getattr(body, "consts", ()), inputs, self._links)
        self._meetings += inner._meetings
        return inner.results

    def _results(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        name = eqn.primitive.name
        if name in CALLS:
            return self._call(eqn.params[CALLS[name]], operands)
        if not _present(operands):
            return evaluated(eqn, operands)
        if not any(aval(variable).size for variable in eqn.outvars):
            return []
        if name == "custom_linear_solve":
            lengths = eqn.params["const_lengths"]
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self._call(eqn.params["jaxprs"].solve, own + operands[sum(lengths) :])
        if name == "cond" and operands[0].reads is None:
            branches = [self._call(branch, operands[1:]) for branch in eqn.params["branches"]]
            return [_either(*results) for results in zip(eqn.outvars, zip(*branches))]
        if name == "scan" and eqn.params["length"]:
            return self._scan(eqn, operands)
        found = self._reads(eqn, operands)
        if found is None:
            everything = sets.merged(_present(operands), 0)
            self._meet(everything)
            found = [everything.reshape((1,) * aval(v).ndim + (-1,)) for v in eqn.outvars]
        return [Known(reads=each if each.size else None) for each in found]

    def _scan(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        """All its turns at once, with each carry taken from the turn before until none changes."""
        body = eqn.params["jaxpr"]
        fixed, carried = scan_counts(eqn)
        stacked = [v.update(shape=(eqn.params["length"], *v.shape)) for v in body.in_avals[fixed:]]
        turns = jax.vmap(jaxpr_as_fun(body), (None,) * fixed + (0,) * len(stacked))
        at_once = jax.make_jaxpr(turns)(*body.in_avals[:fixed], *stacked)
        order = slice(None, None, -1 if eqn.params["reverse"] else 1)
        carries = [Known()] * carried
        unending: set[int] = set()
        for lag in count():
            inputs = operands[:fixed] + carries + operands[fixed + carried :]
            results = Walk(at_once.jaxpr, at_once.consts, inputs).results
            before = list(carries)
            for k, (first, later) in enumerate(zip(operands[fixed:], results[:carried])):
                if k not in unending and _present([first, later]):
                    delayed = sets.delayed(first.reads, later.reads, stacked[k].shape, order)
                    carries[k] = Known(reads=delayed)
            changed = [k for k in range(carried) if not _same(carries[k], before[k])]
            if not changed:
                break
            for k in changed if lag >= _LONGEST_LAG else ():
                unending.add(k)
                carries[k] = Known(reads=sets.merged(_present(operands), stacked[k].ndim))
        results = self._call(at_once, inputs)
        last = [None if reads is None else reads[order][-1] for _, reads in results[:carried]]
        return [Known(reads=each) for each in last] + results[carried:]

    def _reads(self, eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
        """Those of each result; None if there is no rule."""
        name = eqn.primitive.name
        params = eqn.params
        axes = aval(eqn.outvars[0]).ndim
        if name in REARRANGING:
            return _rearranged(eqn, operands)
        if name in _SCATTERS and is_understood(eqn):
            return _scattered(eqn, operands)
        if eqn.primitive is product_p:
            return _by_sparse_rows(eqn, operands)
        if name == "dot_general":
            return [self._product(eqn, operands)]
        if is_elementwise(eqn):
            operands = self._without_border(eqn, operands)
            result = sets.union(_present(operands), axes)
        elif name.startswith("reduce_") and "axes" in params:
            result = sets.along(_present(operands)[0], params["axes"]).squeeze(params["axes"])
        elif name.startswith("cum"):
            result = sets.along(_present(operands)[0], [params["axis"]])
        elif name == "triangular_solve" and operands[0].reads is None:
            return [sets.along(_present(operands)[0], [axes - 1 - params["left_side"]])]
        else:
            return None
        if not _is_linear(eqn, operands):
            self._meet(result)
        return [result]

    def _without_border(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        """What every number reads, such as an intercept or a scale, is set aside if it can be."""
        present = _present(operands)
        if self._links is None or len(present) < 2:
            return operands
        largest = max(present, key=lambda each: (not sets.is_common(each), each.size))
        if sets.is_common(largest) and _is_linear(eqn, operands):
            return operands
        kept = []
        for each in operands:
            reads = each.reads
            is_shared = reads is not None and reads is not largest and sets.is_common(reads)
            kept.append(Known() if is_shared and self._links.sets_aside(reads) else each)  # type: ignore[arg-type]
        return kept

    def _product(self, eqn: JaxprEqn, operands: list[Known]) -> Indices:
        """As an elementwise product with axes (batch, left, right, summed), and then a sum."""
        summed, batch = eqn.params["dimension_numbers"]
        axes = aval(eqn.outvars[0]).ndim
        factors = []
        for side, (_, reads) in enumerate(operands):
            if reads is not None:
                free = [k for k in range(reads.ndim - 1) if k not in (*summed[side], *batch[side])]
                first = len(batch[0]) + len(free) * (1 - side)
                others = range(first, first + axes - len(batch[0]) - len(free))
                ordered = reads.transpose(*batch[side], *free, *summed[side], reads.ndim - 1)
                factors.append(np.expand_dims(ordered, tuple(others)))
        last = tuple(range(axes, axes + len(summed[0])))
        if len(factors) == 2:
            self._meetings += 1
            if self._links is not None:
                self._links.add_product(factors)
        return sets.union([sets.along(each, last).squeeze(last) for each in factors], axes)


def walked(closed: ClosedJaxpr, inputs: Sequence[Known], links: Links | None = None) -> Known:
    """What is known of a function's one result. Only what leads to that is walked."""
    live = closed.jaxpr.replace(eqns=live_equations(closed.jaxpr))
    return Walk(live, closed.consts, inputs, links).results[0]


def _present(operands: Sequence[Known]) -> list[Indices]:
    return [each.reads for each in operands if each.reads is not None]


def _is_linear(eqn: JaxprEqn, operands: Sequence[Known]) -> bool:
    """In all the operands that read entries, together."""
    name = eqn.primitive.name
    reading = [k for k, each in enumerate(operands) if each.reads is not None]
    is_scaling = (name == "mul" and len(reading) == 1) or (name == "div" and reading == [0])
    is_choice = name == "select_n" and 0 not in reading
    return (name in _LINEAR or is_scaling or is_choice) and is_float(eqn.outvars[0])


def _same(first: Known, second: Known) -> bool:
    if first.reads is None or second.reads is None:
        return first.reads is second.reads
    return np.array_equal(first.reads, second.reads)


def _either(variable: Var, results: Sequence[Known]) -> Known:
    present = _present(results)
    return Known(reads=sets.union(present, aval(variable).ndim) if present else None)


def _rearranged(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    """The operation is applied to the positions of its operands' numbers."""
    moved = REARRANGING[eqn.primitive.name] or len(operands)
    present = _present(operands)
    indices = operands[moved:]
    if _present(indices):
        return None
    if eqn.primitive.name == "broadcast_in_dim":  # which must not multiply the sets
        axes = eqn.params["broadcast_dimensions"]
        new = tuple(axis for axis in range(len(eqn.params["shape"])) if axis not in axes)
        return [np.expand_dims(present[0].transpose(*np.argsort(axes), len(axes)), new)]
    width = max(each.shape[-1] for each in present)
    is_uniform = moved == 1 and sets.is_common(present[0])
    too_wide = sets.would_be_too_wide(present, aval(eqn.outvars[0]).size, width)
    if is_uniform or too_wide or not have_values(indices):
        return [sets.merged(present, aval(variable).ndim) for variable in eqn.outvars]
    tables = [np.full((1, width), NONE)]
    positions = []
    for atom, (_, reads) in zip(eqn.invars[:moved], operands):
        places: np.ndarray = np.zeros(())
        if reads is not None:
            first = sum(map(len, tables))
            places = np.arange(first, first + prod(reads.shape[:-1]), dtype=float)
            places = places.reshape(reads.shape[:-1])
            tables.append(sets.widened(reads, width).reshape(-1, width))
        positions.append(np.broadcast_to(places, aval(atom).shape))
    table = np.concatenate(tables)
    results = applied(eqn, positions + values_of(indices))
    return [table.take(np.fmax(each, 0).astype(int), axis=0, mode="clip") for each in results]


def _scattered(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    (_, old), (indices, moving), (_, new) = operands
    shape = aval(eqn.outvars[0]).shape
    if moving is not None:
        return None
    if new is not None:
        locate = destinations(eqn)
        updates = aval(eqn.invars[2])
        if not (indices and locate) or sets.would_be_too_wide([new], updates.size, new.shape[-1]):
            new = sets.merged([new], len(shape))
        else:
            new = sets.collected(locate(indices()), sets.in_full(new, updates.shape), shape)
    return [sets.union([each for each in (old, new) if each is not None], len(shape))]


def _by_sparse_rows(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    """Each row's product reads what its non-zeros multiply."""
    *given, dense = operands
    if eqn.params["transposed"] or aval(eqn.invars[-1]).ndim != 2 or not have_values(given):
        return None
    _, columns, starts, rows = values_of(given)
    table = dense.in_full(aval(eqn.invars[-1]).shape)
    lengths = starts[rows + 1] - starts[rows]
    longest = max(int(lengths.max()), 1)
    if sets.are_too_wide(len(rows) * table.shape[1], longest * table.shape[2]):
        return [sets.merged(_present(operands), 2)]
    is_stored = np.arange(longest) < lengths[:, None]
    found = np.full((len(rows), longest, *table.shape[1:]), NONE)
    found[is_stored] = table[columns[(starts[rows, None] + np.arange(longest))[is_stored]]]
    return [sets.along(found, [1])[:, 0]]
