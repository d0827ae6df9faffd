"""What is lost without each of Newton's step rules, its nudges and its restarts.

The problems are sums of squares from Moré, Garbow and Hillstrom (1981), curves and likelihoods with
several basins, and NIST's where `nist.py` finds them. Each is fitted from its usual start and from
perturbed ones. A run counts if it converges to the least loss that any variant has found.
"""

import argparse
import json
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import jax.numpy as jnp
import numpy as np
from harness import machine, table
from jax.scipy import stats
from jax.scipy.special import logsumexp

import mleap_jax as ml
from mleap_jax.fitting import retries
from mleap_jax.solvers import newton

NIST = Path(__file__).parents[2] / "shared/reference/nist"
SAME_LOSS = 1e-6  # relative
EXACT_FIT = 1e-18


def squares(residual, start, count):
    """`residual(b, i)` is that of term i, from 1 to `count`."""
    model = ml.Model(lambda b, i: residual(b, i) ** 2 / 2)
    return model, start, np.arange(1.0, count + 1)


def biggs(b, i):
    t = i / 10
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)
    return b[2] * jnp.exp(-t * b[0]) - b[3] * jnp.exp(-t * b[1]) + b[5] * jnp.exp(-t * b[4]) - y


def box(b, i):
    t = i / 10
    return jnp.exp(-t * b[0]) - jnp.exp(-t * b[1]) - b[2] * (jnp.exp(-t) - jnp.exp(-10 * t))


def brown_dennis(b, i):
    t = i / 5
    return (b[0] + t * b[1] - jnp.exp(t)) ** 2 + (b[2] + b[3] * jnp.sin(t) - jnp.cos(t)) ** 2


def beale(b, i):
    powers = jnp.where(i == 1, b[1], jnp.where(i == 2, b[1] ** 2, b[1] ** 3))
    return 3 * (1 - 0.5**i) - b[0] * (1 - powers)


def jennrich_sampson(b, i):
    return 2 + 2 * i - jnp.exp(i * b[0]) - jnp.exp(i * b[1])


def gulf(b, i):
    t = i / 100
    y = 25 + (-50 * jnp.log(t)) ** (2 / 3)
    return jnp.exp(-(((y - b[1]) ** 2) ** (b[2] / 2)) / b[0]) - t


def freudenstein_roth(b, i):
    first = -13 + b[0] + ((5 - b[1]) * b[1] - 2) * b[1]
    second = -29 + b[0] + ((b[1] + 1) * b[1] - 14) * b[1]
    return jnp.where(i == 1, first, second)


def curve(function, truth, start, x, noise):
    y = np.asarray(function(np.array(truth), x))
    y = y + noise * np.random.default_rng(0).normal(size=len(x))
    return ml.Model(lambda b, x, y: ((y - function(b, x)) / noise) ** 2 / 2), start, (x, y)


def dose_response(b, x):
    return b[0] + (b[1] - b[0]) / (1 + jnp.exp(b[2] * (jnp.log(x) - b[3])))


def two_decays(b, x):
    return b[0] * jnp.exp(-b[1] * x) + b[2] * jnp.exp(-b[3] * x)


def gompertz(b, x):
    return b[0] * jnp.exp(-b[1] * jnp.exp(-b[2] * x))


def peak(b, x):
    return b[0] + b[1] / (1 + ((x - b[2]) / b[3]) ** 2)


def two_peaks(b, x):
    return b[0] * jnp.exp(-(((x - b[1]) / b[2]) ** 2)) + b[3] * jnp.exp(-(((x - b[4]) / b[5]) ** 2))


def damped_wave(b, x):
    return b[0] * jnp.exp(-b[1] * x) * jnp.cos(b[2] * x + b[3])


def absorption(b, x):
    return b[0] * b[1] * (jnp.exp(-b[2] * x) - jnp.exp(-b[1] * x)) / (b[1] - b[2])


def rational(b, x):
    return (b[0] + b[1] * x) / (1 + b[2] * x + b[3] * x**2)


def mixture(means, start):
    """Of Normals with unit variance and equal shares."""
    rng = np.random.default_rng(0)
    y = rng.choice(means, 300) + rng.normal(size=300)
    return ml.Model(lambda b, y: -logsumexp(stats.norm.logpdf(y, b))), start, y


