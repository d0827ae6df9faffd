"""The information identity: under a true log-density, the scores' variance is the curvature.

It is tested along a few directions, after White (1982), and only a gross failure counts.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...common import Floats
from ...execution.kernels import NotDifferentiable
from ...objective import scaling
from ...objective.core import Objective
from ...objective.terms import Term
from ...verdict.status import Status
from ..blocks import BlockRoot
from ..covariance import Factored
from ..problem import ChangedError, Problem
from ..record import Misfit, Solution
from ..result import Fit
from ..scheme import Scheme
from ..solving import problem_behind
from ..summary import shown_entries
from .draws import Draws
from .meat import times_each
from .sandwich import with_sandwich

_GROSS = 4  # the ratio of variances that doubles or halves a standard error
_CHANCE = 1e-4  # at most, of an alarm for a true model
# So many scores must bear on a direction before their being small means anything: a few counts
# may all be equal.
_FEWEST_SCORES = 5
_RANDOM_DIRECTIONS = 4  # where there is no covariance to take them from


def misfit_of(fit: Fit) -> Misfit | None:
    """None if the identity holds, if the errors do not rely on it, or if it cannot be tested."""
    solution = fit._solution
    covariance = solution.covariance
    has_errors = not covariance.missing[~solution.layout.fixed].all()
    if covariance.is_robust or not has_errors or fit.status is Status.NOT_CONVERGED:
        return None
    with fit._working():
        try:
            problem = problem_behind(fit)
            ratio = _gross_ratio(problem, solution)
            if ratio is None:
                return None
            robust = with_sandwich(fit, problem, Scheme(sampling=False))._solution.covariance
        except ChangedError:
            raise
        except (ValueError, NotDifferentiable):  # there are no independent scores
            return None
        return Misfit(ratio, robust.stderr())


def _gross_ratio(problem: Problem, solution: Solution) -> float | None:
    objective = problem.objective
    x = solution.x
    draws = Draws(problem, x, Scheme(sampling=False), "sandwich")
    directions, whole = _directions(objective, solution)
    if not directions.size:
        return None
    sums = np.zeros((3, directions.shape[1]))
    for weights, scores in _scores(draws, x, directions):
        squares = scores * scores
        powers = scores, squares, squares * squares
        sums += [np.asarray(times_each(each, weights).sum(axis=0)) for each in powers]
    total, variance, fourth = np.asarray(objective.team.total(sums))
    count = float(objective.team.total(draws.weights.sum()))
    effective = variance**2 / fourth - 1  # the degrees of freedom in that variance, if anything few
    evidence = np.log(len(variance) / _CHANCE)

    of_likelihood = whole - _curvature(objective.penalties, x, directions)
    ratios = variance / of_likelihood
    too_large = (ratios > _GROSS) & (_surprise(ratios, effective) > evidence)
    if too_large.any():
        return float(ratios[too_large].max())

    # Fitting shrinks the scores, most of all where a parameter has few rows to itself or where a
    # prior pulls against them. So they must be too small in every direction.
    alone = [*draws.without_data, *(term for term in draws.terms if term.count == 1)]
    left = 1 - (objective.size - solution.zeros.sum()) / count
    ratios = variance / (of_likelihood - _curvature(alone, x, directions)) / left
    is_clear = (effective >= _FEWEST_SCORES) & (_surprise(ratios, left * effective) > evidence)
    too_small = (ratios > 0) & (ratios < 1 / _GROSS) & (total**2 < variance)
    return float(ratios.max()) if too_small.all() and is_clear.any() else None


def _directions(objective: Objective, solution: Solution) -> tuple[Floats, Floats]:
    """Those that set the errors in the table, and the curvature of the loss along each."""
    covariance = solution.covariance
    x = solution.x
    if not isinstance(covariance, Factored) or covariance.interior is not None:
        # Each of them would take a solve, and would rest on a few rows.
        moving = covariance.solvable is None or covariance.solvable
        signs = np.random.default_rng(0).choice([-1, 1], (len(x), _RANDOM_DIRECTIONS))
        directions = signs * (scaling.units(objective, x) * moving)[:, None]
        return directions, np.array([each @ objective.product(x, each) for each in directions.T])
    shown = shown_entries(solution)
    rows = covariance.root[shown[~covariance.missing[shown]]]
    rows = rows[rows.any(axis=1)]
    directions = covariance.free_root @ (rows / np.linalg.norm(rows, axis=1)[:, None]).T
    curvatures = np.ones(len(rows))
    if isinstance(covariance.sparse, BlockRoot):
        blocks = covariance.sparse.free_root
        directions = np.hstack([directions, blocks])
        pooled = np.vecdot(blocks.T, objective.products(x, blocks).hessian.T)
        curvatures = np.append(curvatures, pooled)
    return directions[:, curvatures > 0], curvatures[curvatures > 0]


def _scores(draws: Draws, x: Floats, directions: Floats) -> Iterator[tuple[Floats, Floats]]:
    by_term = draws.split(draws.weights)
    for term, weights in zip(draws.terms, by_term):
        stretches = term.scores(x, directions, fetched=False)
        yield from ((weights[rows], scores) for rows, scores in stretches)
    if draws.latent:
        yield by_term[-1], draws.latent.scores(directions)


def _curvature(terms: Sequence[Term], x: Floats, directions: Floats) -> Floats:
    each = (np.vecdot(directions.T, term.products(x, directions).hessian.T) for term in terms)
    return sum(each, np.zeros(directions.shape[1]))


def _surprise(ratios: Floats, degrees: Floats) -> Floats:
    """−log of Chernoff's bound on the chance that χ²/`degrees` is as far from 1."""
    return degrees / 2 * (ratios - 1 - np.log(ratios))
