"""Sparse rows, counts and kinks, beside scikit-learn, skglm and statsmodels.

Every case runs in a fresh process, so its first call includes all tracing and compilation. Each
peer gets the loosest tolerance at which its loss is within 1e-8 of ours, relatively.
"""

import time
import tracemalloc
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.sparse
import statsmodels.api as sm
from harness import in_fresh_processes, race
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.naive_bayes import MultinomialNB

import mleap_jax as ml

ACCURACY = 1e-8
TOLERANCES = 10.0 ** -np.arange(2, 13)


def documents(rows=200_000, words=100_000, length=50):
    """Counts of words with Zipf's frequencies, a tenth of which bear on the label."""
    rng = np.random.default_rng(0)
    lengths, frequency = rng.poisson(length, rows), 1 / np.arange(1, words + 1)
    drawn = rng.choice(words, lengths.sum(), p=frequency / frequency.sum()).astype(np.int32)
    starts = np.append(0, lengths.cumsum())
    X = scipy.sparse.csr_matrix((np.ones(len(drawn)), drawn, starts), (rows, words))
    X.sum_duplicates()
    eta = X @ (rng.normal(size=words) * (rng.random(words) < 0.1))
    return X.copy(), (eta - eta.mean() + rng.logistic(size=rows) > 0) * 1.0


def logistic_loss(X, y, penalty, found):
    weights, intercept = found
    eta = X @ weights + intercept
    return np.sum(np.logaddexp(0, eta) - y * eta) + penalty(weights)


def coefficients(estimator, X, y):
    estimator.fit(X, y)
    return estimator.coef_.ravel(), np.sum(estimator.intercept_)


def ridge():
    X, y = documents()

    def nll(p, x, y):
        eta = x @ p["w"] + p["b"]
        return jnp.logaddexp(0, eta) - y * eta

    model, init = ml.Model(nll, ml.priors.normal(1.0, on="w")), {"w": np.zeros(X.shape[1]), "b": 0}

    def ours():
        found = converged(ml.fit(model, init, (X, y)))
        return found["w"], found["b"]

    def theirs(solver, tol):
        return coefficients(LogisticRegression(solver=solver, tol=tol, max_iter=10_000), X, y)

    peers = {solver: partial(theirs, solver) for solver in ("newton-cg", "lbfgs", "saga")}
    return X, ours, peers, partial(logistic_loss, X, y, lambda w: w @ w / 2)


def lasso(scale):
    """With no intercept, which liblinear would penalise."""
    X, y = documents()
    model = ml.Model(
        lambda w, x, y: jnp.logaddexp(0, x @ w) - y * (x @ w), ml.priors.laplace(scale)
    )

    def liblinear(tol):
        options = {"solver": "liblinear", "l1_ratio": 1, "fit_intercept": False, "random_state": 0}
        return coefficients(LogisticRegression(C=scale, tol=tol, **options), X, y)

    def skglm(tol):
        from skglm import SparseLogisticRegression

        alpha = 1 / scale / len(y)
        return coefficients(SparseLogisticRegression(alpha, tol=tol, fit_intercept=False), X, y)

    def ours():
        return converged(ml.fit(model, np.zeros(X.shape[1]), (X, y))), 0

    loss = partial(logistic_loss, X, y, lambda w: np.abs(w).sum() / scale)
    return X, ours, {"liblinear": liblinear, "skglm": skglm}, loss


def naive_bayes():
    X, y = documents()

    def run(kind, _=None):
        return kind().fit(X, y).predict_log_proba(X)

    peers = {"MultinomialNB": partial(run, MultinomialNB)}
    return X, partial(run, ml.NaiveBayes), peers, lambda logs: -logs[y[:, None] == [0, 1]].sum()


def median_regression():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(100_000), rng.normal(size=(100_000, 19))])
    y = X.sum(axis=1) + rng.standard_t(3, len(X))
    model = ml.Model(lambda beta, x, y: jnp.abs(y - x @ beta))

    def highs(_):
        options = {"alpha": 0, "fit_intercept": False, "solver": "highs-ipm"}
        return QuantileRegressor(**options).fit(X, y).coef_

    def ours():
        return converged(ml.fit(model, np.zeros(20), (X, y)))

    peers = {"statsmodels": lambda tol: sm.QuantReg(y, X).fit(p_tol=tol).params, "HiGHS": highs}
    return X, ours, peers, lambda beta: np.abs(y - X @ beta).sum()


def converged(fit):
    assert fit.status == "converged", fit.message
    return fit.params


CASES = {
    "logistic, Normal prior": ridge,
    "logistic, Laplace prior of scale 1": partial(lasso, 1.0),
    "logistic, Laplace prior of scale 0.1": partial(lasso, 0.1),
    "Naive Bayes": naive_bayes,
    "median regression": median_regression,
}


def measure(name, peer):
    warnings.simplefilter("ignore")  # the peers' loosest tolerances
    X, ours, peers, loss = CASES[name]()
    peer = peer or next(iter(peers))
    began = time.perf_counter()
    least = loss(ours())
    first = time.perf_counter() - began
    tol = next(t for t in TOLERANCES if loss(peers[peer](t)) <= least * (1 + ACCURACY))
    results, warm, _ = race({"ours": ours, "theirs": partial(peers[peer], tol)}, 3)
    tracemalloc.start()
    ours()
    size = X.data.nbytes + (X.indices.nbytes + X.indptr.nbytes if scipy.sparse.issparse(X) else 0)
    return [
        name,
        f"{first:.2f} s, {warm['ours']:.2f} s",
        f"{peer} {warm['theirs']:.2f} s",
        f"{warm['theirs'] / first:.2f}×, {warm['theirs'] / warm['ours']:.2f}×",
        f"{tracemalloc.get_traced_memory()[1] / size:.1f}×",
        f"{loss(results['theirs']) / least - 1:.0e}",
    ]


if __name__ == "__main__":
    header = "case", "ours: first, warm", "peer", "speed-up", "extra memory", "peer's excess loss"
    in_fresh_processes(
        __doc__, CASES, measure, header, peer="another than the fastest, for one case"
    )
