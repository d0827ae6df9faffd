"""Newton's step with no matrix: Nocedal and Wright, Numerical Optimization, section 7.1.

Conjugate gradients solve for it roughly, and more exactly as the optimum nears.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ..common import Floats, Mask
from ..curvature.gradients import conjugate_gradients
from ..linalg.iterative import inner
from ..objective import rounding, scaling
from ..objective.active_set import ActiveSet, least_subgradient
from ..objective.core import Objective
from ..objective.operators import Operator
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import damped, loop, newton, orthants

_ENOUGH = 1e-6  # the slope in standard errors, for terms of ordinary size
_ROUGHEST = 0.1  # the share of its slope that a step's model may keep
_PRODUCTS = 500  # in one orthant
_FIRST_DAMPING = 1e-2  # as a share of the diagonal, as is the next
_LEAST_DAMPING = 1e-12
_CONVEXIFYING = 40  # of the damping after negative curvature; a good step then eases it to 4


def solve(
    objective: Objective, x: Floats, steps: int, progress: Progress, enough: float = _ENOUGH
) -> loop.Run:
    settings = newton.Settings(loop.reach(objective.logarithmic), objective.epsilon)
    problem = _Truncated(objective, x, enough)
    return damped.solve(objective.value, problem, steps, progress, settings, _FIRST_DAMPING)[1]


@dataclass(eq=False)
class _Truncated:
    objective: Objective
    x: Floats
    enough: float
    first_steepness: float = 0.0

    @cached_property
    def here(self) -> HostEvaluation:
        return self.objective.gradient(self.x)

    @property
    def is_finite(self) -> bool:
        return bool(loop.all_finite(self.here))

    def at(self, x: Floats) -> "_Truncated":
        return replace(self, x=x)

    def step(self, damping: float) -> damped.Step | None:
        active = ActiveSet(self.objective, self.x, self.here)
        start = active.origin
        here = self.here._replace(gradient=self.here.gradient[active.index], l1=active.l1)
        operator = scaling.operator(active, start)
        unit = scaling.units_of(operator.diagonal)
        slope = unit * least_subgradient(start, here)
        steepness = inner(slope, slope) ** 0.5
        target = self._target(start / unit)
        if steepness <= target:
            return None

        self.first_steepness = self.first_steepness or steepness
        forcing = min(_ROUGHEST, (steepness / self.first_steepness) ** 0.5)
        allowed = max(steepness * forcing, target / 2)
        damping = max(damping, _LEAST_DAMPING)

        def times(move: Floats) -> Floats:
            return operator.times(move) + damping * move / unit**2

        solve = partial(_solved, operator, unit, damping, allowed, active.l1 > 0)
        lowest = orthants.minimised(start, here, times, solve, unit, allowed)
        if not lowest.is_convex:
            damping = _CONVEXIFYING * max(damping, _FIRST_DAMPING / 4)
        return damped.Step(active.embed(lowest.point), lowest.gain, damping)

    def _target(self, scaled: Floats) -> float:
        """The steepness that is as good as none, at a point so many standard errors from 0."""
        magnitude = self.here.magnitude
        epsilon = self.objective.epsilon
        return max(
            self.enough * min(magnitude / self.objective.count, 1) ** 0.5,
            rounding.least_gain(magnitude, epsilon) ** 0.5,
            epsilon * inner(scaled, scaled) ** 0.5,
        )


def _solved(
    operator: Operator,
    unit: Floats,
    damping: float,
    allowed: float,
    has_l1: Mask,
    point: Floats,
    slope: Floats,
    free: Mask,
) -> tuple[Floats, bool]:
    """An `orthants.Solve`."""
    unit = unit * free
    right = -unit * slope
    target = allowed**2 / inner(right, right)
    found = conjugate_gradients(operator, unit, damping, right, target, _PRODUCTS)
    onward = point + unit * (found.solution if found.solution.any() else right)
    # Where only L1 terms decide a common shift, as in a softmax, they want a median of zero.
    for shift in operator.shifts if operator.floor is not None else ():
        is_unresisted = np.append(free & has_l1 & (operator.floor == 0), False)
        groups = shift[is_unresisted[shift].all(axis=1)]
        ordered = np.sort(onward[groups], axis=1)
        count = groups.shape[1]
        onward[groups] -= np.clip(0, ordered[:, [(count - 1) // 2]], ordered[:, [count // 2]])
    return onward, found.downhill is None
