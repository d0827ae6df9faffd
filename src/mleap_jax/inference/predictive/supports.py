"""The sets on which a response may lie, each with a coordinate in which its tails are tame."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from ...common import Floats, Mask, listing
from ...data import as_floats

# Coordinates at which every density is first looked at. The last is e⁶⁴ spreads from the data.
_RUNGS = np.array([1, 2, *range(4, 65, 4)], float)
_COUNT_RUNGS = np.append(np.arange(1, 8), 2.0 ** np.arange(3, 45))
_LEAST_GAP = 1e-12  # of a limit, within which rounding spoils the distance from it
_LONGEST = 300.0  # coordinate that is mapped; the square of its value is still finite
ON_A_LIMIT = 1e6  # the coordinate of a mass there
_OUTSIDE = np.array([1e-6, 1e-3, 1])  # distances beyond a limit at which a density is looked for
_MOST_OBSERVED = 1000  # distinct values that may be a response's categories


@dataclass(frozen=True)
class Continuum:
    """Its coordinate is asinh, log or logit, in which a power-law tail or a pole is straight.

    With `masses`, a limit has a probability of its own, as zero has in a hurdle model.
    """

    lo: float
    hi: float
    centre: float
    spread: float
    masses: tuple[bool, bool] = (False, False)
    is_discrete = False

    def __str__(self) -> str:
        names = {(-np.inf, np.inf): "the line", (0, np.inf): "the half-line"}
        name = names.get((self.lo, self.hi), f"the interval from {self.lo:g} to {self.hi:g}")
        return name + " with a mass at a limit" * any(self.masses)

    @property
    def is_open(self) -> tuple[bool, bool]:
        return self.lo == -np.inf, self.hi == np.inf

    @property
    def grid(self) -> Floats:
        gaps = _LEAST_GAP * np.abs([self.lo, self.hi])
        first, last = self.coordinates(np.array([self.lo + gaps[0], self.hi - gaps[1]]))
        first = np.fmax(first, -_RUNGS[-1])
        last = np.fmin(last, _RUNGS[-1])
        rungs = np.concatenate([-_RUNGS[::-1], [0], _RUNGS])
        return np.concatenate([[first], rungs[(first + 1 < rungs) & (rungs < last - 1)], [last]])

    def values(self, coordinates: Floats) -> Floats:
        t = coordinates.clip(-_LONGEST, _LONGEST)
        is_open_below, is_open_above = self.is_open
        if is_open_below and is_open_above:
            return self.centre + self.spread * np.sinh(t)
        if is_open_above:
            y = self.lo + self.spread * np.exp(t)
        elif is_open_below:
            y = self.hi - self.spread * np.exp(-t)
        else:
            gap = (self.hi - self.lo) * scipy.special.expit(-np.abs(t))
            y = np.where(t < 0, self.lo + gap, self.hi - gap)
        y = y.clip(np.nextafter(self.lo, self.hi), np.nextafter(self.hi, self.lo))
        if any(self.masses):
            y = np.select([coordinates <= -ON_A_LIMIT, coordinates >= ON_A_LIMIT], self.limits, y)
        return y

    @property
    def limits(self) -> list[float]:
        return [self.lo, self.hi]

    def coordinates(self, y: Floats) -> Floats:
        if all(self.is_open):
            return np.arcsinh((y - self.centre) / self.spread)
        above, below = self._gaps(y.clip(self.lo, self.hi))
        return np.log(above) - np.log(below)

    def log_slopes(self, y: Floats) -> Floats:
        """Those of the value in its coordinate."""
        if all(self.is_open):
            return np.log(np.hypot(y - self.centre, self.spread))
        above, below = self._gaps(y)
        return np.log(above * below / (self.spread if any(self.is_open) else self.hi - self.lo))

    def _gaps(self, y: Floats) -> tuple[Any, Any]:
        above = self.spread if self.is_open[0] else y - self.lo
        below = self.spread if self.is_open[1] else self.hi - y
        return above, below

    def span(self, y: Floats) -> tuple[Floats, Floats]:
        """The coordinates between which each value's own probability lies."""
        t = self.coordinates(y)
        lower = np.where(y == self.hi, ON_A_LIMIT, t)
        upper = np.where(y == self.lo, -ON_A_LIMIT, t)
        return lower, upper


