"""Sparse rows give what dense ones do, in memory that follows the non-zeros."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse as sp
import scipy.special
from compilations import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import mleap_jax as ml
from mleap_jax import plan


def logistic(p, x, y):
    eta = x @ p["w"] + p["b"]
    return jnp.logaddexp(0, eta) - y * eta


RIDGE = ml.Model(logistic, ml.priors.normal(1.0, on="w"))
LASSO = ml.Model(logistic, ml.priors.laplace(1.0, on="w"))


def words(rows=300, columns=12, length=4, seed=0):
    """Counts with Zipf's frequencies, an empty row and an empty column; and labels."""
    rng = np.random.default_rng(seed)
    row = rng.integers(1, rows, rows * length)
    frequency = 1 / np.arange(1, columns)
    column = rng.choice(columns - 1, len(row), p=frequency / frequency.sum())
    X = sp.csr_array((np.ones(len(row)), (row, column)), shape=(rows, columns))
    eta = X @ rng.normal(size=columns)
    return X, (eta - eta.mean() + rng.logistic(size=rows) > 0) * 1.0


def zeros(X):
    return {"w": np.zeros(X.shape[1]), "b": 0.0}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_same_fit(found, expected, tolerance=1e-7):
    assert found.status == expected.status
    assert found.loss == pytest.approx(expected.loss, rel=1e-10)
    assert_allclose(flat(found.params), flat(expected.params), atol=tolerance)
    assert_allclose(flat(found.stderr), flat(expected.stderr), rtol=100 * tolerance)


def scrambled(X, rng):
    """The same CSR matrix with each entry split in two, and each row's entries shuffled."""
    row = np.repeat(np.arange(X.shape[0]), 2 * np.diff(X.indptr))
    order = np.lexsort((rng.random(len(row)), row))
    parts = np.column_stack([X.data - 1, np.ones_like(X.data)]).ravel()
    return sp.csr_matrix((parts[order], X.indices.repeat(2)[order], 2 * X.indptr), shape=X.shape)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    model=st.sampled_from([RIDGE, LASSO]),
    form=st.sampled_from(["csr", "csc", "coo", "lil", "dok", "bsr", "scrambled"]),
    dtype=st.sampled_from([float, np.float32, np.uint8, int, bool]),
    weighted=st.booleans(),
)
def test_sparse_and_dense_input_give_the_same_fit(seed, model, form, dtype, weighted):
    (X, y), rng = words(seed=seed), np.random.default_rng(seed)
    X = (scrambled(X, rng) if form == "scrambled" else X.asformat(form)).copy()
    if form == "scrambled":
        X.data = X.data.astype(dtype)
    else:
        X = X.astype(dtype)
    weights, before = rng.integers(0, 3, len(y)) if weighted else None, pickle.dumps(X)
    found = ml.fit(model, zeros(X), (X, y), weights=weights)
    assert pickle.dumps(X) == before
    assert_same_fit(found, ml.fit(model, zeros(X), (X.toarray(), y), weights=weights))


def softmax(W, eta, y):
    return -jax.nn.log_softmax(eta)[y.astype(int)] + (W**2).sum() / 300


