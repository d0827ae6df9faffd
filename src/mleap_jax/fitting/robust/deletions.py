"""The change in the estimates when a fold of the data is left out, by one Newton step.

In a basis that whitens the whole Hessian, that step solves (I − A) δ = s, where s is the fold's own
score and A its own Hessian. See Pregibon (1981), and Rad and Maleki (2020).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import jax
import numpy as np

from ...common import Floats, Indices
from ...datasets import Dataset, Section
from ...latent.units import Units
from ...linalg.iterative import solve_each
from ...objective import queries
from ...objective.core import Objective
from ...objective.generic import generic
from ...objective.stacks import RaggedSets, ask_stack
from ...objective.terms import DataTerm
from ...plan import for_each_fold
from .draws import Draws

_TOLERANCE = 1e-10  # of a step
_SLIGHT = 1e-3  # the image of a random direction under A, below which a fold has little leverage
_DIFFERENCE = 1e-2  # standard errors, over which a marginal loss is quadratic and still has digits


class FoldLosses(ABC):
    """Some folds' own losses. Arrays have a row for each, and moves are in the whitened basis."""

    folds: Indices
    scores: Floats

    @abstractmethod
    def times(self, moves: Floats) -> Floats:
        """A times each."""

    @abstractmethod
    def losses(self, moves: Floats) -> Floats: ...

    def steps(self) -> Floats:
        return solve_each(lambda moves: moves - self.times(moves), self.scores, _TOLERANCE)

    def leverages(self) -> Floats:
        """Roughly, the largest eigenvalue of A. At 1, nothing else determines some direction."""
        size = self.scores.shape[1]
        probe = (-1) ** np.arange(size) * generic(size)
        image = self.times(np.broadcast_to(probe, self.scores.shape))
        lengths = np.linalg.norm(image, axis=1)
        if not (lengths > _SLIGHT).any():
            return lengths
        return np.nan_to_num(np.linalg.norm(self.times(image), axis=1) / lengths)


class RowLosses(FoldLosses):
    """`ask` takes a query and its arguments, each with a leading axis of folds."""

    def __init__(self, folds: Indices, ask: Callable[..., Any], x: Floats, basis: Floats) -> None:
        self.folds = folds
        self._ask = ask
        self._x = np.broadcast_to(x, (len(folds), len(x)))
        self._basis = basis
        self.gradients: Floats = ask(queries.gradient, self._x).gradient
        self.scores = self.gradients @ basis

    def times(self, moves: Floats) -> Floats:
        directions = (moves @ self._basis.T)[..., None]
        return self._ask(queries.products, self._x, directions).hessian[..., 0] @ self._basis

    def losses(self, moves: Floats) -> Floats:
        return self._ask(queries.value, self._x + moves @ self._basis.T)

    def gradients_after(self, moves: Floats) -> Floats:
        return self._ask(queries.gradient, self._x + moves @ self._basis.T).gradient


class _Integrated(FoldLosses):
    """All the folds of a marginal loss, as quadratics through its values at a few points."""

    def __init__(self, losses: Callable[[Floats], Floats], x: Floats, basis: Floats) -> None:
        self._here = here = losses(x)
        self.folds = np.arange(len(here))
        size = basis.shape[1]
        self.scores = np.empty((len(here), size))
        self._hessians = np.empty((len(here), size, size))

        def differences(direction: Floats) -> tuple[Floats, Floats]:
            ahead, behind = (losses(x + side * _DIFFERENCE * direction) for side in (1, -1))
            slope = (ahead - behind) / (2 * _DIFFERENCE)
            return slope, (ahead + behind - 2 * here) / _DIFFERENCE**2

        for k in range(size):
            self.scores[:, k], self._hessians[:, k, k] = differences(basis[:, k])
        for j, k in combinations(range(size), 2):
            own = self._hessians[:, j, j] + self._hessians[:, k, k]
            mixed = (differences(basis[:, j] + basis[:, k])[1] - own) / 2
            self._hessians[:, j, k] = self._hessians[:, k, j] = mixed

    def times(self, moves: Floats) -> Floats:
        return np.einsum("fij,fj->fi", self._hessians, moves)

    def losses(self, moves: Floats) -> Floats:
        return self._here + np.vecdot(moves, self.scores + self.times(moves) / 2)


