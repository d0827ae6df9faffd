"""The objective that solvers and the verdict see: a sum of terms, with a plan for evaluating it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ..common import Floats, Indices, Mask, PyTree, T, bucket, power_of_two
from ..constraints import Exit
from ..datasets import Dataset, Section
from ..execution import xla
from ..execution.processes import Team
from ..execution.rows import ROW_STEP, Indivisible, Rows
from ..linalg.pattern import TooDenseError
from ..linalg.sparsity import Sparsity
from ..plan import (
    Engine,
    Facts,
    Limits,
    Plan,
    SparseCost,
    combined,
    for_checks,
    for_many_values,
    for_one_pass,
    plans_for,
    sparse_limits,
)
from ..sparse import Compressed
from . import queries
from .assembly import Assembly, SparseHessian
from .design_term import DesignTerm
from .formula import Context, Formula
from .likelihood import Likelihood
from .merging import MergedTerm, Merger
from .operators import Operator
from .program import Program
from .queries import ArrayEvaluation, HostEvaluation, Query
from .terms import LEAST_SUBMATRIX, DataTerm, OneKernelTerm, Penalty, Term

Ask = Callable[..., Any]  # answers a query, given its arguments
Amend = Callable[[Facts, Plan], Plan]

_LEAST_SHARE = 4  # a short section gets this part of an equal share, or one row would speak for it


class Operands(NamedTuple):
    """The numbers of an objective, to pass to a compiled function."""

    context: Context
    data: tuple[PyTree, ...]
    penalties: tuple[PyTree, ...]


class Formulas(NamedTuple):
    """The rest of an objective, which is compiled in."""

    data: tuple[Likelihood, ...]
    penalties: tuple[Formula[Any], ...]

    @property
    def with_strong_zeros(self) -> "Formulas":
        data = tuple(formula.with_strong_zeros for formula in self.data)
        return Formulas(data, tuple(formula.with_strong_zeros for formula in self.penalties))

    @property
    def xla_options(self) -> xla.Options:
        return max(self.data, key=lambda formula: formula.cost.width).xla_options

    def ask(self, operands: Operands, query: Query, *args: jax.Array) -> Any:
        """The answer for the whole loss, under a trace."""
        pairs = zip(self.data, operands.data)
        total = _total(f.total(query, operands.context, block, *args) for f, block in pairs)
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
    plan: Plan
    data: tuple[DataTerm, ...]  # one for each section
    penalties: tuple[Penalty, ...] = ()  # the prior comes first
    keyed: tuple[Likelihood, ...] = ()  # for SGD's steps, if `nll` takes a random key
    assembly: Assembly | None = None  # of its Hessian, if that is sparse
    is_deferred: bool = False  # the search for that pattern, until it is `analysed`
    amend: Amend | None = None  # what has been done to its terms' plans, and is to merged ones'
    # The latest such Hessian, with which a verdict begins where a solver has ended.
    _latest: list[tuple[Floats, SparseHessian]] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls,
        program: Program,
        context: Context,
        dataset: Dataset,
        team: Team,
        others: Sequence[Rows] = (),
        is_deferred: bool = False,
    ) -> "Objective":
        """The likelihood of `dataset`, with the prior if there is one."""
        objective = cls.of_rows(program, context, dataset, team, others)
        if program.prior is not None:
            context = context._replace(matrices=None)  # whose shapes its kernels need not know
            prior = Penalty(program.prior, context, np.float64(1), objective.plan.prior_engine)
            objective = replace(objective, penalties=(prior,))
        return replace(objective, is_deferred=True) if is_deferred else objective._with_sparsity()

    @classmethod
    def of_rows(
        cls,
        program: Program,
        context: Context,
        dataset: Dataset,
        team: Team,
        others: Sequence[Rows] = (),
    ) -> "Objective":
        """With no prior, and with its Hessian yet to be analysed."""
        context = context._replace(matrices=dataset.matrices)
        rows = [
            (Indivisible if s.joint else Rows)(s.table, team, program.dtype, others)
            for s in dataset.sections
        ]
        return cls(program, *_planned(program, context, dataset.sections, rows))

    def analysed(self) -> Self:
        """After the search that was deferred."""
        return replace(self, is_deferred=False)._with_sparsity()

    def _with_sparsity(self, limits: Limits | None = None) -> Self:
        """With its Hessian analysed if that may pay, and a plan to suit what is found."""
        limits = limits or sparse_limits(self.facts)
        if limits is None:
            return self
        try:
            assembly = Assembly((*self.data, *self.penalties), limits, self.assembly)
        except TooDenseError:
            return self._replanned(None) if self.assembly else self
        return self._replanned(assembly)

    def _replanned(self, assembly: Assembly | None) -> Self:
        cost = None if assembly is None else SparseCost(assembly.width, assembly.work)
        sections = [term.section for term in self.data]
        rows = [term.rows for term in self.data]
        facts, plan, data = _planned(self.program, self.context, sections, rows, sparse=cost)
        assembly = assembly if plan.sparse_hessian else None
        if plan == self.plan:  # its terms keep what they have learnt
            return replace(self, facts=facts, assembly=assembly)
        penalties = (
            replace(term, engine=plan.prior_engine) if term.formula is self.program.prior else term
            for term in self.penalties
        )
        changes: dict[str, Any] = {"facts": facts, "plan": plan, "data": data}
        return replace(self, **changes, penalties=tuple(penalties), assembly=assembly)

    def on(self, dataset: Dataset) -> "Objective":
        """The same on other rows of the same shapes, with a plan to suit them."""
        rows = [term.rows for term in self.data]
        fresh = Objective.of(self.program, self.context, dataset, self.team, rows, self.is_deferred)
        return replace(fresh, penalties=self.penalties)

    def of_rows_alone(self) -> Self:
        """With no prior, and no part that has no data: what held-out rows are judged by."""
        observed = tuple(term for term in self.data if term.section.has_data)
        return replace(self, data=observed, penalties=(), assembly=None)

    def for_checks(self, epochs: int | None) -> Self:
        """The same, with no kernel compiled for the sake of a gradient or two."""
        return self._with_plans(partial(for_checks, epochs=epochs))

    def for_many_values(self, count: int) -> Self:
        """The same, on the engine that suits its value at so many points."""
        return self._with_plans(partial(for_many_values, count=count))

    def _with_plans(self, amend: Amend) -> Self:
        data = (replace(term, plan=amend(self.facts, term.plan)) for term in self.data)
        return replace(self, data=tuple(data), amend=amend)

    def sample(self, size: int, seed: int, one_pass: bool = False) -> Self:
        """A cheap likeness of this objective, from about `size` units per process.

        If it is for `one_pass` only, streamed rows are not worth copying, nor a kernel compiling.
        """
        rng = np.random.default_rng(seed)
        rows = [
            term.rows.sample(share, rng, copy=not (one_pass and term.plan.streamed))
            for term, share in zip(self.data, self.shares(size))
        ]
        sections = [term.section for term in self.data]
        wholes = [term.plan for term in self.data] if one_pass else ()
        facts, plan, data = _planned(self.program, self.context, sections, rows, wholes)
        return replace(self, facts=facts, plan=plan, data=data, assembly=None)

    def shares(self, size: int) -> list[int]:
        """So many units shared among the sections, by their lengths but with a few for each."""
        lengths = [term.rows.length * term.section.has_data for term in self.data]
        least = size // (_LEAST_SHARE * len(lengths))
        return [max(-(-size * length // max(sum(lengths), 1)), least, 1) for length in lengths]

    def with_strength(self, strength: float) -> Self:
        """With the log-prior multiplied by `strength`."""
        prior, *others = self.penalties
        return replace(self, penalties=(replace(prior, numbers=np.float64(strength)), *others))

    def with_penalties(self, penalties: Sequence[Penalty], limits: Limits | None = None) -> Self:
        """In the place of its own, which link no less, and with any more after them."""
        other = replace(self, penalties=tuple(penalties))
        if self.assembly is not None and len(penalties) == len(self.penalties):
            return other
        return other._with_sparsity(limits or sparse_limits(self.facts._replace(l1_terms=0)))

    def with_l1_by_autodiff(self) -> Self:
        """With any L1 terms left to autodiff, as an optimiser of the user's expects."""
        if self.l1_mask is None:
            return self

        def plain(term: Any) -> Any:
            return replace(term, context=term.context._replace(l1_mask=None, l1_places=None))

        penalties = tuple(map(plain, self.penalties))
        return replace(self, data=tuple(map(plain, self.data)), penalties=penalties)

    @property
    def may_have_atoms(self) -> bool:
        prior = self.program.prior
        return bool(prior and prior.atoms) or any(each.atoms for each in self.program.likelihoods)

    @property
    def has_rules(self) -> bool:
        return self.program.has_rules

    @property
    def terms(self) -> tuple[Term, ...]:
        return *self._summed, *self.penalties

    @cached_property
    def _summed(self) -> tuple[DataTerm, ...]:
        """Terms with the same sum as `data`, and fewer if groups come in many sizes."""
        merger = Merger.of(self.program, self.data)
        if not merger.members:
            return self.data
        sections, rows = merger.padded(self.data)
        facts, _, terms = _planned(merger.program, self.context, sections, rows)
        for term in terms:
            term.plan = self.amend(facts, term.plan) if self.amend else term.plan
        members = ([self.data[k] for k in numbers] for numbers in merger.members)
        taken = set(chain(*merger.members))
        others = (term for k, term in enumerate(self.data) if k not in taken)
        return *map(MergedTerm.of, terms, members), *others

    @property
    def team(self) -> Team:
        return self.data[0].rows.team

    @property
    def context(self) -> Context:
        return self.data[0].context

    @property
    def size(self) -> int:
        return self.program.layout.size

    @property
    def epsilon(self) -> float:
        return self.program.epsilon

    @property
    def count(self) -> float:
        """The number of observations, for judging the size of a typical term.

        A row counts once at least, so that tiny weights make no tolerance coarser.
        """
        return sum(max(term.count, term.rows.counted) for term in self.data) or 1.0

    @property
    def exits(self) -> Sequence[Exit]:
        return self.program.layout.exits

    @property
    def logarithmic(self) -> Mask:
        return self.program.layout.logarithmic

    @property
    def l1_mask(self) -> Mask | None:
        return None if self.context.l1_mask is None else np.asarray(self.context.l1_mask)

    @property
    def sparsity(self) -> Sparsity | None:
        """That of the Hessian, if the plan is to use it."""
        return None if self.assembly is None else self.assembly.sparsity

    @property
    def losses_on_host(self) -> bool:
        return all(term.plan.losses_on_host for term in self.data)

    @property
    def lockstep(self) -> bool:
        """Whether other processes must make the very same calls."""
        return self.team.distributed

    @property
    def strength(self) -> float:
        return 1.0 if self.program.prior is None else float(self.penalties[0].numbers)

    def noise(self, x: Floats) -> float:
        """Rounding error in the loss that is known of, beyond that in a sum of its terms."""
        return 0.0

    @property
    def by_differences(self) -> bool:
        """Whether some second derivative has had to come from differences of the gradient."""
        return any(term.formula.by_differences for term in (*self._summed, *self.penalties))

    @property
    def formulas(self) -> Formulas:
        data = tuple(term.formula for term in self.data)
        return Formulas(data, tuple(term.formula for term in self.penalties))

    def operands(self, data: Iterable[PyTree], engine: Engine = Engine.XLA) -> Operands:
        """With these `data` in the place of each section's own rows."""
        matrices: dict[str, Compressed] = {}
        for term in self.data:
            matrices |= term.context_for(engine).matrices or {}
        context = self.context._replace(matrices=matrices or None)
        return Operands(context, tuple(data), tuple(term.operand for term in self.penalties))

    def compiled(self, function: Callable[..., T], *static: Hashable) -> Callable[..., T]:
        """`function(ask, *static, ...)` in one compiled program, on rows that are not streamed."""
        formulas = self.formulas._replace(data=tuple(term.formula for term in self._summed))
        given = Engine.XLA, _with_ask, (formulas, function, static)
        operands = self.operands(term.operand for term in self._summed)
        return partial(self.program.kernels.run, *given, operands, options=formulas.xla_options)

    def count_steps(self, loop: Hashable, steps: int) -> None:
        """Note that a solver's `loop` has taken more steps on this model and size of data."""
        self.program.steps_taken[self._loop_key(loop)] += steps

    def has_earned_compiling(self, loop: Hashable) -> bool:
        """Whether those steps would by now have paid for compiling the loop."""
        taken = self.program.steps_taken[self._loop_key(loop)]
        return taken >= self.plan.steps_before_compiling and not self.by_differences

    def _loop_key(self, loop: Hashable) -> Hashable:
        lengths = (1 if t.rows.indivisible else bucket(t.rows.length, ROW_STEP) for t in self.data)
        return loop, self.formulas, *lengths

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

    def values_at(self, points: Floats) -> Floats:
        """The loss at each row, all in one pass."""
        terms = *self._summed, *self.penalties
        return _total(term.ask_each(queries.values, [(points,)])[0] for term in terms)

    def gradients_at(self, points: Floats) -> ArrayEvaluation[Floats]:
        """The same with its gradient, in which any L1 terms must be left to autodiff.

        A sampler asks thousands of times, which pays for compiling all the terms together.
        """
        if self.plan.traceable:
            here = jax.tree.map(np.asarray, self.compiled(_asked, queries.gradients)(points))
            if not queries.is_spoiled(here).any():
                return here
        return _total(t.ask(queries.gradients, points) for t in (*self._summed, *self.penalties))

    def hessian(self, x: Floats) -> HostEvaluation:
        return _total(term.hessian(x) for term in self.terms)

    def sparse_hessian(self, x: Floats, border: Floats | None = None) -> SparseHessian:
        """The `border`'s directions are its own axes, unless others are given."""
        assert self.assembly is not None
        terms: list[DataTerm | Penalty] = [*self.data, *self.penalties]
        if border is not None:
            return self.assembly.hessian(terms, x, border)
        if not (self._latest and np.array_equal(self._latest[0][0], x)):
            found = self.assembly.hessian(terms, x, self.assembly.sparsity.axes)
            self._latest[:] = [(np.array(x), found)]
        return self._latest[0][1]

    def operator(self, x: Floats, index: Indices | None = None) -> Operator | None:
        """The Hessian, or that at `index`, if every term can prepare for many products."""
        if not any(isinstance(term, DesignTerm) for term in self.data):
            return None
        parts = [
            t.operator(x, index) if isinstance(t, DesignTerm) else Operator.if_diagonal(t, x, index)
            for t in self.terms
        ]
        return None if None in parts else Operator.sum(list(filter(None, parts)))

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
        if self.assembly is not None:
            width = max(self.assembly.products, used)
        here = self.products(x, np.hstack([basis, np.zeros((self.size, width - used))]))
        return here._replace(hessian=here.hessian[:, :used].T @ basis)

    def submatrix(self, x: Floats, index: Indices, likely: Indices | None = None) -> Floats:
        """The Hessian among some coordinates, outside which `x` is zero.

        `likely` ranks those that may be wanted next. They fill the padding, which can save a pass.
        """
        if self.size <= self.plan.cheap_hessian:
            return self.hessian(x).hessian[np.ix_(index, index)]
        first = self.data[0]
        length = len(self._padded(index))
        likely = index[:0] if likely is None else likely
        spare = first.known_submatrix(x).spare(index, likely, first.stride(length))
        fetched = self._padded(np.union1d(index, spare[: length - len(index)]))
        place = np.searchsorted(fetched, index)
        total = _total(term.submatrix(x, fetched) for term in self.terms)
        return total.take(place, 0).take(place, 1)

    def _padded(self, index: Indices) -> Indices:
        """To one of a few lengths, so that there are few kernels."""
        length = max(power_of_two(len(index)), LEAST_SUBMATRIX)
        return np.append(index, np.full(length - len(index), self.size))


