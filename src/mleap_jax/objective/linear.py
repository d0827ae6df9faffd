"""Quicker derivatives where the parameters reach a row only through a few linear predictors.

They are taken in the sources that the rows read, and the chain rule is applied once to their sum.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from math import gcd
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ..common import Array, Indices
from ..execution.blocks import Block
from ..parameters import Layout
from ..structure.reads import FEW, Kind, Read
from ..tracing.jaxprs import Makers, aval
from ..tracing.sparse import product_p
from ..tracing.traced import Traced
from .formula import Context, within
from .free_reads import FreeReads
from .queries import ArrayEvaluation, Evaluation, Focus, expansion

_ROWS_AT_ONCE = 8  # added up in registers; more would take longer to compile, and gain nothing
_HAS_QUICK_VECTOR_PRODUCTS = jax.__version_info__ < (0, 11)  # in 0.12 they take twice as long
_STRIPS = 5  # more would fit a triangle little better, and take longer to trace

Product = Callable[[jax.Array, jax.Array], jax.Array]  # of two matrices


class Inner(NamedTuple):
    """Some of the variables of each row's Hessian: one product, or a run of sources read whole."""

    reads: tuple[Read, ...]

    @property
    def size(self) -> int:
        return sum(read.size for read in self.reads)

    @property
    def kind(self) -> Kind:
        return self.reads[0].kind

    @property
    def sources(self) -> tuple[Var, ...]:
        return tuple(read.source for read in self.reads)

    def by_feature(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Arrays like its sources, as one with axes (feature, variable)."""
        if self.kind is Kind.WHOLE:
            return np.concatenate([part.ravel() for part in parts])[None]
        return np.moveaxis(parts[0], self.reads[0].axis, 0).reshape(-1, self.size)

    def flattened(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """Merge the axes (variable, feature), from `axis` on, in the order of its sources."""
        before = array.shape[:axis]
        after = array.shape[axis + 2 :]
        if self.kind is not Kind.WHOLE:
            (read,) = self.reads
            split = array.reshape(*before, *aval(read.result).shape, -1, *after)
            array = jnp.moveaxis(split, axis + aval(read.result).ndim, axis + read.axis)
        return array.reshape(*before, -1, *after)


class RowDerivatives(NamedTuple):
    """The loss, and as many of each row's derivatives in its inner variables as were asked for."""

    value: jax.Array
    magnitude: jax.Array
    slopes: jax.Array | None = None  # (variable, row)
    curvatures: jax.Array | None = None  # (variable, variable, row)


class _Slopes(NamedTuple):
    """The loss, and for each `Inner` its slopes by (variable, row)."""

    value: jax.Array
    magnitude: jax.Array
    slopes: list[jax.Array]


Terms = Callable[[list[jax.Array]], jax.Array]  # of all the rows, from each `Inner`'s variables


class Linear:
    """A traced `nll`, seen as a function of its linear predictors and of a few other numbers."""

    def __init__(self, reads: FreeReads) -> None:
        self._reads = reads
        self.inner: list[Inner] = []
        for is_whole, run in groupby(reads.each, lambda read: read.kind is Kind.WHOLE):
            alike = tuple(run)
            self.inner += [Inner(alike)] if is_whole else [Inner((read,)) for read in alike]
        self.edges = np.cumsum([0] + [inner.size for inner in self.inner])
        self.inner_size = reads.size
        self.is_sparse = any(read.kind is Kind.SPARSE for read in reads.each)
        # Several predictors may multiply one source.
        self._groups: dict[tuple[Var, ...], list[int]] = {}
        for number, inner in enumerate(self.inner):
            self._groups.setdefault(inner.sources, []).append(number)
        self._sources = [source for sources in self._groups for source in sources]

    @classmethod
    def of(cls, nll: Traced, layout: Layout) -> "Linear | None":
        """None unless it has predictors, which are about as long as the parameters."""
        if not any(e.primitive.name in ("dot_general", product_p.name) for e in nll.jaxpr.eqns):
            return None
        reads = FreeReads(nll, layout, picks=False)
        if all(read.kind is Kind.WHOLE for read in reads.each):
            return None
        found = cls(reads)
        if nll.dense is not None:
            has_others = any(eqn.primitive is product_p for eqn in reads.rest)
            return None if has_others or found.coordinates is None else found
        return found if sum(aval(v).size for v in found._sources) <= 2 * layout.size + FEW else None

    @property
    def longest_product(self) -> int:
        """The most features that a dense predictor has."""
        products = (read for read in self._reads.each if read.kind is Kind.PRODUCT)
        return max((aval(read.operands[0]).size for read in products), default=0)

    def sources(self, context: Context, x: jax.Array) -> list[list[jax.Array]]:
        """For each `Inner`."""
        arguments = self._reads.arguments(context, x)
        return [self._reads.values(inner.sources, arguments) for inner in self.inner]

    @cached_property
    def coordinates(self) -> list[Indices] | None:
        """For each `Inner` by (feature, variable), the one that its source depends on, or `NONE`.

        None unless coordinates and numbers in the sources pair off, as they do in `sinh(b[1:])`.
        """
        positions = self._reads.positions_among(np.arange(self._reads.layout.size))
        if positions is None:
            return None
        of_source = {read.source: each for read, each in zip(self._reads.each, positions)}
        used = np.concatenate([of_source[source].ravel() for source in self._sources])
        if (np.bincount(used + 1)[1:] > 1).any():
            return None
        return [inner.by_feature([of_source[v] for v in inner.sources]) for inner in self.inner]

    def features(self, block: Block) -> list[jax.Array]:
        """What multiplies each `Inner`, by row; for a sparse product, the numbers of its rows."""
        unused = self._reads.placeholders

        def of_row(*row: Array) -> list[jax.Array]:
            operands = [inner.reads[0].operands for inner in self.inner]
            found = iter(self._reads.values([o[0] for o in operands if o], [*unused, *row]))
            return [
                _typed(inner, next(found)) if o else jnp.ones(1)
                for inner, o in zip(self.inner, operands)
            ]

        return jax.vmap(of_row)(*block.columns)

    def by_row(
        self, order: int, context: Context, block: Block, x: jax.Array, variables: jax.Array
    ) -> RowDerivatives:
        """Given the value of each variable in each row."""
        terms = partial(self._terms, context, block, x, False)
        parts = jnp.split(variables, self.edges[1:-1])
        if order == 0:
            return RowDerivatives(*block.weighted_sum(terms(parts)))
        if order == 1:
            here = _slopes(terms, block, parts)
            return RowDerivatives(here.value, here.magnitude, jnp.concatenate(here.slopes))
        here, curvatures = self._curvatures(terms, block, parts)
        slopes = jnp.concatenate(here.slopes)
        return RowDerivatives(here.value, here.magnitude, slopes, jnp.concatenate(curvatures, 1))

    def slope_changes(
        self, context: Context, block: Block, x: jax.Array, variables: jax.Array, moves: jax.Array
    ) -> jax.Array:
        """Those in each row as its variables make these `moves`."""

        def slopes(variables: jax.Array) -> jax.Array | None:
            return self.by_row(1, context, block, x, variables).slopes

        return jax.jvp(slopes, (variables,), (moves,))[1]

    def narrowed(self, context: Context, x: jax.Array, focus: Focus, *row: jax.Array) -> jax.Array:
        """A row's `nll`, which reads only those of its features that `focus` names."""
        reads = self._reads
        arguments = [*reads.arguments(context, x, focus), *row]
        results = reads.results(arguments)
        for number, read in enumerate(reads.each):
            span = self._span(read)
            if span is not None and len(focus.coordinates) < span.stop - span.start:
                (features,) = reads.values(read.operands, arguments)
                column = within(focus.coordinates, span)
                moved = x.at[focus.coordinates].get(mode="clip") + focus.move
                weights = jnp.where(column < len(features), moved, 0).astype(features.dtype)
                results[number] = features.at[column].get(mode="clip") @ weights
        return reads.term(results, arguments)

    def _span(self, read: Read) -> slice | None:
        """The coordinates that a predictor multiplies, if they are its source as they stand."""
        if read.kind is not Kind.PRODUCT or aval(read.source).ndim != 1:
            return None
        makers = Makers(self._reads.jaxpr)
        source = makers.source(read.source)
        offset = 0
        maker = makers.of(source)
        if maker is not None and maker.primitive.name == "slice" and not maker.params["strides"]:
            source = makers.source(maker.invars[0])
            offset = maker.params["start_indices"][0]
        for leaf, variable in zip(self._reads.layout.leaves, self._reads.jaxpr.invars):
            if variable is source:
                start = leaf.coordinates.start + offset
                return slice(start, start + aval(read.source).size)
        return None

    def gradient(
        self, times: Product, context: Context, x: jax.Array, block: Block
    ) -> ArrayEvaluation[jax.Array]:
        """Xᵀr in the sources, with r each row's slopes, and `times` for that product."""
        terms = partial(self._terms, context, block, x, True)
        here = _slopes(terms, block, self._zeros(block))
        return self._evaluation(here, self.features(block), times)

    def hessian(
        self, times: Product, context: Context, x: jax.Array, block: Block
    ) -> ArrayEvaluation[jax.Array]:
        """With XᵀWX too, where W is each row's Hessian in the inner variables."""
        terms = partial(self._terms, context, block, x, True)
        here, curvatures = self._curvatures(terms, block, self._zeros(block))
        features = self.features(block)

        def pair(j: int, k: int) -> jax.Array:
            weights = curvatures[k][self.edges[j] : self.edges[j + 1]]
            products = _weighted_products(features[j], weights, features[k], j == k)
            return self.inner[k].flattened(self.inner[j].flattened(products), 1)

        groups = list(self._groups.values())
        lower = [
            [sum(pair(j, k) for j in rows for k in columns) for columns in groups[: number + 1]]
            for number, rows in enumerate(groups)
        ]
        blocks = [
            row + [jnp.transpose(below[number]) for below in lower[number + 1 :]]
            for number, row in enumerate(lower)
        ]
        return self._evaluation(here, features, times)._replace(hessian=jnp.block(blocks))

    def chained(
        self, context: Context, x: jax.Array, here: ArrayEvaluation[jax.Array]
    ) -> ArrayEvaluation[jax.Array]:
        """Derivatives in the sources, as derivatives in x."""
        if self._sources == self._reads.free_leaves:
            return here

        def sources(x: jax.Array) -> jax.Array:
            parts = self._reads.values(self._sources, self._reads.arguments(context, x))
            return jnp.concatenate([part.ravel() for part in parts], dtype=float)

        def pulled(x: jax.Array, slopes: jax.Array) -> jax.Array:
            return jax.vjp(sources, x)[1](slopes)[0]

        gradient = pulled(x, here.gradient)
        if not here.hessian.size:
            return here._replace(gradient=gradient, hessian=jnp.zeros((len(x), 0)))
        by_row = jax.vmap(partial(pulled, x))
        hessian = by_row(by_row(here.hessian).T) + jax.jacfwd(pulled)(x, here.gradient)
        return here._replace(gradient=gradient, hessian=hessian)

    def _zeros(self, block: Block) -> list[jax.Array]:
        return [jnp.zeros((inner.size, block.rows)) for inner in self.inner]

    def _terms(
        self,
        context: Context,
        block: Block,
        x: jax.Array,
        as_shifts: bool,
        variables: list[jax.Array],
    ) -> jax.Array:
        """Each row's `nll`. The `variables` are the results of its reads, or are added to them."""
        reads = self._reads
        parameters = reads.arguments(context, x)

        def term(variables: list[jax.Array], row: Sequence[Array]) -> jax.Array:
            arguments = [*parameters, *row]
            results = [
                result
                for inner, flat in zip(self.inner, variables)
                for result in reads.shaped(flat, inner.reads)
            ]
            if as_shifts:
                results = list(map(lax.add, reads.results(arguments), results))
            return reads.term(results, arguments).astype(float)

        return jax.vmap(term, (-1, 0))(variables, block.columns)

    def _curvatures(
        self, terms: Terms, block: Block, variables: list[jax.Array]
    ) -> tuple[_Slopes, list[jax.Array]]:
        """With the change in each of the slopes along every inner variable."""
        seeds = np.split(np.eye(self.inner_size)[..., None], self.edges[1:-1], axis=1)
        *here, curvatures = expansion(lambda z: block.weighted_sum(terms(z)), variables, seeds)
        return _Slopes(*here), curvatures

    def _evaluation(
        self, here: _Slopes, features: list[jax.Array], times: Product
    ) -> ArrayEvaluation[jax.Array]:
        def slope(j: int) -> jax.Array:
            product = times(here.slopes[j].astype(features[j].dtype), features[j])
            return self.inner[j].flattened(product).astype(float)

        gradient = jnp.concatenate([sum(map(slope, group)) for group in self._groups.values()])
        return Evaluation(here.value, here.magnitude, gradient, jnp.zeros((len(gradient), 0)))


def _typed(inner: Inner, features: jax.Array) -> jax.Array:
    """JAX multiplies integers by floats as they are."""
    is_dense = inner.kind is Kind.PRODUCT
    return features.astype(aval(inner.reads[0].result).dtype) if is_dense else features


def _slopes(terms: Terms, block: Block, variables: list[jax.Array]) -> _Slopes:
    loss = jax.value_and_grad(lambda each: block.weighted_sum(terms(each)), has_aux=True)
    (value, magnitude), slopes = loss(variables)
    return _Slopes(value, magnitude, slopes)


def row_sums(slopes: jax.Array, features: jax.Array) -> jax.Array:
    """`slopes @ features` in a form that XLA vectorises on a CPU, as it may not for one slope."""
    if len(slopes) > 1 or _HAS_QUICK_VECTOR_PRODUCTS:
        return slopes @ features
    parts = gcd(len(features), _ROWS_AT_ONCE)
    pairs = zip(slopes.reshape(parts, -1, 1), features.reshape(parts, -1, features.shape[1]))
    return lax.optimization_barrier(sum(a * b for a, b in pairs)).sum(0, keepdims=True)


def _weighted_products(
    left: jax.Array, weights: jax.Array, right: jax.Array, symmetric: bool = False
) -> jax.Array:
    """Σₙ left[n, a] weights[j, k, n] right[n, b], with axes (j, a, k, b).

    It is `symmetric` if the two sides are the same, and then takes a half or a quarter of the work.
    """
    if left.shape[1] > right.shape[1]:  # the narrower side is the one to copy
        return _weighted_products(right, weights.swapaxes(0, 1), left).transpose(2, 3, 0, 1)
    *outputs, rows = weights.shape
    flat = weights.reshape(-1, rows).astype(right.dtype)
    left = left.astype(right.dtype)
    width = left.shape[1]
    places = None
    if symmetric and len(flat) > 1:
        numbers = np.arange(len(flat)).reshape(outputs)
        needed, places = np.unique(np.minimum(numbers, numbers.T), return_inverse=True)
        flat = flat[needed]
    if places is not None and width < 2 * len(flat):  # the pairs of features are narrower still
        product = _sums_of_squares(flat, left)
    else:
        scaled = flat.T[:, :, None] * left[:, None, :]
        # Left to itself, XLA folds the transpose into a slower product.
        product = lax.optimization_barrier(scaled.reshape(rows, -1).T) @ right
        product = product.reshape(len(flat), width, -1)
    product = product if places is None else product[places]
    return product.reshape(*outputs, width, -1).swapaxes(1, 2).astype(float)


def _sums_of_squares(weights: jax.Array, features: jax.Array) -> jax.Array:
    """Σₙ weights[j, n] features[n, a] features[n, b], from strips that cover the upper triangle."""
    rows, width = features.shape
    places = np.empty((width, width), int)
    strips = []
    count = 0
    for own in np.array_split(np.arange(width), min(_STRIPS, width)):
        first, last = own[0], own[-1] + 1
        pairs = (features[:, first:last, None] * features[:, None, first:]).reshape(rows, -1)
        strips.append(weights @ pairs)
        places[first:last, first:] = count + np.arange(pairs.shape[1]).reshape(len(own), -1)
        count += pairs.shape[1]
    return jnp.hstack(strips)[:, np.triu(places) + np.triu(places, 1).T]
