"""Parameters that the loss depends on only through jumps, as it does on a change point."""

import numpy as np

from ..common import Floats, Mask
from .probes import FLATNESS, Probe

_LENGTHS = 10.0 ** np.arange(-4, 3)  # as multiples of the parameter's size
_HALVINGS = 40  # a slope leaves next to nothing of a change in so short a stretch, and a jump all
_KEPT = 1e-4  # of the whole change; there may be many jumps on the way
_MOST_COORDINATES = 50  # that are tried one by one


def find_jumps(probe: Probe) -> Mask:
    """A mask of the coordinates with no derivatives at all, along which the loss yet jumps."""
    still = probe.free & (probe.here.gradient == 0) & (probe.curvature.diagonal == 0)
    size = 1 + np.abs(probe.x)
    jumping = np.zeros(len(still), bool)
    if still.any() and _jumps(probe, still * size):
        for k in np.flatnonzero(still)[:_MOST_COORDINATES]:
            jumping[k] = _jumps(probe, size * (np.arange(len(still)) == k))
    return jumping


def _jumps(probe: Probe, direction: Floats) -> bool:
    objective = probe.objective
    x = probe.x
    for length in _LENGTHS:
        moves = length * direction, -length * direction
        changes = objective.values(x + moves[0], x + moves[1]) - probe.here.value
        for move, change in zip(moves, changes):
            if FLATNESS * probe.margin < abs(change) < np.inf:
                least = max(_KEPT * abs(change), FLATNESS * probe.margin)
                return probe.is_sudden(move, change, _HALVINGS, least)
    return False
