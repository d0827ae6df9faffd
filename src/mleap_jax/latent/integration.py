"""How the latent variables are integrated out, as a value that a fit keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..common import Floats
from .variables import Theta


class Integration(NamedTuple):
    nodes: int = 1  # in each dimension: 1 is Laplace's approximation, and 0 as many as it takes
    is_stretched: bool = False
    # What a fit found when it checked that rule.
    offset: float = 0.0  # from its value to that of a finer one, which is added to the loss
    error: float | None = None  # in standard errors; None if it was not measured
    is_gaussian: bool = False
    is_linked: bool = False
    # A slope that sampling has found the rule to lack at some θ, both by moving entry. It is added
    # to the loss, and fades out before that can change by more than the `limit`.
    tilt: Sequence[float] = ()
    centre: Sequence[float] = ()
    limit: float = 1.0

    def added(self, theta: Theta) -> tuple[float, Floats | float]:
        """What the loss has beyond the rule's value, and the gradient of that."""
        if not self.tilt:
            return self.offset, 0.0
        share = float(np.tanh((theta.flat - self.centre) @ self.tilt / self.limit))
        return self.offset + self.limit * share, np.multiply(self.tilt, 1 - share**2)

    @property
    def method(self) -> str:
        rule = f"{self.nodes} nodes" if self.nodes else "subdivided panels"
        if self.nodes != 1 and not self.is_linked:
            return f"adaptive quadrature with {rule}"
        corrections = [f"by quadrature with {rule} in each variable"] * (self.nodes != 1)
        corrections += ["by sampling"] * bool(self.tilt)
        corrected = f", corrected {' and '.join(corrections)}" if corrections else ""
        return f"Laplace's approximation{corrected}"

    @property
    def accuracy(self) -> str:
        if self.is_gaussian:
            return "The model is Gaussian in them, so that is exact."
        if self.error is None:
            return "Its error was not measured."
        peer = "Sampling them" if self.is_linked else "A finer rule"
        return f"{peer} moves the estimates by about {self.error:.2f} standard errors."
