"""P-splines: Eilers and Marx (1996), Flexible smoothing with B-splines and penalties."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.typing import ArrayLike

from .common import Array, Floats, is_traced, refuse_traced, whole_number

_DEGREE = 3
_MARGIN = 1e-3  # of the range, by which the knots reach beyond the data, as mgcv's do
_MOST_FUNCTIONS = 2000  # each row holds them all
# The four B-splines that are not zero between two knots, by power of the way from one to the next.
_CUBICS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def spline(x: ArrayLike, k: int = 10) -> "Spline":
    """A cubic P-spline, which sums to zero over `x` and is linear beyond its range.

    Args:
        x: the values of one covariate, in any units.
        k: the number of basis functions, which bounds how much the curve can wiggle.
    """
    k = whole_number("k", k, least=_DEGREE + 1)
    if k > _MOST_FUNCTIONS:
        raise ValueError(
            f"`k` must be at most {_MOST_FUNCTIONS:,}, not {k:,}. For a curve with so much detail, "
            "give each point a latent state, and their second differences a density."
        )
    refuse_traced(x, "The `x` of `ml.spline`")
    values = np.asarray(x)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"The `x` of `ml.spline` must hold numbers, not {values.dtype}.")
    if values.squeeze().ndim > 1:
        raise ValueError(f"`ml.spline` takes one covariate, but `x` has shape {values.shape}.")
    values = values.astype(float).ravel()
    for row in np.flatnonzero(~np.isfinite(values))[:1]:
        raise ValueError(f"The `x` of `ml.spline` is {values[row]} in row {row}.")
    if not len(values) or values.min() == values.max():
        raise ValueError("The `x` of `ml.spline` must have at least two distinct values.")
    return Spline(values, k)


class Spline:
    """What `spline` returns.

    The first of its `size` coefficients is the straight line's. The others are the second
    differences of the B-splines' coefficients, rotated so that their curves are nearly orthogonal.
    So their precision is diagonal, and nothing cancels as a smooth shrinks to a line.
    """

    def __init__(self, x: Floats, k: int) -> None:
        self.size = k - 1
        self._pieces = k - _DEGREE
        self._range = float(x.min()), float(x.max())
        self._origin = float(x.min() - _MARGIN * np.ptp(x))
        self._width = float((1 + 2 * _MARGIN) * np.ptp(x) / self._pieces)
        _, lengths, axes = np.linalg.svd(np.diff(np.eye(k), 2, axis=0), full_matrices=False)
        shapes = np.column_stack([np.linspace(0, 1, k), axes.T / lengths])
        first, weights = self._local(x, np)
        means = np.bincount((first[:, None] + np.arange(_DEGREE + 1)).ravel(), weights.ravel(), k)
        # B-splines sum to one, so a constant in their coefficients is a constant in the curve.
        self._shapes = shapes - means @ shapes / len(x)

    def __call__(self, coefficients: ArrayLike, x: ArrayLike) -> Array:
        """Its value, in the shape of `x`. Unless either is traced, that is NumPy's float64."""
        xp: Any = jnp if is_traced(coefficients) or is_traced(x) else np
        first, weights = self._local(xp.asarray(x, float), xp)
        shapes = xp.asarray(self._shapes.copy())  # JAX would pin the original to one precision
        basis = sum(weights[..., j, None] * shapes[first + j] for j in range(_DEGREE + 1))
        return basis @ self._checked(xp.asarray(coefficients, float))

    def log_density(self, coefficients: ArrayLike, scale: ArrayLike) -> jax.Array:
        """That of independent Normal second differences. It is flat along the straight line."""
        if np.size(scale) != 1:
            raise ValueError(f"A spline's `scale` is one number, not shape {np.shape(scale)}.")
        differences = self._checked(jnp.asarray(coefficients, float))[1:]
        return stats.norm.logpdf(differences, 0, jnp.reshape(scale, ())).sum()

    def _local(self, x: Any, xp: Any) -> tuple[Any, Any]:
        """The first B-spline that is not zero at each `x`, and the values of it and the next."""
        inside = xp.clip(x, *self._range)
        position = (inside - self._origin) / self._width
        first = xp.clip(xp.floor(xp.nan_to_num(position)), 0, self._pieces - 1)
        t = position - first
        beyond = (x - inside) / self._width  # where each power goes on along its tangent
        powers = [xp.ones_like(t), t + beyond, t * (t + 2 * beyond), t**2 * (t + 3 * beyond)]
        return first.astype(int), xp.stack(powers, axis=-1) @ _CUBICS.copy()

    def _checked(self, coefficients: Any) -> Any:
        if coefficients.shape != (self.size,):
            raise ValueError(
                f"This spline has {self.size} coefficients, which is its `size`, but it was given "
                f"shape {coefficients.shape}."
            )
        return coefficients
