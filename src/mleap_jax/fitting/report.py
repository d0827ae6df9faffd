"""From a verdict on the free vector to estimates, errors and words on the user's scale."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Array, listing
from ..objective.core import Objective
from ..objective.program import Program
from ..verdict.status import Cause
from .covariance import Factored, Implicit, push
from .outcome import Outcome


class Estimates(NamedTuple):
    theta: Array  # the user's flat parameters
    root: Array  # of their covariance
    penalty: float


class Reading:
    def __init__(self, objective: Objective, outcome: Outcome, known: Estimates | None) -> None:
        self._objective, self._outcome = objective, outcome
        layout, (run, verdict, face) = objective.program.layout, outcome
        held = np.zeros(len(layout.fixed), bool)
        self.zeros = held.copy()
        if verdict.held is not None:
            held[verdict.held] = True
        if objective.kinked is not None:
            self.zeros = layout.entries_of(objective.kinked & (run.x == 0))
        flagged = held if verdict.blamed is None else self._moved(verdict.blamed)
        self.flagged = layout.named(flagged)
        missing = held | flagged | self.zeros
        if verdict.undetermined is not None:
            missing |= self._moved(verdict.undetermined)
        lazy = verdict.matrix_free and verdict.cause is Cause.MINIMUM
        self._missing = missing if lazy or verdict.factor is not None else ~layout.fixed

        free_root = self._in_full(verdict.factor)
        self.theta, root, self.penalty = known or Estimates(
            *push(objective, run.x, free_root), objective.penalty(run.x)
        )
        self.covariance: Factored | Implicit = Factored(root, self._missing, free_root)
        if lazy:
            self.covariance = Implicit(
                face or objective, verdict.x, missing, self._pull, self._factored
            )

    @property
    def message(self) -> str:
        verdict = self._outcome.verdict
        known = 0 < verdict.distance < np.inf
        distance = f"about {verdict.distance:.2g} standard errors" if known else "some way"
        message = verdict.cause.explanation.format(names=listing(self.flagged), distance=distance)
        if verdict.matrix_free:
            message += " With so many parameters, identification was not tested."
        if (
            self._objective.epsilon > 1e-10
            and not verdict.status.proper
            and "float32" not in message
        ):
            message += " float32 may be unable to confirm the answer: try dtype='float64'."
        return message

    @property
    def covariance_kind(self) -> str:
        program = self._objective.program
        kind = (
            "observed information" if program.log_prior is None else "inverse Hessian of the loss"
        )
        return kind + ", from finite differences of the gradient" * program.by_differences

    def _in_full(self, directions: Array | None) -> Array:
        if directions is None:
            return np.empty((self._objective.size, 0))
        return directions if self._outcome.face is None else self._outcome.face.embed(directions)

    def _moved(self, directions: Array) -> Array:
        """The entries that move along any of these directions."""
        free = self._in_full(directions)
        pushed = partial(push, self._objective, self._outcome.run.x, free)
        return self._objective.program.layout.entries_of(free.any(axis=1), lambda: pushed()[1])

    def _factored(self, factor: Array) -> Factored:
        free_root = self._in_full(factor)
        return Factored(
            push(self._objective, self._outcome.run.x, free_root)[1], self._missing, free_root
        )

    def _pull(self, gradient: Array) -> Array:
        objective, (run, _, face) = self._objective, self._outcome
        free = objective.program.compiled(Program.pulled)(objective.context.anchor, run.x, gradient)
        return np.asarray(free)[slice(None) if face is None else face.index]
