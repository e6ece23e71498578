"""What goes into a listener's step and what comes out, by account id."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from policy_state.arrays import Floats, Hashes, Ints, no_floats, no_hashes, no_rows
from policy_state.feedback import no_counts


@dataclass(frozen=True, kw_only=True)
class Observation:
    """All that may be known of one window. The arrays have a row per account in `heard`."""

    window: int
    followed: Sequence[str] = ()  # watched long enough to learn from; those not heard earn 0
    heard: Sequence[str] = ()  # in a visible message, as its author or its target
    rewards: Floats = field(default_factory=no_floats)
    messages: Ints = field(default_factory=no_counts)
    on_topic: Ints = field(default_factory=no_counts)
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0)))  # no columns without a model
    item_finders: Ints = field(default_factory=no_rows)  # positions in `heard`
    items: Hashes = field(default_factory=no_hashes)
    active: Sequence[str] = ()  # wrote anything, visible or not
    sample_rate: float = 0.0
    matched: Ints = field(default_factory=no_counts)  # on topic and seen, but not delivered; may have no rows
    scanned: bool = False  # every on-topic message of the window was seen
    delivered: int = 0  # messages that count against the budget of the day in which the window ends


@dataclass(frozen=True, kw_only=True)
class Steering:
    """The researcher's standing orders."""

    pinned: Sequence[str] = ()
    seeds: Sequence[str] = ()
    excluded: Sequence[int] = ()  # hashes, so that a forgotten account's id need not be stored


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The follow set for one window."""

    window: int
    accounts: list[str]
    scores: Floats
    reasons: list[str]  # "policy", "pinned" or "random"
    chance: float  # that an account left over by the policy was drawn for a random slot
    known: int
