"""The objective that solvers and the verdict see: a sum of terms, with a plan for evaluating it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from ..common import Floats, Indices, Mask, PyTree, bucket, power_of_two
from ..constraints import Exit
from ..execution.rows import ROW_STEP, Rows
from ..plan import CHEAP_HESSIAN, Engine, Facts, Plan, for_one_pass, plan_for
from . import queries
from .effects import Effects
from .formula import Context, Formula
from .penalties import Spring
from .program import Program
from .queries import HostEvaluation, Query
from .terms import DataTerm, OneKernelTerm, Penalty, Term

T = TypeVar("T")
Ask = Callable[..., Any]  # answers a query, given its arguments

_LEAST_SUBMATRIX = 128  # a smaller one would cost as much, the time going on reading the rows


class Operands(NamedTuple):
    """The numbers of an objective, to pass to a compiled function."""

    context: Context
    data: PyTree
    penalties: tuple[PyTree, ...]


class Formulas(NamedTuple):
    """The rest of an objective, which is compiled in."""

    data: Formula[Any]
    penalties: tuple[Formula[Any], ...]

    @property
    def with_strong_zeros(self) -> "Formulas":
        penalties = tuple(formula.with_strong_zeros for formula in self.penalties)
        return Formulas(self.data.with_strong_zeros, penalties)

    def ask(self, operands: Operands, query: Query, *args: jax.Array) -> Any:
        """The answer for the whole loss, under a trace."""
        total = self.data.total(query, operands.context, operands.data, *args)
        return self.with_penalties(operands, query, total, *args)

    def with_penalties(self, operands: Operands, query: Query, total: T, *args: jax.Array) -> T:
        for formula, operand in zip(self.penalties, operands.penalties):
            total = queries.add(total, formula.total(query, operands.context, operand, *args))
        return total


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss on a flat vector, free of constraints. Answers are NumPy float64."""

    program: Program
    facts: Facts
    data: DataTerm
    penalties: tuple[Penalty, ...] = ()  # the prior comes first

    @classmethod
    def of(cls, program: Program, context: Context, rows: Rows) -> "Objective":
        """The likelihood of `rows`, with the prior if there is one."""
        facts = _facts(program, context, rows)
        objective = cls(program, facts, _data_term(program, context, rows, plan_for(facts)))
        if program.prior is None:
            return objective
        prior = Penalty(program.prior, context, np.float64(1), objective.plan.prior_engine)
        return replace(objective, penalties=(prior,))

    def on(self, rows: Rows) -> Self:
        """The same on other rows, with a plan to suit them."""
        facts = _facts(self.program, self.context, rows)
        data = _data_term(self.program, self.context, rows, plan_for(facts))
        return replace(self, facts=facts, data=data)

    def sample(self, size: int, seed: int) -> Self:
        """A cheap likeness of this objective, from about `size` observations per process."""
        return self.on(self.rows.sample(size, np.random.default_rng(seed)))

    def sample_for_one_pass(self, size: int, seed: int) -> Self:
        """The same for a single query, for which streamed rows are not worth copying."""
        rows = self.rows.sample(size, np.random.default_rng(seed), copy=not self.plan.streamed)
        facts = _facts(self.program, self.context, rows)
        data = _data_term(self.program, self.context, rows, for_one_pass(facts, self.plan))
        return replace(self, facts=facts, data=data)

    def with_strength(self, strength: float) -> Self:
        """With the log-prior multiplied by `strength`."""
        prior, *others = self.penalties
        return replace(self, penalties=(replace(prior, numbers=np.float64(strength)), *others))

    def with_spring(self, spring: Spring) -> Self:
        held = Penalty(self.program.quadratic_penalty, self.context, spring, Engine.HOST)
        return replace(self, penalties=(*self.penalties, held))

    def ignoring_kinks(self) -> Self:
        """With any L1 terms left to autodiff, as an optimiser of the user's expects."""
        context = Context(self.context.anchor)
        penalties = tuple(replace(term, context=context) for term in self.penalties)
        return replace(self, data=replace(self.data, context=context), penalties=penalties)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.data, *self.penalties

    @property
    def plan(self) -> Plan:
        return self.data.plan

    @property
    def rows(self) -> Rows:
        return self.data.rows

    @property
    def context(self) -> Context:
        return self.data.context

    @property
    def size(self) -> int:
        return self.program.layout.size

    @property
    def epsilon(self) -> float:
        return self.program.epsilon

    @property
    def count(self) -> float:
        """The number of observations, for judging the size of a typical term."""
        return self.rows.count

    @property
    def exits(self) -> Sequence[Exit]:
        return self.program.layout.exits

    @property
    def logarithmic(self) -> Mask:
        return self.program.layout.logarithmic

    @property
    def kinked(self) -> Mask | None:
        return None if self.context.kinked is None else np.asarray(self.context.kinked)

    @property
    def effects(self) -> Effects | None:
        """The blocks of the Hessian, if the plan is to use them."""
        return self.program.effects if self.plan.bordered else None

    @property
    def lockstep(self) -> bool:
        """Whether other processes must make the very same calls."""
        return self.rows.team.distributed

    @property
    def strength(self) -> float:
        return 1.0 if self.program.prior is None else float(self.penalties[0].numbers)

    def noise(self, x: Floats) -> float:
        """Rounding error in the loss that is known of, beyond that in a sum of its terms."""
        return 0.0

    @property
    def by_differences(self) -> bool:
        """Whether some second derivative has had to come from differences of the gradient."""
        return any(term.formula.by_differences for term in self.terms)

    @property
    def formulas(self) -> Formulas:
        return Formulas(self.data.formula, tuple(term.formula for term in self.penalties))

    def operands(self, data: PyTree) -> Operands:
        """With these `data` in the place of its own rows."""
        return Operands(self.context, data, tuple(term.operand for term in self.penalties))

    def compiled(self, function: Callable[..., T], *static: Hashable) -> Callable[..., T]:
        """`function(ask, *static, ...)` in one compiled program, on rows that are not streamed."""
        given = Engine.XLA, _with_ask, (self.formulas, function, static)
        operands, options = self.operands(self.data.operand), self.data.formula.xla_options
        return partial(self.program.kernels.run, *given, operands, options=options)

    def count_steps(self, loop: Hashable, steps: int) -> None:
        """Note that a solver's `loop` has taken more steps on this model and size of data."""
        self.program.steps_taken[self._loop_key(loop)] += steps

    def has_earned_compiling(self, loop: Hashable) -> bool:
        """Whether those steps would by now have paid for compiling the loop."""
        taken = self.program.steps_taken[self._loop_key(loop)]
        return taken >= self.plan.steps_before_compiling and not self.by_differences

    def _loop_key(self, loop: Hashable) -> Hashable:
        return loop, self.formulas, bucket(self.facts.rows, ROW_STEP)

    def push(self, x: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """The user's flat parameters at `x`, and the free `directions` on their scale."""
        return self.program.push(self.context, x, directions)

    def value(self, x: Floats) -> float:
        return float(_total(term.values([x])[0] for term in self.terms))

    def values(self, first: Floats, second: Floats, index: Indices | None = None) -> Floats:
        """The loss at two points in one pass, which is quicker if they are zero outside `index`."""
        index = (
            None if index is None or self.size <= self.plan.cheap_hessian else self._padded(index)
        )
        return _total(np.array(term.values([first, second], index)) for term in self.terms)

    def penalty(self, x: Floats) -> float:
        """The part of the loss that does not depend on the rows."""
        return float(sum(term.values([x])[0] for term in self.penalties))

    def gradient(self, x: Floats) -> HostEvaluation:
        return _total(term.gradient(x) for term in self.terms)

    def hessian(self, x: Floats) -> HostEvaluation:
        return _total(term.hessian(x) for term in self.terms)

    def product(self, x: Floats, direction: Floats) -> Floats:
        """The Hessian times `direction`."""
        return self.products(x, direction[:, None]).hessian[:, 0]

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        """With the Hessian times each column of `directions`."""
        return _total(term.products(x, directions) for term in self.terms)

    def curvature(self, x: Floats, basis: Floats) -> HostEvaluation:
        """With the Hessian in a basis, BᵀHB."""
        # Zero columns keep the shape, and so the kernel, whatever is held.
        used = basis.shape[1]
        width = self.size if self.size <= self.plan.dense_limit else power_of_two(used)
        if self.effects is not None:
            width = max(self.effects.width, used)
        here = self.products(x, np.hstack([basis, np.zeros((self.size, width - used))]))
        return here._replace(hessian=here.hessian[:, :used].T @ basis)

    def submatrix(self, x: Floats, index: Indices, likely: Indices | None = None) -> Floats:
        """The Hessian among some coordinates, outside which `x` is zero.

        `likely` ranks those that may be wanted next. They fill the padding, which can save a pass.
        """
        if self.size <= self.plan.cheap_hessian:
            return self.hessian(x).hessian[np.ix_(index, index)]
        (_, fetched), _ = self.data.latest.get(queries.submatrix, ((x, index[:0]), None))
        needed = self._padded(index)
        if len(fetched) != len(needed) or not np.isin(index, fetched).all():
            spare = index[:0] if likely is None else likely[~np.isin(likely, index)]
            fetched = self._padded(np.union1d(index, spare[: len(needed) - len(index)]))
        place = np.searchsorted(fetched, index)
        return _total(term.submatrix(x, fetched) for term in self.terms)[np.ix_(place, place)]

    def _padded(self, index: Indices) -> Indices:
        """To one of a few lengths, so that there are few kernels."""
        length = max(power_of_two(len(index)), _LEAST_SUBMATRIX)
        return np.append(index, np.full(length - len(index), self.size))


def _total(answers: Iterable[T]) -> T:
    return reduce(queries.add, answers)


def _with_ask(
    formulas: Formulas,
    function: Callable[..., T],
    static: tuple[Hashable, ...],
    operands: Operands,
    *args: PyTree,
) -> T:
    return function(partial(formulas.ask, operands), *static, *args)


def _facts(program: Program, context: Context, rows: Rows) -> Facts:
    team, linear = rows.team, program.linear_likelihood
    latent = bool(program.layout.latent_leaves)
    effects = program.effects if program.layout.size > CHEAP_HESSIAN and not latent else None
    return Facts(
        likelihood=program.likelihood.cost,
        parameters=program.layout.size,
        rows=1 if rows.indivisible else rows.length,
        prior=program.prior_cost,
        kinked=0 if context.kinked is None else int(context.kinked.sum()),
        predictors=None if linear is None else linear.linear.inner_size,
        bordered_width=None if effects is None else effects.width,
        bytes_per_device=rows.bytes_per_device,
        device_memory=team.free_memory,
        on_disk=rows.on_disk,
        on_device=rows.on_device,
        indivisible=rows.indivisible,
        sharded=team.size > 1,
        devices_chosen=team.devices is not None and (team.size > 1 or not team.on_cpu),
        latent=latent,
    )


def _data_term(program: Program, context: Context, rows: Rows, plan: Plan) -> DataTerm:
    formula = (program.linear_likelihood if plan.linear else None) or program.likelihood
    return (OneKernelTerm if plan.one_kernel else DataTerm)(formula, context, rows, plan)
