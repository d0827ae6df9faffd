"""A symmetric matrix, dense or sparse, that is factored once and has no pattern to reuse."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats
from ..matrices import Matrix, in_units, scaled, with_diagonal
from .matrix_free import MatrixFree

_SEMIDEFINITE = 1e-11  # of its diagonal, by which rounding may leave a matrix short of being so
_FIRST_SHIFT, _SHIFT_FACTOR = 1e-4, 4


class Solver(NamedTuple):
    solve: Callable[[Floats], Floats]
    pivots: Floats  # in the matrix's own order


def definite_solver(matrix: Matrix) -> Solver | None:
    """None unless it is positive definite. Of a `MatrixFree` one, only a solution shows that."""
    if isinstance(matrix, MatrixFree):
        rough = definite_solver(matrix.likeness)
        return rough and rough._replace(solve=partial(matrix.solve, rough.solve))
    if isinstance(matrix, np.ndarray):
        lapack = scipy.linalg.lapack
        root, failed = lapack.dpotrf(matrix.T, lower=True)
        if failed or not np.isfinite(root.diagonal()).all():
            return None
        return Solver(lambda right: lapack.dpotrs(root, right, lower=True)[0], root.diagonal() ** 2)
    diagonal = matrix.diagonal()
    if not (diagonal > 0).all():
        return None
    if matrix.nnz == len(diagonal):
        return Solver(lambda right: right / diagonal, diagonal)
    how = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
    try:
        factor = scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", **how)
    except RuntimeError:  # it is singular
        return None
    pivots = factor.U.diagonal()[factor.perm_c]
    return Solver(factor.solve, pivots) if (pivots > 0).all() else None


def convexified(matrix: Matrix) -> Matrix:
    """The same if it is semidefinite. Its diagonal must be at most about 1.

    Otherwise a dense one has its negative curvature reversed, and a sparse one is shifted.
    """
    if isinstance(matrix, MatrixFree):
        return matrix  # which is damped if a solution fails
    diagonal = matrix.diagonal()
    if not len(diagonal) or (2 * diagonal >= abs(matrix).sum(axis=1)).all():  # by Gershgorin
        return matrix
    slack = _SEMIDEFINITE * np.where(diagonal > 0, diagonal, _SEMIDEFINITE)
    if definite_solver(with_diagonal(matrix, slack)):
        return matrix
    if isinstance(matrix, np.ndarray):
        curvature, axes = np.linalg.eigh(matrix)
        return (axes * np.abs(curvature)) @ axes.T
    matrix = with_diagonal(matrix, np.abs(diagonal) - diagonal)
    shift = _FIRST_SHIFT
    while not definite_solver(with_diagonal(matrix, slack + shift)):
        shift *= _SHIFT_FACTOR
    return with_diagonal(matrix, slack + shift)


def congruent(matrix: Matrix, basis: Matrix) -> Matrix:
    """BᵀMB, which is sparse if both are."""
    if isinstance(matrix, MatrixFree):
        return matrix.congruent(basis)
    product = basis.T @ (matrix @ basis)
    return product if isinstance(product, np.ndarray) else product.tocsr()


def rescaled(matrix: Matrix, unit: Floats) -> Matrix:
    """With each row and each column times its `unit`."""
    if isinstance(matrix, MatrixFree):
        return matrix.congruent(scipy.sparse.diags_array(unit))
    return in_units(scaled(matrix, unit), unit)
