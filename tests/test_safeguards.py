"""Input that could give a wrong number silently gives the right one or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.experimental import sparse
from likelihoods import LOGISTIC, NORMAL, NORMAL_START, SQUARES, classes, cubic, flat, irls, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.plan import Method

MEAN = ml.Model(lambda mu, y: (y - mu) ** 2 / 2)
LINE = ml.Model(lambda b, row: (row["y"] - b * row["x"]) ** 2 / 2)


def coin(eta, outcome):
    return jnp.where(outcome, jnp.logaddexp(0, -eta), jnp.logaddexp(0, eta))


@pytest.mark.parametrize("ask", [ml.sandwich, ml.bootstrap, ml.verify, ml.profile_interval])
def test_data_changed_after_the_fit(ask):
    X, y = cubic()
    frame = {"x": X[:, 1].copy(), "y": y}
    fit = ml.fit(LINE, 0, frame)
    frame["x"] /= 10
    with pytest.raises(ValueError, match="changed since the fit"):
        ask(fit)


def test_data_changed_before_errors_that_are_computed_on_demand():
    X, y = classes()
    with plan.forced(method=Method.LBFGS, dense_limit=0):
        fit = ml.fit(LOGISTIC, np.zeros(4), (X, y))
    X[:, 1] /= 10
    with pytest.raises(ValueError, match="changed since the fit"):
        _ = fit.stderr


@pytest.mark.parametrize(
    "outcomes",
    [
        pd.Series([True, False, pd.NA, True, pd.NA], dtype="boolean"),
        pl.Series([True, False, None, True, None]),
        np.ma.masked_equal([1, 0, -999, 1, -999], -999),
        [1.0, 0.0, np.nan, 1.0, np.nan],
    ],
    ids=["pandas", "polars", "masked", "nan"],
)
@pytest.mark.parametrize("test", [lambda y: y, lambda y: y > 0.5, lambda y: y.astype(int) == 1])
def test_a_missing_value_that_counts_as_an_outcome(outcomes, test):
    model = ml.Model(lambda eta, row: coin(eta, test(row["y"])))
    with pytest.raises(ValueError, match=r"missing value in row 2.*data\['y'\] is nan"):
        ml.fit(model, 0, {"y": outcomes})
    assert ml.fit(model, 0, {"y": outcomes}, weights=[1, 1, 0, 1, 0]).params == pytest.approx(
        np.log(2)
    )


def test_a_missing_value_in_the_other_entry_points():
    y = np.array([9.0, 1, np.nan, 7, 1, 9, 2, 3])
    model = ml.Model(lambda eta, y: coin(eta, y > 5), ml.priors.normal(1.0))
    joint = ml.Model(model.nll, joint=True)
    for call in (
        lambda: ml.fit_path(model, 0, y, [1.0, 2.0]),
        lambda: ml.fit(joint, 0, y),
        lambda: ml.argmin(model, 0.0, y),
        lambda: model.loss(0.0, y),
    ):
        with pytest.raises(ValueError, match="compares a missing value in row 2"):
            call()
    for data, by in [(y.reshape(2, 4)[::-1], None), (y, [1, 1, 1, 1, 0, 0, 0, 0])]:
        with pytest.warns(ml.ConvergenceWarning, match="compares a missing value in row 2"):
            fits = ml.fit_many(model, 0, data, by=by)
        assert list(fits.converged) == [True, False]


@pytest.mark.parametrize(
    "nll",
    [
        lambda eta, row: coin(eta, row["seen"]),
        lambda eta, row: jnp.where(jnp.isnan(row["loss"]), 0, coin(eta, row["loss"] > 5)),
        lambda eta, row: jnp.where(jnp.isfinite(row["loss"]), coin(eta, row["loss"] > 5), 0),
        lambda eta, row: row["seen"] * coin(eta, row["loss"] > 5),
        lambda eta, row: coin(eta, jnp.nan_to_num(row["loss"]) > 5),
    ],
    ids=["unused", "isnan", "isfinite", "masked out", "filled"],
)
def test_a_missing_value_that_is_dealt_with(nll):
    data = {"loss": [9.0, 1, np.nan, 7], "seen": [1.0, 1, 0, 1]}
    assert ml.fit(ml.Model(nll), 0, data).converged


def test_pandas_indexes_in_different_orders():
    frame = pd.DataFrame({"x": [1.0, 2, 3, 5], "y": [2.0, 1, 7, 9], "w": [1, 2, 3, 1]})
    other, line = frame.sort_values("y"), ml.Model(lambda b, x, y: (y - b * x) ** 2)
    for call in (
        lambda: ml.fit(line, 0, (frame.x, other.y)),
        lambda: ml.fit(LINE, 0, {"x": frame.x, "y": other.y}),
        lambda: ml.fit(LINE, 0, frame, weights=other.w),
        lambda: ml.fit_many(LINE, 0, frame, by=other.w > 1),
        lambda: ml.sandwich(ml.fit(LINE, 0, frame), other.w),
        lambda: ml.PolynomialRegression().fit(frame[["x"]], other.y),
        lambda: ml.NaiveBayes().fit(frame[["x"]], other.w > 1),
    ):
        with pytest.raises(ValueError, match="paired by position"):
            call()
    assert ml.fit(line, 0, (other.x, other.y), weights=other.w).converged


def test_masked_values_are_missing():
    x, label = np.ma.masked_equal([[1.0], [2], [-999], [3], [7], [9]], -999), [0, 0, 0, 0, 1, 1]
    assert ml.NaiveBayes().fit(x, label).attributes_[0].mean == pytest.approx([2, 8])
    for arguments in [(x, label), (np.c_[label], x[:, 0])]:
        with pytest.raises(ValueError, match="NaN"):
            ml.PolynomialRegression().fit(*arguments)
    with pytest.raises(ValueError, match="no label for row 2"):
        ml.fit_many(MEAN, 0, np.arange(6.0), by=x[:, 0].astype(int))


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_column_of_lists(kind):
    X, y = classes()
    model = ml.Model(lambda beta, row: LOGISTIC.nll(beta, row["x"], row["y"]))
    assert_allclose(
        ml.fit(model, np.zeros(4), kind({"x": X.tolist(), "y": y})).params, irls(X, y)[0]
    )
    with pytest.raises(ValueError, match="unequal lengths"):
        ml.fit(model, np.zeros(2), kind({"x": [[1.0, 2.0], [3.0]], "y": [0, 1]}))


@pytest.mark.parametrize(("dtype", "power"), [("float32", 2), ("float64", 4)])
def test_integer_products_do_not_wrap(dtype, power):
    income = np.linspace(20_000, 120_000, 11).astype(int)
    y = (income / 1e5) ** power * 3 + np.resize([0.1, -0.1], 11)
    for feature in (lambda x: x**power, lambda x: (x * x + 1 - 1) ** (power // 2)):
        model = ml.Model(lambda b, x, y, f=feature: (y - b * (f(x) / 1e5**power)) ** 2)
        z = (income / 1e5) ** power
        assert ml.fit(model, 0, (income, y), dtype=dtype).params == pytest.approx(
            z @ y / (z @ z), 1e-5
        )
        assert model.loss(1.0, (income, y)) == pytest.approx(np.sum((y - z) ** 2), 1e-5)


def test_sampling_weights():
    fit = ml.fit(MEAN, 0, [1, 2, 6], weights=[10.5, 20.5, 5])
    assert fit.stderr == ml.sandwich(fit).stderr == pytest.approx(0.654014, abs=1e-6)
    assert ml.sandwich(fit, sampling=False).stderr == pytest.approx(0.260568, abs=1e-6)
    assert ml.sandwich(fit, sampling=True).stderr == pytest.approx(0.654014, abs=1e-6)
    assert ml.sandwich(fit, [0, 1, 2], sampling=True).stderr == pytest.approx(0.654014, abs=1e-6)


def test_joint_terms_that_reach_across_clusters():
    def cox(beta, x, time):
        at_risk = time[None, :] >= time[:, None]
        return jnp.log(at_risk @ jnp.exp(beta * x)) - beta * x

    def within(beta, x, time):
        return (time - beta * (x - x.reshape(-1, 4).mean(axis=1).repeat(4))) ** 2

    rng, clusters = np.random.default_rng(0), np.arange(40) // 4
    data = rng.integers(2, size=40), rng.exponential(size=40)
    with pytest.raises(ValueError, match="other `clusters`"):
        ml.sandwich(ml.fit(ml.Model(cox, joint=True), 0, data), clusters)
    assert ml.sandwich(ml.fit(ml.Model(within, joint=True), 0, data), clusters).stderr > 0


@pytest.mark.parametrize(
    ("nll", "joint"),
    [
        (jax.checkpoint(lambda a, g, y: (y - a[g]) ** 2), False),
        (lambda a, g, y: (y - a.at[g].get()) ** 2, False),
        (lambda a, g, y: (y - a @ jnp.zeros(2).at[g].set(1.0)) ** 2, False),
        (lambda a, g, y: ((jnp.zeros(2).at[g].add(y) - a) ** 2).sum(), True),
    ],
    ids=["checkpoint", "get", "set", "add"],
)
def test_an_index_past_the_end(nll, joint):
    model, y = ml.Model(nll, joint=joint), [1.0, 2, 3, 4]
    with pytest.raises(ValueError, match="out of range in row 2"):
        ml.fit(model, np.zeros(2), ([0, 1, 2, 1], y))
    assert ml.fit(model, np.zeros(2), ([0, 1, 0, 1], y)).converged


def test_joint_data_of_two_lengths_have_no_n():
    model = ml.Model(lambda m, a, b: ((a - m) ** 2).sum() + ((b - m) ** 2).sum(), joint=True)
    for data in [(np.ones(10), np.zeros(500)), (np.zeros(500), np.ones(10))]:
        fit = ml.fit(model, 0, data)
        assert np.isnan(fit.bic)
        assert np.isfinite(fit.aic)
        assert "n = nan" in fit.summary()


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_infs(True),
        lambda: jax.debug_nans(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["infs", "nans", "dtypes", "ranks"],
)
@pytest.mark.parametrize("solver", [None, ml.GD()])
def test_strict_settings_of_jax(setting, solver):
    model = ml.Model(NORMAL.nll, constraints=NORMAL.constraints)
    with setting():
        fit = ml.fit(model, NORMAL_START, [1.0, 2, 6], solver=solver)
        assert_allclose(flat(fit.params), [3, np.sqrt(14 / 3)], rtol=1e-6)
        assert ml.sandwich(fit).stderr["mu"] == pytest.approx(np.sqrt(14 / 9), 1e-5)


def test_unusual_containers():
    X, y = cubic()
    with pytest.raises(TypeError, match="sparse"):
        ml.fit(SQUARES, np.zeros(4), (sparse.BCOO.fromdense(X), y))
    with pytest.raises(TypeError, match="random keys"):
        ml.fit(SQUARES, np.zeros(4), (jax.random.split(jax.random.key(0), len(y)), y))
    nested = ml.Model(lambda beta, row: SQUARES.nll(beta, row["in"]["x"], row["y"]))
    fit = ml.fit(nested, np.zeros(4), {"in": {"x": X}, "y": y})
    assert_allclose(fit.params, np.linalg.lstsq(X, y)[0])


def test_arrow_booleans():
    arrow = pytest.importorskip("pyarrow")
    assert ml.fit(ml.Model(coin), 0, arrow.array([True, False, True])).params == pytest.approx(
        np.log(2)
    )


def test_a_checkpoint_with_any_byte_flipped(tmp_path):
    path, data = tmp_path / "run.npz", cubic()
    solver = ml.SGD(epochs=2, checkpoint=path)

    def resumed():
        try:
            return quietly(ml.fit, SQUARES, np.zeros(4), data, solver=solver).params.tolist()
        except ValueError as error:
            return str(error).startswith("The checkpoint") and "refused"

    expected, whole, seen = resumed(), path.read_bytes(), []
    for place in range(0, len(whole), 23):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        seen.append(resumed())
    assert "refused" in seen
    assert [each for each in seen if each not in ("refused", expected)] == []


def test_too_many_replicates():
    with pytest.raises(MemoryError, match="few thousand"):
        ml.bootstrap(ml.fit(MEAN, 0, [1, 2, 6]), 10**9)


def test_too_many_starts():
    with pytest.raises(ValueError, match="starts"):
        ml.fit(MEAN, 0, [1, 2, 6], starts=10**9)


def test_a_checkpoint_sees_a_small_column_change_in_float32(tmp_path):
    X, y = cubic()
    solver = ml.SGD(epochs=2, checkpoint=tmp_path / "run.npz")

    def train(scales):
        data = X[:, :2] * scales, y
        return quietly(ml.fit, SQUARES, np.zeros(2), data, solver=solver, dtype="float32")

    assert_allclose(train([1e8, 1]).params, train([1e8, 1]).params)
    with pytest.raises(ValueError, match="another model or data"):
        train([1e8, -1])
