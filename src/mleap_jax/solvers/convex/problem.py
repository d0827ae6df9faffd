"""The problem, and a solution or a guess at one."""

from typing import NamedTuple

import numpy as np

from ...atoms.sites import Kind
from ...common import Floats, Indices, Mask
from ...linalg.sparsity import Sparsity
from ...matrices import Matrix

ROUNDING = 100 * np.finfo(float).eps
INSIDE = 1e-9  # by which a multiplier must be within its range, for its atom to hold the minimum


class Rows(NamedTuple):
    """The numbers `offsets + slopes @ d`. A maximum has become constraints, so none is a `MAX`."""

    offsets: Floats
    slopes: Matrix
    kinds: Indices
    owners: Indices  # equal for the numbers of one norm
    lengths: Floats  # of the slopes
    errors: Floats  # rounding, in the offsets

    def among(self, chosen: np.ndarray) -> "Rows":
        is_all = chosen.dtype == bool and chosen.all()
        return self if is_all else Rows(*(part[chosen] for part in self))

    @property
    def are_kinks(self) -> Mask:
        return self.kinds <= Kind.NORM

    def sizes(self, numbers: Floats) -> Floats:
        return sizes(numbers, self.kinds, self.owners)

    def inner(self, first: Floats, second: Floats) -> Floats:
        return inner(first, second, self.kinds, self.owners)

    def at(self, step: Floats) -> Floats:
        return self.offsets + self.slopes @ step

    def allowance(self, step: Floats) -> Floats:
        """The size that rounding may leave of each atom's argument after this step."""
        return self.sizes(self.errors + ROUNDING * self.lengths * np.abs(step).max(initial=0))


def inner(first: Floats, second: Floats, kinds: Indices, owners: Indices) -> Floats:
    """For each number, the sum of these products over its norm, or else its own product."""
    products = first * second
    in_norms = kinds == Kind.NORM
    if in_norms.any():
        own = owners[in_norms]
        products[in_norms] = np.bincount(own, products[in_norms])[own]
    return products


def sizes(numbers: Floats, kinds: Indices, owners: Indices) -> Floats:
    """For each number, the length of those of its norm, or else its own."""
    if not (kinds == Kind.NORM).any():
        return np.abs(numbers)
    return np.sqrt(inner(numbers, numbers, kinds, owners))


class Problem(NamedTuple):
    """gradient·d + ½ dᵀ hessian d + the kinks, each of weight 1, within the constraints."""

    gradient: Floats
    hessian: Matrix
    rows: Rows
    sparsity: Sparsity | None = None  # which may hold the normal equations, and has its ordering

    def gain(self, step: Floats) -> float:
        """The fall from d = 0."""
        rows = self.rows
        change = rows.slopes @ step
        after = rows.offsets + change
        # Subtracting the sizes would lose the change in a kink that is far off.
        total = rows.sizes(after) + rows.sizes(rows.offsets)
        rises = change * (after + rows.offsets) / np.where(total > 0, total, 1)
        smooth = step @ (self.gradient + self.hessian @ step / 2)
        return -float(smooth + rises[rows.are_kinks].sum())

    def slope(self, step: Floats, multipliers: Floats) -> Floats:
        """That of the Lagrangian."""
        return np.asarray(self.gradient + self.hessian @ step + multipliers @ self.rows.slopes)


class Minimum(NamedTuple):
    step: Floats
    multipliers: Floats  # of a kink that does not hold, the direction of its argument
    held: Mask
    # Some direction is flat, and an atom that is met but does not hold may bound it.
    cornered: bool = False
    gap: float = 0.0  # by which the true minimum may be lower
