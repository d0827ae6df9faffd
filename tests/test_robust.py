"""Weights, surveys and robust errors, and the tests and limits that follow from them."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.stats
from jax.scipy import stats
from likelihoods import (
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    SCALE,
    SQUARES,
    classes,
    flat,
    quietly,
    regression_nll,
    squares_nll,
    with_intercept,
)
from numpy.testing import assert_allclose

import mleap_jax as ml

RNG = np.random.default_rng(0)
X = with_intercept(RNG.normal(size=(500, 2)))
Y = X @ [1, 0.5, 0] + RNG.normal(size=500)
W, CLUSTERS, STRATA = RNG.uniform(0.5, 9, 500), np.arange(500) // 20, np.arange(500) // 100
ZEROS = np.zeros(3)
MEAN = ml.Model(lambda mu, y: (y - mu) ** 2 / 2)


def influences(weights):
    """Each row's part in the weighted least-squares estimate."""
    bread = np.linalg.inv(X.T * weights @ X)
    return (weights * (Y - X @ bread @ (X.T @ (weights * Y))))[:, None] * X @ bread


def hc0(weights):
    return np.linalg.norm(influences(weights), axis=0)


def from_r(name):
    path = reference.FOLDER / "robust" / name
    return json.loads(path.with_suffix(".json").read_text()), pd.read_csv(path.with_suffix(".csv"))


@pytest.mark.parametrize(
    "weights",
    [np.full(500, 1 / 500), W, 1e-8 * W, 1e8 * W, W - 2],
    ids=["normalised", "survey", "tiny", "huge", "signed"],
)
def test_weights_that_are_no_frequencies(weights):
    fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=weights)
    assert fit.converged and np.isnan([fit.aic, fit.bic]).all()
    assert_allclose([fit.stderr, ml.sandwich(fit).stderr], [hc0(weights)] * 2, rtol=1e-6)
    assert "n = 500" in fit.summary() and "sampling weights" in fit.summary()


def test_tiny_weights_do_not_stop_sgd_early():
    fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=1e-8 * W, solver=ml.SGD())
    exact = np.linalg.solve(X.T * W @ X, X.T @ (W * Y))
    assert (abs(fit.params - exact) < 0.1 * hc0(W)).all()


def test_sampling_is_said_outright():
    whole = np.ceil(W)
    for weights, sampling in [(whole, None), (W, False)]:
        fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=weights, sampling=sampling)
        assert_allclose(fit.cov, np.linalg.inv(X.T * weights @ X))
    fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=whole, sampling=True)
    assert_allclose(fit.stderr, hc0(whole))
    assert_allclose(ml.bootstrap(fit, 400).stderr, hc0(whole), rtol=0.15)


def test_many_fits_and_paths_take_sampling_weights():
    both = ml.fit_many(
        SQUARES,
        ZEROS,
        (np.vstack([X, X]), np.tile(Y, 2)),
        by=np.arange(1000) // 500,
        weights=np.append(W, 1 / W),
    )
    assert_allclose(both.stderr, [hc0(W), hc0(1 / W)], rtol=1e-6)
    ridge = ml.Model(squares_nll, ml.priors.normal(1e4))
    path = ml.fit_path(ridge, ZEROS, (X, Y), [1.0], folds=2, weights=W)
    assert_allclose(path.best.stderr, hc0(W), rtol=1e-6)


def test_sampling_weights_with_no_sandwich():
    latent = ml.Latent("u", lambda p: stats.norm.logpdf(jnp.diff(p["u"])).sum())
    model = ml.Model(lambda p, t, y: (y - p["u"][t] - p["b"] * y**2) ** 2, latent=latent)
    fit = ml.fit(model, {"u": np.zeros(25), "b": 0}, (CLUSTERS, Y), weights=W)
    assert np.isnan(flat(fit.stderr)).all() and "sampling=False" in fit.message


