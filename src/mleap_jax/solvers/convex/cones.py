"""Each kind of atom as an interior-point method sees it.

Given a target for its complementary products, each gives the change in its multipliers as
`rest + stiffness × (the change in its arguments)`, and from that the changes in its own variables.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, Mask
from .problem import INSIDE

# A variable that is headed for 0 has a predicted change of −1 times itself, and another has none.
# Both of a degenerate pair have −½, and that atom is better taken not to hold.
_VANISHING = -0.6
BOTH_SIDES = np.array([[1.0], [-1.0]])
BELOW = BOTH_SIDES[1:]


class Change(NamedTuple):
    primal: Floats
    dual: Floats


class Scalars:
    """Arguments that are `sides · parts`: kinks with two parts, or constraints with one.

    A part's slack is its multiplier's distance from one end of its range. Parts and slacks stay
    positive, while their products go to 0.
    """

    def __init__(self, sides: Floats, parts: Floats, slacks: Floats) -> None:
        self._sides = sides
        self._parts = parts
        self._slacks = slacks
        self._ratios = parts / slacks
        self.degree = parts.size

    @classmethod
    def near(cls, sides: Floats, values: Floats, product: float) -> "Scalars":
        if len(sides) == 2:
            parts = np.maximum(sides * values, 0) + product
            return cls(sides, parts, np.ones_like(parts))
        parts = np.maximum(-values, 0)[None] + max(product**0.5, values.max(initial=0))
        # A chain of constraints passes on the sum of all that pull on it.
        return cls(sides, parts, product * len(values) ** 0.5 / parts)

    @property
    def multipliers(self) -> Floats:
        return self._slacks[0] if len(self._sides) == 1 else (self._slacks[1] - self._slacks[0]) / 2

    @cached_property
    def diagonal(self) -> Floats:
        return 1 / self._ratios.sum(axis=0)

    def gap(self, change: Change | None = None, lengths: tuple[float, float] = (0, 0)) -> float:
        parts, slacks = (
            (self._parts, self._slacks) if change is None else self._after(change, lengths)
        )
        return float(np.einsum("ij,ij", parts, slacks))

    def wanted(self, product: float = 0.0, predicted: Change | None = None) -> Floats:
        """The change in the parts, with all else held, that would make each product so much."""
        if predicted is None:
            return -self._parts
        return (product - predicted.primal * predicted.dual) / self._slacks - self._parts

    def rest(self, values: Floats, wanted: Floats) -> Floats:
        return (values - (self._sides * (self._parts + wanted)).sum(axis=0)) * self.diagonal

    def change(self, wanted: Floats, moves: Floats, turns: Floats) -> Change:
        """As the arguments make these `moves`, and the multipliers these `turns`."""
        turns = self._sides * turns
        return Change(wanted + self._ratios * turns, -turns)

    def reach(self, change: Change) -> tuple[float, float]:
        """The longest primal and dual steps."""
        steepest = ((each / own).min() for each, own in zip(change, (self._parts, self._slacks)))
        primal, dual = (-1 / each if each < 0 else np.inf for each in steepest)
        return primal, dual

    def _after(self, change: Change, lengths: tuple[float, float]) -> tuple[Floats, Floats]:
        return self._parts + lengths[0] * change.primal, self._slacks + lengths[1] * change.dual

    def advanced(self, change: Change, lengths: tuple[float, float]) -> "Scalars":
        return Scalars(self._sides, *self._after(change, lengths))

    def guess(self, predicted: Change) -> tuple[Mask, Floats]:
        """Which atoms will hold, by Tapia's indicators, and the multipliers then."""
        held = np.asarray((predicted.primal < _VANISHING * self._parts).all(axis=0))
        if len(self._sides) == 1:
            return held, self.multipliers * held
        landing = self._parts + predicted.primal
        sides = np.where(landing[0] > landing[1], 1.0, -1.0)
        return held, np.where(held, self.multipliers.clip(INSIDE - 1, 1 - INSIDE), sides)


