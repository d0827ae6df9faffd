"""The bootstrap, as many fits that differ only in their weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    Mask,
    PyTree,
    TooLargeError,
    check_level,
    full_precision,
    whole_number,
)
from ..data import warn_of_unaligned
from ..fitting.many import Fits, collect, solve_many, tally
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import problem_behind, solve
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..objective.stacks import Resamples
from ..progress import Progress
from ..verdict.status import Status
from .guards import cluster_codes, independent_terms, inestimable, require_estimates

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
            return jax.tree.map(lambda leaf: leaf[0] * np.nan, self.params)
        return jax.tree.map(lambda leaf: statistic(leaf[self.converged]), self.params)

    def __repr__(self) -> str:
        return f"<Bootstrap: {len(self.converged):,} replicates, {self.failed:,} failed>"


def bootstrap(
    fit: Fit,
    replicates: int = 1000,
    seed: int = 0,
    clusters: ArrayLike | None = None,
    *,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit to resamples of the rows, or of whole clusters.

    With latent variables their independent groups are resampled, and their own entries are NaN.
    """
    require_estimates(fit, "bootstrap")
    replicates, seed = whole_number("replicates", replicates, 2), whole_number("seed", seed, 0)
    if replicates * (len(fit.names) + _BOOKKEEPING) > _MOST_NUMBERS:
        raise TooLargeError(
            f"{replicates:,} replicates of {len(fit.names):,} parameters would not fit in memory. "
            "A few thousand are enough for an interval; for a large model use ml.sandwich."
        )
    warn_of_unaligned(fit.data, clusters=clusters)
    if fit.model.joint and fit.model.latent is None:
        raise ValueError("The bootstrap needs independent rows, which a joint model lacks.")
    with full_precision():
        problem = problem_behind(fit, interior=True)
        if problem.objective.lockstep:
            raise ValueError("The bootstrap runs within one process.")
        refit = _by_rows if fit.model.latent is None else _by_groups
        fits = refit(problem, replicates, seed, clusters, progress)
    result, lost, layout = (
        Bootstrap(fits.params, fits.converged),
        inestimable(fit),
        fit._solution.layout,
    )
    if (blank := lost | layout.latent).any():
        theta, stderr = (
            np.hstack([leaf.reshape(replicates, -1) for leaf in jax.tree.leaves(tree)])
            for tree in (fits.params, fits.stderr)
        )
        # A replicate counts if it determines all that the fit does.
        settled = np.isfinite(stderr[:, ~blank]).all(axis=1) & (fits.status != Status.NOT_CONVERGED)
        counted = settled if lost.any() else fits.converged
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


def _multiplicities(count: int, seed: int, replicate: int) -> Indices:
    """How often each of `count` units is drawn."""
    draws = np.random.default_rng([seed, replicate]).integers(count, size=count)
    return np.bincount(draws, minlength=count)


def _by_rows(
    problem: Problem, replicates: int, seed: int, clusters: ArrayLike | None, progress: bool | None
) -> Fits:
    objective, table = problem.objective, problem.objective.rows.table
    weights = np.ones(table.rows) if table.weights is None else table.weights
    if clusters is not None:
        codes, count = cluster_codes(clusters, table, table.rows)
    elif (weights % 1).any():
        raise ValueError(
            "The bootstrap resamples repeated rows, so `weights` must be whole numbers."
        )
    ends = np.cumsum(weights)

    def draw(replicate: int) -> np.ndarray:
        if clusters is not None:
            return weights * _multiplicities(count, seed, replicate)[codes]
        rng = np.random.default_rng([seed, replicate])
        if ends[-1] > _HEAVY * len(ends):
            return rng.multinomial(int(ends[-1]), weights / ends[-1])
        # The very draws that the repeated rows would get.
        picks = rng.integers(int(ends[-1]), size=int(ends[-1]))
        return np.bincount(
            picks if table.weights is None else ends.searchsorted(picks, "right"),
            minlength=len(ends),
        )

    packing = Resamples(draw, replicates, objective)
    return solve_many(problem, packing, objective.rows.team, progress)


def _by_groups(
    problem: Problem, replicates: int, seed: int, clusters: ArrayLike | None, progress: bool | None
) -> Fits:
    """A group drawn twice has two sets of latent variables, which row weights could not give it."""
    assert isinstance(problem.objective, Marginal)
    units = Units(problem.objective, problem.start, "bootstrap")
    codes: Indices = np.arange(count := units.count)
    if clusters is not None:
        table = problem.objective.rows.table
        codes, count = cluster_codes(clusters, table, independent_terms(problem, "bootstrap"))
        codes = units.clustered(codes)

    def refit(replicate: int) -> Fit:
        objective = units.resampled(_multiplicities(count, seed, replicate)[codes] * 1.0)
        return solve(replace(problem, objective=objective), None, Progress())

    return collect(problem, replicates, refit, progress)
