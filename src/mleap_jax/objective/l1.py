"""Finding |x_j| terms in any prior, from the jump in its slope across zero."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Mask
from .generic import TINY, generic

_APPROACHES = 8  # random ways to zero; a group penalty would have to look alike on all of them
_SAME_JUMP = 1e-9  # relative; an L1 term's differs by rounding alone

Scalar = Callable[[jax.Array], jax.Array]


def _jump(penalty: Scalar, x: jax.Array, across: Array, offset: Array | float) -> jax.Array:
    def slope(side: float) -> jax.Array:
        return jax.grad(penalty)(jnp.where(across, side * offset, x))

    return jnp.where(across, (slope(1.0) - slope(-1.0)) / 2 * jnp.sign(offset), 0.0)


def weights(penalty: Scalar, x: jax.Array, l1_mask: Array) -> jax.Array:
    """The weights as they are at `x`: a scale that is itself a parameter moves them."""
    at_zero = _jump(penalty, x, l1_mask & (x == 0), TINY)
    return jnp.where(x == 0, at_zero, _jump(penalty, x, l1_mask, TINY))


def find(penalty: Scalar, x: jax.Array, candidates: Mask) -> jax.Array:
    """The coordinates whose jump is the same however zero is approached.

    That rules out smooth priors, whose jump shrinks with the step, and group and fused penalties,
    whose jump depends on the other coordinates.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_APPROACHES, len(x)))
    offsets = TINY * np.vstack([np.ones(len(x)), signs * generic(len(x)), -3 + 0 * signs[0]])
    offsets[1] = TINY * np.resize([2.0, -5.0], len(x))
    jumps = jax.vmap(lambda offset: _jump(penalty, x, candidates, offset))(offsets)
    return (jumps[0] > 0) & jnp.all(jnp.abs(jumps - jumps[0]) <= _SAME_JUMP * jumps[0], axis=0)
