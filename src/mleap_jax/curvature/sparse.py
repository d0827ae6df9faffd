"""A sparse Hessian with a dense border, as effects, series, lattices and ratings give.

The border is the verdict's remainder. If the interior falls into small blocks, they are its blocks.
Otherwise each coordinate stands as one, and the sparse factor accounts for their links. Pivots that
the factor cannot be trusted with join the remainder, where the loss itself is asked about them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..common import Floats, Mask
from ..linalg.factor import Factor
from ..linalg.pattern import NONE, members, ranks_within
from ..linalg.sparsity import Sparsity, unit_columns
from ..objective.assembly import SparseHessian
from ..objective.faces import Smooth
from ..objective.generic import generic
from .interface import (
    LEAST_JACOBI_SCALE,
    SOLVED_ACCURACY,
    Blocks,
    Curvature,
    Interior,
    Remainder,
    by_block,
)

_PIVOT_ROUNDING = 100  # epsilons of its diagonal entry, within which a pivot is zero
_WEAK = -0.45  # of epsilon: a pivot whose error is inflated more has under half its digits left
_LOOKS = 4  # factorisations; holding a weak pivot may uncover another
_MOST_DEFERRED = 200  # pivots, each of which takes a few passes over the rows
_DEFERRED_NUMBERS = 2**23  # in their directions
_MOST_SUMS = 8  # of flat directions, when those are too many to hold one by one


@dataclass(eq=False)
class Sparse(Curvature):
    """`here` holds the Hessian's columns for the border."""

    objective: Smooth
    x: Floats
    sparsity: Sparsity
    hessian: SparseHessian

    def __post_init__(self) -> None:
        self.here = self.hessian.here

    @cached_property
    def diagonal(self) -> Floats:
        border = self.sparsity.border
        diagonal = self.hessian.values[: len(border)].copy()
        diagonal[border] = self.here.hessian[border].diagonal()
        return diagonal

    @property
    def finite(self) -> bool:
        return self.hessian.is_finite

    def times(self, direction: Floats) -> Floats:
        """It may also be a matrix of columns."""
        border = self.sparsity.border
        columns = self.here.hessian
        image = self._matrix @ direction + columns @ direction[border]
        image[border] = columns.T @ direction
        return image

    @cached_property
    def _matrix(self) -> Any:
        return self.sparsity.pattern.matrix(self.hessian.values)

    def blocks(self, free: Mask) -> Blocks:
        """By LDLᵀ. Eigenvectors would mix a coordinate that has no minimum with those that do."""
        if self.sparsity.blocks is None:
            return Blocks.of_coordinates(self, free, ~self.sparsity.border)
        index = members(self.sparsity.blocks)
        left = self.hessian.values[self.sparsity.pattern.slots(index[:, :, None], index[:, None])]
        index[index == NONE] = len(free)
        present = by_block(free, index)
        left = np.where(present[:, :, None] & present[:, None, :], left, 0)
        diagonal = np.abs(left.diagonal(axis1=1, axis2=2))
        least = np.maximum(
            _PIVOT_ROUNDING * self.objective.epsilon * diagonal, LEAST_JACOBI_SCALE**2
        )
        axes = np.eye(index.shape[1]) * present[:, None, :]
        pivots = np.zeros(index.shape)
        for k in range(index.shape[1]):
            curved = np.abs(left[:, k, k]) > least[:, k]
            pivots[:, k] = np.where(curved, left[:, k, k], 0)
            ratios = np.where(curved[:, None], left[:, k, k + 1 :] / pivots[:, k, None], 0)
            axes[:, :, k + 1 :] -= axes[:, :, k, None] * ratios[:, None, :]
            left[:, k + 1 :, k + 1 :] -= left[:, k + 1 :, k, None] * ratios[:, None, :]
        sizes = np.where(pivots != 0, np.abs(pivots), np.where(diagonal > least, diagonal, 1))
        return Blocks(index, axes / np.sqrt(sizes)[:, None, :], np.sign(pivots), present, len(free))

    def remainder(self, free: Mask, blocks: Blocks, sound: Mask, displacement: Floats) -> Remainder:
        border = self.sparsity.border & free
        if self.sparsity.blocks is None:
            return self._beside_factor(border, blocks.scatter(sound))
        axes = blocks.axes * sound[:, None, :]

        def solve(images: Floats) -> Floats:
            return blocks.scatter(axes @ (axes.mT @ blocks.gather(images)))

        return self._spanning(border, solve)

    def _spanning(self, spanned: Mask, solve: Callable[[Floats], Floats]) -> Remainder:
        """Along each of these coordinates, with what `solve` covers kept at its minimum."""
        axes = unit_columns(spanned)
        images = self.times(axes)
        basis = axes - solve(images)
        accuracy = self.objective.epsilon**SOLVED_ACCURACY
        return Remainder(basis, images.T @ basis, accuracy, spanned=spanned)

    def _beside_factor(self, border: Mask, sound: Mask) -> Remainder:
        factor, deferred, flat = self._trusted_factor(sound)
        solved = sound & ~deferred & ~flat

        def solve(images: Floats) -> Floats:
            return factor.solve(images.T * solved).T

        found = self._spanning(border | deferred, solve)
        basis = found.basis
        sums = self._sums(flat)
        sums -= solve(self.times(sums))
        # A long solve leaves an error that would pass for curvature. The loss's own products tell.
        for direction in (*basis.T, *sums.T) if deferred.any() or flat.any() else ():
            direction -= solve(self.objective.product(self.x, direction))

        white = factor.whitened(self.here.gradient * solved)
        distance = np.linalg.norm(white)
        step = factor.coloured(white / distance)[:, None] if distance > 0 else sums[:, :0]
        interior = Interior(self.sparsity, self.hessian.values, solved, factor)
        return found._replace(complete=factor.definite, interior=interior, step=step, flat=sums)

    def _trusted_factor(self, sound: Mask) -> tuple[Factor, Mask, Mask]:
        """One without some weak pivots; those; and, if they are many, the flat ones instead."""
        epsilon = self.objective.epsilon
        most = min(_MOST_DEFERRED, _DEFERRED_NUMBERS // len(sound))
        weak, flat = np.zeros((2, len(sound)), bool)
        factor = self.sparsity.factor(self.hessian.values, sound, epsilon)
        for _ in range(_LOOKS):
            inflation = np.where(factor.replaced, np.inf, factor.inflation())
            newly_flat = ~(inflation < 1 / (_PIVOT_ROUNDING * epsilon))
            newly_weak = (inflation > epsilon**_WEAK) & ~newly_flat
            weakest = np.flatnonzero(newly_weak)[np.argsort(-inflation[newly_weak])]
            weakest = weakest[: most - weak.sum()]
            if not (newly_flat.any() or len(weakest)):
                break
            flat |= newly_flat
            weak[weakest] = True
            factor = self.sparsity.factor(self.hessian.values, sound & ~weak & ~flat, epsilon)
        if flat.sum() > most:
            return factor, weak, flat
        return factor, weak | flat, np.zeros_like(flat)

    def _sums(self, flat: Mask) -> Floats:
        """Of these coordinates' axes, such that nothing is orthogonal to all unless to each."""
        index = np.flatnonzero(flat)
        if not len(index):
            return np.empty((len(flat), 0))
        columns = ranks_within(self.sparsity.pattern.blocks[index]) % _MOST_SUMS
        sums = np.zeros((len(flat), columns.max() + 1))
        sums[index, columns] = generic(len(index)) / self.jacobi_scale[index]
        return sums
