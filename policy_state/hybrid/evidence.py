"""Reduce one window's feedback to a few amounts per account, whatever the reward and its weights."""

from typing import NamedTuple

import numpy as np

from policy_state.arrays import Floats, Rows
from policy_state.feedback import Feedback
from policy_state.policy import Setup

_OWN, _RECEIVED = slice(0, 3), slice(3, 5)
_REWARD_PER_MESSAGE = 0.1
_UNPAID_RELEVANCE = 0.5  # a kind that earns nothing still hints at the account's interests
_DAMPING = 1.7


class Evidence(NamedTuple):
    """The first `watched` accounts were seen in full; the rest were only overheard. Amounts are damped counts."""

    rows: Rows
    watched: int
    written: Floats
    paying: Floats  # the part of `written` that would earn if it were on topic
    received: Floats
    judged: Floats  # messages that tell how often the account is on topic
    relevant: Floats  # the part of `judged` that was


def worth_per_kind(setup: Setup) -> Floats:
    """What each kind of message earns, relative to the best paid."""
    weights = np.array(setup.weights if setup.reward in ("topic", "count") else (1.0, 1.0, 1.0, 0.0, 0.0))
    return weights / weights.max() if weights.any() else np.ones_like(weights)


def gather(feedback: Feedback, worth: Floats, reward: str) -> Evidence:
    watched = np.concatenate([feedback.followed, feedback.sampled])
    rows, positions = _with_overheard(watched, feedback.heard)
    messages, on_topic = np.zeros((2, len(rows), len(worth)))
    messages[positions], on_topic[positions] = feedback.messages, feedback.on_topic

    earned = np.zeros(len(rows))
    earned[: len(watched)] = np.concatenate([feedback.rewards, feedback.sampled_rewards])
    implied = np.maximum(earned, 0) / _REWARD_PER_MESSAGE
    # A caller may give rewards without counts. They then stand for so many messages, all on topic.
    unexplained = (implied > 0) & ~messages.any(axis=1)
    messages[unexplained, worth.argmax()] = on_topic[unexplained, worth.argmax()] = implied[unexplained]

    written = messages[:, _OWN].sum(axis=1)
    paying = messages[:, _OWN] @ worth[_OWN]
    if reward == "novelty":
        # Only the reward tells how many on-topic messages were new, and the overheard have none.
        judged = written * (np.arange(len(rows)) < len(watched))
        relevant = np.minimum(implied, judged)
    else:
        relevance = np.maximum(worth, _UNPAID_RELEVANCE)
        judged, relevant = messages @ relevance, on_topic @ relevance
    received = messages[:, _RECEIVED] @ (worth[_RECEIVED] if worth[_RECEIVED].any() else np.ones(2))
    of_written, of_received, of_judged = _damping(np.array([written, received, judged]))
    return Evidence(
        rows=rows,
        watched=len(watched),
        written=written * of_written,
        paying=paying * of_written,
        received=received * of_received,
        judged=judged * of_judged,
        relevant=relevant * of_judged,
    )


def _with_overheard(watched: Rows, heard: Rows) -> tuple[Rows, Rows]:
    """The watched rows and then the other heard ones, with the position among them of each heard row."""
    position = np.full(max(watched.max(initial=0), heard.max(initial=0)) + 1, -1, np.int32)
    position[watched] = np.arange(len(watched))
    rows = np.concatenate([watched, heard[position[heard] < 0]])
    position[rows] = np.arange(len(rows))
    return rows, position[heard].astype(np.int64)


def _damping(counts: Floats) -> Floats:
    """The factor that makes a burst of twenty messages count as about five, since they are not independent."""
    counts = np.maximum(counts, 1)
    factor: Floats = (1 + _DAMPING * np.log1p((counts - 1) / _DAMPING)) / counts
    return factor
