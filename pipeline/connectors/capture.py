"""The connector: pass on what concerns the follow set and the sample, and seal each window with the truth about it."""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from threading import Event as Flag

import msgspec

from pipeline.config.settings import Settings
from pipeline.connectors.control_topic import ControlReader
from pipeline.connectors.posts_topic import PostsWriter
from pipeline.connectors.source import Event, Finished, Interrupted, Payload, Source, Watching
from pipeline.connectors.watch import Watch
from policy_state.errors import EarshotError
from policy_state.sampling import hash_texts, is_sampled
from transforms.posts import MICROSECONDS
from transforms.windows.sorting import MAX_WINDOWS
from transforms.windows.wire import MAX_PAYLOAD_BYTES, Control, Why

_POLL_SECONDS = 0.05
_STALL_SECONDS = 2.0
_AUTHORS_PER_RECORD = 10_000


class Capture:
    """`window` is the one to carry on in after a restart, or None for a new study."""

    def __init__(
        self, settings: Settings, source: Source, posts: PostsWriter, control: ControlReader, window: int | None
    ) -> None:
        self._settings, self._source, self._posts, self._control = settings, source, posts, control
        self._length = settings.window_seconds * MICROSECONDS
        self._applied: Control | None = None
        self._requested: frozenset[str] = frozenset()
        self._authors: set[str] = set()
        self._ended = False
        first = source.poll(_POLL_SECONDS)
        while not first:
            first = source.poll(_POLL_SECONDS)
        self._window = first[0].time // self._length if window is None else window
        self._now = self._window * self._length
        cause = "the capture had not begun" if window is None else "the connector was not running"
        self._watch = Watch(Interrupted(self._now, cause))
        if window is None:
            posts.seal(window=self._window - 1, window_seconds=settings.window_seconds, opening=True)
        self._take(first)

    def run(self, stop: Flag) -> None:
        while not (self._ended or stop.is_set()):
            self._control.poll(_POLL_SECONDS if self._must_wait() else 0)
            if self._must_wait():
                continue
            if (newest := self._control.newest) is not self._applied and newest is not None:
                self._applied, self._requested = newest, frozenset(newest.accounts)
                self._source.follow(self._requested)
            self._take(self._source.poll(_POLL_SECONDS))
        if self._now > self._window * self._length or self._posts.count:
            self._watch.change(Interrupted(self._now, "the capture was stopped"))
            self._seal(final=True)

    def _must_wait(self) -> bool:
        newest = self._control.newest
        return self._source.lock_step and (newest is None or newest.window < self._window)

    def _take(self, events: Sequence[Event]) -> None:
        for (kind, _), run in groupby(events, lambda event: (type(event), event.time // self._length)):
            group = list(run)
            if kind is Payload:
                self._move_to(max(event.time for event in group))
                self._pass_on([event for event in group if isinstance(event, Payload)])
                continue
            for event in group:
                self._apply(event)

    def _apply(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._move_to(event.time - 1)  # the last window is sealed as the final one
            self._now, self._ended = max(self._now, event.time), True
            return
        self._move_to(event.time)
        if isinstance(event, Watching | Interrupted):
            self._watch.change(event)

    def _move_to(self, moment: int) -> None:
        if (ahead := moment // self._length - self._window) > MAX_WINDOWS:
            raise EarshotError(f"The source's clock is {ahead:,} windows past the last seal. Start a new study.")
        for _ in range(ahead):
            self._seal()
        self._now = max(self._now, moment)

    def _pass_on(self, payloads: list[Payload]) -> None:
        start, watched = self._window * self._length, self._watch.accounts
        sampled = self._sampled(account for payload in payloads for account in payload.accounts)
        for payload in payloads:
            accounts = payload.accounts
            why: Why
            if self._settings.discover == "active":
                self._authors.update(accounts[:1])
            if not accounts:
                why = "notice"
            elif not (self._requested.isdisjoint(accounts) and watched.isdisjoint(accounts)):
                why = "followed"
            elif not sampled.isdisjoint(accounts):
                why = "sampled"
            else:
                continue
            if len(payload.raw) > MAX_PAYLOAD_BYTES:
                why = "oversize"
            elif payload.time < start:
                why = "late"
            raw = payload.raw[:MAX_PAYLOAD_BYTES]
            self._posts.write(raw, type="payload", window=self._window, why=why, time=payload.time, text=payload.text)

    def _sampled(self, accounts: Iterable[str]) -> set[str]:
        if not self._settings.sample_rate:
            return set()
        distinct = list(set(accounts))
        shown = is_sampled(hash_texts(distinct), self._settings.sample_rate, self._settings.seed, self._window)
        return {account for account, is_shown in zip(distinct, shown.tolist(), strict=True) if is_shown}

    def _seal(self, *, final: bool = False) -> None:
        authors, self._authors = sorted(self._authors), set()
        for start in range(0, len(authors), _AUTHORS_PER_RECORD):
            listed = msgspec.json.encode(authors[start : start + _AUTHORS_PER_RECORD])
            self._posts.write(listed, type="active", window=self._window, why="notice")
        end, began = (self._window + 1) * self._length, time.monotonic()
        watched, gaps = self._watch.cut(end)
        self._posts.seal(
            window=self._window,
            window_seconds=self._settings.window_seconds,
            watched=watched,
            gaps=gaps,
            sample_rate=self._settings.sample_rate,
            final=final,
        )
        if (waited := time.monotonic() - began) > _STALL_SECONDS:
            cause = f"the broker did not answer for {waited:.0f}s"
            self._watch.note_delay(end, end + min(int(waited * MICROSECONDS), self._length), cause)
        self._window, self._now = self._window + 1, max(self._now, end)
