"""The covariance of the estimates on the user's scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import scipy

from ..common import Floats, Indices, Mask, TooLargeError
from ..curvature.products import Products
from ..curvature.undetermined import Undetermined
from ..execution.processes import working_on
from ..linalg.dense import norm
from ..linalg.factor import Factor
from ..linalg.ordering import order
from ..linalg.pattern import Pattern
from ..objective import scaling
from ..objective.active_set import ActiveSet, Smooth
from ..objective.core import Objective
from ..plan import MATRIX_LIMIT
from .problem import Fingerprint, Recipe

if TYPE_CHECKING:
    from scipy.sparse import csr_array


Combination = Callable[[Any], Any]  # of the rows of a matrix, dense or sparse
_SOLVES_AT_ONCE = 16  # whose results share a pass over the rows, if they need one
_ROUNDING = 1e-12  # of the largest eigenvalue of a matrix of correlations


def refuse_if_huge(size: int, what: str) -> None:
    if size > MATRIX_LIMIT:
        raise TooLargeError(
            f"{what} of {size:,} parameters needs a dense matrix of {8 * size**2 / 2**30:.1f} GiB. "
            "Use ml.delta(fit, lambda p: p['beta']) for the standard errors that you need."
        )


def by_blocks(columns: Floats, block: Indices) -> "csr_array":
    """A sparse matrix in which each block has a copy of these columns for its own rows."""
    rows, width = np.nonzero(columns), columns.shape[1]
    places = rows[0], block[rows[0]] * width + rows[1]
    shape = len(columns), (block.max() + 1) * width
    return scipy.sparse.csr_array((columns[rows], places), shape=shape)


class Estimability(NamedTuple):
    """Entries that have no standard error, though some combinations of them do."""

    entries: Mask
    undetermined: Undetermined


class Local(NamedTuple):
    """The part of a covariance that comes from each group's own rows."""

    root: "csr_array"  # it adds root @ root.T
    model_root: "csr_array"  # the same from the Hessian, if `root` is a robust one
    free_root: Floats  # that in free coordinates, with a column for each place in a block
    overlap: Floats | None = None  # O adds O Rᵀ + R Oᵀ, for the dense root R from the Hessian


class Precision(NamedTuple):
    """The Hessian in the latent variables, at their mode."""

    entries: Mask
    links: Indices  # the keys of its `Pattern`
    values: Floats  # by slot
    kinds: Indices

    def factor(self) -> Factor:
        return Factor(
            order(Pattern(len(self.kinds), [self.links]), self.kinds, np.inf), self.values
        )


class Conditional(NamedTuple):
    """The covariance of the latent variables given θ, which is the inverse of that."""

    precision: Precision
    factor: Factor
    variances: Floats  # of all the entries

    @classmethod
    def of(cls, precision: Precision, factor: Factor) -> "Conditional":
        variances = np.zeros(len(precision.entries))
        variances[precision.entries] = factor.inverse()[: len(precision.kinds)]
        return cls(precision, factor, variances)

    @property
    def entries(self) -> Mask:
        return self.precision.entries

    def variances_of(self, jacobian: Floats) -> Floats:
        """Only a function of several latent variables needs a solve."""
        rows = jacobian[:, self.entries]
        variances = rows**2 @ self.variances[self.entries]
        for k in np.flatnonzero(np.count_nonzero(rows, axis=1) > 1):
            variances[k] = rows[k] @ self.factor.solve(rows[k])
        return variances

    def among(self, jacobian: Floats) -> Floats:
        rows = jacobian[:, self.entries]
        return rows @ np.array(list(map(self.factor.solve, rows))).T

    def matrix(self) -> Floats:
        columns = np.array(list(map(self.factor.solve, np.eye(self.entries.sum()))))
        return (columns + columns.T) / 2


class _Covariance:
    missing: Mask  # the entries that have no standard error
    estimability: Estimability | None
    unmeasured: Mask | None = None  # those that have one in the model, and none that is robust

    @property
    def unknown(self) -> Mask:
        return self.missing if self.unmeasured is None else self.missing | self.unmeasured

    def estimable(self, jacobian: Floats) -> Mask:
        """Whether the data determine each function, whose gradient is a row."""
        if self.estimability is None:
            return np.ones(len(jacobian), bool)
        return self.estimability.undetermined.estimable(jacobian)

    def has_stderr(self, jacobian: Floats) -> Mask:
        lost = self.missing & (self.estimability is None or ~self.estimability.entries)
        lost = lost if self.unmeasured is None else lost | self.unmeasured
        return ~jacobian[:, lost].any(axis=1) & self.estimable(jacobian)


