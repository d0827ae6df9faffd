"""Directions and points that have no special place in any model."""

from functools import lru_cache

import numpy as np

from ..common import Floats, X

TINY = 1e-30  # far too small to change a loss, yet not zero in float32
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fill the unit interval most evenly


@lru_cache(maxsize=8)
def generic(size: int) -> Floats:
    """Numbers in [1, 2) with no pattern for a model to line up with. Do not write to them."""
    return 1 + np.arange(1, size + 1) * _GOLDEN_RATIO % 1


def off_zero(x: X) -> X:
    """Just to the right of zero. At zero itself `abs` and `max` give misleading derivatives."""
    return x + (x == 0) * (TINY * generic(x.shape[-1]))  # type: ignore[return-value]
