"""The Lagrangian in the directions that leave the held atoms' arguments as they are."""

from functools import cached_property

import numpy as np
import scipy

from ..common import Floats
from ..linalg.nullspace import NullSpace
from ..linalg.pattern import NONE, Pattern
from ..linalg.sparsity import Sparsity
from ..linalg.symmetric import congruent
from ..matrices import Matrix, dense, in_units, row_norms, scaled
from ..plan import FACE_LIMITS, MATRIX_LIMIT, is_a_dense_face
from . import matrices
from .assembly import SparseHessian
from .core import Objective
from .faces import Face
from .operators import Operator
from .queries import HostEvaluation

_STILL = 1e-9  # of a coordinate's unit; one that no direction moves further is held


class Tangents(Face):
    def __init__(
        self,
        lagrangian: Objective,
        x: Floats,
        normals: Matrix,
        units: Floats,
        is_curved: bool,
        largest_dense: int,
    ) -> None:
        """The `normals` and `units` have a column for each maximum too."""
        self.space = space = NullSpace(in_units(normals, units))
        super().__init__(lagrangian, np.where(space.kept < len(x), space.kept, NONE))
        self.is_curved = is_curved
        self._x = x
        self.unit = units[: len(x)]
        # Between kinks there may be no curvature, and then only these units say what is small.
        self._scales = np.where(self.logarithmic, 1, units[space.kept])
        self.in_units = scaled(space.basis, units)[: len(x)]  # directions about 1 long
        self.with_maxima = in_units(scaled(space.basis, units), self._scales / units[space.kept])
        self.is_still = row_norms(space.basis)[: len(x)] < _STILL
        self.origin = self.coordinates(x)
        needed = np.count_nonzero(~self.is_still | (x != 0))
        fits = lagrangian.sparsity is not None or needed <= largest_dense
        self.plan = lagrangian.plan._replace(dense_limit=MATRIX_LIMIT if fits else 0)

    @cached_property
    def basis(self) -> Matrix:
        return self.with_maxima[: len(self._x)]

    def coordinates(self, x: Floats) -> Floats:
        return np.append(x, 0)[self.index] / self._scales

    def point(self, z: Floats) -> Floats:
        return self._x + self.basis @ (z - self.origin)

    def embed(self, directions: Floats) -> Floats:
        return np.asarray(self.basis @ directions)

    def _along(self, slopes: Floats) -> Floats:
        return np.asarray(slopes @ self.basis)

    def restricted(self, z: Floats, here: HostEvaluation) -> HostEvaluation:
        return here._replace(gradient=self._along(here.gradient))

    @cached_property
    def sparsity(self) -> Sparsity | None:
        whole = self.whole.sparsity
        if whole is None or is_a_dense_face(self.whole.size, self.size):
            return None
        linked = whole.pattern.matrix(np.ones(whole.pattern.length)).tocsr()
        if whole.border.any():
            ones = scipy.sparse.csr_array(np.ones((self.whole.size, int(whole.border.sum()))))
            border = ones @ scipy.sparse.csr_array(whole.axes.T)
            linked = linked + border + border.T
        sizes = abs(scipy.sparse.csr_array(self.basis))
        rows, columns = scipy.sparse.tril(congruent(linked, sizes), -1, "coo").coords
        pattern = Pattern(self.size, [rows.astype(int) * self.size + columns])
        kinds = np.append(whole.kinds, 0)[self.index]
        return Sparsity(pattern, np.zeros(self.size, bool), kinds, FACE_LIMITS, in_blocks=False)

    def sparse_hessian(self, z: Floats) -> SparseHessian:
        assert self.sparsity is not None
        here, matrix = matrices.expansion(self.whole, self.point(z))
        entries = scipy.sparse.tril(congruent(matrix, scipy.sparse.csr_array(self.basis)), 0, "coo")
        values = np.zeros(self.sparsity.pattern.length)
        values[self.sparsity.pattern.slots(*(c.astype(int) for c in entries.coords))] = entries.data
        here = here._replace(hessian=np.empty((self.size, 0)))
        return SparseHessian(self.restricted(z, here), values)

    def hessian(self, z: Floats) -> HostEvaluation:
        x = self.point(z)
        here, matrix = matrices.expansion(self.whole, x)
        basis = self.basis
        if matrix is None:
            index = np.flatnonzero(row_norms(basis))
            matrix = matrices.among(self.whole, x, index)
            basis = basis[index]
        return self.restricted(z, here._replace(hessian=dense(congruent(matrix, basis))))

    def values(self, first: Floats, second: Floats) -> Floats:
        return self.whole.values(self.point(first), self.point(second))

    def value(self, z: Floats) -> float:
        return self.whole.value(self.point(z))

    def operator(self, z: Floats) -> Operator | None:
        """Its diagonal leaves out what links the coordinates of one direction."""
        whole = self.whole.operator(self.point(z))
        if whole is None:
            return None
        diagonal = row_norms(self.basis.T, np.sqrt(np.abs(whole.diagonal))) ** 2
        return Operator(lambda direction: self._along(whole.times(self.embed(direction))), diagonal)
