"""Keeping BLAS's threads asleep. Once woken they spin for about 0.1 s, on cores that XLA needs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # which searches the loaded libraries
_in_charge = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so a block that begins within another leaves it alone."""
    with ExitStack() as stack:
        if _in_charge.acquire(blocking=False):
            stack.callback(_in_charge.release)
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
        yield