@dataclass(frozen=True)
class Integers:
    """From `lo` to `hi`. Each is its own coordinate, and has the stretch from there to the next."""

    lo: float
    hi: float
    is_discrete = True

    def __str__(self) -> str:
        if (self.lo, self.hi) == (0, np.inf):
            return "the counts"
        return f"the integers from {self.lo:g} to {self.hi:g}"

    @property
    def is_open(self) -> tuple[bool, bool]:
        return self.lo == -np.inf, self.hi == np.inf

    @property
    def grid(self) -> Floats:
        origin = np.clip(0, self.lo, self.hi)
        rungs = origin + np.concatenate([-_COUNT_RUNGS, [0], _COUNT_RUNGS])
        return np.unique(rungs.clip(self.lo, self.hi + 1))

    def values(self, coordinates: Floats) -> Floats:
        return coordinates.clip(self.lo, self.hi)

    def coordinates(self, y: Floats) -> Floats:
        return np.ceil(y)

    def span(self, y: Floats) -> tuple[Floats, Floats]:
        return np.ceil(y), np.floor(y) + 1


@dataclass(frozen=True, eq=False)
class Values:
    """A few in order, whose coordinates are their positions."""

    each: Floats
    is_discrete = True
    is_open = False, False

    def __str__(self) -> str:
        return f"the values {listing([f'{value:g}' for value in self.each], 4)}"

    @property
    def grid(self) -> Floats:
        return np.arange(len(self.each) + 1.0)

    def values(self, coordinates: Floats) -> Floats:
        return self.each.take(np.rint(coordinates).astype(int), mode="clip")

    def coordinates(self, y: Floats) -> Floats:
        return self.each.searchsorted(y) * 1.0

    def span(self, y: Floats) -> tuple[Floats, Floats]:
        return self.coordinates(y), self.each.searchsorted(y, "right") * 1.0


Support = Continuum | Integers | Values


def candidates(
    observed: Floats, given: Any, is_a_count: bool, is_possible: Callable[[Floats], bool]
) -> list[Support]:
    """Those that hold the `observed` responses, with the likeliest first.

    A wide Normal sums to 1 over the integers, and a Poisson of large mean integrates to 1. So only
    whether `nll` treats the response as a count can decide between them. `is_possible` says
    whether any of some responses has a density.
    """
    ranges = [(-np.inf, np.inf), (0, np.inf), (0, 1)]
    if not is_possible(-np.abs(observed).mean() * _OUTSIDE):
        ranges = [*ranges[1:], ranges[0]] if is_possible(1 + _OUTSIDE) else ranges[::-1]
    whole = [(0, np.inf), (1, np.inf), (-np.inf, np.inf)]
    values = np.unique(observed)
    sets = [values] * (len(values) <= _MOST_OBSERVED)
    if given is not None:
        values = _numbers(given)
        ranges = whole = [(values[0], values[-1])] * (len(values) == 2)
        sets = [values] * bool(np.isfinite(values).all() and np.isin(observed, values).all())
    least, most = observed.min(), observed.max()
    continuous = [
        _interval(lo, hi, observed)
        for lo, hi in ranges
        if lo <= least and most <= hi and ((lo < observed) & (observed < hi)).any()
    ]
    with_masses = [each for each in continuous if any(each.masses)]
    continuous = with_masses + [replace(each, masses=(False, False)) for each in continuous]
    counts = [
        Integers(np.ceil(lo), np.floor(hi))
        for lo, hi in whole
        if lo <= least and most <= hi and not (observed % 1).any()
    ]
    numbers: list[Support] = [*counts, *continuous] if is_a_count else [*continuous, *counts]
    found = numbers + [Values(each) for each in sets]
    if not found:
        raise ValueError(
            f"`support` must hold every response that was fitted, and those run from {least:g} to "
            f"{most:g}."
        )
    return found


def _numbers(given: Any) -> Floats:
    values = as_floats(sorted(given) if isinstance(given, set) else given, "`support`")
    if values.ndim != 1 or len(np.unique(values)) < 2 or np.isnan(values).any():
        raise ValueError(
            "`support` must be two limits, such as (0, np.inf), or a list of values, not "
            f"{given!r}."
        )
    return np.unique(values)


def _interval(lo: float, hi: float, observed: Floats) -> Continuum:
    is_inside: Mask = (lo < observed) & (observed < hi)
    centre = next((each for each in (lo, hi) if np.isfinite(each)), np.median(observed))
    distances = np.abs(observed[is_inside] - centre)
    spread = np.median(distances[distances > 0]) if distances.any() else 1.0
    masses = bool((observed == lo).any()), bool((observed == hi).any())
    return Continuum(lo, hi, float(centre), float(spread), masses)
