"""Exact zeros from an L1 term in any prior, and paths."""

import chex
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from jax.scipy import stats
from likelihoods import (
    ROUTES,
    SCALE,
    SQUARES,
    classes,
    cubic,
    logistic_nll,
    objective_of,
    regression_nll,
    squares_nll,
)
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, Lasso, Ridge

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.common import full_precision

LASSO = ml.Model(squares_nll, lambda b: -20 * jnp.abs(b).sum())
SOLVERS = [None, ml.Newton(), ml.LBFGS(), ml.GD(), ml.SGD()]


def sparse(length=100, columns=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(length, columns))
    return X, X[:, :3] @ [2.0, -1.0, 0.5] + rng.normal(size=length)


def peer(X, y, l1, l2=0.0):
    options = {"fit_intercept": False, "tol": 1e-14, "max_iter": 10**6}
    return ElasticNet((l1 + l2) / len(y), l1_ratio=l1 / (l1 + l2), **options).fit(X, y).coef_


def assert_same(ours, theirs, tolerance=1e-8):
    assert (theirs == 0).any() and np.array_equal(ours == 0, theirs == 0)
    assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s).__name__)
@pytest.mark.parametrize("shape", [(100, 8), (40, 300)])
def test_every_untuned_solver_gives_exact_zeros(solver, shape):
    X, y = sparse(*shape)
    fit = ml.fit(LASSO, np.zeros(shape[1]), (X, y), solver=solver)
    assert_same(fit.params, peer(X, y, 20), 1e-3 if isinstance(solver, ml.SGD) else 1e-8)
    kept = fit.params != 0
    assert np.isnan(fit.stderr[~kept]).all()
    assert_allclose(fit.stderr[kept], np.diag(np.linalg.inv(X[:, kept].T @ X[:, kept])) ** 0.5)
    report = ml.verify(fit)
    assert report.ok and "subgradient optimality" in report.checks


@pytest.mark.parametrize(
    ("prior", "l2"),
    [
        (ml.priors.laplace(1 / 20), 0),
        (lambda b: -20 * jnp.linalg.norm(b, 1), 0),
        (lambda b: dist.Laplace(0, 1 / 20).log_prob(b).sum(), 0),
        ([ml.priors.laplace(1 / 20), lambda b: -3 * b @ b], 6),
    ],
)
def test_however_the_prior_is_written(prior, l2):
    X, y = sparse()
    assert_same(ml.fit(ml.Model(squares_nll, prior), np.ones(8), (X, y)).params, peer(X, y, 20, l2))


@pytest.mark.parametrize("power", [0, 1], ids=["fixed scale", "scale moves with sigma"])
def test_with_sigma_free(power):
    X, y = sparse()

    def prior(p):
        return stats.laplace.logpdf(p["beta"], 0, 0.05 * p["sigma"] ** power).sum()

    model = ml.Model(regression_nll, prior, constraints=SCALE)
    beta, sigma = ml.fit(model, {"beta": np.zeros(8), "sigma": 1}, (X, y)).params.values()
    assert_same(beta, peer(X, y, 20 * sigma ** (2 - power)))
    slope = (
        100
        + 8 * power
        - np.sum((y - X @ beta) ** 2) / sigma**2
        - power * 20 * abs(beta).sum() / sigma
    )
    assert slope == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("solver", [None, ml.GD()])
def test_on_some_parameters_of_a_logistic_model(solver):
    X, y = classes()
    model = ml.Model(logistic_nll, lambda b: -12 * jnp.abs(b[1:]).sum())
    beta = ml.fit(model, np.zeros(4), (X, y), solver=solver).params
    score = X.T @ (y - 1 / (1 + np.exp(-X @ beta)))
    assert beta[3] == 0 and (np.abs(score) <= 12 + 1e-7).all()
    assert_allclose(score[beta != 0], (np.sign(beta) * [0, 12, 12, 12])[beta != 0], atol=1e-7)


def test_soft_threshold():
    model = ml.Model(lambda b, y: (b - y) ** 2 / 2, lambda b: -jnp.abs(b))
    for z in (0.5, 1.0, -3.0):
        fit = ml.fit(model, 1.0, [z])
        assert fit.params == pytest.approx(ml.closed_form.soft_threshold(z, 1), abs=1e-12)
    assert ml.fit(model, 1.0, [0.5]).params == 0.0


def test_active_columns_agree_with_the_general_path():
    X, y = sparse(40, 300)
    opaque = ml.Model(lambda b, x, y: (y - (x * b).sum()) ** 2 / 2, LASSO.log_prior)
    fast, general = (ml.fit(model, np.zeros(300), (X, y)) for model in (LASSO, opaque))
    assert_allclose([fast.params, fast.stderr], [general.params, general.stderr], atol=1e-12)


def three_classes(p, x, y):
    scores = x @ p["slopes"] + p["base"]
    return jnp.logaddexp.reduce(jnp.append(scores, 0)) - jnp.append(scores, 0)[y.astype(int) % 3]


