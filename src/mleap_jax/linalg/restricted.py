"""A sparse matrix's factor within a subspace: Rue and Held (2005), section 2.3.3.

The subspace has a few dense normals. They would fill the factor in, so they change it by a matrix
of low rank instead. Where H is singular outside the subspace it is stiffened at a few pins, which
that matrix undoes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices
from .factor import LOG_ROOT_TWO_PI, Factor
from .ordering import Ordering
from .pattern import Pattern

_LEAST_SLACK = 1e-14  # of a pin's stiffness: with less left once it is undone, H is singular


class Subspace(NamedTuple):
    normals: Floats  # orthonormal rows
    pins: Indices


class Restricted(Factor):
    """H⁻¹ stands for Z (ZᵀHZ)⁻¹ Zᵀ, where the orthonormal columns of Z span the subspace.

    That is R⁻ᵀM²R⁻¹, for the stiffened R Rᵀ and an M that only scales a few `axes`.
    """

    def __init__(
        self, ordering: Ordering, values: Floats, pattern: Pattern, subspace: Subspace
    ) -> None:
        normals, pins = self.subspace = subspace
        self._pattern = pattern
        stiffness = np.where(values[pins] > 0, values[pins], 1)
        self.stiffened = values.copy()
        self.stiffened[pins] += stiffness
        super().__init__(ordering, self.stiffened)

        self._held, triangle = np.linalg.qr(super().whitened(normals).T)
        pulls = (pins[:, None] == np.arange(pattern.size)) * np.sqrt(stiffness)[:, None]
        freed, shares, _ = np.linalg.svd(self.within(super().whitened(pulls)).T, False)
        slack = 1 - shares**2
        if not (slack > _LEAST_SLACK).all():
            self.flat[pins] = self.replaced[pins] = True
            slack = np.ones(len(pins))
        self._axes = np.hstack([self._held, freed])
        self._scales = np.append(np.zeros(len(normals)), slack**-0.5)
        lengths = np.abs(triangle.diagonal())
        self._log_change = (np.log(lengths) + LOG_ROOT_TWO_PI).sum() + np.log(slack).sum() / 2

    @property
    def log_heights(self) -> Floats:
        return super().log_heights + self._log_change / len(self.pivots)

    def within(self, white: Floats) -> Floats:
        return white - white @ self._held @ self._held.T

    def whitened(self, right: Floats) -> Floats:
        return self._scaled(super().whitened(right))

    def coloured(self, white: Floats) -> Floats:
        moves = super().coloured(self._scaled(white))
        normals = self.subspace.normals
        return moves - moves @ normals.T @ normals  # which only removes rounding error

    def _scaled(self, white: Floats) -> Floats:
        return white + white @ self._axes * (self._scales - 1) @ self._axes.T

    @cached_property
    def change(self) -> tuple[Floats, Floats]:
        """Rows v and weights w, such that H⁻¹ is the stiffened inverse plus Σ w v vᵀ."""
        return super().coloured(self._axes.T), self._scales**2 - 1

    def inverse(self) -> Floats:
        """On the pattern."""
        pattern = self._pattern
        inverse = super().inverse()[: pattern.length]
        for vector, weight in zip(*self.change):
            inverse[:-1] += weight * pattern.outer(vector, vector)
        return inverse


def factored(
    ordering: Ordering, values: Floats, pattern: Pattern, subspace: Subspace | None
) -> Factor:
    if subspace is None:
        return Factor(ordering, values)
    return Restricted(ordering, values, pattern, subspace)
