"""Newton's method, tried again wherever the verdict shows how it could do better."""

from dataclasses import dataclass

import numpy as np

from ..common import Floats
from ..curvature.forms import curvature_at, is_dense
from ..objective import scaling
from ..objective.active_set import Smooth
from ..objective.core import Objective
from ..plan import Method
from ..progress import Progress
from ..solvers import factored, newton, proximal, truncated
from ..solvers.loop import Run, Stop
from ..verdict.judgement import judge
from ..verdict.status import Cause, Restart, Status
from .outcome import Outcome, explained, judged
from .valleys import receding

FEW_NONCONVEX_STEPS = 12  # after more, another way over the same ground may lead lower
_RESTARTS = 16
_FIRST_STAGE = 200  # steps before a slow run is given a fresh basis
_SMOOTH_STAGE = 100  # steps on an active set before its signs are checked
_NUDGES = (3, 10, 30)  # in standard errors, when the plan is thorough
_ONE_NUDGE = (10,)
_LOG_NUDGE = 0.03  # the most that one standard error counts for on a log scale
_STRAYED = 12  # a constrained coordinate that has moved so far on its log scale is at a limit


@dataclass(frozen=True)
class Retries:
    objective: Objective
    start: Floats
    progress: Progress
    seed: int = 0

    def exhaustively(
        self, x: Floats, max_steps: int | None, basis: Floats | None = None
    ) -> Outcome:
        """From `x`, with second opinions and nudges unless the way to an optimum is plain."""
        best = self._best_of_all(x, max_steps, basis)
        cut_short = max_steps is not None and best.run.steps >= max_steps
        return best if cut_short or best.active else receding(self.objective, best, self.start)

    def _best_of_all(self, x: Floats, max_steps: int | None, basis: Floats | None) -> Outcome:
        objective = self.objective
        steps = objective.plan.newton_steps if max_steps is None else max_steps
        best = self.locally(x, steps, basis)
        plain = best.verdict.status.proper and best.run.nonconvex_steps <= FEW_NONCONVEX_STEPS
        hopeless = best.verdict.cause is Cause.EDGE and not best.run.steps
        # On convex ground every rule for steps takes the same way.
        inevitable = best.verdict.status is Status.UNBOUNDED and not best.run.nonconvex_steps
        if plain or hopeless or inevitable or objective.l1_mask is not None:
            return best
        thorough = objective.plan.thorough

        def steps_left() -> int:
            return (
                0 if best.is_exactly_flat else steps - (0 if max_steps is None else best.run.steps)
            )

        for rule in newton.STEP_RULES[1 : None if thorough else 2]:
            if steps_left() <= 0 or (best.verdict.status.proper and not thorough):
                break
            rival = self._settled(objective, Restart(x), self.start, steps_left(), rule)
            agree = rival.ties_with(best) and rival.verdict.cause is best.verdict.cause
            best = rival if rival.improves_on(best, self.start) else best
            status = best.verdict.status
            if agree and (
                status is Status.UNBOUNDED or (status.proper and not best.flips(self.start))
            ):
                break
        # A symmetric start can be flat to second order, and yet not be a minimum.
        rng = np.random.default_rng(self.seed)
        for length in _NUDGES if thorough else _ONE_NUDGE:
            if steps_left() <= 0 or best.verdict.cause not in (Cause.FLAT, Cause.SADDLE):
                break
            rival = self.locally(self._nudged(best.run.x, length, rng), steps_left())
            if rival.improves_on(best, self.start):
                best = rival._replace(run=rival.run.after(best.run))
        return best

    def locally(self, x: Floats, steps: int, basis: Floats | None = None) -> Outcome:
        """The bottom of the basin that `x` is in."""
        if self.objective.plan.method is Method.TRUNCATED_NEWTON:
            return self._matrix_free(x, steps)
        if self.objective.l1_mask is not None:
            return self._with_l1(x, steps)
        return self._settled(self.objective, Restart(x, basis), self.start, steps)

    def _run(self, objective: Smooth, restart: Restart, steps: int, rule: newton.StepRule) -> Run:
        x, basis, noise, free = restart
        if isinstance(objective, Objective) and objective.sparsity is not None:
            settings = newton.settings_for(objective, basis, noise, rule=rule)
            return factored.solve(objective, x, steps, self.progress, settings, free)
        if basis is None and free is not None:
            basis = np.eye(len(x))[:, free]
        settings = newton.settings_for(objective, basis, noise, rule=rule)
        return newton.solve(objective, x, steps, self.progress, settings)

    def _settled(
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
            if verdict.restart is None or run.steps >= steps:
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
            lower = verdict.value < before.value - restart.noise
            if not (lower or verdict.distance < before.distance / 2):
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

    def _with_l1(self, x: Floats, steps: int) -> Outcome:
        objective = self.objective
        if objective.sparsity is None:
            run = proximal.solve(objective, x, steps, self.progress)
        else:
            run = self._run(objective, Restart(x), steps, newton.STEP_RULES[0])
        outcome = judged(objective, run, self.start)
        for _ in range(_RESTARTS):
            run, verdict, active = outcome
            if not (active and is_dense(active) and verdict.restart and run.steps < steps):
                break
            # The Hessian was too ill-conditioned to solve with, so go on as a smooth problem,
            # as far as the first coordinate to reach zero.
            z = run.x[active.index]
            left = min(steps - run.steps, _SMOOTH_STAGE)
            end = self._settled(active, verdict.restart, self.start[active.index], left).run.x
            crossing = (active.l1 > 0) & (end * active.signs < 0)
            share = np.where(crossing, z / (z - end), 1.0)
            if share.min() > 0:
                x = active.embed(
                    np.where(crossing & (share == share.min()), 0, z + share.min() * (end - z))
                )
            else:
                x = proximal.solve(objective, active.embed(end * ~crossing), left, self.progress).x
            value = objective.value(x)
            if not value <= verdict.value + verdict.restart.noise or np.array_equal(x, run.x):
                break
            outcome = judged(
                objective, Run(x, np.append(run.history, value), Stop.FINISHED), self.start
            )
        assert outcome.active is not None
        return outcome._replace(run=outcome.run._replace(x=outcome.active.embed(outcome.verdict.x)))