@pytest.mark.parametrize("clustered", [False, True])
def test_strata_of_a_finite_population(clustered, tmp_path):
    units = CLUSTERS if clustered else np.arange(500)
    totals = pd.DataFrame(influences(W)).groupby(units).sum().to_numpy().reshape(5, -1, 3)
    drawn, population = totals.shape[1], 150.0 + 100 * np.arange(5)
    variance = drawn * (1 - drawn / population) @ totals.var(axis=1, ddof=1)

    fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=W)
    clusters = CLUSTERS % 5 if clustered else None  # numbered afresh in each stratum
    survey = ml.sandwich(fit, clusters, strata=STRATA, population=population[STRATA])
    survey.save(tmp_path / "fit")
    t = scipy.stats.t(5 * drawn - 5)
    for each in (survey, ml.load(tmp_path / "fit"), pickle.loads(pickle.dumps(survey))):
        assert_allclose(each.stderr, np.sqrt(variance))
        assert_allclose(each.conf_int()[1], fit.params + t.ppf(0.975) * each.stderr)
        pvalue = 2 * t.sf(abs(fit.params[2] / each.stderr[2]))
        assert ml.wald_test(each, "theta[2]").pvalue == pytest.approx(pvalue)
    # The loss is quadratic, so a profile or a likelihood ratio says what Wald's does.
    assert_allclose(ml.profile_interval(survey), survey.conf_int(), rtol=1e-5)
    null = ml.fit(SQUARES, ZEROS, (X, Y), weights=W, fixed="theta[2]")
    assert ml.lr_test(null, survey).pvalue == pytest.approx(pvalue)
    assert_allclose(ml.bootstrap(survey, 400).stderr, survey.stderr, rtol=0.15)


def test_a_survey_that_cannot_be():
    fit = ml.fit(SQUARES, ZEROS, (X, Y), weights=W)
    for options, cause in [
        ({"strata": np.arange(500) == 0}, "single unit"),
        ({"strata": STRATA, "population": np.full(500, 50)}, "less than the units"),
        ({"strata": STRATA, "population": 1000 + CLUSTERS}, "differs between its rows"),
        ({"kind": "HC9"}, "`kind` must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ml.sandwich(fit, **options)


@reference.needed
def test_a_survey_matches_r():
    case, frame = from_r("strata_api")
    data = with_intercept(frame.ell, frame.meals), frame.y
    fit, null = (
        ml.fit(LOGISTIC, ZEROS, data, weights=frame.pw, fixed=fixed) for fixed in (None, "theta[1]")
    )
    survey = ml.sandwich(fit, strata=frame.stratum, population=frame.fpc)
    assert_allclose([survey.params, survey.stderr], [case["params"], case["stderr"]], rtol=1e-5)
    z = case["params"][1] / case["stderr"][1]
    assert ml.lr_test(null, survey).pvalue == pytest.approx(2 * scipy.stats.norm.sf(-z), abs=0.02)
    widths = np.subtract(*ml.profile_interval(survey)) / np.subtract(*survey.conf_int())
    assert_allclose(widths, 1, atol=0.05)


@pytest.mark.parametrize("sigma", [100, 0.01])
def test_a_summary_knows_squares_from_a_density(sigma):
    fit = ml.fit(SQUARES, ZEROS, (X, sigma * Y))
    table = fit.summary().to_frame()
    assert_allclose(fit.stderr, np.sqrt(np.diag(np.linalg.inv(X.T @ X))))
    assert_allclose(table["sandwich"], sigma * hc0(np.ones(500)))
    assert table[["z", "pvalue", "lower", "upper"]].isna().all(axis=None)
    assert "log-density" in fit.summary()


def test_a_summary_raises_no_false_alarm():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        for model, init, data in [
            (NORMAL, NORMAL_START, rng.normal(size=3 + seed)),
            (LOGISTIC, np.zeros(4), classes(30 + seed, seed)),
            (MEAN, 0, rng.normal(size=2 + seed)),
        ]:
            assert "sandwich" not in quietly(ml.fit, model, init, data).summary()


def sorted_cox(p, x, time, event):
    risk = x @ p["beta"]
    return event * (jax.lax.cumlogsumexp(risk, reverse=True) - risk)


@pytest.mark.parametrize("nll", [reference.cox, sorted_cox])
def test_no_sandwich_for_terms_that_share_rows(nll):
    data = X[:100, 1:], np.arange(100.0), Y[:100] > 0
    fit = ml.fit(ml.Model(nll, joint=True), {"beta": np.zeros(2)}, data)
    with pytest.raises(ValueError, match="depends on other rows"):
        ml.sandwich(fit)


def test_a_series_has_a_sandwich():
    def terms(theta, y):
        return jax.lax.scan(lambda e, y: (y - theta * e, (y - theta * e) ** 2 / 2), 0.0, y)[1]

    series = (Y - X @ [1, 0.5, 0])[1:] + 0.6 * (Y - X @ [1, 0.5, 0])[:-1]
    fit = ml.fit(ml.Model(terms, joint=True), 0, series)
    with jax.enable_x64(True):
        scores = jax.jacfwd(terms)(fit.params, series)
    assert ml.sandwich(fit).stderr == pytest.approx(np.linalg.norm(scores) * fit.stderr**2)


def test_an_extended_fit():
    def fitted(count, start):
        parts = {"events": lambda p, y: y - jnp.log(count(p)), "total": count}
        return ml.fit(ml.Model(parts), start, {"events": Y[:400], "total": None})

    plain = fitted(lambda p: p, 100)
    assert ml.sandwich(plain).stderr == pytest.approx(20)
    with pytest.raises(ValueError, match="simulate="):
        ml.bootstrap(plain)
    with pytest.raises(ValueError, match="linear in the parameters"):
        ml.sandwich(fitted(jnp.exp, 5))


def test_too_few_clusters():
    design = with_intercept(np.random.default_rng(1).normal(size=(500, 4)))
    robust = ml.sandwich(ml.fit(SQUARES, np.zeros(5), (design, Y)), np.arange(500) % 4)
    with pytest.raises(ValueError, match="too few clusters"):
        ml.wald_test(robust, "theta[1:]")
    means = ml.fit(ml.Model(lambda a, g, y: (y - a[g]) ** 2), np.zeros(5), (STRATA, Y))
    assert np.isnan(ml.sandwich(means, STRATA).stderr).all()


@pytest.mark.slow
def test_an_effect_for_each_cluster():
    model = ml.Model(lambda p, g, x, y: (y - p["a"][g] - p["b"] * x) ** 2 / 2)
    fit = ml.fit(model, {"a": np.zeros(25), "b": 0}, (CLUSTERS, X[:, 1], Y))
    within = X[:, 1] - X[:, 1].reshape(25, 20).mean(axis=1)[CLUSTERS]
    scores = np.bincount(CLUSTERS, within * (Y - fit.params["b"] * within))
    expected = np.linalg.norm(scores) / (within @ within)
    resampled = ml.bootstrap(fit, 100, clusters=CLUSTERS)
    assert resampled.failed == 0
    for errors, tolerance in [(ml.sandwich(fit, CLUSTERS).stderr, 1e-6), (resampled.stderr, 0.2)]:
        assert errors["b"] == pytest.approx(expected, tolerance)
        assert np.isnan(errors["a"]).all()


@pytest.mark.slow
def test_the_sandwich_of_many_groups_in_float32():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50_000, 8, 2)), rng.normal(size=(50_000, 8))
    data = np.arange(50_000).repeat(8), x.reshape(-1, 2), y.ravel()
    model = ml.Model(lambda w, g, x, y: (y - w[g] @ x) ** 2 / 2)
    fit = ml.fit(model, np.zeros((50_000, 2)), data, dtype="float32")
    solver = np.linalg.pinv(x)
    residuals = y - (x @ solver @ y[..., None])[..., 0]
    expected = np.linalg.norm(solver * residuals[:, None], axis=2)
    assert_allclose(ml.sandwich(fit).stderr, expected, rtol=1e-3)


