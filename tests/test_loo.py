"""`ml.loo` and HC3, beside closed forms and refits by brute force."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.scipy.stats import multivariate_normal, norm
from reference import FOLDER, needed
from scipy import stats

import mleap_jax as ml
from mleap_jax import plan


def squares(b, x, y):
    return (y - x @ b) ** 2 / 2


def logistic(b, x, y):
    return jax.nn.softplus(x @ b) - y * (x @ b)


def normal(p, x, y):
    return -norm.logpdf(y, x @ p["b"], p["s"])


def regression(rows=40, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(rows), rng.standard_t(4, (rows, columns - 1))])
    return X, X[:, :3] @ [0.5, 1, -0.3] + rng.logistic(size=rows)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_matches_refits(model, init, data, by=None):
    fit = ml.fit(model, init, data)
    found = ml.loo(fit, by)
    labels = np.arange(len(data[0])) if by is None else by
    stderr = np.nan_to_num(flat(fit.stderr), nan=0.3)
    likelihood = ml.Model(model.nll)
    for k, label in enumerate(np.unique(labels)):
        refit = ml.fit(model, init, data, weights=labels != label)
        own = flat(jax.tree.map(lambda leaf, k=k: leaf[k], found.params))
        assert (np.abs(own - flat(refit.params)) <= stderr / 20 + 1e-9).all()
        with jax.enable_x64(True):
            held_out = -likelihood.loss(refit.params, data, 1.0 * (labels == label))
        assert found.pointwise[k] == pytest.approx(float(held_out), abs=0.03, rel=0.01)
    return found


@pytest.mark.parametrize("engine", plan.Engine)
@pytest.mark.parametrize("penalty", [0, 3])
def test_least_squares_and_ridge_are_exact(penalty, engine):
    X, y = regression()
    y = 100 * y  # so that every step is many standard errors long
    prior = ml.priors.normal(penalty**-0.5) if penalty else None
    fit = ml.fit(ml.Model(squares, prior), np.zeros(4), (X, y))
    with plan.forced(engine=engine):
        found = ml.loo(fit)
    inverse = np.linalg.inv(X.T @ X + penalty * np.eye(4))
    deleted = (y - X @ inverse @ X.T @ y) / (1 - np.vecdot(X @ inverse, X))
    np.testing.assert_allclose(found.params, inverse @ X.T @ y - X @ inverse * deleted[:, None])
    np.testing.assert_allclose(found.pointwise, -(deleted**2) / 2)
    assert found.total == pytest.approx(-(deleted @ deleted) / 2)
    assert found.stderr == pytest.approx(stats.sem(deleted**2 / 2) * 40)
    assert not found.refitted.any()


def positive_slopes(b):
    return b[1:]


X, Y = regression()
CASES = {
    "logistic": (ml.Model(logistic), np.zeros(4), (X, Y > 0)),
    "a scale": (
        ml.Model(normal, constraints={"s": ml.positive}),
        {"b": np.zeros(4), "s": 1},
        (X, Y),
    ),
    "lasso": (ml.Model(squares, ml.priors.laplace(0.1)), np.zeros(8), regression(columns=8)),
    "wide lasso": (ml.Model(squares, ml.priors.laplace(0.1)), np.zeros(50), regression(30, 50)),
    "limits": (ml.Model(squares, constraints=ml.positive), np.ones(8), regression(columns=8)),
    "equality": (ml.Model(logistic, subject_to=ml.equal(jnp.sum, 1)), np.zeros(4), (X, Y > 0)),
    "sphere": (ml.Model(squares, subject_to=ml.equal(lambda b: b @ b, 2)), np.ones(4), (X, Y)),
    "inequality": (ml.Model(squares, subject_to=ml.at_least(positive_slopes)), np.ones(4), (X, Y)),
    "slack": (ml.Model(logistic, subject_to=ml.at_most(jnp.sum, 2)), np.zeros(4), (X, Y > 0)),
    "fused": (ml.Model(squares, lambda b: -9 * jnp.abs(jnp.diff(b)).sum()), np.zeros(4), (X, Y)),
    "median": (ml.Model(lambda b, x, y: jnp.abs(y - x @ b)), np.zeros(4), (X, Y)),
}
QUICK = "logistic", "a scale", "lasso", "limits"


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_each_row_is_within_a_twentieth_of_its_refit(name):
    found = assert_matches_refits(*CASES[name])
    assert name not in QUICK or 0 < found.refitted.sum() < 40


@pytest.mark.parametrize("name", ["logistic", "lasso"])
def test_groups_are_in_the_order_of_their_labels(name):
    assert_matches_refits(*CASES[name], by=np.array(list("gfedcbah"))[np.arange(40) ** 2 // 9 % 8])


def test_folds_too_large_to_stack():
    X, y = regression(60_000)
    halves = np.arange(60_000) < 20_000
    found = ml.loo(ml.fit(ml.Model(squares), np.zeros(4), (X, y)), halves)
    exact = [np.linalg.lstsq(X[kept], y[kept])[0] for kept in (halves, ~halves)]
    np.testing.assert_allclose(found.params, exact)


def test_frequencies_groups_parts_and_sparse_rows_agree_with_plain_rows():
    init = np.zeros(4)
    plain = ml.loo(ml.fit(ml.Model(squares), init, (X, Y)))
    sparse = ml.loo(ml.fit(ml.Model(squares), init, (scipy.sparse.csr_array(X), Y)))
    np.testing.assert_allclose(sparse.params, plain.params)
    parts = {"second": (X[:15], Y[:15]), "first": (X[15:], Y[15:])}
    split = ml.loo(ml.fit(ml.Model(dict.fromkeys(parts, squares)), init, parts))
    np.testing.assert_allclose(split.pointwise, plain.pointwise)

    repeats = np.arange(40) % 3
    weighted = ml.loo(ml.fit(ml.Model(squares), init, (X, Y), weights=repeats))
    rows = np.arange(40).repeat(repeats)
    repeated = ml.loo(ml.fit(ml.Model(squares), init, (X[rows], Y[rows])))
    np.testing.assert_allclose(weighted.params[rows], repeated.params)
    np.testing.assert_allclose([weighted.total, weighted.stderr], [repeated.total, repeated.stderr])

    labels = np.arange(40) ** 2 // 7 % 9
    grouped = ml.fit(ml.Model(lambda *a: squares(*a).sum()), init, (X, Y), groups=labels)
    by_label = ml.loo(plain._fit, labels)
    np.testing.assert_allclose(ml.loo(grouped).pointwise, by_label.pointwise)


def test_a_row_that_alone_determines_a_parameter_has_no_score():
    design = np.column_stack([X, np.arange(40) == 5])
    with pytest.warns(ml.ConvergenceWarning, match="units 5 there is no estimate"):
        found = ml.loo(ml.fit(ml.Model(squares), np.zeros(5), (design, Y)))
    np.testing.assert_array_equal(np.isnan(found.pointwise), np.arange(40) == 5)
    np.testing.assert_allclose(found.params[5], [*found._fit.params[:4], np.nan])
    assert np.isnan(found.total)


def mixed(groups, size):
    def nll(p, group, y):
        return -norm.logpdf(y, p["m"] + p["u"][group], p["s"])

    rng = np.random.default_rng(1)
    group = np.arange(groups * size) // size
    y = 2 * rng.normal(size=groups)[group] + rng.normal(size=len(group))
    latent = ml.Latent("u", lambda p: norm.logpdf(p["u"], 0, p["t"]).sum())
    model = ml.Model(nll, latent=latent, constraints={"s": ml.positive, "t": ml.positive})
    return ml.fit(model, {"m": 0, "s": 1, "t": 1, "u": np.zeros(groups)}, (group, y)), group, y


def test_whole_groups_of_a_mixed_model():
    fit, group, y = mixed(25, 4)
    found = ml.loo(fit, group)
    assert 0 < found.refitted.sum() < 20
    for k in range(25):
        rest = np.delete(y.reshape(25, 4), k, axis=0)
        within = rest.var(axis=1, ddof=1).mean()
        between = rest.mean(axis=1).var() - within / 4
        for name, exact in {"m": rest.mean(), "s": within**0.5, "t": between**0.5}.items():
            assert abs(found.params[name][k] - exact) < fit.stderr[name] / 20
        density = stats.multivariate_normal(np.full(4, rest.mean()), within * np.eye(4) + between)
        assert found.pointwise[k] == pytest.approx(density.logpdf(y[group == k]), abs=0.02)
    assert np.isnan(found.params["u"]).all()


def test_hc3_of_a_mixed_model_is_that_of_its_marginal_likelihood():
    def marginal(p, y):
        return -multivariate_normal.logpdf(y, p["m"] + 0 * y, p["s"] ** 2 * np.eye(4) + p["t"] ** 2)

    fit, _, y = mixed(25, 4)
    model = ml.Model(marginal, constraints=fit.model.constraints)
    plain = ml.fit(model, {"m": 0, "s": 1, "t": 1}, y.reshape(25, 4))
    found, expected = (ml.sandwich(each, kind="HC3").stderr for each in (fit, plain))
    np.testing.assert_allclose([found[name] for name in "mst"], flat(expected), rtol=1e-3)


@pytest.mark.slow
def test_a_row_of_a_mixed_model_is_predicted_from_the_rest_of_its_group():
    fit, _, y = mixed(8, 2)
    found = ml.loo(fit)
    m, s, t = (found.params[name] for name in "mst")
    share = t**2 / (t**2 + s**2)
    partner = y[np.arange(16) ^ 1]
    exact = stats.norm.logpdf(y, m + share * (partner - m), s * np.sqrt(1 + share))
    np.testing.assert_allclose(found.pointwise, exact, atol=1e-6)


def test_hc3_is_mackinnon_and_whites(tmp_path):
    fit = ml.fit(ml.Model(squares), np.zeros(4), (X, Y))
    robust = ml.sandwich(fit, kind="HC3")
    inverse = np.linalg.inv(X.T @ X)
    changes = X @ inverse * ((Y - X @ fit.params) / (1 - np.vecdot(X @ inverse, X)))[:, None]
    np.testing.assert_allclose(robust.cov, changes.T @ changes)
    assert "HC3" in robust.summary()
    robust.save(tmp_path / "fit.npz")
    assert "HC3" in ml.load(tmp_path / "fit.npz").summary()

    clusters = np.arange(40) % 7
    kept = (clusters != k for k in range(7))
    changes = np.array([np.linalg.lstsq(X[rows], Y[rows])[0] for rows in kept]) - fit.params
    np.testing.assert_allclose(ml.sandwich(fit, clusters, kind="HC3").cov, changes.T @ changes)
    with pytest.raises(ValueError, match="survey"):
        ml.sandwich(fit, strata=clusters, kind="HC3")


@needed
def test_hc3_of_a_logistic_regression_is_rs():
    (path,) = (FOLDER / "robust").glob("*hc3*.json")
    rows = pd.read_csv(path.with_suffix(".csv"))
    design = np.column_stack([np.ones(len(rows)), rows["wt"], rows["hp"]])
    fit = ml.fit(ml.Model(logistic), np.zeros(3), (design, rows["y"]))
    expected = json.loads(path.read_text())["hc3_stderr"]
    np.testing.assert_allclose(ml.sandwich(fit, kind="HC3").stderr, expected, rtol=1e-4)


def test_compare_ranks_by_the_total_with_paired_errors():
    full = ml.loo(ml.fit(ml.Model(squares, ml.priors.normal(1.0)), np.zeros(4), (X, Y)))
    null = ml.loo(ml.fit(ml.Model(squares), np.zeros(1), (X[:, :1], Y)))
    table = ml.compare({"null": null, "<full>": full})
    gaps = full.pointwise - null.pointwise
    np.testing.assert_allclose(table.to_dict()["delta"], [gaps.sum(), 0])
    np.testing.assert_allclose(table.to_dict()["delta_stderr"], [40 * stats.sem(gaps), 0])
    assert "&lt;full&gt;" in table._repr_html_()
    with pytest.raises(ValueError, match="different units"):
        ml.compare({"rows": full, "pairs": ml.loo(null._fit, np.arange(40) // 2)})
    with pytest.raises(ValueError, match="different data"):
        ml.compare({"a": full, "b": ml.loo(ml.fit(ml.Model(squares), np.zeros(4), (X, -Y)))})
    with pytest.raises(TypeError, match="some of each"):
        ml.compare({"a": full, "b": null._fit})
    assert pickle.loads(pickle.dumps(null)).total == null.total


def test_what_cannot_be_left_out_is_refused():
    with pytest.raises(ValueError, match="no independent units"):
        ml.loo(ml.fit(ml.Model(squares, joint=True), np.zeros(4), (X, Y)))
    fit = ml.fit(ml.Model(squares), np.zeros(4), (X, Y))
    with pytest.raises(ValueError, match="only one unit"):
        ml.loo(fit, np.zeros(40))
    with pytest.raises(ValueError, match="one label for each"):
        ml.loo(fit, np.arange(39))
    codes = np.arange(40_000) // 2
    means = ml.fit(ml.Model(lambda m, g, y: (y - m[g]) ** 2), np.zeros(20_000), (codes, codes % 3))
    with pytest.raises(MemoryError, match="larger groups"):
        ml.loo(means)
