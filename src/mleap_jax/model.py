"""A likelihood and a prior, and the loss that they make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .caches import EXECUTABLES, Budget, Cache
from .common import Array, PyTree, whole_number
from .constraints import Constraint
from .data import as_table, convert
from .names import Names, as_tuple
from .tracing.traced import mended

LogPrior = Callable[[PyTree], Array]

_PROGRAMS = 64  # for one model; a joint one has a program for each length of its data
_MOST_NODES = 100  # the outer weights of a longer rule are below 1e-80, and add nothing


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
        nll: the negative log-density of one row, `nll(params, *row)`, in JAX.
        log_prior: a function of the parameters, or a sequence of them that is summed.
        constraints: mirrors the parameters, and may leave keys out.
        joint: `nll` sees the whole data and returns shape `()` or `(n,)`.
        latent: the leaves that a fit integrates out, with their density.
    """

    nll: Callable[..., Array]
    log_prior: LogPrior | Sequence[LogPrior] | None = None
    _: KW_ONLY
    constraints: PyTree = None
    joint: bool = False
    latent: Latent | None = None
    # What has been traced and compiled, by the shapes of the parameters and the data.
    _programs: Cache[Any] = field(
        default_factory=lambda: Cache(Budget(_PROGRAMS)), init=False, repr=False
    )
    _losses: Cache[Callable[..., jax.Array]] = field(
        default_factory=lambda: Cache(EXECUTABLES), init=False, repr=False
    )

    def __post_init__(self) -> None:
        if not callable(self.nll):
            raise TypeError(f"`nll` must be a function, not {self.nll!r}.")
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

    def loss(self, params: PyTree, data: PyTree, weights: ArrayLike | None = None) -> jax.Array:
        """The compiled loss, in the caller's precision. It works under JAX's transforms.

        With latent variables it is the joint loss, with nothing integrated out.
        """
        table = as_table(data, weights, joint=self.joint)
        dtype = jnp.result_type(float)
        columns = [convert(column, dtype) for column in table.columns]
        params = jax.tree.map(lambda p: p.view() if isinstance(p, np.ndarray) else p, params)
        frequencies = None if table.weights is None else convert(table.weights, dtype)
        loss = self._losses.get(tuple(column.shape for column in columns), self._compile_loss)
        return loss(params, table.structure.unflatten(columns), frequencies)

    def _compile_loss(self) -> Callable[..., jax.Array]:
        def loss(params: PyTree, data: tuple[PyTree, ...], weights: Array | None) -> jax.Array:
            params = jax.tree.map(lambda p: jnp.asarray(p, float), params)
            log_prior = self._log_prior(params) + self._log_density(params)
            if self.joint:
                return self._terms(params, *data).sum() - log_prior
            if weights is not None:
                row = jnp.where(weights > 0, jnp.arange(len(weights)), jnp.argmax(weights))
                data = jax.tree.map(lambda column: column[row], data)
            terms = jax.vmap(partial(self._terms, params))(*data)
            return (terms if weights is None else weights * terms).sum() - log_prior

        def on_copies(*args: PyTree) -> jax.Array:
            closed = jax.make_jaxpr(partial(loss))(*args)
            return mended(closed, *jax.tree.leaves(args))[0]

        return jax.jit(on_copies)

    @property
    def _priors(self) -> tuple[Any, ...]:
        if self.log_prior is None:
            return ()
        return self.log_prior if isinstance(self.log_prior, tuple) else (self.log_prior,)

    def _terms(self, params: PyTree, *data: PyTree) -> jax.Array:
        """`nll`, with its shape checked: a scalar for a row, a scalar or vector when joint."""
        result = _as_number(self.nll(params, *data), "nll")
        if result.size == 1:
            return result.reshape(())
        if self.joint and result.ndim == 1:
            return result
        if self.joint:
            raise ValueError(f"A joint `nll` must return shape () or (n,), not {result.shape}.")
        raise ValueError(
            f"`nll` must return one number for one row, but it returned shape {result.shape}. "
            "Sum over the row's components, or use `joint=True` if it needs the whole data."
        )

    def _log_prior(self, params: PyTree) -> jax.Array:
        return sum((_as_scalar(each(params), "log_prior") for each in self._priors), jnp.zeros(()))

    @property
    def _latent_names(self) -> tuple[str, ...]:
        return () if self.latent is None else as_tuple(self.latent.on, "on")

    def _log_density(self, params: PyTree) -> jax.Array:
        return _as_scalar(self.latent.log_density(params) if self.latent else 0.0, "log_density")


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
