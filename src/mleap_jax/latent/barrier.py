"""L-BFGS on a marginal loss, kept off the limits of its variances by a barrier that fades.

A variance that vanishes too early takes the slope in its correlations with it, and leaves them
with the wrong signs. On the central path of an interior-point method none goes before the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices
from ..objective import rounding, scaling
from ..objective.queries import HostEvaluation
from ..progress import Progress
from ..solvers import lbfgs, loop
from .charts import Chart
from .marginal import Marginal

# The barrier's weight. The first holds a variance about one standard error from zero.
_FIRST_WEIGHT, _LAST_WEIGHT = 1.0, 1e-9
_CENTRED, _FADING = 0.3, 0.03  # with less decrement than this share of the weight, it falls to this
_RANGE = 20  # from the start, on a log scale: the barrier pushes no further
_LEVEL, _GROWTH = 0.5, 10  # a deviation with less than this share of its slope is scaled so much
_FIRST_STAGE = 6  # steps before the metric is first measured again, which costs less than a few
_UNSEEN_NOISE = 1e-5  # the most from terms that cancel within a density, as a gamma's do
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
    widened: Floats | None = None  # a point off the plateau on which the stage has ended

    def stage(self, x: Floats, steps: int) -> loop.Run:
        objective = self.objective
        chart = objective.chart(x)
        origin = np.zeros(len(x))
        basis, _ = scaling.whitening(objective.profiled(chart).hessian, objective.epsilon)
        settings = lbfgs.settings_for(objective, basis @ basis.T, self.enough)
        advance = partial(self._step, chart, settings._replace(noisiest=_UNSEEN_NOISE))
        self.widened = None
        run = loop.run(
            advance, lbfgs.State(origin, loop.unevaluated(len(x)), origin), steps, self.progress
        )[1]
        if self.widened is not None:
            return run._replace(x=self.widened, stop=loop.Stop.OUT_OF_STEPS)
        return run._replace(x=chart.point(run.x))

    def _step(
        self, chart: Chart, settings: lbfgs.Settings, state: lbfgs.State, most: int
    ) -> tuple[lbfgs.State, list[float]]:
        """Rounding grows without bound towards a singular covariance, and would lure it there."""
        trial = state.candidate
        x = chart.point(trial)
        new = self.objective.gradient(x)
        noise = self.objective.noise(x)
        doubt = max(_ROUNDINGS * noise - rounding.margin(float(new.magnitude), settings.epsilon), 0)
        wary = self.barrier.added(self.weight, x, new._replace(value=new.value + doubt))
        state = lbfgs.tell(
            settings, state, wary._replace(gradient=wary.gradient @ chart.frame(trial))
        )
        if state.x is trial:
            self.loss = float(new.value)
            self.doubt = doubt
        x = chart.point(state.x)
        lower = max(_FADING * self.weight, _LAST_WEIGHT, self.doubt)
        is_centred = state.decrement < _CENTRED * self.weight and lower < self.weight
        if is_centred and self.weight == _FIRST_WEIGHT:
            self.widened = self.off_a_plateau(x)
        if is_centred and self.widened is None:
            faded = self.barrier.added(lower - self.weight, x, state.here._replace(gradient=0 * x))
            here = faded._replace(
                gradient=state.here.gradient + faded.gradient @ chart.frame(state.x)
            )
            self.weight = lower
            state = lbfgs.proposing(settings, state._replace(here=here))
        lost = state.decrement * min(state.fraction, 1) < self.doubt
        lost |= state.noise > 0
        stuck = np.array_equal(chart.point(state.candidate), x)
        done = state.done | lost | stuck | (self.widened is not None)
        return state._replace(done=done), [self.loss]

    def off_a_plateau(self, x: Floats) -> Floats | None:
        """A combination of effects may have too little variance for the loss to show it.

        The barrier pushes that up, but along a curve that L-BFGS would take for a wall.
        """
        wider = self._scaled(x, lambda slopes: _widening(np.abs(slopes)))
        if wider is None:
            return None
        for _ in range(_RANGE):
            x = wider
            narrower = self._scaled(x, _narrowing)
            wider = self._scaled(x if narrower is None else narrower, _widening)
            wider = narrower if wider is None else wider
            if wider is None:
                break
        return x

    def _scaled(self, x: Floats, growth: Callable[[Floats], Floats]) -> Floats | None:
        """None unless that is a gain."""
        chart = Chart.at(x, self.objective.program.layout)
        if not chart.covariances:
            return None
        here = self.objective.gradient(x)
        step = chart.scaling(here.gradient, growth)
        if not step.any():
            return None
        scaled = chart.point(step)
        there = self.barrier.added(self.weight, scaled, self.objective.gradient(scaled))
        return scaled if there.value < self.barrier.added(self.weight, x, here).value else None


def _widening(slopes: Floats) -> Floats:
    return np.where(slopes < _LEVEL * _FIRST_WEIGHT, _GROWTH, 1.0)


def _narrowing(slopes: Floats) -> Floats:
    """Where one is far too wide, in some combination, another is hidden behind it."""
    return np.where((slopes == slopes[..., -1:]) & (slopes > _FIRST_WEIGHT), 1 / _GROWTH, 1.0)


def solve(
    objective: Marginal, x: Floats, steps: int, progress: Progress, enough: float
) -> loop.Run:
    path = _Path(objective, _Barrier.of(objective, x), progress, enough)
    wider = path.off_a_plateau(x) if steps else None
    return loop.in_stages(path.stage, x if wider is None else wider, steps, _FIRST_STAGE)
