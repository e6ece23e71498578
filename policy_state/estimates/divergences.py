"""Upper confidence bounds from Kullback-Leibler divergences: the largest mean within `budget` of the one seen."""

import numpy as np

from policy_state.arrays import Floats

_NEWTON_STEPS = 5  # from these starting points, enough for an error under 1e-9
_BISECTIONS = 20
_TINY = 1e-12


def bernoulli_upper(means: Floats, budgets: Floats) -> Floats:
    """Valid for any reward in [0, 1]."""
    upper: Floats = np.where(means < 1, -np.expm1(-budgets), 1.0)  # exact at a mean of 0, which is the usual case
    inside = np.flatnonzero((means > 0) & (means < 1))
    m, budget = means[inside], np.maximum(budgets[inside], _TINY)
    miss = 1 - m
    target = budget - m * np.log(m) - miss * np.log1p(-m)
    # In y = -ln(1 - q) the divergence is convex and has no pole, so Newton's method descends from any upper bound.
    start = m + np.minimum(np.sqrt(budget * np.minimum(0.5, 2 * miss)), _poisson_margin(m, budget))
    with np.errstate(divide="ignore"):
        y = np.minimum(-np.log1p(-np.minimum(start, 1)), target / miss)
    for _ in range(_NEWTON_STEPS):
        q = -np.expm1(-y)
        y -= (miss * y - m * np.log(q) - target) * q / np.maximum(q - m, _TINY)
    upper[inside] = -np.expm1(-y)
    return upper


def poisson_upper(means: Floats, budgets: Floats) -> Floats:
    upper = budgets.copy()  # exact at a mean of 0
    inside = np.flatnonzero(means > 0)
    m, budget = means[inside], np.maximum(budgets[inside], _TINY)
    margin = _poisson_margin(m, budget)
    for _ in range(_NEWTON_STEPS):
        margin -= (margin - m * np.log1p(margin / m) - budget) * (1 + m / margin)
    upper[inside] = m + margin
    return upper


def empirical_upper(shares: Floats, values: Floats, budgets: Floats) -> Floats:
    """The largest mean of any law on [0, 1] near the one that gives `values` a row's `shares`.

    Solves the dual, the least nu - exp(E ln(nu - value) - budget) over nu >= 1, by bisecting ln(nu - 1).
    """
    budgets, gaps = np.maximum(budgets, _TINY), (1 - values)[:, None]
    shares = np.ascontiguousarray(shares.T)
    half = np.maximum(-np.log(np.expm1(np.sqrt(8 * budgets))) - np.log(_TINY), 0) / 2
    middle = np.log(_TINY) + half
    for _ in range(_BISECTIONS):
        distances = np.exp(middle) + gaps
        divergence = (shares * np.log(distances)).sum(axis=0) + np.log((shares / distances).sum(axis=0))
        half /= 2
        middle += np.copysign(half, divergence - budgets)
    excess = np.exp(middle)
    upper: Floats = 1 + excess - np.exp((shares * np.log(excess + gaps)).sum(axis=0) - budgets)
    return upper


def _poisson_margin(means: Floats, budgets: Floats) -> Floats:
    """An upper bound on the distance from a mean to its index."""
    margin: Floats = budgets + np.sqrt(budgets * (budgets + 2 * means))
    return margin
