"""Newton's method on the host: one loop that accepts a step or damps it, around any subproblem.

A `Subproblem` is the quadratic model about one point, with any L1 terms. `factored` solves it with
a sparse factor, `truncated` by conjugate gradients, `proximal` on a dense working set,
`sequential` with any atoms, and `latent/modes` in the latent variables. The damping is
Levenberg's, and is eased with growing confidence, as in Nielsen (1999).
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from ..common import Floats
from ..objective import rounding
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import loop, newton

FIRST_RESTRAINT = 1e-3  # for a damping that is a share of the Hessian's diagonal
_GOOD = 0.5  # the actual gain over the predicted, at which the damping is eased
_STIFFENING = 4  # of the damping, after a poorer step
_FIRST_EASING, _MOST_EASING = 2, 10  # its divisor after a step that failed, and at most
_MOST_DAMPING = 1e20
_SHORTENING = 3  # of a step that fails
_TRIALS = 4  # of ever shorter ones, before it is solved for again
_STALL_FACTOR = 4  # a gain at rounding level that has not fallen by this much will not fall further


class Step(NamedTuple):
    candidate: Floats
    gain: float  # as predicted
    damping: float  # what it had, or is now known to need, which may be more than it was given
    restraint: float = FIRST_RESTRAINT  # a damping that would begin to shorten it
    resolution: float = 0.0  # how far rounding moves x, in standard errors
    is_convex: bool = True
    # The point at each share of the way, where that is not straight or has kinks on it.
    path: Callable[[float], Floats] | None = None


class Subproblem(Protocol):
    x: Floats

    @property
    def here(self) -> HostEvaluation: ...

    @property
    def is_finite(self) -> bool: ...

    def step(self, damping: float) -> Step | None:
        """None if there is nothing left to gain."""

    def at(self, x: Floats) -> Self:
        """The same kind about another point."""


P = TypeVar("P", bound=Subproblem)


class _Damping(NamedTuple):
    value: float
    easing: float = _MOST_EASING

    def after(self, step: Step, share: float, agreement: float) -> "_Damping":
        """Given the `share` of the step that was last tried, and how well that went."""
        if share < 1 or not agreement:
            return _Damping(max(_STIFFENING * step.damping, step.restraint / share), _FIRST_EASING)
        if agreement < _GOOD:
            return _Damping(_STIFFENING * step.damping, self.easing)
        return _Damping(step.damping / self.easing, min(2 * self.easing, _MOST_EASING))


def solve(
    loss: Callable[[Floats], float],
    problem: P,
    steps: int,
    progress: Progress,
    settings: newton.Settings,
    first_damping: float = 0.0,
) -> tuple[P, loop.Run]:
    """Up to `steps` steps, and the subproblem at which they end."""
    history = [problem.here.value]
    damping = _Damping(first_damping)
    stop = loop.Stop.FINISHED
    last_gain = np.inf
    stalls = nonconvex_steps = 0
    while problem.is_finite and history[-1] > rounding.RUNAWAY and damping.value < _MOST_DAMPING:
        step = problem.step(damping.value)
        if step is None:
            break
        is_rounding = (
            0 < step.gain < newton.STALL_ROUNDING * settings.epsilon * problem.here.magnitude
        )
        stalls = stalls + 1 if is_rounding and step.gain > last_gain / _STALL_FACTOR else 0
        if stalls > newton.MOST_STALLS:
            break
        if len(history) > steps:
            stop = loop.Stop.OUT_OF_STEPS
            break
        problem, share, agreement = _searched(loss, problem, step, settings)
        if is_rounding and not agreement:
            break
        damping = damping.after(step, share, agreement)
        last_gain = step.gain
        nonconvex_steps += not step.is_convex
        history.append(problem.here.value)
        progress.advance(1, history[-1])
    return problem, loop.Run(problem.x, np.array(history), stop, nonconvex_steps=nonconvex_steps)


def _searched(
    loss: Callable[[Floats], float], problem: P, step: Step, settings: newton.Settings
) -> tuple[P, float, float]:
    """The first point on the way that gains enough, its share of the step, and its agreement.

    That is its actual gain over the predicted, or 0 if there is no such point.
    """
    x = problem.x
    here = problem.here
    move = step.candidate - problem.x
    margin = settings.noise + rounding.margin(here.magnitude, settings.epsilon, step.resolution)
    longest = float(np.min(settings.reach / np.abs(move), initial=1))
    share = 1.0
    for trial in range(_TRIALS if step.gain > 0 else 0):
        share = 1 / _SHORTENING**trial
        length = share * longest
        expected = length * step.gain
        if step.path is None:
            candidate = step.candidate if length == 1 else x + length * move
            if trial and not loss(candidate) < here.value + margin:
                continue
            new = problem.at(candidate)
            change = float(loop.loss_change(here, new.here, x, candidate, margin))
        else:
            candidate = step.path(length)
            change = loss(candidate) - here.value
            is_unseen = step.gain < margin and change < margin
            change = -expected if is_unseen else change
            if not -change > newton.ACCEPTED * expected:
                continue
            new = problem.at(candidate)
        agreement = -change / expected
        if agreement > newton.ACCEPTED and new.is_finite:
            return new, share, agreement
    return problem, share, 0.0
