"""The ready-made models and the plots."""

import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from likelihoods import NORMAL, NORMAL_START, SQUARES, cubic, flat, squares_nll
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mleap_jax as ml

DESIGN, Y = cubic()
X = DESIGN[:, 1:2]
RNG = np.random.default_rng(0)
LABEL = RNG.integers(3, size=300)
CODES = RNG.integers(3, size=(300, 2)) + (LABEL[:, None] == [0, 1])
NUMBERS = RNG.normal(size=(300, 2)) + LABEL[:, None]
TABLE = {"word": np.array(list("abcd"))[CODES[:, 0]].tolist(), "size": NUMBERS[:, 0]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        ml.NaiveBayes(),
        ml.NaiveBayes(counts="all"),
        ml.PolynomialRegression(solver="closed_form"),
        pytest.param(ml.PolynomialRegression(), marks=pytest.mark.slow),
        pytest.param(ml.PolynomialRegression(2, "ridge", 0.1), marks=pytest.mark.slow),
        pytest.param(ml.PolynomialRegression(1, "lasso", 0.1), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_scikit_learn_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("solver", [None, "closed_form", ml.GD(), ml.SGD()])
def test_polynomial_by_any_solver(solver):
    coef = ml.PolynomialRegression(3, solver=solver).fit(X, Y).coef_
    assert_allclose(coef, np.linalg.lstsq(DESIGN, Y)[0], atol=1e-2 if solver == ml.SGD() else 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("penalty", "peer"), [("ridge", Ridge(9)), ("lasso", Lasso(9 / 300, tol=1e-14, max_iter=10**6))]
)
def test_penalties_are_on_the_monomials(intercept, penalty, peer):
    y = NUMBERS[:, 0] * NUMBERS[:, 1] + LABEL + 3
    ours = ml.PolynomialRegression(2, penalty, 9, intercept).fit(NUMBERS, y)
    features = PolynomialFeatures(2, include_bias=intercept).fit_transform(NUMBERS)
    peer.set_params(fit_intercept=not intercept).fit(features, y)
    assert_allclose(
        ours.coef_, peer.coef_ if intercept else [peer.intercept_, *peer.coef_], atol=1e-8
    )
    assert_allclose(ours.predict(NUMBERS), peer.predict(features), atol=1e-7)


def test_calendar_years_and_high_degree():
    years = np.arange(2000, 2011)[:, None]
    assert ml.PolynomialRegression(3).fit(years, (years[:, 0] - 2005) ** 3).predict(
        [[2012]]
    ) == pytest.approx(343)
    expected = np.polynomial.Legendre.fit(X[:, 0], Y, 30)(X[:, 0])
    assert_allclose(
        ml.PolynomialRegression(30).fit(X + 2000, Y).predict(X + 2000), expected, atol=1e-8
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("lam", [1e-6, 1e-3, 1])
def test_lasso_on_calendar_years(intercept, lam):
    years = np.arange(1990.0, 2021.0)
    y = ((years - 2005) / 9) ** 3 + np.sin(years)
    lasso = ml.PolynomialRegression(3, "lasso", lam, intercept).fit(years[:, None], y)

    def loss(coef):
        return (
            np.sum((np.polyval(coef[::-1], years) - y) ** 2) / 2
            + lam * np.abs(coef[1 - intercept :]).sum()
        )

    for dropped in range(16):  # no least-squares fit to a subset of the terms does better
        kept = dropped >> np.arange(4) & 1
        assert (
            loss(lasso.coef_)
            <= loss(ml.closed_form.least_squares(np.vander(years, 4, True) * kept, y)) + 1e-6
        )


def test_error_curve_and_grid_search_find_the_degree():
    design, y = cubic(seed=1)
    curve = ml.error_curve(X[:, 0], Y, design[:, 1], y, [1, 3, 25], solver="closed_form")
    assert curve.best_degree == 3
    assert curve.test[0] == pytest.approx(
        np.mean((np.polyval(np.polyfit(X[:, 0], Y, 1), design[:, 1]) - y) ** 2)
    )
    pipeline = make_pipeline(StandardScaler(), ml.PolynomialRegression())
    search = GridSearchCV(pipeline, {"polynomialregression__degree": [1, 3]}, cv=2).fit(X, Y)
    assert search.best_estimator_[-1].degree == 3
    assert (
        GridSearchCV(ml.NaiveBayes(), {"alpha": [0, 1]}).fit(pd.DataFrame(TABLE), LABEL).best_score_
        > 0.5
    )


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (ml.PolynomialRegression(2, "ridge", -1), "`lam`"),
        (ml.PolynomialRegression(2, lam=1), "penalty"),
        (ml.PolynomialRegression(2, "lasso", 1, solver="closed_form"), "no closed form"),
        (ml.PolynomialRegression(10**4), "too many"),
        (ml.NaiveBayes(-1), "`alpha`"),
        (ml.NaiveBayes(categorical=["colour"]), "colour"),
    ],
)
def test_bad_options(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(NUMBERS, LABEL)


@pytest.mark.parametrize(
    "options", [{}, {"penalty": "ridge", "lam": 2}, {"penalty": "lasso", "lam": 2}]
)
def test_the_error_curve_is_that_of_the_estimator(options):
    curve = ml.error_curve(NUMBERS[:99], LABEL[:99], NUMBERS, LABEL, [0, 2, 5], **options)
    for degree, error in zip(curve.degrees, curve.test):
        regression = ml.PolynomialRegression(degree, **options).fit(NUMBERS[:99], LABEL[:99])
        assert error == pytest.approx(np.mean((regression.predict(NUMBERS) - LABEL) ** 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [1, np.nan, 3]}, "`y` must be finite.*row 1"),
        ({"y_test": [1, 2]}, "`y_test` must have one value for each row of `x_test`"),
        ({"x": list("abc")}, "`x` is not numeric"),
        ({"x_test": pd.DataFrame({"b": [1, 2, 3], "a": [4, 5, 7]})}, "in the same order"),
        ({"degrees": []}, "empty"),
    ],
)
def test_bad_input_to_the_error_curve(changes, message):
    frame, y = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 7]}), [1, 2, 3]
    given = {"x": frame, "y": y, "x_test": frame, "y_test": y, "degrees": [1]}
    with pytest.raises(ValueError, match=message):
        ml.error_curve(**given | changes)


