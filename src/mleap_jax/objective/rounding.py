"""What floating point can and cannot resolve in a loss. For NumPy and JAX arrays alike."""

from ..common import Array

RUNAWAY = -1e40  # no proper likelihood has a loss below this


def resolution(x: Array, sharpness: Array, epsilon: Array) -> Array:
    """How far rounding `x` moves it, in standard errors; `sharpness` is √diag(H)."""
    return epsilon * ((x * sharpness) ** 2).sum(-1) ** 0.5


def gradient_error(resolution: float, condition: float, epsilon: float) -> float:
    """How far rounding in the gradient can throw a Newton step, in standard errors.

    XLA may compute a residual afresh, and round it differently, for each entry of the gradient.
    Such errors do not cancel between correlated parameters. The bounds keep this from excusing
    anything but the last digits of a nearly exact fit.
    """
    return float(min(resolution * min(condition, epsilon**-0.25), epsilon**0.5))


def blur(magnitude: Array, epsilon: Array, resolution: Array = 0.0) -> Array:
    """A change in the loss that is safely larger than its rounding error.

    Cancellation inside a term is hidden from us, so this allows for losing a third of the digits.
    """
    return epsilon ** (2 / 3) * magnitude + 30 * resolution * (resolution + magnitude**0.5)
