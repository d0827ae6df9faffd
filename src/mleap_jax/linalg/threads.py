"""Keeping BLAS's threads asleep. Once woken they spin for about 0.1 s, on cores that XLA needs."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_THREADED_WIDTH = 1000  # on a smaller matrix threads gain little, and on a busy machine lose
_in_charge = threading.Lock()


@cache
def _controller(has_scipys: bool) -> ThreadpoolController:
    """It searches the loaded libraries, which SciPy's own BLAS joins when it is first used."""
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so a block that begins within another leaves it alone."""
    with ExitStack() as stack:
        if _in_charge.acquire(blocking=False):
            stack.callback(_in_charge.release)
            controller = _controller("scipy.linalg" in sys.modules)
            stack.enter_context(controller.limit(limits=1, user_api="blas"))
        yield


def threads_for(width: int) -> AbstractContextManager[None]:
    """As many as repay waking, for work whose largest dense matrix is so wide."""
    return one_blas_thread() if width < _THREADED_WIDTH else nullcontext()
