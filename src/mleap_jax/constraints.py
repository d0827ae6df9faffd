"""Constraints: smooth maps from free coordinates onto a parameter's own range."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from .common import Array, Floats, Indices, Mask, Shape, namespace
from .linalg.dense import cholesky

_FAR = 2**20  # a value near zero that is measured from so far away is good to only 2e-9
AT_A_LIMIT = 800.0  # a free coordinate whose exponential underflows, which leaves no gap
_INWARD = 0.01  # of a range, or of 1, by which a start leaves a limit
_SLACK = 1e-6  # in a start's sum or symmetry, which may have been rounded to float32


class Exit(NamedTuple):
    """A ray in free coordinates along which a parameter approaches an end of its range."""

    coordinates: Indices
    sign: float
    entries: Indices  # the flat parameter entries that reach the limit
    finite: bool = True
    shared: tuple[int, ...] = ()  # coordinates that it has in common with another exit

    def ray(self, size: int) -> Floats:
        direction = np.zeros(size)
        direction[self.coordinates] = self.sign
        return direction


class Constraint(ABC):
    tied_axes = 1  # the last so many axes hold entries that depend on each other

    @property
    def elementwise(self) -> bool:
        return not self.tied_axes

    def free_shape(self, shape: Shape) -> Shape:
        return shape

    @abstractmethod
    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array: ...

    @abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """The inverse map; not finite unless `value` is strictly inside."""

    def log_jacobian(self, value: jax.Array) -> jax.Array:
        """Of `constrain`, onto the `independent` entries. This serves any that is elementwise."""
        slopes = jax.jvp(self.unconstrain, (value,), (jnp.ones_like(value),))[1]
        return -jnp.log(slopes).sum()

    def inside(self, value: Floats) -> Floats:
        """A start that lies on a limit, moved a little way in. Any other stays as it is."""
        return value

    def among(self, shape: Shape, free: Indices) -> "Constraint":
        """The same for some entries of an elementwise leaf, at these flat positions."""
        return self

    @abstractmethod
    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        """The rays to each limit, given the flat indices of free and constrained values."""

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return -math.inf, math.inf

    def logarithmic(self, free_shape: Shape) -> Mask:
        """The free coordinates that are logarithms."""
        return np.full(free_shape, self != real)

    def independent(self, shape: Shape) -> Mask:
        """A mask of entries that determine the rest."""
        return np.ones(shape, bool)

    def mirrored(self, shape: Shape) -> Mask:
        """A mask of entries that only repeat another."""
        return np.zeros(shape, bool)


@dataclass(frozen=True, repr=False)
class Interval(Constraint):
    lo: Any  # a float, or an array within a `Box`
    hi: Any
    tied_axes = 0

    def __repr__(self) -> str:
        return f"interval({self.lo:g}, {self.hi:g})"

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        if _is_open(self.hi):
            # The commonest case, in `lax` because that is quicker to differentiate.
            return free if _is_open(self.lo) else lax.add(lax.exp(free), self.lo + 0.0)
        if _is_open(self.lo):
            return self.hi - jnp.exp(-free)
        if np.all(
            abs(self.hi) < abs(self.lo)
        ):  # from the end nearer zero, which has the finer digits
            return self.hi - (self.hi - self.lo) * jax.nn.sigmoid(-free)
        return self.lo + (self.hi - self.lo) * jax.nn.sigmoid(free)

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        if _is_open(self.hi):
            return value if _is_open(self.lo) else xp.log(value - self.lo)
        above = 0.0 if _is_open(self.lo) else xp.log(value - self.lo)
        return above - xp.log(self.hi - value)

    def inside(self, value: Floats) -> Floats:
        return _within(value, self.lo, self.hi)

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        for coordinate, entry in zip(coordinates.reshape(-1, 1), entries.reshape(-1, 1)):
            yield Exit(coordinate, -1.0, entry, math.isfinite(self.lo))
            yield Exit(coordinate, 1.0, entry, math.isfinite(self.hi))

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return self.lo, self.hi


def _is_open(limit: Floats | float) -> bool:
    """Those of a `Box`'s part are all so, or none."""
    return bool(np.isinf(limit).all())


def _within(value: Floats, lo: Floats | float, hi: Floats | float) -> Floats:
    step = _INWARD * np.minimum(hi - lo, np.maximum(np.abs(value), 1))
    return np.where(value == lo, value + step, np.where(value == hi, value - step, value))


