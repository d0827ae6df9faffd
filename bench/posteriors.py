"""Effective draws a second beside NumPyro's NUTS, and what BlackJAX's sampler takes to start.

Every run is a fresh process. Its clock starts once JAX is imported, and covers importing the
library, any fit, compiling, the warm-up and 4,000 draws. The effective size is the least of any
parameter's.
"""

import json
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import machine, table
from jax.scipy import stats

DRAWS, WARM_UP, CHAINS, RUNS = 4000, 500, 16, 3


def logistic():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(2000), rng.normal(size=(2000, 11))])
    return X, 1.0 * (X @ rng.normal(0, 0.5, 12) + rng.logistic(size=2000) > 0)


def counts(groups=100, size=10):
    rng = np.random.default_rng(0)
    group = np.arange(groups * size) // size
    x = rng.normal(size=len(group))
    return group, x, rng.poisson(np.exp(0.3 + 0.5 * x + rng.normal(0, 0.5, groups)[group]))


def schools():
    return np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def logistic_nll(beta, x, y):
    return jax.nn.softplus(x @ beta) - y * (x @ beta)


def ours(case):
    import mleap_jax as ml

    def hierarchical(nll, log_prior):
        latent = ml.Latent("u", lambda p: stats.norm.logpdf(p["u"], p["mu"], p["tau"]).sum())
        return ml.Model(nll, log_prior, latent=latent, constraints={"tau": ml.positive})

    def hyperprior(p):
        return stats.norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)

    def poisson(p, group, x, y):
        return -stats.poisson.logpmf(y, jnp.exp(p["u"][group] + p["b"] * x))

    if case is logistic:
        problem = ml.Model(logistic_nll, ml.priors.normal(2.5)), np.zeros(12), case()
    elif case is counts:
        model = hierarchical(poisson, [hyperprior, ml.priors.normal(5.0, on="b")])
        problem = model, {"mu": 0, "b": 0, "tau": 1, "u": np.zeros(100)}, case()
    else:
        model = hierarchical(lambda p, k, y, s: -stats.norm.logpdf(y, p["u"][k], s), hyperprior)
        problem = model, {"mu": 0, "tau": 1, "u": np.zeros(8)}, (np.arange(8), *case())

    def run():
        found = ml.posterior(ml.fit(*problem), DRAWS)
        assert found.converged
        return lambda: min(np.min(each) for each in jax.tree.leaves(found.ess))

    return run


def nuts(case):
    """In float32, with whichever of the centred and non-centred forms suits the case."""
    import numpyro.distributions as dist
    from numpyro import sample
    from numpyro.infer import MCMC, NUTS

    def model(*data):
        if case is logistic:
            beta = sample("beta", dist.Normal(0, 2.5).expand([12]))
            return sample("y", dist.Bernoulli(logits=data[0] @ beta), obs=data[1])
        mu = sample("mu", dist.Normal(0, 5))
        tau = sample("tau", dist.HalfCauchy(5))
        if case is schools:
            z = sample("z", dist.Normal().expand([8]))
            return sample("y", dist.Normal(mu + tau * z, data[1]), obs=data[0])
        u = sample("u", dist.Normal(mu, tau).expand([100]))
        rate = jnp.exp(u[data[0]] + sample("b", dist.Normal(0, 5)) * data[1])
        return sample("y", dist.Poisson(rate), obs=data[2])

    sampler = MCMC(NUTS(model), num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)

    def run():
        sampler.run(jax.random.key(0), *case())
        draws = jax.device_get(sampler.get_samples())

        def effective_size():
            from arviz_stats.base import array_stats

            return min(np.min(array_stats.ess(each[None], 0, 1)) for each in draws.values())

        return effective_size

    return run


def blackjax_step(case):
    """One transition of its plain HMC on many chains, with no fit and no adaptation."""
    import blackjax

    X, y = case()
    sampler = blackjax.hmc(
        lambda b: stats.norm.logpdf(b, 0, 2.5).sum() - logistic_nll(b, X, y).sum(),
        step_size=0.02,
        inverse_mass_matrix=np.eye(12),
        num_integration_steps=4,
    )
    step = jax.jit(jax.vmap(lambda key, b: sampler.step(key, sampler.init(b))[0]))

    def run():
        jax.block_until_ready(
            step(jax.random.split(jax.random.key(0), CHAINS), np.zeros((CHAINS, 12)))
        )
        return lambda: 0

    return run


def timed(sampler, case):
    began = time.perf_counter()
    run = sampler(case)
    size = run()
    first = time.perf_counter() - began
    began = time.perf_counter()
    run()
    return first, time.perf_counter() - began, float(size())


def afresh(*pairs):
    """Medians, from runs in turn."""
    commands = [[sys.executable, __file__, *(each.__name__ for each in pair)] for pair in pairs]
    runs = [[json.loads(subprocess.check_output(each)) for each in commands] for _ in range(RUNS)]
    return np.median(runs, axis=0)


def row(name, case):
    (first, warm, size), (their_first, their_warm, theirs) = afresh((ours, case), (nuts, case))
    cold, later = size / theirs * np.array([their_first / first, their_warm / warm])
    own = f"{size:,.0f} in {first:.1f} s; {warm:.1f} s warm"
    peer = f"{theirs:,.0f} in {their_first:.1f} s; {their_warm:.1f} s warm"
    return name, own, peer, f"{cold:.1f}", f"{later:.1f}"


def main():
    if sys.argv[1:]:
        print(json.dumps(timed(*(globals()[name] for name in sys.argv[1:]))))
        return
    cases = {
        "logistic, 2,000 × 12": logistic,
        "Poisson, 100 groups": counts,
        "eight schools": schools,
    }
    print(machine(), end="\n\n")
    header = "case", "our effective draws", "NumPyro's", "first call", "warm"
    table(header, (row(*each) for each in cases.items()))
    print(f"\nBlackJAX's first transition: {afresh((blackjax_step, logistic))[0, 0]:.1f} s")


if __name__ == "__main__":
    main()
