"""The result of a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..common import Floats, Mask, PyTree, check_level, critical_value
from ..model import Model
from ..parameters import Layout
from ..solvers.options import Solver
from ..verdict.status import Status
from .covariance import Factored, Implicit
from .problem import Fingerprint, Options
from .summary import Summary, summarise


class Solution(NamedTuple):
    """What inference needs to take a fit up again. Pickles hold its fields in this order."""

    layout: Layout
    x: Floats
    theta: Floats
    init: Floats
    options: Options  # as given
    total_weight: float
    strength: float  # of the prior
    zeros: Mask  # the entries on an L1 kink
    distance: float
    covariance: Factored | Implicit
    covariance_kind: str
    fingerprint: Fingerprint | None = None
    flat_leaves: tuple[str, ...] = ()  # the latent ones that have no density


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates, their uncertainty and the verdict on them, in NumPy float64."""

    model: Model
    data: PyTree
    weights: ArrayLike | None
    solver: Solver | None
    loss: float
    loglik: float
    history: Floats
    status: Status
    message: str
    flagged: tuple[str, ...]
    _solution: Solution

    @property
    def params(self) -> PyTree:
        return self._solution.layout.tree(self._solution.theta.copy())

    @property
    def stderr(self) -> PyTree:
        """NaN where there is none, and 0 for a fixed parameter."""
        return self._solution.layout.tree(self._solution.covariance.stderr())

    @property
    def names(self) -> tuple[str, ...]:
        return self._solution.layout.names

    @cached_property
    def cov(self) -> Floats:
        """In the order of `names`."""
        matrix = self._solution.covariance.matrix()
        matrix.flags.writeable = False
        return matrix

    @property
    def converged(self) -> bool:
        return self.status.proper

    @property
    def steps(self) -> int:
        return len(self.history) - 1

    @property
    def aic(self) -> float:
        return self._criterion(2.0)

    @property
    def bic(self) -> float:
        return self._criterion(float(np.log(self._solution.total_weight)))

    def _criterion(self, cost: float) -> float:
        return np.nan if self.model._priors else cost * self._solution.layout.size - 2 * self.loglik

    def conf_int(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Wald limits, `(lower, upper)`."""
        check_level(level)
        layout, theta = self._solution.layout, self._solution.theta
        half = critical_value(level) * self._solution.covariance.stderr()
        return layout.tree(theta - half), layout.tree(theta + half)

    def summary(self, level: float = 0.95) -> Summary:
        """A table: text, HTML in a notebook, and columns for a data frame."""
        check_level(level)
        return summarise(self, level)

    def __repr__(self) -> str:
        return (
            f"<Fit: {self.status}, {len(self._solution.theta)} parameters, loss {self.loss:.10g}>"
        )

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
