"""A well-conditioned basis for polynomials, and the way back to monomial coefficients."""

from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial import chebyshev

from ..common import Floats


class Chebyshev:
    """Products of Chebyshev polynomials in each column, mapped onto [−1, 1]."""

    def __init__(self, X: Floats, degree: int) -> None:
        columns = range(X.shape[1])
        terms = (t for k in range(degree + 1) for t in combinations_with_replacement(columns, k))
        self.degree = degree
        self.powers = np.array(
            [np.bincount(np.array(t, int), minlength=len(columns)) for t in terms]
        )
        low = X.min(axis=0)
        high = X.max(axis=0)
        self.centre = (low + high) / 2
        self.radius = np.where(high > low, (high - low) / 2, 1.0)

    def design(self, X: Floats) -> Floats:
        return self._products(chebyshev.chebvander((X - self.centre) / self.radius, self.degree))

    def monomials(self, X: Floats) -> Floats:
        return self._products(X[..., None] ** np.arange(self.degree + 1))

    def _products(self, factors: Floats) -> Floats:
        design = np.ones((len(factors), len(self.powers)))
        for column, powers in enumerate(self.powers.T):
            design[:, powers > 0] *= factors[:, column, powers[powers > 0]]
        return design

    def to_monomials(self) -> Floats:
        """M such that coefficients c in this basis are M c in the monomials."""
        matrix = np.ones((len(self.powers),) * 2)
        for centre, radius, powers in zip(self.centre, self.radius, self.powers.T):
            table = np.eye(self.degree + 1)  # column k holds the monomial coefficients of T_k
            for k in range(1, self.degree + 1):
                times_t = (np.roll(table[:, k - 1], 1) - centre * table[:, k - 1]) / radius
                table[:, k] = times_t if k == 1 else 2 * times_t - table[:, k - 2]
            matrix *= table[np.ix_(powers, powers)]
        return matrix
