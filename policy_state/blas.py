"""BLAS rounds differently on different numbers of threads, and one changed bit can change a choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries(module: str) -> list[Any]:
    """Looked up anew for each module, because importing it may have loaded another library."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def one_thread(user: object) -> Iterator[None]:
    """Like `threadpool_limits(1)`, but cheap enough to enter in every window."""
    libraries = _libraries(type(user).__module__)
    before = [(library, threads) for library in libraries if (threads := library.get_num_threads()) != 1]
    for library, _ in before:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, threads in before:
            library.set_num_threads(threads)
