"""The speed benchmarks. Each races the library against its peers and checks that they agree."""

import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pandas as pd
import problems
import scipy.optimize
from glum import GeneralizedLinearRegressor
from harness import PeakMemory, race
from iminuit import Minuit
from lifelines import WeibullAFTFitter
from minuit import minuit_normal, minuit_weibull
from skglm import Lasso as SkglmLasso
from sklearn import linear_model
from sklearn.datasets import load_digits
from sklearn.naive_bayes import CategoricalNB

import mleap_jax as ml

OURS = "mleap_jax"


class Result(NamedTuple):
    first: dict  # seconds by rival, for the first call
    warm: dict
    memory: float
    note: str


def contest(ours, peers, error, tolerance, turns=5, note=lambda seconds: ""):
    """Race, and check the results. `error` is how far a peer's result is from ours."""
    watched = []

    def first_watched():
        if watched:
            return ours()
        watched.append(PeakMemory())
        with watched[0]:
            return ours()

    results, times, first = race({OURS: first_watched} | peers, turns)
    errors = {name: error(results[OURS], results[name]) for name in peers}
    assert max(errors.values()) < tolerance, f"the rivals disagree: {errors}"
    return Result(first, times, watched[0].extra, note(times[OURS]))


def in_standard_errors(ours, theirs):
    return np.max(np.abs(ours[0] - theirs) / ours[1])


def fitted(model, init, data, **options):
    fit = ml.fit(model, init, data, **options)
    assert fit.converged
    return [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(v)]) for v in (fit.params, fit.stderr)
    ]


def glm(family, variant=""):
    """The peers are not asked for standard errors, and have their tolerance set for 0.01 of one."""
    X, y = problems.glm_data(family, 1_000_000, 50, variant)
    options = {"fit_intercept": False, "solver": "newton-cholesky", "tol": 1e-7}
    if family is problems.logistic:
        sklearn = linear_model.LogisticRegression(C=np.inf, **options)
    else:
        sklearn = linear_model.PoissonRegressor(alpha=0, **options)

    def glum():
        name = "binomial" if family is problems.logistic else "poisson"
        peer = GeneralizedLinearRegressor(
            family=name, alpha=0, fit_intercept=False, gradient_tol=1e-7
        )
        return peer.fit(X, y).coef_

    def floor(seconds):
        times = race({"floor": lambda: (X.T @ X, [X @ X[0] for _ in range(3)])}, 3)[1]
        return f"{seconds / times['floor']:.1f}× the floor"

    ours = partial(fitted, ml.Model(family), np.zeros(50), (X, y))
    peers = {"scikit-learn": lambda: sklearn.fit(X, y).coef_.ravel(), "glum": glum}
    return contest(ours, peers, in_standard_errors, 0.01, 3, floor)


def weibull_regression():
    rng = np.random.default_rng(0)
    X, beta = problems.design(1_000_000, 20, rng)
    time, event = problems.censored(np.exp(X @ beta / 2), rng)

    def loss(v, *data):
        params = {"beta": v[:-1], "shape": jnp.exp(v[-1])}
        return jax.vmap(problems.weibull, (None, 0, 0, 0))(params, *data).sum()

    value, both, hessian = (
        jax.jit(loss),
        jax.jit(jax.value_and_grad(loss)),
        jax.jit(jax.hessian(loss)),
    )

    def natural(v):
        return np.append(v[:-1], np.exp(v[-1]))

    @jax.enable_x64(True)
    def by_scipy():
        data = jax.device_put((X, time, event))
        options = {"ftol": 1e-13, "gtol": 1e-2}
        found = scipy.optimize.minimize(both, np.zeros(21), data, "L-BFGS-B", True, options=options)
        np.linalg.inv(hessian(found.x, *data))
        return natural(found.x)

    @jax.enable_x64(True)
    def by_minuit():
        data = jax.device_put((X, time, event))
        minuit = Minuit(
            lambda v: value(v, *data), np.zeros(21), grad=lambda v: np.array(both(v, *data)[1])
        )
        minuit.errordef, minuit.tol, minuit.strategy = Minuit.LIKELIHOOD, 0.01, 0
        minuit.migrad()
        np.linalg.inv(hessian(np.array(minuit.values), *data))  # far quicker than `hesse`
        return natural(np.array(minuit.values))

    frame = pd.DataFrame(X).add_prefix("x").assign(time=time, event=event)

    def by_lifelines():
        found = WeibullAFTFitter().fit(frame.drop(columns="x0"), "time", "event").params_
        slopes = found["lambda_"][["Intercept", *(f"x{k}" for k in range(1, 20))]]
        return np.append(slopes, np.exp(found["rho_"].iloc[0]))

    model = ml.Model(problems.weibull, constraints={"shape": ml.positive})
    ours = partial(fitted, model, {"beta": np.zeros(20), "shape": 1.0}, (X, time, event))
    peers = {"SciPy": by_scipy, "iminuit": by_minuit, "lifelines": by_lifelines}
    return contest(ours, peers, in_standard_errors, 0.1, 3)


