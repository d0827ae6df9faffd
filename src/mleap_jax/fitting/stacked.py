"""Fits side by side, as far as each reaches a plain minimum.

They take the steps and make the checks that a single fit begins with, and leave the rest to it.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Indices, PyTree, namespace
from ..execution.kernels import NotDifferentiable
from ..execution.processes import Team
from ..execution.rows import in_parallel
from ..objective import queries
from ..objective.core import Formulas, Objective, Operands
from ..objective.kinks import off_zero
from ..objective.penalties import Spring
from ..objective.program import Program
from ..objective.stacks import Packing, ask_stack, sprung
from ..plan import Engine, plan_for
from ..solvers import newton
from ..verdict.plain import plain_minimum
from .retries import PLAIN_JOURNEY

_STEPS = 50  # a fit that needs more goes on alone, and holds up no other

# Calls a JAX function with these static arguments, followed by arrays.
Call = Callable[..., Any]


class Estimates(NamedTuple):
    """A leading axis of fits, on the user's scale."""

    theta: Array
    stderr: Array
    loglik: Array
    loss: Array
    x: Array


def solve_stacks(
    objective: Objective, start: Floats, packing: Packing, team: Team
) -> Iterator[tuple[Indices, Estimates]]:
    """The fits of each stack that are settled, with their results. `team` shares out the stacks."""
    facts = objective.facts._replace(rows=packing.rows, fits=len(packing.counts))
    plan = plan_for(facts._replace(devices_chosen=facts.devices_chosen or team.size > 1))
    program = objective.program

    def task(number: int, formulas: Formulas = objective.formulas) -> tuple[Indices, Estimates]:
        fits, stack = packing.members[number], packing.stack(number)
        counts = np.pad(packing.counts[fits], (0, packing.slots - len(fits)))
        operands, x = (
            objective.operands(stack.sections),
            start if stack.starts is None else stack.starts,
        )
        given = operands, stack.springs, x, counts
        if plan.engine is Engine.HOST:
            answer = _settle(partial(program.kernels.run, Engine.HOST), program, formulas, *given)
        else:
            if team.devices:
                given = jax.device_put(given, team.devices[number % team.size])
            static, options = (_inline, program, formulas), formulas.xla_options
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


def _inline(function: Callable[..., Any], static: tuple[Hashable, ...], *args: Any) -> Any:
    return function(*static, *args)


def _settle(
    call: Call,
    program: Program,
    formulas: Formulas,
    operands: Operands,
    springs: Spring | None,
    x: Array,
    counts: Array,
) -> tuple[Array, Array, Estimates]:
    """Whether each fit is a plain minimum, whether it needs strong zeros, and its results.

    A spare slot has a count of 0.
    """
    xp, logarithmic = namespace(counts), program.layout.logarithmic

    def ask(query: queries.Query, x: Array, formulas: Formulas = formulas) -> Any:
        return call(ask_stack, (formulas, query), operands, springs, x)

    def values(first: Array, second: Array) -> Array:
        return xp.stack([ask(queries.value, first), ask(queries.value, second)])

    settings = newton.Settings.of(logarithmic, program.epsilon)
    hessian = partial(ask, queries.hessian)
    states = newton.solve_stacked(hessian, settings, off_zero(x), counts > 0, _STEPS)
    plain = plain_minimum(
        values, states.x, states.here, None, logarithmic, counts, settings.epsilon
    )
    settled = (counts > 0) & states.done & (states.nonconvex_steps <= PLAIN_JOURNEY)
    if any(each.has_indexing for each in program.likelihoods):
        strict = formulas._replace(data=tuple(each.strict for each in program.likelihoods))
        settled &= xp.isfinite(ask(queries.value, states.x, strict))
    found = springs, states.x, plain.factor, states.loss
    estimates = call(_estimates, (program, formulas), operands._replace(data=()), *found)
    return settled & plain.confirmed, queries.is_spoiled(states.here), estimates


def _estimates(
    program: Program, formulas: Formulas, operands: Operands, *found: PyTree
) -> Estimates:
    def one(spring: Spring | None, x: jax.Array, factor: jax.Array, loss: jax.Array) -> Estimates:
        theta, root = program.pushed(operands.context, x, factor)
        loglik = formulas.with_penalties(sprung(operands, spring), queries.value, -loss, x)
        return Estimates(theta, jnp.linalg.norm(root, axis=1), loglik, loss, x)

    return jax.vmap(one)(*found)
