"""The whole Hessian as a matrix: no blocks, and everything in the remainder."""

from dataclasses import dataclass

import numpy as np

from ..common import Floats, Mask
from ..objective.queries import HostEvaluation
from .interface import Blocks, Curvature, Remainder


@dataclass(eq=False)
class Dense(Curvature):
    """`here` holds the matrix."""

    here: HostEvaluation
    epsilon: float

    @property
    def diagonal(self) -> Floats:
        return np.diag(self.here.hessian)

    def times(self, direction: Floats) -> Floats:
        return self.here.hessian @ direction

    def blocks(self, free: Mask) -> Blocks:
        return Blocks.none(len(free))

    def remainder(self, free: Mask, blocks: Blocks, sound: Mask, displacement: Floats) -> Remainder:
        return self.among(free)

    def among(self, free: Mask) -> Remainder:
        """The part for these coordinates."""
        hessian = self.here.hessian[np.ix_(free, free)]
        return Remainder(np.eye(len(free))[:, free], hessian, self.epsilon)