def lasso(path):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 5000))
    y = X[:, :100] @ rng.standard_normal(100) + rng.standard_normal(2000)
    largest = np.abs(X.T @ y).max()
    lams = largest * np.geomspace(1, 1 / 20, 50)
    options = {"alpha": lams[-1] / len(y), "fit_intercept": False}

    def nll(beta, x, y):
        return (y - x @ beta) ** 2 / 2

    if path:
        model = ml.Model(nll, lambda beta: -jnp.abs(beta).sum())
        peers = {
            "scikit-learn": lambda: (
                linear_model.lasso_path(X, y, alphas=lams / len(y), tol=1e-8)[1].T
            ),
            "skglm": lambda: SkglmLasso(**options, tol=1e-7).path(X, y, lams / len(y))[1].T,
        }

        def ours():
            return ml.fit_path(model, np.zeros(5000), (X, y), lams).params
    else:
        model = ml.Model(nll, lambda beta: -lams[-1] * jnp.abs(beta).sum())
        peers = {
            "scikit-learn": lambda: linear_model.Lasso(**options, tol=1e-8).fit(X, y).coef_,
            "skglm": lambda: SkglmLasso(**options, tol=1e-7).fit(X, y).coef_,
        }

        def ours():
            return ml.fit(model, np.zeros(5000), (X, y)).params

    return contest(ours, peers, lambda a, b: np.abs(a - b).max(), 1e-6)


def sgd(rows=100_000, columns=20, batch=100, epochs=100):
    X, y = problems.glm_data(problems.logistic, rows, columns)
    optimizer, model = optax.adam(1e-3), ml.Model(problems.logistic)

    @jax.jit
    def epoch(carry, X, y, batches):
        def loss(beta, index):
            return rows * jax.vmap(problems.logistic, (None, 0, 0))(beta, X[index], y[index]).mean()

        def step(carry, index):
            updates, memory = optimizer.update(jax.grad(loss)(carry[0], index), carry[1])
            return (optax.apply_updates(carry[0], updates), memory), None

        return jax.lax.scan(step, carry, batches)[0]

    @jax.enable_x64(True)
    def by_hand():
        data, beta = jax.device_put((X, y)), jnp.zeros(columns)
        carry = beta, optimizer.init(beta)
        for number in range(1, epochs + 1):  # the library's shuffles, so that the results match
            order = np.random.default_rng([0, number]).permutation(rows)
            carry = epoch(carry, *data, order.reshape(-1, batch))
        return np.asarray(carry[0])

    def ours():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ml.ConvergenceWarning)
            solver = ml.SGD(optimizer, batch_size=batch, epochs=epochs)
            return ml.fit(model, np.zeros(columns), (X, y), solver=solver).params

    steps = epochs * rows // batch
    return contest(
        ours,
        {"lax.scan": by_hand},
        lambda a, b: np.abs(a - b).max(),
        1e-9,
        7,
        lambda s: f"{steps / s:,.0f} steps/s",
    )


def refit(normal, repeats=200):
    if normal:  # the cheapest likelihood, and so the hardest to beat iminuit on
        model, start, peer = problems.NORMAL, problems.NORMAL_START, minuit_normal
        sets = list(zip(np.random.default_rng(0).normal(1, 2, (repeats, 300))))
    else:
        model, start, peer = problems.SMALL_WEIBULL, problems.SMALL_START, minuit_weibull
        sets = list(zip(*problems.small_sets(repeats, 300)))

    def ours():
        fits = (ml.fit(model, start, data) for data in sets)
        return np.array(
            [[list(f.params.values()), list(f.stderr.values())] for f in fits]
        ).swapaxes(0, 1)

    peers = {"iminuit": lambda: np.array([peer(*data) for data in sets])}
    # Many turns, since they are short and one of them compiles Newton's loop.
    result = contest(ours, peers, in_standard_errors, 0.05, turns=21)
    first, warm = ({name: s / repeats for name, s in times.items()} for times in result[:2])
    return result._replace(first=first, warm=warm)


