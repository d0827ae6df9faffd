"""The total of a density from its draws, by Meng and Wong's (1996) bridge sampling."""

import numpy as np
import scipy

from ...common import Floats

_ROUNDS = 100  # of their iteration, which usually settles in ten
_SETTLED = 1e-6


def bridged(at_draws: Floats, at_proposals: Floats) -> tuple[float, float]:
    """The log of the total and its standard error, from the log-ratios of density to proposal.

    The error is Frühwirth-Schnatter's (2004), which takes the draws for independent.
    """
    log_total = float(np.median(at_draws))
    for _ in range(_ROUNDS):
        above = scipy.special.expit(at_proposals - log_total)
        below = scipy.special.expit(log_total - at_draws)
        change = np.log(above.mean() / below.mean())
        log_total += change
        if not abs(change) > _SETTLED:
            break
    variance = sum(each.var() / each.mean() ** 2 / each.size for each in (above, below))
    return float(log_total), float(np.sqrt(variance))
