"""The posterior as two objectives: one to draw from, and one that has a mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...atoms.search import Found
from ...atoms.sites import Given, Kind
from ...common import Floats, Mask, TooLargeError, listing
from ...fitting.problem import Problem
from ...latent.marginal import Marginal
from ...latent.program import LatentProgram
from ...model import Latent
from ...objective.core import Objective
from ...objective.formula import Context
from ...objective.generic import generic
from ...objective.penalties import Prior
from ...objective.program import Program
from ...objective.terms import FormulaTerm, Penalty
from ...parameters import Layout
from ...plan import DENSE_LIMIT, Engine
from ...structure.degrees import degree
from ...tracing.jaxprs import transformed, used_inputs
from ...tracing.traced import Traced

LogDensity = Callable[..., Any]  # of the user's leaves

_NEARBY = 0.1  # a move in the other leaves that shows whether they set a prior's curvature
_SAME = 1e-8  # relative


@dataclass(frozen=True, eq=False)
class Target:
    """Both objectives have the constraints' log-Jacobian in their priors.

    Effects are the latent leaves, and any others whose prior has a scale that is itself unknown.
    Their joint density has no useful mode, so the `outer` objective integrates them out. It is only
    a guide, and need not be exact.
    """

    joint: Objective
    outer: Objective
    start: Floats  # of `outer`

    @classmethod
    def of(cls, problem: Problem, theta: Floats) -> "Target":
        """Starting from `theta`, on the user's scale."""
        joint, x = _objective(problem, theta, ())
        effects = _effects(problem, joint, x)
        outer, start = _objective(problem, theta, effects) if effects else (joint, x)
        return cls(joint.with_l1_by_autodiff(), outer, start)

    @property
    def is_effect(self) -> Mask:
        """By coordinate of `joint`."""
        layout = self.joint.program.layout
        effects = self.outer.program.layout.latent_leaves
        return np.isin([leaf.name for leaf in layout.leaves], effects)[layout.kinds]

    def is_allowed(self, points: Floats) -> Mask:
        """Whether each point of `joint` is within the inequalities and the limits."""
        program = self.joint.program
        if not program.has_rules:
            return np.ones(len(points), bool)
        given = self.joint.context.anchor, points
        return program.kernels.run(Engine.HOST, _are_allowed, (program,), *given)


def _are_allowed(program: Program, anchor: jax.Array | None, points: jax.Array) -> jax.Array:
    def is_allowed(x: jax.Array) -> jax.Array:
        coordinates, sides, values = program.layout.closed_limits
        leaves = program.layout.constrain(x, anchor)
        excesses: list[Any] = [
            rule.excess(*leaves) for rule in program.rules if rule.kind is Kind.AT_MOST
        ]
        excesses.append(sides * (x[coordinates] - values))
        return (jnp.concatenate([each.ravel() for each in excesses]) <= 0).all()

    return jax.vmap(is_allowed)(points)


def _objective(
    problem: Problem, theta: Floats, effects: tuple[str, ...]
) -> tuple[Objective, Floats]:
    """With the `effects` integrated out by Laplace's method; and its coordinates at `theta`."""
    fitted = problem.objective
    key = Target, effects, fitted.strength
    program = fitted.program.derived(key, lambda: _program(problem, effects))
    x = program.layout.unconstrain(theta)
    objective = Objective.of(program, program.context_at(theta, x), problem.dataset, fitted.team)
    return Marginal.around(objective) if effects else objective, x


def _program(problem: Problem, effects: tuple[str, ...]) -> Program:
    fitted = problem.objective.program
    strength = problem.objective.strength
    functions = fitted.functions
    old = fitted.layout
    fixed = problem.options["fixed"]
    assert isinstance(fixed, tuple)
    layout = Layout(old.form, problem.model.constraints, fixed, effects, old.axes, _closed(problem))
    is_plain = not (
        layout.constrained.any() or old.constrained.any() or old.latent_leaves or effects
    )
    if is_plain and strength == 1:
        return fitted  # whose kernels are at hand
    terms: list[LogDensity] = [lambda *leaves: layout.log_jacobian(leaves)]
    densities: list[LogDensity] = list(filter(None, [functions.named("log_density")]))
    prior = functions.named("log_prior")
    if prior and any(layout.leaves[k].name in effects for k in used_inputs(prior.jaxpr)):
        densities.append(lambda *leaves: strength * _smoothed(prior, *leaves))
    elif prior:
        terms.append(lambda *leaves: strength * prior(*leaves))
    sums = (
        {"log_prior": terms, "log_density": densities}
        if effects
        else {"log_prior": terms + densities}
    )
    traced = tuple((name, _sum(layout, each)) for name, each in sums.items())
    latent = Latent(effects, traced[1][1], nodes=1) if effects else None
    given = (
        layout,
        replace(functions, of_params=traced),
        [s.joint for s in problem.dataset.sections],
    )
    kind = LatentProgram if effects else Program
    return kind(replace(problem.model, latent=latent), *given, fitted.dtype, problem.objective.team)


