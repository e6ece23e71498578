"""The rules of replay: play every window in order, showing the policy only what it could have seen."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Ints
from policy_state.window import Choice, Observation, Steering
from transforms.classify.analyser import Analyser
from transforms.loop import Found, Loop
from transforms.messages import Messages

_NO_ORDERS = Steering()


class Played(NamedTuple):
    choice: Choice
    seen: Observation
    visible: Ints  # positions in the messages
    is_followed: Bools  # of each visible message; the others came through the sample
    found: Found


def play(loop: Loop, messages: Messages, windows: range, analyser: Analyser) -> Iterator[Played]:
    """`loop` must be open at the first of the windows."""
    rules, rate = loop.rules, loop.rules.sample_rate
    for window in windows:
        choice = loop.choice
        assert choice is not None
        positions = messages.in_window(window)
        followed = messages.concerning(positions, choice.accounts)
        shown = np.flatnonzero(followed | messages.sampled(positions, rate, rules.seed, window))
        seen = loop.summarise(
            messages,
            positions[shown],
            analyser,
            window=window,
            followed=choice.accounts,
            active=messages.authors(positions) if rules.discover == "active" else (),
            sample_rate=rate,
        )
        yield Played(choice, seen, positions[shown], followed[shown], loop.advance(seen, _NO_ORDERS))
