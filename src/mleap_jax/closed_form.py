"""Known answers, in NumPy and SciPy alone. Nothing here shares code with the gradient path."""

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from .alignment import refuse_unaligned

__all__ = [
    "bernoulli_beta",
    "categorical_dirichlet",
    "least_squares",
    "normal_normal",
    "poisson_gamma",
    "soft_threshold",
]

_Floats = NDArray[np.float64]


def least_squares(
    Phi: ArrayLike, y: ArrayLike, lam: ArrayLike = 0.0, weights: ArrayLike | None = None
) -> _Floats:
    """Solve (ΦᵀWΦ + λI) θ = ΦᵀWy without forming ΦᵀWΦ; the least-norm θ if there are many.

    `lam` is one number, or one for each column.
    """
    if hasattr(Phi, "toarray"):
        raise TypeError("`Phi` is sparse, but must be dense here. Use `.toarray()`, or `ml.fit`.")
    refuse_unaligned(Phi, "`Phi`", y=y, weights=weights)
    design = np.asarray(Phi, float)
    response = np.asarray(y, float)
    design = design[:, None] if design.ndim == 1 else design
    if (
        design.ndim != 2
        or not design.size
        or response.shape not in ((len(design),), (len(design), 1))
    ):
        raise ValueError(
            f"`Phi` must be (n, K) and `y` (n,), not {design.shape} and {response.shape}."
        )
    response = response.ravel()
    size = design.shape[1]
    if weights is not None:
        root = np.sqrt(_not_negative(weights, "weights"))
        if root.shape != response.shape or not root.any():
            raise ValueError("`weights` must have one value per row, and not all be 0.")
        design, response = (np.where(root > 0, part.T, 0) * root for part in (design, response))
        design = design.T
    bad = ~(np.isfinite(design).all(axis=1) & np.isfinite(response))
    if bad.any():
        raise ValueError(f"`Phi` and `y` must be finite, but row {np.argmax(bad)} is not.")
    ridge = np.sqrt(_not_negative(lam, "lam"))
    if ridge.any():
        design = np.vstack([design, ridge * np.eye(size)])
        response = np.concatenate([response, np.zeros(size)])

    scale = 2.0 ** np.frexp(np.linalg.norm(design, axis=0))[1]  # powers of two round nothing
    design = design / scale
    left, singular, right = scipy.linalg.svd(design, full_matrices=len(design) < size)
    rank = np.count_nonzero(singular > 10 * size**0.5 * np.finfo(float).eps * singular[0])
    left = left[:, :rank]
    singular = singular[:rank]
    null = right[rank:]
    right = right[:rank]

    # Björck's refinement of solution and residual together recovers what a large residual costs.
    theta = np.zeros(size)
    residual = np.zeros(len(design))
    for _ in range(4):
        misfit = _exact_dot(np.column_stack([response, residual, design]), np.r_[1, -1, -theta])
        change = left.T @ misfit + right @ _exact_dot(design.T, residual) / singular
        theta = theta + right.T @ (change / singular)
        residual = residual + misfit - left @ change
    theta = theta / scale
    if len(null):
        flat = scipy.linalg.qr((null / scale).T, mode="economic")[0]
        theta = theta - flat @ (flat.T @ theta)
    return theta


def _exact_dot(matrix: _Floats, vector: _Floats) -> _Floats:
    """`matrix @ vector` as if in twice the precision, by Dekker's product and Knuth's sum."""

    def halves(a: _Floats) -> tuple[_Floats, _Floats]:
        spread = (2.0**27 + 1) * a
        high = spread - (spread - a)
        return high, a - high

    a, b = halves(matrix)
    c, d = halves(vector)
    terms = matrix * vector
    error = (a * c - terms + a * d + b * c + b * d).sum(axis=1)
    while terms.shape[1] > 1:
        half = terms.shape[1] // 2
        first = terms[:, :half]
        second = terms[:, half : 2 * half]
        total = first + second
        share = total - first
        error += ((first - (total - share)) + (second - share)).sum(axis=1)
        terms = np.hstack([total, terms[:, 2 * half :]])
    return terms[:, 0] + error


def soft_threshold(z: ArrayLike, lam: ArrayLike) -> _Floats:
    """The minimiser of ½(θ − z)² + λ|θ|: the LASSO when ΦᵀΦ = I and z = Φᵀy."""
    z = np.asarray(z, float)
    lam = _not_negative(lam, "lam")
    return z - np.clip(z, -lam, lam)


def bernoulli_beta(y: ArrayLike, a: float = 1.0, b: float = 1.0) -> float:
    """The MAP success probability under Beta(a, b), from 0/1 outcomes; by default the MLE."""
    return float(categorical_dirichlet(y, [b, a])[1])


def categorical_dirichlet(y: ArrayLike, alpha: ArrayLike = 1.0) -> _Floats:
    """The MAP probabilities under Dirichlet(alpha), from codes 0, 1, …; by default the MLE."""
    codes = _counts(y)
    alpha = _not_negative(alpha, "alpha")
    if alpha.ndim and codes.max() >= len(alpha):
        raise ValueError(f"`y` must hold codes from 0 to {len(alpha) - 1}, not {codes.max()}.")
    mass = np.bincount(codes, minlength=alpha.size) + alpha - 1
    if (mass < 0).any():
        raise ValueError("The posterior has no mode: a category has count + alpha below 1.")
    return mass / mass.sum()


def poisson_gamma(y: ArrayLike, shape: float = 1.0, rate: float = 0.0) -> float:
    """The MAP Poisson rate under Gamma(shape, rate); by default the MLE."""
    counts = _counts(y)
    mass = counts.sum() + _not_negative(shape, "shape") - 1
    if mass < 0:
        raise ValueError("The posterior has no mode: the total count + shape is below 1.")
    return float(mass / (len(counts) + _not_negative(rate, "rate")))


def normal_normal(
    y: ArrayLike, sigma: float = 1.0, loc: float = 0.0, scale: float = np.inf
) -> float:
    """The MAP mean, given `sigma`, under Normal(loc, scale²); by default the MLE."""
    values = _observations(y)
    if not (sigma > 0 and scale > 0):
        raise ValueError(f"`sigma` and `scale` must be positive, not {sigma} and {scale}.")
    pull = (sigma / scale) ** 2
    return float((values.sum() + pull * loc) / (len(values) + pull))


def _not_negative(value: ArrayLike, name: str) -> _Floats:
    array = np.asarray(value, float)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"`{name}` must be finite and not negative.")
    return array


def _observations(y: ArrayLike) -> _Floats:
    values = np.asarray(y, float).ravel()
    if not values.size or not np.isfinite(values).all():
        raise ValueError("`y` must hold at least one value, and all must be finite.")
    return values


def _counts(y: ArrayLike) -> NDArray[np.int64]:
    values = _not_negative(_observations(y), "y")
    if (values % 1).any():
        raise ValueError("`y` must hold whole numbers.")
    return values.astype(np.int64)
