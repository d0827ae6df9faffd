"""Checked input, with its objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..common import Floats, PyTree
from ..data import Table, as_table
from ..execution.processes import Device, Team
from ..execution.rows import Rows, Whole
from ..latent.marginal import Marginal
from ..latent.program import LatentProgram
from ..model import Model
from ..names import Names
from ..objective import rounding
from ..objective.core import Objective
from ..objective.program import Program
from ..verdict.status import Status, Verdict


class Options(TypedDict):
    """Those of `fit`'s options that decide what the objective is."""

    fixed: Names | None
    dtype: DTypeLike
    devices: Sequence[Device] | None


@dataclass(frozen=True)
class Problem:
    """Checked input, with its objective. Use it within `full_precision`."""

    model: Model
    data: PyTree
    weights: ArrayLike | None
    options: Options
    objective: Objective
    start: Floats
    init: Floats  # as first given, as the user's flat parameters

    @classmethod
    def of(
        cls,
        model: Model,
        init: PyTree,
        data: PyTree,
        weights: ArrayLike | None,
        **options: Unpack[Options],
    ) -> "Problem":
        check_model(model)
        with Team(options["devices"]).together():
            table = as_table(data, weights, joint=model.joint)
        return cls.on_table(model, init, table, data, weights, **options)

    @classmethod
    def on_table(
        cls,
        model: Model,
        init: PyTree,
        table: Table,
        data: PyTree = None,
        weights: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> "Problem":
        team, dtype = Team(options["devices"]), as_dtype(options["dtype"])
        if model.joint and team.size > 1:
            raise ValueError("A joint model has no independent rows to split over `devices`.")
        with team.together():
            kind = Program if model.latent is None else LatentProgram
            program, theta = kind.of(model, init, table, options["fixed"], dtype, team)
            start = program.layout.unconstrain(theta)
            context = program.context_at(theta, start)
        team.check_agreement(start, table.width)
        rows = (Whole if model.joint else Rows)(table, team, dtype)
        objective = Objective.of(program, context, rows)
        objective = objective if model.latent is None else Marginal.around(objective)
        return cls(model, data, weights, options, objective, start, theta)

    def on(self, table: Table) -> "Problem":
        """The same, on other rows."""
        if self.model.joint:  # their number is part of what is traced
            init = self.objective.program.layout.tree(self.init)
            return self.on_table(self.model, init, table, **self.options)
        rows = Rows(table, self.objective.rows.team, self.objective.rows.dtype)
        return replace(self, objective=self.objective.on(rows))

    def with_strength(self, strength: float) -> "Problem":
        """With the log-prior, if there is one, multiplied by `strength`."""
        if self.objective.program.prior is None:
            return self
        return replace(self, objective=self.objective.with_strength(strength))

    @property
    def recipe(self) -> "Recipe":
        objective = self.objective
        init = objective.program.layout.tree(self.init)
        return Recipe(self.model, init, objective.rows.table, self.options, objective.strength)


class Recipe(NamedTuple):
    """A problem as a plain value, which holds no kernels and no copies of the rows."""

    model: Model
    init: PyTree
    table: Table
    options: Options
    strength: float

    def objective(self) -> Objective:
        problem = Problem.on_table(self.model, self.init, self.table, **self.options)
        return problem.with_strength(self.strength).objective


class Fingerprint(NamedTuple):
    """The loss at a solution. A `Fit` does not copy its data, and this shows if they change."""

    loss: float
    margin: float

    @classmethod
    def of(cls, verdict: Verdict) -> "Fingerprint | None":
        if verdict.status is Status.NOT_CONVERGED or not verdict.margin:
            return None  # the loss may be wild there, and is not asked about
        # The solution may lie one last step beyond the point that was judged.
        return cls(verdict.value, verdict.margin + verdict.distance**2)

    def check(self, objective: Objective, x: Floats) -> None:
        if not abs((loss := objective.value(x)) - self.loss) <= rounding.SAFETY * self.margin:
            raise ValueError(
                f"The data, the weights or the model have changed since the fit: its loss was "
                f"{self.loss:.10g} and is now {loss:.10g}. A fit refers to its data and does not "
                "copy them. Fit again, or give it a copy."
            )


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be an ml.Model, such as ml.Model(nll), not {model!r}.")


def as_dtype(dtype: DTypeLike) -> np.dtype:
    if dtype not in ("float64", "float32", np.float64, np.float32, float):
        raise ValueError(f"`dtype` must be 'float64' or 'float32', not {dtype!r}.")
    return np.dtype(dtype)
