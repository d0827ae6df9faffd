"""Second derivatives from differences of the gradient, for a loss that has none in JAX."""

from collections.abc import Callable

import numpy as np

from ..common import Floats
from .queries import HostEvaluation

_LONGEST_STEP = 1e-4  # relative to the coordinates, so that a flat direction stays nearby
_TRIAL_STEP = 1e-4  # relative to the longest; it only has to give the curvature roughly
_STEP = 1e-3  # in standard errors, which balances truncation against rounding


def products(
    evaluate: Callable[[Floats], HostEvaluation], x: Floats, directions: Floats
) -> HostEvaluation:
    """As `queries.products`, by central differences."""

    def difference(direction: Floats, length: float) -> Floats:
        ahead, behind = (evaluate(x + side * direction).gradient for side in (length, -length))
        return (ahead - behind) / (2 * length)

    hessian = np.zeros(directions.shape)
    for k in np.flatnonzero(directions.any(axis=0)):
        direction = directions[:, k]
        curvature = direction @ difference(direction, _TRIAL_STEP * step(x, direction, 0.0))
        hessian[:, k] = difference(direction, step(x, direction, float(curvature)))
    return evaluate(x)._replace(hessian=hessian)


def step(x: Floats, direction: Floats, curvature: float) -> float:
    """For a difference along `direction`, given roughly the loss's `curvature` there."""
    longest = _LONGEST_STEP / np.max(np.abs(direction) / (1 + np.abs(x)))
    return float(np.fmin(_STEP / np.sqrt(np.abs(curvature)), longest))
