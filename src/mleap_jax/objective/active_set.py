"""The smooth problem that is left when an L1 prior's zeros and signs are settled."""

from functools import cached_property
from typing import Any

import numpy as np

from ..common import Floats, Indices, X
from ..constraints import Exit
from ..linalg.sparsity import Sparsity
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


class ActiveSet:
    """An objective on the coordinates that are not zero, or that want to leave zero.

    Each |x_j| is continued straight through zero, so that probes find no kink.
    """

    def __init__(self, whole: Objective, x: Floats, evaluation: HostEvaluation) -> None:
        slope = least_subgradient(x, evaluation)
        l1 = l1_of(evaluation)
        self.whole = whole
        self.plan = whole.plan
        self.index = np.flatnonzero((x != 0) | (slope != 0) | (l1 == 0))
        self.size = len(self.index)
        self.epsilon = whole.epsilon
        self.count = whole.count
        self.logarithmic = whole.logarithmic[self.index]
        self.signs = np.where(x == 0, -np.sign(slope), np.sign(x))[self.index]
        self.l1 = l1[self.index]

    @cached_property
    def exits(self) -> list[Exit]:
        return [
            exit._replace(
                coordinates=self.index.searchsorted(exit.coordinates),
                shared=tuple(self.index.searchsorted(exit.shared)),
            )
            for exit in self.whole.exits
        ]

    @property
    def by_differences(self) -> bool:
        return self.whole.by_differences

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
        return SparseHessian(self.restrict(z, here), values[self._within_sparsity[1]])

    def embed(self, part: Floats) -> Floats:
        """A point or some directions, with zeros for the coordinates that are not active."""
        whole = np.zeros((self.whole.size, *part.shape[1:]), part.dtype)
        whole[self.index] = part
        return whole

    point = embed

    def restrict(self, z: Floats, evaluation: HostEvaluation) -> HostEvaluation:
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

    def gradient(self, z: Floats) -> HostEvaluation:
        return self.restrict(z, self.whole.gradient(self.embed(z)))

    def operator(self, z: Floats) -> Operator | None:
        return self.whole.operator(self.embed(z), self.index)

    def product(self, z: Floats, direction: Floats) -> Floats:
        return self.whole.product(self.embed(z), self.embed(direction))[self.index]

    def curvature(self, z: Floats, basis: Floats) -> HostEvaluation:
        return self.restrict(z, self.whole.curvature(self.embed(z), self.embed(basis)))

    def hessian(self, z: Floats) -> HostEvaluation:
        return self.curvature(z, np.eye(self.size))


Smooth = Objective | ActiveSet | Face
