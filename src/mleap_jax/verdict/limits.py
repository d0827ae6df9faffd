"""Whether the loss is least at an end of a constrained parameter's range.

Such a parameter is on a log scale, so each unit step along its way out closes the gap by a factor
of e. Drops in constant ratio then add up to a finite infimum, and equal drops to none.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..constraints import Exit
from ..curvature.interface import Curvature
from ..objective import rounding
from ..objective.faces import Smooth
from .probes import LOG_STEP, noise, values_at
from .screening import Screening

TRAVELLED = 8  # a coordinate that has moved so many steps is beside a limit
# On a log scale, the curvature is (distance to the limit / standard error)².
FAR_FROM_A_LIMIT = 0.25
# Steps: from so far behind the start, but no more than the range of a float, to so far beyond x.
_BEHIND, _WHOLE_RANGE, _BEYOND = 12, 800, 40
_ROUNDING, _LEAST_DROP = 1e3, 1e-14  # a drop counts from so many epsilons a row, and this besides
_SLIGHT, _SLIGHT_A_ROW = 1e-2, 1e-5  # a run must end in drops so small; each row adds its rounding
_RUN = 4  # this many drops in constant ratio are not chance
_RATIOS, _WOBBLE = (0.01, 0.9), 0.4  # their range, and the most that one's logarithm may change
_LOWER = 1e-6  # a point behind that is lower by this much is worth a restart
# A fall with no bottom has so many drops of at least this size, the last of which is this share of
# the first. The very last few before overflow are left out.
_FALLS, _FALL, _UNDIMINISHED, _OVERFLOWING = 12, 1e-3, 0.9, 4


class Limit(NamedTuple):
    """A way out along which the loss falls all the way."""

    exit: Exit
    bottomless: bool = False  # the loss has no infimum there
    unstable: bool = False  # rounding error grows without bound beyond the point of rest


class Scan:
    """The limits that have been reached."""

    def __init__(self, x: Floats, start: Floats) -> None:
        self._start = start
        self.limits: list[Limit] = []
        self.resting = x.copy()  # moved to rest beside them
        self.lower: Floats | None = None  # a lower point that was passed on the way
        self.uphill: list[Floats] = []  # the ways out along which the loss turns up, however little

    @property
    def held(self) -> Indices | None:
        return _entries(self.limits)

    @property
    def bottomless(self) -> Indices | None:
        return _entries([limit for limit in self.limits if limit.bottomless])

    @property
    def free(self) -> Mask:
        """Holding one coordinate of each exit holds the parameter at its limit."""
        free = np.ones(len(self.resting), bool)
        for coordinates in sorted((limit.exit.coordinates for limit in self.limits), key=len):
            free[coordinates[np.argmax(free[coordinates])]] = False
        return free

    def vanished(self, jacobi_scale: Floats) -> Mask:
        """Covariances between two variances at zero. A finite step in one is lost in rounding."""
        shared = [k for limit in self.limits for k in limit.exit.shared]
        between = np.bincount(np.array(shared, int), minlength=len(jacobi_scale)) == 2
        return between & (np.abs(self.resting) * jacobi_scale < _SLIGHT)

    def travelled(self, exit: Exit) -> float:
        return float(
            np.min(exit.sign * (self.resting[exit.coordinates] - self._start[exit.coordinates]))
        )

    def depths(self, exit: Exit) -> Floats:
        """An even number of unit steps, so placed that any start comes to rest at one point."""
        behind = min(max(self.travelled(exit), 0) + _BEHIND, _WHOLE_RANGE)
        depths = np.arange(-behind // 2 * 2, _BEYOND, dtype=float)
        return depths - exit.sign * self.resting[exit.coordinates[0]] % 1

    def record(self, exit: Exit, depths: Floats, values: Floats, rest: int | None) -> None:
        """What the loss at these `depths` shows, given where it levels off if it does."""
        now = _nearest(depths)
        travelled = self.travelled(exit)
        if rest is not None:
            wild = bool((np.abs(values[rest:] - values[rest]) > 1).any())
            self.limits.append(Limit(exit, unstable=wild))
            self.resting[exit.coordinates] += exit.sign * depths[rest]
        elif _keeps_falling(values[depths + travelled > _BEHIND]):
            self.limits.append(Limit(exit, bottomless=True))
        elif (
            travelled > 0
            and np.nanmin(values[: now + 1], initial=np.inf) + _LOWER < values[now] < np.inf
        ):
            self.lower = self.resting.copy() if self.lower is None else self.lower
            depth = depths[np.nanargmin(values[: now + 1])]
            self.lower[exit.coordinates] = self.resting[exit.coordinates] + exit.sign * depth


def find_limits(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, screening: Screening
) -> Scan:
    """Exits in the blocks are followed together, and the others one at a time."""
    scan = Scan(x, start)
    blocks = screening.blocks
    magnitude = curvature.here.magnitude
    block = blocks.numbers
    suspect = np.append(screening.suspect, True)[block]  # what is in no block always is
    suspect |= (np.abs(x - start) >= TRAVELLED) & (not blocks.independent)
    rounds: defaultdict[int, list[Exit]] = defaultdict(list)
    taken: Counter[int] = Counter()
    for exit in objective.exits if (suspect & objective.logarithmic).any() else ():
        first = exit.coordinates[0]
        last = exit.coordinates[-1]
        if not suspect[first] or (travelled := scan.travelled(exit)) < -TRAVELLED:
            continue
        if block[first] == block[last] >= 0:
            rounds[taken[block[first]]] += [exit] * bool(screening.suspect[block[first]])
            taken[block[first]] += 1
        elif travelled >= TRAVELLED or not curvature.along(exit.ray(len(x))) > FAR_FROM_A_LIMIT:
            _follow(objective, scan, exit, magnitude)
    rows = objective.count / max(len(blocks.coordinates), 1)
    floor, slight = _scales(objective.epsilon, min(magnitude, rows), rows)
    for exits in filter(None, rounds.values()):
        for exit, depths, values in _together(objective, scan, exits):
            scan.record(exit, depths, values, _levels_off(values, _nearest(depths), floor, slight))
    return scan


def _follow(objective: Smooth, scan: Scan, exit: Exit, magnitude: float) -> None:
    floor, slight = _scales(objective.epsilon, min(magnitude, objective.count), objective.count)
    depths = scan.depths(exit)
    ray = exit.ray(objective.size)
    values = values_at(objective, (scan.resting + depth * ray for depth in depths))
    rest = _levels_off(values, _nearest(depths), floor, slight)
    first = _nearest(depths) if rest is None else rest
    rises = np.diff(values[first:])
    for k in np.flatnonzero(rises > floor)[:1]:  # is the first rise more than rounding error?
        error = noise(objective, scan.resting + depths[first + k + 1] * ray, LOG_STEP * ray)
        if 0 < rounding.SAFETY * error < rises[k]:
            scan.uphill.append(ray)
            rest = None
    # A fall may also be cut off by cancellation, long before anything overflows.
    if rest is None and (end := _end_of_steady_fall(values, depths + scan.travelled(exit))):
        beyond = scan.resting + depths[end + 1] * ray
        error = max(noise(objective, beyond, LOG_STEP * ray), objective.noise(beyond))
        if rounding.SAFETY * error > values[end - 1] - values[end]:
            scan.limits.append(Limit(exit, bottomless=True))
            return
    scan.record(exit, depths, values, rest)


def _together(
    objective: Smooth, scan: Scan, exits: list[Exit]
) -> Iterator[tuple[Exit, Floats, Floats]]:
    """The loss along one exit of each of several blocks, by integrating its slope."""
    own = [scan.depths(exit) for exit in exits]
    length = max(map(len, own))
    depths = np.array([each[0] for each in own])[:, None] + np.arange(length)
    owner = np.repeat(np.arange(len(exits)), [len(exit.coordinates) for exit in exits])
    coordinates = np.concatenate([exit.coordinates for exit in exits])
    signs = np.array([exit.sign for exit in exits])[owner]
    slopes = np.empty(depths.shape)
    for k in range(length):
        point = scan.resting.copy()
        point[coordinates] += signs * depths[owner, k]
        slopes[:, k] = np.bincount(owner, signs * objective.gradient(point).gradient[coordinates])
    for exit, mine, rises in zip(exits, own, (slopes[:, 1:] + slopes[:, :-1]) / 2):
        now = _nearest(mine)
        rises = rises[: len(mine) - 1]
        behind = -np.nancumsum(rises[:now][::-1])[::-1]
        onward = np.cumsum(rises[now:])
        lost = ~np.isfinite(np.append(0, rises))  # the sum behind passes over these
        yield exit, mine, np.where(lost, np.nan, np.concatenate([behind, [0], onward]))


def resting_place(objective: Smooth, values: Floats) -> int | None:
    """Where these losses, at unit steps along some way, have sunk to a finite infimum."""
    floor, slight = _scales(objective.epsilon, objective.count, objective.count)
    rest = _levels_off(values, len(values) - 1, floor, slight)
    return None if rest is None or (values[rest:] > values[rest] + slight).any() else rest


def _scales(epsilon: float, magnitude: float, rows: float) -> tuple[float, float]:
    """The least drop that is more than rounding, and the most at which a descent may end."""
    return _ROUNDING * epsilon * magnitude + _LEAST_DROP, max(_SLIGHT, _SLIGHT_A_ROW * rows)


def _nearest(depths: Floats) -> int:
    return int(np.argmin(np.abs(depths)))


def _entries(limits: list[Limit]) -> Indices | None:
    return np.concatenate([limit.exit.entries for limit in limits]) if limits else None


def _levels_off(values: Floats, now: int, floor: float, slight: float) -> int | None:
    """The last clean point of a geometric descent to a finite infimum, if there is one.

    Past it rounding takes over, and can take the loss below its true infimum.
    """
    drops = -np.diff(values)
    ratios = drops[1:] / drops[:-1]
    shrinking = (ratios > _RATIOS[0]) & (ratios < _RATIOS[1]) & (np.abs(drops[1:]) > floor)
    steady = shrinking[1:] & shrinking[:-1] & (np.abs(np.log(ratios[1:] / ratios[:-1])) < _WOBBLE)
    ends = _RUN + np.flatnonzero(np.convolve(steady, np.ones(_RUN - 2), "valid") == _RUN - 2)
    ends = ends[np.abs(drops[ends - 1]) < slight]  # gross errors have patterns of their own
    if not len(ends) or drops[ends[-1] - 1] < 0 or (drops[now : ends[-1]] < -floor).any():
        return None
    return int(ends[-1])


def _keeps_falling(values: Floats) -> bool:
    """Whether the last finite stretch of the loss falls at an undiminished rate.

    It is given only what lies far out, since a loss may also fall right up to a nearby wall.
    """
    finite = np.flatnonzero(np.isfinite(values))
    drops = -np.diff(values[finite[-_FALLS - _OVERFLOWING : -_OVERFLOWING]])
    enough = len(drops) > _FALLS - _OVERFLOWING
    return enough and bool((drops > _FALL).all() and drops[-1] > _UNDIMINISHED * drops[0])


def _end_of_steady_fall(values: Floats, distances: Floats) -> int | None:
    """The last point of a long run of equal drops, if that lies far from the start."""
    drops = -np.diff(values[:-1])
    equal = (drops[1:] > _FALL) & (np.abs(np.log(drops[1:] / drops[:-1])) < 1 - _UNDIMINISHED)
    ends = _FALLS + 1 + np.flatnonzero(np.convolve(equal, np.ones(_FALLS), "valid") == _FALLS)
    return int(ends[-1]) if len(ends) and distances[ends[-1]] > _BEHIND else None
