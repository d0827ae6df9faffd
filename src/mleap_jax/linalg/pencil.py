"""The log-determinant of Q = Σ cₖMₖ, for fixed symmetric matrices, as a function of c.

Along the null space that the matrices share, Q is left out: this is the pseudo-determinant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy

from ..common import Floats
from .factor import Factor
from .ordering import Ordering, order
from .pattern import Pattern, links
from .singular import null_space, orthonormal, pins

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_REMEMBERED = 4  # points, since a solver asks for the value and the slopes in separate calls
_SAME = 4 * np.finfo(float).eps  # relative: such coefficients differ only by rounding
_DIFFERENCE = 3e-5  # of Q, at most. Its square is the relative error of a central difference
_POWER_STEPS = 6


class Pencil:
    """`epsilon` is the relative error of the matrices' entries.

    Raises:
        LinAlgError: if there is one matrix, and it is not positive semi-definite.
    """

    def __init__(self, matrices: Sequence["csr_array"], epsilon: float) -> None:
        self.pattern, self.values = _by_slot(matrices)
        self.ordering = _ordered(self.pattern)
        null = self._common_null_space(matrices, epsilon)
        self.rank = self.pattern.size - len(null)
        # With N an orthonormal basis, the pseudo-determinant is det Q₋ₚ₋ₚ / det Nₚ² at any pins p.
        null = orthonormal(null)
        self.pins = pins(null)
        self.offset = -2 * np.linalg.slogdet(null[:, self.pins])[1]
        is_free = ~np.isin(np.arange(self.pattern.size), self.pins)
        self.unpinned = self.values * np.append(self.pattern.outer(is_free, is_free), 0)
        self._sizes = np.abs(self.values).max(axis=1)
        self._points: list[_Point] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_points": []}

    def _common_null_space(self, matrices: Sequence["csr_array"], epsilon: float) -> Floats:
        size = self.pattern.size
        diagonals = self.values[~self.values[:, size:].any(axis=1), :size]
        if (diagonals > 0).all(axis=1).any():
            return np.empty((0, size))
        nulls = [null_space(self.pattern, self.ordering, each, epsilon) for each in self.values]
        known = [each for each in nulls if each is not None]
        if len(known) == len(nulls) == 1 or not all(map(len, known)):
            return min(known, key=len)
        if len(nulls) == 1:
            raise np.linalg.LinAlgError("The matrix has a negative eigenvalue.")
        # An indefinite matrix has the null space of its square.
        terms = (m @ m if null is None else m for m, null in zip(matrices, nulls))
        pattern, (total,) = _by_slot([sum(term / (abs(term).max() or 1) for term in terms)])
        null = null_space(pattern, _ordered(pattern), total, epsilon)
        assert null is not None
        return null

    def derivative(self, coefficients: Floats, direction: Floats | None, of_order: int) -> Floats:
        """The value, the gradient, or the Hessian times `direction`; NaN if Q is not definite."""
        if direction is not None and not direction.any():
            return np.zeros(len(direction))
        # A common factor needs no new factorisation.
        scale = np.abs(coefficients * self._sizes).max()
        if not 0 < scale < np.inf:
            return np.full(coefficients.shape[:of_order], np.nan)
        point = self._at(coefficients / scale)
        if of_order == 0:
            return np.asarray(point.value + self.rank * np.log(scale))
        if direction is None:
            return point.gradient / scale
        return point.hessian @ (direction / scale) / scale

    def _at(self, coefficients: Floats) -> "_Point":
        for point in self._points:
            if np.allclose(point.coefficients, coefficients, _SAME, 0):
                return point
        point = _Point(self, coefficients)
        self._points = [point, *self._points[: _REMEMBERED - 1]]
        return point


@dataclass(eq=False)
class _Point:
    pencil: Pencil
    coefficients: Floats

    def _factor(self) -> Factor:
        values = self.coefficients @ self.pencil.unpinned
        values[self.pencil.pins] = 1
        return Factor(self.pencil.ordering, values)

    @cached_property
    def _expansion(self) -> tuple[float, Floats]:
        """Both at once, so that no factor has to be kept. A slope is tr(Q⁻¹Mₖ)."""
        pencil = self.pencil
        factor = self._factor()
        if not factor.definite:
            return np.nan, np.full(len(self.coefficients), np.nan)
        inverse = factor.inverse()[: pencil.pattern.length]
        inverse[pencil.pattern.size :] *= 2
        return np.log(factor.pivots).sum() + pencil.offset, pencil.unpinned @ inverse

    @property
    def value(self) -> float:
        return self._expansion[0]

    @property
    def gradient(self) -> Floats:
        return self._expansion[1]

    @cached_property
    def hessian(self) -> Floats:
        """By differences of the gradient, but for one row, which follows from Euler's H c = −g."""
        centre = self.coefficients
        axes = np.eye(len(centre))
        hessian = 0 * axes + 0 * self.value
        if np.isnan(self.value):
            return hessian
        factor = self._factor()
        last = np.argmax(np.abs(centre * self.gradient))
        for k in np.delete(np.arange(len(centre)), last).tolist():
            matrix = self.pencil.pattern.matrix(self.pencil.unpinned[k])
            step = _DIFFERENCE / factor.largest_ratio(matrix.__matmul__, _POWER_STEPS)
            ahead = _Point(self.pencil, centre + step * axes[k])
            behind = _Point(self.pencil, centre - step * axes[k])
            width = ahead.coefficients[k] - behind.coefficients[k]
            hessian[k] = (ahead.gradient - behind.gradient) / width
        hessian[last] = -(self.gradient + centre @ hessian) / centre[last]
        return (hessian + hessian.T) / 2


def _by_slot(matrices: Sequence["csr_array"]) -> tuple[Pattern, Floats]:
    """Their common pattern, and a row of values for each."""
    size = matrices[0].shape[0]
    triangles = [scipy.sparse.tril(each, format="coo") for each in matrices]
    places = [(each.row.astype(int), each.col.astype(int)) for each in triangles]
    pattern = Pattern(size, [links(*each, size) for each in places])
    values = np.zeros((len(matrices), pattern.length))
    for row, each, triangle in zip(values, places, triangles):
        row[pattern.slots(*each)] = triangle.data
    return pattern, values


def _ordered(pattern: Pattern) -> Ordering:
    return order(pattern, np.zeros(pattern.size, int))
