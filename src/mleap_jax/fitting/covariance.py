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
from ..linalg.pattern import NONE
from ..linalg.sparsity import unit_columns
from ..matrices import Matrix
from ..migrations import former_names
from ..objective import scaling
from ..objective.active_set import ActiveSet, Smooth
from ..objective.core import Objective
from ..parameters import Layout
from ..plan import MATRIX_LIMIT
from . import precision
from .problem import Fingerprint, Recipe

if TYPE_CHECKING:
    from scipy.sparse import csr_array

__getattr__ = former_names(__name__)

Combination = Callable[[Any], Any]  # of the rows of a matrix, dense or sparse
_SOLVES_AT_ONCE = 16  # whose results share a pass over the rows, if they need one
_NUMBERS_AT_ONCE = 2**22  # in the product of some gradients with a root
_ROUNDING = 1e-12  # of the largest eigenvalue of a matrix of correlations


def refuse_if_huge(size: int, what: str) -> None:
    if size > MATRIX_LIMIT:
        raise TooLargeError(
            f"{what} of {size:,} parameters needs a dense matrix of {8 * size**2 / 2**30:.1f} GiB. "
            "Use ml.delta(fit, lambda p: p['beta']) for the standard errors that you need."
        )


def by_blocks(columns: Floats, block: Indices) -> "csr_array":
    """A sparse matrix in which each block has a copy of these columns for its own rows."""
    rows = np.nonzero(columns)
    width = columns.shape[1]
    places = rows[0], block[rows[0]] * width + rows[1]
    shape = len(columns), (block.max(initial=0) + 1) * width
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

    def blocks(self, layout: Layout) -> Indices:
        """That of each coordinate, as the columns of its roots number them; or `NONE`."""
        of_coordinate, of_entry = layout.ties()
        entries, columns = self.model_root.nonzero()
        of_tie = np.full(layout.size, NONE)
        of_tie[of_entry[entries]] = columns // self.free_root.shape[1]
        return np.where(self.free_root.any(axis=1), of_tie[of_coordinate], NONE)


class _Covariance:
    missing: Mask  # the entries that have no standard error
    estimability: Estimability | None
    unmeasured: Mask | None = None  # those that have one in the model, and none that is robust

    @property
    def unknown(self) -> Mask:
        return self.missing if self.unmeasured is None else self.missing | self.unmeasured

    def estimable(self, jacobian: Matrix) -> Mask:
        """Whether the data determine each function, whose gradient is a row."""
        if self.estimability is None:
            return np.ones(jacobian.shape[0], bool)
        return self.estimability.undetermined.estimable(jacobian)

    def has_stderr(self, jacobian: Matrix) -> Mask:
        lost = self.missing & (self.estimability is None or ~self.estimability.entries)
        lost = lost if self.unmeasured is None else lost | self.unmeasured
        return ((jacobian[:, lost] != 0).sum(axis=1) == 0) & self.estimable(jacobian)


