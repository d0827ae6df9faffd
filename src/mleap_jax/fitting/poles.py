"""A prior whose density is infinite at zero, as the horseshoe's is, and which so has no mode."""

import numpy as np

from ..common import Floats
from ..objective.core import Objective
from ..objective.generic import TINY, off_zero
from ..solvers.loop import Run, Stop
from ..verdict.status import Cause, Verdict
from .outcome import Outcome

_NEAR = 1e-3  # of the largest coordinate, or of 1; a solver that a pole draws in comes nearer
_STEEP = TINY**-0.75  # a slope just off zero, which only a pole has


def at_a_pole(objective: Objective, x: Floats, run: Run | None = None) -> Outcome | None:
    """The outcome at `x`, if some of its coordinates are on their way to one."""
    if objective.program.prior is None or not objective.size:
        return None
    prior = objective.with_l1_by_autodiff().penalties[0]
    is_near = (np.abs(x) <= _NEAR * np.abs(x).max(initial=1)) & ~objective.logarithmic
    there = np.where(is_near, 0, x)
    if not is_near.any() or prior.values([there])[0] != -np.inf:
        return None
    blamed = is_near & (np.abs(prior.gradient(off_zero(there)).gradient) > _STEEP)
    if not blamed.any():
        return None
    run = run or Run(x, np.array([objective.value(x)]), Stop.FINISHED)
    return Outcome(run, Verdict(x, objective.value(x), {Cause.POLE: blamed[:, None] * 1.0}))
