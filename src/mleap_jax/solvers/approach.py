"""Coming close to the optimum with gradients alone, where a Hessian of all the rows is dear."""

import numpy as np

from ..common import Floats, power_of_two
from ..linalg.dense import cholesky, inverse_root
from ..objective import scaling
from ..objective.core import Objective
from ..plan import STEPS_A_DIAGONAL
from ..progress import Progress
from . import lbfgs, newton
from .loop import Run, Stop

# A sample for the first fit: so many rows for each parameter, and at least so many in all.
_ROWS_A_PARAMETER, _FEWEST_ROWS = 200, 4096
# A sample for the Hessian: this share of the rows, in at most so many numbers.
_HESSIAN_SHARE, _HESSIAN_NUMBERS = 0.1, 2**24
_WHOLE_PARTS = 8  # that sample is a multiple of an eighth of its size, so little is padded
_SAMPLE_STEPS = 100
# From a sample's Hessian BFGS needs a handful of steps; if it does not, Newton's method takes over.
_BFGS_STEPS = 25
# A Hessian from m rows errs by about 2√(p/m), and so does a step. This allows for twice that.
_STEP_ERROR = 4
_SCALED_STEPS = 200  # the most that are scaled by the diagonal alone, to put off a dear Hessian
_AIM = 0.01  # of the distance wanted: an old metric understates it, and the last steps are quick
_MOST_HESSIANS = 8  # a smooth bowl needs three or four; after more, Newton's method takes over


def between_hessians(
    objective: Objective, x: Floats, value: float, within: float, progress: Progress
) -> Run:
    """L-BFGS, which takes a fresh Hessian for its metric whenever it has cost as much as one.

    It runs from `x`, whose loss is `value`, until the loss is not convex. Or it comes `within` so
    many standard errors of a minimum, and only then has the Hessian there as its `evaluation`.
    """
    steps = objective.plan.steps_a_hessian
    enough = within * _AIM
    run = Run(x, np.array([value]), Stop.FINISHED)
    is_cheap = steps <= STEPS_A_DIAGONAL
    here = objective.hessian(x) if is_cheap else None
    if here is None or not np.isfinite(cholesky(here.hessian)).all():
        run = lbfgs.solve(objective, x, steps if is_cheap else _SCALED_STEPS, progress, enough)
        here = objective.hessian(run.x)
    for _ in range(_MOST_HESSIANS):
        root = np.asarray(inverse_root(here.hessian))
        distance = np.linalg.norm(here.gradient @ root)
        if not distance > within:
            return run._replace(evaluation=here if distance <= within else None)
        stage = lbfgs.descend(objective, run.x, root @ root.T, steps, progress, enough)[1]
        run = stage.after(run)
        here = objective.hessian(run.x)
    return run


def by_sampling(
    objective: Objective, x: Floats, value: float, within: float, seed: int, progress: Progress
) -> tuple[Run, Floats | None]:
    """Newton on a sample, then BFGS on all the rows from a sample's Hessian.

    It returns the run from `x`, whose loss is `value`, and a basis in which to finish. The run's
    last step is not checked, and should end `within` so many standard errors of the optimum.
    """
    rows = objective.facts.rows
    width = objective.facts.likelihood.width
    larger = max(int(min(rows * _HESSIAN_SHARE, _HESSIAN_NUMBERS / width)), 1)
    larger -= larger % (power_of_two(larger) // _WHOLE_PARTS or 1)
    smaller = min(max(_ROWS_A_PARAMETER * objective.size, _FEWEST_ROWS), larger)
    nowhere = Run(x, np.array([value]), Stop.FINISHED), None
    sample = objective.sample(smaller, seed)
    # A sample is only good to its own standard errors, and may be separated where the whole is not.
    settings = newton.settings_for(sample, enough=np.sqrt(rows / smaller))
    rough = newton.solve(sample, x, _SAMPLE_STEPS, Progress(), settings)
    if rough.stop is not Stop.FINISHED or not np.isfinite(rough.history[-1]):
        return nowhere
    # A move that the sample cannot tell from none may be a rare column's flight to infinity.
    assert rough.evaluation is not None
    evidence = (rough.x - x) ** 2 * np.abs(np.diag(rough.evaluation.hessian)) * smaller / rows
    x = np.where(evidence < 1, x, rough.x)
    here = objective.sample(larger, seed + 1, one_pass=True).hessian(x)
    basis, curved = scaling.whitening(here.hessian, objective.epsilon)
    if not curved.all():  # it missed a rare column, or there is a flat direction
        here = objective.hessian(x)
        basis, _ = scaling.whitening(here.hessian, objective.epsilon)
    x = x - basis @ (here.gradient @ basis)
    metric = basis @ basis.T
    enough = within / (_STEP_ERROR * np.sqrt(objective.size / larger))
    state, run = lbfgs.descend(objective, x, metric, _BFGS_STEPS, progress, enough)
    if not run.history[-1] <= value:
        return nowhere
    onward = state.candidate if run.stop is Stop.FINISHED else run.x
    onward = onward if np.isfinite(onward).all() else run.x
    return Run(onward, np.append(value, run.history), Stop.FINISHED), basis
