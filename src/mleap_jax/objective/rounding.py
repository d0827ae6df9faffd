"""What floating point can and cannot resolve in a loss. For NumPy and JAX arrays alike."""

from ..common import Array

RUNAWAY = -1e40  # no proper likelihood has a loss below this


def resolution(x: Array, sharpness: Array, epsilon: Array) -> Array:
    """How far rounding `x` moves it, in standard errors; `sharpness` is √diag(H)."""
    return epsilon * ((x * sharpness) ** 2).sum(-1) ** 0.5


def blur(magnitude: Array, epsilon: Array, resolution: Array = 0.0) -> Array:
    """A change in the loss that is safely larger than its rounding error.

    Cancellation inside a term is hidden from us, so this allows for losing a third of the digits.
    """
    return epsilon ** (2 / 3) * magnitude + 30 * resolution * (resolution + magnitude**0.5)
