"""The terms of a loss: each a formula, the numbers that it is evaluated on, and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import itemgetter
from typing import Any, Protocol

import jax
import numpy as np

from ..common import Floats, Indices, PyTree
from ..datasets import Section
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..execution.rows import Rows, held_by, in_parallel
from ..linalg.pattern import spared
from ..plan import Engine, Plan
from . import differences, queries
from .formula import Context, Formula
from .generic import generic
from .likelihood import Likelihood
from .queries import HostEvaluation, Query
from .submatrices import Submatrix

LEAST_SUBMATRIX = 128  # a smaller one would cost as much, the time going on reading the rows
_PASSES = 4  # over the rows for a whole submatrix, at most
_SAME = 1e-12  # relative; a diagonal matrix's products differ from its entries' by rounding alone

Arguments = tuple[np.ndarray, ...]


class Term(Protocol):
    """What an objective adds up. Its answers are NumPy float64."""

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]: ...
    def gradient(self, x: Floats) -> HostEvaluation: ...
    def products(self, x: Floats, directions: Floats) -> HostEvaluation: ...
    def hessian(self, x: Floats) -> HostEvaluation: ...
    def submatrix(self, x: Floats, index: Indices) -> Floats: ...


@dataclass(eq=False)
class FormulaTerm(ABC):
    """A `Term` whose answers come from differentiating a formula."""

    formula: Formula[Any]
    context: Context

    @property
    @abstractmethod
    def operand(self) -> PyTree:
        """What the formula takes, for use inside a compiled loop."""

    @abstractmethod
    def ask_each(self, query: Query, arguments: Sequence[Arguments]) -> list[Any]:
        """The answer for each set of arguments."""

    def ask(self, query: Query, *args: np.ndarray) -> Any:
        """A derivative. Once it is not finite where the value is, the term takes strong zeros."""
        answer = self.ask_each(query, [args])[0]
        if not self.formula.strong_zeros and np.any(queries.is_spoiled(answer)):
            self.formula = self.formula.with_strong_zeros
            return self.ask_each(query, [args])[0]
        return answer

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]:
        if index is None:
            return self.ask_each(queries.value, [(x,) for x in points])
        return self.ask_each(queries.value_within, [(x, index) for x in points])

    def gradient(self, x: Floats) -> HostEvaluation:
        return self.ask(queries.gradient, x)

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        exact = self._if_differentiable(queries.products, x, directions)
        return exact or differences.products(self.gradient, x, directions)

    def hessian(self, x: Floats) -> HostEvaluation:
        return self._if_differentiable(queries.hessian, x) or self.products(x, np.eye(len(x)))

    def submatrix(self, x: Floats, index: Indices) -> Floats:
        return self._columns(x, index, np.arange(len(index)))

    def _columns(self, x: Floats, index: Indices, places: Indices) -> Floats:
        exact = self._if_differentiable(queries.submatrix, x, index, places)
        if exact is not None:
            return exact
        directions = (np.arange(len(x))[:, None] == index) * 1.0
        return directions.T @ self.products(x, directions[:, places]).hessian

    def _if_differentiable(self, query: Query, *args: np.ndarray) -> Any:
        """The answer to a second-order query, or None once JAX has proved unable to give one."""
        if not self.formula.by_differences:
            try:
                return self.ask(query, *args)
            except NotDifferentiable:
                self.formula.by_differences = True
        return None


@dataclass(eq=False)
class Penalty(FormulaTerm):
    """A term with no rows."""

    numbers: PyTree
    engine: Engine

    @property
    def operand(self) -> PyTree:
        return self.numbers

    def ask_each(self, query: Query, arguments: Sequence[Arguments]) -> list[Any]:
        formula = self.formula
        given = (self.context, self.numbers)
        answers = [
            formula.kernels.run(self.engine, formula.answer, (query,), *given, *args)
            for args in arguments
        ]
        return answers if self.engine is Engine.HOST else jax.tree.map(np.asarray, answers)

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]:
        return super().values(points)  # it has no rows to read less of

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        if self.formula.is_piecewise_linear:
            return self.gradient(x)._replace(hessian=np.zeros(directions.shape))
        return super().products(x, directions)

    def submatrix(self, x: Floats, index: Indices) -> Floats:
        diagonal = diagonal_of(self, x)
        return super().submatrix(x, index) if diagonal is None else np.diag(spared(diagonal)[index])


def diagonal_of(term: Term, x: Floats) -> Floats | None:
    """Its Hessian, if that is diagonal as an independent prior's is."""
    probes = np.column_stack([np.ones(len(x)), generic(len(x))])
    diagonal, image = np.array(term.products(x, probes).hessian.T)
    return diagonal if np.allclose(image, diagonal * probes[:, 1], rtol=_SAME, atol=0) else None


