"""A block-diagonal Hessian with a dense border, as effects for many groups give.

    H = [[D, C], [Cᵀ, A]]

Eliminating the blocks D leaves the Schur complement A − CᵀD⁻¹C, which is as small as the border.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Floats, Mask
from ..linalg.dense import times
from ..objective.effects import Effects
from ..objective.queries import HostEvaluation
from .interface import LEAST_SHARPNESS, SOLVED_ACCURACY, Blocks, Curvature, Remainder, by_block

_PIVOT_ROUNDING = 100  # epsilons of its diagonal entry, within which a pivot is zero


@dataclass(eq=False)
class Bordered(Curvature):
    """`here` holds the Hessian's products with the `seeds` of the `effects`.

    For a solver, the border's seeds may be any directions. The `Curvature` methods need its axes.
    """

    here: HostEvaluation
    effects: Effects
    seeds: Floats
    epsilon: float

    @property
    def _places(self) -> int:
        return self.effects.index.shape[1]

    @property
    def border(self) -> Floats:
        """Its directions, as columns."""
        return self.seeds[:, self._places :]

    @cached_property
    def within(self) -> Floats:
        """D, by block."""
        return by_block(self.here.hessian[:, : self._places], self.effects.index)

    @cached_property
    def across(self) -> Floats:
        """C, by block."""
        return by_block(self.here.hessian[:, self._places :], self.effects.index)

    @cached_property
    def corner(self) -> Floats:
        """A."""
        return self.border.T @ self.here.hessian[:, self._places :]

    @cached_property
    def diagonal(self) -> Floats:
        return np.einsum("nk,nk->n", self.seeds, self.here.hessian)

    def times(self, direction: Floats) -> Floats:
        index, border = self.effects.index, self.effects.border
        image = np.zeros(len(direction) + 1)
        image[index] = (
            times(self.within, by_block(direction, index)) + self.across @ direction[border]
        )
        image[border] = direction @ self.here.hessian[:, self._places :]
        return image[:-1]

    def blocks(self, free: Mask) -> Blocks:
        """By LDLᵀ. Eigenvectors would mix a coordinate that has no minimum with those that do."""
        index, places = self.effects.index, self._places
        present = by_block(free, index)
        left = np.where(present[:, :, None] & present[:, None, :], self.within, 0)
        diagonal = np.abs(left.diagonal(axis1=1, axis2=2))
        least = np.maximum(_PIVOT_ROUNDING * self.epsilon * diagonal, LEAST_SHARPNESS**2)
        axes, pivots = np.eye(places) * present[:, None, :], np.zeros(index.shape)
        for k in range(places):
            curved = np.abs(left[:, k, k]) > least[:, k]
            pivots[:, k] = np.where(curved, left[:, k, k], 0)
            ratios = np.where(curved[:, None], left[:, k, k + 1 :] / pivots[:, k, None], 0)
            axes[:, :, k + 1 :] -= axes[:, :, k, None] * ratios[:, None, :]
            left[:, k + 1 :, k + 1 :] -= left[:, k + 1 :, k, None] * ratios[:, None, :]
        sizes = np.where(pivots != 0, np.abs(pivots), np.where(diagonal > least, diagonal, 1))
        return Blocks(index, axes / np.sqrt(sizes)[:, None, :], np.sign(pivots), present, len(free))

    def remainder(self, free: Mask, blocks: Blocks, sound: Mask, journey: Floats) -> Remainder:
        kept, axes = free[self.effects.border], blocks.axes * sound[:, None, :]
        whitened = axes.mT @ self.across[:, :, kept]
        basis = self.border[:, kept] - blocks.scatter(axes @ whitened)
        schur = self.corner[np.ix_(kept, kept)] - np.tensordot(whitened, whitened, ((0, 1),) * 2)
        return Remainder(basis, schur, self.epsilon**SOLVED_ACCURACY)
