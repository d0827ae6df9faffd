"""Newton's method, tried again wherever the verdict shows how it could do better."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..common import Floats
from ..curvature.forms import curvature_at, is_dense
from ..objective import scaling
from ..objective.active_set import ActiveSet
from ..objective.core import Objective
from ..objective.faces import Smooth
from ..plan import Method
from ..progress import Progress
from ..solvers import factored, newton, proximal, truncated
from ..solvers.loop import Run, Stop
from ..verdict.judgement import judge
from ..verdict.status import Cause, Restart, Status, Verdict
from .outcome import Outcome, explained, judged
from .valleys import receding

FEW_NONCONVEX_STEPS = 12  # after more, another way over the same ground may lead lower
ROUGH = Cause.KINK, Cause.EDGE
_RESTARTS = 16
_FIRST_STAGE = 200  # steps before a slow run is given a fresh basis
_SMOOTH_STAGE = 100  # steps on a face before its atoms are checked
_NUDGES = (3, 10, 30)  # in standard errors, when the plan is thorough
_ONE_NUDGE = (10,)
_LOG_NUDGE = 0.03  # the most that one standard error counts for on a log scale
_STRAYED = 12  # a constrained coordinate that has moved so far on its log scale is at a limit

Budget = Callable[[Outcome], int]  # the steps that a further try may take, given the best so far
Toward = Callable[[Floats], Floats]  # a feasible x on the way to a point of a face
Descend = Callable[[Floats, int], tuple[Outcome, Toward]]  # from x, in at most so many steps


@dataclass(frozen=True)
class Retries:
    objective: Objective
    start: Floats
    progress: Progress
    seed: int = 0
    stops_at_atoms: bool = False

    def exhaustively(
        self, x: Floats, max_steps: int | None, basis: Floats | None = None
    ) -> Outcome:
        """From `x`, with second opinions and nudges unless the way to an optimum is plain."""
        steps = self.objective.plan.newton_steps if max_steps is None else max_steps

        def steps_left(best: Outcome) -> int:
            if best.is_exactly_flat:
                return 0
            return steps if max_steps is None else steps - best.run.steps

        best = self.locally(x, steps, basis)
        if best.face or (self.stops_at_atoms and best.verdict.cause in ROUGH):
            return best
        if _is_in_doubt(best):
            best = self._with_other_rules(best, x, steps_left)
            best = self._with_nudges(best, steps_left)
        if max_steps is not None and best.run.steps >= max_steps:
            return best
        return receding(self.objective, best, self.start)

    def _with_other_rules(self, best: Outcome, x: Floats, steps_left: Budget) -> Outcome:
        """The same start, with other steps where the loss is not convex."""
        thorough = self.objective.plan.thorough
        for rule in newton.STEP_RULES[1 : None if thorough else 2]:
            if steps_left(best) <= 0 or (best.verdict.status.proper and not thorough):
                break
            rival = self.settled(self.objective, Restart(x), self.start, steps_left(best), rule)
            agree = rival.ties_with(best) and rival.verdict.cause is best.verdict.cause
            if rival.improves_on(best, self.start):
                best = rival
            status = best.verdict.status
            is_as_meant = status.proper and not best.flips(self.start)
            if agree and (is_as_meant or status is Status.UNBOUNDED):
                break
        return best

    def _with_nudges(self, best: Outcome, steps_left: Budget) -> Outcome:
        """A symmetric start can be flat to second order, and yet not be a minimum."""
        rng = np.random.default_rng(self.seed)
        for length in _NUDGES if self.objective.plan.thorough else _ONE_NUDGE:
            if steps_left(best) <= 0 or best.verdict.cause not in (Cause.FLAT, Cause.SADDLE):
                break
            rival = self.locally(self._nudged(best.run.x, length, rng), steps_left(best))
            if rival.improves_on(best, self.start):
                best = rival._replace(run=rival.run.after(best.run))
        return best

    def locally(self, x: Floats, steps: int, basis: Floats | None = None) -> Outcome:
        """The bottom of the basin that `x` is in."""
        if self.objective.plan.method is Method.TRUNCATED_NEWTON:
            return self._matrix_free(x, steps)
        if self.objective.l1_mask is not None:
            return self.across_faces(self._among_zeros, x, steps)
        return self.settled(self.objective, Restart(x, basis), self.start, steps)

    def _run(self, objective: Smooth, restart: Restart, steps: int, rule: newton.StepRule) -> Run:
        x, basis, noise, free = restart
        if isinstance(objective, Objective) and objective.sparsity is not None:
            settings = newton.settings_for(objective, basis, noise, rule=rule)
            return factored.solve(objective, x, steps, self.progress, settings, free)
        if basis is None and free is not None:
            basis = np.eye(len(x))[:, free]
        settings = newton.settings_for(objective, basis, noise, rule=rule)
        return newton.solve(objective, x, steps, self.progress, settings)

    def settled(
        self,
        objective: Smooth,
        first: Restart,
        start: Floats,
        steps: int,
        rule: newton.StepRule = newton.STEP_RULES[0],
    ) -> Outcome:
        """The one restart policy: go on as the verdict advises, for as long as that helps."""
        stage = _FIRST_STAGE
        run = self._run(objective, first, min(steps, stage), rule)
        verdict = judge(objective, run.x, start, run.evaluation, run.basis)
        for _ in range(_RESTARTS):
            is_rough = self.stops_at_atoms and verdict.cause in ROUGH
            if verdict.restart is None or run.steps >= steps or is_rough:
                break
            stage *= 2 if run.stop is Stop.OUT_OF_STEPS else 1
            restart = verdict.restart
            left = min(steps - run.steps, stage)
            if not is_dense(objective) and objective.sparsity is None:
                restart = Restart(restart.x)  # the verdict has seen only a few directions
            run = self._run(objective, restart, left, newton.STEP_RULES[0]).after(run)
            before = verdict
            verdict = judge(objective, run.x, start, run.evaluation, run.basis)
            if before.cause is Cause.KINK and verdict.cause is Cause.SHORT:
                # Steps zigzag across a kink, and may well end just beside it.
                verdict = verdict.also(Cause.KINK)
            if not _has_advanced(verdict, before, restart.noise):
                break
        history = np.array([*run.history[:-1], verdict.value]) if run.steps else run.history
        return Outcome(run._replace(x=verdict.x, history=history), explained(verdict, run))

    def _nudged(self, x: Floats, length: float, rng: np.random.Generator) -> Floats:
        """A nearby start. What has strayed out of the data's reach rejoins the rest of its leaf."""
        objective = self.objective
        x = x.copy()
        curvature = np.abs(curvature_at(objective, x).diagonal)
        at_limit = objective.logarithmic & (np.abs(x - self.start) > _STRAYED)
        strayed = at_limit | (curvature * (1 + x**2) < objective.epsilon**0.5)
        for leaf in objective.program.layout.leaves:
            entries = np.arange(len(x))[leaf.coordinates]
            sound = entries[~strayed[entries]]
            home = x[rng.choice(sound, len(entries))] if len(sound) else self.start[entries]
            x[entries] = np.where(strayed[entries], home, x[entries])
        longest = np.where(objective.logarithmic, _LOG_NUDGE, 1 + np.abs(x))
        return x + length * np.minimum(scaling.units(objective, x), longest) * rng.normal(
            size=len(x)
        )

    def _matrix_free(self, x: Floats, steps: int) -> Outcome:
        """A slope that looks negligible is not, if the Hessian is far from its diagonal."""
        objective = self.objective
        progress = self.progress
        run = truncated.solve(objective, x, steps, progress)
        outcome = judged(objective, run, self.start)
        if outcome.verdict.cause is not Cause.SHORT:
            return outcome
        onward = truncated.solve(objective, run.x, steps - run.steps, progress, enough=0.0)
        return judged(objective, onward.after(run), self.start)

    def across_faces(self, descend: Descend, x: Floats, steps: int) -> Outcome:
        """With atoms. Where the verdict advises going on, that is `settled` on their face."""
        best, toward = descend(x, min(steps, _FIRST_STAGE))
        for _ in range(_RESTARTS):
            run, verdict, face = best
            is_cut_off = run.stop is Stop.OUT_OF_STEPS and not best.is_settled
            if face is None or run.steps >= steps or not (verdict.restart or is_cut_off):
                break
            left = steps - run.steps - 1
            end = (verdict.restart or verdict).x
            if verdict.restart and verdict.cause is not Cause.SADDLE and is_dense(face):
                start = face.coordinates(self.start)
                end = self.settled(face, verdict.restart, start, min(left, _SMOOTH_STAGE)).run.x
            onward = toward(end)
            # The verdict's steps allow for noise and a poor basis, and others might undo them.
            later, toward = descend(onward, 0)
            if not later.is_settled:
                later, toward = descend(onward, left)
            if best.improves_on(later, self.start):
                break
            history = np.append(run.history, later.run.history)
            best = later._replace(run=later.run._replace(history=history))
            if not _has_advanced(later.verdict, verdict, verdict.margin):
                break
        return best

    def _among_zeros(self, x: Floats, steps: int) -> tuple[Outcome, Toward]:
        """A `Descend` where each atom reads one coordinate."""
        objective = self.objective
        if objective.sparsity is None:
            run = proximal.solve(objective, x, steps, self.progress)
        else:
            run = self._run(objective, Restart(x), steps, newton.STEP_RULES[0])
        _, verdict, face = judged(objective, run, self.start)
        assert isinstance(face, ActiveSet)
        return Outcome(run._replace(x=face.point(verdict.x)), verdict, face), face.toward


def _has_advanced(verdict: Verdict, before: Verdict, noise: float) -> bool:
    return verdict.value < before.value - noise or verdict.distance < before.distance / 2


def _is_in_doubt(outcome: Outcome) -> bool:
    """Whether another way over the same ground might end elsewhere."""
    run, verdict, _ = outcome
    if verdict.status.proper:
        return run.nonconvex_steps > FEW_NONCONVEX_STEPS
    if verdict.status is Status.UNBOUNDED:  # on convex ground every rule takes the same way
        return run.nonconvex_steps > 0
    return verdict.cause is not Cause.EDGE or run.steps > 0
