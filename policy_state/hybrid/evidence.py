"""Reduce messages to the few amounts that hybrid tallies for each account, whatever the reward and its weights."""

from typing import NamedTuple

import numpy as np

from policy_state.arrays import Floats, Rows, Singles
from policy_state.feedback import MESSAGE_KINDS, OWN, RECEIVED, Feedback
from policy_state.rules import Setup

# The first five amounts count whatever was seen of an account. The others grow only while it is watched.
AMOUNTS = (
    WRITTEN,
    POSTED,
    WRITTEN_ON_TOPIC,
    ANSWERED,
    ANSWERED_ON_TOPIC,
    WATCHED_WRITTEN,
    WATCHED_ANSWERED,
    WATCHED_ON_TOPIC,
    EXPOSURE,
    DELIVERED,
    EARNED,
) = range(11)

_KINDS = len(MESSAGE_KINDS)
_DAMPING = 1.7
_NOVELTY_WEIGHT = 0.1


class Evidence(NamedTuple):
    """What one window showed. The first `watched` accounts were seen in full, and the rest only in passing."""

    rows: Rows
    watched: int
    amounts: Singles  # rows x AMOUNTS
    earned: Floats  # in best-paid messages; for the unwatched, what their visible messages would have earned


class Reader:
    """Turns counts of messages into amounts, under one study's reward and hearing."""

    def __init__(self, setup: Setup) -> None:
        by_weight = setup.reward in ("topic", "count")
        weights = np.array(setup.weights if by_weight else (1.0, 1.0, 1.0, 0.0, 0.0))
        self.worth: Floats = weights / weights.max() if weights.any() else np.ones(_KINDS)
        self._unit = _NOVELTY_WEIGHT if setup.reward == "novelty" else weights.max() or 1.0
        self._all_relevant = setup.reward == "activity"
        own, received = np.zeros((2, _KINDS))
        own[OWN] = received[RECEIVED] = 1
        self._heard = own + received * (setup.hears == "all")
        self._same_side = np.outer(own, own) + np.outer(received, received)
        self._sums = np.zeros((2, _KINDS, len(AMOUNTS)))  # of all messages, and of those on topic
        self._sums[0, :, WRITTEN] = self._sums[1, :, WRITTEN_ON_TOPIC] = self._sums[0, :, WATCHED_WRITTEN] = own
        self._sums[0, :, ANSWERED] = self._sums[1, :, ANSWERED_ON_TOPIC] = received
        self._sums[0, 0, POSTED] = 1
        self._sums[0, :, WATCHED_ANSWERED] = received * self._heard
        self._sums[1, :, WATCHED_ON_TOPIC] = self._heard

    def read(self, feedback: Feedback, size: int) -> Evidence:
        watched = np.concatenate([feedback.followed, feedback.sampled])
        rows, positions = _with_others(watched, feedback.heard, size)
        counts = np.zeros((2, len(rows), _KINDS))
        counts[0, positions], counts[1, positions] = feedback.messages, feedback.on_topic
        if len(feedback.matched):
            counts[:, positions] += feedback.matched
        earned = counts[1] @ self.worth
        rewards = np.concatenate([feedback.rewards, feedback.sampled_rewards])
        earned[: len(watched)] = np.maximum(rewards, 0) / self._unit
        if not feedback.messages.any():
            # A caller may give rewards without counts. They then stand for so many messages, all on topic.
            counts[:, : len(watched), self.worth.argmax()] = earned[: len(watched)]
        amounts = self.amounts(counts)
        amounts[:, DELIVERED], amounts[:, EARNED] = counts[0] @ self._heard, earned
        amounts[len(watched) :, WATCHED_WRITTEN:] = 0
        return Evidence(rows, len(watched), amounts, earned)

    def amounts(self, counts: Floats) -> Singles:
        """From all messages and on-topic ones, by account and kind. A burst of twenty counts as about five."""
        burst = np.maximum(counts[0] @ self._same_side, 1)
        damped = counts * ((1 + _DAMPING * np.log1p((burst - 1) / _DAMPING)) / burst)
        amounts: Floats = damped[0] @ self._sums[0] + damped[0 if self._all_relevant else 1] @ self._sums[1]
        return amounts.astype(np.float32)


def _with_others(watched: Rows, heard: Rows, size: int) -> tuple[Rows, Rows]:
    """The watched rows and then the other heard ones, with the position among them of each heard row."""
    position = np.full(size, -1, np.int32)
    position[watched] = np.arange(len(watched))
    rows = np.concatenate([watched, heard[position[heard] < 0]])
    position[rows] = np.arange(len(rows))
    return rows, position[heard].astype(np.int64)