FORMS = {
    "a matrix": (lambda W, x, z, y: softmax(W, x @ W, y), (12, 2)),
    "a matrix on the left": (lambda W, x, z, y: -jax.nn.log_softmax(W @ x)[y.astype(int)], (2, 12)),
    "a matrix alone": (lambda W, x, z, y: ((x @ W - z - y) ** 2).sum(), (12, 2)),
    "a slice": (lambda t, x, z, y: (y - jnp.dot(x, t[1:]) - t[0]) ** 2, (13,)),
    "a function": (lambda t, x, z, y: (y - jnp.einsum("j,j", jnp.sinh(t), x)) ** 2, (12,)),
    "a row's own vector": (lambda W, x, z, y: (z[0] - x @ W[y.astype(int)]) ** 2, (2, 12)),
    "a constant": (lambda t, x, z, y: (y - x @ t / (1 + x @ jnp.ones(len(x)))) ** 2, (12,)),
    "a checkpoint": (jax.checkpoint(lambda t, x, z, y: (y - x @ t) ** 2), (12,)),
    "twice": (lambda t, x, z, y: jnp.exp(x @ t) - y * (x @ t), (12,)),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_product_may_be_sparse_and_waits_for_no_compiler(form):
    (X, y), (nll, shape) = words(), FORMS[form]
    z, model = np.random.default_rng(1).normal(size=(300, 2)), ml.Model(nll, ml.priors.normal(1.0))
    expected = ml.fit(model, np.zeros(shape), (X.toarray(), z, y))
    with counted() as compilations:
        assert_same_fit(ml.fit(model, np.zeros(shape), (X, z, y)), expected)
    assert compilations == []


@pytest.mark.parametrize(
    "choice", [{}, {"linear": False}, {"engine": plan.Engine.XLA, "linear": False}]
)
@pytest.mark.slow
def test_sparse_rows_mix_with_dense_ones_and_other_parameters(choice):
    def nll(p, row):
        mean = row["x"] @ p["w"] - row["other"] @ p["w"] + row["z"] @ p["v"]
        return -jax.scipy.stats.norm.logpdf(row["y"], mean, p["s"])

    (X, y), other, z = words(), words(seed=1)[0], np.random.default_rng(1).normal(size=(300, 2))
    model = ml.Model(nll, ml.priors.normal(1.0, on="w"), constraints={"s": ml.positive})
    init, dense = {"w": np.zeros(12), "v": np.zeros(2), "s": 1}, {"z": z, "y": y}
    expected = ml.fit(model, init, dense | {"x": X.toarray(), "other": other.toarray()})
    with plan.forced(**choice):
        assert_same_fit(ml.fit(model, init, dense | {"x": X, "other": other}), expected)


@pytest.mark.parametrize(
    ("model", "solver"),
    [
        (RIDGE, ml.LBFGS()),
        (LASSO, ml.LBFGS()),
        (RIDGE, ml.GD()),
        (LASSO, ml.SGD()),
        (RIDGE, ml.GD(optax.adam(0.05), steps=800)),
    ],
)
@pytest.mark.slow
def test_every_solver_takes_sparse_rows(model, solver):
    X, y = words()
    found, best = ml.fit(model, zeros(X), (X, y), solver=solver), ml.fit(model, zeros(X), (X, y))
    assert found.converged
    assert found.loss - best.loss < (5e-3 if isinstance(solver, ml.SGD) else 1e-8)


def test_minibatches_of_very_unequal_rows_take_the_same_steps():
    X, y = words(200, 5000)
    X = sp.vstack([X[:-1], np.full((1, 5000), 0.01)], format="csr")
    solver = ml.SGD(optax.sgd(1e-3), batch_size=32, epochs=3)
    with pytest.warns(ml.ConvergenceWarning):
        found, expected = (ml.fit(RIDGE, zeros(X), (x, y), solver=solver) for x in (X, X.toarray()))
    assert_allclose(flat(found.params), flat(expected.params), atol=1e-12)


@pytest.mark.slow
def test_groups_joint_models_parts_and_many_fits():
    X, y = words()
    both, label = (X, X.toarray()), np.random.default_rng(0).integers(0, 3, 300)
    whole = ml.Model(lambda p, x, y: logistic(p, x, y).sum(), RIDGE.log_prior)
    joint = ml.Model(logistic, RIDGE.log_prior, joint=True)
    parts = ml.Model({"a": logistic, "b": logistic}, RIDGE.log_prior)
    expected = ml.fit(RIDGE, zeros(X), (X.toarray(), y))
    assert_same_fit(ml.fit(whole, zeros(X), (X, y), groups=np.arange(300) // 7), expected)
    assert_same_fit(ml.fit(joint, zeros(X), (X, y)), expected)
    split = {"a": (X[:99], y[:99]), "b": (X[99:], y[99:])}
    assert_same_fit(ml.fit(parts, zeros(X), split), expected)
    many = [ml.fit_many(RIDGE, zeros(X), (x, y), by=label) for x in both]
    assert_allclose(*(flat(each.params) for each in many), atol=1e-7)
    sharded = ml.fit(RIDGE, zeros(X), (X, y), devices=jax.devices()[:2])
    assert_same_fit(sharded, expected)
    rounded = ml.fit(RIDGE, zeros(X), (X, y), dtype="float32")
    assert_allclose(flat(rounded.params), flat(expected.params), atol=1e-4)


@pytest.mark.slow
def test_inference_is_that_of_dense_rows(tmp_path):
    X, y = words()
    sparse, dense = (ml.fit(RIDGE, zeros(X), (x, y)) for x in (X, X.toarray()))
    questions = [
        lambda fit, x: ml.sandwich(fit).stderr,
        lambda fit, x: ml.sandwich(fit, clusters=np.arange(300) % 20).stderr,
        lambda fit, x: ml.predict(fit, lambda p, x: x @ p["w"] + p["b"], x[:40]),
        lambda fit, x: ml.bootstrap(fit, 8).params,
        lambda fit, x: ml.bootstrap(fit, 2, simulate=lambda p, r: (x, r.permutation(y))).params,
        lambda fit, x: ml.profile_interval(fit, of=lambda p: p["b"]),
        lambda fit, x: ml.fit_path(LASSO, zeros(X), (x, y), [0.5, 2, 8], folds=3).cv_loss,
        lambda fit, x: jax.jit(jax.grad(lambda p: RIDGE.loss(p, (x, y))))(zeros(X)),
    ]
    for ask in questions:
        assert_allclose(flat(ask(sparse, X)), flat(ask(dense, X.toarray())), rtol=1e-5, atol=1e-7)
    assert ml.verify(sparse)
    sparse.save(tmp_path / "fit.npz")
    assert ml.verify(ml.load(tmp_path / "fit.npz", RIDGE, (X.toarray(), y)))
    with pytest.raises(ValueError, match="not the"):
        ml.load(tmp_path / "fit.npz", RIDGE, (2 * X, y))


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.slow
def test_a_wide_ridge_equals_scikit_learn(linear):
    X, y = words(2000, 12_000, 20)
    with plan.forced(linear=linear):
        fit = ml.fit(RIDGE, zeros(X), (X, y))
    peer = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)
    assert fit.status == "converged"
    assert_allclose(fit.params["w"], peer.coef_[0], atol=1e-6)
    # The predictors' covariance, by Woodbury's identity with the intercept held.
    held = ml.fit(RIDGE, fit.params, (X, y), fixed="b")
    chance, gram = expit(X @ fit.params["w"] + fit.params["b"]), (X @ X.T).toarray()
    inner = np.linalg.solve(gram + np.diag(1 / (chance * (1 - chance))), gram[:, 1:4])
    found = ml.predict(pickle.loads(pickle.dumps(held)), lambda p, x: x @ p["w"], X[1:4])
    assert_allclose(found.stderr**2, np.diag(gram[1:4, 1:4] - gram[1:4] @ inner), rtol=1e-6)
    with pytest.raises(MemoryError, match=r"ml\.delta"):
        ml.sandwich(fit)
    with pytest.raises(MemoryError, match="rows whose errors you need"):
        ml.predict(fit, lambda p, x: x @ p["w"], sp.vstack([X] * 6))


def test_a_wide_lasso_meets_its_conditions_and_has_errors():
    X, y = words(4000, 20_000, 20)
    X.data *= np.random.default_rng(0).uniform(0.5, 1, X.nnz)
    fit = ml.fit(LASSO, zeros(X), (X, y))
    w, chance = fit.params["w"], expit(X @ fit.params["w"] + fit.params["b"])
    slope = X.T @ (y - chance)
    assert fit.status == "converged"
    assert 100 < np.count_nonzero(w) < 2000
    assert_allclose(slope[w != 0], np.sign(w[w != 0]), atol=1e-5)
    assert np.abs(slope[w == 0]).max() <= 1
    design = np.column_stack([np.ones(len(y)), X[:, w != 0].toarray()])
    variances = np.diag(np.linalg.inv(design.T * (chance * (1 - chance)) @ design))
    assert_allclose(fit.stderr["w"][w != 0], np.sqrt(variances[1:]), rtol=1e-6)


@pytest.mark.parametrize("columns", [30, 2500])
@pytest.mark.parametrize("fault", [None, "empty", "repeated", "separated"])
def test_the_verdict_sees_faults_in_sparse_rows(columns, fault):
    rng = np.random.default_rng(0)
    level, y = np.arange(12 * columns) % columns, rng.poisson(3, 12 * columns)
    X = sp.csr_array((rng.uniform(0.5, 1, len(y)), (np.arange(len(y)), level)))
    extra = {"empty": 0 * X[:, [7]], "repeated": X[:, [7]]}
    X = sp.hstack([X, extra[fault]]) if fault in extra else X
    y = y * (level != 7) if fault == "separated" else y
    model = ml.Model(lambda w, x, y: jnp.exp(x @ w) - y * (x @ w))
    if fault is None:
        assert ml.fit(model, np.zeros(columns), (X, y)).status == "converged"
        return
    with pytest.warns(ml.ConvergenceWarning):
        fit = ml.fit(model, np.zeros(X.shape[1]), (X, y))
    status, flagged = {
        "empty": ("not_identified", [columns]),
        "repeated": ("not_identified", [7, columns]),
        "separated": ("unbounded", [7]),
    }[fault]
    assert (fit.status, fit.flagged) == (status, tuple(fit.names[k] for k in flagged))


@pytest.mark.parametrize("model", [RIDGE, LASSO])
@pytest.mark.slow
def test_memory_follows_the_nonzeros_when_one_row_is_full(model):
    X, y = words(20_000, 30_000, 10)
    X = sp.vstack([np.full((1, 30_000), 0.01), X[1:]], format="csr")
    weights = np.arange(20_000) % 2 == 0  # the row that stands in for the others must be short
    tracemalloc.start()
    fit = ml.fit(model, zeros(X), (X, y), weights=weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.status in ("converged", "not_identified")
    assert peak < 40 * 2**20  # dense, or padded to the longest row, it would be 4.5 GiB


def test_a_gap_among_the_nonzeros_is_named_unless_its_row_has_no_weight():
    X, y = words()
    spoiled, weights = X.tolil(), np.arange(300) != 17
    spoiled[17, 3] = np.nan
    with pytest.raises(ValueError, match=r"data\[0\] is nan in row 17, column 3"):
        ml.fit(RIDGE, zeros(X), (spoiled, y))
    found = ml.fit(RIDGE, zeros(X), (spoiled, y), weights=weights)
    assert_same_fit(found, ml.fit(RIDGE, zeros(X), (X[weights], y[weights])))


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda w, x: (x * w).max(), "mul"),
        (lambda w, x: x[0] * w[0], "slice"),
        (lambda w, x: jnp.log1p(x) @ w, "log1p"),
        (lambda w, x: x @ x + w.sum(), "dot_general"),
        (lambda w, x: x @ w + x.sum(), "reduce_sum"),
    ],
)
def test_any_other_use_of_a_sparse_row_is_named(use, named):
    X, y = words()
    with pytest.raises(TypeError, match=rf"row of data\[0\] in `\w*{named}`.* `x @ beta`"):
        ml.fit(ml.Model(lambda w, x, y: (y - use(w, x)) ** 2), np.zeros(12), (X, y))


