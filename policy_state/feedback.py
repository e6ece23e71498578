"""What a policy is told about one window, and about the time before the study."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes, Ints, Rows, no_floats, no_hashes, no_rows

# The five kinds of message, in the order of every count's columns and of the reward weights.
MESSAGE_KINDS = ("own_post", "own_repost", "own_reply", "repost_received", "reply_received")
OWN, RECEIVED = slice(0, 3), slice(3, 5)


def no_counts() -> Ints:
    return np.empty((0, len(MESSAGE_KINDS)), np.int64)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """One window's lessons, by account row. Most policies read only `followed` and `rewards`.

    `followed` leaves out accounts watched for under half the window, so after an outage it is empty.
    `sampled` holds the other accounts whose whole window was seen, silent ones included.
    `heard` holds every known account in a visible message; for one neither followed nor sampled,
    its counts are only the part of its activity that touched those who were.
    `matched` counts the on-topic messages that were seen without being delivered. It may have no rows.
    """

    window: int
    followed: Rows
    rewards: Floats
    sampled: Rows = field(default_factory=no_rows)
    sampled_rewards: Floats = field(default_factory=no_floats)
    heard: Rows = field(default_factory=no_rows)
    messages: Ints = field(default_factory=no_counts)  # heard x MESSAGE_KINDS
    on_topic: Ints = field(default_factory=no_counts)
    item_finders: Rows = field(default_factory=no_rows)  # one entry per sighting of an on-topic link or text
    items: Hashes = field(default_factory=no_hashes)
    matched: Ints = field(default_factory=no_counts)
    scanned: bool = False  # every on-topic message of the window is in `on_topic` or `matched`
    spent: int = 0  # messages delivered so far in the UTC day in which the next window starts


class Pilot(NamedTuple):
    """Messages from before the study, in time order. An author or target of -1 is nobody that is known."""

    times: Ints  # seconds since 1970
    authors: Rows
    targets: Rows
    kinds: Ints  # 0 for a post, 1 for a repost and 2 for a reply
    on_topic: Bools
