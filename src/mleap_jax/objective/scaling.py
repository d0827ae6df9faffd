"""Units in which a loss is about equally curved everywhere, for methods with no Hessian."""

from collections.abc import Callable

import numpy as np

from ..common import Array
from .face import Smooth

_EXACT_DIAGONAL = 200  # up to this many parameters, the Hessian is cheaper than estimating it


def units(objective: Smooth, x: Array) -> Array:
    """About 1/√H_jj: each coordinate's standard error with the others held."""
    if objective.size <= _EXACT_DIAGONAL:
        hessian = objective.hessian(x).hessian
        return _usable(np.abs(np.diag(hessian)) ** -0.5)
    # Ruiz's equilibration, with the norms of the rows estimated from random signs.
    rng, unit = np.random.default_rng(0), np.ones(objective.size)
    for probes in (1, 1, 1, 2, 2, 2, 4):
        signs = rng.choice([-1.0, 1.0], (probes, objective.size))
        rows = [unit * objective.product(x, unit * sign) for sign in signs]
        unit = unit * _usable(np.mean(np.square(rows), axis=0) ** -0.25)
    return unit


def _usable(unit: Array) -> Array:
    return np.where((unit > 0) & (unit < 1e20), unit, 1.0)


def whitening(hessian: Array, epsilon: float) -> tuple[Array, bool]:
    """A basis in which |hessian| is the identity, and whether every direction had curvature."""
    hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
    unit = _usable(np.abs(np.diag(hessian)) ** -0.5)
    curvature, axes = np.linalg.eigh(hessian * unit * unit[:, None])
    curved = np.abs(curvature) > 100 * epsilon * np.abs(curvature).max()
    return unit[:, None] * axes / np.sqrt(np.where(curved, np.abs(curvature), 1)), curved.all()


def steepest_curvature(product: Callable[[Array], Array], size: int) -> float:
    """The largest eigenvalue in magnitude, by power iteration, and at least 1."""
    direction, norm = np.random.default_rng(0).normal(size=size), 1.0
    for _ in range(12):
        direction = product(direction / np.linalg.norm(direction))
        norm = float(np.linalg.norm(direction))
    return norm if 1 < norm < np.inf else 1.0


def conjugate_gradients(
    product: Callable[[Array], Array], right: Array, unit: Array
) -> Array | None:
    """H⁻¹ `right` from products with H, or None if H is not positive definite."""
    solution, residual = np.zeros_like(right), unit * right
    direction, size = residual, residual @ residual
    target = 1e-16 * size
    for _ in range(2000):
        if size <= target:
            return unit * solution
        image = unit * product(unit * direction)
        bend = direction @ image
        if not bend > 0:
            return None
        solution, residual = solution + size / bend * direction, residual - size / bend * image
        size, previous = residual @ residual, size
        direction = residual + size / previous * direction
    return unit * solution if size <= 1e10 * target else None
