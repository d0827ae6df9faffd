"""JAX's elementwise primitives in NumPy. Their operands broadcast as NumPy's do."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ..tracing.jaxprs import aval
from .special import SPECIAL

Operation = Callable[..., Any]


def elementwise(eqn: JaxprEqn) -> Operation | None:
    """The function that does what `eqn` does, or None if there is no elementwise one."""
    name = eqn.primitive.name
    dtype = aval(eqn.outvars[0]).dtype
    if name in SPECIAL:
        return lambda *operands: np.asarray(SPECIAL[name](*operands), dtype)
    if name in _BY_EQUATION:
        return _BY_EQUATION[name](eqn, dtype)
    return _PLAIN.get(name)


def _divide(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    if dtype.kind not in "iu":
        return operator.truediv
    # Towards zero. XLA sets every bit of a quotient by zero.
    return lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    return np.fmod if dtype.kind == "f" else lambda a, b: np.where(b == 0, a, np.fmod(a, b))


def _power(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    return partial(np.power, dtype=dtype)


def _integer_power(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    """By repeated squaring, as XLA does it; `np.power` is many times slower."""

    def power(x: np.ndarray, exponent: int) -> np.ndarray:
        if exponent < 2:
            return x if exponent == 1 else 1 / power(x, -exponent) if exponent else np.ones_like(x)
        half = power(x * x, exponent // 2)
        return half * x if exponent % 2 else half

    return partial(power, exponent=eqn.params["y"])


def _convert(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    source = aval(eqn.invars[0]).dtype
    if source.kind == "f" and dtype.kind in "iu":  # XLA saturates, and makes NaN zero
        span = np.iinfo(dtype)
        return lambda x: np.where(
            x >= span.max, span.max, np.fmax(np.nan_to_num(x), span.min).astype(dtype)
        )
    if source.kind == "c" and dtype.kind != "c":
        return None
    return operator.methodcaller("astype", dtype)


def _bitcast(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    same_width = aval(eqn.invars[0]).dtype.itemsize == dtype.itemsize
    return operator.methodcaller("view", dtype) if same_width else None


def _shift_right(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    unsigned = f"u{dtype.itemsize}"
    return lambda x, bits: (x.view(unsigned) >> bits.view(unsigned)).view(dtype)


def _select(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    if len(eqn.invars) == 3:
        return lambda which, no, yes: np.where(which, yes, no)
    return lambda which, *cases: np.choose(which, cases, mode="clip")


def _round(eqn: JaxprEqn, dtype: np.dtype) -> Operation | None:
    to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint if to_even else None


def _sinpi(x: np.ndarray) -> np.ndarray:
    nearest = np.rint(x)
    return np.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def _polynomial(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    *lower, leading = coefficients
    return reduce(lambda total, c: total * x + c, lower[::-1], leading + np.zeros_like(x))


_BY_EQUATION: dict[str, Callable[[JaxprEqn, np.dtype], Operation | None]] = {
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "integer_pow": _integer_power,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "shift_right_logical": _shift_right,
    "select_n": _select,
    "round": _round,
}

# Python's operators are ten times as quick as NumPy's functions on single numbers.
_OPERATORS = "add sub mul neg abs eq ne lt le gt ge xor"
_SAME_NAME = (
    "sign floor ceil square sqrt cbrt exp exp2 expm1 log log2 log1p nextafter real imag conj "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_PLAIN: dict[str, Operation] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "max": np.maximum,
    "min": np.minimum,
    "is_finite": np.isfinite,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(0.5 - abs(x - 2 * np.rint(x / 2))),
    # The total order that sorting uses, in which NaN comes last.
    "lt_to": lambda a, b: (a < b) | ((a == a) & (b != b)),
    "le_to": lambda a, b: (a <= b) | (b != b),
}
