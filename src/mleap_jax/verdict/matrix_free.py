"""The verdict from Hessian-vector products, for too many parameters to form a Hessian."""

from functools import partial

import numpy as np

from ..common import Floats
from ..objective import rounding, scaling
from ..objective.active_set import Smooth
from .dense import runaway
from .plain import PROBE_DISTANCES, PROBE_MARGINS, rises_as_predicted, tolerance
from .status import Cause, Verdict


def diagnose(objective: Smooth, x: Floats, start: Floats, allowed: float) -> Verdict:
    here = objective.gradient(x)
    if here.value < rounding.RUNAWAY:
        return runaway(x, start, here.value, here.gradient)
    verdict = partial(Verdict, x=x, value=here.value, matrix_free=True)
    if not np.isfinite(here.gradient).all():
        return verdict(Cause.EDGE)
    unit = scaling.units(objective, x)
    resolution = rounding.resolution(x, 1 / unit, objective.epsilon)
    negligible = max(
        allowed, tolerance(here.magnitude, objective.count, objective.epsilon, resolution)
    )
    # Adding εI keeps flat directions, which are not tested for, from stalling the solve.
    damping = objective.epsilon**0.6 / unit**2
    step = scaling.conjugate_gradients(
        lambda v: objective.product(x, v) + damping * v, -here.gradient, unit
    )
    if step is None:
        return verdict(
            Cause.SADDLE if np.linalg.norm(unit * here.gradient) < negligible else Cause.SHORT
        )
    distance = float(np.sqrt(abs(here.gradient @ step)))
    if distance > negligible:
        return verdict(Cause.SHORT, distance=distance)

    length = max(
        PROBE_DISTANCES * distance,
        np.sqrt(2 * PROBE_MARGINS * rounding.margin(here.magnitude, objective.epsilon, resolution)),
    )
    direction = (
        step / unit / (distance + 1e-300)
        + np.random.default_rng(0).normal(size=len(x)) / len(x) ** 0.5
    )
    direction *= unit / np.sqrt(unit * direction @ objective.product(x, unit * direction))
    values = objective.values(x + length * direction, x - length * direction)
    if not length or rises_as_predicted(values, here.value, here.gradient @ direction, length):
        return verdict(Cause.MINIMUM, distance=distance)
    # So near the end, only a parameter on its way to infinity or to a limit still takes real steps.
    moving = (np.abs(step) > 1e-3 * np.abs(x - start)) & (np.abs(step) > 1e-3 * np.abs(step).max())
    onward = objective.values(x + 3 * moving * step, x + 10 * moving * step)
    if not (onward <= here.value + length**2).all():
        return verdict(Cause.KINK, distance=distance)
    limits = [
        e
        for e in objective.exits
        if e.finite and (e.sign * (moving * step)[e.coordinates] > 0).all()
    ]
    for limit in limits:
        moving[limit.coordinates] = False
    if moving.any() or not limits:
        return verdict(Cause.ESCAPES, distance=distance, blamed=moving[:, None] * 1.0)
    return verdict(
        Cause.AT_LIMIT, distance=distance, held=np.concatenate([e.entries for e in limits])
    )
