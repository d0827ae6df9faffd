"""Choosing a polynomial's degree. It does without scikit-learn, which is slow to import."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..alignment import refuse_unaligned
from ..common import Floats, Indices
from ..data import as_floats
from .curves import CurveFitter, evaluate

_TERMS_STEP = 16  # tracing for another number of terms takes longer than fitting this many


@dataclass(frozen=True, eq=False)
class ErrorCurve:
    """Mean squared errors, one for each degree."""

    degrees: Indices
    train: Floats
    test: Floats

    @property
    def best_degree(self) -> int:
        return int(self.degrees[np.argmin(self.test)])


def error_curve(
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    y_test: ArrayLike,
    degrees: Iterable[int],
    **options: Any,
) -> ErrorCurve:
    """Mean squared training and test error by degree; `options` are `PolynomialRegression`'s."""
    fitters = [CurveFitter(degree, **options, _step=_TERMS_STEP) for degree in degrees]
    if not fitters:
        raise ValueError("`degrees` is empty.")
    refuse_unaligned(x, "`x`", y=y)
    refuse_unaligned(x_test, "`x_test`", y_test=y_test)
    train = _checked(x=x, y=y)
    test = _checked(x_test=x_test, y_test=y_test)
    names = [
        [n for n in getattr(part, "columns", ()) if isinstance(n, str)] for part in (x, x_test)
    ]
    if train[0].shape[1] != test[0].shape[1] or (all(names) and names[0] != names[1]):
        raise ValueError("`x_test` must have the columns of `x`, in the same order.")
    curves = [fitter.fit(*train, np.ones(len(train[1]))) for fitter in fitters]
    errors = (
        [np.mean((b - evaluate(c.basis, a, c.coef, c.in_basis)) ** 2) for c in curves]
        for a, b in (train, test)
    )
    return ErrorCurve(np.array([fitter.degree for fitter in fitters]), *map(np.array, errors))


def _checked(**given: ArrayLike) -> tuple[Floats, Floats]:
    """A matrix and a vector, of equal lengths and finite."""
    arrays = []
    for name, value in given.items():
        array = as_floats(value, f"`{name}`")
        if array.ndim not in (1, 2) or not array.size:
            raise ValueError(f"`{name}` must be a vector or a matrix, not of shape {array.shape}.")
        bad = np.argwhere(~np.isfinite(array))
        if len(bad):
            raise ValueError(f"`{name}` must be finite, with no NaN, but row {bad[0, 0]} is not.")
        arrays.append(array.reshape(len(array), -1))
    x, y = arrays
    if y.shape != (len(x), 1):
        raise ValueError("`{1}` must have one value for each row of `{0}`.".format(*given))
    return x, y[:, 0]