def test_a_degree_that_the_data_cannot_determine():
    with pytest.warns(ml.ConvergenceWarning, match="cannot determine degree 3"):
        regression = ml.PolynomialRegression(3).fit([[0], [1], [1], [2]], [0, 1, 3, 0])
    assert_allclose(regression.predict([[1]]), 2)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, lambda t: list(zip(*t.values()))])
def test_a_mixed_table_is_the_product_of_its_parts(frame):
    words = CategoricalNB(alpha=0.5).fit(CODES[:, :1], LABEL)
    sizes = GaussianNB(var_smoothing=0).fit(NUMBERS[:, :1], LABEL)
    joint = (
        words.predict_proba(CODES[:, :1]) * sizes.predict_proba(NUMBERS[:, :1]) / sizes.class_prior_
    )
    ours = ml.NaiveBayes(0.5).fit(frame(TABLE), LABEL).predict_proba(frame(TABLE))
    assert_allclose(ours, joint / joint.sum(1, keepdims=True))


def test_missing_and_unseen_values_drop_out():
    table = pd.DataFrame(TABLE)
    bayes = ml.NaiveBayes().fit(table, LABEL)
    query = pd.DataFrame({"word": ["z", None, pd.NA, "z"], "size": [1, 1, 1, np.nan]})
    alone = ml.NaiveBayes().fit(NUMBERS[:, :1], LABEL).predict_proba([[1]])[0]
    assert_allclose(bayes.predict_proba(query), [alone] * 3 + [np.bincount(LABEL) / 300])
    with pytest.raises(ValueError, match="word"):
        bayes.predict(table.rename(columns={"word": "other"}))


