"""Fit MLE and ridge MAP to the diabetes data by each solver, and check the normal equations."""

import argparse
import sys
import time

import jax
import numpy as np

from . import GD, SGD, Model, closed_form, fit, priors, verify

SIGMA = 54.0  # about the residual standard deviation
PRIOR_SCALE = 10.0


def nll(beta: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.scipy.stats.norm.logpdf(y, x @ beta, SIGMA)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mleap_jax", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for SGD's shuffling (default 0)")
    seed = parser.parse_args(arguments).seed
    from sklearn.datasets import load_diabetes

    diabetes = load_diabetes(scaled=False)
    columns = (diabetes.data - diabetes.data.mean(axis=0)) / diabetes.data.std(axis=0)
    X = np.column_stack([np.ones(len(columns)), columns])
    y = diabetes.target
    print(f"Diabetes data (Efron et al. 2004), {len(y)} rows, on {jax.devices()[0].device_kind}")

    agreed = True
    for title, prior, lam in (
        ("MLE", None, 0.0),
        ("Ridge MAP", priors.normal(PRIOR_SCALE), (SIGMA / PRIOR_SCALE) ** 2),
    ):
        model = Model(nll, prior)
        exact = closed_form.least_squares(X, y, lam)
        table = {"": ["intercept", *diabetes.feature_names, "error", "seconds", "agrees"]}
        table["normal eqs."] = [*(f"{value:.6f}" for value in exact), "", "", ""]
        for name, solver in (("GD", GD()), ("SGD", SGD()), ("default", None)):
            began = time.perf_counter()
            result = fit(model, np.zeros(len(exact)), (X, y), solver=solver, seed=seed)
            seconds = time.perf_counter() - began
            report = verify(result, exact)
            ok = report.ok and result.converged
            table[name] = [f"{value:.6f}" for value in result.params]
            table[name] += [f"{report.max_error:.1e}", f"{seconds:.2f}", "yes" if ok else "NO"]
            agreed &= ok
        print(f"\n{title}, lambda = {lam:g}")
        for label, *cells in (table, *zip(*table.values())):
            print(label.ljust(10) + "".join(cell.rjust(13) for cell in cells))
    print("\nTimes include compilation.", "All agree." if agreed else "SOME FITS DISAGREE.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
