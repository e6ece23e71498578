"""Score a large table a piece at a time, so that temporaries stay in the processor's cache."""

from collections.abc import Callable

import numpy as np

from policy_state.arrays import Floats


def in_blocks(size: int, rows_per_block: int, score: Callable[[slice], Floats]) -> Floats:
    scores = np.empty(size)
    for start in range(0, size, rows_per_block):
        block = slice(start, start + rows_per_block)
        scores[block] = score(block)
    return scores
