"""The covariance of the estimates on the user's scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy

from ..common import Floats, Indices, Mask, TooLargeError
from ..curvature.products import Products
from ..curvature.undetermined import Undetermined
from ..execution.processes import working_on
from ..linalg.dense import norm
from ..matrices import Matrix, row_norms
from ..migrations import former_names
from ..objective import scaling
from ..objective.active_set import ActiveSet
from ..objective.core import Objective
from ..parameters import Layout
from ..plan import MATRIX_LIMIT
from . import precision  # the name `Precision` here belongs to `migrations`
from .atoms import face_at
from .blocks import BlockRoot
from .problem import Fingerprint, Recipe

__getattr__ = former_names(__name__)

Combination = Callable[[Floats], Floats]  # of the rows of a matrix
_SOLVES_AT_ONCE = 16  # whose results share a pass over the rows, if they need one
_NUMBERS_AT_ONCE = 2**22  # in the product of some gradients with a root
_ROUNDING = 1e-12  # of the largest eigenvalue of a matrix of correlations


def refuse_if_huge(size: int, what: str) -> None:
    if size > MATRIX_LIMIT:
        raise TooLargeError(
            f"{what} of {size:,} parameters needs a dense matrix of {8 * size**2 / 2**30:.1f} GiB. "
            "Use ml.delta(fit, lambda p: p['beta']) for the standard errors that you need."
        )


class Estimability(NamedTuple):
    """Entries that have no standard error, though some combinations of them do."""

    entries: Mask
    undetermined: Undetermined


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
    """`root @ root.T` plus any `sparse` part, except for what is `missing`."""

    root: Floats
    missing: Mask
    free_root: Floats  # a root of the inverse Hessian, in free coordinates
    model_root: Floats | None = None  # the same on the user's scale, if `root` is a robust one
    sparse: BlockRoot | precision.Precision | None = None
    estimability: Estimability | None = None
    unmeasured: Mask | None = None

    @property
    def is_robust(self) -> bool:
        return self.model_root is not None

    @property
    def model_based(self) -> "Factored":
        """The inverse Hessian, whatever this is."""
        sparse = self.sparse and self.sparse.bread
        root = self.hessian_root
        return Factored(root, self.missing, self.free_root, None, sparse, self.estimability)

    @property
    def factored(self) -> "Factored":
        return self

    @property
    def hessian_root(self) -> Floats:
        return self.root if self.model_root is None else self.model_root

    @property
    def interior(self) -> Mask | None:
        """The free coordinates that are linked in the `sparse` part, if any are."""
        if not isinstance(self.sparse, precision.Precision):
            return None
        return self.sparse.solved if self.sparse.basis is None else row_norms(self.sparse.basis) > 0

    @property
    def in_coordinates(self) -> bool:
        """Whether any `sparse` part is in the free coordinates, and not in those of a face."""
        return getattr(self.sparse, "basis", None) is None

    @property
    def solvable(self) -> Mask:
        """The free coordinates that are not held, where there are no blocks."""
        moving = np.asarray(self.free_root.any(axis=1))
        return moving if self.interior is None else moving | self.interior

    @property
    def rank(self) -> int:
        """The number of combinations of the free coordinates that have a standard error."""
        return self.free_root.shape[1] + (0 if self.sparse is None else self.sparse.rank)

    def densified(self, layout: Layout) -> "Factored":
        """The inverse Hessian with one dense root, whatever form it was found in."""
        if self.sparse is None or not self.sparse.rank:
            return self
        refuse_if_huge(len(self.root), "The covariance")
        root, free_root = self.sparse.dense_roots(layout)
        return replace(
            self,
            root=np.hstack([self.hessian_root, root]),
            free_root=np.hstack([self.free_root, free_root]),
            model_root=None,
            sparse=None,
        )

    def matrix(self) -> Floats:
        refuse_if_huge(len(self.root), "The covariance")
        in_sparse = None if self.sparse is None else self.sparse.covariance_of()
        matrix = self._covariance(lambda rows: rows, in_sparse)
        return np.where(self.unknown | self.unknown[:, None], np.nan, matrix)

    def stderr(self, entries: Indices | slice = slice(None)) -> Floats:
        in_sparse = None if self.sparse is None else self.sparse.variances[entries]
        spread = self._spread(lambda rows: rows[entries], in_sparse)
        return np.where(self.unknown[entries], np.nan, spread)

    def stderr_of(self, jacobian: Matrix) -> Floats:
        in_sparse = None if self.sparse is None else self.sparse.variances_of(jacobian)
        spread = np.empty(jacobian.shape[0])
        step = _NUMBERS_AT_ONCE // max(self.root.shape[1], 1)
        for start in range(0, len(spread), step):
            some = slice(start, start + step)
            own = None if in_sparse is None else in_sparse[some]
            spread[some] = self._spread(jacobian[some].__matmul__, own)
        return np.where(self.has_stderr(jacobian), spread, np.nan)

    def root_of(self, jacobian: Floats) -> Floats:
        """A root of the covariance of some functions, whose gradients are rows."""
        if self.sparse is None:
            return jacobian @ self.root  # which has twice the digits that a root of its square has
        return _root(self._covariance(jacobian.__matmul__, self.sparse.covariance_of(jacobian)))

    def _covariance(self, combined: Combination, in_sparse: Any) -> Floats:
        """That of some combinations, given the `sparse` part's share of it."""
        root = combined(self.root)
        matrix = root @ root.T
        if self.sparse is None:
            return matrix
        matrix += in_sparse
        if self.sparse.overlap is not None:
            shared = combined(self.sparse.overlap) @ combined(self.hessian_root).T
            matrix += shared + shared.T
        return matrix

    def _spread(self, combined: Combination, in_sparse: Any) -> Floats:
        """The root of its diagonal, given the same of that."""
        dense = np.asarray(norm(combined(self.root)))
        if self.sparse is None:
            return dense
        variance = dense**2 + in_sparse
        if self.sparse.overlap is not None:
            variance += 2 * np.vecdot(combined(self.sparse.overlap), combined(self.hessian_root))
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
    on_a_face: bool = False  # of atoms, which is found again from x
    is_robust = False

    @property
    def fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))

    @property
    def model_based(self) -> "Implicit":
        return self

    @property
    def order(self) -> int:
        """That of a square matrix as large as its root, which has no columns for an L1's zeros."""
        moving = len(self.missing) if self.solvable is None else self.solvable.sum()
        return int(np.ceil(np.sqrt(len(self.missing) * moving)))

    def _restored(self) -> tuple[Objective, Products, Matrix, Mask]:
        """The objective; its smooth part's Hessian and directions, and which of those may move."""
        whole = self.recipe.problem().objective
        if self.fingerprint is not None:
            self.fingerprint.check(whole, self.x)
        free = np.ones(whole.size, bool) if self.solvable is None else self.solvable
        if not self.on_a_face and whole.l1_mask is None:
            identity = scipy.sparse.eye_array(whole.size, format="csr")
            return whole, Products(whole.gradient(self.x), whole, self.x), identity, free
        x = self.x
        face = face_at(whole, x) if self.on_a_face else ActiveSet(whole, x, whole.gradient(x))
        curvature = Products(face.gradient(face.origin), face, face.origin)
        return whole, curvature, face.basis, np.append(free, True)[face.index]

    @cached_property
    def factored(self) -> Factored:
        refuse_if_huge(self.order, "The covariance, or every standard error,")
        with working_on(self.recipe.options["devices"]):
            whole, curvature, basis, free = self._restored()
            units = (np.eye(1, len(free), k)[0] for k in np.flatnonzero(free).tolist())
            product = partial(curvature.objective.product, curvature.x)
            hessian = np.array([product(unit)[free] for unit in units])
            factor, curved = scaling.whitening(hessian.reshape(2 * (free.sum(),)), whole.epsilon)
            known = curved.all() or self.estimability is not None
            free_root = basis[:, free] @ (factor[:, curved] * (1 if known else np.nan))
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
        whole, hessian, basis, free = self._restored()
        for gradient in jacobian:
            slope = whole.program.pull(whole.context, self.x, gradient)
            found = hessian.solve(slope @ basis, free)
            yield slope, slope + np.nan if found is None else basis @ found


@dataclass(frozen=True, eq=False)
class Recorded(_Covariance):
    """What a file keeps of an `Implicit` one that is too large to factor: the summary's errors."""

    known: dict[int, float]
    missing: Mask
    solvable: Mask | None
    estimability: Estimability | None
    is_robust: bool = False
    on_a_face: bool = False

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
