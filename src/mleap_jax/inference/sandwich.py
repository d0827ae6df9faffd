"""Standard errors that hold when the likelihood is wrong, or its rows come in clusters."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..common import DataWarning, Floats, Indices, PyTree
from ..datasets import Section, warn_of_unaligned_parts
from ..execution.kernels import Kernels
from ..execution.rows import Whole
from ..fitting.covariance import Factored, Local
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..objective.generic import generic
from ..objective.terms import DataTerm
from ..plan import Engine
from ..trees import numbers_in
from .clusters import cluster_codes, observed, unit_weights
from .guards import require_estimates

_ROUNDING = 1e3  # epsilons of the largest term, within which a term has not changed


def sandwich(fit: Fit, clusters: PyTree = None, *, sampling: bool | None = None) -> Fit:
    """The same fit with an HC0 covariance, or a cluster-robust one; no small-sample factor.

    The units are the rows or `groups`, or the independent groups of any latent variables. A part
    with no data has no scores, so its own curvature is trusted.

    Args:
        fit: any fit with something estimable.
        clusters: a label for each row; for a model with parts, a dict of those.
        sampling: True for sampling or importance weights, where each row is one draw; False for
            frequencies. None means frequencies too, but warns if one is not a whole number.
    """
    require_estimates(fit, "sandwich")
    if sampling not in (None, True, False):
        raise TypeError(f"`sampling` must be True, False or None, not {sampling!r}.")
    given, bread = fit._given, fit._solution.covariance.factored
    warn_of_unaligned_parts(fit.model._parts, given.data, clusters=clusters)
    with fit._working():
        problem = problem_behind(fit)
        objective, units, terms = problem.objective, None, problem.objective.data
        kind = "sandwich (HC0)" + ", for sampling weights" * bool(sampling)
        kind += ", over groups" * (given.groups is not None)
        if isinstance(objective, Marginal):
            units, terms = Units(objective, problem.start, "sandwich"), tuple(objective.outside)
            kind = f"sandwich over {units.count:,} groups of latent variables"
        effects = objective.program.effects if bread.local else None
        if effects is not None:
            bare = len(observed(terms)) < len(terms)
            if objective.lockstep or bare or not effects.one_a_term:
                bread = bread.with_no_blocks(effects.of_coordinate)
        weights = {term: unit_weights(term, "sandwich") for term in observed(terms)}
        if sampling is None and any((each % 1).any() for each in weights.values()):
            warnings.warn(
                "`weights` are not whole numbers, yet `sandwich` takes them as frequencies. For "
                "survey or importance weights pass `sampling=True`, or else `sampling=False`.",
                DataWarning,
                stacklevel=2,
            )
        codes, count = ({}, 0) if clusters is None else cluster_codes(problem, clusters, "sandwich")
        if codes:
            kind = f"cluster-robust sandwich, {count:,} clusters"
            if any(t.section.joint and _reaches_across(t, problem.start, codes) for t in weights):
                warnings.warn(
                    "A term of the joint `nll` depends on rows of other `clusters`, as a Cox "
                    "model's do through the risk sets, so these errors are not valid. Write each "
                    "term from its own cluster's rows alone, or refit to resampled clusters.",
                    DataWarning,
                    stacklevel=2,
                )
        # The scores of repeated rows are squared one by one, and a unit's are added up first.
        scales = {term: w if sampling or codes else np.sqrt(w) for term, w in weights.items()}
        meat = _Meat(problem, bread, count)
        for term, scale in scales.items():
            meat.add_rows(term, scale, codes.get(term.section))
        if units is not None:
            meat.add(units.scores(bread.free_root), units.clustered(codes) if codes else None)
        trusted = [_curvature(t, fit, bread) for t in terms if not t.section.has_data]
        covariance = meat.covariance(sum(trusted, np.zeros(())))
    solution = fit._solution._replace(covariance=covariance, covariance_kind=kind)
    return replace(fit, _solution=solution)


class _Meat:
    """Sums of products of scores, along whitened directions in which the bread is the identity."""

    def __init__(self, problem: Problem, bread: Factored, clusters: int) -> None:
        self._problem, self._bread, size = problem, bread, bread.free_root.shape[1]
        self._squares, self._sums = np.zeros((size, size)), np.zeros((clusters, size))
        # With blocks: each row's or cluster's scores in them, and their products with the rest.
        self._own: list[scipy.sparse.csr_array] = []
        self._overlap = np.zeros((bread.local.model_root.shape[1] if bread.local else 0, size))

    def add(self, scores: Floats, codes: Indices | None) -> None:
        if codes is None:
            self._squares += scores.T @ scores
        else:
            np.add.at(self._sums, codes, scores)

    def add_rows(self, term: DataTerm, scale: Floats, codes: Indices | None) -> None:
        bread, x = self._bread, self._problem.start
        own = None if bread.local is None else _own_scores(self._problem, term, bread.local, scale)
        for rows, scores in term.scores(x, bread.free_root) if len(self._squares) else ():
            self.add(scores := scores * scale[rows, None], None if codes is None else codes[rows])
            self._overlap += 0 if own is None or codes is not None else own[rows].T @ scores
        if own is not None and codes is not None:
            members = np.ones(len(codes)), (codes, np.arange(len(codes)))
            own = scipy.sparse.csr_array(members, shape=(len(self._sums), len(codes))) @ own
        self._own += [] if own is None else [own]

    def covariance(self, trusted: Floats) -> Factored:
        bread, sums, local = self._bread, self._sums, self._bread.local
        meat = self._problem.objective.team.total(self._squares + sums.T @ sums) + trusted
        spread, axes = np.linalg.eigh(meat)
        root = bread.hessian_root @ (axes * np.sqrt(spread.clip(0)))
        if local is not None:
            own = sum(self._own[1:], self._own[0]) if len(sums) else scipy.sparse.vstack(self._own)
            overlap = own.T @ sums if len(sums) else self._overlap
            from_hessian = local.model_root
            local = local._replace(root=from_hessian @ own.T, overlap=from_hessian @ overlap)
        return replace(bread, root=root, model_root=bread.hessian_root, local=local)


def _curvature(term: DataTerm, fit: Fit, bread: Factored) -> Floats:
    """The information in a part with no data, which a sum of yields lacks on the user's scale."""
    likelihood, theta = term.formula, fit._solution.theta

    def hessian(theta: jax.Array, root: jax.Array) -> jax.Array:
        def along(move: jax.Array) -> jax.Array:
            leaves = jax.tree.leaves(numbers_in(likelihood.layout.tree(theta + root @ move)))
            return likelihood.nll(*(leaf.astype(likelihood.dtype) for leaf in leaves)).sum()

        return jax.hessian(along)(jnp.zeros(root.shape[1]))

    found = Kernels().run(Engine.HOST, hessian, (), theta, bread.hessian_root)
    spread, axes = np.linalg.eigh(found.astype(float))
    return axes * spread.clip(0) @ axes.T


