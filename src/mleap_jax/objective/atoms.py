"""All the atoms of a loss, with its rules and limits, and the Lagrangian that their signs give."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
import scipy

from ..atoms.sites import Kind
from ..common import Floats, Indices, Mask
from ..datasets import Dataset
from ..matrices import Matrix, stacked
from ..plan import (
    DENSE_LIMIT,
    MATRIX_LIMIT,
    Method,
    are_few_long_rows,
    limits_beside_kinks,
    wants_sparse_slopes,
)
from .core import Objective
from .sources import OfHold, OfParameters, OfRows, OfRule
from .terms import DataTerm, Penalty

Source = OfRows | OfParameters


class Atoms:
    """Arrays have an entry for each number: the rows', the prior's, the rules' and the limits'.

    Kinks in the rows of a model with latent variables, or across processes, are left out.
    """

    def __init__(self, objective: Objective, of_rows: bool = True, of_prior: bool = True) -> None:
        """Without either, they are the rules and the limits alone."""
        self.objective = objective = objective.with_l1_by_autodiff()
        self.limits = objective.program.layout.closed_limits
        found: list[Source | None] = []
        if of_rows and not (objective.facts.latent or objective.lockstep):
            found += (OfRows.of(objective, place) for place in range(len(objective.data)))
        if of_prior:
            found.append(OfParameters.of_prior(objective))
        placed = enumerate(objective.program.rules, len(objective.penalties))
        rules: list[Source] = [OfRule.of(objective, form, place) for place, form in placed]
        rules += OfHold.all_of(objective)
        self._sources = [*filter(None, found), *rules]
        self._starts = np.cumsum([0, *(each.count for each in self._sources)]).tolist()
        self.of_rules = slice(self._starts[-1 - len(rules)], self._starts[-1])
        self.of_limits = slice(self._starts[-1], None)
        self._template: Objective | None = None

    @classmethod
    def of(cls, objective: Objective) -> "Atoms | None":
        """None if there are none."""
        atoms = cls(objective)
        return atoms if len(atoms.kinds) and objective.size else None

    @property
    def _placed(self) -> Iterator[tuple[Source, slice]]:
        return zip(self._sources, starmap(slice, pairwise(self._starts)))

    def _by_number(self, in_a_unit: Callable[[Source], object], of_limits: object) -> np.ndarray:
        """From one value for each source, or one for each number of its units."""
        parts = (np.broadcast_to(in_a_unit(s), (s.units, s.signed.count)) for s in self._sources)  # type: ignore[call-overload]
        limits = np.full(len(self.limits.values), of_limits)
        return np.concatenate([*(part.ravel() for part in parts), limits])

    @cached_property
    def kinds(self) -> Indices:
        return self._by_number(lambda each: each.signed.form.kinds, Kind.AT_MOST).astype(np.int8)

    @cached_property
    def owners(self) -> Indices:
        """The first number of each one's atom."""
        behind = self._by_number(lambda s: np.arange(s.signed.count) - s.signed.form.owners, 0)
        return np.arange(len(behind)) - behind

    @cached_property
    def are_knots(self) -> Mask:
        return self._by_number(lambda each: each.signed.form.are_knots, False)

    @cached_property
    def are_edges(self) -> Mask:
        return (self.kinds == Kind.AT_MOST) & (np.arange(len(self.kinds)) < self.of_rules.start)

    @cached_property
    def are_equalities(self) -> Mask:
        return self._by_number(lambda each: each.are_equalities, False)

    @cached_property
    def constants(self) -> Floats:
        return self._by_number(lambda each: each.constants, 0.0)

    @cached_property
    def in_likelihood(self) -> Mask:
        return self._by_number(
            lambda s: isinstance(s, OfRows) and s.written.section.has_data, False
        )

    @cached_property
    def in_rows(self) -> Mask:
        """Those that independent units have, and that a resample would therefore move."""
        return self._by_number(lambda each: not each.signed.joint, False)

    @property
    def largest_dense(self) -> int:
        """A larger Hessian that is not sparse is known by its products."""
        is_cheap = self.objective.plan.method is Method.TRUNCATED_NEWTON
        return DENSE_LIMIT if is_cheap and not self.in_rows.any() else MATRIX_LIMIT

    @property
    def has_kinks(self) -> bool:
        return bool((self.kinds <= Kind.MAX).any())

    @property
    def has_branches(self) -> bool:
        return any(source.signed.form.has_branches for source in self._sources)

    def are_straddled(self, arguments: Floats) -> Mask:
        """Whether each number's site has arguments on both sides of zero."""
        found = np.zeros(len(arguments), bool)
        for source, place in self._placed:
            own = arguments[place].reshape(source.units, -1)
            marks = found[place].reshape(source.units, -1)
            for site in starmap(slice, pairwise(source.signed.form.starts)):
                marks[:, site] = own[:, site].min() < 0 < own[:, site].max()
        return found

    @cached_property
    def _maxima(self) -> tuple[Indices, Indices]:
        """The numbers that contend for one, and which."""
        rows = np.flatnonzero(self.kinds == Kind.MAX)
        return rows, np.unique(self.owners[rows], return_inverse=True)[1]

    def arguments(self, x: Floats) -> Floats:
        limits = self.limits
        of_limits = limits.sides * (x[limits.coordinates] - limits.values)
        arguments = np.concatenate([*(each.arguments(x) for each in self._sources), of_limits])
        rows, atom = self._maxima
        largest = np.full(atom.max(initial=-1) + 1, -np.inf)
        np.maximum.at(largest, atom, arguments[rows])
        arguments[rows] -= largest[atom]
        return arguments

    def weights(self, lagrangian: Objective, x: Floats) -> Floats:
        """The slope of this `lagrangian` in each number's atom, which is negative on a ridge."""
        weights = [source.weights(lagrangian, x) for source in self._sources]
        return np.concatenate([*weights, np.ones(len(self.limits.values))])

    def slopes(self, lagrangian: Objective, x: Floats) -> Matrix:
        """Those of the arguments. Each maximum is one more variable after x."""
        parts = [source.slopes(lagrangian, x) for source in self._sources]
        count = len(self.limits.values)
        if count:
            entries = self.limits.sides, (np.arange(count), self.limits.coordinates)
            parts.append(scipy.sparse.csr_array(entries, (count, len(x))))
        slopes = stacked(parts)
        if isinstance(slopes, np.ndarray) and are_few_long_rows(*slopes.shape):
            slopes = scipy.sparse.csr_array(slopes)
        rows, atom = self._maxima
        if not len(rows):
            return slopes
        shape = len(self.kinds), int(atom.max()) + 1
        columns = scipy.sparse.csr_array((-np.ones(len(rows)), (rows, atom)), shape)
        if isinstance(slopes, np.ndarray) and not wants_sparse_slopes(*shape):
            return np.hstack([slopes, columns.toarray()])
        return scipy.sparse.hstack([scipy.sparse.csr_array(slopes), columns], "csr")

    def lagrangian(self, signs: Floats, curvatures: Floats | None = None) -> Objective:
        """The smooth loss with s·c for each atom h(c). Limits are left out: they do not curve."""
        curvatures = np.zeros(len(signs)) if curvatures is None else curvatures
        template = self._template or self.objective
        data = list(template.data)
        penalties = dict(enumerate(template.penalties))
        for source, own in self._placed:
            given = signs[own], curvatures[own]
            if isinstance(source, OfRows):
                data[source.place] = source.with_signs(data[source.place], *given)
            else:
                term = penalties[source.place] if self._template else source.written
                penalties[source.place] = source.with_signs(term, *given)
        if self._template is None:
            self._template = self._first_lagrangian(data, list(penalties.values()))
            return self._template
        return replace(template, data=tuple(data), penalties=tuple(penalties.values()))

    def _first_lagrangian(self, data: list[DataTerm], penalties: list[Penalty]) -> Objective:
        """Given rows that have their signs, but not yet the formulas that take them."""
        objective = self.objective
        program = objective.program
        signed = {s.place: s.signed.function for s in self._sources if isinstance(s, OfRows)}
        if not signed:
            return objective.with_penalties(penalties)
        nlls = [(signed.get(k, t.formula.nll), t.section.joint) for k, t in enumerate(data)]
        other = program.derived(Atoms, lambda: program.with_nlls(nlls))
        dataset = Dataset(tuple(term.section for term in data))
        rows = Objective.of_rows(other, objective.context, dataset, objective.team)
        return rows.with_penalties(penalties, limits_beside_kinks(rows.facts))
