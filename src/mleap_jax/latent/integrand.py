"""f(θ, u) = Σ wᵢ·nll − log_density on one set of rows, with the structure of its Hessian in u."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..common import Floats, Indices, TooLargeError
from ..execution.processes import Team
from ..linalg.factor import Factor
from ..linalg.ordering import order
from ..linalg.pattern import Pattern, TooDenseError, clique_links, members, spared
from ..objective.terms import DataTerm
from ..plan import QUADRATURE_LIMIT
from ..tracing.sparse import reading
from .program import LatentProgram
from .rows import ByRow
from .summand import Expansion, Slopes, Summand
from .variables import Theta
from .whole import Whole

T = TypeVar("T", Expansion, Slopes)


class Integrand:
    """Its methods are a `Summand`'s, for the sum, and with no spare entry in u or its gradient."""

    def __init__(self, program: LatentProgram, data: Sequence[DataTerm], team: Team) -> None:
        self.variables = program.variables
        self.size = program.variables.size
        with _explaining_density():
            self.density = Whole(program.density, self.variables, program.kernels, team, -1.0)
            self.likelihoods = [_likelihood(program, term) for term in data]
            self._summands: tuple[Summand, ...] = *self.likelihoods, self.density
            self.pattern = Pattern(self.size, [key for s in self._summands for key in s.links()])
            if program.nodes > 1:
                self.pattern = Pattern(self.size, [clique_links(self.members, self.size)])
            self._ordering = order(self.pattern, self.variables.kinds)
        for each in self._summands:
            each.place(self.pattern)

    @cached_property
    def members(self) -> Indices:
        """The entries of each block as a row, for quadrature."""
        width = np.bincount(self.pattern.blocks).max()
        if width > QUADRATURE_LIMIT:
            raise ValueError(
                f"`nodes` above 1 needs independent blocks of at most {QUADRATURE_LIMIT} latent "
                f"numbers, but here {width:,} depend on each other, as they do with crossed or "
                "nested effects, in a series and under REML. Use nodes=1, which is Laplace's "
                "approximation."
            )
        return members(self.pattern.blocks)

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        total = _total(each.expand(theta, spared(u)) for each in self._summands)
        total.hessian[-1] = 0
        return total._replace(gradient=total.gradient[:-1])

    def factor(self, hessian: Floats) -> Factor:
        return Factor(self._ordering, hessian)

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        return _slopes(each.pull(theta, spared(u), inverse, share) for each in self._summands)

    def hvp(self, theta: Theta, u: Floats, d_theta: Floats, d_u: Floats) -> Slopes:
        given = theta, spared(u), self.variables.moving_leaves(d_theta), spared(d_u)
        return _slopes(each.hvp(*given) for each in self._summands)

    def by_block(self, theta: Theta, stack: Floats) -> Floats:
        """f's terms for each u in a stack, by block; and last, those that read no entry."""
        parts = sum(each.parts(theta, spared(stack)) for each in self._summands)
        return self.block_sums(np.asarray(parts))

    def weighted(self, theta: Theta, stack: Floats, weights: Floats) -> Slopes:
        """The gradient of the sum of those times these `weights`."""
        given = theta, spared(stack), weights[:, self.owners]
        return _slopes(each.weighted(*given) for each in self._summands)

    def block_sums(self, by_entry: Floats) -> Floats:
        """Of each row, with the spare place kept."""
        return np.array([np.bincount(self.owners, row) for row in by_entry])

    @cached_property
    def owners(self) -> Indices:
        """The block of each entry. The spare one has the last to itself."""
        return np.append(self.pattern.blocks, self.pattern.blocks.max() + 1)


@contextmanager
def _explaining_density() -> Iterator[None]:
    try:
        yield
    except TooDenseError as error:
        raise TooLargeError(
            f"The latent variables are too entangled: {error}. Independent groups, nested factors, "
            "series and lattices may be of any size, and so may the largest of several crossed "
            "factors. Merge levels or use fewer basis functions; index with `u[code]`, not by a "
            "product with a dense matrix; and write a series in terms of its states, not as a sum "
            "of steps."
        ) from None


def _total(answers: Iterable[T]) -> T:
    first, *others = answers
    return type(first)(*(sum(rest, start) for start, *rest in zip(first, *others)))


def _slopes(answers: Iterable[Slopes]) -> Slopes:
    total = _total(answers)
    return total._replace(u=total.u[..., :-1])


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
