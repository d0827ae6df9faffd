"""f(θ, u) = Σ wᵢ·nll − log_density on one set of rows, with the structure of its Hessian in u."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask, TooLargeError
from ..execution.processes import Team
from ..linalg.colouring import vertex_colours
from ..linalg.factor import Factor
from ..linalg.ordering import order
from ..linalg.pattern import NONE, Pattern, TooDenseError, clique_links, members, spared
from ..linalg.restricted import Subspace, factored
from ..objective.generic import generic
from ..objective.terms import DataTerm
from ..plan import QUADRATURE_LIMIT
from ..tracing.sparse import reading
from .partition import Partition
from .program import LatentProgram
from .rows import ByRow
from .summand import Expansion, Grouping, Slopes, Summand, total, total_slopes
from .variables import Theta
from .whole import Whole

_GAUSSIAN, _FAR = 1e-11, 3  # the change in H, at so many conditional standard deviations


class Integrand:
    """Its methods are a `Summand`'s, for the sum, and with no spare entry in u or its gradient."""

    def __init__(self, program: LatentProgram, data: Sequence[DataTerm], team: Team) -> None:
        self.variables = program.variables
        self.size = program.variables.size
        self.equalities = program.equalities
        self.subspace: Subspace | None = None  # that of the integral, which `restrict` finds
        self._factored: tuple[Subspace | None, Floats, Factor] | None = None
        with _explaining_density():
            self.density = Whole(program.density, self.variables, program.kernels, team, -1.0)
            self.likelihoods = [_likelihood(program, term) for term in data]
            self.summands: tuple[Summand, ...] = *self.likelihoods, self.density
            self.pattern = Pattern(self.size, [key for s in self.summands for key in s.links()])
            width = np.bincount(self.pattern.blocks).max()
            if program.nodes != 1 and 2 < width <= QUADRATURE_LIMIT:
                cliques = clique_links(members(self.pattern.blocks), self.size)
                self.pattern = Pattern(self.size, [cliques])
            self.ordering = order(self.pattern, self.variables.kinds)
        for each in self.summands:
            each.place(self.pattern)

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        found = total(each.expand(theta, spared(u)) for each in self.summands)
        found.hessian[-1] = 0
        return found._replace(gradient=found.gradient[:-1])

    def factor(self, hessian: Floats) -> Factor:
        """The latest is kept, since a quadratic f has the same at every step."""
        kept = self._factored
        if not (kept and kept[0] is self.subspace and np.array_equal(kept[1], hessian)):
            factor = factored(self.ordering, hessian, self.pattern, self.subspace)
            kept = self._factored = self.subspace, hessian, factor
        return kept[2]

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        return total_slopes(each.pull(theta, spared(u), inverse, share) for each in self.summands)

    def hvp(self, theta: Theta, u: Floats, d_theta: Floats, d_u: Floats) -> Slopes:
        given = theta, spared(u), self.variables.moving_leaves(d_theta), spared(d_u)
        return total_slopes(each.hvp(*given) for each in self.summands)

    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        values, slopes = zip(*(each.descents(theta, spared(stack)) for each in self.summands))
        return np.sum(values, axis=0), total_slopes(slopes)

    def is_bent(self, theta: Theta, u: Floats, here: Expansion, factor: Factor) -> Mask:
        """Whether each entry's part of H differs elsewhere, as it does unless f is quadratic."""
        pattern = self.pattern
        roots = np.sqrt(np.abs(here.hessian[: self.size]))
        signs = (-1) ** np.arange(self.size)
        move = _FAR * signs * generic(self.size) / np.sqrt(factor.pivots)
        change = self.expand(theta, u + move).hessian - here.hessian
        differs = ~(np.abs(change[:-1]) <= _GAUSSIAN * pattern.outer(roots, roots))
        is_bent = differs[: self.size]
        is_bent[pattern.rows[differs[self.size :]]] = True
        return is_bent

    @property
    def undetermined(self) -> Floats:
        """As rows, the directions that the subspace leaves out besides the equalities."""
        normals = self.equalities.normals
        return (normals if self.subspace is None else self.subspace.normals)[len(normals) :]

    @property
    def blocks(self) -> Indices:
        """The independent block of each entry. A subspace ties them all together."""
        return self.pattern.blocks * (self.subspace is None)

    @cached_property
    def owners(self) -> Indices:
        """The same, with a last block for the spare entry."""
        return np.append(self.blocks, self.blocks.max() + 1)

    @cached_property
    def widest_block(self) -> int:
        return int(np.bincount(self.blocks).max())

    @property
    def is_linked(self) -> bool:
        """Whether the blocks are too wide for quadrature."""
        return self.widest_block > QUADRATURE_LIMIT or self.subspace is not None

    @cached_property
    def independent(self) -> Partition:
        return Partition(self.summands, Grouping(self.blocks, np.zeros(self.owners[-1], int)))

    @cached_property
    def partition(self) -> Partition:
        """That for quadrature. Where they are linked, each entry that may move alone is a block."""
        if not self.is_linked:
            return self.independent
        is_free = np.ones(self.size, bool)
        if self.subspace is not None:
            is_free &= ~self.subspace.normals.any(axis=0)
        pattern = self.pattern.without(~is_free)
        kinds = self.variables.kinds
        # Each leaf has colours of its own, so that a factor's levels share one.
        alike = kinds[pattern.rows] == kinds[pattern.columns]
        within = vertex_colours(pattern.rows[alike], pattern.columns[alike], self.size)
        colours = np.unique((kinds * self.size + within)[is_free], return_inverse=True)[1]
        blocks = np.where(is_free, np.cumsum(is_free) - 1, NONE)
        return Partition(self.summands, Grouping(blocks, colours))

    @cached_property
    def block_slots(self) -> Indices:
        """Those of each of its blocks, as a matrix."""
        entries = self.partition.grouping.members
        return self.pattern.slots(entries[:, :, None], entries[:, None, :])


@contextmanager
def _explaining_density() -> Iterator[None]:
    try:
        yield
    except TooDenseError as error:
        raise TooLargeError(
            f"The latent variables are too entangled: {error}. Independent groups, nested factors, "
            "series and lattices may be of any size, and so may the largest of several crossed "
            "factors. Merge levels or use fewer basis functions; index with `u[code]`, not by a "
            "product with a dense matrix; write a series in terms of its states, not as a sum of "
            "steps; and hold a sum at zero with `ml.equal`, not with a penalty."
        ) from None


def _likelihood(program: LatentProgram, data: DataTerm) -> Summand:
    nll = data.formula.nll
    kernels = data.formula.kernels
    rows = data.rows
    sites = program.sites[nll]
    if sites is not None:
        return ByRow(sites, data, kernels)
    given = (program.variables, kernels, rows.team, 1.0)
    block = rows.resident.ready
    matrices = data.context.matrices
    if rows.indivisible:
        return Whole(reading(nll, matrices), *given, block.columns)
    weights = np.ones(block.rows) if block.weights is None else block.weights
    traced = program.over_rows(nll, block._replace(weights=weights))
    return Whole(reading(traced, matrices), *given, (*block.columns, weights))
