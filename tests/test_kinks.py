"""Kinks in `nll`, beside linear programs and closed forms."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from sklearn.svm import SVC, LinearSVC
from statsmodels.datasets import engel

import mleap_jax as ml


def check_loss(beta, x, y, tau):
    r = y - x @ beta
    return jnp.maximum(tau * r, (tau - 1) * r)


QUANTILE = ml.Model(check_loss)
PENALISED = ml.Model(check_loss, lambda beta: -2 * jnp.abs(beta).sum())
MEDIAN = ml.Model(lambda m, y: jnp.abs(y - m))
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(101), RNG.normal(size=(101, 3))])
Y = X @ [1, 2, 0, -1] + RNG.laplace(size=101)


def program(X, y, tau, weights=1.0, l1=0.0):
    """Over the positive and negative parts of the coefficients and of the residuals."""
    (n, p), X, weights = X.shape, sp.csr_array(X), weights * np.ones(len(y))
    costs = np.concatenate([np.full(2 * p, l1), tau * weights, (1 - tau) * weights])
    return {"c": costs, "A_eq": sp.hstack([X, -X, sp.eye(n), -sp.eye(n)]), "b_eq": y}


def least(*args, **options):
    return linprog(**program(*args, **options)).fun


def quietly(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.ConvergenceWarning)
        return ml.fit(*args, **options)


@pytest.mark.parametrize("tau", [0.01, 0.1, 0.25, 0.5, 0.75, 0.9])
def test_engels_quantiles_reach_the_linear_program(tau):
    data = engel.load_pandas().data
    design, y = np.column_stack([np.ones(235), data["income"]]), data["foodexp"].to_numpy()
    fit = ml.fit(QUANTILE, np.zeros(2), (design, y, np.full(235, tau)))
    assert (fit.status, fit.steps) == ("converged", 1)
    assert fit.loss == pytest.approx(least(design, y, tau), rel=1e-10)
    assert np.isnan(fit.stderr).all()
    assert "ml.bootstrap" in fit.message


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(3, 4), (8, 1), (8, 4), (60, 4)]),
    tau=st.sampled_from([0.1, 0.25, 0.5]),
    l1=st.sampled_from([0, 0, 2]),
    unit=st.sampled_from([1, 1e-8, 1e8]),
    form=st.sampled_from([np.asarray, sp.csr_array]),
)
@pytest.mark.slow
def test_with_ties_the_loss_is_the_least_and_the_status_says_if_it_is_unique(
    seed, shape, tau, l1, unit, form
):
    (n, p), rng = shape, np.random.default_rng(seed)
    design = np.column_stack([np.ones(n), rng.integers(0, 3, (n, p - 1))])
    y, weights = design @ rng.integers(-2, 3, p) + rng.poisson(1, n), rng.integers(1, 4, n)
    data = form(design), y * unit, np.full(n, tau)
    fit = quietly(PENALISED if l1 else QUANTILE, np.zeros(p), data, weights=weights)
    lp = program(design, y, tau, weights, l1)
    best, way = linprog(**lp).fun, rng.normal(size=p)
    assert fit.loss / unit == pytest.approx(best, rel=1e-9, abs=1e-9)
    optima = lp | {"A_ub": [lp["c"]], "b_ub": [best + 1e-10]}
    costs = np.concatenate([way, -way, np.zeros(2 * n)])
    ends = [linprog(**optima | {"c": side * costs}) for side in (1, -1)]
    unique = all(end.success for end in ends) and -ends[0].fun - ends[1].fun < 1e-5
    assert fit.status == ("converged" if unique else "not_identified")


@pytest.mark.parametrize("tau", [0.5, 0.03])
@pytest.mark.slow
def test_many_rows_with_ties_heavy_tails_and_a_rare_column(tau):
    rng, n = np.random.default_rng(1), 6000
    design = np.column_stack([np.ones(n), rng.integers(0, 3, n), np.arange(n) % 2000 == 7])
    y = design[:, 1] + np.round(rng.standard_cauchy(n), 1)
    fit = quietly(QUANTILE, np.zeros(3), (design, y, np.full(n, tau)))
    assert fit.status in ("converged", "not_identified")
    assert fit.loss == pytest.approx(least(design, y, tau), rel=1e-10)


def test_a_cubic_in_calendar_years():
    year = np.arange(1950.0, 2021)
    y = (year - 1980) ** 2 / 100 + np.random.default_rng(0).normal(size=71)
    fit = ml.fit(QUANTILE, np.zeros(4), (np.vander(year, 4), y, np.full(71, 0.5)))
    assert fit.loss == pytest.approx(least(np.vander((year - 1985) / 30, 4), y, 0.5), rel=1e-8)


@pytest.mark.parametrize(
    "loss",
    [
        lambda r: abs(r) / 2 - 0.2 * r,
        lambda r: 0.3 * jax.nn.relu(r) + 0.7 * jax.nn.relu(-r),
        lambda r: 0.3 * r - jnp.minimum(r, 0),
        lambda r: jnp.clip(r, 0, jnp.inf) - 0.7 * r,
        lambda r: 0.3 * r - jax.lax.clamp(-jnp.inf, r, 0.0),
        lambda r: jnp.where(r > 0, 0.3 * r, -0.7 * r),
        lambda r: r * (0.3 - (r < 0)),
        lambda r: jnp.sqrt(r**2) / 2 - 0.2 * r,
        jax.checkpoint(lambda r: 2 * abs(r) - 1.5 * abs(-r) - 0.2 * r),
    ],
)
@pytest.mark.parametrize("joint", [False, True])
def test_however_the_kink_is_written(loss, joint):
    fit = ml.fit(ml.Model(lambda b, x, y: loss(y - x @ b), joint=joint), np.zeros(4), (X, Y))
    assert fit.loss == pytest.approx(least(X, Y, 0.3), rel=1e-10)


def test_medians():
    assert ml.fit(MEDIAN, 0, [1, 2, 3, 4, 1e15]).params == 3
    assert ml.fit(MEDIAN, 0, [1, 2, 2, 9]).status == "converged"
    with pytest.warns(ml.ConvergenceWarning, match="interval of optima in theta, from 2 to 7"):
        fit = ml.fit(MEDIAN, 0, [1, 2, 7, 9])
    assert (fit.status, fit.flagged) == ("not_identified", ("theta",))
    assert fit.params == pytest.approx(4.5)


LAPLACES = [
    ml.Model(nll, constraints={"scale": ml.positive})
    for nll in (
        lambda p, y: -jax.scipy.stats.laplace.logpdf(y, p["loc"], p["scale"]),
        lambda p, y: abs((y - p["loc"]) / p["scale"]) + jnp.log(2 * p["scale"]),
    )
]


@pytest.mark.parametrize("model", LAPLACES)
@pytest.mark.parametrize("unit", [1, 1e-5, 1e5])
@pytest.mark.parametrize("count", [100, 101])
def test_a_laplace_likelihood_with_a_free_scale(model, unit, count):
    y = unit * (10 + Y[:count])
    fit, scale = quietly(model, {"loc": 0, "scale": 1}, y), np.abs(y - np.median(y)).mean()
    assert fit.status == ("converged" if count % 2 else "not_identified")
    assert fit.params == pytest.approx({"loc": np.median(y), "scale": scale}, rel=1e-9)
    assert np.isnan(fit.stderr["loc"])
    assert fit.stderr["scale"] == pytest.approx(scale / np.sqrt(count), rel=1e-6)


def test_an_exact_fit_is_unbounded_only_with_a_free_scale():
    def nll(p, x, y):
        return abs(y - x @ p["beta"]) / p["scale"] + jnp.log(p["scale"])

    model, init = (
        ml.Model(nll, constraints={"scale": ml.positive}),
        {"beta": np.zeros(4), "scale": 1},
    )
    data = X, X @ [1, 2, 0.3, 0]
    assert_allclose(
        ml.fit(model, init, data, fixed="scale").params["beta"], [1, 2, 0.3, 0], atol=1e-14
    )
    fit = quietly(model, init, data)
    assert (fit.status, fit.flagged) == ("unbounded", ("scale",))


def test_the_hinge_is_a_support_vector_machine():
    def hinge(p, x, y):
        return jax.nn.relu(1 - y * (x @ p["w"] + p["b"]))

    x, y, init = X[:, 1:], np.sign(Y - 1), {"w": np.zeros(3), "b": 0}
    fit = ml.fit(ml.Model(hinge, ml.priors.normal(1.0, on="w")), init, (x, y))
    assert_allclose(fit.params["w"], SVC(kernel="linear", tol=1e-10).fit(x, y).coef_[0], atol=1e-5)
    separated = quietly(ml.Model(hinge), init, (x, np.sign(x[:, 0])))
    assert (separated.status, separated.loss) == ("not_identified", 0)
    assert "interval" not in separated.message


def test_an_l1_prior_gives_exact_zeros_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(30, 60))
    y = design[:, 0] + rng.normal(size=30)
    fit, best = (
        ml.fit(PENALISED, np.zeros(60), (design, y, np.full(30, 0.5))),
        linprog(**program(design, y, 0.5, l1=2)),
    )
    assert_allclose(fit.params, best.x[:60] - best.x[60:120], rtol=1e-7, atol=0)


def test_limits_spare_columns_and_no_bottom():
    data = X, Y, np.full(101, 0.5)
    fit = ml.fit(ml.Model(check_loss, constraints=ml.positive), np.ones(4), data)
    bounds = [(0, None)] * 4 + [(0, 0)] * 4 + [(0, None)] * 202
    assert fit.status == "boundary"
    assert fit.loss == pytest.approx(linprog(**program(X, Y, 0.5), bounds=bounds).fun, rel=1e-10)
    spare = quietly(QUANTILE, np.zeros(5), (np.column_stack([X, X[:, 1]]), *data[1:]))
    assert (spare.status, spare.flagged) == ("not_identified", ("theta[1]", "theta[4]"))
    assert "redundant" in spare.message
    assert quietly(QUANTILE, np.zeros(4), (X, Y, np.full(101, 1.5))).status == "unbounded"


def test_curved_kinks_end_where_a_search_without_derivatives_does():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5, 80)
    y = 3 * np.exp(-0.7 * x) + 0.1 * rng.laplace(size=80)
    fit = ml.fit(ml.Model(lambda p, x, y: abs(y - p[0] * jnp.exp(-p[1] * x))), np.zeros(2), (x, y))
    options = {"method": "Nelder-Mead", "options": {"xatol": 1e-12, "fatol": 1e-12}}
    peer = minimize(lambda p: np.abs(y - p[0] * np.exp(-p[1] * x)).sum(), [3, 0.7], **options)
    assert_allclose(fit.params, peer.x, rtol=1e-8)


STICK = ml.Model(
    lambda p, x, y: (y - p["a"] - p["b"] * x - p["d"] * jnp.maximum(x - p["knot"], 0)) ** 2 / 2
)


@pytest.mark.parametrize(("dip", "on_kink"), [(0, False), (1.5, True)])
@pytest.mark.parametrize("origin", [0, 1990])
@pytest.mark.slow
def test_a_broken_stick_with_repeated_covariates(dip, on_kink, origin):
    x = np.repeat(np.arange(11.0), 5)
    noise = 0.3 * np.random.default_rng(0).normal(size=55)
    y = 1 + x / 2 - 2 * np.maximum(x - 5.4 + 0.4 * on_kink, 0) + dip * (x == 5) + noise

    def profile(knot):
        design = np.column_stack([np.ones(55), x, np.maximum(x - knot, 0)])
        return np.linalg.lstsq(design, y)[1][0] / 2

    fit = ml.fit(STICK, {"a": 0, "b": 0, "d": 0, "knot": origin + 3}, (origin + x, y))
    assert fit.loss <= min(profile(knot) for knot in np.linspace(1, 9, 801)) + 1e-9
    assert np.isnan(fit.stderr["knot"]) == on_kink
    if on_kink:
        assert fit.params["knot"] == pytest.approx(origin + 5, abs=1e-9)


def test_a_knot_that_lands_on_a_row_is_not_taken_to_be_known():
    """Its errors lie between those with that row on the one line and on the other."""
    x = np.arange(20.0)
    y = 2 * np.maximum(x - 6, 0) - 0.8 * (x == 6)
    fit = ml.fit(STICK, {"a": 0, "b": 0, "d": 1, "knot": 5.5}, (x, y))
    assert fit.params["knot"] == pytest.approx(6, abs=1e-12)

    def stderr(*columns):
        design = np.column_stack([x, np.ones(20), np.maximum(x - 6, 0), *columns])
        return np.linalg.inv(design.T @ design)[0, 0] ** 0.5

    assert 1.1 * stderr() < stderr(x > 6) <= fit.stderr["b"] <= stderr(x >= 6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_kink_whose_slopes_are_hidden_in_a_where_is_never_wrongly_confirmed(seed):
    y = np.random.default_rng(seed).normal(size=21)
    fit = quietly(ml.Model(lambda m, y: jnp.where(y < m, 0.7, 0.3) * abs(y - m)), 0.0, y)
    assert not fit.converged or fit.params == pytest.approx(np.sort(y)[6])


def test_a_gradient_method_is_told_how_far_short_it_is():
    data = X, Y, np.full(101, 0.5)
    with pytest.warns(ml.ConvergenceWarning, match=r"zigzag.* standard errors short"):
        ml.fit(QUANTILE, np.zeros(4), data, solver=ml.LBFGS(max_steps=10))
    with pytest.warns(ml.ConvergenceWarning, match="out of steps"):
        assert ml.fit(QUANTILE, np.zeros(4), data, solver=ml.Newton(max_steps=0)).steps == 0


@pytest.mark.parametrize("count", [40, 41])
def test_the_bootstrap_of_a_median_is_that_of_numpy(count, tmp_path):
    y, fitted = Y[:count], partial(ml.bootstrap, replicates=30, seed=3)
    quietly(MEDIAN, 0.0, y).save(tmp_path / "fit.npz")
    found = fitted(ml.load(tmp_path / "fit.npz", MEDIAN, y))
    draws = (np.random.default_rng([3, k]).integers(count, size=count) for k in range(30))
    assert found.failed == 0
    assert_allclose(found.params, [np.median(y[draw]) for draw in draws], rtol=1e-12)


def test_profiles_verify_parts_groups_and_many_fits():
    fit, grid = ml.fit(MEDIAN, 0.0, Y), np.linspace(0, 2, 5)
    assert ml.verify(fit)
    with pytest.raises(ValueError, match="on a kink"):
        ml.log_evidence(ml.fit(ml.Model(MEDIAN.nll, ml.priors.normal(9.0)), 0.0, Y))
    assert_allclose(
        ml.profile(fit, {"theta": grid}), np.abs(Y - grid[:, None]).sum(1) - fit.loss, atol=1e-6
    )
    label = np.arange(101) % 2 * (np.arange(101) < 50)
    grouped = ml.fit(ml.Model(lambda m, y: abs(y - m).sum()), 0.0, Y, groups=label)
    parts = ml.Model({"a": MEDIAN.nll, "b": lambda m: abs(m - Y[0])})
    assert grouped.params == ml.fit(parts, 0.0, {"a": Y[1:], "b": None}).params == np.median(Y)
    many = ml.fit_many(MEDIAN, 0.0, Y[:99].reshape(3, 33))
    assert_allclose(many.params, np.median(Y[:99].reshape(3, 33), axis=1))


@pytest.mark.slow
def test_a_support_vector_machine_on_thousands_of_sparse_columns():
    x, y = sp.random_array((300, 2500), density=0.01, rng=0), np.resize([1, -1], 300)
    model = ml.Model(lambda w, x, y: jnp.maximum(0, 1 - y * (x @ w)), ml.priors.normal(1.0))
    peer = LinearSVC(loss="hinge", fit_intercept=False, tol=1e-12).fit(x.toarray(), y)
    assert_allclose(ml.fit(model, np.zeros(2500), (x, y)).params, peer.coef_[0], atol=1e-8)


@pytest.mark.parametrize(
    "nll",
    [
        lambda p, y: -jax.nn.logsumexp(-((y - p) ** 2)),
        lambda p, y: -jax.nn.log_softmax(p * y)[0] + p @ p,
        lambda p, y: jnp.logaddexp(0, p * abs(y)).sum() + p @ p,
    ],
)
def test_the_workings_of_smooth_functions_are_not_taken_for_kinks(nll, monkeypatch):
    monkeypatch.setattr("mleap_jax.objective.atoms.Atoms.__init__", pytest.fail)
    assert ml.fit(ml.Model(nll), np.array([0.0, 2]), Y).converged


def test_kinks_of_a_function_with_no_forward_derivative():
    @jax.custom_vjp
    def doubled(m):
        return 2 * m

    doubled.defvjp(lambda m: (2 * m, None), lambda _, slope: (2 * slope,))
    fit = ml.fit(ml.Model(lambda m, y: abs(y - doubled(m)), joint=True), 0.0, Y)
    assert fit.params == pytest.approx(np.median(Y) / 2)