def compare_both_ways(first, second, cause):
    for ask in (ml.lr_test, lambda a, b: ml.compare({"first": a, "second": b})):
        with pytest.raises(ValueError, match=cause):
            ask(first, second)


def test_fits_to_different_responses():
    def fitted(response, frame, **options):
        def nll(p, row):
            return -stats.norm.logpdf(row[response], p["a"] + p["b"] * row["x"], p["sigma"])

        start = {"a": 0, "b": 0, "sigma": 1}
        return ml.fit(ml.Model(nll, constraints=SCALE), start, frame, **options)

    frame = {"x": X[:, 1], "y": Y.copy(), "z": np.exp(Y)}
    null = fitted("y", frame, fixed="b")
    assert ml.lr_test(null, fitted("y", frame)).pvalue < 1e-6
    compare_both_ways(null, fitted("z", frame), "different (columns|responses)")
    frame["y"] /= 10
    compare_both_ways(null, fitted("y", frame), "changed")


def test_fits_whose_flat_directions_differ():
    def fitted(columns, latent, **options):
        def nll(p, x, y):
            return regression_nll(p, x[columns], y)

        model = ml.Model(nll, latent=latent, constraints=SCALE)
        return ml.fit(model, {"beta": np.zeros(2), "sigma": 1}, (X, Y), **options)

    reml, first_two = ml.Latent("beta", lambda p: 0.0), slice(2)
    full = fitted(first_two, reml)
    assert ml.lr_test(fitted(first_two, reml, fixed="sigma"), full).df == 1
    compare_both_ways(fitted(slice(None, None, 2), reml, fixed="sigma"), full, "flat")
    compare_both_ways(fitted(first_two, None, fixed=["beta", "sigma"]), full, "flat")


def test_predictions_after_a_lasso():
    fit = ml.fit(ml.Model(squares_nll, ml.priors.laplace(0.01)), ZEROS, (X, Y))
    kept = X[:, :2]
    expected = np.sqrt(np.vecdot(kept @ np.linalg.inv(kept.T @ kept), kept))
    assert fit.params[2] == 0
    assert_allclose(ml.predict(fit, lambda beta, x: x @ beta, X).stderr, expected)
