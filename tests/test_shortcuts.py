"""Where a fit is spared its dearest steps, it is, and still gives the answer that they would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from likelihoods import classes, irls, logistic_nll, objective_of, quietly
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.common import full_precision
from mleap_jax.fitting import many
from mleap_jax.inference.holding import Held
from mleap_jax.linalg.dense import solve_definite
from mleap_jax.objective.assembly import Assembly
from mleap_jax.objective.core import Objective


@pytest.fixture
def calls(monkeypatch):
    """Given an owner and a name, a list that grows with each call of that function."""

    def watch(owner, name):
        seen, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(1) or function(*a, **k))
        return seen

    return watch


def network(layers, x, label):
    return -jax.nn.log_softmax(jax.nn.relu(x @ layers[0]) @ layers[1])[label]


@pytest.mark.parametrize(("dtype", "epochs"), [("float32", 3), ("float64", 150)])
def test_a_run_that_is_plainly_short_gets_no_hessian(dtype, epochs, calls):
    X, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    init = [rng.normal(0, 0.2, (64, 20)), rng.normal(0, 0.2, (20, 10))]
    dear = [calls(Objective, name) for name in ("hessian", "products", "values")]
    solver = ml.SGD(optax.adam(0.01), batch_size=32, epochs=epochs)
    with pytest.warns(ml.ConvergenceWarning, match="ran out of steps"):
        fit = ml.fit(ml.Model(network), init, (X[:320] / 16, y[:320]), solver=solver, dtype=dtype)
    assert not any(dear) and np.isnan(fit.stderr[0]).all()


def test_with_few_parameters_such_a_run_keeps_its_errors():
    X, y = classes(150_000)
    solver = ml.GD(optax.sgd(1e-7), steps=3)
    fit = quietly(ml.fit, ml.Model(logistic_nll), np.zeros(4), (X, y), solver=solver)
    mean = 1 / (1 + np.exp(-X @ fit.params))
    assert fit.status == "not_converged" and "standard errors short" in fit.message
    assert_allclose(fit.cov, np.linalg.inv(X.T * (mean * (1 - mean)) @ X))


def test_a_wide_run_that_arrives_is_still_judged():
    X, y = classes(3000, columns=210)
    start, stderr = irls(X, y)
    solver = ml.SGD(optax.sgd(1e-9), epochs=1)
    fit = ml.fit(ml.Model(logistic_nll), start, (X, y), solver=solver)
    assert_allclose(fit.stderr, stderr, rtol=1e-3)


def test_a_sparse_hessian_is_looked_for_only_if_a_run_arrives(calls):
    rng = np.random.default_rng(0)
    group, y = np.arange(9000) % 3000, rng.normal(size=9000)
    means = np.bincount(group, y) / 3
    model = ml.Model(lambda mean, group, y: (y - mean[group]) ** 2 / 2)
    solver = ml.SGD(optax.sgd(1e-9), epochs=1)
    searches = calls(Assembly, "__init__")
    short = quietly(ml.fit, model, np.zeros(3000), (group, y), solver=solver)
    assert short.status == "not_converged" and not searches
    arrived = ml.fit(model, means, (group, y), solver=solver)
    assert len(searches) == 1
    assert_allclose(arrived.stderr, 3**-0.5)
    assert_allclose(
        ml.sandwich(arrived).stderr ** 2, np.bincount(group, (y - means[group]) ** 2) / 9, 1e-3
    )


def test_the_optimiser_works_in_the_fits_precision():
    seen = set()

    def update(gradient, state, params):
        seen.update(each.dtype for each in jax.tree.leaves((gradient, state[0].mu, params)))
        return optax.adam(0.01).update(gradient, state, params)

    solver = ml.SGD(optax.GradientTransformation(optax.adam(0.01).init, update), epochs=2)
    model = ml.Model(logistic_nll, ml.priors.normal(1.0), constraints=ml.interval(-3, 3))
    narrow = quietly(ml.fit, model, np.zeros(4), classes(), solver=solver, dtype="float32")
    assert seen == {np.dtype("float32")}
    wide = quietly(ml.fit, model, np.zeros(4), classes(), solver=solver)
    assert_allclose(narrow.params, wide.params, atol=1e-5)


def test_a_float32_run_resumes_from_a_state_in_float64(tmp_path):
    def run(epochs, checkpoint=None):
        solver = ml.SGD(optax.adam(0.01), epochs=epochs, checkpoint=checkpoint)
        return quietly(ml.fit, model, np.zeros(4), classes(), solver=solver, dtype="float32")

    model, path = ml.Model(logistic_nll), tmp_path / "run.npz"
    run(2, path)
    stored = dict(np.load(path))
    np.savez(path, **{k: v.astype(float) if v.dtype == "f4" else v for k, v in stored.items()})
    assert_array_equal(run(4, path).params, run(4).params)


def test_softmax_takes_few_hessians(calls):
    X, y = load_digits(return_X_y=True)
    model = ml.Model(lambda W, x, y: -jax.nn.log_softmax(x @ W)[y], ml.priors.normal(1.0))
    hessians = calls(Objective, "hessian")
    fit = ml.fit(model, np.zeros((64, 10)), (X, y))
    peer = LogisticRegression(solver="newton-cg", fit_intercept=False, tol=1e-10).fit(X, y)
    assert len(hessians) <= 5
    assert_allclose(fit.params, peer.coef_.T, atol=1e-5)
    chances = peer.predict_proba(X)
    curvatures = chances[:, :, None] * (np.eye(10) - chances[:, None])
    hessian = np.einsum("na,nb,njk->ajbk", X, X, curvatures, optimize=True).reshape(640, 640)
    assert_allclose(fit.stderr.ravel() ** 2, np.linalg.inv(hessian + np.eye(640)).diagonal(), 1e-3)


@pytest.mark.parametrize("order", [1, 64, 150])
def test_a_definite_solve(order):
    rng = np.random.default_rng(0)
    root, solution = rng.normal(size=(order, 2 * order)), rng.normal(size=order)
    assert_allclose(solve_definite(root @ root.T, root @ root.T @ solution), solution)
    assert np.isnan(solve_definite(-root @ root.T, solution)).all()


def on_and_off(p, is_on, count):
    mean = p["background"] + p["signal"] * is_on
    return mean - count * jnp.log(mean)


@pytest.mark.parametrize("engine", plan.Engine)
def test_many_fits_settle_on_a_limit_side_by_side(engine, calls):
    counts = np.random.default_rng(0).poisson(400, (200, 2))
    off, on = counts[counts[:, 0] != counts[:, 1]].T
    data = np.tile([0, 1], (len(on), 1)), np.column_stack([off, on])
    alone = calls(many, "solve")
    model = ml.Model(on_and_off, constraints=ml.positive)
    with plan.forced(engine=engine):
        fits = ml.fit_many(model, {"background": 300, "signal": 10}, data)
    at_limit = on < off
    assert not alone and fits.converged.all()
    assert_array_equal(fits.status == "boundary", at_limit)
    assert_array_equal(fits.params["signal"] == 0, at_limit)
    assert_allclose(fits.params["signal"], np.maximum(on - off, 0), atol=1e-5)
    assert_allclose(fits.params["background"], np.where(at_limit, (on + off) / 2, off))
    assert_allclose(fits.stderr["signal"] ** 2, np.where(at_limit, np.nan, on + off), rtol=1e-5)
    assert_allclose(fits.stderr["background"] ** 2, np.where(at_limit, (on + off) / 4, off), 1e-5)
    first = int(at_limit.argmax())
    single = ml.fit(model, {"background": 300, "signal": 10}, tuple(each[first] for each in data))
    assert fits.messages[first] == single.message and len(fits.messages) == at_limit.sum()


def test_a_limit_that_leaves_another_parameter_free_is_no_plain_boundary():
    def nll(p, x, y):
        return (y - p["height"] * jnp.exp(p["rate"] * x)) ** 2 / 2

    data = np.tile([0.0, 1, 2], (2, 1)), np.array([[1, 2, 4.0], [-1, -1, -1]])
    model, init = ml.Model(nll, constraints={"height": ml.positive}), {"height": 1, "rate": 0}
    fits = quietly(ml.fit_many, model, init, data)
    assert fits.status[0] == "converged" and not fits.converged[1]


def test_a_bootstrap_reaches_either_end_side_by_side(calls):
    def nll(share, y):
        return (y - share) ** 2 / 2

    y = np.array([-2.1, 0.4, 0.7, 3.3])
    fit = ml.fit(ml.Model(nll, constraints=ml.unit_interval), 0.5, y)
    alone = calls(many, "solve")
    shares = ml.bootstrap(fit, 100).params
    assert not alone and shares.min() == 0 and shares.max() == 1
    means = np.add.outer(np.add.outer(y, y), np.add.outer(y, y)).ravel() / 4
    assert_allclose(np.abs(shares[:, None] - means.clip(0, 1)).min(axis=1), 0, atol=1e-7)


def test_a_profile_whose_other_parameter_reaches_its_limit(calls):
    off, on = 20, 16
    model = ml.Model(on_and_off, constraints=ml.positive)
    fit = ml.fit(model, {"background": 10, "signal": 1}, ([0, 1], [off, on]))
    alone = calls(Held, "rest")
    grid = np.linspace(8, 30, 12) + 0.5
    rise = ml.profile(fit, {"background": grid})
    means = np.array([grid, np.maximum(grid, on)])
    assert fit.status == "boundary" and not alone
    assert_allclose(rise, means.sum(axis=0) - [off, on] @ np.log(means) - fit.loss, atol=1e-5)


@pytest.mark.parametrize("rows", [48, 49, 63, 64])
def test_chunks_that_overlap_count_each_row_once(rows):
    y = np.arange(1.0, rows + 1)
    (term,) = objective_of(ml.Model(lambda mean, y: (y - mean) ** 2), 0.0, y).data
    blocks = list(term.rows.summands(16))
    assert all(np.shares_memory(block.columns[0], y) for block in blocks)
    assert sum(block.weights @ block.columns[0] for block in blocks) == rows * (rows + 1) / 2


@pytest.mark.parametrize(
    ("log_prior", "curvature"),
    [
        (lambda b: -abs(b).sum(), 0),
        (lambda b: -abs(jnp.diff(b)).sum() - jnp.maximum(b, 0).sum(), 0),
        (lambda b: -(abs(b) ** 2).sum(), 2),
        (lambda b: -(abs(b) * b).sum(), 2),
        (lambda b: -jnp.maximum(b * b, b).sum(), 2),
    ],
)
def test_only_a_piecewise_linear_prior_is_spared_its_hessian(log_prior, curvature):
    with full_precision():
        model = ml.Model(logistic_nll, log_prior)
        (prior,) = objective_of(model, np.zeros(4), classes()).penalties
        assert prior.formula.is_piecewise_linear == (curvature == 0)
        assert_allclose(prior.products(np.arange(2.0, 6), np.eye(4)).hessian, curvature * np.eye(4))
