"""The quick check for a ridge of equal optima, where each Hessian costs many gradients.

The full diagnosis takes dozens of Hessians to be sure that a curvature is nil. Here the loss is
followed a long way along each suspect direction instead, while the others are kept at their best.
"""

import numpy as np

from ..common import Floats
from ..curvature.undetermined import INEXACT, Undetermined
from ..objective import rounding
from ..objective.faces import Smooth
from ..objective.queries import HostEvaluation
from .plain import NEGLIGIBLE, away_from_limits
from .status import Cause, Verdict

_SUSPECT = 1e-5  # an eigenvalue, where the diagonal is all ones. Beside a curved ridge none is 0
# A move is so many standard errors with the others held, which shows a curvature of 1e-18; but no
# more than this on a log scale, where ridges bend.
_LONG, _LONG_ON_A_LOG = 1e6, 0.25
_UNSEEN = 1e-4  # of a coordinate with no curvature at all, which stands for its standard error
_CHORD_STEPS = 12


def plain_ridge(
    objective: Smooth, x: Floats, here: HostEvaluation, allowed: float
) -> Verdict | None:
    """None unless some directions are level, and `x` is a minimum in all the others."""
    diagonal = here.hessian.diagonal()
    is_regular = np.isfinite(here.hessian).all() and (diagonal >= 0).all()
    if not (is_regular and away_from_limits(objective.logarithmic, np.sqrt(diagonal))):
        return None
    unit = np.where(diagonal > 0, diagonal, (_UNSEEN * (1 + np.abs(x))) ** -2) ** -0.5
    curvature, axes = np.linalg.eigh(here.hessian * unit * unit[:, None])
    is_level = np.abs(curvature) < _SUSPECT
    if not is_level.any() or curvature[0] < -_SUSPECT:
        return None
    factor = unit[:, None] * axes[:, ~is_level] / np.sqrt(curvature[~is_level])
    distance = float(np.linalg.norm(here.gradient @ factor))
    margin = float(rounding.margin(here.magnitude, objective.epsilon))
    if not distance <= max(allowed, NEGLIGIBLE):
        return None
    level = unit[:, None] * axes[:, is_level]
    bottom = here.value - distance**2 / 2
    for direction in level.T:
        longest = np.abs(direction[objective.logarithmic]).max(initial=0)
        # What is only error in a straight direction must not shorten the move.
        is_bent = (np.abs(direction / unit)[objective.logarithmic] > INEXACT).any()
        move = direction * (_LONG_ON_A_LOG / longest if is_bent else _LONG)
        if not all(
            _sinks_to(objective, x + side, factor, bottom, margin) for side in (move, -move)
        ):
            return None
    undetermined = Undetermined.of(level, unit, INEXACT)
    findings = {Cause.FLAT: undetermined.cleaned}
    return Verdict(
        x, here.value, findings, distance, factor, undetermined=undetermined, margin=margin
    )


def _sinks_to(objective: Smooth, x: Floats, factor: Floats, bottom: float, margin: float) -> bool:
    """Whether the least loss in these directions is that, by Newton's steps with one Hessian."""
    left = np.inf
    for _ in range(_CHORD_STEPS):
        here = objective.gradient(x)
        slope = here.gradient @ factor
        if not slope @ slope < left:
            return False
        left = float(slope @ slope)
        if left < margin:
            return bool(abs(here.value - bottom) < 2 * margin)
        x = x - factor @ slope
    return False
