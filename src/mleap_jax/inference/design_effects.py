"""Rao and Scott's (1984) correction, by which a rise in the loss respects a robust covariance.

Under the null, twice that rise is a sum of χ²₁ variables, each times a design effect.
"""

import numpy as np

from ..common import Floats, TooLargeError
from ..fitting.covariance import Covariance, refuse_if_huge
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..linalg.dense import norm

_REDUNDANT = 1e-10  # of the largest singular value, for restrictions in units of their errors
_MOST_SCORES = 2**27  # numbers held at once, which take 1 GiB
_STEPS = 8  # of Gauss–Newton, which converges quadratically on a model that is nested
_ARRIVED = 1e-6  # standard errors


def design_effects(covariance: Covariance, jacobian: Floats) -> Floats:
    """The eigenvalues of some functions' covariance over the model's; NaN if they have none."""
    if not covariance.is_robust:
        return np.ones(len(jacobian))
    if not covariance.has_stderr(jacobian).all():
        return np.full(len(jacobian), np.nan)
    model = covariance.model_based.root_of(jacobian)
    robust = covariance.root_of(jacobian)
    unit = np.asarray(norm(model))[:, None]
    if not (unit > 0).any():
        return np.ones(len(jacobian))
    unit = np.where(unit > 0, unit, 1)
    axes, spread, _ = np.linalg.svd(model / unit, full_matrices=False)
    kept = spread > _REDUNDANT * spread[0]
    whitened = (axes[:, kept] / spread[kept]).T @ (robust / unit)
    return np.linalg.eigvalsh(whitened @ whitened.T).clip(0)


def restrictions(restricted: Fit, full: Fit, count: int) -> Floats:
    """The gradients of `count` functions of `full`'s parameters that `restricted` holds still."""
    small = restricted._solution.layout
    large = full._solution.layout
    has_rows = all(f.data is not None and not f._outline.nodes for f in (restricted, full))
    is_held = restricted.model is full.model and small.names == large.names
    if has_rows and not is_held:
        return _from_scores(restricted, full, count)
    free = set(small.labelled(~small.fixed & ~small.latent))
    shapes = {leaf.name: leaf.shape for leaf in small.leaves}
    is_resized = any(shapes.get(leaf.name, leaf.shape) != leaf.shape for leaf in large.leaves)
    if not free <= set(large.labels) or (is_resized and not small.axes):
        raise _unknown_restrictions()
    entries = np.flatnonzero(~large.fixed & ~large.latent & ~np.isin(large.labels, list(free)))
    refuse_if_huge(len(entries), "A test")
    return (entries[:, None] == np.arange(len(large.fixed))) * 1.0


def _from_scores(restricted: Fit, full: Fit, count: int) -> Floats:
    """At the point of the larger model that gives the same terms, the smaller's scores are
    combinations of its own. What those leave out is what is tested, however each is written.
    """
    with full._working():
        small, large = map(problem_behind, (restricted, full))
        roots = list(map(_dense_root, (restricted, full)))
        free_root, user_root = roots[1]
        x = large.start
        wanted, own = _terms_and_scores(small, small.start, roots[0][0])
        for _ in range(_STEPS):
            terms, scores = _terms_and_scores(large, x, free_root)
            if len(terms) != len(wanted) or not np.isfinite(terms.sum() + scores.sum()):
                raise _unknown_restrictions()
            solved = np.linalg.lstsq(scores, np.column_stack([wanted - terms, own]))[0]
            if norm(solved[:, 0]) < _ARRIVED:
                break
            x = x + free_root @ solved[:, 0]
    tested = np.linalg.svd(solved[:, 1:])[0][:, -count:]
    unit = np.asarray(norm(user_root))
    inverse = np.linalg.pinv(user_root / np.where(unit > 0, unit, 1)[:, None])
    return tested.T @ inverse / np.where(unit > 0, unit, np.inf)


def _dense_root(fit: Fit) -> tuple[Floats, Floats]:
    """Of the inverse Hessian: in free coordinates, and on the user's scale."""
    covariance = fit._solution.covariance.model_based.factored.densified(fit._solution.layout)
    return covariance.free_root, covariance.root


def _terms_and_scores(problem: Problem, x: Floats, root: Floats) -> tuple[Floats, Floats]:
    """Of the units that count."""
    objective = problem.objective
    terms = []
    scores = []
    if objective.facts.rows * root.shape[1] > _MOST_SCORES:
        raise TooLargeError(_unknown_restrictions())
    for term in objective.data:
        if term.section.has_data:
            counted = slice(None) if term.section.joint else term.section.weights != 0
            terms.append(
                np.hstack([each for _, each in term.by_row(term.formula.terms, x)])[counted]
            )
            scores.append(np.vstack([each for _, each in term.scores(x, root)])[counted])
    return np.concatenate(terms), np.vstack(scores)


def _unknown_restrictions() -> ValueError:
    return ValueError(
        "With a robust covariance `lr_test` must know which parameters are tested, and cannot tell "
        "from these fits. Fit the larger model again with `fixed=` for `restricted`, or use "
        "`ml.wald_test`."
    )
