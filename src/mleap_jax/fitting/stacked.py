"""Fits side by side, as far as each reaches a plain minimum.

They take the steps and make the checks that a single fit begins with, and leave the rest to it.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Indices, Mask, namespace
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..execution.processes import Team
from ..execution.rows import in_parallel
from ..linalg.dense import eigh, inverse_root, norm, times
from ..objective import queries
from ..objective.core import Formulas, Objective, Operands
from ..objective.generic import off_zero
from ..objective.likelihood import Likelihood
from ..objective.program import Program
from ..objective.stacks import Packing, Stack, Tiles, ask_stack
from ..plan import Engine, for_held_fits, plan_for
from ..solvers import newton
from ..verdict.plain import away_from_limits, plain_minimum
from .retries import FEW_NONCONVEX_STEPS

_LEAST_VARIANCE = 1e-6  # of the scores' greatest; with less, one row may determine a parameter
_STEPS = 50  # a fit that needs more goes on alone, and holds up no other
_NEAR_ENOUGH = 3e-3  # standard errors; less the predicted gain, the loss is then good to 1e-6

# Calls a JAX function with these static arguments, followed by arrays.
Call = Callable[..., Any]


class Estimates(NamedTuple):
    """A leading axis of fits, on the user's scale."""

    theta: Array
    stderr: Array
    loglik: Array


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

    def task(number: int, formulas: Formulas = objective.formulas) -> tuple[Indices, Estimates]:
        fits = packing.members[number]
        stack = packing.stack(number)
        counts = np.pad(packing.counts[fits], (0, packing.slots - len(fits)))
        given = objective.operands(stack), start, counts
        how = _How(formulas, _audits(objective, stack), sampling)
        if plan.engine is Engine.HOST:
            answer = _settle(partial(program.kernels.run, Engine.HOST), program, how, *given)
        else:
            if team.devices:
                given = jax.device_put(given, team.devices[number % team.size])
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
    `unit` is the rise in the loss that counts as 1.
    """
    enough = _NEAR_ENOUGH * unit**0.5
    engine, slots = for_held_fits(objective.facts._replace(fits=len(starts)))
    formulas = objective.formulas
    logarithmic = objective.logarithmic
    operands = objective.operands(Tiles(Block(()), shared=term.operand) for term in objective.data)
    settings = newton.Settings.of(logarithmic, objective.epsilon)._replace(enough=enough)
    guess = np.where(held | held[:, None], np.eye(len(held)), hessian)

    def gradient(states: newton.State) -> Any:
        given = ask_stack, (formulas, queries.gradient), operands, states.candidate
        here = objective.program.kernels.run(engine, *given, options=formulas.xla_options)
        here = jax.tree.map(np.asarray, here)
        slope = np.where(held, 0, here.gradient)
        return here._replace(gradient=slope, hessian=newton.by_secant(states, slope, guess))

    def task(number: int) -> tuple[Indices, Floats, Floats]:
        fits = np.arange(number * slots, (number + 1) * slots)
        wanted = fits < len(starts)
        x = starts.take(fits, axis=0, mode="clip")
        states: Any = newton.solve_stacked(gradient, settings, x, wanted, _STEPS)
        inside = away_from_limits(logarithmic, np.sqrt(states.here.hessian.diagonal(0, 1, 2)))
        distance = norm(times(inverse_root(states.here.hessian).mT, states.here.gradient))
        tested = (states.x != x).any(axis=1) | held.all()  # or the guess may be far too steep
        kept = wanted & tested & inside & np.isfinite(states.loss) & (distance <= enough)
        return fits[kept], states.x[kept], (states.loss - distance**2 / 2)[kept]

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
    logarithmic = program.layout.logarithmic
    formulas = how.formulas

    def ask(query: queries.Query, x: Array) -> Any:
        return call(ask_stack, (formulas, query), operands, x)

    def ask_section(formula: Likelihood, section: int, query: queries.Query, x: Array) -> Any:
        alone = operands._replace(data=(operands.data[section],), penalties=())
        return call(ask_stack, (Formulas((formula,), ()), query), alone, x)

    def values(first: Array, second: Array) -> Array:
        return xp.stack([ask(queries.value, first), ask(queries.value, second)])

    settings = newton.Settings.of(logarithmic, program.epsilon)

    def hessian(states: newton.State) -> Any:
        return ask(queries.hessian, states.candidate)

    states = newton.solve_stacked(hessian, settings, off_zero(x), counts > 0, _STEPS)
    plain = plain_minimum(
        values, states.x, states.here, None, logarithmic, counts, settings.epsilon
    )
    settled = (counts > 0) & states.done & (states.nonconvex_steps <= FEW_NONCONVEX_STEPS)
    for section, audit in enumerate(how.audits):
        if audit is not None:
            settled &= ask_section(audit, section, queries.magnitude, states.x) == 0
    factor = plain.factor
    if how.sampling:
        meat = ask_section(formulas.data[0].squared_scores, 0, queries.hessian, states.x).hessian
        spread, axes = eigh(factor.mT @ meat @ factor)
        settled &= spread[..., 0] > _LEAST_VARIANCE * spread[..., -1]
        factor = factor @ axes * xp.sqrt(abs(spread[..., None, :]))
    found = states.x, factor, states.loss
    estimates = call(_estimates, (program, formulas), operands._replace(data=()), *found)
    return settled & plain.confirmed, queries.is_spoiled(states.here), estimates


def _estimates(
    program: Program, formulas: Formulas, operands: Operands, *found: jax.Array
) -> Estimates:
    def one(x: jax.Array, factor: jax.Array, loss: jax.Array) -> Estimates:
        theta, root = program.pushed(operands.context, x, factor)
        loglik = formulas.with_penalties(operands, queries.value, -loss, x)
        return Estimates(theta, jnp.linalg.norm(root, axis=1), loglik)

    return jax.vmap(one)(*found)
