"""Running the chosen solver, or the plan's, and reaching a verdict on where it stopped."""

from dataclasses import dataclass

import numpy as np

from ..common import Floats, TooLargeError
from ..objective.core import Objective
from ..objective.kinks import off_zero
from ..plan import MATRIX_LIMIT, Method
from ..progress import Progress
from ..solvers import approach, descent, lbfgs, stochastic
from ..solvers.loop import Run, Stop
from ..solvers.options import GD, LBFGS, SGD, Newton, Solver
from ..verdict.judgement import judge
from ..verdict.status import Cause, Status, Verdict
from .outcome import Outcome, explained, judged
from .retries import Retries

# Distances in standard errors.
SGD_DISTANCE = 0.1  # what SGD's noise is allowed to leave
_LAST_STEP = 5e-4  # a Newton step this short does not change the Hessian, so it comes for free
_NEAR, _NEAR_A_LIMIT = 1e-4, 0.03  # beside a limit the loss is linear, so its gap overstates them
_LOOK_AHEAD_STEPS = 300


@dataclass(frozen=True)
class Search:
    objective: Objective
    start: Floats
    start_value: float
    progress: Progress
    seed: int = 0

    def by(self, solver: Solver | None) -> Outcome:
        objective, x, progress = self.objective, self.start, self.progress
        if not objective.size:
            return judged(objective, Run(x, np.array([self.start_value]), Stop.FINISHED), x)
        if getattr(solver, "optimizer", None) is not None:
            objective = objective.ignoring_kinks()
        elif objective.kinked is None:
            x = off_zero(x)
        match solver:
            case None:
                return self._by_default(x)
            case Newton(max_steps=steps):
                if objective.size > MATRIX_LIMIT and objective.kinked is None:
                    raise TooLargeError(
                        f"Newton's method would need a {objective.size:,} × {objective.size:,} "
                        "Hessian. Use ml.LBFGS() or the default solver."
                    )
                return self._newton.exhaustively(x, steps)
            case LBFGS(max_steps=steps):
                run = lbfgs.solve(
                    objective, x, lbfgs.DEFAULT_STEPS if steps is None else steps, progress
                )
            case GD(optimizer=None, steps=steps):
                run = descent.solve(
                    objective, x, descent.UNTUNED_STEPS if steps is None else steps, progress
                )
            case GD(optimizer=optimizer, steps=steps) if optimizer is not None:
                run = descent.follow(
                    objective,
                    x,
                    optimizer,
                    descent.GIVEN_STEPS if steps is None else steps,
                    progress,
                )
            case SGD():
                run = stochastic.solve(objective, x, solver, self.start_value, self.seed, progress)
        return self._investigated(run, SGD_DISTANCE if isinstance(solver, SGD) else 0.0)

    @property
    def _newton(self) -> Retries:
        return Retries(self.objective, self.start, self.progress, self.seed)

    def _by_default(self, x: Floats) -> Outcome:
        objective, kinked, basis = self.objective, self.objective.kinked, None
        match objective.plan.method:
            case Method.LBFGS:
                return self.by(LBFGS())
            case Method.NEWTON:
                # All that is not zero would enter the first working set.
                if kinked is not None and np.count_nonzero(x) > objective.plan.dense_limit:
                    x = x * ~kinked
                return self._newton.exhaustively(x, None)
            case Method.LBFGS_THEN_NEWTON:
                run = approach.by_lbfgs(objective, x, self.progress)
            case Method.SAMPLE_THEN_NEWTON:
                run, basis = approach.by_sampling(
                    objective, x, self.start_value, _LAST_STEP, self.seed, self.progress
                )
        here = objective.hessian(run.x)
        verdict = judge(objective, run.x, self.start, here, allowed=_LAST_STEP, thorough=False)
        if verdict.cause is Cause.MINIMUM and verdict.factor is not None:
            step = verdict.factor @ (here.gradient @ verdict.factor)
            return Outcome(run._replace(x=verdict.x - step), verdict)
        outcome = self._newton.exhaustively(run.x, None, basis)
        return outcome._replace(run=outcome.run.after(run))

    def _investigated(self, run: Run, allowed: float) -> Outcome:
        """Judge a gradient method's answer, which stays exactly as it is.

        Such methods seldom get far enough to show a limit, an escape or a ridge for what it is,
        so Newton's method looks ahead, and what it finds is reported if it lies close by.
        """
        objective, first, last = self.objective, run.history[0], run.history[-1]
        soared = last - first > max(abs(first), objective.count)
        if soared or (run.stop is Stop.BLEW_UP and last >= first):
            return Outcome(run, Verdict(Cause.BLEW_UP, run.x, last))
        outcome = judged(objective, run, self.start, allowed, thorough=objective.plan.thorough)
        verdict, size = outcome.verdict, (outcome.active or objective).size
        if verdict.cause is Cause.MINIMUM:
            return outcome
        if size <= objective.plan.look_ahead_limit and (
            objective.plan.thorough or not 1 < verdict.distance < np.inf
        ):
            x = off_zero(run.x) if objective.kinked is None else run.x
            _, found, active = Retries(objective, self.start, Progress()).locally(
                x, _LOOK_AHEAD_STEPS
            )
            if found.status is Status.UNBOUNDED or found.cause in (
                Cause.KINK,
                Cause.WRONG_DERIVATIVES,
            ):
                return Outcome(run, found._replace(value=last, factor=None), active)
            gap = np.sqrt(2 * max(last - found.value - found.margin, 0))
            near = gap <= max(allowed, _NEAR if found.held is None else _NEAR_A_LIMIT)
            if near and found.cause in (Cause.FLAT, Cause.AT_LIMIT):
                return Outcome(run, found._replace(value=last), active)
            if verdict.status is not Status.NOT_CONVERGED:
                verdict = explained(
                    verdict._replace(cause=Cause.SHORT, distance=gap, blamed=None, held=None), run
                )
        if run.stop is Stop.BLEW_UP and verdict.status is Status.NOT_CONVERGED:
            verdict = verdict._replace(cause=Cause.BLEW_UP)
        return outcome._replace(verdict=verdict._replace(value=last))
