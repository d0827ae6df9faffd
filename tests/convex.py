"""Losses, penalties and rules, each as a user writes it in JAX and as CVXPY takes it."""

from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mleap_jax as ml

SIZE = 12
GROUPS = np.repeat(np.arange(4), [2, 5, 1, 4])
MIXING = np.random.default_rng(1).normal(size=(4, SIZE))


class Pair(NamedTuple):
    ours: object
    theirs: object


def norms(b, groups):
    return sum(cp.norm(b[each]) for each in groups)


def variation_in_a_loop(b):
    return jax.lax.scan(lambda last, now: (now, abs(now - last)), b[0], b[1:])[1].sum()


BY_LABEL = [np.flatnonzero(k == GROUPS) for k in range(4)]
BY_ROW = list(np.arange(SIZE).reshape(4, 3))
OVERLAPPING = [np.arange(k, k + 6) for k in (0, 3, 6)]

PENALTIES = {
    "lasso": Pair(lambda b: abs(b).sum(), cp.norm1),
    "off centre": Pair(lambda b: abs(b - 0.1).sum(), lambda b: cp.norm1(b - 0.1)),
    "fused": Pair(lambda b: abs(jnp.diff(b)).sum(), cp.tv),
    "trend": Pair(lambda b: abs(jnp.diff(b, 2)).sum(), lambda b: cp.norm1(cp.diff(b, 2))),
    "analysis": Pair(lambda b: jnp.linalg.norm(MIXING @ b, 1), lambda b: cp.norm1(MIXING @ b)),
    "equal groups": Pair(
        lambda b: 2 * jnp.linalg.norm(b.reshape(4, 3), axis=1).sum(), lambda b: 2 * norms(b, BY_ROW)
    ),
    "segments": Pair(
        lambda b: jnp.sqrt(4 * jax.ops.segment_sum(b**2, GROUPS, 4)).sum(),
        lambda b: 2 * norms(b, BY_LABEL),
    ),
    "inner products": Pair(
        lambda b: 2 * sum((b[k == GROUPS] @ b[k == GROUPS]) ** 0.5 for k in range(4)),
        lambda b: 2 * norms(b, BY_LABEL),
    ),
    "indicators": Pair(
        lambda b: jnp.sqrt(4 * np.eye(4)[GROUPS].T @ b**2).sum(), lambda b: 2 * norms(b, BY_LABEL)
    ),
    "overlapping": Pair(
        lambda b: 2 * sum(jnp.linalg.norm(b[each]) for each in OVERLAPPING),
        lambda b: 2 * norms(b, OVERLAPPING),
    ),
    "hypot": Pair(
        lambda b: jnp.hypot(b[::2], b[1::2]).sum(), lambda b: norms(b, np.arange(12).reshape(6, 2))
    ),
    "largest": Pair(lambda b: 6 * abs(b).max(), lambda b: 6 * cp.norm_inf(b)),
    "largest by row": Pair(
        lambda b: 3 * jnp.linalg.norm(b.reshape(4, 3), np.inf, axis=1).sum(),
        lambda b: 3 * sum(cp.norm_inf(b[each]) for each in BY_ROW),
    ),
    "range": Pair(lambda b: 4 * (b.max() - b.min()), lambda b: 4 * (cp.max(b) - cp.min(b))),
    "pairs": Pair(
        lambda b: jnp.maximum(abs(b[1:]), abs(b[:-1])).sum(),
        lambda b: cp.sum(cp.maximum(cp.abs(b[1:]), cp.abs(b[:-1]))),
    ),
    "where": Pair(
        lambda b: jnp.where(b > 0.2, 2 * (b - 0.2), 0.2 - b).sum(),
        lambda b: cp.sum(cp.maximum(2 * (b - 0.2), 0.2 - b)),
    ),
    "cond": Pair(
        lambda b: jax.lax.cond(b[6] < b[7], lambda: b[7] - b[6], lambda: b[6] - b[7]) * 9,
        lambda b: 9 * cp.abs(b[6] - b[7]),
    ),
    "sign": Pair(lambda b: (b * jnp.sign(b)).sum(), cp.norm1),
    "dead zone": Pair(
        lambda b: jax.nn.relu(abs(b) - 0.1).sum(), lambda b: cp.sum(cp.pos(cp.abs(b) - 0.1))
    ),
    "nearly isotonic": Pair(
        lambda b: 3 * jnp.clip(-jnp.diff(b), 0).sum(), lambda b: 3 * cp.sum(cp.pos(-cp.diff(b)))
    ),
    "squared sum": Pair(lambda b: abs(b).sum() ** 2 / 9, lambda b: cp.norm1(b) ** 2 / 9),
    "loop": Pair(variation_in_a_loop, cp.tv),
}

