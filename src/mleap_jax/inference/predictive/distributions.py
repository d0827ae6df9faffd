"""The distributions of some rows' responses, tabulated in cells."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy

from ...common import Floats, Indices
from ...linalg.pattern import ranks_within
from .cells import DEEPEST, Cells, subdivided
from .supports import ON_A_LIMIT, Continuum, Support

_NEGLIGIBLE = 230  # below the peak, a tail that is no more than a guard such as `+ 1e-300`
_LEAST_INDEX = 1e-3  # by which a tail's index must exceed the order of a moment for that to exist
_TAIL_FALL = 40  # in the log-density, across the cell that continues a tail beyond the grid
_NODES = 6  # of Gauss's rule in each cell, for moments


class Distributions:
    """Arrays are by row, and then by cell. `log_totals` is not finite where a row has none."""

    def __init__(
        self,
        log_density: Callable[[Indices, Floats], Floats],
        count: int,
        support: Support,
        scouts: Floats,
    ) -> None:
        """`log_density` takes rows and responses. It is first looked at near the `scouts`."""
        self._support = support

        def in_coordinates(rows: Indices, coordinates: Floats) -> Floats:
            y = support.values(coordinates)
            slopes = support.log_slopes(y) if isinstance(support, Continuum) else 0
            return log_density(rows, y) + slopes

        rungs = support.grid
        grid = np.union1d(rungs, support.coordinates(scouts).clip(rungs[0], rungs[-1]))
        everyone = np.arange(count)
        heights = in_coordinates(everyone.repeat(len(grid)), np.tile(grid, count))
        heights = heights.reshape(count, -1)
        parts = [subdivided(in_coordinates, grid, heights, support.is_discrete)]
        peaks = np.full(count, -np.inf)
        np.maximum.at(peaks, parts[0][0], parts[0][1].height)

        # A tail that falls as |y|⁻¹⁻ᵏ has the index k, as does a pole that rises as |y|ᵏ⁻¹.
        self._indices = np.full((2, count), np.inf)
        for side, (outer, inner) in enumerate([rungs[:2], rungs[:-3:-1]]):
            height, before = heights[:, grid.searchsorted([outer, inner])].T
            is_felt = height > peaks - _NEGLIGIBLE
            if isinstance(support, Continuum):
                index = (before - height) / abs(outer - inner)
                (rows,) = np.nonzero(is_felt & (index > _LEAST_INDEX))
                parts.append((rows, _tails(outer, side, height[rows], index[rows])))
                if support.masses[side]:
                    mass = log_density(everyone, np.full(count, support.limits[side]))
                    parts.append((everyone, _masses(side, mass)))
            elif support.is_open[side]:
                index = (before - height) / np.log(outer / inner) - 1
            else:
                continue
            self._indices[side, is_felt] = index[is_felt]

        self._cells = _by_row(parts, count)
        masses = self._cells.log_masses(support.is_discrete)
        totals = scipy.special.logsumexp(masses, axis=1)
        self._log_shares = masses - totals[:, None]
        self._cells.height[...] -= totals[:, None]
        self.log_totals = np.where((self._indices > _LEAST_INDEX).all(axis=0), totals, np.inf)

    def moments(self) -> tuple[Floats, Floats]:
        """The mean and the standard deviation, which heavy tails make infinite or NaN."""
        cells = self._cells
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        # Integers are spread as the continuum is, but for 1/12 in the variance.
        step = float(self._support.is_discrete)
        reach = np.sqrt(cells.width**2 - step)
        offsets = (cells.width - step + reach * nodes[:, None, None]) / 2
        y = self._support.values(cells.start + offsets)
        within = np.log(weights)[:, None, None] + cells.at(offsets / cells.width)
        shares = np.nan_to_num(scipy.special.softmax(within, axis=0)) * np.exp(self._log_shares)
        y = np.where(shares > 0, y, 0)
        mean = (shares * y).sum(axis=(0, 2))
        std = np.sqrt((shares * (y - mean[:, None]) ** 2).sum(axis=(0, 2)))
        indices = np.where(np.array(self._support.is_open)[:, None], self._indices, np.inf)
        below, above = np.where(indices < 1 + _LEAST_INDEX, np.inf, 0)
        mean += above - below
        std[(indices < 2 + _LEAST_INDEX).any(axis=0)] = np.inf
        return mean, np.where(np.isnan(mean), np.nan, std)

    def quantiles(self, rows: Indices, levels: Floats) -> Floats:
        """`levels` has a last axis of these `rows`."""
        width = self._cells.start.shape[1]
        cumulative = self._cumulative
        places = cumulative.searchsorted(levels + 2 * rows) - width * rows
        index = rows, places.clip(*self._extent[:, rows])
        reached = cumulative.reshape(-1, width)[index] - 2 * rows
        fraction = 1 - (reached - levels) / np.exp(self._log_shares[index])
        cells = self._cells.take(index)
        offsets = cells.width * cells.shares_holding(np.nan_to_num(fraction).clip(0, 1))
        if self._support.is_discrete:
            offsets = np.maximum(np.ceil(offsets) - 1, 0)
        return self._support.values(cells.start + offsets)

    @cached_property
    def _cumulative(self) -> Floats:
        """Of all rows end to end, each 2 above the last, so that one search serves them all."""
        shares = np.nan_to_num(np.exp(self._log_shares))
        return (shares.cumsum(axis=1) + 2 * np.arange(len(shares))[:, None]).ravel()

    @cached_property
    def _extent(self) -> Indices:
        """The first and last cell of each row that have any probability."""
        has_some = np.exp(self._log_shares) > 0
        last = has_some.shape[1] - 1 - has_some[:, ::-1].argmax(axis=1)
        return np.array([has_some.argmax(axis=1), last])

    def normal_scores(self, rows: Indices, y: Floats, uniforms: Floats) -> Floats:
        """Dunn and Smyth's (1996) residuals, each from its nearer tail so that none rounds."""
        lower, upper = (self._log_tails(rows, each) for each in self._support.span(y))
        below, above = np.logaddexp(np.log1p(-uniforms) + lower, np.log(uniforms) + upper)
        score = scipy.special.ndtri_exp(np.minimum(below, above).clip(-DEEPEST, 0))
        return np.where(np.isnan(y), np.nan, np.where(below < above, score, -score))

    def _log_tails(self, rows: Indices, coordinates: Floats) -> Floats:
        """The log-probabilities below and above."""
        shares = np.pad(self._log_shares, [(0, 0), (1, 1)], constant_values=-np.inf)
        before = np.logaddexp.accumulate(shares, axis=1)[:, :-2]
        after = np.logaddexp.accumulate(shares[:, ::-1], axis=1)[:, -3::-1]
        places = (self._cells.start[rows] <= coordinates[:, None]).sum(axis=1) - 1
        index = rows, places.clip(0)
        cells = self._cells.take(index)
        share = ((coordinates - cells.start) / cells.width).clip(0, 1)
        parts = cells.between(0.0, share), cells.between(share, 1.0)
        own = [part.log_masses(self._support.is_discrete) for part in parts]
        return np.logaddexp([before[index], after[index]], own)


