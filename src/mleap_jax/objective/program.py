"""A model, traced for one layout of parameters and one shape of row in each section."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy

from ..atoms.sites import Kind
from ..atoms.unsolved import ORDERING, unsolved
from ..common import Floats, Mask, PyTree, T, refuse_traced
from ..datasets import Dataset, Section
from ..execution.kernels import Kernels
from ..execution.processes import Team
from ..functions import Functions, Request, Snapshot
from ..labels import labels_in
from ..linalg.pattern import NONE, members
from ..model import Model
from ..names import Labels, Names, as_tuple
from ..parameters import Layout, joined
from ..plan import Engine, engine_for
from ..tracing.cost import cost_of
from ..tracing.jaxprs import aval, used_inputs
from ..tracing.traced import Traced
from ..trees import flatten
from .formula import Context
from .likelihood import JointLikelihood, Likelihood, LinearLikelihood
from .penalties import Prior
from .signed import RuleForm

_FLOAT = np.dtype(float)
_PUSHED_AT_ONCE = 64  # directions; a few widths only, so that little is traced
_PUSHED_NUMBERS = 2**18  # beyond which padding would cost more than tracing does


class Program:
    """The formulas of a model's terms, and the map from free coordinates to its parameters."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        functions: Functions,
        joint: Sequence[bool],
        dtype: np.dtype,
        team: Team,
    ) -> None:
        """`joint` says of each section whether it is."""
        self.functions = functions
        self.layout = layout
        self.dtype = dtype
        self.kernels = Kernels()
        self.epsilon = float(np.finfo(dtype).eps)
        self.steps_taken: Counter[Hashable] = Counter()
        self._derived: dict[Hashable, Any] = {}
        self._team = team
        self._take(list(zip(functions.nlls, joint)))

        self.prior = None
        self.prior_cost = None
        log_prior = functions.named("log_prior")
        if log_prior:
            self.prior = Prior(layout, log_prior)
            self.prior_cost = cost_of(self.prior.log_prior.jaxpr, len(layout.shapes))
        self.rule_shapes = [aval(each.jaxpr.outvars[0]).shape for _, each in functions.rules]
        kinds = (Kind.EQUAL if rule.is_equality else Kind.AT_MOST for rule in model._rules)
        forms = (RuleForm(excess, kind) for (_, excess), kind in zip(functions.rules, kinds))
        # A rule that reads latent variables belongs to their integral, and not to the solver.
        latent = {k for k, leaf in enumerate(layout.leaves) if leaf.name in layout.latent_leaves}
        self.on_latent = [bool(latent & {*used_inputs(each.jaxpr)}) for _, each in functions.rules]
        self.rules = [
            f for f, is_inner in zip(forms, self.on_latent) if len(f.kinds) and not is_inner
        ]
        sizes = [np.prod(shape, dtype=int) for shape in self.rule_shapes]
        self.rule_of_number = np.repeat(np.arange(len(sizes)), np.array(sizes, int))
        self.rule_sides = [rule.side for rule in model._rules]

    def _take(self, nlls: Sequence[tuple[Traced, bool]]) -> None:
        self.likelihoods: list[Likelihood] = []
        for nll, joint in nlls:
            kind = JointLikelihood if joint else Likelihood
            cost = cost_of(nll.jaxpr, len(self.layout.shapes))
            self.likelihoods.append(kind(self.layout, nll, cost, self.dtype, self._team))
        self.linear_likelihoods = [
            None if self.layout.latent_leaves else LinearLikelihood.of(each)
            for each in self.likelihoods
        ]

    def with_nlls(self, nlls: Sequence[tuple[Traced, bool]]) -> "Program":
        """For other likelihoods of the same parameters."""
        other = copy(self)
        other._take(nlls)
        other._derived = {}
        return other

    def keyed(self, snapshot: Snapshot, sections: Sequence[Section]) -> tuple[Likelihood, ...]:
        """The likelihoods as SGD's steps see them, with a random key as each row's last column."""
        request = Request(self.layout.form, sections, self.dtype, _FLOAT, self.layout.axes, True)
        nlls = [(nll, s.joint) for nll, s in zip(snapshot.functions(request).nlls, sections)]
        return self.derived(tuple(nlls), lambda: tuple(self.with_nlls(nlls).likelihoods))

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """What is built from this program once, and lives as long."""
        if key not in self._derived:
            self._derived[key] = build()
        return self._derived[key]

    @classmethod
    def of(
        cls,
        model: Model,
        snapshot: Snapshot,
        init: PyTree,
        dataset: Dataset,
        fixed: Names | None,
        dtype: np.dtype,
        team: Team,
        axes: Labels = (),
        closed: tuple[str, ...] = (),
    ) -> tuple["Program", Floats]:
        """The model's program for these shapes, built only if it is new; and `init`, flat.

        `axes` stands in for the labels of `init`, where that has been flattened and rebuilt.
        """
        leaves, form = flatten(init)
        refuse_traced(leaves, "`init`")
        held = as_tuple(fixed, "fixed")
        sections = dataset.sections
        # A prior is evaluated once in all, so it has nothing to gain from float32.
        request = Request(form, sections, dtype, _FLOAT, axes or labels_in(init))
        functions = snapshot.functions(request)
        refuse_traced(functions.consts, "A value that the model closes over")

        def build() -> Program:
            layout = Layout(
                form, model.constraints, held, model._latent_names, functions.axes, closed
            )
            return cls(model, layout, functions, [s.joint for s in sections], dtype, team)

        key = functions, held, closed, team.size, team.on_cpu
        return model._programs.get(key, build), joined(leaves)

    def context_at(self, theta: Floats, x: Floats) -> Context:
        """For a fit that starts at `x`, which is `theta` on the user's scale."""
        context = Context(anchor=theta if self.layout.anchored else None)
        if self.prior is None or self.prior_cost is None:
            return context
        engine = engine_for(self.prior_cost, rows=0, directions=1)
        return self.prior.with_its_kinks(context, x, engine)

    def push(self, context: Context, x: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """The user's flat parameters at `x`, and the free `directions` on their scale."""
        if self._is_identity:
            return x, directions
        used = directions.shape[1]
        step = max(min(len(x), _PUSHED_AT_ONCE, _PUSHED_NUMBERS // max(len(x), 1)), 1)
        padded = np.zeros((len(x), step * max(-(-used // step), 1)))
        padded[:, :used] = directions
        theta, moved = self.kernels.run(Engine.HOST, self.pushed, (), context, x, padded)
        return np.array(theta), moved[:, :used]

    def constrained(self, context: Context, points: Floats) -> list[Floats]:
        """The user's leaves at each of some points."""
        return list(self.kernels.run(Engine.HOST, self._constrained, (), context.anchor, points))

    def _constrained(self, anchor: jax.Array | None, points: jax.Array) -> list[jax.Array]:
        return jax.vmap(self.layout.constrain, (0, None))(points, anchor)

    def jacobian(self, context: Context, x: Floats, moving: Mask) -> "scipy.sparse.csr_array":
        """Of the user's flat parameters, with zeros for the coordinates that are not `moving`."""
        tied_to, of_entry = self.layout.ties()
        table = members(np.where(moving, tied_to, NONE))
        seeds = np.zeros((len(x) + 1, table.shape[1]))
        seeds[table, np.arange(table.shape[1])] = 1
        slopes = self.push(context, x, seeds[:-1])[1]
        entries, places = np.nonzero(slopes)
        is_real = (of_entry[entries] != NONE) & (of_entry[entries] < len(table))
        entries = entries[is_real]
        places = places[is_real]
        coordinates = table[of_entry[entries], places]
        is_real = coordinates != NONE
        found = slopes[entries, places][is_real], (entries[is_real], coordinates[is_real])
        return scipy.sparse.csr_array(found, (len(of_entry), len(x)))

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

    @property
    def is_on_latent(self) -> Mask:
        """For each number of each rule."""
        return np.array(self.on_latent, bool)[self.rule_of_number]

    @property
    def has_rules(self) -> bool:
        """Whether some x are ruled out though the loss there may be finite."""
        return bool(self.rules or self.layout.closed)

    @cached_property
    def sorts(self) -> bool:
        """Whether the loss has kinks of order, which no solver here can land on."""
        functions = (*self.functions.nlls, *dict(self.functions.of_params).values())
        return any(ORDERING & unsolved(each).keys() for each in functions)

    @cached_property
    def _is_identity(self) -> bool:
        return not (self.layout.constrained.any() or self.layout.anchored)
