"""Which positions of the parameters a jaxpr multiplies by which columns of the data."""

from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from ..common import Indices
from .jaxprs import CALLS, aval, open_jaxpr

UNKNOWN = -1
# For each axis of an array: the number that the caller gave to each position along it, if any.
Marks = tuple[Indices | None, ...]

_KEEPING = {"convert_element_type", "copy", "stop_gradient", "add", "sub", "mul", "div", "neg"}


def pairings(jaxpr: Jaxpr, inputs: Sequence[Marks]) -> list[tuple[Indices, Indices]]:
    """The marks that meet in products. They follow an array as it is cut, shifted and scaled."""
    met: list[tuple[Indices, Indices]] = []
    _follow(jaxpr, inputs, met)
    return met


def _follow(
    jaxpr: Jaxpr, inputs: Sequence[Marks], met: list[tuple[Indices, Indices]]
) -> list[Marks]:
    known: dict[Var, Marks] = dict(zip(jaxpr.invars, inputs))

    def read(atom: Var | Literal) -> Marks:
        found = () if isinstance(atom, Literal) else known.get(atom)
        return found or (None,) * aval(atom).ndim

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if all(axis is None for marks in operands for axis in marks):
            continue
        if eqn.primitive.name in CALLS:
            body = open_jaxpr(eqn.params[CALLS[eqn.primitive.name]])
            known.update(zip(eqn.outvars, _follow(body, operands, met)))
        elif eqn.outvars:
            met += [(a, b) for a, b in _factors(eqn, operands) if a is not None and b is not None]
            known[eqn.outvars[0]] = _result(eqn, operands)
    return list(map(read, jaxpr.outvars))


def _factors(eqn: JaxprEqn, operands: list[Marks]) -> Iterator[tuple[Indices | None, ...]]:
    if eqn.primitive.name == "mul":
        yield from zip(*(_spread(eqn, k, marks) for k, marks in enumerate(operands)))
    elif eqn.primitive.name == "dot_general":
        for left, right in eqn.params["dimension_numbers"]:
            yield from ((operands[0][a], operands[1][b]) for a, b in zip(left, right))


def _spread(eqn: JaxprEqn, operand: int, marks: Marks) -> Marks:
    """An operand's marks along the axes of an elementwise result, less those that it broadcasts."""
    shape = aval(eqn.outvars[0]).shape
    kept = (
        m if n == full else None
        for m, n, full in zip(marks, aval(eqn.invars[operand]).shape, shape)
    )
    return tuple(kept) or (None,) * len(shape)


def _result(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
    name = eqn.primitive.name
    params = eqn.params
    first = operands[0]
    before = aval(eqn.invars[0]).shape
    after = aval(eqn.outvars[0]).shape
    if name in _KEEPING:
        each = [_spread(eqn, k, marks) for k, marks in enumerate(operands)]
        return tuple(map(_agreed, zip(*each))) if name != "div" else each[0]
    if name == "transpose":
        return tuple(first[axis] for axis in params["permutation"])
    if name == "squeeze":
        return tuple(m for axis, m in enumerate(first) if axis not in params["dimensions"])
    if name == "broadcast_in_dim":
        moved = zip(params["broadcast_dimensions"], first, before)
        return tuple(map({to: m for to, m, n in moved if n == after[to]}.get, range(len(after))))
    if name == "gather":
        numbers = params["dimension_numbers"]
        dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        sources = (axis for axis in range(len(before)) if axis not in dropped)
        whole = {
            to: first[a] for to, a in zip(numbers.offset_dims, sources) if before[a] == after[to]
        }
        return tuple(map(whole.get, range(len(after))))
    if name == "concatenate":
        lengths = (aval(atom).shape[params["dimension"]] for atom in eqn.invars)
        along = (marks[params["dimension"]] for marks in operands)
        joined = [np.full(n, UNKNOWN) if m is None else m for m, n in zip(along, lengths)]
        return tuple(
            np.concatenate(joined) if axis == params["dimension"] else _agreed(marks)
            for axis, marks in enumerate(zip(*operands))
        )
    cuts = _cuts(eqn, before, after)
    return tuple(None if m is None or cut is None else m[cut] for m, cut in zip(first, cuts))


def _cuts(eqn: JaxprEqn, before: Sequence[int], after: Sequence[int]) -> list[slice | None]:
    """What `eqn` takes of each axis, where that is known beforehand."""
    name = eqn.primitive.name
    params = eqn.params
    if name == "rev":
        return [
            slice(None, None, -1 if a in params["dimensions"] else 1) for a in range(len(after))
        ]
    if name == "slice":
        steps = params["strides"] or [1] * len(after)
        return list(map(slice, params["start_indices"], params["limit_indices"], steps))
    if name != "dynamic_slice":
        return []
    starts = (int(atom.val) if isinstance(atom, Literal) else None for atom in eqn.invars[1:])
    return [
        slice(None) if n == full else None if start is None else slice(start, start + n)
        for start, n, full in zip(starts, after, before)
    ]


def _agreed(marks: Sequence[Indices | None]) -> Indices | None:
    known = [each for each in marks if each is not None]
    return known[0] if known and all(np.array_equal(known[0], each) for each in known) else None
