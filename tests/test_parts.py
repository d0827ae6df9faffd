"""Models with several parts, and rows in groups: each must give the fit of the unsplit model."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats
from likelihoods import (
    LOGISTIC,
    REGRESSION,
    REGRESSION_START,
    ROUTES,
    SCALE,
    SQUARES,
    classes,
    cubic,
    flat,
    logistic_nll,
    regression_nll,
    squares_nll,
)
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.discrete.conditional_models import ConditionalLogit

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.objective import minibatches

X, Y = cubic(60)
HALVES = {"a": (X[:20], Y[:20]), "b": (X[20:], Y[20:])}
TRIOS = np.random.default_rng(0).permutation(np.repeat(np.arange(24), [2, 3] * 12))
PARTS = ml.Model({"a": regression_nll, "b": regression_nll}, constraints=SCALE)
GROUPED = ml.Model(lambda p, x, y: regression_nll(p, x, y).sum(), constraints=SCALE)
MIXED = ml.Model({"a": regression_nll, "b": GROUPED.nll}, constraints=SCALE)
CHOICE = ml.Model(lambda beta, x, chosen: -jax.nn.log_softmax(x @ beta) @ chosen)


def assert_same(fit, whole, rtol=1e-6):
    assert fit.status == whole.status
    assert_allclose(flat(fit.params), flat(whole.params), rtol=rtol, atol=rtol)
    assert_allclose(flat(fit.stderr), flat(whole.stderr), rtol=rtol)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [whole.loglik, whole.aic, whole.bic], rtol=1e-9)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(1, 59), st.booleans(), st.booleans())
def test_any_split_gives_the_unsplit_fit(seed, cut, weighted, in_groups):
    rng, (x, y) = np.random.default_rng(seed), cubic(60, seed)
    group = rng.permutation(np.repeat(np.arange(60), rng.integers(1, 4, 60))[:60])
    weights = rng.integers(0, 3, 60)[group] * 1.0 if weighted else np.ones(60)
    weights[np.isin(group, group[[0, -1]])] = 1
    whole = ml.fit(REGRESSION, REGRESSION_START, (x, y), weights=weights)

    def split(*columns):
        return {"a": tuple(c[:cut] for c in columns), "b": tuple(c[cut:] for c in columns)}

    by_part = {"a": weights[:cut], "b": weights[cut:]}
    model, groups = (MIXED, {"b": group[cut:]}) if in_groups else (PARTS, None)
    parts = ml.fit(model, REGRESSION_START, split(x, y), weights=by_part, groups=groups)
    grouped = ml.fit(GROUPED, REGRESSION_START, (x, y), weights=weights, groups=group)
    assert_same(parts, whole)
    assert_same(grouped, whole)
    robust = ml.sandwich(whole, group).cov
    assert_allclose(
        ml.sandwich(parts, {"a": group[:cut], "b": group[cut:]}).cov, robust, 1e-5, 1e-9
    )
    assert_allclose(ml.sandwich(grouped, sampling=True).cov, robust, 1e-5, 1e-9)


@pytest.mark.parametrize("route", ["resident", "streamed"])
def test_sections_on_compiled_routes(route):
    with plan.forced(**ROUTES[route]):
        fit = ml.fit(PARTS, REGRESSION_START, HALVES)
    assert_same(fit, ml.fit(REGRESSION, REGRESSION_START, (X, Y)))


@pytest.mark.parametrize(
    "solver", [ml.LBFGS(), ml.GD(), ml.SGD(batch_size=16)], ids=lambda s: type(s).__name__
)
def test_every_solver_sums_the_sections(solver):
    model = ml.Model(
        {"a": squares_nll, "b": lambda *row: squares_nll(*row).sum(), "c": lambda b: b @ b / 2}
    )
    groups = {"b": np.arange(40) // 3}
    fit = ml.fit(model, np.zeros(4), HALVES | {"c": None}, groups=groups, solver=solver)
    exact = np.linalg.solve(X.T @ X + np.eye(4), X.T @ Y)
    assert (
        np.abs(fit.params - exact) < fit.stderr / (10 if isinstance(solver, ml.SGD) else 1e3)
    ).all()
    assert_allclose(fit.loglik, -fit.loss)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_epoch_of_sgd_weighs_each_part_by_its_rows(streamed, monkeypatch):
    """With steps too short to matter, they add up to the whole gradient for each batch."""
    monkeypatch.setattr(minibatches, "_LOAD_NUMBERS", 150)
    model, rate = ml.Model({"a": squares_nll, "b": squares_nll}), 1e-10
    solver = ml.SGD(optax.sgd(rate), batch_size=6, epochs=1)
    with plan.forced(streamed=streamed), pytest.warns(ml.ConvergenceWarning):
        fit = ml.fit(model, np.zeros(4), HALVES, solver=solver)
    assert_allclose(fit.params, 10 * rate * X.T @ Y, rtol=1e-6)


def test_conditional_logit_with_ragged_sets():
    rng = np.random.default_rng(0)
    sets = rng.permutation(np.repeat(np.arange(150), rng.integers(2, 7, 150)))
    x = rng.normal(size=(len(sets), 3))
    utility = x @ [1.0, -0.5, 0.0] + rng.gumbel(size=len(sets))
    chosen = np.array([u == utility[sets == s].max() for u, s in zip(utility, sets)]) * 1
    fit = ml.fit(CHOICE, np.zeros(3), (x, chosen), groups=[f"set {s}" for s in sets])
    peer = ConditionalLogit(chosen, x, groups=sets).fit(method="newton", disp=False)
    assert_allclose(fit.params, peer.params, rtol=1e-6)
    assert_allclose(fit.stderr, peer.bse, rtol=1e-5)  # its Hessian is from differences
    assert_allclose(fit.loglik, peer.llf, rtol=1e-10)
    assert_allclose(fit.bic, 3 * np.log(len(sets)) - 2 * peer.llf, rtol=1e-10)


def test_a_group_keeps_the_order_of_its_rows(tmp_path):
    """The slope of a series on its own past, from subjects whose rows are interleaved."""
    model = ml.Model(lambda a, y: jnp.sum((y[1:] - a * y[:-1]) ** 2) / 2)
    pairs = [(Y[g == TRIOS][:-1], Y[g == TRIOS][1:]) for g in range(24)]
    before, after = map(np.concatenate, zip(*pairs))
    with h5py.File(tmp_path / "y.h5", "w") as file:
        for y in (Y, file.create_dataset("y", data=Y)):
            fit = ml.fit(model, 0.0, y, groups=TRIOS)
            assert_allclose(fit.params, before @ after / (before @ before))
    assert_allclose(model.loss(fit.params, Y, groups=TRIOS), fit.loss, rtol=1e-5)


def test_a_row_of_weight_zero_leaves_its_group():
    kept = np.arange(60) % 7 > 0
    fit = ml.fit(
        GROUPED, REGRESSION_START, (X, np.where(kept, Y, np.nan)), weights=kept, groups=TRIOS
    )
    assert_same(fit, ml.fit(REGRESSION, REGRESSION_START, (X[kept], Y[kept])))


EXTENDED = ml.Model(
    {
        "events": lambda p, t: -jnp.log(p["n"]) - stats.expon.logpdf(t, scale=p["life"]),
        "total": lambda p: p["n"],
    },
    constraints=ml.positive,
)
TIMES = np.random.default_rng(0).exponential(2.0, 50)


def test_an_extended_term_counts_in_the_likelihood():
    data, start = {"events": TIMES, "total": None}, {"n": 1.0, "life": 1.0}
    fit, mean = ml.fit(EXTENDED, start, data), TIMES.mean()
    assert_allclose([fit.params["n"], fit.stderr["n"]], [50, 50**0.5], rtol=1e-7)
    assert_allclose(fit.loglik, 50 * np.log(50 / mean) - 100)
    assert_allclose(fit.bic, 2 * np.log(50) - 2 * fit.loglik)
    assert_allclose(EXTENDED.loss(fit.params, data), fit.loss, rtol=1e-5)
    null = ml.fit(EXTENDED, start | {"n": 40.0}, data, fixed="n")
    assert_allclose(ml.lr_test(null, fit).statistic, 2 * (50 * np.log(50 / 40) - 10))
    assert_allclose(ml.sandwich(fit).stderr["n"], 50**0.5, rtol=1e-6)

    def simulate(p, rng):
        return {"events": rng.exponential(p["life"], rng.poisson(p["n"])), "total": None}

    replicates = ml.bootstrap(fit, 30, seed=3, simulate=simulate).params
    drawn = [simulate(fit.params, np.random.default_rng([3, k]))["events"] for k in range(30)]
    assert_allclose(replicates["n"], list(map(len, drawn)), rtol=1e-6)
    assert_allclose(replicates["life"], list(map(np.mean, drawn)), rtol=1e-6)


def test_no_events_are_a_measurement_beside_an_extended_term():
    start = {"n": 1.0, "life": 1.0}
    fit = ml.fit(EXTENDED, start, {"events": [], "total": None}, fixed="life")
    assert fit.status == "boundary"
    assert_allclose(ml.profile_interval(fit, 0.9, "n")[1]["n"], 1.6448536**2 / 2, rtol=1e-5)


def test_the_sandwich_keeps_a_calibration():
    model = ml.Model(
        {
            "signal": lambda p, y: (y - p["mu"] - p["offset"]) ** 2 / 2,
            "calibration": lambda p: (p["offset"] / 0.5) ** 2 / 2,
        }
    )
    fit = ml.fit(model, {"mu": 0.0, "offset": 0.0}, {"signal": Y, "calibration": None})
    assert_allclose(ml.sandwich(fit).stderr["mu"], np.sqrt(Y.var() / 60 + 0.25))


def test_a_joint_part_beside_independent_rows():
    model = ml.Model({"a": regression_nll, "b": regression_nll}, constraints=SCALE, joint=["b"])
    fit, whole = (
        ml.fit(model, REGRESSION_START, HALVES),
        ml.fit(REGRESSION, REGRESSION_START, (X, Y)),
    )
    assert_same(fit, whole)
    assert_allclose(ml.sandwich(fit).cov, ml.sandwich(whole).cov, rtol=1e-5, atol=1e-10)
    assert ml.verify(fit)


MEANS = {
    "a": lambda p, y: (y - p[0]) ** 2 / 2 + p[2] ** 2 / 2 - p[2],
    "b": lambda p, y: (y - p[1]) ** 2 / 2 + p[2] ** 2 / 2,
}


@pytest.mark.parametrize("clusters", [None, {"a": [0, 1, 2], "b": 3 + np.arange(57) // 3}])
def test_resampling_stays_within_each_part(clusters):
    """The last parameter estimates the first part's share of the rows."""
    fit = ml.fit(ml.Model(MEANS), np.zeros(3), {"a": Y[:3], "b": Y[3:]})
    replicates = ml.bootstrap(fit, 200, clusters=clusters)
    assert_allclose(replicates.params[:, 2], 3 / 60)
    assert_allclose(replicates.stderr[0], Y[:3].std() / 3**0.5, rtol=0.15)


