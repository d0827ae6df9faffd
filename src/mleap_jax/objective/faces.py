"""The smooth problem that is left on the atoms which hold a point: all that the verdict sees."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from ..constraints import Exit
from ..linalg.nullspace import NullSpace
from ..linalg.pattern import NONE, Pattern
from ..linalg.sparsity import Sparsity
from ..linalg.symmetric import congruent
from ..matrices import Matrix, dense, in_units, row_norms, scaled
from ..plan import FACE_LIMITS, MATRIX_LIMIT, is_a_dense_face
from . import matrices
from .assembly import SparseHessian
from .core import Objective
from .operators import Operator
from .queries import HostEvaluation

_STILL = 1e-9  # of a coordinate's unit; one that no direction moves further is held


class Face:
    """The Lagrangian on the tangent space, in coordinates z, most of which are some of x's own."""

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
        self.is_curved = is_curved  # by norms, which it has only to second order
        self.whole = lagrangian
        self._x = x
        self.unit = units[: len(x)]
        self.space = space = NullSpace(in_units(normals, units))
        own = space.kept < len(x)
        self.index: Indices = np.where(own, space.kept, NONE)
        self.logarithmic = np.append(lagrangian.logarithmic, False)[self.index]
        # Between kinks there may be no curvature, and then only these units say what is small.
        self._scales = np.where(self.logarithmic, 1, units[space.kept])
        self.in_units = scaled(space.basis, units)[: len(x)]  # directions about 1 long
        self.with_maxima = in_units(scaled(space.basis, units), self._scales / units[space.kept])
        self.basis = self.with_maxima[: len(x)]
        self.is_still: Mask = row_norms(space.basis)[: len(x)] < _STILL
        self.size = len(self.index)
        self.origin = self.coordinates(x)
        needed = np.count_nonzero(~self.is_still | (x != 0))
        fits = lagrangian.sparsity is not None or needed <= largest_dense
        self.plan = lagrangian.plan._replace(dense_limit=MATRIX_LIMIT if fits else 0)
        self.epsilon = lagrangian.epsilon
        self.count = lagrangian.count

    def coordinates(self, x: Floats) -> Floats:
        """Those of a point, as far as it has any."""
        return np.append(x, 0)[self.index] / self._scales

    def point(self, z: Floats) -> Floats:
        return self._x + self.basis @ (z - self.origin)

    def embed(self, directions: Floats) -> Floats:
        return np.asarray(self.basis @ directions)

    @cached_property
    def exits(self) -> list[Exit]:
        place = np.full(self.whole.size + 1, NONE)
        place[self.index] = np.arange(self.size)
        return [
            exit._replace(coordinates=place[exit.coordinates], shared=())
            for exit in self.whole.exits
            if (place[exit.coordinates] != NONE).all()
        ]

    @property
    def by_differences(self) -> bool:
        return self.whole.by_differences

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

    def _restricted(self, here: HostEvaluation, hessian: Any = None) -> HostEvaluation:
        hessian = np.empty((self.size, 0)) if hessian is None else hessian
        return here._replace(gradient=here.gradient @ self.basis, hessian=hessian)

    def sparse_hessian(self, z: Floats) -> SparseHessian:
        assert self.sparsity is not None
        here, matrix = matrices.expansion(self.whole, self.point(z))
        entries = scipy.sparse.tril(congruent(matrix, scipy.sparse.csr_array(self.basis)), 0, "coo")
        values = np.zeros(self.sparsity.pattern.length)
        values[self.sparsity.pattern.slots(*(c.astype(int) for c in entries.coords))] = entries.data
        return SparseHessian(self._restricted(here), values)

    def hessian(self, z: Floats) -> HostEvaluation:
        x = self.point(z)
        here, matrix = matrices.expansion(self.whole, x)
        basis = self.basis
        if matrix is None:
            index = np.flatnonzero(row_norms(basis))
            matrix = matrices.among(self.whole, x, index)
            basis = basis[index]
        return self._restricted(here, dense(congruent(matrix, basis)))

    def values(self, first: Floats, second: Floats) -> Floats:
        return self.whole.values(self.point(first), self.point(second))

    def value(self, z: Floats) -> float:
        return self.whole.value(self.point(z))

    def gradient(self, z: Floats) -> HostEvaluation:
        return self._restricted(self.whole.gradient(self.point(z)))

    def operator(self, z: Floats) -> Operator | None:
        """Its diagonal leaves out what links the coordinates of one direction."""
        whole = self.whole.operator(self.point(z))
        if whole is None:
            return None
        diagonal = row_norms(self.basis.T, np.sqrt(np.abs(whole.diagonal))) ** 2
        return Operator(lambda direction: whole.times(self.embed(direction)) @ self.basis, diagonal)

    def product(self, z: Floats, direction: Floats) -> Floats:
        return self.whole.product(self.point(z), self.embed(direction)) @ self.basis

    def curvature(self, z: Floats, basis: Floats) -> HostEvaluation:
        here = self.whole.curvature(self.point(z), self.embed(basis))
        return self._restricted(here, here.hessian)
