"""Constraints on any smooth function of the parameters, for a model's `subject_to`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .common import Array, Floats, PyTree, refuse_traced
from .tracing.traced import unjitted


@dataclass(frozen=True, eq=False)
class Rule:
    """`fn(params)` stands in this `relation` to `value`, number by number."""

    relation: str  # the name of the function that made it
    fn: Callable[[PyTree], Array]
    value: Floats

    def __post_init__(self) -> None:
        name = f"ml.{self.relation}"
        if not callable(self.fn):
            raise TypeError(
                f"{name} takes a function of the parameters, such as `lambda b: A @ b`, not "
                f"{self.fn!r}."
            )
        refuse_traced(self.value, f"The `value` of {name}")
        try:
            value = np.array(self.value, float)
        except (TypeError, ValueError):
            raise TypeError(
                f"The `value` of {name} must be a number or an array, not {self.value!r}. Move "
                "what depends on the parameters into `fn`."
            ) from None
        no_limit = np.nan if self.is_equality else self.side * np.inf
        if not (np.isfinite(value) | (value == no_limit)).all():
            raise ValueError(f"Nothing can satisfy {name} with the `value` {value}.")
        object.__setattr__(self, "value", value)

    @property
    def is_equality(self) -> bool:
        return self.relation == "equal"

    @property
    def side(self) -> int:
        return -1 if self.relation == "at_least" else 1

    def excess(self, name: str, params: PyTree) -> jax.Array:
        """By how much it is broken, which is negative within an inequality."""
        result = unjitted(self.fn)(params)
        is_array = hasattr(result, "shape") or isinstance(result, int | float)
        if not is_array or jnp.iscomplexobj(result):
            raise TypeError(
                f"`{name}` must return one real array, not a {type(result).__name__}. Join several "
                "with `jnp.stack`, or give each a rule of its own."
            )
        if jnp.result_type(result).kind == "b":
            raise TypeError(
                f"`{name}` returns a comparison. Return the quantity, and give its limit as "
                "`value`: `ml.at_most(jnp.sum, 1)`."
            )
        shape = jnp.shape(result)
        paired = zip(self.value.shape[::-1], shape[::-1])
        if self.value.ndim > len(shape) or any(own not in (1, other) for own, other in paired):
            raise ValueError(
                f"`{name}` returns shape {shape}, but its `value` has shape {self.value.shape}."
            )
        # A copy, because JAX pins an array that it has seen to that trace's precision.
        return self.side * (jnp.asarray(result, float) - self.value.copy())


def equal(fn: Callable[[PyTree], Array], value: ArrayLike = 0.0) -> Rule:
    """Hold `fn(params)`, a smooth function that returns an array, at `value`."""
    return Rule("equal", fn, value)  # type: ignore[arg-type]


def at_most(fn: Callable[[PyTree], Array], value: ArrayLike = 0.0) -> Rule:
    """Keep each number of `fn(params)` at or below `value`."""
    return Rule("at_most", fn, value)  # type: ignore[arg-type]


def at_least(fn: Callable[[PyTree], Array], value: ArrayLike = 0.0) -> Rule:
    """Keep each number of `fn(params)` at or above `value`."""
    return Rule("at_least", fn, value)  # type: ignore[arg-type]
