"""The devices of a fit, and agreement among the processes that hold them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..common import Array, Floats, PyTree, full_precision
from ..memory import aligned
from . import resident

Device: TypeAlias = Any  # `jax.Device`, which comes from C++ with no type of its own
_MESSAGE_BYTES = 1024  # of an error, as it is passed to the other processes


class Team:
    """`devices=`, checked. None stands for JAX's default device."""

    def __init__(self, devices: Sequence[Device] | None) -> None:
        if devices is not None:
            valid = isinstance(devices, Sequence | np.ndarray) and len(devices) > 0
            if not valid or not all(isinstance(device, jax.Device) for device in devices):
                raise TypeError("`devices` must be a list of devices, such as jax.devices().")
            if len(set(devices)) < len(devices):
                raise ValueError("`devices` names a device twice.")
        self.devices = None if devices is None else tuple(devices)
        self.size = len(self.devices or [None])
        self._mine = [d for d in self.devices or () if d.process_index == jax.process_index()]
        self.local = len(self._mine) if self.devices else 1
        self.distributed = self.local < self.size
        if not self.local:
            raise ValueError("`devices` holds none of this process's devices.")

    @cached_property
    def first(self) -> Device:
        """Of this process's own, since those of another cannot be addressed."""
        chosen = self._mine[0] if self._mine else jax.default_device.value
        return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]

    @property
    def local_devices(self) -> list[Device]:
        return self._mine or [self.first]

    @cached_property
    def on_cpu(self) -> bool:
        return bool(self.first.platform == "cpu")

    @property
    def free_memory(self) -> float | None:
        """The bytes that every accelerator has free, or has kept for this fit; None on a CPU."""
        if self.on_cpu:
            return None
        stats = [device.memory_stats() or {} for device in self.local_devices]
        free = min(each.get("bytes_limit", np.inf) - each.get("bytes_in_use", 0) for each in stats)
        return -self.largest(-free - resident.bytes_kept())

    @cached_property
    def sharding(self) -> NamedSharding:
        # Mesh, not make_mesh, whose explicit axes make ordinary user code raise.
        return NamedSharding(Mesh(np.array(self.devices), "rows"), PartitionSpec("rows"))

    def place(self, rows: PyTree) -> PyTree:
        """Split this process's rows evenly over its devices."""
        if self.distributed:
            return jax.make_array_from_process_local_data(self.sharding, rows)
        rows = jax.tree.map(aligned, rows) if self.on_cpu else rows
        if self.devices is None:  # on a CPU, XLA reads NumPy's memory as it is
            return rows if self.on_cpu else jax.device_put(rows)
        return jax.device_put(rows, self.sharding if self.size > 1 else self.first)

    @property
    def is_remote(self) -> bool:
        """Whether an array must be copied for its devices to read it."""
        return self.size > 1 or not self.on_cpu

    def keep(self, rows: PyTree) -> PyTree:
        """`place`, for what is used again: nothing is sent that is there already."""
        if self.distributed or not self.is_remote:
            return self.place(rows)
        return self._kept(rows, self.sharding if self.size > 1 else self.first, self.place)

    def share(self, arrays: PyTree) -> PyTree:
        """The same, with a whole copy on every device."""
        if not self.is_remote:
            return arrays
        where = self._everywhere if self.size > 1 else self.first
        return self._kept(arrays, where, partial(jax.device_put, device=where))

    def _kept(self, arrays: PyTree, where: Hashable, send: Callable[[Array], jax.Array]) -> PyTree:
        def kept(array: Array) -> jax.Array:
            is_sent = isinstance(array, jax.Array)
            return send(array) if is_sent else resident.copy_of(np.asarray(array), where, send)

        return jax.tree.map(kept, arrays)

    @cached_property
    def _everywhere(self) -> NamedSharding:
        return NamedSharding(self.sharding.mesh, PartitionSpec())

    def gather(self, value: np.ndarray | float) -> np.ndarray:
        """`value` from the process of every device, stacked."""
        mine = np.repeat(np.asarray(value)[None], self.local, axis=0)
        if not self.distributed:
            return mine
        return np.asarray(jax.jit(_same, out_shardings=self._everywhere)(self.place(mine)))

    def total(self, value: np.ndarray | float) -> np.ndarray | float:
        return self.gather(value / self.local).sum(0) if self.distributed else value

    def largest(self, value: float) -> float:
        return self.gather(value).max() if self.distributed else value

    def check_agreement(self, start: Floats, width: int) -> None:
        if self.distributed:
            seen = self.gather(np.array([len(start), width, start.sum(), start @ start]))
            if (seen != seen[0]).any():
                raise ValueError("Every process must pass the same `init`, and rows of one shape.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in this block on any process raises on all, so that none is left waiting."""
        if not self.distributed:
            yield
            return
        try:
            yield
        except Exception as error:
            self._first_message(f"process {jax.process_index()}: {error}")
            raise
        message = self._first_message("")
        if message:
            raise ValueError(f"Bad input on {message}")

    def _first_message(self, message: str) -> str:
        encoded = np.frombuffer(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
        messages = (row.tobytes().decode(errors="ignore").strip() for row in self.gather(encoded))
        return next(filter(None, messages), "")


@contextmanager
def working_on(devices: Sequence[Device] | None) -> Iterator[None]:
    """`full_precision`, with whatever is not split over `devices` on the first of them."""
    device = jax.default_device.value if devices is None else Team(devices).first
    with full_precision(), jax.default_device(device):
        yield


def _same(value: jax.Array) -> jax.Array:
    return value
