"""The sandwich beside a sparse Hessian, whose interior keeps its scores as a sparse matrix."""

from typing import TYPE_CHECKING, NamedTuple

from ...common import Floats, Indices
from ...linalg.pattern import NONE, TooDenseError
from ...objective.core import Objective
from ...objective.patterns import sparse_scores
from ..covariance import Factored
from .draws import Draws

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class SparsePart(NamedTuple):
    """Its directions are each one standard error long, and each group has equally many."""

    groups: Indices  # each coordinate's block, or its own number if they are linked; or `NONE`
    scores: list["csr_array"]  # along them, for the units of each term

    def variation(self, scores: "csr_array") -> Floats:
        """For each coordinate, the sum of the squared `scores` in its group."""
        squares = scores.multiply(scores).sum(axis=0)
        return squares.reshape(self.groups.max() + 1, -1).sum(axis=1)[self.groups]


def sparse_part(
    objective: Objective, x: Floats, bread: Factored, draws: Draws
) -> SparsePart | None:
    """None if the `bread` has none, or the draws' scores in it cannot be kept apart."""
    if objective.lockstep or draws.without_data or draws.strata is not None:
        return None
    if bread.sparse is None or not bread.sparse.rank:
        return None
    groups, directions = bread.sparse.directions(objective.program.layout)
    try:
        scores = [sparse_scores(term, x, groups != NONE) @ directions for term in draws.terms]
    except TooDenseError:
        return None
    return SparsePart(groups, scores)
