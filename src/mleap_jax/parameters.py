"""The map between a user's parameter pytree and the flat, free vector that solvers see."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from . import names as naming
from .common import Array, Floats, Indices, Mask, PyTree, Shape, X, is_traced, listing, namespace
from .constraints import Closed, Constraint, Exit, real
from .linalg.pattern import NONE
from .trees import Form

_MOVES = 1e-6  # an entry that moves less than this share of the most is still


@dataclass(frozen=True, eq=False)
class Leaf:
    name: str
    shape: Shape
    constraint: Constraint
    entries: slice  # its place among the user's flat parameters, θ
    coordinates: slice  # its place in the free vector, x
    free_shape: Shape
    free: Indices | None  # positions of the entries that are not fixed; None for all

    def constrain(self, free: jax.Array, anchor: Array | None) -> jax.Array:
        free = free.reshape(self.free_shape)
        if self.free is None:
            return self.constraint.constrain(free, self.shape)
        assert anchor is not None
        value = jnp.asarray(anchor[self.entries])
        if len(self.free):
            value = value.at[self.free].set(self.of_free.constrain(free, self.free_shape))
        return value.reshape(self.shape)

    @cached_property
    def of_free(self) -> Constraint:
        """The constraint on the entries that are not fixed."""
        return (
            self.constraint if self.free is None else self.constraint.among(self.shape, self.free)
        )

    @cached_property
    def free_entries(self) -> Indices:
        entries = np.arange(self.entries.start, self.entries.stop)
        return entries.reshape(self.shape) if self.free is None else entries[self.free]


class ClosedLimits(NamedTuple):
    """Each is `sides * (x[coordinates] - values) <= 0`."""

    coordinates: Indices
    sides: Floats
    values: Floats

    def clipped(self, x: Floats) -> Floats:
        is_beyond = self.sides * (x[self.coordinates] - self.values) > 0
        x = x.copy()
        x[self.coordinates[is_beyond]] = self.values[is_beyond]
        return x


def joined(arrays: Sequence[Array]) -> Any:
    """End to end, as floats: NumPy's, unless some are traced."""
    xp = jnp if any(map(is_traced, arrays)) else np
    return xp.concatenate([xp.asarray(array).ravel() for array in arrays], dtype=float)


def _check_latent(name: str, constraint: Constraint, fixed: Mask) -> None:
    if constraint != real:
        raise ValueError(
            f"{name} is latent, so it cannot be constrained to {constraint}. Leave it free and "
            f"transform it in the model, as `jnp.exp` does for a positive effect."
        )
    if fixed.any():
        raise ValueError(f"{name} is latent, so it is integrated out and cannot be in `fixed`.")
    if not len(fixed):
        raise ValueError(f"{name} is latent, but has no entries in `init`.")


