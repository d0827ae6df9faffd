"""Where a quadrature rule puts its nodes, in conditional standard deviations from the mode."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats
from ..plan import MOST_WEIGHTS

# A stretched rule is z = a sinh(t / a) at equal steps in t, with this a. The step, times the root
# of the number of nodes, is such that the errors from it and from the tails fall together.
_STRETCH, _STEP = 2.5, 2.85
# For an average: nodes in each dimension, the most in all, and powers of two of Sobol's points.
_COUNTS, _MOST_POINTS, _POWERS = (9, 15, 25, 45, 81, 243, 729), 100_000, (10, 12, 14, 16)
_ORDER = 16  # of Clenshaw and Curtis's rule on a panel; every other node gives a cruder one
_FIRST_PANELS, MOST_PANELS = 8, 64
PANEL_NODES = _ORDER + 1
_TOLERANCE = 1e-8  # of the cruder rule; the finer one is then at rounding level, and so smooth
_HALF_WAY = 2  # the line is z = this × s / (1 − s²), for s between −1 and 1


class Nodes(NamedTuple):
    """∫ exp(−f) dz is (2π)^(width/2) Σ exp(`log_weights` − f). The first z is the mode."""

    points: Floats  # by (node, block, place), where one block may stand for all
    log_weights: Floats  # by (node, block)


@cache
def product_rule(count: int, width: int, is_stretched: bool) -> Nodes:
    """Gauss and Hermite's, or the trapezoid rule with stretched tails, in each dimension.

    The second converges geometrically on skewed integrands too: Trefethen and Weideman (2014).
    """
    if is_stretched:
        t = (np.arange(count) - count // 2) * _STEP / np.sqrt(count)
        points = _STRETCH * np.sinh(t / _STRETCH)
        log_weights = np.log(np.cosh(t / _STRETCH)) - points**2 / 2
    else:
        points, weights = np.polynomial.hermite_e.hermegauss(count)
        log_weights = np.log(weights)
    log_weights -= np.logaddexp.reduce(log_weights)
    log_weights += points**2 / 2
    index = np.indices((count,) * width).reshape(width, -1).T
    grid = points[index]
    logs = log_weights[index].sum(axis=1)
    is_mode = ~grid.any(axis=1)
    first = logs[is_mode].max(initial=-np.inf)
    grid = np.vstack([np.zeros(width), grid[~is_mode]])
    return Nodes(grid[:, None], np.append(first, logs[~is_mode])[:, None])


def ever_finer(width: int) -> Iterator[Nodes]:
    """Product rules while three of them can be had, and Sobol's points in more dimensions."""
    counts = [count for count in _COUNTS if count**width <= _MOST_POINTS]
    if len(counts) > 2:
        yield from (product_rule(count, width, True) for count in counts)
        return
    for power in _POWERS:
        if 2**power * width <= MOST_WEIGHTS // 2:
            sobol = scipy.stats.qmc.Sobol(width, bits=52, seed=power)
            half = scipy.special.ndtri(sobol.random_base2(power - 1))
            points = np.vstack([np.zeros(width), half, -half])
            log_weights = (points**2).sum(axis=1) / 2
            log_weights[0] = -np.inf
            yield Nodes(points[:, None], log_weights[:, None])


def subdivided(rises: Callable[[Floats], Floats], blocks: int) -> tuple[Nodes, Floats]:
    """For blocks of one number: each halves its worst panel until its integral is exact.

    `rises` gives f at some points, less f at the mode. Those at the nodes are returned too.
    """

    def panels(starts: Floats, widths: Floats) -> Floats:
        """By (quantity, panel, node, block): s, z, the rise, and dz/ds times the panel's width."""
        s = starts[:, None] + widths[:, None] * _panel(_ORDER)[0][:, None]
        is_inside = np.abs(s) < 1
        gaps = np.where(is_inside, 1 - s**2, np.inf)
        z = _HALF_WAY * s / gaps
        lengths = _HALF_WAY * (1 + s**2) / gaps**2 * widths[:, None]
        return np.stack([s, z, rises(z.reshape(-1, blocks, 1)).reshape(s.shape), lengths])

    starts = np.tile(np.linspace(-1, 1, _FIRST_PANELS, endpoint=False)[:, None], blocks)
    found = panels(starts, np.full(starts.shape, 2 / _FIRST_PANELS))
    fine = _panel(_ORDER)[1]
    excess = fine.copy()
    excess[::2] -= _panel(_ORDER // 2)[1]
    each = np.arange(blocks)
    while True:
        s, z, rise, lengths = found
        heights = np.exp(rise.min(axis=(0, 1)) - rise) * lengths
        errors = np.abs(excess @ heights) / (fine @ heights).sum(axis=0)
        if len(s) == MOST_PANELS or not (errors > _TOLERANCE).any():
            break
        worst = errors.argmax(axis=0)
        start = s[worst, 0, each]
        half = (s[worst, -1, each] - start) / 2
        halves = panels(np.array([start, start + half]), np.array([half, half]))
        found[:, worst, :, each] = np.moveaxis(halves[:, 0], -1, 0)
        found = np.concatenate([found, halves[:, 1:]], axis=1)

    def after(mode: float, by_panel: Floats) -> Floats:
        return np.vstack([np.full(blocks, mode), by_panel.reshape(-1, blocks)])

    log_weights = np.log(fine[:, None] * lengths / np.sqrt(2 * np.pi))
    return Nodes(after(0, z)[..., None], after(-np.inf, log_weights)), after(0, rise)


@cache
def _panel(order: int) -> tuple[Floats, Floats]:
    """Clenshaw and Curtis's rule on [0, 1]. It includes the ends, so no cliff hides beside one."""
    points = -np.cos(np.pi * np.arange(order + 1) / order)
    legendre = np.polynomial.legendre.legvander(points, order)
    return (points + 1) / 2, np.linalg.solve(legendre.T, np.eye(order + 1)[0])
