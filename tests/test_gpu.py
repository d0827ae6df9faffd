"""The GPU against the CPU where there is one, and what would be sent to it where there is not."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from likelihoods import (
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    ROUTES,
    SQUARES,
    classes,
    cubic,
    logistic_nll,
    quietly,
)
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.execution import kernels

ROOT = Path(__file__).parents[1]
H100 = ROOT.parent / "shared" / "h100.txt"
SOLVERS = [None, ml.LBFGS(), ml.GD(), ml.SGD(), ml.GD(optax.sgd(2e-4, 0.9), steps=500)]
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_gpu_agrees_with_the_cpu_and_the_closed_form(solver, dtype):
    data, options = cubic(5000), {"solver": solver, "dtype": dtype}
    gpu, cpu = (
        ml.fit(SQUARES, np.zeros(4), data, devices=jax.devices(kind)[:1], **options)
        for kind in ("gpu", "cpu")
    )
    tolerance = 0.1 if solver == ml.SGD() or dtype == "float32" else 1e-5
    for expected in (cpu.params, ml.closed_form.least_squares(*data)):
        assert_allclose((gpu.params - expected) / cpu.stderr, 0, atol=tolerance)


@pytest.mark.gpu
@needs_gpu
@plan.forced(**ROUTES["resident"])
def test_arrays_on_the_gpu_and_many_fits():
    X, y = (part.astype(np.float32) for part in classes(300_000, columns=20))
    expected = ml.fit(LOGISTIC, np.zeros(20), (X, y), devices=jax.devices("cpu")[:1])
    assert_allclose(
        ml.fit(LOGISTIC, np.zeros(20), jax.device_put((X, y))).params, expected.params, atol=1e-8
    )
    sets = X[:, 1].reshape(3000, 100).astype(float)
    assert_allclose(ml.fit_many(NORMAL, NORMAL_START, sets).params["sigma"], sets.std(axis=1))


@pytest.mark.gpu
@needs_gpu
def test_many_chains_on_the_gpu():
    model = ml.Model(lambda p, y: 0 * y, ml.priors.laplace(1.0))
    found = ml.posterior(ml.fit(model, np.ones(30), np.zeros(1), devices=jax.devices("gpu")[:1]))
    assert found.converged and "64 chains" in found.message
    assert_allclose(found.std, np.sqrt(2), rtol=0.1)


@pytest.mark.gpu
@needs_gpu
def test_sparse_rows_latent_variables_and_the_sandwich_on_the_gpu():
    X, y = classes(20_000)
    group = np.arange(len(y)) % 500

    def nll(p, x, group, y):
        eta = x @ p["beta"] + p["u"][group]
        return jnp.logaddexp(0, eta) - y * eta

    mixed = ml.Model(nll, latent=ml.Latent("u", lambda p: -p["u"] @ p["u"] / 2, nodes=5))

    def errors(devices):
        fit = ml.fit(LOGISTIC, np.zeros(4), (scipy.sparse.csr_array(X), y), devices=devices)
        init = {"beta": np.zeros(4), "u": np.zeros(500)}
        latent = ml.fit(mixed, init, (X, group, y), devices=devices)
        return ml.sandwich(fit, clusters=group).stderr, latent.stderr["beta"]

    assert_allclose(errors(jax.devices("gpu")[:1]), errors(jax.devices("cpu")[:1]), rtol=1e-5)


@pytest.mark.each_jax
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_is_lowered_for_cuda(dtype, monkeypatch):
    modules, compile_kernel = [], kernels._compile

    def lowering(function, args, option):  # options are for the CPU alone
        leaves, structure = jax.tree.flatten(args)
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
        modules.append(jax.export.export(flat, platforms=["cuda"])(*leaves).mlir_module())
        return compile_kernel(function, args, option)

    monkeypatch.setattr(kernels, "_compile", lowering)
    model, (X, y) = ml.Model(logistic_nll), classes(5000)
    with plan.forced(**ROUTES["resident"]):
        for solver in SOLVERS:
            quietly(ml.fit, model, np.zeros(4), (jnp.asarray(X), y), solver=solver, dtype=dtype)
        ml.fit_many(model, np.zeros(4), (X.reshape(5, -1, 4), y.reshape(5, -1)), dtype=dtype)
    text = "\n".join(modules)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert "stablehlo.while" in text and any(
        f"x{dtype[0]}{dtype[-2:]}>" in line for line in products
    )
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert not re.search("callback|infeed|outfeed|bf16|tf32", text)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs the `cuda` extra")
@pytest.mark.skipif(not H100.exists(), reason="needs XLA's description of an H100")
def test_the_gpu_benchmark_fits_in_an_h100():
    """The script fails if it does not."""
    command = [sys.executable, ROOT / "bench" / "gpu_memory.py", H100]
    shown = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert re.search(r"^\| SGD .* \| 0 \|$", shown, re.M)  # no loop of unknown length
