"""A Hessian that is known only by its products with vectors.

Each coordinate stands as a block. Conjugate gradients find the directions that involve several.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Floats, Mask
from ..linalg.iterative import inner
from ..objective import scaling
from ..objective.faces import Smooth
from ..objective.operators import Operator
from ..objective.queries import HostEvaluation
from .gradients import Until, conjugate_gradients
from .interface import SOLVED_ACCURACY, Blocks, Curvature, Remainder

_DAMPING = 0.75  # of epsilon: added to the scaled diagonal, so that a flat direction stalls nothing
_FILTERINGS = 2  # each leaves about 1e-8 of what is curved
_NOTHING_LEFT = 1e-6  # of a vector's length; a flat direction holds about 1/√size of a random one
_FAR = 1.0  # standard errors from a minimum, at which its flat directions are not worth a search
_MOST_STEPS = 2000  # of conjugate gradients
# Of the squared residual: what they aim for, and what is accepted at their limit.
_TARGET, _ACCEPTED = 1e-16, 1e-6
_HELD = 1e-9  # of a coordinate's curvature; a prior that gives less does no more than the damping


@dataclass(eq=False)
class Products(Curvature):
    """`here` holds the gradient alone."""

    here: HostEvaluation
    objective: Smooth
    x: Floats
    factored = False

    @cached_property
    def _operator(self) -> Operator:
        return scaling.operator(self.objective, self.x)

    def times(self, direction: Floats) -> Floats:
        return self._operator.times(direction)

    @property
    def diagonal(self) -> Floats:
        return self._operator.diagonal

    def blocks(self, free: Mask) -> Blocks:
        return Blocks.of_coordinates(self, free, np.ones_like(free))

    def remainder(self, free: Mask, blocks: Blocks, sound: Mask, displacement: Floats) -> Remainder:
        """Newton's step, and what has no curvature in the displacement and in a random vector."""
        unit = sound[:, 0] / self.jacobi_scale
        accuracy = self.objective.epsilon**SOLVED_ACCURACY
        # Where nothing curves down, a direction is flat only if it leaves alone what a prior holds.
        floor = self._operator.floor
        suspect = sound[:, 0]
        if floor is not None and (floor >= 0).all():
            suspect = suspect & (floor * unit**2 < _HELD)
        target = _TARGET if floor is None else _ACCEPTED
        step, complete = self._solve(-unit * self.here.gradient, unit, target)
        complete &= abs(float(unit * self.here.gradient @ step)) < _FAR**2
        found: list[Floats] = []
        random = np.random.default_rng(0).normal(size=len(unit))
        for vector in (random, displacement * self.jacobi_scale) if complete else ():
            flat, solved = self._without_curvature(vector * suspect, unit * suspect)
            complete &= solved
            if not _extend(found, flat, np.linalg.norm(vector * suspect)):
                break
        _extend(found, step, np.linalg.norm(step))
        basis = unit[:, None] * np.reshape(found, (len(found), len(unit))).T
        images = np.reshape([self.times(each) for each in basis.T], basis.T.shape)
        return Remainder(basis, images @ basis, accuracy, complete)

    def solve(self, right: Floats, free: Mask) -> Floats | None:
        """H⁻¹ `right` among the `free` coordinates, or None if it cannot be found."""
        unit = free / self.jacobi_scale
        solution, solved = self._solve(unit * right, unit)
        return unit * solution if solved else None

    def _without_curvature(self, vector: Floats, unit: Floats) -> tuple[Floats, bool]:
        """v − H⁺Hv, which is inverse iteration."""
        nothing = _NOTHING_LEFT * np.linalg.norm(vector)

        def is_all_curved(curved: Floats) -> bool:
            left = vector - curved
            return bool(inner(left, left) <= nothing**2)

        for _ in range(_FILTERINGS):
            curved, solved = self._solve(
                unit * self.times(unit * vector), unit, until=is_all_curved
            )
            if is_all_curved(curved):
                return vector - curved, True
            vector = vector - curved
            if not solved:
                break
        return vector, solved

    def _solve(
        self, right: Floats, unit: Floats, target: float = _TARGET, until: Until | None = None
    ) -> tuple[Floats, bool]:
        """Conjugate gradients in these units. They fail with any way down that they meet."""
        damping = self.objective.epsilon**_DAMPING
        target = max(target, damping**2)
        solution, left, downhill = conjugate_gradients(
            self._operator, unit, damping, right, target, _MOST_STEPS, until
        )
        return (solution, left <= max(target, _ACCEPTED)) if downhill is None else (downhill, False)


def _extend(orthonormal: list[Floats], vector: Floats, length: float | np.floating) -> bool:
    """Add what is new in `vector`, unless that is next to nothing beside `length`."""
    for other in 2 * orthonormal:  # twice is enough, as Kahan showed
        vector = vector - (other @ vector) * other
    new = bool((size := np.linalg.norm(vector)) > _NOTHING_LEFT * length)
    if new:
        orthonormal.append(vector / size)
    return new
