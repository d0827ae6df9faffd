"""Chains that are run until their diagnostics pass, and the cause if they never do."""

from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, listing
from ...progress import Progress
from .hamiltonian import Hamiltonian

_MOST_RHAT, _LEAST_ESS = 1.01, 400  # Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)
_MOST_DIVERGENT = 5e-3  # so few come from a density that vanishes at an edge, and hide no mass
_DIAGNOSED = 32  # entries, of those whose chains differ most; ArviZ takes milliseconds for each
_EXTENSIONS, _MOST_GRADIENTS = 4, 40_000  # the times that a run is doubled, and the calls in all
_LENGTHENING = 1.4  # of the trajectories, each time


class ChainRun(NamedTuple):
    """Arrays are by iteration and chain."""

    w: Floats
    theta: Floats
    divergent: float  # the share of trajectories
    rhat: float  # the largest
    ess: float  # the least
    unmixed: Indices

    @property
    def has_converged(self) -> bool:
        return not len(self.unmixed) and self.divergent <= _MOST_DIVERGENT

    def message(self, labels: tuple[str, ...]) -> str:
        sentences = []
        if len(self.unmixed):
            sentences.append(
                f"The chains have not mixed in {listing([labels[k] for k in self.unmixed])}, as "
                "happens with several modes, a long curved ridge or a very heavy tail."
            )
        if self.divergent > _MOST_DIVERGENT:
            sentences.append(
                f"{self.divergent:.1%} of the trajectories diverged, so the draws may miss a "
                "narrow part. If that is a funnel, put the effects' density in `log_prior`."
            )
        if sentences:
            sentences.append("More informative priors usually help.")
        sentences.append(
            f"Drawn by Hamiltonian Monte Carlo on {self.w.shape[1]} chains, with R-hat at most "
            f"{self.rhat:.3f} and at least {self.ess:,.0f} effective draws."
        )
        return " ".join(sentences)


def until_converged(chains: Hamiltonian, length: int, bar: Progress) -> ChainRun:
    """Divergences call for shorter steps, and poor mixing for a run twice as long and thinned."""
    thinning = 1
    run = _diagnosed(chains, *chains.draws(length, thinning, bar))
    for _ in range(_EXTENSIONS):
        if run.has_converged or chains.gradients > _MOST_GRADIENTS:
            break
        if run.divergent > _MOST_DIVERGENT:
            chains.step /= 2
            w, divergent = chains.draws(length, thinning, bar)
        else:
            chains.duration *= _LENGTHENING
            more, divergent = chains.draws(length, thinning, bar)
            w = np.concatenate([run.w, more])[1::2]
            thinning *= 2
        run = _diagnosed(chains, w, divergent)
    return run


def _diagnosed(chains: Hamiltonian, w: Floats, divergent: float) -> ChainRun:
    from arviz_stats.base import array_stats  # slow to import

    theta = chains.potential.on_the_users_scale(np.concatenate(w)).reshape(*w.shape[:2], -1)
    (moving,) = np.nonzero(np.ptp(theta, axis=(0, 1)) > 0)
    disagreements = [_disagreement(theta[..., k]) for k in moving.tolist()]
    worst = np.sort(moving[np.argsort(disagreements)[-_DIAGNOSED:]])
    draws = theta[..., worst].T
    rhat = array_stats.rhat(draws)
    in_the_tails = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    ess = np.minimum(array_stats.ess(draws), in_the_tails)
    is_mixed = (rhat <= _MOST_RHAT) & (ess >= _LEAST_ESS)
    return ChainRun(w, theta, divergent, rhat.max(), ess.min(), worst[~is_mixed])


def _disagreement(draws: Floats) -> float:
    """Between half-chains, in their shares of draws below the median and beyond the quartiles."""
    halves = np.hstack(np.split(draws[len(draws) % 2 :], 2))
    low, middle, high = np.quantile(halves, [0.25, 0.5, 0.75])
    shares = np.mean([halves < middle, (halves < low) | (halves > high)], axis=1)
    return float(shares.var(axis=1).max())
