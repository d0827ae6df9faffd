"""What a fit must be before anything is inferred from it."""

import numpy as np
from numpy.typing import ArrayLike

from ..common import Indices, Mask
from ..data import Table, as_labels
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..tracing.jaxprs import aval
from ..verdict.status import Status


def require_converged(fit: Fit, what: str) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"`{what}` takes the result of ml.fit, not {type(fit).__name__}.")
    if not fit.converged:
        raise ValueError(
            f"`{what}` needs a converged fit, but this one is {fit.status}. {fit.message}"
        )


def require_estimates(fit: Fit, what: str) -> None:
    """A fit with no unique optimum will do, if it has errors for what the data determine."""
    if not isinstance(fit, Fit) or fit.status is Status.NOT_CONVERGED:
        require_converged(fit, what)
    covariance = fit._solution.covariance
    if covariance.estimability is None and covariance.missing[~fit._solution.layout.fixed].all():
        require_converged(fit, what)


def inestimable(fit: Fit) -> Mask:
    """The entries whose values are arbitrary, as those on a limit or an L1 kink are not."""
    solution = fit._solution
    return solution.covariance.missing & ~solution.zeros & (not fit.converged)


def independent_terms(problem: Problem, what: str) -> int:
    if not problem.model.joint:
        return problem.objective.rows.table.rows
    shape = aval(problem.objective.program.likelihood.nll.jaxpr.outvars[0]).shape
    if not shape:
        raise ValueError(f"The {what} needs a joint `nll` to return one term per row.")
    return shape[0]


def cluster_codes(clusters: ArrayLike, table: Table, rows: int) -> tuple[Indices, int]:
    """A code for each row, and the number of clusters that have any weight."""
    codes = as_labels(clusters, rows, "clusters")[1]
    present = np.unique(codes if table.weights is None else codes[table.weights > 0])
    if len(present) < 2:
        raise ValueError("`clusters` has a single cluster, which says nothing about variation.")
    return np.searchsorted(present, codes).clip(max=len(present) - 1), len(present)
