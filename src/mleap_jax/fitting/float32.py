"""What a verdict that was reached in float32 is worth.

It can confirm a minimum, but not that there is none: its rounding hides rises of several standard
errors, so a limit or a skewed bowl looks level. Beside a limit, cancellation also makes false ones.
"""

import numpy as np

from ..linalg.dense import norm
from ..objective.core import Objective
from ..verdict.status import Cause, Status, Verdict
from .outcome import Outcome
from .problem import Problem

_PLAIN_FAILURES = Cause.OUT_OF_STEPS, Cause.BLEW_UP, Cause.IMPRECISE
_CLEAR_OF_A_LIMIT = 4  # standard errors; a negative binomial has false minima within two


def needs_float64(objective: Objective, outcome: Outcome) -> bool:
    verdict = outcome.verdict
    if objective.program.dtype != np.float32 or verdict.cause in _PLAIN_FAILURES:
        return False
    if verdict.limits or not verdict.status.proper:
        return True
    if verdict.factor is None:
        return False
    # On a log scale, the limit is 1 / stderr standard errors away.
    stderr = norm(verdict.factor)[(outcome.face or objective).logarithmic]
    return bool((stderr * _CLEAR_OF_A_LIMIT > 1).any())


def for_stacks(problem: Problem) -> Problem:
    """In float64 if it has limits, since of many fits some are likely to end near one."""
    objective = problem.objective
    has_limits = objective.program.dtype == np.float32 and objective.logarithmic.any()
    return (problem.in_float64() or problem) if has_limits else problem


def without_float64(outcome: Outcome) -> Outcome:
    """With no claim that float32 cannot support."""
    verdict = outcome.verdict
    if verdict.status is Status.NOT_CONVERGED:
        return outcome
    return outcome._replace(verdict=Verdict(verdict.x, verdict.value, {Cause.IMPRECISE: None}))
