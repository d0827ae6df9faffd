"""`argmin`: a fit as a JAX function, differentiated by the implicit function theorem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, Mask, PyTree, TooLargeError, is_traced, plain_arithmetic
from ..datasets import Dataset
from ..labels import labels_in
from ..linalg.dense import norm
from ..model import Model
from ..names import Names, as_tuple
from ..objective import queries, rounding, scaling
from ..objective.generic import off_zero
from ..parameters import Layout, joined
from ..plan import MATRIX_LIMIT
from ..screening import is_too_coarse
from ..solvers import newton
from ..solvers.loop import choose
from ..summation import Arrays, Finding, Summation, is_sound
from ..trees import flatten
from ..verdict.plain import plain_minimum
from .problem import check_model

# A round is Newton's method and the check of its answer. The second has uncorrelated coordinates,
# and the third is for one that first had to get off a saddle.
_ROUNDS, _STEPS = 3, 1000
# Of epsilon. A standard error that correlation inflates by more is that of a repeated column.
_INFLATION_EXPONENT = -0.7

Loss = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # with its magnitude


def argmin(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    weights: PyTree = None,
    fixed: Names | None = None,
) -> tuple[PyTree, jax.Array]:
    """The minimiser of a smooth model's loss, and whether it is a confirmed interior minimum.

    Both are JAX arrays, in the caller's precision. This works under `jit` and `vmap`, and can be
    differentiated with respect to the data, the weights, the `fixed` entries of `init` and whatever
    the model closes over. The derivatives hold where it has converged. The arguments are `fit`'s.
    """
    check_model(model)
    if model.latent is not None:
        raise ValueError("`argmin` cannot integrate out latent variables. Use `ml.fit`.")
    if model._rules:
        raise ValueError("`argmin` cannot honour `subject_to`. Use `ml.fit`.")
    leaves, form = flatten(init)
    held = as_tuple(fixed, "fixed")
    labels = labels_in(init)
    dataset = Dataset.of(model._parts, data, weights)
    with plain_arithmetic():
        summation = Summation.of(model, form, leaves, dataset, labels)
        theta = joined(leaves)
        arrays = Arrays.of(dataset)
        layout = Layout(form, model.constraints, held, axes=summation.functions.axes)
        if layout.size > MATRIX_LIMIT:
            raise TooLargeError(
                f"`argmin` would need a {layout.size:,} × {layout.size:,} Hessian. Use `ml.fit`, "
                "outside any transform."
            )
        if not is_traced(theta):
            layout.unconstrain(theta)  # which says what is wrong with a start
        rounded = _rounded_columns(summation, dataset)
        solve = model._jitted(
            summation, (held, rounded), partial(_checked, layout, summation, rounded)
        )
        leaves, converged, findings = solve(theta, arrays)
        summation.refuse(findings, dataset)
    return form.unflatten(leaves), converged


def _rounded_columns(summation: Summation, dataset: Dataset) -> tuple[tuple[int, int], ...]:
    """By section and position, those that a transform may have rounded to float32 on the way in."""
    return tuple(
        (number, k)
        for number, (section, nll) in enumerate(zip(dataset.sections, summation.functions.nlls))
        for k in nll.columns_read_as_floats
        if is_traced(column := section.table.columns[k])
        if column.dtype == np.float32 and column.shape
    )


def _checked(
    layout: Layout,
    summation: Summation,
    rounded: Sequence[tuple[int, int]],
    theta: jax.Array,
    arrays: Arrays,
) -> tuple[list[jax.Array], jax.Array, dict[int, Finding]]:
    leaves, converged = _solved(layout, summation, theta, arrays)
    findings = summation.findings(leaves, arrays)
    for section, k in rounded:
        converged &= ~is_too_coarse(lax.stop_gradient(arrays.columns[section][k]))
    return leaves, converged & is_sound(findings), findings


def _solved(
    layout: Layout, summation: Summation, theta: jax.Array, arrays: Arrays
) -> tuple[list[jax.Array], jax.Array]:
    def loss(summation: Summation, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return summation.loss(layout.constrain(x, theta), arrays)

    start = off_zero(layout.free_coordinates(lax.stop_gradient(theta)))
    if not layout.size:
        return layout.constrain(start, theta), jnp.isfinite(loss(summation, start)[0])
    frozen = _frozen(partial(loss, summation), start)
    found = _minimum(frozen, start, layout.logarithmic, lax.stop_gradient(arrays.rows))

    def tangent_solve(times_hessian: Callable[[jax.Array], jax.Array], y: jax.Array) -> jax.Array:
        basis = found.basis
        hessian = basis.T @ jax.vmap(times_hessian, 1, 1)(basis)
        return basis @ jnp.linalg.solve(hessian, y @ basis)

    gradient = jax.grad(lambda x: loss(summation._replace(slopes_at_zero=True), x)[0])
    x = lax.custom_root(gradient, found.x, lambda _, x: x, tangent_solve)
    return layout.constrain(x, theta), found.converged


def _frozen(loss: Loss, x: jax.Array) -> Any:
    """With no derivative in what it closes over, so that the solver's steps have none."""
    closed = jax.make_jaxpr(loss)(x)
    consts = [lax.stop_gradient(each) if is_traced(each) else each for each in closed.consts]
    return lambda x: tuple(jax.core.eval_jaxpr(closed.jaxpr, consts, x))


