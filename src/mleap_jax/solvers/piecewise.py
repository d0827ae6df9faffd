"""Newton's method for a loss with kinks: Fletcher's Sℓ₁QP, Practical Methods of Optimization, 14.4.

Each step minimises a model that keeps the kinks, so one step solves a quantile regression.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..objective import rounding
from ..objective.piecewise import Piecewise
from ..progress import Progress
from . import absolute, loop, newton
from .absolute import Minimum
from .local_model import LocalModel

# Levenberg's damping: where it starts after a poor step, its factor, and its range.
_FIRST_DAMPING, _DAMPING_FACTOR, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 10, 1e-7, 1e12
_SHORTENING, _TRIALS = 4, 3  # of a step that fails, before it is solved for again
_GOOD = 0.25  # the actual gain over the predicted, at which the damping is eased
_STEADY = 0.1  # of a multiplier's distance from ±1, by which the last step may change it


class Ending(NamedTuple):
    """The last model, and the signs at its minimum."""

    model: LocalModel
    signs: Floats


def solve(
    piecewise: Piecewise, x: Floats, steps: int, progress: Progress
) -> tuple[loop.Run, Ending | None]:
    """With no `Ending` unless it has come to rest."""
    objective = piecewise.objective
    model = LocalModel(piecewise, x)
    history = [objective.value(x)]
    damping = 0.0
    crossed = False

    def run(x: Floats, stop: loop.Stop = loop.Stop.FINISHED) -> loop.Run:
        return loop.Run(x, np.array(history), stop)

    while model.finite and damping < _MOST_DAMPING and history[-1] > rounding.RUNAWAY:
        least = newton.STALL_ROUNDING * objective.epsilon * model.here.magnitude
        proposal = _proposal(model, damping, least)
        if proposal is None:
            damping = max(_DAMPING_FACTOR * damping, _FIRST_DAMPING)
            continue
        found, gain = proposal
        signs = model.signs(found.signs)
        least = least + model.error(found.signs)
        if gain <= least and model.on_ridges.any() and not crossed:  # their other side falls
            other = np.where(model.on_ridges, -signs.of_kinks, signs.of_kinks)
            model = LocalModel(piecewise, model.x, signs._replace(of_kinks=other))
            crossed = True
            continue
        if gain <= least and _are_steady(model.guess, found.signs):
            x = model.moved(found.step, found.signs)
            value = objective.value(x)
            if value <= history[-1] + least:
                history[-1] = value if len(history) > 1 else history[-1]
                return run(x), Ending(model, found.signs)
        if len(history) > steps:
            return run(model.x, loop.Stop.OUT_OF_STEPS), None
        agreement = 0.0
        value = history[-1]
        unseen = gain <= least + rounding.margin(model.here.magnitude, objective.epsilon)
        for x, share in _trials(piecewise, model, found):
            fall = history[-1] - (tried := objective.value(x))
            if fall >= (-least if unseen else newton.ACCEPTED * share * gain):
                agreement = share if unseen else fall / gain
                value = tried
                break
        if agreement:
            del model  # before the next takes as much memory again
            model = LocalModel(piecewise, x, signs)
            crossed = crossed and unseen
        if agreement > _GOOD:
            damping = damping / _DAMPING_FACTOR * (damping > _LEAST_DAMPING)
        else:
            damping = max(_DAMPING_FACTOR * damping, _FIRST_DAMPING)
        history.append(value)
        progress.advance(1, value)
    return run(model.x), None


def _are_steady(before: Floats, after: Floats) -> bool:
    """Whether the model had the right signs. One still closing in on ±1 may end an interval."""
    return bool((np.abs(after - before) <= _STEADY * (1 - np.abs(after))).all())


def _proposal(model: LocalModel, damping: float, least: float) -> tuple[Minimum, float] | None:
    """With its gain. Near the end the last step's kinks are the right ones, and need no search."""
    exact = model.problem(damping, convex=False)
    found = absolute.on_kinks(exact, Minimum(np.zeros(len(model.x)), model.guess))
    if found and not found.cornered and (gain := exact.gain(found.step)) >= -least:
        return found, gain
    found = absolute.minimise(convex := model.problem(damping, convex=True))
    return found and (found, convex.gain(found.step))


def _trials(
    piecewise: Piecewise, model: LocalModel, found: Minimum
) -> Iterator[tuple[Floats, float]]:
    """Points to try in turn, each with its share of the step."""
    logarithmic = piecewise.objective.logarithmic
    x = model.moved(found.step, found.signs)
    longest = np.abs(x - model.x)[logarithmic].max(initial=loop.LONGEST_LOG_STEP)
    share = loop.LONGEST_LOG_STEP / longest
    if share == 1:
        yield x, 1.0
        back = model.correction(piecewise.linearised(x), found.signs)
        if 0 < np.linalg.norm(back) < np.linalg.norm(found.step):
            yield model.moved(found.step + back, found.signs), 1.0
        share /= _SHORTENING
    for part in share / _SHORTENING ** np.arange(_TRIALS):
        yield model.x + part * (x - model.x), part
