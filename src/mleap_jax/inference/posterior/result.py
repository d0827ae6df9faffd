"""`posterior`, and the draws that it returns."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...common import (
    ConvergenceWarning,
    Floats,
    PyTree,
    check_level,
    refuse_numbers,
    whole_number,
)
from ...fitting.problem import Problem
from ...fitting.result import Fit
from ...fitting.solving import problem_behind
from ...fitting.summary import shown_entries
from ...progress import Progress
from ...tables import Printable
from ...verdict.status import Status
from ..comparison import has_prior
from ..guards import require_converged, require_fit
from .sampling import FEWEST_DRAWS, Sample, sample
from .target import Target

_AS_CHAINS = 4  # into which independent draws are dealt for ArviZ, whose diagnostics need several


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Everything but `draws` rests on at least 4,000 of them, however few were asked for."""

    converged: bool
    message: str
    log_evidence: float  # NaN unless every parameter has a prior, which must be normalised
    _fit: Fit
    _draws: Sample
    _count: int

    @property
    def draws(self) -> PyTree:
        """Like the parameters, with a leading axis."""
        return self._tree(self._flat[: self._count].copy())

    @property
    def mean(self) -> PyTree:
        return self._tree(self._moments(slice(None))[0])

    @property
    def std(self) -> PyTree:
        return self._tree(self._moments(slice(None))[1])

    @property
    def ess(self) -> PyTree:
        """The number of independent draws that `draws` are worth; NaN for what is fixed."""
        return self._tree(self._all_sizes.copy())

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Equal-tailed limits, `(lower, upper)`."""
        lower, upper = self._limits(slice(None), level)
        return self._tree(lower), self._tree(upper)

    def summary(self, level: float = 0.95) -> "PosteriorSummary":
        check_level(level)
        evidence = [f"log evidence = {self.log_evidence:.6g}"] * bool(
            np.isfinite(self.log_evidence)
        )
        verdict = "Converged." if self.converged else "Not converged."
        return PosteriorSummary(self, level, (*evidence, f"{verdict} {self.message}"))

    def to_arviz(self) -> Any:
        """The `xarray.DataTree` that ArviZ takes, with a variable for each leaf."""
        try:
            import xarray
        except ImportError as error:
            raise ImportError(
                "`to_arviz` needs xarray: install the extra, mleap-jax[arviz]."
            ) from error
        layout = self._fit._solution.layout
        width = self._draws.theta.shape[1]
        width = min(_AS_CHAINS if width == 1 else width, self._count)
        length = self._count // width
        theta = self._flat[: length * width].reshape(length, width, -1).swapaxes(0, 1)
        variables = {}
        for leaf in layout.leaves:
            name = leaf.name.replace("/", "|")  # which a tree reserves
            axes = "chain", "draw", *(f"{name}_dim_{k}" for k in range(len(leaf.shape)))
            variables[name] = (
                axes,
                theta[..., leaf.entries].reshape(width, length, *leaf.shape).copy(),
            )
        numbers = {"chain": np.arange(width), "draw": np.arange(length)}
        return xarray.DataTree.from_dict({"posterior": xarray.Dataset(variables, numbers)})

    @property
    def _flat(self) -> Floats:
        theta = self._draws.theta
        return theta.reshape(-1, theta.shape[-1])

    def _tree(self, theta: Floats) -> PyTree:
        return self._fit._solution.layout.tree(theta)

    def _moments(self, entries: Any) -> tuple[Floats, Floats]:
        """From the first draw, so that what is fixed comes out exactly."""
        theta = self._flat[:, entries]
        moves = theta - theta[0]
        return theta[0] + moves.mean(axis=0), moves.std(axis=0, ddof=1)

    def _limits(self, entries: Any, level: float) -> Floats:
        check_level(level)
        return np.quantile(self._flat[:, entries], [(1 - level) / 2, (1 + level) / 2], axis=0)

    @cached_property
    def _all_sizes(self) -> Floats:
        return self._effective_sizes(slice(None))

    def _effective_sizes(self, entries: Any) -> Floats:
        theta = self._draws.theta[..., entries]
        copies = self._draws.copies
        sizes = np.full(theta.shape[-1], np.nan)
        is_moving = np.ptp(theta, axis=(0, 1)) > 0
        theta = theta[..., is_moving]
        if copies is not None:
            squares = (theta[:, 0] - theta.mean(axis=(0, 1))) ** 2
            sizes[is_moving] = len(copies) * squares.sum(axis=0) / (copies @ squares)
        elif is_moving.any():
            from arviz_stats.base import array_stats  # slow to import

            sizes[is_moving] = array_stats.ess(theta.T)
        return sizes * self._count / len(self._flat)

    def __repr__(self) -> str:
        verdict = "converged" if self.converged else "not converged"
        return f"<Posterior: {verdict}, {self._count:,} draws of {self._flat.shape[1]} parameters>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorSummary(Printable):
    _posterior: Posterior
    _level: float
    _notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Every row, by column: name, mean, std, lower, upper, ess and label."""
        return self._columns(np.arange(self._posterior._flat.shape[1]))

    def _columns(self, entries: Any) -> dict[str, Any]:
        posterior = self._posterior
        mean, std = posterior._moments(entries)
        lower, upper = posterior._limits(entries, self._level)
        return {
            "name": [posterior._fit.names[k] for k in entries],
            "mean": mean,
            "std": std,
            "lower": lower,
            "upper": upper,
            "ess": posterior._effective_sizes(entries),
            "label": [posterior._fit.labels[k] for k in entries],
        }

    @cached_property
    def _cells(self) -> list[list[str]]:
        solution = self._posterior._fit._solution
        entries = np.arange(len(solution.theta))[shown_entries(solution)]
        tail = (1 - self._level) / 2
        rows = [["", "mean", "std. dev.", f"{100 * tail:g}%", f"{100 * (1 - tail):g}%", "ESS"]]
        for _, *numbers, ess, label in zip(*self._columns(entries).values()):
            rows.append(
                [
                    label,
                    *(f"{each:.5g}" for each in numbers),
                    "" if np.isnan(ess) else f"{ess:,.0f}",
                ]
            )
        hidden = len(solution.theta) - len(entries)
        return rows + [[f"and {hidden:,} more", *[""] * 5]] * bool(hidden)