def test_what_cannot_be_sparse_is_refused():
    X, y = words()
    with pytest.raises(ValueError, match="`by=`"):
        ml.fit_many(RIDGE, zeros(X), (X, y))
    with pytest.raises(TypeError, match="toarray"):
        ml.closed_form.least_squares(X, y)
    with pytest.raises(TypeError, match="real numbers"):
        ml.fit(RIDGE, zeros(X), (X * 1j, y))
    with pytest.raises(ValueError, match="unequal lengths"):
        ml.fit(RIDGE, zeros(X), (X[1:], y))


@pytest.mark.parametrize(("classes", "prior"), [(6, ml.priors.normal), (3, ml.priors.laplace)])
@pytest.mark.slow
def test_a_wide_softmax_meets_its_conditions_in_few_steps(classes, prior):
    (X, _), rng = words(1500, 1000, 15), np.random.default_rng(0)
    X.data *= rng.uniform(0.5, 1, X.nnz)
    y = (X @ rng.normal(size=(1000, classes)) + rng.gumbel(size=(1500, classes))).argmax(axis=1)
    model = ml.Model(lambda W, x, y: -jax.nn.log_softmax(x @ W)[y], prior(1.0))
    fit = ml.fit(model, np.zeros((1000, classes)), (X, y))
    W, slope = (
        fit.params,
        X.T @ (np.eye(classes)[y] - scipy.special.softmax(X @ fit.params, axis=1)),
    )
    pull = W if prior is ml.priors.normal else np.where(W == 0, slope.clip(-1, 1), np.sign(W))
    assert_allclose(slope, pull, atol=1e-4)
    assert fit.steps < 20