@dataclass(frozen=True, eq=False)
class Factored(_Covariance):
    """`root @ root.T` plus any `local` or `conditional` part, except for what is `missing`."""

    root: Floats
    missing: Mask
    free_root: Floats  # a root of the inverse Hessian, in free coordinates
    model_root: Floats | None = None  # the same on the user's scale, if `root` is a robust one
    local: Local | None = None
    estimability: Estimability | None = None
    conditional: Conditional | None = None
    unmeasured: Mask | None = None

    @property
    def is_robust(self) -> bool:
        return self.model_root is not None

    @property
    def model_based(self) -> "Factored":
        """The inverse Hessian, whatever this is."""
        local = self.local and self.local._replace(root=self.local.model_root, overlap=None)
        return replace(self, root=self.hessian_root, model_root=None, local=local, unmeasured=None)

    @property
    def factored(self) -> "Factored":
        return self

    @property
    def hessian_root(self) -> Floats:
        return self.root if self.model_root is None else self.model_root

    def with_no_blocks(self, block: Indices) -> "Factored":
        """The inverse Hessian with one dense root, given each free coordinate's `block`."""
        if self.local is None:
            return self
        refuse_if_huge(len(self.root), "The covariance")
        free_root = by_blocks(self.local.free_root, block).toarray()
        used = free_root.any(axis=0)
        root = np.hstack([self.hessian_root, self.local.model_root.toarray()[:, used]])
        free_root = np.hstack([self.free_root, free_root[:, used]])
        return replace(self, root=root, free_root=free_root, model_root=None, local=None)

    def matrix(self) -> Floats:
        refuse_if_huge(len(self.root), "The covariance")
        matrix, local = self.root @ self.root.T, self.local
        if local is not None:
            matrix += (local.root @ local.root.T).toarray()
        if local is not None and local.overlap is not None:
            shared = local.overlap @ self.hessian_root.T
            matrix += shared + shared.T
        if (conditional := self.conditional) is not None:
            matrix[np.ix_(conditional.entries, conditional.entries)] += conditional.matrix()
        return np.where(self.unknown | self.unknown[:, None], np.nan, matrix)

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        spread = self._spread(lambda rows: rows[entries])
        if self.conditional is not None:
            spread = np.sqrt(spread**2 + self.conditional.variances[entries])
        return np.where(self.unknown[entries], np.nan, spread)

    def stderr_of(self, jacobian: Floats) -> Floats:
        sparse = jacobian if self.local is None else scipy.sparse.csr_array(jacobian)
        spread = self._spread(sparse.__matmul__)
        if self.conditional is not None:
            spread = np.sqrt(spread**2 + self.conditional.variances_of(jacobian))
        return np.where(self.has_stderr(jacobian), spread, np.nan)

    def root_of(self, jacobian: Floats) -> Floats:
        """A root of the covariance of some functions, whose gradients are rows."""
        dense, local = jacobian @ self.root, self.local
        if local is None and self.conditional is None:
            return dense  # which has twice the digits that a root of its square would
        matrix = dense @ dense.T
        if local is not None:
            own = scipy.sparse.csr_array(jacobian) @ local.root
            matrix += (own @ own.T).toarray()
        if local is not None and local.overlap is not None:
            shared = jacobian @ local.overlap @ (jacobian @ self.hessian_root).T
            matrix += shared + shared.T
        return _root(matrix + (self.conditional.among(jacobian) if self.conditional else 0))

    def _spread(self, combined: Combination) -> Floats:
        """The standard deviation of each of some combinations of the entries."""
        dense, local = np.asarray(norm(combined(self.root))), self.local
        if local is None:
            return dense
        variance = dense**2 + (combined(local.root) ** 2).sum(axis=1)
        if local.overlap is not None:
            variance += 2 * np.vecdot(combined(local.overlap), combined(self.hessian_root))
        return np.sqrt(variance.clip(0))


