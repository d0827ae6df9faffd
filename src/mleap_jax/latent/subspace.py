"""The subspace of u that is integrated over: what the equalities allow, and something determines.

A repeated column under REML leaves a direction in which f is constant. The integral along it does
not exist, but is the same for every θ. So it is left out, and the verdict names it.
"""

from collections.abc import Callable

import numpy as np

from ..common import Floats
from ..linalg.pattern import spared
from ..linalg.restricted import Subspace
from ..linalg.singular import null_space, orthonormal, pins
from ..objective.generic import generic
from .integrand import Integrand
from .variables import Theta

_SUSPECT = 1e8  # the growth of rounding error in a pivot, from which H may be singular
_SUMMED = 1e-13  # the relative error of an entry of H, which is a sum over many rows
# A summand is flat if its curvature is below the first share of what its diagonal alone would give,
# or the second share of what the whole diagonal would, which allows for error in the direction.
_FLAT, _DIRECTION_ERROR = 1e-11, 1e-20
_LEVEL = 1e-7  # of the terms in a slope, for it to be none; and of a direction, for it to be zero
_NEARBY = 0.1  # conditional standard deviations


def restrict(integrand: Integrand, start: Theta, nearby: Callable[[], Theta], u: Floats) -> None:
    """Set the integrand's `subspace`, from its Hessian at the start and at a θ `nearby`."""
    normals = integrand.equalities.normals
    here = integrand.expand(start, u)
    null = _flat_directions(integrand, here.hessian, nearby, u)
    undetermined = unrestricted(null, normals)
    if (np.abs(undetermined @ here.gradient) > _LEVEL * np.abs(undetermined) @ _sizes(here)).any():
        undetermined = undetermined[:0]  # f falls along it, and the search for a mode will say so
    if len(normals) or len(undetermined):
        integrand.subspace = Subspace(np.vstack([normals, undetermined]), pins(null))


def _sizes(here: tuple[float, float, Floats, Floats]) -> Floats:
    """Those of the terms in each slope, which are of the order of √(2 f H) near a mode."""
    _, magnitude, gradient, hessian = here
    return np.abs(gradient) + np.sqrt(magnitude * np.abs(hessian[: len(gradient)]))


def unrestricted(null: Floats, normals: Floats) -> Floats:
    """An orthonormal basis for the part of a null space that equalities do not rule out."""
    basis = orthonormal(null)
    _, sizes, axes = np.linalg.svd(normals @ basis.T)
    return axes[np.count_nonzero(sizes > _LEVEL) :] @ basis


def null_of(integrand: Integrand, hessian: Floats) -> Floats:
    """As rows, before a subspace is set; none if that Hessian has negative curvature."""
    none = np.empty((0, integrand.size))
    if not np.isfinite(hessian).all():
        return none
    factor = integrand.factor(hessian)
    if factor.definite and factor.inflation().max() < _SUSPECT:
        return none
    null = null_space(integrand.pattern, integrand.ordering, hessian, _SUMMED)
    if null is None:
        return none
    diagonal = hessian[: integrand.size]
    shares = np.abs(null) * np.sqrt(np.where(diagonal > 0, diagonal, 1))
    return null * (shares.max(axis=0, initial=0) > _LEVEL)


def _flat_directions(
    integrand: Integrand, hessian: Floats, nearby: Callable[[], Theta], u: Floats
) -> Floats:
    """A start may be special, or so poor that one summand drowns another. Each is asked again."""
    null = null_of(integrand, hessian)
    if not len(null):
        return null
    size = integrand.size
    diagonal = np.where(hessian[:size] > 0, hessian[:size], 1)
    elsewhere = spared(u + _NEARBY * generic(size) * np.minimum(diagonal**-0.5, 1))
    for summand in integrand.summands:
        values = summand.expand(nearby(), elsewhere).hessian
        curvature = np.vecdot(null, null @ integrand.pattern.matrix(values))
        allowed = null**2 @ (_FLAT * np.abs(values[:size]) + _DIRECTION_ERROR * diagonal)
        if not (np.abs(curvature) <= allowed).all():
            return null[:0]
    return null
