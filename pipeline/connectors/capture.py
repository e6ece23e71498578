"""The connector's loop: pass on what concerns the study, and seal each window with the truth about it.

What concerns a study is for `transforms.delivery` to say, as it does in a replay.
"""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, groupby
from threading import Event as Flag

import msgspec
import numpy as np

from pipeline.config.settings import Settings
from pipeline.connectors.searching import ADDED_CHARACTERS, Matcher, Searcher
from pipeline.connectors.source import (
    Event,
    Finished,
    Interrupted,
    Payload,
    Source,
    SourceContext,
    Watching,
    budget_spent,
    rules_told,
)
from pipeline.connectors.topics import ControlReader, PostsWriter, amended
from pipeline.store import files
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Hashes
from policy_state.errors import EarshotError
from transforms.classify.analyser import load_analyser
from transforms.delivery import DailyBudget, Parties, Pause
from transforms.parse.platforms.canonical import as_record
from transforms.parse.records import read_items
from transforms.polling import Request
from transforms.posts import MICROSECONDS, Post
from transforms.windows.sorting import MAX_WINDOWS
from transforms.windows.wire import Control, Gap, Watched, Why

Span = tuple[int, int]


class Watch:
    """Turns a source's changes of state into each window's watched spans and gaps."""

    def __init__(self, state: Watching | Interrupted) -> None:
        self._state = state
        self._recorded_until = state.time
        self._pause = Gap(0, 0, "")
        self._spans: list[tuple[Span, frozenset[str]]] = []
        self._gaps: list[Gap] = []

    @property
    def accounts(self) -> frozenset[str] | None:
        """Those that the source is delivering, or None while it is interrupted."""
        return self._state.accounts if isinstance(self._state, Watching) else None

    def change(self, state: Watching | Interrupted) -> None:
        if state._replace(time=0) != self._state._replace(time=0):
            self._record_until(state.time)
            self._state = state

    def pause(self, start: int, end: int, cause: str) -> None:
        """Count nobody as watched from `start` until `end`, though the source delivers. This ends an earlier pause."""
        self._record_until(start)
        self._pause = Gap(start, end, cause, paused=True)

    def note_delay(self, start: int, end: int, cause: str) -> None:
        self._gaps.append(Gap(start, end, cause, lost=False))

    def cut(self, end: int) -> tuple[list[Watched], list[Gap]]:
        """Hand over all that happened since the last cut. The present state carries on."""
        self._record_until(end)
        spans_of: dict[str, list[Span]] = defaultdict(list)
        for (start, stop), accounts in self._spans:
            for account in accounts:
                spans = spans_of[account]
                if spans and spans[-1][1] == start:
                    spans[-1] = (spans[-1][0], stop)
                else:
                    spans.append((start, stop))
        groups = defaultdict(list)
        for account in sorted(spans_of):
            groups[tuple(spans_of[account])].append(account)
        gaps, self._gaps, self._spans = self._gaps, [], []
        return [Watched(accounts, list(spans)) for spans, accounts in groups.items()], gaps

    def _record_until(self, end: int) -> None:
        start, state = self._recorded_until, self._state
        self._recorded_until = max(start, end)
        if isinstance(state, Watching) and start < (paused_until := min(end, self._pause.end)):
            self._gaps.append(msgspec.structs.replace(self._pause, start=start, end=paused_until))
            start = paused_until
        if end <= start:
            return
        if isinstance(state, Watching):
            self._spans.append(((start, end), state.accounts))
            if state.trouble:
                self._gaps.append(Gap(start, end, state.trouble))
        else:
            self._gaps.append(Gap(start, end, state.cause, paused=state.paused))


_SAVE_SECONDS = 5.0
_MOST_RECENT = 20_000  # hashes in the small file, which is rewritten often, before they join the large one


class CapturedAccounts:
    """Remembers accounts by their hashes alone, so that forgetting one leaves its id in no file."""

    def __init__(self, run: str) -> None:
        self._older_path = files.join(run, "connector", "heard-older.v1")
        self._recent_path = files.join(run, "connector", "heard-recent.v1")
        self._older, self._recent = _load(self._older_path), set(_load(self._recent_path).tolist())
        self._unsaved = False
        self._saved_at = time.monotonic()

    def remember(self, accounts: Iterable[str]) -> None:
        if new := [code for code in hash_texts(accounts).tolist() if not self._has(code)]:
            self._recent.update(new)
            self._unsaved = True
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def remembers(self, account: str) -> bool:
        return self._has(hash_texts([account]).item())

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if not self._unsaved:
            return
        if len(self._recent) > _MOST_RECENT:
            self._older = np.union1d(self._older, np.fromiter(self._recent, "<u8"))
            files.write(self._older_path, self._older.tobytes())
            self._recent = set()
        files.write(self._recent_path, np.fromiter(self._recent, "<u8").tobytes())
        self._unsaved = False

    def _has(self, code: int) -> bool:
        if code in self._recent:
            return True
        place = self._older.searchsorted(np.uint64(code))
        return bool(place < len(self._older) and int(self._older[place]) == code)


