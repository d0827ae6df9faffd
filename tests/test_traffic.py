"""What crosses between the host and a device, counted on a CPU that passes for one.

Rows go there once for a fit and all that is asked of it, sums over rows are taken there, and what
crosses in a step grows with the parameters and not with the rows.
"""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from likelihoods import classes, irls, logistic_nll, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.execution import kernels, resident
from mleap_jax.execution.processes import Team

ROWS = 40_000


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(Team, "on_cpu", False)
    monkeypatch.setattr(Team, "free_memory", 8e10)
    return jax.devices()[:1]


@contextmanager
def counted():
    """The kernels that are called, and the bytes that go up to a device and come down."""
    count = SimpleNamespace(calls=0, up=0, down=0)
    ready, put, fetch = kernels.Kernels.ready, jax.device_put, np.asarray

    def on_host(tree):
        return sum(each.nbytes for each in jax.tree.leaves(tree) if isinstance(each, np.ndarray))

    def counting_ready(self, engine, function, static, *args, **options):
        if engine is plan.Engine.XLA:
            count.calls += 1
            count.up += on_host(args)
        return ready(self, engine, function, static, *args, **options)

    def counting_put(tree, *args, **options):
        count.up += on_host(tree)
        return put(tree, *args, **options)

    def counting_fetch(array, *args, **options):
        count.down += array.nbytes if isinstance(array, jax.Array) else 0
        return fetch(array, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.Kernels, "ready", counting_ready)
        patch.setattr(jax, "device_put", counting_put)
        patch.setattr(np, "asarray", counting_fetch)
        yield count


def test_what_is_asked_of_a_fit_finds_its_rows_there(device):
    X, y = classes(ROWS, columns=8)
    with counted() as fitting:
        fit = ml.fit(ml.Model(logistic_nll), np.zeros(8), (X, y), devices=device)
    with counted() as asking:
        robust = ml.sandwich(fit)
        clustered = ml.sandwich(fit, clusters=np.arange(ROWS) % 50)
        fit.summary()
        ml.profile(fit, {fit.names[0]: fit.params[:1] + fit.stderr[0]})
    assert fitting.up < 1.5 * X.nbytes and fitting.down < ROWS
    assert asking.up < ROWS and asking.down < ROWS and asking.calls < 40

    scores = X * (1 / (1 + np.exp(-X @ fit.params)) - y)[:, None] @ fit.cov
    assert_allclose(robust.stderr, np.linalg.norm(scores, axis=0), rtol=1e-8)
    sums = scores.reshape(-1, 50, 8).sum(axis=0)
    assert_allclose(clustered.stderr, np.linalg.norm(sums, axis=0), rtol=0.011)  # √(50 / 49)


def test_a_bootstrap_sends_only_its_weights(device, monkeypatch):
    monkeypatch.setattr("mleap_jax.objective.stacks._DEVICE_NUMBERS", 1)  # as if rows were many
    X, y = classes(2000, columns=20)
    fit = ml.fit(ml.Model(logistic_nll), np.zeros(20), (X, y), devices=device)
    with counted() as count:
        assert not ml.bootstrap(fit, 8).failed
    assert count.up < X.nbytes


def test_rows_that_have_changed_are_not_taken_for_the_copy(device):
    X, y = classes(1000)
    model = ml.Model(logistic_nll)
    fit = ml.fit(model, np.zeros(4), (X, y), devices=device)
    y[:] = y[::-1]
    with pytest.raises(ValueError, match="have changed since the fit"):
        ml.sandwich(fit)
    assert_allclose(ml.fit(model, np.zeros(4), (X, y), devices=device).params, irls(X, y)[0])


def test_only_the_latest_fit_keeps_its_rows_there(device):
    model = ml.Model(logistic_nll)
    fits = [ml.fit(model, np.zeros(4), classes(rows), devices=device) for rows in (1024, 1023)]
    gc.collect()
    assert sum(each.shape == (1024, 4) for each in resident._copies.values()) == 1
    del fits
    gc.collect()
    assert not resident.bytes_kept()


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, ml.SGD(optax.adam(0.01), batch_size=500, epochs=2)])
def test_a_sparse_matrix_is_sent_once(solver, device):
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_array(rng.normal(size=(4000, 60)) * (rng.random((4000, 60)) < 0.5))
    y = rng.random(4000) < 0.5
    given = ml.Model(logistic_nll), np.zeros(60)
    with counted() as count:
        fit = quietly(ml.fit, *given, (X, y), solver=solver, devices=device)
        robust = None if solver else ml.sandwich(fit)
    assert count.up < 1.5 * (X.data.nbytes + X.indices.nbytes)
    dense = quietly(ml.fit, *given, (X.toarray(), y), solver=solver, devices=device)
    assert_allclose(fit.params, dense.params, atol=1e-9)
    assert solver or np.allclose(robust.stderr, ml.sandwich(dense).stderr)


def mixed(nodes):
    def nll(p, group, x, y):
        eta = p["u"][group] + x @ p["beta"]
        return jnp.exp(eta) - y * eta

    def log_density(p):
        return jax.scipy.stats.norm.logpdf(p["u"], 0, p["scale"]).sum()

    on = ("u", "beta") if nodes is None else "u"
    latent = ml.Latent(on, log_density, nodes=nodes or 1)
    return ml.Model(nll, constraints={"scale": ml.positive}, latent=latent)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("nodes", [1, 5, None], ids=["Laplace", "quadrature", "REML"])
def test_latent_variables_are_gathered_and_summed_there(nodes, devices, request):
    rng = np.random.default_rng(0)
    group, X = np.arange(ROWS) % 20, rng.normal(size=(ROWS, 2))
    y = rng.poisson(np.exp(rng.normal(size=20)[group] + X @ [0.3, -0.2]))
    given = {"u": np.zeros(20), "beta": np.zeros(2), "scale": 1.0}, (group, X, y)
    expected = ml.fit(mixed(nodes), *given)
    request.getfixturevalue("device")
    with counted() as count:
        fit = ml.fit(mixed(nodes), *given, devices=jax.devices()[:devices])
    assert count.up < 16 * y.nbytes and count.down < y.nbytes  # the columns, and their indices
    assert_allclose(fit.loglik, expected.loglik, rtol=1e-12)
    for name in fit.params:
        assert_allclose(fit.params[name], expected.params[name], atol=1e-6)
        assert_allclose(fit.stderr[name], expected.stderr[name], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_scores_come_in_order_from_several_devices(is_sparse, monkeypatch):
    monkeypatch.setattr("mleap_jax.objective.likelihood.DEVICE_CHUNK", 2**9)
    X, y = classes(301)
    clusters = np.arange(301) // 7
    data = scipy.sparse.csr_array(X) if is_sparse else X, y
    fit = ml.fit(ml.Model(logistic_nll), np.zeros(4), data, devices=jax.devices()[1:])
    expected = ml.sandwich(ml.fit(ml.Model(logistic_nll), np.zeros(4), (X, y)), clusters=clusters)
    assert_allclose(ml.sandwich(fit, clusters=clusters).stderr, expected.stderr)
