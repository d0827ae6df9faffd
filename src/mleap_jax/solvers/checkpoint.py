"""SGD's state between two epochs, as one `.npz` file with no pickle in it."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import archives
from ..common import Array, Floats, PyTree
from ..objective.core import Objective
from ..objective.generic import generic
from ..objective.minibatches import keyed_losses
from ..objective.queries import ArrayEvaluation, Evaluation
from ..trees import is_key
from .loop import Stop
from .optimizers import Optimizer, Transformation
from .options import SGD
from .watch import Watch

FORMAT_VERSION = 1
_SHARE_OF_TIME = 0.1  # the most of a run that goes on writing
# Format 1 fixes these: the step counts at which an optimiser is tried, and a second point's offset.
_STEP_COUNTS, _OFFSET = (0, 0, 0, 100, 10_000, 1_000_000), 0.01
_ROWS_SUMMED = 1000  # at most, which it fixes too
_AGREEMENT, _AGREEMENT_NEAR_ZERO = 1e-9, 1e-13  # another machine may round differently
_ROUNDINGS = 10  # of the rows' precision, which is the coarser allowance in float32


class Checkpoint:
    def __init__(
        self, options: SGD, objective: Objective, start: Floats, seed: int, watch: Watch
    ) -> None:
        assert options.checkpoint is not None
        self._team = objective.team
        self._watch = watch
        self.path = Path(options.checkpoint)
        if self._team.distributed:
            self.path = self.path.with_name(f"{self.path.name}.{jax.process_index()}")
        self._due = 0.0
        self._rounding = _ROUNDINGS * objective.epsilon
        self._column_sums, self._column_sizes = _of_columns(objective)
        here = objective.gradient(start)
        # Functions have no stable identity, so the model and optimiser are known by what they do.
        self._identity = {
            "data shape": np.ravel([(t.rows.length, t.rows.table.width) for t in objective.data]),
            "set of parameters": np.array(" ".join(objective.program.layout.names)),
            "batch size or seed": np.array([options.batch_size, seed]),
            "optimiser": _behaviour(options.optimizer, objective),
            "start": start,
            "model or data": np.append(
                here.gradient, [here.value, objective.value(start + _OFFSET)]
            ),
            # A file that lacks one of these comes from a run that had none.
            "validation set": _on_held_out(watch, start),
            "use of random keys": np.array(keyed_losses(objective, start + _OFFSET)),
        }

    def resume(
        self, state: PyTree, history: list[float], limit: int
    ) -> tuple[PyTree, list[float], Stop | None]:
        """What the file holds, or what was passed if there is no file yet."""
        stop = None
        with self._team.together():
            if not self.path.parent.is_dir():
                raise ValueError(f"The folder of the checkpoint {self.path} does not exist.")
            if self.path.exists():
                state, history, stop = self._read(state)
            if len(history) - 1 > limit:
                raise self._refusal(f"is already at epoch {len(history) - 1}, past `epochs`")
        epochs = self._team.gather(len(history)) if self._team.distributed else [0]
        if min(epochs) != max(epochs):
            raise self._refusal(
                "is at another epoch than another process's; copy one over the rest"
            )
        return state, history, stop

    def _read(self, like: PyTree) -> tuple[PyTree, list[float], Stop | None]:
        try:
            stored = archives.read(self.path)
            version = int(stored["version"])
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise self._refusal("is truncated, damaged or not a checkpoint") from error
        if version != FORMAT_VERSION:
            raise self._refusal(f"has format version {version}, not {FORMAT_VERSION}")
        for what, expected in self._identity.items():
            if "history" in stored and not _agree(
                stored.get(what, np.empty(0)), expected, self._rounding
            ):
                raise self._refusal(f"comes from another {what}")
        # In float32, a small column's part in the gradient hides in a large one's rounding.
        sums = stored.get("column sums", self._column_sums)
        allowed = self._rounding * self._column_sizes
        if sums.shape != allowed.shape or (np.abs(sums - self._column_sums) > allowed).any():
            raise self._refusal("comes from another model or data")
        if not {"history", "stop", *self._watch.arrays} <= stored.keys():
            raise self._refusal("is truncated, damaged or not a checkpoint")
        leaves, structure = jax.tree.flatten(like)
        saved = [stored.get(f"state {k}") for k in range(len(leaves))]
        if any(s is None or s.shape != _plain(leaf).shape for s, leaf in zip(saved, leaves)):
            raise self._refusal("comes from another optimiser")
        state = jax.tree.unflatten(structure, map(_restored, saved, leaves))
        self._watch.restore(stored)
        return state, list(stored["history"]), Stop.__members__.get(str(stored["stop"]))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} {reason}. It has been left as it is: "
            "remove it or name another file to start afresh."
        )

    def save(self, state: PyTree, history: list[float], stop: Stop | None, last: bool) -> None:
        began = time.monotonic()
        if began < self._due and not last and not self._team.distributed:
            return
        contents: dict[str, Any] = {
            f"state {k}": _plain(v) for k, v in enumerate(jax.tree.leaves(state))
        }
        contents |= self._identity | self._watch.arrays
        contents |= {
            "version": FORMAT_VERSION,
            "column sums": self._column_sums,
            "history": history,
            "stop": stop.name if stop else "",
        }
        with self._team.together():
            archives.write(self.path, contents)
        self._due = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _behaviour(transformation: Transformation | None, objective: Objective) -> Array:
    """Where the optimiser goes on a fixed bowl, at once and with its step counts wound on."""
    if transformation is None:
        return np.empty(0)
    optimizer = Optimizer(transformation, objective.program.layout)

    def bowl(x: Array) -> ArrayEvaluation[Array]:
        return Evaluation(5 * x @ x, 5 * x @ x, 10 * x, x[:, None][:, :0])

    def wound_on(leaf: Array, steps: int) -> Array:
        return leaf + steps if leaf.shape == () and leaf.dtype == np.int32 else leaf

    x = np.linspace(1, 2, objective.size)
    memory = optimizer.init(x)
    step = jax.jit(lambda x, m: optimizer.step(x, m, bowl(x), bowl))
    path = []
    for steps in _STEP_COUNTS:
        x, memory = step(
            x, jax.tree.map(lambda leaf, k=steps: wound_on(jax.numpy.asarray(leaf), k), memory)
        )
        path.append(np.asarray(x)[[0, -1]] - [1, 2])
    return np.array(path)


def _of_columns(objective: Objective) -> Floats:
    """For each column that is read, a weighted sum over some rows, and the same without signs."""
    found = [np.empty((2, 0))]
    for term in objective.data:
        table = term.rows.table
        nll = term.formula.nll
        counted = np.arange(table.rows) if table.weights is None else np.flatnonzero(table.weights)
        if not term.section.joint:
            table = table.take(counted[:: len(counted) // _ROWS_SUMMED + 1])
        for k in (nll.dense or nll).columns_read_as_floats:
            values = np.atleast_1d(np.asarray(table.columns[k]))
            if k in table.sparse:
                values = table.sparse[k][values.ravel()]
            elif values.size:
                values = np.nan_to_num(values.reshape(len(values), -1), posinf=0, neginf=0)
            factors = generic(values.shape[0])
            found.append(np.reshape([factors @ values, factors @ abs(values)], (2, -1)))
    return np.hstack(found)


def _on_held_out(watch: Watch, start: Floats) -> Floats:
    if watch.held_out is None:
        return np.empty(0)
    return np.array([watch.held_out_loss(start + k * _OFFSET) for k in range(2)])


def _plain(leaf: Array) -> Array:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _restored(saved: Any, like: Array) -> Array:
    if is_key(like):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))
    dtype = np.asarray(like).dtype
    # A file has only the bytes of a bfloat16, and may have float64 for a run in float32.
    return saved.view(dtype) if saved.dtype.kind == "V" else saved.astype(dtype)


def _agree(stored: Array, expected: Array, rounding: float) -> bool:
    if stored.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(stored, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    atol = max(_AGREEMENT_NEAR_ZERO, rounding) * largest
    return bool(np.allclose(stored, expected, rtol=_AGREEMENT, atol=atol, equal_nan=True))
