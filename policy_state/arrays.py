"""The array types that pass between modules, and the few operations on them that every policy needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from threading import RLock
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Rows = Ints  # positions in the account table


def no_rows() -> Rows:
    return np.empty(0, np.int64)


def no_floats() -> Floats:
    return np.empty(0)


def no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


def as_builtins(value: Any) -> Any:
    """Plain data. Settings from a sweep over `np.logspace` arrive as NumPy's numbers, which msgspec refuses."""
    return msgspec.to_builtins(value, enc_hook=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def top_k(scores: Floats, k: int, rng: np.random.Generator) -> Rows:
    """The rows of the k highest scores, in row order. Ties are drawn at random; -inf is never taken."""
    if k <= 0:
        return no_rows()
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    above = np.flatnonzero(scores > threshold)
    if threshold == -np.inf:
        return above
    tied = np.flatnonzero(scores == threshold)
    drawn = rng.choice(len(tied), min(k - len(above), len(tied)), replace=False, shuffle=False)
    return np.sort(np.concatenate([above, tied[drawn]]))


def in_blocks(size: int, rows_per_block: int, score: Callable[[slice], Floats]) -> Floats:
    """Score a large table a piece at a time, so that temporaries stay in the processor's cache."""
    scores = np.empty(size)
    for start in range(0, size, rows_per_block):
        block = slice(start, start + rows_per_block)
        scores[block] = score(block)
    return scores


# The limit is the whole process's, so a thread that left would lift it under one that is still computing.
_turn = RLock()


@cache
def _libraries(module: str) -> ThreadpoolController:
    """Looked up anew for each module, because importing it may have loaded another library."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread(user: object) -> Iterator[None]:
    """Keep BLAS to one thread. It rounds differently on more, and one changed bit can change a choice.

    Unlike `threadpool_limits(1)`, this is safe on any of a worker's threads, and cheap enough for every window.
    """
    libraries = _libraries(type(user).__module__)
    with _turn:
        is_limited = all(library.num_threads == 1 for library in libraries.lib_controllers)
        # threadpoolctl obeys only the thread that first set a limit, until that thread leaves this `with`.
        with nullcontext() if is_limited else libraries.limit(limits=1):
            yield
