"""The algebra of X, Xᵀr and XᵀWX for a stretch of sparse rows, each with a few inner variables."""

from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..common import Floats, Indices
from ..sparse import transposed, with_values

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Variable(NamedTuple):
    """In each row it changes by `features @ dx[coordinates]`."""

    features: "csr_array"
    transpose: Any
    coordinates: slice | Indices
    family: int  # those of one family have the same coordinates, and others have none of them

    @classmethod
    def of(cls, features: "csr_array", coordinates: slice | Indices, family: int) -> "Variable":
        return cls(features, transposed(features), coordinates, family)


class Design(NamedTuple):
    """`bends` is W throughout, with axes (variable, variable, row)."""

    variables: list[Variable]
    size: int  # of x

    def among(self, index: Indices) -> "Design":
        """A copy of the columns for these coordinates, which rise; `size` stands for none."""
        place = np.full(self.size + 1, -1)
        place[index] = np.arange(len(index))
        variables = []
        for each in self.variables:
            places = place[:-1][each.coordinates]
            (kept,) = (places >= 0).nonzero()
            features = each.features if len(kept) == len(places) else each.features[:, kept]
            variables.append(Variable.of(features, places[kept], each.family))
        return Design(variables, len(index))

    def counts(self) -> Floats:
        """Of the non-zeros that multiply each coordinate."""
        total = np.zeros(self.size)
        for each in self.variables:
            total[each.coordinates] += np.bincount(
                each.features.indices, minlength=each.features.shape[1]
            )
        return total

    def pushed(self, number: int, vector: Floats) -> Floats:
        """One variable's change in each row."""
        return self.variables[number].features @ vector[self.variables[number].coordinates]

    def pulled(self, slopes: Floats) -> Floats:
        """The gradient, from each row's slope in each variable."""
        total = np.zeros(self.size)
        for variable, slope in zip(self.variables, slopes):
            total[variable.coordinates] += variable.transpose @ slope
        return total

    def times(self, bends: Floats, vector: Floats) -> Floats:
        moves = [self.pushed(number, vector) for number in range(len(bends))]
        return self.pulled(np.einsum("abn,bn->an", bends, moves))

    def diagonal(self, bends: Floats) -> Floats:
        total = np.zeros(self.size)
        for (a, one), (b, other) in combinations_with_replacement(enumerate(self.variables), 2):
            if one.family == other.family:
                left, right = one.features, other.features
                products = with_values(left, left.data**2) if a == b else 2 * left * right
                total[one.coordinates] += transposed(products) @ bends[a, b]
        return total

    def hessian(self, bends: Floats) -> Floats:
        upper, every = np.zeros((self.size, self.size)), np.arange(self.size)
        for (a, one), (b, other) in combinations_with_replacement(enumerate(self.variables), 2):
            right, weights = other.features, bends[a, b] / (1 + (a == b))
            weighted = with_values(right, right.data * weights.repeat(np.diff(right.indptr)))
            places = np.ix_(every[one.coordinates], every[other.coordinates])
            upper[places] += (one.transpose.tocsr() @ weighted).toarray()
        return upper + upper.T
