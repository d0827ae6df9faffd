"""NumPy arrays that JAX has pinned to one precision.

JAX converts a closed-over array once, and reuses the result for as long as any trace holds it,
whatever precision a later trace asks for. Ours differs from most users', so both can be hurt.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from .closures import arrays_in_reach
from .jaxprs import equations


def traced_afresh(attempt: Callable[[], ClosedJaxpr], dtype: np.dtype) -> ClosedJaxpr:
    """`attempt()`, again with JAX's caches cleared if they held an array in the wrong precision."""
    try:
        closed = attempt()
        if not _is_pinned(closed, dtype):
            return closed
        del closed  # it holds the pin too
    except (TypeError, ValueError) as error:
        if not all(str(bits) in str(error) for bits in (32, 64)):  # no clash of precisions
            raise
    jax.clear_caches()
    return attempt()


def refresh(closed: ClosedJaxpr, function: Callable[..., object]) -> None:
    """Bring the pinned 32-bit copies up to date with any arrays that were changed in place."""
    constants = (constant for call in [closed, *_calls(closed)] for constant in call.consts)
    copies = [each for each in constants if isinstance(each, np.ndarray) and each.itemsize == 4]
    for original in arrays_in_reach(function) if copies else ():
        alike = [each for each in copies if each.shape == original.shape]
        if not alike or original.itemsize != 8 or original.dtype.kind not in "fiu":
            continue
        converted = _as_traced(original, np.dtype(np.float32))
        if any(each is converted for each in alike):
            np.copyto(np.asarray(converted), original, casting="unsafe")


def unpin(closed: ClosedJaxpr) -> None:
    """Give copies to the traces that the user's jitted functions have cached on our behalf."""
    for call in _calls(closed):
        for k, constant in enumerate(call.consts):
            if _is_float(constant):
                call.consts[k] = _as_traced(np.array(constant), constant.dtype)


def _is_pinned(closed: ClosedJaxpr, dtype: np.dtype) -> bool:
    operands = (atom for eqn in equations(closed.jaxpr) for atom in eqn.invars)
    constants = [atom.val for atom in operands if isinstance(atom, Literal)]
    constants += [constant for call in [closed, *_calls(closed)] for constant in call.consts]
    return any(_is_float(c) and c.dtype != dtype and _is_stale(c, dtype) for c in constants)


def _is_stale(constant: np.ndarray, dtype: np.dtype) -> bool:
    """An array that really is float32 converts to this very object again; a rounded copy not."""
    original = constant.base
    if constant.dtype.itemsize > dtype.itemsize:
        return True
    return isinstance(original, np.ndarray) and _as_traced(original, dtype) is not constant


def _as_traced(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with jax.enable_x64(dtype == np.float64):
        closed = jax.make_jaxpr(lambda: jax.lax.neg(array))()
    (operand,) = closed.eqns[0].invars
    return operand.val if isinstance(operand, Literal) else closed.consts[0]


def _calls(closed: ClosedJaxpr) -> list[ClosedJaxpr]:
    return [eqn.params["jaxpr"] for eqn in equations(closed.jaxpr) if eqn.primitive.name == "jit"]


def _is_float(constant: object) -> bool:
    return isinstance(constant, np.ndarray) and constant.dtype.kind == "f"