def _smoothed(prior: Traced, *leaves: jax.Array) -> jax.Array:
    """With a Normal of the same variance for each Laplace density, so that it has a curvature."""
    atoms = Found.of(prior)
    if atoms is None or not len(atoms.kinds) or (atoms.kinds != Kind.ABS).any():
        return prior(*leaves)
    zeros = np.zeros(len(atoms.kinds))

    def without_kinks(shifts: jax.Array) -> tuple[jax.Array, jax.Array]:
        (value,), arguments = atoms.evaluated(leaves, Given(zeros, zeros, shifts))
        return value, jnp.concatenate(arguments)

    (value, arguments), rates = jax.value_and_grad(without_kinks, has_aux=True)(zeros)
    return value - ((rates * arguments) ** 2).sum() / 4


def _sum(layout: Layout, terms: Sequence[LogDensity]) -> Traced:
    def total(*leaves: jax.Array) -> jax.Array:
        return sum((term(*leaves) for term in terms), jnp.zeros(()))

    avals = [jax.ShapeDtypeStruct(shape, float) for shape in layout.shapes]
    closed = transformed(jax.make_jaxpr(total)(*avals))
    return Traced(closed.jaxpr, closed.consts, len(avals))


def _closed(problem: Problem) -> tuple[str, ...]:
    """The leaves that linear rules read keep their own scale, on which those stay flat."""
    program = problem.objective.program
    layout = program.layout
    is_bounded = np.isfinite(layout.limits)
    closed = set[str]()
    for (name, excess), rule in zip(program.functions.rules, problem.model._rules):
        read = [
            k for k in used_inputs(excess.jaxpr) if not layout.fixed[layout.leaves[k].entries].all()
        ]
        leaves = [layout.leaves[k] for k in read]
        if degree(excess.jaxpr, read) <= 1 and all(leaf.constraint.elementwise for leaf in leaves):
            closed |= {leaf.name for leaf in leaves if is_bounded[:, leaf.entries].any()}
        elif rule.is_equality:
            raise ValueError(
                f"`{name}` is an equality that is not linear in free or bounded parameters. A "
                "density on a curved surface depends on how the surface is written, so there is no "
                "one posterior. Write the model in parameters that satisfy it."
            )
    return tuple(sorted(closed))


def _effects(problem: Problem, joint: Objective, x: Floats) -> tuple[str, ...]:
    """Long leaves count too, if the rest could not otherwise have a dense curvature."""
    fitted = problem.objective.program
    layout = joint.program.layout
    read = {
        k
        for t in problem.objective.data
        if t.section.has_data
        for k in used_inputs(t.formula.nll.jaxpr)
    }
    ruled = {k for _, excess in fitted.functions.rules for k in used_inputs(excess.jaxpr)}
    effects = list(fitted.layout.latent_leaves)
    sizes = np.bincount(layout.kinds, minlength=len(layout.leaves))
    priors = _priors(problem, joint)
    left = fitted.layout.size
    for k in sorted(range(len(sizes)), key=lambda k: (k not in read, -sizes[k])):
        leaf = layout.leaves[k]
        is_free = leaf.free is None and not layout.constrained[leaf.coordinates].any()
        if not is_free or sizes[k] < 2 or k in ruled or leaf.name in effects:
            continue
        # A leaf that the data do not read is a mean or a scale of the effects, if there are any.
        is_funnel = (k in read or not effects) and _is_scaled(priors, x, layout.kinds == k)
        if is_funnel or left > DENSE_LIMIT:
            effects.append(leaf.name)
            left -= sizes[k]
    if left > DENSE_LIMIT:
        long = [leaf.name for leaf in layout.leaves if leaf.shape and leaf.name not in effects]
        raise TooLargeError(
            f"The posterior of {left:,} constrained parameters would need a dense matrix of them. "
            f"Leave {listing(long)} free, and transform it in the model."
        )
    return tuple(effects)


def _priors(problem: Problem, joint: Objective) -> list[FormulaTerm]:
    """The terms that read no data."""
    program = joint.program
    terms: list[FormulaTerm] = [term for term in joint.data if not term.section.has_data]
    prior = problem.objective.program.functions.named("log_prior")
    if prior is None:
        return terms
    layout = program.layout
    formula = program.derived(
        _smoothed, lambda: Prior(layout, _sum(layout, [partial(_smoothed, prior)]))
    )
    return [
        *terms,
        Penalty(formula, Context(joint.context.anchor), np.float64(1), joint.plan.prior_engine),
    ]


def _is_scaled(priors: Sequence[FormulaTerm], x: Floats, own: Mask) -> bool:
    """Whether other leaves change the priors' curvature in this one."""
    direction = (own * generic(len(x)))[:, None]
    moved = x + _NEARBY * generic(len(x)) * ~own * (np.abs(x) + _NEARBY)
    for term in priors:
        here, there = (term.products(point, direction).hessian[own, 0] for point in (x, moved))
        if (np.abs(there - here) > _SAME * np.abs(here)).any():
            return True
    return False
