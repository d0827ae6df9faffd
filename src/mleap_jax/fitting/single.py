"""`fit`: one model, one data set."""

import warnings
from collections.abc import Sequence

from numpy.typing import DTypeLike

from ..common import ConvergenceWarning, PyTree, refuse_traced, with_present_settings
from ..datasets import refuse_unaligned_parts
from ..execution import resident
from ..execution.processes import Device, working_on
from ..model import Model
from ..names import Names
from ..progress import Progress
from ..solvers.options import GD, SGD, Solver, is_optax_sgd
from ..verdict.status import Status
from .problem import Options, Problem, check_model
from .result import Fit
from .robust.sandwich import with_weights_as
from .solving import solve


def fit(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    solver: Solver | None = None,
    weights: PyTree = None,
    sampling: bool | None = None,
    groups: PyTree = None,
    fixed: Names | None = None,
    starts: int = 1,
    seed: int = 0,
    dtype: DTypeLike = "float64",
    devices: Sequence[Device] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimise the model's loss from `init`, and say whether the result can be believed.

    Args:
        model: the likelihood, prior and constraints.
        init: the start, any pytree of numbers or arrays, within `constraints` or on a limit.
        data: a tuple is unpacked into `nll`'s arguments; anything else is one argument. For a
            model with parts it is a dict of those, as `weights` and `groups` are.
        solver: `Newton`, `LBFGS`, `GD` or `SGD`; None chooses one that needs no tuning.
        weights: a number for each row, which multiplies its `nll`.
        sampling: True for sampling weights, whose errors are the sandwich's, and False for
            frequencies. By default they are frequencies if they are whole and not negative.
        groups: a label for each row. `nll` then sees all the rows of one group at a time.
        fixed: names, labels or slices of parameters to hold at their `init` values.
        starts: adds `starts - 1` perturbed starts and keeps the best proper optimum.
        seed: for those starts, for shuffling and for sampling rows.
        dtype: the precision in which rows are evaluated, "float64" or "float32". A float32 fit
            that finds no minimum, or ends near a limit, is made again in float64.
        devices: JAX devices over which to split the rows.
        progress: show a bar; None does so on a terminal or in a notebook, after about 2 s.

    Warns:
        ConvergenceWarning: if the fit is not `converged`, unless it was `stopped`.
    """
    check_model(model)
    refuse_traced((data, weights, groups), "Some of the data")
    refuse_unaligned_parts(model._parts, data, weights=weights, groups=groups)
    callback = getattr(solver, "callback", None)
    callback = callback if callback is None else with_present_settings(callback)
    with working_on(devices):
        options = Options(fixed=fixed, dtype=dtype, devices=devices)
        is_deferred = is_optax_sgd(solver)
        problem = Problem.of(model, init, data, weights, groups, is_deferred=is_deferred, **options)
        problem = problem.for_solver(solver)
        sampling = problem.is_sampling(sampling)
        with progress_bar(progress, solver) as bar:
            result = solve(problem, solver, bar, starts=starts, seed=seed, callback=callback)
        resident.keep_for(problem.snapshot)
        result = with_weights_as(sampling, result, problem)
        if problem.objective.lockstep:  # every process must join in, and only one may print it
            result.summary()
    if not result.converged and result.status is not Status.STOPPED:
        warnings.warn(f"{result.status}: {result.message}", ConvergenceWarning, stacklevel=2)
    return result


def progress_bar(show: bool | None, solver: Solver | None) -> Progress:
    if isinstance(solver, SGD):
        return Progress(show, "epoch", solver.epochs)
    return Progress(
        show, total=solver.steps + 1 if isinstance(solver, GD) and solver.steps else None
    )
