"""Checked input, with its objective."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NotRequired, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from ..common import Floats, PyTree
from ..constraints import AT_A_LIMIT
from ..datasets import Dataset, as_tables
from ..execution import resident
from ..execution.processes import Device, Team
from ..functions import Snapshot
from ..latent.integration import Integration
from ..latent.marginal import Marginal
from ..latent.program import LatentProgram
from ..model import Model
from ..names import Labels, Names, as_tuple
from ..objective import rounding
from ..objective.core import Objective
from ..objective.program import Program
from ..parameters import Leaf
from ..solvers.options import Newton
from ..tracing.jaxprs import used_inputs
from ..verdict.status import Status, Verdict
from .scheme import is_sampling


class Options(TypedDict):
    """Those of `fit`'s options that decide what the objective is."""

    fixed: Names | None
    dtype: DTypeLike
    devices: Sequence[Device] | None
    closed: NotRequired[tuple[str, ...]]  # the leaves that keep their own scale, within limits
    integration: NotRequired[dict[str, Any]]  # the fields of the `Integration` that a fit ended on


class Given(NamedTuple):
    """The data as the user passed them."""

    data: PyTree = None
    weights: PyTree = None
    groups: PyTree = None


@dataclass(frozen=True)
class Problem:
    """Checked input, with its objective. Use it within `full_precision`."""

    model: Model
    snapshot: Snapshot
    dataset: Dataset
    options: Options
    objective: Objective
    start: Floats
    init: Floats  # as first given, as the user's flat parameters
    given: Given = field(default_factory=Given)

    @classmethod
    def of(
        cls,
        model: Model,
        init: PyTree,
        data: PyTree,
        weights: PyTree,
        groups: PyTree = None,
        axes: Labels = (),
        snapshot: Snapshot | None = None,
        is_deferred: bool = False,
        **options: Unpack[Options],
    ) -> "Problem":
        """`axes` and `snapshot` are those of an earlier fit, if it is being taken up again.

        Looking for a sparse Hessian `is_deferred` for a solver that may never want one.
        """
        check_model(model)
        team = Team(options["devices"])
        if groups is not None and team.distributed:
            raise ValueError("`groups` cannot be matched across processes.")
        with team.together():
            dataset = Dataset.of_tables(
                model._parts, as_tables(model._parts, data, weights), groups
            )
        if team.devices is None and len(spread := dataset.devices) > 1:
            options["devices"] = spread[:1] if dataset.is_joint or model.latent else spread
        problem = cls.on_dataset(model, init, dataset, axes, snapshot, is_deferred, **options)
        return replace(problem, given=Given(data, weights, groups))

    @classmethod
    def on_dataset(
        cls,
        model: Model,
        init: PyTree,
        dataset: Dataset,
        axes: Labels = (),
        snapshot: Snapshot | None = None,
        is_deferred: bool = False,
        **options: Unpack[Options],
    ) -> "Problem":
        team = Team(options["devices"])
        dtype = as_dtype(options["dtype"])
        if model.latent is not None:  # float32 cannot find modes well enough to differentiate
            dtype = np.dtype(float)
        if dataset.is_joint and team.size > 1:
            raise ValueError("A joint model has no independent rows to split over `devices`.")
        if dataset.matrices and team.distributed:
            raise ValueError(
                f"{next(iter(dataset.matrices))} is sparse, which it cannot be across processes. "
                "Pass it dense, or pass codes and index with them."
            )
        snapshot = snapshot or Snapshot(model)
        resident.make_room_for(snapshot)
        with team.together():
            kind = Program if model.latent is None else LatentProgram
            how = dtype, team, axes, options.get("closed", ())
            program, theta = kind.of(model, snapshot, init, dataset, options["fixed"], *how)
            start = program.layout.unconstrain(theta)
            context = program.context_at(theta, start)
        team.check_agreement(start, sum(section.table.width for section in dataset.sections))
        objective = Objective.of(program, context, dataset, team, is_deferred=is_deferred)
        if model.latent is not None:
            settled = options.get("integration")
            objective = Marginal.around(objective, Integration(**settled) if settled else None)
        options["devices"] = team.devices and tuple(team.devices)
        options["fixed"] = as_tuple(options["fixed"], "fixed")
        return cls(model, snapshot, dataset, options, objective, start, theta)

    def on(self, dataset: Dataset) -> "Problem":
        """The same, on other rows."""
        dataset = dataset.with_keys_as_in(self.dataset)
        if dataset.signature == self.dataset.signature:
            return replace(self, dataset=dataset, objective=self.objective.on(dataset))
        return replace(self.recipe._replace(dataset=dataset).problem(), start=self.start)

    def for_solver(self, solver: object) -> "Problem":
        """Where atoms are solved for anyway, a limit at which the loss is finite becomes one."""
        closed = _reachable(self.objective, self.start) if isinstance(solver, Newton | None) else ()
        return self._with_options({**self.options, "closed": closed}) if closed else self

    def in_float64(self) -> "Problem | None":
        """None if the model cannot be traced so, as one that carries float32 in a loop cannot."""
        try:
            finer = self._with_options({**self.options, "dtype": "float64"})
        except TypeError:
            return None
        return replace(finer, start=self.start)

    def _with_options(self, options: Options) -> "Problem":
        return replace(self.recipe._replace(options=options).problem(), given=self.given)

    def is_sampling(self, sampling: bool | None) -> bool:
        """Whether its weights are sampling weights, given the option of that name."""
        team = self.objective.team
        with team.together():
            found = is_sampling(sampling, (s.table.weights for s in self.dataset.sections))
        return bool(team.largest(found))

    def with_strength(self, strength: float) -> "Problem":
        """With the log-prior, if there is one, multiplied by `strength`."""
        if self.objective.program.prior is None:
            return self
        return replace(self, objective=self.objective.with_strength(strength))

    @property
    def recipe(self) -> "Recipe":
        layout = self.objective.program.layout
        strength = self.objective.strength
        init = layout.tree(self.init)
        how = self.options, strength, layout.axes, self.snapshot
        return Recipe(self.model, init, self.dataset, *how, self.given)


