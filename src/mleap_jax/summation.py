"""A model's loss as a plain JAX function of the parameters and the rows, for any transform."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .common import Array, is_traced
from .data import convert
from .datasets import Dataset, named
from .functions import Density, Functions, Request, current
from .names import Labels
from .screening import has_gaps, refuse_rounded, row_fault
from .sparse import Compressed
from .tracing.faults import Fault
from .tracing.sparse import reading
from .tracing.traced import Traced
from .trees import Form

Leaves = Sequence[Array]


class Arrays(NamedTuple):
    """The numbers of a data set, in the caller's precision."""

    columns: list[Leaves]  # for each section
    weights: list[Array | None]
    matrices: Mapping[str, Compressed]

    @classmethod
    def of(cls, dataset: Dataset) -> "Arrays":
        dtype = jnp.result_type(float)
        tables = [section.table for section in dataset.sections]
        return cls(
            [[convert(column, dtype) for column in table.columns] for table in tables],
            [None if t.weights is None else convert(t.weights, dtype) for t in tables],
            jax.tree.map(np.ndarray.view, dataset.matrices or {}),
        )

    @property
    def rows(self) -> jax.Array:
        """Their total weight, and at least 1."""
        lengths = (max((len(c) for c in each if c.ndim), default=0) for each in self.columns)
        counts = (n if w is None else jnp.abs(w).sum() for n, w in zip(lengths, self.weights))
        return jnp.maximum(sum(counts), 1.0)


class _Call(NamedTuple):
    """What is compiled in of one section."""

    joint: bool
    has_gaps: bool
    shapes: tuple[tuple[int, ...], ...]  # so that each executable counts against the cache


class Finding(NamedTuple):
    """The first `Fault` of one function, and the unit in which it is."""

    fault: jax.Array
    unit: jax.Array


class Summation(NamedTuple):
    """All that is not numbers, which identifies the compiled code."""

    functions: Functions
    calls: tuple[_Call, ...]
    # A row of weight 0 has its true slope in that weight, at the cost of each row's gradient.
    slopes_at_zero: bool = False

    @classmethod
    def of(
        cls, model: Density, form: Form, leaves: Leaves, dataset: Dataset, labels: Labels
    ) -> "Summation":
        dtype = jnp.result_type(float)
        calls = []
        request = Request(form, dataset.sections, dtype, dtype, labels, traced=leaves)
        functions = current(model, request)
        for section, nll in zip(dataset.sections, functions.nlls):
            refuse_rounded(section, nll, dtype, "Turn on JAX's float64, as `ml.fit` does")
            gaps = has_gaps(section.table, nll.compared_columns())
            calls.append(_Call(section.joint, gaps, tuple(section.table.shapes)))
        return cls(functions, tuple(calls))

    @property
    def is_reusable(self) -> bool:
        """Not if the functions close over traced values, which must not outlive their transform."""
        return not any(map(is_traced, self.functions.consts))

    def loss(self, leaves: Leaves, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The loss, and the sum of its terms' absolute values."""
        leaves = [jnp.asarray(leaf, float) for leaf in leaves]
        terms = []
        for traced, call, rows, weights in self._sections(arrays):
            nll = reading(traced, arrays.matrices)
            if weights is not None:
                rows = self._harmless(nll, leaves, rows, weights)
            each = _by_unit(nll, call, leaves, rows)
            terms.append(each if weights is None else weights * each)
        terms += [-function(*leaves) for _, function in self.functions.of_params]
        zero = jnp.zeros(())
        magnitude = sum((jnp.abs(each).sum() for each in terms), zero)
        return sum((each.sum() for each in terms), zero), lax.stop_gradient(magnitude)

    def findings(self, leaves: Leaves, arrays: Arrays) -> dict[int, Finding]:
        """By position among the sections and then the other functions, if there can be a fault."""
        leaves, arrays = lax.stop_gradient(([jnp.asarray(x, float) for x in leaves], arrays))
        faults = {}
        for k, (nll, call, rows, weights) in enumerate(self._sections(arrays)):
            audit = nll.audit(call.has_gaps)
            if audit:
                each = _by_unit(reading(audit.faults(), arrays.matrices), call, leaves, rows)
                faults[k] = each if weights is None else jnp.where(weights != 0, each, 0)
        for k, (_, function) in enumerate(self.functions.of_params, len(self.calls)):
            audit = function.audit(has_gaps=False)
            if audit:
                faults[k] = audit.faults()(*leaves)
        return {k: Finding(each.max().astype(int), each.argmax()) for k, each in faults.items()}

    def refuse(self, findings: Mapping[int, Finding], dataset: Dataset) -> None:
        """Raise an error for any that is known by now. Under a transform none is."""
        for k, (fault, unit) in findings.items():
            if is_traced(fault) or not fault:
                continue
            if k >= len(self.calls):
                name, _ = self.functions.of_params[k - len(self.calls)]
                raise ValueError(Fault(int(fault)).explanation(name))
            section = dataset.sections[k]
            raise row_fault(Fault(int(fault)), named("nll", section.part), section, int(unit))

    def _sections(self, arrays: Arrays) -> "zip[tuple[Traced, _Call, Leaves, Any]]":
        return zip(self.functions.nlls, self.calls, arrays.columns, arrays.weights)

    def _harmless(self, nll: Traced, leaves: Leaves, rows: Leaves, weights: Array) -> Leaves:
        """With a row that counts in the place of those that do not, since 0 × NaN is NaN."""
        kept = counted = weights != 0
        if self.slopes_at_zero:
            at, given = lax.stop_gradient((leaves, rows))
            slopes = jax.value_and_grad(lambda at, *row: nll(*at, *row))
            found = jax.vmap(partial(slopes, at))(*given)
            sums = (leaf.reshape(len(leaf), -1).sum(1) for leaf in jax.tree.leaves(found))
            kept |= jnp.isfinite(sum(sums))
        row = jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(counted))
        return [column[row] for column in rows]


def is_sound(findings: Mapping[int, Finding]) -> jax.Array:
    return jnp.array([each.fault == Fault.NONE for each in findings.values()], bool).all()


def _by_unit(function: Traced, call: _Call, leaves: Leaves, rows: Leaves) -> jax.Array:
    of_rows = partial(function, *leaves)
    return of_rows(*rows) if call.joint else jax.vmap(of_rows)(*rows)
