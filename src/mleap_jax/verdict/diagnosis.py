"""The full diagnosis, for a point that is not plainly a minimum, with any form of Hessian.

It only gathers findings. Which of them decides is in `status`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.forms import curvature_at
from ..curvature.interface import Curvature, Remainder
from ..curvature.undetermined import EXACT, INEXACT, Undetermined
from ..objective import rounding
from ..objective.faces import Smooth
from ..objective.generic import generic
from . import escapes, falls
from .frames import Frame, whiten
from .jumps import find_jumps
from .limits import Scan, find_limits
from .plain import tolerance
from .probes import Probe
from .screening import Screening, screen
from .status import Cause, Restart, Verdict

_DOWNHILL_LENGTHS = (1e-4, 1e-2, 1.0)  # standard errors, tried along negative curvature
_SETTLED = 1e-3  # standard errors; beside an escape there is no optimum to come nearer to
_NOTHING_LEFT = 1e-6  # of the loss's magnitude, when every row is fitted with certainty
_TOO_COARSE = 0.03  # standard errors of rounding in float32 parameters
_LEVEL = 0.1  # standard errors; with less slope than this, negative curvature makes a saddle
_WORTH_POLISHING = 1e-4  # of the negligible distance


def diagnose(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, allowed: float
) -> Verdict:
    here = curvature.here
    if here.value < rounding.RUNAWAY:
        return Verdict(x, here.value, {Cause.RUNS_AWAY: falls.running_away(x, start, here)})

    screening = screen(objective, x, start, curvature, np.ones(len(x), bool))
    scan = find_limits(objective, x, start, curvature, screening)
    if scan.bottomless is not None:
        return Verdict(x, here.value, {Cause.COLLAPSES: None}, held=scan.bottomless)
    if scan.limits:
        x = scan.resting
        curvature = curvature_at(objective, scan.resting)
    if not curvature.finite:
        return falls.at_edge(objective, x, start, curvature.here.value)
    blamed = falls.collapsing(objective, x, start, curvature, screening.blocks)
    if blamed is not None:
        return Verdict(x, curvature.here.value, {Cause.COLLAPSES: blamed})

    if falls.is_against_an_edge(objective, x, start, curvature, scan.free):
        return falls.at_edge(objective, x, start, curvature.here.value)
    free = scan.free & ~(scan.vanished(curvature.jacobi_scale) & objective.by_differences)
    if not free.all():
        screening = screen(objective, x, start, curvature, free)
    probe = Probe(objective, x, curvature, free & (screening.escape == 0))
    survey = _survey(probe, screening, free, start, scan.uphill)
    # Blocks have been tried by themselves already.
    tried = screening.blocks.scatter(screening.blocks.present)
    alone = escapes.alone(probe, survey.escape * ~tried, screening.escape)
    if alone.any():
        # With those set aside, flat and sound directions come out unmixed with them.
        screening = screening._replace(escape=screening.escape + alone)
        survey = _survey(probe, screening, free & (alone == 0), start, scan.uphill)
    return _Evidence(probe, screening, survey, scan, allowed).verdict(start)


class _Survey(NamedTuple):
    """What the loss itself shows along the directions outside the blocks."""

    frame: Frame
    sound: Mask  # the rising directions whose curvature it bears out
    doubtful: Floats  # all the other directions
    rough: Cause | None
    escape: Floats  # zero if there is none
    curved: bool
    remainder: Remainder


def _survey(
    probe: Probe, screening: Screening, free: Mask, start: Floats, uphill: list[Floats]
) -> _Survey:
    displacement = probe.x - start
    remainder = probe.curvature.remainder(free, screening.blocks, screening.sound, displacement)
    if screening.unexplained.any():  # no block escapes by itself, yet they may with the rest
        basis = np.column_stack([remainder.basis, screening.unexplained])
        remainder = remainder._replace(basis=basis, hessian=None)
    frame = whiten(probe.objective, probe.x, remainder, probe.jacobi_scale)
    if remainder.step is not None and remainder.flat is not None:
        rising = np.hstack([frame.rising, remainder.step])
        frame = Frame(rising, frame.falling, np.hstack([frame.null, remainder.flat]))
    rough = probe.roughness() if probe.free.any() else None
    sound = np.array([probe.is_quadratic(direction) for direction in frame.rising.T], bool)

    def doubtful() -> Floats:
        return np.hstack([frame.rising[:, ~sound], frame.falling, frame.null])

    escape = escapes.find(
        probe, doubtful(), frame.rising[:, ~sound], start, screening.escape, uphill
    )
    if not escape.any() and not sound.all():
        sound |= probe.curvature_is_steady(frame.rising)
    for direction in filter(np.any, [*frame.falling.T, screening.falling]):
        for length in _DOWNHILL_LENGTHS:
            probe.around(length * direction)
    curved = not escape.any() and sum(map(probe.is_curved, doubtful().T)) > 0
    return _Survey(frame, sound, doubtful(), rough, escape, curved, remainder)


@dataclass(frozen=True)
class _Evidence:
    """All that has been seen at one point, and what follows from it."""

    probe: Probe
    screening: Screening
    survey: _Survey
    scan: Scan
    allowed: float

    def verdict(self, start: Floats) -> Verdict:
        probe = self.probe
        verdict = self._measurements()
        if self._is_escaping:
            verdict = verdict.also(Cause.ESCAPES, self._escaping_directions())
            if probe.here.magnitude < _NOTHING_LEFT:
                return verdict._replace(factor=None, solvable=None)
        elif self.survey.rough is Cause.EDGE:
            return falls.at_edge(probe.objective, probe.x, start, probe.here.value)
        elif not all(limit.exit.finite for limit in self.scan.limits):
            verdict = verdict.also(Cause.ESCAPES)
        verdict = self._with_degeneracies(verdict)
        is_float32 = probe.objective.epsilon > np.finfo(float).eps
        if is_float32 and probe.resolution > _TOO_COARSE:
            return verdict.also(Cause.IMPRECISE)
        if self._is_stationary:
            is_worth_polishing = self._distance > _WORTH_POLISHING * self._negligible
            if verdict.status.proper and is_worth_polishing:
                return verdict._replace(restart=self._restart(probe.x, self._factor))
            return verdict
        return self._falling_short(verdict)

    @cached_property
    def _is_escaping(self) -> bool:
        return bool(self.survey.escape.any() or self.screening.escape.any())

    @cached_property
    def _sound(self) -> Floats:
        """The directions outside the blocks whose curvature is real, one standard error long."""
        return self.survey.frame.rising[:, self.survey.sound]

    @cached_property
    def _rising(self) -> Floats:
        """Without an interior's step, which was there to be tried. A factor stands for that."""
        rising = self.survey.frame.rising
        step = self.survey.remainder.step
        return rising if step is None else rising[:, : rising.shape[1] - step.shape[1]]

    @cached_property
    def _factor(self) -> Floats:
        return self._rising[:, self.survey.sound[: self._rising.shape[1]]]

    def _slope_along(self, basis: Floats) -> float:
        """With the blocks' own."""
        slope = np.linalg.norm(self.probe.here.gradient @ basis)
        return float(np.hypot(slope, self.screening.distance))

    @cached_property
    def _distance(self) -> float:
        return self._slope_along(self._sound)

    @cached_property
    def _negligible(self) -> float:
        """The distance that is as good as none."""
        probe = self.probe
        epsilon = probe.objective.epsilon
        condition = float(np.linalg.norm(probe.jacobi_scale[:, None] * self._sound))
        return max(
            self.allowed,
            tolerance(probe.here.magnitude, probe.objective.count, epsilon, probe.resolution),
            rounding.gradient_error(probe.resolution, condition, epsilon),
            _SETTLED * self._is_escaping,
        )

    @property
    def _found_lower(self) -> bool:
        return self.probe.drop > self._negligible**2

    @property
    def _is_stationary(self) -> bool:
        if self._found_lower or self._distance > self._negligible or self.scan.lower is not None:
            return False
        return self._is_escaping or self.survey.rough is None

    def _measurements(self) -> Verdict:
        """A verdict with no findings yet."""
        probe = self.probe
        remainder = self.survey.remainder
        verdict = Verdict(
            probe.x,
            probe.here.value,
            findings={},
            distance=self._distance,
            local=self.screening.roots,
            interior=remainder.interior,
            undetermined=self._undetermined(),
            held=self.scan.held,
            limits=tuple(limit.exit for limit in self.scan.limits),
            curved=self.survey.curved,
            complete=remainder.complete,
            margin=probe.margin,
            unstable=tuple(limit.exit for limit in self.scan.limits if limit.unstable),
        )
        if probe.curvature.factored:
            return verdict._replace(factor=self._factor)
        return verdict._replace(solvable=self.screening.sound[:, 0])

    def _undetermined(self) -> Undetermined | None:
        probe = self.probe
        is_set_aside = probe.free & (self.screening.escape != 0)
        aside = is_set_aside * generic(len(probe.x)) / probe.jacobi_scale
        accuracy = INEXACT if self._is_escaping or self.survey.curved else EXACT
        found = Undetermined.of(
            np.column_stack([self.survey.doubtful, self.screening.doubtful, aside]),
            1 / probe.jacobi_scale,
            escapes.least_share(accuracy, probe.objective.epsilon),
        )
        return found if found.directions.size else None

    def _escaping_directions(self) -> Floats:
        in_blocks = self.screening.escape
        elsewhere = escapes.essential(self.probe, self.survey.escape, in_blocks)
        return np.column_stack([each for each in (elsewhere, in_blocks) if each.any()])

    def _with_degeneracies(self, verdict: Verdict) -> Verdict:
        if verdict.undetermined is not None:
            verdict = verdict.also(Cause.FLAT, verdict.undetermined.cleaned)
            jumping = find_jumps(self.probe)
            if jumping.any():
                verdict = verdict.also(Cause.STEPS, jumping[:, None] * 1.0)
        if self.scan.limits:
            verdict = verdict.also(Cause.AT_LIMIT)
        return verdict

    def _falling_short(self, verdict: Verdict) -> Verdict:
        """With the reason that this is no minimum, and the way on."""
        frame = self.survey.frame
        curving = np.hstack([frame.rising, frame.falling])
        slope = self._slope_along(self._sound if self.survey.escape.any() else curving)
        if (frame.falling.size or self.screening.saddle) and slope < _LEVEL:
            verdict = verdict.also(Cause.SADDLE)
        verdict = verdict.also(self.survey.rough or Cause.SHORT)
        distance = max(self._distance, np.sqrt(2 * self.probe.drop))
        return verdict._replace(distance=distance, restart=self._way_on())

    def _way_on(self) -> Restart:
        survey = self.survey
        lowest = self.probe.lowest
        if self.scan.lower is not None:
            return Restart(self.scan.lower)
        is_doubted = self._is_escaping or survey.frame.null.size or not survey.sound.all()
        if self._found_lower and is_doubted:
            return Restart(lowest)
        if survey.escape.any():
            return self._restart(lowest, self._factor)
        return self._restart(lowest, np.hstack([self._rising, survey.frame.falling]))

    def _restart(self, x: Floats, basis: Floats) -> Restart:
        free = self.scan.free
        if self.survey.remainder.spanned is not None:
            free &= ~self.survey.remainder.spanned
        return Restart(x, basis, self.probe.margin, free)