def _load(path: str) -> Hashes:
    return np.frombuffer(files.read(path) if files.exists(path) else b"", "<u8")


_POLL_SECONDS = 0.05
_STALL_SECONDS = 2.0
_AUTHORS_PER_RECORD = 1000


class Capture:
    """Runs one source for a study. `settings` are those that it began with; amendments come with the follow sets."""

    def __init__(
        self,
        settings: Settings,
        context: SourceContext,
        source: Source,
        posts: PostsWriter,
        control: ControlReader,
        before_seal: Callable[[], None] = lambda: None,
        after_poll: Callable[[str | None], None] = lambda cause: None,
    ) -> None:
        self._settings, self._context, self._source = settings, context, source
        self._posts, self._control, self._before_seal = posts, control, before_seal
        self._after_poll = after_poll  # is told why nothing is being heard, if that is so
        self._interruption: str | None = None
        self._length = settings.rules.window_seconds * MICROSECONDS
        self._window = self._now = 0
        self._watch = Watch(Interrupted(0, ""))
        self._applied: Control | None = None
        self._requested: frozenset[str] = frozenset()
        self._authors: set[str] = set()
        self._requests: list[Request] = []
        self._ended = False
        self._captured = CapturedAccounts(context.run) if source.sees_everyone else None
        is_matching = settings.rules.discover == "topic" or (
            settings.rules.search_every_seconds and source.sees_everyone
        )
        self._matcher = Matcher(load_analyser(settings.topic)) if is_matching else None
        self._searcher: Searcher | None = None
        last_seal = posts.tail.seal
        self._budget = DailyBudget(
            settings.rules.daily_posts, (context.resume_at or 1) - 1, last_seal.delivered if last_seal else 0
        )
        self._unsealed = posts.tail.delivered
        source.resume([item for raw in posts.tail.payloads for item in read_items(raw) if isinstance(item, Post)])

    def run(self, stop: Flag) -> None:
        """Capture until the source ends or `stop` is set, and then seal the open window."""
        if not self._begin(stop):
            return
        while not (self._ended or stop.is_set()):
            self._control.poll(_POLL_SECONDS if self._must_wait() else 0)
            if self._must_wait():
                continue
            if (newest := self._control.newest) is not self._applied and newest is not None:
                self._follow(newest)
            events = self._source.poll(_POLL_SECONDS)
            self._after_poll(self._source.waiting_out or self._interruption)
            self._take(events)
        if self._now > self._window * self._length or self._posts.count:
            self._watch.change(Interrupted(self._now, "the capture was stopped"))
            self._seal(final=True)

    def _begin(self, stop: Flag) -> bool:
        """Carry on after the last seal or, in a new study, open the window that the source's clock is in.

        Returns False if `stop` was set before the source said anything.
        """
        while not (first := self._source.poll(_POLL_SECONDS)):
            if stop.is_set():
                return False
        is_new = self._context.resume_at is None
        self._window = (self._context.resume_at or first[0].time) // self._length
        self._now = self._window * self._length
        cause = "the capture had not begun" if is_new else "the connector was not running"
        self._watch = Watch(Interrupted(self._now, cause))
        self._pause(self._budget.pause(self._now))
        if self._settings.rules.search_every_seconds:
            self._searcher = Searcher(self._context, self._source, self._window)
            self._pay_for_search()
        if is_new:
            self._posts.seal(window=self._window - 1, window_seconds=self._settings.rules.window_seconds, opening=True)
        self._take(first)
        return True

    def _must_wait(self) -> bool:
        newest = self._control.newest
        return self._source.lock_step and (newest is None or newest.window < self._window)

    def _follow(self, control: Control) -> None:
        if control.amendment and control.amendment != (self._applied and self._applied.amendment):
            self._amend(amended(self._settings, self._context.run, control.amendment))
        self._applied, self._requested = control, frozenset(control.accounts)
        if self._captured:
            self._captured.remember(self._requested)
        self._source.follow(self._requested)

    def _amend(self, settings: Settings) -> None:
        self._settings, self._budget.limit = settings, settings.rules.daily_posts
        self._pause(self._budget.pause(self._now))
        if self._matcher:
            self._matcher.analyser = load_analyser(settings.topic)
        self._source.amend(dataclasses.replace(self._context, **rules_told(settings.rules)))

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
        if isinstance(event, Request):
            self._requests.append(event)
        if isinstance(event, Watching):
            self._charge_unsealed(before=event.time)
        if isinstance(event, Watching | Interrupted):
            self._watch.change(event)
            self._interruption = event.cause if isinstance(event, Interrupted) and not event.paused else None

    def _move_to(self, moment: int) -> None:
        if (ahead := moment // self._length - self._window) > MAX_WINDOWS:
            raise EarshotError(f"The source's clock is {ahead:,} windows past the last seal. Start a new study.")
        for _ in range(ahead):
            self._seal()
        self._now = max(self._now, moment)

    def _pass_on(self, payloads: list[Payload]) -> None:
        """Write the posts that the study may have, and then the notices that concern it."""
        stored = [payload for payload in payloads if payload.is_history]
        payloads = [payload for payload in payloads if not payload.is_history] if stored else payloads
        for payload in stored:
            self._write(payload, "history")
        posts, rules = [payload for payload in payloads if payload.accounts], self._settings.rules
        if rules.discover == "active":
            self._authors.update(post.accounts[0] for post in posts)
        ids = [_id_of(post) for post in posts] if rules.sample_rate and rules.sample_unit == "message" else []
        parties = Parties.of([post.accounts for post in posts], ids)
        # An answer may come after its set has been replaced, and is kept all the same.
        listened_to = frozenset(parties.accounts) if rules.page else self._followed()
        is_followed, is_heard = parties.heard(np.arange(len(posts)), listened_to, rules, self._window)
        is_heard[is_heard] = self._pay_for([post.time for post in compress(posts, is_heard)])
        matches = self._matcher.matches(payloads) if self._matcher else {}
        if self._searcher:
            self._searcher.overhear(self._window, (matches[position] for position in sorted(matches)))
            matches = matches if rules.discover == "topic" else {}
        written = list(stored)
        positions = (position for position, payload in enumerate(payloads) if payload.accounts)
        for position, followed, heard in zip(positions, is_followed.tolist(), is_heard.tolist(), strict=True):
            if heard or position in matches:
                payload = matches.get(position) or payloads[position]
                self._write(payload, ("followed" if followed else "sampled") if heard else "matched")
                written.append(payload)
                if heard or self._settings.keep_matches:
                    stored.append(payload)
        for profile in self._source.describe(stored):
            self._write(Payload(self._now, as_record(profile)), "notice")
        if self._captured:
            self._captured.remember({account for payload in written for account in payload.parties()})
        for notice in (payload for payload in payloads if not payload.accounts):
            if not (self._captured and notice.subject) or self._captured.remembers(notice.subject):
                self._write(notice, "notice")

    def _followed(self) -> frozenset[str]:
        """A platform that filters may deliver for a new set before its source can vouch for that."""
        watched = self._watch.accounts
        if watched is None:
            return self._requested
        return watched if self._source.sees_everyone else watched | self._requested

    def _pay_for(self, times: list[int]) -> Bools:
        """Count posts against the day's budget, and return which of them it covers."""
        paid, pauses = self._budget.pay(np.array(times, np.int64))
        for pause in pauses:
            self._pause(pause)
        return paid

    def _pay_for_search(self) -> None:
        """Charge a search to the window at which the policy is shown it."""
        if self._searcher and (cost := self._searcher.costs.get(self._window)):
            self._pay_for([self._window * self._length] * cost)

    def _pause(self, pause: Pause) -> None:
        self._watch.pause(*pause, budget_spent(self._budget.limit or 0))

    def _charge_unsealed(self, before: int) -> None:
        """Count what a killed connector wrote after its last seal. The source will repeat the rest, from `before`."""
        unsealed, self._unsealed = self._unsealed, []
        self._pay_for([moment for moment in unsealed if moment < before])

    def _write(self, payload: Payload, why: Why) -> None:
        largest = self._posts.max_payload_bytes
        self._posts.write(
            payload.raw[:largest],
            type="payload",
            window=self._window,
            why="oversize" if len(payload.raw) > largest else why,
            late=payload.time < self._window * self._length,
            time=payload.time,
            text=payload.text and payload.text[:ADDED_CHARACTERS],
            attached=payload.attached and payload.attached[:ADDED_CHARACTERS],
            attached_from=payload.attached_from,
        )

    def _seal(self, *, final: bool = False) -> None:
        authors, self._authors = sorted(self._authors), set()
        for start in range(0, len(authors), _AUTHORS_PER_RECORD):
            listed = msgspec.json.encode(authors[start : start + _AUTHORS_PER_RECORD])
            self._posts.write(listed, type="active", window=self._window, why="notice")
        end = (self._window + 1) * self._length
        self._charge_unsealed(before=end)
        if self._captured:
            self._captured.save()  # or a crash would forget accounts whose posts are sealed, and miss their deletions
        self._source.sealing(end)
        (watched, gaps), requests, self._requests = self._watch.cut(end), self._requests, []
        if self._settings.rules.page:  # items wait on their pages, and a request tells if any scrolled off
            gaps = [msgspec.structs.replace(gap, lost=False) for gap in gaps]
        if self._searcher and not final:
            self._searcher.open(self._window + 1, self._settings, self._budget.delivered(end))
        began = time.monotonic()
        self._before_seal()
        self._posts.seal(
            window=self._window,
            window_seconds=self._settings.rules.window_seconds,
            watched=watched,
            requests=requests,
            gaps=gaps,
            sample_rate=self._settings.rules.sample_rate,
            delivered=self._budget.delivered(end - 1),
            final=final,
        )
        if (waited := time.monotonic() - began) > _STALL_SECONDS:
            cause = f"the broker did not answer for {waited:.0f}s"
            self._watch.note_delay(end, end + min(int(waited * MICROSECONDS), self._length), cause)
        self._window, self._now = self._window + 1, max(self._now, end)
        self._pay_for_search()


def _id_of(payload: Payload) -> str:
    return post.id if (post := payload.first_post()) else ""
