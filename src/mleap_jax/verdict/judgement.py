"""The one entry to the verdict."""

import numpy as np

from ..common import Floats
from ..curvature.dense import Dense
from ..curvature.forms import curvature_at, is_dense
from ..objective.faces import Smooth
from ..objective.queries import HostEvaluation
from .diagnosis import diagnose
from .plain import plain_minimum
from .ridges import plain_ridge
from .status import Cause, Verdict

_PLAINLY_SHORT = 0.01  # standard errors; rounding never leaves a solver so far off


def judge(
    objective: Smooth,
    x: Floats,
    start: Floats,
    here: HostEvaluation | None = None,
    basis: Floats | None = None,
    allowed: float = 0.0,
    thorough: bool = True,
) -> Verdict:
    """What kind of point `x` is, for a solver that came from `start`.

    `here` spares evaluating a dense Hessian again, and may be in some `basis`. `allowed`
    widens the distance, in standard errors, that counts as negligible. Unless `thorough`, a point
    that is plainly short of an optimum is not looked into further.
    """
    if not objective.size:
        return Verdict(x, objective.value(x), {}, 0.0, np.empty((0, 0)))
    if not is_dense(objective):
        return diagnose(objective, x, start, curvature_at(objective, x), allowed)
    if here is None:
        here = objective.hessian(x)
        basis = None
    plain = plain_minimum(
        objective.values,
        x,
        here,
        basis,
        objective.logarithmic,
        objective.count,
        objective.epsilon,
        allowed,
    )
    distance = float(plain.distance)
    factor = np.asarray(plain.factor)
    verdict = Verdict(x, here.value, {}, distance, factor, margin=float(plain.margin))
    if plain.confirmed:
        return verdict
    if objective.by_differences and basis is None:
        ridge = plain_ridge(objective, x, here, allowed)
        if ridge is not None:
            return ridge
    if not thorough and plain.conditioned and distance > max(allowed, _PLAINLY_SHORT):
        return verdict.also(Cause.SHORT)
    here = here if basis is None else objective.hessian(x)
    return diagnose(objective, x, start, Dense(here, objective.epsilon), allowed)
