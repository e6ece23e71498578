"""What a policy is told about one window."""

from dataclasses import dataclass, field

import numpy as np

from policy_state.arrays import Floats, Hashes, Ints, Rows, no_floats, no_hashes, no_rows

# The five kinds of message, in the order of every count's columns and of the reward weights.
MESSAGE_KINDS = ("own_post", "own_repost", "own_reply", "repost_received", "reply_received")


def no_counts() -> Ints:
    return np.empty((0, len(MESSAGE_KINDS)), np.int64)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """One window's lessons, by account row. Most policies read only `followed` and `rewards`.

    `followed` leaves out accounts watched for under half the window, so after an outage it is empty.
    `sampled` holds the other accounts whose whole window was seen, silent ones included.
    `heard` holds every known account in a visible message; for one neither followed nor sampled,
    its counts are only the part of its activity that touched those who were.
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
