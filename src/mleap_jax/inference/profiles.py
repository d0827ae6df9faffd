"""Profile likelihoods.

A spring pulls one parameter towards a chosen value while the rest are fitted. Wherever it comes
to rest is exactly on the profile, under any constraint, with no change of coordinates.
"""

import warnings
from typing import NamedTuple

import numpy as np

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    PyTree,
    check_level,
    critical_value,
    full_precision,
    listing,
)
from ..fitting.covariance import refuse_if_huge
from ..fitting.result import Fit
from ..fitting.retries import Retries
from ..fitting.search import Search
from ..fitting.solving import problem_behind
from ..names import Names, select
from ..objective.kinks import off_zero
from ..objective.penalties import Spring
from ..plan import Method
from ..progress import Progress
from ..verdict.status import Cause, Status
from .guards import inestimable, require_estimates

_STIFFNESS = 400.0  # the loss that the spring holds when stretched by its whole reach
_GUESSED_SCALE = 1e-2  # of the estimate's size, where there is no standard error
_STEPS = 1000  # Newton's, for one point
_POINTS = 60  # at most, to pass a height and again to find where
_ROUGH = 1e-2  # in standard errors: near enough to a limit, an optimum or a height to count
_CROSSED, _NARROWEST = 1e-7, 1e-10  # in standard errors: the miss in height, and the bracket
_INSIDE = 1e-9  # of the bracket, by which a trial stays off its ends
_TOWARDS_A_LIMIT = 8  # the factor by which one step may close the gap
_LEVEL = 1e-4  # of the rise still needed; a step that gains less has met a plateau
# In standard errors: where a lagging spring means a wall, where steps grow faster, and infinity.
_WALL, _FAR, _ENDLESS = 10, 30, 1e4
_OVERSHOOT, _LEAST_GROWTH, _NEAR_GROWTH, _FAR_GROWTH = 1.1, 1.5, 2, 4  # of the step outwards
_WALLS = {Cause.AT_WALL, Cause.OBLIQUE_WALL, Cause.EDGE}
_BETTER = 1e-3  # a loss lower by this much is another optimum
_PLOTTED_POINTS, _PLOTTED_REACH = 25, 5  # a side; in standard errors, if the profile never closes


class Point(NamedTuple):
    """One point of a profile."""

    theta: float
    root: float  # √(2 × the rise in the loss), which is linear in θ for a quadratic loss
    x: Floats
    rise: float = 0.0  # in the loss, which is negative in a better basin
    walled: bool = False  # the edge of the likelihood's support is in the way


