"""Which parameters to blame where the loss has fallen out of the range of floating point."""

import numpy as np

from ..common import Floats, Mask
from ..curvature.interface import Blocks, Curvature
from ..objective.faces import Smooth
from ..objective.queries import HostEvaluation
from .status import Cause, Verdict

_SHARE_OF_FALL = 1e-3  # of the largest, for a coordinate to be named
_ONWARD = 4.0 ** np.arange(-1, 6)  # multiples of the displacement, each tried with its double
_FEWEST_POINTS, _ROUNDING = 3, 1e-9  # of finite losses on that way, and what counts as no rise
# A separated loss sinks below that of any one misfitted row, and below this share of where it was.
_MISFIT, _SUNK = 0.5, 0.9
_CLEARLY_HIGHER = 0.1  # than twice the loss, with one coordinate's travel undone
_MOST_UNDONE = 2000  # coordinates tried one by one; beyond that, all that travelled are named
# A solver that an edge has stopped is much nearer than so many standard errors, or roundings.
_NEAR, _NEAR_ROUNDINGS = 1e-6, 256
_PRESSING = 1e-6  # a slope per standard error; overflow far out on a level stretch is no edge
_PINNED = 0.03  # rounding of a parameter, in the standard errors that one row would give
_SHARPEST = 1e40  # no units make a standard error smaller than one over this
_PUSH = 1e3  # standard errors, or roundings, by which a pinned coordinate is moved
_E_FOLDS = 10  # in the curvature, that a coordinate's travel must account for
_UNPINNED = 1e-3  # standard errors of rounding in the coordinate that is to blame


def running_away(x: Floats, start: Floats, here: HostEvaluation) -> Floats:
    share = np.nan_to_num(np.abs(here.gradient * (x - start)), nan=np.inf, posinf=np.inf)
    return (share >= _SHARE_OF_FALL * share.max())[:, None] * 1.0


def at_edge(objective: Smooth, x: Floats, start: Floats, value: float) -> Verdict:
    """A plainly written likelihood overflows in its derivatives before it does in its value.

    If the value goes on falling towards zero beyond that point, the data are separated.
    """
    displacement = x - start
    pairs = [objective.values(x + t * displacement, x + 2 * t * displacement) for t in _ONWARD]
    onward = np.concatenate([[value], *pairs])
    onward = onward[: np.argmin(np.append(np.isfinite(onward), False))]
    if (
        len(onward) < _FEWEST_POINTS
        or (np.diff(onward) > _ROUNDING).any()
        or not -_ROUNDING < onward[-1] < min(_MISFIT, _SUNK * value)
    ):
        return Verdict(x, value, {Cause.EDGE: None})
    blamed = displacement != 0
    for k in np.flatnonzero(blamed) if len(x) <= _MOST_UNDONE else ():
        undone = objective.value(np.where(np.arange(len(x)) == k, start, x))
        blamed[k] = not undone < 2 * value + _CLEARLY_HIGHER
    return Verdict(x, value, {Cause.ESCAPES: blamed[:, None] * 1.0})


def collapsing(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, blocks: Blocks
) -> Floats | None:
    """The coordinates whose travel has shrunk some standard error to below rounding error."""
    jacobi_scale = curvature.jacobi_scale
    rounded = objective.epsilon * np.abs(x) * jacobi_scale
    tightness = np.where(jacobi_scale < _SHARPEST, rounded, jacobi_scale)
    rows = objective.count / max(len(blocks.coordinates), 1)  # that bear on one coordinate
    pinned = blocks.scatter(blocks.gather(tightness) >= _PINNED * np.sqrt(rows))
    pinned[np.argmax(tightness)] |= np.linalg.norm(tightness) >= _PINNED * np.sqrt(objective.count)
    if not pinned.any():
        return None
    length = _PUSH * max(rounded.max(), 1.0)
    move = pinned * length / jacobi_scale
    ahead, here, behind = (objective.gradient(x + side * move).gradient for side in (1, 0, -1))
    # The growth of log(curvature) that each coordinate's travel accounts for.
    growth = (ahead + behind - 2 * here) / length**2 * (x - start)
    blamed = (growth > _E_FOLDS) & (rounded < _UNPINNED)
    return blamed[:, None] * 1.0 if blamed.any() else None


def is_against_an_edge(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, free: Mask
) -> bool:
    """Whether the loss is not finite just downhill, as at the end of a uniform's support."""
    gradient = curvature.here.gradient
    unit = np.minimum(1 / curvature.jacobi_scale, 1 + np.abs(x))
    size = np.max([np.abs(x), np.abs(x - start), unit], axis=0)
    near = np.maximum(_NEAR * unit, _NEAR_ROUNDINGS * objective.epsilon * size)
    move = -np.sign(gradient) * near * (free & (np.abs(gradient * unit) > _PRESSING))
    return bool(move.any()) and not np.isfinite(objective.values(x + move, x - move)).all()
