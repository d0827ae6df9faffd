"""The independent units of a marginal loss: the blocks of latent variables that the rows read."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ..common import Floats, Indices
from ..datasets import Dataset, Part, Section
from ..objective import differences, rounding
from ..objective.generic import generic
from .marginal import Integrated, Marginal
from .summand import Summand

_NEARBY = 1e-2  # a move in the free coordinates that shows what depends on them
_SAME = 1e-9  # relative


class Units:
    """Those at the estimate `x`. It is an error, in the name of `what`, if there are none."""

    def __init__(self, objective: Marginal, x: Floats, what: str) -> None:
        self._objective = objective
        self._term = objective.integral
        self._x = x
        self._integrand = integrand = objective.integral.integrand
        self._observed = np.zeros(integrand.owners[-1] + 1, bool)
        for likelihood in integrand.likelihoods:
            self._observed[integrand.owners[likelihood.readings().ravel()]] = True
        self._observed[-1] = False
        self.count = int(self._observed.sum())
        if self.count < 2:
            raise ValueError(
                f"`{what}` needs independent groups, but these latent variables all depend on each "
                "other, as they do with crossed effects, in a series, field or spline, and under "
                "REML. Use the model's own errors or `profile_interval`; in place of REML, fit by "
                "ML."
            )
        if any(map(self._has_shared_terms, integrand.likelihoods)) or (
            self._has_shared_terms(integrand.density) and not self._alike()
        ):
            raise ValueError(
                f"`{what}` needs each group's own part of the loss, but some terms read no latent "
                "variable. Write `nll` and `log_density` as a term for each row or group, with its "
                "normalising constant, and then take their `.sum()`."
            )

    def _terms(self, summand: Summand, x: Floats, u: Floats) -> Floats:
        """By block, and last those that belong to none."""
        return self._integrand.independent.at(self._term.theta_at(x)[0], u, summand)

    def _has_shared_terms(self, summand: Summand) -> bool:
        """Whether those that belong to no block depend on θ."""
        x = self._x
        u = np.zeros(self._integrand.size)
        here, nearby = (self._terms(summand, at, u) for at in (x, x + _NEARBY * generic(len(x))))
        margin = rounding.margin(np.abs(here).sum(), self._objective.epsilon)
        return bool(abs(nearby[-1] - here[-1]) > margin)

    def _alike(self) -> bool:
        """Whether all blocks have one density, and so equal shares of a term such as q log τ."""
        kinds = self._integrand.variables.kinds
        blocks = self._integrand.blocks
        terms = self._terms(self._integrand.density, self._x, generic(kinds[-1] + 1)[kinds])[:-1]
        return not np.ptp(np.bincount(blocks)) and np.ptp(terms) <= _SAME * np.abs(terms).max()

    def _blocks(self) -> Iterator[tuple[Section, Indices, Indices]]:
        """For each section with data in the integral, the units that count and their blocks."""
        for term, likelihood in zip(self._term.inside, self._integrand.likelihoods):
            section = term.section
            blocks = self._integrand.owners[likelihood.readings().max(axis=1)]
            rows = np.arange(len(blocks)) if section.joint else np.flatnonzero(section.weights)
            if section.has_data:
                rows = rows[self._observed[blocks[rows]]]
                yield section, rows, blocks[rows]

    def clustered(self, codes: Mapping[Section, Indices]) -> Indices:
        """The cluster of each unit, from those of the rows."""
        of_block = np.zeros(len(self._observed), int)
        readers = list(self._blocks())
        for section, rows, blocks in readers:
            of_block[blocks] = codes[section][rows]
        for section, rows, blocks in readers:
            split = rows[of_block[blocks] != codes[section][rows]]
            if len(split):
                raise ValueError(
                    f"What is{section.place(split[0])} shares latent variables with rows of other "
                    "`clusters`, so those are not independent. Each cluster must hold whole groups."
                )
        return of_block[self._observed]

    def parts(self) -> dict[Part, Indices]:
        """The units that have rows in each part."""
        numbers = np.cumsum(self._observed) - 1
        found = dict[Part, Indices]()
        for section, _, blocks in self._blocks():
            found[section.part] = np.append(found.get(section.part, blocks[:0]), numbers[blocks])
        return found

    def scores(self, directions: Floats) -> Floats:
        """Each unit's slope along these directions of one standard error, by differences."""
        x = self._x
        slopes = np.empty((self.count, directions.shape[1]))
        for k, direction in enumerate(directions.T):
            along = partial(self._along, direction)
            slopes[:, k] = differences.central(along, differences.step(x, direction, 1.0))
        return slopes

    def _along(self, direction: Floats, length: float) -> Floats:
        return self.losses(self._x + length * direction)

    def losses(self, x: Floats) -> Floats:
        point = self._term.at(x)
        if not isinstance(point, Integrated):
            raise ValueError("The latent variables have no mode just beside the estimate.")
        losses = point.integral.by_block
        return losses[self._observed] + losses[-1] / (len(losses) - 1)

    def resampled(self, counts: Floats, dataset: Dataset) -> Marginal:
        """The loss with each unit counted so many times."""
        by_block = np.zeros(len(self._observed))
        by_block[self._observed] = counts
        return self._objective.resampled(by_block[:-1], dataset)
