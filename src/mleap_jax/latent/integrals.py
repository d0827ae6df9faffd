"""−log ∫ exp(−f) du around a mode: Laplace's approximation, and quadrature's correction to it.

Either depends on θ directly, through the mode, and through the Hessian there. The last is a trace
tr(S dH), and the mode's share follows from one solve.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, TooLargeError
from ..linalg.dense import inverse_root
from ..linalg.pattern import NONE, spared
from ..plan import MOST_WEIGHTS
from .integrand import Integrand
from .integration import Integration
from .modes import Mode
from .nodes import Nodes, product_rule, subdivided
from .summand import Slopes
from .variables import Theta

_NEGLIGIBLE = 1e-20  # a node's share, below which no slope there can matter


@dataclass(eq=False)
class Laplace:
    """With `counts`, each block's part of the loss counts so many times, as in a resample."""

    integrand: Integrand
    theta: Theta
    mode: Mode
    counts: Floats | None = None

    def by(self, integration: Integration) -> "Laplace":
        """The integral around the same mode, by this rule."""
        given = self.integrand, self.theta, self.mode, self.counts
        if integration.nodes == 1:
            return Laplace(*given)
        return Quadrature(*given, integration=integration)

    @cached_property
    def by_block(self) -> Floats:
        """By independent block; and last, the terms that read no latent entry."""
        at_the_mode = self.integrand.independent.at(self.theta, self.mode.u)
        return at_the_mode + np.bincount(self.integrand.owners, spared(self._beyond_the_mode))

    @cached_property
    def _beyond_the_mode(self) -> Floats:
        """What the loss has besides f there, by entry."""
        return self.mode.factor.log_heights

    @cached_property
    def value(self) -> float:
        if self.counts is None:
            return float(self.mode.here.value + self._beyond_the_mode.sum())
        return float(self.by_block @ self._weights)

    @property
    def magnitude(self) -> float:
        return float(self.mode.here.magnitude + np.abs(self._beyond_the_mode).sum())

    @property
    def _weights(self) -> Floats:
        """The terms that read no entry are shared equally among the blocks."""
        assert self.counts is not None
        return np.append(self.counts, self.counts.mean())

    @cached_property
    def gradient(self) -> Floats:
        """In θ's moving entries."""
        slopes = self.with_the_mode_held
        shift = -self.mode.factor.solve(slopes.u)
        still = np.zeros(len(slopes.theta))
        return slopes.theta + self.integrand.hvp(self.theta, self.mode.u, still, shift).theta

    @cached_property
    def slopes_of_f(self) -> Floats:
        """The part of that which leaves out the volume."""
        nothing = np.zeros(self.integrand.pattern.length)
        return self.integrand.pull(self.theta, self.mode.u, nothing, 1.0).theta

    @cached_property
    def with_the_mode_held(self) -> Slopes:
        integrand = self.integrand
        pattern = integrand.pattern
        u = self.mode.u
        inverse = self.mode.factor.inverse()[: pattern.length]
        if self.counts is not None:
            inverse[:-1] *= self.counts[np.append(pattern.blocks, pattern.blocks[pattern.rows])]
        added, trace = self._correction_slopes()
        pulled = integrand.pull(self.theta, u, inverse + trace, float(self.counts is None))
        if self.counts is not None:
            blocks = integrand.independent
            direct = blocks.slopes(self.theta, u[None], np.zeros(1, int), self._weights[None])
            constant = (self._weights[-1] - 1) * blocks.constant_slopes(self.theta, u, 1)
            pulled = Slopes(pulled.theta + direct.theta + constant, pulled.u + direct.u[0])
        return Slopes(pulled.theta + added.theta, pulled.u + added.u)

    def _correction_slopes(self) -> tuple[Slopes, Floats]:
        """Those of what is added to Laplace's value, and its S in ½ tr(S dH)."""
        nothing = np.zeros(())
        return Slopes(nothing, nothing), nothing


class _Pass(NamedTuple):
    """A stack of u, in each of which the blocks of one colour are at one node."""

    nodes: Indices
    colours: Indices
    is_moved: np.ndarray  # by (row, block); nothing is, in a row of padding
    stack: Floats


