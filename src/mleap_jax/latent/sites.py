"""A row's `nll` as a function of θ, and of a variable at each place where the row reads u."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ..common import Array, Indices
from ..execution.blocks import Block
from ..linalg.pattern import NONE
from ..linalg.readers import Pick, Product, Reader
from ..structure.reads import FEW, Kind, Matrices, Read, Reads
from ..tracing.jaxprs import aval, dependants
from ..tracing.traced import Traced
from .summand import Leaves
from .variables import Theta, Variables


class Operand(NamedTuple):
    """Some rows, with what has been computed from them once and for all."""

    block: Block
    constants: Sequence[Array]
    matrices: Matrices


@dataclass(frozen=True, eq=False)
class Sites:
    """A traced `nll`, with u at zero and z added to each read."""

    reads: Reads
    variables: Variables
    positions: Sequence[Indices]  # in u, of the numbers in each read's source
    constants: tuple[Var, ...]  # a row's log-factorials, which would cost more than all the rest

    @classmethod
    def of(cls, nll: Traced, variables: Variables) -> "Sites | None":
        """None unless the rows read a little of u, and read it as it is."""
        reads = Reads(nll, variables.latent)
        is_sparse = any(read.kind is Kind.SPARSE for read in reads.each)
        if is_sparse or not (0 < reads.size <= FEW and reads.are_rearrangements):
            return None
        positions = reads.positions(variables.positions())
        if positions is None:
            return None
        of_params = dependants(reads.jaxpr, reads.jaxpr.invars[: nll.parameters])
        gammas = (eqn.outvars[0] for eqn in reads.rest if eqn.primitive.name == "lgamma")
        constants = (v for v in gammas if v not in of_params and not aval(v).shape)
        return cls(reads, variables, positions, tuple(constants))

    @property
    def size(self) -> int:
        return self.reads.size

    def __call__(
        self, operand: Operand, theta: Theta, z: jax.Array, scales: Leaves | None
    ) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of the rows. `z` has a column for each."""
        reads = self.reads
        zeros = [lax.full(self.variables.layout.shapes[k], 0.0) for k in self.variables.latent]
        leaves = self.variables.leaves(theta, zeros)

        def term(z: jax.Array, row: Sequence[Array], constants: Sequence[Array]) -> jax.Array:
            args = [*leaves, *row]
            # What reads u alone is zero, so its features, such as a spline's, are not computed.
            found = zip(self.positions, reads.results(args), reads.shaped(z))
            results = [lax.add(rest, own) if NONE in at else own for at, rest, own in found]
            return reads.term(results, args, operand.matrices, dict(zip(self.constants, constants)))

        terms = jax.vmap(term, (1, 0, 0))(z, operand.block.columns, operand.constants)
        return operand.block.weighted_sum(terms if scales is None else terms * scales[0])

    def readings(
        self, block: Block, matrices: Matrices
    ) -> tuple[list[jax.Array | None], list[jax.Array]]:
        """Each row's places in a pick's source or features in a product; and its `constants`."""
        leaves = [jnp.zeros(shape) for shape in self.variables.layout.shapes]

        def of_read(read: Read, args: Sequence[Array]) -> jax.Array | None:
            if read.kind is Kind.PICK:
                return self.reads.picked(read, args)
            return self.reads.values(read.operands, args)[0] if read.operands else None

        def of_row(*row: Array) -> tuple[list[jax.Array | None], list[jax.Array]]:
            args = [*leaves, *row]
            constants = self.reads.values(self.constants, args, matrices)
            return [of_read(read, args) for read in self.reads.each], constants

        return jax.vmap(of_row)(*block.columns)

    def readers(self, readings: Sequence[Sequence[np.ndarray]], rows: int) -> Iterator[Reader]:
        """One for each variable, from the `readings` of each block of the rows."""
        for read, positions, found in zip(self.reads.each, self.positions, zip(*readings)):
            if read.kind is Kind.WHOLE:
                yield from (Pick(np.broadcast_to(entry, rows)) for entry in positions.ravel())
                continue
            by_row = np.ascontiguousarray(np.concatenate(found).T)
            if read.kind is Kind.PICK:
                yield from map(Pick, np.append(positions, NONE)[by_row])
            else:
                entries = np.moveaxis(positions, read.axis, -1).reshape(read.size, -1)
                yield from (Product(each, np.asarray(by_row, float)) for each in entries)
