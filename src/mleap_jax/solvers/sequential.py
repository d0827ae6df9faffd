"""Newton's step with atoms: Fletcher's Sℓ₁QP, Practical Methods of Optimization, section 14.4.

Each step minimises a model that keeps the kinks and the constraints, so one step solves a quantile
regression or a fused LASSO. Near the end the same atoms hold from step to step, and need no search.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..linalg.threads import threads_for
from ..objective import rounding
from ..objective.atoms import Atoms
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import damped, loop, newton
from .convex.faces import is_within_gap, polished
from .convex.minimum import minimise
from .convex.problem import Minimum
from .expansion import Multipliers
from .local_model import LocalModel
from .restoration import restored

# Levenberg's damping: the least that is kept, its factor where the model has no minimum, its limit.
_LEAST_DAMPING, _DAMPING_FACTOR, _MOST_DAMPING = 1e-7, 10, 1e12
_SECOND_LOOKS = 4  # at one point, with the multipliers that the last look has found
_STEADY = 1e-4  # of the largest multiplier of its kind: a change that needs no second look


class Ending(NamedTuple):
    """The last model, and what its minimum shows."""

    model: LocalModel
    multipliers: Multipliers
    gain: float  # that is left, or infinite if that is not known
    error: float  # that rounding in the atoms which hold can add to the loss
    poles: Mask | None = None  # the atoms on which the loss was seen to be −∞


def solve(
    atoms: Atoms, x: Floats, steps: int, progress: Progress, free: Mask | None = None
) -> tuple[loop.Run, Ending | None]:
    """From a feasible `x`. There is no `Ending` where the loss or its slopes are not finite."""
    objective = atoms.objective
    settings = newton.Settings(loop.reach(objective.logarithmic), objective.epsilon)
    problem = _Sequential(atoms, x, objective.value(x), None, free)
    last, run = damped.solve(problem.loss, problem, steps, progress, settings)
    if not last.is_finite:
        return run, None
    x, ending = last.finished()
    if last.poles:
        return run, ending._replace(poles=last.poles[0])
    if x is not last.x and not np.array_equal(ending.multipliers.held, last.model.is_met):
        # That step's Hessian was for another face.
        onward = last.at(x)
        x, ending = onward.finished() if onward.is_finite else (x, ending)
    if run.steps:
        run.history[-1] = last.loss(x)
    return run._replace(x=x), ending


class _Proposal(NamedTuple):
    found: Minimum
    multipliers: Multipliers
    gain: float
    damping: float
    least: float  # a gain that rounding could account for


@dataclass(eq=False)
class _Sequential:
    atoms: Atoms
    x: Floats
    value: float
    before: Multipliers | None
    free: Mask | None
    # The latest point that was tried, with its loss and its multipliers.
    tried: list[tuple[Floats, float, Multipliers]] = field(default_factory=list)
    poles: list[Mask] = field(default_factory=list)
    ending: Ending | None = field(default=None, init=False)  # if it is known from the last point
    _proposal: _Proposal | None = field(default=None, init=False)

    @cached_property
    def model(self) -> LocalModel:
        return LocalModel(self.atoms, self.x, self.before, self.free)

    @property
    def here(self) -> HostEvaluation:
        return self.model.here._replace(value=self.value)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value)) and self.model.is_finite

    def loss(self, x: Floats) -> float:
        is_known = self.tried and self.tried[0][0] is x
        return self.tried[0][1] if is_known else self.atoms.objective.value(x)

    def at(self, x: Floats) -> "_Sequential":
        _, value, multipliers = self.tried[0]
        onward = replace(self, x=x, value=value, before=multipliers)
        onward.ending = self._ending_at(x, value, multipliers)
        if onward.ending is None:
            del self.model  # before the next takes as much memory again
        else:
            onward.model = self.model
        return onward

    def _ending_at(self, x: Floats, value: float, multipliers: Multipliers) -> Ending | None:
        """A model that has proved exact, as for least squares or quantiles, need not be remade."""
        proposal = self._proposal
        model = self.model
        if proposal is None or not abs(self.value - value - proposal.gain) <= proposal.least:
            return None
        is_kept = np.array_equal(multipliers.held, proposal.multipliers.held)
        if not (is_kept and model.is_borne_out(x, multipliers)):
            return None
        held = multipliers.held
        is_kink = self.atoms.kinds[held] <= Kind.NORM
        weights = np.abs(model.weights[held] * np.where(is_kink, 1, multipliers.signs[held]))
        error = np.nan_to_num(weights, posinf=0) @ model.rounding(model.slopes[held], x)
        return Ending(model, multipliers, multipliers.gap, float(error))

    def step(self, damping: float) -> damped.Step | None:
        if self.poles or self.ending:
            return None
        with threads_for(len(self.model.columns)):
            self._proposal = proposal = self._looked_at(damping * (damping >= _LEAST_DAMPING))
        if proposal is None or proposal.gain <= proposal.least:
            return None
        candidate = self.x + self.model.move(proposal.found.step)
        path = partial(self._toward, proposal)
        return damped.Step(candidate, proposal.gain, proposal.damping, path=path)

    def _looked_at(self, damping: float) -> _Proposal | None:
        """If it gains nothing, that must hold with its own multipliers and across any ridge."""
        has_crossed = False
        proposal = self._proposed(damping)
        for _ in range(_SECOND_LOOKS):
            if proposal is None or proposal.gain > proposal.least:
                break
            multipliers = proposal.multipliers
            on_ridges = self.model.on_ridges
            if on_ridges.any() and not has_crossed:
                has_crossed = True
                signs = np.where(on_ridges, -multipliers.signs, multipliers.signs)
                multipliers = multipliers._replace(signs=signs, held=multipliers.held | on_ridges)
            elif self._is_steady(multipliers):
                break
            is_here = self.model.is_met
            self.before = multipliers._replace(held=multipliers.held & is_here)
            del self.model
            if not self.model.is_finite:
                return None
            proposal = self._proposed(damping)
        return proposal

    def _is_steady(self, multipliers: Multipliers) -> bool:
        changes = np.abs(multipliers.signs - self.model.signs)
        is_hard = self.atoms.kinds >= Kind.AT_MOST
        scales = np.where(is_hard, np.abs(multipliers.signs[is_hard]).max(initial=0), 1)
        return bool((changes <= _STEADY * scales).all())

    def _proposed(self, damping: float) -> _Proposal | None:
        model = self.model
        least = model.least_gain
        while damping < _MOST_DAMPING:
            problem = model.problem(damping, convex=False)
            found = model.guess
            if found is not None and not is_within_gap(problem, found):
                found = polished(problem, found)
            if (
                found is None
                or found.cornered
                or problem.gain(found.step) < -least - model.error(found)
            ):
                problem = model.problem(damping, convex=True)
                found = minimise(problem)
            if found is not None:
                least += model.error(found) + found.gap
                gain = problem.gain(found.step)
                return _Proposal(found, model.multipliers(found), gain, damping, least)
            damping = max(_DAMPING_FACTOR * damping, damped.FIRST_RESTRAINT)
        return None

    def _toward(self, proposal: _Proposal, share: float) -> Floats:
        """That share of the way, made feasible. Its loss is infinite if it cannot be."""
        model = self.model
        multipliers = proposal.multipliers
        target = self.x + share * model.move(proposal.found.step)
        held = multipliers.held & (model.is_met | (share == 1))
        x, met, value = restored(model, target, held) or (target, held, np.inf)
        self.tried[:] = [(x, value, multipliers._replace(held=met))]
        suspects = met & (~model.is_met | self.atoms.are_edges)
        if value == -np.inf and suspects.any():
            self.poles.append(suspects)
        return x

    def finished(self) -> tuple[Floats, Ending]:
        """After the last step, which is too short to count, and makes zeros and ties exact."""
        if self.ending:
            return self.x, self.ending
        proposal = self._proposal
        if proposal is None or proposal.damping:
            proposal = self._looked_at(0.0)
        model = self.model
        present = Multipliers(model.signs, model.is_met & (model.weights != 0))
        if proposal is None:
            return self.x, Ending(model, present, np.inf, 0.0)
        error = model.error(proposal.found)
        margin = rounding.margin(model.here.magnitude, self.atoms.objective.epsilon)
        gain = abs(proposal.gain) + proposal.found.gap
        if proposal.gain <= proposal.least + margin:
            x = self._toward(proposal, 1.0)
            _, value, multipliers = self.tried[0]
            if -np.inf < value <= self.value + proposal.least + margin:
                return x, Ending(model, multipliers, gain, error)
        return self.x, Ending(model, present, gain, error)
