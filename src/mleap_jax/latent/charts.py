"""Coordinates in which each covariance matrix is relative to its present value: L Q M Mᵀ Qᵀ Lᵀ.

M has the free coordinates' own form, and Q is a rotation. No shift or scaling of the effects alters
M, so a slope on raw dates is fitted as a centred one is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..constraints import PositiveDefinite
from ..objective.queries import HostEvaluation
from ..parameters import Layout, Leaf


class _Covariance(NamedTuple):
    leaf: Leaf
    rotation: Floats


@dataclass(frozen=True, eq=False)
class Chart:
    """About the free coordinates `origin`. Its own are a step from there."""

    origin: Floats
    covariances: Sequence[_Covariance] = ()
    # M's diagonal is 1 + step, not its exponential. That straightens the valley beside a limit.
    is_linear: bool = False

    @classmethod
    def at(cls, origin: Floats, layout: Layout) -> "Chart":
        """With no rotation."""
        free = (leaf for leaf in layout.leaves if leaf.free is None)
        leaves = (leaf for leaf in free if isinstance(leaf.constraint, PositiveDefinite))
        return cls(origin, [_Covariance(leaf, np.eye(leaf.shape[-1])) for leaf in leaves])

    def aligned(self, gradient: Floats) -> "Chart":
        """With M's columns along the principal axes of a gradient, in rising order of slope."""
        rotated = [
            _Covariance(leaf, np.linalg.eigh(self._slopes(leaf, gradient))[1])
            for leaf, _ in self.covariances
        ]
        return replace(self, covariances=rotated)

    def _slopes(self, leaf: Leaf, gradient: Floats) -> Floats:
        """The symmetric matrix of those in M, if there is no rotation."""
        root = _factor(leaf, self.origin)
        in_root = _lower(leaf, gradient) / np.where(np.eye(leaf.shape[-1]), root, 1)
        lower = np.tril(root.mT @ in_root)
        return lower + np.tril(lower, -1).mT

    def _relative(self, leaf: Leaf, step: Floats) -> Floats:
        return (
            np.eye(leaf.shape[-1]) + _lower(leaf, step) if self.is_linear else _factor(leaf, step)
        )

    def point(self, step: Floats) -> Floats:
        x = self.origin + step
        for leaf, rotation in self.covariances if step.any() else ():
            triangle = _triangular(rotation @ self._relative(leaf, step))[0]
            logs = _lower(leaf, self.origin) + np.log(triangle)
            x[leaf.coordinates] = _packed(logs, _factor(leaf, self.origin) @ triangle).ravel()
        return x

    def frame(self, step: Floats) -> Floats:
        """The slopes of that, as columns."""
        frame = np.eye(len(step))
        for leaf, rotation in self.covariances:
            own = leaf.coordinates
            relative = self._relative(leaf, step)
            changes = _lower(leaf, frame[own])
            if not self.is_linear:
                changes = np.where(np.eye(leaf.shape[-1]), changes * relative, changes)
            triangle, turn = _triangular(rotation @ relative)
            shares = _halved(turn.mT @ _inverse(relative) @ changes @ turn)
            slopes = _packed(shares, _factor(leaf, self.origin) @ triangle @ shares)
            frame[own, own] = slopes.reshape(len(slopes), -1).T
        return frame

    @cached_property
    def axes(self) -> Floats:
        """The frame at the origin."""
        return self.frame(np.zeros(len(self.origin)))

    def turning(self, gradient: Floats) -> Floats:
        """What it adds to a Hessian: its bend in each covariance, less the free coordinates'."""
        identity = np.eye(len(gradient))
        turning = 0 * identity
        for leaf, rotation in self.covariances:
            own = leaf.coordinates
            slopes = self._slopes(leaf, gradient)
            changes = _lower(leaf, identity[own])
            rotated = rotation @ changes
            shares = _halved(rotated @ rotation.mT)
            diagonal = np.eye(leaf.shape[-1])
            added = _inner(rotated, slopes @ rotated) - _inner(shares, slopes @ shares)
            added -= _inner(shares, diagonal * _lower(leaf, gradient) * shares)
            if not self.is_linear:
                added += _inner(changes, diagonal * (rotation.mT @ slopes @ rotation) * changes)
            turning[own, own] = added
        return turning

    def pulled(self, here: HostEvaluation) -> HostEvaluation:
        """An evaluation at the origin, in these coordinates."""
        if here.hessian.size:
            hessian = self.axes.T @ here.hessian @ self.axes + self.turning(here.gradient)
            here = here._replace(hessian=hessian)
        return here._replace(gradient=here.gradient @ self.axes)

    def nearly_singular(self, cancellation: float) -> Indices:
        """The entries of the covariances in whose factorisation rounding grows by more."""
        found = [np.empty(0, int)]
        for leaf, _ in self.covariances:
            squares = _factor(leaf, self.origin) ** 2
            if (squares.sum(axis=-1) > cancellation * squares.diagonal(0, -2, -1)).any():
                found.append(np.arange(leaf.entries.start, leaf.entries.stop))
        return np.concatenate(found)

    def vanishing(self, logarithms: Sequence[int]) -> Mask | None:
        """The coordinates that lose their effect when these are at a limit.

        None unless the columns that vanish in each covariance's factor are its last.
        """
        held = np.isin(np.arange(len(self.origin)), logarithms)
        for leaf, _ in self.covariances:
            columns = _lower(leaf, held * 1.0).diagonal(axis1=-2, axis2=-1)
            if (np.diff(columns) < 0).any():
                return None
            whole = np.broadcast_to(columns[..., None, :], leaf.shape)
            held[leaf.coordinates] = _packed(whole, whole).ravel()
        return held

    def scaling(self, gradient: Floats, growth: Callable[[Floats], Floats]) -> Floats:
        """The step that scales the deviations of some combinations of the effects.

        They are the principal axes of a loss's `gradient`. Their `growth` is a function of its
        slopes in their logarithms, which are in rising order. The chart must have no rotation.
        """
        step = np.zeros(len(gradient))
        for leaf, _ in self.covariances:
            identity = np.eye(leaf.shape[-1])
            slopes, axes = np.linalg.eigh(self._slopes(leaf, gradient))
            root = np.linalg.cholesky(
                identity + axes * (growth(slopes) ** 2 - 1)[..., None, :] @ axes.mT
            )
            step[leaf.coordinates] = _packed(np.log(np.where(identity, root, 1)), root).ravel()
        return step


