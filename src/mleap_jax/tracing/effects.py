"""Finding effects: parameters of which each term of a loss uses one slice, as in `a[g]`.

Among effects the Hessian is block-diagonal, with a block for each slice. To show that, each
variable of the jaxpr is marked with how it depends on them.
"""

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .jaxprs import CALLS, aval, is_elementwise, open_jaxpr

# Linear in all their floating-point operands together.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "convert_element_type", "copy", "reduce_sum", "cumsum"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "pad"),
}
_SAME_NUMBERS = {"broadcast_in_dim", "reshape", "squeeze", "copy", "convert_element_type"}


class _Sliced(NamedTuple):
    """Each position along `axis` depends on one slice; with no axis, the whole array does."""

    axis: int | None
    which: Hashable  # equal only if the slices are the same


class _Mixed(Enum):
    SUM = auto()  # of terms that each depend on one slice
    TANGLED = auto()


_Mark = _Sliced | _Mixed | None  # None for what depends on no effect


def find_effects(
    jaxprs: Sequence[Jaxpr], candidates: Sequence[tuple[int, int]], flagged: int = 1
) -> tuple[dict[int, int], bool]:
    """The leaves that are effects in every jaxpr, each with the axis along which it is sliced.

    `candidates` are pairs of a leaf, which is a position among the inputs, and an axis. The longest
    axis that serves is taken. The flag tells whether each result of the first `flagged` jaxprs uses
    one slice.
    """

    def length(candidate: tuple[int, int]) -> int:
        return aval(jaxprs[0].invars[candidate[0]]).shape[candidate[1]]

    axes: dict[int, int] = {}
    one_a_term, slices = False, None
    for leaf, axis in sorted(candidates, key=length, reverse=True):
        if leaf in axes or slices not in (None, length((leaf, axis))):
            continue
        marks = [_result_mark(jaxpr, axes | {leaf: axis}) for jaxpr in jaxprs]
        if _Mixed.TANGLED not in marks:
            axes[leaf], slices = axis, length((leaf, axis))
            one_a_term = _Mixed.SUM not in marks[:flagged]
    return axes, one_a_term


def _result_mark(jaxpr: Jaxpr, axes: Mapping[int, int]) -> _Mark:
    inputs = [
        _Known(_Sliced(axes[k], "own") if k in axes else None, variable)
        for k, variable in enumerate(jaxpr.invars)
    ]
    return _walk(jaxpr, inputs, {})[0].mark


class _Known(NamedTuple):
    mark: _Mark
    identity: Hashable  # equal only for arrays of the same numbers
    columns: tuple[Hashable, ...] = ()  # the identity of each, in an array of several indices


def _walk(jaxpr: Jaxpr, inputs: Sequence[_Known], seen: dict[Hashable, int]) -> list[_Known]:
    known = dict(zip(jaxpr.invars, inputs))

    def read(atom: Var | Literal) -> _Known:
        if isinstance(atom, Literal):
            value = np.asarray(atom.val)  # JAX takes an index as 32 or 64 bits, as it sees fit
            whole = value.dtype.kind == "i"
            return _Known(
                None, value.astype(int).tobytes() if whole else (aval(atom), value.tobytes())
            )
        return known.get(atom) or _Known(None, atom)

    for eqn in jaxpr.eqns:
        operands, name = list(map(read, eqn.invars)), eqn.primitive.name
        if name in CALLS:
            results = _walk(open_jaxpr(eqn.params[CALLS[name]]), operands, seen)
        elif any(operand.mark for operand in operands):
            mark = _mark(eqn, operands)
            results = [_Known(mark, object()) for _ in eqn.outvars]
        else:
            results = _identified(eqn, operands, seen)
        known.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


def _identified(eqn: JaxprEqn, operands: list[_Known], seen: dict[Hashable, int]) -> list[_Known]:
    """`a[g]` and `b[g]` each compute their index afresh, so equal computations are matched."""
    name, identities = eqn.primitive.name, tuple(operand.identity for operand in operands)
    if name in _SAME_NUMBERS:
        before, after = aval(eqn.invars[0]), aval(eqn.outvars[0])
        if before.size == after.size and before.dtype.kind == after.dtype.kind == "i":
            return operands[:1]
    number = seen.setdefault((name, identities, *eqn.params.items()), len(seen))
    side_by_side = name == "concatenate" and all(
        aval(atom).shape[eqn.params["dimension"] :] == (1,) for atom in eqn.invars
    )
    columns = identities if side_by_side else ()
    return [_Known(None, (number, k), columns) for k in range(len(eqn.outvars))]


