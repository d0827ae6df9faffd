"""The plain check of a marginal loss beside the limits of its variances, and in a chart.

The full diagnosis takes a hundred modes to confirm a limit. And in the free coordinates a strong
correlation makes a valley too narrow and curved for it to measure.
"""

from dataclasses import replace

import numpy as np

from ..common import Floats
from ..constraints import Exit
from ..latent.charts import Chart
from ..latent.marginal import Marginal
from ..objective import scaling
from ..objective.core import Objective
from ..solvers.loop import Run
from ..verdict.limits import FAR_FROM_A_LIMIT
from ..verdict.plain import plain_minimum
from ..verdict.status import Cause, Verdict
from .outcome import Outcome

# A change in the loss that counts as none beside a limit, where a density's terms often cancel; and
# so many times the rounding error that is known of, at which the solver has had to stop.
_LEVEL, _ROUNDINGS = 1e-5, 100
# Strides back, on a log scale, must each add so many times as much, until the rise is plain.
_STRIDE, _MOST_STRIDES, _GROWTH, _PLAIN_RISE = 2, 12, 3, 0.05
_STEEPEST = np.exp(2 * _STRIDE) / 2  # the rise over a stride, for each unit of slope in a deviation
_ATTEMPTS, _NEAR = 4, 0.3  # Newton's steps, from within so many standard errors
# In a covariance's factor, from which it is nearly singular; and in the loss, beyond diagnosing.
_MOST_CANCELLATION, _MOST_NOISE = 1e7, 1e-6
_DEEPER, _UNSPOILED = 3, 1e-8  # the way on to a point of rest, if the loss changes no more there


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
        if verdict.status.proper:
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
    chart = objective.chart(x)
    limits = [exit for exit in _suspects(objective, chart) if _is_reached(objective, chart, exit)]
    held = chart.vanishing([exit.coordinates[0] for exit in limits])
    if held is None or not (limits or chart.covariances):
        return None
    chart = replace(_at_rest(objective, chart, limits) if limits else chart, is_linear=True)
    x = chart.origin
    free = np.eye(len(x))[:, ~held]
    verdict = Verdict(x, objective.value(x), {}, 0.0, free)
    if limits:
        entries = np.concatenate([exit.entries for exit in limits])
        verdict = verdict.also(Cause.AT_LIMIT)._replace(held=entries, limits=tuple(limits))
    if held.all():
        return x, verdict
    rough = free.T @ objective.profiled(chart).hessian @ free
    basis, is_curved = scaling.whitening(rough, objective.epsilon)
    here = objective.charted(chart, free @ basis)

    def values(*points: Floats) -> Floats:
        return objective.values(*(chart.point(free @ (point - x[~held])) for point in points))  # type: ignore[arg-type]

    within = x[~held], here._replace(gradient=here.gradient[~held]), basis
    # The limits that are near have been tried, and the probes allow for rounding beside them.
    logarithmic = np.zeros(len(basis), bool)
    how = objective.count, objective.epsilon, allowed
    noise = objective.noise(x) + _LEVEL * bool(limits)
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


def _suspects(objective: Marginal, chart: Chart) -> list[Exit]:
    """Those that the curvature at the present mode does not rule out."""
    exits = [exit for exit in objective.exits if exit.finite and len(exit.coordinates) == 1]
    curvatures = np.abs(objective.profiled(chart).hessian.diagonal())
    return [exit for exit in exits if curvatures[exit.coordinates[0]] < FAR_FROM_A_LIMIT]


def _is_reached(objective: Marginal, chart: Chart, exit: Exit) -> bool:
    """Whether the loss is level here, and rises ever faster on the way back."""
    ray = exit.ray(objective.size)
    bottom = objective.gradient(chart.origin)
    margin = _LEVEL + _ROUNDINGS * objective.noise(chart.origin)
    if not abs(bottom.gradient @ chart.axes @ ray) < margin < _PLAIN_RISE:
        return False
    before = 0.0
    for k in range(1, _MOST_STRIDES + 1):
        rise = objective.value(chart.point(-k * _STRIDE * ray)) - bottom.value
        if not rise > _GROWTH * (before - margin) - margin:
            return False
        if k == 1 and rise > _STEEPEST * margin:  # as it does from a minimum that is well inside
            return False
        if rise > _PLAIN_RISE + margin:
            return True
        before = rise
    return False


def _at_rest(objective: Marginal, chart: Chart, limits: list[Exit]) -> Chart:
    x = chart.origin
    deeper = chart.point(_DEEPER * np.sum([exit.ray(len(x)) for exit in limits], axis=0))
    change = abs(objective.value(x) - objective.value(deeper)) + objective.noise(deeper)
    return objective.chart(deeper) if change < _UNSPOILED else chart
