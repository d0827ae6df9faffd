"""Quicker derivatives where parameters reach a row only through linear predictors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from math import gcd
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ..common import Array, Indices
from ..constraints import real
from ..execution.blocks import Block
from ..parameters import Layout, Leaf
from ..tracing.jaxprs import aval, bind, interpret
from ..tracing.predictors import Predictor, find_predictors
from ..tracing.traced import Traced
from .formula import Context, within
from .generic import off_zero
from .queries import ArrayEvaluation, Evaluation, Focus

_ROWS_AT_ONCE = 8  # added up in registers; more would take longer to compile, and gain nothing

Product = Callable[[jax.Array, jax.Array], jax.Array]  # of two matrices


class _Inner(NamedTuple):
    """Some of the variables in which each row's Hessian is formed.

    They are one predictor, or else a run of parameters that are not in any.
    """

    coordinates: slice
    size: int
    predictor: Predictor | None = None


class RowDerivatives(NamedTuple):
    """The loss, and as many of each row's derivatives in its inner variables as were asked for."""

    value: jax.Array
    magnitude: jax.Array
    slopes: jax.Array | None = None  # (variable, row)
    bends: jax.Array | None = None  # (variable, variable, row)


class _Slopes(NamedTuple):
    """The loss, and for each `_Inner` what makes up its gradient."""

    value: jax.Array
    magnitude: jax.Array
    slopes: list[jax.Array]  # (inner variable, row)
    features: list[jax.Array]  # (row, feature)


