"""From a target to draws: by importance sampling if that will do, and otherwise by chains."""

from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, Mask, listing
from ...fitting import inner
from ...fitting.optima import Optima
from ...fitting.outcome import Outcome
from ...fitting.report import explanation
from ...fitting.search import Search
from ...fitting.solving import with_other_starts
from ...fitting.starts import feasible
from ...latent.marginal import Marginal
from ...latent.modes import Failure
from ...linalg.factor import LOG_ROOT_TWO_PI
from ...objective.core import Objective
from ...progress import Progress
from ...verdict.status import Status
from . import importance, tails
from .bridge import bridged
from .convergence import until_converged
from .hamiltonian import Hamiltonian
from .potential import Potential
from .target import Target

FEWEST_DRAWS = 4000  # that are taken, so that the diagnostics can be trusted
# On a CPU each chain costs its share, and R-hat asks the same of every one however many there are.
_CHAINS, _CHAINS_ON_A_DEVICE, _SHORTEST_CHAIN = 8, 64, 250
_STARTS = 13  # for a model that is cheap to fit; they nearly always find a mirror image of its mode
_RIVAL = 5.0  # in the loss, within which another optimum may hold a fair share of the posterior
_OUTSIDE = 0.1  # of the draws' range, which allows for an optimum on a limit
_MOST_EVIDENCE_ERROR = 0.2  # in its logarithm, beyond which that error is itself unreliable


class Sample(NamedTuple):
    theta: Floats  # by iteration, chain and entry
    message: str
    converged: bool = False
    log_total: float = np.nan
    copies: Indices | None = None  # of each, if they were resampled


def sample(
    target: Target, count: int, seed: int, with_total: bool, known: Optima | None, bar: Progress
) -> Sample:
    """At least so many draws, which must come near any good optima that are `known` or found."""
    outer = target.outer
    start = feasible(outer, target.start)
    outcome, optima = _searched(outer, start, seed)
    flaw = tails.from_the_search(target, outcome)
    if flaw is None:
        centre = start if outcome.verdict.status is Status.UNBOUNDED else outcome.run.x
        if isinstance(outer, Marginal) and isinstance(outer.integral.at(centre), Failure):
            raise ValueError(f"The posterior cannot be drawn. {explanation(outer, outcome)}")
        potential = Potential(target, centre)
        flaw = tails.from_the_tails(target, potential)
    layout = target.joint.program.layout
    if flaw is not None:
        return Sample(np.broadcast_to(np.nan, (count, 1, len(layout.fixed))), flaw)

    rng = np.random.default_rng(seed)
    found = _by_weights(potential, count, rng, bar)
    found = found or _by_chains(potential, count, rng, with_total, bar)
    mode = potential.on_the_users_scale(np.zeros((1, potential.size)))
    missed = _missed(found.theta, mode, known) | _missed(found.theta, mode, optima)
    if not missed.any():
        return found
    message = (
        f"The draws have missed another mode, which differs in {listing(layout.labelled(missed))}. "
        f"If it only swaps labels or a sign, rule it out with `constraints`. {found.message}"
    )
    return found._replace(converged=False, message=message)


def _searched(outer: Objective, start: Floats, seed: int) -> tuple[Outcome, Optima | None]:
    """The mode beside the fit's, even if another is higher: that may be a spike with no mass."""
    hopeless = inner.without_a_start(outer, start)
    if hopeless is not None:
        return hopeless, None
    search = Search(outer, start, outer.value(start), Progress(), seed)
    outcome = inner.explained(outer, search.by(None))
    is_cheap = outer.plan.thorough and not outer.facts.latent
    return outcome, with_other_starts(search, None, outcome, _STARTS)[1] if is_cheap else None


def _missed(theta: Floats, mode: Floats, optima: Optima | None) -> Mask:
    """The entries in which a rival of the optima that were drawn lies well outside the draws.

    The `mode` that they began from is no rival, though it may hold too little mass to be drawn.
    """
    if optima is None or not len(optima.losses):
        return np.zeros(theta.shape[-1], bool)
    least = theta.min(axis=(0, 1))
    most = theta.max(axis=(0, 1))
    margin = _OUTSIDE * (most - least)
    is_outside = (optima.thetas < least - margin) | (optima.thetas > most + margin)
    distances = np.nansum(np.abs(optima.thetas - mode) / (most - least), axis=1)
    is_outside[distances.argmin()] = False
    drawn = optima.losses[~is_outside.any(axis=1)].min()
    return np.asarray(is_outside[optima.losses < drawn + _RIVAL].any(axis=0))


def _by_weights(
    potential: Potential, count: int, rng: np.random.Generator, bar: Progress
) -> Sample | None:
    found = importance.resampled(potential, count, rng, bar)
    if found is None:
        return None
    theta = potential.on_the_users_scale(found.points)[:, None]
    message = f"Drawn by importance sampling, with {found.report}."
    return Sample(theta, message, True, found.log_total, found.copies)


def _by_chains(
    potential: Potential, count: int, rng: np.random.Generator, with_total: bool, bar: Progress
) -> Sample:
    joint = potential.target.joint
    width = _CHAINS if joint.team.on_cpu else _CHAINS_ON_A_DEVICE
    chains = Hamiltonian.around_the_mode(potential, width, rng)
    chains.warm_up(bar)
    run = until_converged(chains, max(-(-count // width), _SHORTEST_CHAIN), bar)
    found = Sample(run.theta, run.message(joint.program.layout.labels), run.has_converged)
    if with_total and run.has_converged:
        return found._replace(log_total=_log_total(chains, np.concatenate(run.w)))
    return found


def _log_total(chains: Hamiltonian, w: Floats) -> float:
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
