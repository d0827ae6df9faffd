"""Running the chosen solver, or choosing one, and reaching a verdict on where it stopped."""

from dataclasses import dataclass

import numpy as np

from ..common import Array, TooLargeError
from ..objective.core import DENSE_LIMIT, Objective
from ..objective.kinks import off_zero
from ..progress import Progress
from ..solvers import descent, lbfgs, stochastic
from ..solvers.approach import approach
from ..solvers.loop import Run, Stop
from ..solvers.options import GD, LBFGS, SGD, Newton, Solver
from ..verdict.judgement import judge
from ..verdict.status import Cause, Status, Verdict
from .outcome import Outcome, explained, judged
from .retries import Retries

SGD_DISTANCE = 0.1  # standard errors
_NEWTON_LIMIT = 10_000  # parameters
_CHEAP_HESSIAN = 300  # parameters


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
            return judged(objective, Run(x, np.array([self.start_value]), Stop.FINISHED), x)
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
                return self._newton.exhaustively(x, steps)
            case LBFGS(max_steps=steps):
                run = lbfgs.solve(objective, x, 20_000 if steps is None else steps, progress)
            case GD(optimizer=None, steps=steps):
                run = descent.solve(objective, x, 100_000 if steps is None else steps, progress)
            case GD(optimizer=optimizer, steps=steps):
                run = descent.follow(
                    objective, x, optimizer, 1000 if steps is None else steps, progress
                )
            case SGD():
                run = stochastic.solve(objective, x, solver, self.start_value, self.seed, progress)
        return self._investigated(run, SGD_DISTANCE if isinstance(solver, SGD) else 0.0)

    @property
    def _newton(self) -> Retries:
        return Retries(self.objective, self.start, self.progress, self.seed)

    def _by_default(self, x: Array) -> Outcome:
        objective, kinked = self.objective, self.objective.kinked
        if (objective.size if kinked is None else np.sum(~kinked)) > DENSE_LIMIT:
            return self.by(LBFGS())
        if kinked is not None:  # all that is not zero would enter the first working set
            return self._newton.exhaustively(
                x * ~kinked if np.count_nonzero(x) > DENSE_LIMIT else x, None
            )
        if objective.work * objective.size < 1e8 and objective.size < _CHEAP_HESSIAN:
            return self._newton.exhaustively(x, None)
        run, basis = approach(objective, x, self.start_value, self.seed, self.progress)
        here = objective.hessian(run.x)
        verdict = judge(objective, run.x, self.start, here, allowed=5e-4, thorough=False)
        if verdict.cause is Cause.MINIMUM and verdict.factor is not None:
            # The last Newton step is too short to change the Hessian, so it comes for free.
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
        cheap = objective.work * objective.size < 1e6
        outcome = judged(objective, run, self.start, allowed, thorough=cheap)
        verdict, size = outcome.verdict, (outcome.face or objective).size
        if verdict.cause is Cause.MINIMUM:
            return outcome
        if size <= _CHEAP_HESSIAN and (cheap or not 1 < verdict.distance < np.inf):
            x = off_zero(run.x) if objective.kinked is None else run.x
            _, found, face = Retries(objective, self.start, Progress()).locally(x, 300)
            if found.status is Status.UNBOUNDED or found.cause in (
                Cause.KINK,
                Cause.WRONG_DERIVATIVES,
            ):
                return Outcome(run, found._replace(value=last, factor=None), face)
            # Beside a limit the loss is linear in the distance, so the gap overstates it.
            gap = np.sqrt(2 * max(last - found.value - found.blur, 0))
            near = gap <= max(allowed, 1e-4 if found.held is None else 0.03)
            if near and found.cause in (Cause.FLAT, Cause.AT_LIMIT):
                return Outcome(run, found._replace(value=last), face)
            if verdict.status is not Status.NOT_CONVERGED:
                verdict = explained(
                    verdict._replace(cause=Cause.SHORT, distance=gap, blamed=None, held=None), run
                )
        if run.stop is Stop.BLEW_UP and verdict.status is Status.NOT_CONVERGED:
            verdict = verdict._replace(cause=Cause.BLEW_UP)
        return outcome._replace(verdict=verdict._replace(value=last))