class _Found(NamedTuple):
    """The best of the rounds so far."""

    x: Any
    loss: Array
    margin: Array  # a difference in the loss that is more than rounding error
    basis: jax.Array  # in which the Hessian at x is about the identity
    units: Array  # each coordinate's standard error with the others held, after the first round
    converged: jax.Array
    rounds: jax.Array


def _minimum(loss: queries.Loss, x: jax.Array, logarithmic: Mask, rows: Array) -> _Found:
    epsilon = float(jnp.finfo(x.dtype).eps)

    def values(*points: jax.Array) -> jax.Array:
        return lax.map(partial(queries.value, loss), jnp.stack(points))

    def another_round(last: _Found) -> _Found:
        def evaluate(state: newton.State) -> Any:
            here = queries.products(loss, jnp.asarray(state.candidate), last.basis)
            return here._replace(hessian=here.hessian.T @ last.basis), state.candidate

        first = last.rounds == 0
        rule = choose(first, *newton.STEP_RULES[:2])
        given: Any = {"basis": last.basis, "noise": last.margin, "rule": rule}
        settings = newton.Settings.of(logarithmic, epsilon)._replace(**given)
        state = newton.solve_stacked(evaluate, settings, last.x, jnp.array(True), _STEPS)
        here = state.here
        units = choose(first, scaling.units_of(here.hessian.diagonal()), last.units)
        resolution = rounding.resolution(state.x, 1 / units, epsilon)
        plain = plain_minimum(
            values, state.x, here, last.basis, logarithmic, rows, epsilon, 0.0, resolution
        )
        determined = (norm(plain.factor) < units * epsilon**_INFLATION_EXPONENT).all()
        converged = jnp.asarray(plain.confirmed & determined)
        basis = last.basis @ scaling.whitening(here.hessian, epsilon)[0]
        margin = jnp.nan_to_num(plain.margin, posinf=0)
        found = _Found(state.x, here.value, margin, basis, units, converged, last.rounds + 1)
        better = first | converged | (here.value < last.loss - last.margin)
        return choose(better, found, last._replace(rounds=jnp.array(_ROUNDS)))

    zero = jnp.zeros(())
    false = jnp.array(False)
    start = _Found(x, zero + np.inf, zero, jnp.eye(len(x)), jnp.ones(len(x)), false, jnp.array(0))
    return lax.while_loop(lambda f: ~f.converged & (f.rounds < _ROUNDS), another_round, start)
