"""What the inner problem of a model with latent variables adds to a verdict and a `Fit`."""

import numpy as np

from ..common import Floats, Mask, listing
from ..curvature.undetermined import EXACT, Undetermined
from ..latent.integrals import Laplace
from ..latent.marginal import Integrated, Marginal
from ..latent.modes import Failure, Trouble
from ..linalg.pattern import spared
from ..objective import checks
from ..objective.core import Objective
from ..solvers.loop import Run, Stop
from ..tracing.jaxprs import used_inputs
from ..verdict.status import Cause, Verdict
from .outcome import Outcome
from .precision import Precision, precision_of
from .problem import Options

_CAUSES = {
    Trouble.NO_MODE: Cause.NO_MODE,
    Trouble.FLAT: Cause.INNER_FLAT,
    Trouble.SADDLE: Cause.INNER_SADDLE,
    Trouble.STALLED: Cause.INNER_STALLED,
}
_EDGES = {Cause.EDGE, Cause.AT_WALL}


def without_a_start(objective: Objective, x: Floats) -> Outcome | None:
    """The outcome if u has no mode at `x`. Bad input is an error instead."""
    if not isinstance(objective, Marginal):
        return None
    failure = objective.integral.at(x)
    if not isinstance(failure, Failure):
        return None
    checks.check_start(objective.integral.joint, x, gradient_too=False)
    if failure.trouble is Trouble.NOT_FINITE:
        layout = objective.program.layout
        checks.check_fields(objective, objective.integral.joint.push(x, np.empty((len(x), 0)))[0])
        raise ValueError(
            f"`log_density`, or a derivative of it or of `nll` in {listing(layout.latent_leaves)}, "
            "is not finite at `init`. Give each scale its constraint and a start above 0, and "
            "start the latent variables where both are smooth."
        )
    verdict = _blaming(objective, failure, _CAUSES[failure.trouble], x)
    return Outcome(Run(x, np.array([np.nan]), Stop.FINISHED), verdict)


def explained(objective: Objective, outcome: Outcome) -> Outcome:
    """The marginal loss also ends where u's mode does, and that is no limit of the model's."""
    if not isinstance(objective, Marginal):
        return outcome
    if len(objective.integral.integrand.undetermined):
        outcome = outcome._replace(verdict=outcome.verdict.also(Cause.UNDETERMINED))
    at_an_edge = not _EDGES.isdisjoint(outcome.verdict.findings)
    at_an_edge |= isinstance(objective.integral.at(outcome.run.x), Failure)
    if not at_an_edge or (failure := objective.integral.failure) is None:
        return outcome
    return Outcome(outcome.run, _blaming(objective, failure, Cause.INNER_EDGE, outcome.run.x))


def _blaming(objective: Objective, failure: Failure, cause: Cause, x: Floats) -> Verdict:
    entries = np.flatnonzero(objective.program.layout.latent)[failure.entries]
    return Verdict(x, np.nan, {cause: None}, held=entries)


def conditional(objective: Objective, x: Floats) -> Precision | None:
    integral = _integral(objective, x)
    if integral is None:
        return None
    integrand = integral.integrand
    given = integrand.variables.kinds, objective.program.layout.latent, integral.mode.factor
    return precision_of(integrand.pattern, integral.mode.here.hessian, *given)


def _integral(objective: Objective, x: Floats) -> Laplace | None:
    point = objective.integral.at(x) if isinstance(objective, Marginal) else None
    return point.integral if isinstance(point, Integrated) else None


def degrees_of_freedom(objective: Objective, x: Floats, given: Precision | None) -> Floats | None:
    """Of each latent leaf: its share of the trace of H⁻¹ times the likelihood's part of H."""
    integral = _integral(objective, x)
    if given is None or integral is None:
        return None
    integrand = integral.integrand
    hessian = np.zeros(integrand.pattern.length)
    for each in integrand.likelihoods:
        hessian += each.expand(integral.theta, spared(integral.mode.u)).hessian
    layout = objective.program.layout
    by_name = {
        layout.leaves[k].name: edf
        for k, edf in zip(integrand.variables.latent, given.traces(hessian))
    }
    return np.array([by_name[name] for name in layout.latent_leaves])


def undetermined(
    objective: Objective, x: Floats, known: Undetermined | None
) -> Undetermined | None:
    """On the user's scale: those `known` of θ, and the directions that the integral leaves out."""
    integral = _integral(objective, x)
    if integral is None:
        return known
    latent = objective.program.layout.latent
    diagonal = np.abs(integral.mode.here.hessian[: latent.sum()])
    unit = np.zeros(len(latent))
    unit[latent] = np.where(diagonal > 0, diagonal, 1) ** -0.5
    left_out = Undetermined.of(integral.integrand.undetermined.T, unit[latent], EXACT)
    directions = np.zeros((len(latent), left_out.directions.shape[1]))
    directions[latent] = left_out.directions
    if known is None:
        return Undetermined(directions, unit, EXACT) if directions.size else None
    directions = np.hstack([known.directions, directions])
    return Undetermined(directions, np.hypot(known.unit, unit), known.tolerance)


def multipliers(objective: Objective, x: Floats) -> Floats | float:
    """The slopes of the loss in the values of the equalities that hold latent variables."""
    integral = _integral(objective, x)
    if integral is None:
        return np.nan
    equalities = integral.integrand.equalities
    slopes = integral.with_the_mode_held.u
    hessian = integral.integrand.pattern.matrix(integral.mode.here.hessian)
    unexplained = slopes - hessian @ integral.mode.factor.solve(slopes)
    return equalities.normals @ unexplained @ equalities.of_values


def options(objective: Objective, given: Options) -> Options:
    """With the rule that the integral ended on."""
    if not isinstance(objective, Marginal):
        return given
    return {**given, "integration": objective.integral.integration._asdict()}


def has_effects_in_prior(objective: Objective, collapsed: Mask) -> bool:
    """Whether the prior uses what has collapsed, together with some unconstrained array."""
    program = objective.program
    layout = objective.program.layout
    used = [] if program.prior is None else used_inputs(program.prior.log_prior.jaxpr)
    leaves = [layout.leaves[k] for k in used]
    arrays = (leaf for leaf in leaves if leaf.shape and not collapsed[leaf.entries].any())
    return any(collapsed[leaf.entries].any() for leaf in leaves) and any(arrays)
