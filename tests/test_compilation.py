"""What is compiled, how often, and for how long it is kept."""

import gc
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import counted
from jax.scipy import stats
from likelihoods import (
    NORMAL_START,
    REGRESSION_START,
    ROUTES,
    SCALE,
    classes,
    cubic,
    flat,
    logistic_nll,
    normal_nll,
    poisson_nll,
    quietly,
    regression_nll,
)
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import caches, plan
from mleap_jax.execution import xla

X, Y = cubic()


@pytest.fixture(autouse=True, scope="module")
def _options_are_known():
    """Asking XLA about an option compiles a trivial program, once in a process."""
    for options in (xla.SHORT_SUMS, xla.QUICK_TO_COMPILE):
        xla.if_known(options)


def autoregression(p, y):
    def step(previous, value):
        return value, -stats.norm.logpdf(value, p["mu"] * previous, p["sigma"])

    return jax.lax.scan(step, 0.0, y)[1]


def test_small_problems_compile_nothing():
    model = ml.Model(regression_nll, constraints=SCALE)
    priors = ml.priors.normal(9, on=["beta", "sigma"]), ml.priors.laplace(0.1, on="beta")
    ridge, lasso = (ml.Model(regression_nll, prior, constraints=SCALE) for prior in priors)
    with jax.enable_x64(True):
        on_device = jax.device_put((X, Y))
    with counted() as compilations:
        fit = ml.fit(model, REGRESSION_START, on_device)
        ml.sandwich(fit, np.arange(200) % 9).summary()
        ml.profile_interval(fit)
        ml.delta(fit, lambda p: jnp.exp(p["beta"]) / p["sigma"])
        ml.bootstrap(fit, 200)
        ml.lr_test(ml.fit(model, REGRESSION_START, (X, Y), fixed="beta[2]"), fit)
        assert ml.verify(fit).ok
        ml.fit(model, REGRESSION_START, (X, Y), solver=ml.LBFGS(), starts=2, dtype="float32")
        ml.log_evidence(ml.fit(ridge, REGRESSION_START, (X, Y)))
        ml.fit_path(lasso, REGRESSION_START, (X, Y), [1, 3], folds=2)
        ml.fit_many(model, REGRESSION_START, (X, Y), by=np.arange(200) % 3)
        quietly(ml.fit, ml.Model(logistic_nll), np.zeros(4), (X, X[:, 1] > 0))
        ml.fit(ml.Model(autoregression, constraints=SCALE, joint=True), NORMAL_START, Y[:30])
        for options in ({}, {"penalty": "ridge", "lam": 1}, {"penalty": "lasso", "lam": 1}):
            ml.PolynomialRegression(3, **options).fit(X[:, 1:2], Y)
            ml.error_curve(X[:, 1], Y, X[:, 1], Y, range(5), **options)
    assert compilations == []


def test_a_long_loop_takes_one_kernel():
    model = ml.Model(autoregression, constraints=SCALE, joint=True)
    with counted() as compilations:
        fit = ml.fit(model, NORMAL_START, np.tile(Y, 10))
        ml.profile_interval(fit), ml.verify(fit)
    assert len(compilations) == 1


def test_many_rows_take_three_kernels_and_more_rows_none():
    model, (design, y) = ml.Model(poisson_nll), classes(700_000, columns=30)
    with counted() as first:
        ml.fit(model, np.zeros(30), (design[:690_001], y[:690_001]))
    with counted() as second:
        ml.fit(model, np.zeros(30), (design, y))
    assert (len(first), second) == (3, [])


@pytest.mark.parametrize(
    ("route", "solver"),
    [
        ("resident", None),
        ("streamed", None),
        ("host", ml.GD()),
        ("host", ml.SGD(epochs=2)),
        ("host", ml.SGD(optax.adam(0.1), batch_size=999, epochs=2)),
    ],
)
def test_a_few_more_rows_compile_nothing(route, solver):
    model, counts = ml.Model(logistic_nll), []
    for rows in (403, 404, 411):
        with plan.forced(**ROUTES[route]), counted() as compilations:
            quietly(ml.fit, model, np.zeros(4), classes(rows), solver=solver)
        counts.append(len(compilations))
    assert counts[0] > 0 and counts[1:] == [0, 0]


