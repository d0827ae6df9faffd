"""Standard errors from derivatives at the optimum: the sandwich and the delta method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, PyTree, full_precision
from ..fitting.covariance import Factored
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..objective.program import Context, Program
from ..objective.tracing import trace
from .guards import cluster_codes, require_converged


def sandwich(fit: Fit, clusters: Any = None) -> Fit:
    """The same fit with an HC0 covariance, or a cluster-robust one; no small-sample factor."""
    require_converged(fit, "sandwich")
    bread = fit._solution.covariance.dense
    with full_precision():
        problem = Problem.behind(fit)
        objective, rows = problem.objective, problem.objective.rows.table.rows
        table, size = objective.rows.table, bread.free_root.shape[1]
        if fit.model.joint:
            shape = objective.program.nll.jaxpr.outvars[0].aval.shape
            if not shape:
                raise ValueError("The sandwich needs a joint `nll` to return one term per row.")
            rows = shape[0]
        kind, sums = "sandwich (HC0)", np.zeros((0, size))
        if clusters is not None:
            if objective.lockstep:
                raise ValueError("Clusters cannot be matched across processes.")
            codes, count = cluster_codes(clusters, table, rows)
            kind, sums = f"cluster-robust sandwich, {count:,} clusters", np.zeros((count, size))
        # Scores along whitened directions, in which the bread is the identity.
        meat = np.zeros((size, size))
        for part, scores in objective.by_row(
            _scores, problem.start, bread.free_root, directions=size
        ):
            weighted = scores if table.weights is None else scores * table.weights[part, None]
            if clusters is None:
                meat += weighted.T @ scores
            else:
                np.add.at(sums, codes[part], weighted)
        spread, axes = np.linalg.eigh(objective.rows.team.total(meat + sums.T @ sums))
    whitened = bread.hessian_root
    robust = Factored(
        whitened @ (axes * np.sqrt(spread.clip(0))), bread.missing, bread.free_root, whitened
    )
    return replace(fit, _solution=fit._solution._replace(covariance=robust, covariance_kind=kind))


def _scores(program: Program, context: Context, columns: Any, x: Array, basis: Array) -> Array:
    terms = partial(program.terms, context, columns)
    if program.by_differences:  # a `custom_vjp` has no forward mode
        return jax.jacrev(terms)(x) @ basis
    return jax.vmap(lambda direction: jax.jvp(terms, (x,), (direction,))[1], 1, 1)(basis)


def delta(fit: Fit, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
    """The value of `fn(params)` and its standard error, each a pytree like `fn`'s result."""
    require_converged(fit, "delta")
    layout, theta = fit._solution.layout, fit._solution.theta
    results: list[PyTree] = []

    def flat(theta: Array) -> Array:
        result = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), fn(layout.tree(theta)))
        results.append(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float), result))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])

    with full_precision():
        traced = trace(flat, [jax.ShapeDtypeStruct(theta.shape, float)], np.float64, "fn")
        value, pull = jax.vjp(traced, jnp.asarray(theta))
        stderr, step = np.empty(len(value)), max(1, 2**22 // max(len(theta), len(value)))
        for start in range(0, len(value), step):
            (rows,) = jax.vmap(pull)(np.eye(min(step, len(value) - start), len(value), start))
            stderr[start : start + step] = fit._solution.covariance.stderr_of(
                np.where(layout.fixed, 0, rows)
            )
    leaves, structure = jax.tree.flatten(results[-1])

    def shaped(flat: Array) -> PyTree:
        parts = np.split(np.array(flat), np.cumsum([leaf.size for leaf in leaves]))
        return jax.tree.unflatten(
            structure, [p.reshape(leaf.shape)[()] for p, leaf in zip(parts, leaves)]
        )

    return shaped(value), shaped(stderr)
