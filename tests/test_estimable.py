"""Inference from fits that determine only some things, and checks that must not mislead."""

import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from likelihoods import LOGISTIC, SQUARES, classes, cubic, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml


def with_nuisance(kind):
    """A design whose first three coefficients are estimable, and the clean problem beneath it."""
    X, y = classes(columns=3)
    dummy = np.arange(200) < 10
    if kind == "separated":
        y[dummy] = 1
        return (np.c_[X, dummy], y), (X[~dummy], y[~dummy])
    dummy = np.arange(200) % 2
    return (np.c_[X, dummy, 1 - dummy], y), (np.c_[X, dummy], y)


@pytest.mark.parametrize("kind", ["separated", "trap"])
def test_inference_beside_a_nuisance(kind):
    fit, clean = (
        quietly(ml.fit, LOGISTIC, np.zeros(data[0].shape[1]), data) for data in with_nuisance(kind)
    )
    assert not fit.converged

    def asked(fit):
        smaller = quietly(ml.fit, LOGISTIC, 0 * fit.params, fit.data, fixed="theta[2]")
        return [
            *ml.delta(fit, lambda b: b[1] / b[2]),
            *ml.sandwich(fit).stderr[1:3],
            *np.ravel(np.array(ml.profile_interval(fit))[:, 1:3]),
            *ml.lr_test(smaller, fit),
        ]

    assert_allclose(asked(fit), asked(clean), rtol=1e-5)
    lost = [ml.sandwich(fit).stderr[3], *np.array(ml.profile_interval(fit))[:, 3]]
    assert np.isnan([*lost, *ml.delta(fit, lambda b: b[3] + b[1])]).all()
    resampled = ml.bootstrap(fit, 60)
    assert np.isnan(resampled.stderr[3])
    assert_allclose(resampled.stderr[1:3], clean.stderr[1:3], rtol=0.3)
    if kind == "trap":
        assert_allclose(ml.delta(fit, lambda b: b[3] - b[4]), [clean.params[3], clean.stderr[3]])


def test_with_nothing_estimable_inference_is_refused():
    fit = quietly(ml.fit, LOGISTIC, np.zeros(1), ([[-1], [1]], [0, 1]))
    with pytest.raises(ValueError, match="unbounded"):
        ml.sandwich(fit)


def test_halving_is_advised_only_for_a_null_on_the_boundary():
    model, y = (
        ml.Model(lambda mu, y: (y - mu) ** 2 / 2, constraints=ml.positive),
        [-0.2, 0.05, -0.05],
    )
    full = ml.fit(model, 1, y)
    assert full.status == "boundary"
    with warnings.catch_warnings(action="error"):
        assert ml.lr_test(ml.fit(model, 1, y, fixed="theta"), full).statistic == pytest.approx(3.4)
    with pytest.warns(UserWarning, match="halve"):
        ml.lr_test(ml.fit(model, 0, y, fixed="theta"), full)


def test_a_profile_shows_a_better_optimum():
    fit = ml.fit(ml.Model(lambda m, y: jnp.log1p((y - m) ** 2)), 0, [0, 0, 4, 4, 4])
    with pytest.warns(ml.ConvergenceWarning, match="better optimum"):
        ax = ml.plot.profile(fit, "theta")
    m, drawn = ax.lines[0].get_data()
    losses = 2 * np.log1p(m**2) + 3 * np.log1p((4 - m) ** 2)
    assert_allclose(drawn, 2 * (losses - fit.loss), atol=1e-9)
    assert ax.get_ylim()[0] <= drawn.min() < -4


def test_a_periodic_profile_that_never_closes():
    def von_mises(p, y):
        return jnp.log(jnp.i0(p["kappa"])) - p["kappa"] * jnp.cos(y - p["mu"])

    model = ml.Model(von_mises, constraints={"kappa": ml.positive})
    fit = ml.fit(model, {"mu": 0, "kappa": 1}, [-2.4, -1.3, -0.4, 0.1, 0.6, 1.2, 2.1, 3.0])
    assert [side["mu"] for side in ml.profile_interval(fit, names="mu")] == [-np.inf, np.inf]


def test_verify_judges_optimality_for_itself():
    short = quietly(
        ml.fit, LOGISTIC, np.zeros(4), classes(), solver=ml.GD(optax.sgd(1e-3), steps=5)
    )
    assert not ml.verify(replace(short, status=ml.Status.CONVERGED))
    good = ml.fit(SQUARES, np.zeros(4), cubic())
    assert ml.verify(replace(good, status=ml.Status.NOT_CONVERGED))
