"""A summand that takes u as it is: the latent density, or a likelihood that is not read by row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ..common import Array, Floats, Indices, Shape
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..linalg.filling import ByColours
from ..linalg.pattern import NONE, Pattern, spared
from ..plan import LATENT_PASSES, Engine, engine_for
from ..structure.degrees import degree
from ..structure.known import Known
from ..structure.links import Links
from ..structure.walk import Walk
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval, bind, interpret
from ..tracing.traced import Traced
from . import summand
from .summand import (
    Expansion,
    Grouping,
    InseparableError,
    Leaves,
    Owners,
    Runner,
    Slopes,
    Summand,
    Terms,
    theta_slopes,
)
from .variables import Theta, Variables

_NUMBERS_AT_ONCE = 2**21  # in one array, over all the seeds of a pass

Use = tuple[int, int]  # an equation's number, and one of its operands


@dataclass(frozen=True)
class _Formula:
    """`sign` × the sum of what `traced` returns. Scales multiply the operands that `uses` name."""

    traced: Traced
    variables: Variables
    sign: float
    uses: tuple[Use, ...] = ()

    def __call__(
        self, data: Sequence[Array], theta: Theta, u: jax.Array, scales: Leaves | None
    ) -> tuple[jax.Array, jax.Array]:
        eqns = self.traced.jaxpr.eqns
        by_use = dict(zip(self.uses, scales or ()))
        numbers = {id(eqns[number]): number for number, _ in by_use if number < len(eqns)}

        def scaled(number: int, operands: list[jax.Array]) -> list[jax.Array]:
            return [
                x * by_use[number, k] if (number, k) in by_use else x
                for k, x in enumerate(operands)
            ]

        def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
            if id(eqn) not in numbers:
                return None
            return bind(eqn, scaled(numbers[id(eqn)], inputs), eqn.params)

        args = *self.variables.leaves(theta, self.variables.shaped(u)), *data
        (terms,) = scaled(len(eqns), interpret(self.traced.jaxpr, self.traced.consts, args, rule))
        return self.sign * jnp.sum(terms), jnp.abs(jax.lax.stop_gradient(terms)).sum()


class Whole(Summand):
    """Its pattern comes from its jaxpr, and a colouring of that gives the seeds."""

    def __init__(
        self,
        traced: Traced,
        variables: Variables,
        kernels: Kernels,
        team: Team,
        sign: float,
        data: Sequence[Array] = (),
    ) -> None:
        self._formula = _Formula(traced, variables, sign)
        self._data = tuple(data)
        self._size = size = variables.size
        links = Links(size)
        self._walk(links)
        self._own = links.pattern()
        self._filling = ByColours(self._own)
        self._count = self._filling.colouring.count
        cost = cost_of(traced.jaxpr, len(variables.layout.leaves))
        self.length = max(cost.depth, size)
        passes = -(-self._count * self.length // _NUMBERS_AT_ONCE)
        self._batch = -(-self._count // min(passes, self._count))
        # A field's Hessian takes many seeds, and is the same throughout the search for a mode.
        self._is_kept = self._count > 1 and degree(traced.jaxpr, variables.latent) <= 2
        self._kept: tuple[bytes | None, Floats] = None, np.empty(0)
        # Its work is then mostly indexing, which compiled code does no faster.
        engine = Engine.HOST if self._is_kept else engine_for(cost, 1, self._count, LATENT_PASSES)
        self._runner = Runner(self._formula, kernels, engine, team)

    def _walk(self, links: Links | None = None) -> Walk:
        traced = self._formula.traced
        positions = self._formula.variables.positions()
        leaves = [Known.of_entries(positions.get(k)) for k in range(traced.parameters)]
        data = list(map(Known.of_value, self._data))
        return Walk(traced.jaxpr, traced.consts, leaves + data, links)

    def readings(self) -> Indices:
        terms = aval(self._formula.traced.jaxpr.outvars[0])
        return self._walk().results[0].in_full(terms.shape).reshape(terms.size, -1)

    def links(self) -> Iterator[Indices]:
        yield self._own.keys

    def place(self, pattern: Pattern) -> None:
        self._filling.place(pattern)

    @cached_property
    def _seeds(self) -> Floats:
        """By pass."""
        passes = -(-self._count // self._batch)
        seeds = self._filling.colouring.seeds(passes * self._batch)
        return seeds.reshape(passes, self._batch, -1)

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        key = b"".join(np.asarray(leaf).tobytes() for leaf in (*theta.moving, *theta.held))
        is_known = key == self._kept[0]
        passes = self._seeds[:1, :0] if is_known else self._seeds
        answers = self._runner.ask(summand.expand, theta, [(self._data, u[:-1], s) for s in passes])
        value, magnitude, gradient, _ = answers[0]
        if is_known:
            return Expansion(value, magnitude, np.append(gradient, 0), self._kept[1].copy())
        hessian = self._filling.filled(np.concatenate([each[3] for each in answers]))
        if self._is_kept and np.isfinite(hessian).all():
            self._kept = key, hessian.copy()
        return Expansion(value, magnitude, np.append(gradient, 0), hessian)

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        count = len(self._seeds) * self._batch
        weights = self._filling.transposed(inverse / 2, count).reshape(self._seeds.shape)
        shares = share * np.eye(1, len(weights))[0]
        pieces = [(self._data, u[:-1], *each) for each in zip(weights, self._seeds, shares)]
        return _slopes(self._runner.ask(summand.pull, theta, pieces))

    def hvp(self, theta: Theta, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
        piece = self._data, u[:-1], d_u[:-1], d_theta
        return _slopes(self._runner.ask(summand.hvp, theta, [piece]))

    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        piece = self._data, stack[:, :-1]
        ((values, in_theta, in_u),) = self._runner.ask(summand.descents, theta, [piece])
        return values, Slopes(in_theta, spared(in_u))

    def terms(self, grouping: Grouping) -> Terms:
        """They are the last numbers that each read a single block of a colour."""
        uses = _last_in_blocks(self._walk(), grouping)
        runner = replace(self._runner, formula=replace(self._formula, uses=tuple(uses)))
        ones = [np.ones(each.shape[1:]) for each in uses.values()]

        owners = [Owners(each, grouping.count) for each in uses.values()]

        def values(theta: Theta, stack: Floats, colours: Indices) -> tuple[Floats, Floats]:
            piece = self._data, stack[:, :-1], ones
            ((totals, arrays),) = runner.ask(summand.parts, theta, [piece])
            by_block = (own.summed(colours, each) for own, each in zip(owners, arrays))
            return totals, sum(by_block, np.zeros(()))

        def slopes(theta: Theta, stack: Floats, colours: Indices, weights: Floats) -> Slopes:
            piece = self._data, stack[:, :-1], [own.spread(colours, weights) for own in owners]
            return _slopes(runner.ask(summand.weighted, theta, [piece]))

        return Terms(values, slopes, True)


def _slopes(answers: Sequence[tuple[Leaves, Floats]]) -> Slopes:
    return Slopes(theta_slopes(answers), spared(np.sum([each[1] for each in answers], axis=0)))


def _last_in_blocks(walk: Walk, grouping: Grouping) -> dict[Use, Indices]:
    """The uses at which blocks of one colour are added together, with their numbers' owners."""
    uses = {}
    mixed = set()
    eqns = walk.jaxpr.eqns
    for number, atoms in enumerate([*(eqn.invars for eqn in eqns), walk.jaxpr.outvars]):
        summed = [not isinstance(atom, Literal) and atom in mixed for atom in atoms]
        if number < len(eqns):
            eqn = eqns[number]
            results = (walk.known(variable).reads for variable in eqn.outvars)
            if not any(summed) and not any(_is_mixed(each, grouping) for each in results):
                continue
            mixed.update(eqn.outvars)
            if not walk.linear[number]:
                if any(summed) or not _is_held_by_a_factor(walk, eqn, grouping):
                    raise InseparableError(
                        "`nodes`, `sandwich` and `bootstrap` need each block's own terms, and here "
                        f"they are added up inside a `{eqn.primitive.name}`. Compute a term for "
                        "each block or row, and then take their `.sum()`."
                    )
                atoms = atoms[:1]
        for k, atom in enumerate(atoms):
            reads = walk.known(atom).reads
            if reads is not None and not summed[k]:
                uses[number, k] = grouping.owners(partial(_least, reads, aval(atom).shape))
    return uses


def _least(reads: Indices, shape: Shape, by_entry: Indices) -> Indices:
    return np.broadcast_to(by_entry[reads].min(axis=-1), shape)


def _is_mixed(reads: Indices | None, grouping: Grouping) -> bool:
    """Whether any number reads two blocks of one colour."""
    if reads is None or reads.shape[-1] < 2:
        return False
    colours = grouping.colour_of[reads]
    keys = np.sort(colours * (grouping.count + 1) + grouping.blocks[reads] * (colours != NONE))
    colours, blocks = np.divmod(keys, grouping.count + 1)
    return bool(((np.diff(colours) == 0) & (np.diff(blocks) != 0)).any())


def _is_held_by_a_factor(walk: Walk, eqn: JaxprEqn, grouping: Grouping) -> bool:
    """A product is linear in its first factor, whose numbers may read all that their terms do."""
    if eqn.primitive.name != "dot_general":
        return False
    first, second = (walk.known(atom).reads for atom in eqn.invars)
    is_whole = not grouping.colours.any() and (grouping.blocks != NONE).all()
    return bool(is_whole) or np.array_equal(first, second)  # type: ignore[arg-type]