def many_fits():
    data = problems.small_sets(10_000)

    def ours():
        fits = ml.fit_many(problems.SMALL_WEIBULL, problems.SMALL_START, data)
        assert fits.converged.all()
        return [np.column_stack(list(tree.values())) for tree in (fits.params, fits.stderr)]

    def loss(v, rows):
        return problems.plain_weibull(dict(zip(problems.SMALL_START, jnp.exp(v))), *rows).sum()

    @jax.jit
    @jax.vmap
    def solve(*rows):
        found = optimistix.minimise(loss, optimistix.BFGS(1e-6, 1e-6), jnp.zeros(2), rows).value
        covariance = jnp.linalg.inv(jax.hessian(loss)(found, rows))
        return jnp.exp(found), jnp.exp(found) * jnp.sqrt(jnp.diag(covariance))

    peers = {
        "iminuit loop": lambda: np.array([minuit_weibull(*each) for each in zip(*data)]),
        "vmapped Optimistix": jax.enable_x64(True)(lambda: np.array(solve(*data))[0]),
    }
    return contest(ours, peers, in_standard_errors, 0.05, 3)


def fits_on_a_limit(fits=1500):
    """Background-only experiments in 20 bins, so that half of the signals end at zero."""
    shape = np.exp(-((np.linspace(0, 1, 20) - 0.5) ** 2) / 0.02)
    counts = np.random.default_rng(0).poisson(10, (fits, len(shape)))
    start = {"background": 5.0, "signal": 1.0}

    def nll(xp, shape, count, background, signal):
        mean = background + signal * shape
        return mean - count * xp.log(mean)

    model = ml.Model(lambda p, *row: nll(jnp, *row, **p), constraints=ml.positive)

    def ours():
        found = ml.fit_many(model, start, (np.tile(shape, (fits, 1)), counts))
        assert found.converged.all() and 0.4 < np.mean(found.status == "boundary") < 0.6
        return -found.loglik

    def by_minuit(count):
        minuit = Minuit(lambda *p: nll(np, shape, count, *p).sum(), *start.values())
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, (0, None)
        return minuit.migrad().hesse().fval

    peers = {"iminuit loop": lambda: np.array([by_minuit(count) for count in counts])}
    return contest(ours, peers, lambda a, b: np.abs(a - b).max(), 0.01)


def softmax():
    """Beside scikit-learn with no standard errors, and beside our own `Newton()`."""
    digits = load_digits()
    X, y = np.column_stack([np.ones(len(digits.data)), digits.data]), digits.target
    model = ml.Model(lambda W, x, y: -jax.nn.log_softmax(x @ W)[y], ml.priors.normal(1.0))
    ours = partial(fitted, model, np.zeros((65, 10)), (X, y))

    def by_sklearn(solver):
        options = {"fit_intercept": False, "tol": 1e-7, "max_iter": 10**5}
        return linear_model.LogisticRegression(solver=solver, **options).fit(X, y).coef_.T.ravel()

    def newton(_):
        times = race({"default": ours, "Newton": partial(ours, solver=ml.Newton())})[1]
        return f"{times['Newton'] / times['default']:.2f}× the speed of `Newton()`"

    peers = {f"scikit-learn {s}": partial(by_sklearn, s) for s in ("newton-cholesky", "newton-cg")}
    return contest(ours, peers, in_standard_errors, 0.01, note=newton)


def naive_bayes():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1_000_000)
    X = rng.integers(8, size=(1_000_000, 20)) + y[:, None] * rng.integers(2, size=20)

    def run(estimator):
        return estimator.fit(X, y).predict_proba(X)

    ours, peer = partial(run, ml.NaiveBayes(categorical="all")), partial(run, CategoricalNB())
    return contest(ours, {"scikit-learn": peer}, lambda a, b: np.abs(a - b).max(), 1e-10, 3)


CASES = {
    "logistic": partial(glm, problems.logistic),
    "logistic, sorted": partial(glm, problems.logistic, "sorted"),
    "logistic, rare dummy": partial(glm, problems.logistic, "rare dummy"),
    "logistic, raw units": partial(glm, problems.logistic, "raw units"),
    "Poisson": partial(glm, problems.poisson),
    "Poisson, sorted": partial(glm, problems.poisson, "sorted"),
    "Poisson, rare dummy": partial(glm, problems.poisson, "rare dummy"),
    "Poisson, raw units": partial(glm, problems.poisson, "raw units"),
    "Weibull regression": weibull_regression,
    "softmax": softmax,
    "LASSO": partial(lasso, path=False),
    "LASSO path": partial(lasso, path=True),
    "SGD steps": sgd,
    "SGD steps, short epochs": partial(sgd, 1024, 5, 32, 3000),
    "SGD steps, large batches": partial(sgd, batch=1000),
    "SGD steps, many rows": partial(sgd, 1_000_000, 20, 250, 10),
    "small refit": partial(refit, normal=False),
    "small refit, Normal": partial(refit, normal=True),
    "10,000 fits": many_fits,
    "1,500 fits, half on a limit": fits_on_a_limit,
    "Naive Bayes": naive_bayes,
}
