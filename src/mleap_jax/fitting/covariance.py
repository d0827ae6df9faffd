"""The covariance of the estimates on the user's scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Array, TooLargeError, full_precision
from ..objective import scaling
from ..objective.core import Objective
from ..objective.face import Smooth
from ..objective.program import Program

DENSE_COVARIANCE_LIMIT = 10_000  # parameters; that matrix takes 800 MB


def refuse_if_huge(size: int, what: str) -> None:
    if size > DENSE_COVARIANCE_LIMIT:
        raise TooLargeError(
            f"{what} of {size:,} parameters needs a dense matrix of {8 * size**2 / 2**30:.1f} GiB. "
            "Use ml.delta(fit, lambda p: p['beta']) for the standard errors that you need."
        )


def push(objective: Objective, x: Array, directions: Array) -> tuple[Array, Array]:
    """The user's flat parameters at `x`, and the free `directions` on their scale."""
    program, used = objective.program, directions.shape[1]
    if program.plain:
        return x, directions
    # A few widths only, so that little is compiled.
    width = len(x) if len(x) <= 64 else 64 * -(-used // 64)
    padded = np.zeros((len(x), max(width, used, 1)))
    padded[:, :used] = directions
    theta, moved = program.compiled(Program.pushed)(objective.context.anchor, x, padded)
    return np.asarray(theta), np.asarray(moved)[:, :used]


@dataclass(frozen=True, eq=False)
class Factored:
    """`root @ root.T`, except for the entries that have no standard error."""

    root: Array
    missing: Array  # a mask of those entries
    free_root: Array  # a root of the inverse Hessian, in free coordinates
    model_root: Array | None = None  # the same on the user's scale, if `root` is a robust one

    @property
    def dense(self) -> "Factored":
        return self

    @property
    def hessian_root(self) -> Array:
        return self.root if self.model_root is None else self.model_root

    def matrix(self) -> Array:
        refuse_if_huge(len(self.root), "The covariance")
        return np.where(self.missing | self.missing[:, None], np.nan, self.root @ self.root.T)

    def stderr(self, entries: Array | slice = slice(None)) -> Array:
        return np.where(self.missing[entries], np.nan, np.linalg.norm(self.root[entries], axis=1))

    def stderr_of(self, jacobian: Array) -> Array:
        undefined = jacobian[:, self.missing].any(axis=1)
        return np.where(undefined, np.nan, np.linalg.norm(jacobian @ self.root, axis=1))


@dataclass(eq=False)
class Implicit:
    """H⁻¹ applied on demand by conjugate gradients, for a model too large to factor unasked."""

    objective: Smooth
    x: Array
    missing: Array
    pull: Callable[[Array], Array]  # a gradient in θ as a gradient in x
    factored: Callable[[Array], Factored]

    @cached_property
    def dense(self) -> Factored:
        refuse_if_huge(len(self.missing), "The covariance, or every standard error,")
        size = len(self.x)
        with full_precision():
            hessian = np.array(
                [self.objective.product(self.x, np.eye(1, size, k)[0]) for k in range(size)]
            )
            root, complete = scaling.whitening(hessian, self.objective.epsilon)
            return self.factored(root if complete else root * np.nan)

    def matrix(self) -> Array:
        return self.dense.matrix()

    def stderr(self, entries: Array | slice = slice(None)) -> Array:
        if isinstance(entries, slice) or "dense" in vars(self):
            return self.dense.stderr(entries)
        return self.stderr_of((entries[:, None] == np.arange(len(self.missing))) * 1.0)

    def stderr_of(self, jacobian: Array) -> Array:
        stderr = np.full(len(jacobian), np.nan)
        with full_precision():
            unit = scaling.units(self.objective, self.x)
            for k in np.flatnonzero(~jacobian[:, self.missing].any(axis=1)):
                right = self.pull(jacobian[k])
                solution = scaling.conjugate_gradients(
                    lambda v: self.objective.product(self.x, v), right, unit
                )
                stderr[k] = np.nan if solution is None else np.sqrt(right @ solution)
        return stderr
