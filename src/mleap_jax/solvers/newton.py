"""A trust region on the exact Hessian."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array
from ..objective import queries, rounding
from ..objective.face import Smooth
from ..objective.queries import Evaluation
from ..progress import Progress
from . import loop

_LONGEST_LOG_STEP = 8.0  # a longer one could leap onto the plateau beside a constraint's limit


class Temper(NamedTuple):
    """How to behave where the loss is not convex. No one choice finds every optimum."""

    first_step: Array  # as a share of Newton's
    dives: Array  # follow negative curvature; otherwise use its absolute value
    scaled: Array  # measure steps by the largest curvature that each coordinate has shown


TEMPERS = (
    Temper(0.01, False, True),
    Temper(1.0, True, True),
    Temper(0.03, True, True),
    Temper(0.3, False, False),
    Temper(0.002, False, True),
    Temper(0.2, True, False),
)


class Settings(NamedTuple):
    basis: Array  # columns span the moves allowed; a zero column stands for none
    reach: Array  # the longest step in each coordinate
    numbers: Array  # epsilon, noise, enough and the temper; each array passed costs microseconds


class State(NamedTuple):
    settings: Settings
    x: Array
    here: Evaluation
    candidate: Array
    scale: Array
    # The radius, the length of the proposed step and its predicted gain; the steps at rounding
    # level that brought no quadratic convergence; and those taken where the loss is not convex.
    tallies: Array
    done: Array

    @property
    def trial(self) -> tuple[Array, Array]:
        return self.candidate, self.settings.basis

    @property
    def wandered(self) -> Array:
        return self.tallies[..., -1]

    @property
    def loss(self) -> Array:
        return self.here.value


def settings(
    objective: Smooth,
    basis: Array | None = None,
    noise: float = 0.0,
    enough: float = 0.0,
    temper: Temper = TEMPERS[0],
) -> Settings:
    """`noise` is the measured error in the loss; 0 estimates it, in the identity basis only.

    The solver stops `enough` standard errors from the minimum, or else at rounding level.
    """
    size, noise = objective.size, noise if basis is None else max(noise, 1e-300)
    basis = np.eye(size) if basis is None else np.pad(basis, ((0, 0), (0, size - basis.shape[1])))
    reach = np.where(objective.constrained, _LONGEST_LOG_STEP, np.inf)
    return Settings(basis, reach, np.array([objective.epsilon, noise, enough, *temper]))


def init(settings: Settings, x: Array) -> State:
    here = loop.unevaluated(len(x), hessian=True)
    return State(settings, x, here, x, np.zeros(len(x)), np.zeros(5), np.False_)


def tell(state: State, new: Evaluation) -> State:
    basis, reach, (epsilon, noise, enough, *chosen) = state.settings
    temper = Temper(chosen[0], chosen[1] > 0, chosen[2] > 0)
    last_radius, last_length, last_gain, stale, wandered = state.tallies
    first, finite = jnp.isinf(state.here.value), loop.all_finite(new)

    def resolution(x: Array, evaluation: Evaluation) -> Array:
        sharpness = jnp.sqrt(jnp.abs(jnp.diag(evaluation.hessian)))
        return jnp.where(
            noise > 0, 0, jnp.minimum(rounding.resolution(x, sharpness, epsilon), 1e-3)
        )

    blur = noise + rounding.blur(state.here.magnitude, epsilon, resolution(state.x, state.here))
    change = loop.loss_change(state.here, new, state.x, state.candidate, blur)
    agreement = jnp.where(finite, -change / last_gain, -1)
    accept = first | (agreement > 1e-4)
    x, here = loop.choose(accept, (state.candidate, new), (state.x, state.here))

    diagonal = jnp.sqrt(jnp.abs(jnp.diag(here.hessian)))
    scale = jnp.maximum(state.scale, jnp.where(diagonal > 1e-20, diagonal, 0))
    unit = jnp.where(temper.scaled & (scale > 0), scale, 1)
    curvature, axes = jnp.linalg.eigh(here.hessian / unit / unit[:, None])
    slope = here.gradient @ basis / unit @ axes
    floor = jnp.maximum(4 * epsilon * jnp.abs(curvature).max(), 1e-100)
    concave = curvature < -1e3 * floor
    downward = temper.dives & concave
    curvature = jnp.where(downward, curvature, jnp.maximum(jnp.abs(curvature), floor))

    natural = jnp.linalg.norm(
        slope / jnp.maximum(jnp.abs(curvature), 1e-3 * jnp.abs(curvature).max())
    )
    natural *= jnp.where(concave.any(), temper.first_step, 1)
    radius = jnp.select(
        [first, agreement > 0.75, agreement > 0.25],
        [
            jnp.where(natural < 1e30, natural, 1.0),
            jnp.maximum(last_radius, 2 * last_length),
            last_radius,
        ],
        last_length / 3,
    )
    step = _trust_step(curvature, slope, jnp.maximum(radius, 1e-100))
    move = basis @ (axes @ step / unit)
    shortening = jnp.minimum(1, jnp.min(reach / jnp.abs(move)))
    step, candidate = step * shortening, x + move * shortening
    gain = -step @ (slope + curvature * step / 2)

    rounded = epsilon * here.magnitude + 1e-45
    stale = jnp.where(gain > 100 * rounded, 0, stale + (gain > last_gain / 10))
    distance = jnp.sqrt(slope**2 @ (1 / jnp.abs(curvature)))
    target = jnp.maximum(jnp.sqrt(epsilon * rounded) * 30, resolution(x, here) / 2)
    arrived = ~downward.any() & (distance <= jnp.maximum(enough, target))
    stuck = (stale > 3) | jnp.all(candidate == x) | ~jnp.isfinite(gain)
    done = arrived | stuck | (here.value < rounding.RUNAWAY) | (first & ~finite)
    tallies = jnp.stack([radius, jnp.linalg.norm(step), gain, stale, wandered + concave.any()])
    return State(state.settings, x, here, candidate, scale, tallies, done)


def _trust_step(curvature: Array, slope: Array, radius: Array) -> Array:
    """Minimise a diagonal quadratic within `radius`, by Moré and Sorensen's iteration."""
    lifted = curvature - jnp.minimum(curvature.min(), 0)

    def refine(_: int, shift: Array) -> Array:
        step = slope / (lifted + shift)
        length = jnp.linalg.norm(step)
        correction = (length / radius - 1) / ((step / length) ** 2 @ (1 / (lifted + shift)))
        return jnp.where(length > radius, shift + correction, shift)

    lower_bound = jnp.maximum(jnp.max(jnp.abs(slope) / radius - lifted), 1e-200)
    step = -slope / (lifted + lax.fori_loop(0, 6, refine, lower_bound))
    # At a saddle the slope may have no part along the way down, so go there with what is left.
    spare = jnp.sqrt(jnp.maximum(radius**2 - step @ step, 0) + step**2)
    lowest = (jnp.arange(len(step)) == jnp.argmin(curvature)) & (curvature < 0)
    return jnp.where(lowest, jnp.where(slope > 0, -spare, spare), step)


METHOD = loop.Method(queries.curvature, tell, packs=True)


def default_steps(objective: Smooth) -> int:
    per_step = objective.size * (objective.work + 10 * objective.size**2)
    return int(min(max(2e10 / max(per_step, 1), 300), 20_000))


def solve(
    objective: Smooth, x: Array, steps: int, progress: Progress, chosen: Settings
) -> loop.Run:
    state, run = loop.run(objective, METHOD, init(chosen, x), steps, progress)
    here = Evaluation(*(np.asarray(part) for part in state.here[:4]))
    return run._replace(
        evaluation=here, basis=chosen.basis, wandered=int(np.asarray(state.tallies)[-1])
    )
