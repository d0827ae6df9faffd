"""A user's function of the parameters, and perhaps of a row, with its Jacobian at a fit."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, PyTree
from ..data import working_dtype
from ..datasets import NO_DATA, Section
from ..execution.kernels import Kernels
from ..fitting.result import Fit
from ..plan import engine_for
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval
from ..tracing.sparse import with_sparse_rows
from ..tracing.traced import Traced, trace

_JACOBIAN_NUMBERS = 2**22  # held at once
_NO_ROW = Section(None, NO_DATA, joint=True)
FLOAT = np.dtype(float)


class Derived:
    """`traced` takes the flat parameters and a row, and gives the results flat."""

    def __init__(
        self, fit: Fit, fn: Callable[..., PyTree], name: str, rows: Section = _NO_ROW
    ) -> None:
        if not callable(fn):
            raise TypeError(f"`{name}` must be a function of the parameters, not {fn!r}.")
        self._solution, self.kernels, table = fit._solution, Kernels(), rows.table

        def flat(theta: jax.Array, *row: jax.Array) -> jax.Array:
            result = fn(fit._solution.layout.tree(theta), *table.structure.unflatten(row))
            leaves, self._structure = jax.tree.flatten(result)
            if not leaves:
                raise TypeError(f"`{name}` must return numbers, not {result!r}.")
            self._shapes = list(map(jnp.shape, leaves))
            return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in leaves])

        avals = [jax.ShapeDtypeStruct(self._solution.theta.shape, float)]
        avals += [jax.ShapeDtypeStruct(s, working_dtype(kind, FLOAT)) for s, kind in rows.arguments]
        traced = trace(flat, avals, FLOAT, name, table.text)
        self.traced = with_sparse_rows(traced, rows.sparse_labels(1), name)
        (self.size,) = aval(self.traced.jaxpr.outvars[0]).shape
        self.cost = cost_of(self.traced.jaxpr, 1)

    def jacobians(self) -> Iterator[tuple[Floats, Floats]]:
        """For a function of no row: some of its values at a time, with the gradient of each."""
        theta, size = self._solution.theta, self.size
        step = max(1, min(size, _JACOBIAN_NUMBERS // max(len(theta), size)))
        engine = engine_for(self.cost, rows=0, directions=size, passes=1)
        for start in range(0, size, step):
            wanted = np.eye(step, size, start)
            value, rows = self.kernels.run(engine, jacobian, (self.traced,), theta, wanted)
            yield np.asarray(value)[start : start + step], self.free(rows)[: size - start]

    def free(self, gradients: Floats) -> Floats:
        """The slope in a fixed entry does not count, and need not be finite."""
        fixed = self._solution.layout.fixed
        return np.where(fixed, 0, gradients) if fixed.any() else np.asarray(gradients)

    def shaped(self, flat: Floats) -> PyTree:
        """Results as `fn` returns them; leading axes are kept."""
        parts = np.split(flat, np.cumsum([np.prod(s, dtype=int) for s in self._shapes]), axis=-1)
        leaves = (p.reshape(flat.shape[:-1] + shape)[()] for p, shape in zip(parts, self._shapes))
        return jax.tree.unflatten(self._structure, leaves)


def jacobian(
    function: Traced, theta: jax.Array, wanted: jax.Array, *row: Array
) -> tuple[jax.Array, jax.Array]:
    """The function's value, and the gradient of each `wanted` combination of its entries."""
    value, pull = jax.vjp(lambda theta: function(theta, *row), theta)
    return value, jax.vmap(pull)(wanted)[0]
