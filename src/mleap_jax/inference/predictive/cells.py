"""Stretches of a coordinate on which a log-density is a parabola, and the search for them.

Working in logarithms lets a narrow peak show from afar, and keeps the far tails accurate.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from ...common import Floats, Indices, Mask

LogDensity = Callable[[Indices, Floats], Floats]  # of some rows in order, and a coordinate for each

DEEPEST = 5000.0  # below a row's peak, which for a Normal is 100 standard deviations out
# At the peak: the bulge that a cell may have, and by how much that may differ from a quarter of its
# parent's, which it equals in a parabola. Totals are then good to 3e-5.
_STRAIGHT, _PARABOLIC = 4e-3, 4e-4
_FAR = 10  # a depth beyond which a cell needs less and less relative accuracy
_FEW = 4  # integers in a cell, which are taken one by one so that small counts are exact
_RESOLUTION = 1e-13  # of a coordinate, to which a jump or an edge is found
_MOST_CELLS = 4096  # for each row, beyond which only noise is being followed
_LEVEL = 1e-3  # a rise whose effect on the mean bulge is below rounding error


class Cells(NamedTuple):
    """A share u of the way across, the log-density is height + rise·u + 4·bulge·u(1 − u)."""

    start: Floats
    width: Floats
    height: Floats
    rise: Floats
    bulge: Floats

    def take(self, index: Indices | Mask | tuple[Indices, Indices]) -> "Cells":
        return Cells(*(each[index] for each in self))

    def at(self, share: Floats | float) -> Floats:
        return self.height + share * (self.rise + 4 * self.bulge * (1 - share))

    def between(self, first: Floats | float, last: Floats | float) -> "Cells":
        """The part of each between two shares."""
        height = self.at(first)
        rise = (last - first) * (self.rise + 4 * self.bulge * (1 - first - last))
        width = self.width * (last - first)
        bulge = self.bulge * (last - first) ** 2
        return Cells(self.start + first * self.width, width, height, rise, bulge)

    def log_masses(self, is_discrete: bool) -> Floats:
        """Integrals, or sums over the integers, to first order in the bulge."""
        rise = np.maximum(np.abs(self.rise), _LEVEL)
        masses = self.height + np.log(self.width) + _log_mean_exp(self.rise)
        step = np.maximum(self.width, 1)
        end = rise / step / np.tanh(rise / step / 2) if is_discrete else 2
        masses += 4 * self.bulge * (rise / np.tanh(rise / 2) - end) / rise**2
        return masses - _log_mean_exp(self.rise / step) if is_discrete else masses

    def shares_holding(self, fraction: Floats) -> Floats:
        """How far across each cell that `fraction` of its integral is reached."""
        is_rising = self.rise > 0
        fall = np.minimum(-np.abs(self.rise), -np.finfo(float).eps)
        from_the_top = np.where(is_rising, 1 - fraction, fraction)
        share = (np.log1p(from_the_top * np.expm1(fall)) / fall).clip(0, 1)
        share = np.where(is_rising, 1 - share, share)
        # One step of Newton's method allows for the bulge.
        whole = self.log_masses(False)
        excess = np.exp(self.between(0.0, share).log_masses(False) - whole) - fraction
        slope = self.width * np.exp(self.at(share) - whole)
        return (share - np.nan_to_num(excess / slope, posinf=0, neginf=0)).clip(0, 1)


def _log_mean_exp(rise: Floats) -> Floats:
    """That of rise·u, for u from 0 to 1."""
    return np.maximum(rise, 0) + np.log(scipy.special.exprel(-np.abs(rise)))


class _Open(NamedTuple):
    """Cells whose middles have yet to be looked at."""

    row: Indices
    start: Floats
    end: Floats
    first: Floats  # the log-density at the start
    last: Floats
    is_climbed: Mask  # the start is higher than the point before it
    is_descended: Mask  # the end is higher than the point after it
    parent: Floats  # its bulge


def subdivided(
    log_density: LogDensity, grid: Floats, heights: Floats, is_discrete: bool
) -> tuple[Indices, Cells]:
    """The cells that matter and their rows, from each row's `heights` on a common `grid`."""
    count = len(heights)
    peaks = heights.max(axis=1)
    padded = np.pad(heights, [(0, 0), (1, 1)], constant_values=-np.inf)
    pending = _Open(
        row=np.arange(count).repeat(len(grid) - 1),
        start=np.tile(grid[:-1], count),
        end=np.tile(grid[1:], count),
        first=heights[:, :-1].ravel(),
        last=heights[:, 1:].ravel(),
        is_climbed=(heights[:, :-1] > padded[:, :-3]).ravel(),
        is_descended=(heights[:, 1:] > padded[:, 3:]).ravel(),
        parent=np.full(count * (len(grid) - 1), np.inf),
    )
    rows, found = [], []
    while len(pending.row):
        row, start, end, first, last, is_climbed, is_descended, parent = pending
        width = end - start
        half = width // 2 if is_discrete else width / 2
        middle = log_density(row, start + half)
        np.maximum.at(peaks, row, middle)
        is_single = half == 0
        share = half / width
        rise = np.where(is_single, 0, last - first)
        bulge = np.where(is_single, 0, (middle - first - share * rise) / (4 * share * (1 - share)))

        depth = peaks[row] - np.maximum(np.maximum(first, middle), last)
        error = np.maximum(np.abs(bulge) / _STRAIGHT, np.abs(bulge - parent / 4) / _PARABOLIC)
        is_rough = ~(error < (1 + depth) * (1 + np.minimum(depth, DEEPEST / _FAR) / _FAR))
        is_rough |= is_discrete & (width <= _FEW) & (depth < 2 * _FAR)
        has_summit = np.where(first > middle, is_climbed, middle > last)
        has_summit |= (last > middle) & is_descended
        is_split = is_rough & ((depth < DEEPEST) | has_summit)
        is_split &= half > _RESOLUTION * np.maximum(np.abs(start), 1)
        is_split &= len(row) < _MOST_CELLS * count

        is_kept = ~is_split & (depth < DEEPEST) & np.isfinite(first + bulge)
        rows.append(row[is_kept])
        found.append(Cells(start, width, first, rise, bulge).take(is_kept))
        left = _Open(row, start, start + half, first, middle, is_climbed, middle > last, bulge)
        right = _Open(row, start + half, end, middle, last, middle > first, is_descended, bulge)
        halves = (np.stack([a[is_split], b[is_split]], 1).ravel() for a, b in zip(left, right))
        pending = _Open(*halves)
    return np.concatenate(rows), Cells(*map(np.concatenate, zip(*found)))