def _reachable(objective: Objective, x: Floats) -> tuple[str, ...]:
    """The intervals in whose first or last entry the loss is finite at a limit.

    With latent variables the Hessian is by differences, which must not step over one. So there
    only what the prior or a rule reads is closed.
    """
    program = objective.program
    if not objective.facts.piecewise:
        return ()
    others = (*program.functions.rules, ("", program.functions.named("log_prior")))
    read = {k for _, traced in others if traced for k in used_inputs(traced.jaxpr)}

    def is_finite_at(coordinate: int, side: int) -> bool:
        moved = np.where(np.arange(len(x)) == coordinate, side * AT_A_LIMIT, x)
        theta = program.push(objective.context, moved, np.empty((len(x), 0)))[0]
        return bool(np.isfinite(theta).all() and np.isfinite(objective.value(moved)))

    def is_reachable(number: int, leaf: Leaf) -> bool:
        own = np.flatnonzero(objective.logarithmic[leaf.coordinates]) + leaf.coordinates.start
        is_wanted = leaf.constraint.elementwise and (number in read or not objective.facts.latent)
        ends = {*own[:1], *own[-1:]} if is_wanted else ()
        return any(is_finite_at(coordinate, side) for coordinate in ends for side in (-1, 1))

    return tuple(leaf.name for k, leaf in enumerate(program.layout.leaves) if is_reachable(k, leaf))


class Recipe(NamedTuple):
    """A problem as a plain value, which holds no kernels."""

    model: Model
    init: PyTree
    dataset: Dataset | None  # None once it has been pickled, which keeps the rows as `given`
    options: Options
    strength: float
    axes: Labels = ()
    snapshot: Snapshot | None = None
    given: Given = Given()

    def problem(self) -> Problem:
        model = self.model
        data, weights, groups = self.given
        parts = model._parts
        dataset = self.dataset or Dataset.of_tables(parts, as_tables(parts, data, weights), groups)
        problem = Problem.on_dataset(
            model, self.init, dataset, self.axes, self.snapshot, **self.options
        )
        return problem.with_strength(self.strength)


class ChangedError(ValueError):
    """What a fit refers to is no longer what was fitted."""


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

    def matches(self, loss: float) -> bool:
        return abs(loss - self.loss) <= rounding.SAFETY * self.margin

    def check(self, objective: Objective, x: Floats) -> None:
        loss = objective.value(x)
        if not self.matches(loss):
            raise ChangedError(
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
