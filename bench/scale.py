"""How time and memory grow with rows, fits and parameters, and a fit to a file on disk."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import problems
from harness import PeakMemory, machine, race, table

import mleap_jax as ml


def measured(label, run, units, unit):
    with PeakMemory() as memory:
        assert np.all(run().converged)
    seconds = race({label: run}, 3)[1][label]
    return [
        label,
        f"{seconds:.3g}",
        f"{1e6 * seconds / units:.3g} µs a {unit}",
        f"{memory.extra:.0f}",
    ]


def by_rows(rows):
    data = problems.glm_data(problems.logistic, rows, 50)
    return measured(
        f"logistic, {rows:,} × 50",
        partial(ml.fit, ml.Model(problems.logistic), np.zeros(50), data),
        rows,
        "row",
    )


def by_fits(fits):
    run = partial(
        ml.fit_many, problems.SMALL_WEIBULL, problems.SMALL_START, problems.small_sets(fits)
    )
    return measured(f"{fits:,} Weibull fits", run, fits, "fit")


def by_groups(groups):
    rng = np.random.default_rng(0)
    group, x = rng.integers(groups, size=10 * groups), rng.normal(size=10 * groups)
    y = rng.normal(size=groups)[group] + x + rng.logistic(size=len(x)) > 0

    def nll(p, group, x, y):
        eta = p["effect"][group] + p["slope"] * x
        return jnp.logaddexp(0, eta) - y * eta

    model = ml.Model(nll, ml.priors.normal(1.0, on="effect"))
    run = partial(ml.fit, model, {"effect": np.zeros(groups), "slope": 0.0}, (group, x, y))
    return measured(f"{groups:,} group effects, {len(x):,} rows", run, len(x), "row")


def on_disk(gibibytes):
    X, y = problems.glm_data(problems.logistic, int(gibibytes * 2**30 / 400) + 1, 50)
    fit = partial(ml.fit, ml.Model(problems.logistic), np.zeros(50))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "X.npy", X)
        mapped = np.load(path, mmap_mode="r")
        with PeakMemory() as memory:
            assert fit((mapped, y)).converged
        fits, times, _ = race(
            {"file": partial(fit, (mapped, y)), "memory": partial(fit, (X, y))}, 3
        )
    np.testing.assert_allclose(*([f.params, f.stderr] for f in fits.values()), rtol=1e-8)
    ratio = f"{times['file'] / times['memory']:.2f}× the in-memory time"
    return [
        f"logistic, a {gibibytes:g} GiB memmap",
        f"{times['file']:.3g}",
        ratio,
        f"{memory.extra:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=4, help="the size of the file")
    jobs = [(by_rows, 10**k) for k in (5, 6, 7)] + [(by_fits, 10**k) for k in (4, 5)]
    jobs += [(by_groups, 10**5), (on_disk, parser.parse_args().gibibytes)]
    print(machine())
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        table(
            ["case", "seconds", "rate", "extra memory (MiB)"],
            (pool.submit(*job).result() for job in jobs),
        )


if __name__ == "__main__":
    main()
