"""A fit with latent variables, repeated with ever finer integrals until they agree."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..common import Floats, listing
from ..latent.accuracy import TOLERATED, Check, Error
from ..latent.marginal import Integrated, Marginal
from ..objective.core import Objective
from ..verdict.status import Cause, Status
from .optima import Optima
from .outcome import Outcome
from .result import Fit

_NAMED = 0.5  # of the largest shift, for an estimate to be named

Found = tuple[Outcome, Optima | None]


def refined(
    objective: Objective, search: Callable[[Outcome | None], Found], start: Floats
) -> tuple[Outcome, Optima | None, Error | None]:
    """`search` may go on from an optimum of the rule before, if it is given one."""
    outcome, optima = search(None)
    if not (isinstance(objective, Marginal) and objective.integral.is_refined):
        return outcome, optima, None
    term = objective.integral
    check = None
    while (check := _check(objective, outcome, start, check)) and (finer := check.finer()):
        term.use(finer)
        outcome, optima = search(outcome if outcome.verdict.cause is Cause.MINIMUM else None)
    if check is None:
        return outcome, optima, None
    term.integration, error = check.conclusion()
    offset = term.integration.offset
    run = outcome.run._replace(history=outcome.run.history + offset)
    verdict = outcome.verdict._replace(value=outcome.verdict.value + offset)
    optima = optima and optima._replace(losses=optima.losses + offset)
    return Outcome(run, verdict, outcome.face), optima, error


def _check(
    objective: Marginal, outcome: Outcome, start: Floats, earlier: Check | None
) -> Check | None:
    run, verdict, face = outcome
    has_errors = verdict.status.proper or verdict.status is Status.NOT_IDENTIFIED
    root = verdict.factor if has_errors else None
    point = objective.integral.at(run.x)
    if not isinstance(point, Integrated):
        point = objective.integral.at(start)
        root = None
    if not isinstance(point, Integrated):
        return None
    if face is None or root is None:
        return Check(objective, point, root, verdict.limits, earlier)
    return Check(objective, point, face.embed(root), (), earlier)


def with_error(fit: Fit, error: Error | None) -> Fit:
    """`approximate`, if what is left of the integral's error is too large to ignore."""
    if error is None or not fit.converged or error.size <= TOLERATED:
        return fit
    layout = fit._solution.layout
    shifts = np.zeros(len(layout.latent))
    shifts[layout.latent] = error.in_latent
    least = _NAMED * max(np.abs(error.shift).max(initial=0), np.abs(shifts).max())
    words = []
    moved = np.zeros(len(shifts), bool)
    for sign, way in ((1, "higher"), (-1, "lower")):
        entries = layout.entries_of(sign * error.shift >= least) | (sign * shifts >= least)
        words += [f"{listing(layout.labelled(entries))} {way}"] * bool(entries.any())
        moved |= entries
    message = Cause.APPROXIMATE.explanation.format(size=error.size, names=", and ".join(words))
    if fit.status is Status.BOUNDARY:
        message += f" {fit.message}"
    flagged = tuple(dict.fromkeys([*fit.flagged, *layout.named(moved)]))
    return replace(fit, status=Status.APPROXIMATE, message=message, flagged=flagged)
