"""All the atoms of a loss, with its rules and limits, and the Lagrangian that their signs give."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
import scipy

from ..atoms.sites import Kind
from ..common import Floats, Indices, Mask
from ..datasets import Dataset
from ..matrices import Matrix, stacked
from ..plan import Engine, are_few_long_rows, limits_beside_kinks, wants_sparse_slopes
from .core import Objective
from .signed import RuleForm, Scaled, Signed, SignedPrior
from .slopes import Slopes, Term, by_unit
from .terms import DataTerm, Penalty


@dataclass(eq=False)
class _Source:
    """A term that has atoms."""

    signed: Signed
    written: Term  # as the user wrote it
    place: int  # among the Lagrangian's data or penalties
    offset: Floats | float = 0.0  # taken from its arguments
    slopes: Slopes | None = None

    @property
    def units(self) -> int:
        is_by_row = isinstance(self.written, DataTerm) and not self.signed.joint
        return self.written.rows.length if is_by_row else 1  # type: ignore[union-attr]

    @property
    def count(self) -> int:
        return self.units * self.signed.count

    def within(self, lagrangian: Objective) -> Term:
        terms = lagrangian.data if isinstance(self.written, DataTerm) else lagrangian.penalties
        return terms[self.place]

    def with_signs(self, term: Term, signs: Floats, curvatures: Floats) -> Term:
        """From the `term` as written, or with other signs."""
        channels = (signs, curvatures)[: self.signed.channels]
        column = np.stack([each.reshape(self.units, -1) for each in channels], axis=1)
        if isinstance(self.written, Penalty):
            return replace(term, numbers=Scaled(self.written.numbers, column[0]))  # type: ignore[call-arg]
        rows = self.written.rows
        columns = *rows.table.columns, column[0] if self.signed.joint else column
        table = replace(rows.table, columns=columns)
        section = replace(self.written.section, table=table)
        return replace(term, section=section, rows=type(rows)(table, rows.team, rows.dtype))  # type: ignore[call-arg]

    def arguments(self, x: Floats) -> Floats:
        static = self.signed, self.written.formula, None
        found = np.concatenate(list(by_unit(self.written, Signed.arguments, static, x)))
        return found.ravel() - self.offset

    def weights(self, term: Term, x: Floats) -> Floats:
        found = np.concatenate(list(by_unit(term, Signed.weights, (self.signed, term.formula), x)))
        if isinstance(self.written, Penalty):
            return (found * -self.written.numbers if self.written.numbers else 0 * found).ravel()
        frequencies = self.written.rows.table.weights
        if frequencies is None:
            return found.ravel()
        return np.where(frequencies[:, None] == 0, 0, found * frequencies[:, None]).ravel()


class Atoms:
    """Arrays have an entry for each number: the rows' by unit, the prior's, the rules', the limits.

    Kinks in the rows of a model with latent variables, or across processes, are left out.
    """

    def __init__(self, objective: Objective, of_loss: bool = True) -> None:
        """Without those `of_loss`, they are the rules and the limits alone."""
        self.objective = objective = objective.with_l1_by_autodiff()
        program = objective.program
        sources = []
        if of_loss and not (objective.facts.latent or objective.lockstep):
            sources += map(self._of_rows, range(len(objective.data)))
        if of_loss and program.prior is not None and program.prior.atoms is not None:
            prior = program.prior
            signed = program.derived(prior, lambda: Signed(prior.atoms, prior.log_prior, True))  # type: ignore[arg-type]
            sources.append(_Source(signed, objective.penalties[0], 0))
        self._sources = [each for each in sources if each is not None and each.count]
        self._rules = [self._of_rule(k, *rule) for k, rule in enumerate(objective.rules)]
        self._sources += self._rules
        self._ends = np.cumsum([0, *(each.count for each in self._sources)])
        self.limits = program.layout.closed_limits
        self._template: Objective | None = None

    @classmethod
    def of(cls, objective: Objective) -> "Atoms | None":
        """None if there are none."""
        atoms = cls(objective)
        return atoms if len(atoms.kinds) and objective.size else None

    def _of_rows(self, place: int) -> _Source | None:
        program = self.objective.program
        term = self.objective.data[place]
        likelihood = program.likelihoods[place]
        form = likelihood.atoms
        if form is None:
            return None
        sparse = term.section.sparse_labels(len(program.layout.leaves))
        nll = likelihood.nll.dense or likelihood.nll
        signed = program.derived(likelihood, lambda: Signed(form, nll, term.section.joint, sparse))
        return _Source(signed, term, place)

    def _of_rule(self, number: int, form: RuleForm, offset: Floats | float) -> _Source:
        objective = self.objective
        signed = objective.program.derived(form, lambda: Signed(form, form.excess, True))
        written = self._penalty(signed, np.float64(1))
        return _Source(signed, written, len(objective.penalties) + number, offset)

    def _penalty(self, signed: Signed, strength: Floats, engine: Engine = Engine.HOST) -> Penalty:
        program = self.objective.program
        formula = program.derived(signed, lambda: SignedPrior(program.layout, signed.function))
        return Penalty(formula, self.objective.context._replace(matrices=None), strength, engine)

    def _tiled(self, name: str, of_limits: int | bool) -> np.ndarray:
        parts = (np.tile(getattr(s.signed.form, name), s.units) for s in self._sources)
        return np.concatenate([*parts, np.full(len(self.limits.values), of_limits)])

    @cached_property
    def kinds(self) -> Indices:
        return self._tiled("kinds", Kind.AT_MOST).astype(np.int8)

    @cached_property
    def are_knots(self) -> Mask:
        return self._tiled("are_knots", False)

    @property
    def has_kinks(self) -> bool:
        return bool((self.kinds <= Kind.MAX).any())

    @property
    def has_branches(self) -> bool:
        return any(source.signed.form.has_branches for source in self._sources)

    def are_straddled(self, arguments: Floats) -> Mask:
        """Whether each number's site has arguments on both sides of zero."""
        found = np.zeros(len(arguments), bool)
        for source, start, stop in zip(self._sources, self._ends, self._ends[1:]):
            own, marks = (a[start:stop].reshape(source.units, -1) for a in (arguments, found))
            for site in starmap(slice, pairwise(source.signed.form.starts)):
                marks[:, site] = own[:, site].min() < 0 < own[:, site].max()
        return found

    @cached_property
    def owners(self) -> Indices:
        """The first number of each one's atom."""
        owners = np.arange(len(self.kinds))
        for source, start in zip(self._sources, self._ends):
            starts = start + source.signed.count * np.arange(source.units)[:, None]
            owners[start : start + source.count] = (starts + source.signed.form.owners).ravel()
        return owners

    def _marking(self, chosen: list[_Source]) -> Mask:
        marks = [any(source is each for each in chosen) for source in self._sources]
        return np.repeat([*marks, False], np.diff(self._ends, append=len(self.kinds)))

    @cached_property
    def in_likelihood(self) -> Mask:
        of_rows = (s for s in self._sources if isinstance(s.written, DataTerm))
        return self._marking([s for s in of_rows if s.written.section.has_data])  # type: ignore[union-attr]

    @cached_property
    def in_rows(self) -> Mask:
        """Those that independent units have, and that a resample would therefore move."""
        return self._marking([source for source in self._sources if not source.signed.joint])

    @property
    def of_rules(self) -> slice:
        return slice(int(self._ends[-1 - len(self._rules)]), int(self._ends[-1]))

    @cached_property
    def are_edges(self) -> Mask:
        return (self.kinds == Kind.AT_MOST) & (np.arange(len(self.kinds)) < self.of_rules.start)

    @property
    def of_limits(self) -> slice:
        return slice(int(self._ends[-1]), None)

    @cached_property
    def _maxima(self) -> tuple[Indices, Indices]:
        """The numbers that contend for one, and which."""
        rows = np.flatnonzero(self.kinds == Kind.MAX)
        return rows, np.unique(self.owners[rows], return_inverse=True)[1]

    def arguments(self, x: Floats) -> Floats:
        parts = [source.arguments(x) for source in self._sources]
        limits = self.limits
        arguments = np.concatenate([*parts, limits.sides * (x[limits.coordinates] - limits.values)])
        rows, atom = self._maxima
        largest = np.full(atom.max(initial=-1) + 1, -np.inf)
        np.maximum.at(largest, atom, arguments[rows])
        arguments[rows] -= largest[atom]
        return arguments

    def weights(self, lagrangian: Objective, x: Floats) -> Floats:
        """The slope of this `lagrangian` in each number's atom, which is negative on a ridge."""
        weights = [source.weights(source.within(lagrangian), x) for source in self._sources]
        return np.concatenate([*weights, np.ones(len(self.limits.values))])

    def slopes(self, lagrangian: Objective, x: Floats) -> Matrix:
        """Those of the arguments. Each maximum is one more variable after x."""
        parts = []
        for source in self._sources:
            term = source.within(lagrangian)
            source.slopes = source.slopes or Slopes(source.signed, term, source.units)
            parts.append(source.slopes.at(term, x))
        limits = self.limits
        if len(limits.values):
            entries = limits.sides, (np.arange(len(limits.values)), limits.coordinates)
            parts.append(scipy.sparse.csr_array(entries, (len(limits.values), len(x))))
        slopes = stacked(parts)
        if isinstance(slopes, np.ndarray) and are_few_long_rows(*slopes.shape):
            slopes = scipy.sparse.csr_array(slopes)
        rows, atom = self._maxima
        if not len(rows):
            return slopes
        entries = -np.ones(len(rows)), (rows, atom)
        columns = scipy.sparse.csr_array(entries, (len(self.kinds), atom.max() + 1))
        if isinstance(slopes, np.ndarray) and not wants_sparse_slopes(*columns.shape):
            return np.hstack([slopes, columns.toarray()])
        return scipy.sparse.hstack([scipy.sparse.csr_array(slopes), columns], "csr")

    def lagrangian(self, signs: Floats, curvatures: Floats | None = None) -> Objective:
        """The smooth loss with s·c for each atom h(c). Limits are left out: they do not curve."""
        curvatures = np.zeros(len(signs)) if curvatures is None else curvatures
        template = self._template or self.objective
        data = list(template.data)
        penalties = list(template.penalties)
        if self._template is None:
            penalties += [source.written for source in self._rules]  # type: ignore[misc]
        for source, start, stop in zip(self._sources, self._ends, self._ends[1:]):
            terms: list = data if isinstance(source.written, DataTerm) else penalties  # type: ignore[type-arg]
            given = signs[start:stop], curvatures[start:stop]
            terms[source.place] = source.with_signs(terms[source.place], *given)
        if self._template is None:
            self._template = self._first_lagrangian(data, penalties)
            return self._template
        return replace(template, data=tuple(data), penalties=tuple(penalties))

    def _first_lagrangian(self, data: list[DataTerm], penalties: list[Penalty]) -> Objective:
        """Given terms that have their signs, but not yet the formulas that take them."""
        objective = self.objective
        program = objective.program
        nlls = [(term.formula.nll, term.section.joint) for term in data]
        for source in self._sources:
            if isinstance(source.written, DataTerm):
                nlls[source.place] = source.signed.function, source.signed.joint
            else:
                own = penalties[source.place]
                penalties[source.place] = self._penalty(source.signed, own.numbers, own.engine)
        if not any(isinstance(source.written, DataTerm) for source in self._sources):
            return objective.with_penalties(penalties)
        signed = program.derived(Atoms, lambda: program.with_nlls(nlls))
        dataset = Dataset(tuple(term.section for term in data))
        rows = Objective.of_rows(signed, objective.context, dataset, objective.team)
        return rows.with_penalties(penalties, limits_beside_kinks(rows.facts))