def test_resampling_keeps_groups_whole():
    fit = ml.fit(GROUPED, REGRESSION_START, (X, Y), groups=np.arange(60) // 3)
    whole = ml.fit(REGRESSION, REGRESSION_START, (X, Y))
    expected = ml.bootstrap(whole, 20, clusters=np.arange(60) // 3).params
    assert_allclose(flat(ml.bootstrap(fit, 20).params), flat(expected), atol=1e-6)


def test_the_verdict_sees_all_the_parts():
    x, y = classes(60)
    model, separated = ml.Model({"a": logistic_nll, "b": logistic_nll}), (x, x[:, 1] > 0)
    with pytest.warns(ml.ConvergenceWarning, match="unbounded"):
        ml.fit(model, np.zeros(4), {"a": separated, "b": separated})
    fit = ml.fit(model, np.zeros(4), {"a": separated, "b": (x, y)})
    assert_same(fit, ml.fit(LOGISTIC, np.zeros(4), (np.vstack([x, x]), np.append(separated[1], y))))


def test_group_effects_across_parts():
    rng = np.random.default_rng(0)
    g, x = np.tile(np.arange(250), 4), rng.normal(size=1000)
    y = rng.normal(size=250)[g] + x + rng.normal(size=1000)

    def nll(p, g, x, y):
        return (y - p["a"][g] - p["b"] * x) ** 2 / 2

    start, cut = {"a": np.zeros(250), "b": 0.0}, {"one": slice(300), "two": slice(300, None)}
    whole = ml.fit(ml.Model(nll), start, (g, x, y))
    data = {part: (g[rows], x[rows], y[rows]) for part, rows in cut.items()}
    fit = ml.fit(ml.Model(dict.fromkeys(cut, nll)), start, data)
    assert fit._solution.covariance.sparse is not None
    assert_same(fit, whole)
    assert_allclose(ml.sandwich(fit).cov, ml.sandwich(whole).cov, atol=1e-9)
    clusters = {part: np.arange(1000)[rows] % 37 for part, rows in cut.items()}
    robust = ml.sandwich(fit, clusters)
    assert_allclose(robust.cov, ml.sandwich(whole, np.arange(1000) % 37).cov, atol=1e-9)
    chosen, test = [0, 1, 250], ml.wald_test(robust, ["a[:2]", "b"])
    value = flat(fit.params)[chosen]
    assert_allclose(
        test.statistic, value @ np.linalg.solve(robust.cov[np.ix_(chosen, chosen)], value)
    )


@pytest.mark.slow
@pytest.mark.each_jax
def test_latent_variables_across_parts_and_groups():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(16), [3, 4] * 8)
    y, direct = 1 + rng.normal(size=16)[g] + rng.normal(size=56) / 2, rng.normal(1, 0.5, 9)

    def nll(p, g, y):
        return -stats.norm.logpdf(y, p["mu"] + p["u"][g], p["sigma"]).sum()

    def unlinked(p, y):
        return -stats.norm.logpdf(y, p["mu"], p["sigma"])

    def fit(nll, data, **options):
        latent = ml.Latent("u", lambda p: stats.norm.logpdf(p["u"], 0, p["tau"]).sum())
        model = ml.Model(nll, constraints=SCALE | {"tau": ml.positive}, latent=latent)
        start = {"mu": 0.0, "sigma": 1.0, "tau": 1.0, "u": np.zeros(16)}
        return ml.fit(model, start, data, **options)

    whole = fit(nll, (g, y))
    parts = fit({"a": nll, "b": nll}, {"a": (g[::2], y[::2]), "b": (g[1::2], y[1::2])})
    for split in (parts, fit(nll, (g, y), groups=g)):
        assert_same(split, whole, 1e-4)
        assert_allclose(ml.sandwich(split).cov, ml.sandwich(whole).cov, atol=1e-5)
    assert_allclose(flat(ml.bootstrap(parts, 2).params), flat(ml.bootstrap(whole, 2).params), 1e-4)

    both = fit({"a": nll, "b": unlinked}, {"a": (g, y), "b": direct})

    def terms(theta):
        """Each independent unit's, in closed form."""
        mu, sigma, tau = theta
        covariances = (sigma**2 * jnp.eye(n) + tau**2 for n in np.bincount(g))
        logpdf = stats.multivariate_normal.logpdf
        groups = [logpdf(y[g == k], mu * np.ones(len(c)), c) for k, c in enumerate(covariances)]
        return jnp.append(jnp.array(groups), stats.norm.logpdf(direct, mu, sigma))

    with jax.enable_x64():
        with_scores = jax.jit(lambda theta: (terms(theta), jax.jacfwd(terms)(theta)))
        values, scores = map(np.asarray, with_scores(flat(both.params)[:3]))
    assert_allclose(both.loglik, values.sum())
    assert_allclose(scores.sum(axis=0), 0, atol=1e-4)
    bread = both.cov[:3, :3]
    assert_allclose(ml.sandwich(both).cov[:3, :3], bread @ scores.T @ scores @ bread, atol=1e-6)
    assert ml.bootstrap(both, 2).stderr["mu"] > 0


def test_paths_and_many_fits_take_parts():
    prior, strengths, folds = ml.priors.normal(1.0), [0.1, 1.0], TRIOS % 3
    whole = ml.fit_path(ml.Model(squares_nll, prior), np.zeros(4), (X, Y), strengths, folds=folds)
    model = ml.Model({"a": squares_nll, "b": squares_nll}, prior)
    by_part = {"a": folds[:20], "b": folds[20:]}
    split = ml.fit_path(model, np.zeros(4), HALVES, strengths, folds=by_part)
    model = ml.Model(lambda *rows: squares_nll(*rows).sum(), prior)
    grouped = ml.fit_path(model, np.zeros(4), (X, Y), strengths, folds=folds, groups=TRIOS)
    assert_allclose([split.cv_loss, grouped.cv_loss], [whole.cv_loss] * 2)

    model = ml.Model({"a": squares_nll, "b": squares_nll, "c": lambda beta: 0 * beta.sum()})
    expected = ml.fit_many(SQUARES, np.zeros(4), (X, Y), by=folds)
    found = ml.fit_many(model, np.zeros(4), HALVES | {"c": None}, by=by_part)
    assert_allclose(found.params, expected.params)
    assert_array_equal(found.groups, expected.groups)
    x, y = X.reshape(2, 30, 4), Y.reshape(2, 30)
    sets = {"a": (x[:, :9], y[:, :9]), "b": (x[:, 9:], y[:, 9:]), "c": None}
    expected = ml.fit_many(SQUARES, np.zeros(4), (x, y))
    assert_allclose(ml.fit_many(model, np.zeros(4), sets).params, expected.params)


GAP = np.where(np.arange(60) == 25, np.nan, Y)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (PARTS, {"a": (X, Y)}, {}, "lacks 'b'"),
        (PARTS, HALVES | {"c": (X, Y)}, {}, "has 'c'"),
        (PARTS, (X, Y), {}, "must be a dict"),
        (PARTS, HALVES, {"weights": {"c": np.ones(3)}}, "`weights` has 'c'"),
        (PARTS, HALVES, {"weights": np.ones(60)}, "`weights` must be a dict"),
        (PARTS, HALVES, {"weights": {"b": np.ones(20)}}, r"weights\['b'\]` must have one value"),
        (PARTS, HALVES | {"b": (X[:0], Y[:0])}, {}, r"data\['b'\]` has no rows"),
        (PARTS, HALVES | {"b": (X, GAP)}, {}, r"row 25 of part 'b'.*data\['b'\]\[1\] is nan"),
        (PARTS, HALVES | {"b": None}, {"weights": {"b": [1]}}, "'b' has no data"),
        (PARTS, HALVES | {"b": None}, {}, r"nll\['b'\]|missing 2 required"),
        (GROUPED, (X, Y), {"groups": TRIOS[1:]}, "one label for each of 60 rows"),
        (GROUPED, (X, Y), {"groups": GAP}, "no label for row 25"),
        (GROUPED, (X, GAP), {"groups": TRIOS}, f"group {TRIOS[25]} .*is nan in row 25"),
        (GROUPED, (X, Y), {"groups": TRIOS, "weights": 1 + np.arange(60)}, "the same for all"),
        (REGRESSION, (X, Y), {"groups": TRIOS}, "one number for one row or group"),
        (ml.Model(regression_nll, joint=True), (X, Y), {"groups": TRIOS}, "Leave out `joint`"),
    ],
)
def test_bad_parts_and_groups(model, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ml.fit(model, REGRESSION_START, data, **options)


def test_bad_models_and_clusters():
    with pytest.raises(ValueError, match=r"`joint` lists \['c'\]"):
        ml.Model({"a": squares_nll}, joint=["c"])
    with pytest.raises(TypeError, match=r"nll\['a'\]` must be a function"):
        ml.Model({"a": None})
    with pytest.raises(ValueError, match="`clusters` must be the same for all the rows of a group"):
        ml.sandwich(ml.fit(GROUPED, REGRESSION_START, (X, Y), groups=TRIOS), np.arange(60))
    with pytest.raises(ValueError, match="no labels for part 'b'"):
        ml.bootstrap(ml.fit(PARTS, REGRESSION_START, HALVES), clusters={"a": np.arange(20)})
