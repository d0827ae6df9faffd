"""The covariance of the estimates on the user's scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask, TooLargeError, full_precision
from ..linalg import norm
from ..objective import scaling
from ..objective.active_set import ActiveSet, Smooth
from ..objective.core import Objective
from ..plan import MATRIX_LIMIT
from .problem import Recipe


def refuse_if_huge(size: int, what: str) -> None:
    if size > MATRIX_LIMIT:
        raise TooLargeError(
            f"{what} of {size:,} parameters needs a dense matrix of {8 * size**2 / 2**30:.1f} GiB. "
            "Use ml.delta(fit, lambda p: p['beta']) for the standard errors that you need."
        )


@dataclass(frozen=True, eq=False)
class Factored:
    """`root @ root.T`, except for the entries that have no standard error."""

    root: Floats
    missing: Mask  # a mask of those entries
    free_root: Floats  # a root of the inverse Hessian, in free coordinates
    model_root: Floats | None = None  # the same on the user's scale, if `root` is a robust one

    @property
    def dense(self) -> "Factored":
        return self

    @property
    def hessian_root(self) -> Floats:
        return self.root if self.model_root is None else self.model_root

    def matrix(self) -> Floats:
        refuse_if_huge(len(self.root), "The covariance")
        return np.where(self.missing | self.missing[:, None], np.nan, self.root @ self.root.T)

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        return np.where(self.missing[entries], np.nan, norm(self.root[entries]))

    def stderr_of(self, jacobian: Floats) -> Floats:
        undefined = jacobian[:, self.missing].any(axis=1)
        return np.where(undefined, np.nan, norm(jacobian @ self.root))


@dataclass(eq=False)
class Implicit:
    """H⁻¹ applied on demand by conjugate gradients, for a model too large to factor unasked."""

    recipe: Recipe
    x: Floats
    missing: Mask

    def _restored(self) -> tuple[Objective, Smooth, Indices]:
        """The objective, its smooth part, and the coordinates of that."""
        whole = self.recipe.objective()
        if whole.kinked is None:
            return whole, whole, np.arange(whole.size)
        active = ActiveSet(whole, self.x, whole.gradient(self.x))
        return whole, active, active.index

    @cached_property
    def dense(self) -> Factored:
        refuse_if_huge(len(self.missing), "The covariance, or every standard error,")
        with full_precision():
            whole, smooth, index = self._restored()
            units = (np.eye(1, len(index), k)[0] for k in range(len(index)))
            hessian = np.array([smooth.product(self.x[index], unit) for unit in units])
            factor, complete = scaling.whitening(hessian, whole.epsilon)
            free_root = np.zeros((whole.size, len(index)))
            free_root[index] = factor if complete else np.nan
            root = whole.program.push(whole.context, self.x, free_root)[1]
        return Factored(root, self.missing, free_root)

    def matrix(self) -> Floats:
        return self.dense.matrix()

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        if isinstance(entries, slice) or "dense" in vars(self):
            return self.dense.stderr(entries)
        return self.stderr_of((entries[:, None] == np.arange(len(self.missing))) * 1.0)

    def stderr_of(self, jacobian: Floats) -> Floats:
        stderr = np.full(len(jacobian), np.nan)
        with full_precision():
            whole, smooth, index = self._restored()
            z = self.x[index]
            unit = scaling.units(smooth, z)
            for k in np.flatnonzero(~jacobian[:, self.missing].any(axis=1)):
                right = whole.program.pull(whole.context, self.x, jacobian[k])[index]
                solution = scaling.conjugate_gradients(lambda v: smooth.product(z, v), right, unit)
                stderr[k] = np.nan if solution is None else np.sqrt(right @ solution)
        return stderr
