"""Whitening a Hessian that may be far too ill-conditioned to factor in one go."""

from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..curvature.interface import Remainder
from ..objective import differences
from ..objective.faces import Smooth

_LOOKS = 5  # each gains at least five digits of curvature, and a float has sixteen
_CONDITIONED = 1e-3  # the least eigenvalue over the largest, at which all are trusted
_ROUNDING = 100  # errors of a direction, whose square is the curvature that a flat one may show
_LEAST_EIGENVALUE = 0.7  # of epsilon, beside the largest: a smaller one is too rough to scale by
_SMALL_PARAMETER = 1e-3  # of its standard error: the size given to a parameter that is nearer zero
_NOT_ZERO = 1e-300


class Frame(NamedTuple):
    """Directions by the sign of their curvature."""

    rising: Floats  # one standard error long, and orthogonal under the Hessian
    falling: Floats  # the same for negative curvature
    null: Floats  # no curvature even at the second look


def whiten(objective: Smooth, x: Floats, remainder: Remainder, jacobi_scale: Floats) -> Frame:
    """Split the span of the `remainder` by curvature.

    One Hessian cannot tell a cubic in calendar years from a repeated column. Measuring it again
    in the basis that whitens it can: real curvature grows to 1, and rounding error does not.
    """
    basis, hessian, accuracy, *_ = remainder
    accuracy = max(accuracy, differences.ACCURACY * objective.by_differences)
    null = basis[:, :0]
    curvature = np.empty(0)
    if hessian is None:
        hessian = objective.curvature(x, basis).hessian if basis.size else np.empty((0, 0))
    lengths = np.linalg.norm(jacobi_scale[:, None] * basis, axis=0)
    basis = basis / lengths
    hessian = hessian / lengths / lengths[:, None]
    for look in range(_LOOKS):
        if not basis.shape[1] or not np.isfinite(hessian).all():
            return Frame(basis[:, :0], basis[:, :0], np.hstack([null, basis]))
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        basis = basis @ axes
        size = np.abs(curvature)
        # The whole Hessian has ones on its diagonal here, even if this part of it is all flat.
        largest = size.max() if look else max(size.max(), 1.0)
        lengths = np.linalg.norm(jacobi_scale[:, None] * basis, axis=0)
        flat = (size < (_ROUNDING * accuracy * lengths) ** 2) & (look > 0)
        if (size.min() > _CONDITIONED * largest and not flat.any()) or look == _LOOKS - 1:
            break
        null = np.hstack([null, basis[:, flat] / lengths[flat]])
        floor = objective.epsilon**_LEAST_EIGENVALUE * largest
        basis = basis[:, ~flat] / np.sqrt(np.maximum(size[~flat], floor))
        hessian = objective.curvature(x, basis).hessian if basis.size else hessian
    basis = basis / np.sqrt(np.abs(curvature))
    return Frame(_unmixed(basis[:, curvature > 0], x), basis[:, curvature < 0], null)


def _unmixed(basis: Floats, x: Floats) -> Floats:
    """Rotate a whitened basis so that directions with vast standard errors stand on their own."""
    if not basis.shape[1]:
        return basis
    conditional = np.abs(basis).max(axis=1)
    size = np.maximum(np.abs(x), np.minimum(conditional, 1.0) * _SMALL_PARAMETER) + _NOT_ZERO
    return basis @ np.linalg.svd(basis / size[:, None], full_matrices=False)[2].T
