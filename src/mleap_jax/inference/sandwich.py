"""Standard errors that hold when the likelihood is wrong, or its rows come in clusters."""

import warnings
from dataclasses import replace

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ..common import DataWarning, Floats, Indices, full_precision
from ..data import warn_of_unaligned
from ..fitting.covariance import Factored, Local
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..objective.kinks import generic
from .guards import cluster_codes, independent_terms, require_estimates

_ROUNDING = 1e3  # epsilons of the largest term, within which a term has not changed


def sandwich(fit: Fit, clusters: ArrayLike | None = None, *, sampling: bool | None = None) -> Fit:
    """The same fit with an HC0 covariance, or a cluster-robust one; no small-sample factor.

    With latent variables the units are their independent groups, in the place of rows.

    Args:
        fit: any fit with something estimable.
        clusters: a label for each row.
        sampling: True for sampling or importance weights, where each row is one draw; False for
            frequencies. None means frequencies too, but warns if one is not a whole number.
    """
    require_estimates(fit, "sandwich")
    if sampling not in (None, True, False):
        raise TypeError(f"`sampling` must be True, False or None, not {sampling!r}.")
    warn_of_unaligned(fit.data, clusters=clusters)
    bread = fit._solution.covariance.factored
    with full_precision():
        problem = problem_behind(fit)
        if isinstance(problem.objective, Marginal):
            return _over_groups(
                fit, problem, Units(problem.objective, problem.start, "sandwich"), clusters
            )
        objective, rows = problem.objective, independent_terms(problem, "sandwich")
        table, effects = objective.rows.table, objective.program.effects if bread.local else None
        if effects is not None and (objective.lockstep or not effects.one_a_term):
            bread = bread.with_no_blocks(effects.of_coordinate)
        weights = np.ones(rows) if table.weights is None else table.weights
        if sampling is None and (weights % 1).any():
            warnings.warn(
                "`weights` are not whole numbers, yet `sandwich` takes them as frequencies. For "
                "survey or importance weights pass `sampling=True`, or else `sampling=False`.",
                DataWarning,
                stacklevel=2,
            )
        kind, codes = "sandwich (HC0)" + ", for sampling weights" * bool(sampling), None
        if clusters is not None:
            if objective.lockstep:
                raise ValueError("Clusters cannot be matched across processes.")
            codes, count = cluster_codes(clusters, table, rows)
            kind = f"cluster-robust sandwich, {count:,} clusters"
            if fit.model.joint and _reaches_across(problem, codes):
                warnings.warn(
                    "A term of the joint `nll` depends on rows of other `clusters`, as a Cox "
                    "model's do through the risk sets, so these errors are not valid. Write each "
                    "term from its own cluster's rows alone, or refit to resampled clusters.",
                    DataWarning,
                    stacklevel=2,
                )
        # The scores of repeated rows are squared one by one, and a unit's are added up first.
        scale = weights if sampling or codes is not None else np.sqrt(weights)
        return _with(fit, _robust(problem, bread, scale, codes), kind)


def _with(fit: Fit, covariance: Factored, kind: str) -> Fit:
    solution = fit._solution._replace(covariance=covariance, covariance_kind=kind)
    return replace(fit, _solution=solution)


def _over_groups(fit: Fit, problem: Problem, units: Units, clusters: ArrayLike | None) -> Fit:
    bread = fit._solution.covariance.factored
    scores = units.scores(bread.free_root)
    kind = f"sandwich over {units.count:,} groups of latent variables"
    if clusters is not None:
        table = problem.objective.rows.table
        codes, count = cluster_codes(clusters, table, independent_terms(problem, "sandwich"))
        sums = np.zeros((count, scores.shape[1]))
        np.add.at(sums, units.clustered(codes), scores)
        scores, kind = sums, f"cluster-robust sandwich, {count:,} clusters"
    return _with(fit, _around(bread, scores.T @ scores), kind)


def _around(bread: Factored, meat: Floats) -> Factored:
    """The `meat` is in whitened directions, in which the bread is the identity."""
    spread, axes = np.linalg.eigh(meat)
    root = bread.hessian_root @ (axes * np.sqrt(spread.clip(0)))
    return replace(bread, root=root, model_root=bread.hessian_root)


def _robust(problem: Problem, bread: Factored, scale: Floats, codes: Indices | None) -> Factored:
    objective, size = problem.objective, bread.free_root.shape[1]
    own = None if bread.local is None else _own_scores(problem, bread.local, scale)
    meat, sums = np.zeros((size, size)), np.zeros((0 if codes is None else codes.max() + 1, size))
    overlap = np.zeros((0 if own is None else own.shape[1], size))
    for part, scores in objective.data.scores(problem.start, bread.free_root) if size else ():
        scores = scores * scale[part, None]
        if codes is not None:
            np.add.at(sums, codes[part], scores)
            continue
        meat += scores.T @ scores
        overlap += 0 if own is None else own[part].T @ scores
    robust = _around(bread, np.asarray(objective.rows.team.total(meat + sums.T @ sums)))
    local = bread.local
    if own is not None and local is not None:
        if codes is not None:
            members = np.ones(len(codes)), (codes, np.arange(len(codes)))
            own = scipy.sparse.csr_array(members) @ own
            overlap = own.T @ sums
        from_hessian = local.model_root
        local = local._replace(root=from_hessian @ own.T, overlap=from_hessian @ overlap)
    return replace(robust, local=local)


def _own_scores(problem: Problem, local: Local, scale: Floats) -> "scipy.sparse.csr_array":
    """Each row's scores in its own block."""
    effects = problem.objective.program.effects
    assert effects is not None
    places, mixed = local.free_root.shape[1], local.free_root @ generic(local.free_root.shape[1])
    basis = np.hstack([local.free_root, effects.numbered(mixed)])
    scores = np.vstack([each for _, each in problem.objective.data.scores(problem.start, basis)])
    block = effects.owners(scores[:, places:]).clip(0)  # a row in none has only zeros to put there
    columns = block[:, None] * places + np.arange(places)
    starts, values = places * np.arange(len(scores) + 1), scores[:, :places] * scale[:, None]
    shape = len(scores), local.model_root.shape[1]
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=shape)


def _reaches_across(problem: Problem, codes: Indices) -> bool:
    """Whether the terms of half the clusters change when the other half's rows are overwritten."""
    table = problem.objective.rows.table

    def terms(source: Indices) -> Floats:
        columns = (
            np.asarray(c)[source] if c.shape[:1] == codes.shape else c for c in table.columns
        )
        data = problem.on(table.holding(tuple(columns), None)).objective.data
        return next(data.by_row(data.formula.terms, problem.start))[1]

    rows = np.arange(len(codes))
    before = terms(rows)
    allowed = _ROUNDING * problem.objective.epsilon * np.abs(before).max()
    return any(
        (np.abs(terms(np.where(kept, rows, np.argmin(kept))) - before)[kept] > allowed).any()
        for kept in (codes % 2 == 0, codes % 2 == 1)
    )
