"""Gaussian Markov random fields: Normal densities whose precision is sparse."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import ArrayLike

from .common import TooLargeError, refuse_traced
from .linalg.factor import LOG_ROOT_TWO_PI
from .linalg.pattern import TooDenseError
from .linalg.pencil import Pencil
from .sparse import as_csr, is_sparse
from .tracing.determinants import log_determinant_p

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROUNDINGS = 10  # in an entry of a matrix that has been computed


def gmrf(*matrices: Any) -> "Field":
    """`density(u, *coefficients)`, the Normal log-density of precision Σ coefficientₖ · matrixₖ.

    It has mean zero, is flat along the null space that the matrices share, and is normalised on
    the rest. Use it in `ml.Latent`'s `log_density`, or in `log_prior`.

    Args:
        matrices: symmetric and of one size, sparse or dense. Their sum must be positive
            semi-definite at the coefficients that are used. They are copied.
    """
    if not matrices:
        raise TypeError("`ml.gmrf` needs at least one matrix.")
    refuse_traced(matrices, "A matrix of `ml.gmrf`")
    given = [each if is_sparse(each) else np.asarray(each) for each in matrices]
    epsilon = _ROUNDINGS * max(map(_rounding, given))
    checked = [_symmetric(each, k, given[0].shape, epsilon) for k, each in enumerate(given)]
    try:
        return Field(Pencil(checked, epsilon))
    except TooDenseError as error:
        raise TooLargeError(f"The entries of `ml.gmrf` are too entangled: {error}.") from None
    except np.linalg.LinAlgError:
        raise ValueError(
            "The matrix of `ml.gmrf` is not positive semi-definite. It must be a precision, such "
            "as D − W for an adjacency matrix W with row sums D."
        ) from None


class Field:
    """What `gmrf` returns."""

    def __init__(self, pencil: Pencil) -> None:
        self._pencil = pencil

    def __call__(self, u: ArrayLike, *coefficients: ArrayLike) -> jax.Array:
        pencil = self._pencil
        pattern = pencil.pattern
        u = jnp.asarray(u, float)
        if u.size != pattern.size:
            raise ValueError(
                f"The matrices of `ml.gmrf` have size {pattern.size:,}, but the field has shape "
                f"{u.shape}."
            )
        each = [jnp.asarray(coefficient, float).ravel() for coefficient in coefficients]
        if [coefficient.size for coefficient in each] != [1] * len(pencil.values):
            raise ValueError(
                f"`ml.gmrf` was given {len(pencil.values)} matrices, and its density takes one "
                f"number as the coefficient of each, not sizes {[c.size for c in each]}."
            )
        weights = jnp.concatenate(each)
        if len(weights) == 1:
            at_one = float(pencil.derivative(np.ones(1), None, 0)) if pencil.rank else 0.0
            log_determinant = pencil.rank * jnp.log(weights[0]) + at_one
        else:
            log_determinant = log_determinant_p.bind(weights, pencil=pencil, order=0)
        normaliser = log_determinant / 2 - pencil.rank * LOG_ROOT_TWO_PI
        return normaliser - self._quadratic(u.ravel(), weights) / 2

    def _quadratic(self, u: jax.Array, weights: jax.Array) -> jax.Array:
        """uᵀQu, from differences along the links, so that a field's level does not cancel."""
        pattern = self._pencil.pattern
        values = self._pencil.values
        row_sums = np.array([pattern.matrix(each).sum(axis=1) for each in values])
        steps = u[np.int32(pattern.rows)] - u[np.int32(pattern.columns)]
        at_links = weights @ values[:, pattern.size : -1].copy()
        return (weights @ row_sums * u**2).sum() - (at_links * steps**2).sum()


def _rounding(matrix: Any) -> float:
    """That of float32, if the entries have been rounded to it, as small whole numbers have not."""
    entries = matrix.tocoo().data if is_sparse(matrix) else matrix
    is_narrow = matrix.dtype == np.float32
    is_rounded = is_narrow and (np.frexp(entries)[0] * 2**16 % 1).any()
    return float(np.finfo(np.float32 if is_rounded else float).eps)


def _symmetric(given: Any, number: int, shape: tuple[int, ...], epsilon: float) -> "csr_array":
    name = f"Matrix {number} of `ml.gmrf`"
    if given.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {given.dtype}.")
    if given.ndim != 2 or given.shape[0] != given.shape[1] or not given.shape[0]:
        raise ValueError(f"{name} must be square, but it has shape {given.shape}.")
    if given.shape != shape:
        raise ValueError(
            f"{name} has shape {given.shape}, and must have the first's size, {shape}."
        )
    matrix = as_csr(scipy.sparse.csr_array(given), name)
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{name} has entries that are not finite.")
    sizes = np.sqrt(abs(matrix).max(axis=1).toarray().ravel())
    skew = abs(matrix - matrix.T).tocoo()
    for k in np.flatnonzero(skew.data > np.sqrt(epsilon) * sizes[skew.row] * sizes[skew.col])[:1]:
        row, column = int(skew.row[k]), int(skew.col[k])
        raise ValueError(
            f"{name} is not symmetric: it has {matrix[row, column]:.6g} at {row, column} and "
            f"{matrix[column, row]:.6g} at {column, row}. Use adjacencies whose rows have not been "
            "standardised, and list each pair of neighbours both ways."
        )
    return (matrix + matrix.T) / 2