def _triangular(root: Floats) -> tuple[Floats, Floats]:
    """A lower triangle with a positive diagonal, and the rotation that turns `root` into it."""
    turn, upper = np.linalg.qr(root.mT)
    signs = np.where(upper.diagonal(0, -2, -1) < 0, -1, 1)[..., None, :]
    return upper.mT * signs, turn * signs


def _inverse(lower: Floats) -> Floats:
    """NaN where there is none."""
    is_regular = np.isfinite(lower).all() and lower.diagonal(0, -2, -1).all()
    return np.linalg.inv(lower.mT).mT if is_regular else lower * np.nan


def _halved(change: Floats) -> Floats:
    """The lower triangular change in a root I that alters its square as this one does."""
    return np.tril(change) + np.tril(change.mT, -1)


def _inner(first: Floats, second: Floats) -> Floats:
    """Between each of one stack of arrays and each of another."""
    return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T


def _lower(leaf: Leaf, free: Floats) -> Floats:
    """Its coordinates as triangular matrices. Leading axes are kept."""
    leading = free.shape[:-1]
    lower = np.zeros(leading + leaf.shape)
    packed = free[..., leaf.coordinates].reshape(leading + leaf.free_shape)
    lower[..., *np.tril_indices(leaf.shape[-1])] = packed
    return lower


def _factor(leaf: Leaf, free: Floats) -> Floats:
    lower = _lower(leaf, free)
    return np.where(np.eye(leaf.shape[-1]), np.exp(lower), lower)


def _packed(on_diagonal: Floats, below: Floats) -> Floats:
    width = below.shape[-1]
    return np.where(np.eye(width), on_diagonal, below)[..., *np.tril_indices(width)]
