"""Every choice of route, as one pure function of a problem's structure and sizes.

Nothing here reads a clock, so the same program gives the same bits each time that it is run.
Work is counted in elementwise operations on one number, each a few nanoseconds with its derivative.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

# The work in one Hessian at which a fit by NumPy takes about as long as compiling for it would.
HOST_WORK = 1e7
# One operation in a loop, as work. NumPy pays for each call in every turn, and XLA for none.
LOOP_OPERATION = 1e4
# Reading a number for a matrix product, as work. BLAS does that nearly as well as XLA.
PRODUCT_OPERATION = 0.25
# The passes in a typical fit. A single pass may be this much dearer before compiling pays.
PASSES = 20
# The epochs in a typical run of SGD, for one that must take the same route if it is resumed.
EPOCHS = 50
# As work: compiling Newton's whole loop, and Python's part in one step of it on the host.
LOOP_COMPILING_WORK, STEP_OVERHEAD = 7.5e8, 2.5e5
# With no Hessian there are many more passes. They cost as much as this many directions in each.
MATRIX_FREE_DIRECTIONS = 30

# Parameters. Up to here the Hessian costs no more than estimating its diagonal, or a part of it.
CHEAP_HESSIAN = 200
# Parameters. Up to here Newton's method may look ahead of a gradient method, to name its trouble.
LOOK_AHEAD_LIMIT = 300
# Parameters. The eigenvalues of a larger Hessian take seconds, so none is formed unasked.
DENSE_LIMIT = 2000
# Parameters. A dense matrix of this order takes 800 MB, and a larger one is refused.
MATRIX_LIMIT = 10_000
# Numbers in the products that reveal a sparse Hessian, of which a few copies are held: 400 MB each.
PRODUCT_NUMBERS = 5e7
# Work in one such Hessian. Above this, the dozen that a fit needs cost more than L-BFGS would.
SPARSE_HESSIAN_WORK = 1e10
# Of all pairs of parameters. A Hessian in which more are linked is as good as dense.
SPARSE_SHARE = 0.25
# Sparse rows have quick products and a known diagonal. A factor beats those only if the rows have
# so few non-zeros, as codes for a few factors do, and if its fronts are so narrow.
FACTORED_NONZEROS, FACTORED_FRONT = 16, 1500
# Entries for each direction of a sparse Jacobian. With fewer, whole gradients cost no more.
JACOBIAN_SAVING = 4
# Numbers in the solves for a sparse sandwich's variances, which then take a second. Beyond that the
# variances come from a difference of two selected inverses.
SOLVED_NUMBERS = 2e7
# Entries in one dense front of a sparse factor. Its inverse then takes seconds.
LARGEST_FRONT = 6000
# Entries of a sparse Hessian or its factor, or updates in its rounds, which take 24 bytes each.
MOST_LINKS = 6e7
# Parameters. Beyond this one fit's linear algebra fills a core, so stacking fits gains nothing.
STACK_LIMIT = 64
# Passes that a profile's point counts for. Its stack shares the cost of each NumPy call.
HELD_PASSES = 2
# Numbers in one array of such a stack that still stay in cache, and the most rows that it has.
HELD_NUMBERS, HELD_ROWS = 2**15, 1024
# Passes over the rows in leaving each one out.
FOLD_PASSES = 6
# Sections that are compiled, the dearest first. More would evict each other's kernels.
COMPILED_SECTIONS = 12

# Work in one Hessian. Below this, second opinions on a doubtful fit take under a second.
THOROUGH_WORK = 1e7
# Work in one Hessian. Above this, a sample saves more than it costs to draw and fit.
SAMPLING_WORK = 1e8
# Work in one of Newton's steps. Above this, L-BFGS comes as far for less.
QUASI_NEWTON_WORK = 2e8
# Its steps between two Hessians, within these bounds; and the columns of XᵀWX that cost a gradient.
QUASI_NEWTON_STEPS, PRODUCT_SAVING = (20, 200), 40
# Its steps that cost as much as estimating the diagonal. A Hessian no dearer is taken at the start.
STEPS_A_DIAGONAL = 30
# Rows for each parameter, so that a tenth of them still pins each one down.
SAMPLING_ROWS = 300
# The work that a row's own arithmetic is taken to add to a gradient, beyond reading the row.
ROW_OVERHEAD = 20
# The work in finding eigenvalues, for each cubed parameter.
EIGENVALUE_WORK = 10
# XᵀWX needs each row's Hessian in its predictors. That may be this many times the numbers that
# differentiating in every direction would hold, since far fewer operations pass over them.
LINEAR_COST = 4
# For sparse rows it may have this many. A piece of the rows then takes 130 MB while it is formed.
SPARSE_PREDICTORS = 90
# Newton's default limit: the steps that this much work buys, within these bounds.
NEWTON_WORK, NEWTON_STEPS = 2e10, (300, 20_000)

# The passes over the rows of each kernel in a fit with latent variables, and in one gradient.
LATENT_PASSES, MARGINAL_PASSES = 150, 10
# Latent variables in one block, under quadrature. The nodes multiply with each.
QUADRATURE_LIMIT = 3
# Numbers in one array by block and node, or by equality and latent variable, which is 1 GiB.
MOST_WEIGHTS = 2**27

# Slopes of atoms, each in every parameter: above the first they are held as a sparse matrix if they
# can be, and the second is the most that are held densely, a few times over at 2 GB each.
DENSE_SLOPES, MOST_SLOPES = 2e7, 2.5e8
# Columns for each dense row of slopes, above which those rows are a small part of a sparse problem.
COLUMNS_A_ROW = 16
# Steps with atoms: those that this many multiplications for each pass over the slopes buy, within
# these bounds.
ATOM_WORK, ATOM_STEPS = 2e10, (100, 500)
# Numbers in a dense root of the covariance on a face of a sparse Hessian.
DENSE_FACE = 2**18

# Numbers that one call may keep for its backward pass: 0.5 GiB in the host's memory, where there
# is a call on each core, and 4 GiB on an accelerator, which needs many rows to be kept busy.
CPU_TAPE, DEVICE_TAPE = 2**26, 2**29

# Larger data are streamed on a CPU too: in place, and with a load on each core.
CPU_RESIDENT_BYTES = 2**25
# Of a device's free memory. The rest is for what is computed from the data.
DEVICE_RESIDENT_SHARE = 0.6


class Engine(Enum):
    """What runs a jaxpr."""

    HOST = auto()  # NumPy, at once
    XLA = auto()  # compiled code, after a wait


class Method(Enum):
    """What `solver=None` does."""

    NEWTON = auto()
    SAMPLE_THEN_NEWTON = auto()
    LBFGS_THEN_NEWTON = auto()
    LBFGS = auto()
    TRUNCATED_NEWTON = auto()


class Cost(NamedTuple):
    """One evaluation of a traced function, as its jaxpr shows it."""

    per_row: float  # numbers computed from each row
    shared: float  # numbers computed once
    looped: float  # operations that loops repeat; infinite if that is not known beforehand
    width: int  # the most numbers that one row holds at once
    depth: int  # the most of those that also have derivatives
    taped: float = 0  # all that have, loops' turns included: what reverse mode may keep of a row


class SparseCost(NamedTuple):
    """That of a sparse Hessian."""

    width: int  # the directions in which the rows are differentiated
    factoring: float  # as work


class Limits(NamedTuple):
    """Beyond which a Hessian is not worth holding as sparse."""

    border: int  # coordinates that are linked to most others
    links: float
    front: int


FACE_LIMITS = Limits(0, MOST_LINKS, LARGEST_FRONT)


class Facts(NamedTuple):
    """All that a plan depends on."""

    likelihood: Cost
    parameters: int
    rows: int  # 1 for a joint model, whose data are one indivisible row
    prior: Cost | None = None
    l1_terms: int = 0  # parameters with an L1 term
    predictors: int | None = None  # the few values through which all parameters reach a row
    longest_product: int = 0  # the features of a dense predictor, which are all linked
    nonzeros: int = 0  # in a typical row, if some are sparse
    sparse_hessian: SparseCost | None = None
    fits: int = 1
    bytes_per_device: int = 0  # of the columns that are not on their devices already
    device_memory: float | None = None  # free bytes on an accelerator; None on a CPU
    on_disk: bool = False
    on_device: bool = False  # some data are JAX arrays, which stay where they are
    indivisible: bool = False
    sharded: bool = False  # one fit's rows are spread over several devices
    devices_chosen: bool = False  # the user named several devices, or an accelerator
    latent: bool = False
    sections: int = 1  # each of which is traced, and compiled, by itself
    piecewise: bool = False  # the optimum is likely to be on some atoms, so they are solved for
    sorts: bool = False  # the parameters, so that steps are likely to zigzag across a kink
    sparse: bool = False  # some rows are; their typical length is part of the cost's width


class Plan(NamedTuple):
    """The route of one fit, or of one stack of fits."""

    engine: Engine  # for the likelihood
    single_pass_engine: Engine  # for what is asked of the likelihood only once
    prior_engine: Engine
    one_kernel: bool  # compiling is dear and running cheap, so one kernel answers every query
    streamed: bool  # XLA sees the rows a load at a time
    linear: bool  # the Hessian is XᵀWX, from the linear predictors
    by_design: bool  # if so, and on the host, X is multiplied outside the kernels
    sparse_hessian: bool  # it is held as a pattern and a border, and factored
    method: Method
    cheap_hessian: int  # up to this many parameters, the Hessian stands in for estimates of it
    dense_limit: int  # above this many active parameters, the verdict is matrix-free
    thorough: bool  # a doubtful fit gets every second opinion
    newton_steps: int
    steps_a_hessian: int  # those of L-BFGS that cost about as much as one
    steps_before_compiling: float  # Newton's loop, counted over all fits of this model and size
    stacked: bool  # many such fits run side by side
    gradient_work: float
    traceable: bool  # the whole loss can be evaluated within a compiled loop
    losses_on_host: bool = False  # NumPy evaluates each epoch's loss while XLA takes the next


_forced: ContextVar[dict[str, Any] | None] = ContextVar("forced", default=None)


@contextmanager
def forced(**choices: Any) -> Iterator[None]:
    """Overrule these fields of every plan made within the block, to test a route against others."""
    token = _forced.set(choices)
    try:
        yield
    finally:
        _forced.reset(token)


def plan_for(facts: Facts) -> Plan:
    """`choose`, except for what is `forced`."""
    plan = choose(facts)
    overruled = _forced.get()
    return plan._replace(**overruled) if overruled else plan


def combined(sections: Sequence[Facts]) -> Facts:
    """The facts of a sum of sections, as if all their rows were of one average kind."""
    if len(sections) == 1:
        return sections[0]
    rows = sum(each.rows for each in sections)
    costs = [each.likelihood for each in sections]

    def mean(values: Iterator[float]) -> float:
        return sum(value * each.rows for value, each in zip(values, sections)) / rows

    predictors = [each.predictors or each.parameters for each in sections]
    return sections[0]._replace(
        likelihood=Cost(
            per_row=mean(cost.per_row for cost in costs),
            shared=max(cost.shared for cost in costs),
            looped=max(cost.looped for cost in costs),
            width=math.ceil(mean(cost.width for cost in costs)),
            depth=math.ceil(mean(cost.depth for cost in costs)),
            taped=mean(cost.taped for cost in costs),
        ),
        rows=rows,
        longest_product=max(each.longest_product for each in sections),
        nonzeros=max(each.nonzeros for each in sections),
        predictors=math.ceil(mean(iter(predictors))),
        bytes_per_device=max(each.bytes_per_device for each in sections),
        on_disk=any(each.on_disk for each in sections),
        on_device=any(each.on_device for each in sections),
        indivisible=all(each.indivisible for each in sections),
        sections=len(sections),
        piecewise=any(each.piecewise for each in sections),
        sparse=any(each.sparse for each in sections),
    )


def plans_for(sections: Sequence[Facts]) -> tuple[Plan, list[Plan]]:
    """The plan for a sum of sections, and that for passing over the rows of each."""
    whole = plan_for(combined(sections))
    own = list(map(plan_for, sections))
    by_work = sorted(
        range(len(own)), key=lambda k: -_work(sections[k].likelihood, sections[k].rows, 1)
    )
    for k in by_work[COMPILED_SECTIONS:]:
        if not sections[k].devices_chosen:
            host = {"engine": Engine.HOST, "single_pass_engine": Engine.HOST, "one_kernel": False}
            own[k] = own[k]._replace(**host)  # type: ignore[arg-type]
    return whole, own


def rows_within_memory(cost: Cost, directions: int, on_cpu: bool) -> float:
    """The most that may be differentiated at once, which limits a model with a long loop."""
    return max((CPU_TAPE if on_cpu else DEVICE_TAPE) / max(cost.taped * (1 + directions), 1), 1)


def sparse_limits(facts: Facts) -> Limits | None:
    """For the analysis of a Hessian's pattern; None if that is not worth making."""
    size = facts.parameters
    is_forced = (_forced.get() or {}).get("sparse_hessian")
    if facts.latent or is_forced is not None:
        return Limits(size, MOST_LINKS, LARGEST_FRONT) if is_forced and not facts.latent else None
    is_small = size <= (DENSE_LIMIT if facts.l1_terms else CHEAP_HESSIAN)
    has_long_rows = facts.nonzeros > (0 if facts.l1_terms else FACTORED_NONZEROS)
    if is_small or has_long_rows:
        return None
    border = _widest_sparse_hessian(facts)
    if facts.longest_product > border:
        return None
    links = min(SPARSE_SHARE * size**2 / 2, MOST_LINKS)
    return Limits(border, links, FACTORED_FRONT if facts.sparse else LARGEST_FRONT)


