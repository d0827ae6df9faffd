"""Pareto-smoothed importance sampling: Vehtari, Simpson, Gelman, Yao and Gabry (2024)."""

import math
from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices
from ...progress import Progress
from .potential import Potential

_BATCH = 512  # proposals, of which the first show whether to go on
_LEAST_EFFICIENCY = 0.3  # effective draws for each proposal; with fewer, chains cost no more
_HEAVIEST = 0.5  # Pareto's k of the weights, beyond which they have no variance
# Times their mean. Thousands of weights within that have no tail to smooth, and importing the
# smoother would take longer than all the rest.
_BOUNDED = 3
_LEAST_DEGREES = 4  # of freedom in the t, with one more for each dimension so that few are wasted


class Resampled(NamedTuple):
    points: Floats  # in a random order
    copies: Indices  # of each, among them all
    log_total: float
    report: str


def resampled(
    potential: Potential, draws: int, rng: np.random.Generator, bar: Progress
) -> Resampled | None:
    """From a Student's t around the mode; None if its weights cannot be trusted."""
    batches = []
    log_weights = np.empty(0)
    effective = 0.0
    while effective < draws:
        w, log_proposal = _proposed(potential.size, rng)
        batches.append(w)
        log_weights = np.append(log_weights, -potential.values(w) - log_proposal)
        weights = np.exp(log_weights - log_weights.max())
        before = effective
        effective = weights.sum() ** 2 / (weights @ weights)
        if not effective > _LEAST_EFFICIENCY * len(weights):
            return None
        bar.advance(max(int(effective - before), 0))

    log_total = float(log_weights.max() + np.log(weights.mean()))
    report = f"no weight above {1 / weights.mean():.1f} times their mean"
    if weights.mean() < 1 / _BOUNDED:
        weights, pareto_k = _smoothed(log_weights)
        report = f"Pareto's k at {pareto_k:.2f}"
        if not pareto_k < _HEAVIEST:
            return None
    # Systematic resampling, which repeats the fewest.
    totals = np.cumsum(weights)
    chosen = rng.permutation(
        totals.searchsorted((np.arange(draws) + rng.random()) / draws * totals[-1])
    )
    return Resampled(np.vstack(batches)[chosen], np.bincount(chosen)[chosen], log_total, report)


def _proposed(size: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A batch, and its log-densities."""
    degrees = _LEAST_DEGREES + size
    power = (degrees + size) / 2
    w = rng.standard_normal((_BATCH, size)) / np.sqrt(rng.chisquare(degrees, (_BATCH, 1)) / degrees)
    log_peak = (
        math.lgamma(power) - math.lgamma(degrees / 2) - size / 2 * math.log(degrees * math.pi)
    )
    return w, log_peak - power * np.log1p(np.vecdot(w, w) / degrees)


def _smoothed(log_weights: Floats) -> tuple[Floats, float]:
    from arviz_stats.base import array_stats  # slow to import

    is_possible = log_weights > -np.inf
    smoothed, pareto_k = array_stats.psislw(-log_weights[is_possible])  # it takes their negatives
    weights = np.zeros(len(log_weights))
    weights[is_possible] = np.exp(smoothed)
    return weights, float(pareto_k)
