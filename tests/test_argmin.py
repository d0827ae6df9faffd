"""`argmin` under JAX's transforms, against closed forms and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from compilations import counted
from jax.scipy import stats
from likelihoods import (
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    SQUARES,
    classes,
    cubic,
    flat,
    irls,
    squares_nll,
    with_intercept,
)
from numpy.testing import assert_allclose

import mleap_jax as ml

X, Y = cubic(40)
WEIGHTS = np.linspace(0, 2, 40)  # the first is 0, and has a slope all the same


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def ridge(scale, X, y, weights):
    model = ml.Model(squares_nll, ml.priors.normal(scale))
    return ml.argmin(model, np.zeros(4), (X, y), weights=weights)[0]


def ridge_exactly(scale, X, y, weights):
    return jnp.linalg.solve(X.T * weights @ X + jnp.eye(4) / scale**2, X.T @ (weights * y))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_derivatives_equal_those_of_the_ridge_closed_form(mode, float64):
    args = 0.7, X.copy(), Y.copy(), WEIGHTS.copy()
    ours, exact = (jax.jit(mode(f, range(4)))(*args) for f in (ridge, ridge_exactly))
    assert_allclose(flat(ours), flat(exact), rtol=1e-8, atol=1e-12)


@pytest.mark.slow
def test_second_derivatives_under_vmap(float64):
    def curvature(solve):
        bend = jax.hessian(lambda scale: solve(scale, X.copy(), Y.copy(), WEIGHTS.copy()))
        return jax.vmap(bend)(jnp.array([0.1, 1.0, 5.0]))

    assert_allclose(curvature(ridge), curvature(ridge_exactly), rtol=1e-8)


@pytest.mark.slow
def test_a_constrained_nonlinear_model_against_finite_differences_of_fit(float64):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 5, 60)
    y = 0.5 + 3 * np.exp(-0.8 * t) + 0.1 * rng.normal(size=60)

    def problem(h):
        def nll(p, t, y):
            return -stats.t.logpdf(y, 4 + h[0], p["c"] + p["a"] * jnp.exp(-p["k"] * t), p["s"])

        constraints = {"a": ml.positive, "k": ml.interval(0, 5), "s": ml.positive}
        model = ml.Model(nll, ml.priors.normal(2 + h[1], on="a"), constraints=constraints)
        init = {"a": 1.0, "c": 0.5 + h[2], "k": 2.0, "s": 1.0}
        return (model, init, (t, y + h[3] * t)), {"weights": 1 + h[4] * t, "fixed": "c"}

    def by_argmin(h):
        args, options = problem(h)
        params, converged = ml.argmin(*args, **options)
        return jnp.stack(jax.tree.leaves(params)), converged

    def by_fit(h):
        args, options = problem(h)
        return flat(ml.fit(*args, **options).params)

    slopes, converged = jax.jit(jax.jacrev(by_argmin, has_aux=True))(jnp.zeros(5))
    differences = [(by_fit(h) - by_fit(-h)) / 2e-5 for h in 1e-5 * np.eye(5)]
    assert converged
    assert_allclose(slopes, np.transpose(differences), rtol=1e-5, atol=1e-8)


@pytest.mark.slow
@pytest.mark.each_jax
def test_every_kind_of_constraint_from_a_traced_start(float64):
    def nll(p, z, k):
        normal = stats.multivariate_normal.logpdf(z, p["mean"], p["cov"])
        return -normal - jnp.log(p["shares"][k])

    kinds = {"mean": ml.ordered, "cov": ml.positive_definite, "shares": ml.simplex}
    z, k = np.random.default_rng(0).normal([0, 3], [1, 2], (50, 2)), np.arange(50) % 3
    init = {"mean": jnp.arange(2.0), "cov": jnp.eye(2), "shares": jnp.ones(3) / 3}
    solve = jax.jit(partial(ml.argmin, ml.Model(nll, constraints=kinds)))
    params, converged = solve(init, (z, k))
    exact = {"mean": z.mean(0), "cov": np.cov(z.T, ddof=0), "shares": np.bincount(k) / 50}
    assert converged and not solve(init | {"cov": -jnp.eye(2)}, (z, k))[1]
    assert_allclose(flat(params), flat(exact), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("x64", [False, True])
def test_each_fit_of_a_batch_has_its_own_flag_in_the_callers_precision(x64):
    design, y = classes(300)
    repeated = design[:, [0, 1, 2, 2]]
    designs, ys = np.stack([design, design, repeated]), np.stack([y, design[:, 1] > 0, y])
    with jax.enable_x64(x64):
        beta, converged = jax.vmap(lambda *data: ml.argmin(LOGISTIC, np.zeros(4), data))(
            designs, ys
        )
    assert beta.dtype == (np.float64 if x64 else np.float32)
    assert converged.tolist() == [True, False, False]
    assert_allclose(beta[0], irls(design, y)[0], atol=1e-10 if x64 else 1e-4)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize(("x64", "degree"), [(False, 1), (True, 3)])
def test_powers_of_calendar_years(x64, degree):
    years = np.arange(1950.0, 2020.0)
    y = np.sin(years / 20) + np.random.default_rng(0).normal(size=70)
    with jax.enable_x64(x64):
        beta, converged = ml.argmin(
            SQUARES, np.zeros(degree + 1), (np.vander(years, degree + 1), y)
        )
    exact = np.polynomial.Polynomial.fit(years, y, degree).convert().coef[::-1]
    assert converged
    assert_allclose(beta, exact, rtol=1e-6 if x64 else 1e-2)


def test_a_second_call_compiles_nothing_and_a_perfect_fit_converges():
    ml.argmin(NORMAL, NORMAL_START, Y)
    with counted() as compiled:
        params, converged = ml.argmin(NORMAL, NORMAL_START, 1e3 * Y)
    assert converged and not compiled
    assert_allclose(flat(params), [1e3 * Y.mean(), 1e3 * Y.std()], rtol=1e-4)
    assert ml.argmin(ml.Model(lambda m, y: (y - m) ** 2), 0, [2, 2, 2]) == (2, True)


@pytest.mark.slow
@pytest.mark.each_jax
def test_frames_parts_sparse_rows_and_rows_left_out(float64):
    frame = pd.DataFrame(with_intercept(X[:, 1]), columns=["one", "x"])
    y, weights = np.append(np.nan, Y[1:]), np.sign(WEIGHTS)
    solve = partial(ml.argmin, SQUARES, np.zeros(2), (frame, y), fixed="theta[one]")
    slope, exact = jax.jacrev(lambda w: solve(weights=w)[0][1])(weights), X[1:, 1] @ X[1:, 1]
    beta = X[1:, 1] @ Y[1:] / exact
    assert_allclose(slope[1:], X[1:, 1] * (Y[1:] - beta * X[1:, 1]) / exact)

    parts = ml.Model({"rows": squares_nll, "pull": lambda beta: beta @ beta / 2})
    beta, _ = ml.argmin(parts, np.zeros(4), {"rows": (scipy.sparse.csr_array(X), Y), "pull": None})
    assert_allclose(beta, ml.closed_form.least_squares(X, Y, 1.0))


def test_what_argmin_refuses():
    with pytest.raises(ValueError, match="sigma = -1"):
        ml.argmin(NORMAL, {"mu": 0, "sigma": -1}, Y)
    with pytest.raises(ValueError, match="latent"):
        ml.argmin(ml.Model(squares_nll, latent=ml.Latent("theta", jnp.sum)), np.zeros(4), (X, Y))
    with pytest.raises(MemoryError, match=r"ml\.fit"):
        ml.argmin(SQUARES, np.zeros(20_000), (np.zeros((2, 20_000)), Y[:2]))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda s: jax.vmap(f)(s[None])])
@pytest.mark.parametrize(
    "call",
    [
        lambda s: ml.fit(SQUARES, np.zeros(4), (X, Y * s)),
        lambda s: ml.fit(SQUARES, np.ones(4) * s, (X, Y)),
        lambda s: ml.fit(SQUARES, np.zeros(4), (X, Y), weights=WEIGHTS * s),
        lambda s: ml.fit(ml.Model(squares_nll, ml.priors.normal(s)), np.zeros(4), (X, Y)),
        lambda s: ml.fit(ml.Model(lambda m, y: (y - m * s) ** 2), 0, Y),
        lambda s: ml.fit_many(NORMAL, NORMAL_START, Y.reshape(2, -1) * s),
    ],
)
def test_fit_under_a_transform_says_to_use_argmin(transform, call):
    with pytest.raises(TypeError, match=r"ml\.argmin"):
        transform(lambda s: call(s).loglik)(jnp.ones(()))


def test_a_fit_that_uses_nothing_traced_is_a_constant():
    scaled = jax.jit(lambda s: s * ml.fit(SQUARES, np.zeros(4), (X, Y), solver=ml.GD()).params)
    assert_allclose(scaled(2), 2 * np.linalg.lstsq(X, Y)[0], rtol=1e-5)
