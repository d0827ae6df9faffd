"""The face of atoms that each hold one coordinate at zero, as an L1 prior's do."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ..common import Floats, Indices, X
from ..linalg.sparsity import Sparsity
from ..matrices import Matrix
from .assembly import SparseHessian
from .core import Objective
from .faces import Face
from .operators import Operator
from .queries import Evaluation, HostEvaluation


def least_subgradient(x: X, evaluation: Evaluation[X, Any]) -> X:
    """The slope that optimality must bring to zero. It works on NumPy and JAX arrays alike."""
    gradient = evaluation.gradient
    l1 = evaluation.l1
    if l1 is None:
        return gradient
    return gradient + l1 * (x > 0) - l1 * (x < 0) - (x == 0) * gradient.clip(-l1, l1)  # type: ignore[return-value]


def l1_of(evaluation: HostEvaluation) -> Floats:
    """The weight of each |x_j| in the loss."""
    return np.zeros_like(evaluation.gradient) if evaluation.l1 is None else evaluation.l1


class ActiveSet(Face):
    """An objective on the coordinates that are not zero, or that want to leave zero.

    Each |x_j| is continued straight through zero, so that probes find no kink.
    """

    def __init__(self, whole: Objective, x: Floats, evaluation: HostEvaluation) -> None:
        slope = least_subgradient(x, evaluation)
        l1 = l1_of(evaluation)
        self.is_still = (x == 0) & (slope == 0) & (l1 != 0)
        super().__init__(whole, np.flatnonzero(~self.is_still))
        self.origin = self.coordinates(x)
        self.signs = np.where(x == 0, -np.sign(slope), np.sign(x))[self.index]
        self.l1 = l1[self.index]

    @cached_property
    def basis(self) -> Matrix:
        return scipy.sparse.eye_array(self.whole.size, format="csr")[:, self.index]

    def coordinates(self, x: Floats) -> Floats:
        return x[self.index]

    def _along(self, slopes: Floats) -> Floats:
        return slopes[self.index]

    @property
    def sparsity(self) -> Sparsity | None:
        return self._within_sparsity and self._within_sparsity[0]

    @cached_property
    def _within_sparsity(self) -> tuple[Sparsity, Indices] | None:
        return None if self.whole.sparsity is None else self.whole.sparsity.among(self.index)

    def sparse_hessian(self, z: Floats) -> SparseHessian:
        assert self.whole.sparsity is not None and self._within_sparsity is not None
        here, values = self.whole.sparse_hessian(self.embed(z))
        kept = np.isin(np.flatnonzero(self.whole.sparsity.border), self.index)
        here = here._replace(hessian=here.hessian[np.ix_(self.index, kept)])
        return SparseHessian(self.restricted(z, here), values[self._within_sparsity[1]])

    def embed(self, directions: Floats) -> Floats:
        whole = np.zeros((self.whole.size, *directions.shape[1:]), directions.dtype)
        whole[self.index] = directions
        return whole

    def point(self, z: Floats) -> Floats:
        return self.embed(z)

    def restricted(self, z: Floats, evaluation: HostEvaluation) -> HostEvaluation:
        return evaluation._replace(
            value=evaluation.value + self._straightening(z),
            gradient=evaluation.gradient[self.index] + l1_of(evaluation)[self.index] * self.signs,
            l1=None,
        )

    def _straightening(self, z: Floats) -> float:
        return float(self.l1 @ (self.signs * z - np.abs(z)))

    def values(self, first: Floats, second: Floats) -> Floats:
        values = self.whole.values(self.embed(first), self.embed(second), self.index)
        return values + np.array([self._straightening(first), self._straightening(second)])

    def value(self, z: Floats) -> float:
        return float(self.values(z, z)[0])

    def operator(self, z: Floats) -> Operator | None:
        return self.whole.operator(self.embed(z), self.index)

    def hessian(self, z: Floats) -> HostEvaluation:
        return self.curvature(z, np.eye(self.size))

    def toward(self, z: Floats) -> Floats:
        """As far as the first coordinate to reach 0; or if that is nowhere, with all those at 0."""
        crossing = (self.l1 > 0) & (z * self.signs < 0)
        shares = np.where(crossing, self.origin / (self.origin - z), 1.0)
        share = shares.min(initial=1)
        if not 0 < share < 1:
            return self.embed(z * ~crossing)
        return self.embed(np.where(shares == share, 0, self.origin + share * (z - self.origin)))
