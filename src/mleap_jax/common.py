"""Types, exceptions and argument checks that every layer uses."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from statistics import NormalDist
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from numpy.typing import NDArray

PyTree: TypeAlias = Any  # as in JAX, which has no type for it
Floats: TypeAlias = NDArray[np.floating[Any]]
Indices: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
# In code that runs both on the host and under a trace.
Array: TypeAlias = np.ndarray | jax.Array
X = TypeVar("X", bound=Array)  # the same, where what comes out is of the kind that went in
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")

_MOST_NUMBERS = 2**28  # in a result, which takes 2 GiB, and as much again while it is made


class ConvergenceWarning(UserWarning):
    """A fit, or something computed from fits, did not reach a proper optimum."""


class DataWarning(UserWarning):
    """The category for doubts about data. What would give a wrong number is an error instead."""


class TooLargeError(MemoryError, ValueError):
    """A request that would not fit in memory, refused before it is tried."""


# JAX's trial forms of custom derivatives and checkpoints are opaque, and would hide the structure
# within them. It has no public switch for one thread.
_CLASSIC: dict[Any, Any] = {
    getattr(config, trial): False
    for trial in ("custom_jvp3", "custom_vjp3", "remat3")
    if hasattr(config, trial)
}

# Products are not rounded. Alarms for overflow are off: solvers and probes meet it on purpose, and
# test for it. Promotion follows the standard rules, which the library's own arithmetic relies on.
_ARITHMETIC: dict[Any, Any] = {
    jax.default_matmul_precision: "highest",
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.numpy_dtype_promotion: "standard",
    jax.numpy_rank_promotion: "allow",
    **_CLASSIC,
}


@contextmanager
def _configured(settings: Mapping[Any, Any], **errors: Any) -> Iterator[None]:
    with ExitStack() as stack, np.errstate(**errors):
        for setting, value in settings.items():
            stack.enter_context(setting(value))
        yield


def classic_primitives() -> AbstractContextManager[None]:
    return _configured(_CLASSIC)


def plain_arithmetic() -> AbstractContextManager[None]:
    """The library's settings in the caller's precision, for this thread only."""
    return _configured(_ARITHMETIC, all="ignore")


@contextmanager
def full_precision() -> Iterator[None]:
    """The same in float64, outside any transform or mesh of the caller's."""
    with (
        _configured({jax.enable_x64: True, **_ARITHMETIC}, all="ignore"),
        jax.core.eval_context(),
        jax.set_mesh(None),
    ):
        yield


def with_present_settings(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, to be called under the settings that hold now, whatever holds then."""
    settings: list[Any] = [jax.enable_x64, jax.default_device, *_ARITHMETIC]
    return _configured({each: each.value for each in settings}, **np.geterr())(function)


def namespace(array: Array | float) -> ModuleType:
    """NumPy for its own arrays and numbers, and `jax.numpy` for JAX's."""
    return np if isinstance(array, (np.ndarray, np.generic, float, int)) else jnp


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def refuse_traced(values: PyTree, what: str) -> None:
    if any(map(is_traced, jax.tree.leaves(values))):
        raise TypeError(
            f"{what} is traced by `jax.jit`, `vmap` or `grad`, but a fit makes its decisions in "
            "Python and needs real numbers. Inside a transform, use `ml.argmin(model, init, data)`."
        )


def whole_number(name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    return number


def refuse_numbers(count: float, what: str, remedy: str) -> None:
    if count > _MOST_NUMBERS:
        raise TooLargeError(f"{what} would not fit in memory. {remedy}")


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")


def critical_value(level: float) -> float:
    """The z for which ±z holds `level` of a standard Normal."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def listing(items: Sequence[object] | np.ndarray, most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def power_of_two(at_least: float) -> int:
    return 1 << max(int(np.ceil(at_least)) - 1, 0).bit_length()


def bucket(length: int, least_step: int = 1) -> int:
    """`length` rounded up to one of four sizes per octave, so that near lengths share a kernel."""
    step = max(1 << max(int(length).bit_length() - 3, 0), least_step)
    return -(-int(length) // step) * step
