"""Predictions, choice sets and profiles, beside statsmodels and iminuit.

Every case runs in a fresh process, so its first call includes all tracing and compilation.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from harness import PeakMemory, in_fresh_processes, race
from iminuit import Minuit
from statsmodels.discrete.conditional_models import ConditionalLogit

import mleap_jax as ml


def predictions(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 50))
    y = (X[:5000] @ np.linspace(-0.2, 0.2, 50) + rng.logistic(size=5000) > 0) * 1.0
    model = ml.Model(lambda beta, x, y: jnp.logaddexp(0, x @ beta) - y * (x @ beta))
    fit = ml.fit(model, np.zeros(50), (X[:5000], y))
    peer = sm.Logit(y, X[:5000]).fit(disp=False, tol=1e-12)

    def ours():
        found = ml.predict(fit, lambda beta, x: x @ beta, X)
        return found.stderr, found.upper

    def theirs():
        found = peer.get_prediction(X, which="linear")
        return found.se, found.conf_int()[:, 1]

    return ours, theirs, 5


def choice_sets(sizes):
    rng = np.random.default_rng(1)
    sets = np.repeat(np.arange(len(sizes)), sizes)
    X = rng.normal(size=(len(sets), 5))
    utility = X @ np.linspace(-1, 1, 5) + rng.gumbel(size=len(sets))
    chosen = (utility == np.maximum.reduceat(utility, np.cumsum(sizes) - sizes)[sets]) * 1
    model = ml.Model(lambda beta, x, chosen: -jax.nn.log_softmax(x @ beta) @ chosen)

    def ours():
        fit = ml.fit(model, np.zeros(5), (X, chosen), groups=sets)
        return fit.params, fit.stderr

    def theirs():
        fit = ConditionalLogit(chosen, X, groups=sets).fit(disp=False)
        return fit.params, fit.bse

    return ours, theirs, 0  # the peer may take minutes, and has nothing to warm


def peak(events):
    """Our fit of a peak on a falling background, extended, and a maker of iminuit's at its end."""
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(3, 0.3, events // 5), rng.exponential(4, events - events // 5))
    start = {"s": events / 4, "b": 0.7 * events, "mass": 3.1, "width": 0.4, "slope": 3.0}

    def density(xp, x, s, b, mass, width, slope):
        peak = xp.exp(-(((x - mass) / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))
        return s * peak + b * xp.exp(-x / slope) / slope

    def nll(s, b, mass, width, slope):
        return s + b - np.log(density(np, x, s, b, mass, width, slope)).sum()

    parts = {
        "events": lambda p, x: -jnp.log(density(jnp, x, **p)),
        "total": lambda p: p["s"] + p["b"],
    }
    fit = ml.fit(ml.Model(parts, constraints=ml.positive), start, {"events": x, "total": None})

    def at_the_optimum():
        minuit = Minuit(nll, **fit.params)
        minuit.errordef, minuit.strategy, minuit.limits = Minuit.LIKELIHOOD, 0, (1e-9, None)
        minuit.errors = [fit.stderr[name] for name in minuit.parameters]
        return minuit

    return fit, at_the_optimum


def limits(events):
    fit, at_the_optimum = peak(events)

    def theirs():
        found = at_the_optimum().migrad().minos(cl=0.95).merrors.values()
        return [[each.min + getattr(each, side) for each in found] for side in ("lower", "upper")]

    return lambda: [list(side.values()) for side in ml.profile_interval(fit)], theirs, 5


def profile(events):
    fit, at_the_optimum = peak(events)
    grids = {k: fit.params[k] + fit.stderr[k] * np.linspace(-3, 3, 20) for k in ("s", "mass")}

    def theirs():
        """Each point starts from the last, with the quickest strategy and no `hesse`."""
        minuit, rise = at_the_optimum(), np.empty((20, 20))
        for i, j in np.ndindex(rise.shape):
            minuit.fixto("s", grids["s"][i]).fixto("mass", grids["mass"][j])
            rise[i, j] = minuit.migrad().fval - fit.loss
        return rise

    return lambda: ml.profile(fit, grids), theirs, 5


CASES = {
    "predict, 1,000,000 × 50": (predictions, 1_000_000),
    "20 × 20 profile, 200 events": (profile, 200),
    "20 × 20 profile, 1,000 events": (profile, 1000),
    "20 × 20 profile, 10,000 events": (profile, 10_000),
    "profile limits, 1,000 events": (limits, 1000),
    "profile limits, 100,000 events": (limits, 100_000),
    "100,000 choice sets of 2 to 20": (
        choice_sets,
        np.random.default_rng(0).integers(2, 21, 100_000),
    ),
    "280 choice sets of 2 to 281": (choice_sets, np.arange(2, 282)),
}


def measure(name):
    case, size = CASES[name]
    ours, theirs, turns = case(size)
    memory = {}

    def watched(side, run):
        def call():
            if side in memory:
                return run()
            with PeakMemory() as memory[side]:
                return run()

        return call

    rivals = {"ours": watched("ours", ours), "theirs": watched("theirs", theirs)}
    if turns:
        results, warm, first = race(rivals, turns)
    else:
        results, warm, first = race({"ours": rivals["ours"]}, 3)
        began = time.perf_counter()
        results["theirs"] = rivals["theirs"]()
        first["theirs"] = warm["theirs"] = time.perf_counter() - began
    return [
        name,
        f"{first['ours']:.2f} s, {warm['ours']:.2f} s",
        f"{warm['theirs']:.2f} s",
        f"{first['theirs'] / first['ours']:.3g}×, {warm['theirs'] / warm['ours']:.3g}×",
        f"{memory['ours'].extra:.0f}, {memory['theirs'].extra:.0f}",
        f"{np.abs(np.subtract(results['ours'], results['theirs'])).max():.0e}",
    ]


if __name__ == "__main__":
    header = "case", "ours: first, warm", "peer", "speed-up", "extra MiB: ours, peer", "difference"
    in_fresh_processes(__doc__, CASES, measure, header)