def _mark(eqn: JaxprEqn, operands: list[_Known]) -> _Mark:
    marks, name = [operand.mark for operand in operands], eqn.primitive.name
    present = [k for k, mark in enumerate(marks) if mark]
    first = marks[present[0]]
    if _Mixed.TANGLED in marks:
        return _Mixed.TANGLED
    alike = all(marks[k] == first for k in present)
    if alike and isinstance(first, _Sliced) and (first.axis is None or is_elementwise(eqn)):
        return first
    if name == "dot_general" and _Mixed.SUM not in marks and (mark := _product(eqn, marks)):
        return mark
    if alike and isinstance(first, _Sliced) and (mark := _moved(eqn, operands, present, first)):
        return mark
    linear = (
        name in _LINEAR
        or (name in ("mul", "dot_general") and len(present) == 1)
        or (name in ("div", "gather", "dynamic_slice") and present == [0])
        or (name == "select_n" and 0 not in present)
    )
    return _Mixed.SUM if linear and aval(eqn.outvars[0]).dtype.kind == "f" else _Mixed.TANGLED


def _moved(eqn: JaxprEqn, operands: list[_Known], present: list[int], mark: _Sliced) -> _Mark:
    """Where the sliced axis ends up, or None if the operation mixes positions along it."""
    name, params, (axis, which) = eqn.primitive.name, eqn.params, mark
    assert axis is not None
    before, after = aval(eqn.invars[present[0]]).shape, aval(eqn.outvars[0]).shape

    def without(axes: Sequence[int]) -> _Mark:
        return None if axis in axes else _Sliced(axis - sum(k < axis for k in axes), which)

    def picked(*how: Hashable) -> _Sliced:
        return _Sliced(None if after[axis] == 1 else axis, (which, *how))

    if name == "concatenate":
        if params["dimension"] != axis:
            return mark
        lengths = tuple(aval(atom).shape[axis] for atom in eqn.invars)
        return picked(lengths, *present) if len(present) == 1 else None
    if present != [0]:
        return None
    match name:
        case "broadcast_in_dim":
            return _Sliced(params["broadcast_dimensions"][axis], which)
        case "transpose":
            return _Sliced(params["permutation"].index(axis), which)
        case "squeeze":
            return without(params["dimensions"])
        case "reduce_sum" | "reduce_max" | "reduce_min" | "reduce_prod" | "reduce_or":
            return without(params["axes"])
        case "cumsum" | "cumprod" | "cumlogsumexp":
            return None if params["axis"] == axis else mark
        case "reshape" if params["dimensions"] is None:
            wanted = before[axis], prod(before[:axis])
            kept = (k for k in range(len(after)) if (after[k], prod(after[:k])) == wanted)
            return next((_Sliced(k, which) for k in kept), None)
        case "slice" | "dynamic_slice" if after[axis] == before[axis]:
            return mark
        case "slice":
            return picked(params["start_indices"][axis], params["strides"])
        case "dynamic_slice":
            return picked(operands[1 + axis].identity)
        case "pad":
            padding = params["padding_config"][axis]
            return picked(padding) if any(padding) else mark
        case "scatter" | "scatter-add" | "dynamic_update_slice":
            return mark
        case "gather":
            return _gathered(eqn, operands[1], axis, which)
    return None


def _gathered(eqn: JaxprEqn, indices: _Known, axis: int, which: Hashable) -> _Mark:
    numbers, size = eqn.params["dimension_numbers"], eqn.params["slice_sizes"][axis]
    before, after = aval(eqn.invars[0]).shape, aval(eqn.outvars[0]).shape
    batch = [k for k in range(len(after)) if k not in numbers.offset_dims]
    if axis in numbers.operand_batching_dims:
        place = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return _Sliced(batch[place], which)
    if size == before[axis] > 1:
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return _Sliced(numbers.offset_dims[axis - sum(k < axis for k in dropped)], which)
    long = [k for k in batch if after[k] > 1]
    if axis not in numbers.start_index_map or size > 1 or len(long) > 1:
        return None
    column = numbers.start_index_map.index(axis)
    index = indices.identity if len(numbers.start_index_map) == 1 else (indices.identity, column)
    if len(indices.columns) == len(numbers.start_index_map):
        index = indices.columns[column]
    return _Sliced(long[0] if long else None, (which, index))


def _product(eqn: JaxprEqn, marks: list[_Mark]) -> _Mark:
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        [(side, k) for k in range(aval(atom).ndim) if k not in (*contracted[side], *batch[side])]
        for side, atom in enumerate(eqn.invars)
    ]
    places = set()
    for side, mark in enumerate(marks):
        if not isinstance(mark, _Sliced):
            continue
        if mark.axis is None:
            return None
        if mark.axis in contracted[side]:
            places.add((-1 - contracted[side].index(mark.axis), mark.which))
        elif mark.axis in batch[side]:
            places.add((batch[side].index(mark.axis), mark.which))
        else:
            places.add((len(batch[0]) + (free[0] + free[1]).index((side, mark.axis)), mark.which))
    if len(places) > 1:
        return None
    ((place, which),) = places
    return _Mixed.SUM if place < 0 else _Sliced(place, which)
