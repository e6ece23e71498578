"""Several Poisson regressions on the same features, learned online by one Newton step a window.

Rows of every array here are regressions. The first feature is the constant.
"""

import numpy as np

from policy_state.arrays import Floats

_MEMORY = 0.5 ** (1 / 2000)  # per window; what is forgotten returns to the prior
_OVERDISPERSION = 0.35
_LEVEL_PRIOR = 6.0  # events


def common_level(recent: Floats) -> Floats:
    """The factor by which everyone lately beat the forecast, from totals observed and expected.

    It is divided out before learning, so that weights explain who is busy and not when everyone is.
    """
    level: Floats = (recent[0] + _LEVEL_PRIOR) / (recent[1] + _LEVEL_PRIOR)
    return level


def newton_step(
    drift: Floats, information: Floats, firmness: Floats, features: Floats, observed: Floats, expected: Floats
) -> tuple[Floats, Floats]:
    """The change in the weights, and the information gathered so far.

    `drift` is how far the weights are from their prior, and `firmness` that prior's precision.
    """
    trust = 1 / (1 + _OVERDISPERSION * expected)
    # Leaning the curvature towards what was observed keeps a surprise from throwing the weights.
    curvature = trust * (0.7 * expected + 0.3 * observed)
    information = _MEMORY * information + (features * curvature[:, None]) @ features.T
    gradient = (trust * (observed - expected)) @ features.T - (1 - _MEMORY) * firmness * drift
    precision = information + firmness[:, None] * np.eye(len(features))
    step: Floats = np.linalg.solve(precision, gradient[:, :, None])[:, :, 0].astype(float)
    return step, information
