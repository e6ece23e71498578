"""The two examples of Garivier's slides, in which one arm is played at a time."""

from functools import partial

import numpy as np
from scipy.special import pdtrc

from pipeline.experiments.simulate.experiment import Experiment, Setting, World, policy
from policy_state.arrays import Rows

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


POISSON = Experiment(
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
)

DISCOVERY = Experiment(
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
)
