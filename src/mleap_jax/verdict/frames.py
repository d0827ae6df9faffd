"""Whitening a Hessian that may be far too ill-conditioned to factor in one go."""

from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..objective.active_set import Smooth


class Frame(NamedTuple):
    rising: Floats  # directions one standard error long, and orthogonal under the Hessian
    falling: Floats  # the same for negative curvature
    null: Floats  # no curvature even at the second look


def whiten(
    objective: Smooth, x: Floats, hessian: Floats, basis: Floats, sharpness: Floats
) -> Frame:
    """Split the span of `basis` by curvature.

    One Hessian cannot tell a cubic in calendar years from a repeated column. Measuring it again
    in the basis that whitens it can: real curvature grows to 1, and rounding error does not.
    """
    basis = basis / np.linalg.norm(sharpness[:, None] * basis, axis=0)
    hessian, null = basis.T @ hessian @ basis, basis[:, :0]
    curvature = np.empty(0)
    for look in range(5):
        if not basis.shape[1] or not np.isfinite(hessian).all():
            return Frame(basis[:, :0], basis[:, :0], np.hstack([null, basis]))
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        basis, size = basis @ axes, np.abs(curvature)
        if size.min() > 1e-3 * size.max() or look == 4:
            break
        lengths = np.linalg.norm(sharpness[:, None] * basis, axis=0)
        flat = (size < (100 * objective.epsilon * lengths) ** 2) & (look > 0 or not size.any())
        null = np.hstack([null, basis[:, flat] / lengths[flat]])
        floor = objective.epsilon**0.7 * size.max()
        basis = basis[:, ~flat] / np.sqrt(np.maximum(size[~flat], floor))
        hessian = objective.curvature(x, basis).hessian
    basis = basis / np.sqrt(np.abs(curvature))
    return Frame(_unmixed(basis[:, curvature > 0], x), basis[:, curvature < 0], null)


def _unmixed(basis: Floats, x: Floats) -> Floats:
    """Rotate a whitened basis so that directions with vast standard errors stand on their own."""
    if not basis.shape[1]:
        return basis
    conditional = np.abs(basis).max(axis=1)
    size = np.maximum(np.abs(x), np.minimum(conditional, 1.0) * 1e-3) + 1e-300
    return basis @ np.linalg.svd(basis / size[:, None], full_matrices=False)[2].T
