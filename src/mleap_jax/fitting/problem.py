"""Checked input with its objective, and solving it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..common import Array, PyTree, whole_number
from ..data import Table, as_table
from ..model import Model
from ..objective import checks, scaling
from ..objective.core import Objective, as_dtype, program_for
from ..objective.processes import Team
from ..objective.rows import Rows
from ..progress import Progress
from ..solvers.options import SGD, Solver
from ..verdict.status import Cause
from .outcome import Outcome
from .report import Estimates, Reading
from .result import Fit, Solution
from .search import Search
from .shortcut import try_shortcut


@dataclass(frozen=True)
class Problem:
    """Checked input, with its objective. Use it within `full_precision`."""

    model: Model
    data: PyTree
    weights: Array | None
    options: dict[str, Any]
    objective: Objective
    start: Array
    init: Array  # the same, as the user's flat parameters

    @classmethod
    def of(
        cls, model: Model, init: PyTree, data: PyTree, weights: Array | None, **options: Any
    ) -> "Problem":
        with Team(options["devices"]).together():
            table = as_table(data, weights, joint=getattr(model, "joint", False))
        return cls.on_table(model, init, table, data, weights, **options)

    @classmethod
    def on_table(
        cls,
        model: Model,
        init: PyTree,
        table: Table,
        data: PyTree = None,
        weights: Array | None = None,
        **options: Any,
    ) -> "Problem":
        team, dtype = Team(options["devices"]), as_dtype(options["dtype"])
        joint = getattr(model, "joint", False)
        if joint and team.size > 1:
            raise ValueError("A joint model has no independent rows to split over `devices`.")
        with team.together():
            program, context, start, theta = program_for(
                model, init, table, options["fixed"], dtype, team
            )
        team.check_agreement(start, table.width)
        objective = Objective(program, context, Rows(table, team, dtype, joint))
        return cls(model, data, weights, options, objective, start, theta)

    @classmethod
    def behind(cls, fit: Fit, interior: bool = False) -> "Problem":
        """The problem that `fit` solved, starting from its solution.

        With `interior`, what has reached a limit starts where it first did: beside a limit the
        loss is too level for a solver to find its way back.
        """
        solution = fit._solution
        # The estimates may lie too near a limit to be mapped back, so `init` is used.
        problem = cls.of(
            fit.model,
            solution.layout.tree(solution.init),
            fit.data,
            fit.weights,
            **solution.options,
        )
        objective = problem.objective
        if objective.context.strength is not None:
            objective = objective.with_strength(solution.strength)
        at_limit = (
            objective.constrained & (np.abs(solution.x - problem.start) > 8) & bool(fit.flagged)
        )
        return replace(
            problem,
            objective=objective,
            start=np.where(at_limit & interior, problem.start, solution.x),
        )

    def on(self, table: Table) -> "Problem":
        """The same, on other rows."""
        if self.model.joint:  # their number is part of what is traced
            init = self.objective.program.layout.tree(self.init)
            return self.on_table(self.model, init, table, **self.options)
        old = self.objective.rows
        rows = Rows(table, old.team, old.dtype, old.joint)
        return replace(self, objective=replace(self.objective, rows=rows))

    def solve(
        self, solver: Solver | None, progress: Progress, starts: int = 1, seed: int = 0
    ) -> Fit:
        check_solver(self.model, solver, repeated=whole_number("starts", starts) > 1)
        objective, seed = self.objective, whole_number("seed", seed, least=0)
        if solver is None and starts == 1 and (found := try_shortcut(objective, self.start)):
            progress.advance(len(found[0].run.history), found[0].verdict.value)
            return self._report(solver, *found)
        value = checks.check_start(objective, self.start, solver is not None and objective.size > 0)
        best = Search(objective, self.start, value, progress, seed).by(solver)
        if not best.run.steps and best.verdict.cause is Cause.EDGE:
            checks.check_gradient(objective, self.start)
        for start, value in self._other_starts(best, starts - 1, seed):
            rival = Search(objective, start, value, progress, seed).by(solver)
            ranks = [(not o.verdict.status.proper, o.verdict.value) for o in (rival, best)]
            best = rival if ranks[0] < ranks[1] else best
        return self._report(solver, best)

    def _other_starts(self, first: Outcome, count: int, seed: int) -> Iterator[tuple[Array, float]]:
        """Starts scattered at several scales, and drawn in until the loss is finite."""
        if not count or not self.objective.size:
            return
        objective, rng = self.objective, np.random.default_rng(seed)
        centre = first.run.x if first.verdict.status.proper else self.start
        one_row = scaling.units(objective, centre) * np.sqrt(objective.count)
        spread = np.maximum(np.maximum(np.abs(self.start), np.abs(centre - self.start)), one_row)
        spread = np.where(objective.constrained, 1.0, spread)
        for k in range(count):
            move = (
                rng.normal(size=objective.size)
                * (spread, np.minimum(2 * one_row, spread), 3 * spread)[k % 3]
            )
            for _ in range(30):
                start = (centre if k % 3 == 1 else self.start) + move
                if np.isfinite(value := objective.value(start)):
                    yield start, value
                    break
                move /= 2

    def _report(
        self, solver: Solver | None, outcome: Outcome, known: Estimates | None = None
    ) -> Fit:
        objective, (run, verdict, _) = self.objective, outcome
        reading, strength = Reading(objective, outcome, known), objective.context.strength
        solution = Solution(
            layout=objective.program.layout,
            x=run.x,
            theta=reading.theta,
            init=self.init,
            options=self.options,
            total_weight=objective.count,
            strength=1.0 if strength is None else float(strength),
            zeros=reading.zeros,
            distance=verdict.distance,
            covariance=reading.covariance,
            covariance_kind=reading.covariance_kind,
        )
        run.history.flags.writeable = False
        return Fit(
            model=self.model,
            data=self.data,
            weights=self.weights,
            solver=solver,
            loss=float(verdict.value),
            loglik=reading.penalty - float(verdict.value),
            history=run.history,
            status=verdict.status,
            message=reading.message,
            flagged=reading.flagged,
            _solution=solution,
        )


def check_solver(model: Model, solver: Solver | None, repeated: bool) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be None, ml.Newton(), ml.LBFGS(), ml.GD() or ml.SGD(), not "
            f"{type(solver).__name__}. An Optax optimiser goes inside: ml.GD(optax.adam(0.01))."
        )
    if isinstance(solver, SGD) and model.joint:
        raise ValueError("SGD needs independent rows, which a joint model lacks. Use ml.GD().")
    if isinstance(solver, SGD) and solver.checkpoint is not None and repeated:
        raise ValueError("One `checkpoint` cannot serve several fits or `starts`.")
