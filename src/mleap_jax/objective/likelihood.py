"""The term of the loss that depends on the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..atoms.search import Found
from ..common import Array, Shape, T, power_of_two
from ..execution import xla
from ..execution.blocks import Block
from ..execution.processes import Team
from ..plan import Cost, rows_within_memory
from ..tracing.float32 import has_lookups, wide_scatter
from ..tracing.jaxprs import aval, rewritten
from ..tracing.sparse import reading
from ..tracing.traced import Traced
from . import queries
from .formula import Context, Formula, differentiating
from .free_reads import FreeReads, degree_in_x
from .linear import Linear, row_sums
from .queries import Focus, Query

# Numbers in one chunk's largest array: a CPU wants them in cache, a GPU wants few launches.
CPU_CHUNK = 2**13
DEVICE_CHUNK = 2**26
# On the host each call must repay NumPy's overhead, and BLAS wants still more of the data at once.
HOST_CHUNK = 2**16
HOST_CHUNK_OF_DATA = 2**21
_SHORT_SUM = 2**14  # terms, which need no tree to be added accurately
_NUMBERS_A_ROW = 8  # at the least, in all of a row's arrays together
_ROWS_TO_REPAY, _MOST_TO_REPAY = 4, 2**22  # for each number in an answer that must be added up


@dataclass(eq=False)
class Likelihood(Formula[Block]):
    """Σ wᵢ · nll(θ, rowᵢ), by differentiating `nll` as it stands."""

    nll: Traced
    cost: Cost
    dtype: np.dtype
    team: Team

    @cached_property
    def linear(self) -> Linear | None:
        return Linear.of(self.nll, self.layout)

    @cached_property
    def reads(self) -> FreeReads:
        return FreeReads(self.nll, self.layout)

    @cached_property
    def atoms(self) -> Found | None:
        return Found.of(self.nll.dense or self.nll)

    @property
    def shape(self) -> Shape:
        """Of what `nll` returns."""
        return aval(self.nll.jaxpr.outvars[0]).shape

    def audit(self, has_gaps: bool) -> Self | None:
        """With each row's `Fault` as its term; None if it can have none."""
        if has_gaps not in self._audits:
            audit = self.nll.audit(has_gaps)
            self._audits[has_gaps] = None if audit is None else replace(self, nll=audit.faults())
        return self._audits[has_gaps]

    @cached_property
    def squared_scores(self) -> "SquaredScores":
        return SquaredScores.of(self)

    @cached_property
    def _audits(self) -> dict[bool, Self | None]:
        return {}

    @property
    def xla_options(self) -> xla.Options:
        """A very wide row, as a joint model's may be, has long sums of its own."""
        if not self.team.on_cpu:
            return ()
        return xla.SHORT_SUMS if self.cost.width <= _SHORT_SUM else xla.QUICK_TO_COMPILE

    def derivative(self, function: Callable[[], T]) -> T:
        if self.dtype == np.float32 and has_lookups(self.nll.jaxpr):
            function = partial(rewritten, function, wide_scatter)
        return super().derivative(function)

    def params(self, context: Context, x: jax.Array, focus: Focus | None = None) -> list[jax.Array]:
        return [leaf.astype(self.dtype) for leaf in self.leaves(context, x, focus)]

    def terms(
        self, context: Context, block: Block, x: jax.Array, focus: Focus | None = None
    ) -> jax.Array:
        """Each row's `nll`, in float64 so that sums are accurate."""
        if focus is not None and self.linear is not None and not self.linear.is_sparse:
            nll = partial(self.linear.narrowed, context, x, focus)
        else:
            nll = partial(reading(self.nll, context.matrices), *self.params(context, x, focus))
        return self._over_rows(nll)(*block.columns).astype(float)

    def _over_rows(self, nll: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return jax.vmap(nll)

    def loss(
        self, context: Context, block: Block, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return block.weighted_sum(self.terms(context, block, x, focus))

    def scores(self, context: Context, block: Block, x: jax.Array, basis: jax.Array) -> jax.Array:
        """The slope of each row's `nll` along each column of `basis`."""
        terms = partial(self.terms, context, block)
        slopes = jax.vmap(lambda direction: jax.jvp(terms, (x,), (direction,))[1], 1, 1)
        return self.derivative(partial(slopes, basis))

    def gradients(self, context: Context, block: Block, x: jax.Array) -> jax.Array:
        """The gradient of each row's `nll`, with no forward mode, which a `custom_vjp` lacks."""

        def gradient(*row: Array) -> jax.Array:
            one = Block(tuple(column[None] for column in row))
            return jax.grad(lambda x: self.terms(context, one, x).sum())(x)

        return self.derivative(partial(jax.vmap(gradient), *block.columns))

    def host_chunk(self, directions: int) -> int:
        """The rows to give NumPy at once."""
        directions = max(directions, 1)
        rows = min(
            HOST_CHUNK / (directions * self.cost.depth), HOST_CHUNK_OF_DATA / self.cost.width
        )
        rows = power_of_two(max(rows, self._to_repay(directions) / self._per_row(directions)))
        return min(rows, self._most_rows(directions, on_cpu=True))

    def device_chunk(self, directions: int) -> int:
        """The same for a device that is far from the host, where each call should be a long one."""
        rows = power_of_two(DEVICE_CHUNK / self._per_row(directions) / 2)
        return min(rows, self._most_rows(directions, self.team.on_cpu))

    def _most_rows(self, directions: int, on_cpu: bool) -> int:
        return power_of_two(rows_within_memory(self.cost, directions, on_cpu) / 2)

    def _per_row(self, directions: int) -> int:
        return max(self.cost.width, directions * self.cost.depth)

    def _to_repay(self, directions: int) -> int:
        return min(_ROWS_TO_REPAY * self.layout.size * directions, _MOST_TO_REPAY)

    def total(self, query: Query, context: Context, block: Block, *args: jax.Array) -> Any:
        def answer(chunk: Block) -> Any:
            return self.answer(query, context, chunk, *args)

        return self._in_chunks(answer, block, queries.directions(query, *args))

    def _in_chunks(self, answer: Callable[[Block], T], block: Block, directions: int) -> T:
        """Enough rows at once to repay adding up their answers, and else few enough to cache."""
        shards = self.team.size
        budget = CPU_CHUNK if self.team.on_cpu else DEVICE_CHUNK
        to_repay = self._to_repay(directions)
        size = min(
            power_of_two(max(budget, to_repay) / self._per_row(directions)),
            max(budget // _NUMBERS_A_ROW, to_repay),
            self._most_rows(directions, self.team.on_cpu),
        )
        if block.skews is None and block.rows <= 2 * size * shards:
            return answer(block.ready)
        size = min(size, block.rows // shards)
        shapes = [aval(column).shape for column in self.nll.jaxpr.invars[len(self.layout.leaves) :]]

        @jax.jit  # traced once, for its shape and for the loop
        def part(number: jax.Array) -> Any:
            return answer(block.chunk(number, size, shapes, shards))

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
        chunks = -(-block.rows // shards // size)
        return lax.fori_loop(0, chunks, lambda k, total: queries.add(total, part(k)), zero)

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is, by its jaxpr, the same at every x."""
        return degree_in_x(self.nll.dense or self.nll, self.layout) <= 2


@dataclass(eq=False)
class LinearLikelihood(Likelihood):
    """One whose Hessian is XᵀWX, which costs far less than differentiating in every direction."""

    predictors: Linear

    @classmethod
    def of(cls, other: Likelihood) -> "LinearLikelihood | None":
        given = other.layout, other.nll, other.cost, other.dtype, other.team
        return None if other.linear is None else cls(*given, other.linear)

    @property
    def linear(self) -> Linear:
        return self.predictors

    def host_chunk(self, directions: int) -> int:
        """With fewer rows than columns, laying out XᵀWX would cost as much as computing it."""
        rows = max(super().host_chunk(directions), power_of_two(directions))
        return min(rows, self._most_rows(directions, on_cpu=True))

    def answer(self, query: Query, context: Context, block: Block, *args: jax.Array) -> Any:
        if query is not queries.hessian or self.strong_zeros:
            return super().answer(query, context, block, *args)
        with differentiating():
            in_sources = self.linear.hessian(jnp.matmul, context, args[0], block)
            return self.linear.chained(context, args[0], in_sources)

    def total(self, query: Query, context: Context, block: Block, *args: jax.Array) -> Any:
        one_cpu = self.team.on_cpu and self.team.size == 1
        by_hand = {queries.hessian: self.linear.hessian}
        if one_cpu and not isinstance(args[0], tuple):
            by_hand[queries.gradient] = self.linear.gradient
        if query not in by_hand or self.strong_zeros:
            return super().total(query, context, block, *args)
        answer = partial(by_hand[query], row_sums if one_cpu else jnp.matmul, context, args[0])
        with differentiating():
            in_sources = self._in_chunks(answer, block, queries.directions(query, *args))
            return self.linear.chained(context, args[0], in_sources)


class SquaredScores(Likelihood):
    """Half the sum of squares of each weighted term's change, whose Hessian is the meat."""

    @classmethod
    def of(cls, other: Likelihood) -> "SquaredScores":
        given = other.nll, other.cost, other.dtype, other.team
        return cls(other.layout, *given, strong_zeros=other.strong_zeros)

    def loss(
        self, context: Context, block: Block, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        terms = self.terms(context, block, x, focus)
        squares = (terms - lax.stop_gradient(terms)) ** 2 / 2
        return block.weighted_sum(squares if block.weights is None else squares * block.weights)


class JointLikelihood(Likelihood):
    """An `nll` that sees the whole data at once."""

    linear = None

    def _over_rows(self, nll: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return nll

    def gradients(self, context: Context, block: Block, x: jax.Array) -> jax.Array:
        return self.derivative(partial(jax.jacrev(partial(self.terms, context, block)), x))

    def total(self, query: Query, context: Context, block: Block, *args: jax.Array) -> Any:
        return self.answer(query, context, block, *args)
