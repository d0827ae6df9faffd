"""An objective's Hessian as one matrix, in whichever form its plan allows."""

import numpy as np
import scipy

from ..common import Floats, Indices, TooLargeError
from ..matrices import Matrix
from ..plan import MATRIX_LIMIT
from .core import Objective
from .queries import HostEvaluation


def expansion(objective: Objective, x: Floats) -> tuple[HostEvaluation, Matrix | None]:
    """The loss with its gradient, and the Hessian if it is sparse or small."""
    sparsity = objective.sparsity
    if sparsity is None:
        if objective.size > objective.plan.cheap_hessian:
            return objective.gradient(x), None
        here = objective.hessian(x)
        return here, (here.hessian + here.hessian.T) / 2
    here, values = objective.sparse_hessian(x)
    matrix = sparsity.pattern.matrix(values).tocsr()
    if sparsity.border.any():
        halved = here.hessian * np.where(sparsity.border, 0.5, 1)[:, None]
        border = scipy.sparse.csr_array(halved) @ scipy.sparse.csr_array(sparsity.axes.T)
        matrix = matrix + border + border.T
    matrix.eliminate_zeros()
    return here, matrix.tocsr()


def among(objective: Objective, x: Floats, index: Indices, likely: Indices | None = None) -> Floats:
    """The dense Hessian in some coordinates."""
    needed = np.union1d(index, np.flatnonzero(x))
    if len(needed) > MATRIX_LIMIT:
        raise TooLargeError(
            f"With these kinks or constraints, {len(needed):,} parameters that are not zero would "
            "need a dense Hessian. Start from zeros under a stronger prior, or use a smooth one."
        )
    if not len(index):
        return np.empty((0, 0))
    if 2 * len(needed) > objective.size:
        return objective.hessian(x).hessian[np.ix_(index, index)]
    places = needed.searchsorted(index)
    return objective.submatrix(x, needed, likely)[np.ix_(places, places)]
