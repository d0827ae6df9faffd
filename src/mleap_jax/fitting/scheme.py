"""How a fit's rows were drawn, which decides what its weights, errors and limits mean."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, PyTree, critical_value

BY_ROW = "clusters", "strata", "population"


class Scheme(NamedTuple):
    """A label or a number for each row; for a model with parts, a dict of those."""

    sampling: bool | None = None  # each row is one draw; None if a stored fit does not say
    clusters: PyTree = None
    strata: PyTree = None
    population: PyTree = None
    degrees: float = math.inf  # of freedom in the covariance: units less strata
    kind: str = "HC0"  # of sandwich

    @property
    def is_survey(self) -> bool:
        return self.strata is not None or self.population is not None

    def critical_value(self, level: float) -> float:
        """The number of standard errors on each side that holds `level`."""
        if math.isinf(self.degrees):
            return critical_value(level)
        return float(-scipy.special.stdtrit(self.degrees, (1 - level) / 2))

    def joint_critical_value(self, level: float) -> float:
        """Its square for two parameters at once."""
        if math.isinf(self.degrees):
            return -2 * math.log1p(-level)
        return self.degrees * math.expm1(-2 * math.log1p(-level) / self.degrees)

    def two_sided(self, z: Floats) -> Floats:
        """The p-value of each ratio of an estimate to its standard error."""
        if math.isinf(self.degrees):
            return np.array([math.erfc(abs(each) / math.sqrt(2)) for each in z])
        return np.asarray(2 * scipy.special.stdtr(self.degrees, -np.abs(z)))

    def tail(self, statistic: float, df: float) -> float:
        """The p-value of what would be chi-squared if the covariance were known."""
        if math.isinf(self.degrees):
            return float(scipy.special.chdtrc(df, statistic))
        return float(scipy.special.fdtrc(df, self.degrees, statistic / df))


def is_sampling(sampling: bool | None, weights: Iterable[Floats | None]) -> bool:
    """As it is said outright; or else, unless all the weights could be frequencies."""
    if sampling not in (None, True, False):
        raise TypeError(f"`sampling` must be True, False or None, not {sampling!r}.")
    given = [each for each in weights if each is not None]
    is_signed = any(each.min(initial=0) < 0 for each in given)
    if sampling is None:
        return is_signed or any((each != np.rint(each)).any() for each in given)
    if is_signed and not sampling:
        raise ValueError(
            "`weights` that are frequencies must not be negative. Leave out `sampling=False`, "
            "and they are taken for sampling weights, as sWeights are."
        )
    return bool(sampling)