@dataclass(eq=False)
class DataTerm(FormulaTerm):
    """A likelihood on the rows of one section, which the plan says how to pass over."""

    formula: Likelihood
    section: Section
    rows: Rows
    plan: Plan
    # The last gradient and submatrix, with which the next fit on a path begins.
    _gradient: tuple[Floats, HostEvaluation] | None = field(default=None, init=False)
    _submatrix: Submatrix = field(default_factory=Submatrix.empty, init=False)

    @property
    def operand(self) -> Block:
        return self.rows.resident

    @property
    def reads_data(self) -> bool:
        return bool(self.formula.nll.columns_read)

    @property
    def count(self) -> float:
        """Its rows, as the user counts them."""
        return self.rows.count * self.section.rows_a_unit

    def ask(self, query: Query, *args: np.ndarray) -> Any:
        if query is not queries.gradient:
            return super().ask(query, *args)
        (x,) = args
        if self._gradient is None or not np.array_equal(x, self._gradient[0]):
            self._gradient = np.array(x), super().ask(query, x)
        return self._gradient[1]

    def known_submatrix(self, x: Floats) -> Submatrix:
        holds = np.array_equal(x, self._submatrix.x) or self.formula.is_quadratic
        return self._submatrix if holds else Submatrix.empty()

    def stride(self, length: int) -> int:
        """The columns of a submatrix to find in one pass: fewer where they can be kept."""
        return max(length // _PASSES, LEAST_SUBMATRIX) if self.formula.is_quadratic else length

    def submatrix(self, x: Floats, index: Indices) -> Floats:
        columns = partial(self._new_columns, x, index)
        self._submatrix = self.known_submatrix(x).extended(x, index, columns)
        return self._submatrix.hessian

    def _new_columns(self, x: Floats, index: Indices, places: Indices) -> Floats:
        stride = self.stride(len(index))
        passes = np.resize(places, (-(-len(places) // stride), stride))
        return np.hstack([self._columns(x, index, each) for each in passes])[:, : len(places)]

    def ask_each(self, query: Query, arguments: Sequence[Arguments]) -> list[Any]:
        """In one pass over the rows."""
        formula = self.formula
        plan = self.plan
        on_host = plan.engine is Engine.HOST
        function = formula.answer if on_host else formula.total

        def answers(block: Block) -> list[Any]:
            return [self._run(plan.engine, function, (query,), block, *args) for args in arguments]

        parts: Iterator[list[Any]]
        if on_host:
            most = formula.host_chunk(queries.directions(query, *arguments[0]))
            parts = map(answers, self.rows.summands(most))
        elif plan.streamed:
            parts = self.rows.over_loads(answers)
        else:
            return jax.tree.map(np.asarray, answers(self.rows.resident))
        return reduce(lambda totals, part: list(map(queries.add, totals, part)), parts)

    def compile(self, wanted: Sequence[Query], x: Floats) -> None:
        """The kernels for these queries side by side, since one alone leaves cores idle."""
        formula = self.formula
        rows = self.rows
        if self.plan.engine is Engine.HOST or self.plan.one_kernel or formula.by_differences:
            return
        block = rows.load(0) if self.plan.streamed else rows.resident
        args = self.context_for(Engine.XLA), block, x

        def build(number: int) -> None:
            with suppress(NotDifferentiable):  # that is dealt with when the query is asked
                kernel = Engine.XLA, formula.total, (wanted[number],)
                formula.kernels.ready(*kernel, *args, options=formula.xla_options)

        list(in_parallel(build, len(wanted), rows.team))

    def _run(
        self,
        engine: Engine,
        function: Callable[..., Any],
        static: tuple[Hashable, ...],
        *args: PyTree,
    ) -> Any:
        kernels = self.formula.kernels
        options = self.formula.xla_options
        context = self.context_for(engine)
        return kernels.run(engine, function, static, context, *args, options=options)

    def context_for(self, engine: Engine) -> Context:
        """Sparse rows travel in it."""
        if engine is Engine.HOST or not self.context.matrices:
            return self.context
        return self.context._replace(matrices=self.rows.resident_matrices)

    def by_row(
        self,
        function: Callable[..., PyTree],
        *args: np.ndarray,
        directions: int = 1,
        static: tuple[Hashable, ...] = (),
        often: bool = False,
        fetched: bool = True,
    ) -> Iterator[tuple[slice, PyTree]]:
        """`function(*static, context, block, *args)` for this process's rows, in stretches.

        It is worth compiling sooner if it is asked for `often`, as at each step. Unless they are
        `fetched`, results stay on their device, for the caller to add up there.
        """
        formula = self.formula
        options = formula.xla_options
        engine = self.plan.engine if often else self.plan.single_pass_engine
        is_remote = engine is Engine.XLA and self.rows.team.is_remote
        most = formula.device_chunk(directions) if is_remote else formula.host_chunk(directions)
        is_resident = is_remote and not self.plan.streamed
        for rows, block in (self.rows.resident_chunks if is_resident else self.rows.chunks)(most):
            context = self.context_for(engine)
            if is_resident and context.matrices:
                (device,) = block.columns[0].devices()  # type: ignore[union-attr]
                context = held_by(device, context)
            given = context, block, *args
            results = formula.kernels.run(engine, function, static, *given, options=options)
            results = jax.tree.map(np.asarray, results) if fetched or not is_remote else results
            without_padding = slice(rows.stop and rows.stop - rows.start)
            yield rows, jax.tree.map(itemgetter(without_padding), results)

    def scores(
        self, x: Floats, basis: Floats, fetched: bool = True
    ) -> Iterator[tuple[slice, Floats]]:
        """The slope of each row's `nll` along each column of `basis`."""
        self.gradient(x)  # which shows whether they need strong zeros
        count = basis.shape[1]
        try:
            yield from self.by_row(self.formula.scores, x, basis, directions=count, fetched=fetched)
        except NotDifferentiable:
            gradients = self.by_row(self.formula.gradients, x, directions=len(x), fetched=fetched)
            yield from ((rows, each @ basis) for rows, each in gradients)

    def gradients(self, x: Floats) -> Iterator[tuple[slice, Floats]]:
        """The gradient of each row's `nll`."""
        return self.by_row(self.formula.gradients, x, directions=len(x))


class OneKernelTerm(DataTerm):
    """Every answer comes from the kernel for the most that JAX can differentiate."""

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]:
        return [self.gradient(x).value for x in points]

    def gradient(self, x: Floats) -> HostEvaluation:
        if self.formula.by_differences:
            return super().gradient(x)
        return self.products(x, np.empty((len(x), 0)))

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        used = directions.shape[1]
        here = super().products(x, np.hstack([directions, np.zeros((len(x), len(x) - used))]))
        return here._replace(hessian=here.hessian[:, :used])

    def hessian(self, x: Floats) -> HostEvaluation:
        return self.products(x, np.eye(len(x)))
