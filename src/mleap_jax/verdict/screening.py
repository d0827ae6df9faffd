"""Examining every block of the Hessian at once.

The loss is one number, and cannot tell which of many moves changed it. Its gradient can: with
every block moved together, each one's slope says what the loss does along that block's own move.
"""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.interface import Blocks, Curvature
from ..objective import rounding
from ..objective.faces import Smooth
from ..objective.generic import TINY, generic
from .escapes import NEWTON_STEPS, SHARES, least_share
from .plain import PROBE_DISTANCES
from .status import BlockRoots

# Over four Newton steps the slope of a loss with no minimum changes by a quarter of what its
# curvature predicts, so it misses by three quarters.
_MISS = 0.4
_SHORTEST = 0.4  # of epsilon: standard errors over which a change in slope is well above rounding
_LEVEL = 0.6  # of epsilon: a smaller rise, as estimated from a slope, is rounding
_CLEAR_RISE = 1e-3  # in the loss, on the way back from an escape
_INCIDENTAL = 1e-4  # of the largest part of a block's escape


class Screening(NamedTuple):
    """What the blocks do with the border held."""

    blocks: Blocks
    sound: Mask  # (block, direction): the loss bears out a positive curvature
    falling: Floats  # one standard error along each direction whose negative curvature it does
    escape: Floats  # in the blocks that have no minimum
    unexplained: Floats  # the solver's travel along the other directions that are not sound
    distance: float  # left to go in standard errors, where the blocks account for that

    @property
    def saddle(self) -> bool:
        return bool(self.falling.any())

    @property
    def suspect(self) -> Mask:
        """The blocks with a direction that is not sound."""
        return np.asarray((self.blocks.present & ~self.sound).any(axis=1))

    @property
    def roots(self) -> BlockRoots | None:
        """The sound directions, if the blocks are independent."""
        blocks = self.blocks
        if not (blocks.coordinates.size and blocks.independent):
            return None
        return BlockRoots(blocks.scatter(blocks.axes * self.sound[:, None, :]), blocks.numbers)

    @property
    def doubtful(self) -> Floats:
        """The other directions, in sums that nothing is orthogonal to unless it is to each."""
        blocks = self.blocks
        weights = generic(len(blocks.coordinates))[:, None] * ~self.sound
        return blocks.scatter(blocks.axes * weights[:, None, :])


def screen(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, free: Mask
) -> Screening:
    blocks = curvature.blocks(free)
    displacement = x - start
    if not blocks.coordinates.size:
        none = np.zeros(len(x))
        return Screening(blocks, blocks.present, none, none, none, 0.0)
    slopes = blocks.slopes(curvature.here.gradient)
    real = _borne_out(objective, x, curvature, blocks, slopes, displacement)
    sound = real & (blocks.signs > 0)
    unclear = blocks.present & ~real

    travel = _components(blocks, displacement, unclear)
    escape = np.zeros(slopes.shape)
    for guess in (travel, -NEWTON_STEPS * slopes * unclear, _components(blocks, x, unclear)):
        escape += _escaping(objective, x, blocks, guess * ~escape.any(axis=1, keepdims=True))
    escaping = escape.any(axis=1, keepdims=True)
    way = blocks.gather(blocks.move(escape))
    size = np.abs(way * blocks.gather(curvature.jacobi_scale))
    way *= size > least_share(_INCIDENTAL, objective.epsilon) * size.max(axis=1, keepdims=True)
    counted = ~(unclear & escaping) & (blocks.independent | ~sound)
    return Screening(
        blocks,
        sound,
        blocks.move(np.where(real & (blocks.signs < 0), 1.0, 0.0)),
        blocks.scatter(way),
        blocks.move(travel * ~escaping),
        float(np.linalg.norm(slopes[counted])),
    )


def _borne_out(
    objective: Smooth,
    x: Floats,
    curvature: Curvature,
    blocks: Blocks,
    slopes: Floats,
    displacement: Floats,
) -> Mask:
    """Whether each direction's slope changes as its curvature predicts, a little way downhill."""
    curved = blocks.present & (blocks.signs != 0)
    resolution = objective.epsilon * np.abs(blocks.gather(x * curvature.jacobi_scale)).sum(axis=1)
    shortest = np.maximum(objective.epsilon**_SHORTEST, rounding.SAFETY * resolution)
    downhill = np.where(
        slopes != 0, -slopes, blocks.slopes(displacement * curvature.jacobi_scale**2)
    )
    real = np.zeros(slopes.shape, bool)
    for k in range(slopes.shape[1]):
        for least in (rounding.SAFETY * shortest, shortest):
            pending = curved[:, k] & ~real[:, k]
            if not pending.any():
                break
            length = np.maximum(PROBE_DISTANCES * np.abs(slopes[:, k]), least) * pending
            lengths = np.outer(np.copysign(length, downhill[:, k]), np.eye(slopes.shape[1])[k])
            move = blocks.move(lengths)
            change = blocks.slopes(objective.gradient(x + move).gradient) - slopes
            expected = blocks.slopes(curvature.times(move))[:, k]
            allowed = _MISS * np.maximum(length, np.abs(expected))
            real[:, k] |= pending & (np.abs(change[:, k] - expected) < allowed)
    return real


def _components(blocks: Blocks, vector: Floats, wanted: Mask) -> Floats:
    """The lengths along the `wanted` directions, when `vector` is written in all of them."""
    lengths = np.zeros(wanted.shape)
    chosen = wanted.any(axis=1)
    vector = vector * (np.abs(vector) > 2 * TINY)  # the nudge off zero at the start is no travel
    axes = blocks.axes[chosen]
    rest = blocks.gather(vector)[chosen]
    for k in reversed(range(wanted.shape[1])):  # the axes are triangular
        length = np.where(blocks.present[chosen, k], rest[:, k] / axes[:, k, k], 0)
        lengths[chosen, k] = length
        rest = rest - axes[:, :, k] * length[:, None]
    return lengths * wanted


def _escaping(objective: Smooth, x: Floats, blocks: Blocks, guess: Floats) -> Floats:
    """The `guess`, in those blocks whose loss never rises onward along it but does backward."""
    pending = np.asarray(guess.any(axis=1))
    found = np.zeros(len(guess), bool)

    def rise(share: float, chosen: Mask) -> Floats:
        lengths = share * guess * chosen[:, None]
        gradient = objective.gradient(x + blocks.move(lengths)).gradient
        return (blocks.slopes(gradient) * lengths).sum(axis=1)

    def turns_up(share: float, chosen: Mask) -> Mask:
        onward = rise(2 * share, chosen)
        return (onward > objective.epsilon**_LEVEL) & np.isfinite(onward)

    for share in SHARES[1:]:
        if not pending.any():
            break
        pending &= ~turns_up(share, pending)
        found |= pending & (rise(-share, pending) > _CLEAR_RISE)
        pending &= ~found
    if found.any():  # beside a slope that escapes, each block lies in a wide and level valley
        found &= ~turns_up(SHARES[-1], found)
    return guess * found[:, None]
