"""What the verdict may ask of a Hessian, whatever form it has.

Every form divides the directions in two. Blocks are many small sets of coordinates, which can all
be examined at once. The remainder is a few long directions, which are examined one by one.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..linalg.factor import Factor
from ..linalg.pattern import NONE
from ..linalg.sparsity import Sparsity
from ..objective.queries import HostEvaluation

LEAST_JACOBI_SCALE = 1e-28  # below this a coordinate has no curvature, and so no units of its own
# Of epsilon: the error in a direction that is solved for, and not merely chosen.
SOLVED_ACCURACY = 0.8


class Blocks(NamedTuple):
    """Directions that each stay within one block, and are orthogonal under the Hessian."""

    coordinates: Indices  # (block, place), where one past the last stands for none
    axes: Floats  # (block, place, direction): one standard error long, where they have curvature
    signs: Floats  # (block, direction): of the curvature
    present: Mask  # (block, direction): false where a coordinate is held or absent
    size: int  # of the free vector
    independent: bool = True  # a move in one block changes no other's gradient

    @classmethod
    def none(cls, size: int) -> "Blocks":
        signs = np.zeros((0, 0))
        return cls(signs.astype(int), np.zeros((0, 0, 0)), signs, signs.astype(bool), size)

    @classmethod
    def of_coordinates(cls, curvature: "Curvature", free: Mask, chosen: Mask) -> "Blocks":
        """Each of the `chosen` ones by itself, though they are linked."""
        index = np.flatnonzero(chosen)[:, None]
        axes = (free / curvature.jacobi_scale)[index, None]
        signs = np.sign(curvature.diagonal)[index]
        return cls(index, axes, signs, free[index], len(free), independent=False)

    @property
    def numbers(self) -> Indices:
        """The block of each coordinate, or `NONE`."""
        return self.scatter(np.indices(self.coordinates.shape)[0] - NONE) + NONE

    def gather(self, vector: Floats) -> Floats:
        """By block and place."""
        return by_block(vector, self.coordinates)

    def scatter(self, parts: np.ndarray) -> np.ndarray:
        """The inverse of `gather`, with zeros outside the blocks."""
        vector = np.zeros((self.size + 1, *parts.shape[2:]), parts.dtype)
        vector[self.coordinates] = parts
        return vector[:-1]

    def slopes(self, gradient: Floats) -> Floats:
        """Along each direction of each block."""
        return np.einsum("bp,bpd->bd", self.gather(gradient), self.axes)

    def move(self, lengths: Floats) -> Floats:
        """So far along each direction of each block."""
        return self.scatter(np.einsum("bpd,bd->bp", self.axes, lengths))


class Interior(NamedTuple):
    """Linked coordinates, whose covariance given all others is the inverse of a sparse matrix."""

    sparsity: Sparsity
    values: Floats
    solved: Mask
    factor: Factor  # of the `values` among those


class Remainder(NamedTuple):
    """Directions that the blocks do not account for, along which they stay at their minimum."""

    basis: Floats
    hessian: Floats | None  # in that basis, if it is known without measuring it again
    accuracy: float  # of the directions, relative
    complete: bool = True  # every flat or escaping direction outside the blocks is in their span
    spanned: Mask | None = None  # the coordinates that it stands for, beside a sparse factor
    interior: Interior | None = None
    step: Floats | None = None  # a column along Newton's step there, one standard error long
    flat: Floats | None = None  # sums of directions there with no curvature, if those are many


class Curvature(ABC):
    """The loss at one point, to second order."""

    here: HostEvaluation
    factored = True  # the blocks or the interior, with the remainder, make up the inverse

    @property
    @abstractmethod
    def diagonal(self) -> Floats: ...

    @abstractmethod
    def times(self, direction: Floats) -> Floats: ...

    def along(self, direction: Floats) -> float:
        """dᵀHd."""
        return float(direction @ self.times(direction))

    @abstractmethod
    def blocks(self, free: Mask) -> Blocks:
        """With the coordinates that are not `free` held."""

    @abstractmethod
    def remainder(self, free: Mask, blocks: Blocks, sound: Mask, displacement: Floats) -> Remainder:
        """Given which directions of the `blocks` have real curvature, and the solver's travel."""

    @property
    def finite(self) -> bool:
        parts = self.here.gradient, self.here.hessian, self.diagonal
        return all(np.isfinite(part).all() for part in parts)

    @cached_property
    def jacobi_scale(self) -> Floats:
        """√|H_jj|: one over each coordinate's standard error with the others held."""
        root = np.sqrt(np.abs(self.diagonal))
        return np.where(root > LEAST_JACOBI_SCALE, root, 1.0)


def by_block(array: np.ndarray, index: Indices) -> np.ndarray:
    """The rows at `index`, and zeros where it is one past the last."""
    parts = array.take(index, axis=0, mode="clip")
    parts[index == len(array)] = 0
    return parts
