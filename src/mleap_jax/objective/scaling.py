"""Units in which a loss is about equally curved everywhere, for methods with no Hessian."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from ..common import Floats, Indices, Mask, X, namespace
from ..linalg.matrix_free import MatrixFree
from .core import Objective
from .faces import Smooth
from .generic import generic
from .operators import Operator

_PROBES = (1, 1, 1, 2, 2, 2, 4)  # in each round of equilibration; the early ones may be rough
_LARGEST_UNIT = 1e20  # a larger one means that the loss has no curvature there at all
_CURVED = 100  # times the rounding error of the largest eigenvalue
_POWER_STEPS = 12  # enough for a step size, which needs the eigenvalue only roughly


def units(objective: Smooth, x: Floats) -> Floats:
    """About 1/√H_jj: each coordinate's standard error with the others held."""
    known = objective.size > objective.plan.cheap_hessian and objective.operator(x)
    return units_of(known.diagonal) if known else _measured(objective, x)


def units_of(diagonal: X) -> X:
    return _usable(namespace(diagonal).abs(diagonal) ** -0.5)


def operator(objective: Smooth, x: Floats) -> Operator:
    """A diagonal that is not known is estimated: roughly, but as 0 only for a row of zeros."""
    known = objective.operator(x)
    if known:
        return known
    times = partial(objective.product, x)
    unit = _measured(objective, x)
    image = times(unit * generic(len(unit)))
    return Operator(times, np.where(image == 0, 0, unit**-2 + 0 * image))


def matrix_free(objective: Objective, x: Floats, index: Indices) -> MatrixFree:
    """The Hessian in some coordinates, whose likeness is its diagonal."""
    found = objective.operator(x, index) or operator(objective, x).among(index)
    return MatrixFree(found.times, scipy.sparse.diags_array(np.abs(found.diagonal), format="csr"))


def _measured(objective: Smooth, x: Floats) -> Floats:
    """The units where no term knows its diagonal."""
    if objective.size <= objective.plan.cheap_hessian:
        return units_of(np.diag(objective.hessian(x).hessian))
    # Ruiz's equilibration, with the norms of the rows estimated from random signs.
    rng = np.random.default_rng(0)
    unit: Floats = np.ones(objective.size)
    for probes in _PROBES:
        signs = rng.choice([-1.0, 1.0], (probes, objective.size))
        rows = [unit * objective.product(x, unit * sign) for sign in signs]
        unit = unit * _usable(np.mean(np.square(rows), axis=0) ** -0.25)
    return unit


def _usable(unit: X) -> X:
    return namespace(unit).where((unit > 0) & (unit < _LARGEST_UNIT), unit, 1.0)


def whitening(hessian: X, epsilon: float) -> tuple[X, Mask]:
    """A basis in which |hessian| is the identity, and which of its directions have curvature."""
    xp = namespace(hessian)
    hessian = xp.nan_to_num(hessian, posinf=0, neginf=0)
    unit = units_of(xp.diag(hessian))
    curvature, axes = xp.linalg.eigh(hessian * unit * unit[:, None])
    curved = abs(curvature) > _CURVED * epsilon * abs(curvature).max(initial=0)
    return unit[:, None] * axes / xp.sqrt(xp.where(curved, abs(curvature), 1)), curved


def steepest_curvature(product: Callable[[Floats], Floats], size: int) -> float:
    """The largest eigenvalue in magnitude, by power iteration, and at least 1."""
    direction: Floats = np.random.default_rng(0).normal(size=size)
    for _ in range(_POWER_STEPS):
        direction = product(direction / np.linalg.norm(direction))
        norm = float(np.linalg.norm(direction))
    return norm if 1 < norm < np.inf else 1.0
