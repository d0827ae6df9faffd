"""A model with latent variables, traced: its density, and how its rows read them."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from ..caches import Budget, Cache
from ..common import Array, TooLargeError, listing
from ..execution.blocks import Block
from ..execution.processes import Team
from ..functions import Functions
from ..model import Model
from ..objective.program import Program
from ..parameters import Layout
from ..plan import DENSE_LIMIT
from ..tracing.jaxprs import transformed, used_inputs
from ..tracing.traced import Traced
from .equalities import Equalities
from .sites import Sites
from .variables import Variables

_LENGTHS = 8  # of data, for which a likelihood that is not read by row stays traced
_MOST_SLOPES = 2**27  # of the modes in θ, which is 1 GiB, and a few copies are held


class LatentProgram(Program):
    """What it inherits evaluates the rows with u held at its start."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        functions: Functions,
        joint: Sequence[bool],
        dtype: np.dtype,
        team: Team,
    ) -> None:
        density = functions.named("log_density")
        nlls = functions.nlls
        assert model.latent is not None and density is not None
        _check_options(layout, team)
        super().__init__(model, layout, functions, joint, dtype, team)
        self.variables = Variables(layout)
        self.nodes = model.latent.nodes
        self._avals = [jax.ShapeDtypeStruct(shape, float) for shape in layout.shapes]
        self.density = density
        self.flat = tuple(
            name for name in layout.latent_leaves if not self._uses(self.density, name)
        )
        names = [layout.leaves[k].name for k in self.variables.latent]
        self.is_flat = np.isin(names, self.flat)[self.variables.kinds]  # by entry of u
        self.in_density = np.zeros(len(layout.fixed), bool)  # by entry
        for k in used_inputs(self.density.jaxpr):
            self.in_density[layout.leaves[k].entries] = True
        prior = self.prior and self.prior.log_prior
        used = [name for name in layout.latent_leaves if prior and self._uses(prior, name)]
        if used:
            raise ValueError(
                f"`log_prior` uses {listing(used)}, which is latent. Its density belongs in "
                "`ml.Latent`'s `log_density`, and `log_prior` is for the other parameters."
            )
        rules = [(*pair, rule.is_equality) for pair, rule in zip(functions.rules, model._rules)]
        self.equalities = Equalities.of(list(compress(rules, self.on_latent)), self.variables)
        # By section. One that reads no latent variable stays outside the integral.
        self.inside = [any(self._uses(nll, name) for name in layout.latent_leaves) for nll in nlls]
        self.sites = {
            nll: None if is_joint else Sites.of(nll, self.variables)
            for nll, is_joint in zip(nlls, joint)
        }
        self._over_rows: Cache[Traced] = Cache(Budget(_LENGTHS * len(nlls)))

    def _uses(self, traced: Traced, name: str) -> bool:
        return self.layout.catalogue.leaves.index(name) in used_inputs(traced.jaxpr)

    def over_rows(self, nll: Traced, block: Block) -> Traced:
        """Each row's weighted `nll`, from the parameters, the columns and the weights."""
        leaves = len(self._avals)
        data = [*block.columns, np.asarray(block.weights)]

        def terms(*args: Array) -> jax.Array:
            *columns, weights = args[leaves:]
            each = jax.vmap(partial(nll, *args[:leaves]))(*columns)
            return jnp.where(weights != 0, weights * each, 0)

        avals = self._avals + [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in data]

        def build() -> Traced:
            closed = transformed(jax.make_jaxpr(terms)(*avals))
            return Traced(closed.jaxpr, closed.consts, leaves)

        return self._over_rows.get((nll, block.rows), build)


def _check_options(layout: Layout, team: Team) -> None:
    if team.distributed:
        raise ValueError(
            "Latent variables tie rows together, so they cannot be split over processes."
        )
    latent = int(layout.latent.sum())
    if layout.size > (most := min(DENSE_LIMIT, _MOST_SLOPES // latent)):
        raise TooLargeError(
            f"Beside {latent:,} latent variables at most {most:,} parameters can be estimated, not "
            f"{layout.size:,}. Name the long leaf in `ml.Latent` too, with a density or a flat one."
        )
