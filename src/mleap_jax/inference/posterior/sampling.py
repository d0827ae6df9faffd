"""From a target to draws: by importance sampling if that will do, and otherwise by chains."""

from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices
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
from .convergence import until_converged
from .hamiltonian import Hamiltonian
from .potential import Potential
from .target import Target

FEWEST_DRAWS = 4000  # that are taken, so that the diagnostics can be trusted
# On a CPU each chain costs its share, and R-hat asks the same of every one however many there are.
_CHAINS, _CHAINS_ON_A_DEVICE, _SHORTEST_CHAIN = 8, 64, 250
_MOST_EVIDENCE_ERROR = 0.2  # in its logarithm, beyond which that error is itself unreliable


class Sample(NamedTuple):
    theta: Floats  # by iteration, chain and entry
    message: str
    converged: bool = False
    log_total: float = np.nan
    copies: Indices | None = None  # of each, if they were resampled


def sample(target: Target, count: int, seed: int, with_total: bool, bar: Progress) -> Sample:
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
        return Sample(nothing, flaw)

    rng = np.random.default_rng(seed)
    found = importance.resampled(potential, count, rng, bar)
    if found is None:
        return _by_chains(potential, count, rng, with_total, bar)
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
