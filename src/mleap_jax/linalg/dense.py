"""Linear algebra on one problem or a stack, in NumPy or JAX. What fails gives NaN."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, Floats

_LEAF = 64  # the order at which splitting a matrix costs as much as it saves


def dot(first: Array, second: Array) -> Array:
    """Along the last axis. XLA fuses a sum of products, and not a stack of tiny matrix products."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.vecdot(first, second)
    return (first * second).sum(-1)


def norm(vector: Array) -> Array:
    return dot(vector, vector) ** 0.5


def times(matrix: Array, vector: Array) -> Array:
    return dot(matrix, vector[..., None, :])


def cholesky(matrix: Any) -> Any:
    """The lower factor, from the lower triangle."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.cholesky(matrix, symmetrize_input=False)
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if matrix.ndim == 2:
            return np.tril(np.full_like(matrix, np.nan))
        return np.stack([cholesky(each) for each in matrix])


def inverse_root(matrix: Array) -> Array:
    """An upper-triangular R with R Rᵀ = matrix⁻¹."""
    if isinstance(matrix, np.ndarray):
        return _upper_inverse(cholesky(matrix).mT)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
    return lax.linalg.triangular_solve(jnp.linalg.cholesky(matrix).mT, identity)


def _upper_inverse(upper: np.ndarray) -> np.ndarray:
    """By halves. NumPy takes a triangle for a full matrix, and SciPy is slow to import."""
    if upper.shape[-1] <= _LEAF:
        return np.linalg.inv(upper)
    half = upper.shape[-1] // 2
    inverse = np.zeros(upper.shape, upper.dtype)
    first = inverse[..., :half, :half] = _upper_inverse(upper[..., :half, :half])
    last = inverse[..., half:, half:] = _upper_inverse(upper[..., half:, half:])
    inverse[..., :half, half:] = -first @ upper[..., :half, half:] @ last
    return inverse


def solve_definite(matrix: Floats, right: Floats) -> Floats:
    """For one problem on the host, whose first fit is not to wait for SciPy to be imported."""
    lower = cholesky(matrix)
    half_way = _back_substituted(lower[::-1, ::-1], right[::-1])[::-1]
    return _back_substituted(lower.T, half_way)


def _back_substituted(upper: Floats, right: Floats) -> Floats:
    """A block at a time, since NumPy takes a triangle for a full matrix."""
    solution = np.array(right)
    for start in reversed(range(0, len(right), _LEAF)):
        own = slice(start, start + _LEAF)
        solution[own] = np.linalg.solve(upper[own, own], solution[own])
        solution[:start] -= upper[:start, own] @ solution[own]
    return solution


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of the symmetric part."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.eigh(matrix)
    try:
        return np.linalg.eigh((matrix + matrix.mT) / 2)
    except np.linalg.LinAlgError:
        if matrix.ndim == 2:
            return np.full(len(matrix), np.nan), np.full_like(matrix, np.nan)
        values, vectors = zip(*map(eigh, matrix))
        return np.stack(values), np.stack(vectors)