def test_units_and_constant_columns_have_no_effect():
    changed = np.column_stack([NUMBERS * [1e9, 1e-9], np.full(300, 0.1)])
    plain, other = (ml.NaiveBayes().fit(x, LABEL).predict_proba(x) for x in (NUMBERS, changed))
    assert_allclose(other, plain)


def test_a_row_that_every_class_finds_impossible():
    bayes = ml.NaiveBayes(0).fit([["a", "x"], ["a", "x"], ["b", "y"]], [0, 0, 1])
    assert_allclose(bayes.predict_proba([["a", "y"], ["a", "x"]]), [[2 / 3, 1 / 3], [1, 0]])


def test_batches_and_weights_add_up():
    table, counts = pd.DataFrame(TABLE), np.arange(300) % 3
    whole = ml.NaiveBayes().fit(table.loc[table.index.repeat(counts)], LABEL.repeat(counts))
    batched = ml.NaiveBayes()
    for rows in np.array_split(np.argsort(LABEL), 5):
        batched.partial_fit(table.loc[rows], LABEL[rows], [0, 1, 2], counts[rows])
    assert_allclose(batched.predict_proba(table), whole.predict_proba(table))


def test_counting_finds_what_the_gradient_finds():
    model = ml.Model(
        lambda p, x, y: -jnp.log(p["class"][y] * p["table"][y, x]),
        lambda p: 2 * jnp.log(p["table"]).sum(),
        constraints=ml.simplex,
    )
    fit = ml.fit(
        model, {"class": np.full(3, 1 / 3), "table": np.full((3, 4), 1 / 4)}, (CODES[:, 0], LABEL)
    )
    bayes = ml.NaiveBayes(2, "all").fit(CODES[:, :1], LABEL)
    assert_allclose(bayes.class_prior_, fit.params["class"])
    assert_allclose(bayes.attributes_[0].probabilities(2), fit.params["table"])


def test_plots_show_their_results():
    regression = ml.PolynomialRegression(3).fit(X, Y)
    normal = ml.fit(NORMAL, NORMAL_START, Y)
    descent = ml.fit(SQUARES, np.zeros(4), (DESIGN, Y), solver=ml.GD())
    path = ml.fit_path(
        ml.Model(squares_nll, ml.priors.normal(1)), np.zeros(4), (DESIGN, Y), [1, 9], folds=2
    )
    errors = ml.error_curve(X, Y, X, Y, [1, 2], solver="closed_form")
    for ax, line, expected in [
        (ml.plot.curve(regression, X, Y), 0, lambda x: regression.predict(x[:, None])),
        (
            ml.plot.history(descent, np.linalg.lstsq(DESIGN, Y)[0]),
            0,
            lambda _: descent.history - descent.loss,
        ),
        (ml.plot.error_curve(errors), 1, lambda _: errors.test),
        (ml.plot.path(path), 2, lambda _: path.params[:, 2]),
        (
            ml.plot.profile(normal, "mu"),
            0,
            lambda mu: 200 * np.log1p((mu - Y.mean()) ** 2 / Y.var()),
        ),
        (ml.plot.estimates(normal), 1, lambda x: np.argsort([Y.mean(), Y.std()])[np.argsort(x)]),
    ]:
        assert ax.get_xlabel() and ax.get_ylabel()
        x, y = ax.lines[line].get_data()
        assert_allclose(y, expected(np.asarray(x)), atol=1e-8)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"mleap-jax\[plot\]"):
        ml.plot.history(ml.fit(NORMAL, NORMAL_START, Y))