@pytest.mark.slow
def test_a_wide_regression_with_a_free_scale_and_raw_dense_columns():
    def nll(p, x, z, y):
        return -jax.scipy.stats.norm.logpdf(y, x @ p["w"] + z @ p["v"], p["s"])

    (X, _), rng = words(3000, 2500, 10), np.random.default_rng(0)
    z = np.column_stack([np.ones(3000), rng.integers(1990, 2020, 3000)])
    y = X @ rng.normal(0, 30, 2500) + 5 * z[:, 1] + rng.normal(0, 100, 3000)
    model = ml.Model(nll, ml.priors.normal(30.0, on="w"), constraints={"s": ml.positive})
    found = ml.fit(model, {"w": np.zeros(2500), "v": np.zeros(2), "s": 1}, (X, z, y)).params
    residual = y - X @ found["w"] - z @ found["v"]
    assert found["s"] == pytest.approx(np.sqrt(np.mean(residual**2)))
    assert_allclose(X.T @ residual / found["s"] ** 2, found["w"] / 900, atol=1e-7)
    assert_allclose(np.linalg.lstsq(z, residual)[0], 0, atol=1e-4)


def test_a_matrix_of_zeros_leaves_the_prior():
    fit = ml.fit(RIDGE, {"w": np.ones(3), "b": 0}, (sp.csr_array((4, 3)), [0, 1, 1, 1]))
    assert_allclose(flat(fit.params), [np.log(3), 0, 0, 0], atol=1e-10)


@pytest.mark.parametrize("linear", [True, False])
def test_a_wide_path_may_begin_with_nothing_active(linear):
    X, y = words(300, 2500, 10)
    model = ml.Model(lambda w, x, y: logistic({"w": w, "b": 0}, x, y), ml.priors.laplace(1.0))
    least = np.abs(X.T @ (y - 0.5)).max()  # the strength from which all are zero
    with plan.forced(linear=linear):
        path = ml.fit_path(model, np.zeros(2500), (X, y), [1.01 * least, 0.99 * least])
    assert path.converged.all()
    assert np.count_nonzero(path.params, axis=1).tolist() == [0, 1]
