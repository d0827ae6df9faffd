"""Normalised log-priors. They are plain functions: one written by hand behaves the same."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from . import names as _names
from .alignment import refuse_misplaced
from .common import Array, PyTree, is_traced
from .data import own_labels
from .trees import numbers_in

__all__ = ["laplace", "normal"]


def normal(
    scale: ArrayLike, *, loc: ArrayLike = 0.0, on: _names.Names | None = None
) -> Callable[[PyTree], Array]:
    """Independent Normal(loc, scale²) priors on the parameters named by `on`: ridge."""
    return _prior(jax.scipy.stats.norm.logpdf, loc, scale, on)


def laplace(
    scale: ArrayLike, *, loc: ArrayLike = 0.0, on: _names.Names | None = None
) -> Callable[[PyTree], Array]:
    """Independent Laplace(loc, scale) priors on the parameters named by `on`: the LASSO."""
    return _prior(jax.scipy.stats.laplace.logpdf, loc, scale, on)


def _prior(
    logpdf: Callable[..., Array], loc: Any, scale: Any, on: _names.Names | None
) -> Callable[[PyTree], Array]:
    labels = [own_labels(each.index) for each in (loc, scale) if hasattr(each, "reindex")]
    loc, scale = (v if is_traced(v) else np.array(v, float) for v in (loc, scale))
    if not is_traced(scale) and not np.all((scale > 0) & np.isfinite(scale)):
        raise ValueError(f"A prior's `scale` must be positive and finite, not {scale}.")
    if not is_traced(loc) and not np.isfinite(loc).all():
        raise ValueError(f"A prior's `loc` must be finite, not {loc}.")
    return partial(_log_density, logpdf, loc, scale, _names.as_tuple(on, "on"), labels=labels)


def _log_density(
    logpdf: Callable[..., Array],
    loc: Array,
    scale: Array,
    on: tuple[str, ...],
    params: PyTree,
    labels: Sequence[_names.Axis] = (),
) -> Array:
    catalogue = _names.Catalogue.of(params)
    leaves = jax.tree.leaves(numbers_in(params))
    if not on and len(leaves) > 1:
        raise ValueError(
            "Say which parameters the prior is for, with `on=`: there are "
            f"{', '.join(catalogue.leaves)}."
        )
    chosen = catalogue.select(on or catalogue.leaves, "on")
    total = jnp.zeros(())
    masks = np.split(chosen, np.cumsum(list(map(jnp.size, leaves))))
    for leaf, mask, axes in zip(leaves, masks, catalogue.axes or [()] * len(leaves)):
        if mask.any():
            for given in labels if len(axes) == 1 else ():
                expected = list(compress(axes[0], mask))
                refuse_misplaced(given, "a prior's Series", expected, "its parameters have")
            values = leaf if mask.all() else jnp.ravel(leaf)[mask]
            if np.broadcast_shapes(loc.shape, scale.shape, jnp.shape(values)) != jnp.shape(values):
                raise ValueError(
                    f"The prior's `loc` {loc.shape} and `scale` {scale.shape} must broadcast to "
                    f"the shape of its parameter, {jnp.shape(values)}."
                )
            # Copies, because JAX pins an array that it has seen to that trace's precision.
            total += logpdf(values, loc.copy(), scale.copy()).sum()
    return total
