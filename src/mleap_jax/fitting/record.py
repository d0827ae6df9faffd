"""All that a `Fit` knows beyond what it shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import migrations
from ..common import Floats, Indices, Mask, PyTree
from ..functions import Snapshot
from ..model import Model
from ..parameters import Layout
from .checksums import Checksum
from .covariance import Covariance
from .optima import Optima
from .problem import Fingerprint, Options
from .scheme import Scheme
from .subjects import Subject


class Outline(NamedTuple):
    """What a table needs to know of the model."""

    has_prior: bool
    nodes: int  # as asked for; 0 with no latent variables, and 1 if they were left to the fit

    @classmethod
    def of(cls, model: Model) -> "Outline":
        return cls(bool(model._priors), 0 if model.latent is None else model.latent.nodes or 1)


class Misfit(NamedTuple):
    """A gross failure of the information identity."""

    ratio: float  # of the scores' variance to the curvature
    stderr: Floats  # the sandwich's


class Solution(NamedTuple):
    """What inference needs to take a fit up again."""

    layout: Layout
    x: Floats
    theta: Floats
    init: Floats
    options: Options  # as given
    total_weight: float
    strength: float  # of the prior
    zeros: Mask  # the entries that a prior's kinks or an equality hold constant, most often at 0
    distance: float
    covariance: Covariance
    covariance_kind: str
    fingerprint: Fingerprint | None = None
    flat_leaves: tuple[str, ...] = ()  # the latent ones that have no density
    groups: PyTree = None
    headings: tuple[tuple[str, ...], ...] = ()  # of the frames in the data
    optima: Optima | None = None  # None if there was one start
    # From a file, in the place of the model and the data.
    outline: Outline | None = None
    checksums: Sequence[Checksum] | None = None
    on_kinks: Mask | None = None  # the entries that kinks in the likelihood set, if there are any
    validation_history: Floats | None = None
    scheme: Scheme = Scheme()
    snapshot: Snapshot | None = None  # the model's functions as the fit saw them
    # From a file too.
    subject: Subject | None = None
    misfit: Misfit | None = None
    multipliers: tuple[Floats, ...] = ()  # for each rule
    restrictions: int = 0  # the degrees of freedom that equalities cost
    edf: Floats | None = None  # of each latent leaf, in the order of `latent_leaves`

    def __reduce__(self) -> tuple[Any, ...]:
        from .storage import pickles  # which a plain fit does not need

        return migrations.solution, (migrations.VERSION, pickles.plain(self))

    @property
    def dimension(self) -> int:
        return self.layout.size - self.restrictions

    @property
    def predicted(self) -> Mask:
        """The latent entries that have a density. The others, as REML's are, count as estimates."""
        predicted = self.layout.latent.copy()
        for leaf in self.layout.leaves:
            predicted[leaf.entries] &= leaf.name not in self.flat_leaves
        return predicted

    @property
    def unexplained(self) -> Mask:
        """The entries that lack a standard error for some other reason than a kink."""
        missing = self.covariance.missing & ~self.zeros
        return missing if self.on_kinks is None else missing & ~self.on_kinks

    def wald_limits(
        self, entries: Indices | slice, stderr: Floats, level: float, constrained: bool
    ) -> Floats:
        """If `constrained`, they are symmetric in the log or logit for each entry's range."""
        theta = self.theta[entries]
        half = self.scheme.critical_value(level) * stderr * np.array([[-1], [1]])
        if not constrained:
            return theta + half
        least, most = self.layout.limits[:, entries]
        with np.errstate(all="ignore"):
            below = theta - least
            above = most - theta
            growth = np.expm1(half * (1 / below + 1 / above))  # of the odds, below / above
            moves = (
                half,
                below * growth,
                above / (1 + 1 / growth),
                1 / (1 / above + (1 / above + 1 / below) / growth),
            )
        kind = (np.isfinite(least) + 2 * np.isfinite(most)) * (stderr > 0)
        return np.where(kind, (theta + np.choose(kind, moves)).clip(least, most), theta + half)
