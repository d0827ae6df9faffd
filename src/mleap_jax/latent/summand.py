"""One part of the integrand, such as the rows or the latent density, and its derivatives.

Each is a function of θ and of some variables z, which are linear in u. Its Hessian in z is sparse,
and is read from its products with a few `seeds`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, Floats, Indices, PyTree, T
from ..execution import xla
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..execution.rows import fetched
from ..linalg.pattern import Pattern
from ..objective.formula import differentiating
from ..objective.queries import expansion
from ..plan import Engine
from ..tracing.zeros import with_strong_zeros
from .variables import Theta

Leaves = Sequence[Array]
# Of θ's moving leaves, z, and a scale for each of its terms or None: the value and its magnitude.
Local = Callable[[Leaves, jax.Array, Leaves | None], tuple[jax.Array, jax.Array]]


class Expansion(NamedTuple):
    """To second order in u."""

    value: float
    magnitude: float
    gradient: Floats
    hessian: Floats  # by slot


class Slopes(NamedTuple):
    """A gradient."""

    theta: Floats
    u: Floats


class Summand(ABC):
    """Vectors in u have a spare last entry, and so do matrices in the slots of their pattern."""

    @abstractmethod
    def readings(self) -> Indices:
        """For each of its terms, a row of entries of u that it reads, or of `NONE`."""

    @abstractmethod
    def links(self) -> Iterator[Indices]:
        """The keys of the Hessian's entries off its diagonal."""

    @abstractmethod
    def place(self, pattern: Pattern) -> None:
        """Find its slots in the pattern of the whole integrand."""

    @abstractmethod
    def expand(self, theta: Theta, u: Floats) -> Expansion:
        """Its value, and its gradient and Hessian in u."""

    @abstractmethod
    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        """The gradient of `share` × f + ½ tr(`inverse` H)."""

    @abstractmethod
    def hvp(self, theta: Theta, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
        """The change in the gradient of f along a direction."""

    @abstractmethod
    def parts(self, theta: Theta, stack: Floats) -> Floats:
        """For each u in a stack, f's terms, each credited to one of the entries that it reads."""

    @abstractmethod
    def weighted(self, theta: Theta, stack: Floats, weights: Floats) -> Slopes:
        """The gradient of those terms times their entries' `weights`; in θ, for the whole stack."""


@dataclass(eq=False)
class Runner:
    """Asks questions of one formula, and takes strong zeros once a derivative needs them."""

    formula: Callable[..., tuple[jax.Array, jax.Array]]  # of an operand, θ, z and the scales
    kernels: Kernels
    engine: Engine
    team: Team
    options: xla.Options = ()
    strong_zeros: bool = False

    def ask(self, query: Callable[..., T], theta: Theta, pieces: Sequence[PyTree]) -> list[T]:
        """`query` of each piece: an operand, z, and whatever else the query takes."""
        static = self.formula, query, self.strong_zeros
        run = partial(self.kernels.run, self.engine, _answer, static, theta, options=self.options)
        if self.engine is Engine.HOST:
            answers = [run(*piece) for piece in pieces]
        else:
            answers = list(fetched(lambda k: run(*pieces[k]), len(pieces), self.team))
        if not self.strong_zeros and any(_is_spoiled(query, answer) for answer in answers):
            self.strong_zeros = True
            return self.ask(query, theta, pieces)
        return answers


def _is_spoiled(query: Callable[..., Any], answer: Any) -> bool:
    """Whether a derivative is not finite where the value is, as it always is at a mode."""
    if query is parts or (query is expand and not np.isfinite(answer[0])):
        return False
    return not np.isfinite(sum(each.sum() for each in jax.tree.leaves(answer)))


def _answer(
    formula: Callable[..., tuple[jax.Array, jax.Array]],
    query: Callable[..., tuple[Any, ...]],
    strong_zeros: Hashable,
    theta: Theta,
    operand: PyTree,
    *args: PyTree,
) -> tuple[Any, ...]:
    def local(moving: Leaves, z: jax.Array, scales: Leaves | None) -> tuple[jax.Array, jax.Array]:
        return formula(operand, theta._replace(moving=moving), z, scales)

    answer = partial(query, local, theta.moving, *args)
    with differentiating():
        if not strong_zeros:
            return answer()
        strong = with_strong_zeros(answer)
    if query is not expand:
        return strong
    return local(theta.moving, args[0], None)[0], *strong[1:]  # the value keeps its own zeros


# The queries. Those that are asked only at a mode leave out the value, which may be the dear part.


def expand(local: Local, moving: Leaves, z: jax.Array, seeds: jax.Array) -> tuple[Any, ...]:
    return expansion(lambda z: local(moving, z, None), z, seeds)


def pull(
    local: Local, moving: Leaves, z: jax.Array, weights: jax.Array, seeds: jax.Array, share: Array
) -> tuple[Any, ...]:
    def outputs(moving: Leaves, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return expand(local, moving, z, seeds)[::3]

    return jax.vjp(outputs, moving, z)[1]((share, weights))


def hvp(
    local: Local, moving: Leaves, z: jax.Array, d_z: jax.Array, d_moving: Leaves
) -> tuple[Any, ...]:
    slope = jax.grad(lambda moving, z: local(moving, z, None)[0], (0, 1))
    return jax.jvp(slope, (moving, z), (d_moving, d_z))[1]


def parts(local: Local, moving: Leaves, stack: jax.Array, ones: Leaves) -> tuple[Any, ...]:
    """f is linear in the scales, so its slopes in them are its terms."""
    slopes = jax.value_and_grad(lambda scales, z: local(moving, z, scales)[0])
    return jax.vmap(slopes, (None, 0))(ones, stack)


def weighted(local: Local, moving: Leaves, stack: jax.Array, scales: Leaves) -> tuple[Any, ...]:
    def total(moving: Leaves, stack: jax.Array) -> jax.Array:
        return jax.vmap(partial(local, moving))(stack, scales)[0].sum()

    return jax.grad(total, (0, 1))(moving, stack)


def theta_slopes(answers: Sequence[tuple[Any, ...]]) -> Floats:
    """Those in some answers, flat and added up."""
    flat = [np.concatenate([np.empty(0), *map(np.ravel, answer[0])]) for answer in answers]
    return np.sum(flat, axis=0)
