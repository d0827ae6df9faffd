"""The bootstrap, as many fits that differ only in their weights or in their simulated rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    Mask,
    PyTree,
    TooLargeError,
    check_level,
    whole_number,
)
from ..datasets import Dataset, Part, warn_of_unaligned_parts
from ..fitting.many import Fits, collect, solve_many, tally
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import problem_behind, solve
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..objective.stacks import Resamples
from ..progress import Progress
from ..trees import map_numbers, numbers_in
from ..verdict.status import Status
from .clusters import cluster_codes, observed
from .guards import inestimable, require_estimates
from .simulation import simulated

Simulate = Callable[[PyTree, np.random.Generator], PyTree]

_HEAVY = 20  # a mean weight above which drawing each repeated row would be slow
_MOST_NUMBERS = 2**28  # in the estimates, which take 2 GiB and their errors as much again
_BOOKKEEPING = 4  # numbers for each replicate, besides those


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The estimates from each resample."""

    params: PyTree  # a leading axis of replicates, the failed ones included
    converged: Mask

    @property
    def failed(self) -> int:
        return int(np.sum(~self.converged))

    @property
    def stderr(self) -> PyTree:
        return self._over_converged(lambda values: (values - values[0]).std(axis=0, ddof=1))

    def conf_int(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Percentile limits, `(lower, upper)`."""
        check_level(level)
        lower, upper = (partial(np.quantile, q=(1 + side * level) / 2, axis=0) for side in (-1, 1))
        return self._over_converged(lower), self._over_converged(upper)

    def _over_converged(self, statistic: Callable[[Floats], Floats]) -> PyTree:
        if self.converged.sum() < 2:
            return map_numbers(lambda leaf: leaf[0] * np.nan, self.params)
        return map_numbers(lambda leaf: statistic(leaf[self.converged]), self.params)

    def __repr__(self) -> str:
        return f"<Bootstrap: {len(self.converged):,} replicates, {self.failed:,} failed>"


def bootstrap(
    fit: Fit,
    replicates: int = 1000,
    seed: int = 0,
    clusters: PyTree = None,
    *,
    simulate: Simulate | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit to resamples of the rows, `groups` or clusters of each part, or to simulated data.

    With latent variables their independent groups are resampled, and their own entries are NaN.
    `simulate(params, rng)` returns data like the fit's, given a NumPy generator. The fit's
    `weights` and `groups` apply to them.
    """
    require_estimates(fit, "bootstrap")
    replicates, seed = whole_number("replicates", replicates, 2), whole_number("seed", seed, 0)
    if replicates * (len(fit.names) + _BOOKKEEPING) > _MOST_NUMBERS:
        raise TooLargeError(
            f"{replicates:,} replicates of {len(fit.names):,} parameters would not fit in memory. "
            "A few thousand are enough for an interval; for a large model use ml.sandwich."
        )
    if simulate is not None and clusters is not None:
        raise ValueError(
            "`simulate` draws whole data sets, so there are no `clusters` to resample."
        )
    given = fit._given
    warn_of_unaligned_parts(fit.model._parts, given.data, clusters=clusters)
    with fit._working():
        problem = problem_behind(fit, interior=True)
        if problem.objective.lockstep:
            raise ValueError("The bootstrap runs within one process.")
        if simulate is None:
            fits = _resampled(problem, replicates, seed, clusters, progress)
        else:
            fits = simulated(
                problem, lambda rng: simulate(fit.params, rng), replicates, seed, progress
            )
    # Resampling makes ties, and the middle of an interval of medians is as good as a median.
    usable = fits.converged | np.isin(np.arange(replicates), fits._intervals)
    result, lost, layout = Bootstrap(fits.params, usable), inestimable(fit), fit._solution.layout
    if (blank := lost | layout.latent).any():
        theta, stderr = (
            np.hstack([leaf.reshape(replicates, -1) for leaf in jax.tree.leaves(numbers_in(tree))])
            for tree in (fits.params, fits.stderr)
        )
        # A replicate counts if it determines all that the fit does.
        needed = ~blank if fit._solution.on_kinks is None else ~blank & ~fit._solution.on_kinks
        settled = np.isfinite(stderr[:, needed]).all(axis=1) & (fits.status != Status.NOT_CONVERGED)
        counted = settled if lost.any() else usable
        result = Bootstrap(layout.tree(np.where(blank, np.nan, theta)), counted)
    if result.failed:
        warnings.warn(
            f"{result.failed:,} of {replicates:,} bootstrap replicates did not converge "
            f"({tally(fits.status[~result.converged])}). They are left out of `stderr` and "
            "`conf_int`, which may then understate the uncertainty.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _resampled(
    problem: Problem, replicates: int, seed: int, clusters: PyTree, progress: bool | None
) -> Fits:
    objective, dataset = problem.objective, problem.dataset
    marginal = objective if isinstance(objective, Marginal) else None
    sections = [term.section for term in observed(marginal.outside if marginal else objective.data)]
    if any(section.joint for section in sections) or not dataset.observed:
        raise ValueError(
            "The bootstrap needs independent rows, which a joint model lacks. Pass `simulate=` "
            "for a parametric one."
        )
    # The units are those of each section, and after them the groups of latent variables.
    units = marginal and Units(marginal, problem.start, "bootstrap")
    weights = [section.weights for section in sections] + ([np.ones(units.count)] if units else [])
    numbers = np.split(np.arange(sum(map(len, weights))), np.cumsum(list(map(len, weights))))
    members = [(section.part, each) for section, each in zip(sections, numbers)]
    members += [(part, numbers[-2][k]) for part, k in units.parts().items()] if units else []
    codes = None
    if clusters is not None:
        found = cluster_codes(problem, clusters, "bootstrap")[0]
        codes = np.concatenate(
            [*map(found.__getitem__, sections), *([units.clustered(found)] if units else [])]
        )
    draw = _Draw(np.concatenate(weights), members, codes, seed)
    if units is None:
        return solve_many(problem, Resamples(draw, replicates, objective), objective.team, progress)

    def refit(replicate: int) -> Fit:
        """A group drawn twice has two sets of latent variables, which no row weights give it."""
        drawn = draw(replicate) * 1.0
        changed = {s: s.with_weights(drawn[each]) for s, each in zip(sections, numbers)}
        rows = Dataset(tuple(changed.get(section, section) for section in dataset.sections))
        resampled = units.resampled(drawn[numbers[-2]], rows)
        return solve(replace(problem, objective=resampled), None, Progress())

    return collect(problem, replicates, refit, progress)


class _Draw:
    """The weights of a replicate. What is drawn is replaced by its like from the same parts."""

    def __init__(
        self,
        weights: Floats,
        members: Sequence[tuple[Part, Indices]],
        clusters: Indices | None,
        seed: int,
    ) -> None:
        if clusters is None and (weights % 1).any():
            raise ValueError(
                "The bootstrap resamples repeated rows, so `weights` must be whole numbers."
            )
        self._weights, self._clusters, self._seed = weights, clusters, seed
        self._frequencies = weights if clusters is None else np.ones(clusters.max() + 1)
        stratum = np.zeros(len(self._frequencies), int)
        for part in dict.fromkeys(part for part, _ in members):
            units = np.concatenate([each for own, each in members if own == part])
            drawn = units if clusters is None else clusters[units[weights[units] > 0]]
            stratum *= 2
            stratum[drawn] |= 1
            stratum = np.unique(stratum, return_inverse=True)[1]
        self._strata = [np.flatnonzero(stratum == k) for k in range(stratum.max(), -1, -1)]

    def __call__(self, replicate: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, replicate])
        counts = np.empty(len(self._frequencies), int)
        for stratum in self._strata:
            counts[stratum] = _multiplicities(self._frequencies[stratum], rng)
        return counts if self._clusters is None else self._weights * counts[self._clusters]


def _multiplicities(frequencies: Floats, rng: np.random.Generator) -> Indices:
    """How often each unit is drawn."""
    total = int(frequencies.sum())
    if total > _HEAVY * len(frequencies):
        return rng.multinomial(total, frequencies / total)
    picks = rng.integers(total, size=total)  # the very draws that the repeated rows would get
    if (frequencies != 1).any():
        picks = np.cumsum(frequencies).searchsorted(picks, "right")
    return np.bincount(picks, minlength=len(frequencies))