def posterior(
    fit: Fit, draws: int = 4000, seed: int = 0, *, progress: bool | None = None
) -> Posterior:
    """Draws from the density that is proportional to exp(−`model.loss`) on the user's scale.

    They include any latent variables, and keep within the constraints. A parameter with no prior
    has a flat one. The fit need not have converged: a posterior may exist where a mode does not.

    Warns:
        ConvergenceWarning: if the posterior is improper, or the draws fail their diagnostics.
    """
    require_fit(fit, "posterior")
    draws = whole_number("draws", draws)
    seed = whole_number("seed", seed, 0)
    count = max(draws, FEWEST_DRAWS)
    _check(fit, count)
    with fit._working():
        problem = problem_behind(fit, interior=True)
        if problem.objective.lockstep:
            raise ValueError("`posterior` runs within one process.")
        target = Target.of(problem, _start(fit, problem))
        is_normalised = _is_normalised(fit, problem)
        with Progress(progress, "draw", count, "sampling") as bar:
            found = sample(target, count, seed, is_normalised, fit._solution.optima, bar)
    if not found.converged:
        warnings.warn(found.message, ConvergenceWarning, stacklevel=2)
    log_evidence = found.log_total if is_normalised and found.converged else np.nan
    return Posterior(found.converged, found.message, log_evidence, fit, found, draws)


def _check(fit: Fit, count: int) -> None:
    solution = fit._solution
    if solution.scheme.sampling:
        raise ValueError(
            "A posterior needs a likelihood, and with sampling weights the loss is none. Use "
            "`ml.bootstrap`; or if the weights are frequencies, fit with `sampling=False`."
        )
    if solution.covariance.is_robust:
        raise ValueError(
            "A posterior takes the likelihood to be right, which this fit's sandwich does not. "
            "Pass the fit that the sandwich was made from, or use `ml.bootstrap`."
        )
    if not np.isfinite(solution.theta[solution.layout.latent]).all():
        require_converged(fit, "posterior")
    if not solution.layout.size and not solution.layout.latent.any():
        raise ValueError("Every parameter is in `fixed`, so there is nothing to draw.")
    entries = len(solution.theta)
    remedy = "Ask for fewer `draws`." if count > FEWEST_DRAWS else "Use the fit's standard errors."
    refuse_numbers(count * entries, f"{count:,} draws of {entries:,} parameters", remedy)


def _start(fit: Fit, problem: Problem) -> Floats:
    """The estimates, away from any limit; or `init`, if they have run off."""
    if fit.status is Status.UNBOUNDED or not np.isfinite(fit.loss):
        return fit._solution.init
    objective = problem.objective
    return objective.program.push(objective.context, problem.start, np.empty((objective.size, 0)))[
        0
    ]


def _is_normalised(fit: Fit, problem: Problem) -> bool:
    """Whether the prior may be, so that the total is the evidence."""
    solution = fit._solution
    layout = solution.layout
    if solution.strength != 1 or solution.flat_leaves or fit.model._rules:
        return False
    return bool((has_prior(problem.objective, problem.start) | layout.fixed | layout.latent).all())
