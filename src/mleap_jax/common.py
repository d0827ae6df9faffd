"""Types, exceptions and argument checks that every layer uses."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any
Array: TypeAlias = Any  # NumPy on the host, JAX inside a compiled function


class ConvergenceWarning(UserWarning):
    """A fit, or something computed from fits, did not reach a proper optimum."""


class TooLargeError(MemoryError, ValueError):
    """A request that would not fit in memory, refused before it is tried."""


@contextmanager
def full_precision() -> Iterator[None]:
    """Float64 and unrounded products, for this thread only.

    NumPy's warnings are off too: solvers and probes meet overflow on purpose, and test for it.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield


def namespace(array: Array) -> Any:
    """`jax.numpy` inside a compiled function, and NumPy, which is far quicker, outside one."""
    return jnp if isinstance(array, jax.core.Tracer) else np


def whole_number(name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    return number


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")


def listing(items: Sequence[Any] | Array, most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def power_of_two(at_least: float) -> int:
    return 1 << max(int(np.ceil(at_least)) - 1, 0).bit_length()
