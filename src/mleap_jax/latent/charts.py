"""Coordinates in which each covariance matrix is relative to its present value, L M Mᵀ Lᵀ.

M has the free coordinates' own form. No shift or scaling of the effects alters it, so a slope on
raw dates is fitted as a centred one is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask
from ..constraints import PositiveDefinite
from ..objective.queries import HostEvaluation
from ..parameters import Layout, Leaf


@dataclass(frozen=True, eq=False)
class Chart:
    """About the free coordinates `origin`. Its own are a step from there."""

    origin: Floats
    covariances: Sequence[Leaf] = ()
    # M's diagonal is 1 + step, not its exponential. That straightens the valley beside a limit.
    is_linear: bool = False

    @classmethod
    def at(cls, origin: Floats, layout: Layout) -> "Chart":
        free = (leaf for leaf in layout.leaves if leaf.free is None)
        return cls(origin, [leaf for leaf in free if isinstance(leaf.constraint, PositiveDefinite)])

    def _moved(self, leaf: Leaf, step: Floats) -> tuple[Floats, Floats]:
        """The factor L M, whose diagonal is made positive, and the signs of the columns for that."""
        relative = np.eye(leaf.shape[-1]) + _lower(leaf, step)
        product = _factor(leaf, self.origin) @ (relative if self.is_linear else _factor(leaf, step))
        signs = np.sign(product.diagonal(axis1=-2, axis2=-1))[..., None, :]
        return product * signs, signs

    def point(self, step: Floats) -> Floats:
        x = self.origin + step
        for leaf in self.covariances:
            logs = _lower(leaf, x)
            if self.is_linear:
                logs = _lower(leaf, self.origin) + np.log(np.abs(1 + _lower(leaf, step)))
            x[leaf.coordinates] = _packed(logs, self._moved(leaf, step)[0]).ravel()
        return x

    def frame(self, step: Floats) -> Floats:
        """The slopes of that, as columns."""
        frame = np.eye(len(step))
        for leaf in self.covariances:
            own = leaf.coordinates
            changes = logs = _lower(leaf, frame[own])
            if self.is_linear:
                logs = changes / (1 + _lower(leaf, step))
            else:
                changes = np.where(np.eye(leaf.shape[-1]), logs * _factor(leaf, step), logs)
            below = _factor(leaf, self.origin) @ changes * self._moved(leaf, step)[1]
            frame[own, own] = _packed(logs, below).reshape(len(logs), -1).T
        return frame

    @cached_property
    def axes(self) -> Floats:
        """The frame at the origin."""
        return self.frame(np.zeros(len(self.origin)))

    def turning(self, gradient: Floats) -> Floats:
        """What it adds to a Hessian's diagonal, since M's diagonal scales whole columns."""
        turning = np.zeros(len(gradient))
        for leaf in self.covariances:
            added = _lower(leaf, gradient @ self.axes * (not self.is_linear) - gradient)
            turning[leaf.coordinates] = _packed(added, 0 * added).ravel()
        return turning

    def pulled(self, here: HostEvaluation) -> HostEvaluation:
        """An evaluation at the origin, in these coordinates."""
        if here.hessian.size:
            hessian = self.axes.T @ here.hessian @ self.axes + np.diag(self.turning(here.gradient))
            here = here._replace(hessian=hessian)
        return here._replace(gradient=here.gradient @ self.axes)

    def nearly_singular(self, cancellation: float) -> Indices:
        """The entries of the covariances in whose factorisation rounding grows by more."""
        found = [np.empty(0, int)]
        for leaf in self.covariances:
            squares = _factor(leaf, self.origin) ** 2
            if (squares.sum(axis=-1) > cancellation * squares.diagonal(0, -2, -1)).any():
                found.append(np.arange(leaf.entries.start, leaf.entries.stop))
        return np.concatenate(found)

    def vanishing(self, logarithms: Sequence[int]) -> Mask | None:
        """The coordinates that lose their effect when these are at a limit.

        None unless the columns that vanish in each covariance's factor are its last.
        """
        held = np.isin(np.arange(len(self.origin)), logarithms)
        for leaf in self.covariances:
            columns = _lower(leaf, held * 1.0).diagonal(axis1=-2, axis2=-1)
            if (np.diff(columns) < 0).any():
                return None
            whole = np.broadcast_to(columns[..., None, :], leaf.shape)
            held[leaf.coordinates] = _packed(whole, whole).ravel()
        return held

    def scaling(self, gradient: Floats, growth: Callable[[Floats], Floats]) -> Floats:
        """The step that scales the deviations of some combinations of the effects.

        They are the principal axes of a loss's `gradient`. Their `growth` is a function of its
        slopes in their logarithms, which are in rising order.
        """
        step = np.zeros(len(gradient))
        in_chart = gradient @ self.axes
        for leaf in self.covariances:
            identity = np.eye(leaf.shape[-1])
            slopes, axes = np.linalg.eigh(_lower(leaf, in_chart), "L")
            root = np.linalg.cholesky(
                identity + axes * (growth(slopes) ** 2 - 1)[..., None, :] @ axes.mT
            )
            step[leaf.coordinates] = _packed(np.log(np.where(identity, root, 1)), root).ravel()
        return step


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
