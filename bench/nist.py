"""NIST's 27 nonlinear problems from both starts: who gets six digits, and who claims to."""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from harness import machine, table
from iminuit import Minuit
from statsmodels.base.model import GenericLikelihoodModel

import mleap_jax as ml

STEPS = 20_000


def solvers(curve, x, y):
    """Each returns its estimate and whether it reports success. All get exact derivatives."""

    def nll(b, x, y):
        return (y - curve(b, x)) ** 2 / 2

    def residuals(b):
        return y - jax.vmap(curve, (None, 0))(b, x)

    def total(b, _=None):
        return jax.vmap(nll, (None, 0, 0))(b, x, y).sum()

    def for_numpy(function):
        compiled = jax.jit(function)
        return lambda b: np.array(compiled(np.asarray(b)))

    loss, gradient, hessian = map(for_numpy, (total, jax.grad(total), jax.hessian(total)))
    model = ml.Model(nll)

    def ours(start):
        fit = ml.fit(model, start, (x, y))
        return fit.params, fit.converged

    def by_scipy(start, **method):
        options = {"gtol": 1e-8, "maxiter": STEPS}
        found = scipy.optimize.minimize(loss, start, jac=gradient, options=options, **method)
        return found.x, found.success

    misfit, jacobian = for_numpy(residuals), for_numpy(jax.jacfwd(residuals))

    def by_residuals(start, method):
        options = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": STEPS}
        found = scipy.optimize.least_squares(misfit, start, jacobian, method=method, **options)
        return found.x, found.success

    def by_minuit(start):
        minuit = Minuit(loss, start, grad=gradient)
        minuit.errordef, minuit.strategy, minuit.tol = Minuit.LIKELIHOOD, 2, 1e-10
        minuit.migrad(10 * STEPS)
        return np.array(minuit.values), minuit.valid

    class Likelihood(GenericLikelihoodModel):
        def loglike(self, b):
            return -loss(b)

        def score(self, b):
            return -gradient(b)

        def hessian(self, b):
            return -hessian(b)

    def by_statsmodels(start):
        found = Likelihood(y).fit(start, "bfgs", STEPS, disp=False, gtol=1e-8, skip_hessian=True)
        return found.params, found.mle_retvals["converged"]

    def by_optimistix(start):
        found = optimistix.minimise(
            total, optimistix.BFGS(1e-12, 1e-12), jnp.array(start), max_steps=STEPS, throw=False
        )
        return np.array(found.value), found.result == optimistix.RESULTS.successful

    return {
        "mleap_jax, default": ours,
        "SciPy `least_squares`, trf": lambda start: by_residuals(start, "trf"),
        "SciPy `least_squares`, lm": lambda start: by_residuals(start, "lm"),
        "SciPy BFGS": lambda start: by_scipy(start, method="BFGS"),
        "SciPy trust-exact": lambda start: by_scipy(start, method="trust-exact", hess=hessian),
        "iminuit": by_minuit,
        "statsmodels BFGS": by_statsmodels,
        "Optimistix BFGS": by_optimistix,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(__file__).parents[2] / "shared/reference/nist",
        help="of the problems, as JSON",
    )
    cases = [
        json.loads(path.read_text()) for path in sorted(parser.parse_args().folder.glob("*.json"))
    ]
    if not cases:
        parser.error("the folder holds no problems")
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    names = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    scores = {}
    for case in (case for case in cases if case["kind"] == "nonlinear"):
        curve = eval(f"lambda b, x: {case['model']}", names)
        y = np.log(case["y"]) if case["response"] == "log(y)" else np.array(case["y"])
        for name, solve in solvers(curve, np.array(case["x"], float).T, y).items():
            for start in case["starts"]:
                try:
                    estimate, claimed = solve(np.array(start, float))
                except (ValueError, np.linalg.LinAlgError):
                    estimate, claimed = np.nan, False
                error = np.max(np.abs(estimate / np.array(case["certified"]["params"]) - 1))
                right, claimed = bool(error <= 1e-6), bool(claimed)
                counts = {
                    "right": right,
                    "both": right and claimed,
                    "false": claimed and not right,
                    "gross": claimed and not error <= 1e-2,
                }
                scores.setdefault(name, Counter()).update({k: int(v) for k, v in counts.items()})
    print(machine())
    header = [
        "solver",
        "six digits",
        "and reports success",
        "false successes",
        "of which under two digits",
    ]
    table(
        header,
        (
            [name, *(score[k] for k in ("right", "both", "false", "gross"))]
            for name, score in scores.items()
        ),
    )


if __name__ == "__main__":
    main()