def most_jacobian_directions(entries: int) -> int:
    """In which a function of so many is differentiated, before whole gradients are taken."""
    return int(min(entries // JACOBIAN_SAVING, DENSE_LIMIT, PRODUCT_NUMBERS // entries))


def for_held_fits(facts: Facts) -> tuple[Engine, int]:
    """For fits side by side on the same rows, by gradients: the engine, and the fits in a stack."""
    cost = facts.likelihood
    engine = engine_for(cost, facts.rows * facts.fits // facts.sections, 1, HELD_PASSES)
    engine = _unless_overruled(facts, engine)
    most = max(HELD_NUMBERS // (min(facts.rows, HELD_ROWS) * cost.depth + facts.parameters**2), 1)
    most = min(
        most, math.ceil(rows_within_memory(cost, 1, facts.device_memory is None) / facts.rows)
    )
    return engine, -(-facts.fits // -(-facts.fits // most))


def for_each_fold(facts: Facts) -> Engine:
    """For a few passes in which every row has parameters and a direction of its own."""
    cost = facts.likelihood
    cost = cost._replace(per_row=cost.per_row + cost.shared)
    engine = engine_for(cost, facts.rows // facts.sections, 1, FOLD_PASSES)
    return _unless_overruled(facts, engine)


def _unless_overruled(facts: Facts, engine: Engine) -> Engine:
    """By where the data are, or by `forced`."""
    engine = Engine.XLA if facts.devices_chosen or facts.on_device else engine
    return (_forced.get() or {}).get("engine", engine)


def steps_with_atoms(facts: Facts, count: int) -> int:
    """For so many numbers in all their arguments."""
    size = min(facts.parameters, DENSE_LIMIT)
    affordable = ATOM_WORK / max((count + size) * size**2, 1)
    return int(min(max(affordable, ATOM_STEPS[0]), ATOM_STEPS[1]))


def wants_sparse_slopes(count: int, size: int) -> bool:
    """For so many numbers in atoms, in so many parameters."""
    return size > CHEAP_HESSIAN or count * size > DENSE_SLOPES


def are_few_long_rows(count: int, size: int) -> bool:
    """Whether dense slopes are better held as sparse ones, so that their null space is sparse."""
    return size > max(CHEAP_HESSIAN, COLUMNS_A_ROW * count)


def limits_beside_kinks(facts: Facts) -> Limits | None:
    """For a Lagrangian whose rows have kinks. Those may link nothing, however much they read."""
    return sparse_limits(facts._replace(l1_terms=0, nonzeros=0, longest_product=0))


def is_a_dense_face(size: int, free: int) -> bool:
    """With so many directions `free`, where the Hessian of all `size` is sparse."""
    return size * free <= DENSE_FACE and free <= DENSE_LIMIT


def for_one_pass(sample: Plan, whole: Plan) -> Plan:
    """For a sample that is asked one question. Streamed, it shares the kernels of the `whole`."""
    if whole.streamed:
        return whole
    return sample._replace(engine=sample.single_pass_engine, one_kernel=False)


def for_checks(facts: Facts, plan: Plan, epochs: int | None) -> Plan:
    """For a section whose gradient is asked for at both ends of a run, and its Hessian never.

    `epochs` is None if the run may stop sooner, or be resumed with more.
    """
    if plan.streamed or facts.devices_chosen or facts.on_device:
        return plan
    if engine_for(facts.likelihood, facts.rows, 1, passes=2) is Engine.XLA:
        return plan
    each_epoch = _work(facts.likelihood, facts.rows, 0) + STEP_OVERHEAD
    is_affordable = each_epoch * (epochs or EPOCHS) <= HOST_WORK * PASSES
    return plan._replace(engine=Engine.HOST, losses_on_host=is_affordable)


def for_many_values(facts: Facts, plan: Plan, count: int) -> Plan:
    """For a section that a sampler evaluates at so many points, a stack at a time."""
    if plan.engine is Engine.XLA or facts.sparse:
        return plan
    cost = facts.likelihood
    engine = engine_for(cost, facts.rows // facts.sections, 0, passes=count)
    return plan._replace(engine=(_forced.get() or {}).get("engine", engine))


class _Hessian(NamedTuple):
    """The form that suits a problem's, and what one costs."""

    method: Method
    is_sparse: bool
    is_linear: bool
    directions: int  # in which the rows are differentiated for a step
    row_directions: int  # the same, where XᵀWX needs only those of a row's predictors
    work: float
    order: int  # of its largest dense matrix, roughly


def _hessian(facts: Facts) -> _Hessian:
    size = facts.parameters
    gradient_work = _gradient_work(facts)
    most_predictors = math.sqrt(LINEAR_COST * facts.likelihood.depth * size)
    is_linear = facts.predictors is not None and facts.predictors <= most_predictors
    width, factoring = facts.sparse_hessian or (0, 0.0)
    if 0 < width <= _widest_sparse_hessian(facts):
        work = gradient_work * width + factoring
        return _Hessian(Method.NEWTON, True, is_linear, width, width, work, width)
    work = gradient_work * size
    if size - facts.l1_terms > DENSE_LIMIT:
        directions = MATRIX_FREE_DIRECTIONS
        return _Hessian(Method.LBFGS, False, is_linear, directions, directions, work, size)
    if facts.l1_terms:  # the proximal form of Newton's method never needs the whole of it
        directions = min(size, CHEAP_HESSIAN)
        return _Hessian(Method.NEWTON, False, is_linear, directions, directions, work, size)
    in_a_row = (is_linear and facts.predictors) or size
    return _Hessian(_method(facts, work), False, is_linear, size, in_a_row, work, size)


@lru_cache
def choose(facts: Facts) -> Plan:
    """The route that answers soonest on a first call, without being slow on later ones."""
    cost = facts.likelihood
    size = facts.parameters
    hessian = _hessian(facts)
    engine = _engine(facts, cost, hessian.row_directions)
    without_loops = _engine(facts, cost._replace(looped=0), size)
    only_for_loops = engine is Engine.XLA and without_loops is Engine.HOST
    streamed = _streamed(facts)
    must_go_alone = facts.l1_terms or facts.piecewise or streamed or facts.sharded
    has_working_set = (facts.l1_terms > 0 or facts.piecewise) and size > CHEAP_HESSIAN
    affordable_steps = NEWTON_WORK / max(hessian.work + EIGENVALUE_WORK * hessian.order**3, 1)
    affordable_steps = 0 if facts.sorts else affordable_steps
    prior_engine = engine_for(facts.prior, 0, hessian.directions) if facts.prior else Engine.HOST
    single_passes = PASSES if facts.on_device else 1
    plan = Plan(
        engine=engine,
        single_pass_engine=_engine(facts, cost, hessian.directions, single_passes),
        prior_engine=prior_engine,
        one_kernel=only_for_loops and 0 < size <= CHEAP_HESSIAN,
        streamed=streamed,
        linear=hessian.is_linear,
        by_design=has_working_set and not (facts.on_disk or facts.on_device),
        sparse_hessian=hessian.is_sparse,
        method=hessian.method,
        cheap_hessian=CHEAP_HESSIAN,
        dense_limit=DENSE_LIMIT,
        thorough=hessian.work < THOROUGH_WORK,
        newton_steps=int(min(max(affordable_steps, NEWTON_STEPS[0]), NEWTON_STEPS[1])),
        steps_a_hessian=_steps_a_hessian(size, hessian),
        steps_before_compiling=_steps_before_compiling(facts, engine, hessian.row_directions),
        stacked=0 < size <= STACK_LIMIT and not must_go_alone,
        gradient_work=_gradient_work(facts),
        traceable=not streamed,
    )
    if facts.sparse:
        plan = _sparse(plan, facts)
    if facts.latent:
        plan = _marginal(plan, facts)
    return plan


def _gradient_work(facts: Facts) -> float:
    return facts.rows * (facts.likelihood.width + ROW_OVERHEAD)


def _engine(facts: Facts, cost: Cost, directions: int, passes: int = PASSES) -> Engine:
    if facts.devices_chosen:
        return Engine.XLA
    return engine_for(cost, math.ceil(facts.rows * facts.fits / facts.sections), directions, passes)


def _steps_a_hessian(size: int, hessian: _Hessian) -> int:
    gradients = size / PRODUCT_SAVING if hessian.is_linear else size
    return int(min(max(gradients, QUASI_NEWTON_STEPS[0]), QUASI_NEWTON_STEPS[1]))


def _steps_before_compiling(facts: Facts, engine: Engine, directions: int) -> float:
    cost = facts.likelihood
    if facts.parameters > CHEAP_HESSIAN or _streamed(facts) or not math.isfinite(cost.looped):
        return math.inf  # Python's part in a step is small, or the model is slow to compile
    step_work = STEP_OVERHEAD
    if engine is Engine.HOST:
        step_work += _work(cost, facts.rows * facts.fits, directions) / facts.sections
    return LOOP_COMPILING_WORK / step_work


def _sparse(plan: Plan, facts: Facts) -> Plan:
    """SciPy's products are quicker than XLA's, and no dense array may outgrow the non-zeros."""
    engine = Engine.XLA if facts.devices_chosen else Engine.HOST
    small = (facts.predictors or math.inf) <= SPARSE_PREDICTORS
    plan = plan._replace(
        engine=engine,
        single_pass_engine=engine,
        prior_engine=Engine.HOST,
        one_kernel=False,
        linear=small and engine is Engine.HOST and not facts.on_disk,
        by_design=True,
        steps_before_compiling=math.inf,
        traceable=plan.traceable and engine is Engine.XLA,
    )
    if facts.parameters > DENSE_LIMIT and not plan.sparse_hessian:
        return plan._replace(
            method=Method.TRUNCATED_NEWTON, dense_limit=0, newton_steps=NEWTON_STEPS[0]
        )
    # A sample would miss the rare columns.
    return plan._replace(method=Method.NEWTON)


def _marginal(plan: Plan, facts: Facts) -> Plan:
    """With latent variables each gradient is a search on the host, and a Hessian is 2p of them."""
    gradient_work = MARGINAL_PASSES * plan.gradient_work
    return plan._replace(
        one_kernel=False,
        linear=False,
        method=Method.NEWTON if facts.l1_terms else Method.LBFGS_THEN_NEWTON,
        thorough=2 * facts.parameters * gradient_work < THOROUGH_WORK,
        newton_steps=NEWTON_STEPS[0],
        steps_before_compiling=math.inf,
        stacked=False,
        gradient_work=gradient_work,
        traceable=False,
    )


def engine_for(cost: Cost, rows: int, directions: int, passes: int = PASSES) -> Engine:
    """The host, unless so many `passes` with these derivatives would pay for compiling."""
    affordable = _work(cost, rows, directions) * passes <= HOST_WORK * PASSES
    return Engine.HOST if affordable else Engine.XLA


def _work(cost: Cost, rows: int, directions: int) -> float:
    """That of one pass on the host."""
    computed = (rows * cost.per_row + cost.shared) * (1 + directions)
    return computed + rows * cost.width * PRODUCT_OPERATION + cost.looped * LOOP_OPERATION


def _widest_sparse_hessian(facts: Facts) -> int:
    """The most products that are affordable, and are much less than the whole matrix."""
    size = facts.parameters
    affordable = max(SPARSE_HESSIAN_WORK / max(_gradient_work(facts), 1), MATRIX_FREE_DIRECTIONS)
    affordable = size if size <= DENSE_LIMIT else affordable
    return int(min(size // 2, DENSE_LIMIT, PRODUCT_NUMBERS / size, affordable))


def _method(facts: Facts, hessian_work: float) -> Method:
    if hessian_work >= SAMPLING_WORK and facts.rows >= SAMPLING_ROWS * facts.parameters:
        return Method.SAMPLE_THEN_NEWTON
    if hessian_work + EIGENVALUE_WORK * facts.parameters**3 >= QUASI_NEWTON_WORK:
        return Method.LBFGS_THEN_NEWTON
    return Method.NEWTON


def _streamed(facts: Facts) -> bool:
    if facts.indivisible or facts.on_disk:
        return facts.on_disk and not facts.indivisible
    if facts.device_memory is None:
        return facts.bytes_per_device > CPU_RESIDENT_BYTES
    return facts.bytes_per_device > DEVICE_RESIDENT_SHARE * facts.device_memory
