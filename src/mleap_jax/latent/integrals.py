"""−log ∫ exp(−f) du around a mode: Laplace's approximation, and adaptive Gauss–Hermite quadrature.

Either depends on θ directly, through the mode, and through the Hessian there. The last is a trace
tr(S dH), and the mode's share follows from one solve.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ..common import Floats, TooLargeError
from ..linalg.dense import inverse_root
from ..linalg.pattern import NONE, spared
from .integrand import Integrand
from .modes import Mode
from .summand import Slopes
from .variables import Theta

_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
_NUMBERS_AT_ONCE = 2**17  # in the rows of all the nodes that one pass evaluates
_MOST_WEIGHTS = 2**27  # one for each block and node, which is 1 GiB


@dataclass(eq=False)
class Laplace:
    """With `counts`, each block's part of the loss counts so many times, as in a resample."""

    integrand: Integrand
    theta: Theta
    mode: Mode
    counts: Floats | None = None

    @cached_property
    def _volumes(self) -> Floats:
        """By entry."""
        return np.log(self.mode.factor.pivots) / 2 - _LOG_ROOT_TWO_PI

    @cached_property
    def by_block(self) -> Floats:
        """And last, the terms that read no latent entry."""
        volumes = self.integrand.block_sums(spared(self._volumes[None]))[0]
        return self._at_nodes() + volumes

    def _at_nodes(self) -> Floats:
        return self.integrand.by_block(self.theta, self.mode.u[None])[0]

    @cached_property
    def value(self) -> float:
        if self.counts is None:
            return float(self.mode.here.value + self._volumes.sum())
        return float(self.by_block @ self._weights)

    @property
    def magnitude(self) -> float:
        return float(self.mode.here.magnitude + np.abs(self._volumes).sum())

    @property
    def _weights(self) -> Floats:
        """The terms that read no entry are shared equally among the blocks."""
        if self.counts is None:
            return np.ones(len(self.by_block))
        return np.append(self.counts, self.counts.mean())

    @cached_property
    def gradient(self) -> Floats:
        """In θ's moving entries."""
        slopes = self._with_the_mode_held()
        shift = -self.mode.factor.solve(slopes.u)
        still = np.zeros(len(slopes.theta))
        return slopes.theta + self.integrand.hvp(self.theta, self.mode.u, still, shift).theta

    @cached_property
    def slopes_of_f(self) -> Floats:
        """The part of that which leaves out the volume."""
        nothing = np.zeros(self.integrand.pattern.length)
        return self.integrand.pull(self.theta, self.mode.u, nothing, 1.0).theta

    def _with_the_mode_held(self) -> Slopes:
        integrand = self.integrand
        u = self.mode.u
        pattern = self.integrand.pattern
        inverse = self.mode.factor.inverse()[: pattern.length]
        if self.counts is None:
            return integrand.pull(self.theta, u, inverse, 1.0)
        inverse[:-1] *= self.counts[np.append(pattern.blocks, pattern.blocks[pattern.rows])]
        direct = integrand.weighted(self.theta, u[None], self._weights[None])
        trace = integrand.pull(self.theta, u, inverse, 0.0)
        return Slopes(direct.theta + trace.theta, direct.u[0] + trace.u)


@dataclass(eq=False)
class Quadrature(Laplace):
    """A block's nodes are û + R z, with R Rᵀ = H⁻¹ and z on a product grid."""

    nodes: int = 1
    rows: int = 1

    @cached_property
    def _slots(self) -> np.ndarray:
        members = self.integrand.members
        return self.integrand.pattern.slots(members[:, :, None], members[:, None, :])

    @cached_property
    def _roots(self) -> Floats:
        absent = self.integrand.members == NONE
        return np.asarray(
            inverse_root(
                self.mode.here.hessian[self._slots] + np.eye(absent.shape[1]) * absent[:, None]
            )
        )

    def _passes(self) -> Iterator[tuple[slice, Floats, Floats]]:
        """Some nodes, their z, and their offsets from the mode by (node, block, place)."""
        blocks, width = self.integrand.members.shape
        if blocks * self.nodes**width > _MOST_WEIGHTS:
            raise TooLargeError(
                f"{self.nodes}^{width} nodes for each of {blocks:,} blocks would not fit in "
                "memory. Use fewer `nodes`: adaptive quadrature seldom needs more than 10."
            )
        grid, _ = _grid(self.nodes, width)
        passes = -(-len(grid) * max(self.rows, self.integrand.size) // _NUMBERS_AT_ONCE)
        step = -(-len(grid) // min(passes, len(grid)))
        for start in range(0, len(grid), step):
            z = grid[start : start + step]
            yield slice(start, start + step), z, np.tensordot(z, self._roots, (1, 2))

    def _stack(self, offsets: Floats) -> Floats:
        moves = np.zeros((len(offsets), self.integrand.size + 1))
        moves[:, self.integrand.members] = offsets
        return self.mode.u + moves[:, :-1]

    @cached_property
    def _posterior(self) -> tuple[Floats, Floats]:
        """For each block, −log of its weighted sum over the nodes, and each node's share."""
        members = self.integrand.members
        terms = []
        for chosen, z, offsets in self._passes():
            f = self.integrand.by_block(self.theta, self._stack(offsets))
            log_weights = _grid(self.nodes, members.shape[1])[1][chosen, None]
            terms.append(log_weights + z**2 @ (members != NONE).T / 2 - f[:, :-1])
        logs = np.nan_to_num(np.concatenate(terms), nan=-np.inf, posinf=np.inf, neginf=-np.inf)
        shares = np.exp(logs - (largest := logs.max(axis=0)))
        sums = shares.sum(axis=0)
        return -largest - np.log(sums), shares / sums

    def _at_nodes(self) -> Floats:
        return np.append(self._posterior[0], super()._at_nodes()[-1])

    @cached_property
    def value(self) -> float:
        return float(self.by_block @ self._weights)

    def _with_the_mode_held(self) -> Slopes:
        integrand = self.integrand
        members = self.integrand.members
        roots = self._roots
        shares = self._posterior[1]
        counts = self._weights[:-1]
        in_theta = np.zeros(())
        in_u = np.zeros(integrand.size)
        moments = np.zeros(roots.shape)
        for chosen, z, offsets in self._passes():
            weights = np.pad(
                shares[chosen] * counts,
                [(0, 0), (0, 1)],
                constant_values=self._weights[-1] / len(shares),
            )
            # A node with no share may lie where f has no derivative.
            stack = self._stack(offsets * (shares[chosen, :, None] > 0))
            slopes = integrand.weighted(self.theta, stack, weights)
            in_theta = in_theta + slopes.theta
            in_u = in_u + slopes.u.sum(axis=0)
            moments += np.einsum("ja,jbp->bap", z, spared(slopes.u)[:, members]) @ roots
        # The nodes move with R, whose change is that of a Cholesky factor.
        lower = np.tril(moments)
        middle = np.eye(roots.shape[1]) * counts[:, None, None] - lower - np.tril(moments, -1).mT
        inverse = np.zeros(integrand.pattern.length)
        inverse[self._slots] = roots @ middle @ roots.mT
        inverse[NONE] = 0
        trace = integrand.pull(self.theta, self.mode.u, inverse, 0.0)
        return Slopes(in_theta + trace.theta, in_u + trace.u)


@cache
def _grid(nodes: int, width: int) -> tuple[Floats, Floats]:
    """The product rule for a standard Normal: its points, and the logarithms of their weights."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.indices((nodes,) * width).reshape(width, -1).T
    return points[index], np.log(weights / weights.sum())[index].sum(axis=1)