class Profile:
    """The profile of one entry. Use it within `full_precision`."""

    def __init__(self, fit: Fit, entry: int) -> None:
        self._fit, self._entry = fit, entry
        self._problem, solution = problem_behind(fit, interior=True), fit._solution
        self.centre = Point(float(solution.theta[entry]), 0.0, self._problem.start)
        self.limits = solution.layout.limits[:, entry]
        stderr = solution.covariance.stderr(np.array([entry]))[0]
        self.scale = (
            stderr
            if stderr > 0
            else _GUESSED_SCALE
            * max(abs(self.centre.theta), abs(solution.init[entry]), _GUESSED_SCALE)
        )
        self.lowest = self.centre.theta, fit.loss
        self.failed = False

    def near(self, target: float, start: Floats) -> Point:
        """A point of the profile close to `target`."""
        objective = self._problem.objective
        reach = min(abs(target - self.centre.theta) or self.scale, *np.abs(self.limits - target))
        spring = Spring(*map(np.asarray, (self._entry, target, 2 * _STIFFNESS / reach**2)))
        held = objective.with_spring(spring)
        if objective.plan.method is Method.LBFGS or objective.facts.latent:
            run, verdict, _ = Search(held, start, held.value(start), Progress()).by(None)
        else:
            start = off_zero(start) if objective.kinked is None else start
            run, verdict, _ = Retries(held, self.centre.x, Progress()).locally(start, _STEPS)
        x = run.x
        theta = float(objective.push(x, np.empty((len(x), 0)))[0][self._entry])
        loss = objective.value(x)
        self.failed = verdict.status is Status.NOT_CONVERGED and verdict.distance > _ROUGH
        self.lowest = min(self.lowest, (theta, loss), key=lambda pair: pair[1])
        rise, walled = loss - self._fit.loss, not _WALLS.isdisjoint(verdict.findings)
        return Point(theta, float(np.sqrt(2 * max(rise, 0))), x, rise, walled)

    @property
    def better_optimum(self) -> tuple[float, str] | None:
        """Its loss and its place, if one has been met."""
        (theta, loss), fit = self.lowest, self._fit
        found = loss < fit.loss - _BETTER - fit._solution.distance**2
        return (loss, f"{fit.names[self._entry]} = {theta:.6g}") if found else None

    def end(self, side: int, height: float) -> float:
        """Where the profile's root reaches `height`, on one side (±1) of the estimate."""
        limit, origin = self.limits[(side + 1) // 2], self.centre.theta
        inner, inner_target, step = self.centre, origin, height * self.scale / 2
        if (
            self._fit.names[self._entry] in self._fit.flagged
            and abs(limit - origin) < _ROUGH * self.scale
        ):
            return float(limit)
        for _ in range(_POINTS):
            target = origin + side * step
            if side * (limit - target) < abs(limit - inner_target) / _TOWARDS_A_LIMIT:
                target = limit + (inner_target - limit) / _TOWARDS_A_LIMIT
            point = self.near(target, inner.x)
            if point.root >= height:
                return self._crossing(inner_target, inner, target, point, height)
            level = abs(point.root**2 - inner.root**2) < _LEVEL * (height**2 - point.root**2)
            pressed = abs(target - limit) < _ROUGH * abs(origin - limit)
            lagging = abs(point.theta - target) > abs(target - origin) / 2 > _WALL * self.scale
            if lagging and point.walled:
                return point.theta  # a wall in the likelihood holds it back
            if level and (pressed or (step > _ENDLESS * max(self.scale, abs(origin)))):
                return float(limit)
            inner, inner_target = point, target
            step *= np.clip(
                _OVERSHOOT * height / max(point.root, _INSIDE),
                _LEAST_GROWTH,
                _NEAR_GROWTH if step < _FAR * self.scale else _FAR_GROWTH,
            )
        return float(limit)

    def _crossing(
        self, low: float, below: Point, high: float, above: Point, height: float
    ) -> float:
        """The Illinois method on the spring's target."""
        weights, last = [1.0, 1.0], None
        for _ in range(_POINTS):
            short, over = weights[0] * (height - below.root), weights[1] * (above.root - height)
            target = low + (high - low) * np.clip(short / (short + over), _INSIDE, 1 - _INSIDE)
            point = self.near(target, below.x)
            side = int(point.root >= height)
            (low, below), (high, above) = (
                ((low, below), (target, point)) if side else ((target, point), (high, above))
            )
            weights[side], weights[1 - side] = 1.0, weights[1 - side] / (2 if side == last else 1)
            last = side
            if abs(point.root - height) < _CROSSED or abs(high - low) < _NARROWEST * self.scale:
                break
        if self.failed or abs(point.root - height) > _ROUGH:
            return np.nan
        return point.theta


def profile_interval(
    fit: Fit, level: float = 0.95, names: Names | None = None
) -> tuple[PyTree, PyTree]:
    """Limits `(lower, upper)` from profiling the loss; NaN for parameters not in `names`.

    A profile that reaches a constraint ends there, and one that never closes is infinite. What the
    data do not determine gets NaN too, and so do latent variables.
    """
    require_estimates(fit, "profile_interval")
    check_level(level)
    layout, height = fit._solution.layout, critical_value(level)
    wanted = ~layout.latent if names is None else select(names, fit.names, "names")
    _refuse_latent(fit, np.flatnonzero(wanted))
    wanted &= ~inestimable(fit)
    refuse_if_huge(int(wanted.sum()), "Profiling each")
    ends = np.where(wanted & layout.fixed, fit._solution.theta, np.full((2, len(wanted)), np.nan))
    better: list[tuple[float, str]] = []
    with full_precision(), Progress(None, "profile", int(wanted.sum())) as bar:
        for entry in np.flatnonzero(wanted & ~layout.fixed).tolist():
            profile = Profile(fit, entry)
            ends[:, entry] = [profile.end(side, height) for side in (-1, 1)]
            better += filter(None, [profile.better_optimum])
            bar.advance(1)
    if better:
        _warn_of_better(fit, min(better), stacklevel=3)
    elif lost := layout.named(wanted & np.isnan(ends).any(axis=0)):
        message = f"The profile of {listing(lost)} jumps or did not converge, so a limit is NaN."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return layout.tree(ends[0]), layout.tree(ends[1])


def _refuse_latent(fit: Fit, entries: Indices) -> None:
    if len(latent := entries[fit._solution.layout.latent[entries]]):
        raise ValueError(
            f"{listing([fit.names[k] for k in latent])} is integrated out, so it has no profile. "
            "`fit.conf_int()` has its prediction interval. For a coefficient under REML, fit by ML."
        )


def _warn_of_better(fit: Fit, optimum: tuple[float, str], stacklevel: int) -> None:
    loss, place = optimum
    message = (
        f"Profiling found a better optimum, with loss {loss:.8g} against {fit.loss:.8g}, "
        f"near {place}. Refit from there, or use `starts=`."
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)


def traced_profile(fit: Fit, entry: int, height: float) -> tuple[Floats, Floats]:
    """Values of one entry, and twice the rise in the loss at each, up to `height` squared."""
    require_estimates(fit, "profile")
    _refuse_latent(fit, np.array([entry]))
    with full_precision():
        profile = Profile(fit, entry)
        points, origin = [profile.centre], profile.centre.theta
        for side in (-1, 1):
            end, point = profile.end(side, height), profile.centre
            end = end if np.isfinite(end) else origin + side * _PLOTTED_REACH * profile.scale
            for target in (
                np.linspace(origin, end, _PLOTTED_POINTS)[1:-1]
                if abs(end - origin) > _ROUGH * profile.scale
                else ()
            ):
                points.append(point := profile.near(target, point.x))
    if better := profile.better_optimum:
        _warn_of_better(fit, better, stacklevel=4)
    theta, rise = np.array(sorted((point.theta, point.rise) for point in points)).T
    return theta, 2 * rise
