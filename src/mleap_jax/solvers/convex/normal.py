"""The normal equations H + JᵀDJ, where D is the atoms' stiffness in their own arguments."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from ...common import Floats, Indices
from ...linalg.factor import Factor
from ...linalg.matrix_free import MatrixFree
from ...linalg.ordering import order
from ...linalg.pattern import NONE, Pattern, refuse_if_many
from ...linalg.symmetric import definite_solver
from ...matrices import Matrix, dense, gram, scaled, with_diagonal
from ...plan import DENSE_LIMIT, SPARSE_SHARE
from .problem import ROUNDING, Problem

_JITTERS = ROUNDING * 1e3 ** np.arange(3)  # of the diagonal; each is tried if the last has failed


class Stiffness(NamedTuple):
    """A diagonal, less vvᵀ for each norm, whose numbers come last."""

    diagonal: Floats
    vectors: Floats
    owners: Indices  # numbered from 0

    def times(self, changes: Floats) -> Floats:
        image = self.diagonal * changes
        own = slice(len(changes) - len(self.vectors), None)
        along = np.bincount(self.owners, self.vectors * changes[own])
        image[own] -= self.vectors * along[self.owners]
        return image

    def along_vectors(self, slopes: Matrix) -> Matrix:
        count = slopes.shape[0]
        places = self.owners, np.arange(count - len(self.vectors), count)
        return (
            scipy.sparse.csr_array((self.vectors, places), (self.owners.max() + 1, count)) @ slopes
        )


def normal_matrix(hessian: Matrix, slopes: Matrix, stiffness: Stiffness) -> Matrix:
    is_dense = isinstance(hessian, np.ndarray)

    def square(root: Matrix) -> Matrix:
        return gram(root) if is_dense else root.T.tocsr() @ root

    matrix = hessian + square(scaled(slopes, np.sqrt(stiffness.diagonal)))
    return matrix - square(stiffness.along_vectors(slopes)) if len(stiffness.owners) else matrix


class Normal:
    """For one H and J, and the many D of an interior-point method."""

    def __init__(self, problem: Problem, owners: Indices) -> None:
        """`owners` are those of the norms' numbers, as in a `Stiffness`."""
        self._slopes = slopes = problem.rows.slopes
        self._hessian = hessian = problem.hessian
        if isinstance(hessian, np.ndarray):
            return
        size = hessian.shape[0]
        is_matrix_free = isinstance(hessian, MatrixFree)
        hessian = hessian.likeness if is_matrix_free else hessian
        atoms = [abs(slopes)]
        if len(owners):
            atoms.append(
                Stiffness(np.empty(0), np.ones(len(owners)), owners).along_vectors(atoms[0])
            )
        widths = np.diff(atoms[-1].indptr).astype(float)
        is_full = hessian.nnz + widths @ widths > SPARSE_SHARE * size**2
        if is_full and size <= DENSE_LIMIT and not is_matrix_free:
            self._hessian = dense(hessian)
            return
        refuse_if_many(min(widths @ widths, size**2) / 2)
        links = scipy.sparse.tril(sum((each.T @ each for each in atoms), abs(hessian)), -1, "coo")
        self._pattern = Pattern(size, [links.coords[0].astype(int) * size + links.coords[1]])
        known = problem.sparsity
        is_known = known is not None and known.pattern.size == size
        if known and is_known and np.array_equal(known.pattern.keys, self._pattern.keys):
            self._ordering = known.ordering
        else:
            self._ordering = order(self._pattern, np.zeros(size, int))
        self._placed: tuple[Indices, Indices, Indices] = (np.empty(0, int),) * 3

    def solver(self, stiffness: Stiffness) -> Callable[[Floats], Floats] | None:
        matrix = normal_matrix(self._hessian, self._slopes, stiffness)
        if isinstance(matrix, MatrixFree):
            roughly = self._factored(matrix.likeness)
            return roughly and partial(matrix.solve, roughly)
        if not isinstance(matrix, np.ndarray):
            return self._factored(matrix)
        diagonal = matrix.diagonal()
        for jitter in _JITTERS:
            found = definite_solver(with_diagonal(matrix, np.where(diagonal, jitter * diagonal, 1)))
            if found is not None:
                return found.solve
        return None

    def _factored(self, matrix: Matrix) -> Callable[[Floats], Floats] | None:
        values = self._by_slot(matrix)
        return Factor(self._ordering, values).solve if np.isfinite(values.sum()) else None

    def _by_slot(self, matrix: Matrix) -> Floats:
        """SciPy puts the entries in the same places each time, unless some are exactly zero."""
        starts, columns, slots = self._placed
        if not (np.array_equal(starts, matrix.indptr) and np.array_equal(columns, matrix.indices)):
            rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
            slots = self._pattern.slots(rows, np.where(matrix.indices > rows, NONE, matrix.indices))
            self._placed = matrix.indptr, matrix.indices, slots
        values = np.zeros(self._pattern.length)
        values[slots] = matrix.data
        values[-1] = 0
        return values
