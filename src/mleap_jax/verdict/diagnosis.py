"""The full diagnosis, for a point that is not plainly a minimum, with any form of Hessian.

It only gathers findings. Which of them decides is in `status`.
"""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.forms import curvature_at
from ..curvature.interface import Curvature, Remainder
from ..curvature.undetermined import Undetermined
from ..objective import rounding
from ..objective.active_set import Smooth
from ..objective.generic import generic
from . import escapes, falls
from .frames import Frame, whiten
from .jumps import find_jumps
from .limits import Scan, find_limits
from .plain import tolerance
from .probes import Probe
from .screening import Screening, screen
from .status import Cause, Restart, Verdict
from .walls import Walls, find_walls

# A component of a direction below this share of the largest is error: for a straight flat
# direction, which is found exactly, and for one that escapes or bends, which is not.
_EXACT, _INEXACT = 1e-7, 1e-4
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

    walls = find_walls(objective, x, start, curvature, scan.free)
    if isinstance(walls, Verdict):
        return walls
    if walls.met.any():
        x = walls.resting
        curvature = curvature_at(objective, walls.resting)
    free = (
        scan.free & ~walls.met & ~(scan.vanished(curvature.jacobi_scale) & objective.by_differences)
    )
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
    return _conclusion(probe, screening, survey, scan, walls, start, allowed)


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


def _conclusion(
    probe: Probe,
    screening: Screening,
    survey: _Survey,
    scan: Scan,
    walls: Walls,
    start: Floats,
    allowed: float,
) -> Verdict:
    objective = probe.objective
    x = probe.x
    here = probe.here
    frame = survey.frame
    escaping = bool(survey.escape.any() or screening.escape.any())
    factor = frame.rising[:, survey.sound]
    remainder = survey.remainder
    factored = probe.curvature.factored
    distance = float(np.hypot(np.linalg.norm(here.gradient @ factor), screening.distance))
    condition = float(np.linalg.norm(probe.jacobi_scale[:, None] * factor))
    negligible = max(
        allowed,
        tolerance(here.magnitude, objective.count, objective.epsilon, probe.resolution),
        rounding.gradient_error(probe.resolution, condition, objective.epsilon),
        _SETTLED * escaping,
    )
    aside = (probe.free & (screening.escape != 0)) * generic(len(x)) / probe.jacobi_scale
    undetermined = Undetermined.of(
        np.column_stack([survey.doubtful, screening.doubtful, aside]),
        1 / probe.jacobi_scale,
        escapes.least_share(_INEXACT if escaping or survey.curved else _EXACT, objective.epsilon),
    )
    # An interior's step was only there to be tried. Its factor gives its covariance.
    own = frame.rising.shape[1] - (0 if remainder.step is None else remainder.step.shape[1])
    factor = frame.rising[:, :own][:, survey.sound[:own]]
    verdict = Verdict(
        x,
        here.value,
        findings={},
        distance=distance,
        factor=factor if factored else None,
        local=screening.roots,
        interior=remainder.interior,
        solvable=None if factored else screening.sound[:, 0],
        undetermined=undetermined if undetermined.directions.size else None,
        held=scan.held,
        curved=survey.curved,
        complete=remainder.complete,
        margin=probe.margin,
        unstable=tuple(limit.exit for limit in scan.limits if limit.unstable),
    )

    if escaping:
        blamed = [escapes.essential(probe, survey.escape, screening.escape), screening.escape]
        verdict = verdict.also(Cause.ESCAPES, np.column_stack([b for b in blamed if b.any()]))
        if here.magnitude < _NOTHING_LEFT:
            return verdict._replace(factor=None, solvable=None)
    elif survey.rough is Cause.EDGE:
        return falls.at_edge(objective, x, start, here.value)
    elif not all(limit.exit.finite for limit in scan.limits):
        verdict = verdict.also(Cause.ESCAPES)
    if verdict.undetermined is not None:
        verdict = verdict.also(Cause.FLAT, undetermined.cleaned)
        jumping = find_jumps(probe)
        if jumping.any():
            verdict = verdict.also(Cause.STEPS, jumping[:, None] * 1.0)
    if scan.limits:
        verdict = verdict.also(Cause.AT_LIMIT)
    if walls.met.any():
        verdict = verdict.also(Cause.AT_WALL, walls.met[:, None] * 1.0)
    if objective.epsilon > np.finfo(float).eps and probe.resolution > _TOO_COARSE:
        return verdict.also(Cause.IMPRECISE)

    free = scan.free & ~walls.met
    free = free if remainder.spanned is None else free & ~remainder.spanned
    restart = Restart(probe.lowest, factor, probe.margin, free)
    found_lower = probe.drop > negligible**2
    short = found_lower or distance > negligible or scan.lower is not None
    if not short and (escaping or survey.rough is None):
        polish = verdict.status.proper and distance > _WORTH_POLISHING * negligible
        return verdict._replace(restart=restart._replace(x=x) if polish else None)

    curving = np.hstack([frame.rising, frame.falling])
    basis = frame.rising[:, survey.sound] if survey.escape.any() else curving
    slope = np.hypot(np.linalg.norm(here.gradient @ basis), screening.distance)
    if (frame.falling.size or screening.saddle) and slope < _LEVEL:
        verdict = verdict.also(Cause.SADDLE)
    spanning = np.hstack([frame.rising[:, :own], frame.falling])
    restart = restart._replace(basis=factor if survey.escape.any() else spanning)
    doubted = escaping or frame.null.size or not survey.sound.all()
    if scan.lower is not None or (found_lower and doubted):
        # Anything may move again but what is against a wall, which would stop every step.
        unwalled = ~walls.met if walls.met.any() else None
        restart = Restart(probe.lowest if scan.lower is None else scan.lower, free=unwalled)
    distance = max(distance, np.sqrt(2 * probe.drop))
    return verdict.also(survey.rough or Cause.SHORT)._replace(distance=distance, restart=restart)
