"""Fits side by side, as far as each reaches a plain minimum, inside its limits or on some.

They take the steps and make the checks that a single fit begins with, and leave the rest to it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Indices, Mask, namespace
from ..constraints import AT_A_LIMIT
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..execution.processes import Device, Team
from ..execution.rows import in_parallel
from ..linalg.dense import eigh, inverse_root, norm, times
from ..linalg.pattern import NONE
from ..objective import queries, rounding
from ..objective.core import Ask, Formulas, Objective, Operands
from ..objective.generic import off_zero
from ..objective.likelihood import Likelihood
from ..objective.program import Program
from ..objective.stacks import Packing, Stack, Tiles, ask_stack
from ..plan import Engine, for_held_fits, plan_for
from ..solvers import newton
from ..verdict.ends import holding, just_inside, sides_reached
from ..verdict.plain import away_from_limits, plain_minimum
from .retries import FEW_NONCONVEX_STEPS

_LEAST_VARIANCE = 1e-6  # of the scores' greatest; with less, one row may determine a parameter
_BESIDE = 0.25  # of the way to a limit: not on it, but so near that the loss must be the same
_STEPS = 50  # a fit that needs more goes on alone, and holds up no other
_NEAR_ENOUGH = 3e-3  # standard errors; less the predicted gain, the loss is then good to 1e-6

# Calls a JAX function with these static arguments, followed by arrays.
Call = Callable[..., Any]


class Estimates(NamedTuple):
    """A leading axis of fits, on the user's scale."""

    theta: Array
    stderr: Array
    loglik: Array
    at_limit: Array  # for each entry


class _How(NamedTuple):
    """What is compiled in of a stack's fits."""

    formulas: Formulas
    audits: tuple[Likelihood | None, ...]  # for each section
    sampling: bool


def solve_stacks(
    objective: Objective, start: Floats, packing: Packing, team: Team, sampling: bool = False
) -> Iterator[tuple[Indices, Estimates]]:
    """The fits of each stack that are settled, with their results. `team` shares out the stacks.

    With `sampling` the errors are the sandwich's.
    """
    facts = objective.facts._replace(rows=packing.rows, fits=len(packing.counts))
    plan = plan_for(facts._replace(devices_chosen=facts.devices_chosen or team.size > 1))
    program = objective.program

    @cache
    def shared_with(device: Device) -> Sequence[Block | None]:
        return Team([device]).share(packing.shared or [None] * len(objective.data))

    def task(number: int, formulas: Formulas = objective.formulas) -> tuple[Indices, Estimates]:
        fits = packing.members[number]
        stack = packing.stack(number)
        counts = np.pad(packing.counts[fits], (0, packing.slots - len(fits)))
        how = _How(formulas, _audits(objective, stack), sampling)
        if plan.engine is Engine.HOST:
            given = objective.operands(stack, Engine.HOST), start, counts
            answer = _settle(partial(program.kernels.run, Engine.HOST), program, how, *given)
        else:
            device = team.local_devices[number % team.size]
            stack = tuple(t._replace(shared=own) for t, own in zip(stack, shared_with(device)))
            given = objective.operands(stack), start, counts
            if team.devices:
                given = jax.device_put(given, device)
            static = (_inline, program, how)
            options = formulas.xla_options
            answer = program.kernels.run(Engine.XLA, _settle, static, *given, options=options)
        settled, spoiled, estimates = jax.tree.map(np.asarray, answer)
        if spoiled.any() and not all(formula.strong_zeros for formula in formulas.data):
            return task(number, formulas.with_strong_zeros)
        kept = np.flatnonzero(settled)
        return fits[kept], Estimates(*(part[kept] for part in estimates))

    count = len(packing.members) * plan.stacked
    try:  # NumPy's short calls would only queue for Python's lock on several threads
        on_host = plan.engine is Engine.HOST
        yield from map(task, range(count)) if on_host else in_parallel(task, count, team)
    except NotDifferentiable:  # a single fit can do without second derivatives
        return


