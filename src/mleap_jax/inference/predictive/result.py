"""`predictive`: each row's distribution of the response, with its quantiles and residuals."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...common import Floats, Indices, Mask, PyTree, full_precision, refuse_numbers, whole_number
from ...data import as_floats
from ...datasets import Dataset, Section
from ...fitting.problem import Problem
from ...fitting.result import Fit
from ...fitting.solving import problem_behind
from ..guards import require_estimates, require_fit
from ..predictions import as_rows, decided_by_gaps
from .normalisation import Chunk, Family, Trial, normalised, some_of
from .responses import Place, ResponseDensity, locate, with_a_response
from .supports import candidates

_DRAWS_AT_ONCE = 2**16  # which then stay in cache
_STREAM = 1996  # any number that a user's own spawned generators are unlikely to have
_IF_NEW = "For a group that the fit has not seen, use `ml.predict` with `marginal=True`."


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """The distributions at the estimates. A row with a missing covariate or weight 0 has NaN."""

    _fit: Fit
    _response: Any  # as it was named
    _family: Family
    _observed: Floats
    _is_known: Mask
    _is_of_the_fit: bool  # its rows are those that were fitted

    @property
    def mean(self) -> Floats:
        return self._moments[0].copy()

    @property
    def std(self) -> Floats:
        return self._moments[1].copy()

    @cached_property
    def _moments(self) -> Floats:
        return self._by_row((2,), lambda c: np.array(c.distributions.moments())[:, c.which])

    def quantile(self, q: ArrayLike) -> Floats:
        """For each row, after any axes that `q` has."""
        levels = as_floats(q, "`q`")
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"`q` must lie between 0 and 1, such as [0.025, 0.975], not {q!r}.")
        self._refuse_if_many(levels.size, "quantiles")
        by_row = np.broadcast_to(levels.reshape(-1, 1), (levels.size, len(self._observed)))
        return self._quantiles(by_row).reshape(*levels.shape, -1)

    def sample(self, draws: int, seed: int = 0) -> Floats:
        """Simulated responses, with a leading axis of draws."""
        self._refuse_if_many(whole_number("draws", draws), "draws")
        return self._sample(draws, seed)

    def _sample(self, draws: int, seed: int, batch: int = 0) -> Floats:
        return self._quantiles(_generator(seed, batch).random((draws, len(self._observed))))

    def residuals(self, seed: int = 0) -> Floats:
        """Randomised quantile residuals, which are standard Normal if the model is right."""
        if np.isnan(self._observed).all():
            raise ValueError("Residuals need the responses, and `data` has none.")
        uniforms = _generator(seed).random(len(self._observed))

        def scores(chunk: Chunk) -> Floats:
            given = self._observed[chunk.rows], uniforms[chunk.rows]
            return chunk.distributions.normal_scores(chunk.which, *given)

        return self._by_row((), scores)

    def _of_rows(self, rows: Indices) -> "Predictive":
        density = self._family.density
        family = replace(self._family, density=replace(density, section=density.section.take(rows)))
        observed = self._observed[rows]
        return replace(self, _family=family, _observed=observed, _is_known=self._is_known[rows])

    def _quantiles(self, levels: Floats) -> Floats:
        def quantiles(chunk: Chunk) -> Floats:
            own = levels[:, chunk.rows]
            pieces = np.array_split(own, -(-own.size // _DRAWS_AT_ONCE) or 1)
            return np.vstack([chunk.distributions.quantiles(chunk.which, each) for each in pieces])

        return self._by_row((len(levels),), quantiles)

    def _by_row(self, shape: tuple[int, ...], answer: Callable[[Chunk], Floats]) -> Floats:
        found = np.empty((*shape, len(self._observed)))
        with full_precision():
            for chunk in self._family.chunks():
                has_one = np.isfinite(chunk.log_totals)
                found[..., chunk.rows] = np.where(has_one, answer(chunk), np.nan)
        found[..., ~self._is_known] = np.nan
        return found

    def _refuse_if_many(self, count: int, what: str) -> None:
        rows = len(self._observed)
        remedy = "Ask for fewer at a time, or pass fewer rows as `data`."
        refuse_numbers(count * rows, f"{count:,} {what} for each of {rows:,} rows", remedy)

    def __repr__(self) -> str:
        return f"<Predictive: {len(self._observed):,} rows, on {self._family.support}>"


def _generator(seed: int, batch: int = 0) -> np.random.Generator:
    """Not `default_rng(seed)`, with which the user may have simulated these very covariates."""
    sequence = np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=(_STREAM, batch))
    return np.random.default_rng(sequence)


def predictive(fit: Fit, response: Any, data: PyTree = None, *, support: Any = None) -> Predictive:
    """Each row's distribution of a scalar response, by summing or integrating exp(−nll) over it.

    The parameters are held at their estimates, and any latent variables at their modes.

    Args:
        fit: one whose `nll` is for a single row.
        response: a position in the data's tuple, or a column's name. If several parts have it,
            `(part, response)`.
        data: other rows, of that part alone. They may leave the response out.
        support: two limits, or the possible values. By default it is the line, the half-line, the
            unit interval, the counts or the observed values, whichever `nll` is a density on.

    Raises:
        ValueError: if on none of those is the total the same for all parameters.
    """
    require_fit(fit, "predictive")
    solution = fit._solution
    with fit._working():
        problem = problem_behind(fit)
        if problem.objective.lockstep:
            raise ValueError("`predictive` runs within one process.")
        section, key, place = locate(problem.dataset, fit.data, response)
        (fitted,) = np.nonzero(section.weights)
        responses = np.sort(place.read(section.table)[fitted])
        if not np.isfinite(responses).all():
            raise ValueError(f"The response {response!r} is missing or infinite in some rows.")
        probed = ResponseDensity.of(
            problem, section.part, section.table.take(some_of(fitted)), place
        )
        trial = Trial(problem.objective, solution.x, solution.theta, probed)

        dtype = section.table.columns[place.column].dtype
        is_of_the_fit = data is None or data is fit.data
        rows, place = (section, place) if is_of_the_fit else _new_rows(fit, section, key, data)
        observed = place.read(rows.table)
        rows = _copied(rows, place, np.full(len(observed), responses[0]), dtype)
        density = ResponseDensity.of(problem, section.part, rows.table, place)
        leaves = solution.layout.shaped(solution.theta)
        advice = _IF_NEW * bool(solution.predicted.any())
        is_known = ~decided_by_gaps(density.nll, density.name, leaves, rows, advice)[:, 0]
        is_known &= rows.weights != 0
        if not is_known.any():
            raise ValueError("Every row of `data` has a missing value that `nll` uses.")
        of_floats = _of_floats(problem, density)
        (known,) = np.nonzero(is_known)
        is_possible = partial((of_floats or density).is_possible, leaves, some_of(known))
        families = [
            Family(own, each, leaves, responses)
            for each in candidates(responses, support, density.is_of_a_count, is_possible)
            if (own := density if each.is_discrete else of_floats)
        ]
        family = normalised(families, trial, known)
    require_estimates(fit, "predictive")  # only now, as a lost normaliser is why many fits fail
    return Predictive(fit, response, family, observed, is_known, is_of_the_fit)


def _new_rows(fit: Fit, fitted: Section, key: Any, data: PyTree) -> tuple[Section, Place]:
    is_by_part = isinstance(data, dict) and fitted.part in data
    data = data[fitted.part] if is_by_part else data
    data = with_a_response(data, key, len(fitted.table.structure.children()))
    rows = Section(None, as_rows(fit, data), joint=False)
    place = locate(Dataset((rows,)), data, key)[2]
    return replace(rows, part=fitted.part), place


def _copied(rows: Section, place: Place, y: Floats, dtype: np.dtype) -> Section:
    """With a valid response in every row, of the type that was fitted. A file stays where it is."""
    table = rows.table if rows.table.on_disk else rows.table.take(np.arange(rows.table.rows))
    return replace(rows, table=place.written(table, y, dtype if place.entry is None else None))


def _of_floats(problem: Problem, density: ResponseDensity) -> ResponseDensity | None:
    """None if `nll` needs its response to be an integer, as an index is."""
    section = density.section
    table = density.place.written(section.table, density.place.read(section.table), float)
    with suppress(TypeError, ValueError, IndexError):
        return ResponseDensity.of(problem, section.part, table, density.place)
    return None