class Layout:
    """Latent leaves have no free coordinates. Like fixed entries, they are read from an anchor."""

    def __init__(
        self,
        form: Form,
        constraints: PyTree,
        fixed: tuple[str, ...],
        latent: tuple[str, ...] = (),
        axes: naming.Labels = (),
        closed: tuple[str, ...] = (),
    ) -> None:
        """The leaves that are `closed` keep their own scale, and have atoms for limits."""
        self.structure, self.shapes, self.carried, self.orders = form
        self.axes = axes
        self._leaf_names = naming.leaf_names(self.structure)
        self.fixed = self.catalogue.select(fixed, "fixed")
        self.latent_leaves = latent and naming.whole_leaves(latent, self._leaf_names, "ml.Latent")
        self.leaves = tuple(self._leaves(constraints, closed))
        self.size = self.leaves[-1].coordinates.stop
        self.constrained = np.zeros(self.size, bool)
        for leaf in self.leaves:
            is_plain = leaf.constraint == real or isinstance(leaf.constraint, Closed)
            self.constrained[leaf.coordinates] = not is_plain

    def _leaves(self, constraints: PyTree, closed: tuple[str, ...]) -> Iterator[Leaf]:
        chosen: dict[str, Constraint] = {}
        for path, constraint in jax.tree.leaves_with_path(constraints):
            wanted = naming.leaf_name(path) if path else self._leaf_names
            covered = naming.whole_leaves(wanted, self._leaf_names, "constraints")
            chosen |= dict.fromkeys(covered, constraint)
        entry = coordinate = 0
        for name, shape in zip(self._leaf_names, self.shapes):
            constraint = chosen.get(name, real)
            entries = slice(entry, entry + prod(shape))
            held = self.fixed[entries]
            if name in self.latent_leaves:
                _check_latent(name, constraint, held)
                held = ~held
            try:
                free_shape = constraint.free_shape(shape)
            except ValueError as error:
                raise ValueError(f"{name} has shape {shape}, but {error}.") from None
            if held.any() and not (held.all() or constraint.elementwise):
                raise ValueError(f"{name} is {constraint}: fix all of it or none of it.")
            constraint = Closed(constraint) if name in closed else constraint
            free = np.flatnonzero(~held) if held.any() else None
            free_shape = free_shape if free is None else free.shape
            coordinates = slice(coordinate, coordinate + prod(free_shape))
            yield Leaf(name, shape, constraint, entries, coordinates, free_shape, free)
            entry = entries.stop
            coordinate = coordinates.stop

    @property
    def form(self) -> Form:
        return Form(self.structure, self.shapes, self.carried, self.orders)

    @cached_property
    def latent(self) -> Mask:
        """The entries that are integrated out."""
        sizes = list(map(prod, self.shapes))
        return np.repeat([leaf.name in self.latent_leaves for leaf in self.leaves], sizes)

    @property
    def anchored(self) -> bool:
        return bool(self.latent_leaves or self.fixed.any())

    @cached_property
    def catalogue(self) -> naming.Catalogue:
        return naming.Catalogue(tuple(self._leaf_names), self.shapes, self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return self.catalogue.names

    @property
    def labels(self) -> tuple[str, ...]:
        return self.catalogue.labels

    def ties(self) -> tuple[Indices, Indices]:
        """A number for each coordinate and each entry, which is equal where they may be related.

        They are so within one simplex, for example. An entry that is fixed has `NONE`.
        """
        of_coordinate = np.empty(self.size, int)
        of_entry = np.full(len(self.fixed), NONE)
        for leaf in (leaf for leaf in self.leaves if prod(leaf.free_shape)):
            entries = leaf.free_entries
            count = prod(entries.shape[: entries.ndim - leaf.constraint.tied_axes])
            numbers = leaf.coordinates.start + np.arange(count)
            of_coordinate[leaf.coordinates] = numbers.repeat(prod(leaf.free_shape) // count)
            of_entry[entries.ravel()] = numbers.repeat(entries.size // count)
        return of_coordinate, of_entry

    @property
    def kinds(self) -> Indices:
        """The number of each coordinate's leaf."""
        lengths = [prod(leaf.free_shape) for leaf in self.leaves]
        return np.repeat(np.arange(len(lengths)), lengths)

    @cached_property
    def mirrored(self) -> Mask:
        """The entries that only repeat another."""
        return np.concatenate(
            [leaf.constraint.mirrored(leaf.shape).ravel() for leaf in self.leaves]
        )

    @cached_property
    def exits(self) -> tuple[Exit, ...]:
        exits: list[Exit] = []
        for leaf in self.leaves:
            coordinates = np.arange(self.size)[leaf.coordinates].reshape(leaf.free_shape)
            if leaf.constraint != real and coordinates.size:
                exits.extend(leaf.of_free.exits(coordinates, leaf.free_entries))
        return tuple(exits)

    @cached_property
    def logarithmic(self) -> Mask:
        """The coordinates that are on a log scale. The others have the units of the data."""
        masks = (leaf.of_free.logarithmic(leaf.free_shape) for leaf in self.leaves)
        return np.concatenate([mask.ravel() for mask in masks])

    @cached_property
    def own_coordinates(self) -> Indices:
        """For each entry, the coordinate that moves it and no other, or `NONE`."""
        own = np.full(len(self.fixed), NONE)
        for leaf in self.leaves:
            if leaf.constraint.elementwise:
                own[leaf.free_entries.ravel()] = np.arange(self.size)[leaf.coordinates]
        return own

    @cached_property
    def finite_ends(self) -> Mask:
        """Below and above: the coordinates that take their own entry, and no other, to a limit."""
        ends = np.zeros((2, self.size), bool)
        for exit in self.exits:
            ends[int(exit.sign > 0), exit.coordinates] = exit.finite
        for leaf in self.leaves:
            ends[:, leaf.coordinates] &= leaf.constraint.elementwise
        return ends

    @cached_property
    def limits(self) -> Floats:
        """The lower and upper end of each entry's range."""
        limits = np.empty((2, len(self.fixed)))
        for leaf in self.leaves:
            for side, limit in zip(limits, leaf.constraint.limits(leaf.shape)):
                side[leaf.entries] = np.broadcast_to(limit, leaf.shape).ravel()
        return limits

    @property
    def closed(self) -> tuple[str, ...]:
        return tuple(leaf.name for leaf in self.leaves if isinstance(leaf.constraint, Closed))

    @cached_property
    def closed_limits(self) -> ClosedLimits:
        ends = np.full((2, self.size), np.inf)
        for leaf in self.leaves:
            if isinstance(leaf.constraint, Closed):
                ends[:, leaf.coordinates] = self.limits[:, leaf.free_entries.ravel()]
        is_upper, coordinates = np.nonzero(np.isfinite(ends))
        return ClosedLimits(coordinates, 2.0 * is_upper - 1, ends[is_upper, coordinates])

    def unconstrain(self, theta: Floats) -> Floats:
        if not np.isfinite(theta).all():
            bad = self.labelled(~np.isfinite(theta))
            raise ValueError(f"`init` must be finite, but {listing(bad)} is not.")
        inside = theta.copy()
        for leaf in self.leaves:
            if leaf.free_entries.size:
                inside[leaf.free_entries] = leaf.of_free.inside(theta[leaf.free_entries])
        x = self.free_coordinates(inside)
        for leaf in self.leaves:
            free = x[leaf.coordinates]
            if not np.isfinite(free).all():
                raise ValueError(self._outside(leaf, theta, free))
        return x

    def free_coordinates(self, theta: X) -> X:
        """`unconstrain` with no checks, for NumPy or JAX. They are NaN outside a constraint."""
        moving = (leaf for leaf in self.leaves if leaf.free_entries.size)
        free = (leaf.of_free.unconstrain(theta[leaf.free_entries]).ravel() for leaf in moving)
        return namespace(theta).concatenate([theta[:0], *free])

    def _outside(self, leaf: Leaf, theta: Floats, free: Floats) -> str:
        name = leaf.name
        value = theta[leaf.free_entries]
        if leaf.constraint.elementwise:
            entry = leaf.free_entries.ravel()[np.argmin(np.isfinite(free))]
            name = self.labels[entry]
            value = theta[entry]
        return (
            f"`init` must lie inside its constraint, but {name} = {value} is not inside "
            f"{leaf.constraint}. Move the start, or name it in `fixed` to hold it there."
        )

    def constrain(self, x: jax.Array, anchor: Array | None) -> list[jax.Array]:
        """The user's leaves at `x`, with fixed entries taken from the flat `anchor`."""
        return [leaf.constrain(x[leaf.coordinates], anchor) for leaf in self.leaves]

    def constraining(self, dtype: np.dtype) -> ClosedJaxpr:
        """The trace from each leaf's free coordinates and the anchor to the user's leaves."""

        def leaves(*args: jax.Array) -> list[jax.Array]:
            pairs = zip(self.leaves, args)
            return [leaf.constrain(free, args[-1]).astype(dtype) for leaf, free in pairs]

        if dtype not in self._traces:
            anchor_shape = (len(self.fixed) if self.anchored else 0,)
            shapes = [leaf.free_shape for leaf in self.leaves] + [anchor_shape]
            avals = (jax.ShapeDtypeStruct(shape, float) for shape in shapes)
            self._traces[dtype] = jax.make_jaxpr(leaves)(*avals)
        return self._traces[dtype]

    @cached_property
    def _traces(self) -> dict[np.dtype, ClosedJaxpr]:
        return {}

    def log_jacobian(self, leaves: Sequence[jax.Array]) -> jax.Array:
        """That of `constrain`, from the user's leaves."""
        total = jnp.zeros(())
        for leaf, value in zip(self.leaves, leaves):
            if self.constrained[leaf.coordinates].any():
                total += leaf.of_free.log_jacobian(
                    value if leaf.free is None else value.ravel()[leaf.free]
                )
        return total

    def theta(self, x: jax.Array, anchor: Array | None) -> jax.Array:
        return jnp.concatenate([leaf.ravel() for leaf in self.constrain(x, anchor)])

    def tree(self, theta: Array) -> PyTree:
        """Flat values as a pytree like `init`; leading axes are kept."""
        shaped = (
            theta[..., leaf.entries].reshape(theta.shape[:-1] + leaf.shape) for leaf in self.leaves
        )
        return self.form.unflatten(leaf if leaf.shape else leaf[()] for leaf in shaped)

    def shaped(self, theta: X) -> list[X]:
        """Flat values, leaf by leaf."""
        return [theta[leaf.entries].reshape(leaf.shape) for leaf in self.leaves]  # type: ignore[misc]

    def split(self, x: Array) -> tuple[Array, ...]:
        """The free vector, leaf by leaf."""
        return tuple(x[leaf.coordinates].reshape(leaf.free_shape) for leaf in self.leaves)

    def entries_of(self, coordinates: Mask, moves: Callable[[], Floats] | None = None) -> Mask:
        """A mask of the entries that depend on the masked free coordinates.

        Where a constraint ties entries together, `moves` may tell which of them really move.
        """
        mask = np.zeros(len(self.fixed), bool)
        for leaf in self.leaves:
            part = coordinates[leaf.coordinates]
            if not leaf.constraint.elementwise and moves is not None and part.any():
                size = np.abs(moves()[leaf.entries])
                mask[leaf.entries] = (size > _MOVES * size.max(axis=0)).any(axis=1)
            else:
                mask[leaf.free_entries.ravel()] = (
                    part if leaf.constraint.elementwise else part.any()
                )
        return mask

    def named(self, entries: Mask) -> tuple[str, ...]:
        return tuple(self.names[k] for k in entries.nonzero()[0])

    def labelled(self, entries: Mask) -> tuple[str, ...]:
        return tuple(self.labels[k] for k in entries.nonzero()[0])
