"""Data sets for a parametric bootstrap, whose responses are drawn from a `Predictive`."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ...common import Floats, refuse_numbers
from ...data import working_dtype
from ...datasets import Dataset
from ...fitting.problem import Problem
from ...fitting.result import Fit
from ...fitting.solving import problem_behind
from ...latent.integrals import Laplace
from ...latent.marginal import Marginal
from ...latent.population import Population
from ...latent.sampling import Chains
from ..derived import FLOAT
from .responses import locate
from .result import Predictive

_NUMBERS_AT_ONCE = 2**20  # in the responses of a batch of replicates, which share a pass
_MOST_AT_ONCE = 64  # replicates, so that few are drawn in vain
_TRAJECTORIES = 10  # between draws of latent variables that are not Normal; 1 does if they are


class Simulator:
    """The `source` may be that of another fit to the same rows, such as a null model's."""

    def __init__(self, source: Predictive, fit: Fit, problem: Problem, seed: int) -> None:
        if len(problem.dataset.sections) > 1:
            raise ValueError(
                "`ml.predictive` draws the response of one part, and the others would not vary. "
                "Pass a function as `simulate`, which may call `.sample` for each part."
            )
        section, _, self._place = locate(problem.dataset, fit.data, source._response)
        observed = self._place.read(section.table)
        if not (source._is_of_the_fit and np.array_equal(observed, source._observed, True)):
            raise ValueError(
                "`simulate` must be the predictive distribution of the rows that were fitted. Call "
                "`ml.predictive` with no `data`."
            )
        # Each repeat of a row needs a response of its own.
        weights = section.weights
        is_repeated = not (fit._solution.scheme.sampling or (weights % 1).any())
        repeats = weights.astype(int) if is_repeated else weights != 0
        what = f"Simulating the {repeats.sum():,} rows that `weights` stand for"
        refuse_numbers(repeats.sum() * section.table.width, what, "Pass a function as `simulate`.")
        rows = np.arange(len(weights)).repeat(repeats)
        section = section.take(rows)
        self._section = section.with_weights(None) if is_repeated else section
        self.like = Dataset((self._section,))
        self._source = source._of_rows(rows)
        self._seed = seed
        self._latent = _LatentDraws(source._fit, seed) if source._fit.model.latent else None
        most = 1 if self._latent else _MOST_AT_ONCE
        self._batch = int(np.clip(_NUMBERS_AT_ONCE // len(rows), 1, most))
        # Whole numbers may have been fitted by a continuous density.
        kind = section.table.columns[self._place.column].dtype.kind
        self._type = working_dtype(kind if source._family.support.is_discrete else "f", FLOAT)
        self._responses = lru_cache(1)(self._drawn)

    def draw(self, replicate: int) -> Dataset:
        number, within = divmod(replicate, self._batch)
        responses = self._responses(number)[within]
        table = self._place.written(self._section.table, responses, self._type)
        return Dataset((replace(self._section, table=table),))

    def _drawn(self, number: int) -> Floats:
        source = self._source
        if self._latent:
            source = replace(source, _family=replace(source._family, leaves=self._latent.leaves()))
        return source._sample(self._batch, self._seed, number)


class _LatentDraws:
    """From `log_density` at the estimates. Leaves in which that is flat stay at theirs."""

    def __init__(self, fit: Fit, seed: int) -> None:
        solution = fit._solution
        objective = problem_behind(fit).objective
        assert isinstance(objective, Marginal)
        self._layout = solution.layout
        population, self._entries = Population.at(objective, solution.x, solution.theta)
        self._held = population.held
        self._trajectories = _TRAJECTORIES if population.is_skewed.any() else 1
        self._chains = Chains(Laplace(population, population.theta, population.centre), None, seed)
        self._chains.draw(self._trajectories)

    def leaves(self) -> list[Floats]:
        entries = self._entries.copy()
        latent = self._layout.latent
        drawn = self._chains.draw(self._trajectories)
        entries[latent] = np.where(self._held, entries[latent], drawn)
        return self._layout.shaped(entries)
