"""A part with no rows to vary, such as a calibration. Its curvature stands for its variance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...common import Floats
from ...data import convert
from ...execution.kernels import Kernels
from ...objective.terms import DataTerm
from ...plan import Engine
from ...tracing.sparse import reading

_SLIGHT = 0.01  # of the whole curvature in some direction; less changes no error by 1%
_FARTHEST_PULL = 5  # standard deviations, from a measurement to the estimate
_LANDED = 0.25  # of its slope, left after a Newton step; an exponential keeps 1/e


class Measurement:
    """Along the columns of `root`, on the user's scale, in which the Hessian is the identity."""

    def __init__(self, term: DataTerm, theta: Floats, root: Floats) -> None:
        self._term = term
        self._theta = theta
        self._root = root
        self._kernels = Kernels()
        self._slope, curvature = self._at(np.zeros(root.shape[1]))
        self._spread, self._axes = np.linalg.eigh(curvature)

    @property
    def leverage(self) -> float:
        """Its greatest share of the information on any combination of the parameters."""
        return float(self._spread.max(initial=0))

    def variance(self) -> Floats:
        """That of its score. An expected count has none, so its curvature must not pass for one."""
        curved = self._spread > _SLIGHT
        spread = self._spread[curved]
        axes = self._axes[:, curved]

        def pull(slope: Floats) -> float:
            return float(np.linalg.norm(slope @ axes / np.sqrt(spread)))

        here = pull(self._slope)
        left = pull(self._at(-axes @ (self._slope @ axes / spread))[0])
        if here > _FARTHEST_PULL or not left <= max(_LANDED * here, _SLIGHT):
            raise ValueError(
                f"Part {self._term.section.part!r} has no rows to vary, so the sandwich needs it "
                "to be a measurement near the estimates, or an expected count that is linear in "
                "the parameters. Make the yield itself a parameter, and not its logarithm or a "
                "product, or use `ml.bootstrap(fit, simulate=…)`."
            )
        return self._axes * self._spread.clip(0) @ self._axes.T

    def _at(self, move: Floats) -> tuple[Floats, Floats]:
        table = self._term.rows.table
        dtype = self._term.rows.dtype
        row = [convert(column[0], dtype) for column in table.real_row]
        given = self._theta + self._root @ move, self._root, row, table.compressed
        slope, curvature = self._kernels.run(Engine.HOST, self._derivatives, (), *given)
        return slope.astype(float), curvature.astype(float)

    def _derivatives(
        self, theta: jax.Array, root: jax.Array, row: list[jax.Array], matrices: dict[str, Any]
    ) -> tuple[jax.Array, jax.Array]:
        likelihood = self._term.formula

        def along(move: jax.Array) -> jax.Array:
            moved = (theta + root @ move).astype(likelihood.dtype)
            leaves = likelihood.layout.shaped(moved)
            return reading(likelihood.nll, matrices)(*leaves, *row).sum()

        origin = jnp.zeros(root.shape[1])
        return jax.grad(along)(origin), jax.hessian(along)(origin)
