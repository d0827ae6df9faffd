"""The log-determinant of a sparse precision, as a primitive that is computed on the host."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from ..common import Array
from ..linalg.pencil import Pencil
from .jaxprs import interpret

# Takes the coefficients of a `pencil`. Its `order` 0 is the value and 1 the gradient, and 2 takes
# a direction as well, and is the Hessian times that.
log_determinant_p = Primitive("log_determinant")
_WORD = np.dtype(np.uint32)


def on_host(
    coefficients: np.ndarray, direction: np.ndarray | None = None, *, pencil: Pencil, order: int
) -> np.ndarray:
    """NaN where the precision is not positive definite."""
    with np.errstate(all="ignore"):
        found = pencil.derivative(np.asarray(coefficients, float), direction, order)
        return found.astype(coefficients.dtype)


@log_determinant_p.def_impl
def _eagerly(*operands: Array, pencil: Pencil, order: int) -> jax.Array:
    found = on_host(*map(np.asarray, operands), pencil=pencil, order=order)
    if order == 0 and np.isnan(found):
        raise ValueError(
            f"With the coefficients {np.asarray(operands[0])}, the precision of `ml.gmrf` is not "
            "positive semi-definite, or is singular beyond the null space that its matrices "
            "share. Check the matrices, and give each parameter a start and a constraint that "
            "keep it definite, such as ml.interval(-1, 1) for a CAR's correlation."
        )
    return jnp.asarray(found)


@log_determinant_p.def_abstract_eval
def _shape(coefficients: Any, *_: Any, pencil: Pencil, order: int) -> jax.core.ShapedArray:
    return coefficients.update(shape=coefficients.shape[:order], weak_type=False)


def refuse_indefinite(jaxpr: Jaxpr, consts: Sequence[Any], leaves: Sequence[Array]) -> None:
    """Under a trace an indefinite precision only gives NaN. Run eagerly, it raises the error."""
    if any(eqn.primitive is log_determinant_p for eqn in jaxpr.eqns):
        interpret(jaxpr, consts, leaves, lambda *_: None)


def _jvp(
    operands: Sequence[jax.Array], changes: Sequence[Any], *, pencil: Pencil, order: int
) -> tuple[jax.Array, jax.Array]:
    bind = partial(log_determinant_p.bind, operands[0], pencil=pencil)
    if order == 2 and not isinstance(changes[0], ad.Zero):
        raise NotImplementedError(
            "`ml.gmrf` has two derivatives in its coefficients, and no third."
        )
    change = ad.instantiate_zeros(changes[-1])
    slope = bind(change, order=2) if order else bind(order=1) @ change
    return bind(*operands[1:], order=order), slope


def _transpose(cotangent: Any, *operands: Any, **how: Any) -> list[Any]:
    """A Hessian is symmetric."""
    return [None, log_determinant_p.bind(operands[0], ad.instantiate_zeros(cotangent), **how)]


def _batched(operands: Sequence[Any], axes: Sequence[Any], **how: Any) -> tuple[jax.Array, int]:
    length = next(each.shape[axis] for each, axis in zip(operands, axes) if axis is not None)
    stacks = [batching.bdim_at_front(each, axis, length) for each, axis in zip(operands, axes)]
    return lax.map(lambda row: log_determinant_p.bind(*row, **how), stacks), 0


def _by_callback(*operands: jax.Array, pencil: Pencil, order: int) -> jax.Array:
    """As bits: a callback may run on a thread whose default precision would round a float64."""
    dtype = operands[0].dtype
    as_words = partial(lax.bitcast_convert_type, new_dtype=_WORD)
    words = jax.eval_shape(as_words, jax.ShapeDtypeStruct(operands[0].shape[:order], dtype))

    def callback(*given: Array) -> np.ndarray:
        floats = (np.asarray(each).ravel().view(dtype) for each in given)
        return on_host(*floats, pencil=pencil, order=order).ravel().view(_WORD).reshape(words.shape)

    found = jax.pure_callback(callback, words, *map(as_words, operands))
    return lax.bitcast_convert_type(found, dtype)


ad.primitive_jvps[log_determinant_p] = _jvp
ad.primitive_transposes[log_determinant_p] = _transpose
batching.primitive_batchers[log_determinant_p] = _batched
mlir.register_lowering(log_determinant_p, mlir.lower_fun(_by_callback, multiple_results=False))
