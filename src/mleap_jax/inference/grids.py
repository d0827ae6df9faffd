"""The profiled loss on a grid, as many fits side by side."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..common import ConvergenceWarning, Floats, Indices, TooLargeError
from ..data import as_floats
from ..fitting.result import Fit
from ..fitting.stacked import solve_held
from ..objective.generic import generic
from ..objective.scaling import whitening
from ..progress import Progress
from .guards import require_estimates
from .holding import Held, one_entry, warn_of_better

# A point on a limit stands for one so near it: in standard errors, and relative to the limit.
_INSIDE, _DISTINCT = 1e-8, 1e-9
# In standard errors: how far a quadratic is trusted, and a start's offset from what it predicts.
_PREDICTED, _NUDGE = 5, 0.02
_MOST_NUMBERS = 2**27  # in the solutions at all the points, which take 1 GiB


def profile(fit: Fit, grids: Mapping[str, ArrayLike], *, progress: bool | None = None) -> Floats:
    """The rise in the loss with one or two parameters held on a grid, and the rest fitted.

    The result has an axis for each name, in order. It is infinite where the parameters cannot be,
    and NaN, with a warning, where a fit fails. With a robust covariance it is divided by their
    mean design effect.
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
    with fit._working():
        held = Held(fit, entries)
        rise = np.full(len(points), np.inf)
        held.require_scale()
        least, most = held.limits
        possible = ((points >= least) & (points <= most)).all(axis=1)
        margin = np.maximum(_INSIDE * held.scale, _DISTINCT * np.abs(points[possible]))
        if possible.any():
            with Progress(progress, "fit", int(possible.sum())) as bar:
                rise[possible] = _rises(
                    held, points[possible].clip(least + margin, most - margin), bar
                )
    better = held.better_optimum
    if better:
        warn_of_better(fit, better, stacklevel=3)
    elif failed := np.isnan(rise).sum():
        message = f"The profile did not converge at {failed} of {len(rise)} points, which are NaN."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return rise.reshape(shape)


def _rises(held: Held, targets: Floats, bar: Progress) -> Floats:
    centre = held.problem.start
    places = (targets - held.estimate) / held.scale
    rise = np.full(len(targets), np.nan)
    solutions = np.tile(centre, (len(targets), 1))
    for points, x, loss in _side_by_side(held, targets):
        solutions[points] = x
        rise[points] = held.rise_to(loss)
        bar.advance(len(points))
    # The others go alone, outwards from the estimate, each from the nearest that is known.
    for k in sorted(np.flatnonzero(np.isnan(rise)), key=lambda k: places[k] @ places[k]):
        distances = np.where(np.isfinite(rise), np.sum((places - places[k]) ** 2, axis=1), np.inf)
        start = solutions[distances.argmin()] if distances.min() < places[k] @ places[k] else centre
        rest = held.rest(targets[k], start)
        rise[k] = np.nan if rest.failed else rest.rise if rest.reached else np.inf
        solutions[k] = rest.x
        bar.advance(1)
    lowest = np.argmin(np.nan_to_num(rise, nan=np.inf))
    held.note(rise[lowest], targets[lowest])
    return rise


def _side_by_side(held: Held, targets: Floats) -> Iterable[tuple[Indices, Floats, Floats]]:
    """Around a regular optimum, where each entry has a free coordinate that can simply be held."""
    fit = held.fit
    objective = held.problem.objective
    centre = held.problem.start
    own = held.own_coordinates(targets)
    regular = fit.status.proper and objective.plan.stacked
    if not regular or len(own) < len(held.entries):
        return ()
    hessian = objective.hessian(centre).hessian
    kept = np.isin(np.arange(len(centre)), list(own))
    free_root = whitening(hessian, objective.epsilon)[0] * held.design_effect**0.5
    slopes = objective.push(centre, free_root)[1][held.entries]
    # Each starts where a quadratic would have it, but off any point of symmetry.
    moves = (targets - held.estimate) / held.scale @ np.linalg.pinv(slopes.T / held.scale)
    moves *= _PREDICTED / np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), _PREDICTED)
    starts = centre + (moves + _NUDGE * generic(len(centre))) @ free_root.T
    starts[:, list(own)] = np.column_stack(list(own.values()))
    return solve_held(objective, starts, kept, hessian, held.design_effect)