def _total(answers: Iterable[T]) -> T:
    return reduce(queries.add, answers)


def _asked(ask: Ask, query: Query, *args: jax.Array) -> Any:
    return ask(query, *args)


def _with_ask(
    formulas: Formulas,
    function: Callable[..., T],
    static: tuple[Hashable, ...],
    operands: Operands,
    *args: PyTree,
) -> T:
    return function(partial(formulas.ask, operands), *static, *args)


def _planned(
    program: Program,
    context: Context,
    sections: Sequence[Section],
    rows: Sequence[Rows],
    wholes: Sequence[Plan] = (),
    sparse: SparseCost | None = None,
) -> tuple[Facts, Plan, tuple[DataTerm, ...]]:
    """With the plans of some `wholes`, the rows are samples of those for a single query."""
    facts = [_facts(program, context, number, each) for number, each in enumerate(rows)]
    facts = [each._replace(sparse_hessian=sparse) for each in facts]
    plan, plans = plans_for(facts)
    terms = []
    for k, own in enumerate(map(for_one_pass, plans, wholes) if wholes else plans):
        formula = (program.linear_likelihoods[k] if own.linear else None) or program.likelihoods[k]
        kind = OneKernelTerm if own.one_kernel else DataTerm
        by_design = own.by_design and own.linear and own.engine is Engine.HOST
        linear = program.likelihoods[k].linear if by_design else None
        if linear is not None and linear.coordinates is not None:
            kind = DesignTerm
        if facts[k].sparse:
            formula = program.likelihoods[k]
        terms.append(kind(formula, context, sections[k], rows[k], own))
    return combined(facts), plan, tuple(terms)


