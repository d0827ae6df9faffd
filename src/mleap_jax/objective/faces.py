"""The smooth problem that is left on the atoms which hold a point: all that the verdict sees."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask
from ..constraints import Exit
from ..linalg.pattern import NONE
from ..linalg.sparsity import Sparsity
from ..matrices import Matrix
from .assembly import SparseHessian
from .core import Objective
from .operators import Operator
from .queries import HostEvaluation


class Face(ABC):
    """It stands for an `Objective`, in coordinates z, most of which are some of x's own.

    Its directions are `Tangents`, or just the axes of an `ActiveSet`, which need no algebra.
    """

    origin: Floats  # the point that it was made for
    is_still: Mask  # the coordinates of x that it holds constant
    is_curved = False  # by norms, which it has only to second order

    def __init__(self, whole: Objective, index: Indices) -> None:
        """`index` has the coordinate of x that each of z stands for, or `NONE`."""
        self.whole = whole
        self.index = index
        self.size = len(index)
        self.logarithmic = np.append(whole.logarithmic, False)[index]
        self.plan = whole.plan
        self.epsilon = whole.epsilon
        self.count = whole.count

    @property
    @abstractmethod
    def basis(self) -> Matrix:
        """The slopes of x in z."""

    @abstractmethod
    def coordinates(self, x: Floats) -> Floats:
        """Those of a point, as far as it has any."""

    @abstractmethod
    def point(self, z: Floats) -> Floats: ...

    @abstractmethod
    def embed(self, directions: Floats) -> Floats: ...

    @abstractmethod
    def _along(self, slopes: Floats) -> Floats:
        """The adjoint of `embed`."""

    @abstractmethod
    def restricted(self, z: Floats, here: HostEvaluation) -> HostEvaluation:
        """The whole's value and gradient as its own. Any Hessian is left as it is."""

    @abstractmethod
    def values(self, first: Floats, second: Floats) -> Floats: ...

    @abstractmethod
    def value(self, z: Floats) -> float: ...

    @abstractmethod
    def hessian(self, z: Floats) -> HostEvaluation: ...

    @property
    @abstractmethod
    def sparsity(self) -> Sparsity | None: ...

    @abstractmethod
    def sparse_hessian(self, z: Floats) -> SparseHessian: ...

    @abstractmethod
    def operator(self, z: Floats) -> Operator | None: ...

    @cached_property
    def exits(self) -> list[Exit]:
        place = np.full(self.whole.size + 1, NONE)
        place[self.index] = np.arange(self.size)
        return [
            exit._replace(
                coordinates=place[exit.coordinates],
                shared=tuple(place[k] for k in exit.shared if place[k] != NONE),
            )
            for exit in self.whole.exits
            if (place[exit.coordinates] != NONE).all()
        ]

    @property
    def by_differences(self) -> bool:
        return self.whole.by_differences

    def noise(self, z: Floats) -> float:
        return self.whole.noise(self.point(z))

    def gradient(self, z: Floats) -> HostEvaluation:
        return self.restricted(z, self.whole.gradient(self.point(z)))

    def product(self, z: Floats, direction: Floats) -> Floats:
        return self._along(self.whole.product(self.point(z), self.embed(direction)))

    def curvature(self, z: Floats, basis: Floats) -> HostEvaluation:
        return self.restricted(z, self.whole.curvature(self.point(z), self.embed(basis)))


Smooth = Objective | Face
