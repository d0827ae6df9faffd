"""A user's function of the parameters, and perhaps of a row, with its Jacobian at a fit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, PyTree
from ..data import working_dtype
from ..datasets import Section
from ..execution.audits import NO_ROWS, refuse_faults
from ..execution.kernels import Kernels
from ..fitting.result import Fit
from ..plan import Engine, engine_for
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval
from ..tracing.products import with_products
from ..tracing.sparse import with_sparse_rows
from ..tracing.traced import Function, Traced, unjitted
from ..tracing.zeros import with_strong_zeros

_JACOBIAN_NUMBERS = 2**22  # held at once
FLOAT = np.dtype(float)


class Derived:
    """`traced` takes the flat parameters and a row, and gives the results flat."""

    def __init__(
        self, fit: Fit, fn: Callable[..., PyTree], name: str, rows: Section = NO_ROWS
    ) -> None:
        if not callable(fn):
            raise TypeError(f"`{name}` must be a function of the parameters, not {fn!r}.")
        self._solution = fit._solution
        self.kernels = Kernels()
        table = rows.table

        def flat(theta: jax.Array, *row: jax.Array) -> jax.Array:
            result = unjitted(fn)(fit._solution.layout.tree(theta), *table.unflatten(row))
            leaves, self._structure = jax.tree.flatten(result)
            if not leaves:
                raise TypeError(f"`{name}` must return numbers, not {result!r}.")
            self._shapes = list(map(jnp.shape, leaves))
            return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in leaves])

        avals = [jax.ShapeDtypeStruct(self._solution.theta.shape, float)]
        avals += [jax.ShapeDtypeStruct(s, working_dtype(kind, FLOAT)) for s, kind in rows.arguments]
        traced = Function(name, flat, avals, 1, FLOAT, table.text).read().traced()
        traced = with_products(traced)
        self.traced = with_sparse_rows(traced, rows.sparse_labels(1), name)
        (self.size,) = aval(self.traced.jaxpr.outvars[0]).shape
        self.cost = cost_of(self.traced.jaxpr, 1)
        if not rows.has_data and (audit := self.traced.audit(has_gaps=False)):
            refuse_faults(audit, name, [self._solution.theta])

    def jacobians(self) -> Iterator[tuple[Floats, Floats]]:
        """For a function of no row: some of its values at a time, with the gradient of each."""
        theta = self._solution.theta
        size = self.size
        step = max(1, min(size, _JACOBIAN_NUMBERS // max(len(theta), size)))
        engine = engine_for(self.cost, rows=0, directions=size, passes=1)
        for start in range(0, size, step):
            wanted = np.eye(step, size, start)
            value, rows = self.run(engine, jacobian, theta, wanted)
            rows = self.free(rows)[: size - start]
            conditional = self.given_zeros(rows)
            # A function of the zeros alone has no error, just as they have none.
            yield (
                value[start : start + step],
                np.where(conditional.any(axis=1, keepdims=True), conditional, rows),
            )

    def run(self, engine: Engine, function: Callable[..., Any], *args: PyTree) -> list[Floats]:
        """`function(traced, *args)`, which gives values and their gradients, as `jacobian` does.

        As in a fit, what does not reach a value does not spoil its gradient.
        """
        value, rows = map(np.asarray, self.kernels.run(engine, function, (self.traced,), *args))
        if (np.isfinite(value).all(axis=-1) & np.isnan(rows.sum(axis=(-2, -1)))).any():
            rows = self.kernels.run(engine, _strongly, (function, self.traced), *args)
        return [value, np.asarray(rows)]

    def free(self, gradients: Floats) -> Floats:
        """The slope in a fixed entry does not count, and need not be finite."""
        fixed = self._solution.layout.fixed
        return np.where(fixed, 0, gradients) if fixed.any() else np.asarray(gradients)

    def given_zeros(self, gradients: Floats) -> Floats:
        """Errors are conditional on a LASSO's zeros, so the slopes in those do not count either."""
        zeros = self._solution.zeros
        return np.where(zeros, 0, gradients) if zeros.any() else gradients

    def shaped(self, flat: Floats) -> PyTree:
        """Results as `fn` returns them; leading axes are kept."""
        parts = np.split(flat, np.cumsum([np.prod(s, dtype=int) for s in self._shapes]), axis=-1)
        leaves = (p.reshape(flat.shape[:-1] + shape)[()] for p, shape in zip(parts, self._shapes))
        return jax.tree.unflatten(self._structure, leaves)


def _strongly(function: Callable[..., Any], *args: Any) -> jax.Array:
    return with_strong_zeros(partial(function, *args))[1]


def jacobian(
    function: Traced, theta: jax.Array, wanted: jax.Array, *row: Array
) -> tuple[jax.Array, jax.Array]:
    """The function's value, and the gradient of each `wanted` combination of its entries."""
    value, pull = jax.vjp(lambda theta: function(theta, *row), theta)
    return value, jax.vmap(pull)(wanted)[0]