@pytest.mark.parametrize("solver", [None, "closed_form", ml.GD()], ids=repr)
def test_a_line_reports_the_normal_model(solver):
    x, y = np.arange(6.0)[:, None], [1.1, 2.9, 5.2, 6.8, 9.1, 11.0]
    line = ml.PolynomialRegression(1, solver=solver).fit(x, y)
    expected = [1.038095, 1.991429, 0.096672, 0.031930, 0.133571]
    assert_allclose([*line.coef_, *line.stderr_, line.sigma_], expected, atol=1e-6)
    std = line.sigma_ * np.sqrt(1 / 6 + (x[:, 0] - 2.5) ** 2 / 17.5)
    assert_allclose(line.predict(x, return_std=True), [line.predict(x), std])
    if solver != "closed_form":
        assert_allclose([line.fit_.loglik, line.fit_.aic], [3.565092, 6 - 7.130184], atol=1e-6)
        assert_allclose(line.fit_.stderr["coef"], line.stderr_)
        assert "coef[1]" in line.fit_.summary()


@pytest.mark.parametrize("penalty", [None, "ridge", "lasso"])
def test_a_polynomial_fit_is_that_of_its_own_model(penalty):
    rng = np.random.default_rng(0)
    x, weights = rng.uniform(1, 3, (40, 1)), rng.integers(3, size=40)
    y = 1 + x[:, 0] ** 2 + 0.1 * rng.normal(size=40)
    options = {"penalty": penalty, "lam": 0.5 if penalty else 0, "penalize_intercept": False}
    curve = ml.PolynomialRegression(3, **options).fit(x, y, weights)
    ours, init = curve.fit_, {"coef": np.zeros(4), "sigma": curve.sigma_ if penalty else 1}
    again = ml.fit(ours.model, init, ours.data, weights=weights, fixed=["sigma"] * bool(penalty))
    for ask in (
        lambda f: [f.params, f.stderr, f.loglik, f.loss, f.bic],
        lambda f: ml.sandwich(f).cov,
    ):
        assert_allclose(flat(ask(ours)), flat(ask(again)), rtol=1e-6, atol=1e-10)
    assert_allclose(curve.stderr_, again.stderr["coef"], rtol=1e-6)
    assert ml.verify(ours)


def test_aic_and_the_likelihood_ratio_choose_the_degree():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (60, 1))
    y = 0.01 * (x[:, 0] ** 2 + 0.1 * rng.normal(size=60))
    fits = [ml.PolynomialRegression(degree).fit(x, y).fit_ for degree in range(5)]
    assert np.argmin([fit.bic for fit in fits]) == 2
    squares = [np.polyfit(x[:, 0], y, degree, full=True)[1][0] for degree in (1, 2)]
    assert ml.lr_test(fits[1], fits[2])[:2] == (
        pytest.approx(60 * np.log(squares[0] / squares[1])),
        1,
    )


@pytest.mark.parametrize("solver", [None, "closed_form"])
def test_ridge_at_a_high_degree(solver):
    x = np.linspace(0, 1, 200)
    powers, y = np.vander(x, 61, increasing=True), np.sin(6 * x)
    ridge = ml.PolynomialRegression(60, "ridge", lam=1, solver=solver).fit(x[:, None], y)
    expected = np.linalg.solve(powers.T @ powers + np.eye(61), powers.T @ y)
    assert_allclose(ridge.coef_, expected, atol=1e-11)
    assert_allclose(ridge.predict(x[:, None]), powers @ expected, atol=1e-11)


def test_columns_that_are_named_by_numbers():
    frame = pd.DataFrame({1: [0, 1, 0, 1], 2: [0.5, 1.5, 2.5, 4.5]})
    bayes = ml.NaiveBayes(categorical=[1]).fit(frame, [0, 0, 1, 1])
    assert [hasattr(each, "categories") for each in bayes.attributes_] == [True, False]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("estimator", [ml.NaiveBayes, ml.PolynomialRegression])
def test_reordered_columns_are_refused(estimator, frame):
    X = frame({"a": [0.0, 1, 2, 4, 3, 7], "b": [5.0, 3, 9, 8, 1, 2]})
    fitted = estimator().fit(X, [0, 1, 0, 1, 0, 1])
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(X[["b", "a"]])
