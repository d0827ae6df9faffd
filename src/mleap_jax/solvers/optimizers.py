"""Any Optax optimiser as a step on the free coordinates: flat, or leaf by leaf."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, PyTree
from ..objective.queries import ArrayEvaluation, Evaluate, Evaluation
from ..parameters import Layout, joined

Leaves = tuple[Array, ...]


class Transformation(Hashable, Protocol):
    """An Optax optimiser, described here so that Optax is imported only when one is used."""

    def init(self, params: PyTree, /) -> PyTree: ...

    def update(self, updates: PyTree, state: PyTree, /, *args: Any, **extra: Any) -> PyTree: ...


class Optimizer(NamedTuple):
    """A transformation, which sees the user's structure for its masks and per-layer rules."""

    transformation: Transformation
    layout: Layout
    dtype: np.dtype = np.dtype(float)  # of the parameters and gradients that it is given

    def init(self, x: Array) -> PyTree:
        with self._driving():
            return self.transformation.init(self._tree(self.leaves(x)))

    def leaves(self, x: Array) -> Leaves:
        return self.layout.split(jnp.asarray(x, self.dtype))

    def _tree(self, leaves: Leaves) -> PyTree:
        return self.layout.structure.unflatten(leaves)

    def estimate(self, x: Array, memory: PyTree) -> Array:
        """The parameters to evaluate. A schedule-free optimiser takes its gradients elsewhere."""
        import optax

        def averaged(state: PyTree, y: Array, z: PyTree) -> Array:
            if isinstance(z, optax.MaskedNode):  # a leaf that another optimiser has
                return y
            return optax.contrib.schedule_free_eval_params(state._replace(z=z), y)

        for state in _schedule_free_states(memory):
            params = self._tree(self.leaves(x))
            x = joined(jax.tree.leaves(jax.tree.map(partial(averaged, state), params, state.z)))
        return x

    def evaluates(self, x: Array, here: ArrayEvaluation[Array]) -> bool:
        """Whether a step needs the loss at other points too, as a line search does."""
        asked = []

        def evaluate(point: Array) -> ArrayEvaluation[Array]:
            asked.append(point)
            return here

        _, memory = jax.eval_shape(lambda x: self.step(x, self.init(x), here, evaluate), x)
        return bool(asked or _schedule_free_states(memory))

    def step(
        self, x: Array, memory: PyTree, here: Evaluation[Any, Any], evaluate: Evaluate
    ) -> tuple[Array, PyTree]:
        def by_leaf(found: Evaluation[Any, Any]) -> Evaluation[Any, Any]:
            return found._replace(gradient=self.layout.split(jnp.asarray(found.gradient)))

        leaves, memory = self.step_by_leaf(
            self.layout.split(x), memory, by_leaf(here), lambda at: by_leaf(evaluate(joined(at)))
        )
        return joined(leaves), memory

    def step_by_leaf(
        self, x: Leaves, memory: PyTree, here: Evaluation[Any, Any], evaluate: Evaluate
    ) -> tuple[Leaves, PyTree]:
        import optax  # the default solver does without it, and so without its import time

        # Line searches differentiate this, and streamed rows cannot be traced through.
        @jax.custom_jvp
        def value(x: Leaves) -> Array:
            return jnp.asarray(evaluate(x).value, self.dtype)

        @value.defjvp
        def _(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Array, Array]:
            there = evaluate(*primals)
            return jnp.asarray(there.value, self.dtype), optax.tree.vdot(there.gradient, *tangents)

        gradient = self._tree(here.gradient)
        with self._driving():
            updates, memory = optax.with_extra_args_support(self.transformation).update(
                gradient,
                memory,
                self._tree(x),
                value=jnp.asarray(here.value, self.dtype),
                grad=gradient,
                value_fn=lambda params: value(tuple(jax.tree.leaves(params))),
            )
            moves = jax.tree.leaves(updates)
            if list(map(jnp.shape, moves)) != list(map(jnp.shape, x)):
                raise ValueError("its updates do not have the shapes of the parameters")
        return optax.apply_updates(tuple(map(jnp.asarray, x)), tuple(moves)), memory

    @contextmanager
    def _driving(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, TypeError, ValueError) as error:
            raise UndrivableError(
                f"The optimiser {_name(self.transformation.update)} cannot be driven ({error}). It "
                "is given the parameters, the gradient of the whole batch, and `value`, `grad` and "
                "`value_fn`. One that needs anything else needs a loop of your own around "
                "`model.loss`."
            ) from error


class UndrivableError(TypeError, ValueError):
    """An optimiser that needs more than Optax's usual arguments."""


def _schedule_free_states(memory: PyTree) -> list[PyTree]:
    """Wherever in a chain or a partition they are."""
    from optax.contrib import ScheduleFreeState

    nodes = jax.tree.leaves(memory, is_leaf=lambda node: isinstance(node, ScheduleFreeState))
    return [node for node in nodes if isinstance(node, ScheduleFreeState)]


def _name(update: Callable[..., Any]) -> str:
    """An optimiser has none, but its functions know who made them, and hold those of its parts."""
    maker = getattr(update, "__qualname__", type(update).__name__).partition(".")[0]
    held = inspect.getclosurevars(update).nonlocals if inspect.isfunction(update) else {}
    inner = [each for each in jax.tree.leaves(list(held.values())) if _is_update(each, update)]
    parts = ", ".join(map(_name, inner))
    if maker == "with_extra_args_support":
        return parts
    return f"{maker}({parts})" if parts else maker


def _is_update(candidate: Any, outer: Callable[..., Any]) -> bool:
    named = getattr(candidate, "__name__", "").endswith(("update", "update_fn"))
    return named and candidate is not outer
