"""Newton's method with no matrix: Nocedal and Wright, Numerical Optimization, section 7.1.

Conjugate gradients solve for each step roughly, and more exactly as the optimum nears. Under an L1
prior they work within one orthant at a time.
"""

from collections.abc import Iterator

import numpy as np

from ..common import Floats, Indices, Mask
from ..curvature.gradients import conjugate_gradients, inner
from ..objective import rounding, scaling
from ..objective.active_set import ActiveSet, least_subgradient
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import loop, newton

_ENOUGH = 1e-6  # the slope in standard errors, for terms of ordinary size
_ROUGHEST = 0.1  # the share of its slope that a step's model may keep
_ORTHANTS = 8  # in one step; the next step's gradient is a better guide than more would be
_PRODUCTS = 500  # in one orthant
# Levenberg's damping, as a share of the diagonal: where it starts, its factor, and its range.
_FIRST_DAMPING, _DAMPING_FACTOR, _LEAST_DAMPING, _MOST_DAMPING = 1e-2, 10, 1e-12, 1e20
_STIFFENING = 4  # of the damping, after a poor step or negative curvature
_SHORTENING, _TRIALS = 3, 4  # of a step that fails, before it is solved for again
_GOOD = 0.5  # the actual gain over the predicted, at which the damping is eased


def solve(
    objective: Objective, x: Floats, steps: int, progress: Progress, enough: float = _ENOUGH
) -> loop.Run:
    here = objective.gradient(x)
    history, damping, first = [here.value], _FIRST_DAMPING, 0.0
    while loop.all_finite(here) and here.value > rounding.RUNAWAY and damping < _MOST_DAMPING:
        model = _Model(ActiveSet(objective, x, here), x, here, damping)
        slope, target = model.steepness, model.target(enough)
        if slope <= target:
            break
        if len(history) > steps:
            return loop.Run(x, np.array(history), loop.Stop.OUT_OF_STEPS)
        first = first or slope
        move = model.minimised(max(slope * min(_ROUGHEST, (slope / first) ** 0.5), target / 2))
        del model.operator  # with its copy of the active columns, before the next is made
        agreement, x, here = _searched(objective, x, here, move, model.gain)
        least = newton.STALL_ROUNDING * objective.epsilon * here.magnitude
        if not agreement and 0 < model.gain < least:
            break
        if agreement > _GOOD and model.is_convex:
            damping = max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
        else:
            damping = max(damping * _STIFFENING, _FIRST_DAMPING * (not model.is_convex))
        history.append(here.value)
        progress.advance(1, here.value)
    return loop.Run(x, np.array(history), loop.Stop.FINISHED)


class _Model:
    """The damped quadratic with its L1 terms, and the lowest point of it that has been found."""

    def __init__(self, active: ActiveSet, x: Floats, here: HostEvaluation, damping: float) -> None:
        self._active, self.gain = active, 0.0
        self._start = x[active.index]
        self._there = here._replace(gradient=here.gradient[active.index], l1=active.l1)
        self.operator = scaling.operator(active, self._start)
        self._unit = scaling.units_of(self.operator.diagonal)
        self._damping, self.is_convex = damping, True

    @property
    def steepness(self) -> float:
        slope = self._unit * least_subgradient(self._start, self._there)
        return inner(slope, slope) ** 0.5

    def target(self, enough: float) -> float:
        """The steepness that is as good as none."""
        magnitude, epsilon, z = (
            self._there.magnitude,
            self._active.epsilon,
            self._start / self._unit,
        )
        wanted = enough * min(magnitude / self._active.count, 1) ** 0.5
        return max(
            wanted, rounding.least_gain(magnitude, epsilon) ** 0.5, epsilon * inner(z, z) ** 0.5
        )

    def _unresisted(self, wanted: Mask) -> Iterator[Indices]:
        """Coordinates whose common shift only L1 terms decide: they want a median of zero."""
        if (floor := self.operator.floor) is not None:
            usable = np.append(wanted & (floor == 0), False)
            yield from (each[usable[each].all(axis=1)] for each in self.operator.shifts)

    def minimised(self, allowed: float) -> Floats:
        """The move to where no more steepness than that is left, or to the best point on the way.

        A coordinate that would change sign is left at zero, and the rest are solved for again.
        """
        point, there, l1 = self._start, self._there, self._active.l1
        best, gain, barred = point, 0.0, np.zeros(len(point), bool)
        for _ in range(_ORTHANTS):
            slope = self._unit * least_subgradient(point, there)
            if inner(slope, slope) <= allowed**2:
                break
            barred &= inner(slope, slope * ~barred) > allowed**2
            free = ((point != 0) | (slope != 0) | (l1 == 0)) & ~barred
            unit, right = self._unit * free, -slope * free
            target = allowed**2 / inner(right, right)
            found = conjugate_gradients(
                self.operator, unit, self._damping, right, target, _PRODUCTS
            )
            signs = np.where(point == 0, -np.sign(slope), np.sign(point)) * (l1 > 0)
            onward = point + unit * (found.solution if found.solution.any() else right)
            for group in self._unresisted(free & (l1 > 0)):
                ordered, count = np.sort(onward[group], axis=1), group.shape[1]
                onward[group] -= np.clip(
                    0, ordered[:, [(count - 1) // 2]], ordered[:, [count // 2]]
                )
            crossing = (onward * signs <= 0) & (l1 > 0) & free
            onward[crossing], barred = 0, barred | crossing
            move = onward - point
            change = self.operator.times(move) + self._damping * move / self._unit**2
            gain -= inner(move, there.gradient + change / 2 + l1 * signs)
            point, there = onward, there._replace(gradient=there.gradient + change)
            if gain > self.gain:
                best, self.gain = point, gain
            if found.downhill is not None:
                self.is_convex = False
                break
        return self._active.embed(best - self._start)


def _searched(
    objective: Objective, x: Floats, here: HostEvaluation, move: Floats, gain: float
) -> tuple[float, Floats, HostEvaluation]:
    """The first point on the way that gains enough, after its actual gain over the predicted."""
    margin = rounding.margin(here.magnitude, objective.epsilon)
    longest = np.abs(move[objective.logarithmic]).max(initial=loop.LONGEST_LOG_STEP)
    for trial in range(_TRIALS if gain > 0 else 0):
        share = loop.LONGEST_LOG_STEP / longest / _SHORTENING**trial
        new = objective.gradient(candidate := x + share * move)
        agreement = -float(loop.loss_change(here, new, x, candidate, margin)) / gain
        if agreement > newton.ACCEPTED and loop.all_finite(new):
            return agreement, candidate, new
    return 0.0, x, here