@dataclass(eq=False)
class Implicit(_Covariance):
    """H⁻¹ applied on demand by conjugate gradients, for a model too large to factor unasked."""

    recipe: Recipe
    x: Floats
    missing: Mask
    solvable: Mask | None = None  # the free coordinates that are not held; None for all
    estimability: Estimability | None = None
    fingerprint: Fingerprint | None = None
    is_robust = False

    @property
    def fields(self) -> tuple[Any, ...]:
        return self.recipe, self.x, self.missing, self.solvable, self.estimability, self.fingerprint

    @property
    def model_based(self) -> "Implicit":
        return self

    @property
    def order(self) -> int:
        """That of a square matrix as large as its root, which has no columns for an L1's zeros."""
        moving = len(self.missing) if self.solvable is None else self.solvable.sum()
        return int(np.ceil(np.sqrt(len(self.missing) * moving)))

    def _restored(self) -> tuple[Objective, Smooth, Indices, Mask]:
        """The objective, its smooth part, the coordinates of that, and which of them may move."""
        whole = self.recipe.problem().objective
        if self.fingerprint is not None:
            self.fingerprint.check(whole, self.x)
        free = np.ones(whole.size, bool) if self.solvable is None else self.solvable
        if whole.l1_mask is None:
            return whole, whole, np.arange(whole.size), free
        active = ActiveSet(whole, self.x, whole.gradient(self.x))
        return whole, active, active.index, free[active.index]

    @cached_property
    def factored(self) -> Factored:
        refuse_if_huge(self.order, "The covariance, or every standard error,")
        with working_on(self.recipe.options["devices"]):
            whole, smooth, index, free = self._restored()
            units = (np.eye(1, len(index), k)[0] for k in np.flatnonzero(free).tolist())
            hessian = np.array([smooth.product(self.x[index], unit)[free] for unit in units])
            factor, curved = scaling.whitening(hessian.reshape(2 * (free.sum(),)), whole.epsilon)
            free_root = np.zeros((whole.size, curved.sum()))
            known = curved.all() or self.estimability is not None
            free_root[index[free]] = factor[:, curved] if known else np.nan
            root = whole.program.push(whole.context, self.x, free_root)[1]
        return Factored(root, self.missing, free_root, estimability=self.estimability)

    def matrix(self) -> Floats:
        return self.factored.matrix()

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        if isinstance(entries, slice) or "factored" in vars(self):
            return self.factored.stderr(entries)
        stderr = self.stderr_of((entries[:, None] == np.arange(len(self.missing))) * 1.0)
        return np.where(self.missing[entries], np.nan, stderr)

    def stderr_of(self, jacobian: Floats) -> Floats:
        stderr, known = np.full(len(jacobian), np.nan), self.has_stderr(jacobian)
        with working_on(self.recipe.options["devices"]):
            solved = self._solved(jacobian[known])
            batches = iter(lambda: list(islice(solved, _SOLVES_AT_ONCE)), [])
            variances = [self._among(*map(np.array, zip(*each))).diagonal() for each in batches]
        stderr[known] = np.sqrt(np.concatenate([np.empty(0), *variances]))
        return stderr

    def root_of(self, jacobian: Floats) -> Floats:
        with working_on(self.recipe.options["devices"]):
            return _root(self._among(*map(np.array, zip(*self._solved(jacobian)))))

    def _among(self, slopes: Floats, solutions: Floats) -> Floats:
        """The covariance of the functions that have been `_solved` for."""
        return slopes @ solutions.T

    def _solved(self, jacobian: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Each gradient in the free coordinates, and H⁻¹ times that."""
        whole, smooth, index, free = self._restored()
        hessian = Products(smooth.gradient(self.x[index]), smooth, self.x[index])
        for gradient in jacobian:
            slope, solution = np.zeros((2, whole.size))
            slope[index] = whole.program.pull(whole.context, self.x, gradient)[index]
            found = hessian.solve(slope[index], free)
            solution[index] = np.nan if found is None else found
            yield slope, solution


@dataclass(frozen=True, eq=False)
class Recorded(_Covariance):
    """What a file keeps of an `Implicit` one that is too large to factor: the summary's errors."""

    known: dict[int, float]
    missing: Mask
    solvable: Mask | None
    estimability: Estimability | None
    is_robust: bool = False

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        if isinstance(entries, slice) or not self.known.keys() >= set(entries.tolist()):
            self.matrix()
        return np.array([self.known[entry] for entry in np.arange(len(self.missing))[entries]])

    def matrix(self, *_: object) -> NoReturn:
        raise TooLargeError(
            f"The covariance of {len(self.missing):,} parameters was too large to save. Pass the "
            "model and the data to ml.load, and then use ml.delta for the errors that you need."
        )

    stderr_of = root_of = matrix
    factored = model_based = property(matrix)


Covariance = Factored | Implicit | Recorded


def _root(matrix: Floats) -> Floats:
    """Of a covariance, without the directions in which it is only rounding error."""
    if not np.isfinite(matrix).all():
        return matrix
    unit = np.sqrt(np.abs(matrix.diagonal()))
    scale = np.where(unit > 0, unit, 1)
    spread, axes = np.linalg.eigh((matrix + matrix.T) / 2 / scale / scale[:, None])
    return unit[:, None] * axes * np.sqrt(np.where(spread > _ROUNDING * spread[-1], spread, 0))
