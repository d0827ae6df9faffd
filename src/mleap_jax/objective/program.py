"""A model, traced for one layout of parameters and one shape of row."""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

import jax
import numpy as np

from ..common import Floats, PyTree
from ..data import Table, working_dtype
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..model import Model
from ..names import Names, as_tuple
from ..parameters import Layout, flatten
from ..plan import Engine, engine_for
from ..tracing.cost import cost_of
from ..tracing.indexing import has_indexing
from ..tracing.missing import compared_inputs
from ..tracing.traced import trace
from .effects import Effects
from .formula import Context
from .likelihood import JointLikelihood, Likelihood, LinearLikelihood
from .linear import Linear
from .penalties import Prior, QuadraticPenalty

_PUSHED_AT_ONCE = 64  # directions; a few widths only, so that little is traced


class Program:
    """The formulas of a model's terms, and the map from free coordinates to its parameters."""

    def __init__(
        self, model: Model, layout: Layout, table: Table, dtype: np.dtype, team: Team
    ) -> None:
        self.layout, self.dtype, self.kernels = layout, dtype, Kernels()
        self.epsilon = float(np.finfo(dtype).eps)
        self.steps_taken: Counter[Hashable] = Counter()
        leaves = len(layout.shapes)

        def nll(*args: jax.Array) -> jax.Array:
            params = layout.structure.unflatten(args[:leaves])
            return model._terms(params, *table.structure.unflatten(args[leaves:]))

        def log_prior(*args: jax.Array) -> jax.Array:
            return model._log_prior(layout.structure.unflatten(args))

        avals = [jax.ShapeDtypeStruct(shape, dtype) for shape in layout.shapes] + [
            jax.ShapeDtypeStruct(shape, working_dtype(kind, dtype))
            for shape, kind in _row_signature(table, model.joint)
        ]
        traced = trace(nll, avals, dtype, "nll", table.text)
        parts = layout, traced, cost_of(traced.jaxpr, leaves), dtype, team, Linear(traced, layout)
        self.likelihood = (JointLikelihood if model.joint else Likelihood)(*parts)
        self.linear_likelihood = None
        if self.likelihood.linear.predictors and not model.joint:
            self.linear_likelihood = LinearLikelihood(*parts)
        self.has_indexing = has_indexing(traced.jaxpr)
        self.compared_columns = compared_inputs(traced.jaxpr, leaves)

        self.prior, self.prior_cost = None, None
        if model._priors:  # one evaluation in all, so there is nothing to gain from float32
            avals = [jax.ShapeDtypeStruct(shape, float) for shape in layout.shapes]
            self.prior = Prior(layout, trace(log_prior, avals, np.dtype(float), "log_prior"))
            self.prior_cost = cost_of(self.prior.log_prior.jaxpr, leaves)
        self.quadratic_penalty = QuadraticPenalty(layout)

    @cached_property
    def effects(self) -> Effects | None:
        priors = [] if self.prior is None else [self.prior.log_prior.jaxpr]
        return Effects.of(self.layout, [self.likelihood.nll.jaxpr, *priors])

    @classmethod
    def of(
        cls,
        model: Model,
        init: PyTree,
        table: Table,
        fixed: Names | None,
        dtype: np.dtype,
        team: Team,
    ) -> tuple["Program", Floats]:
        """The model's program for these shapes, traced only if it is new; and `init`, flat."""
        theta, structure, shapes = flatten(init)
        held = as_tuple(fixed, "fixed")

        def build() -> Program:
            layout = Layout(structure, shapes, model.constraints, held, model._latent_names)
            layout.unconstrain(theta)  # a bad start is the plainer error, so it comes first
            return cls(model, layout, table, dtype, team)

        row = table.structure, _row_signature(table, model.joint)
        key = structure, shapes, held, row, dtype, team.size, team.on_cpu
        return model._programs.get(key, build), theta

    def context_at(self, theta: Floats, x: Floats) -> Context:
        """For a fit that starts at `x`, which is `theta` on the user's scale."""
        context = Context(anchor=theta if self.layout.anchored else None)
        if self.prior is None or self.prior_cost is None:
            return context
        engine = engine_for(self.prior_cost, rows=0, directions=1)
        kinked = np.asarray(self.kernels.run(engine, self.prior.find_kinks, (), context, x))
        return context._replace(kinked=kinked if kinked.any() else None)

    def push(self, context: Context, x: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """The user's flat parameters at `x`, and the free `directions` on their scale."""
        if self._is_identity:
            return x, directions
        used, step = directions.shape[1], max(min(len(x), _PUSHED_AT_ONCE), 1)
        padded = np.zeros((len(x), step * max(-(-used // step), 1)))
        padded[:, :used] = directions
        theta, moved = self.kernels.run(Engine.HOST, self.pushed, (), context, x, padded)
        return np.array(theta), moved[:, :used]

    def pull(self, context: Context, x: Floats, gradient: Floats) -> Floats:
        """A gradient in the user's flat parameters, as a gradient in `x`."""
        return self.kernels.run(Engine.HOST, self._pulled, (), context, x, gradient)

    def pushed(
        self, context: Context, x: jax.Array, directions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`push`, under a trace."""

        def along(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(lambda x: self.layout.theta(x, context.anchor), (x,), (direction,))

        return jax.vmap(along, in_axes=1, out_axes=(None, 1))(directions)

    def _pulled(self, context: Context, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return jax.grad(lambda x: self.layout.theta(x, context.anchor) @ gradient)(x)

    @cached_property
    def _is_identity(self) -> bool:
        return not (self.layout.constrained.any() or self.layout.anchored)


def _row_signature(table: Table, joint: bool) -> tuple[tuple[tuple[int, ...], str], ...]:
    """The shape and the kind of number of each of `nll`'s arguments after the parameters."""
    return tuple(
        (column.shape[0 if joint else 1 :], column.dtype.kind.replace("u", "i"))
        for column in table.columns
    )
