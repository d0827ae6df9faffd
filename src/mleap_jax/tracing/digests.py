"""What a trace computes, as a key that is equal only for traces that compute the same."""

import hashlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from ..common import is_traced
from ..trees import is_key
from .jaxprs import open_jaxpr

_JAX = str(Path(jax.__file__).parent)


class Digest(NamedTuple):
    key: Hashable
    # It has a loop, a branch or a jitted function of the user's, whose trace JAX may keep.
    is_nested: bool


_bodies: WeakKeyDictionary[Jaxpr, Digest] = WeakKeyDictionary()  # JAX reuses those of its own


def digest(closed: ClosedJaxpr) -> Digest:
    key, is_nested = _of_jaxpr(closed.jaxpr)
    return Digest((key, *map(of_array, closed.consts)), is_nested)


def _of_jaxpr(jaxpr: Jaxpr) -> Digest:
    variables = [*jaxpr.constvars, *jaxpr.invars]
    numbers: dict[Var, int] = {variable: k for k, variable in enumerate(variables)}
    parts: list[Hashable] = [variable.aval for variable in variables]
    users_bodies: list[bool] = []

    def of_atom(atom: Var | Literal) -> Hashable:
        return of_array(atom.val) if isinstance(atom, Literal) else numbers[atom]

    def of_param(param: Any, is_call: bool) -> Hashable:
        if isinstance(param, ClosedJaxpr | Jaxpr):
            body = open_jaxpr(param)
            if body not in _bodies:
                _bodies[body] = _of_jaxpr(body)
            users_bodies.append(not (is_call and _is_from_jax(body)))
            return _bodies[body].key, *map(of_array, getattr(param, "consts", ()))
        if isinstance(param, tuple | list):
            return tuple(of_param(each, is_call) for each in param)
        return of_function(param) if callable(param) or hasattr(param, "f") else param

    for eqn in jaxpr.eqns:
        is_call = eqn.primitive.name not in ("scan", "while", "cond")
        params = [of_param(param, is_call) for param in eqn.params.values()]
        parts.append((eqn.primitive, *params, *map(of_atom, eqn.invars)))
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    return Digest((*parts, *map(of_atom, jaxpr.outvars)), any(users_bodies))


def _is_from_jax(body: Jaxpr) -> bool:
    return _JAX in (body.debug_info.func_src_info or "")


def of_array(array: Any) -> Hashable:
    if is_traced(array):
        return object()
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha1(contents.data, usedforsecurity=False).digest()


def of_function(function: Any) -> Hashable:
    """Derivative rules and callbacks are new objects in each trace, so their code stands for them.

    With it go the numbers that they close over.
    """
    function = getattr(function, "callback_func", function)
    if not hasattr(function, "__code__"):
        return function if isinstance(function, type) else type(function)
    closed_over = (cell.cell_contents for cell in function.__closure__ or ())
    numbers = (each for each in closed_over if isinstance(each, int | float | np.ndarray))
    return function.__code__, *map(of_array, numbers)
