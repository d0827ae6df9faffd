"""Saved fits, and pickles of every kind of result."""

import io
import json
import pickle
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy import stats
from likelihoods import SCALE, SQUARES, cubic, flat, quietly, regression_nll, squares_nll
from numpy.testing import assert_allclose, assert_array_equal

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.fitting.storage import arrays as stored
from mleap_jax.plan import Method

KEPT = Path(__file__).parent / "data" / "fit_v1.npz"
X, Y = cubic(60)
FRAME = pd.DataFrame(X, columns=["one", "x", "x²", "<$[x]>"])
CODES = np.arange(60) // 5


class Line(NamedTuple):
    beta: np.ndarray
    rest: list


def mixed_nll(p, g, x, y):
    return -stats.norm.logpdf(y, x @ p["beta"] + p["u"][g], p["sigma"]).sum()


def effects_density(p):
    return stats.norm.logpdf(p["u"]).sum()


MIXED = ml.Model({"rows": mixed_nll}, constraints=SCALE, latent=ml.Latent("u", effects_density))
# A balanced design in whole numbers, which is the same on every platform.
STEP, LEVEL = np.tile([-1.0, 0.0, 1.0], 4), np.repeat(np.arange(4), 3)
RESPONSE = np.array([1, 2, 4, 0, 3, 3, 2, 5, 5, -1, 1, 2.0])
BALANCED = {"rows": (LEVEL, pd.DataFrame({"one": 1.0, "<x>": STEP}), RESPONSE)}


def mixed_fit():
    start = {"beta": np.zeros(2), "sigma": 1.0, "u": np.zeros(4)}
    return ml.fit(MIXED, start, BALANCED, groups={"rows": LEVEL}, fixed="sigma", starts=2)


def effects_fit():
    model = ml.Model(lambda p, g, y: (y - p[0][g] - p[1] * g / 250 * y**2) ** 2 / 2)
    g = np.tile(np.arange(250), 3)
    fit = ml.fit(model, (np.zeros(250), 0.0), (g, np.random.default_rng(0).normal(size=750)))
    return ml.sandwich(fit, np.arange(750) % 30)


def matrix_free_fit():
    with plan.forced(dense_limit=0, method=Method.LBFGS):
        return ml.fit(SQUARES, np.zeros(4), (FRAME, Y))


FITS = {
    "latent": mixed_fit,
    "effects": effects_fit,
    "matrix-free": matrix_free_fit,
    "weighted": lambda: ml.fit(
        ml.Model(regression_nll, ml.priors.laplace(0.05, on="beta[x²]"), constraints=SCALE),
        OrderedDict(sigma=1.0, beta=np.zeros(4)),
        (FRAME, Y),
        weights=CODES % 3,
    ),
    "not identified": lambda: quietly(ml.fit, SQUARES, np.zeros(8), (np.hstack([X, X]), Y)),
    "not converged": lambda: quietly(
        ml.fit, SQUARES, np.zeros(4), (X, Y), solver=ml.GD(optax.sgd(1e-3), steps=2)
    ),
    "named tuple": lambda: ml.fit(
        ml.Model(lambda p, x, y: squares_nll(p.beta, x, y) + (p.rest[0] - 1) ** 2),
        Line(np.zeros(4), [0.0, None]),
        (X, Y),
    ),
    "estimator": lambda: (
        ml.PolynomialRegression(3, penalty="ridge", lam=0.1).fit(X[:, 1:2], Y).fit_
    ),
}


def assert_shows_the_same(found, fit):
    assert str(found.summary()) == str(fit.summary())
    for name in ("names", "labels", "status", "message", "flagged", "loss", "steps"):
        assert getattr(found, name) == getattr(fit, name)
    for name in ("params", "history", "aic", "bic", "loglik"):
        assert_array_equal(flat(getattr(found, name)), flat(getattr(fit, name)))
    assert_allclose(found.cov, fit.cov, rtol=1e-10, atol=1e-14)
    assert_allclose(flat(found.conf_int()), flat(fit.conf_int()), rtol=1e-10)
    assert [each.count for each in found.optima] == [each.count for each in fit.optima]
    assert type(found.solver) is type(fit.solver)


