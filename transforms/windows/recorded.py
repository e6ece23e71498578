"""Play a recording's windows in order, showing the policy only what a live study would have heard."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from policy_state.arrays import Bools, Ints
from policy_state.feedback import Choice, Observation, Steering
from policy_state.listener import DAY, Listener
from transforms import ipc
from transforms.blocks import analyser_of, classification_of, classify_posts, label_of
from transforms.classify.analyser import Analyser
from transforms.delivery import DailyBudget
from transforms.loop import Found, Loop
from transforms.messages import Messages
from transforms.polling import Backlog, Request
from transforms.posts import MICROSECONDS
from transforms.searches import MOST_HITS, Hit, Search, hits_at, latest_period, search_limit
from transforms.windows.ledger import Ledger, as_caught, stored_posts, truth
from transforms.windows.sorting import Span
from transforms.windows.state import Chosen, LoopKeeper, Revision, State, require_topic

_NO_ORDERS = Steering()
_EXPOSURE_ROWS_AT_ONCE = 500_000
_WHY = pa.array(["sampled", "followed", "matched"])


class Played(NamedTuple):
    """One window of a replay. Messages are given as positions."""

    choice: Choice
    seen: Observation
    visible: Ints  # delivered
    is_followed: Bools  # of each visible message; the others came through the sample
    found: Found
    matched: Ints  # on topic and seen by the policy, but not delivered
    seconds: float  # for how long the choice was watched: the whole window, unless the budget ran out
    requests: Sequence[Request] = ()  # where sources are polled


def messages_for(loop: Loop, block: pa.Table, windows: range) -> Messages:
    """What to play these windows on: their block, after any earlier messages that a request could still bring."""
    if not (page := loop.rules.page):
        return Messages(block)
    start = windows.start * loop.rules.window_seconds * MICROSECONDS
    loop.backlog = loop.backlog.followed_by(block) if loop.backlog else Backlog(page, start, {}, block)
    return loop.backlog.messages


def play(loop: Loop, messages: Messages, windows: range, analyser: Analyser) -> Iterator[Played]:
    """Play the windows in order. `loop` must be open at the first of them."""
    known = None
    for window in windows:
        rules, choice = loop.rules, loop.choice
        assert choice is not None
        if known is not loop.listener.accounts:  # the table is replaced whenever it loses an account
            known = loop.listener.accounts
            by_stranger = (known.rows(messages.accounts.tolist()) < 0)[messages.author]
        positions = messages.in_window(window)
        seconds, matched = float(rules.window_seconds), positions[:0]
        if loop.backlog:
            requests, visible = loop.backlog.ask(choice.accounts, (window + 1) * rules.window_seconds * MICROSECONDS)
            is_followed = np.ones(len(visible), bool)
        else:
            followed, shown = messages.heard(positions, choice.accounts, rules, window)
            if rules.daily_posts:
                shown[shown], seconds = _within_budget(loop.listener, window, messages.times[positions[shown]])
            requests, visible, is_followed = [], positions[shown], followed[shown]
            matched = positions[~shown] if rules.discover == "topic" else matched
        matched = matched[messages.on_topic(matched, analyser)]
        watched = 2 * seconds >= rules.window_seconds
        seen = loop.summarise(
            messages,
            visible,
            analyser,
            window=window,
            followed=choice.accounts if watched else (),
            active=messages.authors(positions[by_stranger[positions]]) if rules.discover == "active" else (),
            sample_rate=rules.sample_rate if watched else 0.0,
            matched=matched,
            requests=requests,
        )
        found = loop.learn(seen)
        if rules.search_every_seconds:
            found += _search(loop, window, hits_at(messages, positions[messages.on_topic(positions, analyser)]))
        found += loop.open(window + 1, _NO_ORDERS)
        yield Played(choice, seen, visible, is_followed, found, matched, seconds, requests)


def _search(loop: Loop, window: int, hits: list[Hit]) -> Found:
    """Keep a window's on-topic posts from the policy until a search is due, and then show it those of the period."""
    loop.first_window = window if loop.first_window is None else loop.first_window
    loop.unsearched += hits
    del loop.unsearched[:-MOST_HITS]
    rules, opening = loop.rules, window + 1
    before, period = (latest_period(loop.first_window, each, rules) for each in (window, opening))
    if period == before:
        return []
    limit = search_limit(rules.daily_posts, loop.listener.spent(opening * rules.window_seconds // DAY))
    search = Search.of(period, [hit for hit in loop.unsearched if hit[0] in period], limit)
    loop.unsearched = [hit for hit in loop.unsearched if hit[0] >= period.stop]
    return loop.search(search, opening)


def _within_budget(listener: Listener, window: int, times: Ints) -> tuple[Bools, float]:
    """Which of a window's messages the budget pays for, and for how many seconds delivery ran."""
    start, end = (number * listener.rules.window_seconds * MICROSECONDS for number in (window, window + 1))
    budget = DailyBudget(listener.rules.daily_posts, start, listener.spent(start // MICROSECONDS // DAY))
    standing = budget.pause(start)
    paid, pauses = budget.pay(times)
    return paid, (end - start - sum(min(until, end) - since for since, until in [standing, *pauses])) / MICROSECONDS


class PlayedRows(NamedTuple):
    """The rows of some consecutive windows of a span."""

    span: Span
    windows: range
    posts: int  # distinct posts of the recording in these windows, captured or not
    tables: dict[str, pa.Table]


class _Position(msgspec.Struct):
    """How far the recording has been played."""

    next_window: int
    revision: Revision | None = None  # of the loop, once the first span has come
    waiting: set[int] = set()  # where each pending span starts


class RecordedChooser:
    """Spans of windows go in, in any order; follow sets and rows come out, in order.

    It runs without Beam: give `receive` a new `State()`.
    """

    def __init__(self, keeper: LoopKeeper, *, keep_matches: bool = False) -> None:
        self._keeper, self._keep_matches = keeper, keep_matches

    def receive(self, block: pa.Table, state: State) -> Iterator[Chosen | PlayedRows]:
        span, stored = _span_of(block), state.head.read()
        head = msgspec.json.decode(stored, type=_Position) if stored else _Position(span.first_window)
        if span.start == head.next_window:
            yield from self._play(block, head, state)
            yield from self._catch_up(head, state)
        else:
            head.waiting.add(span.start)
            state.pending.add(span.start.to_bytes(8, signed=True) + ipc.to_bytes(block))
        state.head.write(msgspec.json.encode(head))

    def _catch_up(self, head: _Position, state: State) -> Iterator[Chosen | PlayedRows]:
        """Play the spans that came before their turn, for as long as one follows on."""
        if head.next_window not in head.waiting:
            return
        pending = {int.from_bytes(entry[:8], signed=True): entry for entry in state.pending.read()}
        while entry := pending.pop(head.next_window, None):
            yield from self._play(ipc.from_bytes(entry[8:]), head, state)
        state.pending.clear()
        for entry in pending.values():
            state.pending.add(entry)
        head.waiting = set(pending)

    def _play(self, block: pa.Table, head: _Position, state: State) -> Iterator[Chosen | PlayedRows]:
        span, analyser, found = _span_of(block), analyser_of(block), []
        if head.revision is None:
            loop = self._keeper.start(analyser)
            found = loop.take_unlisted() + loop.open(span.start, Steering(seeds=span.seeds))
        else:
            loop = self._keeper.take(state, head.revision)
        require_topic(loop, analyser)
        if loop.rules.dimensions and "terms" not in block.column_names:
            block = classify_posts(block, msgspec.structs.replace(classification_of(block), terms=True))
        messages = messages_for(loop, block, span.windows)
        windows = play(loop, messages, span.windows, analyser)
        while played := list(islice(windows, max(1, _EXPOSURE_ROWS_AT_ONCE // loop.rules.k))):
            yield from (Chosen(window.choice.window, window.choice.accounts) for window in played)
            yield self._rows(loop, span, messages, played, found, analyser)
            found = []
        head.next_window = span.stop
        if is_last := span.stop > span.last_window:  # the run must keep no name that the policy never saw
            loop.first_window, loop.unsearched, loop.backlog = None, [], None
        head.revision = self._keeper.snapshot(state, loop, lasting=is_last)
        self._keeper.put_back(loop, head.revision)

    def _rows(
        self, loop: Loop, span: Span, messages: Messages, played: list[Played], found: Found, analyser: Analyser
    ) -> PlayedRows:
        windows, length = range(played[0].seen.window, played[-1].seen.window + 1), loop.rules.window_seconds
        ledger = Ledger(length)
        ledger.note_found(windows.start, found)
        for window in played:
            stored = np.concatenate([window.visible, window.matched]) if self._keep_matches else window.visible
            on_topic = messages.on_topic(stored, analyser)
            ledger.note_window(window.choice, window.seen, on_topic, window.seconds, window.requests)
            ledger.note_found(window.seen.window + 1, window.found)

        visible = np.concatenate([window.visible for window in played])
        why = np.full(len(messages), -1)
        why[visible] = np.concatenate([window.is_followed for window in played])
        if self._keep_matches:
            why[np.concatenate([window.matched for window in played])] = 2
        stored = np.flatnonzero(why >= 0)
        tables = ledger.tables() | {"posts": stored_posts(messages, stored, _WHY.take(why[stored]), analyser, length)}
        if loop.rules.page:
            asked = np.repeat(windows, [len(window.visible) for window in played])[np.argsort(visible)]
            tables["posts"] = as_caught(
                tables["posts"], asked * length * MICROSECONDS, (asked + 1) * length * MICROSECONDS
            )

        everything = np.arange(*np.searchsorted(messages.window, [windows.start, windows.stop]))
        # A costly topic is never asked about the posts that the run did not see, so their truth is unknown.
        if analyser.has_topic and (not analyser.costly or loop.rules.discover == "topic"):
            tables["truth"] = truth(
                messages,
                everything[messages.on_topic(everything, analyser)],
                visible[messages.on_topic(visible, analyser)],
                analyser,
            )
        return PlayedRows(span, windows, len(everything), tables)


def _span_of(block: pa.Table) -> Span:
    span = label_of(block, Span)
    assert span is not None, "the blocks must come from SortByWindow"
    return span