@dataclass(frozen=True, eq=False)
class Factored(_Covariance):
    """`root @ root.T` plus any `local` or `conditional` part, except for what is `missing`."""

    root: Floats
    missing: Mask
    free_root: Floats  # a root of the inverse Hessian, in free coordinates
    model_root: Floats | None = None  # the same on the user's scale, if `root` is a robust one
    local: Local | None = None
    estimability: Estimability | None = None
    conditional: precision.Precision | None = None
    unmeasured: Mask | None = None

    @property
    def is_robust(self) -> bool:
        return self.model_root is not None

    @property
    def model_based(self) -> "Factored":
        """The inverse Hessian, whatever this is."""
        local = self.local and self.local._replace(root=self.local.model_root, overlap=None)
        conditional = self.conditional
        if isinstance(conditional, precision.RobustPrecision):
            conditional = conditional.bread
        root = self.hessian_root
        return Factored(
            root, self.missing, self.free_root, None, local, self.estimability, conditional
        )

    @property
    def _overlap(self) -> Floats | None:
        if isinstance(self.conditional, precision.RobustPrecision):
            return self.conditional.overlap
        return None if self.local is None else self.local.overlap

    @property
    def factored(self) -> "Factored":
        return self

    @property
    def hessian_root(self) -> Floats:
        return self.root if self.model_root is None else self.model_root

    @property
    def interior(self) -> Mask | None:
        """The free coordinates whose covariance is the `conditional` part, if any is."""
        return None if self.conditional is None else self.conditional.solved

    @property
    def solvable(self) -> Mask:
        """The free coordinates that are not held, where there are no blocks."""
        moving = np.asarray(self.free_root.any(axis=1))
        return moving if self.interior is None else moving | self.interior

    @property
    def rank(self) -> int:
        """The number of combinations of the free coordinates that have a standard error."""
        in_blocks = 0 if self.local is None else len(np.unique(self.local.model_root.indices))
        in_interior = 0 if self.interior is None else int(self.interior.sum())
        return self.free_root.shape[1] + in_blocks + in_interior

    def densified(self, layout: Layout) -> "Factored":
        """The inverse Hessian with one dense root, whatever form it was found in."""
        local = self.local
        conditional = self.conditional
        if local is None and self.interior is None:
            return self
        refuse_if_huge(len(self.root), "The covariance")
        if local is not None:
            free_root = by_blocks(local.free_root, local.blocks(layout))
            used = np.unique(free_root.indices)
            free_root = free_root[:, used].toarray()
            root = local.model_root[:, used].toarray()
        elif conditional is not None and conditional.solved is not None:
            free_root = conditional.factor.coloured(unit_columns(conditional.solved).T).T
            root = conditional.jacobian @ free_root
        return replace(
            self,
            root=np.hstack([self.hessian_root, root]),
            free_root=np.hstack([self.free_root, free_root]),
            model_root=None,
            local=None,
            conditional=None,
        )

    def matrix(self) -> Floats:
        refuse_if_huge(len(self.root), "The covariance")
        matrix = self.root @ self.root.T
        local = self.local
        if local is not None:
            matrix += (local.root @ local.root.T).toarray()
        if self._overlap is not None:
            shared = self._overlap @ self.hessian_root.T
            matrix += shared + shared.T
        if self.conditional is not None:
            matrix += self.conditional.covariance_of()
        return np.where(self.unknown | self.unknown[:, None], np.nan, matrix)

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        linked = None if self.conditional is None else self.conditional.variances[entries]
        spread = self._spread(lambda rows: rows[entries], linked)
        return np.where(self.unknown[entries], np.nan, spread)

    def stderr_of(self, jacobian: Matrix) -> Floats:
        rows = jacobian if self.local is None else scipy.sparse.csr_array(jacobian)
        linked = None if self.conditional is None else self.conditional.variances_of(jacobian)
        spread = np.empty(rows.shape[0])
        step = _NUMBERS_AT_ONCE // max(self.root.shape[1], 1)
        for start in range(0, len(spread), step):
            some = slice(start, start + step)
            spread[some] = self._spread(
                rows[some].__matmul__, linked if linked is None else linked[some]
            )
        return np.where(self.has_stderr(jacobian), spread, np.nan)

    def root_of(self, jacobian: Floats) -> Floats:
        """A root of the covariance of some functions, whose gradients are rows."""
        dense = jacobian @ self.root
        local = self.local
        if local is None and self.conditional is None:
            return dense  # which has twice the digits that a root of its square would
        matrix = dense @ dense.T
        if local is not None:
            own = scipy.sparse.csr_array(jacobian) @ local.root
            matrix += (own @ own.T).toarray()
        if self._overlap is not None:
            shared = jacobian @ self._overlap @ (jacobian @ self.hessian_root).T
            matrix += shared + shared.T
        if self.conditional is not None:
            matrix += self.conditional.covariance_of(jacobian)
        return _root(matrix)

    def _spread(self, combined: Combination, linked: Floats | None) -> Floats:
        """The standard deviations of some combinations, given their `conditional` variances."""
        dense = np.asarray(norm(combined(self.root)))
        if self.local is None and linked is None:
            return dense
        variance = dense**2
        if linked is not None:
            variance += linked
        if self.local is not None:
            variance += (combined(self.local.root) ** 2).sum(axis=1)
        if self._overlap is not None:
            variance += 2 * np.vecdot(combined(self._overlap), combined(self.hessian_root))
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
        stderr = np.full(len(jacobian), np.nan)
        known = self.has_stderr(jacobian)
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
