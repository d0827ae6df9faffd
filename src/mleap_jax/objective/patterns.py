"""Walking the terms of an objective, to see which coordinates each of their numbers reads."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy

from ..common import Floats, Indices, Mask, PyTree, bucket
from ..execution.blocks import Block
from ..execution.processes import Team
from ..execution.rows import ROW_STEP
from ..linalg.jacobians import Compression
from ..linalg.pattern import NONE, Pattern, TooDenseError
from ..plan import Limits
from ..structure import sets
from ..structure.known import Known
from ..structure.links import Links
from ..structure.walk import unlike_any_axis, walked
from ..tracing.jaxprs import aval
from .formula import Context, Formula
from .likelihood import Likelihood
from .terms import DataTerm, Penalty

Kernel = tuple[Any, ...]  # a function, and its first arguments

_NUMBERS_AT_ONCE = 2**21  # in the largest array of the rows that are walked together


def links_of(term: DataTerm | Penalty, limits: Limits) -> tuple[Pattern, np.ndarray]:
    """The pattern of a term's Hessian, and a mask of its border. All processes get the same.

    Raises:
        TooDenseError: if it is beyond the `limits`.
    """
    size = term.formula.layout.size
    links = Links(size, limits.border, limits.links)
    coordinates = np.arange(size)
    if isinstance(term, Penalty):
        operand = list(map(Known.of_value, jax.tree.leaves(term.numbers)))
        _reads(term, (_loss, term.formula), term.numbers, operand, coordinates, links)
        return links.pattern(), links.border

    team = term.rows.team
    refusal = None
    try:
        for _ in _reads_by_row(term, coordinates, links):
            pass
        pattern = links.pattern()
    except TooDenseError as error:
        refusal = error
    if team.largest(refusal is not None):
        raise refusal or TooDenseError("another process has refused it")
    if not team.distributed:
        return pattern, links.border
    border = np.asarray(team.gather(links.border).any(axis=0))
    return Pattern(size, [_everyones(team, pattern.keys)]), border


def _everyones(team: Team, keys: Indices) -> Indices:
    padded = np.full(int(team.largest(len(keys))) + 1, NONE)
    padded[: len(keys)] = keys
    gathered = team.gather(padded)
    return gathered[gathered != NONE]


def row_blocks(term: DataTerm, of_coordinate: Indices) -> Indices | None:
    """The one block that each of this process's rows reads, or `NONE`; None if any reads more."""
    found = []
    for reads in _reads_by_row(term, of_coordinate):
        if reads.shape[-1] > 1:
            return None
        found.append(reads.ravel())
    return np.concatenate(found)


def sparse_scores(term: DataTerm, x: Floats, wanted: Mask) -> "scipy.sparse.csr_array":
    """The gradient of each row's `nll` in the `wanted` coordinates, of which it reads a few."""
    links = Links(len(x))
    stretches = list(_reads_by_row(term, np.where(wanted, np.arange(len(x)), NONE)))
    for each in stretches:
        links.add(each)
    compression = Compression.of(links.pattern(), wanted, links.border)
    width = max(each.shape[-1] for each in stretches)
    reads = np.concatenate([sets.widened(each, width) for each in stretches])
    by_row = term.scores(x, compression.seeds)
    return scipy.sparse.vstack([compression.jacobian(reads[k], each) for k, each in by_row], "csr")


def reads_by_unit(
    term: DataTerm | Penalty, kernel: Kernel, block: Block | None
) -> Iterator[Indices]:
    """The coordinates that each result of a kernel reads. A penalty is given its `block`."""
    coordinates = np.arange(term.formula.layout.size)
    if isinstance(term, DataTerm):
        return _reads_by_row(term, coordinates, kernel=kernel)
    assert block is not None
    return iter(
        [_reads(term, kernel, block, list(map(Known.of_value, block.columns)), coordinates)]
    )


def _reads_by_row(
    term: DataTerm, marks: Indices, links: Links | None = None, kernel: Kernel | None = None
) -> Iterator[Indices]:
    """The `marks` of the coordinates that each row's `nll` reads, in stretches of rows."""
    kernel = kernel or (_terms, term.formula)
    rows = term.rows
    if rows.indivisible:
        ((_, block),) = rows.chunks(1)
        yield _reads(term, kernel, block, list(map(Known.of_value, block.columns)), marks, links)
        return
    count = rows.table.rows
    step = max(_NUMBERS_AT_ONCE // (term.formula.cost.depth + rows.table.nonzeros), 1)
    step = min(step, bucket(count, ROW_STEP))
    step = unlike_any_axis(step, term.formula.nll.jaxpr)
    row = term.formula.nll.avals[term.formula.nll.parameters :]
    block = Block(tuple(jax.ShapeDtypeStruct((step, *c.shape), c.dtype) for c in row))  # type: ignore[misc]
    for start in range(0, count, step):
        stop = min(start + step, count)
        columns = [
            Known(partial(rows.column, k, slice(start, stop), step)) for k in range(len(row))
        ]
        yield _reads(term, kernel, block, columns, marks, links, step)[: stop - start]


def _reads(
    term: DataTerm | Penalty,
    kernel: Kernel,
    operand: PyTree,
    known: Sequence[Known],
    marks: Indices,
    links: Links | None = None,
    rows: int | None = None,
) -> Indices:
    """Those of each result of the kernel, given `(context, operand, x)`."""
    context = term.context._replace(l1_mask=None)
    x = jax.ShapeDtypeStruct(marks.shape, float)
    closed = term.formula.kernels.jaxpr(kernel[0], kernel[1:], context, operand, x)
    inputs = [*map(Known.of_value, jax.tree.leaves(context)), *known, Known.of_entries(marks)]
    return walked(closed, inputs, links, rows).in_full(aval(closed.jaxpr.outvars[0]).shape)


def _terms(formula: Likelihood, context: Context, block: Block, x: jax.Array) -> jax.Array:
    return formula.terms(context, block, x)


def _loss(formula: Formula[PyTree], context: Context, numbers: PyTree, x: jax.Array) -> jax.Array:
    return formula.loss(context, numbers, x)[0]
