"""The terms of a loss that have atoms: a likelihood's rows, the prior, or a rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..matrices import Matrix
from ..plan import Engine
from .core import Objective
from .holds import Hold
from .signed import RuleForm, Scaled, Signed, SignedPrior
from .slopes import Slopes, by_unit
from .terms import DataTerm, Penalty

T = TypeVar("T", DataTerm, Penalty)


@dataclass(eq=False)
class Source(ABC, Generic[T]):
    """Its arrays have an entry for each number of each unit."""

    signed: Signed
    written: T  # with no signs
    place: int  # among the Lagrangian's terms of its kind
    _slopes: Slopes | None = field(default=None, init=False)

    @property
    def units(self) -> int:
        return 1

    @property
    def count(self) -> int:
        return self.units * self.signed.count

    @property
    def are_equalities(self) -> Mask | bool:
        """With those in elastic form, which are kinks that are expected to hold."""
        return False

    @property
    def constants(self) -> Floats | float:
        """The size of what is known to be subtracted in each argument, which may be rounded."""
        return 0.0

    @abstractmethod
    def within(self, lagrangian: Objective) -> T: ...

    @abstractmethod
    def _factors(self) -> Floats | float:
        """By which each unit's function enters the loss."""

    def _column(self, signs: Floats, curvatures: Floats) -> Floats:
        channels = (signs, curvatures)[: self.signed.channels]
        return np.stack([each.reshape(self.units, -1) for each in channels], axis=1)

    def arguments(self, x: Floats) -> Floats:
        static = self.signed, self.written.formula, None
        return np.concatenate(list(by_unit(self.written, Signed.arguments, static, x))).ravel()

    def weights(self, lagrangian: Objective, x: Floats) -> Floats:
        term = self.within(lagrangian)
        found = np.concatenate(list(by_unit(term, Signed.weights, (self.signed, term.formula), x)))
        factors = self._factors()
        return np.where(factors == 0, 0, found * factors).ravel()

    def slopes(self, lagrangian: Objective, x: Floats) -> Matrix:
        term = self.within(lagrangian)
        self._slopes = self._slopes or Slopes(self.signed, term, self.units)
        return self._slopes.at(term, x)


class OfRows(Source[DataTerm]):
    @classmethod
    def of(cls, objective: Objective, place: int) -> "OfRows | None":
        program = objective.program
        term = objective.data[place]
        likelihood = program.likelihoods[place]
        form = likelihood.atoms
        if form is None or not len(form.kinds):
            return None
        sparse = term.section.sparse_labels(len(program.layout.leaves))
        nll = likelihood.nll.dense or likelihood.nll
        signed = program.derived(likelihood, lambda: Signed(form, nll, term.section.joint, sparse))
        return cls(signed, term, place)

    @property
    def units(self) -> int:
        return 1 if self.signed.joint else self.written.rows.length

    def within(self, lagrangian: Objective) -> DataTerm:
        return lagrangian.data[self.place]

    def _factors(self) -> Floats | float:
        weights = self.written.rows.table.weights
        return 1.0 if weights is None else weights[:, None]

    def with_signs(self, term: DataTerm, signs: Floats, curvatures: Floats) -> DataTerm:
        """They are one more column of the data."""
        column = self._column(signs, curvatures)
        rows = self.written.rows.with_column(column[0] if self.signed.joint else column)
        return replace(term, section=replace(self.written.section, table=rows.table), rows=rows)


class OfParameters(Source[Penalty]):
    @classmethod
    def of_prior(cls, objective: Objective) -> "OfParameters | None":
        program = objective.program
        prior = program.prior
        form = None if prior is None else prior.atoms
        if prior is None or form is None or not len(form.kinds):
            return None
        signed = program.derived(prior, lambda: Signed(form, prior.log_prior, True))
        term = _term(objective, signed, objective.strength, objective.penalties[0].engine)
        return cls(signed, term, 0)

    def within(self, lagrangian: Objective) -> Penalty:
        return lagrangian.penalties[self.place]

    def _factors(self) -> float:
        return -float(self.written.numbers.strength)

    def with_signs(self, term: Penalty, signs: Floats, curvatures: Floats) -> Penalty:
        strength, columns = self.written.numbers
        column = self._column(signs, curvatures)[0]
        return replace(term, numbers=Scaled(strength, (*columns, column)))


class OfRule(OfParameters):
    @classmethod
    def of(cls, objective: Objective, form: RuleForm, place: int) -> "OfRule":
        signed = objective.program.derived(form, lambda: Signed(form, form.excess, True))
        return cls(signed, _term(objective, signed, 1.0, Engine.HOST), place)

    @property
    def are_equalities(self) -> Mask:
        return self.signed.form.kinds == Kind.EQUAL

    def weights(self, lagrangian: Objective, x: Floats) -> Floats:
        return np.ones(self.count)


class OfHold(OfParameters):
    @classmethod
    def all_of(cls, objective: Objective) -> Iterator["OfHold"]:
        for place, term in enumerate(objective.penalties):
            if isinstance(hold := term.formula, Hold):
                yield cls(hold.signed, replace(term, formula=hold.with_signs), place)

    @property
    def are_equalities(self) -> Mask:
        return np.arange(self.count) >= self.signed.form.starts[-2]

    @property
    def constants(self) -> Floats:
        _, values, weights = self.written.numbers.columns
        return np.append(np.zeros(self.count - len(values)), np.abs(weights * values))


def _term(objective: Objective, signed: Signed, strength: float, engine: Engine) -> Penalty:
    program = objective.program
    formula = program.derived(signed, lambda: SignedPrior(program.layout, signed.function))
    context = objective.context._replace(matrices=None)
    return Penalty(formula, context, Scaled(np.float64(strength)), engine)
