import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import LOGISTIC, NORMAL, NORMAL_START, SCALE, classes, normal_nll, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml

RNG = np.random.default_rng(0)


def test_each_fit_gets_the_verdict_that_fit_gives():
    X, y = map(np.array, zip(*(classes(seed=seed) for seed in range(6))))
    y[1], X[2, :, 3], X[3, 5, 1] = X[1, :, 1] > 0, X[2, :, 2], np.nan
    with pytest.warns(ml.ConvergenceWarning, match="3 of 6 fits") as caught:
        fits = ml.fit_many(LOGISTIC, np.zeros(4), (X, y))
    assert len(caught) == 1
    assert list(fits.status[:4]) == ["converged", "unbounded", "not_identified", "not_converged"]
    assert fits.status[0] is ml.Status.CONVERGED and "row 5" in fits.messages[3]
    for k in (0, 1, 2, 4, 5):
        fit = quietly(ml.fit, LOGISTIC, np.zeros(4), (X[k], y[k]))
        assert_allclose([fits.params[k], fits.stderr[k]], [fit.params, fit.stderr], rtol=1e-8)
        assert fits.loglik[k] == pytest.approx(fit.loglik)


@pytest.mark.parametrize(
    "devices",
    [None, pytest.param(jax.devices("cpu"), marks=pytest.mark.slow)],
    ids=["one device", "four"],
)
def test_groups_of_any_sizes_with_weights(devices):
    sizes = np.r_[RNG.integers(8, 60, 3000), 100_000]
    group = RNG.permutation(np.repeat(np.arange(len(sizes)), sizes))
    y, weights = RNG.normal(group % 3, 2), RNG.choice([0, 1, 2], len(group), p=[0.05, 0.5, 0.45])
    chex.clear_trace_counter()
    model = ml.Model(chex.assert_max_traces(normal_nll, n=1), constraints=SCALE)
    labels = np.char.zfill(group.astype(str), 4)
    fits = ml.fit_many(
        model,
        NORMAL_START,
        np.where(weights, y, np.nan),
        by=labels,
        weights=weights,
        devices=devices,
    )
    total = np.bincount(group, weights)
    mean = np.bincount(group, weights * y) / total
    variance = np.bincount(group, weights * (y - mean[group]) ** 2) / total
    assert np.array_equal(fits.groups, np.unique(labels))
    assert_allclose(
        [fits.params["mu"], fits.stderr["mu"]], [mean, np.sqrt(variance / total)], atol=1e-10
    )


@pytest.mark.slow
def test_intervals_cover():
    X = RNG.normal(size=(4000, 400, 2))
    y = X @ [0.5, -0.3] + RNG.logistic(size=(4000, 400)) > 0
    fits = ml.fit_many(LOGISTIC, np.zeros(2), (X, y))
    covered = np.abs(fits.params - [0.5, -0.3]) < 1.96 * fits.stderr
    assert_allclose(covered.mean(axis=0), 0.95, atol=3 * np.sqrt(0.95 * 0.05 / 4000))


def test_options_priors_and_joint_models():
    y, weights = RNG.normal(size=(3, 10)), RNG.integers(3, size=(3, 10))
    fits = ml.fit_many(
        NORMAL, NORMAL_START, np.where(weights, y, np.inf), weights=weights, fixed="mu"
    )
    assert_allclose(fits.params["sigma"] ** 2, np.average(y**2, 1, weights))
    lasso = ml.Model(lambda b, y: (y - b) ** 2 / 2, lambda b: -2 * jnp.abs(b))
    assert_allclose(
        ml.fit_many(lasso, 0, y).params, ml.closed_form.soft_threshold(y.sum(1), 2) / 10
    )
    joint = ml.Model(lambda b, y: (jnp.diff(y) - b) ** 2 / 2, ml.priors.normal(1), joint=True)
    fits = ml.fit_many(joint, 0, y)
    assert_allclose(fits.params, (y[:, -1] - y[:, 0]) / 10)
    assert_allclose(fits.loglik, -((np.diff(y) - fits.params[:, None]) ** 2).sum(1) / 2)
    assert_allclose(ml.fit_many(joint, 0, [1, 3, 0, 1, 9.0], by=list("aabbb")).params, [1, 3])


@pytest.mark.parametrize(
    ("data", "by", "message"),
    [
        (np.ones(5), None, "pass `by=`"),
        (np.ones(5), [1, 2], "one label"),
        (np.full((2, 3), np.nan), None, "row 0"),
    ],
)
def test_bad_input(data, by, message):
    with pytest.raises(ValueError, match=message):
        ml.fit_many(NORMAL, NORMAL_START, data, by=by)
