"""The two kinds of parameter that the integrand takes: θ, and the latent u."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Indices
from ..parameters import Layout


class Theta(NamedTuple):
    """The leaves that are not latent, on the user's scale."""

    moving: Sequence[Array]
    held: Sequence[Array]  # wholly fixed, and so never differentiated

    @property
    def flat(self) -> Floats:
        """The moving entries."""
        return np.concatenate([np.empty(0), *map(np.ravel, self.moving)])


class Variables:
    """Where each kind lies among the user's leaves. u is flat, in the order of its leaves."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        leaves = list(enumerate(layout.leaves))
        self.latent = [k for k, leaf in leaves if leaf.name in layout.latent_leaves]
        self._moving = [k for k, leaf in leaves if leaf.free is None or len(leaf.free)]
        self._held = [k for k, _ in leaves if k not in self.latent + self._moving]
        self._sizes = [leaf.entries.stop - leaf.entries.start for _, leaf in leaves]
        self.kinds = np.repeat(np.arange(len(self.latent)), [self._sizes[k] for k in self.latent])
        self.size = len(self.kinds)

    def leaves(self, theta: Theta, latent: Sequence[Array]) -> list[Array]:
        """All of them, in the user's order."""
        numbers = *self._moving, *self._held, *self.latent
        found = dict(zip(numbers, [*theta.moving, *theta.held, *latent]))
        return [found[k] for k in range(len(found))]

    def shaped(self, u: Array) -> list[Array]:
        """The latent leaves."""
        return self._split(u, self.latent)

    def positions(self) -> dict[int, Indices]:
        """For each latent leaf, where its entries are in u."""
        return dict(zip(self.latent, map(np.asarray, self.shaped(np.arange(self.size)))))

    def theta(self, moving: Floats, anchor: Floats) -> Theta:
        """From its moving entries, flat."""
        return self.theta_of(anchor)._replace(moving=self.moving_leaves(moving))

    def theta_of(self, entries: Floats) -> Theta:
        """From all the user's entries."""
        leaves = self.layout.shaped(entries)
        return Theta([leaves[k] for k in self._moving], [leaves[k] for k in self._held])

    def moving_leaves(self, flat: Floats) -> list[Array]:
        return self._split(flat, self._moving)

    def constrained(self, anchor: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Under a trace: the moving entries at the free vector `x`, and their Jacobian."""
        return jax.jacfwd(lambda x: (self._entries(anchor, x),) * 2, has_aux=True)(x)[::-1]

    def turning(self, anchor: jax.Array, x: jax.Array, slopes: jax.Array) -> jax.Array:
        """Under a trace: what the constraints add to a Hessian in x, given the entries' slopes."""
        return jax.hessian(lambda x: slopes @ self._entries(anchor, x))(x)

    def _entries(self, anchor: jax.Array, x: jax.Array) -> jax.Array:
        leaves = (self.layout.leaves[k] for k in self._moving)
        parts = [leaf.constrain(x[leaf.coordinates], anchor).ravel() for leaf in leaves]
        return jnp.concatenate([jnp.empty(0), *parts])

    def _split(self, flat: Array, numbers: Sequence[int]) -> list[Array]:
        ends = np.cumsum([self._sizes[k] for k in numbers], dtype=int).tolist()
        return [
            flat[end - self._sizes[k] : end].reshape(self.layout.shapes[k])
            for k, end in zip(numbers, ends)
        ]
