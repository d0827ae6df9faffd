"""Which entries of the parameters each number in a jaxpr depends on.

Those that meet in an operation that is not linear are linked in the Hessian. An operation with no
rule here is taken to link all that it reads in each row, which loses sparsity and never an entry.
"""

from collections.abc import Callable, Sequence
from itertools import count

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from ..common import Array, Indices, Shape
from ..plan import MOST_LINKS
from ..tracing.jaxprs import (
    CALLS,
    REARRANGING,
    aval,
    equations,
    is_elementwise,
    is_float,
    live_equations,
    open_jaxpr,
    scan_counts,
)
from ..tracing.sparse import product_p
from ..tracing.understood import is_understood
from . import movement, sets
from .expansions import expanded
from .known import Known, carried_values, evaluated, have_values, present
from .links import Links

_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "copy", "reduce_sum", "cumsum"}
_SCATTERS = {"scatter", "scatter-add", "scatter-sub"}
# A scan's carry that remembers more turns than this, as a running total does, reads everything.
_LONGEST_LAG = 13


class Walk:
    """One pass through a jaxpr, which adds what meets to any `links`.

    If it is mapped over independent `rows`, no other axis in it may have that length.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[Array],
        inputs: Sequence[Known],
        links: Links | None = None,
        rows: int | None = None,
    ) -> None:
        self.jaxpr = jaxpr
        self.linear: list[bool] = []  # for each equation
        self._links = links
        self._rows = rows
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
        inner = Walk(open_jaxpr(body), getattr(body, "consts", ()), inputs, self._links, self._rows)
        self._meetings += inner._meetings
        return inner.results

    def _results(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        name = eqn.primitive.name
        if name in CALLS:
            return self._call(eqn.params[CALLS[name]], operands)
        if not present(operands):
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
        if name == "scan" and 0 < _carried_numbers(eqn) <= MOST_LINKS:
            return self._scan(eqn, operands)
        spelling = expanded(eqn)
        if spelling is not None:
            return self._call(spelling, operands)
        found = self._reads(eqn, operands)
        if found is None:
            found = [self._merged(eqn, operands, aval(v).shape) for v in eqn.outvars]
            for each in found:
                self._meet(each)
        return [Known(reads=each if each.size else None) for each in found]

    def _merged(self, eqn: JaxprEqn, operands: list[Known], shape: Shape) -> Indices:
        """All that the operands read, for a result of this `shape`; row by row, if it has rows."""
        if len(self._within_a_row(shape)) == len(shape):
            return sets.merged(present(operands), len(shape))
        by_row = []
        for atom, (_, reads) in zip(eqn.invars, operands):
            if reads is not None:
                own = sets.along(reads, self._within_a_row(aval(atom).shape))
                by_row.append(own.reshape(-1, own.shape[-1]))
        return np.expand_dims(sets.union(by_row, 1), self._within_a_row(shape))

    def _within_a_row(self, shape: Shape) -> tuple[int, ...]:
        """Every axis but that of the rows."""
        others = tuple(k for k, length in enumerate(shape) if length != self._rows)
        return others if len(others) == len(shape) - 1 else tuple(range(len(shape)))

    def _scan(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        """All its turns at once, with each carry taken from the turn before until none changes."""
        body = eqn.params["jaxpr"]
        fixed, carried = scan_counts(eqn)
        stacked = [v.update(shape=(eqn.params["length"], *v.shape)) for v in body.in_avals[fixed:]]
        turns = jax.vmap(jaxpr_as_fun(body), (None,) * fixed + (0,) * len(stacked))
        at_once = jax.make_jaxpr(turns)(*body.in_avals[:fixed], *stacked)
        order = slice(None, None, -1 if eqn.params["reverse"] else 1)
        carries = carried_values(eqn, operands)
        unending: set[int] = set()
        for lag in count():
            inputs = operands[:fixed] + carries + operands[fixed + carried :]
            results = Walk(at_once.jaxpr, at_once.consts, inputs, rows=self._rows).results
            before = list(carries)
            for k, (first, later) in enumerate(zip(operands[fixed:], results[:carried])):
                if k not in unending and present([first, later]):
                    delayed = sets.delayed(first.reads, later.reads, stacked[k].shape, order)
                    carries[k] = Known(reads=delayed)
            changed = [k for k in range(carried) if not _same(carries[k], before[k])]
            if not changed:
                break
            for k in changed if lag >= _LONGEST_LAG else ():
                unending.add(k)
                carries[k] = Known(reads=self._merged(eqn, operands, stacked[k].shape))
        results = self._call(at_once, inputs)
        last = [None if reads is None else reads[order][-1] for _, reads in results[:carried]]
        return [Known(reads=each) for each in last] + results[carried:]

    def _reads(self, eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
        """Those of each result; None if there is no rule."""
        name = eqn.primitive.name
        params = eqn.params
        axes = aval(eqn.outvars[0]).ndim
        if name in REARRANGING:
            indices = operands[REARRANGING[name] or len(operands) :]
            if name in ("gather", "dynamic_slice") and not have_values(indices):
                return [self._picked_anywhere(eqn, operands)]
            return self._moved(movement.rearranged, eqn, operands, indices)
        if name in _SCATTERS and is_understood(eqn):
            return self._moved(movement.scattered, eqn, operands, operands[1:2])
        if name == "conv_general_dilated" and operands[1].reads is None:
            return movement.convolved(eqn, operands)
        if eqn.primitive is product_p:
            return movement.by_sparse_rows(eqn, operands)
        if name == "dot_general":
            banded = movement.by_nonzeros(eqn, operands, self._rows)
            return banded or [self._product(eqn, self._without_border(eqn, operands))]
        if name == "triangular_solve":
            return [self._solved(eqn, self._without_border(eqn, operands))]
        if is_elementwise(eqn):
            operands = self._without_border(eqn, operands)
            result = sets.union(present(operands), axes)
            if name == "mul" and len(present(operands)) == 2:
                self._meet(sets.linked_by_product(present(operands), axes))
                return [result]
        elif name.startswith(("reduce_", "arg")) and "axes" in params:
            result = sets.along(present(operands)[0], params["axes"]).squeeze(params["axes"])
        elif name.startswith("cum"):
            result = sets.along(present(operands)[0], [params["axis"]])
        elif name == "sort" and len(operands) == 1:
            result = sets.along(present(operands)[0], [params["dimension"]])
        elif name == "cholesky":
            result = sets.along(present(operands)[0], [axes - 2, axes - 1])
        else:
            return None
        if not _is_linear(eqn, operands):
            self._meet(result)
        return [result]

    def _moved(
        self,
        rule: Callable[[JaxprEqn, list[Known]], list[Indices]],
        eqn: JaxprEqn,
        operands: list[Known],
        indices: list[Known],
    ) -> list[Indices] | None:
        if present(indices):
            return None
        if not have_values(indices):
            return [self._merged(eqn, operands, aval(v).shape) for v in eqn.outvars]
        return rule(eqn, operands)

    def _picked_anywhere(self, eqn: JaxprEqn, operands: list[Known]) -> Indices:
        """At indices that are not known, such as the pivots of a matrix of parameters."""
        result = movement.from_anywhere(eqn, operands)
        if present(operands[1:]):
            self._meet(result)
        return result

    def _solved(self, eqn: JaxprEqn, operands: list[Known]) -> Indices:
        """Each solution reads its matrix and its own right-hand side."""
        (_, matrix), (_, right) = operands
        axes = aval(eqn.outvars[0]).ndim
        parts = [] if right is None else [sets.along(right, [axes - 1 - eqn.params["left_side"]])]
        if matrix is None:
            return parts[0]
        result = sets.union([sets.along(matrix, [axes - 2, axes - 1]), *parts], axes)
        self._meet(result)
        return result

    def _without_border(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        """What every number reads, such as an intercept or a scale, is set aside if it can be.

        So is what multiplies a long sum, which would otherwise link all of that sum's terms.
        """
        links = self._links
        reading = present(operands)
        if links is None or len(reading) < 2:
            return operands
        largest = max(reading, key=lambda each: (not sets.is_common(each), each.size))
        if sets.is_common(largest) and _is_linear(eqn, operands):
            return operands

        def without(reads: list[Indices], operands: list[Known]) -> list[Known]:
            gone = [id(each) for each in reads if links.sets_aside(sets.merged([each], 0))]
            return [Known() if id(each.reads) in gone else each for each in operands]

        common = [each for each in reading if each is not largest and sets.is_common(each)]
        operands = without(common, operands)
        widest = max(present(operands), key=lambda each: each.shape[-1])
        if sets.is_wide(widest) and not _is_linear(eqn, operands):
            return without([each for each in present(operands) if each is not widest], operands)
        return operands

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


def walked(
    closed: ClosedJaxpr, inputs: Sequence[Known], links: Links | None, rows: int | None
) -> Known:
    """What is known of a function's one result. Only what leads to that is walked."""
    live = closed.jaxpr.replace(eqns=live_equations(closed.jaxpr))
    return Walk(live, closed.consts, inputs, links, rows).results[0]


def unlike_any_axis(rows: int, jaxpr: Jaxpr) -> int:
    """At least so many rows to map this over, such that a walk can tell their axis by length."""
    lengths = {1}
    for eqn in equations(jaxpr):
        lengths.add(eqn.params.get("length", 1))  # a loop's turns become an axis
        lengths.update(*(aval(atom).shape for atom in (*eqn.invars, *eqn.outvars)))
    return next(length for length in count(rows) if length not in lengths)


def _carried_numbers(scan: JaxprEqn) -> int:
    """In all its turns, with one more for each turn."""
    _, carried = scan_counts(scan)
    return scan.params["length"] * (1 + sum(aval(v).size for v in scan.outvars[:carried]))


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
    reading = present(results)
    return Known(reads=sets.union(reading, aval(variable).ndim) if reading else None)
