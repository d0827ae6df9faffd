"""The plain check of a marginal loss beside the limits of its variances, and in a chart.

The full diagnosis takes a hundred modes to confirm a limit. And in the free coordinates a strong
correlation makes a valley too narrow and curved for it to measure.
"""

from dataclasses import replace

import numpy as np

from ..common import Floats
from ..curvature.undetermined import Undetermined
from ..latent.charts import Chart
from ..latent.marginal import Marginal
from ..latent.resting import LEVEL, rest_near
from ..objective import scaling
from ..objective.core import Objective
from ..solvers.loop import Run
from ..verdict.plain import plain_minimum
from ..verdict.status import Cause, Verdict
from .outcome import Outcome

_ATTEMPTS, _NEAR = 4, 0.3  # Newton's steps, from within so many standard errors
# In a covariance's factor, from which it is nearly singular; and in the loss, beyond diagnosing.
_MOST_CANCELLATION, _MOST_NOISE = 1e7, 1e-6


def charted_minimum(objective: Objective, run: Run, allowed: float) -> Outcome | None:
    """With a last Newton step. None if that shows no plain minimum, or if neither is called for."""
    if not isinstance(objective, Marginal):
        return None
    x = run.x
    for _ in range(_ATTEMPTS):  # rounding may have stopped L-BFGS short
        found = _checked(objective, x, allowed)
        if found is None:
            break
        x, verdict = found
        if verdict.cause is not Cause.SHORT:
            return Outcome(run._replace(x=x), verdict)
    return _rounded(objective, run) if objective.noise(run.x) > _MOST_NOISE else None


def doubted(objective: Objective, outcome: Outcome) -> Outcome:
    """The full diagnosis takes the valley of a nearly singular covariance for a way to infinity."""
    if not isinstance(objective, Marginal) or outcome.verdict.cause is not Cause.ESCAPES:
        return outcome
    rounded = _rounded(objective, outcome.run)
    directions = outcome.verdict.findings[Cause.ESCAPES]
    if rounded is None or directions is None:
        return outcome
    escaping = objective.program.layout.entries_of(np.asarray(directions.any(axis=1)))
    return rounded if escaping[rounded.verdict.held].any() else outcome


def _rounded(objective: Marginal, run: Run) -> Outcome | None:
    singular = Chart.at(run.x, objective.program.layout).nearly_singular(_MOST_CANCELLATION)
    verdict = Verdict(run.x, run.history[-1], {Cause.ROUNDED: None}, held=singular)
    return Outcome(run, verdict) if len(singular) else None


def _checked(objective: Marginal, x: Floats, allowed: float) -> tuple[Floats, Verdict] | None:
    """Where Newton's step leads, and the verdict on `x`, if that is a minimum or near one."""
    rest = rest_near(objective, x)
    if rest is None or not (rest.limits or rest.chart.covariances):
        return None
    _, limits, vanished, idle = rest
    chart = replace(rest.chart, is_linear=True)
    x = chart.origin
    held = vanished | idle
    free = np.eye(len(x))[:, ~held]
    verdict = Verdict(x, objective.value(x), {}, 0.0, free)
    if limits:
        entries = np.concatenate([exit.entries for exit in limits])
        verdict = verdict.also(Cause.AT_LIMIT)._replace(held=entries, limits=tuple(limits))
    if idle.any():
        flat = Undetermined.of(np.eye(len(x))[:, idle], np.ones(len(x)), objective.epsilon)
        verdict = verdict.also(Cause.FLAT, flat.cleaned)._replace(undetermined=flat)
    if held.all():
        return x, verdict
    rough = free.T @ objective.profiled(chart).hessian @ free
    basis, is_curved = scaling.whitening(rough, objective.epsilon)
    here = objective.charted(chart, free @ basis)

    def values(*points: Floats) -> Floats:
        first, second = (chart.point(free @ (point - x[~held])) for point in points)
        return objective.values(first, second)

    within = x[~held], here._replace(gradient=here.gradient[~held]), basis
    # The limits that are near have been tried, and the probes allow for rounding beside them.
    logarithmic = np.zeros(len(basis), bool)
    how = objective.count, objective.epsilon, allowed
    noise = objective.noise(x) + LEVEL * bool(limits)
    plain = plain_minimum(values, *within, logarithmic, *how, noise=noise)
    is_short = plain.conditioned and allowed < plain.distance < _NEAR
    if not (is_curved.all() and (plain.confirmed or is_short)):
        return None
    root = free @ np.asarray(plain.factor)
    step = -root @ (here.gradient @ root)
    factor = chart.frame(step) @ root * ~held[:, None]
    verdict = verdict._replace(
        distance=float(plain.distance), factor=factor, margin=float(plain.margin)
    )
    return chart.point(step), verdict if plain.confirmed else verdict.also(Cause.SHORT)