def _tails(end: float, side: int, heights: Floats, indices: Floats) -> Cells:
    """Straight continuations beyond one `end` of the grid."""
    width = _TAIL_FALL / indices
    fall = np.full(len(width), float(_TAIL_FALL))
    if side:
        return Cells(np.full(len(width), end), width, heights, -fall, 0 * fall)
    return Cells(end - width, width, heights - fall, fall, 0 * fall)


def _masses(side: int, log_masses: Floats) -> Cells:
    ones = np.ones(len(log_masses))
    start = ON_A_LIMIT if side else -ON_A_LIMIT - 1
    return Cells(start * ones, ones, log_masses, 0 * ones, 0 * ones)


def _by_row(parts: list[tuple[Indices, Cells]], count: int) -> Cells:
    """In order, and padded with cells that hold nothing."""
    rows = np.concatenate([each for each, _ in parts])
    cells = Cells(*map(np.concatenate, zip(*(each for _, each in parts))))
    order = np.lexsort([cells.start, rows])
    places = ranks_within(rows[order])
    empty = np.finfo(float).max, 1.0, -np.inf, 0.0, 0.0
    padded = Cells(*(np.full((count, places.max(initial=0) + 1), each) for each in empty))
    for target, values in zip(padded, cells):
        target[rows[order], places] = values[order]
    return padded
