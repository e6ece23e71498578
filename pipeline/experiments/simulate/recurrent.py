"""The experiments with rewards that change in time, from chapter 8 of Gisselbrecht's thesis."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from pipeline.experiments.simulate.experiment import (
    Experiment,
    Player,
    Setting,
    World,
    forgetting_baselines,
    oracle,
    policy,
    stationary_baselines,
)


def relational(rng: np.random.Generator, windows: int, *, accounts: int, scaling: str) -> World:
    """Each reward is linear in all those of the window before.

    The thesis does not say how it keeps this stable. Dividing by the matrix's "norm" is nearest to its words and
    leaves weak links; a spectral "radius" of 0.95 leaves strong ones.
    """
    effects = rng.standard_normal((accounts, accounts + 1))
    radius = np.abs(np.linalg.eigvals(effects[:, 1:])).max()
    effects /= np.linalg.norm(effects, 2) if scaling == "norm" else radius / 0.95
    rewards, expected = rng.standard_normal((windows, accounts)), np.zeros((windows, accounts))
    for window in range(1, windows):
        expected[window] = effects[:, 0] + effects[:, 1:] @ rewards[window - 1]
        rewards[window] += expected[window]
    return World(rewards=rewards, expected=expected)


def periodic(rng: np.random.Generator, windows: int, *, accounts: int, shared_cycle: bool = True) -> World:
    """Each account earns in one period of its cycle, and nothing in the others."""
    periods = 4 if shared_cycle else rng.integers(2, 6, accounts)
    length = 25 if shared_cycle else 10 * rng.integers(1, 5, accounts)
    active = np.arange(windows)[:, None] // length % periods == rng.integers(periods, size=accounts)
    expected = active * rng.random(accounts)
    return World(rewards=active * rng.normal(expected), expected=expected)


def _state_ts(dimensions: Iterable[int], variant: str = "", **params: Any) -> dict[str, Player]:
    params = {"sigma": 1, "delta": 1} | params
    return {f"state-ts d={d}{variant}": policy("state-ts", d=d, **params) for d in dimensions}


_RELATIONAL_BASELINES = {"oracle": oracle, **stationary_baselines(), **forgetting_baselines(0.75, 5)}
_PERIODIC_BASELINES = {"oracle": oracle, **stationary_baselines(), **forgetting_baselines(0.96, 42)}
_UNIT_AND_TUNED = _state_ts([4]) | _state_ts([4], " tuned", sigma=0.5, delta=0.3) | _PERIODIC_BASELINES

RELATIONAL = Experiment(
    title="Relational rewards: 30 accounts",
    measure="reward",
    seeds=5,
    settings=[
        Setting(
            label=f"{scaling}, k={k}",
            world=partial(relational, accounts=30, scaling=scaling),
            windows=1000,
            k=k,
            players={
                # With every reward seen nothing is latent, and this is exact linear Thompson sampling per account.
                "full information": policy("relational-ts", sees_all_rewards=True, history=1),
                "relational-ts": policy("relational-ts"),
                **_state_ts([2, 4, 8], history=200),
                **_RELATIONAL_BASELINES,
            },
        )
        for scaling, k in (("norm", 5), ("norm", 15), ("norm", 25), ("radius", 1), ("radius", 5), ("radius", 15))
    ],
)

RELATIONAL_LARGE = Experiment(
    title="Relational rewards: 200 accounts",
    measure="reward",
    seeds=2,
    settings=[
        Setting(
            label=f"{scaling}, k=100",
            world=partial(relational, accounts=200, scaling=scaling),
            windows=10_000,
            k=100,
            players=_state_ts([5, 10, 20, 30], history=200) | _RELATIONAL_BASELINES,
        )
        for scaling in ("radius", "norm")
    ],
)

_one_cycle = partial(periodic, accounts=200)
_FORGETFUL = (
    _state_ts([4], " no transition memory", transition_memory=False)
    | _state_ts([4], " no account memory", account_memory=False)
    | _state_ts([4], " no memory", transition_memory=False, account_memory=False)
)

PERIODIC = Experiment(
    title="Periodic rewards: 200 accounts on one cycle",
    measure="reward",
    seeds=2,
    settings=[
        Setting(
            label="k=50",
            world=_one_cycle,
            windows=10_000,
            k=50,
            players=_state_ts([1, 2, 4]) | _PERIODIC_BASELINES,
        ),
        Setting(label="k=50, variants", world=_one_cycle, windows=2500, k=50, players=_state_ts([4, 8]) | _FORGETFUL),
        *(Setting(label=f"k={k}", world=_one_cycle, windows=2500, k=k, players=_UNIT_AND_TUNED) for k in (10, 150)),
    ],
)

PERIODIC_MIXED = Experiment(
    title="Periodic rewards: 200 accounts, each on its own cycle",
    measure="reward",
    seeds=3,
    settings=[
        Setting(
            label="k=50",
            world=partial(periodic, accounts=200, shared_cycle=False),
            windows=4000,
            k=50,
            players=_UNIT_AND_TUNED,
        )
    ],
)

PERIODIC_SMALL = Experiment(
    title="Periodic rewards: 30 accounts on one cycle",
    measure="reward",
    seeds=8,
    settings=[
        Setting(
            label=f"k={k}",
            world=partial(periodic, accounts=30),
            windows=1000,
            k=k,
            players=_UNIT_AND_TUNED | {"relational-ts": policy("relational-ts")},
        )
        for k in (5, 15)
    ],
)
