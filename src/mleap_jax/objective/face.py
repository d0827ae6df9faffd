"""The smooth problem that is left when an L1 prior's zeros and signs are settled."""

from typing import Any

import numpy as np

from ..common import Array
from . import queries
from .core import Objective
from .queries import Evaluation, Query


def least_subgradient(x: Array, evaluation: Evaluation) -> Array:
    """The slope that optimality must bring to zero. It works on NumPy and JAX arrays alike."""
    gradient, l1 = evaluation.gradient, evaluation.l1
    if l1 is None:
        return gradient
    return gradient + l1 * (x > 0) - l1 * (x < 0) - (x == 0) * gradient.clip(-l1, l1)


class Face:
    """An objective on the coordinates that are not zero, or that want to leave zero.

    Each |x_j| is continued straight through zero, so that probes find no kink.
    """

    resident = False
    kinked = None

    def __init__(self, whole: Objective, x: Array, evaluation: Evaluation) -> None:
        slope = least_subgradient(x, evaluation)
        self.whole, self.x = whole, x
        self.index = np.flatnonzero((x != 0) | (slope != 0) | (evaluation.l1 == 0))
        self.size, self.epsilon, self.count = len(self.index), whole.epsilon, whole.count
        self.lockstep = whole.lockstep
        self.work, self.constrained = whole.work, whole.constrained[self.index]
        self.signs = np.where(x == 0, -np.sign(slope), np.sign(x))[self.index]
        self.l1 = evaluation.l1[self.index]
        self.exits = [
            exit._replace(coordinates=np.searchsorted(self.index, exit.coordinates))
            for exit in whole.exits
        ]

    def embed(self, part: Array) -> Array:
        whole = np.zeros((self.whole.size, *part.shape[1:]), part.dtype)
        whole[self.index] = part
        return whole

    def restrict(self, z: Array, evaluation: Evaluation) -> Evaluation:
        return evaluation._replace(
            value=evaluation.value + self._straightening(z),
            gradient=evaluation.gradient[self.index] + evaluation.l1[self.index] * self.signs,
            l1=None,
        )

    def _straightening(self, z: Array) -> Array:
        return self.l1 @ (self.signs * z - np.abs(z))

    def values(self, first: Array, second: Array) -> Array:
        values = self.whole.values(self.embed(first), self.embed(second), self.index)
        return values + np.array([self._straightening(first), self._straightening(second)])

    def value(self, z: Array) -> float:
        return float(self.values(z, z)[0])

    def gradient(self, z: Array) -> Evaluation:
        return self.restrict(z, self.whole.gradient(self.embed(z)))

    def product(self, z: Array, direction: Array) -> Array:
        return self.whole.product(self.embed(z), self.embed(direction))[self.index]

    def curvature(self, z: Array, basis: Array) -> Evaluation:
        return self.restrict(z, self.whole.curvature(self.embed(z), self.embed(basis)))

    def hessian(self, z: Array) -> Evaluation:
        return self.curvature(z, np.eye(self.size))

    def ask(self, query: Query, *args: Array) -> Any:
        asked: dict[Any, Any] = {queries.gradient: self.gradient, queries.curvature: self.curvature}
        return asked[query](*map(np.asarray, args))


Smooth = Objective | Face
