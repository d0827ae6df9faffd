"""A summand that takes u as it is: the latent density, or a likelihood that is not read by row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ..common import Array, Floats, Indices
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..linalg.filling import ByColours
from ..linalg.pattern import NONE, Pattern, add_up
from ..plan import LATENT_PASSES, engine_for
from ..structure import sets
from ..structure.known import Known
from ..structure.links import Links
from ..structure.walk import Walk
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval, bind, interpret
from ..tracing.traced import Traced
from . import summand
from .summand import Expansion, Leaves, Runner, Slopes, Summand, theta_slopes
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
        passes = -(-self._count * max(cost.depth, size) // _NUMBERS_AT_ONCE)
        self._batch = -(-self._count // min(passes, self._count))
        engine = engine_for(cost, 1, self._count, LATENT_PASSES)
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
        pieces = [(self._data, u[:-1], seeds) for seeds in self._seeds]
        answers = self._runner.ask(summand.expand, theta, pieces)
        value, magnitude, gradient, _ = answers[0]
        hessian = self._filling.filled(np.concatenate([each[3] for each in answers]))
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

    def parts(self, theta: Theta, stack: Floats) -> Floats:
        runner, owners = self._by_block
        piece = self._data, stack[:, :-1], [np.ones(each.shape) for each in owners]
        ((value, terms),) = runner.ask(summand.parts, theta, [piece])
        sums = np.zeros(stack.shape)
        for index, each in zip(owners, terms):
            sums += add_up(index.ravel(), each.reshape(len(stack), -1), self._size)
        sums[:, NONE] = value - sums[:, :NONE].sum(axis=1)
        return sums

    def weighted(self, theta: Theta, stack: Floats, weights: Floats) -> Slopes:
        """What reads no entry cannot be scaled, so its share is made up afterwards."""
        runner, owners = self._by_block
        scales = np.column_stack([weights[:, :NONE], np.ones(len(weights))])

        def slopes(scales: Floats) -> Slopes:
            piece = self._data, stack[:, :-1], [scales[:, index] for index in owners]
            return _slopes(runner.ask(summand.weighted, theta, [piece]))

        found = slopes(scales)
        surplus = 1 - weights[:, NONE].mean()
        if surplus:
            scales[:, :NONE] = 0
            return found._replace(theta=found.theta - surplus * slopes(scales).theta)
        return found

    @cached_property
    def _by_block(self) -> tuple[Runner, list[Indices]]:
        """Its terms are the last numbers that each read a single block."""
        uses = _last_in_blocks(self._walk(), self._own.blocks)
        formula = replace(self._formula, uses=tuple(uses))
        return replace(self._runner, formula=formula), list(uses.values())


def _slopes(answers: Sequence[tuple[Leaves, Floats]]) -> Slopes:
    in_u = np.sum([answer[1] for answer in answers], axis=0)
    return Slopes(theta_slopes(answers), np.concatenate([in_u, in_u[..., :1] * 0], axis=-1))


def _last_in_blocks(walk: Walk, blocks: Indices) -> dict[Use, Indices]:
    """The uses at which blocks are added together, with an entry that each number there reads."""
    uses = {}
    mixed = set()
    eqns = walk.jaxpr.eqns

    def is_mixed(reads: Indices | None) -> bool:
        if reads is None:
            return False
        return bool(((blocks[reads] != blocks[reads.max(-1, keepdims=True)]) & (reads >= 0)).any())

    for number, atoms in enumerate([*(eqn.invars for eqn in eqns), walk.jaxpr.outvars]):
        summed = [not isinstance(atom, Literal) and atom in mixed for atom in atoms]
        if number < len(eqns):
            eqn = eqns[number]
            if not any(summed) and not any(is_mixed(walk.known(v).reads) for v in eqn.outvars):
                continue
            mixed.update(eqn.outvars)
            if eqn.primitive.name == "dot_general" and not any(summed) and not walk.linear[number]:
                atoms = atoms[:1]  # linear in either factor, and each holds the whole term
            elif not walk.linear[number]:
                raise ValueError(
                    "`nodes`, `sandwich` and `bootstrap` need each block's own terms, and here "
                    f"they are added up inside a `{eqn.primitive.name}`. Compute a term for each "
                    "block or row, and then take their `.sum()`."
                )
        for k, atom in enumerate(atoms):
            if not summed[k] and (reads := walk.known(atom).reads) is not None:
                uses[number, k] = sets.in_full(reads, aval(atom).shape).max(axis=-1)
    return uses
