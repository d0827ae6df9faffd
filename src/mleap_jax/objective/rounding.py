"""What floating point can and cannot resolve in a loss. For NumPy and JAX arrays alike."""

from typing import Any, TypeVar

from ..common import Array
from ..linalg.dense import norm

N = TypeVar("N", bound=Array | float)  # one number for each problem

RUNAWAY = -1e40  # no proper likelihood has a loss below this
LEAST_LOSS = 1e-45  # keeps a target that is relative to the loss above zero at a perfect fit
COARSEST_RESOLUTION = 1e-3  # in standard errors; a solver takes no more than this for rounding
_GAIN_EXPONENT = 1.7  # 2 would be the rounding in a squared gradient, which is never reached
SAFETY = 30  # an effect this many times its estimated rounding error is real


def resolution(x: Array, jacobi_scale: Array, epsilon: float) -> Any:
    """How far rounding `x` moves it, in standard errors; `jacobi_scale` is √diag(H)."""
    return epsilon * norm(x * jacobi_scale)


def gradient_error(resolution: float, condition: float, epsilon: float) -> float:
    """How far rounding in the gradient can throw a Newton step, in standard errors.

    XLA may compute a residual afresh, and round it differently, for each entry of the gradient.
    Such errors do not cancel between correlated parameters. The bounds keep this from excusing
    anything but the last digits of a nearly exact fit.
    """
    return float(min(resolution * min(condition, epsilon**-0.25), epsilon**0.5))


def margin(magnitude: N, epsilon: Array | float, resolution: N | float = 0.0) -> N:
    """A change in the loss that is safely larger than its rounding error.

    Cancellation inside a term is hidden from us, so this allows for losing a third of the digits.
    """
    size: Any = magnitude
    return epsilon ** (2 / 3) * size + SAFETY * resolution * (resolution + size**0.5)


def least_gain(magnitude: N, epsilon: Array | float) -> N:
    """The predicted gain at which a gradient method stops, a little above rounding level."""
    size: Any = magnitude
    return epsilon**_GAIN_EXPONENT * size + LEAST_LOSS
