"""The result of a fit."""

import os
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..common import Floats, PyTree, check_level
from ..datasets import as_tables
from ..execution.processes import working_on
from ..migrations import former_names
from ..model import Model
from ..solvers.options import NotStored, Solver
from ..verdict.status import Status
from . import record  # the name `Solution` here belongs to `migrations`
from .checksums import Checksum, checksums
from .optima import Optimum
from .problem import ChangedError, Given
from .record import Misfit, Outline
from .subjects import Subject, subject_of
from .summary import Summary, summarise

__getattr__ = former_names(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates, their uncertainty and the verdict on them, in NumPy float64."""

    model: Model  # None if it was loaded alone, as are the next two
    data: PyTree
    weights: PyTree
    solver: Solver | None
    loss: float
    loglik: float
    history: Floats
    status: Status
    message: str
    flagged: tuple[str, ...]
    _solution: record.Solution

    @property
    def params(self) -> PyTree:
        return self._solution.layout.tree(self._solution.theta.copy())

    @property
    def stderr(self) -> PyTree:
        """NaN where there is none, and 0 for a fixed parameter."""
        return self._solution.layout.tree(self._solution.covariance.stderr())

    @property
    def names(self) -> tuple[str, ...]:
        return self._solution.layout.names

    @property
    def labels(self) -> tuple[str, ...]:
        """`names`, with the labels from frames and Series in the place of positions."""
        return self._solution.layout.labels

    @property
    def optima(self) -> tuple[Optimum, ...]:
        """The distinct proper optima that `starts` led to, best first."""
        solution = self._solution
        if solution.optima is None:
            return (Optimum(self.loss, self.params, 1),) * self._is_optimum
        return tuple(
            Optimum(float(loss), solution.layout.tree(theta.copy()), int(count))
            for loss, theta, count in zip(*solution.optima)
        )

    @property
    def multipliers(self) -> tuple[Floats, ...]:
        """For each rule of `subject_to`, the derivative of the least loss in its `value`."""
        return tuple(np.array(each)[()] for each in self._solution.multipliers)

    @property
    def edf(self) -> dict[str, float]:
        """The effective degrees of freedom of each latent leaf, by name."""
        names = self._solution.layout.latent_leaves
        edf = self._solution.edf
        return dict(zip(names, [np.nan] * len(names) if edf is None else edf.tolist()))

    @cached_property
    def cov(self) -> Floats:
        """In the order of `names`."""
        matrix = self._solution.covariance.matrix()
        matrix.flags.writeable = False
        return matrix

    @property
    def converged(self) -> bool:
        return self.status.proper

    @property
    def validation_history(self) -> Floats | None:
        """The mean `nll` of SGD's `validation` rows, parallel to `history`."""
        return self._solution.validation_history

    @property
    def steps(self) -> int:
        return len(self.history) - 1

    @property
    def aic(self) -> float:
        return self._criterion(2.0)

    @property
    def bic(self) -> float:
        return self._criterion(float(np.log(self._solution.total_weight or np.nan)))

    def _criterion(self, cost: float) -> float:
        is_likelihood = not (self._outline.has_prior or self._solution.scheme.sampling)
        size = self._solution.dimension if is_likelihood else np.nan
        return cost * size - 2 * self.loglik

    def conf_int(self, level: float = 0.95, *, constrained: bool = False) -> tuple[PyTree, PyTree]:
        """Wald limits, `(lower, upper)`.

        With `constrained` they are found on the unconstrained scale, and so stay in range.
        """
        check_level(level)
        solution = self._solution
        stderr = self._solution.covariance.stderr()
        lower, upper = solution.wald_limits(slice(None), stderr, level, constrained)
        return solution.layout.tree(lower), solution.layout.tree(upper)

    def summary(self, level: float = 0.95, *, constrained: bool = False) -> Summary:
        """A table: text, HTML in a notebook, and columns for a data frame.

        It reads the data again, to test that `nll` behaves as their log-density.
        """
        check_level(level)
        return summarise(self, level, constrained)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.npz` file for `ml.load`, whole or not at all. It holds no code or rows."""
        from .storage import files  # which a plain fit does not need

        files.write(self, path)

    @property
    def _is_optimum(self) -> bool:
        """Of the loss as it was computed, which is all that inference needs."""
        return self.converged or self.status is Status.APPROXIMATE

    @property
    def _has_estimates(self) -> bool:
        """Whether it converged, or else ended within an interval of optima between kinks."""
        solution = self._solution
        if self.status is not Status.NOT_IDENTIFIED or solution.on_kinks is None:
            return self._is_optimum
        confined = set(self.flagged) <= set(solution.layout.named(solution.on_kinks))
        return confined and solution.covariance.estimability is None

    @property
    def _outline(self) -> Outline:
        return self._solution.outline or Outline.of(self.model)

    @property
    def _given(self) -> Given:
        if self.model is None or self.data is None:
            raise ValueError(
                "This needs the model and the data, and the fit was loaded without them. Use "
                "ml.load(path, model, data)."
            )
        return Given(self.data, self.weights, self._solution.groups)

    def _working(self) -> AbstractContextManager[None]:
        """In the precision and on the devices that the fit had."""
        return working_on(self._solution.options["devices"])

    @cached_property
    def _misfit(self) -> Misfit | None:
        """Raises a `ChangedError` if the data are no longer there to test."""
        from .robust.identity import misfit_of  # which a plain fit does not need

        solution = self._solution
        was_tested = solution.subject is not None  # before it was saved
        is_stored = solution.outline is not None and (was_tested or self.data is None)
        return solution.misfit if is_stored else misfit_of(self)

    def _observations(self) -> tuple[Sequence[Checksum], Subject | None]:
        """What was fitted, or a `ChangedError` if that can no longer be told."""
        from .solving import problem_behind

        solution = self._solution
        if self.data is None:
            if solution.checksums is None:
                raise ChangedError("The data had changed by the time that the fit was saved.")
            return solution.checksums, solution.subject
        with self._working():
            problem = problem_behind(self)
            sums = checksums(as_tables(self.model._parts, self.data, self.weights))
            return sums, subject_of(problem, solution.init, sums)

    def __getstate__(self) -> dict[str, Any]:
        """Most Optax optimisers and callbacks do not pickle, and no inference needs them."""
        solver: Any = self.solver
        for option in ("optimizer", "callback"):
            try:
                pickle.dumps(getattr(solver, option, None))
            except (AttributeError, TypeError, pickle.PicklingError):
                solver = replace(solver, **{option: NotStored()})
        return vars(self) | {"solver": solver}

    def __repr__(self) -> str:
        return (
            f"<Fit: {self.status}, {len(self._solution.theta)} parameters, loss {self.loss:.10g}>"
        )

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
