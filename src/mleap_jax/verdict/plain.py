"""The quick check that settles most fits: one or a stack, on the host or in compiled code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..common import Array, namespace
from ..linalg.dense import dot, inverse_root, norm, times
from ..objective import rounding
from ..objective.generic import generic
from ..objective.queries import Evaluation
from ..objective.rounding import N

# The distance, in standard errors, that counts as negligible in float64; and as a multiple of the
# rounding in the parameters, below which no solver could come.
NEGLIGIBLE, _RESOLUTIONS = 1e-4, 8
_LEAST_TOLERANCE = 1e-20  # for a perfect fit, where every term vanishes
_MISFIT = 0.1  # of the squared length of a probe, by which the loss may miss the quadratic
_CONDITION_EXPONENT = -0.45  # of epsilon; a larger variance inflation leaves under half the digits
NEAR_A_LIMIT = 0.1  # standard errors, within which rounding can pass for a minimum
_COARSEST = 0.01  # standard errors of rounding in x, beyond which a probe proves nothing
# A probe is so many times the distance left, and raises the loss by so many rounding margins.
PROBE_DISTANCES, PROBE_MARGINS = 4, 4
LEAST_MARGIN = 1e-40


class Plain(NamedTuple):
    """What the quick check found."""

    confirmed: Array
    conditioned: Array  # the Hessian is positive definite, with digits to spare
    distance: Array  # left to go, in standard errors
    factor: Array  # the covariance of x is factor @ factor.T
    margin: Array  # a difference in the loss that is more than rounding error


def negligible(epsilon: float) -> float:
    """In standard errors, for terms of ordinary size in this precision."""
    return max(NEGLIGIBLE, rounding.SAFETY * epsilon**0.5)


def tolerance(magnitude: N, count: Array | float, epsilon: float, resolution: N) -> N:
    """The distance, in standard errors, that counts as negligible.

    It shrinks where the terms are tiny, as they are when ½r² overstates the real noise.
    """
    xp = namespace(magnitude)
    shrunk = negligible(epsilon) * xp.sqrt(xp.minimum(magnitude / count, 1))
    return xp.maximum(shrunk, _RESOLUTIONS * resolution) + _LEAST_TOLERANCE


def rises_as_predicted(
    values: Array, value: Array | float, slope: Array | float, length: Array | float
) -> Array:
    """Whether the loss at ±`length` standard errors along a direction is the quadratic's."""
    ahead, behind = values - value - length**2 / 2
    allowed = _MISFIT * length**2
    return (abs(ahead - slope * length) < allowed) & (abs(behind + slope * length) < allowed)


def away_from_limits(logarithmic: Array, jacobi_scale: Array) -> Array:
    return ~(logarithmic & (jacobi_scale < NEAR_A_LIMIT)).any(-1)  # type: ignore[return-value]


def plain_minimum(
    values: Callable[[Any, Any], Array],
    x: Array,
    here: Evaluation[Array, Any],
    basis: Array | None,
    logarithmic: Array,
    count: Array | float,
    epsilon: float,
    allowed: float = 0.0,
    least_resolution: Array | float = 0.0,
    noise: float = 0.0,
    held: Array | None = None,
) -> Plain:
    """Confirm a well-conditioned minimum: no way left to go, and the loss rises as it should.

    The distance alone is tiny under separation too, but there the loss does not rise both ways.
    A `basis` hides how far rounding moves x, which `least_resolution` can then supply. `noise` is
    any rounding error in the loss that is known of besides. What is `held` must have the identity
    for its part of the Hessian, and is left out.
    """
    xp = namespace(x)
    moving = np.ones(x.shape, bool) if held is None else ~held
    jacobi_scale = xp.sqrt(here.hessian.diagonal(axis1=-2, axis2=-1))
    root = inverse_root(here.hessian / jacobi_scale[..., None] / jacobi_scale[..., None, :])
    conditioned = dot(root, root).max(-1) < epsilon**_CONDITION_EXPONENT
    factor = root / jacobi_scale[..., None]
    if basis is not None:
        factor = basis @ factor
        jacobi_scale = 1 / norm(factor)
    factor = factor * moving[..., None]
    inside = away_from_limits(logarithmic, jacobi_scale)
    slope = times(factor.mT, here.gradient)
    distance = norm(slope)
    resolution = xp.maximum(
        rounding.resolution(x * moving, jacobi_scale, epsilon), least_resolution
    )
    near = distance <= xp.maximum(allowed, tolerance(here.magnitude, count, epsilon, resolution))
    hopeful = conditioned & inside & near & (resolution < _COARSEST)
    margin = rounding.margin(here.magnitude, epsilon, resolution) + rounding.SAFETY * noise
    if xp is np and not hopeful.any():
        return Plain(hopeful, conditioned, distance, factor, margin)

    # Newton's direction is the one that separation leads along; the other part checks the rest.
    rest = xp.copysign(generic(slope.shape[-1]) / slope.shape[-1] ** 0.5, slope)
    tiny = np.finfo(slope.dtype).tiny
    direction = slope / (distance[..., None] + tiny) + rest * moving
    direction /= norm(direction)[..., None] + tiny
    length = xp.maximum(
        PROBE_DISTANCES * distance, xp.sqrt(2 * PROBE_MARGINS * margin + LEAST_MARGIN)
    )
    move = times(factor, direction) * length[..., None]
    rises = rises_as_predicted(
        values(x + move, x - move), here.value, dot(slope, direction), length
    )
    rises |= ~moving.any(-1)
    return Plain(hopeful & rises, conditioned, distance, factor, margin)
