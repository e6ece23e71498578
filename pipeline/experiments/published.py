"""The published synthetic experiments.

Those with contexts are from chapters 6 and 7 of Gisselbrecht's thesis, and those whose rewards change in time from its
chapter 8. The last two, which play one arm at a time, are the examples of Garivier's slides.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, pdtrc

from pipeline.experiments.simulation import Experiment, Player, Setting, World, oracle, policy
from policy_state.arrays import Rows
from policy_state.errors import EarshotError

_ACCOUNTS = 50
_NOISE = 0.1  # the variance of a reward in the experiment on noisy profiles
_STATIONARY = {"cucb": policy("cucb"), "cucbv": policy("cucbv"), "thompson": policy("thompson", family="gaussian")}
_BASELINES = _STATIONARY | {"moss": policy("moss"), "random": policy("random")}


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


_HIDDEN_LINUCB = {
    f"hidden-linucb p={p}": policy("hidden-linucb", shown=p, a0=2, history=100) for p in (0, 0.1, 0.2, 0.5, 0.7, 1)
}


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


def _baselines(discount: float, history: int) -> dict[str, Player]:
    forgetting = {
        "discounted-ucb": policy("discounted-ucb", discount=discount),
        "sliding-window-ucb": policy("sliding-window-ucb", history=history),
    }
    return {"oracle": oracle, **_STATIONARY, **forgetting}


_RELATIONAL_BASELINES, _PERIODIC_BASELINES = _baselines(0.75, 5), _baselines(0.96, 42)
_UNIT_AND_TUNED = _state_ts([4]) | _state_ts([4], " tuned", sigma=0.5, delta=0.3) | _PERIODIC_BASELINES


_one_cycle = partial(periodic, accounts=200)
_FORGETFUL = (
    _state_ts([4], " no transition memory", transition_memory=False)
    | _state_ts([4], " no account memory", account_memory=False)
    | _state_ts([4], " no memory", transition_memory=False, account_memory=False)
)


_CAP = 10
_RELEVANT_SHARES = 0.512 / 2 ** np.arange(7)  # the slides give none


def poisson_arms(rng: np.random.Generator, windows: int) -> World:
    rates = 1 / 2 + np.arange(1, 7) / 3
    capped_means = pdtrc(np.arange(_CAP)[:, None], rates).sum(axis=0)
    rewards = np.minimum(rng.poisson(rates, (windows, len(rates))), _CAP)
    return World(rewards=rewards.astype(float), expected=np.tile(capped_means, (windows, 1)))


def experts(rng: np.random.Generator, windows: int, *, items: int) -> World:
    """Each expert offers one of its own `items` at random. `expected` is the share relevant, seen or not."""
    relevant = np.round(_RELEVANT_SHARES * items)
    offers = rng.integers(items, size=(windows, len(relevant)))
    return World(
        rewards=(offers < relevant).astype(float),
        expected=np.tile(relevant / items, (windows, 1)),
        items=(offers + items * np.arange(len(relevant))).astype(np.uint64),
    )


def most_unseen(world: World, k: int, rng: np.random.Generator, *, items: int) -> list[Rows]:
    """The oracle, which asks the expert with the most relevant items left."""
    assert world.items is not None
    left, seen, history = np.round(world.expected[0] * items), set(), []
    for offers, rewards in zip(world.items, world.rewards, strict=True):
        expert = left.argmax()
        if offers[expert] not in seen:
            seen.add(offers[expert])
            left[expert] -= rewards[expert]
        history.append(np.array([expert]))
    return history


def round_robin(world: World, k: int, rng: np.random.Generator) -> list[Rows]:
    windows, arms = world.rewards.shape
    return list(np.arange(windows)[:, None] % arms)


EXPERIMENTS = {
    "noisy-profiles": Experiment(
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
    ),
    "hidden-contexts": Experiment(
        title="Hidden contexts: 50 accounts, contexts shown with chance p",
        measure="regret",
        seeds=5,
        settings=[Setting(label="k=5", world=hidden_contexts, windows=5000, k=5, players=_HIDDEN_LINUCB | _BASELINES)],
    ),
    "relational": Experiment(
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
    ),
    "relational-large": Experiment(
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
    ),
    "periodic": Experiment(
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
            Setting(
                label="k=50, variants", world=_one_cycle, windows=2500, k=50, players=_state_ts([4, 8]) | _FORGETFUL
            ),
            *(Setting(label=f"k={k}", world=_one_cycle, windows=2500, k=k, players=_UNIT_AND_TUNED) for k in (10, 150)),
        ],
    ),
    "periodic-mixed": Experiment(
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
    ),
    "periodic-small": Experiment(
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
    ),
    "poisson": Experiment(
        title="Poisson arms: 6 arms, capped at 10",
        measure="regret",
        seeds=10,
        settings=[
            Setting(
                label="k=1",
                world=poisson_arms,
                windows=5000,
                k=1,
                players={
                    "cucb": policy("cucb", b=_CAP),
                    "cucbv": policy("cucbv", b=_CAP),
                    "kl-ucb bernoulli": policy("kl-ucb", b=_CAP),
                    "empirical-kl-ucb": policy("empirical-kl-ucb", b=_CAP),
                    "empirical-kl-ucb ln t": policy("empirical-kl-ucb", b=_CAP, log_log=False),
                    "kl-ucb poisson": policy("kl-ucb", family="poisson"),
                    "bayes-ucb poisson": policy("bayes-ucb", family="poisson"),
                },
            )
        ],
    ),
    "discovery": Experiment(
        title="Discovery: 7 experts with N items each, relevant ones paid once",
        measure="reward",
        seeds=5,
        settings=[
            Setting(
                label=f"N={items}",
                world=partial(experts, items=items),
                windows=2 * items,
                k=1,
                players={
                    "oracle": partial(most_unseen, items=items),
                    "good-ucb": policy("good-ucb"),
                    "round robin": round_robin,
                },
            )
            for items in (128, 500, 1000, 10_000)
        ],
    ),
}


def find_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise EarshotError(f"There is no experiment named {name!r}. Choose from: {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[name]
