"""The delta method."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Floats, PyTree, full_precision
from ..execution.kernels import Kernels
from ..fitting.result import Fit
from ..plan import engine_for
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval
from ..tracing.traced import Traced, trace
from .guards import require_estimates

_JACOBIAN_NUMBERS = 2**22  # held at once


def delta(fit: Fit, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
    """The value of `fn(params)` and its standard error, each a pytree like `fn`'s result.

    Both are NaN for what a fit that is `unbounded` or `not_identified` does not determine.
    """
    require_estimates(fit, "delta")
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
    value = np.where(np.isnan(stderr) & (not fit.converged), np.nan, value)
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