class Linear:
    """A traced `nll`, seen as a function of its linear predictors and its other parameters."""

    def __init__(self, nll: Traced, layout: Layout) -> None:
        self._nll, self._layout, self.is_sparse = nll.dense or nll, layout, nll.dense is not None
        unconstrained = [leaf.constraint == real and leaf.free is None for leaf in layout.leaves]
        self.predictors = find_predictors(self._nll.jaxpr, unconstrained)
        inputs = list(zip(self._nll.jaxpr.invars, nll.jaxpr.invars))[len(layout.leaves) :]
        self._sparse = {a: k for k, (a, b) in enumerate(inputs) if aval(a).ndim > aval(b).ndim}
        found = {id(eqn) for each in self.predictors for eqn in each.equations}
        others = (eqn for eqn in self._nll.jaxpr.eqns if id(eqn) not in found)
        if any(atom is row for eqn in others for atom in eqn.invars for row in self._sparse):
            self.predictors = []  # a sparse row can be left out only if nothing else needs it
        self._inner = [
            _Inner(layout.leaves[each.leaf].coordinates, each.size, each)
            for each in self.predictors
        ]
        linear = {each.leaf for each in self.predictors}
        for is_linear, run in groupby(enumerate(layout.leaves), lambda pair: pair[0] in linear):
            spans = [leaf.coordinates for _, leaf in run]
            if not is_linear and (size := spans[-1].stop - spans[0].start):
                self._inner.append(_Inner(slice(spans[0].start, spans[-1].stop), size))
        self._inner.sort(key=lambda inner: inner.coordinates.start)
        self._edges = np.cumsum([0] + [inner.size for inner in self._inner])
        self.inner_size = int(self._edges[-1])
        # Inner variables that share their coordinates are different predictors of one leaf.
        starts = [inner.coordinates.start for inner in self._inner]
        self._groups = [list(run) for _, run in groupby(range(len(starts)), starts.__getitem__)]

    @cached_property
    def sparse_columns(self) -> list[int | None]:
        """For each `_Inner`, the column of the data that holds its features, if they are sparse."""
        predictors = (inner.predictor for inner in self._inner)
        return [None if each is None else self._sparse.get(each.features) for each in predictors]

    def factors(self) -> Iterator[tuple[Indices, slice, Hashable]]:
        """For each `_Inner`: its coordinates by feature and variable, and where its variables are.

        Last comes a key that is the same for those with the same coordinates.
        """
        for (span, size, predictor), first in zip(self._inner, self._edges.tolist()):
            every, by_column = np.arange(span.start, span.stop), predictor and predictor.axis == 1
            coordinates = every.reshape(size, -1).T if by_column else every.reshape(-1, size)
            yield coordinates, slice(first, first + size), (span.start, by_column)

    def features(self, context: Context, block: Block, x: jax.Array) -> list[jax.Array]:
        """Those that multiply each `_Inner`, by row; ones in the place of any that are sparse."""
        return self._loss(context, block, x, self._zeros(block))[1][1]

    def by_row(
        self, order: int, context: Context, block: Block, x: jax.Array, predictors: jax.Array
    ) -> RowDerivatives:
        """Given each variable's value if it is a sparse predictor, and otherwise zeros."""
        shifts = jnp.split(predictors, self._edges[1:-1])
        if order == 0:
            value, (magnitude, _) = self._loss(context, block, x, shifts)
            return RowDerivatives(value, magnitude)
        if order == 1:
            here, bends = self._slopes(context, block, x, shifts), None
        else:
            here, parts = self._bends(context, block, x, shifts)
            bends = jnp.concatenate(parts, axis=1)
        return RowDerivatives(here.value, here.magnitude, jnp.concatenate(here.slopes), bends)

    def bent(
        self, context: Context, block: Block, x: jax.Array, predictors: jax.Array, moves: jax.Array
    ) -> jax.Array:
        """The change in each row's slopes as its variables make these `moves`."""
        return jax.jvp(
            lambda p: self.by_row(1, context, block, x, p).slopes, (predictors,), (moves,)
        )[1]

    def _run(
        self,
        args: Sequence[jax.Array],
        replace: Callable[[Predictor, JaxprEqn, list[jax.Array]], jax.Array | None],
    ) -> jax.Array:
        """`nll`, with each predictor replaced by what `replace` makes of its operands."""
        predictors = {id(eqn): each for each in self.predictors for eqn in each.equations}

        def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
            result = replace(predictors[id(eqn)], eqn, inputs) if id(eqn) in predictors else None
            return None if result is None else [result.astype(aval(eqn.outvars[0]).dtype)]

        return interpret(self._nll.jaxpr, self._nll.consts, args, rule)[0]

    def narrowed(self, focus: Focus, *args: jax.Array) -> jax.Array:
        """`nll`, reading only those columns of a row that `focus` names."""

        def product(each: Predictor, eqn: JaxprEqn, inputs: list[jax.Array]) -> jax.Array | None:
            row, vector = _operands(each, eqn, inputs)
            if vector.ndim > 1:
                return None
            column = within(focus.coordinates, self._layout.leaves[each.leaf].coordinates)
            moved = lax.stop_gradient(vector).at[column].get(mode="clip") + focus.move
            weights = jnp.where(column < len(vector), moved, 0).astype(vector.dtype)
            return row.at[column].get(mode="clip") @ weights

        return self._run(args, product)

    def gradient(
        self, context: Context, block: Block, x: jax.Array, times: Product
    ) -> ArrayEvaluation[jax.Array]:
        """Xᵀr, with r each row's slopes in the inner variables, and `times` for that product."""
        return self._evaluation(self._slopes(context, block, x, self._zeros(block)), times)

    def hessian(
        self, context: Context, block: Block, x: jax.Array, times: Product
    ) -> ArrayEvaluation[jax.Array]:
        """With XᵀWX too, where W is each row's Hessian in the inner variables."""
        (here, bends), edges = self._bends(context, block, x, self._zeros(block)), self._edges

        def pair(j: int, k: int) -> jax.Array:
            weights = bends[k][edges[j] : edges[j + 1]]
            block = _weighted_products(here.features[j], weights, here.features[k], j == k)
            return _as_coordinates(self._inner[k], _as_coordinates(self._inner[j], block), 1)

        groups = self._groups
        lower = [
            [sum(pair(j, k) for j in rows for k in columns) for columns in groups[: number + 1]]
            for number, rows in enumerate(groups)
        ]
        blocks = [
            row + [jnp.transpose(below[number]) for below in lower[number + 1 :]]
            for number, row in enumerate(lower)
        ]
        return self._evaluation(here, times)._replace(hessian=jnp.block(blocks))

    def _zeros(self, block: Block) -> list[jax.Array]:
        return [jnp.zeros((inner.size, block.rows)) for inner in self._inner]

    def _loss(
        self, context: Context, block: Block, x: jax.Array, shifts: list[jax.Array]
    ) -> tuple[jax.Array, tuple[jax.Array, list[jax.Array]]]:
        x = x if context.l1_mask is None else off_zero(x)
        by_row = jax.vmap(lambda *each: self._term(context, x, *each), (-1, 0))
        terms, features = by_row(shifts, block.columns)
        value, magnitude = block.weighted_sum(terms)
        return value, (magnitude, features)

    def _slopes(
        self, context: Context, block: Block, x: jax.Array, shifts: list[jax.Array]
    ) -> _Slopes:
        loss = jax.value_and_grad(partial(self._loss, context, block, x), has_aux=True)
        (value, (magnitude, features)), slopes = loss(shifts)
        return _Slopes(value, magnitude, slopes, features)

    def _bends(
        self, context: Context, block: Block, x: jax.Array, shifts: list[jax.Array]
    ) -> tuple[_Slopes, list[jax.Array]]:
        """With the change in each of the slopes along every inner variable."""

        def bend(direction: Sequence[Array]) -> tuple[_Slopes, list[jax.Array]]:
            slopes = partial(self._slopes, context, block, x)
            here, change = jax.jvp(slopes, (shifts,), (list(map(spread, direction)),))
            return here, change.slopes

        def spread(direction: Array) -> jax.Array:
            return jnp.broadcast_to(direction[:, None], (len(direction), block.rows))

        units = np.split(np.eye(self.inner_size), self._edges[1:-1], axis=1)
        return jax.vmap(bend, out_axes=(None, 0))(units)

    def _evaluation(self, here: _Slopes, times: Product) -> ArrayEvaluation[jax.Array]:
        def slope(j: int) -> jax.Array:
            product = times(here.slopes[j].astype(here.features[j].dtype), here.features[j])
            return _as_coordinates(self._inner[j], product).astype(float)

        gradient = jnp.concatenate([sum(map(slope, group)) for group in self._groups])
        return Evaluation(here.value, here.magnitude, gradient, jnp.zeros((len(gradient), 0)))

    def _term(
        self, context: Context, x: jax.Array, shifts: list[jax.Array], row: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, list[jax.Array]]:
        """One row's `nll` with each inner variable shifted, and the features that multiply each."""
        features = [jnp.ones(1)] * len(self._inner)
        numbers = {id(inner.predictor): k for k, inner in enumerate(self._inner)}

        def free(leaf: Leaf) -> jax.Array:
            first, last = leaf.coordinates.start, leaf.coordinates.stop
            for (span, _, predictor), shift in zip(self._inner, shifts):
                if predictor is None and span.start <= first < span.stop:
                    return lax.add(x[first:last], shift[first - span.start : last - span.start])
            return x[first:last]

        def product(each: Predictor, eqn: JaxprEqn, inputs: list[jax.Array]) -> jax.Array:
            data, number = _operands(each, eqn, inputs)[0], numbers[id(each)]
            if each.features in self._sparse:  # the shift is all of it
                return shifts[number].reshape(aval(eqn.outvars[0]).shape)
            (result,) = bind(eqn, inputs, eqn.params)
            features[number] = data.astype(result.dtype)
            return lax.add(result, shifts[number].reshape(result.shape).astype(result.dtype))

        params = [
            leaf.constrain(free(leaf), context.anchor).astype(aval(variable).dtype)
            for leaf, variable in zip(self._layout.leaves, self._nll.jaxpr.invars)
        ]
        return self._run([*params, *row], product).astype(float), features


