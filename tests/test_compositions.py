"""Random sums of losses, penalties, rules and limits, from degenerate starts."""

import cvxpy as cp
import numpy as np
import pytest
from convex import LOSSES, PENALTIES, RULES, SIZE, clarabel, regression
from likelihoods import quietly

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.objective.atoms import Atoms

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def some(table, count, rng):
    return [table[name] for name in rng.choice(list(table), count, replace=False)]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 48))]
)
def test_the_fit_is_feasible_and_as_low_as_clarabels(seed):
    check_a_composition(seed)


@pytest.mark.parametrize(
    "seed", [0, 26, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))]
)
def test_so_it_is_by_products_alone(seed, monkeypatch):
    monkeypatch.setattr(Atoms, "largest_dense", 0)
    with plan.forced(cheap_hessian=0):
        check_a_composition(seed)


def check_a_composition(seed):
    rng = np.random.default_rng(seed)
    X, y = regression(rng.choice([8, 40]), seed)
    if rng.random() < 0.3:  # with ties
        X, y = X.round(), y.round() + 0.5
    (loss,) = some(LOSSES, 1, rng)
    penalties = some(PENALTIES, rng.integers(1, 4), rng)
    rules = some(RULES, rng.choice([0, 0, 1, 3]), rng)
    strength = rng.choice([0.3, 2, 30])
    lowest = rng.choice([-np.inf, -np.inf, 0, -0.3])
    units = 10.0 ** (rng.integers(-4, 5, SIZE) * (rng.random() < 0.3))
    start = rng.choice([np.zeros(SIZE), np.ones(SIZE), np.full(SIZE, 0.1), rng.random(SIZE)])

    def in_units(rule):
        return getattr(ml, rule.relation)(lambda b: rule.fn(b * units), rule.value)

    model = ml.Model(
        lambda b, x, y: loss.ours(x @ b, y),
        lambda b: (
            -strength * sum(each.ours(b * units) for each in penalties) - b @ (b * units**2) / 200
        ),
        constraints=ml.interval(lowest / units, np.inf),
        subject_to=[in_units(rule.ours) for rule in rules],
    )
    fit = quietly(ml.fit, model, start / units, (X * units, y))
    least, _, problem = clarabel(
        lambda b: (
            loss.theirs(X @ b, y)
            + strength * sum(each.theirs(b) for each in penalties)
            + cp.sum_squares(b) / 200
        ),
        lambda b: [rule.theirs(b) for rule in rules] + [b >= max(lowest, -1e3)],
    )
    assert fit.converged, fit.message
    problem.variables()[0].value = fit.params * units
    assert max(np.max(each.violation()) for each in problem.constraints) < 1e-10
    assert problem.objective.value == pytest.approx(fit.loss, rel=1e-11)
    assert fit.loss <= least + 1e-7 * (1 + least)
