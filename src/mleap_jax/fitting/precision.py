"""The part of a covariance that is the inverse of a sparse matrix.

It is that of the latent variables given θ, or of a sparse Hessian's interior given its border.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from ..linalg.factor import Factor
from ..linalg.ordering import order
from ..linalg.pattern import NONE, Pattern, TooDenseError, add_up, links, refuse_if_many
from ..linalg.restricted import Restricted, Subspace
from ..linalg.sparsity import unit_columns
from ..matrices import Matrix
from ..parameters import Layout
from ..plan import SOLVED_NUMBERS
from ..structure.reads import FEW

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_NUMBERS_AT_ONCE = 2**22  # in the right-hand sides of one solve
_SOLVES_A_FACTOR = 30  # ordering, factoring and inverting take about as long as so many solves
_DIFFERENCE = 1e-4  # of H, at most. Its square is the relative error of a central difference
_POWER_STEPS = 8


@dataclass(frozen=True, eq=False)
class Precision:
    """It adds J H⁻¹ Jᵀ to the covariance of the user's entries."""

    links: Indices  # the keys of H's `Pattern`
    values: Floats  # by slot
    kinds: Indices
    jacobian: Matrix  # or a mask, where the variables are entries themselves, as latent ones are
    solved: Mask | None = None  # if its variables are the free coordinates: those that it covers
    overlap: Floats | None = None  # as in `BlockRoot`; only a sandwich has one
    basis: Matrix | None = field(default=None, kw_only=True)  # of a face, if it is in that

    @cached_property
    def _sparse_jacobian(self) -> "csr_array":
        if self.jacobian.ndim == 2:
            return self.jacobian
        return scipy.sparse.eye_array(len(self.jacobian), format="csr")[:, self.jacobian]

    def factored_as(self, factor: Factor) -> "Precision":
        vars(self)["factor"] = factor
        return self

    @property
    def bread(self) -> "Precision":
        return self

    @property
    def rank(self) -> int:
        """The number of free coordinates in it."""
        return 0 if self.solved is None else int(self.solved.sum())

    @cached_property
    def _pattern(self) -> Pattern:
        return Pattern(len(self.kinds), [self.links])

    @cached_property
    def factor(self) -> Factor:
        return Factor(order(self._pattern, self.kinds), self.values)

    @cached_property
    def _inverse(self) -> Floats:
        """On the pattern."""
        return np.append(self.factor.inverse()[: self._pattern.spare], 0)

    @cached_property
    def variances(self) -> Floats:
        """Of all the entries."""
        if self.jacobian.ndim == 2:
            return self._variances(self.jacobian)
        variances = np.zeros(len(self.jacobian))  # importing SciPy would outlast a small fit
        variances[self.jacobian] = self._inverse[: len(self.kinds)]
        return variances

    def traces(self, values: Floats) -> Floats:
        """The diagonal of H⁻¹ times another matrix on the pattern, summed by kind."""
        pattern = self._pattern
        products = (self._inverse * values)[:-1]
        kinds = self.kinds[np.concatenate([np.arange(pattern.size), pattern.rows, pattern.columns])]
        return add_up(kinds, np.append(products, products[pattern.size :]), kinds.max() + 1)[:-1]

    def variances_of(self, jacobian: Matrix) -> Floats:
        """Of some functions of the entries, whose gradients are rows."""
        return self._variances(scipy.sparse.csr_array(jacobian) @ self._sparse_jacobian)

    def covariance_of(self, jacobian: Matrix | None = None) -> Floats:
        """That of such functions, or else of the entries."""
        rows = self._sparse_jacobian
        if jacobian is not None:
            rows = scipy.sparse.csr_array(jacobian) @ rows
        return self._covariance(rows.toarray())

    def _covariance(self, rows: Floats) -> Floats:
        root = self.factor.whitened(rows)
        return root @ root.T

    def dense_roots(self, layout: Layout) -> tuple[Floats, Floats]:
        """Of H⁻¹ among those, on the user's scale and in free coordinates."""
        free_root = self.factor.coloured(unit_columns(np.asarray(self.solved)).T).T
        return (
            self.jacobian @ free_root,
            free_root if self.basis is None else self.basis @ free_root,
        )

    def directions(self, layout: Layout) -> tuple[Indices, "csr_array"]:
        """Each free coordinate's group or `NONE`; and as columns, equally many moves in each group.

        They are one standard error long with the other groups held. Here a group is a coordinate.
        """
        index = np.flatnonzero(np.asarray(self.solved))
        groups = np.full(layout.size, NONE)
        groups[index] = index
        moves = self.values[index] ** -0.5, (index, index)
        return groups, scipy.sparse.csr_array(moves, (layout.size, index[-1] + 1))

    def robust(self, scores: "csr_array", overlap: Floats) -> "Precision":
        """From the draws' `scores` along those, and their products with the dense part's."""
        count = len(overlap)
        roots = np.sqrt(self.values[:count])
        scales = scipy.sparse.diags_array(roots, shape=(len(self.kinds), count))
        solved = self.factor.solve((scales @ overlap).T).T
        given = self.jacobian @ solved, scipy.sparse.csr_array(scores @ scales.T)
        return RobustPrecision(*self._matrix_fields, *given).factored_as(self.factor)

    @property
    def _matrix_fields(self) -> tuple[Indices, Floats, Indices, Matrix, Mask | None]:
        return self.links, self.values, self.kinds, self.jacobian, self.solved

    def widened(self, links: Iterable[Indices]) -> "Precision":
        """The same matrix, with zeros at further links."""
        pattern = self._pattern
        wider = Pattern(pattern.size, [self.links, *links])
        values = np.zeros(wider.length)
        values[: pattern.size] = self.values[: pattern.size]
        values[wider.slots(pattern.rows, pattern.columns)] = self.values[pattern.size : -1]
        return Precision(wider.keys, values, self.kinds, self.jacobian)

    def _variances(self, rows: "csr_array") -> Floats:
        """The inverse on the pattern serves a function of a few variables; others take a solve."""
        variances = np.full(rows.shape[0], np.nan)
        is_short = np.diff(rows.indptr) <= FEW
        variances[is_short] = self._from_inverse(*_padded(rows[is_short]))
        is_finite = np.isfinite(rows.sum(axis=1))
        others = np.flatnonzero(np.isnan(variances) & is_finite)
        step = max(_NUMBERS_AT_ONCE // rows.shape[1], 1)
        for start in range(0, len(others), step):
            some = others[start : start + step]
            variances[some] = np.square(self.factor.whitened(rows[some].toarray())).sum(axis=1)
        return variances

    def _from_inverse(self, variables: Indices, slopes: Floats) -> Floats:
        """NaN where that lacks a pair. If it lacks many, they are added to the pattern."""
        pattern = self._pattern
        variances = np.vecdot(slopes**2, self._inverse[variables])
        absent = []
        for a, b in zip(*np.tril_indices(variables.shape[1], -1)):
            first = variables[:, a]
            second = variables[:, b]
            slots = pattern.slots(first, second)
            variances += 2 * slopes[:, a] * slopes[:, b] * self._inverse[slots]
            is_absent = (slots == pattern.spare) & (first != NONE) & (second != NONE)
            if is_absent.any():
                is_absent &= pattern.blocks[first] == pattern.blocks[second]
                variances[is_absent] = np.nan
                absent.append(links(first[is_absent], second[is_absent], pattern.size))
        if sum(map(len, absent)) <= _SOLVES_A_FACTOR:
            return variances
        try:
            return self.widened(absent)._from_inverse(variables, slopes)
        except TooDenseError:
            return variances


@dataclass(frozen=True, eq=False, kw_only=True)
class RestrictedPrecision(Precision):
    """H is inverted within a `Subspace`, which has these fields."""

    normals: Floats
    pins: Indices

    @cached_property
    def factor(self) -> Restricted:
        ordering = order(self._pattern, self.kinds)
        return Restricted(ordering, self.values, self._pattern, Subspace(self.normals, self.pins))

    @cached_property
    def _stiffened(self) -> Precision:
        return Precision(self.links, self.factor.stiffened, self.kinds, self.jacobian)

    def _variances(self, rows: "csr_array") -> Floats:
        vectors, weights = self.factor.change
        return self._stiffened._variances(rows) + (rows @ vectors.T) ** 2 @ weights


def precision_of(
    pattern: Pattern, values: Floats, kinds: Indices, entries: Mask, factor: Factor
) -> Precision:
    """That of latent variables, which are these `entries`."""
    given = pattern.keys, values, kinds, entries
    if isinstance(factor, Restricted):
        return RestrictedPrecision(*given, **factor.subspace._asdict()).factored_as(factor)
    return Precision(*given).factored_as(factor)


@dataclass(frozen=True, eq=False)
class RobustPrecision(Precision):
    """It adds J H⁻¹ SᵀS H⁻¹ Jᵀ instead, where each row of S is the score of an independent draw."""

    scores: "csr_array" = None

    @cached_property
    def bread(self) -> Precision:
        return Precision(*self._matrix_fields).factored_as(self.factor)

    def _covariance(self, rows: Floats) -> Floats:
        solved = self.factor.solve(rows).T
        step = max(_NUMBERS_AT_ONCE // len(rows), 1)
        parts = (some @ solved for some in _in_stretches(self.scores, step))
        return reduce(np.add, (part.T @ part for part in parts))

    def _variances(self, rows: "csr_array") -> Floats:
        solves = min(rows.shape[0], self.scores.shape[0])
        if solves * rows.shape[1] > SOLVED_NUMBERS:
            with suppress(TooDenseError):
                return self._by_differences(rows)
        step = max(_NUMBERS_AT_ONCE // max(*rows.shape, *self.scores.shape), 1)
        if solves < rows.shape[0]:
            parts = (self._across(rows, some) for some in _in_stretches(self.scores, step))
            return reduce(np.add, (part.sum(axis=1) for part in parts))
        parts = (self._across(self.scores, some) for some in _in_stretches(rows, step))
        return np.concatenate([np.empty(0), *(part.sum(axis=0) for part in parts)])

    def _across(self, many: "csr_array", few: "csr_array") -> Floats:
        return np.square(many @ self.factor.solve(few.toarray()).T)

    def _by_differences(self, rows: "csr_array") -> Floats:
        """H⁻¹ M H⁻¹ is the slope in t of (H − t M)⁻¹, which is as sparse a matrix as H and M."""
        lengths = np.diff(self.scores.indptr).astype(float)
        refuse_if_many(lengths @ lengths / 2)
        meat = scipy.sparse.tril(self.scores.T @ self.scores, format="coo")
        first, second = (index.astype(int) for index in meat.coords)
        wider = self.widened([links(first, second, len(self.kinds))])
        move = np.zeros(len(wider.values))
        step = _DIFFERENCE / self._largest_ratio()
        move[wider._pattern.slots(first, second)] = step * meat.data
        ordering = order(wider._pattern, self.kinds)

        def variances(values: Floats) -> Floats:
            moved = replace(wider, values=values).factored_as(Factor(ordering, values))
            return moved._variances(rows)

        change = variances(wider.values - move) - variances(wider.values + move)
        return change.clip(0) / (2 * step)

    def _largest_ratio(self) -> float:
        """Roughly, that of a robust variance to the model's."""
        return self.factor.largest_ratio(lambda v: self.scores.T @ (self.scores @ v), _POWER_STEPS)


def _in_stretches(matrix: "csr_array", step: int) -> Iterator["csr_array"]:
    return (matrix[start : start + step] for start in range(0, matrix.shape[0], step))


def _padded(rows: "csr_array") -> tuple[Indices, Floats]:
    """The columns and the values of each row's entries."""
    lengths = np.diff(rows.indptr)
    is_stored = np.arange(lengths.max(initial=0)) < lengths[:, None]
    columns = np.full(is_stored.shape, NONE)
    columns[is_stored] = rows.indices
    values = np.zeros(is_stored.shape)
    values[is_stored] = rows.data
    return columns, values
