"""The kinds of atom, and the smooth function that stands for each once its multipliers are given.

Every h is the largest of s·c over a set of signs s: an interval for |c|, a ball for a norm, a
simplex for a maximum and a half-line for a constraint. With s·c in its place, a function is in
Griewank's abs-normal form, and is its own Lagrangian.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from ..common import Indices
from ..tracing.jaxprs import aval

Read = Callable[[Var | Literal], Any]  # the value of an operand of this equation or an earlier one


class Kind(IntEnum):
    """That of one number in an argument."""

    ABS = 0
    NORM = 1
    MAX = 2  # it is measured from the largest, and so is at most 0
    AT_MOST = 3
    EQUAL = 4


class Given(NamedTuple):
    """Numbers in the order of the arguments."""

    signs: Any
    curvatures: Any  # of a norm across its own direction, or else 0
    shifts: Any  # added to its atom, so that the slope in a shift is that atom's weight

    def part(self, place: slice, dtype: np.dtype) -> "Given":
        return Given(*(jnp.asarray(each[place], dtype) for each in self))


class Evaluated(NamedTuple):
    arguments: jax.Array
    outputs: list[jax.Array] | None = None  # None leaves the equation as it is


@dataclass(frozen=True, eq=False)
class Site(ABC):
    """An equation that makes atoms."""

    eqn: JaxprEqn

    @property
    def result(self) -> jax.core.ShapedArray:
        return aval(self.eqn.outvars[0])

    @property
    @abstractmethod
    def kinds(self) -> Indices: ...

    @property
    def owners(self) -> Indices:
        """For each number, the first of those that belong to the same atom."""
        return np.arange(len(self.kinds))

    @abstractmethod
    def evaluated(self, read: Read, given: Given | None) -> Evaluated: ...


class Absolute(Site):
    """`abs`, or `max` or `min` of two, since max(b, c) = (b + c + |b − c|) / 2."""

    @property
    def kinds(self) -> Indices:
        return np.full(self.result.size, Kind.ABS)

    def evaluated(self, read: Read, given: Given | None) -> Evaluated:
        shape = self.result.shape
        operands = (jnp.broadcast_to(read(atom), shape) for atom in self.eqn.invars)
        first, *second = (each.astype(self.result.dtype) for each in operands)
        argument = first - second[0] if second else first
        if given is None:
            return Evaluated(argument)
        signs = given.signs.reshape(shape)
        shifts = given.shifts.reshape(shape)
        if not second:
            return Evaluated(argument, [times(signs, first) + shifts])
        half = 0.5 if self.eqn.primitive.name == "max" else -0.5
        share = 0.5 + half * signs
        mixture = times(share, first) + times(1 - share, second[0])
        return Evaluated(argument, [mixture + half * shifts])


class Largest(Site):
    """The `max` or `min` of an array."""

    @property
    def kinds(self) -> Indices:
        return np.full(aval(self.eqn.invars[0]).size, Kind.MAX)

    @cached_property
    def owners(self) -> Indices:
        shape = aval(self.eqn.invars[0]).shape
        numbers = np.arange(len(self.kinds)).reshape(shape)
        return np.broadcast_to(numbers.min(self.eqn.params["axes"], keepdims=True), shape).ravel()

    def evaluated(self, read: Read, given: Given | None) -> Evaluated:
        side = 1 if self.eqn.primitive.name == "reduce_max" else -1
        argument = side * jnp.asarray(read(self.eqn.invars[0]))
        if given is None:
            return Evaluated(argument)
        terms = times(given.signs, argument.ravel()) + given.shifts
        largest = terms.reshape(argument.shape).sum(self.eqn.params["axes"])
        return Evaluated(argument, [side * largest])


def times(signs: jax.Array, values: jax.Array) -> jax.Array:
    """What a sign of 0 leaves out may be infinite, or have an infinite weight."""
    zeros = lax.full_like(values, 0)
    signs = lax.convert_element_type(signs, zeros.dtype)
    is_left_out = lax.eq(signs, zeros)
    return lax.select(is_left_out, zeros, lax.mul(signs, lax.select(is_left_out, zeros, values)))
