"""Sum a window's messages per account, by the five kinds, and turn the sums into rewards."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes, Ints
from policy_state.feedback import MESSAGE_KINDS
from transforms.messages import Messages

OWN = slice(0, 3)
RECEIVED = slice(3, 5)
_OWN_TO_RECEIVED = 2  # a repost, column 1 for its author, is column 3 for its target
_NOVELTY_WEIGHT = 0.1


class Sums(NamedTuple):
    accounts: list[str]  # sorted
    messages: Ints  # accounts x MESSAGE_KINDS
    on_topic: Ints
    authors: Ints  # of each message, as a position in `accounts`


def sum_per_account(messages: Messages, positions: Ints, on_topic: Bools) -> Sums:
    target, kind = messages.target[positions], messages.kind[positions]
    received = target != messages.nobody
    codes, owners = np.unique(np.concatenate([messages.author[positions], target[received]]), return_inverse=True)
    width = len(MESSAGE_KINDS)
    cells = owners * width + np.concatenate([kind, kind[received] + _OWN_TO_RECEIVED])
    relevant = np.concatenate([on_topic, on_topic[received]])
    return Sums(
        accounts=messages.accounts[codes].tolist(),
        messages=np.bincount(cells, minlength=len(codes) * width).reshape(-1, width),
        on_topic=np.bincount(cells[relevant], minlength=len(codes) * width).reshape(-1, width),
        authors=owners[: len(positions)],
    )


def topic_rewards(on_topic: Ints, weights: Sequence[float]) -> Floats:
    # Not a matrix product: BLAS may round a row differently depending on its neighbours.
    rewards: Floats = np.tanh((on_topic * np.asarray(weights)).sum(axis=1))
    return rewards


def activity_rewards(messages: Ints) -> Floats:
    return np.asarray(messages[:, OWN].any(axis=1), float)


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
