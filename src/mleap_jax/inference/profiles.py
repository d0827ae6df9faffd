"""Confidence limits from the profile likelihood."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    PyTree,
    check_level,
    listing,
)
from ..fitting.covariance import refuse_if_huge
from ..fitting.result import Fit
from ..names import Names
from ..progress import Progress
from .guards import inestimable, require_estimates
from .holding import ROUGH, Held, refuse_latent, warn_of_better

_STIFFNESS = 400.0  # the penalty at a distance of its whole reach from the target
_POINTS = 60  # at most, to pass a height and again to find where
_CROSSED, _NARROWEST = 1e-7, 1e-10  # in standard errors: the miss in height, and the bracket
_INSIDE = 1e-9  # of the bracket, by which a trial stays off its ends
_TOWARDS_A_LIMIT = 8  # the factor by which one step may close the gap
_CLOSING_IN = 30  # the factor by which steps shrink near the end of a function's range
_LEVEL = 1e-4  # of the rise still needed; a step that gains less has met a plateau
# In standard errors: where a missed target means a wall, where steps grow faster, and infinity.
_WALL, _FAR, _ENDLESS = 10, 30, 1e4
_OVERSHOOT, _LEAST_GROWTH, _NEAR_GROWTH, _FAR_GROWTH = 1.1, 1.5, 2, 4  # of the step outwards
_PLOTTED_REACH = 5  # standard errors, if the profile never closes


class Point(NamedTuple):
    """One point of a profile."""

    theta: float
    root: float  # √(2 × the rise in the loss), which is linear in θ for a quadratic loss
    x: Floats
    walled: bool = False


class Profile:
    """The profile of one entry, or of a function. Use it within `full_precision`."""

    def __init__(self, fit: Fit, what: Indices | Callable[[PyTree], PyTree]) -> None:
        self.held = held = Held(fit, what)
        self.centre = Point(float(held.estimate[0]), 0.0, held.problem.start)
        self.limits = held.limits[:, 0]
        self.scale = float(held.scale[0])
        self.failed = False

    def near(self, target: float, origin: float, start: Floats) -> Point:
        """A point of the profile close to `target`, as seen from `origin`."""
        reach = min(abs(target - origin) or self.scale, *np.abs(self.limits - target))
        stiffness = 2 * _STIFFNESS / np.square([reach])
        x, (theta,), rise, self.failed, walled = self.held.rest(
            np.array([target]), stiffness, start
        )
        return Point(float(theta), float(np.sqrt(2 * max(rise, 0))), x, walled)

    def end(self, side: int, height: float) -> float:
        """Where the profile's root reaches `height`, on one side (±1) of the estimate."""
        limit = self.limits[(side + 1) // 2]
        origin = self.centre.theta
        inner = self.centre
        inner_target = origin
        step = height * self.scale / 2
        if self.held.flagged[0] and abs(limit - origin) < ROUGH * self.scale:
            return float(limit)
        for _ in range(_POINTS):
            target = origin + side * step
            if side * (limit - target) < abs(limit - inner_target) / _TOWARDS_A_LIMIT:
                target = limit + (inner_target - limit) / _TOWARDS_A_LIMIT
            point = self.near(target, origin, inner.x)
            if point.root >= height:
                return self._crossing(origin, inner_target, inner, target, point, height)
            level = abs(point.root**2 - inner.root**2) < _LEVEL * (height**2 - point.root**2)
            pressed = abs(target - limit) < ROUGH * abs(origin - limit)
            lagging = abs(point.theta - target) > abs(target - origin) / 2
            if lagging and self.held.formula is not None:
                # A function's range is not known. Its end is near, so go on in shorter steps.
                origin = inner_target = point.theta
                inner = point
                step = step / _CLOSING_IN
                if step < _NARROWEST * max(self.scale, abs(origin)):
                    return origin
                continue
            if lagging and point.walled and abs(target - origin) / 2 > _WALL * self.scale:
                return point.theta  # a wall in the likelihood holds it back
            if level and (pressed or (step > _ENDLESS * max(self.scale, abs(origin)))):
                return float(limit)
            inner = point
            inner_target = target
            step *= np.clip(
                _OVERSHOOT * height / max(point.root, _INSIDE),
                _LEAST_GROWTH,
                _NEAR_GROWTH if step < _FAR * self.scale else _FAR_GROWTH,
            )
        return float(limit)

    def _crossing(
        self, origin: float, low: float, below: Point, high: float, above: Point, height: float
    ) -> float:
        """The Illinois method on the penalty's target."""
        weights = [1.0, 1.0]
        last = None
        for _ in range(_POINTS):
            short = weights[0] * (height - below.root)
            over = weights[1] * (above.root - height)
            target = low + (high - low) * np.clip(short / (short + over), _INSIDE, 1 - _INSIDE)
            point = self.near(target, origin, below.x)
            side = int(point.root >= height)
            (low, below), (high, above) = (
                ((low, below), (target, point)) if side else ((target, point), (high, above))
            )
            weights[side], weights[1 - side] = 1.0, weights[1 - side] / (2 if side == last else 1)
            last = side
            if abs(point.root - height) < _CROSSED or abs(high - low) < _NARROWEST * self.scale:
                break
        if self.failed or abs(point.root - height) > ROUGH:
            return np.nan
        return point.theta


def profile_interval(
    fit: Fit,
    level: float = 0.95,
    names: Names | None = None,
    *,
    of: Callable[[PyTree], PyTree] | None = None,
) -> tuple[PyTree, PyTree]:
    """Limits `(lower, upper)` from profiling the loss; NaN for parameters not in `names`.

    With `of`, they are two numbers, the limits of the scalar `of(params)`. A profile that reaches a
    constraint ends there, and one that never closes is infinite. What the data do not determine
    gets NaN, and so do latent variables.
    """
    require_estimates(fit, "profile_interval")
    check_level(level)
    layout = fit._solution.layout
    height = fit._solution.scheme.critical_value(level)
    if of is not None:
        if names is not None or not callable(of):
            raise ValueError("Pass either `names`, or a function of the parameters as `of`.")
        lower, upper = _limits(fit, [of], height)[:, 0]
        return float(lower), float(upper)
    wanted = ~layout.latent if names is None else layout.catalogue.select(names, "names")
    refuse_latent(fit, wanted)
    wanted &= ~inestimable(fit)
    refuse_if_huge(int(wanted.sum()), "Profiling each")
    ends = np.where(wanted & layout.fixed, fit._solution.theta, np.full((2, len(wanted)), np.nan))
    entries = np.flatnonzero(wanted & ~layout.fixed)
    ends[:, entries] = _limits(fit, list(entries[:, None]), height)
    return layout.tree(ends[0]), layout.tree(ends[1])


def _limits(fit: Fit, wanted: list[Indices | Callable[[PyTree], PyTree]], height: float) -> Floats:
    ends = np.full((2, len(wanted)), np.nan)
    better = list[tuple[float, str]]()
    lost = list[str]()
    with fit._working(), Progress(None, "profile", len(wanted)) as bar:
        for k, what in enumerate(wanted):
            profile = Profile(fit, what)
            if profile.held.determined:
                ends[:, k] = [profile.end(side, height) for side in (-1, 1)]
                better += filter(None, [profile.held.better_optimum])
                lost += profile.held.labels * int(np.isnan(ends[:, k]).any())
            bar.advance(1)
    if better:
        warn_of_better(fit, min(better), stacklevel=4)
    elif lost:
        message = f"The profile of {listing(lost)} jumps or did not converge, so a limit is NaN."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return ends


def spanning(fit: Fit, entry: int, height: float, count: int) -> Floats:
    """So many values of one entry at which to plot its profile, up to a root of `height`."""
    require_estimates(fit, "profile")
    with fit._working():
        profile = Profile(fit, np.array([entry]))
        sides = np.array([-1, 1])
        profile.held.require_scale()
        ends = np.array([profile.end(side, height) for side in sides])
    guessed = (profile.centre.theta + sides * _PLOTTED_REACH * profile.scale).clip(*profile.limits)
    lower, upper = np.where(np.isfinite(ends), ends, guessed)
    return np.linspace(lower, upper, count)
