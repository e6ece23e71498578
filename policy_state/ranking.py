"""Take the best k in linear time."""

import numpy as np

from policy_state.arrays import Floats, Rows, no_rows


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
