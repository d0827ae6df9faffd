"""Pareto-smoothed importance sampling: Vehtari, Simpson, Gelman, Yao and Gabry (2024)."""

from typing import NamedTuple

import numpy as np
import scipy

from ...common import Floats, Indices
from ...progress import Progress
from .potential import Potential

_BATCH = 512  # proposals, of which the first show whether to go on
_LEAST_EFFICIENCY = 0.3  # effective draws for each proposal; with fewer, chains cost no more
_HEAVIEST = 0.5  # Pareto's k of the weights, beyond which they have no variance
_LEAST_DEGREES = 4  # of freedom in the t, with one more for each dimension so that few are wasted


class Resampled(NamedTuple):
    points: Floats  # in a random order
    copies: Indices  # of each, among them all
    pareto_k: float
    log_total: float


def resampled(
    potential: Potential, draws: int, rng: np.random.Generator, bar: Progress
) -> Resampled | None:
    """From a Student's t around the mode; None if its weights cannot be trusted."""
    size = potential.size
    degrees = _LEAST_DEGREES + size
    log_peak = scipy.special.gammaln([(degrees + size) / 2, degrees / 2]) @ [1, -1]
    log_peak -= size / 2 * np.log(degrees * np.pi)
    batches = []
    log_weights = np.empty(0)
    effective = 0.0
    while effective < draws:
        w = rng.standard_normal((_BATCH, size)) / np.sqrt(
            rng.chisquare(degrees, (_BATCH, 1)) / degrees
        )
        log_proposal = log_peak - (degrees + size) / 2 * np.log1p(np.vecdot(w, w) / degrees)
        batches.append(w)
        log_weights = np.append(log_weights, -potential.values(w) - log_proposal)
        gained = 1 / np.sum(scipy.special.softmax(log_weights) ** 2) - effective
        effective += gained
        if not effective > _LEAST_EFFICIENCY * len(log_weights):
            return None
        bar.advance(max(int(gained), 0))

    from arviz_stats.base import array_stats  # slow to import

    (possible,) = np.nonzero(log_weights > -np.inf)
    smoothed, pareto_k = array_stats.psislw(-log_weights[possible])  # which takes their negatives
    if not pareto_k < _HEAVIEST:
        return None
    # Systematic resampling, which repeats the fewest.
    shares = np.cumsum(scipy.special.softmax(smoothed))
    chosen = possible.take(
        shares.searchsorted((np.arange(draws) + rng.random()) / draws), mode="clip"
    )
    chosen = rng.permutation(chosen)
    log_total = scipy.special.logsumexp(log_weights)
    log_total -= np.log(len(log_weights))
    return Resampled(
        np.vstack(batches)[chosen], np.bincount(chosen)[chosen], float(pareto_k), float(log_total)
    )
