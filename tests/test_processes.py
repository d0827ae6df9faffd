"""Two real processes on the loopback address, each with its own rows."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from likelihoods import LOGISTIC, classes, irls

import mleap_jax as ml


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
    np.testing.assert_allclose(first["exact"], [[beta, stderr]] * 3, atol=1e-10)
    assert (np.abs(np.array(first["sgd"])[:, 0] - beta) < stderr / 5).all()
    for result in (first, second):
        assert "unequal lengths" in result["lengths"] and "row 5" in result["nan"]


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
