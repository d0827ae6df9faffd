"""What a fit must be before anything is inferred from it."""

import numpy as np
from numpy.typing import ArrayLike

from ..common import Indices
from ..data import Table, as_labels
from ..fitting.result import Fit


def require_converged(fit: Fit, what: str) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"`{what}` takes the result of ml.fit, not {type(fit).__name__}.")
    if not fit.converged:
        raise ValueError(
            f"`{what}` needs a converged fit, but this one is {fit.status}. {fit.message}"
        )


def cluster_codes(clusters: ArrayLike, table: Table, rows: int) -> tuple[Indices, int]:
    """A code for each row, and the number of clusters that have any weight."""
    codes = as_labels(clusters, rows, "clusters")[1]
    present = np.unique(codes if table.weights is None else codes[table.weights > 0])
    if len(present) < 2:
        raise ValueError("`clusters` has a single cluster, which says nothing about variation.")
    return np.searchsorted(present, codes).clip(max=len(present) - 1), len(present)
