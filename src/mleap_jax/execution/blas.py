"""Keeping BLAS's threads asleep. Once woken they spin for about 0.1 s, on cores that XLA needs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # which searches the loaded libraries
_turn = threading.RLock()  # the limit is global, so blocks that overlap would fail to restore it


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _turn, _controller().limit(limits=1, user_api="blas"):
        yield
