"""Many rows, many parameters, rows on disk and several devices."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from likelihoods import LOGISTIC, SQUARES, classes, cubic, irls, logistic_nll, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml


@pytest.mark.parametrize("variant", ["sorted", "rare dummy", "raw units", "float32 columns"])
def test_many_rows(variant):
    X, y = classes(250_001, columns=20)
    if variant == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    if variant == "rare dummy":
        X[:, 1], y[:4] = np.arange(len(y)) < 4, [0, 1, 1, 1]
    if variant == "raw units":
        X[:, 1:] = (X[:, 1:] + 30) * np.logspace(-4, 4, 19)
    if variant == "float32 columns":
        X = np.asfortranarray(X, np.float32)
    fit, (beta, stderr) = ml.fit(LOGISTIC, np.zeros(20), (X, y)), irls(X.astype(float), y)
    assert_allclose((fit.params - beta) / stderr, 0, atol=1e-6)
    assert_allclose(fit.stderr, stderr, rtol=1e-4 if variant == "rare dummy" else 1e-6)


@pytest.mark.slow
def test_many_rows_keep_the_verdict():
    X, y = classes(250_001, columns=20)
    X[:, 1], y[:30] = np.arange(len(y)) < 30, 1
    assert quietly(ml.fit, LOGISTIC, np.zeros(20), (X, y)).flagged == ("theta[1]",)
    X[200_000, 3] = np.nan
    with pytest.raises(ValueError, match="row 200000"):
        ml.fit(LOGISTIC, np.zeros(20), (X, y))


def test_an_effect_for_each_of_100_000_groups():
    rng, groups = np.random.default_rng(0), 100_000
    group = np.arange(3 * groups) % groups
    x = 1e3 * rng.normal(size=len(group))
    y = rng.normal(size=groups)[group] + 0.002 * x + rng.normal(size=len(group))
    model = ml.Model(lambda p, g, x, y: (y - p["effect"][g] - p["slope"] * x) ** 2 / 2)
    fit = ml.fit(model, {"effect": np.zeros(groups), "slope": 0}, (group, x, y))
    within = x - (np.bincount(group, x) / 3)[group]
    assert_allclose(
        ml.delta(fit, lambda p: p["slope"]),
        [within @ y / (within @ within), (within @ within) ** -0.5],
        rtol=1e-6,
    )
    assert len(str(fit.summary()).splitlines()) < 40
    with pytest.raises(MemoryError, match=r"ml\.delta"):
        _ = fit.cov


@pytest.mark.slow
def test_thousands_of_parameters_have_lazy_errors_and_a_verdict():
    group, y = np.arange(6300) % 2100, 1.0 + np.arange(6300) % 11
    model = ml.Model(lambda p, g, y: jnp.exp(p[g]) - y * p[g])
    assert_allclose(
        ml.fit(model, np.zeros(2100), (group, y)).stderr, np.bincount(group, y) ** -0.5, rtol=1e-6
    )
    fit = quietly(ml.fit, model, np.zeros(2100), (group, y * (group != 7)))
    assert (fit.status, fit.flagged) == ("unbounded", ("theta[7]",))


class Watched:
    """An array that can only be sliced, and notes its largest read."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.largest = array, array.shape, array.dtype, 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.largest = max(self.largest, len(self._array[rows]))
        return self._array[rows]


@pytest.mark.parametrize(
    "solver",
    [None, ml.LBFGS(), ml.GD(), ml.SGD(), ml.GD(optax.lbfgs(), steps=12)],
    ids=lambda s: type(s).__name__,
)
def test_a_sorted_file_is_read_in_parts(solver):
    X, y = classes(5003)
    X, y = X[np.argsort(y)], np.sort(y)
    watched = Watched(X)
    fit, (beta, stderr) = ml.fit(LOGISTIC, np.zeros(4), (watched, y), solver=solver), irls(X, y)
    assert_allclose((fit.params - beta) / stderr, 0, atol=0.1 if solver == ml.SGD() else 1e-5)
    assert watched.largest < len(y) / 4


@pytest.mark.slow
def test_jax_arrays_are_sampled_where_they_are():
    X, y = (part.astype(np.float32) for part in classes(250_001, columns=20))
    fit = ml.fit(LOGISTIC, np.zeros(20), jax.device_put((X, y)))
    assert_allclose([fit.params, fit.stderr], irls(X.astype(float), y), atol=1e-8)


def test_memmap_and_hdf5(tmp_path):
    (X, y), weights = classes(5003), np.arange(5003) % 3
    expected = ml.sandwich(ml.fit(LOGISTIC, np.zeros(4), (X, y), weights=weights))
    X[0] = np.nan
    np.save(tmp_path / "X.npy", X)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["X"], file["y"] = X, y.astype(np.int8)
        for data in ((np.load(tmp_path / "X.npy", mmap_mode="r"), y), (file["X"], file["y"])):
            fit = ml.sandwich(ml.fit(LOGISTIC, np.zeros(4), data, weights=weights))
            assert_allclose(
                [fit.params, fit.stderr], [expected.params, expected.stderr], rtol=1e-10
            )


@pytest.mark.parametrize(
    ("solver", "rows"),
    [
        (None, 9001),
        (None, 3),
        pytest.param(ml.LBFGS(), 203, marks=pytest.mark.slow),
        pytest.param(ml.GD(), 203, marks=pytest.mark.slow),
        pytest.param(ml.SGD(), 203, marks=pytest.mark.slow),
        (ml.SGD(optax.adam(0.01), epochs=2), 203),
    ],
)
def test_four_devices_equal_one(solver, rows):
    model = ml.Model(logistic_nll, ml.priors.normal(3))
    one, four = (
        quietly(ml.fit, model, np.zeros(4), classes(rows), solver=solver, devices=d)
        for d in (None, jax.devices("cpu"))
    )
    assert one.status == four.status
    tolerance = 1e-2 if solver == ml.SGD() else 1e-10
    assert_allclose([four.params, four.stderr], [one.params, one.stderr], atol=tolerance, rtol=0)


def test_a_file_over_several_devices():
    X, y = cubic(1001)
    fit = ml.fit(SQUARES, np.zeros(4), (Watched(X), y), devices=jax.devices("cpu")[1:])
    assert_allclose(fit.params, np.linalg.lstsq(X, y)[0])
