"""The experiments with partly seen contexts, from chapters 6 and 7 of Gisselbrecht's thesis."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from pipeline.experiments.simulate.experiment import Experiment, Setting, World, policy, stationary_baselines

_ACCOUNTS = 50
_NOISE = 0.1  # the variance of a reward in the experiment on noisy profiles
_BASELINES = {**stationary_baselines(), "moss": policy("moss"), "random": policy("random")}


def noisy_profiles(rng: np.random.Generator, windows: int, *, sigma: float, d: int = 5) -> World:
    """Rewards are linear in fixed profiles, of which contexts are samples, cut to stay inside [-1, 1]."""
    weights, *profiles = rng.uniform(-(d**-0.5), d**-0.5, (1 + _ACCOUNTS, d))
    expected = np.tile(profiles @ weights, (windows, 1))
    tail = ndtr((np.abs(profiles) - 1) / sigma)
    noise = sigma * ndtri(rng.uniform(tail, 1 - tail, (windows, _ACCOUNTS, d)))
    return World(rewards=rng.normal(expected, _NOISE**0.5), expected=expected, contexts=profiles + noise)


def hidden_contexts(rng: np.random.Generator, windows: int, *, d: int = 10) -> World:
    """Rewards are linear in each window's own context, exactly as hidden-linucb assumes."""
    weights = rng.uniform(-(d**-0.5), d**-0.5, d)
    spread = rng.gamma(2, 1, (_ACCOUNTS, 1)) ** -0.5
    contexts = rng.normal(rng.normal(0, spread, (_ACCOUNTS, d)), spread, (windows, _ACCOUNTS, d))
    expected = contexts @ weights
    return World(rewards=rng.normal(expected), expected=expected, contexts=contexts)


_SCALES: dict[str, dict[str, Any]] = {"": {}, " unscaled": {"c_alpha": 1, "c_rho": 1}}
_SAMP_LINUCB = {
    f"samp-linucb{variant} p={p}": policy("samp-linucb", shown=p, wait=p > 0, noise=_NOISE, **scales)
    for variant, scales in _SCALES.items()
    for p in (0, 0.05, 0.5, 1)
}

NOISY_PROFILES = Experiment(
    title="Noisy profiles: 50 accounts, contexts shown with chance p",
    measure="regret",
    seeds=10,
    settings=[
        Setting(
            label=f"sigma={sigma}",
            world=partial(noisy_profiles, sigma=sigma),
            windows=1000,
            k=1,
            players=_SAMP_LINUCB | _BASELINES,
        )
        for sigma in (0.1, 0.5, 1)
    ],
)

_HIDDEN_LINUCB = {
    f"hidden-linucb p={p}": policy("hidden-linucb", shown=p, a0=2, history=100) for p in (0, 0.1, 0.2, 0.5, 0.7, 1)
}

HIDDEN_CONTEXTS = Experiment(
    title="Hidden contexts: 50 accounts, contexts shown with chance p",
    measure="regret",
    seeds=5,
    settings=[Setting(label="k=5", world=hidden_contexts, windows=5000, k=5, players=_HIDDEN_LINUCB | _BASELINES)],
)