class WideInterval(Interval):
    """One around zero whose limits are both so far off that a distance from them would round.

    Its values are sinh(free) near zero. Towards a limit each unit step closes the gap by a factor
    of e, as it does in any interval.
    """

    @property
    def _slope(self) -> float:
        """That of the value in its log-odds, at zero."""
        return 1 / (1 / self.hi - 1 / self.lo)

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        is_positive = free >= 0
        sign = jnp.where(is_positive, 1, -1)
        log_odds = jnp.arcsinh(jnp.sinh(sign * free) / self._slope)  # less those at zero
        ahead, behind = (
            jnp.where(is_positive, 1 / abs(a), 1 / abs(b))
            for a, b in ((self.hi, self.lo), (self.lo, self.hi))
        )
        fade = jnp.exp(-log_odds)
        return -sign * self._slope * jnp.expm1(-log_odds) / (self._slope * (ahead + behind * fade))

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        log_odds = xp.log1p(-value / self.lo) - xp.log1p(-value / self.hi)
        return xp.arcsinh(self._slope * xp.sinh(log_odds))


@dataclass(frozen=True, eq=False, repr=False)
class Box(Constraint):
    """An interval for each entry. Its limits broadcast to the parameter's shape."""

    lo: Floats
    hi: Floats
    tied_axes = 0

    def __repr__(self) -> str:
        lo, hi = (np.array2string(each, threshold=6, separator=", ") for each in (self.lo, self.hi))
        return f"interval({lo}, {hi})"

    def free_shape(self, shape: Shape) -> Shape:
        paired = zip(self.lo.shape[::-1], shape[::-1])
        if self.lo.ndim > len(shape) or any(own not in (1, other) for own, other in paired):
            raise ValueError(f"the limits of its interval have shape {self.lo.shape}")
        return shape

    def among(self, shape: Shape, free: Indices) -> "Box":
        return Box(*(np.broadcast_to(each, shape).ravel()[free] for each in (self.lo, self.hi)))

    def _parts(self, shape: Shape) -> Iterator[tuple[Indices, Interval]]:
        """The flat entries that each form of interval has, with their limits as arrays."""
        lo, hi = (np.broadcast_to(each, shape).ravel() for each in (self.lo, self.hi))
        is_wide = _is_wide(lo, hi)
        forms = np.packbits([np.isinf(lo), np.isinf(hi), abs(hi) < abs(lo), is_wide], axis=0)[0]
        for form in np.unique(forms):
            own = np.flatnonzero(forms == form)
            yield own, (WideInterval if is_wide[own[0]] else Interval)(lo[own], hi[own])

    def _by_part(self, shape: Shape, function: Callable[[Indices, Interval], Array]) -> Array:
        parts = list(self._parts(shape))
        results = [function(*part) for part in parts]
        places = np.argsort(np.concatenate([own for own, _ in parts]))
        return namespace(results[0]).concatenate(results)[places].reshape(shape)

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        flat = free.ravel()
        return jnp.asarray(
            self._by_part(shape, lambda own, part: part.constrain(flat[own], own.shape))
        )

    def unconstrain(self, value: Array) -> Array:
        return self._by_part(value.shape, lambda own, part: part.unconstrain(value.ravel()[own]))

    def inside(self, value: Floats) -> Floats:
        return _within(value, self.lo, self.hi)

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        for own, part in self._parts(coordinates.shape):
            like = Interval(np.ravel(part.lo)[0], np.ravel(part.hi)[0])
            if like != real:
                yield from like.exits(coordinates.ravel()[own], entries.ravel()[own])

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return self.lo, self.hi

    def logarithmic(self, free_shape: Shape) -> Mask:
        return np.broadcast_to(np.isfinite(self.lo) | np.isfinite(self.hi), free_shape)


@dataclass(frozen=True, repr=False)
class Closed(Constraint):
    """An interval on its own scale. Its limits are then atoms, which a fit can reach exactly."""

    interval: Constraint
    tied_axes = 0

    def __repr__(self) -> str:
        return repr(self.interval)

    def among(self, shape: Shape, free: Indices) -> "Closed":
        return Closed(self.interval.among(shape, free))

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        return free

    def unconstrain(self, value: Array) -> Array:
        lo, hi = self.limits(value.shape)
        return namespace(value).where((lo <= value) & (value <= hi), value, np.nan)

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        return iter(())

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return self.interval.limits(shape)

    def logarithmic(self, free_shape: Shape) -> Mask:
        return np.zeros(free_shape, bool)


@dataclass(frozen=True, repr=False)
class Simplex(Constraint):
    """Log-ratios to the last component."""

    def __repr__(self) -> str:
        return "simplex"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError("a simplex needs at least two components on the last axis")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        return jax.nn.softmax(jnp.concatenate([free, jnp.zeros_like(free[..., :1])], axis=-1))

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        sums_to_one = xp.abs(value.sum(-1, keepdims=True) - 1) < _SLACK
        return xp.where(sums_to_one, xp.log(value[..., :-1]) - xp.log(value[..., -1:]), np.nan)

    def log_jacobian(self, value: jax.Array) -> jax.Array:
        return jnp.log(value).sum()

    def inside(self, value: Floats) -> Floats:
        is_on_limit = value.min(axis=-1, keepdims=True) == 0
        return np.where(is_on_limit, value + _INWARD * (1 / value.shape[-1] - value), value)

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        for index in np.ndindex(entries.shape[:-1]):
            ratios = coordinates[index]
            components = entries[index]
            for k in range(len(ratios)):
                yield Exit(ratios[k : k + 1], -1.0, components[k : k + 1])
            yield Exit(ratios, 1.0, components[-1:])

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return 0.0, 1.0

    def independent(self, shape: Shape) -> Mask:
        return np.broadcast_to(np.arange(shape[-1]) < shape[-1] - 1, shape)


