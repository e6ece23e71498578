"""Sum a window's messages per account, by the five kinds, and turn the sums into rewards."""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes, Ints, no_rows
from policy_state.feedback import MESSAGE_KINDS, OWN, no_counts
from transforms.messages import Messages

_OWN_TO_RECEIVED = 2  # a repost, column 1 for its author, is column 3 for its target
_NOVELTY_WEIGHT = 0.1
_NONE = no_rows()


class Sums(NamedTuple):
    accounts: list[str]  # sorted
    messages: Ints  # accounts x MESSAGE_KINDS
    on_topic: Ints
    authors: Ints  # of each message, as a position in `accounts`
    matched: Ints  # accounts x MESSAGE_KINDS, or no rows if there were no matches


def sum_per_account(messages: Messages, positions: Ints, on_topic: Bools, matched: Ints = _NONE) -> Sums:
    """Count the delivered messages at `positions`, and apart from them the `matched` ones, for everyone concerned."""
    both = np.concatenate([positions, matched])
    target, kind = messages.target[both], messages.kind[both]
    received = target != messages.nobody
    codes, owners = np.unique(np.concatenate([messages.author[both], target[received]]), return_inverse=True)
    group = np.concatenate([on_topic, np.full(len(matched), 2)])  # 0 is off topic, 1 on topic, 2 matched
    shape = (3, len(codes), len(MESSAGE_KINDS))
    kinds = np.concatenate([kind, kind[received] + _OWN_TO_RECEIVED])
    cells = (np.concatenate([group, group[received]]) * shape[1] + owners) * shape[2] + kinds
    off_topic, relevant, matches = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    return Sums(
        accounts=messages.accounts[codes].tolist(),
        messages=off_topic + relevant,
        on_topic=relevant,
        authors=owners[: len(positions)],
        matched=matches if len(matched) else no_counts(),
    )


def rewards_of(sums: Sums, reward: str, weights: Sequence[float]) -> Floats:
    """What each account earned, for any reward but `novelty`, which sums cannot tell."""
    if reward == "activity":
        return np.asarray(sums.messages[:, OWN].any(axis=1), float)
    # Not a matrix product: BLAS may round a row differently depending on its neighbours.
    weighted: Floats = (sums.on_topic * np.asarray(weights)).sum(axis=1)
    return weighted if reward == "count" else np.tanh(weighted)


def novelty_rewards(finders: Ints, items: Hashes, is_followed: Bools, captured: Set[int]) -> Floats:
    """Reward items never captured before. Among followed accounts only the first to bring one is credited."""
    credited: set[tuple[int, int]] = set()
    new_items = np.zeros(len(is_followed))
    for finder, item in zip(finders.tolist(), items.tolist(), strict=True):
        claim = (-1 if is_followed[finder] else finder, item)
        if item not in captured and claim not in credited:
            credited.add(claim)
            new_items[finder] += 1
    return np.tanh(_NOVELTY_WEIGHT * new_items)