def test_a_few_more_fits_or_rows_share_a_compiled_stack():
    model, y = (
        ml.Model(normal_nll, constraints=SCALE),
        np.random.default_rng(0).normal(size=(55, 55)),
    )
    with plan.forced(**ROUTES["resident"]), counted() as compilations:
        for sets in (y[:50, :50], y):
            assert_allclose(ml.fit_many(model, NORMAL_START, sets).params["sigma"], sets.std(1))
    assert len(compilations) == 1


def test_newtons_loop_is_compiled_once_its_steps_have_paid_for_it():
    model, counts, fits = ml.Model(normal_nll, constraints=SCALE), [], []
    with plan.forced(steps_before_compiling=30):
        for _ in range(12):
            with counted() as compilations:
                fits.append(ml.fit(model, NORMAL_START, Y))
            counts.append(len(compilations))
    paid = -(-30 // len(fits[0].history))
    assert counts == [int(k == paid) for k in range(12)]
    assert_allclose(flat(fits[-1].params), [Y.mean(), Y.std()], rtol=1e-12)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="the memory maps cannot be read")
@pytest.mark.parametrize("use", [ml.fit, ml.Model.loss], ids=["fit", "loss"])
@pytest.mark.slow
def test_compiled_code_is_bounded_even_if_models_are_kept(use, monkeypatch):
    monkeypatch.setattr(caches.EXECUTABLES, "size", 2)
    models, maps = [], []
    for k in range(9):
        models.append(ml.Model(lambda mu, y, k=k: jnp.cosh(y - mu - k / 9)))
        with plan.forced(**ROUTES["one kernel"]), counted() as compilations:
            use(models[-1], 0.0, Y)
        gc.collect()
        maps.append(Path("/proc/self/maps").read_text().count(" r-xp "))
        assert compilations
    assert min(maps[-3:]) <= max(maps[2:5]), maps  # a single count wobbles; a leak never falls


def test_the_least_recently_used_entry_goes_first():
    budget, built = caches.Budget(2), []
    first, second = caches.Cache(budget), caches.Cache(budget)
    for cache, key in zip([first, second, first, second, first, second], "abacab"):
        assert cache.get(key, lambda key=key: built.append(key) or key) == key
    assert built == list("abcb")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_ordinary_fit_leaves_the_caches_of_jax_alone(dtype, monkeypatch):
    monkeypatch.delattr(jax, "clear_caches")
    single, double = np.full(2, 0.5, np.float32), np.full(2, 0.25)
    helper = jax.jit(lambda mu: jnp.sum(mu * double))

    def nll(mu, y):
        return -stats.t.logpdf(y, 5, helper(mu) + jnp.sum(mu * single) + np.float32(1))

    assert ml.fit(ml.Model(nll), 0, [3, 5], dtype=dtype).params == pytest.approx(2)
    assert helper(2.0) == 1 and helper(2.0).dtype == np.float32
    with pytest.raises(TypeError, match="incompatible shapes"):
        ml.fit(ml.Model(lambda mu, y: jnp.sum(mu * jnp.ones(3))), np.zeros(2), [1])


def test_the_loss_in_float32_does_not_disturb_a_later_fit(monkeypatch):
    monkeypatch.delattr(jax, "clear_caches")
    offset = np.full(2, 0.1)
    model = ml.Model(lambda mu, y: jnp.sum((y - mu - offset) ** 2))
    assert model.loss(0.0, [1.0]).dtype == np.float32
    assert ml.fit(model, 0, [1.0, 2.0]).params == pytest.approx(1.4, abs=1e-13)


def test_a_first_fit_imports_nothing_heavy():
    code = """
import sys, numpy as np, jax.numpy as jnp, mleap_jax as ml
from jax.scipy.special import gammaln
model = ml.Model(lambda a, y: gammaln(a) - (a - 1) * jnp.log(y), constraints=ml.positive)
str(ml.sandwich(ml.fit(model, 1, [1, 2, 6])).summary())
ml.error_curve([1, 2, 3], [1, 2, 6], [1], [1], [0, 1])
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"scipy.special", "scipy.linalg", "scipy.sparse", "sklearn", "optax", "matplotlib"}
    assert "mleap_jax.inference.sandwich" in loaded and not loaded & heavy
