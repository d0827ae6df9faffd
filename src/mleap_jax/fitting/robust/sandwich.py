"""A fit with the sandwich's covariance in the place of its own."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...common import Floats, Mask, listing
from ...execution.kernels import NotDifferentiable
from ...execution.processes import working_on
from ...linalg.dense import norm
from ...linalg.pattern import NONE
from ...objective.core import Objective
from ..covariance import Covariance, Factored, Implicit
from ..problem import Problem
from ..report import observations
from ..result import Fit
from ..scheme import Scheme
from .draws import Draws
from .independence import refuse_dependent
from .meat import Meat
from .sparse_parts import sparse_part

NO_ERRORS = "none for sampling weights"  # as a kind of covariance

# Of a typical score's spread, a smaller one is no variation but the solver's leftover: at least,
# in epsilons, in the distances to the optimum that a cluster's sum may be, and at most.
_LEAST_SPREAD, _ROUNDINGS, _DISTANCES, _MOST_LEFTOVER = 1e-6, 30, 3, 0.03
_RANK_ROUNDING = 1e-14  # of the meat's largest eigenvalue, for each of its rows


def with_sandwich(fit: Fit, problem: Problem, scheme: Scheme) -> Fit:
    """Or an error that says why there is none."""
    solution = fit._solution
    draws = _independent_draws(problem, solution.x, scheme)
    bread = solution.covariance.model_based
    covariance: Covariance
    is_plain = draws.clusters is None and draws.strata is None and not draws.without_data
    if isinstance(bread, Implicit) and is_plain and draws.sampling and not draws.by_deletion:
        covariance = Sampled(*bread.fields)
    else:
        factored = bread.factored
        factored = factored if factored.in_coordinates else factored.densified(solution.layout)
        covariance = _factored(problem.objective, solution.x, factored, draws, solution.distance)
    kind = _kind(draws, problem.given.groups is not None)
    if covariance.unmeasured is not None:
        lost = listing(solution.layout.labelled(covariance.unmeasured))
        kind += f"; none for {lost}, which a single unit or cluster determines"
    scheme = scheme._replace(degrees=draws.degrees)
    return _holding(fit, problem, scheme, covariance, kind)


def with_weights_as(sampling: bool, fit: Fit, problem: Problem) -> Fit:
    """A new fit, once it is known what its weights are. Without a sandwich its errors are NaN."""
    solution = fit._solution
    scheme = Scheme(sampling)
    bread = solution.covariance
    if not sampling:
        return replace(fit, _solution=solution._replace(scheme=scheme))
    if bread.missing[~solution.layout.fixed].all() and bread.estimability is None:
        return _holding(fit, problem, scheme, bread, NO_ERRORS)
    try:
        return with_sandwich(fit, problem, scheme)
    except (ValueError, NotDifferentiable) as error:
        message = (
            f"{fit.message} With sampling weights the standard errors are the sandwich's, and "
            f"there are none: {error} If the weights are frequencies, pass `sampling=False`."
        )
    if not isinstance(bread, Factored):
        bread = Factored(
            np.empty((len(bread.missing), 0)), bread.missing, np.empty((len(solution.x), 0))
        )
    unknown = replace(bread, model_root=bread.root, unmeasured=~solution.layout.fixed)
    return _holding(replace(fit, message=message), problem, scheme, unknown, NO_ERRORS)


def _holding(fit: Fit, problem: Problem, scheme: Scheme, covariance: Covariance, kind: str) -> Fit:
    solution = fit._solution._replace(
        covariance=covariance,
        covariance_kind=kind,
        scheme=scheme,
        total_weight=observations(problem.objective, bool(scheme.sampling)),
        misfit=None,
    )
    return replace(fit, _solution=solution)


def _independent_draws(problem: Problem, x: Floats, scheme: Scheme) -> Draws:
    draws = Draws(problem, x, scheme, "sandwich")
    clusters = None if draws.clusters is None else draws.split(draws.clusters)
    for k, term in enumerate(draws.terms):
        if term.section.joint:
            refuse_dependent(term, x, None if clusters is None else clusters[k])
    return draws


def _kind(draws: Draws, has_groups: bool) -> str:
    suffix = " (HC3)" if draws.by_deletion else ""
    kind = f"sandwich{suffix or ' (HC0)'}" if draws.strata is None else "survey sandwich"
    if draws.clusters is not None:
        kind = f"cluster-robust sandwich, {len(draws.repeats):,} clusters{suffix}"
    elif draws.latent:
        kind = f"sandwich over {draws.latent.count:,} groups of latent variables{suffix}"
    elif has_groups:
        kind += ", over groups"
    if draws.strata is not None and len(draws.strata.sizes) > 1:
        kind += f", in {len(draws.strata.sizes):,} strata"
    if draws.strata is not None and (draws.strata.unsampled < 1).any():
        kind += ", of a finite population"
    return kind + ", for sampling weights" * draws.sampling


def _factored(
    objective: Objective, x: Floats, bread: Factored, draws: Draws, distance: float = 0.0
) -> Factored:
    layout = objective.program.layout
    part = None if draws.by_deletion else sparse_part(objective, x, bread, draws)
    if part is None:
        bread = bread.densified(layout)
    meat = Meat(objective, x, bread, draws, part.scores if part else ())
    spread, axes = np.linalg.eigh(meat.matrix)
    is_real = spread > _RANK_ROUNDING * len(spread) * spread.max(initial=0)
    meat_root = axes * np.sqrt(spread.clip(0) * (is_real | (draws.clusters is None)))
    robust = replace(bread, root=bread.root @ meat_root, model_root=bread.root)

    leftover = _DISTANCES * distance * (draws.clusters is not None)
    floor = max(_LEAST_SPREAD, _ROUNDINGS * objective.epsilon) * meat.typical
    floor = max(floor, min(leftover, _MOST_LEFTOVER * meat.typical))
    dense = np.ones(objective.size, bool)
    still = np.zeros(objective.size, bool)
    if part is not None and bread.sparse is not None:
        own, overlap = meat.in_sparse_part()
        robust = replace(robust, sparse=bread.sparse.robust(own, overlap))
        dense = part.groups == NONE
        still = (part.variation(own) < floor**2) & ~dense
    still[dense] = _without_variation(bread.free_root[dense], meat_root, floor)
    unmeasured = layout.entries_of(still) | (robust.stderr() < floor * bread.stderr())
    unmeasured &= ~bread.missing | (bread.estimability is not None and bread.estimability.entries)
    return replace(robust, unmeasured=unmeasured if unmeasured.any() else None)


def _without_variation(root: Floats, meat_root: Floats, floor: float) -> Mask:
    """The coordinates whose score is 0 in every draw, as that of a cluster's own effect is.

    The sandwich then leaves out their own uncertainty, and keeps only what others lend them.
    """
    lengths = np.asarray(norm(root))
    moving = lengths > 0
    still = np.zeros(len(root), bool)
    alone = np.linalg.pinv(root[moving] / lengths[moving, None]).T
    still[moving] = norm(alone @ meat_root) < floor * norm(alone)
    return still


@dataclass(eq=False)
class Sampled(Implicit):
    """The sandwich for sampling weights, on demand as the inverse Hessian is."""

    is_robust = True

    @cached_property
    def model_based(self) -> Implicit:
        return Implicit(*self.fields)

    @cached_property
    def factored(self) -> Factored:
        bread = self.model_based.factored
        with working_on(self.recipe.options["devices"]):
            problem = self.recipe.problem()
            return _factored(problem.objective, self.x, bread, self._draws(problem))

    def _among(self, slopes: Floats, solutions: Floats) -> Floats:
        problem = self.recipe.problem()
        along = Factored(np.empty((0, len(solutions))), self.missing, solutions.T)
        return Meat(problem.objective, self.x, along, self._draws(problem)).matrix

    def _draws(self, problem: Problem) -> Draws:
        return Draws(problem, self.x, Scheme(sampling=True), "sandwich")
