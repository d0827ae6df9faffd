"""One part of the integrand, such as the rows or the latent density, and its derivatives.

Each is a function of θ and of some variables z, which are linear in u. Its Hessian in z is sparse,
and is read from its products with a few `seeds`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from ..common import Array, Floats, Indices, PyTree, T, namespace
from ..execution import xla
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..execution.rows import fetched
from ..linalg.pattern import NONE, Pattern, add_up, members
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


Answer = TypeVar("Answer", Expansion, Slopes)


def total(answers: Iterable[Answer]) -> Answer:
    first, *others = answers
    return type(first)(*(sum(rest, start) for start, *rest in zip(first, *others)))


def total_slopes(answers: Iterable[Slopes]) -> Slopes:
    """Without the spare entry."""
    found = total(answers)
    return found._replace(u=found.u[..., :-1])


@dataclass(frozen=True, eq=False)
class Grouping:
    """Blocks of entries, and a colour for each block. Those of one colour are not linked."""

    blocks: Indices  # of each entry, or `NONE`
    colours: Indices

    @property
    def count(self) -> int:
        return len(self.colours)

    @cached_property
    def members(self) -> Indices:
        return members(self.blocks)

    @cached_property
    def colour_of(self) -> Indices:
        """Each entry's, and the spare one's."""
        return np.append(self.colours, NONE)[np.append(self.blocks, NONE)]

    def owners(self, read: Callable[[Indices], Indices]) -> Indices:
        """By colour, the block that each term reads, or `count` if there is none.

        `read` takes a number for each entry, and gives the least that each term meets.
        """
        blocks = np.append(self.blocks, NONE)
        colours = range(self.colours.max(initial=NONE) + 1)
        return np.array([read(np.where(self.colour_of == k, blocks, self.count)) for k in colours])


class InseparableError(ValueError):
    """A summand's terms cannot be told apart by block."""


@register_dataclass
@dataclass(frozen=True, eq=False)
class Owners:
    """By colour, the block that each of an array of terms reads, or else `count`."""

    blocks: Indices
    count: int = field(metadata={"static": True})

    def summed(self, colours: Indices, terms: Floats) -> Floats:
        """By block, for each row of a stack, which has one of the `colours`."""
        size = len(colours) * (self.count + 1)
        sums = add_up(self._places(colours).ravel(), terms.ravel(), size - 1)
        return sums.reshape(len(colours), -1)

    def spread(self, colours: Indices, weights: Floats) -> Floats:
        """The transpose of `summed`."""
        return weights.ravel()[self._places(colours)]

    def _places(self, colours: Indices) -> Indices:
        """Of each term's block, in a flat array by row of the stack and block."""
        return (self.blocks[colours].T + (self.count + 1) * np.arange(len(colours))).T


class Terms(NamedTuple):
    """A summand as terms, none of which reads two blocks of one colour. Each u has a colour."""

    # For each u in a stack, the summand's value and the sums of its terms by block.
    values: Callable[[Theta, Floats, Indices], tuple[Floats, Floats]]
    # The gradient with each term times its block's weight; in θ, for the whole stack.
    slopes: Callable[[Theta, Floats, Indices, Floats], Slopes]
    has_constants: bool  # it may have other terms, which read no entry and take no weight


class Summand(ABC):
    """Vectors in u have a spare last entry, and so do matrices in the slots of their pattern."""

    length: int  # of the longest array in one evaluation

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
    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        """Its value and its gradient for each u in a stack."""

    @abstractmethod
    def terms(self, grouping: Grouping) -> Terms:
        """Raises an `InseparableError` if they cannot be reached."""


@dataclass(eq=False)
class Runner:
    """Asks questions of one formula, and takes strong zeros once a derivative needs them."""

    formula: Callable[..., tuple[jax.Array, jax.Array]]  # of an operand, θ, z and the scales
    kernels: Kernels
    engine: Engine
    team: Team
    options: xla.Options = ()
    strong_zeros: bool = False

    def ask(
        self,
        query: Callable[..., Any],
        theta: Theta,
        pieces: Sequence[PyTree],
        around: Callable[..., Any] | None = None,
    ) -> list[Any]:
        """`query` of each piece: an operand, z, and whatever else the query takes.

        Or else, in the same kernel, `around` of a function that asks it and of the rest of a piece.
        """
        kernel = _answer if around is None else _within
        static = *filter(None, [around]), self.formula, query, self.strong_zeros
        run = partial(self.kernels.run, self.engine, kernel, static, theta, options=self.options)
        if self.engine is Engine.HOST:
            answers = [run(*piece) for piece in pieces]
        else:
            answers = list(fetched(lambda k: run(*pieces[k]), len(pieces), self.team))
        if not self.strong_zeros and any(_is_spoiled(query, answer) for answer in answers):
            self.strong_zeros = True
            return self.ask(query, theta, pieces, around)
        return answers


def _is_spoiled(query: Callable[..., Any], answer: Any) -> bool:
    """Whether a derivative is not finite where the value is, as it always is at a mode."""
    if query is parts or (query in (expand, descents) and not np.isfinite(answer[0]).all()):
        return False
    return not np.isfinite(sum(each.sum() for each in jax.tree.leaves(answer)))


def _within(
    around: Callable[..., T],
    formula: Callable[..., tuple[jax.Array, jax.Array]],
    query: Callable[..., tuple[Any, ...]],
    strong_zeros: Hashable,
    theta: Theta,
    operand: PyTree,
    *args: PyTree,
) -> T:
    def ask(by_row: Sequence[PyTree], *shared: PyTree) -> list[tuple[Any, ...]]:
        return [_answer(formula, query, strong_zeros, theta, operand, *by_row, *shared)]

    return around(ask, *args)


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
    if query not in (expand, descents):
        return strong

    def value(z: jax.Array) -> jax.Array:
        return local(theta.moving, z, None)[0]  # which keeps its own zeros

    return (value if query is expand else jax.vmap(value))(args[0]), *strong[1:]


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


def descents(local: Local, moving: Leaves, stack: jax.Array) -> tuple[Any, ...]:
    slope = jax.value_and_grad(lambda moving, z: local(moving, z, None)[0], (0, 1))
    values, (in_leaves, in_z) = jax.vmap(slope, (None, 0))(moving, stack)
    in_theta = [each.reshape(len(stack), each[0].size) for each in in_leaves]
    return values, jnp.hstack([jnp.empty((len(stack), 0)), *in_theta]), in_z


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
    xp = namespace(answers[0][1])
    flat = [xp.concatenate([np.empty(0), *map(xp.ravel, answer[0])]) for answer in answers]
    return sum(flat[1:], flat[0])
