"""Priors with kinks and edges, beside Clarabel, closed forms and the conditions for an optimum."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from convex import EDGES, PENALTIES, SIZE, clarabel, regression
from likelihoods import quietly, squares_nll
from numpy.testing import assert_allclose
from sklearn.covariance import graphical_lasso
from sklearn.linear_model import Lasso

import mleap_jax as ml

X, Y = regression()
ZEROS = np.zeros(SIZE)
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def penalised(penalty, **options):
    return ml.Model(squares_nll, lambda b: -penalty(b), **options)


def squares(b):
    return cp.sum_squares(Y - X @ b) / 2


def signal(penalty):
    return ml.Model(lambda t, y: ((y - t) ** 2).sum() / 2, lambda t: -penalty(t), joint=True)


@pytest.mark.parametrize("name", PENALTIES)
def test_each_penalty_has_clarabels_optimum_with_exact_zeros(name):
    ours, theirs = PENALTIES[name]
    fit = ml.fit(penalised(lambda b: 25 * ours(b)), ZEROS, (X, Y))
    least, best, _ = clarabel(lambda b: squares(b) + 25 * theirs(b))
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(least, rel=1e-9)
    assert_allclose(fit.params, best, atol=1e-5)
    assert np.array_equal(fit.params == 0, np.abs(best) < 1e-7)
    assert np.isnan(fit.stderr[fit.params == 0]).all()


@pytest.mark.parametrize("name", EDGES)
def test_each_edge_is_a_constraint(name):
    log_prior, within = EDGES[name]
    fit = ml.fit(ml.Model(squares_nll, log_prior), ZEROS, (X, Y))
    assert fit.status == "boundary"
    assert_allclose(fit.params, clarabel(squares, lambda b: [within(b)])[1], atol=1e-5)
    assert ml.verify(fit)


def fused(t):
    return 50 * abs(jnp.diff(t)).sum()


@pytest.mark.parametrize(
    ("model", "wrapped"),
    [
        (signal(fused), lambda y: y),
        (ml.Model(lambda t, y: ((y - t) ** 2).sum() / 2 + fused(t), joint=True), lambda y: y),
        (
            ml.Model({"data": signal(fused).nll, "penalty": fused}, joint="data"),
            lambda y: {"data": y, "penalty": None},
        ),
    ],
    ids=["prior", "nll", "part"],
)
def test_ties_and_their_errors_are_the_same_wherever_the_term_stands(model, wrapped):
    fit = ml.fit(model, np.zeros(3), wrapped(np.array([1, 2, 4])))
    assert fit.status == "converged"
    assert_allclose(fit.params, 7 / 3, rtol=1e-14)
    assert_allclose(fit.cov, np.full((3, 3), 1 / 3))


def test_a_laplace_prior_off_centre_is_the_lasso_moved():
    fit = ml.fit(ml.Model(squares_nll, ml.priors.laplace(1 / 25, loc=0.1)), ZEROS, (X, Y))
    moved = Lasso(0.25, fit_intercept=False, tol=1e-14).fit(X, Y - X.sum(axis=1) / 10).coef_
    free = moved != 0
    assert not free.all() and (fit.params[~free] == 0.1).all()
    assert_allclose(fit.params, moved + 0.1, atol=1e-10)
    assert np.array_equal(np.isnan(fit.stderr), ~free)
    inverse = np.linalg.inv(X[:, free].T @ X[:, free])
    assert ml.delta(fit, jnp.sum)[1] == pytest.approx(inverse.sum() ** 0.5)


def test_a_group_that_stays_has_the_curvature_of_its_norm():
    fit = ml.fit(
        penalised(lambda b: 60 * jnp.linalg.norm(b[6:]) + 60 * jnp.linalg.norm(b[:6])),
        ZEROS,
        (X, Y),
    )
    kept = fit.params[:6]
    length = np.linalg.norm(kept)
    hessian = X[:, :6].T @ X[:, :6] + 60 * (np.eye(6) - np.outer(kept, kept) / length**2) / length
    assert not fit.params[6:].any()
    assert_allclose(fit.cov[:6, :6], np.linalg.inv(hessian), rtol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("start", [0, 1])
def test_a_positive_lasso_on_wide_rows_has_exact_zeros(form, start):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 300)) * (rng.random((100, 300)) < 0.1)
    y = design[:, :10].sum(axis=1) + 0.3 * rng.normal(size=100)
    model = ml.Model(squares_nll, ml.priors.laplace(1.0), constraints=ml.positive)
    fit = ml.fit(model, np.full(300, start), (form(design), y))
    best = Lasso(0.01, fit_intercept=False, positive=True, tol=1e-14).fit(design, y).coef_
    assert fit.status == "boundary" and np.array_equal(fit.params == 0, best == 0)
    assert_allclose(fit.params, best, atol=1e-9)


def test_limits_as_arrays_are_met_exactly_with_or_without_a_kink():
    lo = np.array([-np.inf, 0, 0, -0.5, -0.5, -1e7] * 2)
    hi = np.array([1.5, np.inf, 1, 0, np.inf, 1e7] * 2)
    bounded = {"constraints": ml.interval(lo, hi)}
    for strength, model in [
        (0, ml.Model(squares_nll, **bounded)),
        (5, penalised(lambda b: 5 * abs(b).sum(), **bounded)),
    ]:
        fit = ml.fit(model, ZEROS, (X, Y), fixed="theta[11]")
        _, best, _ = clarabel(
            lambda b, strength=strength: squares(b) + strength * cp.norm1(b),
            lambda b: [b >= lo.clip(-9), b <= hi.clip(max=9), b[11] == 0],
        )
        assert_allclose(fit.params, best, atol=1e-6)
        assert fit.params[[0, 2, 3, 4]].tolist() == [1.5, 1, -0.5, -0.5]
    with pytest.raises(ValueError, match=r"limits of its interval have shape \(12,\)"):
        ml.fit(ml.Model(squares_nll, **bounded), np.zeros(3), (X[:, :3], Y))


@pytest.mark.parametrize(
    ("constraint", "start", "truth"),
    [
        (ml.positive, [0, 0, 1], [1, 2, 3]),
        (ml.unit_interval, [0, 1, 1], [0.6, 0.3, 0.1]),
        (ml.simplex, [0, 0, 1], [0.6, 0.3, 0.1]),
        (ml.ordered, [0, 0, 0], [-1, 2, 3]),
    ],
    ids=repr,
)
def test_a_start_may_lie_on_a_limit(constraint, start, truth):
    fit = ml.fit(ml.Model(squares_nll, constraints=constraint), np.array(start), (np.eye(3), truth))
    assert_allclose(fit.params, truth, rtol=1e-7)


def test_a_bound_that_does_not_bind_changes_nothing():
    prior = ml.priors.laplace(1 / 25)
    bounded = ml.fit(ml.Model(squares_nll, prior, constraints=ml.interval(-9, 9)), ZEROS, (X, Y))
    plain = ml.fit(ml.Model(squares_nll, prior), ZEROS, (X, Y))
    assert bounded.status == "converged" and np.array_equal(bounded.params == 0, plain.params == 0)
    assert_allclose([bounded.params, bounded.stderr], [plain.params, plain.stderr], atol=1e-10)


def test_the_graphical_lasso():
    rows = np.random.default_rng(0).normal(size=(100, 8))
    rows[:, 1:] += 0.6 * rows[:, :-1]
    model = ml.Model(
        lambda precision, z: (z @ precision @ z - jnp.linalg.slogdet(precision)[1]) / 2,
        lambda precision: -5 * abs(precision * (1 - np.eye(8))).sum(),
        constraints=ml.positive_definite,
    )
    fit = ml.fit(model, np.eye(8), rows)
    best = graphical_lasso(rows.T @ rows / 100, 0.1, tol=1e-10, enet_tol=1e-12)[1]
    assert np.array_equal(fit.params == 0, best == 0)
    assert np.array_equal(np.isnan(fit.stderr), best == 0)
    assert_allclose(fit.params, best, atol=1e-7)


def mcp(b):
    capped = jnp.minimum(abs(b), 0.9)
    return 30 * capped - capped**2 * 50 / 3


def scad(b):
    size = abs(b)
    middle = (2 * 3.7 * 0.3 * size - b**2 - 0.09) / 5.4
    return 100 * jnp.where(size <= 0.3, 0.3 * size, jnp.where(size <= 1.11, middle, 0.2115))


@pytest.mark.parametrize(
    ("penalty", "slope"),
    [
        (mcp, lambda size: np.maximum(30 - size * 100 / 3, 0)),
        (scad, lambda size: np.clip(100 * (1.11 - size) / 2.7, 0, 30)),
        (lambda b: 5 * jnp.log1p(10 * abs(b)), lambda size: 50 / (1 + 10 * size)),
        (lambda b: 30 * jnp.minimum(abs(b), 0.5), lambda size: 30 * (size < 0.5)),
        (lambda b: 10 * jnp.sqrt(abs(b)), lambda size: 5 / np.sqrt(size + 1e-300)),
        (lambda b: 20 * abs(b) ** 0.9, lambda size: 18 * (size + 1e-300) ** -0.1),
    ],
    ids=["MCP", "SCAD", "log", "capped", "root", "power"],
)
def test_a_concave_penalty_reaches_a_local_optimum(penalty, slope):
    fit = ml.fit(penalised(lambda b: penalty(b).sum()), np.ones(SIZE), (X, Y))
    b = fit.params
    score = X.T @ (Y - X @ b)
    limit = slope(np.abs(b))
    assert fit.status == "converged" and 0 < np.count_nonzero(b) < SIZE
    assert_allclose(score, np.where(b, np.sign(b) * limit, score.clip(-limit, limit)), atol=1e-7)


@pytest.mark.parametrize(
    "log_density", [lambda b: jnp.log(jnp.log1p(0.02 / b**2)), lambda b: -jnp.log(abs(b))]
)
@pytest.mark.parametrize("start", [0, 1])
def test_a_pole_is_unbounded_and_named(log_density, start):
    model = ml.Model(squares_nll, lambda b: log_density(b[7]))
    fit = quietly(ml.fit, model, np.full(SIZE, start), (X, Y))
    assert (fit.status, fit.flagged) == ("unbounded", ("theta[7]",))
    assert "infinite where theta[7] is zero" in fit.message


def test_a_long_signal_has_the_errors_of_its_segments(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=30).repeat(100) + rng.normal(size=3000)
    model = signal(lambda t: 2 * abs(jnp.diff(t)).sum())
    fit = ml.fit(model, np.zeros(3000), y)
    assert fit.loss == pytest.approx(
        clarabel(lambda t: cp.sum_squares(y - t) / 2 + 2 * cp.tv(t), shape=3000)[0], rel=1e-9
    )
    segment = np.cumsum(np.abs(np.diff(fit.params, prepend=np.inf)) > 1e-12)
    fit.save(tmp_path / "fit.npz")
    for each in (fit, ml.load(tmp_path / "fit.npz", model, y)):
        assert_allclose(each.stderr, np.bincount(segment)[segment] ** -0.5)
        assert ml.delta(each, jnp.sum)[1] == pytest.approx(3000**0.5)
    assert "converged" in str(fit.summary())
    assert ml.verify(fit)


@pytest.mark.parametrize("strength", [0.15, pytest.param(1.0, marks=pytest.mark.slow)])
def test_an_image(strength):
    down, across = np.mgrid[:32, :32] / 32
    y = (down**2 + across**2 < 0.5) + 0.2 * np.random.default_rng(0).normal(size=(32, 32))

    def variation(t):
        return strength * jnp.hypot(jnp.diff(t, axis=0)[:, :-1], jnp.diff(t)[:-1]).sum()

    fit = ml.fit(signal(variation), np.zeros((32, 32)), y)
    least, *_ = clarabel(lambda t: cp.sum_squares(y - t) / 2 + strength * cp.tv(t), shape=y.shape)
    assert fit.status == "converged"
    assert fit.loss == pytest.approx(least, rel=1e-9)


@pytest.mark.slow
def test_a_wide_sparse_group_lasso_meets_its_conditions():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(200, 12_000))
    y = design[:, :20] @ rng.normal(size=20) + rng.normal(size=200)
    model = penalised(
        lambda b: 60 * jnp.linalg.norm(b.reshape(-1, 5), axis=1).sum() + 20 * abs(b).sum()
    )
    b = ml.fit(model, np.zeros(12_000), (design, y)).params
    score = design.T @ (y - design @ b)
    left = (score - np.where(b, 20 * np.sign(b), score.clip(-20, 20))).reshape(-1, 5)
    lengths = np.linalg.norm(b.reshape(-1, 5), axis=1)
    kept = lengths > 0
    assert_allclose(left[kept], 60 * b.reshape(-1, 5)[kept] / lengths[kept, None], atol=1e-7)
    assert kept.any() and (np.linalg.norm(left[~kept], axis=1) <= 60).all()


FUSED = penalised(PENALTIES["fused"].ours)


def fused_optimum(strength, rows=slice(None), weights=1.0):
    root = np.sqrt(weights * np.ones(100))[rows]
    design, y = X[rows] * root[:, None], Y[rows] * root
    return clarabel(lambda b: cp.sum_squares(y - design @ b) / 2 + strength * cp.tv(b))[1]


def test_a_path_with_cross_validation():
    folds = np.arange(100) % 2
    path = ml.fit_path(FUSED, ZEROS, (X, Y), [0, 3, 30, 300], folds=folds)
    assert_allclose(path.params, list(map(fused_optimum, path.strengths)), atol=1e-6)
    misses = [(Y - X @ fused_optimum(30, folds != k))[folds == k] for k in range(2)]
    assert path.cv_loss[2] == pytest.approx(np.mean(np.square(misses)) / 2, rel=1e-6)
    assert ml.verify(path.best)


def test_many_fits_and_the_bootstrap():
    half = np.arange(100) < 50
    fits = ml.fit_many(FUSED, ZEROS, (X, Y), by=~half)
    assert_allclose(fits.params, [fused_optimum(1, half), fused_optimum(1, ~half)], atol=1e-6)
    found = ml.bootstrap(ml.fit(FUSED, ZEROS, (X, Y)), 2, seed=3)
    counts = np.bincount(np.random.default_rng([3, 1]).integers(100, size=100), minlength=100)
    assert_allclose(found.params[1], fused_optimum(1, weights=counts), atol=1e-6)


def test_verify_fails_off_the_optimum_and_a_gradient_method_is_told():
    fit = quietly(ml.fit, penalised(fused), ZEROS, (X, Y), solver=ml.LBFGS(max_steps=5))
    assert "zigzag" in fit.message
    assert not ml.verify(fit)


def test_beside_latent_variables():
    """With the scales fixed it is generalised least squares, which Clarabel can solve."""
    group = np.arange(100) % 10
    model = ml.Model(
        lambda p, g, x, y: (y - x @ p["b"] - p["u"][g]) ** 2 / 2,
        lambda p: -40 * jnp.linalg.norm(p["b"].reshape(4, 3), axis=1).sum(),
        latent=ml.Latent("u", lambda p: -p["u"] @ p["u"] / 2),
        subject_to=ml.equal(lambda p: p["b"].sum(), 1),
    )
    fit = ml.fit(model, {"b": ZEROS, "u": np.zeros(10)}, (group, X, Y))
    root = np.linalg.inv(np.linalg.cholesky(np.eye(100) + (group == group[:, None])))
    _, best, _ = clarabel(
        lambda b: cp.sum_squares(root @ (Y - X @ b)) / 2 + 20 * PENALTIES["equal groups"].theirs(b),
        lambda b: [cp.sum(b) == 1],
    )
    assert_allclose(fit.params["b"], best, atol=1e-5)
    assert np.array_equal(fit.params["b"] == 0, np.abs(best) < 1e-7)
