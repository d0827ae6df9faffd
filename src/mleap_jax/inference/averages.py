"""A function of each row, averaged over the latent density, with its standard error.

A row reads a few latent entries, and is averaged by quadrature in those alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
import scipy

from ..common import Floats, Indices, TooLargeError
from ..data import Table
from ..execution.blocks import Block
from ..fitting.precision import Precision, precision_of
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..latent.batches import Batch, batches, together
from ..latent.marginal import Marginal
from ..latent.modes import Mode
from ..latent.nodes import Nodes, ever_finer
from ..latent.population import Population
from ..latent.variables import Theta
from ..linalg.pattern import NONE, spared
from ..plan import MOST_WEIGHTS, Engine
from ..structure.reads import Matrices
from ..structure.walk import unlike_any_axis
from ..tracing.traced import Traced
from .derived import FLOAT, Derived
from .levels import with_any_level
from .sparse_gradients import along, entries_read, on_rows

_NUMBERS_AT_ONCE = 2**20
_LONGEST_STACK = 64
_STEP = 1e-3  # standard errors, in a central difference
_JITTER = 1e-12  # an equality may leave a matrix of correlations singular
_RANK = 1e-10  # a singular value of the root of such a matrix, below which it is zero
_NEGLIGIBLE = 1e-60  # a node's weight: `fn` may overflow beyond it
# The change from one rule to the next, in standard deviations of `fn`: what is sought, and what
# will do if the finest rules give no better.
_SETTLED, _TOLERATED = 1e-5, 5e-3
_ROUNDING = 1e-12  # of `fn`


@dataclass(eq=False)
class _Density:
    """The population at one value of the parameters."""

    population: Population
    theta: Theta
    mode: Mode

    @cached_property
    def _precision(self) -> Precision:
        population = self.population
        given = self.mode.here.hessian, population.variables.kinds, np.ones(population.size, bool)
        return precision_of(population.pattern, *given, self.mode.factor)

    def roots(self, read: Indices) -> Floats:
        """The Cholesky factor of the covariance of each set of entries."""
        population = self.population
        size = population.size
        precision = self._precision
        deviations = spared(np.sqrt(precision.variances.clip(0)))[read]
        is_linked = together(population, read) & (deviations[:, None] * deviations[..., None] > 0)
        number, a, b = np.nonzero(np.tril(is_linked, -1))
        correlations = np.tile((1 + _JITTER) * np.eye(read.shape[1]), (len(read), 1, 1))
        if len(number):
            places = np.tile(number, 2), np.append(a, b)
            sums = 1 / deviations[places], (np.tile(np.arange(len(a)), 2), read[places])
            found = precision.variances_of(scipy.sparse.csr_array(sums, (len(a), size)))
            correlations[number, a, b] = correlations[number, b, a] = found / 2 - 1
        return deviations[..., None] * np.linalg.cholesky(correlations)


class _Rows(NamedTuple):
    batch: Batch
    block: Block
    matrices: Matrices


class _Moments(NamedTuple):
    mean: Floats
    deviation: Floats
    slopes: Floats  # along some seeds


class Averages:
    """It lets `derived` take unseen codes."""

    def __init__(self, fit: Fit, derived: Derived) -> None:
        solution = self._solution = fit._solution
        layout = solution.layout
        if not layout.latent.any():
            raise ValueError("`marginal=True` averages over latent variables, and there are none.")
        objective = problem_behind(fit).objective
        assert isinstance(objective, Marginal)
        self._derived = derived
        population, entries = Population.at(objective, solution.x, solution.theta)
        self._population = population
        self._entries = entries
        self._in_density = objective.program.in_density
        self._density = _Density(population, population.theta, population.centre)
        self._averaged = np.full(len(entries), NONE)  # by entry, its place in u
        self._averaged[layout.latent] = np.where(population.held, NONE, np.arange(population.size))
        self._direct = np.flatnonzero((self._averaged == NONE) & ~layout.fixed & ~solution.zeros)
        exchangeable = [layout.leaves[k] for k in population.exchangeable()]
        derived.traced = with_any_level(derived.traced, exchangeable)

    def by_row(self, table: Table) -> tuple[Floats, Floats]:
        derived = self._derived
        if len(self._entries) * len(self._direct) > MOST_WEIGHTS:
            raise TooLargeError(
                f"`marginal=True` takes slopes in {len(self._direct):,} parameters and flat latent "
                "variables, which would not fit in memory. Give the long leaf a proper density."
            )
        a_row = (derived.cost.width + table.nonzeros) * (len(self._direct) + 1)
        step = min(max(_NUMBERS_AT_ONCE // a_row, 1), table.rows)
        step = unlike_any_axis(step, derived.traced.jaxpr)
        value, stderr = np.empty((2, table.rows, derived.size))
        for start in range(0, table.rows if derived.size else 0, step):
            count = min(step, table.rows - start)
            columns = table.read(slice(start, start + count), step, FLOAT)[0]
            block = Block(tuple(map(np.asarray, columns)), np.ones(step))
            read = entries_read(derived, self._averaged, self._entries, block, table.compressed)
            for batch in batches(self._population, read.reshape(step, -1)[:count]):
                own = jax.tree.map(partial(np.take, indices=batch.rows, axis=0), block)
                found = self._with_errors(_Rows(batch, own, table.compressed))
                value[start + batch.rows], stderr[start + batch.rows] = found
        return value, np.where(np.isnan(value), np.nan, stderr)

    def _with_errors(self, rows: _Rows) -> tuple[Floats, Floats]:
        size = len(self._entries)
        nodes = self._fine_enough(rows)
        seeds = (np.arange(size)[:, None] == self._direct) * 1.0
        found = self._moments(rows, nodes, self._density, seeds)
        gradients = found.slopes.reshape(found.mean.size, -1)
        pairs, dual = self._nearby
        for (ahead, behind), weights in zip(pairs, dual):
            change = self._moments(rows, nodes, ahead).mean
            change -= self._moments(rows, nodes, behind).mean
            gradients = gradients + change.reshape(-1, 1) / (2 * _STEP) * weights
        in_full = scipy.sparse.csr_array(gradients) @ scipy.sparse.csr_array(seeds.T)
        return found.mean, self._solution.covariance.stderr_of(in_full).reshape(found.mean.shape)

    @cached_property
    def _nearby(self) -> tuple[list[Sequence[_Density]], Floats]:
        """The density a step either way along some directions, and what turns slopes along those
        into a gradient. They stay within the constraints, and leave a variance at zero there.
        """
        population = self._population
        covariance = self._solution.covariance.factored
        latent = self._solution.layout.latent
        root = covariance.root * (self._in_density & ~latent)[:, None]
        scales = np.linalg.norm(root, axis=1)
        moving = np.flatnonzero(scales)
        axes, lengths, _ = np.linalg.svd(root[moving] / scales[moving, None], full_matrices=False)
        axes = (axes * lengths)[:, lengths > _RANK]
        directions, dual = np.zeros((2, axes.shape[1], len(latent)))
        directions[:, moving] = axes.T * scales[moving]
        dual[:, moving] = np.linalg.pinv(axes) / scales[moving]
        is_centre = population.held & np.isin(
            population.groups, population.groups[~population.held]
        )
        centres = np.flatnonzero(latent)[is_centre]
        units = (centres[:, None] == np.arange(len(latent))) * 1.0
        steps = np.nan_to_num(covariance.stderr(centres), nan=1)[:, None]
        pairs = [
            [self._at(self._entries + sign * _STEP * direction) for sign in (1, -1)]
            for direction in np.vstack([directions, units * steps])
        ]
        return list(pairs), np.vstack([dual, units / steps])[:, self._direct]

    def _at(self, entries: Floats) -> _Density:
        population = self._population
        theta = population.variables.theta_of(entries)
        u = np.where(population.held, entries[self._solution.layout.latent], self._density.mode.u)
        return _Density(population, theta, population.mode(theta, u))

    def _fine_enough(self, rows: _Rows) -> Nodes:
        before = None
        changes = []
        for nodes in ever_finer(rows.batch.read.shape[1]):
            mean, deviation, _ = self._moments(rows, nodes, self._density)
            if before is not None:
                gaps = (np.abs(mean - before) - _ROUNDING * np.abs(mean)) / deviation
                changes.append(np.where(gaps > 0, gaps, np.where(np.isinf(mean), np.inf, 0)).max())
                if changes[-1] < _SETTLED:
                    return nodes
            before = mean
        if max(changes[-2:]) > _TOLERATED:
            raise ValueError(
                "The average of `fn` over the latent density does not settle as its nodes are "
                "refined. `fn` must be continuous in the latent variables, and have a mean."
            )
        return nodes

    def _moments(
        self, rows: _Rows, nodes: Nodes, density: _Density, seeds: Floats | None = None
    ) -> _Moments:
        (_, read, of_row), block, matrices = rows
        derived = self._derived
        seeds = np.empty((len(self._entries), 0)) if seeds is None else seeds
        roots = density.roots(read)
        is_skewed = np.append(self._population.is_skewed, False)[read]
        numbers = len(self._entries) + block.rows * derived.cost.width * (seeds.shape[1] + 1)
        step = int(np.clip(_NUMBERS_AT_ONCE // numbers, 1, _LONGEST_STACK))
        if_normal = nodes.log_weights[:, 0] - (nodes.points[:, 0] ** 2).sum(axis=1) / 2
        kept = np.flatnonzero((if_normal > np.log(_NEGLIGIBLE)) | is_skewed.any())
        sums = [np.zeros(())] * 4
        for start in range(0, len(kept), step):
            some = kept.take(start + np.arange(step), mode="clip")
            z = nodes.points[some, 0]
            moves = np.zeros((step, self._population.size + 1))
            moves[:, read] = np.einsum("sab,kb->ksa", roots, z)
            stack = density.mode.u + moves[:, :-1]
            rises = z[:, None] ** 2 / 2
            if is_skewed.any():
                own = spared(self._population.rises(density.theta, density.mode, stack))[:, read]
                rises = np.where(is_skewed, own, rises)
            weights = np.exp(nodes.log_weights[some] - rises.sum(axis=2))
            weights[len(kept) - start :] = 0
            weights = np.broadcast_to(weights, (step, len(read)))[:, of_row, None]
            thetas = np.where(
                self._averaged == NONE, self._solution.theta, stack[:, self._averaged]
            )
            values, slopes = derived.run(Engine.HOST, _at_nodes, seeds, thetas, block, matrices)
            if not start:
                centre = values[0]  # so that a large mean leaves the variance its digits
            offsets = np.where(weights > _NEGLIGIBLE, values - centre, 0)
            slopes = np.where(weights[..., None] > _NEGLIGIBLE, slopes, 0)
            terms = weights, weights * offsets, weights * offsets**2, weights[..., None] * slopes
            sums = [each.sum(axis=0) + total for each, total in zip(terms, sums)]
        total, first, second, slopes = sums
        deviation = np.sqrt((second / total - (first / total) ** 2).clip(0))
        return _Moments(centre + first / total, deviation, slopes / total[..., None])


def _at_nodes(
    fn: Traced, seeds: jax.Array, thetas: jax.Array, block: Block, matrices: Matrices
) -> tuple[jax.Array, jax.Array]:
    if seeds.shape[1]:
        return jax.vmap(lambda theta: along(fn, seeds, theta, block, matrices))(thetas)
    values = jax.vmap(partial(on_rows, fn, block=block, matrices=matrices))(thetas)
    return values, values[..., None][..., :0]
