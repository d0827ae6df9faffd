"""The profiled loss on a grid, as many fits side by side."""

import warnings
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..common import ConvergenceWarning, Floats, Mask, TooLargeError, full_precision
from ..data import as_floats
from ..fitting.result import Fit
from ..fitting.stacked import solve_stacks
from ..objective.penalties import Spring
from ..objective.stacks import Grid
from ..progress import Progress
from .guards import require_estimates
from .springs import Held, one_entry, warn_of_better

# In units of the loss's own curvature. The result errs by about the inverse of its square.
_STIFFNESS = 1e6
_STIFFENINGS = 1, 1e2, 1e4  # where the loss is far steeper than at the estimate
_CLOSE, _ROUNDING = 1e-4, 4e-15  # a spring's greatest yield: of its reach, and of its target
# A point on a limit stands for one so near it: in standard errors, and relative to the limit.
_INSIDE, _DISTINCT = 1e-8, 1e-9
_MOST_NUMBERS = 2**27  # in the solutions at all the points, which take 1 GiB


def profile(fit: Fit, grids: Mapping[str, ArrayLike], *, progress: bool | None = None) -> Floats:
    """The rise in the loss with one or two parameters held on a grid, and the rest fitted.

    The result has an axis for each name, in order. It is infinite where the parameters cannot be,
    and NaN, with a warning, where a fit fails.
    """
    require_estimates(fit, "profile")
    if not isinstance(grids, Mapping) or len(grids) not in (1, 2):
        raise ValueError("`profile` takes a dict from one or two names to the values for each.")
    entries = np.array([one_entry(fit, name, "grids") for name in grids])
    if len(set(entries)) < len(entries):
        raise ValueError(f"{' and '.join(grids)} are the same parameter.")
    axes = [as_floats(values, f"The grid for {name}") for name, values in grids.items()]
    if any(axis.ndim != 1 or not axis.size or not np.isfinite(axis).all() for axis in axes):
        raise ValueError("Each grid must be a list of finite numbers.")
    shape = tuple(map(len, axes))
    if np.prod(shape) * len(fit.names) > _MOST_NUMBERS:
        raise TooLargeError(f"A grid of shape {shape} would not fit in memory. Use a coarser one.")
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    with full_precision():
        held, rise = Held(fit, entries), np.full(len(points), np.inf)
        least, most = held.limits
        possible = ((points >= least) & (points <= most)).all(axis=1)
        margin = np.maximum(_INSIDE * held.scale, _DISTINCT * np.abs(points[possible]))
        if possible.any():
            with Progress(progress, "fit", int(possible.sum())) as bar:
                rise[possible] = _rises(
                    held, points[possible].clip(least + margin, most - margin), bar
                )
    if better := held.better_optimum:
        warn_of_better(fit, better, stacklevel=3)
    elif failed := np.isnan(rise).sum():
        message = f"The profile did not converge at {failed} of {len(rise)} points, which are NaN."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return rise.reshape(shape)


def _rises(held: Held, targets: Floats, bar: Progress) -> Floats:
    """A spring yields by slope / stiffness, and across that the loss rises by twice its energy."""
    objective, centre = held.problem.objective, held.problem.start
    reach = np.minimum(held.scale, np.abs(targets - held.limits[:, None]).min(axis=0))
    springs = Spring(np.broadcast_to(held.entries, targets.shape), targets, _STIFFNESS / reach**2)
    rise, solutions = np.full(len(targets), np.nan), np.tile(centre, (len(targets), 1))

    sprung = objective.with_spring(Spring(*(each[0] for each in springs)))
    packing = Grid(springs, _moved(held, solutions, targets), sprung)
    for points, found in solve_stacks(sprung, centre, packing, objective.team):
        gap = np.asarray(found.theta)[:, held.entries] - targets[points]
        energy = np.sum(springs.stiffness[points] * gap**2, axis=1) / 2
        close = _is_close(gap, targets[points], reach[points])
        rise[points[close]] = (found.loss + energy - held.fit.loss)[close]
        solutions[points] = found.x
        bar.advance(int(close.sum()))

    # The others go alone, outwards from the estimate, each from the nearest that is known.
    places = (targets - held.estimate) / held.scale
    for k in sorted(np.flatnonzero(np.isnan(rise)), key=lambda k: places[k] @ places[k]):
        distances = np.where(np.isfinite(rise), np.sum((places - places[k]) ** 2, axis=1), np.inf)
        start = solutions[distances.argmin()] if distances.min() < places[k] @ places[k] else centre
        rise[k], solutions[k] = _alone(held, targets[k], reach[k], start)
        bar.advance(1)
    lowest = np.argmin(np.nan_to_num(rise, nan=np.inf))
    held.note(rise[lowest], targets[lowest])
    return rise


def _alone(held: Held, target: Floats, reach: Floats, start: Floats) -> tuple[float, Floats]:
    """Infinite if no spring can bring the parameters to `target`."""
    (moved,) = _moved(held, start[None], target[None])
    start = moved if np.isfinite(held.problem.objective.value(moved)) else start
    for factor in _STIFFENINGS:
        stiffness = factor * _STIFFNESS / reach**2
        start, values, rise, failed, walled = held.rest(target, stiffness, start)
        if _is_close(values - target, target, reach):
            return (np.nan if failed else rise + float(stiffness @ (values - target) ** 2)), start
    return (np.nan if failed and not walled else np.inf), start


def _is_close(gap: Floats, target: Floats, reach: Floats) -> Mask:
    return np.asarray((np.abs(gap) <= _CLOSE * reach + _ROUNDING * np.abs(target)).all(axis=-1))


def _moved(held: Held, starts: Floats, targets: Floats) -> Floats:
    """With each entry that has a free coordinate to itself put on its target."""
    starts = starts.copy()
    for entry, values in zip(held.entries, targets.T):
        for leaf in held.fit._solution.layout.leaves:
            if leaf.constraint.elementwise and entry in leaf.free_entries:
                place = leaf.coordinates.start + leaf.free_entries.ravel().searchsorted(entry)
                starts[:, place] = leaf.constraint.unconstrain(values)
    return starts