def spread_too(p, x, y):
    return -stats.norm.logpdf(y, x @ p["slopes"][:, 0], jnp.exp(x @ p["slopes"][:, 1] + p["base"]))


@pytest.mark.parametrize(
    ("nll", "base", "l1"), [(three_classes, np.zeros(2), 10), (spread_too, 0.0, 40)]
)
def test_columns_of_several_predictors_agree_with_autodiff(nll, base, l1):
    X, y = sparse(200, 150)
    model = ml.Model(nll, lambda p: -l1 * jnp.abs(p["slopes"]).sum())
    init = {"base": base, "slopes": np.zeros((150, 2))}
    weights = np.arange(200) % 3
    fit = ml.fit(model, init, (np.asfortranarray(X), y), weights=weights)
    with plan.forced(by_design=False):
        expected = ml.fit(model, init, (X, y), weights=weights)
    assert fit.converged
    assert_same(fit.params["slopes"], expected.params["slopes"])
    assert_allclose(fit.stderr["slopes"], expected.stderr["slopes"], rtol=1e-6)


def test_neighbours_that_are_nearly_alike():
    X, y = sparse(150, 400)
    X = X.cumsum(axis=1) / np.sqrt(np.arange(1, 401))
    beta = ml.fit(ml.Model(squares_nll, ml.priors.laplace(2.0)), np.zeros(400), (X, y)).params
    score = X.T @ (y - X @ beta)
    assert 0 < np.count_nonzero(beta) < 150
    assert_allclose(score, np.where(beta, np.sign(beta) / 2, score.clip(-0.5, 0.5)), atol=1e-9)


@pytest.mark.parametrize("bend", [np.inf, 1.0], ids=["squares", "huber"])
@pytest.mark.parametrize("route", ["host", "streamed"])
def test_a_path_reuses_only_a_constant_hessian(bend, route):
    X, y = sparse(200, 300)

    def huber(beta, x, y):
        return optax.losses.huber_loss(x @ beta, y, delta=bend)

    model = ml.Model(huber if bend == 1 else squares_nll, LASSO.log_prior)
    strengths = np.geomspace(3, 0.5, 6)
    with plan.forced(**ROUTES[route]):
        path = ml.fit_path(model, np.zeros(300), (X, y), strengths)
        fit = ml.fit(model, np.zeros(300), (X, y))
    assert path.converged.all()
    for beta, lam in zip(path.params, 20 * strengths):
        score = X.T @ np.clip(y - X @ beta, -bend, bend)
        assert_allclose(
            score, np.where(beta, lam * np.sign(beta), score.clip(-lam, lam)), atol=1e-7
        )
    curved = X[np.abs(y - X @ fit.params) < bend][:, fit.params != 0]
    assert_allclose(fit.stderr[fit.params != 0], np.diag(np.linalg.inv(curved.T @ curved)) ** 0.5)
    with full_precision():
        assert objective_of(model, np.zeros(300), (X, y)).data[0].formula.is_quadratic == (bend > 1)


def test_path_is_traced_once_and_keeps_its_order():
    X, y = sparse()
    chex.clear_trace_counter()
    model = ml.Model(chex.assert_max_traces(squares_nll, n=1), LASSO.log_prior)
    path = ml.fit_path(model, np.zeros(8), (X, y), [1, 50, 0, 3])
    assert path.converged.all() and path.best is None
    assert_allclose(
        path.params,
        [peer(X, y, 20), np.zeros(8), np.linalg.lstsq(X, y)[0], peer(X, y, 60)],
        atol=1e-8,
    )


@pytest.mark.parametrize("kind", ["ridge", "lasso"])
def test_cross_validation(kind):
    (X, y), folds, lams = sparse(), np.array(list("abcd") * 25), [0.1, 3, 10, 100]
    model = ml.Model(squares_nll, lambda b: -(b @ b / 2 if kind == "ridge" else jnp.abs(b).sum()))
    path = ml.fit_path(model, np.zeros(8), (X, y), lams, folds=folds)

    def solve(lam, kept):
        estimator = Ridge(lam) if kind == "ridge" else Lasso(lam / kept.sum(), tol=1e-14)
        return estimator.set_params(fit_intercept=False).fit(X[kept], y[kept]).coef_

    expected = [
        np.mean([(y - X @ solve(lam, folds != f))[folds == f] ** 2 / 2 for f in "abcd"])
        for lam in lams
    ]
    assert_allclose(path.cv_loss, expected, rtol=1e-8)
    assert_allclose(path.best.params, solve(lams[np.argmin(expected)], folds != ""), atol=1e-8)
    assert ml.verify(path.best).ok


@pytest.mark.parametrize(
    ("model", "strengths", "folds", "message"),
    [
        (LASSO, [-1], None, "not negative"),
        (SQUARES, [1], None, "has none"),
        (LASSO, [1], 1, "at least 2"),
        (LASSO, [1], [0, 1], "one label"),
    ],
)
def test_bad_paths(model, strengths, folds, message):
    with pytest.raises(ValueError, match=message):
        ml.fit_path(model, np.zeros(4), cubic(), strengths, folds=folds)
