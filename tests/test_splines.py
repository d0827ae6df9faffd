"""`ml.spline` and `fit.edf`, beside SciPy's B-splines, dense algebra and mgcv."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_integrals import logit, reference
from jax.scipy import stats
from latent_cases import SCALES
from reference import needed
from scipy.interpolate import BSpline

import mleap_jax as ml


def normal(p, eta, y):
    return -stats.norm.logpdf(y, eta, p["sigma"])


def additive(X, y, family=normal, **options):
    """A fit with a smooth of each column, and its linear predictor."""
    smooths = {f"s{j}": ml.spline(x) for j, x in enumerate(np.asarray(X).T)}

    def eta(p, x):
        return p["mean"] + sum(s(p[name], x[j]) for j, (name, s) in enumerate(smooths.items()))

    def log_density(p):
        each = enumerate(smooths.items())
        return sum(s.log_density(p[name], p["tau"][j]) for j, (name, s) in each)

    scales = {"tau": np.ones(len(smooths))} | ({"sigma": 1} if family is normal else {})
    model = ml.Model(
        lambda p, x, y: family(p, eta(p, x), y),
        latent=ml.Latent(["mean", *smooths], log_density),
        constraints={name: SCALES[name] for name in scales},
    )
    init = {"mean": 0, **scales} | {name: np.zeros(s.size) for name, s in smooths.items()}
    return ml.fit(model, init | options.pop("init", {}), (np.asarray(X), y), **options), eta


def basis_of(spline, x):
    return np.column_stack([spline(unit, x) for unit in np.eye(spline.size)])


@pytest.mark.parametrize("k", [4, 10, 25])
def test_it_is_a_centred_cubic_p_spline(k):
    rng = np.random.default_rng(0)
    x = 19_500 + rng.uniform(0, 300, 200)
    spline = ml.spline(x, k)
    coefficients = rng.normal(size=spline.size)
    curve = spline(coefficients, x)
    knots = x.min() + np.ptp(x) * (1.002 * np.arange(-3, k + 1) / (k - 3) - 0.001)
    basis = BSpline.design_matrix(x, knots, 3).toarray()
    known = np.linalg.lstsq(basis, curve)[0]
    np.testing.assert_allclose(basis @ known, curve, atol=1e-9)
    assert curve.sum() == pytest.approx(0, abs=1e-9)
    assert np.linalg.matrix_rank(basis_of(spline, x)) == k - 1
    with jax.enable_x64():
        density = stats.norm.logpdf(np.diff(known, 2), 0, 0.7).sum()
        assert float(spline.log_density(coefficients, 0.7)) == pytest.approx(float(density))
        np.testing.assert_allclose(jax.jit(spline)(coefficients, x), curve, atol=1e-10)
    for end, beyond in ((x.min(), -50.0), (x.max(), 900.0)):
        cubic = BSpline(knots, known, 3)
        tangent = cubic(end) + beyond * cubic(end, 1)
        assert spline(coefficients, end + beyond) == pytest.approx(tangent, rel=1e-7)


@needed
def test_three_smooths_agree_with_mgcv():
    known, d = reference("fields/splines_airquality")
    X = d[["x1", "x2", "x3"]].to_numpy()
    fit, eta = additive(X, d["y"])
    assert fit.status == "converged"
    assert fit.params["sigma"] == pytest.approx(known["sigma"], rel=1e-4)
    np.testing.assert_allclose(list(fit.edf.values()), [1, *known["edf"]], atol=2e-3)
    found = ml.predict(fit, eta, X)
    np.testing.assert_allclose(found.value, known["eta"], atol=2e-4)
    # mgcv's errors take the smoothness as known.
    assert (found.stderr > 0.999 * np.array(known["eta_stderr"])).all()
    scales = {name: fit.params[name] for name in SCALES}
    given, _ = additive(X, d["y"], init=scales, fixed=list(scales))
    np.testing.assert_allclose(ml.predict(given, eta, X).stderr, known["eta_stderr"], rtol=1e-3)


def test_edf_is_the_trace_of_the_hat_matrix():
    rng = np.random.default_rng(1)
    x = rng.uniform(size=120)
    y = np.sin(7 * x) + 0.3 * rng.normal(size=120)
    fit, eta = additive(x[:, None], y)
    basis = np.c_[np.ones(120), basis_of(ml.spline(x), x)]
    ridge = np.diag([0, 0] + [1] * 8) * (fit.params["sigma"] / fit.params["tau"]) ** 2
    hat = basis @ np.linalg.solve(basis.T @ basis + ridge, basis.T)
    assert sum(fit.edf.values()) == pytest.approx(np.trace(hat))
    np.testing.assert_allclose(ml.predict(fit, eta, x[:, None]).value, hat @ y, atol=1e-8)


def test_smooths_that_shrink_to_lines_are_on_a_boundary():
    rng = np.random.default_rng(2)
    X = rng.uniform(size=(150, 3)) * [1, 1e4, 1e-3]
    lines = np.c_[np.ones(150), X[:, 1:]]
    every = np.hstack([lines[:, :1], *(basis_of(ml.spline(x), x) for x in X.T)])
    noise = rng.normal(size=150)
    noise -= every @ np.linalg.lstsq(every, noise)[0]
    fit, _ = additive(X, np.sin(6 * X[:, 0]) + lines @ [1, 2e-4, 500] + 0.3 * noise)
    assert (fit.status, fit.flagged) == ("boundary", ("tau[1]", "tau[2]"))
    np.testing.assert_allclose([fit.edf["s1"], fit.edf["s2"]], 1, atol=1e-4)
    assert fit.edf["s0"] > 5


def test_any_likelihood_can_have_smooths():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 2))
    truth = np.sin(3 * X[:, 0]) + 2 * X[:, 1] ** 2 - 1
    fit, eta = additive(X, rng.logistic(size=1500) < truth, lambda p, eta, y: logit(eta, y))
    found = ml.predict(fit, eta, X)
    assert fit.status == "converged"
    assert np.mean((found.lower < truth) & (truth < found.upper)) > 0.85
    assert found.stderr.mean() < 0.2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ml.spline([1, 2, np.nan]), "nan in row 2"),
        (lambda: ml.spline([3, 3]), "two distinct values"),
        (lambda: ml.spline(np.eye(3)), "one covariate"),
        (lambda: ml.spline([1, 2], k=3), "`k`"),
        (lambda: ml.spline(["a", "b"]), "must hold numbers"),
        (lambda: ml.spline([1, 2])(np.zeros(10), 1), "9 coefficients"),
        (lambda: ml.spline([1, 2]).log_density(np.zeros(9), jnp.ones(2)), "one number"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
