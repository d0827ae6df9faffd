"""L-BFGS on a marginal loss, kept off the limits of its variances by a barrier that fades.

A variance that vanishes too early takes the slope in its correlations with it, and leaves them
with the wrong signs. On the central path of an interior-point method none goes before the rest.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices
from ..objective import rounding, scaling
from ..objective.queries import HostEvaluation
from ..progress import Progress
from ..solvers import lbfgs, loop
from .marginal import Marginal

# The barrier's weight. The first holds a variance about one standard error from zero.
_FIRST_WEIGHT, _LAST_WEIGHT = 1.0, 1e-9
_CENTRED, _FADING = 0.3, 0.03  # with less decrement than this share of the weight, it falls to this
_RANGE = 20  # from the start, on a log scale: the barrier pushes no further
_FIRST_STAGE = 10  # steps before the metric is first measured again, which costs less than a few
_ROUNDINGS = 3  # by which a loss must be lower, for it to be believed


class _Barrier(NamedTuple):
    """−log of the distance to each limit of the latent density's parameters."""

    coordinates: Indices
    signs: Floats
    edges: Floats

    @classmethod
    def of(cls, objective: Marginal, x: Floats) -> "_Barrier":
        used = objective.program.in_density
        exits = [e for e in objective.exits if len(e.coordinates) == 1 and used[e.entries[0]]]
        coordinates = np.array([exit.coordinates[0] for exit in exits if exit.finite], int)
        signs = np.array([exit.sign for exit in exits if exit.finite])
        enclosed = np.bincount(coordinates)[coordinates] == 2
        return cls(coordinates, signs, np.where(enclosed, 0, x[coordinates] - signs * _RANGE))

    def added(self, weight: float, x: Floats, here: HostEvaluation) -> HostEvaluation:
        depths = self.signs * (x[self.coordinates] - self.edges)
        heights = np.logaddexp(0, depths)
        slopes = np.bincount(self.coordinates, self.signs * np.exp(depths - heights), len(x))
        return here._replace(
            value=here.value + weight * heights.sum(), gradient=here.gradient + weight * slopes
        )


@dataclass(eq=False)
class _Path:
    """What lasts from one stage to the next."""

    objective: Marginal
    barrier: _Barrier
    progress: Progress
    enough: float
    weight: float = _FIRST_WEIGHT
    loss: float = np.inf  # at the last point accepted, without the barrier
    doubt: float = 0.0  # its rounding error, beyond what any loss is allowed

    def stage(self, x: Floats, steps: int) -> loop.Run:
        objective = self.objective
        basis, _ = scaling.whitening(objective.profiled(x).hessian, objective.epsilon)
        settings = lbfgs.settings_for(objective, basis @ basis.T, self.enough)
        advance = partial(self._step, settings._replace(noisiest=0.0))  # its rounding is known
        state = lbfgs.State(x, loop.unevaluated(len(x)), x)
        return loop.run(advance, state, steps, self.progress)[1]

    def _step(
        self, settings: lbfgs.Settings, state: lbfgs.State, most: int
    ) -> tuple[lbfgs.State, list[float]]:
        """Rounding grows without bound towards a singular covariance, and would lure it there."""
        trial = state.candidate
        new = self.objective.gradient(trial)
        noise = self.objective.noise(trial)
        doubt = max(_ROUNDINGS * noise - rounding.margin(float(new.magnitude), settings.epsilon), 0)
        wary = self.barrier.added(self.weight, trial, new._replace(value=new.value + doubt))
        state = lbfgs.tell(settings, state, wary)
        if state.x is trial:
            self.loss = float(new.value)
            self.doubt = doubt
        lower = max(_FADING * self.weight, _LAST_WEIGHT, self.doubt)
        if state.decrement < _CENTRED * self.weight and lower < self.weight:
            here = self.barrier.added(lower - self.weight, state.x, state.here)
            self.weight = lower
            state = lbfgs.proposing(settings, state._replace(here=here))
        lost = state.decrement * min(state.fraction, 1) < self.doubt
        return state._replace(done=state.done | lost), [self.loss]


def solve(
    objective: Marginal, x: Floats, steps: int, progress: Progress, enough: float
) -> loop.Run:
    path = _Path(objective, _Barrier.of(objective, x), progress, enough)
    return loop.in_stages(path.stage, x, steps, _FIRST_STAGE)
