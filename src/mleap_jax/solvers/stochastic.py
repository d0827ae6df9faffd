"""Minibatch gradient descent: a user's Optax optimiser exactly, or an untuned one of ours."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, Floats, PyTree, bucket, with_present_settings
from ..objective import queries, rounding, scaling
from ..objective.active_set import least_subgradient
from ..objective.core import Ask, Objective
from ..objective.minibatches import Step, Trajectory, epoch_rows, minibatches
from ..objective.queries import Evaluate
from ..plan import Engine
from ..progress import Progress
from . import loop
from .checkpoint import Checkpoint
from .compiled import Pace
from .descent import MOMENTUM_DELAY, shrink
from .optimizers import Leaves, Optimizer
from .options import SGD
from .watch import Watch

_GROUPED_ROWS = 2**19  # short epochs run together, up to this many rows in all
_SHORTEST_EPOCH = 4096  # rows; a shorter one counts as this, so that a group stays small
# Where NumPy evaluates each epoch anyway, room for more would cost more to copy than it saves.
_EPOCHS_FOR_HOST = 8
_GIVEN_EPOCHS, _UNTUNED_EPOCHS = 100, 5000  # by default
_TUNING_ROWS = 20_000  # enough for a Hessian that only has to precondition
_RETUNING = 16  # each of the first so many epochs, and then one in so many
# Factors on the step size after an epoch that fails and one that succeeds, and its least share.
_BACKING_OFF, _RECOVERY, _LEAST_CAUTION = 3, 1.2, 1e-20
_CLOSE_ENOUGH = 1e-5  # the squared distance left, in standard errors
_UNDERSTATEMENT = 1e5  # by which a diagonal metric may miss that
_EXACT_FIT = 1e-30  # keeps the target above zero where every term vanishes
_EPOCH_REACH = 3  # whitened steps need only add up to so many times the whole way; more adds noise


class _Epochs:
    """Takes compiled blocks of steps through epochs whose order depends on their number alone."""

    def __init__(self, objective: Objective, batch_size: int, seed: int, grouped: bool) -> None:
        self.objective = objective
        self.seed = seed
        rows = epoch_rows(objective)
        self.batch_size = min(batch_size, rows)
        self._width = min(batch_size, bucket(rows))
        self.batches = -(-rows // self.batch_size)
        # A return to Python costs more than a short epoch does.
        room = _GROUPED_ROWS // max(bucket(rows), objective.size, _SHORTEST_EPOCH)
        grouped = grouped and objective.team.on_cpu and not objective.plan.streamed
        room = min(room, _EPOCHS_FOR_HOST) if objective.losses_on_host else room
        self.at_once = max(room, 1) if grouped else 1
        self._pace = Pace(objective.plan.gradient_work / self.batches, objective.lockstep)
        self._last = 1

    def stretches(self, numbers: range, longest: int | None) -> Iterator[range]:
        """The epochs to run together: at most `at_once`, and no more than take one block's time.

        They shorten towards the end, since nothing runs while the last one's losses are evaluated.
        """
        most = min(self.at_once, longest or self.at_once)
        while numbers:
            length = max(min(self._pace.steps // self.batches, most, -(-len(numbers) // 2)), 1)
            yield numbers[:length]
            numbers = numbers[length:]

    def no_ends(self) -> Floats:
        return np.zeros((self.at_once, self.objective.size))

    def run(self, numbers: Sequence[int], step: Step, x: Array, memory: PyTree) -> Trajectory:
        shuffles = [np.random.default_rng([self.seed, number]) for number in numbers]
        walk = Trajectory(x, memory, self.no_ends())
        for batches in minibatches(self.objective, shuffles, self._width, self.at_once):
            start = 0
            while start < batches.count:
                stop = batches.reach(start, self._pace.steps)
                # Staying one block ahead keeps the device busy while the next shuffle is drawn.
                before = walk
                walk = batches.fold(step, start, stop, walk)
                jax.block_until_ready(before.x)
                self._pace.took(self._last)
                self._last = stop - start
                start = stop
        return walk


@dataclass(frozen=True)
class _GivenStep:
    optimizer: Optimizer

    def working_form(self, x: Array) -> Leaves:
        return self.optimizer.leaves(x)

    def __call__(self, evaluate: Evaluate, x: Leaves, memory: PyTree) -> tuple[Leaves, PyTree]:
        return self.optimizer.step_by_leaf(x, memory, evaluate(x), evaluate)

    def estimate(self, x: Array, memory: PyTree) -> Array:
        return self.optimizer.estimate(x, memory)


class _Given(NamedTuple):
    x: Array
    memory: PyTree


class _Tuned(NamedTuple):
    """The state of a run with no optimiser. A checkpoint holds its fields in this order."""

    x: Floats
    gradient: Floats  # of all the rows, at x
    metric: Floats  # a guess at H⁻¹: its diagonal, or the whole matrix
    rate: np.float64
    caution: np.float64  # the share of `rate` in use
    velocity: Floats  # the last epoch's move
    streak: np.float64  # epochs since momentum was last dropped


@dataclass(frozen=True)
class _ReducedStep:
    """SVRG: the batch only has to estimate how the gradient has changed since the anchor."""

    def working_form(self, x: Array) -> Array:
        return x

    def __call__(self, evaluate: Evaluate, x: Array, anchor: _Tuned) -> tuple[Array, _Tuned]:
        batch = evaluate(x)
        gradient = batch.gradient - evaluate(anchor.x).gradient + anchor.gradient
        rates = anchor.caution * anchor.rate * anchor.metric
        x = x - (rates @ gradient if rates.ndim == 2 else rates * gradient)
        return (x if batch.l1 is None else shrink(x, rates * batch.l1)), anchor

    def estimate(self, x: Array, anchor: _Tuned) -> Array:
        return x


class _Epoch(NamedTuple):
    """Where one ended."""

    state: _Given | _Tuned
    x: Floats  # the estimate
    loss: float
    held_out_loss: float
    stop: loop.Stop | None = None


def solve(
    objective: Objective,
    x: Floats,
    options: SGD,
    value: float,
    seed: int,
    progress: Progress,
    watch: Watch,
) -> loop.Run:
    unbroken = options.optimizer is not None and options.checkpoint is None
    epochs = _Epochs(objective, options.batch_size, seed, grouped=unbroken)
    state: Any
    step: Step
    if options.optimizer is None:
        dense = objective.l1_mask is None and len(x) <= objective.plan.cheap_hessian
        metric = np.zeros((len(x),) * (1 + dense))
        one = np.float64(1)
        state = _Tuned(x, objective.gradient(x).gradient, metric, one, one, 0 * x, 0 * one)
        step = _ReducedStep()
        proceed = partial(_tuned_epochs, epochs)
        limit = _UNTUNED_EPOCHS
    else:
        optimizer = Optimizer(options.optimizer, objective.program.layout, objective.program.dtype)
        memory = objective.program.kernels.run(Engine.HOST, Optimizer.init, (optimizer,), x)
        state = _Given(x, memory)
        step = _GivenStep(optimizer)
        overlap = unbroken and objective.team.size == 1  # collectives must keep their order
        proceed = partial(_given_epochs, epochs, step, overlap)
        limit = _GIVEN_EPOCHS
    limit = limit if options.epochs is None else options.epochs
    history = [value]
    stop = None
    checkpoint = None
    watch.note(x, watch.held_out_loss(x))
    if options.checkpoint is not None:
        checkpoint = Checkpoint(options, objective, x, seed, watch)
        state, history, stop = checkpoint.resume(state, history, limit)
        x = x if len(history) == 1 else np.asarray(step.estimate(state.x, state[1]))
        if stop is loop.Stop.CALLED_OFF and not watch.calls_off(len(history) - 1, x, history[-1]):
            stop = None  # this call's callback wants more
    with closing(proceed(watch, state, range(len(history), limit + 1), history[-1])) as results:
        while stop is None and len(history) <= limit and not watch.has_lost_patience:
            ended = next(results)
            stop = ended.stop
            if stop is not loop.Stop.BLEW_UP:
                state = ended.state
                x = ended.x
                history.append(ended.loss)
                watch.note(x, ended.held_out_loss)
                if watch.calls_off(len(history) - 1, x, ended.loss):
                    stop = stop or loop.Stop.CALLED_OFF
            progress.advance(1, history[-1])
            if checkpoint is not None:
                last = stop is not None or len(history) > limit or watch.has_lost_patience
                checkpoint.save(state, history, stop, last)
    otherwise = loop.Stop.IMPATIENT if watch.has_lost_patience else loop.Stop.OUT_OF_STEPS
    return watch.result(x, history, stop or otherwise)


def _given_epochs(
    epochs: _Epochs,
    step: Step,
    overlap: bool,
    watch: Watch,
    state: _Given,
    numbers: range,
    loss: float,
) -> Generator[_Epoch]:
    """With `overlap`, the losses of each stretch of epochs are evaluated while the next runs."""

    def evaluated(ends: Array, count: int) -> tuple[Floats, ...]:
        points = np.array(ends)[:count]
        losses = _values(epochs.objective, ends, count)
        held_out = np.full(count, np.nan)
        if watch.held_out is not None:
            held_out = _values(watch.held_out, ends, count) / watch.held_out.count
        return points, np.where(np.isfinite(points).all(axis=1), losses, np.nan), held_out

    def start(helper: Executor, state: _Given) -> Iterator[tuple[Any, Any]]:
        for stretch in epochs.stretches(numbers, watch.patience):
            x, memory, ends = epochs.run(stretch, step, *state)
            state = _Given(x, memory)
            yield state, helper.submit(with_present_settings(evaluated), ends, len(stretch))

    with ThreadPoolExecutor(1) as helper:
        started = start(helper, state)
        if overlap and numbers:
            # Its kernels are compiled on one core while those of the steps are on another.
            helper.submit(with_present_settings(evaluated), epochs.no_ends(), 0)
            started = (earlier for earlier, _ in pairwise(chain(started, [(None, None)])))
        # The state is the stretch's last, so a checkpoint needs stretches of one epoch.
        for state, pending in started:
            for x, loss, held_out in zip(*pending.result()):
                stop = None if np.isfinite(loss) else loop.Stop.BLEW_UP
                yield _Epoch(state, x, loss, held_out, stop)


def _values(objective: Objective, points: Array, count: int) -> Floats:
    """At the first `count` of them."""
    if objective.losses_on_host or not (objective.team.on_cpu and objective.plan.traceable):
        return np.array([objective.value(x) for x in np.asarray(points)[:count]])
    return np.asarray(objective.compiled(_looped_values)(points, count))[:count]


def _looped_values(ask: Ask, points: jax.Array, count: jax.Array) -> jax.Array:
    def fill(k: jax.Array, values: jax.Array) -> jax.Array:
        return values.at[k].set(ask(queries.value, points[k]))

    return jax.lax.fori_loop(0, count, fill, jax.numpy.zeros(len(points)))


def _tuned_epochs(
    epochs: _Epochs, watch: Watch, state: _Tuned, numbers: range, loss: float
) -> Generator[_Epoch]:
    for number in numbers:
        state, loss, stop = _tuned_epoch(epochs, state, number, loss)
        yield _Epoch(state, state.x, loss, watch.held_out_loss(state.x), stop)


def _tuned_epoch(
    epochs: _Epochs, state: _Tuned, number: int, loss: float
) -> tuple[_Tuned, float, loop.Stop | None]:
    objective = epochs.objective
    if number < _RETUNING or number % _RETUNING == 0:
        state = _retune(epochs, state, number)
    # Momentum from epoch to epoch makes up for what a diagonal metric leaves ill-conditioned.
    push = (
        state.velocity * state.streak / (state.streak + MOMENTUM_DELAY) * (state.metric.ndim == 1)
    )
    x = np.asarray(epochs.run([number], _ReducedStep(), state.x + push, state).x)
    new = objective.gradient(x)
    margin = rounding.margin(new.magnitude, objective.epsilon)
    if not (
        new.value <= loss + margin and np.isfinite(new.gradient).all() and np.isfinite(new.value)
    ):
        caution = state.caution if push.any() else state.caution / _BACKING_OFF
        stuck = loop.Stop.FINISHED if caution < _LEAST_CAUTION else None
        return state._replace(caution=caution, streak=0 * state.streak), loss, stuck
    slope = least_subgradient(x, new)
    dense = state.metric.ndim == 2
    left = slope @ state.metric @ slope if dense else _UNDERSTATEMENT * state.metric @ slope**2
    enough = _CLOSE_ENOUGH * min(1.0, float(new.magnitude) / objective.count) + _EXACT_FIT
    done = left <= enough or np.array_equal(x, state.x) or new.value < rounding.RUNAWAY
    state = state._replace(
        x=x,
        gradient=new.gradient,
        caution=np.minimum(_RECOVERY * state.caution, 1),
        velocity=x - state.x,
        streak=state.streak + 1,
    )
    return state, float(new.value), loop.Stop.FINISHED if done else None


def _retune(epochs: _Epochs, state: _Tuned, number: int) -> _Tuned:
    """Take the metric from a sample, and the step size from the worse of two batches."""
    objective = epochs.objective
    x = state.x
    sample = objective
    if objective.facts.rows > 2 * _TUNING_ROWS:
        sample = objective.sample(_TUNING_ROWS, epochs.seed + number)
    if state.metric.ndim == 2:
        hessian = sample.hessian(x).hessian
        if sample is not objective and not np.diag(hessian).all():  # it missed a rare column
            hessian = objective.hessian(x).hessian
        root = scaling.whitening(hessian, objective.epsilon)[0]
        metric: Floats = root @ root.T
    else:
        root = scaling.units(objective, x)
        metric = root**2

    def product(batch: Objective, vector: Floats) -> Floats:
        if root.ndim == 2:
            return root.T @ batch.product(x, root @ vector)
        return root * batch.product(x, root * vector)

    batches = (objective.sample(epochs.batch_size, epochs.seed + number + k) for k in range(2))
    steepest = max(scaling.steepest_curvature(partial(product, b), len(x)) for b in batches)
    rate = min(0.5 / steepest, _EPOCH_REACH / epochs.batches) if root.ndim == 2 else 0.5 / steepest
    return state._replace(metric=metric, rate=np.float64(rate))
