"""The Jacobian of one term's atoms: sparse, from a few directions, where each reads a few."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices, TooLargeError
from ..execution.blocks import Block
from ..linalg.jacobians import Compression
from ..linalg.pattern import TooDenseError
from ..matrices import Matrix, stacked
from ..plan import MOST_SLOPES, Engine, most_jacobian_directions, wants_sparse_slopes
from ..structure import sets
from ..structure.links import Links
from .patterns import reads_by_unit
from .signed import Signed, Sites
from .terms import DataTerm, Penalty

Term = DataTerm | Penalty


def by_unit(
    term: Term, kernel: Callable[..., Any], static: tuple[Any, ...], *args: Any, directions: int = 1
) -> Iterator[Floats]:
    """One of `Signed`'s kernels, in stretches of the term's units. A penalty is one unit."""
    if isinstance(term, DataTerm):
        stretches = term.by_row(kernel, *args, directions=directions, static=static)
        return (found for _, found in stretches)
    run = partial(term.formula.kernels.run, Engine.HOST, kernel, static)
    return iter([run(term.context, block_of(term), *args)])


def block_of(penalty: Penalty) -> Block:
    return Block(penalty.numbers.columns)


class _Group(NamedTuple):
    """Some sites, with the coordinates that each of their numbers reads if those are few."""

    sites: Sites
    reads: Indices | None = None
    compression: Compression | None = None


class Slopes:
    """It is made from a signed term, and serves that term with any other signs."""

    def __init__(self, signed: Signed, term: Term, units: int) -> None:
        self._signed = signed
        self._units = units
        self._size = size = term.formula.layout.size
        everything = 0, len(signed.form.starts) - 1
        self._is_sparse = wants_sparse_slopes(units * signed.count, size)
        self._groups = [_Group(everything)]
        if self._is_sparse and signed.has_forward_mode:
            self._groups = self._split(term, everything)
        full = units * sum(self._count(g.sites) for g in self._groups if g.reads is None)
        if full * size > MOST_SLOPES:
            raise TooLargeError(
                f"{full:,} kinks or constraints each depend on most of the {size:,} parameters, "
                f"and their slopes would take {8 * full * size / 2**30:.1f} GiB. Use fewer rows, "
                "or a smooth loss such as Huber's or the squared hinge."
            )

    def _count(self, sites: Sites) -> int:
        starts = self._signed.form.starts
        return starts[sites[1]] - starts[sites[0]]

    def _split(self, term: Term, sites: Sites) -> list[_Group]:
        """One site that reads everything must not hide how little the others read."""
        try:
            return [self._compressed(term, sites)]
        except TooDenseError:
            first, stop = sites
            middle = (first + stop) // 2
        if middle == first:
            return [_Group(sites)]
        return self._split(term, (first, middle)) + self._split(term, (middle, stop))

    def _compressed(self, term: Term, sites: Sites) -> _Group:
        most = min(most_jacobian_directions(self._size), self._units * self._count(sites) - 1)
        links = Links(self._size)
        stretches = []
        kernel = Signed.arguments, self._signed, term.formula, sites
        block = None if isinstance(term, DataTerm) else block_of(term)
        for reads in reads_by_unit(term, kernel, block):
            if reads.shape[-1] > most:
                raise TooDenseError("each reads too many")
            stretches.append(reads.reshape(-1, reads.shape[-1]))
            links.add(stretches[-1])
        compression = Compression.of(links.pattern(), np.ones(self._size, bool), links.border)
        if compression.directions > self._size // 2:
            raise TooDenseError("too many are read together")
        width = max(each.shape[-1] for each in stretches)
        reads = np.concatenate([sets.widened(each, width) for each in stretches])
        return _Group(sites, reads, compression)

    def at(self, term: Term, x: Floats) -> Matrix:
        """With a row for each number of each unit."""
        parts = [self._of_group(term, x, group) for group in self._groups]
        if len(parts) == 1:
            return parts[0]
        counts = [self._count(group.sites) for group in self._groups]
        units = np.concatenate([np.arange(self._units).repeat(count) for count in counts])
        return stacked(parts)[np.argsort(units, kind="stable")]

    def _of_group(self, term: Term, x: Floats, group: _Group) -> Matrix:
        sites, reads, compression = group
        count = self._count(sites)
        static = self._signed, term.formula, sites
        if reads is None or compression is None:
            slopes = np.empty((self._units * count, len(x)))
            done = 0
            for found in by_unit(term, Signed.slopes, static, x, directions=count * len(x)):
                slopes[done : done + len(found) * count] = found.reshape(-1, len(x))
                done += len(found) * count
            return slopes
        parts = []
        width = compression.directions
        given = x, compression.seeds
        for found in by_unit(term, Signed.slopes, static, *given, directions=count * width):
            own, reads = np.split(reads, [len(found) * count])
            parts.append(compression.jacobian(own, found.reshape(-1, width)))
        return scipy.sparse.vstack(parts, "csr")