EDGES = {
    "uniform": Pair(lambda b: stats.uniform.logpdf(b, -0.5, 1).sum(), lambda b: cp.abs(b) <= 0.5),
    "density": Pair(
        lambda b: jnp.log(stats.uniform.pdf(b, -0.5)).sum(), lambda b: cp.abs(b) <= 0.5
    ),
    "indicator": Pair(lambda b: jnp.log(b < 0.5).sum(), lambda b: b <= 0.5),
    "ball": Pair(lambda b: jnp.where(b @ b <= 4, 0, -jnp.inf), lambda b: cp.norm(b) <= 2),
    "all": Pair(
        lambda b: jnp.where((jnp.diff(b) >= 0).all(), 0, -jnp.inf), lambda b: cp.diff(b) >= 0
    ),
}

# Any of these can be met together.
RULES = {
    "sum": Pair(ml.equal(jnp.sum, 1), lambda b: cp.sum(b) == 1),
    "sum again": Pair(ml.equal(lambda b: 3 * b.mean(), 0.25), lambda b: cp.sum(b) == 1),
    "sides": Pair(ml.at_most(lambda b: MIXING @ b, 1), lambda b: MIXING @ b <= 1),
    "rising": Pair(ml.at_least(jnp.diff), lambda b: cp.diff(b) >= 0),
    "ball": Pair(ml.at_most(lambda b: b @ b, 4), lambda b: cp.norm(b) <= 2),
    "soft maximum": Pair(ml.at_most(jax.nn.logsumexp, 3), lambda b: cp.log_sum_exp(b) <= 3),
    "tie": Pair(ml.equal(lambda b: b[2] - b[9]), lambda b: b[2] == b[9]),
}

LOSSES = {
    "squares": Pair(lambda m, y: (y - m) ** 2 / 2, lambda m, y: cp.sum_squares(y - m) / 2),
    "absolute": Pair(lambda m, y: abs(y - m), lambda m, y: cp.norm1(y - m)),
    "logistic": Pair(
        lambda m, y: jnp.logaddexp(0, -jnp.sign(y) * m),
        lambda m, y: cp.sum(cp.logistic(cp.multiply(-np.sign(y), m))),
    ),
    "hinge": Pair(
        lambda m, y: jnp.maximum(0, 1 - jnp.sign(y) * m),
        lambda m, y: cp.sum(cp.pos(1 - cp.multiply(np.sign(y), m))),
    ),
    "huber": Pair(
        lambda m, y: jnp.where(abs(y - m) < 1, (y - m) ** 2, 2 * abs(y - m) - 1),
        lambda m, y: cp.sum(cp.huber(y - m)),
    ),
}


def regression(rows=100, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, SIZE))
    return X, X @ np.repeat([2.0, -1, 0, 0], 3) + rng.normal(size=rows)


def clarabel(objective, constraints=lambda b: [], shape=SIZE):
    """The least loss, the minimiser and the problem."""
    b = cp.Variable(shape)
    problem = cp.Problem(cp.Minimize(objective(b)), constraints(b))
    problem.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return problem.value, b.value, problem
