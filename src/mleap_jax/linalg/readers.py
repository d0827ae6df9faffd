"""The linear maps from a vector u to the rows' own variables, and back from their Hessians.

Rows lie along the last axis of every array here. Each map is a pytree, for kernels to apply too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from jax.tree_util import register_dataclass

from ..common import Floats, Indices, namespace
from .pattern import add_up, refuse_if_dense


@register_dataclass
@dataclass(frozen=True, eq=False)
class Pick:
    """z = u[`entries`], with one entry for each row."""

    entries: Indices

    def read(self, u: Floats) -> Floats:
        return u.take(self.entries, axis=-1)

    def transpose(self, slopes: Floats, size: int) -> Floats:
        return add_up(self.entries, slopes, size)

    @cached_property
    def levels(self) -> tuple[Indices, Indices]:
        """The distinct entries, and each row's position among them."""
        return np.unique(self.entries, return_inverse=True)


@register_dataclass
@dataclass(frozen=True, eq=False)
class Product:
    """z = u[`entries`] @ `features`."""

    entries: Indices
    features: Floats

    def read(self, u: Floats) -> Floats:
        return u[..., self.entries] @ self.features

    def transpose(self, slopes: Floats, size: int) -> Floats:
        return add_up(self.entries, slopes @ self.features.T, size)


Reader = Pick | Product


class Pair(Protocol):
    """Two of a row's variables."""

    def places(self) -> tuple[Indices, Indices]:
        """The rows and columns of the Hessian that they bear on, which broadcast together."""

    def summed(self, second_derivatives: Floats) -> Floats:
        """What those of the rows add to each place."""

    def by_row(self, matrix: Floats) -> Floats:
        """The transpose of `summed`."""


@register_dataclass
@dataclass(frozen=True)
class _TwoPicks:
    first: Pick
    second: Pick

    def places(self) -> tuple[Indices, Indices]:
        return self.first.entries, self.second.entries

    def summed(self, second_derivatives: Floats) -> Floats:
        return second_derivatives

    def by_row(self, matrix: Floats) -> Floats:
        return matrix


@register_dataclass
@dataclass(frozen=True)
class _ProductAndPick:
    product: Product
    levels: Indices  # those of the pick, as is the next
    codes: Indices

    def places(self) -> tuple[Indices, Indices]:
        return self.product.entries[:, None], self.levels

    def summed(self, second_derivatives: Floats) -> Floats:
        terms = self.product.features * second_derivatives
        return add_up(self.codes, terms, len(self.levels))[:, :-1]

    def by_row(self, matrix: Floats) -> Floats:
        return _column_sums(matrix[:, self.codes], self.product.features)


@register_dataclass
@dataclass(frozen=True)
class _TwoProducts:
    first: Product
    second: Product

    def places(self) -> tuple[Indices, Indices]:
        refuse_if_dense(len(self.first.entries))
        return self.first.entries[:, None], self.second.entries

    def summed(self, second_derivatives: Floats) -> Floats:
        return (self.first.features * second_derivatives) @ self.second.features.T

    def by_row(self, matrix: Floats) -> Floats:
        return _column_sums(self.first.features, matrix @ self.second.features)


def _column_sums(first: Floats, second: Floats) -> Floats:
    return namespace(first).einsum("jn,jn->n", first, second)


def pair(first: Reader, second: Reader) -> Pair:
    if isinstance(first, Pick):
        return _TwoPicks(first, second) if isinstance(second, Pick) else pair(second, first)
    if isinstance(second, Pick):
        return _ProductAndPick(first, *second.levels)
    return _TwoProducts(first, second)
