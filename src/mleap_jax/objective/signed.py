"""One term's formulas with the signs of its atoms as one more argument."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..atoms.search import NormalForm
from ..atoms.sites import Given, Kind, times
from ..common import Array, Indices, Mask
from ..execution.blocks import Block
from ..tracing.jaxprs import aval, equations
from ..tracing.sparse import reading, with_sparse_rows
from ..tracing.traced import Traced
from .formula import Context, Formula
from .queries import Focus

Sites = tuple[int, int]  # a range of them


@dataclass(frozen=True, eq=False)
class RuleForm:
    """The `NormalForm` of a rule, which as a log-prior is −s·c."""

    excess: Traced
    kind: Kind
    has_branches = False

    @property
    def kinds(self) -> Indices:
        return np.full(aval(self.excess.jaxpr.outvars[0]).size, self.kind)

    @property
    def owners(self) -> Indices:
        return np.arange(len(self.kinds))

    @property
    def are_knots(self) -> Mask:
        return np.zeros(len(self.kinds), bool)

    @property
    def starts(self) -> list[int]:
        return [0, len(self.kinds)]

    def evaluated(self, args: Sequence[Array], given: Given | None) -> tuple[Any, list[jax.Array]]:
        excess = self.excess(*args).ravel()
        total = 0.0 if given is None else (times(given.signs, excess) + given.shifts).sum()
        return [-total], [excess]


@dataclass(frozen=True, eq=False)
class Signed:
    """Its kernels take a block whose last column is the signs, with any curvatures below them."""

    form: NormalForm
    traced: Traced  # the function as written, on dense rows
    joint: bool
    sparse: dict[int, str] = field(default_factory=dict)
    _arguments: dict[Sites | None, Traced] = field(default_factory=dict, init=False)

    @property
    def count(self) -> int:
        return self.form.starts[-1]

    @cached_property
    def channels(self) -> int:
        return 2 if (self.form.kinds == Kind.NORM).any() else 1

    @cached_property
    def has_forward_mode(self) -> bool:
        return all(e.primitive.name != "custom_vjp_call" for e in equations(self.traced.jaxpr))

    @property
    def _dtype(self) -> np.dtype:
        return self.traced.avals[0].dtype

    @property
    def _column(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.channels, self.count), self._dtype)

    def _like(self, function: Callable[..., jax.Array], *more: jax.ShapeDtypeStruct) -> Traced:
        return with_sparse_rows(self.traced.like(function, *more), self.sparse, "nll")

    def _evaluated(self, args: Sequence[Array], shifts: Array | None = None) -> Any:
        *given, column = args
        zeros = np.zeros(self.count, self._dtype)
        curvatures = column[1] if self.channels > 1 else zeros
        shifts = zeros if shifts is None else shifts
        return self.form.evaluated(given, Given(column[0], curvatures, shifts))

    @cached_property
    def function(self) -> Traced:
        return self._like(lambda *args: self._evaluated(args)[0][0], self._column)

    @cached_property
    def _shifted(self) -> Traced:
        shifts = jax.ShapeDtypeStruct((self.count,), self._dtype)
        return self._like(
            lambda *a: self._evaluated(a[:-1], a[-1])[0][0].sum(), self._column, shifts
        )

    def _of_sites(self, sites: Sites | None) -> Traced:
        """Their arguments; or with None, all the arguments of the function as written."""

        def arguments(*args: jax.Array) -> jax.Array:
            if sites is None:
                return jnp.concatenate(self.form.evaluated(args, None)[1])
            return jnp.concatenate(self._evaluated(args)[1][slice(*sites)])

        if sites not in self._arguments:
            self._arguments[sites] = self._like(arguments, *[self._column] * (sites is not None))
        return self._arguments[sites]

    def _bound(self, traced: Traced, formula: Formula[Any], context: Context) -> Callable[..., Any]:
        """As a function of x and one unit."""
        function = reading(traced, context.matrices)

        def of_unit(x: jax.Array, *row: Array) -> jax.Array:
            leaves = formula.leaves(context, x)
            return function(*(leaf.astype(self._dtype) for leaf in leaves), *row)

        return of_unit

    def _by_unit(self, function: Callable[..., jax.Array], block: Block) -> jax.Array:
        return function(*block.columns)[None] if self.joint else jax.vmap(function)(*block.columns)

    def arguments(
        self,
        formula: Formula[Any],
        sites: Sites | None,
        context: Context,
        block: Block,
        x: jax.Array,
    ) -> jax.Array:
        """With axes (unit, number). With no `sites`, the block has no signs."""
        return self._by_unit(
            partial(self._bound(self._of_sites(sites), formula, context), x), block
        )

    def weights(
        self, formula: Formula[Any], context: Context, block: Block, x: jax.Array
    ) -> jax.Array:
        """The function's slope in each number's atom."""
        shifted = self._bound(self._shifted, formula, context)

        def of_unit(*row: Array) -> jax.Array:
            return jax.grad(partial(shifted, x, *row))(jnp.zeros(self.count, self._dtype))

        return formula.derivative(partial(self._by_unit, of_unit, block))

    def slopes(
        self,
        formula: Formula[Any],
        sites: Sites,
        context: Context,
        block: Block,
        x: jax.Array,
        seeds: jax.Array | None = None,
    ) -> jax.Array:
        """Those of the arguments, with a last axis of coordinates or else of `seeds`."""
        arguments = self._bound(self._of_sites(sites), formula, context)
        count = self.form.starts[sites[1]] - self.form.starts[sites[0]]
        jacobian = jax.jacfwd if count > len(x) and self.has_forward_mode else jax.jacrev

        def of_unit(*row: Array) -> jax.Array:
            def along(seed: jax.Array) -> jax.Array:
                return jax.jvp(lambda x: arguments(x, *row), (x,), (seed,))[1]

            return jacobian(arguments)(x, *row) if seeds is None else jax.vmap(along, 1, 1)(seeds)

        return formula.derivative(partial(self._by_unit, of_unit, block))


class Scaled(NamedTuple):
    strength: Array | np.float64
    columns: tuple[Array, ...] = ()  # what the function takes after the leaves; signs come last


@dataclass(eq=False)
class SignedPrior(Formula[Scaled]):
    """That of the prior, or of a rule."""

    function: Traced

    def loss(
        self, context: Context, given: Scaled, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        value = -self.function(*self.leaves(context, x, focus), *given.columns) * given.strength
        return value, jnp.abs(jax.lax.stop_gradient(value))