def factor_analysis():
    """A rank of one, from the start at which the gradient vanishes by symmetry."""
    rng = np.random.default_rng(0)
    y = np.outer(rng.normal(size=100), [2, -1, 1.5]) + rng.normal(size=(100, 3))

    def nll(b, y):
        return (y @ y - (y @ b) ** 2 / (1 + b @ b) + jnp.log1p(b @ b)) / 2

    return ml.Model(nll), [0, 0, 0], y


def problems():
    x = np.linspace(0.2, 12, 60)
    return {
        "Biggs": squares(biggs, [1, 2, 1, 1, 1, 1], 13),
        "Box": squares(box, [0, 10, 20], 10),
        "Brown and Dennis": squares(brown_dennis, [25, 5, -5, -1], 20),
        "Beale": squares(beale, [1, 1], 3),
        "Jennrich and Sampson": squares(jennrich_sampson, [0.3, 0.4], 10),
        "Gulf": squares(gulf, [5, 2.5, 0.15], 30),
        "Freudenstein and Roth": squares(freudenstein_roth, [0.5, -2], 2),
        "two peaks": curve(two_peaks, [10, 4, 1, 6, 7, 1.5], [1, 3, 2, 1, 9, 2], x, 0.2),
        "a damped wave": curve(damped_wave, [5, 0.2, 1.5, 0.5], [1, 1, 1, 1], x, 0.1),
        "absorption": curve(absorption, [20, 1.5, 0.1], [1, 2, 1], x, 0.2),
        "a ratio": curve(rational, [2, 8, -0.3, 0.1], [1, 1, 1, 1], x, 0.3),
        "dose and response": curve(dose_response, [5, 100, 2, 1], [1, 1, 1, 1], x, 2),
        "two decays": curve(two_decays, [10, 2, 3, 0.2], [1, 1, 1, 1], x, 0.05),
        "Gompertz": curve(gompertz, [200, 6, 0.5], [1, 1, 1], x, 2),
        "a peak": curve(peak, [3, 20, 7, 0.6], [1, 1, 5, 1], x, 0.5),
        "two Normals": mixture([-2, 2], [0, 0]),
        "four Normals": mixture([-6, -2, 2, 6], [0, 0, 0, 0]),
        "a factor": factor_analysis(),
    }


def from_nist():
    names = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    for path in sorted(NIST.glob("*.json")):
        case = json.loads(path.read_text())
        if case["kind"] == "nonlinear":
            nll = eval(f"lambda b, x, y: (y - ({case['model']})) ** 2 / 2", names)
            y = np.log(case["y"]) if case["response"] == "log(y)" else np.array(case["y"])
            yield path.stem, (ml.Model(nll), case["starts"][0], (np.array(case["x"], float).T, y))


def variants():
    rules = newton.STEP_RULES
    yield "everything", nullcontext()
    for k in range(1, len(rules)):
        yield (
            f"without rule {k + 1}",
            patch.object(newton, "STEP_RULES", rules[:k] + rules[k + 1 :]),
        )
    yield "the first rule alone", patch.object(newton, "STEP_RULES", rules[:1])
    yield "without nudges", patch.object(retries, "_NUDGES", ())
    yield "without restarts", patch.object(retries, "_RESTARTS", 0)


def successes(model, usual, data, starts):
    """Those of each variant."""
    factors = np.exp(np.random.default_rng(0).normal(size=(starts, len(usual))) / 2)
    factors[0] = 1
    losses = {}
    for name, changed in variants():
        with changed:
            fits = [ml.fit(model, start, data) for start in np.unique(factors * usual, axis=0)]
        losses[name] = [fit.loss for fit in fits if fit.converged]
    least = min(min(each, default=np.inf) for each in losses.values())
    enough = least + SAME_LOSS * abs(least) + EXACT_FIT
    return {name: sum(loss < enough for loss in each) for name, each in losses.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the problems' names")
    parser.add_argument("--starts", type=int, default=8)
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    others = problems()
    found = {name: Counter() for name, _ in variants()}
    for problem, given in [*others.items(), *from_nist()]:
        if chosen.only not in problem:
            continue
        for name, count in successes(*given, chosen.starts).items():
            found[name][problem] = count
    rows = []
    for name, counts in found.items():
        beyond_nist = sum(counts[problem] for problem in others)
        losing = ", ".join(found["everything"] - counts)
        rows.append([name, counts.total() - beyond_nist, beyond_nist, losing])
    print(machine(), end="\n\n")
    table(["variant", "NIST's", "the others", "problems that lose some"], rows)


if __name__ == "__main__":
    main()
