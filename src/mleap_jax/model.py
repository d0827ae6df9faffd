"""A likelihood and a prior, and the loss that they make."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .caches import EXECUTABLES, Budget, Cache
from .common import Array, PyTree, whole_number
from .constraints import Constraint
from .datasets import Dataset, Part, Parts, named
from .labels import labels_in
from .names import Labels, Names, as_tuple
from .rules import Rule
from .summation import Arrays, Finding, Leaves, Summation, is_sound
from .tracing.traced import unjitted
from .trees import flatten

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
        nodes: by default a fit measures the integral's error, and refines it as need be. 1 is
            Laplace's approximation, unchecked. More is adaptive Gauss–Hermite quadrature with so
            many in each dimension, for independent blocks of up to three numbers.
    """

    on: Names
    log_density: LogPrior
    _: KW_ONLY
    nodes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.on, Iterable) or not (names := as_tuple(self.on, "on")):
            raise TypeError(f"`on` must name the latent leaves, such as 'u', not {self.on!r}.")
        object.__setattr__(self, "on", self.on if isinstance(self.on, str) else names)
        if not callable(self.log_density):
            raise TypeError(
                f"`log_density` must be a function of the parameters, not {self.log_density!r}. "
                "A flat density is `lambda p: 0.0`."
            )
        if self.nodes is None:
            return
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
        keyed: `nll` is called as `nll(params, *row, key=key)`, for dropout and the like. SGD's
            steps give each row a fresh key, and everywhere else it is None.
        subject_to: rules made by `equal`, `at_most` and `at_least`, which a fit must satisfy.
    """

    nll: Callable[..., Array] | Mapping[str, Callable[..., Array]]
    log_prior: LogPrior | Sequence[LogPrior] | None = None
    _: KW_ONLY
    constraints: PyTree = None
    joint: bool | Names = False
    latent: Latent | None = None
    keyed: bool = False
    subject_to: Rule | Sequence[Rule] = ()
    # What has been traced and compiled, by the shapes and by what the functions compute.
    _programs: Cache[Any] = field(
        default_factory=lambda: Cache(Budget(_PROGRAMS)), init=False, repr=False
    )
    _traces: Cache[Any] = field(
        default_factory=lambda: Cache(Budget(_PROGRAMS)), init=False, repr=False
    )
    _compiled: Cache[Callable[..., Any]] = field(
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
        given = self.subject_to
        rules = tuple(given) if isinstance(given, Iterable) else (given,) * (given is not None)
        object.__setattr__(self, "subject_to", rules)
        for rule in rules:
            if not isinstance(rule, Rule):
                raise TypeError(
                    f"`subject_to` holds {rule!r}; use ml.equal(fn, value), ml.at_most or "
                    "ml.at_least. A range for one parameter, such as ml.positive, goes in "
                    "`constraints`."
                )
        for constraint in jax.tree.leaves(self.constraints):
            if isinstance(constraint, Rule):
                raise TypeError(
                    f"ml.{constraint.relation} goes in `subject_to`, not `constraints`."
                )
            if not isinstance(constraint, Constraint):
                raise TypeError(
                    f"`constraints` holds {constraint!r}; use ml.positive, ml.interval(lo, hi) "
                    "or another of the library's constraints."
                )
        object.__setattr__(self, "constraints", jax.tree.map(lambda c: c, self.constraints))

    def __reduce__(self) -> tuple[Any, ...]:
        names = "constraints", "joint", "latent", "keyed", "subject_to"
        options = {name: getattr(self, name) for name in names}
        return partial(Model, **options), (self.nll, self.log_prior)

    def _check_parts(self) -> None:
        keys: list[str] = []
        if isinstance(self.nll, Mapping):
            object.__setattr__(self, "nll", dict(self.nll))
            keys = list(self.nll)
            if not keys or not all(isinstance(key, str) for key in keys):
                raise TypeError(f"The parts of `nll` need names that are text, not {keys}.")
        for part, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"`{named('nll', part)}` must be a function, not {function!r}.")
        if isinstance(self.joint, Iterable):
            object.__setattr__(self, "joint", listed := as_tuple(self.joint, "joint"))
            unknown = [name for name in listed if name not in keys]
            if unknown:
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

        With latent variables it is the joint loss, with nothing integrated out. A bad index or a
        missing outcome is an error, or under a transform makes it NaN.
        """
        return self._loss(params, Dataset.of(self._parts, data, weights, groups), labels_in(params))

    def _loss(self, params: PyTree, dataset: Dataset, given: Labels) -> jax.Array:
        leaves, form = flatten(params)
        summation = Summation.of(self, form, leaves, dataset, given)
        dtype = jnp.result_type(float)

        def loss(leaves: Leaves, arrays: Arrays) -> tuple[jax.Array, dict[int, Finding]]:
            value = summation.loss(leaves, arrays)[0]
            findings = summation.findings(leaves, arrays)
            return value * jnp.where(is_sound(findings), 1, jnp.nan), findings

        leaves = [leaf if isinstance(leaf, jax.Array) else np.array(leaf, dtype) for leaf in leaves]
        value, findings = self._jitted(summation, (), loss)(leaves, Arrays.of(dataset))
        summation.refuse(findings, dataset)
        return value

    def _jitted(
        self, summation: Summation, key: Hashable, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        if not summation.is_reusable:
            return jax.jit(function)
        return self._compiled.get((summation, key), lambda: jax.jit(function))

    @property
    def _priors(self) -> tuple[Any, ...]:
        if self.log_prior is None:
            return ()
        return self.log_prior if isinstance(self.log_prior, tuple) else (self.log_prior,)

    @property
    def _of_params(self) -> dict[str, Callable[[PyTree], jax.Array]]:
        """The functions that take no data, by name."""
        found = {"log_prior": self._log_prior} if self._priors else {}
        return found | ({} if self.latent is None else {"log_density": self._log_density})

    @property
    def _rules(self) -> tuple[Rule, ...]:
        return self.subject_to  # type: ignore[return-value]

    @property
    def _excesses(self) -> dict[str, Callable[[PyTree], jax.Array]]:
        """That of each rule, by name."""
        named_rules = {f"subject_to[{k}]": rule for k, rule in enumerate(self._rules)}
        return {name: partial(rule.excess, name) for name, rule in named_rules.items()}

    def _terms(
        self, part: Part, joint: bool, params: PyTree, *data: PyTree, key: jax.Array | None = None
    ) -> jax.Array:
        """`nll`, with its shape checked: a scalar for a unit, a scalar or vector when joint."""
        name = named("nll", part)
        extra = {"key": key} if self.keyed else {}
        result = _as_number(unjitted(self._functions[part])(params, *data, **extra), name)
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
        terms = (_as_scalar(unjitted(each)(params), "log_prior") for each in self._priors)
        return sum(terms, jnp.zeros(()))

    @property
    def _latent_names(self) -> tuple[str, ...]:
        return () if self.latent is None else as_tuple(self.latent.on, "on")

    def _log_density(self, params: PyTree) -> jax.Array:
        assert self.latent is not None
        return _as_scalar(unjitted(self.latent.log_density)(params), "log_density")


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
