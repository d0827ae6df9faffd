"""A likelihood and a prior, and the loss that they make."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .caches import EXECUTABLES, Budget, Cache
from .common import Array, PyTree, whole_number
from .constraints import Constraint
from .data import convert
from .datasets import Dataset, Part, Parts, Section, named
from .labels import Headings, labels_in, with_columns
from .names import Catalogue, Labels, Names, as_tuple, labelled
from .sparse import Compressed
from .tracing.sparse import on_sparse_rows
from .tracing.traced import mended, trace

LogPrior = Callable[[PyTree], Array]

_PROGRAMS = 64  # for one model; a joint one has a program for each length of its data
_MOST_NODES = 100  # the outer weights of a longer rule are below 1e-80, and add nothing


class _Call(NamedTuple):
    """What `Model.loss` compiles in of one section."""

    part: Part
    joint: bool
    headings: Headings
    sparse: tuple[tuple[int, str, int], ...]  # the position, label and width of each such column

    @classmethod
    def of(cls, section: Section) -> "_Call":
        table = section.table
        sparse = tuple((k, table.labels[k], each.shape[1]) for k, each in table.sparse.items())
        return cls(section.part, section.joint, table.headings, sparse)


@dataclass(frozen=True, eq=False)
class Latent:
    """Leaves u that are integrated out: random effects, states, or REML's coefficients.

    The loss becomes −log ∫ exp(−Σ wᵢ · nll(θ, u, rowᵢ) + log_density(θ, u)) du − log_prior(θ).

    Args:
        on: the names of those leaves.
        log_density: their joint log-density, from all the parameters. It is flat in a leaf that
            it does not use.
        nodes: 1 is Laplace's approximation. More is adaptive Gauss–Hermite quadrature with so
            many in each dimension, for independent blocks of up to three numbers.
    """

    on: Names
    log_density: LogPrior
    _: KW_ONLY
    nodes: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.on, Iterable) or not (names := as_tuple(self.on, "on")):
            raise TypeError(f"`on` must name the latent leaves, such as 'u', not {self.on!r}.")
        object.__setattr__(self, "on", self.on if isinstance(self.on, str) else names)
        if not callable(self.log_density):
            raise TypeError(
                f"`log_density` must be a function of the parameters, not {self.log_density!r}. "
                "A flat density is `lambda p: 0.0`."
            )
        object.__setattr__(self, "nodes", whole_number("nodes", self.nodes))
        if self.nodes > _MOST_NODES:
            raise ValueError(f"`nodes` must be at most {_MOST_NODES}, not {self.nodes}.")


@dataclass(frozen=True, eq=False)
class Model:
    """loss(θ) = Σ wᵢ · nll(θ, rowᵢ) − log_prior(θ).

    Args:
        nll: the negative log-density of one row, `nll(params, *row)`, in JAX. A dict of them
            sums parts that share the parameters, and `data` is then a dict with the same keys.
            A part whose data is None is called once, as `nll(params)`.
        log_prior: a function of the parameters, or a sequence of them that is summed.
        constraints: mirrors the parameters, and may leave keys out.
        joint: `nll` sees the whole data and returns shape `()` or `(n,)`. It may list parts.
        latent: the leaves that a fit integrates out, with their density.
    """

    nll: Callable[..., Array] | Mapping[str, Callable[..., Array]]
    log_prior: LogPrior | Sequence[LogPrior] | None = None
    _: KW_ONLY
    constraints: PyTree = None
    joint: bool | Names = False
    latent: Latent | None = None
    # What has been traced and compiled, by the shapes of the parameters and the data.
    _programs: Cache[Any] = field(
        default_factory=lambda: Cache(Budget(_PROGRAMS)), init=False, repr=False
    )
    _traces: Cache[Any] = field(
        default_factory=lambda: Cache(Budget(_PROGRAMS)), init=False, repr=False
    )
    _losses: Cache[Callable[..., jax.Array]] = field(
        default_factory=lambda: Cache(EXECUTABLES), init=False, repr=False
    )

    def __post_init__(self) -> None:
        self._check_parts()
        if isinstance(self.log_prior, Sequence):
            object.__setattr__(self, "log_prior", tuple(self.log_prior))
        if not all(map(callable, self._priors)):
            raise TypeError("`log_prior` must be a function or a sequence of functions.")
        if not isinstance(self.latent, Latent | None):
            raise TypeError(
                f"`latent` must be one ml.Latent(names, log_density), not {self.latent!r}. For "
                "several effects, list their names and add their log-densities."
            )
        for constraint in jax.tree.leaves(self.constraints):
            if not isinstance(constraint, Constraint):
                raise TypeError(
                    f"`constraints` holds {constraint!r}; use ml.positive, ml.interval(lo, hi) "
                    "or another of the library's constraints."
                )
        object.__setattr__(self, "constraints", jax.tree.map(lambda c: c, self.constraints))

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(Model, constraints=self.constraints, joint=self.joint, latent=self.latent)
        return rebuild, (self.nll, self.log_prior)

    def _check_parts(self) -> None:
        keys: list[str] = []
        if isinstance(self.nll, Mapping):
            object.__setattr__(self, "nll", dict(self.nll))
            if not (keys := list(self.nll)) or not all(isinstance(key, str) for key in keys):
                raise TypeError(f"The parts of `nll` need names that are text, not {keys}.")
        for part, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"`{named('nll', part)}` must be a function, not {function!r}.")
        if isinstance(self.joint, Iterable):
            object.__setattr__(self, "joint", listed := as_tuple(self.joint, "joint"))
            if unknown := [name for name in listed if name not in keys]:
                raise ValueError(f"`joint` lists {unknown}, but the parts of `nll` are {keys}.")

    @property
    def _functions(self) -> dict[Part, Callable[..., Array]]:
        return {**self.nll} if isinstance(self.nll, Mapping) else {None: self.nll}  # type: ignore[dict-item]

    @property
    def _parts(self) -> Parts:
        joint = self.joint
        return {p: p in joint if isinstance(joint, tuple) else bool(joint) for p in self._functions}

    def loss(
        self, params: PyTree, data: PyTree, weights: PyTree = None, *, groups: PyTree = None
    ) -> jax.Array:
        """The compiled loss, in the caller's precision. It works under JAX's transforms.

        With latent variables it is the joint loss, with nothing integrated out.
        """
        return self._loss(params, Dataset.of(self._parts, data, weights, groups), labels_in(params))

    def _loss(self, params: PyTree, dataset: Dataset, given: Labels) -> jax.Array:
        dtype, tables = jnp.result_type(float), [section.table for section in dataset.sections]
        columns = [[convert(column, dtype) for column in table.columns] for table in tables]
        data = [table.structure.unflatten(each) for table, each in zip(tables, columns)]
        weights = [None if t.weights is None else convert(t.weights, dtype) for t in tables]
        params = jax.tree.map(lambda p: np.asarray(p).view() if _on_host(p) else p, params)
        calls = tuple(map(_Call.of, dataset.sections))
        matrices = jax.tree.map(np.ndarray.view, dataset.matrices or {})
        key = calls, given, tuple(column.shape for each in columns for column in each)
        return self._losses.get(key, partial(self._compile_loss, calls, given))(
            params, data, weights, matrices
        )

    def _compile_loss(self, calls: Sequence[_Call], given: Labels) -> Callable[..., jax.Array]:
        def loss(
            params: PyTree,
            data: list[PyTree],
            weights: list[Array | None],
            matrices: Mapping[str, Compressed],
        ) -> jax.Array:
            params, total, uses = (
                jax.tree.map(lambda p: jnp.asarray(p, float), params),
                jnp.zeros(()),
                [],
            )
            for (part, joint, headings, sparse), rows, frequencies in zip(calls, data, weights):
                nll = partial(self._terms, part, joint)
                if sparse:
                    nll = partial(_on_sparse, nll, named("nll", part), sparse, matrices)
                if frequencies is not None:
                    counted = frequencies > 0
                    row = jnp.where(counted, jnp.arange(len(counted)), jnp.argmax(counted))
                    rows = jax.tree.map(lambda column, row=row: column[row], rows)
                terms = nll(params, *rows) if joint else jax.vmap(partial(nll, params))(*rows)
                total += (terms if frequencies is None else frequencies * terms).sum()
                if headings and (self._priors or self.latent):
                    unit = rows if joint else jax.tree.map(lambda column: column[0], rows)
                    uses.append((jax.make_jaxpr(nll)(params, *unit).jaxpr, headings))
            with labelled(with_columns(given, Catalogue.of(params).leaves, uses)):
                return total - self._log_prior(params) - self._log_density(params)

        def on_copies(*args: PyTree) -> jax.Array:
            closed = jax.make_jaxpr(partial(loss))(*args)
            return mended(closed, *jax.tree.leaves(args))[0]

        return jax.jit(on_copies)

    @property
    def _priors(self) -> tuple[Any, ...]:
        if self.log_prior is None:
            return ()
        return self.log_prior if isinstance(self.log_prior, tuple) else (self.log_prior,)

    def _terms(self, part: Part, joint: bool, params: PyTree, *data: PyTree) -> jax.Array:
        """`nll`, with its shape checked: a scalar for a unit, a scalar or vector when joint."""
        name = named("nll", part)
        result = _as_number(self._functions[part](params, *data), name)
        if result.size == 1:
            return result.reshape(())
        if joint and result.ndim == 1:
            return result
        if joint:
            raise ValueError(f"A joint `{name}` must return shape () or (n,), not {result.shape}.")
        raise ValueError(
            f"`{name}` must return one number for one row or group, but it returned shape "
            f"{result.shape}. Sum over its components, or use `joint=True` if it needs the whole "
            "data."
        )

    def _log_prior(self, params: PyTree) -> jax.Array:
        return sum((_as_scalar(each(params), "log_prior") for each in self._priors), jnp.zeros(()))

    @property
    def _latent_names(self) -> tuple[str, ...]:
        return () if self.latent is None else as_tuple(self.latent.on, "on")

    def _log_density(self, params: PyTree) -> jax.Array:
        return _as_scalar(self.latent.log_density(params) if self.latent else 0.0, "log_density")


def _on_sparse(
    nll: Callable[..., jax.Array],
    name: str,
    sparse: Sequence[tuple[int, str, int]],
    matrices: Mapping[str, Compressed],
    params: PyTree,
    *row: PyTree,
) -> jax.Array:
    """`nll`, given the numbers of the rows that are `sparse`."""
    args, structure = jax.tree.flatten((params, *row))
    avals = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    before, dtype = len(jax.tree.leaves(params)), jnp.result_type(float)
    for k, _, width in sparse:
        avals[before + k] = jax.ShapeDtypeStruct((*avals[before + k].shape, width), dtype)
    traced = trace(lambda *args: nll(*jax.tree.unflatten(structure, args)), avals, dtype, name)
    labels = {before + k: label for k, label, _ in sparse}
    return on_sparse_rows(traced, labels, matrices, name, *args)


def _on_host(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or hasattr(leaf, "to_numpy")


def _as_scalar(result: Any, name: str) -> jax.Array:
    result = _as_number(result, name)
    if result.size != 1:
        raise ValueError(
            f"`{name}` must return one number, but it returned shape {result.shape}. Add `.sum()`."
        )
    return result.reshape(())


def _as_number(result: Any, name: str) -> jax.Array:
    if result is None or isinstance(result, tuple | list | dict) or jnp.iscomplexobj(result):
        raise TypeError(f"`{name}` must return a real number, not a {type(result).__name__}.")
    return jnp.asarray(result, float)