def _operands(
    predictor: Predictor, eqn: JaxprEqn, inputs: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The data and the parameter, whichever way round they were written."""
    side = int(eqn.invars[1] is predictor.features)
    return inputs[side], inputs[1 - side]


def row_sums(slopes: jax.Array, features: jax.Array) -> jax.Array:
    """`slopes @ features` in a form that XLA vectorises on a CPU, as it may not for one slope."""
    if len(slopes) > 1:
        return slopes @ features
    parts = gcd(len(features), _ROWS_AT_ONCE)
    pairs = zip(slopes.reshape(parts, -1, 1), features.reshape(parts, -1, features.shape[1]))
    return lax.optimization_barrier(sum(a * b for a, b in pairs)).sum(0, keepdims=True)


def _weighted_products(
    left: jax.Array, weights: jax.Array, right: jax.Array, symmetric: bool = False
) -> jax.Array:
    """Σₙ left[n, a] weights[j, k, n] right[n, b], with axes (j, a, k, b).

    Weights that are `symmetric` in j and k take half the work.
    """
    if left.shape[1] > right.shape[1]:  # the narrower side is the one to copy
        return _weighted_products(right, weights.swapaxes(0, 1), left).transpose(2, 3, 0, 1)
    *outputs, rows = weights.shape
    flat, places = weights.reshape(-1, rows).T, None
    if symmetric and flat.shape[1] > 1:
        numbers = np.arange(flat.shape[1]).reshape(outputs)
        needed, places = np.unique(np.minimum(numbers, numbers.T), return_inverse=True)
        flat = flat[:, needed]
    scaled = flat.astype(right.dtype)[:, :, None] * left.astype(right.dtype)[:, None, :]
    # Left to itself, XLA folds the transpose into a slower product.
    product = lax.optimization_barrier(scaled.reshape(rows, -1).T) @ right
    product = product.reshape(flat.shape[1], left.shape[1], -1)
    product = product if places is None else product[places]
    return product.reshape(*outputs, left.shape[1], -1).swapaxes(1, 2).astype(float)


def _as_coordinates(inner: _Inner, array: jax.Array, axis: int = 0) -> jax.Array:
    """Merge the axes (output, feature), from `axis` on, in the order of the leaf's own entries."""
    if inner.predictor is not None and inner.predictor.axis == 0:
        array = array.swapaxes(axis, axis + 1)
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])
