"""Predictions, tests, comparisons, profiles, simulation and optima, against peers and theory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from iminuit import Minuit
from jax.scipy import stats
from likelihoods import (
    BERNOULLI,
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    SQUARES,
    classes,
    cubic,
    quietly,
    squares_nll,
)
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import expit

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.plan import Engine, Method

X, Y = classes()
FRAME = pd.DataFrame(X, columns=list("abcd"))
SAMPLE = np.random.default_rng(0).normal(3, 2, 25)
Z = 1.959963984540054


def linear(beta, x):
    return x @ beta


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_predictions_and_wald_tests_are_statsmodels(cov_type):
    fit = ml.fit(LOGISTIC, np.zeros(4), (FRAME, Y))
    fit = ml.sandwich(fit) if cov_type == "HC0" else fit
    peer = sm.GLM(Y, X, sm.families.Binomial()).fit(cov_type=cov_type, tol=1e-13)
    expected = peer.get_prediction(X[:50]).summary_frame(alpha=0.1).to_numpy().T
    mean = ml.predict(fit, lambda beta, x: jax.nn.sigmoid(x @ beta), FRAME[:50])
    assert_allclose(mean[:2], expected[:2], rtol=1e-6)
    mapped = ml.predict(fit, linear, X[:50].tolist(), 0.9, transform=expit).to_frame()
    assert_allclose(mapped[["value", "lower", "upper"]].T, expected[[0, 2, 3]], rtol=1e-6)
    falling = ml.predict(
        fit, linear, (pl.from_pandas(FRAME[:50]),), 0.9, transform=lambda v: expit(-v)
    )
    assert_allclose(falling.lower, 1 - expected[3], rtol=1e-6)

    contrast = np.array([[0, 1, 2, 0], [0, 0, 1, -1.0]])
    for what, matrix in [
        (["theta[c]", "theta[3]"], np.eye(4)[2:]),
        (lambda b: contrast @ b, contrast),
    ]:
        test = peer.wald_test(matrix, scalar=True)
        assert_allclose(ml.wald_test(fit, what), [test.statistic, 2, test.pvalue], rtol=1e-6)


def test_predictions_of_several_numbers_in_several_chunks():
    fit, x = ml.fit(LOGISTIC, np.zeros(4), (X, Y)), classes(20_000, seed=1)[0]
    x[7, 1] = np.nan
    found = ml.predict(fit, lambda beta, x: {"each": x * beta, "sum": x @ beta}, x)
    assert_allclose(found.stderr["sum"], np.sqrt(np.sum(x @ fit.cov * x, axis=1)))
    assert_allclose(found.upper["each"][8:], (x * fit.params + Z * np.abs(x) * fit.stderr)[8:])


def test_a_matrix_free_covariance_predicts_and_tests():
    dense = ml.fit(LOGISTIC, np.zeros(4), (X, Y))
    with plan.forced(dense_limit=0, method=Method.LBFGS):
        fit = ml.fit(LOGISTIC, np.zeros(4), (X, Y))
    assert_allclose(ml.wald_test(fit, "theta[1:]"), ml.wald_test(dense, "theta[1:]"), rtol=1e-4)
    assert_allclose(ml.predict(fit, linear, X), ml.predict(dense, linear, X), rtol=1e-4, atol=1e-6)


def test_only_what_the_data_determine_is_predicted():
    twice = np.column_stack([X, X[:, 1]])
    fit, plain = (
        quietly(ml.fit, LOGISTIC, np.zeros(5), (twice, Y)),
        ml.fit(LOGISTIC, np.zeros(4), (X, Y)),
    )
    found = ml.predict(fit, linear, np.vstack([twice[:3], np.eye(5)[1]]))
    assert_allclose(np.array(found)[:, :3], ml.predict(plain, linear, X[:3]), rtol=1e-5)
    assert np.isnan(np.array(found)[:, 3]).all()
    with pytest.raises(ValueError, match=r"theta\[1\] has no standard error"):
        ml.wald_test(fit, "theta[1]")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME[list("bacd")], "another order"),
        ((FRAME[list("abd")],), "'c' is missing"),
        ({"x": FRAME.rename(columns={"d": "e"})}, "'d' is missing and 'e' is new"),
    ],
)
def test_prediction_columns_are_checked(data, message):
    for init, design in [(np.zeros(4), FRAME), (pd.Series(0.0, FRAME.columns), X)]:
        with pytest.raises(ValueError, match=message):
            ml.predict(ml.fit(LOGISTIC, init, (design, Y)), linear, data)


def test_predictions_by_column_name_and_by_code():
    rows = pd.DataFrame({"g": np.arange(200) % 3, "y": Y})
    fit = ml.fit(ml.Model(lambda a, row: (row["y"] - a[row["g"]]) ** 2 / 2), np.zeros(3), rows)
    found = ml.predict(fit, lambda a, row: a[row["g"]], pd.DataFrame({"g": [2, 0]}))
    assert_allclose(found.stderr, [66**-0.5, 67**-0.5])
    with pytest.raises(ValueError, match="out of range in row 1"):
        ml.predict(fit, lambda a, g: a[g], [0, 3])
    with pytest.raises(ValueError, match="asks for 'g'"):
        ml.predict(fit, lambda a, row: a[row["g"]], rows[["y"]])


def test_a_wald_test_counts_each_restriction_once():
    fit = ml.fit(LOGISTIC, np.zeros(4), (X, Y), fixed="theta[3]")
    once = ml.wald_test(fit, "theta[1:3]")
    assert once.df == 2
    assert_allclose(ml.wald_test(fit, lambda b: (b[1], b[2], b[1] - b[2])), once)
    assert_allclose(ml.wald_test(fit, "theta[1:]"), once)
    with pytest.raises(ValueError, match="cannot all hold"):
        ml.wald_test(fit, lambda b: (b[1], b[1] - 1))
    with pytest.raises(ValueError, match="is fixed"):
        ml.wald_test(fit, "theta[3]")


def test_comparison_by_information_criteria():
    designs = {"<b>": X[:, :2], "other": X[:, [0, 2]], "full": X}
    fits = {name: ml.fit(LOGISTIC, np.zeros(x.shape[1]), (x, Y)) for name, x in designs.items()}
    peers = [sm.Logit(Y, x).fit(disp=False) for x in designs.values()]
    table, k = ml.compare(fits), np.array([2, 2, 4])
    frame = table.to_frame()
    assert list(frame) == ["name", "loglik", "k", "aic", "aicc", "bic", "delta", "weight"]
    assert list(frame["name"]) == list(designs)
    assert_allclose(frame[["loglik", "aic", "bic"]], [(p.llf, p.aic, p.bic) for p in peers])
    aicc = [sm.tools.eval_measures.aicc(p.llf, 200, size) for p, size in zip(peers, k)]
    assert_allclose(frame["aicc"], aicc)
    assert_allclose(frame["weight"], jax.nn.softmax(-np.array(aicc) / 2), rtol=1e-4)
    assert "<b>" in table
    assert "<b>" not in table._repr_html_()

    model = ml.Model({"a": LOGISTIC.nll, "b": LOGISTIC.nll})
    split = ml.fit(model, np.zeros(4), {"a": (X[::2], Y[::2]), "b": (X[1::2], Y[1::2])})
    assert_allclose(ml.compare({"one": fits["full"], "two": split}).to_dict()["weight"], 0.5)
    for data, weights in [((X, Y[::-1]), None), ((X[1:], Y[1:]), None), ((X, Y), 1 + Y)]:
        with pytest.raises(ValueError, match="'full' and 'odd' are to different data"):
            ml.compare(
                {"full": fits["full"], "odd": ml.fit(LOGISTIC, np.zeros(4), data, weights=weights)}
            )
    with pytest.raises(ValueError, match="'map' has a prior"):
        ml.compare(
            {"map": ml.fit(ml.Model(LOGISTIC.nll, ml.priors.normal(1.0)), np.zeros(4), (X, Y))}
        )


def normal_rise(mu, sigma):
    spread = SAMPLE.var() + (SAMPLE.mean() - mu) ** 2
    return 25 * (np.log(sigma / SAMPLE.std()) + spread / sigma**2 / 2 - 0.5)


@pytest.mark.parametrize("route", [{}, {"engine": Engine.XLA}, {"stacked": False}], ids=str)
def test_a_profile_has_its_closed_form(route):
    fit = ml.fit(NORMAL, NORMAL_START, SAMPLE)
    mu, sigma = np.linspace(-2, 6, 4), np.array([0.2, 1.5, 9.0])
    with plan.forced(**route):
        found = ml.profile(fit, {"sigma": [-1, *sigma], "mu": mu})
    assert np.isinf(found[0]).all()
    assert_allclose(found[1:], normal_rise(mu, sigma[:, None]), rtol=1e-6)
    best = np.sqrt(SAMPLE.var() + (SAMPLE.mean() - mu) ** 2)
    assert_allclose(ml.profile(fit, {"mu": mu}), normal_rise(mu, best), rtol=1e-6)


def test_profiles_on_a_simplex_and_up_to_a_wall():
    counts = np.array([5, 10, 25])
    model = ml.Model(lambda p, k: -jnp.log(p[k]), constraints=ml.simplex)
    fit = ml.fit(model, np.ones(3) / 3, np.repeat(np.arange(3), counts))
    found = ml.profile(fit, {"theta[0]": [0.1, 0.6], "theta[1]": [0.5]})
    assert_allclose(
        found[:, 0], [counts @ np.log(counts / 40 / [0.1, 0.5, 0.4]), np.inf], rtol=1e-6
    )
    model = ml.Model(lambda top, y: -stats.uniform.logpdf(y, 0, top))
    fit = quietly(ml.fit, model, 5.0, [0.5, 1.0, 2.0])
    assert_allclose(ml.profile(fit, {"theta": [1.5, 3.0]}), [np.inf, 3 * np.log(1.5)], rtol=1e-5)


def test_profiles_and_contours_are_iminuits():
    rng = np.random.default_rng(0)
    events = np.append(rng.normal(5, 0.4, 25), rng.uniform(0, 10, 100))

    def density(s, b, mass, x, xp):
        return s * xp.exp(-((x - mass) ** 2) / 0.32) / np.sqrt(0.32 * np.pi) + b / 10

    parts = {
        "events": lambda p, x: -jnp.log(density(**p, x=x, xp=jnp)),
        "total": lambda p: p["s"] + p["b"],
    }
    start = {"s": 20.0, "b": 90.0, "mass": 5.1}
    fit = ml.fit(ml.Model(parts, constraints=ml.positive), start, {"events": events, "total": None})
    peer = Minuit(lambda s, b, mass: s + b - np.log(density(s, b, mass, events, np)).sum(), **start)
    peer.errordef, peer.tol = Minuit.LIKELIHOOD, 1e-4
    peer.migrad().minos()

    grid, values, _ = peer.mnprofile("s", grid=np.linspace(5, 45, 6))
    assert_allclose(ml.profile(fit, {"s": grid}), values - peer.fval, atol=1e-5)
    at_zero = 125 - 125 * np.log(12.5) - fit.loss
    assert_allclose(ml.profile(fit, {"s": [0.0]}), at_zero, rtol=1e-6)
    ends = ml.profile_interval(fit, 0.682689492, of=lambda p: p["s"])
    assert_allclose(
        np.subtract(ends, fit.params["s"]),
        [peer.merrors["s"].lower, peer.merrors["s"].upper],
        rtol=2e-3,
    )

    ax = ml.plot.contour(fit, "s", "mass", levels=[0.68])
    (drawn,) = ax.collections[0].get_paths()
    scale = np.array([fit.stderr["s"], fit.stderr["mass"]])
    gaps = (peer.mncontour("s", "mass", cl=0.68, size=12)[:, None] - drawn.vertices) / scale
    assert np.linalg.norm(gaps, axis=2).min(axis=1).max() < 0.02
    pyplot.close("all")


def test_the_profile_of_a_ratio_is_fiellers():
    x, y = cubic(30)
    fit = ml.fit(SQUARES, np.zeros(2), (x[:, :2], y))
    (a, b), v = fit.params, Z**2 * fit.cov
    roots = np.roots([a**2 - v[0, 0], -2 * (a * b - v[0, 1]), b**2 - v[1, 1]])
    assert_allclose(ml.profile_interval(fit, of=lambda p: p[1] / p[0]), np.sort(roots), rtol=1e-6)


@pytest.mark.parametrize("scale", [0.1, 4.0])
def test_a_profile_does_not_depend_on_the_scale(scale):
    fit = ml.fit(SQUARES, np.zeros(1), (np.full((1, 1), 1 / scale), [0.0]))
    ends = ml.profile_interval(fit, of=lambda p: jnp.exp(p[0]))
    assert_allclose(ends, np.exp([-Z * scale, Z * scale]), rtol=1e-5)


@pytest.mark.parametrize(
    ("of", "expected"),
    [
        (lambda b: jnp.abs(b[0]), [0, 0.64 + Z / 2]),
        (lambda b: jnp.sin(2 * b[0]), [np.sin(1.28 - Z), 1]),
        (lambda b: jnp.exp(20 * b[0]), np.exp(12.8 + 10 * Z * np.array([-1, 1]))),
    ],
    ids=["kink", "fold", "steep"],
)
def test_the_profile_of_a_function_spans_its_values_on_the_interval(of, expected):
    fit = ml.fit(SQUARES, np.zeros(1), (np.ones((4, 1)), np.full(4, 0.64)))
    assert_allclose(ml.profile_interval(fit, of=of), expected, rtol=1e-7, atol=1e-12)


def test_a_profile_of_a_zero_in_a_wide_lasso():
    z = np.linspace(-3, 3, 300)
    fit = ml.fit(ml.Model(squares_nll, ml.priors.laplace(1.0)), 0 * z, (np.eye(300), z))
    lower, upper = ml.profile_interval(fit, names="theta[160]")
    slopes = 1 + z[160] * np.array([1, -1])  # of the loss on each side of zero
    assert_allclose([-lower[160], upper[160]], np.hypot(slopes, Z) - slopes, rtol=1e-8)


def test_a_steep_prior_is_no_wall():
    fit = ml.fit(
        ml.Model(squares_nll, ml.priors.laplace(1e-12)), np.ones(1), (np.ones((1, 1)), [0])
    )
    assert_allclose(ml.profile_interval(fit)[1], Z**2 / 2e12)


@pytest.mark.parametrize(
    ("start", "prior", "of", "expected"),
    [
        (0, None, lambda b: b[0] ** 2, [0, Z**2]),
        (1, None, lambda b: b[0] * b[1], [-(Z**2) / 2, Z**2 / 2]),
        (1, None, lambda b: b[0] ** 3, [-(Z**3), Z**3]),
        (1, None, lambda b: jnp.maximum(b[0] - 1, 0), [0, Z - 1]),
        (1, ml.priors.laplace(1.0), lambda b: b[0] ** 2, [0, (np.hypot(1, Z) - 1) ** 2]),
    ],
    ids=["square", "product", "cube", "level", "on a kink"],
)
def test_a_profile_from_where_its_function_has_no_slope(start, prior, of, expected):
    fit = ml.fit(ml.Model(squares_nll, prior), np.full(2, start), (np.eye(2), np.zeros(2)))
    assert_allclose(ml.profile_interval(fit, of=of), expected, atol=1e-8)


def test_a_profile_up_to_a_limit():
    fit = ml.fit(BERNOULLI, 0.5, np.ones(20))
    assert_allclose(ml.profile(fit, {"theta": [0.9, 1]}), [-20 * np.log(0.9), 0], atol=1e-6)


def test_a_derived_profile_ends_with_its_range():
    fit = ml.fit(BERNOULLI, 0.5, np.zeros(20))
    lower, upper = ml.profile_interval(fit, of=lambda p: 100 * p)
    assert_allclose([lower, upper], [0, 100 * -np.expm1(-(Z**2) / 40)], atol=1e-4)
    fit = ml.fit(SQUARES, np.zeros(1), (np.ones((4, 1)), np.full(4, 0.5)))
    assert_allclose(
        ml.profile_interval(fit, of=lambda p: p[0] ** 2), [0, (0.5 + Z / 2) ** 2], atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: ml.profile(fit, {}), "one or two names"),
        (lambda fit: ml.profile(fit, {"theta": [0.0]}), "one free entry"),
        (lambda fit: ml.profile(fit, {"theta[0]": [np.nan]}), "finite numbers"),
        (lambda fit: ml.profile(fit, {"theta[0]": [0], "theta[a]": [0]}), "the same parameter"),
        (lambda fit: ml.profile_interval(fit, of=lambda b: b), "one number, not 4"),
        (lambda fit: ml.profile_interval(fit, names="theta", of=jnp.sum), "either `names`"),
        (lambda fit: ml.bootstrap(fit, 3, simulate=lambda b, rng: (X, Y[1:])), "unequal lengths"),
        (lambda fit: ml.bootstrap(fit, 3, clusters=Y, simulate=print), "no `clusters`"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call(ml.fit(LOGISTIC, np.zeros(4), (FRAME, Y)))


@pytest.mark.parametrize("joint", [False, True])
def test_the_parametric_bootstrap_refits_what_is_simulated(joint):
    def simulate(beta, rng):
        return FRAME, X @ beta + rng.normal(size=200)

    fit = ml.fit(ml.Model(squares_nll, joint=joint), np.zeros(4), (FRAME, Y))
    drawn = [simulate(fit.params, np.random.default_rng([1, k]))[1] for k in range(10)]
    expected = np.linalg.lstsq(X, np.transpose(drawn))[0].T
    assert_allclose(ml.bootstrap(fit, 10, 1, simulate=simulate).params, expected, atol=1e-9)


def test_the_distinct_optima_of_several_starts():
    def optima(y, **options):
        return ml.fit(ml.Model(lambda m, y: jnp.log1p((y - m) ** 2)), 4.0, y, **options).optima

    found = optima([-5.0, -5.0, 5.0], starts=12)
    stationary = np.sort(
        np.roots(2 * np.polymul([1, 5], [1, -10, 26]) + np.polymul([1, -5], [1, 10, 26]))
    )
    assert_allclose([each.params for each in found], stationary[[0, 2]], rtol=1e-6)
    assert found[0].loss < found[1].loss
    assert sum(each.count for each in found) == 12
    mirrored = optima([-5.0, 5.0], starts=12)  # they tie, and are distinct all the same
    assert_allclose([each.params for each in mirrored], [24**0.5, -(24**0.5)], rtol=1e-6)
    assert [each.count for each in optima([-5.0, 5.0])] == [1]


def test_bands_and_axes_on_an_overfitted_polynomial():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 1, 12))
    y = np.sin(6 * x) + 0.2 * rng.normal(size=12)
    design, grid = np.vander(x, 4), np.vander(np.linspace(x[0], x[-1], 400), 4)
    fit = ml.fit(SQUARES, np.zeros(4), (design, y))
    ax = ml.plot.curve(fit, x, y, predict=jnp.polyval, level=0.95)
    half = Z * np.sqrt(np.sum(grid @ np.linalg.inv(design.T @ design) * grid, axis=1))
    assert_allclose(ax.collections[1].get_paths()[0].vertices[1:401, 1], grid @ fit.params - half)

    wild = quietly(ml.PolynomialRegression(11).fit, x[:, None], y)
    low, high = ml.plot.curve(wild, x, y, level=0.95).get_ylim()
    assert np.ptp(wild.predict(grid[:, 2:3])) > 10 * np.ptp(y)
    assert low < y.min() < y.max() < high < low + 2.5 * np.ptp(y)
    assert ml.plot.estimates(fit).get_xscale() == "linear"

    x_test = np.linspace(0, 1.5, 20)
    errors = quietly(ml.error_curve, x, y, x_test, np.sin(6 * x_test), [0, 3, 11])
    low, high = ml.plot.error_curve(errors).get_ylim()
    assert np.max(errors.test) > 1e12 * np.min(errors.train)
    assert low < np.min(errors.test) < high < 1e7 * low
    raw = ml.fit(SQUARES, np.zeros(4), (np.vander(1000 * x, 4), y))
    assert ml.plot.estimates(raw).get_xscale() == "symlog"
    pyplot.close("all")
