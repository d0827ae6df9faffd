"""Standard errors from derivatives at the optimum: the sandwich and the delta method."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..common import Floats, PyTree, full_precision
from ..execution.kernels import Kernels
from ..fitting.covariance import Factored
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..plan import engine_for
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval
from ..tracing.traced import Traced, trace
from .guards import cluster_codes, require_converged

_JACOBIAN_NUMBERS = 2**22  # held at once


def sandwich(fit: Fit, clusters: ArrayLike | None = None) -> Fit:
    """The same fit with an HC0 covariance, or a cluster-robust one; no small-sample factor."""
    require_converged(fit, "sandwich")
    bread = fit._solution.covariance.factored
    with full_precision():
        problem = problem_behind(fit)
        objective, rows = problem.objective, problem.objective.rows.table.rows
        table, size = objective.rows.table, bread.free_root.shape[1]
        if fit.model.joint:
            shape = aval(objective.program.likelihood.nll.jaxpr.outvars[0]).shape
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
        for part, scores in objective.data.scores(problem.start, bread.free_root):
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


def delta(fit: Fit, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
    """The value of `fn(params)` and its standard error, each a pytree like `fn`'s result."""
    require_converged(fit, "delta")
    layout, theta = fit._solution.layout, fit._solution.theta
    results: list[PyTree] = []

    def flat(theta: jax.Array) -> jax.Array:
        result = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), fn(layout.tree(theta)))
        results.append(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float), result))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])

    with full_precision():
        traced = trace(flat, [jax.ShapeDtypeStruct(theta.shape, float)], np.dtype(float), "fn")
        (size,) = aval(traced.jaxpr.outvars[0]).shape
        step = max(1, min(size, _JACOBIAN_NUMBERS // max(len(theta), size)))
        engine = engine_for(cost_of(traced.jaxpr, 1), rows=0, directions=size, passes=1)
        value, stderr, kernels = np.empty(0), np.empty(size), Kernels()
        for start in range(0, size, step):
            wanted = np.eye(step, size, start)
            value, rows = kernels.run(engine, _jacobian, (traced,), theta, wanted)
            rows = np.where(layout.fixed, 0, np.asarray(rows)[: size - start])
            stderr[start : start + step] = fit._solution.covariance.stderr_of(rows)
    leaves, structure = jax.tree.flatten(results[-1])

    def shaped(flat: Floats) -> PyTree:
        parts = np.split(np.array(flat), np.cumsum([leaf.size for leaf in leaves]))
        return jax.tree.unflatten(
            structure, [p.reshape(leaf.shape)[()] for p, leaf in zip(parts, leaves)]
        )

    return shaped(value), shaped(stderr)


def _jacobian(function: Traced, theta: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The function's value, and the gradient of each `wanted` combination of its entries."""
    value, pull = jax.vjp(function, theta)
    return value, jax.vmap(pull)(wanted)[0]
