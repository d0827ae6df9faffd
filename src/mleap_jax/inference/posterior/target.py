"""The posterior as two objectives: one to draw from, and one that has a mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...atoms.sites import Kind
from ...common import Floats, Mask
from ...fitting.problem import Problem
from ...latent.marginal import Marginal
from ...latent.program import LatentProgram
from ...model import Latent
from ...names import as_tuple
from ...objective.core import Objective
from ...objective.program import Program
from ...parameters import Layout
from ...plan import Engine
from ...structure.degrees import degree
from ...tracing.jaxprs import transformed, used_inputs
from ...tracing.traced import Traced
from .funnels import effects_of, smoothed

LogDensity = Callable[..., Any]  # of the user's leaves


@dataclass(frozen=True, eq=False)
class Target:
    """Both objectives have the constraints' log-Jacobian in their priors.

    The `outer` one has the effects integrated out. It is only a guide, and need not be exact.
    """

    joint: Objective
    outer: Objective
    start: Floats  # of `outer`

    @classmethod
    def of(cls, problem: Problem, theta: Floats) -> "Target":
        """Starting from `theta`, on the user's scale."""
        joint, x = _objective(problem, theta, ())
        effects = effects_of(problem, joint, x)
        outer, start = _objective(problem, theta, effects) if effects else (joint, x)
        return cls(joint.with_l1_by_autodiff(), outer, start)

    @cached_property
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
    old = fitted.layout
    fixed = as_tuple(problem.options["fixed"], "fixed")
    layout = Layout(old.form, problem.model.constraints, fixed, effects, old.axes, _closed(problem))
    is_transformed = layout.constrained.any() or old.constrained.any()
    if not (is_transformed or old.latent_leaves or effects or problem.objective.strength != 1):
        return fitted  # whose kernels are at hand
    priors, densities = _terms(problem, layout)
    kind = Program
    latent = None
    traced = {"log_prior": _sum(layout, priors if effects else priors + densities)}
    if effects:
        kind = LatentProgram
        traced["log_density"] = _sum(layout, densities)
        latent = Latent(effects, traced["log_density"], nodes=1)
    model = replace(problem.model, latent=latent)
    functions = replace(fitted.functions, of_params=tuple(traced.items()))
    joint = [section.joint for section in problem.dataset.sections]
    return kind(model, layout, functions, joint, fitted.dtype, problem.objective.team)


def _terms(problem: Problem, layout: Layout) -> tuple[list[LogDensity], list[LogDensity]]:
    """Those that read none of the layout's latent leaves, and those that do."""
    functions = problem.objective.program.functions
    strength = problem.objective.strength
    priors: list[LogDensity] = [lambda *leaves: layout.log_jacobian(leaves)]
    densities: list[LogDensity] = list(filter(None, [functions.named("log_density")]))
    prior = functions.named("log_prior")
    if prior is None:
        return priors, densities
    if any(layout.leaves[k].name in layout.latent_leaves for k in used_inputs(prior.jaxpr)):
        densities.append(lambda *leaves: strength * smoothed(prior, *leaves))
    else:
        priors.append(lambda *leaves: strength * prior(*leaves))
    return priors, densities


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
    held = [k for k, leaf in enumerate(layout.leaves) if layout.fixed[leaf.entries].all()]
    closed = set[str]()
    for (name, excess), rule in zip(program.functions.rules, problem.model._rules):
        read = [k for k in used_inputs(excess.jaxpr) if k not in held]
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
