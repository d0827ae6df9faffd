"""Shortcuts for parameters that reach a row only through products such as `x @ beta`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array
from ..constraints import real
from ..parameters import Layout
from .jaxprs import dependants, interpret
from .queries import Evaluation
from .tracing import Traced

_MOST_INNER = 12  # products and other parameters; each row's Hessian in them is formed


class Product(NamedTuple):
    eqn: Any
    side: int  # which operand is the parameter
    coordinates: slice


class Linear:
    def __init__(self, nll: Traced, layout: Layout) -> None:
        self._nll = nll
        parameters = nll.jaxpr.invars[: len(layout.leaves)]
        varying = dependants(nll.jaxpr, parameters)
        self.products: list[Product] = []
        others = np.ones(layout.size, bool)
        for variable, leaf in zip(parameters, layout.leaves):
            uses = [
                Product(eqn, side, leaf.coordinates)
                for eqn in nll.jaxpr.eqns
                for side, operand in enumerate(eqn.invars)
                if operand is variable
            ]
            plain = leaf.constraint == real and leaf.free is None and len(leaf.shape) == 1
            if plain and uses and all(_is_product_with_data(use, varying) for use in uses):
                self.products += uses
                others[leaf.coordinates] = False
        self._others = np.flatnonzero(others)
        self.has_hessian = (
            bool(self.products) and len(self.products) + len(self._others) <= _MOST_INNER
        )

    def _run(self, args: list[Array], replace: Callable[[int, Array, Array], Array]) -> Array:
        """`nll`, with the kth product replaced by `replace(k, row, parameter)`."""
        numbers = {id(product.eqn): k for k, product in enumerate(self.products)}

        def rule(eqn: Any, inputs: list[Array]) -> list[Array] | None:
            if id(eqn) not in numbers:
                return None
            side = self.products[numbers[id(eqn)]].side
            result = replace(numbers[id(eqn)], inputs[1 - side], lax.stop_gradient(inputs[side]))
            return [result.astype(eqn.outvars[0].aval.dtype)]

        return interpret(self._nll.jaxpr, self._nll.consts, args, rule)[0]

    def narrowed(self, index: Array, move: Array, *args: Array) -> Array:
        """`nll` from the columns at `index` alone: x is zero elsewhere, and moved by `move`."""

        def product(k: int, row: Array, vector: Array) -> Array:
            column = within(index, self.products[k].coordinates)
            weights = jnp.where(column < len(vector), vector.at[column].get(mode="clip") + move, 0)
            return row.at[column].get(mode="clip") @ weights.astype(vector.dtype)

        return self._run(list(args), product)

    def hessian(
        self, params: Callable[[Array], list[Array]], columns: Any, weights: Array, x: Array
    ) -> Evaluation:
        """XᵀWX, with W each row's Hessian in the products and the other parameters."""
        count, others = len(self.products), self._others

        def term(inner: Array, *row: Array) -> tuple[Array, list[Array]]:
            features: dict[int, Array] = {}

            def product(k: int, row: Array, vector: Array) -> Array:
                features[k] = row
                return row @ vector + inner[k].astype(vector.dtype)

            value = self._run([*params(x.at[others].add(inner[count:])), *row], product)
            return value.astype(float), [features[k] for k in range(count)]

        def slope(inner: Array, *row: Array) -> Any:
            (value, features), gradient = jax.value_and_grad(term, has_aux=True)(inner, *row)
            return gradient, (value, gradient, features)

        by_row = jax.vmap(
            lambda *row: jax.jacfwd(slope, has_aux=True)(jnp.zeros(count + len(others)), *row)
        )
        bends, (terms, slopes, features) = by_row(*columns)
        terms, slopes, bends = (
            weights * terms,
            weights[:, None] * slopes,
            weights[:, None, None] * bends,
        )
        gradient = jnp.zeros(len(x)).at[others].add(slopes[:, count:].sum(0))
        hessian = (
            jnp.zeros((len(x), len(x)))
            .at[np.ix_(others, others)]
            .add(bends[:, count:, count:].sum(0))
        )
        for k, (left, (*_, rows)) in enumerate(zip(features, self.products)):
            dtype = jnp.result_type(left, jnp.float32)
            gradient = gradient.at[rows].add(slopes[:, k].astype(dtype) @ left)
            cross = bends[:, k, count:].T.astype(dtype) @ left
            hessian = hessian.at[others, rows].add(cross).at[rows, others].add(cross.T)
            for j, (right, (*_, across)) in enumerate(zip(features, self.products)):
                # Left to itself, XLA folds the transpose into a slower product.
                block = lax.optimization_barrier(left.T * bends[:, k, j].astype(dtype)) @ right
                hessian = hessian.at[rows, across].add(block)
        return Evaluation(terms.sum(), jnp.abs(terms).sum(), gradient, hessian)


def _is_product_with_data(use: Product, varying: set[Any]) -> bool:
    if use.eqn.primitive.name != "dot_general" or use.eqn.outvars[0].aval.shape:
        return False
    other = use.eqn.invars[1 - use.side]
    return len(other.aval.shape) == 1 and not hasattr(other, "val") and other not in varying


def within(index: Array, part: slice) -> Array:
    """`index` relative to `part`, and one past its end for what lies outside it."""
    inside = (index >= part.start) & (index < part.stop)
    return jnp.where(inside, index - part.start, part.stop - part.start)
