"""The walk's rules for linear operations that move numbers to places known beforehand."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ..common import Indices
from ..execution.indexed import destinations
from ..execution.kernels import Kernels
from ..linalg.pattern import NONE
from ..plan import Engine
from ..tracing.jaxprs import REARRANGING, aval, bind
from . import sets
from .known import Known, applied, have_values, present, values_of

_MOSTLY_ZEROS = 0.25  # the most of a row that is not; a fuller one would link too much to be sparse


def rearranged(eqn: JaxprEqn, operands: list[Known]) -> list[Indices]:
    """The operation is applied to the positions of its operands' numbers."""
    moved = REARRANGING[eqn.primitive.name] or len(operands)
    reading = present(operands)
    indices = operands[moved:]
    if eqn.primitive.name == "broadcast_in_dim":  # which must not multiply the sets
        axes = eqn.params["broadcast_dimensions"]
        new = tuple(axis for axis in range(len(eqn.params["shape"])) if axis not in axes)
        return [np.expand_dims(reading[0].transpose(*np.argsort(axes), len(axes)), new)]
    width = max(each.shape[-1] for each in reading)
    is_uniform = moved == 1 and sets.is_common(reading[0])
    too_wide = sets.would_be_too_wide(reading, aval(eqn.outvars[0]).size, width)
    if is_uniform or too_wide:
        return [sets.merged(reading, aval(variable).ndim) for variable in eqn.outvars]
    tables = [np.full((1, width), NONE)]
    positions = []
    for atom, (_, reads) in zip(eqn.invars[:moved], operands):
        places: np.ndarray = np.zeros(())
        if reads is not None:
            first = sum(map(len, tables))
            places = np.arange(first, first + prod(reads.shape[:-1]), dtype=float)
            places = places.reshape(reads.shape[:-1])
            tables.append(sets.widened(reads, width).reshape(-1, width))
        positions.append(np.broadcast_to(places, aval(atom).shape))
    table = np.concatenate(tables)
    results = applied(eqn, positions + values_of(indices))
    return [table.take(np.fmax(each, 0).astype(int), axis=0, mode="clip") for each in results]


def from_anywhere(eqn: JaxprEqn, operands: list[Known]) -> Indices:
    """For a gather or a dynamic slice, whatever its indices. Only the axes that it cuts mix."""
    (_, source), *indices = operands
    numbers = eqn.params.get("dimension_numbers")
    found = present(indices)
    if numbers is not None:  # a gather's last axis of indices gives way to those of a window
        found = [sets.along(each, [each.ndim - 2]).squeeze(-2) for each in found]
        found = [np.expand_dims(each, numbers.offset_dims) for each in found]
    if source is not None:
        shapes = zip(aval(eqn.invars[0]).shape, eqn.params["slice_sizes"])
        cut = [axis for axis, (length, size) in enumerate(shapes) if size < length]
        cut = [axis for axis in cut if numbers is None or axis in numbers.start_index_map]
        zeros = [Known.of_value(np.zeros(aval(v).shape, aval(v).dtype)) for v in eqn.invars[1:]]
        found += rearranged(eqn, [Known(reads=sets.along(source, cut)), *zeros])
    return sets.union(found, aval(eqn.outvars[0]).ndim)


def scattered(eqn: JaxprEqn, operands: list[Known]) -> list[Indices]:
    (_, old), (indices, _), (_, new) = operands
    shape = aval(eqn.outvars[0]).shape
    if new is not None:
        locate = destinations(eqn)
        updates = aval(eqn.invars[2])
        if not (indices and locate) or sets.would_be_too_wide([new], updates.size, new.shape[-1]):
            new = sets.merged([new], len(shape))
        else:
            new = sets.collected(locate(indices()), sets.in_full(new, updates.shape), shape)
    return [sets.union([each for each in (old, new) if each is not None], len(shape))]


def by_sparse_rows(eqn: JaxprEqn, operands: list[Known]) -> list[Indices] | None:
    """Each row's product reads what its non-zeros multiply."""
    *given, dense = operands
    if eqn.params["transposed"] or aval(eqn.invars[-1]).ndim != 2 or not have_values(given):
        return None
    _, columns, starts, rows = values_of(given)
    table = dense.in_full(aval(eqn.invars[-1]).shape)
    found = _read_by_rows(columns, starts[rows], starts[rows + 1] - starts[rows], table)
    return [sets.merged(present(operands), 2) if found is None else found]


def by_nonzeros(eqn: JaxprEqn, operands: list[Known], rows: int | None) -> list[Indices] | None:
    """The same for a large constant matrix that is mostly zeros, as one of differences is.

    None for any other product, such as one with a matrix of the data's `rows`.
    """
    side = int(operands[0].reads is not None)
    (value, _), other = operands[side], operands[1 - side]
    shape = aval(eqn.invars[side]).shape
    summed, (batch, _) = eqn.params["dimension_numbers"]
    if value is None or batch or len(shape) != 2 or len(summed[0]) != 1 or rows in shape:
        return None
    if shape[summed[side][0]] <= sets.NARROW:
        return None
    is_stored = np.moveaxis(value() != 0, summed[side][0], 1)
    lengths = is_stored.sum(axis=1)
    if lengths.max() > _MOSTLY_ZEROS * is_stored.shape[1]:
        return None
    table = np.moveaxis(other.in_full(aval(eqn.invars[1 - side]).shape), summed[1 - side][0], 0)
    found = _read_by_rows(is_stored.nonzero()[1], lengths.cumsum() - lengths, lengths, table)
    return None if found is None else [np.moveaxis(found, 0, -2 if side else 0)]


def _read_by_rows(
    columns: Indices, starts: Indices, lengths: Indices, table: Indices
) -> Indices | None:
    """The union of the `table`'s sets at each row's columns; None if those are too many."""
    longest = max(int(lengths.max()), 1)
    if sets.are_too_wide(len(starts) * prod(table.shape[1:-1]), longest * table.shape[-1]):
        return None
    is_stored = np.arange(longest) < lengths[:, None]
    found = np.full((len(starts), longest, *table.shape[1:]), NONE)
    found[is_stored] = table[columns[(starts[:, None] + np.arange(longest))[is_stored]]]
    return sets.along(found, [1])[:, 0]


def convolved(eqn: JaxprEqn, operands: list[Known]) -> list[Indices]:
    """With a constant kernel. Each of its taps, by itself, moves the positions of the signal."""
    signal, kernel = (aval(atom) for atom in eqn.invars)
    result = aval(eqn.outvars[0])
    table = operands[0].in_full(signal.shape).reshape(signal.size, -1)
    shape = list(kernel.shape)
    shape[eqn.params["dimension_numbers"].rhs_spec[0]] = 1  # all output features at once
    taps = prod(shape)
    if sets.are_too_wide(result.size, taps * table.shape[1]):
        return [sets.merged([table], result.ndim)]

    def moved(positions: jax.Array) -> jax.Array:
        def by_tap(tap: jax.Array) -> jax.Array:
            alone = jnp.broadcast_to(tap.reshape(shape), kernel.shape)
            return bind(eqn, [positions, alone], eqn.params | {"preferred_element_type": None})[0]

        return jax.vmap(by_tap, out_axes=-1)(jnp.eye(taps))

    positions = np.arange(1.0, signal.size + 1).reshape(signal.shape)  # the padding is 0
    places = np.rint(Kernels().run(Engine.HOST, moved, (), positions)).astype(int)
    reads = np.vstack([np.full(table.shape[1], NONE), table])[places]
    return [sets.tidied(reads.reshape(*result.shape, -1))]
