"""Caches that die with their owners, and that together never hold more than a set number."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Budget:
    """Room for `size` entries among any number of caches. The least recently used goes first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.lock = threading.RLock()
        self.recent: OrderedDict[weakref.ref[_Entry], None] = OrderedDict()


# Each executable holds a few hundred of the 65,530 memory maps that Linux allows a process.
EXECUTABLES = Budget(64)


class _Entry(Generic[T]):
    def __init__(self, home: dict[Hashable, "_Entry[T]"], key: Hashable) -> None:
        self.home = home
        self.key = key
        self.value: T | None = None
        self.building = threading.RLock()


class Cache(Generic[T]):
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._entries: dict[Hashable, _Entry[T]] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The entry for `key`. Of several threads that miss it, one builds and the rest wait."""
        recent = self._budget.recent
        with self._budget.lock:
            entry = self._entries.get(key)
            if entry is None:
                entry = self._entries[key] = _Entry(self._entries, key)
                recent[weakref.ref(entry)] = None
            recent.move_to_end(weakref.ref(entry))
            while len(recent) > self._budget.size:
                oldest = recent.popitem(last=False)[0]()
                if oldest:
                    del oldest.home[oldest.key]
        with entry.building:
            if entry.value is None:
                entry.value = build()
            return entry.value
