"""Whether the loss falls right up to the edge of its support, as it does for a uniform's ends."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.interface import Curvature
from ..objective.active_set import Smooth
from ..objective.generic import generic
from . import falls
from .status import Cause, Verdict
from .sweeps import Sweep, sweeps_of

_INSIDE = 16  # roundings, by which to rest inside a wall: `a + (b - a)` must not fall beyond it
_NEAR = 1e-6  # standard errors; a solver that a wall has stopped is much nearer than this
_PRESSING = 1e-6  # a slope per standard error; overflow far out on a level stretch is no wall
_GROWTH, _FARTHEST = 4, 1e6  # of the steps towards a wall, and their limit in standard errors
_STEADY = 0.5  # how much the slope may change just inside a wall
_POLE = 0.8  # of slope × distance, kept on the way in; a logarithm keeps all of it
_MOST_SWEEPS = 300  # each takes some 100 evaluations


class Walls(NamedTuple):
    """The coordinates that are pressed against one."""

    met: Mask
    resting: Floats  # just inside them all


def find_walls(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, free: Mask
) -> Walls | Verdict:
    """Follow each coordinate downhill, if a wall is near at all. A verdict if none can rest."""
    gradient = curvature.here.gradient
    value = curvature.here.value
    met, poles = np.zeros((2, len(x)), bool)
    unit = np.minimum(1 / curvature.jacobi_scale, 1 + np.abs(x))
    gap = _INSIDE * objective.epsilon * np.max([np.abs(x), np.abs(x - start), unit], axis=0)
    near = np.maximum(_NEAR * unit, _INSIDE * gap)
    downhill = -np.sign(gradient) * (free & (np.abs(gradient * unit) > _PRESSING))
    move = downhill * near
    if not downhill.any() or np.isfinite(objective.values(x + move, x - move)).all():
        return Walls(met, x)
    sweeps = sweeps_of(objective, free)
    sloping = [sweep for sweep in sweeps if downhill[sweep.members].any()]
    if len(sloping) > _MOST_SWEEPS:
        return falls.at_edge(objective, x, start, value)

    approach = _Approach(objective, downhill, unit, near, gap)
    resting = x
    for sweep in sloping:
        resting, met[sweep.members], poles[sweep.members] = approach.rest(sweep, resting)
    if poles.any():
        return Verdict(x, value, {Cause.COLLAPSES: poles[:, None] * 1.0})
    if not np.isfinite(objective.value(resting)):  # the wall was not in the rows that seemed to be
        return falls.at_edge(objective, x, start, value)
    for sweep in (sweep for sweep in sloping if met[sweep.members].any()):
        for other in (other for other in sweeps[:_MOST_SWEEPS] if other is not sweep):
            shifting = approach.shifting(sweep, other, met, resting)
            if shifting.any():
                involved = np.zeros((len(x), 1))
                involved[sweep.members[shifting]] = involved[other.members] = 1
                outside = sweep.moved(resting, shifting * (2 * gap * downhill)[sweep.members])
                return Verdict(x, value, {Cause.OBLIQUE_WALL: involved}, outside=outside)
    return Walls(met, resting)


@dataclass(frozen=True)
class _Approach:
    """Each coordinate's way downhill, and the lengths by which it is judged."""

    objective: Smooth
    downhill: Floats  # ±1, or 0 where there is no slope
    unit: Floats
    near: Floats
    gap: Floats  # between a wall and a point at rest

    def rest(self, sweep: Sweep, x: Floats) -> tuple[Floats, Mask, Mask]:
        """`x` with members moved up to their walls; which those are; and which met a pole."""
        unit, near, gap = (each[sweep.members] for each in (self.unit, self.near, self.gap))
        reach, walled = self._reach(sweep, x)
        if not walled.any():
            return x, walled, walled
        at, before = (self._slopes(sweep, x, (reach - gap - t) * walled) for t in (0, near))
        met = walled & (at * unit < -_PRESSING) & (np.abs(at - before) < _STEADY * np.abs(at))
        pole = walled & (at * gap < np.minimum(_POLE * before * (gap + near), -_PRESSING))
        return self._onward(sweep, x, (reach - gap) * met), met, pole

    def shifting(self, sweep: Sweep, other: Sweep, met: Mask, x: Floats) -> Mask:
        """The members whose wall does not stay put as `other` moves each way that is open to it."""
        nudge = (self.near * generic(len(x)))[other.members]
        walled = met[sweep.members]
        beyond = 2 * self.gap[sweep.members] * walled
        for side in (1,) if met[other.members].all() else (1, -1):
            sides = np.where(met, -self.downhill, side)[other.members]
            moved = other.moved(x, sides * nudge)
            stays = sweep.possible(moved) & ~sweep.possible(self._onward(sweep, moved, beyond))
            shifting = walled & ~stays
            if shifting.any():
                break
        return shifting

    def _reach(self, sweep: Sweep, x: Floats) -> tuple[Floats, Mask]:
        """How far the loss stays finite, and the members for which it falls all the way there."""
        unit, outer, gap = (each[sweep.members] for each in (self.unit, self.near, self.gap))
        going = self.downhill[sweep.members] != 0
        inner = np.zeros(len(going))
        walled = np.zeros(len(going), bool)
        while going.any():
            walled |= going & ~sweep.possible(self._onward(sweep, x, outer * going))
            going &= ~walled & (outer < _FARTHEST * unit)
            going &= self._slopes(sweep, x, outer * going) <= 0
            inner, outer = np.where(going, [outer, _GROWTH * outer], [inner, outer])
        while True:
            middle = (inner + outer) / 2
            wide = walled & (outer - inner > gap / _INSIDE) & (inner < middle) & (middle < outer)
            if not wide.any():
                return inner, walled
            possible = sweep.possible(self._onward(sweep, x, middle * wide))
            inner = np.where(wide & possible, middle, inner)
            outer = np.where(wide & ~possible, middle, outer)

    def _onward(self, sweep: Sweep, x: Floats, lengths: Floats) -> Floats:
        return sweep.moved(x, lengths * self.downhill[sweep.members])

    def _slopes(self, sweep: Sweep, x: Floats, lengths: Floats) -> Floats:
        gradient = self.objective.gradient(self._onward(sweep, x, lengths)).gradient
        return (gradient * self.downhill)[sweep.members]
