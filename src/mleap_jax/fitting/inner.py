"""What the inner problem of a model with latent variables adds to a verdict and a `Fit`."""

import numpy as np

from ..common import Floats, Mask, listing
from ..latent.marginal import Integrated, Marginal
from ..latent.modes import Failure, Trouble
from ..objective import checks
from ..objective.core import Objective
from ..solvers.loop import Run, Stop
from ..tracing.jaxprs import used_inputs
from ..verdict.status import Cause, Verdict
from .outcome import Outcome
from .precision import Precision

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
    at_an_edge = not _EDGES.isdisjoint(outcome.verdict.findings)
    at_an_edge |= isinstance(objective.integral.at(outcome.run.x), Failure)
    if not at_an_edge or (failure := objective.integral.failure) is None:
        return outcome
    return Outcome(outcome.run, _blaming(objective, failure, Cause.INNER_EDGE, outcome.run.x))


def _blaming(objective: Objective, failure: Failure, cause: Cause, x: Floats) -> Verdict:
    entries = np.flatnonzero(objective.program.layout.latent)[failure.entries]
    return Verdict(x, np.nan, {cause: None}, held=entries)


def conditional(objective: Objective, x: Floats) -> Precision | None:
    if not isinstance(objective, Marginal):
        return None
    point = objective.integral.at(x)
    if not isinstance(point, Integrated):
        return None
    latent = objective.program.layout.latent
    kinds = objective.program.variables.kinds
    pattern = point.integral.integrand.pattern
    mode = point.integral.mode
    return Precision(pattern.keys, mode.here.hessian, kinds, latent).factored_as(mode.factor)


def has_effects_in_prior(objective: Objective, collapsed: Mask) -> bool:
    """Whether the prior uses what has collapsed, together with some unconstrained array."""
    program = objective.program
    layout = objective.program.layout
    used = [] if program.prior is None else used_inputs(program.prior.log_prior.jaxpr)
    leaves = [layout.leaves[k] for k in used]
    arrays = (leaf for leaf in leaves if leaf.shape and not collapsed[leaf.entries].any())
    return any(collapsed[leaf.entries].any() for leaf in leaves) and any(arrays)
