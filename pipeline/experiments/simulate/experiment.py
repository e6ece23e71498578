"""What an experiment is, and how a policy plays one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from policy_state.arrays import Floats, Hashes, Rows, no_rows
from policy_state.feedback import Feedback
from policy_state.policy import Policy
from policy_state.registry import make_policy
from policy_state.rules import Setup


@dataclass(frozen=True, kw_only=True)
class World:
    """One dataset, which all players share. Arrays are by window, then account."""

    rewards: Floats
    expected: Floats  # what an oracle that knew the model would predict
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))
    items: Hashes | None = None  # if given, a reward is paid only for an item's first sighting


# Returns the accounts followed in each window, given the world and k.
Player = Callable[[World, int, np.random.Generator], Sequence[Rows]]


@dataclass(frozen=True, kw_only=True)
class Setting:
    label: str
    world: Callable[[np.random.Generator, int], World]  # given the number of windows
    windows: int
    k: int
    players: Mapping[str, Player]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    title: str
    measure: Literal["regret", "reward"]
    seeds: int
    settings: Sequence[Setting]


def policy(name: str, *, shown: float = 0, sees_all_rewards: bool = False, **params: Any) -> Player:
    """Each context is `shown` with that chance; at 0, those of the accounts just followed are."""

    def play(world: World, k: int, rng: np.random.Generator) -> list[Rows]:
        windows, accounts = world.rewards.shape
        horizon = {"horizon": windows} if name == "moss" else {}
        player = make_policy(name, Setup(k=k, dimensions=world.contexts.shape[2]), params | horizon)
        player.add([str(row) for row in range(accounts)])
        history, followed = [], no_rows()
        for window in range(windows):
            if player.needs_contexts:
                seen = np.flatnonzero(rng.random(accounts) < shown) if shown else followed
                player.see(seen, world.contexts[window, seen])
            followed, _ = player.choose(k, window, rng)
            _teach(player, world, window, np.arange(accounts) if sees_all_rewards else followed, rng)
            history.append(followed)
        return history

    return play


def oracle(world: World, k: int, rng: np.random.Generator) -> list[Rows]:
    return list(np.argsort(-world.expected, axis=1, kind="stable")[:, :k])


def outcomes(world: World, k: int, history: Sequence[Rows], measure: str) -> Floats:
    """Each window's reward, or its pseudo-regret: the shortfall in expected reward from the best k."""
    windows = np.repeat(np.arange(len(history)), [len(rows) for rows in history])
    plays = windows, np.concatenate(history)
    earned = (world.expected if measure == "regret" else world.rewards)[plays]
    if world.items is not None:
        earned[np.setdiff1d(np.arange(len(earned)), np.unique(world.items[plays], return_index=True)[1])] = 0
    totals = np.bincount(windows, earned, len(history)).astype(float)
    return np.sort(world.expected, axis=1)[:, -k:].sum(axis=1) - totals if measure == "regret" else totals


def _teach(player: Policy, world: World, window: int, rows: Rows, rng: np.random.Generator) -> None:
    rewards = world.rewards[window, rows]
    found: dict[str, Any] = {}
    if world.items is not None:
        found = {"item_finders": rows[rewards > 0], "items": world.items[window, rows[rewards > 0]]}
    player.learn(Feedback(window=window, followed=rows, rewards=rewards, **found), rng)
