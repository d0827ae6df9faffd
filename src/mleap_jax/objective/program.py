"""A model as pure functions of a flat vector and a block of rows, with their compiled forms."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, power_of_two
from ..data import Table, working_dtype
from ..model import Model
from ..parameters import Layout
from . import indexing, queries, xla
from .blocks import Block
from .jaxprs import dependants, equations
from .kinks import l1_weights, off_zero
from .linear import Linear, within
from .processes import Team
from .queries import Evaluation, Query
from .tracing import trace

# Numbers in one chunk's largest array: a CPU wants them in cache, a GPU wants few launches.
CPU_CHUNK = 2**14
DEVICE_CHUNK = 2**26


class Tether(NamedTuple):
    """A spring on one of the user's parameters: ½ stiffness (θ[entry] − centre)²."""

    entry: Array
    centre: Array
    stiffness: Array


class Context(NamedTuple):
    """What may change from one fit to the next with no new compilation."""

    anchor: Array | None = None  # flat parameters, for the values of those that are fixed
    strength: Array | None = None  # multiplies the log-prior
    kinked: Array | None = None  # a mask of the coordinates with an L1 term
    tether: Tether | None = None
    saturating: Array | None = None  # if set, a row whose term is exactly 0 has no derivatives


class Program:
    def __init__(self, model: Model, layout: Layout, table: Table, dtype: Any, team: Team) -> None:
        self.layout, self.dtype, self.joint, self.shards = layout, dtype, model.joint, team.size
        self.epsilon = float(np.finfo(dtype).eps)
        self.row_shapes = [c.shape if model.joint else c.shape[1:] for c in table.columns]
        self._budget = CPU_CHUNK if team.on_cpu else DEVICE_CHUNK
        self._compiled: dict[Any, Callable[..., Any]] = {}
        leaves = len(layout.shapes)

        def nll(*args: Array) -> Array:
            params = layout.structure.unflatten(args[:leaves])
            return model._terms(params, *table.structure.unflatten(args[leaves:]))

        def log_prior(*args: Array) -> Array:
            return model._log_prior(layout.structure.unflatten(args))

        self._avals = [jax.ShapeDtypeStruct(shape, dtype) for shape in layout.shapes] + [
            jax.ShapeDtypeStruct(shape, working_dtype(column.dtype.kind, dtype))
            for shape, column in zip(self.row_shapes, table.columns)
        ]
        self.nll = trace(nll, self._avals, dtype, "nll", table.text)
        self.log_prior = None
        if model._priors:  # one evaluation in all, so there is nothing to gain from float32
            avals = [jax.ShapeDtypeStruct(shape, np.float64) for shape in layout.shapes]
            self.log_prior = trace(log_prior, avals, np.float64, "log_prior")
        inputs = self.nll.jaxpr.invars
        of_params, of_row = (
            dependants(self.nll.jaxpr, v) for v in (inputs[:leaves], inputs[leaves:])
        )
        # The most numbers that one row holds at once, and the most that also have derivatives.
        self.width, self._depth = (
            max([1, *(v.aval.size for v in found)]) for found in (of_row, of_row & of_params)
        )
        self.linear = Linear(self.nll, layout)
        self.warm: set[Any] = set()  # streamed queries that have been compiled
        self.has_indexing = indexing.has_indexing(self.nll)
        self.by_differences = not self._twice_differentiable()

    def _twice_differentiable(self) -> bool:
        leaves = len(self.layout.shapes)

        def loss(x: Array, anchor: Array, row: list[Array]) -> tuple[Array, Array]:
            context = Context(anchor, 1.0)
            total = self.nll(*self._params(x, context), *row).sum() + self.penalty(context, x)[0]
            return total, total

        def ask(query: Query, arguments: int, x: Array, anchor: Array, row: list[Array]) -> Any:
            return query(partial(loss, anchor=anchor, row=row), *[x] * arguments)

        avals = np.zeros(self.layout.size), np.zeros(len(self.layout.fixed)), self._avals[leaves:]
        try:
            second = jax.make_jaxpr(partial(ask, queries.product, 2))(*avals)
        except (NotImplementedError, TypeError, ValueError):
            try:
                jax.eval_shape(partial(ask, queries.gradient, 1), *avals)
            except (NotImplementedError, TypeError, ValueError) as error:
                raise TypeError(
                    f"JAX cannot differentiate this model ({error}). Name the parameter in "
                    "`fixed`, or give the operation a `jax.custom_jvp`."
                ) from error
            return False
        # Forward mode through a `custom_vjp` traces, and only fails when it is compiled.
        return all(eqn.primitive.name != "custom_lin" for eqn in equations(second.jaxpr))

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the likelihood's Hessian is, by its jaxpr, the same at every x."""

        def bend(x: Array, direction: Array, anchor: Array, row: list[Array]) -> Array:
            def loss(x: Array) -> Array:
                return self.nll(*self._params(x, Context(anchor)), *row).sum()

            return jax.jvp(jax.grad(loss), (x,), (direction,))[1]

        x, row = np.zeros(self.layout.size), self._avals[len(self.layout.shapes) :]
        jaxpr = jax.make_jaxpr(bend)(x, x, np.zeros(len(self.layout.fixed)), row).jaxpr
        return all(v is not jaxpr.outvars[0] for v in dependants(jaxpr, jaxpr.invars[:1]))

    def compiled(
        self, function: Callable[..., Any], *static: Any, option: xla.Option | None = None
    ) -> Callable[..., Any]:
        """`function(program, *static, ...)`, compiled once and kept with the model."""
        key = (function, *static)
        if key not in self._compiled:
            options = None if option is None else xla.if_known(option)
            self._compiled[key] = jax.jit(
                partial(function, self, *static), compiler_options=options
            )
        return self._compiled[key]

    def _leaves(self, x: Array, context: Context, focus: Any = None) -> list[Array]:
        if context.kinked is not None:
            x = off_zero(x)
        leaves = []
        for leaf in self.layout.leaves:
            free = x[leaf.coordinates]
            if focus is not None and len(free):
                free = free.at[within(focus[0], leaf.coordinates)].add(focus[1], mode="drop")
            leaves.append(leaf.constrain(free, context.anchor))
        return leaves

    def _params(self, x: Array, context: Context, focus: Any = None) -> list[Array]:
        return [leaf.astype(self.dtype) for leaf in self._leaves(x, context, focus)]

    def terms(
        self, context: Context, columns: Any, x: Array, focus: Any = None, strict: bool = False
    ) -> Array:
        """Each row's `nll`, in float64 so that sums are accurate."""
        nll: Callable[..., Array] = self.nll
        if strict:
            nll = partial(indexing.strictly_indexed, self.nll)
        elif focus is not None:
            nll = partial(self.linear.narrowed, *focus)
        params = self._params(x, context, focus)
        nll = partial(nll, *params) if context.saturating is None else partial(_gated, nll, params)
        return (nll if self.joint else jax.vmap(nll))(*columns).astype(float)

    def likelihood(
        self, context: Context, block: Block, x: Array, focus: Any = None, strict: bool = False
    ) -> tuple[Array, Array]:
        terms = self.terms(context, block.columns, x, focus, strict)
        if block.weights is not None:
            terms = block.weights * terms
        return terms.sum(), jnp.abs(lax.stop_gradient(terms)).sum()

    def penalty(self, context: Context, x: Array, focus: Any = None) -> tuple[Array, Array]:
        """The part of the loss that does not depend on the rows."""
        total = jnp.zeros(())
        leaves = self._leaves(x, context, focus)
        if self.log_prior is not None:
            total -= context.strength * self.log_prior(*leaves)
        if context.tether is not None:
            entry, centre, stiffness = context.tether
            theta = jnp.concatenate([leaf.ravel() for leaf in leaves])
            total += stiffness / 2 * (theta[entry] - centre) ** 2
        return total, jnp.abs(lax.stop_gradient(total))

    def chunk_rows(self, directions: int = 1) -> int:
        """Enough rows to repay the cost of adding up the answers, and else few enough to cache."""
        per_row = max(self.width, directions * self._depth)
        to_repay = min(4 * self.layout.size * directions, 2**22)
        return min(
            power_of_two(max(self._budget, to_repay) / per_row), max(self._budget // 16, to_repay)
        )

    def exact(self, query: Query) -> Query:
        return queries.BY_DIFFERENCES.get(query, query) if self.by_differences else query

    def over_rows(self, query: Query, context: Context, block: Block, *args: Array) -> Any:
        """The answer for the likelihood of one block, a chunk at a time."""
        strict = query is strict_value

        def ask(chunk: Block) -> Any:
            if (
                query is queries.hessian
                and self.linear.has_hessian
                and not (self.joint or self.by_differences)
            ):
                weights = jnp.ones(chunk.rows) if chunk.weights is None else chunk.weights
                return self.linear.hessian(
                    partial(self._params, context=context), chunk.columns, weights, *args
                )
            loss = partial(self.likelihood, context, chunk, strict=strict)
            return self.exact(query)(loss, *args)

        many = query in (queries.hessian, queries.curvature, queries.submatrix)
        size = self.chunk_rows(args[-1].shape[-1] if many else 1)
        if self.joint or (block.skews is None and block.rows <= 2 * size * self.shards):
            return ask(block)
        size = min(size, block.rows // self.shards)

        def ask_chunk(number: Array) -> Any:
            return ask(block.chunk(number, size, self.row_shapes, self.shards))

        @jax.jit
        def once(number: Array) -> Any:  # traced once, for its shape and for the loop
            return ask_chunk(number)

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, 0))
        chunks = -(-block.rows // self.shards // size)
        return lax.fori_loop(
            0, chunks, lambda k, total: jax.tree.map(jnp.add, total, once(k)), zero
        )

    def with_prior(self, query: Query, context: Context, total: Any, *args: Array) -> Any:
        if self.log_prior is None and context.tether is None:
            return total
        total = jax.tree.map(
            jnp.add, total, self.exact(query)(partial(self.penalty, context), *args)
        )
        if context.kinked is None or not isinstance(total, Evaluation):
            return total
        x = args[0]
        l1 = l1_weights(
            lambda x: self.penalty(context._replace(kinked=None), x)[0], x, context.kinked
        )
        return total._replace(gradient=total.gradient - jnp.where(x < 0, -l1, l1), l1=l1)

    def ask(self, query: Query, context: Context, block: Block, *args: Array) -> Any:
        return self.with_prior(query, context, self.over_rows(query, context, block, *args), *args)

    def pushed(self, anchor: Array, x: Array, directions: Array) -> tuple[Array, Array]:
        """The user's flat parameters at `x`, and how they move along each direction."""

        def push(direction: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda x: self.layout.theta(x, anchor), (x,), (direction,))

        return jax.vmap(push, in_axes=1, out_axes=(None, 1))(directions)

    def pulled(self, anchor: Array, x: Array, gradient: Array) -> Array:
        """A gradient in the user's flat parameters, as a gradient in `x`."""
        return jax.grad(lambda x: self.layout.theta(x, anchor) @ gradient)(x)

    @cached_property
    def plain(self) -> bool:
        """Whether the free vector simply is the user's flat parameters."""
        return not (self.layout.constrained.any() or self.layout.fixed.any())


def _gated(nll: Callable[..., Array], params: list[Array], *row: Array) -> Array:
    """A row that is fitted with certainty has no slope left, though autodiff may make it 0 × ∞."""
    frozen = lax.stop_gradient(params)
    certain = jnp.all(nll(*frozen, *row) == 0)
    return jnp.where(
        certain, 0, nll(*(jnp.where(certain, *pair) for pair in zip(frozen, params)), *row)
    )


def strict_value(loss: queries.Loss, x: Array) -> Array:
    """The value, but NaN if it depends on an index that is out of range."""
    return loss(x)[0]
