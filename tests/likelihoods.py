"""Likelihoods and small data sets that many tests share, so that each is traced once."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln

import mleap_jax as ml
from mleap_jax.fitting.problem import Problem
from mleap_jax.plan import Engine

# The ways to pass over the rows, as arguments for `plan.forced`.
ENGINES = "engine", "single_pass_engine", "prior_engine"
COMPILED = dict.fromkeys(ENGINES, Engine.XLA) | {"one_kernel": False, "streamed": False}
ROUTES = {
    "host": COMPILED | dict.fromkeys(ENGINES, Engine.HOST),
    "resident": COMPILED,
    "streamed": COMPILED | {"streamed": True},
    "one kernel": COMPILED | {"one_kernel": True},
}


def squares_nll(beta, x, y):
    return (y - x @ beta) ** 2 / 2


def regression_nll(p, x, y):
    return -stats.norm.logpdf(y, x @ p["beta"], p["sigma"])


def normal_nll(p, y):
    return -stats.norm.logpdf(y, p["mu"], p["sigma"])


def logistic_nll(beta, x, y):
    return jnp.logaddexp(0, x @ beta) - y * (x @ beta)


def poisson_nll(beta, x, y):
    return jnp.exp(x @ beta) - y * (x @ beta) + gammaln(y + 1)


def negative_binomial_nll(y, mu, size):
    return -(
        gammaln(y + size)
        - gammaln(size)
        - gammaln(y + 1)
        + size * jnp.log(size / (size + mu))
        + y * jnp.log(mu / (size + mu))
    )


def mixture_nll(p, y):
    weights = jnp.array([p["weight"], 1 - p["weight"]])
    return -jax.nn.logsumexp(jnp.log(weights) + stats.norm.logpdf(y, p["mu"], p["sigma"]))


SCALE = {"sigma": ml.positive}
SQUARES = ml.Model(squares_nll)
REGRESSION = ml.Model(regression_nll, constraints=SCALE)
NORMAL = ml.Model(normal_nll, constraints=SCALE)
LOGISTIC = ml.Model(logistic_nll)
POISSON = ml.Model(poisson_nll)
MIXTURE = ml.Model(mixture_nll, constraints=SCALE | {"weight": ml.unit_interval})
BERNOULLI = ml.Model(lambda p, y: -stats.bernoulli.logpmf(y, p), constraints=ml.unit_interval)
OVERDISPERSED = ml.Model(
    lambda p, y: negative_binomial_nll(y, p["mu"], 1 / p["a"]), constraints=ml.positive
)

NORMAL_START = {"mu": 0, "sigma": 1}
REGRESSION_START = {"beta": np.zeros(4), "sigma": 1.0}


def with_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def cubic(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    design = np.vander(rng.uniform(-1, 1, rows), 4, increasing=True)
    return design, design @ [1.0, 2.0, 0.0, -1.5] + 0.3 * rng.normal(size=rows)


def classes(rows=200, seed=0, columns=4):
    rng = np.random.default_rng(seed)
    design = with_intercept(rng.normal(size=(rows, columns - 1)))
    odds = design @ np.resize([0.3, 1.0, -0.5, 0.0], columns) / np.sqrt(columns / 4)
    return design, (odds + rng.logistic(size=rows) > 0) * 1.0


def irls(design, y):
    """Logistic estimates and standard errors by the textbook iteration."""
    beta = np.zeros(design.shape[1])
    for _ in range(12):
        mean = 1 / (1 + np.exp(-design @ beta))
        information = (design.T * mean * (1 - mean)) @ design
        beta = beta + np.linalg.solve(information, design.T @ (y - mean))
    return beta, np.sqrt(np.diag(np.linalg.inv(information)))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def objective_of(model, init, data, weights=None, fixed=None):
    """Call it, and use the result, within `full_precision`."""
    options = {"fixed": fixed, "dtype": "float64", "devices": None}
    return Problem.of(model, init, data, weights, **options).objective


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.ConvergenceWarning)
        return function(*args, **options)
