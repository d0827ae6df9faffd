"""The rules of `subject_to` that read latent variables, which must be linear equalities."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Floats, TooLargeError, listing
from ..execution.kernels import Kernels
from ..plan import MOST_WEIGHTS, Engine
from ..structure.known import Known
from ..structure.walk import Walk
from ..tracing.jaxprs import aval, pruned, used_inputs
from ..tracing.traced import Traced
from .variables import Variables

_DEPENDENT = 1e-10  # a singular value, of rules with unit normals, that shows one to be redundant


class Equalities(NamedTuple):
    """`normals` @ u = `levels`."""

    normals: Floats  # orthonormal rows
    levels: Floats
    of_values: Floats  # the slopes of the levels in the rules' values

    @classmethod
    def of(cls, rules: Sequence[tuple[str, Traced, bool]], variables: Variables) -> "Equalities":
        """From the name and the excess of each, and whether it is an equality."""
        count = sum(aval(excess.jaxpr.outvars[0]).size for _, excess, _ in rules)
        if count * variables.size > MOST_WEIGHTS:
            raise TooLargeError(
                f"{count:,} equalities on {variables.size:,} latent variables would not fit in "
                "memory. Write the model in fewer variables that satisfy them."
            )
        found = [_linearised(*rule, variables) for rule in rules]
        excess = np.concatenate([np.empty(0), *(each[0] for each in found)])
        slopes = np.vstack([np.empty((0, variables.size)), *(each[1] for each in found)])
        lengths = np.linalg.norm(slopes, axis=1)
        lengths[lengths == 0] = 1
        wanted = -excess / lengths
        axes, sizes, normals = np.linalg.svd(slopes / lengths[:, None], full_matrices=False)
        axes = axes[:, sizes > _DEPENDENT]
        missed = np.abs(wanted - axes @ (wanted @ axes))
        if (missed > _DEPENDENT * np.abs(wanted).max(initial=0)).any():
            names = listing([f"`{name}`" for name, *_ in rules])
            raise ValueError(f"No latent variables satisfy {names}, which contradict each other.")
        of_values = (axes / sizes[: axes.shape[1]] / lengths[:, None]).T
        normals = normals[: len(of_values)] * slopes.any(axis=0)
        return cls(normals, -of_values @ excess, of_values)

    def nearest(self, u: Floats) -> Floats:
        """The nearest point that satisfies them."""
        return u + (self.levels - self.normals @ u) @ self.normals if len(self.levels) else u


def _linearised(
    name: str, excess: Traced, is_equality: bool, variables: Variables
) -> tuple[Floats, Floats]:
    """Its value at zero, and its Jacobian."""
    leaves = variables.layout.leaves
    used = used_inputs(excess.jaxpr)
    latent = listing([leaves[k].name for k in used if k in variables.latent])
    others = [leaves[k].name for k in used if k not in variables.latent]
    positions = variables.positions()
    inputs = [Known.of_entries(positions.get(k)) for k in range(len(leaves))]
    is_linear = all(Walk(pruned(excess.jaxpr), excess.consts, inputs).linear)
    if others or not (is_equality and is_linear):
        fault = "is not linear" if is_equality else "is an inequality"
        fault = f"also uses {listing(others)}" if others else fault
        raise ValueError(
            f"`{name}` uses {latent}, which is latent, and {fault}. Latent variables can be held "
            "only by a linear `ml.equal` of their own, such as a sum to zero."
        )
    return Kernels().run(Engine.HOST, partial(_at_zero, excess, variables), ())


def _at_zero(excess: Traced, variables: Variables) -> tuple[jax.Array, jax.Array]:
    def of_latent(u: jax.Array) -> jax.Array:
        latent = dict(zip(variables.latent, variables.shaped(u)))
        shapes = enumerate(variables.layout.shapes)
        return excess(*(latent.get(k, jnp.zeros(shape)) for k, shape in shapes)).ravel()

    zero = jnp.zeros(variables.size)
    return of_latent(zero), jax.jacrev(of_latent)(zero)
