"""`W @ u` for a SciPy matrix W and a traced u.

SciPy converts the other operand to NumPy, and offers JAX no way to step in. So while one of the
user's functions is being traced, its operators first look for a traced operand.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..common import is_traced

_lock = threading.Lock()
_users = 0  # traces in progress, on any thread
_replaced: list[tuple[type, str, Any]] = []


def _times(matrix: Any, dense: jax.Array) -> jax.Array:
    if matrix.ndim != 2 or dense.ndim not in (1, 2) or matrix.shape[1] != len(dense):
        raise ValueError(
            f"A sparse matrix of shape {matrix.shape} cannot multiply an array of shape "
            f"{dense.shape}."
        )
    entries = scipy.sparse.coo_array(matrix, copy=True)
    values = jnp.expand_dims(entries.data.astype(float), range(1, dense.ndim))
    return jax.ops.segment_sum(values * dense[entries.col], entries.row, matrix.shape[0])


def _reflected(matrix: Any, dense: jax.Array) -> jax.Array:
    return _times(matrix.T, dense.T).T


def _refused(matrix: Any, dense: jax.Array) -> jax.Array:
    raise TypeError(
        "A sparse matrix meets a parameter only through `@`. Write `rho * (W @ u)`, not "
        "`(rho * W) @ u`, or use `ml.gmrf` for a precision that is a sum of matrices."
    )


_OPERATORS = {
    "__matmul__": _times,
    "__rmatmul__": _reflected,
    "dot": _times,
    "__mul__": _refused,
    "__rmul__": _refused,
    "__truediv__": _refused,
}


@contextmanager
def scipy_products() -> Iterator[None]:
    """Any other operand is left to SciPy, so other threads see no change."""
    global _users
    with _lock:
        _users += 1
        if not _replaced and "scipy.sparse" in sys.modules:
            _replace_operators()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while _replaced and not _users:
                setattr(*_replaced.pop())


def _replace_operators() -> None:
    for kind in {*scipy.sparse.coo_array.__mro__, *scipy.sparse.csr_matrix.__mro__}:
        for name in _OPERATORS.keys() & vars(kind).keys():
            _replaced.append((kind, name, vars(kind)[name]))
            setattr(kind, name, _either(_OPERATORS[name], vars(kind)[name]))


def _either(traced: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def operator(matrix: Any, other: np.ndarray) -> Any:
        return traced(matrix, other) if is_traced(other) else plain(matrix, other)

    return operator
