import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optax
import pytest
from likelihoods import LOGISTIC, SQUARES, classes, quietly

import mleap_jax as ml

ADAM = optax.adam(optax.exponential_decay(0.01, 100, 0.9))
STORED = Path(__file__).parent / "data" / "checkpoint_v1.npz"


def run(path, epochs, optimizer=ADAM, model=LOGISTIC, rows=200, **options):
    solver = ml.SGD(optimizer, batch_size=32, epochs=epochs, checkpoint=path)
    return quietly(ml.fit, model, np.zeros(4), classes(rows), solver=solver, **options)


def assert_identical(first, second):
    assert np.array_equal(first.params, second.params)
    assert np.array_equal(first.history, second.history)


@pytest.mark.parametrize(
    "optimizer", [ADAM, None, optax.noisy_sgd(1e-3, key=1)], ids=["adam", "untuned", "noisy"]
)
def test_resuming_is_exact(tmp_path, optimizer):
    run(tmp_path / "run", 3, optimizer)
    assert_identical(run(tmp_path / "run", 8, optimizer), run(None, 8, optimizer))


def test_a_killed_run_resumes(tmp_path):
    path = tmp_path / "run"
    code = f"from test_checkpoints import run; run({str(path)!r}, 10**9)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent) as child:
        deadline = time.monotonic() + 120
        while not path.exists() and child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        child.kill()
    with np.load(path) as stored:
        epochs = len(stored["history"]) + 5
    assert_identical(run(path, epochs), run(None, epochs))


def test_format_1_still_opens(tmp_path):
    (tmp_path / "run").write_bytes(STORED.read_bytes())
    np.testing.assert_allclose(run(tmp_path / "run", 6).params, run(None, 6).params, rtol=1e-10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": SQUARES}, "another model"),
        ({"rows": 201}, "another data shape"),
        ({"optimizer": optax.adam(0.01)}, "another optimiser"),
        ({"optimizer": None}, "another optimiser"),
        ({"seed": 1}, "seed"),
        ({"epochs": 1}, "past `epochs`"),
        ({}, "truncated"),
    ],
)
def test_a_file_that_does_not_belong_is_left_alone(tmp_path, changes, message):
    path = tmp_path / "run"
    path.write_bytes(contents := STORED.read_bytes()[: None if changes else 500])
    with pytest.raises(ValueError, match=message):
        run(path, **{"epochs": 5} | changes)
    assert path.read_bytes() == contents


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    run(path := tmp_path / "run", 2)
    contents = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        run(path, 4)
    assert path.read_bytes() == contents and list(tmp_path.iterdir()) == [path]
