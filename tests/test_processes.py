"""Two real processes on the loopback address, each with its own rows."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from likelihoods import LOGISTIC, classes, irls

import mleap_jax as ml
from mleap_jax.execution.processes import Team


def work(address, rank, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    X, y = (np.split(part, [1201])[rank] for part in classes(2000))
    np.save(f"{folder}/{rank}.npy", X)
    on_disk = np.load(f"{folder}/{rank}.npy", mmap_mode="r") if rank else X

    def attempt(X, y, **options):
        try:
            fit = ml.fit(LOGISTIC, np.zeros(4), (X, y), devices=jax.devices(), **options)
        except ValueError as error:
            return str(error)
        return [fit.params.tolist(), fit.stderr.tolist()]

    results = {
        "lengths": attempt(X, y[rank:]),
        "nan": attempt(X, np.where(np.arange(len(y)) == 5, np.nan, y) if rank else y),
        "exact": [attempt(X, y), attempt(X, y, solver=ml.GD()), attempt(on_disk, y)],
        "sgd": [attempt(rows, y, solver=ml.SGD()) for rows in (X, on_disk)],
    }
    held_out = classes(300, seed=1)
    solver = ml.SGD(
        optax.adam(0.01),
        validation=tuple(part[rank::2] for part in held_out),
        callback=lambda epoch, *_: rank and epoch == 3,
    )
    fit = ml.fit(LOGISTIC, np.zeros(4), (X, y), solver=solver, devices=jax.devices())
    pooled = float(LOGISTIC.loss(fit.params, held_out)) / 300
    assert fit.steps == 3 and fit.validation_history[-1] == pytest.approx(pooled, rel=1e-5)
    Team.on_cpu = False  # for the route that a GPU takes
    results["exact"].append(attempt(on_disk, y))
    results["sgd"].append(attempt(on_disk, y, solver=ml.SGD()))
    print(json.dumps(results))


@pytest.mark.slow
def test_two_processes_fit_the_pooled_rows(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = ([sys.executable, __file__, address, str(rank), tmp_path] for rank in range(2))
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (
            json.loads(w.communicate(timeout=240)[0].splitlines()[-1]) for w in workers
        )
    finally:
        for worker in workers:
            worker.kill()
    beta, stderr = irls(*classes(2000))
    assert (first["exact"], first["sgd"]) == (second["exact"], second["sgd"])
    np.testing.assert_allclose(first["exact"], [[beta, stderr]] * 4, atol=1e-10)
    assert (np.abs(np.array(first["sgd"])[:, 0] - beta) < stderr / 5).all()
    for result in (first, second):
        assert "unequal lengths" in result["lengths"] and "row 5" in result["nan"]


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
