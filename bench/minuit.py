"""The small problems as a user of iminuit would fit them: `migrad` and `hesse`, on NumPy."""

import numpy as np
import problems
from iminuit import Minuit


def minuit_fit(nll, start, limits):
    minuit = Minuit(nll, **start)
    minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, limits
    minuit.migrad().hesse()
    return np.array(minuit.values)


def minuit_weibull(time, event):
    def nll(scale, shape):
        z = shape * (np.log(time) - np.log(scale))
        return np.sum(np.exp(z) - event * (np.log(shape) - np.log(time) + z))

    return minuit_fit(nll, problems.SMALL_START, (1e-9, None))


def minuit_normal(y):
    def nll(mu, sigma):
        return np.sum(((y - mu) / sigma) ** 2) / 2 + len(y) * np.log(sigma)

    return minuit_fit(nll, problems.NORMAL_START, [None, (1e-9, None)])
