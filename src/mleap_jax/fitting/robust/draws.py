"""The independent draws behind a fit: its units, and their clusters and strata."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, PyTree, listing
from ...data import as_floats
from ...datasets import Part, Section, by_part, named, unit_codes
from ...latent.marginal import Marginal
from ...latent.units import Units
from ...objective.terms import DataTerm
from ..problem import Problem
from ..scheme import Scheme


class Strata(NamedTuple):
    of_draw: Indices
    sizes: Floats  # the draws in each
    unsampled: Floats  # the share of each one's population that was not drawn


class Draws:
    """Arrays by unit cover those of each of the `terms`, and then any groups of latent variables.

    A draw is a cluster, or a unit if there are no clusters. Errors are in the name of `what`.
    """

    def __init__(self, problem: Problem, x: Floats, scheme: Scheme, what: str) -> None:
        objective = problem.objective
        self._problem = problem
        self._what = what
        self.sampling = bool(scheme.sampling)
        self.by_deletion = scheme.kind == "HC3"
        if self.by_deletion and scheme.is_survey:
            raise ValueError(
                "The survey estimator has a small-sample factor of its own, so `strata` and "
                "`population` do not go with kind='HC3'."
            )
        self.latent = Units(objective, x, what) if isinstance(objective, Marginal) else None
        outside = objective.outside if isinstance(objective, Marginal) else objective.data
        self.terms = [term for term in outside if term.section.has_data]
        self.without_data = [term for term in outside if not term.section.has_data]
        weights = list(map(self._unit_weights, self.terms))
        weights += [np.ones(self.latent.count)] if self.latent else []
        self.weights = np.concatenate([np.empty(0), *weights])
        self._edges = np.cumsum([len(each) for each in weights])[:-1]

        stratum = np.zeros(len(self.weights), int)
        names = np.array(["of all the rows"])
        if scheme.strata is not None:
            names, stratum = self._codes(scheme.strata, "strata")
        self.clusters: Indices | None = None
        # How many draws each stands for, which is more than 1 only for a frequency.
        self.repeats: Floats = np.abs(np.sign(self.weights)) if self.sampling else self.weights
        if scheme.clusters is not None:
            self.clusters = self._clustered(self._codes(scheme.clusters, "clusters")[1], stratum)
            self.repeats = np.ones(self.clusters.max() + 1)
        self.strata = self._strata(stratum, names, scheme.population) if scheme.is_survey else None

    def split(self, by_unit: np.ndarray) -> list[np.ndarray]:
        """For each of the `terms`, and last for any latent groups."""
        return np.split(by_unit, self._edges)

    def by_unit(self, by_draw: np.ndarray) -> np.ndarray:
        return by_draw if self.clusters is None else by_draw[self.clusters]

    @property
    def degrees(self) -> float:
        if self.strata is not None:
            return float(self.repeats.sum() - len(self.strata.sizes))
        return np.inf if self.clusters is None else len(self.repeats) - 1.0

    def members(self) -> dict[Part, Indices]:
        """The units that count in each part."""
        numbers = self.split(np.arange(len(self.weights)))
        found = dict[Part, Indices]()
        pairs = [(term.section.part, each) for term, each in zip(self.terms, numbers)]
        if self.latent:
            pairs += [(part, numbers[-1][units]) for part, units in self.latent.parts().items()]
        for part, units in pairs:
            found[part] = np.append(found.get(part, units[:0]), units[self.weights[units] != 0])
        return found

    def _unit_weights(self, term: DataTerm) -> Floats:
        """Those of its rows or groups, or of the terms that a joint `nll` returns."""
        if not term.section.joint:
            return term.section.weights
        if not term.formula.shape:
            raise ValueError(f"The {self._what} needs a joint `nll` to return one term per row.")
        return np.ones(term.formula.shape)

    def _codes(self, labels: PyTree, option: str) -> tuple[np.ndarray, Indices]:
        """The distinct labels, and each unit's place among them. Parts share their labels."""
        objective = self._problem.objective
        if objective.lockstep:
            raise ValueError(f"`{option}` cannot be matched across processes.")
        terms = [term for term in objective.data if term.section.has_data]
        sections = [term.section for term in terms]
        rows = [
            len(self._unit_weights(t)) if t.section.joint else t.section.given.rows for t in terms
        ]
        by_parts = by_part(labels, self._problem.model._parts, option)
        distinct, codes = unit_codes(sections, by_parts, option, rows)
        found: Mapping[Section, Indices] = dict(zip(sections, codes))
        each = [found[term.section] for term in self.terms]
        return distinct, np.concatenate(
            each + ([self.latent.clustered(found)] if self.latent else [])
        )

    def _clustered(self, labels: Indices, stratum: Indices) -> Indices:
        """A label means a different cluster in each stratum, as surveys often number them."""
        nested = stratum * (labels.max() + 1) + labels
        present = np.unique(nested[self.weights != 0])
        if len(present) < 2:
            raise ValueError("`clusters` has a single cluster, which says nothing about variation.")
        return present.searchsorted(nested).clip(max=len(present) - 1)

    def _strata(self, stratum: Indices, names: np.ndarray, population: PyTree) -> Strata:
        counted = self.weights != 0
        present = np.unique(stratum[counted])
        stratum = present.searchsorted(stratum).clip(max=len(present) - 1)
        names = names[present]
        of_draw = stratum
        if self.clusters is not None:
            of_draw = np.zeros(len(self.repeats), int)
            of_draw[self.clusters[counted]] = stratum[counted]
        sizes = np.bincount(of_draw, self.repeats).astype(float)
        if (sizes <= 1).any():
            raise ValueError(
                f"The stratum {listing(names[sizes <= 1])} has a single unit, which says nothing "
                "about its variation. Merge it with a similar stratum."
            )
        if population is None:
            return Strata(of_draw, sizes, np.ones(len(sizes)))
        values, codes = self._codes(self._as_numbers(population), "population")
        totals = np.empty(len(sizes))
        given = values.astype(float)[codes[counted]]
        totals[stratum[counted]] = given
        mixed = np.unique(stratum[counted][totals[stratum[counted]] != given])
        _refuse_population(names[mixed], "differs between its rows")
        _refuse_population(names[totals < sizes], "is less than the units that were drawn")
        return Strata(of_draw, sizes, 1 - sizes / totals)

    def _as_numbers(self, population: PyTree) -> PyTree:
        parts = self._problem.model._parts
        numbers = {
            part: None if given is None else as_floats(given, f"`{named('population', part)}`")
            for part, given in by_part(population, parts, "population").items()
        }
        return numbers.get(None, numbers)


def _refuse_population(strata: Sequence[object] | np.ndarray, fault: str) -> None:
    if len(strata):
        raise ValueError(
            "`population` gives each row the number of units in its stratum's population, but for "
            f"the stratum {listing(strata)} it {fault}."
        )
