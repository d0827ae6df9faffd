"""The sandwich beside a sparse Hessian, whose interior keeps its scores as a sparse matrix."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from ...common import Floats, Indices
from ...linalg.pattern import NONE, TooDenseError
from ...objective.core import Objective
from ...objective.patterns import sparse_scores
from ..covariance import Factored, by_blocks
from ..precision import RobustPrecision
from .draws import Draws

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class SparsePart(NamedTuple):
    """Its directions are each one standard error long, with the other groups held."""

    groups: Indices  # each coordinate's block, or its own number if they are linked; or `NONE`
    directions: "csr_array"  # as columns, of which each group has equally many
    scores: list["csr_array"]  # along those, for the units of each term

    def variation(self, scores: "csr_array") -> Floats:
        """For each coordinate, the sum of the squared `scores` in its group."""
        squares = scores.multiply(scores).sum(axis=0)
        return squares.reshape(self.groups.max() + 1, -1).sum(axis=1)[self.groups]

    def joining(self, robust: Factored, scores: "csr_array", overlap: Floats) -> Factored:
        """Given the draws' `scores`, and their products with those in the dense part."""
        if robust.local is not None:
            root = robust.local.model_root
            local = robust.local._replace(root=root @ scores.T, overlap=root @ overlap)
            return replace(robust, local=local)
        bread = robust.conditional
        assert bread is not None
        to_gradients = self.directions.power(-1)
        solved = bread.factor.solve((to_gradients @ overlap).T).T
        scores = scipy.sparse.csr_array(scores @ to_gradients.T)
        return replace(
            robust, conditional=RobustPrecision.of(bread, scores, bread.jacobian @ solved)
        )


def sparse_part(
    objective: Objective, x: Floats, bread: Factored, draws: Draws
) -> SparsePart | None:
    """None if the `bread` has none, or the draws' scores in it cannot be kept apart."""
    if objective.lockstep or draws.without_data or draws.strata is not None:
        return None
    if bread.local is not None:
        groups = bread.local.blocks(objective.program.layout)
        directions = by_blocks(bread.local.free_root, groups)
    elif bread.conditional is not None and bread.interior is not None:
        groups = np.where(bread.interior, np.arange(len(x)), NONE)
        index = np.flatnonzero(bread.interior)
        lengths = bread.conditional.values[index] ** -0.5
        directions = scipy.sparse.csr_array((lengths, (index, index)), (len(x), groups.max() + 1))
    else:
        return None
    if groups.max() == NONE:
        return None
    try:
        scores = [sparse_scores(term, x, groups != NONE) @ directions for term in draws.terms]
    except TooDenseError:
        return None
    return SparsePart(groups, directions, scores)
