"""The inner problem: the mode of the integrand in u, by Newton's method."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..linalg.factor import Factor
from ..objective import rounding
from ..objective.queries import Evaluation
from ..progress import Progress
from ..solvers import damped, newton
from .integrand import Integrand
from .summand import Expansion
from .variables import Theta

# Newton's decrement, which is the distance left in conditional standard deviations. The first is
# near rounding error, for each root of the loss's magnitude: log det H moves with u to first order.
# Within the second a full step is safe, and one that gains nothing has met rounding error.
_ARRIVED, _CLOSE = 1e-13, 1e-3
# On the way to infinity, or to a mode with no curvature, the decrement vanishes too. But there the
# pivots go on changing by more than this share, from so close in, for so many steps.
_STEADY, _VANISHING, _UNSTEADY_STEPS = 0.1, 1e-5, 3
_SETTINGS = newton.Settings(np.array(np.inf), float(np.finfo(float).eps))
_BLAMED = 0.1  # of the longest move, for an entry to be named


class Trouble(Enum):
    """Why there is no Laplace approximation."""

    NOT_FINITE = auto()  # where the search began
    NO_MODE = auto()
    FLAT = auto()
    SADDLE = auto()
    STALLED = auto()


class Failure(NamedTuple):
    trouble: Trouble
    entries: Mask


class Mode(NamedTuple):
    u: Floats
    here: Expansion
    factor: Factor


def find_mode(
    integrand: Integrand, theta: Theta, start: Floats, steps: int, enough: float = 0.0
) -> Mode | Failure:
    """To rounding error, or to within `enough` standard deviations."""
    first = _Inner(integrand, theta, start, enough)
    if not first.is_finite:
        return Failure(Trouble.NOT_FINITE, ~np.isfinite(first.here.gradient))
    last, run = damped.solve(first.loss_at, first, steps, Progress(), _SETTINGS)
    factor, move, distance, is_steady, _ = last.newton
    if is_steady and distance < max(_CLOSE, enough):
        return Mode(last.x, last.expansion, factor) if factor.definite else _indefinite(factor)
    if distance < _CLOSE or last.here.value < rounding.RUNAWAY:
        return Failure(Trouble.NO_MODE, _foremost(move))
    is_falling = run.steps == steps and not factor.definite
    trouble = Trouble.NO_MODE if is_falling else Trouble.STALLED
    return Failure(trouble, _foremost(last.here.gradient * move))


class _Newton(NamedTuple):
    """The whole step from one point."""

    factor: Factor
    move: Floats
    distance: float
    is_steady: bool  # the pivots are much as they were at the point before
    unsteady_steps: int


@dataclass(eq=False)
class _Inner:
    """A `damped.Subproblem`. Each block is damped by itself, so that none holds up the rest."""

    integrand: Integrand
    theta: Theta
    x: Floats
    enough: float
    before: _Newton | None = None  # the step from the point before

    def __post_init__(self) -> None:
        self.expansion = self.integrand.expand(self.theta, self.x)
        value, magnitude, gradient, hessian = self.expansion
        self.here = Evaluation(np.float64(value), np.float64(magnitude), gradient, hessian[:0])
        self.is_finite = bool(np.isfinite(value + gradient.sum() + hessian.sum()))

    def at(self, x: Floats) -> "_Inner":
        return replace(self, x=x, before=self.newton)

    def loss_at(self, x: Floats) -> float:
        return self.integrand.expand(self.theta, x).value

    @cached_property
    def newton(self) -> _Newton:
        _, _, gradient, hessian = self.expansion
        old = self.before
        factor = self.integrand.factor(hessian)
        move = -factor.solve(gradient)
        distance = float(np.sqrt(abs(gradient @ move)))
        if old is None:
            return _Newton(factor, move, distance, True, 0)
        is_steady = not (np.abs(np.log(factor.pivots / old.factor.pivots)) > _STEADY).any()
        is_vanishing = distance < _VANISHING and not is_steady
        unsteady_steps = old.unsteady_steps + is_vanishing
        return _Newton(factor, move, distance, is_steady, unsteady_steps)

    def step(self, damping: float) -> damped.Step | None:
        *_, move, distance, is_steady, unsteady_steps = self.newton
        has_stalled = self.before is not None and self.before.distance / 2 < distance < _CLOSE
        has_arrived = distance <= max(self.enough, _ARRIVED * np.sqrt(self.here.magnitude))
        if (is_steady and (has_arrived or has_stalled)) or unsteady_steps == _UNSTEADY_STEPS:
            return None
        if distance < _CLOSE:  # rounding may hide any change in the loss, but not in its slope
            return damped.Step(self.x + move, distance**2 / 2, damping, resolution=np.inf)
        blocks = self.integrand.blocks
        lengths = np.sqrt(np.abs(np.bincount(blocks, self.here.gradient * move)))
        shares = 1 / np.maximum(damping * lengths, 1)
        gain = float(lengths**2 @ (shares - shares**2 / 2))
        restraint = 1 / float((shares * lengths).max())
        return damped.Step(self.x + shares[blocks] * move, gain, damping, restraint)


def _indefinite(factor: Factor) -> Failure:
    if factor.falling.any():
        return Failure(Trouble.SADDLE, factor.falling)
    return Failure(Trouble.FLAT, factor.flat)


def _foremost(shares: Floats) -> Mask:
    return ~(np.abs(shares) < _BLAMED * np.abs(shares).max())