@dataclass(frozen=True, eq=False)
class Folds:
    """Arrays by unit are for each of the `terms`, and last for any groups of latent variables."""

    objective: Objective
    terms: Sequence[DataTerm]
    latent: Units | None
    owners: Sequence[Indices]  # the fold of each unit
    removed: Sequence[Floats]  # the weight that each loses with its fold
    repeats: Floats  # the folds that each stands for, which is more than 1 only for a frequency

    @classmethod
    def of(cls, objective: Objective, draws: Draws) -> "Folds":
        refuse_inseparable(objective, draws.terms)
        owners = draws.split(draws.by_unit(np.arange(len(draws.repeats))))
        is_repeated = not draws.sampling and draws.clusters is None
        removed, repeats = (
            one_repeat(draws.weights) if is_repeated else (draws.weights, draws.repeats)
        )
        return cls(objective, draws.terms, draws.latent, owners, draws.split(removed), repeats)

    def batches(self, x: Floats, basis: Floats) -> Iterator[FoldLosses]:
        """They cover every fold that has some weight."""
        if self.latent:
            yield _Integrated(self._losses, x, basis)
            return
        self.objective.gradient(x)  # which shows whether its derivatives need strong zeros
        rows = self.objective.of_rows_alone().with_l1_by_autodiff()
        packing = RaggedSets(self._dataset, self.owners, len(self.repeats), rows)
        is_left = packing.counts > 0
        stacks = () if rows.by_differences else packing.members
        for number, folds in enumerate(stacks):
            is_left[folds] = False
            yield RowLosses(
                folds, partial(_in_a_stack, rows, packing, packing.stack(number)), x, basis
            )
        for fold in np.flatnonzero(is_left).tolist():
            alone = Objective.of_rows(rows.program, rows.context, self._only(fold), rows.team)
            yield RowLosses(np.array([fold]), partial(_alone, alone), x, basis)

    @cached_property
    def _dataset(self) -> Dataset:
        pairs = zip(self.terms, self.removed)
        return Dataset(tuple(term.section.with_weights(removed) for term, removed in pairs))

    def _only(self, fold: int) -> Dataset:
        """Every section stays, at weight 0 if need be, so that each keeps its formula."""

        def own(section: Section, owners: Indices) -> Section:
            units = np.flatnonzero(owners == fold)
            return section.take(units) if len(units) else section.with_weights(0 * section.weights)

        return self._dataset.map(own, self.owners)

    def _losses(self, x: Floats) -> Floats:
        assert self.latent is not None
        by_unit = [
            np.concatenate([losses for _, losses in term.by_row(term.formula.terms, x)])
            for term in self.terms
        ]
        total = np.zeros(len(self.repeats))
        by_unit.append(self.latent.losses(x))
        for owners, weights, losses in zip(self.owners, self.removed, by_unit):
            total += np.bincount(owners, np.where(weights != 0, weights * losses, 0), len(total))
        return total

    def without(self, fold: int) -> Objective:
        lost = [removed * (owners == fold) for owners, removed in zip(self.owners, self.removed)]
        left = {t.section: t.section.weights - each for t, each in zip(self.terms, lost)}
        sections = (term.section for term in self.objective.data)
        rows = Dataset(tuple(s.with_weights(left[s]) if s in left else s for s in sections))
        return self.latent.resampled(1 - lost[-1], rows) if self.latent else self.objective.on(rows)


def one_repeat(frequencies: Floats) -> tuple[Floats, Floats]:
    """The weight of one observation in each row, and how many of those the row stands for."""
    return np.minimum(frequencies, 1), np.where(frequencies > 0, np.maximum(frequencies, 1), 0)


def refuse_inseparable(objective: Objective, terms: Sequence[DataTerm]) -> None:
    if objective.lockstep:
        raise ValueError("Rows can be left out only within one process.")
    if any(term.section.joint for term in terms):
        raise ValueError(
            "A joint `nll` has no independent units to leave out. Write it for one row, or for "
            "one group with `groups=`."
        )


def _in_a_stack(
    rows: Objective, packing: RaggedSets, stack: Any, query: queries.Query, *args: Floats
) -> Any:
    """Spare slots repeat the folds, so that every stack has one shape."""
    count = len(args[0])
    filled = (
        arg if count == packing.slots else arg[np.arange(packing.slots) % count] for arg in args
    )
    formulas = rows.formulas
    engine = for_each_fold(rows.facts)
    run = partial(rows.program.kernels.run, engine, options=formulas.xla_options)
    answer = run(ask_stack, (formulas, query), rows.operands(stack, engine), *filled)
    return jax.tree.map(lambda part: np.asarray(part)[:count], answer)


def _alone(rows: Objective, query: queries.Query, *args: Floats) -> Any:
    answer = getattr(rows, query.__name__)(*(arg[0] for arg in args))
    return jax.tree.map(lambda part: np.asarray(part)[None], answer)