class Norms:
    """A bound t ≥ ‖g‖ on each, and a multiplier ‖y‖ ≤ 1, with Nesterov and Todd's scaling W.

    The formulas are those of Vandenberghe (2010), "The CVXOPT linear and quadratic cone program
    solvers". A vector in the cones holds each one's first entry, and then all the others.
    """

    def __init__(self, owners: Indices, primal: Floats, dual: Floats) -> None:
        """`primal` is (t, g), and `dual` is (1, −y)."""
        self.owners = owners
        self._primal = primal
        self._dual = dual
        self.degree = len(primal) - len(owners)

    @classmethod
    def near(cls, owners: Indices, values: Floats, product: float) -> "Norms":
        bounds = np.sqrt(np.bincount(owners, values**2)) + product
        return cls(owners, np.append(bounds, values), np.append(np.ones(len(bounds)), 0 * values))

    def _split(self, vector: Floats) -> tuple[Floats, Floats]:
        return vector[: self.degree], vector[self.degree :]

    def _dot(self, first: Floats, second: Floats) -> Floats:
        return np.asarray(np.bincount(self.owners, first * second, self.degree), float)

    def _hyperbolic(self, first: Floats, second: Floats) -> Floats:
        (a, u), (b, v) = self._split(first), self._split(second)
        return a * b - self._dot(u, v)

    @cached_property
    def _scaling(self) -> tuple[Floats, Floats, Floats]:
        """W's factor, and the two parts of its unit vector."""
        primal, dual = (np.sqrt(self._hyperbolic(v, v)) for v in (self._primal, self._dual))
        (t, g), (one, z) = self._split(self._primal), self._split(self._dual)
        twice = np.sqrt(2 + 2 * (t * one + self._dot(g, z)) / (primal * dual))
        first = (t / primal + one / dual) / twice
        others = g / (primal * twice)[self.owners] - z / (dual * twice)[self.owners]
        return np.sqrt(primal / dual), first, others

    def _scaled(self, vector: Floats, power: int = 1) -> Floats:
        """W times it, or with a `power` of −1 the inverse."""
        factor, first, others = self._scaling
        head, tail = self._split(vector)
        factor = factor**power
        along = power * self._dot(others, tail)
        lift = power * (head + along / (1 + first))
        tail = factor[self.owners] * (tail + others * lift[self.owners])
        return np.append(factor * (first * head + along), tail)

    @property
    def multipliers(self) -> Floats:
        return -self._dual[self.degree :]

    @cached_property
    def diagonal(self) -> Floats:
        return self._scaling[0][self.owners] ** -2

    @cached_property
    def vectors(self) -> Floats:
        factor, _, others = self._scaling
        return others * (np.sqrt(2 / (1 + 2 * self._dot(others, others))) / factor)[self.owners]

    def gap(self, change: Change | None = None, lengths: tuple[float, float] = (0, 0)) -> float:
        point = self if change is None else self.advanced(change, lengths)
        return float(np.einsum("i,i", point._primal, point._dual))

    def wanted(self, product: float = 0.0, predicted: Change | None = None) -> Floats:
        if predicted is None:
            return -self._primal
        a, u = self._split(self._scaled(predicted.primal, -1))
        b, v = self._split(self._scaled(predicted.dual))
        head = product - a * b - self._dot(u, v)
        tail = -a[self.owners] * v - b[self.owners] * u
        centre = self._scaled(self._dual)
        c, w = self._split(centre)
        first = (c * head - self._dot(w, tail)) / self._hyperbolic(centre, centre)
        others = (tail - first[self.owners] * w) / c[self.owners]
        return self._scaled(np.append(first, others)) - self._primal

    def rest(self, values: Floats, wanted: Floats) -> Floats:
        misses = values - (self._primal + wanted)[self.degree :]
        return self.diagonal * misses - self.vectors * self._dot(self.vectors, misses)[self.owners]

    def change(self, wanted: Floats, moves: Floats, turns: Floats) -> Change:
        """The bounds' changes also follow from the `turns`, but only with cancellation."""
        _, first, others = self._scaling
        head, tail = self._split(wanted)
        along = self._dot(others, moves - tail)
        bounds = head + 2 * first * along / (1 + 2 * self._dot(others, others))
        return Change(np.append(bounds, moves), np.append(np.zeros(self.degree), -turns))

    def reach(self, change: Change) -> tuple[float, float]:
        def within(point: Floats, move: Floats) -> float:
            inside = self._hyperbolic(point, point)
            slope = self._hyperbolic(point, move)
            root = np.sqrt(np.maximum(slope**2 - inside * self._hyperbolic(move, move), 0))
            steepest = ((root - slope) / inside).max()
            return 1 / steepest if steepest > 0 else np.inf

        return within(self._primal, change.primal), within(self._dual, change.dual)

    def advanced(self, change: Change, lengths: tuple[float, float]) -> "Norms":
        primal = self._primal + lengths[0] * change.primal
        return Norms(self.owners, primal, self._dual + lengths[1] * change.dual)

    def guess(self, predicted: Change) -> tuple[Mask, Floats]:
        held = predicted.primal[: self.degree] < _VANISHING * self._primal[: self.degree]
        return held[self.owners], self.multipliers
