"""A change of variables after which the normal equations are as sparse and sound as they can be."""

from typing import NamedTuple

import numpy as np
import scipy

from ...atoms.sites import Kind
from ...common import Floats
from ...linalg.nullspace import LONG_ROW, NullSpace
from ...linalg.symmetric import congruent
from ...matrices import Matrix, gram, row_norms, singular_axes
from ...plan import are_few_long_rows
from .problem import Minimum, Problem

_NO_DIRECTION = 1e3 * np.finfo(float).eps  # of the largest singular value
_NO_SLOPE = 1e-11  # of a row's length, which is all that a null space has left of it
_FAMILIES = np.array([0, 2, 0, 1])  # by kind: kinks of numbers, then constraints, then norms


class Reduced(NamedTuple):
    """The problem in z, for d = origin + basis @ z, with its rows in the order of their families.

    The equalities hold for every z, and dense rows are far from collinear in it.
    """

    problem: Problem
    whole: Problem
    chosen: np.ndarray  # its rows
    origin: Floats
    basis: Matrix | None

    @classmethod
    def of(cls, whole: Problem) -> "Reduced":
        gradient, hessian, rows, sparsity = whole
        is_equality = rows.kinds == Kind.EQUAL
        origin: Floats = np.zeros(len(gradient))
        basis = None
        chosen = ~is_equality
        if is_equality.any():
            space = NullSpace(rows.slopes[is_equality])
            origin = -space.move(rows.offsets[is_equality])
            basis = space.basis
            chosen &= rows.sizes(row_norms(rows.slopes @ basis)) > _NO_SLOPE * rows.lengths
        rows = (rows if basis is None else rows._replace(offsets=rows.at(origin))).among(chosen)
        chosen = np.flatnonzero(chosen)
        ranks = _FAMILIES[rows.kinds]
        if (np.diff(ranks) < 0).any():
            by_family = np.argsort(ranks, kind="stable")
            chosen = chosen[by_family]
            rows = rows.among(by_family)
        problem = _in_basis(Problem(gradient + hessian @ origin, hessian, rows, sparsity), basis)
        if len(chosen) and len(problem.gradient):
            is_dense = isinstance(rows.slopes, np.ndarray)
            problem, turn = _whitened(problem) if is_dense else _with_short_rows(problem)
            if turn is not None:
                basis = turn if basis is None else basis @ turn
        return cls(problem, whole, chosen, origin, basis)

    def lifted(self, guess: Minimum | None) -> Minimum:
        rows = self.whole.rows
        step = self.origin
        if guess is not None:
            step = step + (guess.step if self.basis is None else self.basis @ guess.step)
        values = rows.at(step)
        sizes = rows.sizes(values)
        is_met = sizes <= rows.allowance(step)
        held = (rows.kinds == Kind.EQUAL) | (is_met & rows.are_kinks)
        multipliers = np.where(rows.are_kinks & ~is_met, values / sizes, 0)
        if guess is None:
            return Minimum(step, multipliers, held)
        held[self.chosen] = guess.held
        multipliers[self.chosen] = guess.multipliers
        return Minimum(step, multipliers, held, gap=guess.gap)


def _in_basis(problem: Problem, basis: Matrix | None) -> Problem:
    if basis is None:
        return problem
    slopes = problem.rows.slopes @ basis
    rows = problem.rows._replace(slopes=slopes, lengths=row_norms(slopes))
    return Problem(problem.gradient @ basis, congruent(problem.hessian, basis), rows)


def _with_short_rows(problem: Problem) -> tuple[Problem, Matrix | None]:
    """With a variable of its own for each of a few long rows, which would link all the others."""
    slopes = problem.rows.slopes
    is_long = np.diff(slopes.indptr) > LONG_ROW
    count = int(is_long.sum())
    is_sparse = not isinstance(problem.hessian, np.ndarray)
    if not (count and is_sparse and are_few_long_rows(count, slopes.shape[1])):
        return problem, None
    space = NullSpace(slopes[is_long])
    own = scipy.linalg.orth(np.column_stack([space.move(each) for each in np.eye(count)]))
    turn = scipy.sparse.hstack([space.basis, scipy.sparse.csr_array(own)], "csr")
    problem = _in_basis(problem, turn)
    slopes = problem.rows.slopes
    slopes.data[is_long.repeat(np.diff(slopes.indptr)) & (slopes.indices < len(space.kept))] = 0
    slopes.eliminate_zeros()
    return problem, turn


def _whitened(problem: Problem) -> tuple[Problem, Floats]:
    """In a basis in which the rows and the curvature together are alike in every direction."""
    rows = problem.rows
    curvature, axes = np.linalg.eigh(problem.hessian)
    is_real = curvature > _NO_DIRECTION * curvature.max()
    root = (axes * np.sqrt(curvature * is_real)).T
    square = gram(rows.slopes)
    spread = square.diagonal().max() or 1.0
    values, axes = singular_axes(
        rows.slopes, root * spread**0.5, square=square + gram(root) * spread
    )
    is_real = values > _NO_DIRECTION * values.max()
    turn = axes[:, is_real] * (spread**0.5 / values[is_real])
    return _in_basis(problem, turn), turn