def _facts(program: Program, context: Context, section: int, rows: Rows) -> Facts:
    team = rows.team
    linear = program.linear_likelihoods[section]
    latent = bool(program.layout.latent_leaves)
    cost = program.likelihoods[section].cost
    atoms = program.likelihoods[section].atoms
    has_kinks = bool(context.has_other_kinks) or bool(atoms and atoms.are_terms)
    return Facts(
        likelihood=cost._replace(width=cost.width + rows.table.nonzeros),
        parameters=program.layout.size,
        rows=1 if rows.indivisible else rows.length,
        prior=program.prior_cost,
        l1_terms=0 if context.l1_mask is None else int(context.l1_mask.sum()),
        predictors=None if linear is None else linear.linear.inner_size,
        longest_product=0 if linear is None else linear.linear.longest_product,
        nonzeros=rows.table.nonzeros,
        bytes_per_device=rows.bytes_to_place,
        device_memory=team.free_memory,
        on_disk=rows.on_disk,
        on_device=rows.on_device,
        indivisible=rows.indivisible,
        sharded=team.size > 1,
        devices_chosen=team.devices is not None and team.is_remote,
        latent=latent,
        piecewise=program.has_rules or has_kinks,
        sparse=bool(rows.table.sparse),
        sorts=program.sorts,
    )