@dataclass(frozen=True, repr=False)
class Ordered(Constraint):
    """The first value, then the logarithms of the gaps."""

    def __repr__(self) -> str:
        return "ordered"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("an ordered parameter needs at least one axis")
        return shape

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        return jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], axis=-1).cumsum(-1)

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        return xp.concatenate([value[..., :1], xp.log(xp.diff(value))], axis=-1)

    def log_jacobian(self, value: jax.Array) -> jax.Array:
        return jnp.log(jnp.diff(value)).sum()

    def inside(self, value: Floats) -> Floats:
        ties = np.diff(value, prepend=np.nan) == 0
        return value + np.cumsum(ties * _INWARD * np.maximum(np.abs(value), 1), axis=-1)

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        for index in np.ndindex(entries.shape[:-1]):
            for k in range(1, entries.shape[-1]):
                yield Exit(coordinates[index][k : k + 1], -1.0, entries[index][k - 1 : k + 1])

    def logarithmic(self, free_shape: Shape) -> Mask:
        return np.broadcast_to(np.arange(free_shape[-1]) > 0, free_shape)


@dataclass(frozen=True, repr=False)
class PositiveDefinite(Constraint):
    """The lower triangle of the Cholesky factor, with the logarithm of its diagonal."""

    tied_axes = 2

    def __repr__(self) -> str:
        return "positive_definite"

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError("a positive-definite parameter must be a square matrix")
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def constrain(self, free: jax.Array, shape: Shape) -> jax.Array:
        row, column = np.tril_indices(shape[-1])
        diagonal = np.flatnonzero(row == column)
        packed = free.at[..., diagonal].set(jnp.exp(free[..., diagonal]))
        factor = jnp.zeros(shape, free.dtype).at[..., row, column].set(packed)
        return factor @ factor.mT

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        row, column = np.tril_indices(value.shape[-1])
        symmetric = xp.abs(value - value.mT).max() <= _SLACK * xp.abs(value).max()
        packed = xp.where(symmetric, cholesky(value)[..., row, column], np.nan)
        return xp.where(row == column, xp.log(packed), packed)

    def log_jacobian(self, value: jax.Array) -> jax.Array:
        """Muirhead (1982), theorem 2.1.9, with one more power for each logarithm."""
        diagonal = jnp.diagonal(cholesky(value), axis1=-2, axis2=-1)
        powers = np.arange(value.shape[-1], 0, -1) + 1
        return (math.log(2) + powers * jnp.log(diagonal)).sum()

    def exits(self, coordinates: Indices, entries: Indices) -> Iterator[Exit]:
        row, column = np.tril_indices(entries.shape[-1])
        for index in np.ndindex(entries.shape[:-2]):
            for k, coordinate in enumerate(coordinates[index][row == column]):
                shared = tuple(coordinates[index][(row == k) != (column == k)])
                yield Exit(coordinate[None], -1.0, entries[index].ravel(), shared=shared)

    def limits(self, shape: Shape) -> tuple[Floats | float, Floats | float]:
        return np.where(np.eye(shape[-1]), 0.0, -math.inf), math.inf

    def logarithmic(self, free_shape: Shape) -> Mask:
        row, column = np.tril_indices(math.isqrt(2 * free_shape[-1]))
        return np.broadcast_to(row == column, free_shape)

    def independent(self, shape: Shape) -> Mask:
        return np.tril(np.ones(shape, bool))

    def mirrored(self, shape: Shape) -> Mask:
        return ~self.independent(shape)


def interval(lo: ArrayLike, hi: ArrayLike) -> Constraint:
    """Keep every entry between `lo` and `hi`, which may be infinite, and may be arrays."""
    least, most = (np.array(each, float) for each in np.broadcast_arrays(lo, hi))
    if not (least < most).all():
        raise ValueError(f"An interval needs lo < hi, not lo={lo!r} and hi={hi!r}.")
    if least.ndim:
        return Box(least, most)
    return (WideInterval if _is_wide(least, most) else Interval)(float(least), float(most))


def _is_wide(lo: Floats, hi: Floats) -> Mask:
    nearer = np.minimum(-lo, hi)
    return (nearer > _FAR) & (nearer < math.inf)


real = interval(-math.inf, math.inf)
positive = interval(0, math.inf)
unit_interval = interval(0, 1)
simplex: Constraint = Simplex()
ordered: Constraint = Ordered()
positive_definite: Constraint = PositiveDefinite()
