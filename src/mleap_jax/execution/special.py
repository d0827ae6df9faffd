"""The special functions that likelihoods use most, with no wait for SciPy.

Importing `scipy.special` takes longer than a small fit does, so it serves only the rare functions,
and the arguments for which the short forms here do not hold.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from ..common import Floats

# The recurrences move x up by this much, from where these Bernoulli numbers, B₂ to B₁₆, give
# float64's precision (Abramowitz and Stegun, 6.3.18 and 6.4.12).
_SHIFT = 10
_BERNOULLI = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510])
_LARGEST = 1e300  # beyond it the standard library's log-gamma may raise an overflow


def _by_scipy(name: str, *arguments: Floats) -> Floats:
    return getattr(scipy.special, name)(*arguments)


def _each(function: Callable[[float], float], x: Floats) -> Floats:
    return np.fromiter(map(function, x.ravel().tolist()), float, x.size).reshape(x.shape)


def _for_positive(function: Callable[[Floats], Floats], name: str, *arguments: Floats) -> Floats:
    """`function` of the last argument where that is positive, and SciPy's `name` elsewhere."""
    x = np.asarray(arguments[-1], float)
    unusual = (x <= 0) | (x > _LARGEST)
    if not unusual.any():
        return function(x)
    result = np.where(unusual, _by_scipy(name, *arguments), function(np.where(unusual, 1, x)))
    return np.where(x == -np.inf, np.inf, result) if name == "gammaln" else result  # as in XLA


def _series(coefficients: Floats, square: Floats) -> Floats:
    total = 0 * square
    for coefficient in coefficients[::-1]:
        total = (total + coefficient) * square
    return total


def _digamma(x: Floats) -> Floats:
    far = x + _SHIFT
    orders = 2 * np.arange(1, len(_BERNOULLI) + 1)
    asymptotic = np.log(far) - 0.5 / far - _series(_BERNOULLI / orders, 1 / (far * far))
    return asymptotic - (1 / np.add.outer(np.arange(_SHIFT), x)).sum(axis=0)


def _trigamma(x: Floats) -> Floats:
    far = x + _SHIFT
    asymptotic = (1 + 0.5 / far + _series(_BERNOULLI, 1 / (far * far))) / far
    return asymptotic + np.square(1 / np.add.outer(np.arange(_SHIFT), x)).sum(axis=0)


def _polygamma(order: Floats, x: Floats) -> Floats:
    if (order != 1).any():
        return _by_scipy("polygamma", order, x)
    return _for_positive(_trigamma, "polygamma", order, x * order)


# By the name of JAX's primitive.
SPECIAL: dict[str, Callable[..., Floats]] = {
    "erf": partial(_each, math.erf),
    "erfc": partial(_each, math.erfc),
    "lgamma": partial(_for_positive, partial(_each, math.lgamma), "gammaln"),
    "digamma": partial(_for_positive, _digamma, "digamma"),
    "polygamma": _polygamma,
    "erf_inv": partial(_by_scipy, "erfinv"),
    "zeta": partial(_by_scipy, "zeta"),
    "igamma": partial(_by_scipy, "gammainc"),
    "igammac": partial(_by_scipy, "gammaincc"),
    "regularized_incomplete_beta": partial(_by_scipy, "betainc"),
    "bessel_i0e": partial(_by_scipy, "i0e"),
    "bessel_i1e": partial(_by_scipy, "i1e"),
}
