"""BLAS rounds differently on different numbers of threads, and one changed bit can change a choice."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from threading import RLock

from threadpoolctl import ThreadpoolController

# The limit is the whole process's, so a thread that left would lift it under one that is still computing.
_turn = RLock()


@cache
def _libraries(module: str) -> ThreadpoolController:
    """Looked up anew for each module, because importing it may have loaded another library."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread(user: object) -> Iterator[None]:
    """Like `threadpool_limits(1)`, but safe on any of a worker's threads, and cheap enough for every window."""
    libraries = _libraries(type(user).__module__)
    with _turn:
        is_limited = all(library.num_threads == 1 for library in libraries.lib_controllers)
        # threadpoolctl obeys only the thread that first set a limit, until that thread leaves this `with`.
        with nullcontext() if is_limited else libraries.limit(limits=1):
            yield
