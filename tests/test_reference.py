"""Certified and R-computed answers, all from the default call."""

import numpy as np
import pytest
import reference
from jax.scipy import stats
from likelihoods import SCALE, flat
from numpy.testing import assert_allclose
from reference import CASES, arrays, digits, fitted, nist, nist_problem

import mleap_jax as ml

pytestmark = [reference.needed, pytest.mark.filterwarnings("error")]


def mostly_slow(cases, quick):
    """Each case compiles a model of its own, so the quick suite takes only those named."""
    for case in cases:
        name, values = (case, [case]) if isinstance(case, str) else (case.id, case.values)
        yield pytest.param(*values, id=name, marks=[pytest.mark.slow] * (name not in quick))


@pytest.mark.each_jax
@pytest.mark.parametrize(
    "case", list(mostly_slow(nist("nonlinear"), ["Eckerle4", "Lanczos1", "MGH09", "MGH10"]))
)
def test_nist_nonlinear(case):
    curve, x, y = nist_problem(case)
    model = ml.Model(lambda b, x, y: (y - curve(b, x)) ** 2 / 2)
    for start in case["starts"]:
        fit = ml.fit(model, np.array(start), (x, y))
        assert fit.status == "converged"
        assert digits(fit.params, case["certified"]["params"]) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("case", nist("nonlinear"))
def test_nist_nonlinear_with_free_sigma(case):
    curve, x, y = nist_problem(case)
    model = ml.Model(
        lambda p, x, y: -stats.norm.logpdf(y, curve(p["b"], x), p["sigma"]), constraints=SCALE
    )
    for start in case["starts"]:
        fit = ml.fit(model, {"b": np.array(start), "sigma": 1}, (x, y))
        assert fit.status == "converged"
        assert digits(fit.params["b"], case["certified"]["params"]) >= 6


@pytest.mark.parametrize("solver", [pytest.param(None, marks=pytest.mark.slow), "closed_form"])
@pytest.mark.parametrize("case", nist("linear"))
def test_nist_linear(case, solver):
    _, x, y = nist_problem(case)
    x, certified = x.reshape(len(y), -1), case["certified"]["params"]
    if case["intercept"]:
        regression = ml.PolynomialRegression(case.get("degree") or 1, solver=solver).fit(x, y)
        assert digits(regression.coef_, certified) >= 7
        x = np.column_stack([x[:, :1] ** np.arange(len(certified) - x.shape[1] + 1), x[:, 1:]])
    if solver == "closed_form":
        assert digits(ml.closed_form.least_squares(x, y), certified) >= 7
    else:
        fit = ml.fit(ml.Model(lambda b, x, y: (y - x @ b) ** 2 / 2), np.zeros(x.shape[1]), (x, y))
        # In raw powers, rounding in Wampler5's gradient alone costs ten digits.
        assert digits(fit.params, certified) >= (5 if case["name"] == "Wampler5" else 7)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    "name", list(mostly_slow(CASES, ["cox_veteran", "mixture_faithful", "weibull_lung"]))
)
def test_estimates_match_r(name):
    fit, case, _ = fitted(name)
    stderr = flat(arrays(case["stderr"]))
    assert fit.status == "converged"
    assert_allclose((flat(fit.params) - flat(arrays(case["params"]))) / stderr, 0, atol=1e-5)
    assert_allclose(flat(fit.stderr), stderr, rtol=1e-5)
    assert_allclose([fit.loglik, fit.aic / 2], [case["loglik"], case["aic"] / 2], rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_inference_matches_r(name):
    fit, case, frame = fitted(name)
    stderr = flat(arrays(case["stderr"]))
    if "stderr_hc0" in case:
        assert_allclose(flat(ml.sandwich(fit).stderr), flat(arrays(case["stderr_hc0"])), rtol=1e-5)
    if "stderr_cluster" in case:
        clustered = ml.sandwich(fit, frame[case["columns"]["cluster"]])
        assert_allclose(flat(clustered.stderr), flat(arrays(case["stderr_cluster"])), rtol=1e-5)
    for limit, side in zip(ml.profile_interval(fit), ("lower", "upper")):
        expected = flat(arrays(case["profile_95"][side]))
        assert_allclose((flat(limit) - expected) / stderr, 0, atol=1e-4)


@pytest.mark.parametrize("name", ["penalised_linear_uscrime", "penalised_logistic_pima"])
def test_penalised_paths_match_glmnet(name):
    case, frame = reference.load(name)
    data, n = (frame[case["columns"]["X"]], frame["y"]), len(frame)

    def nll(p, x, y):
        eta = p["intercept"] + x @ p["beta"]
        return (
            (y - eta) ** 2 / 2
            if "linear" in name
            else -stats.bernoulli.logpmf(y, stats.logistic.cdf(eta))
        )

    for path in case["paths"]:

        def log_prior(p, alpha=path["alpha"]):
            return -n * (alpha * abs(p["beta"]) + (1 - alpha) / 2 * p["beta"] ** 2).sum()

        init = {"intercept": 0, "beta": np.zeros(data[0].shape[1])}
        found = ml.fit_path(ml.Model(nll, log_prior), init, data, path["lambda"])
        assert found.converged.all()
        assert np.array_equal(found.params["beta"] == 0, np.array(path["beta"]) == 0)
        assert_allclose(found.params["beta"], path["beta"], atol=1e-8, rtol=1e-6)
        assert_allclose(found.params["intercept"], path["intercept"], rtol=1e-6)


def test_naive_bayes_matches_r():
    case, frame = reference.load("naive_bayes_titanic")
    X = frame[case["columns"]["X"]].to_numpy()
    for expected in case["fits"]:
        bayes = ml.NaiveBayes(expected["laplace"], categorical="all").fit(X, frame["y"])
        assert_allclose(bayes.class_prior_, expected["class_prior"], atol=1e-10, rtol=0)
        assert_allclose(
            bayes.predict_proba(case["query"]), expected["posterior"], atol=1e-10, rtol=0
        )
