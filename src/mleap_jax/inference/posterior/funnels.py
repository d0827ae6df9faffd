"""Which leaves are effects: those that are integrated out before a mode is looked for.

Where a prior's scale is itself unknown, the joint density is a funnel, whose mode is no guide.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ...atoms.search import Found
from ...atoms.sites import Given, Kind
from ...common import Floats, Mask, TooLargeError, listing
from ...constraints import real
from ...fitting.problem import Problem
from ...objective.core import Objective
from ...objective.formula import Context
from ...objective.generic import generic
from ...objective.penalties import Prior
from ...objective.terms import FormulaTerm, Penalty
from ...plan import DENSE_LIMIT
from ...tracing.jaxprs import used_inputs
from ...tracing.traced import Traced

_NEARBY = 0.1  # relative; a move in the other leaves that shows whether they set a curvature
_SAME = 1e-8  # relative


def effects_of(problem: Problem, joint: Objective, x: Floats) -> tuple[str, ...]:
    """The latent leaves, those of a funnel, and any that are too long for a dense curvature."""
    fitted = problem.objective.program.layout
    layout = joint.program.layout
    nlls = [term.formula.nll for term in joint.data if term.reads_data]
    read = {k for nll in nlls for k in used_inputs(nll.jaxpr)}
    sizes = np.bincount(layout.kinds, minlength=len(layout.leaves))
    priors = _priors(problem, joint)
    effects = list(fitted.latent_leaves)
    left = fitted.size
    for k in sorted(_integrable(problem), key=lambda k: (k not in read, -sizes[k])):
        # A leaf that the data do not read is a mean or a scale of the effects, if there are any.
        is_funnel = (k in read or not effects) and _is_scaled(priors, x, layout.kinds == k)
        if is_funnel or left > DENSE_LIMIT:
            effects.append(layout.leaves[k].name)
            left -= sizes[k]
    if left > DENSE_LIMIT:
        long = [leaf.name for leaf in layout.leaves if leaf.shape and leaf.name not in effects]
        raise TooLargeError(
            f"The posterior of {left:,} constrained parameters would need a dense matrix of them. "
            f"Leave {listing(long)} free, and transform it in the model."
        )
    return tuple(effects)


def _integrable(problem: Problem) -> list[int]:
    """The arrays that could be latent: wholly free, but for equalities of their own."""
    program = problem.objective.program
    ruled = set[int]()
    for (_, excess), rule in zip(program.functions.rules, problem.model._rules):
        read = used_inputs(excess.jaxpr)
        if len(read) > 1 or not rule.is_equality:
            ruled.update(read)
    return [
        k
        for k, leaf in enumerate(program.layout.leaves)
        if leaf.constraint == real and leaf.free is None and leaf.free_entries.size > 1
        if k not in ruled
    ]


def _priors(problem: Problem, joint: Objective) -> list[FormulaTerm]:
    """The terms that read no data."""
    terms: list[FormulaTerm] = [term for term in joint.data if not term.reads_data]
    prior = problem.objective.program.functions.named("log_prior")
    if prior is None:
        return terms
    program = joint.program
    formula = program.derived(
        smoothed, lambda: Prior(program.layout, prior.like(partial(smoothed, prior)))
    )
    context = Context(joint.context.anchor)
    return [*terms, Penalty(formula, context, np.float64(1), joint.plan.prior_engine)]


def _is_scaled(priors: Sequence[FormulaTerm], x: Floats, own: Mask) -> bool:
    """Whether other leaves change the priors' curvature in this one."""
    direction = (own * generic(len(x)))[:, None]
    moved = x + _NEARBY * generic(len(x)) * ~own * (np.abs(x) + _NEARBY)
    for term in priors:
        here, there = (term.products(point, direction).hessian[own, 0] for point in (x, moved))
        if (np.abs(there - here) > _SAME * np.abs(here)).any():
            return True
    return False


def smoothed(prior: Traced, *leaves: jax.Array) -> jax.Array:
    """With a Normal of the same variance for each Laplace density, so that it has a curvature."""
    atoms = Found.of(prior)
    if atoms is None or set(atoms.kinds) != {Kind.ABS}:
        return prior(*leaves)
    zeros = np.zeros(len(atoms.kinds))

    def without_kinks(shifts: jax.Array) -> tuple[jax.Array, jax.Array]:
        (value,), arguments = atoms.evaluated(leaves, Given(zeros, zeros, shifts))
        return value, jnp.concatenate(arguments)

    (value, arguments), rates = jax.value_and_grad(without_kinks, has_aux=True)(zeros)
    return value - ((rates * arguments) ** 2).sum() / 4