@pytest.mark.parametrize("kind", FITS)
def test_a_saved_fit_shows_the_same(kind, tmp_path):
    fit, path = FITS[kind](), tmp_path / "fit"
    fit.save(path)
    assert list(tmp_path.iterdir()) == [path]
    alone = ml.load(path)
    assert_shows_the_same(alone, fit)
    assert_shows_the_same(pickle.loads(pickle.dumps(alone)), fit)
    alone.save(path)
    whole = ml.load(str(path), fit.model, fit.data, fit.weights)
    assert_shows_the_same(whole, fit)
    if fit.converged:
        assert_allclose(ml.sandwich(whole).cov, ml.sandwich(fit).cov, rtol=1e-5, atol=1e-9)
        with pytest.raises(ValueError, match=r"ml.load\(path, model, data\)"):
            ml.sandwich(alone)


def test_a_fit_too_large_to_factor_keeps_its_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MATRIX_LIMIT", 2)
    (fit := matrix_free_fit()).save(tmp_path / "fit.npz")
    alone = ml.load(tmp_path / "fit.npz")
    assert str(alone.summary()) == str(fit.summary())
    with pytest.raises(MemoryError, match="too large to save"):
        ml.delta(alone, jnp.sum)
    whole = ml.load(tmp_path / "fit.npz", SQUARES, (X, Y))
    assert_allclose(whole.cov, np.linalg.inv(X.T @ X), rtol=1e-6)


def test_the_kept_file_opens_with_the_closed_form():
    """`mixed_fit` wrote it. With unit variances the estimates are generalised least squares."""
    design, spread = np.column_stack([np.ones(12), STEP]), np.eye(12) + (LEVEL[:, None] == LEVEL)
    covariance = np.linalg.inv(design.T @ np.linalg.solve(spread, design))
    beta = covariance @ design.T @ np.linalg.solve(spread, RESPONSE)
    fit = ml.load(KEPT)
    assert fit.labels[:4] == ("beta[one]", "beta[<x>]", "sigma", "u[0]")
    assert_allclose(fit.params["beta"], beta, rtol=1e-6)
    assert_allclose(fit.cov[:2, :2], covariance, atol=1e-6)
    assert_allclose(fit.stderr["u"] ** 2, 1 / 4 + (3 / 4) ** 2 * covariance[0, 0], rtol=1e-5)
    assert [each.count for each in fit.optima] == [2]
    ends = ml.profile_interval(ml.load(KEPT, MIXED, BALANCED), names="beta[<x>]")
    assert_allclose(
        [end["beta"][1] for end in ends], [end["beta"][1] for end in fit.conf_int()], 1e-5
    )


def test_another_process_opens_it_and_compares(tmp_path):
    for name, columns in [("small", 2), ("large", 4)]:
        ml.fit(SQUARES, np.zeros(columns), (X[:, :columns], Y)).save(tmp_path / name)
    code = "import mleap_jax as ml; print(ml.lr_test(ml.load('small'), ml.load('large')).statistic)"
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True
    )
    small, large = (np.linalg.lstsq(X[:, :columns], Y)[1][0] for columns in (2, 4))
    assert_allclose(float(output.stdout), small - large)


@pytest.mark.parametrize(
    ("model", "data", "weights", "message"),
    [
        (SQUARES, (X, Y + 1), None, "not the data.*values differ"),
        (SQUARES, (X[1:], Y[1:]), None, "not the data.*number of rows"),
        (SQUARES, (X, Y), 1 + CODES, "not the data.*`weights`"),
        (SQUARES, (X[:, ::-1], Y), None, "not the model and data"),
        (ml.Model(lambda *row: 2 * squares_nll(*row)), (X, Y), None, "not the model and data"),
        (ml.Model(squares_nll, ml.priors.normal(1.0)), (X, Y), None, "differs in its prior"),
        (ml.Model(squares_nll, constraints=ml.ordered), None, None, "differs in its constraints"),
        (ml.Model(squares_nll, constraints=SCALE), (X, Y), None, "not the model.*'sigma'"),
        (None, (X, Y), None, "without the `model`"),
    ],
)
def test_the_wrong_model_or_data(model, data, weights, message, tmp_path):
    ml.fit(SQUARES, np.zeros(4), (X, Y)).save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match=message):
        ml.load(tmp_path / "fit.npz", model, data, weights)


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("code in the file was run",)


