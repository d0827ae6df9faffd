"""The bootstrap, as many fits that differ only in their weights or in their simulated rows."""

import warnings
from collections.abc import Callable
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
    check_level,
    refuse_numbers,
    whole_number,
)
from ..datasets import Dataset, refuse_unaligned_parts
from ..fitting.float32 import for_stacks
from ..fitting.many import Fits, collect, solve_many, tally
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.robust.draws import Draws
from ..fitting.robust.sandwich import with_sandwich
from ..fitting.scheme import Scheme
from ..fitting.solving import problem_behind, solve
from ..objective.stacks import Resamples
from ..progress import Progress
from ..trees import map_numbers, numbers_in
from ..verdict.status import Status
from .guards import inestimable, require_estimates
from .predictive.result import Predictive
from .predictive.simulator import Simulator
from .sandwich import following
from .simulation import simulated

Simulate = Callable[[PyTree, np.random.Generator], PyTree]

_HEAVY = 20  # a mean weight above which drawing each repeated row would be slow
_BOOKKEEPING = 4  # numbers for each replicate, besides its estimates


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
    sampling: bool | None = None,
    simulate: Simulate | Predictive | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit to resamples of the rows, `groups` or clusters of each part, or to simulated data.

    It follows the fit's `sampling`, and any clusters and strata of its sandwich. With latent
    variables their independent groups are resampled, and their own entries are NaN. So are those
    that a single row or cluster determines.
    `simulate(params, rng)` returns data like the fit's, given a NumPy generator. The fit's
    `weights` and `groups` apply to them. Or `simulate` is the result of `ml.predictive`, which
    draws the responses, and any latent variables afresh.
    """
    require_estimates(fit, "bootstrap")
    replicates = whole_number("replicates", replicates, 2)
    seed = whole_number("seed", seed, 0)
    refuse_numbers(
        replicates * (len(fit.names) + _BOOKKEEPING),
        f"{replicates:,} replicates of {len(fit.names):,} parameters",
        "A few thousand are enough for an interval; for a large model use ml.sandwich.",
    )
    if simulate is not None and clusters is not None:
        raise ValueError(
            "`simulate` draws whole data sets, so there are no `clusters` to resample."
        )
    given = fit._given
    refuse_unaligned_parts(fit.model._parts, given.data, clusters=clusters)
    lost = inestimable(fit)
    with fit._working():
        problem = problem_behind(fit, interior=True)
        if problem.objective.lockstep:
            raise ValueError("The bootstrap runs within one process.")
        if simulate is None:
            scheme = fit._solution.scheme._replace(sampling=sampling)
            scheme = scheme if clusters is None else scheme._replace(clusters=clusters)
            scheme = following(fit, problem, scheme)
            fits = _resampled(problem, replicates, seed, scheme, progress)
            lost = lost | _lost_with_one_draw(fit, problem, scheme, fits)
        elif isinstance(simulate, Predictive):
            simulator = Simulator(simulate, fit, problem, seed)
            fits = simulated(problem.on(simulator.like), simulator.draw, replicates, progress)
        else:
            draw = partial(_simulated_rows, fit, simulate, seed)
            fits = simulated(problem, draw, replicates, progress)
    # Resampling makes ties, and the middle of an interval of medians is as good as a median.
    usable = fits.converged | np.isin(np.arange(replicates), fits._intervals)
    result = Bootstrap(fits.params, usable)
    layout = fit._solution.layout
    blank = lost | (layout.latent if simulate is None else fit._solution.predicted)
    if blank.any():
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


def _simulated_rows(fit: Fit, simulate: Simulate, seed: int, replicate: int) -> Dataset:
    data = simulate(fit.params, np.random.default_rng([seed, replicate]))
    return Dataset.of(fit.model._parts, data, fit.weights, fit._solution.groups)


def _lost_with_one_draw(fit: Fit, problem: Problem, scheme: Scheme, fits: Fits) -> Mask:
    """The entries that a single unit or cluster determines, as it does its own effect."""
    nothing = np.zeros(len(fit.names), bool)
    if not (fits.status == Status.NOT_IDENTIFIED).any() or fit._solution.on_kinks is not None:
        return nothing
    unmeasured = with_sandwich(fit, problem, scheme)._solution.covariance.unmeasured
    return nothing if unmeasured is None else unmeasured


def _resampled(
    problem: Problem, replicates: int, seed: int, scheme: Scheme, progress: bool | None
) -> Fits:
    problem = for_stacks(problem)
    objective = problem.objective
    dataset = problem.dataset
    outside = getattr(objective, "outside", objective.data)
    if any(term.section.joint and term.section.has_data for term in outside):
        raise ValueError(
            "The bootstrap needs independent rows, which a joint model lacks. Pass `simulate=` "
            "for a parametric one."
        )
    draws = Draws(problem, problem.start, scheme, "bootstrap")
    draw = _Draw(draws, seed)
    units = draws.latent
    if units is None:
        return solve_many(problem, Resamples(draw, replicates, objective), objective.team, progress)

    def refit(replicate: int) -> Fit:
        """A group drawn twice has two sets of latent variables, which no row weights give it."""
        *by_term, by_group = draws.split(draw(replicate) * 1.0)
        changed = {t.section: t.section.with_weights(w) for t, w in zip(draws.terms, by_term)}
        rows = Dataset(tuple(changed.get(section, section) for section in dataset.sections))
        return solve(replace(problem, objective=units.resampled(by_group, rows)), None, Progress())

    return collect(problem, replicates, refit, progress)


class _Draw:
    """The weights of a replicate. What is drawn is replaced by its like from the same parts.

    A survey gets Rao and Wu's (1988) rescaled weights, from one draw fewer in each stratum.
    """

    def __init__(self, draws: Draws, seed: int) -> None:
        self._draws = draws
        self._seed = seed
        if (draws.repeats % 1).any():
            raise ValueError(
                "The bootstrap resamples repeated rows, so `weights` that are frequencies must be "
                "whole numbers."
            )
        of_unit = draws.by_unit(np.arange(len(draws.repeats)))
        members = {part: np.unique(of_unit[units]) for part, units in draws.members().items()}
        unvarying = [term.section.part for term in draws.without_data]
        unvarying += [part for part, each in members.items() if draws.repeats[each].sum() <= 1]
        if unvarying:
            what = "`data`" if unvarying[0] is None else f"Part {unvarying[0]!r}"
            raise ValueError(
                f"{what} has no rows to resample, or only one unit, so the bootstrap would leave "
                "out its uncertainty, as it would that of the count in an extended fit. Pass "
                "`simulate=` for a parametric one."
            )
        stratum = np.zeros(len(draws.repeats), int)
        for drawn in members.values():
            stratum *= 2
            stratum[drawn] |= 1
            stratum = np.unique(stratum, return_inverse=True)[1]
        stratum = stratum if draws.strata is None else draws.strata.of_draw
        self._strata = [np.flatnonzero(stratum == k) for k in range(stratum.max() + 1)]

    def __call__(self, replicate: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, replicate])
        draws = self._draws
        counts = np.empty(len(draws.repeats))
        for number, stratum in reversed(list(enumerate(self._strata))):
            repeats = draws.repeats[stratum]
            total = int(repeats.sum())
            if draws.strata is None:
                counts[stratum] = _multiplicities(repeats, total, rng)
            else:
                drawn = _multiplicities(repeats, total - 1, rng) * total / (total - 1)
                counts[stratum] = repeats + np.sqrt(draws.strata.unsampled[number]) * (
                    drawn - repeats
                )
        is_weighted = draws.sampling or draws.clusters is not None
        return draws.weights * draws.by_unit(counts) if is_weighted else counts


def _multiplicities(frequencies: Floats, count: int, rng: np.random.Generator) -> Indices:
    """How often each unit comes up in so many draws."""
    total = int(frequencies.sum())
    if total > _HEAVY * len(frequencies):
        return rng.multinomial(count, frequencies / total)
    # The very draws that the repeated rows would get.
    picks = rng.integers(max(total, 1), size=count)
    if (frequencies != 1).any():
        picks = np.cumsum(frequencies).searchsorted(picks, "right")
    return np.bincount(picks, minlength=len(frequencies))
