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
from .holding import ROUGH, Held, Rest, refuse_latent, warn_of_better

_POINTS = 100  # at most, to pass a height and to find where
# In standard errors: a miss in height from which to extrapolate, and the narrowest bracket.
_CROSSED, _NARROWEST = 1e-5, 1e-10
_TOWARDS_A_LIMIT = 8  # the factor by which one step may close the gap
_LEVEL = 1e-4  # of the rise still needed; a step that gains less has met a plateau
_FAR, _ENDLESS = 30, 1e4  # in standard errors: where steps grow faster, and infinity
_NEAR_GROWTH, _FAR_GROWTH = 2, 4  # of the distance from the estimate, at most, in one step
_PLOTTED_REACH = 5  # standard errors, if the profile never closes


class Point(NamedTuple):
    """One point of a profile."""

    theta: float
    root: float  # √(2 × the rise in the loss), which is linear in θ for a quadratic loss
    x: Floats
    slope: float = np.nan  # of the rise

    def predicted(self, height: float, other: "Point") -> float:
        """θ at that root, on the parabola that has this tangent and passes through the `other`."""
        rate = np.divide(self.root, self.slope)
        miss = height - self.root
        gap = other.root - self.root
        bend = np.divide(other.theta - self.theta - rate * gap, gap**2)
        return float(self.theta + rate * miss + bend * miss**2)


class Profile:
    """The profile of one entry, or of a function. Use it within `full_precision`."""

    def __init__(self, fit: Fit, what: Indices | Callable[[PyTree], PyTree]) -> None:
        self.held = held = Held(fit, what)
        self.centre = Point(float(held.estimate[0]), 0.0, held.problem.start)
        self.limits = held.limits[:, 0]
        self.scale = float(held.scale[0])

    def end(self, side: int, height: float) -> float:
        """Where the profile's root reaches `height`, on one side (±1) of the estimate."""
        limit = self.limits[(side + 1) // 2]
        origin = self.centre.theta
        inner = self.centre._replace(x=self.held.start_towards(side))
        step = height * self.scale
        if self.held.flagged[0] and abs(limit - origin) < ROUGH * self.scale:
            return float(limit)
        for _ in range(_POINTS):
            target = origin + side * step
            if side * (limit - target) < abs(limit - inner.theta) / _TOWARDS_A_LIMIT:
                target = limit + (inner.theta - limit) / _TOWARDS_A_LIMIT
            rest = self.held.rest(np.array([target]), inner.x, inner.slope, height**2 / 2)
            point = _point(rest)
            if point.root > height - _CROSSED:
                return self._crossing(inner, rest, height)
            if not rest.reached:  # it is a wall, or the end of a function's range
                return np.nan if rest.failed else point.theta
            level = abs(point.root**2 - inner.root**2) < _LEVEL * (height**2 - point.root**2)
            pressed = abs(target - limit) < ROUGH * abs(origin - limit)
            if level and (pressed or (step > _ENDLESS * max(self.scale, abs(origin)))):
                return float(limit)
            longest = step * (_NEAR_GROWTH if step < _FAR * self.scale else _FAR_GROWTH)
            step = side * (point.predicted(height, inner) - origin)
            step = step if abs(target - origin) < step < longest else longest
            inner = point
        return float(limit)

    def _crossing(self, below: Point, rest: Rest, height: float) -> float:
        """Newton's method on the root. It bisects after a step that has not halved the miss."""
        before = below
        above = point = _point(rest)
        width = abs(above.theta - below.theta)
        by_newton = False
        for _ in range(_POINTS):
            miss = abs(point.root - height)
            target = point.predicted(height, before)
            scale = min(self.scale, abs(above.theta - self.centre.theta))
            if miss < _CROSSED or width < _NARROWEST * scale:
                break
            is_within = (target - below.theta) * (above.theta - target) > 0
            by_newton = is_within and not (by_newton and miss > abs(before.root - height) / 2)
            if not by_newton:
                target = (below.theta + above.theta) / 2
            nearest = above if above.root - height < ROUGH else below
            rest = self.held.rest(np.array([target]), nearest.x, nearest.slope)
            before, point = point, _point(rest)
            below, above = (below, point) if point.root >= height else (point, above)
            narrower = abs(above.theta - below.theta)
            width = narrower if narrower < width else 0  # or else rounding has closed it
        if rest.failed or miss > ROUGH:
            return np.nan
        is_nearer = abs(target - point.theta) < abs(before.theta - point.theta)
        return target if is_nearer else point.theta


def _point(rest: Rest) -> Point:
    root = np.sqrt(2 * max(rest.rise, 0))
    return Point(float(rest.values[0]), float(root), rest.x, float(rest.slopes[0]))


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
