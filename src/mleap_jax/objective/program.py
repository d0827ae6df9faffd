"""A model, traced for one layout of parameters and one shape of row in each section."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ..common import Floats, PyTree, T, refuse_traced
from ..data import working_dtype
from ..datasets import Dataset, Section, named
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..labels import checking_lengths, labels_in, with_columns
from ..model import Model
from ..names import Catalogue, Labels, Names, as_tuple, labelled
from ..parameters import Form, Layout, flatten, joined
from ..plan import Engine, engine_for
from ..tracing.cost import cost_of
from ..tracing.sparse import with_sparse_rows
from ..tracing.traced import Traced, trace
from .effects import Effects
from .formula import Context
from .likelihood import JointLikelihood, Likelihood, LinearLikelihood
from .linear import Linear
from .penalties import Pinning, Prior, QuadraticPenalty

_PUSHED_AT_ONCE = 64  # directions; a few widths only, so that little is traced


class Program:
    """The formulas of a model's terms, and the map from free coordinates to its parameters."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        nlls: Sequence[tuple[Traced, bool]],
        dtype: np.dtype,
        team: Team,
    ) -> None:
        """`nlls` has each section's traced `nll`, and whether it is joint."""
        self.layout, self.dtype, self.kernels = layout, dtype, Kernels()
        self.epsilon = float(np.finfo(dtype).eps)
        self.steps_taken: Counter[Hashable] = Counter()
        self._derived: dict[Hashable, Any] = {}
        self._team = team
        self._take(nlls)

        self.prior, self.prior_cost = None, None
        if model._priors:
            self.prior = Prior(layout, self._of_params(model._log_prior, "log_prior"))
            self.prior_cost = cost_of(self.prior.log_prior.jaxpr, len(layout.shapes))
        self.quadratic_penalty, self.pinning = QuadraticPenalty(layout), Pinning(layout)

    def _take(self, nlls: Sequence[tuple[Traced, bool]]) -> None:
        self.likelihoods: list[Likelihood] = []
        self.linear_likelihoods: list[LinearLikelihood | None] = []
        for nll, joint in nlls:
            layout, cost = self.layout, cost_of(nll.jaxpr, len(self.layout.shapes))
            given = layout, nll, cost, self.dtype, self._team, Linear(nll, layout)
            self.likelihoods.append((JointLikelihood if joint else Likelihood)(*given))
            is_linear = given[-1].predictors and not joint
            self.linear_likelihoods.append(LinearLikelihood(*given) if is_linear else None)

    def with_nlls(self, nlls: Sequence[tuple[Traced, bool]]) -> "Program":
        """For other likelihoods of the same parameters, whose Hessian is to be held whole."""
        other = copy(self)
        other._take(nlls)
        other.effects, other._derived = None, {}
        return other

    def keyed(self, model: Model, sections: Sequence[Section]) -> tuple[Likelihood, ...]:
        """The likelihoods as SGD's steps see them, with a random key as each row's last column."""

        def build() -> tuple[Likelihood, ...]:
            traced = partial(_traced, model, self.layout.form, self.dtype, keyed=True)
            return tuple(self.with_nlls([(traced(s), s.joint) for s in sections]).likelihoods)

        return self.derived("keyed", build)

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """What is built from this program once, and lives as long."""
        if key not in self._derived:
            self._derived[key] = build()
        return self._derived[key]

    def _of_params(self, function: Callable[[PyTree], jax.Array], name: str) -> Traced:
        """It is evaluated once in all, so there is nothing to gain from float32."""
        layout = self.layout
        avals = [jax.ShapeDtypeStruct(shape, float) for shape in layout.shapes]
        with labelled(layout.axes):
            flat = partial(trace, lambda *args: function(layout.form.unflatten(args)))
            return _concrete(flat(avals, np.dtype(float), name), name)

    @cached_property
    def effects(self) -> Effects | None:
        jaxprs = [(each.nll.dense or each.nll).jaxpr for each in self.likelihoods]
        leaves = len(self.layout.leaves)
        others = [jaxpr for jaxpr in jaxprs if len(jaxpr.invars) == leaves]
        others += [] if self.prior is None else [self.prior.log_prior.jaxpr]
        return Effects.of(self.layout, [j for j in jaxprs if len(j.invars) > leaves], others)

    @classmethod
    def of(
        cls,
        model: Model,
        init: PyTree,
        dataset: Dataset,
        fixed: Names | None,
        dtype: np.dtype,
        team: Team,
        axes: Labels = (),
    ) -> tuple["Program", Floats]:
        """The model's program for these shapes, traced only if it is new; and `init`, flat.

        `axes` stands in for the labels of `init`, where that has been flattened and rebuilt.
        """
        leaves, form = flatten(init)
        refuse_traced(leaves, "`init`")
        held, sections, axes = as_tuple(fixed, "fixed"), dataset.sections, axes or labels_in(init)
        traces = form, dataset.signature, dtype
        one = partial(_traced, model, form, dtype)
        with checking_lengths(init, [section.given for section in sections]):
            nlls = model._traces.get(traces, lambda: [(one(s), s.joint) for s in sections])
        # The sections of one part differ only in the size of their groups.
        uses = {s.part: (nll.jaxpr, s.table.headings) for s, (nll, _) in zip(sections, nlls)}
        if any(headings for _, headings in uses.values()):
            axes = with_columns(axes, Catalogue.of(init).leaves, uses.values())

        def build() -> Program:
            layout = Layout(form, model.constraints, held, model._latent_names, axes)
            return cls(model, layout, nlls, dtype, team)

        key = traces, held, axes, team.size, team.on_cpu
        return model._programs.get(key, build), joined(leaves)

    def context_at(self, theta: Floats, x: Floats) -> Context:
        """For a fit that starts at `x`, which is `theta` on the user's scale."""
        context = Context(anchor=theta if self.layout.anchored else None)
        if self.prior is None or self.prior_cost is None:
            return context
        engine = engine_for(self.prior_cost, rows=0, directions=1)
        l1_mask = np.asarray(self.kernels.run(engine, self.prior.find_l1, (), context, x))
        return context._replace(l1_mask=l1_mask if l1_mask.any() else None)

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


def _traced(
    model: Model, form: Form, dtype: np.dtype, section: Section, keyed: bool = False
) -> Traced:
    """If `keyed`, the data of a random key follow the row."""
    table, leaves = section.table, len(form.shapes)

    def nll(*args: jax.Array) -> jax.Array:
        row = table.structure.unflatten(args[leaves : len(args) - keyed])
        key = jax.random.wrap_key_data(args[-1]) if keyed else None
        params = form.unflatten(args[:leaves])
        return model._terms(section.part, section.joint, params, *row, key=key)

    avals = [jax.ShapeDtypeStruct(shape, dtype) for shape in form.shapes]
    avals += [jax.ShapeDtypeStruct(s, working_dtype(kind, dtype)) for s, kind in section.arguments]
    if keyed:
        avals.append(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))))
    name = named("nll", section.part)
    traced = _concrete(trace(nll, avals, dtype, name, table.text), name)
    return with_sparse_rows(traced, section.sparse_labels(leaves), name)


def _concrete(traced: Traced, name: str) -> Traced:
    refuse_traced(traced.consts, f"A value that `{name}` closes over")
    return traced
