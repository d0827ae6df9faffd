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

    def difference(direction: Floats, step: float) -> Floats:
        ahead, behind = (evaluate(x + side * direction).gradient for side in (step, -step))
        return (ahead - behind) / (2 * step)

    hessian = np.zeros(directions.shape)
    for k in np.flatnonzero(directions.any(axis=0)):
        direction = directions[:, k]
        longest = _LONGEST_STEP / np.max(np.abs(direction) / (1 + np.abs(x)))
        curvature = abs(direction @ difference(direction, _TRIAL_STEP * longest))
        hessian[:, k] = difference(direction, np.fmin(_STEP / np.sqrt(curvature), longest))
    return evaluate(x)._replace(hessian=hessian)
