"""Solving a loss whose likelihood has kinks, and the verdict on where that ends.

With multipliers for signs the loss is smooth, and its gradient is a subgradient. With a pin for the
kinks that hold, it has a proper minimum just where the real loss has, so the usual verdict serves.
"""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..matrices import row_norms, singular_axes
from ..objective import rounding
from ..objective.core import Objective
from ..objective.piecewise import Piecewise
from ..progress import Progress
from ..solvers import piecewise as solver
from ..solvers.loop import Run
from ..solvers.piecewise import Ending
from ..verdict.falls import running_away
from ..verdict.limits import TRAVELLED
from ..verdict.plain import NEGLIGIBLE
from ..verdict.status import Cause, Verdict
from .outcome import Outcome, judged

_STIFFNESS = 30  # of the pin's normals; their square must outweigh any curvature across the kinks
_SAMPLE = 2000  # rows, for a fit that only has to come near
_RIGID = 1e12  # the normal that holds a coordinate of size 1, with a few digits to spare
_INVOLVED = 1e-7  # relative; a smaller part of a slope, a direction or a change is rounding


def solved(
    piecewise: Piecewise, x: Floats, start: Floats, steps: int | None, progress: Progress
) -> Outcome:
    """From `x`, for a search that began at `start`."""
    run, ending = solver.solve(
        piecewise, x, piecewise.route.steps if steps is None else steps, progress
    )
    if ending is not None:
        return _judged(piecewise, run, ending, start)
    value = run.history[-1]
    if value < rounding.RUNAWAY:
        blamed = running_away(run.x, start, piecewise.objective.gradient(run.x))
        return Outcome(run, Verdict(run.x, value, {Cause.RUNS_AWAY: blamed}))
    cause = Cause.OUT_OF_STEPS if run.steps == steps else Cause.KINK
    return Outcome(run, Verdict(run.x, value, {cause: None}))


def with_knots_held(objective: Objective, x: Floats) -> Floats | None:
    """A rough fit of everything else, if there are knots. Wild first steps would lose them.

    A broken stick's knot that has left the data's range finds no slope to bring it back.
    """
    sample = objective.sample(_SAMPLE, 0) if objective.facts.rows > _SAMPLE else objective
    piecewise = Piecewise.of(sample)
    if piecewise is None or (knots := piecewise.knots(x)).all() or not knots.any():
        return None
    held = piecewise.on(sample.pinned(x, np.diag(_RIGID / (1 + np.abs(x)))[knots]))
    return np.where(knots, x, solver.solve(held, x, piecewise.route.steps, Progress())[0].x)


def _judged(piecewise: Piecewise, run: Run, ending: Ending, start: Floats) -> Outcome:
    model, by_valley = ending
    objective = piecewise.objective
    x = run.x
    value = objective.value(x)
    signs = model.signs(by_valley).of_kinks
    shrunk = objective.logarithmic & (np.abs(x - start) > TRAVELLED)
    if shrunk.any() and model.is_rounding_error:  # an exact fit, which a scale has closed in on
        return Outcome(run, Verdict(x, value, {Cause.COLLAPSES: shrunk[:, None] * 1.0}))
    smooth = piecewise.lagrangian(signs)
    normals, level = model.pins(by_valley)
    error = rounding.SAFETY * model.error(by_valley)
    # Terms that vanish on their kinks still have slopes to round, so the tolerance may not shrink.
    pinned = smooth.pinned(x, _STIFFNESS * normals)
    negligible = max(NEGLIGIBLE, error**0.5)
    _, verdict, active = judged(pinned, run, start, negligible)
    index = np.arange(len(x)) if active is None else active.index
    # The two losses differ only if some sign is not that of its argument.
    allowed = verdict.margin + error
    doubtful = model.on_ridges.any() or piecewise.are_nested(model.touching | (abs(signs) < 1))
    # If the model sees no way down and the loss itself does, it has a kink of some other form.
    if doubtful or verdict.cause is Cause.SHORT or not abs(value - smooth.value(x)) <= allowed:
        return Outcome(run, Verdict(x, value, {Cause.KINK: None}))

    holding = model.slopes[model.holding(by_valley)]
    on_kinks = (1 / row_norms(holding, model.unit)) @ abs(holding) * model.unit > _INVOLVED
    if verdict.factor is not None and verdict.factor.size and len(normals):
        lengths, axes = singular_axes(_STIFFNESS * normals[:, index] @ verdict.factor)
        verdict = verdict._replace(factor=verdict.factor @ axes[:, lengths < _INVOLVED])
    if verdict.status.proper:  # it may have been moved to rest beside a limit
        x = verdict.x if active is None else active.embed(verdict.x)
    if level.size:
        moving = _moving(level, model.unit)
        optima = _Optima.around(x, start, level, ending)
        blamed = moving[index, None] * 1.0
        if optima is None:
            verdict = verdict.also(Cause.FLAT, blamed)
            on_kinks = on_kinks & ~moving
        else:
            verdict = verdict.also(Cause.INTERVAL, blamed)._replace(ends=optima.ends)
            x = optima.middle if objective.value(optima.middle) <= value + allowed else x
            on_kinks |= moving
    value = value if x is run.x else objective.value(x)
    verdict = verdict._replace(x=x[index], value=value, on_kinks=on_kinks, restart=None)
    return Outcome(run._replace(x=x), verdict, active)


def _moving(directions: Floats, unit: Floats) -> Mask:
    sizes = np.abs(directions / unit[:, None])
    return np.asarray((sizes > _INVOLVED * sizes.max(axis=0)).any(axis=1))


class _Optima(NamedTuple):
    middle: Floats
    ends: Floats | None  # if they lie along one line

    @classmethod
    def around(cls, x: Floats, start: Floats, level: Floats, ending: Ending) -> "_Optima | None":
        """None unless kinks close off the `level` directions both ways."""
        model, signs = ending
        unit = model.unit
        sizes = row_norms(model.slopes, model.unit)
        level = level * _moving(level, unit)[:, None]
        # Separated classes are open along the way that the solver came.
        onward = level @ np.linalg.lstsq(level / unit[:, None], (x - start) / unit)[0]
        for way in filter(np.any, [onward, *level.T]):
            changes = model.slopes @ way
            met = np.abs(changes) > _INVOLVED * sizes * np.linalg.norm(way / unit)
            sides = signs[met] * changes[met]
            reaches = -(model.offsets + model.slopes @ (x - model.x))[met] / changes[met]
            if (sides > 0).all() or (sides < 0).all():
                return None
            ends = x + np.outer([reaches[sides > 0].max(), reaches[sides < 0].min()], way)
            x = ends.mean(axis=0)
        return cls(x, ends if level.shape[1] == 1 else None)
