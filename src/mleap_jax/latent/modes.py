"""The inner problem: the mode of the integrand in u, by Newton's method."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..linalg.factor import Factor
from ..objective import rounding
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
_ARMIJO, _BACKTRACKS = 1e-4, 40
_OVERSHOT = 0.5  # of a block's slope at the start of a step: with more at its end, it went too far
_SHORTENING = 0.1, 0.5  # the range of the factor on such a block's step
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
    u, here = start, integrand.expand(theta, start)
    if not _is_finite(here):
        return Failure(Trouble.NOT_FINITE, ~np.isfinite(here.gradient))
    factor, before, unsteady = integrand.factor(here.hessian), np.inf, 0
    changing = np.zeros(len(u), bool)
    for _ in range(steps):
        step = -factor.solve(here.gradient)
        distance = float(np.sqrt(abs(here.gradient @ step)))
        stalled = before / 2 < distance < _CLOSE
        arrived = distance <= max(enough, _ARRIVED * np.sqrt(here.magnitude))
        if not changing.any() and (arrived or stalled):
            return Mode(u, here, factor) if factor.definite else _indefinite(factor)
        unsteady += bool(distance < _VANISHING and changing.any())
        if unsteady == _UNSTEADY_STEPS or here.value < rounding.RUNAWAY:
            return Failure(Trouble.NO_MODE, _foremost(step))
        if (found := _line_search(integrand, theta, u, here, step, distance)) is None:
            return Failure(Trouble.STALLED, _foremost(here.gradient * step))
        old, old_factor, before, (u, here) = here, factor, distance, found
        if not np.array_equal(here.hessian, old.hessian):  # as it is when f is quadratic
            factor = integrand.factor(here.hessian)
        changing = np.abs(np.log(factor.pivots / old_factor.pivots)) > _STEADY
    trouble = Trouble.STALLED if factor.definite else Trouble.NO_MODE
    return Failure(trouble, _foremost(here.gradient * step))


def _is_finite(here: Expansion) -> bool:
    return bool(np.isfinite(here.value + here.gradient.sum() + here.hessian.sum()))


def _indefinite(factor: Factor) -> Failure:
    if factor.falling.any():
        return Failure(Trouble.SADDLE, factor.falling)
    return Failure(Trouble.FLAT, factor.flat)


def _foremost(shares: Floats) -> Mask:
    return ~(np.abs(shares) < _BLAMED * np.abs(shares).max())


def _line_search(
    integrand: Integrand, theta: Theta, u: Floats, here: Expansion, step: Floats, distance: float
) -> tuple[Floats, Expansion] | None:
    """Each block has a step length of its own, or the worst of a million would hold up the rest."""
    margin = rounding.margin(here.magnitude, float(np.finfo(float).eps))
    for _ in range(_BACKTRACKS):
        new = integrand.expand(theta, u + step)
        promised = _ARMIJO * (here.gradient @ step)
        if _is_finite(new) and (distance < _CLOSE or new.value - here.value <= promised + margin):
            return u + step, new
        blocks, margin = integrand.pattern.blocks, 0.0  # or short steps would creep within it
        first, last = (np.bincount(blocks, each.gradient * step) for each in (here, new))
        overshot = ~(last <= -_OVERSHOT * first)
        secant = np.nan_to_num(first / (first - last)).clip(*_SHORTENING)
        step = step * (np.where(overshot, secant, 1)[blocks] if overshot.any() else _SHORTENING[1])
    return None
