"""Slips that show in the jaxpr of an `nll` that sees many rows at once."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .jaxprs import CALLS, aval, dependants, is_elementwise, variables

_MOVING = {"neg", "convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim", "slice"}
# A mean of terms of size 1 has size 1, or 2 as a deviance. A sum is 1.5 times as large on twice the
# rows, even if it leaves a few out.
_SIZE_OF_A_MEAN, _GROWTH_OF_A_SUM = 2.01, 1.5


class _Size(NamedTuple):
    """Of a number, if each row's own term were 1: the product of its counts and constants."""

    size: float = 1.0
    summed: int = 0  # the length of the sum over the rows that it is linear in, if any


def is_a_mean(jaxpr: Jaxpr, parameters: int, rows: int, doubled: Callable[[], Jaxpr]) -> bool:
    """Whether a sum over the `rows` is divided by their number.

    A divisor may equal that number by chance, so a suspect is traced again with them `doubled`.
    """
    size, summed = _size_of_result(jaxpr, parameters, rows)
    if not summed or not 0 < size <= _SIZE_OF_A_MEAN < rows:
        return False
    try:
        larger = _size_of_result(doubled(), parameters, 2 * rows)
    except (TypeError, ValueError, IndexError):  # it closes over something of that length
        return bool(np.isclose(size, [0.5, 1]).any())
    return larger.summed >= _GROWTH_OF_A_SUM * summed and larger.size < _GROWTH_OF_A_SUM * size


def _size_of_result(jaxpr: Jaxpr, parameters: int, rows: int) -> _Size:
    of_rows = dependants(jaxpr, jaxpr.invars[parameters:])
    in_loss = of_rows & dependants(jaxpr, jaxpr.invars[:parameters])
    known: dict[Var, _Size] = {}

    def read(atom: Var | Literal) -> _Size:
        if isinstance(atom, Literal):
            return _Size(float(np.abs(atom.val).max()))
        return known.get(atom, _Size())

    def summed(each: _Size, count: int, variable: Var | Literal) -> _Size:
        over_rows = 2 * count >= rows and isinstance(variable, Var) and variable in in_loss
        return _Size(each.size * count, max(each.summed, count * over_rows))

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        operands = list(map(read, eqn.invars))
        if name in ("add", "sub", "select_n"):
            terms = [known.get(v, _Size()) for v in variables(eqn.invars) if v in in_loss]
            found = max(terms or operands)
        elif name in _MOVING:
            found = operands[0]
        elif name in ("mul", "div", "dot_general"):
            left, right = operands
            size = left.size / (right.size or 1) if name == "div" else left.size * right.size
            found = _Size(size, max(left.summed, right.summed * (name != "div")))
        else:
            found = operands[0] if name == "reduce_sum" else _Size()
        for variable in eqn.outvars:
            known[variable] = summed(found, _terms_added(eqn, variable), variable)
    result = jaxpr.outvars[0]
    return summed(read(result), aval(result).size, result)


def _terms_added(eqn: JaxprEqn, result: Var) -> int:
    if eqn.primitive.name == "scan":
        return 1 if aval(result).shape else eqn.params["length"]
    axes = eqn.params["axes"] if eqn.primitive.name == "reduce_sum" else ()
    if eqn.primitive.name == "dot_general" and not aval(result).shape:
        axes = eqn.params["dimension_numbers"][0][0]
    return prod(aval(eqn.invars[0]).shape[axis] for axis in axes)


def pairs_all_rows(jaxpr: Jaxpr, parameters: int) -> bool:
    """Whether a matrix of one column meets a vector of other data, and broadcasts to n × n.

    A column that was made on purpose, as `time[:, None]` is, does not count.
    """
    data = jaxpr.invars[parameters:]
    reached = [dependants(jaxpr, [column]) for column in data]
    columns = {column for column in data if _is_a_column(column)}
    vectors: set[Var] = set()  # each spread over the second of two axes

    def sources(variable: Var) -> set[int]:
        return {k for k, dependent in enumerate(reached) if variable in dependent}

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        operands = variables(eqn.invars)
        upright = columns.intersection(operands)
        flat = vectors.intersection(operands)
        for result in eqn.outvars:
            shape = aval(result).shape
            keeps_places = is_elementwise(eqn) or name in CALLS
            if keeps_places and len(shape) == 2 and shape[0] == shape[1]:
                if any(sources(v) - sources(column) for v in flat for column in upright):
                    return True
            elif name == "broadcast_in_dim" and len(shape) == 2 and operands:
                if upright:
                    columns.add(result)
                elif flat or eqn.params["broadcast_dimensions"] == (1,):
                    vectors.add(result)
            elif _is_a_column(result) and (upright or (name == "dot_general" and sources(result))):
                columns.add(result)
            elif flat and keeps_places and shape[:1] == (1,):
                vectors.add(result)
    return False


def _is_a_column(variable: Var) -> bool:
    shape = aval(variable).shape
    return len(shape) == 2 and shape[0] > shape[1] == 1