def _audits(objective: Objective, stack: Stack) -> tuple[Likelihood | None, ...]:
    """Resampled rows have been through theirs already."""

    def audit(likelihood: Likelihood, section: Tiles) -> Likelihood | None:
        if section.shared is not None:
            return None
        compared = (section.tiles.columns[k] for k in likelihood.nll.compared_columns())
        return likelihood.audit(has_gaps=any(np.isnan(column).any() for column in compared))

    return tuple(map(audit, objective.program.likelihoods, stack))


def solve_held(
    objective: Objective, starts: Floats, held: Mask, hessian: Floats, unit: float
) -> Iterator[tuple[Indices, Floats, Floats]]:
    """Of fits that keep the `held` coordinates of their `starts`: which settle, where and how low.

    They need no errors of their own, so gradients will do, with a nearby `hessian` as a guess.
    Those that end near a limit go on with the exact one. `unit` is the rise in the loss that counts
    as 1.
    """
    enough = _NEAR_ENOUGH * unit**0.5
    engine, slots = for_held_fits(objective.facts._replace(fits=len(starts)))
    formulas = objective.formulas
    program = objective.program
    logarithmic = objective.logarithmic
    tiles = (Tiles(Block(()), shared=term.operand) for term in objective.data)
    operands = objective.operands(tiles, engine)
    settings = newton.Settings.of(logarithmic, objective.epsilon)._replace(enough=enough)
    guess = np.where(held | held[:, None], np.eye(len(held)), hessian)

    def ask(query: queries.Query, x: Array) -> Any:
        given = ask_stack, (formulas, query), operands, x
        answer = program.kernels.run(engine, *given, options=formulas.xla_options)
        return jax.tree.map(np.asarray, answer)

    def gradient(states: newton.State) -> Any:
        here = ask(queries.gradient, states.candidate)
        slope = np.where(held, 0, here.gradient)
        hessian = newton.by_secant(states, slope, guess)
        return here._replace(gradient=slope, hessian=hessian), states.candidate

    def task(number: int) -> tuple[Indices, Floats, Floats]:
        fits = np.arange(number * slots, (number + 1) * slots)
        wanted = fits < len(starts)
        x = starts.take(fits, axis=0, mode="clip")
        states: Any = newton.solve_stacked(gradient, settings, x, wanted, _STEPS)
        inside = away_from_limits(logarithmic, np.sqrt(states.here.hessian.diagonal(0, 1, 2)))
        distance = norm(times(inverse_root(states.here.hessian).mT, states.here.gradient))
        tested = (states.x != x).any(axis=1) | held.all()  # or the guess may be far too steep
        kept = wanted & tested & inside & np.isfinite(states.loss) & (distance <= enough)
        x = states.x
        loss = states.loss - distance**2 / 2
        if (wanted & ~inside).any() and not objective.by_differences:
            exact = _minima(ask, program, x, (wanted & ~inside) * objective.count, held)
            kept |= exact.settled
            loss = np.where(exact.settled, exact.loss, loss)
        return fits[kept], x[kept], loss[kept]

    count = -(-len(starts) // slots)
    if engine is Engine.HOST:  # whose many short calls would only contend for the GIL
        return map(task, range(count))
    return in_parallel(task, count, objective.team)


def _inline(function: Callable[..., Any], static: tuple[Hashable, ...], *args: Any) -> Any:
    return function(*static, *args)


def _settle(
    call: Call,
    program: Program,
    how: _How,
    operands: Operands,
    x: Array,
    counts: Array,
) -> tuple[Array, Array, Estimates]:
    """Whether each fit is a plain minimum, whether it needs strong zeros, and its results.

    A spare slot has a count of 0.
    """
    xp = namespace(counts)
    formulas = how.formulas

    def ask(query: queries.Query, x: Array) -> Any:
        return call(ask_stack, (formulas, query), operands, x)

    def ask_section(formula: Likelihood, section: int, query: queries.Query, x: Array) -> Any:
        alone = operands._replace(data=(operands.data[section],), penalties=())
        return call(ask_stack, (Formulas((formula,), ()), query), alone, x)

    x, loss, held, factor, settled, spoiled = _minima(ask, program, off_zero(x), counts)
    for section, audit in enumerate(how.audits):
        if audit is not None:
            settled &= ask_section(audit, section, queries.magnitude, x) == 0
    if how.sampling:
        meat = ask_section(formulas.data[0].squared_scores, 0, queries.hessian, x).hessian
        spread, axes = eigh(factor.mT @ meat @ factor)
        settled &= (spread > _LEAST_VARIANCE * spread[..., -1:]).sum(-1) == (~held).sum(-1)
        factor = factor @ axes * xp.sqrt(abs(spread[..., None, :]))
    found = x, factor, loss, held
    estimates = call(_estimates, (program, formulas), operands._replace(data=()), *found)
    return settled, spoiled, estimates


class _Minima(NamedTuple):
    x: Array
    loss: Array
    held: Array  # the coordinates that are, those at a limit included
    factor: Array  # of the others' covariance
    settled: Array
    spoiled: Array  # a derivative was not finite where the value was


def _minima(
    ask: Ask, program: Program, x: Array, counts: Array, fixed: Array | bool = False
) -> _Minima:
    """Newton's steps and the quick checks. A coordinate is held once it has reached a limit."""
    xp = namespace(counts)
    logarithmic: Array = program.layout.logarithmic
    ends = program.layout.finite_ends
    settings = newton.Settings.of(program.layout.logarithmic, program.epsilon)
    value = partial(ask, queries.value)

    def values(first: Array, second: Array) -> Array:
        return xp.stack([value(first), value(second)])

    def held_at(x: Array) -> Array:
        return fixed | (ends.any(axis=0) & (xp.abs(x) == AT_A_LIMIT))

    def evaluate(states: newton.State) -> tuple[Any, Array]:
        x = states.candidate
        here = ask(queries.hessian, x)
        if fixed is False and not ends.any():
            return here, x
        # The others end with it on the limit itself, where they may cease to matter.
        sides = sides_reached(holding(here, held_at(x)), ends, program.epsilon)
        onward = xp.where(sides == 0, x, sides * AT_A_LIMIT)
        return holding(here, held_at(onward)), onward

    states = newton.solve_stacked(evaluate, settings, x, counts > 0, _STEPS)
    x = states.x
    here = states.here
    held = held_at(x)
    settled = (counts > 0) & states.done & (states.nonconvex_steps <= FEW_NONCONVEX_STEPS)
    if ends.any():
        logarithmic = logarithmic & ~just_inside(value, x, here, ends)
        beside = value(xp.where(held & (abs(x) == AT_A_LIMIT), x * _BESIDE, x))
        settled &= abs(beside - here.value) <= rounding.margin(here.magnitude, program.epsilon)
    plain = plain_minimum(values, x, here, None, logarithmic, counts, settings.epsilon, held=held)
    settled &= plain.confirmed
    return _Minima(x, here.value, held, plain.factor, settled, queries.is_spoiled(states.here))


def _estimates(
    program: Program, formulas: Formulas, operands: Operands, *found: jax.Array
) -> Estimates:
    of_entry = program.layout.own_coordinates
    has_its_own = of_entry != NONE

    def one(x: jax.Array, factor: jax.Array, loss: jax.Array, held: jax.Array) -> Estimates:
        theta, root = program.pushed(operands.context, x, factor)
        loglik = formulas.with_penalties(operands, queries.value, -loss, x)
        at_limit = held[of_entry] & has_its_own
        stderr = jnp.where(at_limit, jnp.nan, jnp.linalg.norm(root, axis=1))
        return Estimates(theta, stderr, loglik, at_limit)

    return jax.vmap(one)(*found)
