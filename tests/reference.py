"""The cases with known answers, written as a user would write them."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln, log_ndtr
from likelihoods import MIXTURE, logistic_nll, negative_binomial_nll, poisson_nll

import mleap_jax as ml

FOLDER = Path(__file__).parents[2] / "shared" / "reference"
needed = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/reference is absent")


def nist(kind):
    cases = (json.loads(path.read_text()) for path in sorted(FOLDER.glob("nist/*.json")))
    return [pytest.param(case, id=case["name"]) for case in cases if case["kind"] == kind]


def nist_problem(case):
    names = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    y = np.log(case["y"]) if case["response"] == "log(y)" else np.array(case["y"])
    return eval(f"lambda b, x: {case['model']}", names), np.array(case["x"], float).T, y


def digits(estimate, certified):
    return -np.log10(np.max(np.abs(np.divide(estimate, certified) - 1)) + 1e-16)


def load(name):
    path = FOLDER / "likelihood" / name
    return json.loads(path.with_suffix(".json").read_text()), pd.read_csv(path.with_suffix(".csv"))


def zero_inflated(p, x, y):
    count = -poisson_nll(p["beta"], x, y)
    zero = x @ p["gamma"]
    return jnp.logaddexp(0, zero) - jnp.where(y == 0, jnp.logaddexp(zero, count), count)


def gamma(shape, rate, y):
    return gammaln(shape) - shape * jnp.log(rate) - (shape - 1) * jnp.log(y) + rate * y


def weibull(p, x, time, event):
    z = p["shape"] * (jnp.log(time) - x @ p["beta"])
    return jnp.exp(z) - event * (jnp.log(p["shape"] / time) + z)


def cox(p, x, time, event):
    risk = x @ p["beta"]
    return event * (jax.nn.logsumexp(jnp.where(time >= time[:, None], risk, -jnp.inf), 1) - risk)


def gev(p, y):
    t = 1 + p["shape"] * (y - p["loc"]) / p["scale"]
    return jnp.log(p["scale"]) + (1 + 1 / p["shape"]) * jnp.log(t) + t ** (-1 / p["shape"])


def arma(p, y):
    phi, theta = p["phi"], p["theta"]
    later = (1 + phi * theta) * (phi + theta) * phi ** np.arange(len(y) - 1)
    lags = jnp.append(1 + 2 * phi * theta + theta**2, later) * p["sigma"] ** 2 / (1 - phi**2)
    return -stats.multivariate_normal.logpdf(y, p["mu"] + 0 * y, jax.scipy.linalg.toeplitz(lags))


def garch(p, y):
    def step(carry, square):
        variance = p["omega"] + p["alpha"] * carry[0] + p["beta"] * carry[1]
        return (square, variance), (jnp.log(2 * jnp.pi * variance) + square / variance) / 2

    squares = (y - p["mu"]) ** 2
    return jax.lax.scan(step, (squares.mean(), squares.mean()), squares)[1]


def model(nll, *positive, joint=False, **constraints):
    constraints |= dict.fromkeys(positive, ml.positive)
    return ml.Model(nll, constraints=constraints, joint=joint)


STABLE = ml.interval(-1, 1)
# name: the model, its data columns, and the starts that are not zero
CASES = {
    "logistic_birthwt": (model(lambda p, x, y: logistic_nll(p["beta"], x, y)), "X y", {}),
    "probit_bacteria": (model(lambda p, x, y: -log_ndtr((2 * y - 1) * (x @ p["beta"]))), "X y", {}),
    "poisson_ships": (
        model(lambda p, x, y, t: -stats.poisson.logpmf(y, t * jnp.exp(x @ p["beta"]))),
        "X y exposure",
        {},
    ),
    "poisson_epilepsy": (model(lambda p, x, y: poisson_nll(p["beta"], x, y)), "X y", {}),
    "negbin_quine": (
        model(
            lambda p, x, y: negative_binomial_nll(y, jnp.exp(x @ p["beta"]), p["theta"]), "theta"
        ),
        "X y",
        {"theta": 1},
    ),
    "zip_biochemists": (model(zero_inflated), "X y", {}),
    "gamma_ozone": (
        model(lambda p, x, y: gamma(p["shape"], p["shape"] / jnp.exp(x @ p["beta"]), y), "shape"),
        "X y",
        {"shape": 1},
    ),
    "weibull_lung": (model(weibull, "shape"), "X time event", {"shape": 1}),
    "cox_veteran": (model(cox, joint=True), "X time event", {}),
    "gev_portpirie": (model(gev, "scale"), "y", {"scale": 1, "shape": 0.1}),
    "gamma_rivers": (
        model(lambda p, y: gamma(p["shape"], p["rate"], y), "shape", "rate"),
        "y",
        {"shape": 1, "rate": 1},
    ),
    "mixture_faithful": (MIXTURE, "y", {"weight": 0.5, "mu": [50, 90], "sigma": [1, 1]}),
    "arma11_lakehuron": (
        model(arma, "sigma", joint=True, phi=STABLE, theta=STABLE),
        "y",
        {"sigma": 1, "phi": 0.1},
    ),
    "garch11_dem2gbp": (
        model(garch, "omega", joint=True, alpha=ml.unit_interval, beta=ml.unit_interval),
        "y",
        {"omega": 1, "alpha": 0.5, "beta": 0.5},
    ),
}


def arrays(tree):
    return {key: np.array(value, float) for key, value in tree.items()}


def problem(name):
    """The model, its start and its data, then what R found and the whole frame."""
    case, frame = load(name)
    model, columns, start = CASES[name]
    init = {key: 0 * value for key, value in arrays(case["params"]).items()} | arrays(start)
    data = tuple(frame[case["columns"][column]] for column in columns.split())
    return model, init, data, case, frame


@cache
def fitted(name):
    *arguments, case, frame = problem(name)
    return ml.fit(*arguments), case, frame
