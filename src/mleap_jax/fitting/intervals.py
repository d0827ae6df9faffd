"""Flat directions that atoms close off both ways, as they do for the median of an even number."""

from typing import NamedTuple

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats
from ..matrices import row_norms
from ..objective.tangents import Tangents
from ..solvers.sequential import Ending
from ..verdict.status import Cause, Surface, Verdict

LEVEL = Cause.FLAT, Cause.ESCAPES  # the Lagrangian goes on where the loss would meet an atom
_INVOLVED = 1e-7  # relative; a smaller part of a change is rounding


class Middle(NamedTuple):
    x: Floats
    verdict: Verdict
    surface: Surface


def between_atoms(
    x: Floats, verdict: Verdict, surface: Surface, face: Tangents, ending: Ending, start: Floats
) -> Middle:
    """Given a verdict that the `face` is flat. It stands if some way along it is open."""
    assert verdict.undetermined is not None
    flat = verdict.undetermined.cleaned
    level = face.with_maxima @ flat
    unit = ending.model.units[:, None]
    level *= np.abs(level / unit) > _INVOLVED * np.abs(level / unit).max(axis=0)
    is_moving = level[: len(x)].any(axis=1)
    ends = _ends(x, start, level, ending)
    if ends is None:
        return Middle(x, verdict, surface._replace(on_kinks=surface.on_kinks & ~is_moving))
    middle = ends.mean(axis=0)
    if ending.model.atoms.objective.value(middle) <= verdict.value + verdict.margin:
        x = middle
    findings = {cause: each for cause, each in verdict.findings.items() if cause not in LEVEL}
    verdict = verdict._replace(findings=findings, undetermined=None).also(Cause.INTERVAL, flat)
    surface = surface._replace(on_kinks=surface.on_kinks | is_moving)
    return Middle(x, verdict, surface._replace(ends=ends if flat.shape[1] == 1 else None))


def _ends(x: Floats, start: Floats, level: Floats, ending: Ending) -> Floats | None:
    """Those along the last of the `level` directions, once x is in the middle along the others."""
    model = ending.model
    kinds = model.atoms.kinds
    unit = model.units[:, None]
    size = len(x)
    is_barrier = (model.weights != 0) & ~ending.multipliers.held & (kinds != Kind.NORM)
    slopes = model.slopes[is_barrier]
    lengths = row_norms(slopes, model.units)
    arguments = model.atoms.arguments(x)[is_barrier]
    signs = np.where(kinds == Kind.ABS, ending.multipliers.signs, -1)[is_barrier]
    # Separated classes are open along the way that the solver came.
    onward = level @ np.linalg.lstsq((level / unit)[:size], (x - start) / model.units[:size])[0]
    ends = None
    for way in filter(np.any, [onward, *level.T]):
        changes = slopes @ way
        is_met = np.abs(changes) > _INVOLVED * lengths * np.linalg.norm(way / model.units)
        is_behind = (signs * changes)[is_met] > 0
        if is_behind.all() or not is_behind.any():
            return None
        reaches = -arguments[is_met] / changes[is_met]
        limits = np.array([reaches[is_behind].max(), reaches[~is_behind].min()])
        ends = x + np.outer(limits, way[:size])
        x = ends.mean(axis=0)
        arguments = arguments + limits.mean() * changes
    return ends