def test_damaged_foreign_and_newer_files(tmp_path):
    path, whole, arrays = tmp_path / "fit.npz", KEPT.read_bytes(), dict(np.load(KEPT))
    flipped = bytearray(whole)
    flipped[whole.index(arrays["theta"].tobytes())] ^= 1
    for contents in (b"", whole[: len(whole) // 2], flipped, pickle.dumps(Alarm())):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="truncated, damaged or not a saved fit"):
            ml.load(path)
    others = {"theta": np.array([Alarm()])}, {"theta": np.zeros(2)}, {"header": np.zeros(3)}
    for changed in (*(arrays | other for other in others), {"x": np.zeros(3)}):
        np.savez(path, **changed)
        with pytest.raises(ValueError, match="truncated, damaged or not a saved fit"):
            ml.load(path)
    header = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 4})
    np.savez(path, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(ValueError, match="version 4, which is newer"):
        ml.load(path)
    with pytest.raises(FileNotFoundError):
        ml.load(tmp_path / "absent.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    (path := tmp_path / "fit.npz").write_bytes(KEPT.read_bytes())
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="No space"):
        ml.fit(SQUARES, np.zeros(4), (X, Y)).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == KEPT.read_bytes()


def test_every_result_pickles():
    fit = ml.fit(SQUARES, np.zeros(4), (FRAME, Y), devices=jax.devices()[:1], starts=2)
    small = ml.fit(SQUARES, np.zeros(4), (FRAME, Y), fixed="theta[x]")
    ridge = ml.Model(squares_nll, ml.priors.normal(1.0))
    results = [
        *(fit, fit.summary(), fit.optima, FITS["not converged"](), matrix_free_fit().summary()),
        *(ml.sandwich(fit), ml.bootstrap(small, 3), ml.verify(small), ml.lr_test(small, fit)),
        *(ml.wald_test(fit, "theta"), ml.compare({"a": fit}), ml.predict(fit, jnp.dot, X[:2])),
        ml.fit_path(ridge, np.zeros(4), (FRAME, Y), [1.0], folds=2),
        ml.fit_many(SQUARES, np.zeros(4), (FRAME, Y), by=CODES % 2),
        ml.load(KEPT, MIXED, BALANCED),
    ]
    for result in results:
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize("name", sorted(FITS.keys() - {"effects", "named tuple"}))  # of lambdas
def test_a_pickle_names_only_what_users_hold_and_has_a_version(name, monkeypatch):
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] if module.startswith("mleap_jax.") else [])
            return super().find_class(module, name)

    fit = FITS[name]()
    pickled = pickle.dumps(fit)
    assert_shows_the_same(Listing(io.BytesIO(pickled)).load(), fit)
    of_models = {"Interval", "Simplex", "_log_density", "_normal", "_ridge", "_lasso"}
    assert "solution" in named and named - of_models <= {"solution", "NotStored", *ml.__all__}
    monkeypatch.setattr(ml.migrations, "VERSION", 1)
    with pytest.raises(ValueError, match="version 2, which is newer"):
        pickle.loads(pickled)


def test_saving_keeps_a_files_mode_and_a_link(tmp_path):
    path, link = tmp_path / "private.npz", tmp_path / "link.npz"
    path.touch(0o600)
    link.symlink_to(path)
    fit = ml.fit(SQUARES, np.zeros(4), (X, Y))
    fit.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_array_equal(ml.load(path).params, fit.params)
