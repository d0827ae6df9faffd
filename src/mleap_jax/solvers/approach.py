"""Coming close to the optimum with gradients alone, where a Hessian of all the rows is dear."""

import numpy as np

from ..common import Array, power_of_two
from ..objective import scaling
from ..objective.core import Objective
from ..progress import Progress
from . import lbfgs, newton
from .loop import Run, Stop


def approach(
    objective: Objective, x: Array, value: float, seed: int, progress: Progress
) -> tuple[Run, Array | None]:
    """Newton on a sample, then BFGS on all the rows from a sample's Hessian.

    It returns the run from `x`, whose loss is `value`, and a basis in which to finish.
    """
    rows, size = objective.rows.length, objective.size
    larger = int(min(rows / 10, 2**24 / objective.program.width))
    larger -= larger % (power_of_two(larger) // 8 or 1)  # whole loads, so none is copied to pad it
    smaller = min(max(200 * size, 4096), larger)
    if objective.program.joint or smaller < 30 * size:
        return lbfgs.solve(objective, x, 200, progress, enough=1e-5), None
    nowhere = Run(x, np.array([value]), Stop.FINISHED), None
    sample = objective.sample(smaller, seed)
    # A sample is only good to its own standard errors, and may be separated where the whole is not.
    rough = newton.solve(
        sample, x, 100, Progress(), newton.settings(sample, enough=np.sqrt(rows / smaller))
    )
    if rough.stop is not Stop.FINISHED or not np.isfinite(rough.history[-1]):
        return nowhere
    # A move that the sample cannot tell from none may be a rare column's flight to infinity.
    assert rough.evaluation is not None
    evidence = (rough.x - x) ** 2 * np.abs(np.diag(rough.evaluation.hessian)) * smaller / rows
    x = np.where(evidence < 1, x, rough.x)
    here = objective.sample(larger, seed + 1).hessian(x)
    basis, complete = scaling.whitening(here.hessian, objective.epsilon)
    if not complete:  # it missed a rare column, or there is a flat direction
        here = objective.hessian(x)
        basis, _ = scaling.whitening(here.hessian, objective.epsilon)
    state, run = lbfgs.descend(
        objective, x - basis @ (here.gradient @ basis), basis @ basis.T, 25, progress, 2e-3
    )
    if not run.history[-1] <= value:
        return nowhere
    onward = np.asarray(state.candidate) if run.stop is Stop.FINISHED else run.x
    return Run(
        onward if np.isfinite(onward).all() else run.x, np.append(value, run.history), Stop.FINISHED
    ), basis
