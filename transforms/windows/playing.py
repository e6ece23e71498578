"""The rules of replay: play every window in order, showing the policy only what it could have seen."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Ints
from policy_state.listener import DAY, Listener
from policy_state.window import Choice, Observation, Steering
from transforms.classify.analyser import Analyser
from transforms.loop import Found, Loop
from transforms.messages import Messages
from transforms.posts import MICROSECONDS

_NO_ORDERS = Steering()


class Played(NamedTuple):
    """One window of a replay. Messages are given as positions."""

    choice: Choice
    seen: Observation
    visible: Ints  # delivered
    is_followed: Bools  # of each visible message; the others came through the sample
    found: Found
    matched: Ints  # on topic and seen by the policy, but not delivered
    seconds: float  # for how long the choice was watched: the whole window, unless the budget ran out


def play(loop: Loop, messages: Messages, windows: range, analyser: Analyser) -> Iterator[Played]:
    """Play the windows in order. `loop` must be open at the first of them."""
    for window in windows:
        rules, choice = loop.rules, loop.choice
        assert choice is not None
        positions = messages.in_window(window)
        followed = messages.concerning(positions, choice.accounts, rules.hears)
        shown = followed | messages.sampled(positions, rules, window)
        seconds = float(rules.window_seconds)
        if rules.daily_posts:
            shown[shown], seconds = _within_budget(loop.listener, window, messages.times[positions[shown]])
        matched = positions[~shown] if rules.discover == "topic" else positions[:0]
        matched = matched[messages.on_topic(matched, analyser)]
        watched = 2 * seconds >= rules.window_seconds
        seen = loop.summarise(
            messages,
            positions[shown],
            analyser,
            window=window,
            followed=choice.accounts if watched else (),
            active=messages.authors(positions) if rules.discover == "active" else (),
            sample_rate=rules.sample_rate if watched else 0.0,
            matched=matched,
        )
        found = loop.advance(seen, _NO_ORDERS)
        yield Played(choice, seen, positions[shown], followed[shown], found, matched, seconds)


def _within_budget(listener: Listener, window: int, times: Ints) -> tuple[Bools, float]:
    """Which of a window's messages the budget pays for, and for how many seconds delivery ran.

    Delivery stops just after the day's last message, and starts again at midnight.
    """
    rules, day_length = listener.rules, DAY * MICROSECONDS
    assert rules.daily_posts
    start, end = (number * rules.window_seconds * MICROSECONDS for number in (window, window + 1))
    paid, watched = np.zeros(len(times), bool), 0
    for day in range(start // day_length, (end - 1) // day_length + 1):
        opens, closes = max(start, day * day_length), min(end, (day + 1) * day_length)
        first, last = np.searchsorted(times, [opens, closes])
        left = rules.daily_posts - listener.spent(day)
        if left > 0:
            paid[first : min(last, first + left)] = True
            watched += (closes if last - first < left else int(times[first + left - 1]) + 1) - opens
    return paid, watched / MICROSECONDS
