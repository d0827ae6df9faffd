"""A solver's run together with its verdict, and which of two is the better."""

from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..curvature.forms import is_dense
from ..objective.active_set import ActiveSet
from ..objective.core import Objective
from ..objective.faces import Face
from ..solvers.loop import Run, Stop
from ..verdict.judgement import judge
from ..verdict.status import Cause, Status, Verdict

_TELLS_LESS = {Status.UNBOUNDED: 1, Status.NOT_IDENTIFIED: 2, Status.NOT_CONVERGED: 3}
_STRAYED = 3  # steps over ground that is not convex, after which flatness may be a plateau's
_SAME_LOSS = 1e-9  # relative
_SAME_DESCENT = 1e-6  # with no optimum, how far each run went down the slope is chance


class Outcome(NamedTuple):
    run: Run
    verdict: Verdict  # on the face, if there is one
    face: Face | None = None

    @property
    def is_exactly_flat(self) -> bool:
        """Flat as a repeated column is, and not as a plateau that the solver has strayed onto."""
        verdict = self.verdict
        straight = verdict.cause is Cause.FLAT and not verdict.curved
        return straight and len(verdict.findings) == 1 and self.run.nonconvex_steps < _STRAYED

    @property
    def is_settled(self) -> bool:
        """Whether this is the bottom, and not a plateau that other steps might get off."""
        verdict = self.verdict
        plateau = verdict.cause is Cause.FLAT and verdict.curved
        return verdict.status is not Status.NOT_CONVERGED and not plateau

    def flips(self, start: Floats) -> int:
        return int(np.sum(self.run.x * start < 0))

    def ties_with(self, other: "Outcome") -> bool:
        # Solvers seek out downward rounding errors, so the lower loss is the one in doubt.
        lower = min(self.verdict, other.verdict, key=lambda verdict: verdict.value)
        allowance = lower.margin + _SAME_LOSS * abs(other.verdict.value)
        if not (self.verdict.status.proper or other.verdict.status.proper):
            allowance += _SAME_DESCENT
        return bool(abs(self.verdict.value - other.verdict.value) <= allowance)

    def discredits(self, other: "Outcome") -> bool:
        """A proper optimum outranks a collapsed variance, and a fall into rounding error."""
        mine = self.verdict
        theirs = other.verdict
        if not mine.status.proper or theirs.status.proper:
            return False
        unstable = mine.unstable if len(mine.x) == len(theirs.x) else ()
        overshot = any(way.ray(len(mine.x)) @ (theirs.x - mine.x) > 0 for way in unstable)
        return theirs.cause is Cause.COLLAPSES or (overshot and theirs.held is None)

    def improves_on(self, other: "Outcome", start: Floats, proper_first: bool = False) -> bool:
        """The one ranking: by loss, with ties going to the verdict that tells more.

        Where the user has asked for several starts, any proper optimum beats any other outcome.
        """

        def rank(outcome: Outcome) -> tuple[int, int]:
            # Of two mirror images, the user means the one with the start's signs.
            status = outcome.verdict.status
            return _TELLS_LESS.get(status, 0), outcome.flips(start)

        if proper_first and self.verdict.status.proper != other.verdict.status.proper:
            return self.verdict.status.proper
        if self.ties_with(other):
            return rank(self) < rank(other)
        if self.discredits(other) or other.discredits(self):
            return self.verdict.status.proper
        return bool(self.verdict.value < other.verdict.value)


def judged(
    objective: Objective, run: Run, start: Floats, allowed: float = 0.0, thorough: bool = True
) -> Outcome:
    """The verdict on where `run` ended; under an L1 prior, on the active set there."""
    if objective.l1_mask is None:
        verdict = judge(objective, run.x, start, allowed=allowed, thorough=thorough)
        return Outcome(run, explained(verdict, run))
    whole = run.evaluation or objective.gradient(run.x)
    active = ActiveSet(objective, run.x, whole)
    z = active.origin
    here = None
    if active.size and is_dense(active):
        known = run.basis is not None and np.array_equal(run.basis, active.index)
        hessian = whole.hessian if known else objective.submatrix(run.x, active.index)
        here = active.restricted(z, whole._replace(hessian=hessian))
    verdict = judge(active, z, active.coordinates(start), here, allowed=allowed, thorough=thorough)
    return Outcome(run, explained(verdict, run), active)


def explained(verdict: Verdict, run: Run) -> Verdict:
    if verdict.cause is Cause.SHORT and run.stop is Stop.OUT_OF_STEPS:
        return verdict.also(Cause.OUT_OF_STEPS)
    return verdict
