"""The one entry to the verdict."""

import numpy as np

from ..common import Floats
from ..objective.active_set import Smooth
from ..objective.queries import HostEvaluation
from . import dense, matrix_free
from .plain import plain_minimum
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

    `here` spares evaluating the Hessian again, if it is at hand in some `basis`. `allowed` widens
    the distance, in standard errors, that counts as negligible. Unless `thorough`, a point that is
    plainly short of an optimum is not looked into further.
    """
    if not objective.size:
        return Verdict(Cause.MINIMUM, x, objective.value(x), 0.0, np.empty((0, 0)))
    if objective.size > objective.plan.dense_limit:
        return matrix_free.diagnose(objective, x, start, allowed)
    if here is None:
        here, basis = objective.hessian(x), None
    plain = plain_minimum(
        objective.values,
        x,
        here,
        basis,
        objective.constrained,
        objective.count,
        objective.epsilon,
        allowed,
    )
    found = x, here.value, float(plain.distance), np.asarray(plain.factor)
    if plain.confirmed:
        return Verdict(Cause.MINIMUM, *found, margin=float(plain.margin))
    if not thorough and plain.conditioned and plain.distance > max(allowed, _PLAINLY_SHORT):
        return Verdict(Cause.SHORT, *found)
    return dense.diagnose(objective, x, start, allowed)
