"""A likelihood and a prior, and the loss that they make."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .caches import EXECUTABLES, Budget, Cache
from .common import Array, PyTree
from .constraints import Constraint
from .data import as_table, convert
from .tracing.traced import mended

LogPrior = Callable[[PyTree], Array]

_PROGRAMS = 64  # for one model; a joint one has a program for each length of its data


@dataclass(frozen=True, eq=False)
class Model:
    """loss(θ) = Σ wᵢ · nll(θ, rowᵢ) − log_prior(θ).

    Args:
        nll: the negative log-density of one row, `nll(params, *row)`, in JAX.
        log_prior: a function of the parameters, or a sequence of them that is summed.
        constraints: mirrors the parameters, and may leave keys out.
        joint: `nll` sees the whole data and returns shape `()` or `(n,)`.
    """

    nll: Callable[..., Array]
    log_prior: LogPrior | Sequence[LogPrior] | None = None
    _: KW_ONLY
    constraints: PyTree = None
    joint: bool = False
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
        for constraint in jax.tree.leaves(self.constraints):
            if not isinstance(constraint, Constraint):
                raise TypeError(
                    f"`constraints` holds {constraint!r}; use ml.positive, ml.interval(lo, hi) "
                    "or another of the library's constraints."
                )
        object.__setattr__(self, "constraints", jax.tree.map(lambda c: c, self.constraints))

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(Model, constraints=self.constraints, joint=self.joint)
        return rebuild, (self.nll, self.log_prior)

    def loss(self, params: PyTree, data: PyTree, weights: ArrayLike | None = None) -> jax.Array:
        """The compiled loss, in the caller's precision. It works under JAX's transforms."""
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
            if self.joint:
                return self._terms(params, *data).sum() - self._log_prior(params)
            if weights is not None:
                row = jnp.where(weights > 0, jnp.arange(len(weights)), jnp.argmax(weights))
                data = jax.tree.map(lambda column: column[row], data)
            terms = jax.vmap(partial(self._terms, params))(*data)
            return (terms if weights is None else weights * terms).sum() - self._log_prior(params)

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
        total = jnp.zeros(())
        for log_prior in self._priors:
            result = _as_number(log_prior(params), "log_prior")
            if result.size != 1:
                raise ValueError(
                    f"`log_prior` must return one number, but it returned shape {result.shape}. "
                    "Add `.sum()`."
                )
            total += result.reshape(())
        return total


def _as_number(result: Any, name: str) -> jax.Array:
    if result is None or isinstance(result, tuple | list | dict) or jnp.iscomplexobj(result):
        raise TypeError(f"`{name}` must return a real number, not a {type(result).__name__}.")
    return jnp.asarray(result, float)