@dataclass(eq=False)
class Quadrature(Laplace):
    """Each block adds the log-ratio of its integral to Laplace's, with the others at the mode.

    For independent blocks that is adaptive quadrature, and for linked ones a correction. A block's
    nodes are û + R z, where R Rᵀ is the inverse of its part of H.
    """

    integration: Integration = field(kw_only=True)

    @property
    def _members(self) -> Indices:
        return self.integrand.partition.grouping.members

    @cached_property
    def _roots(self) -> Floats:
        absent = self._members == NONE
        blocks = self.mode.here.hessian[self.integrand.block_slots]
        if absent.shape[1] == 1:
            return blocks**-0.5
        return np.asarray(inverse_root(blocks + np.eye(absent.shape[1]) * absent[:, None]))

    def _passes(self, points: Floats, shares: Floats | None = None) -> Iterator[_Pass]:
        """With `shares`, a node that has none stays at the mode: f may have no slope there."""
        partition = self.integrand.partition
        of_block = partition.grouping.colours
        wanted = np.arange(len(points))
        if shares is not None:
            wanted = wanted[(np.abs(shares) > _NEGLIGIBLE).any(axis=1)]
        total = len(wanted) * (of_block.max() + 1)
        for start in range(0, total, partition.step):
            rows = start + np.arange(partition.step)
            colours, places = np.divmod(rows % total, len(wanted))
            nodes = wanted[places]
            is_moved = (colours[:, None] == of_block) & (rows < total)[:, None]
            if shares is not None:
                is_moved &= np.abs(shares[nodes]) > _NEGLIGIBLE
            moves = np.zeros((len(rows), self.integrand.size + 1))
            offsets = np.einsum("bpa,jba->jbp", self._roots, points[nodes])
            moves[:, self._members] = offsets * is_moved[..., None]
            yield _Pass(nodes, colours, is_moved, self.mode.u + moves[:, :-1])

    def _values(self, points: Floats) -> Floats:
        """Each block's terms, by (node, block). Where they overflow, the integrand is nil."""
        values = np.zeros((len(points), len(self._members)))
        for nodes, colours, is_moved, stack in self._passes(points):
            found = self.integrand.partition.values(self.theta, stack, colours)[:, :-1]
            for node, row in zip(nodes, np.where(is_moved, found, 0)):
                values[node] += row
        return np.where(np.isfinite(values), values, np.inf)

    @cached_property
    def posterior(self) -> tuple[Nodes, Floats, Floats]:
        """The nodes, their shares by (node, block), and each block's correction."""
        blocks, width = self._members.shape
        count = self.integration.nodes
        if blocks * count**width > MOST_WEIGHTS:
            raise TooLargeError(
                f"{count}^{width} nodes for each of {blocks:,} blocks would not fit in memory. "
                "Leave out `nodes`, and as many as are needed will be used."
            )
        if count:
            nodes = product_rule(count, width, self.integration.is_stretched)
            rises = self._values(nodes.points)
            rises -= rises[0].copy()
        else:
            at_the_mode = self._values(np.zeros((1, 1, 1)))
            nodes, rises = subdivided(lambda points: self._values(points) - at_the_mode, blocks)
        shares = nodes.log_weights - rises
        if width > 1:  # a place that a block lacks counts as a standard Normal
            shares -= nodes.points[:, 0] ** 2 @ (self._members == NONE).T / 2
        largest = shares.max(axis=0)
        np.exp(shares - largest, out=shares)
        sums = shares.sum(axis=0)
        return nodes, shares / sums, -largest - np.log(sums)

    @cached_property
    def gradient(self) -> Floats:
        """An exact integral does not depend on where its nodes are, so they may as well stay."""
        if self.integration.nodes or self.counts is not None:
            return super().gradient
        return self._correction_slopes()[0].theta + self.slopes_of_f

    @cached_property
    def _beyond_the_mode(self) -> Floats:
        corrections = np.bincount(self._members[:, 0], self.posterior[2], self.integrand.size)
        return self.mode.factor.log_heights + corrections

    def _correction_slopes(self) -> tuple[Slopes, Floats]:
        integrand = self.integrand
        partition = integrand.partition
        members = self._members
        roots = self._roots
        (points, _), shares, _ = self.posterior
        weights = shares - np.eye(len(shares), 1)  # Laplace's value has f at the mode already
        if self.counts is not None:
            weights *= self.counts[integrand.owners[members[:, 0]]]
        constant = partition.constant_slopes(self.theta, self.mode.u, partition.step)
        in_theta = np.zeros(())
        in_u = np.zeros(integrand.size)
        moments: Floats = np.zeros(roots.shape)
        for nodes, colours, is_moved, stack in self._passes(points, weights):
            slopes = partition.slopes(self.theta, stack, colours, spared(weights[nodes] * is_moved))
            in_theta = in_theta + (slopes.theta - len(stack) * constant)
            in_u += slopes.u.sum(axis=0)
            own = spared(slopes.u)[:, members] * is_moved[..., None]
            moments += np.einsum("jba,jbp->bap", points[nodes], own)
        # The nodes move with R, whose change is that of a Cholesky factor.
        moments = _product(moments, roots)
        middle = np.tril(moments) + np.tril(moments, -1).mT
        trace = np.zeros(integrand.pattern.length)
        trace[integrand.block_slots] = -_product(_product(roots, middle), roots.mT)
        trace[NONE] = 0
        return Slopes(in_theta, in_u), trace


def _product(first: Floats, second: Floats) -> Floats:
    """Of many tiny matrices, on which `@` is slower."""
    return np.einsum("bij,bjk->bik", first, second)
