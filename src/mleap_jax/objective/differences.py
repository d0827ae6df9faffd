"""Second derivatives from differences of the gradient, for a loss that has none in JAX."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..common import Floats
from .queries import HostEvaluation

_LONGEST_STEP = 1e-4  # relative to the coordinates, so that a flat direction stays nearby
_TRIAL_STEP = 1e-4  # relative to the longest; it only has to give the curvature roughly
_STEP = 1e-3  # in standard errors, which balances truncation against rounding
_CANCELLATION = 1e3, 1e9  # those steps allow for the first; more than the second would blur a fit
ACCURACY = 1e-10  # relative, of a direction that is found from such derivatives

Line = Callable[[float], Floats]  # a function of the distance along some direction


def products(
    evaluate: Callable[[Floats], HostEvaluation], x: Floats, directions: Floats
) -> HostEvaluation:
    """As `queries.products`."""

    def gradient(direction: Floats, length: float) -> Floats:
        return evaluate(x + length * direction).gradient

    hessian = np.zeros(directions.shape)
    for k in np.flatnonzero(directions.any(axis=0)):
        along = partial(gradient, direction := directions[:, k])
        curvature = direction @ central(along, _TRIAL_STEP * step(x, direction, 0.0))
        hessian[:, k] = extrapolated(along, step(x, direction, float(curvature)))
    return evaluate(x)._replace(hessian=hessian)


def central(along: Line, length: float) -> Floats:
    """The derivative at 0, with an error of second order."""
    return (along(length) - along(-length)) / (2 * length)


def extrapolated(along: Line, length: float) -> Floats:
    """Of fourth order. Beside a curved ridge the second-order error would pass for curvature."""
    return (4 * central(along, length) - central(along, 2 * length)) / 3


def step(x: Floats, direction: Floats, curvature: float, cancellation: float = 1.0) -> float:
    """For a difference along `direction`, given roughly the loss's `curvature` there.

    The best step grows as the cube root of the rounding error, which `cancellation` multiplies.
    """
    longest = _LONGEST_STEP / np.max(np.abs(direction) / (1 + np.abs(x)))
    clean = np.fmin(_STEP / np.sqrt(np.abs(curvature)), longest)
    return float(clean * np.cbrt(np.clip(cancellation, *_CANCELLATION) / _CANCELLATION[0]))
