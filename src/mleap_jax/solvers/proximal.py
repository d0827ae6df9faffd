"""Newton's step under an L1 prior: a small LASSO on a working set of coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Floats, Indices
from ..linalg.threads import threads_for
from ..objective import rounding
from ..objective.active_set import l1_of
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import damped, lasso, loop, newton
from .working_set import ranked

_SETTLED = 1e3  # times the rounding error in a squared gradient
# In units of rounding: what is always added to the diagonal, and the least that mends a matrix.
_JITTER, _MENDING, _MENDING_FACTOR = 100, 1e3, 4


def solve(objective: Objective, x: Floats, steps: int, progress: Progress) -> loop.Run:
    settings = newton.Settings(np.full(len(x), np.inf), objective.epsilon)
    last, run = damped.solve(objective.value, _Proximal(objective, x), steps, progress, settings)
    if "working_set" not in vars(last):
        return run
    index, hessian = last.working_set
    return run._replace(evaluation=last.here._replace(hessian=hessian), basis=index)


@dataclass(eq=False)
class _Proximal:
    objective: Objective
    x: Floats

    @cached_property
    def here(self) -> HostEvaluation:
        return self.objective.gradient(self.x)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.here.value + self.here.gradient.sum()))

    def at(self, x: Floats) -> "_Proximal":
        return _Proximal(self.objective, x)

    @cached_property
    def working_set(self) -> tuple[Indices, Floats]:
        """Its coordinates, and the Hessian among them."""
        l1 = l1_of(self.here)
        index, likely = ranked((self.x != 0) | (l1 == 0), (np.abs(self.here.gradient) - l1) / l1)
        return index, self.objective.submatrix(self.x, index, likely)

    def step(self, damping: float) -> damped.Step | None:
        index, hessian = self.working_set
        epsilon = self.objective.epsilon
        if not np.isfinite(hessian).all():
            return None
        with threads_for(len(index)):
            step = _proposal(self.objective, self.x, self.here, index, hessian, damping)
        resolution = rounding.resolution(self.x[index], np.sqrt(np.abs(np.diag(hessian))), epsilon)
        resolution = min(resolution, rounding.COARSEST_RESOLUTION)
        if step.gain <= max(_SETTLED * epsilon**2 * self.here.magnitude, resolution**2):
            return None
        return step._replace(resolution=resolution)


def _proposal(
    objective: Objective,
    x: Floats,
    here: HostEvaluation,
    index: Indices,
    hessian: Floats,
    damping: float,
) -> damped.Step:
    """To the minimum of the quadratic model, with as much damping as makes that convex."""
    if not len(index):
        return damped.Step(x, 0.0, damping)
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > newton.LEAST_SCALE, scale, 1.0)
    start = x[index] * scale
    matrix = hessian / scale
    matrix /= scale[:, None]
    model = lasso.Lasso(matrix, here.gradient[index] / scale, l1_of(here)[index] / scale, start)
    diagonal = matrix.diagonal().copy()
    while True:
        np.fill_diagonal(matrix, diagonal + (damping + _JITTER * objective.epsilon))
        move = lasso.minimum(model)
        reach = loop.reach(objective.logarithmic[index]) * scale
        if move is not None and not (np.abs(move) > reach).any():
            break
        damping = max(_MENDING_FACTOR * damping, _MENDING * objective.epsilon)
    np.fill_diagonal(matrix, diagonal)
    candidate = x.copy()
    candidate[index] = np.where(start + move == 0, 0.0, x[index] + move / scale)
    return damped.Step(candidate, -model.change(move), damping)
