"""From a target to draws: by importance sampling if that will do, and otherwise by chains."""

from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, listing
from ...fitting import inner
from ...fitting.report import explanation
from ...fitting.search import Search
from ...fitting.starts import feasible
from ...latent.marginal import Marginal
from ...latent.modes import Failure
from ...linalg.factor import LOG_ROOT_TWO_PI
from ...progress import Progress
from ...verdict.status import Status
from . import importance, tails
from .bridge import bridged
from .hamiltonian import Chains
from .potential import Potential
from .target import Target

FEWEST_DRAWS = 4000  # that are taken, so that the diagnostics can be trusted
_CHAINS, _CHAINS_ON_A_DEVICE, _SHORTEST_CHAIN = 8, 64, 250
_MOST_RHAT, _LEAST_ESS = 1.01, 400  # Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)
_MOST_DIVERGENT = 5e-3  # fewer come from a density that vanishes at an edge, and hide no mass
_DIAGNOSED = 32  # entries: those whose chains differ most, which a plain R-hat picks out
# A run that fails is followed by one that is twice as long, up to so many times and gradient calls.
_RUNS, _MOST_GRADIENTS = 5, 40_000
_MOST_EVIDENCE_ERROR = 0.2


class Draws(NamedTuple):
    theta: Floats  # by iteration, chain and entry
    message: str
    converged: bool = False
    log_total: float = np.nan
    copies: Indices | None = None  # of each, if they were resampled


def sample(target: Target, count: int, seed: int, with_total: bool, bar: Progress) -> Draws:
    """At least so many."""
    outer = target.outer
    start = feasible(outer, target.start)
    outcome = inner.without_a_start(outer, start)
    if outcome is None:
        search = Search(outer, start, outer.value(start), Progress())
        outcome = inner.explained(outer, search.by(None))
    flaw = tails.from_the_search(target, outcome)
    if flaw is None:
        centre = start if outcome.verdict.status is Status.UNBOUNDED else outcome.run.x
        if isinstance(outer, Marginal) and isinstance(outer.integral.at(centre), Failure):
            raise ValueError(f"The posterior cannot be drawn. {explanation(outer, outcome)}")
        potential = Potential(target, centre)
        flaw = tails.from_the_tails(target, potential)
    if flaw is not None:
        nothing = np.broadcast_to(np.nan, (count, 1, len(target.joint.program.layout.fixed)))
        return Draws(nothing, flaw)

    rng = np.random.default_rng(seed)
    found = importance.resampled(potential, count, rng, bar)
    if found is None:
        return _by_chains(target, potential, count, rng, with_total, bar)
    theta = _on_the_users_scale(target, potential, found.points)[:, None]
    message = f"Drawn by importance sampling, with {found.report}."
    return Draws(theta, message, True, found.log_total, found.copies)


def _on_the_users_scale(target: Target, potential: Potential, w: Floats) -> Floats:
    joint = target.joint
    theta = np.empty((len(w), len(joint.program.layout.fixed)))
    for start in range(0, len(w), _SHORTEST_CHAIN):
        some = slice(start, start + _SHORTEST_CHAIN)
        leaves = joint.program.constrained(joint.context, potential.points(w[some])[0])
        theta[some] = np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])
    return theta


def _by_chains(
    target: Target,
    potential: Potential,
    count: int,
    rng: np.random.Generator,
    with_total: bool,
    bar: Progress,
) -> Draws:
    width = _CHAINS if potential.on_cpu else _CHAINS_ON_A_DEVICE
    length = max(-(-count // width), _SHORTEST_CHAIN)
    chains = Chains.around_the_mode(potential, width, rng)
    chains.warm_up(bar)
    thinning = 1
    w, divergent = chains.draws(length, thinning, bar)
    for run in range(1, _RUNS + 1):
        theta = _on_the_users_scale(target, potential, w.reshape(length * width, -1))
        theta = theta.reshape(length, width, -1)
        fault, report = _diagnosis(theta, divergent, target.joint.program.layout.labels)
        if not fault or run == _RUNS or chains.gradients > _MOST_GRADIENTS:
            break
        if divergent > _MOST_DIVERGENT:
            chains.step /= 2
            w, divergent = chains.draws(length, thinning, bar)
            continue
        chains.duration *= 1.4
        more, divergent = chains.draws(length, thinning, bar)
        w = np.concatenate([w[1::2], more[length % 2 == 0 :: 2]])
        thinning *= 2
    message = (
        f"{fault or ''} Drawn by Hamiltonian Monte Carlo on {width} chains, with {report}.".strip()
    )
    log_total = (
        _log_total(chains, w.reshape(length * width, -1)) if with_total and not fault else np.nan
    )
    return Draws(theta, message, not fault, log_total)


def _diagnosis(theta: Floats, divergent: float, labels: tuple[str, ...]) -> tuple[str | None, str]:
    """What is wrong with the chains, if anything, and their figures."""
    from arviz_stats.base import array_stats  # slow to import

    (moving,) = np.nonzero(np.ptp(theta, axis=(0, 1)) > 0)
    scores = [_disagreement(theta[..., k]) for k in moving.tolist()]
    worst = moving[np.argsort(scores)[::-1][:_DIAGNOSED]]
    chains = theta[..., worst].T
    rhat = np.nan_to_num(array_stats.rhat(chains), nan=np.inf)
    ess = np.fmin(
        array_stats.ess(chains), array_stats.ess(chains, method="tail", prob=(0.05, 0.95))
    )
    report = f"R-hat at most {rhat.max():.3f} and at least {ess.min():,.0f} effective draws"
    unmixed = worst[(rhat > _MOST_RHAT) | ~(ess >= _LEAST_ESS)]
    faults = []
    if len(unmixed):
        faults.append(
            f"The chains have not mixed in {listing([labels[k] for k in np.sort(unmixed)])}, as "
            "happens with several modes, a long curved ridge or a very heavy tail."
        )
    if divergent > _MOST_DIVERGENT:
        faults.append(
            f"{divergent:.1%} of the trajectories diverged, so the posterior has a narrow part "
            "that the draws may miss. If it is a funnel, put the effects' density in `log_prior`."
        )
    advice = " More informative priors usually help." * bool(faults)
    return " ".join(faults) + advice or None, report


def _disagreement(draws: Floats) -> float:
    """Between half-chains, in their shares of draws below the median and in the tails."""
    halves = np.hstack(np.split(draws[len(draws) % 2 :], 2))
    low, middle, high = np.quantile(halves, [0.25, 0.5, 0.75])
    return max(
        (halves < middle).mean(axis=0).var(), ((halves < low) | (halves > high)).mean(axis=0).var()
    )


def _log_total(chains: Chains, w: Floats) -> float:
    """By a bridge to the Normal that the warm-up has fitted; NaN if the two hardly overlap."""
    metric = chains.metric

    def log_ratios(w: Floats, v: Floats) -> Floats:
        constant = metric.log_volume + v.shape[1] * LOG_ROOT_TWO_PI
        return np.vecdot(v, v) / 2 + constant - chains.potential.values(w)

    w = w[:FEWEST_DRAWS]
    v = chains.rng.standard_normal(w.shape)
    at_proposals = log_ratios(metric.mean + metric.coloured(v), v)
    log_total, error = bridged(log_ratios(w, metric.whitened(w)), at_proposals)
    return log_total if error < _MOST_EVIDENCE_ERROR else np.nan
