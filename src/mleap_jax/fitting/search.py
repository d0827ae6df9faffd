"""Running a solver, judging where it stopped, and trying again where the verdict shows how."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..common import Array, TooLargeError
from ..objective import rounding, scaling
from ..objective.core import DENSE_LIMIT, Objective
from ..objective.face import Face, Smooth
from ..objective.kinks import off_zero
from ..progress import Progress
from ..solvers import descent, lbfgs, newton, proximal, stochastic
from ..solvers.approach import approach
from ..solvers.loop import Run, Stop
from ..solvers.options import GD, LBFGS, SGD, Newton, Solver
from ..verdict.judgement import judge
from ..verdict.status import Cause, Status, Verdict

SGD_DISTANCE = 0.1  # standard errors
PLAIN_JOURNEY = 12  # Newton steps over ground that is not convex
_RESTARTS = 16
_FIRST_STAGE = 200  # Newton steps before a slow run is given a fresh basis
_NEWTON_LIMIT = 10_000  # parameters


class Outcome(NamedTuple):
    run: Run
    verdict: Verdict  # on the face, if there is one
    face: Face | None = None

    @property
    def is_exactly_flat(self) -> bool:
        """Flat as a repeated column is, and not as a plateau that the solver has strayed onto."""
        verdict = self.verdict
        return verdict.cause is Cause.FLAT and not verdict.curved and verdict.held is None and self.run.wandered < 3

    def flips(self, start: Array) -> int:
        return int(np.sum(self.run.x * start < 0))

    def ties_with(self, other: "Outcome") -> bool:
        margin = max(self.verdict.blur, other.verdict.blur) + 1e-9 * abs(other.verdict.value)
        return bool(abs(self.verdict.value - other.verdict.value) <= margin)

    def improves_on(self, other: "Outcome", start: Array) -> bool:
        """Lower wins, but a loss that falls without limit is no rival to a proper optimum."""
        mine, theirs = self.verdict, other.verdict
        if self.ties_with(other):  # of two mirror images, the user means the one with the start's signs
            ranks = [(not v.status.proper, v.status is Status.NOT_CONVERGED) for v in (mine, theirs)]
            return bool((ranks[0], self.flips(start)) < (ranks[1], other.flips(start)))
        if mine.status.proper != theirs.status.proper and Cause.COLLAPSES in (mine.cause, theirs.cause):
            return mine.status.proper
        return bool(mine.value < theirs.value)


@dataclass(frozen=True)
class Search:
    objective: Objective
    start: Array
    start_value: float
    progress: Progress
    seed: int = 0

    def by(self, solver: Solver | None) -> Outcome:
        objective, x, progress = self.objective, self.start, self.progress
        if not objective.size:
            verdict = judge(objective, x, x)
            return Outcome(Run(x, np.array([verdict.value]), Stop.FINISHED), verdict)
        if getattr(solver, "optimizer", None) is not None:
            objective = objective.with_context(kinked=None)
        elif objective.kinked is None:
            x = off_zero(x)
        match solver:
            case None:
                return self._by_default(x)
            case Newton(max_steps=steps):
                if objective.size > _NEWTON_LIMIT and objective.kinked is None:
                    raise TooLargeError(
                        f"Newton's method would need a {objective.size:,} × {objective.size:,} "
                        "Hessian. Use ml.LBFGS() or the default solver."
                    )
                return self._by_newton(x, steps)
            case LBFGS(max_steps=steps):
                run = lbfgs.solve(objective, x, 20_000 if steps is None else steps, progress)
            case GD(optimizer=None, steps=steps):
                run = descent.solve(objective, x, 100_000 if steps is None else steps, progress)
            case GD(optimizer=optimizer, steps=steps):
                run = descent.follow(objective, x, optimizer, 1000 if steps is None else steps, progress)
            case SGD():
                run = stochastic.solve(objective, x, solver, self.start_value, self.seed, progress)
        return self._investigated(run, SGD_DISTANCE if isinstance(solver, SGD) else 0.0)

    def locally(self, x: Array) -> tuple[Array, bool]:
        """The bottom of the basin that `x` is in, and whether it was reached."""
        if self.objective.kinked is not None or self.objective.size > DENSE_LIMIT:
            outcome = replace(self, start=x, start_value=self.objective.value(x)).by(None)
        else:
            outcome = self._settled(self.objective, off_zero(x), self.start, 1000, newton.settings(self.objective))
        return outcome.run.x, outcome.verdict.status is not Status.NOT_CONVERGED or outcome.verdict.distance < 1e-2

    def _by_default(self, x: Array) -> Outcome:
        objective = self.objective
        if objective.kinked is not None and np.sum((x != 0) | ~objective.kinked) > DENSE_LIMIT:
            # The proximal solver would begin with all of these in its working set.
            if np.sum(~objective.kinked) > DENSE_LIMIT:
                return self.by(LBFGS())
            return self._by_newton(x * ~objective.kinked, None)
        if objective.kinked is not None:
            return self._by_newton(x, None)
        if objective.size > DENSE_LIMIT:
            return self.by(LBFGS())
        if objective.work * objective.size < 1e8 and objective.size < 300:
            return self._by_newton(x, None)
        run, basis = approach(objective, x, self.start_value, self.seed, self.progress)
        here = objective.hessian(run.x)
        verdict = judge(objective, run.x, self.start, here, thorough=False)
        if verdict.cause is Cause.MINIMUM and verdict.factor is not None:
            # The last Newton step is too short to change the Hessian, so it comes for free.
            return Outcome(run._replace(x=run.x - verdict.factor @ (here.gradient @ verdict.factor)), verdict)
        outcome = self._by_newton(run.x, None, basis)
        return outcome._replace(run=outcome.run.after(run))

    def _by_newton(self, x: Array, steps: int | None, basis: Array | None = None) -> Outcome:
        """Newton's method, and a second opinion from the start if that finds no optimum."""
        budget = newton.default_steps(self.objective) if steps is None else steps
        if self.objective.kinked is not None:
            return self._sparse(x, budget)
        settings = newton.settings(self.objective, basis, 0.0 if basis is None else 1e-300)
        best = self._settled(self.objective, x, self.start, budget, settings)
        if not best.run.steps and best.verdict.cause is Cause.EDGE:
            return best
        if best.verdict.status.proper and best.run.wandered <= PLAIN_JOURNEY:
            return best
        cheap = self.objective.work * self.objective.size < 1e7
        for temper in newton.TEMPERS[1 : None if cheap else 2]:
            # A short way to an optimum is a plain one. After a long one, others may lead lower.
            easy = best.run.wandered <= PLAIN_JOURNEY or not cheap
            left = budget - (0 if steps is None else best.run.steps)
            if left <= 0 or (easy and best.verdict.status.proper) or best.is_exactly_flat:
                break
            settings = newton.settings(self.objective, temper=temper)
            rival = self._settled(self.objective, x, self.start, left, settings)
            agree = rival.ties_with(best) and rival.verdict.cause is best.verdict.cause
            best = rival if rival.improves_on(best, self.start) else best
            if agree and (best.verdict.status is Status.UNBOUNDED or (best.verdict.status.proper and not best.flips(self.start))):
                break
        # A symmetric start can be flat to second order, and yet not be a minimum.
        rng = np.random.default_rng(self.seed)
        for length in (3, 10, 30, 3, 10, 30) if cheap else (10,):
            left = budget - (0 if steps is None else best.run.steps)
            if left <= 0 or best.is_exactly_flat or best.verdict.cause not in (Cause.FLAT, Cause.SADDLE):
                break
            nudged = self._nudged(best, length, rng)
            rival = self._settled(self.objective, nudged, self.start, left, newton.settings(self.objective))
            if rival.improves_on(best, self.start):
                best = rival._replace(run=rival.run.after(best.run))
        return best

    def _nudged(self, outcome: Outcome, length: float, rng: np.random.Generator) -> Array:
        """A nearby start. What has strayed out of the data's reach goes back among its kin."""
        objective, x = self.objective, outcome.run.x.copy()
        curvature = np.abs(np.diag(objective.hessian(x).hessian))
        at_limit = objective.constrained & (np.abs(x - self.start) > 12)
        strayed = at_limit | (curvature * (1 + x**2) < objective.epsilon**0.5)
        for kin in objective.kin:
            sound = kin[~strayed[kin]]
            x[kin] = np.where(strayed[kin], x[rng.choice(sound, len(kin))] if len(sound) else self.start[kin], x[kin])
        unit = scaling.units(objective, x)
        unit = np.minimum(unit, np.where(objective.constrained, 0.03, 1 + np.abs(x)))
        return x + length * unit * rng.normal(size=len(x))

    def _settled(self, objective: Smooth, x: Array, start: Array, steps: int, settings: newton.Settings) -> Outcome:
        """Newton's method, restarted for as long as the verdict has a better basis or point."""
        stage = _FIRST_STAGE
        run = newton.solve(objective, x, min(steps, stage), self.progress, settings)
        verdict = judge(objective, run.x, start, run.evaluation, run.basis)
        for _ in range(_RESTARTS):
            if verdict.restart is None or run.steps >= steps:
                break
            x, basis, noise = verdict.restart
            settings = newton.settings(objective, basis, noise)
            stage *= 2 if run.stop is Stop.OUT_OF_STEPS else 1
            run = newton.solve(objective, x, min(steps - run.steps, stage), self.progress, settings).after(run)
            before, verdict = verdict, judge(objective, run.x, start, run.evaluation, run.basis)
            if not (verdict.value < before.value - noise or verdict.distance < before.distance / 2):
                break
        history = np.append(run.history[:-1], verdict.value) if run.steps else run.history
        return Outcome(run._replace(x=verdict.x, history=history), _explained(verdict, run))

    def _sparse(self, x: Array, steps: int) -> Outcome:
        run = proximal.solve(self.objective, x, steps, self.progress)
        outcome = self._judged(run, 0.0)
        for _ in range(_RESTARTS):
            face, restart = outcome.face, outcome.verdict.restart
            assert face is not None
            if restart is None or outcome.run.steps >= steps:
                break
            # The Hessian was too ill-conditioned to solve with, so finish as a smooth problem.
            z, left = outcome.run.x[face.index], steps - outcome.run.steps
            settings = newton.settings(face, restart.basis, restart.noise)
            smooth = self._settled(face, restart.x, self.start[face.index], min(left, 100), settings).run
            crossing = (face.l1 > 0) & (smooth.x * face.signs < 0)
            share = np.where(crossing, z / (z - smooth.x), 1.0)
            x = face.embed(np.where(crossing & (share == share.min()), 0, z + share.min() * (smooth.x - z)))
            if share.min() == 0:
                x = proximal.solve(self.objective, face.embed(smooth.x * ~crossing), left, self.progress).x
            value = self.objective.value(x)
            if not value <= outcome.verdict.value + restart.noise or np.array_equal(x, outcome.run.x):
                break
            outcome = self._judged(Run(x, np.append(outcome.run.history, value), Stop.FINISHED), 0.0)
        face, verdict = outcome.face, outcome.verdict
        assert face is not None
        return outcome._replace(run=outcome.run._replace(x=face.embed(verdict.x)))

    def _judged(self, run: Run, allowed: float, thorough: bool = True) -> Outcome:
        objective = self.objective
        if objective.kinked is None:
            return Outcome(run, _explained(judge(objective, run.x, self.start, allowed=allowed, thorough=thorough), run))
        whole = run.evaluation or objective.gradient(run.x)
        face = Face(objective, run.x, whole)
        z, here = run.x[face.index], None
        if 0 < face.size <= DENSE_LIMIT:
            known = whole.hessian is not None and np.array_equal(run.basis, face.index)
            hessian = whole.hessian if known else objective.submatrix(run.x, face.index)
            here = face.restrict(z, whole._replace(hessian=hessian))
        verdict = judge(face, z, self.start[face.index], here, allowed=allowed, thorough=thorough)
        return Outcome(run, _explained(verdict, run), face)

    def _investigated(self, run: Run, allowed: float) -> Outcome:
        """Judge a gradient method's answer, which stays exactly as it is.

        Such methods seldom get far enough to show a limit, an escape or a ridge for what it is,
        so Newton's method looks ahead, and what it finds is reported if it lies close by.
        """
        objective, history = self.objective, run.history
        blur = rounding.blur(abs(history[0]), objective.epsilon)
        if run.stop is Stop.BLEW_UP and history[-1] < rounding.RUNAWAY:
            return self._judged(run, allowed)
        soared = history[-1] - history[0] > max(abs(history[0]), objective.count) + blur
        if run.stop is Stop.BLEW_UP or soared:
            return Outcome(run, Verdict(Cause.BLEW_UP, run.x, history[-1]))
        outcome = self._judged(run, allowed, thorough=objective.work * objective.size < 1e6)
        size = objective.size if outcome.face is None else outcome.face.size
        plainly_short = outcome.verdict.distance > 1 and objective.work * size > 1e6
        if outcome.verdict.cause is Cause.MINIMUM or plainly_short or size > 300:
            return outcome
        scout = replace(self, progress=Progress())
        if objective.kinked is None:
            ahead = scout._settled(objective, off_zero(run.x), self.start, 300, newton.settings(objective))
        else:
            ahead = scout._sparse(run.x, 100)
        found = ahead.verdict
        # Beside a limit the loss is linear in the distance, so the gap overstates it.
        gap = np.sqrt(2 * max(history[-1] - found.value, 0))
        near = gap <= max(allowed, 1e-4 if found.held is None else 0.03)
        if found.status is Status.UNBOUNDED or found.cause in (Cause.KINK, Cause.WRONG_DERIVATIVES):
            return Outcome(run, found._replace(value=history[-1], factor=None), ahead.face)
        if found.cause is not Cause.MINIMUM and found.status is not Status.NOT_CONVERGED and near:
            return Outcome(run, found._replace(value=history[-1]), ahead.face)
        if outcome.verdict.status is Status.NOT_CONVERGED:
            return outcome
        verdict = outcome.verdict._replace(cause=Cause.SHORT, distance=gap, blamed=None, held=None)
        return outcome._replace(verdict=_explained(verdict, run))


def _explained(verdict: Verdict, run: Run) -> Verdict:
    if verdict.cause is Cause.SHORT and run.stop is Stop.OUT_OF_STEPS:
        return verdict._replace(cause=Cause.OUT_OF_STEPS)
    return verdict