def _own_scores(
    problem: Problem, term: DataTerm, local: Local, scale: Floats
) -> "scipy.sparse.csr_array":
    """Each row's scores in its own block."""
    effects = problem.objective.program.effects
    assert effects is not None
    places, mixed = local.free_root.shape[1], local.free_root @ generic(local.free_root.shape[1])
    basis = np.hstack([local.free_root, effects.numbered(mixed)])
    scores = np.vstack([each for _, each in term.scores(problem.start, basis)])
    block = effects.owners(scores[:, places:]).clip(0)  # a row in none has only zeros to put there
    columns = block[:, None] * places + np.arange(places)
    starts, values = places * np.arange(len(scores) + 1), scores[:, :places] * scale[:, None]
    shape = len(scores), local.model_root.shape[1]
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=shape)


def _reaches_across(term: DataTerm, x: Floats, by_section: Mapping[Section, Indices]) -> bool:
    """Whether the terms of half the clusters change when the other half's rows are overwritten."""
    table, codes = term.rows.table, by_section[term.section]

    def terms(source: Indices) -> Floats:
        columns = (
            np.asarray(c)[source] if c.shape[:1] == codes.shape else c for c in table.columns
        )
        rows = Whole(table.holding(tuple(columns), None), term.rows.team, term.rows.dtype)
        return next(replace(term, rows=rows).by_row(term.formula.terms, x))[1]

    rows = np.arange(len(codes))
    before = terms(rows)
    allowed = _ROUNDING * np.finfo(term.rows.dtype).eps * np.abs(before).max()
    return any(
        (np.abs(terms(np.where(kept, rows, np.argmin(kept))) - before)[kept] > allowed).any()
        for kept in (codes % 2 == 0, codes % 2 == 1)
    )
