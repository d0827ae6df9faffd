"""`Model`, its loss, parameter pytrees, priors and constraints."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from jax.scipy import stats
from likelihoods import (
    NORMAL,
    NORMAL_START,
    REGRESSION,
    REGRESSION_START,
    SCALE,
    SQUARES,
    cubic,
    quietly,
    regression_nll,
    squares_nll,
)
from numpy.testing import assert_allclose

import mleap_jax as ml


def test_loss_is_a_weighted_sum_with_the_priors_once():
    X, y = cubic()
    beta, weights = np.arange(4.0), np.arange(200) % 3
    model = ml.Model(squares_nll, [ml.priors.normal(2.0, loc=1), ml.priors.laplace(0.5)])
    prior = scipy.stats.norm.logpdf(beta, 1, 2) + scipy.stats.laplace.logpdf(beta, 0, 0.5)
    expected = weights @ (y - X @ beta) ** 2 / 2 - prior.sum()
    y[weights == 0] = np.nan
    assert model.loss(beta, (X, y), weights).dtype == np.float32
    with jax.enable_x64(True):
        assert model.loss(beta, (X, y), weights) == pytest.approx(expected, rel=1e-13)


def test_loss_under_transforms():
    X, y = cubic()
    gradient = jax.jit(jax.grad(SQUARES.loss))(jnp.zeros(4), (X, y), np.ones(200))
    assert_allclose(gradient, -X.T @ y, rtol=1e-5)
    losses = jax.vmap(SQUARES.loss, (0, None))(jnp.eye(4), (X, y))
    assert_allclose(losses, ((y - X.T) ** 2).sum(1) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "solver",
    [
        None,
        ml.LBFGS(),
        ml.GD(),
        ml.SGD(),
        ml.GD(optax.adam(0.1), steps=5),
        ml.SGD(optax.adam(0.1), epochs=2),
    ],
    ids=["default", "LBFGS", "GD", "SGD", "GD adam", "SGD adam"],
)
def test_a_second_fit_traces_once_and_compiles_nothing(solver, caplog):
    chex.clear_trace_counter()
    model = ml.Model(chex.assert_max_traces(regression_nll, n=2), constraints=SCALE)
    quietly(ml.fit, model, REGRESSION_START, cubic(seed=0), solver=solver)
    with jax.log_compiles():
        quietly(ml.fit, model, REGRESSION_START, cubic(seed=1), solver=solver)
    assert "Compiling" not in caplog.text


def test_names_and_structure_follow_the_pytree():
    def nll(p, y):
        return sum(((leaf - y) ** 2).sum() for leaf in jax.tree.leaves(p))

    init = {"layer": {"w": np.zeros((1, 2), int)}, "b": [0, 0.5]}
    fit = ml.fit(ml.Model(nll), init, [1, 3], fixed=["layer.w[0,1]"])
    assert fit.names == ("b[0]", "b[1]", "layer.w[0,0]", "layer.w[0,1]")
    expected = {"layer": {"w": np.array([[2.0, 0.0]])}, "b": [2.0, 2.0]}
    chex.assert_trees_all_close(fit.params, expected)
    assert_allclose(np.diag(fit.cov), [0.25, 0.25, 0.25, 0])
    assert ml.fit(ml.Model(nll), 0, [1, 3], fixed="theta").loss == 10


def test_nothing_to_estimate_is_no_error():
    X, y = cubic()
    model = ml.Model(lambda p, x, y: squares_nll(p["beta"], x, y - x[:0] @ p["none"]))
    init = {"beta": np.zeros(4), "none": np.zeros(0)}
    assert_allclose(ml.fit(model, init, (X, y)).params["beta"], np.linalg.lstsq(X, y)[0])
    assert not ml.sandwich(ml.fit(model, init, (X, y), fixed="beta")).stderr["beta"].any()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "held",
    [
        lambda X, y: (X.tolist(), y.tolist()),
        lambda X, y: (X.astype(np.int16), y.astype(np.float32)),
        lambda X, y: (np.asfortranarray(X), np.repeat(y, 2)[::2]),
        lambda X, y: (read_only(X), y.astype(object)),
        lambda X, y: (pd.DataFrame(X), pd.Series(y, dtype="Float64")),
        lambda X, y: (pl.DataFrame(X), pl.Series(y)),
        lambda X, y: (jnp.asarray(X), y.astype(">f8")),
    ],
)
def test_data_as_users_hold_it(held):
    X, y = (np.round(8 * part) for part in cubic())
    assert_allclose(ml.fit(SQUARES, np.zeros(4), held(X, y)).params, np.linalg.lstsq(X, y)[0])


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_a_row_by_column_name(kind):
    data = kind(
        {"x": [1, 2, 3], "y": [2.0, 4.0, 7.0], "on": [True, True, False], "note": list("abc")}
    )
    model = ml.Model(lambda b, row: jnp.where(~row["on"], 0, (row["y"] - b * row["x"]) ** 2))
    assert ml.fit(model, 0, data).params == pytest.approx(2)


def test_the_users_arrays_are_left_alone():
    (X, y), weights, init = cubic(), np.arange(200.0) % 2, np.zeros(4)
    ml.fit(SQUARES, init, (X, y), weights=weights).params[:] = 7
    chex.assert_trees_all_equal(
        (X, y, weights, init), (*cubic(), np.arange(200.0) % 2, np.zeros(4))
    )


def test_covariance_is_on_the_users_scale():
    y = np.array([1.0, 2.0, 6.0])
    fit = ml.fit(NORMAL, NORMAL_START, y)
    assert_allclose(fit.cov, np.diag([y.var() / 3, y.var() / 6]), atol=1e-12)
    assert fit.conf_int(0.9)[1]["mu"] == pytest.approx(
        scipy.stats.norm.ppf(0.95, 3, y.std() / 3**0.5)
    )
    assert fit.bic == pytest.approx(
        2 * np.log(3) - 2 * scipy.stats.norm.logpdf(y, 3, y.std()).sum()
    )


@pytest.mark.parametrize("limits", [(-np.inf, 9), (-2, np.inf), (-2, 9), (-np.inf, np.inf)])
def test_an_interval_that_does_not_bind_changes_nothing(limits):
    model = ml.Model(lambda mu, y: (y - mu) ** 2 / 2, constraints=ml.interval(*limits))
    fit = ml.fit(model, 0, [1, 2, 6])
    assert_allclose([fit.params, fit.stderr], [3, 3**-0.5])


def test_simplex():
    model = ml.Model(lambda p, y: -jnp.log(p[y]), constraints=ml.simplex)
    fit, p = (
        ml.fit(model, np.ones(3) / 3, np.repeat([0, 1, 2], [2, 3, 5])),
        np.array([0.2, 0.3, 0.5]),
    )
    assert_allclose(fit.params, p)
    assert_allclose(fit.cov, (np.diag(p) - np.outer(p, p)) / 10)
    assert fit.aic == pytest.approx(4 - 2 * fit.loglik)


def test_ordered_pools_what_is_out_of_order():
    model = ml.Model(lambda c, y: ((y - c) ** 2).sum() / 2, constraints=ml.ordered)
    assert_allclose(ml.fit(model, np.arange(3), [[1, 2, 5]]).stderr, 1)
    fit = ml.fit(model, np.arange(3), [[1, 5, 3]])
    assert (fit.status, fit.flagged) == ("boundary", ("theta[1]", "theta[2]"))
    assert_allclose(fit.params, [1, 4, 4], atol=1e-8)


def test_positive_definite():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[400, 3], [3, 0.1]], 50)
    model = ml.Model(
        lambda S, y: -stats.multivariate_normal.logpdf(y, 0 * y, S),
        constraints=ml.positive_definite,
    )
    fit, S = ml.fit(model, np.eye(2), y), y.T @ y / 50
    assert_allclose(fit.params, S)
    assert_allclose(fit.stderr, np.sqrt((S**2 + np.outer(np.diag(S), np.diag(S))) / 50))


def test_a_fit_survives_pickling():
    fit = ml.fit(REGRESSION, REGRESSION_START, cubic())
    assert str(pickle.loads(pickle.dumps(fit)).summary()) == str(fit.summary())


def test_summary_is_short_convertible_and_escaped():
    model = ml.Model(lambda p, y: ((p["<b>"] - y) ** 2).sum() / 2)
    fit = ml.fit(model, {"<b>": np.zeros(100)}, [1.0, 3.0])
    summary = fit.summary()
    assert len(str(summary).splitlines()) < 35
    assert "<b>" not in summary._repr_html_() and "&lt;b&gt;[0]" in summary._repr_html_()
    frame = summary.to_frame()
    assert frame.shape == (100, 8)
    assert_allclose(frame["pvalue"], 2 * scipy.stats.norm.sf(2 * 2**0.5))
