"""Move closed windows from the results topic into the run directory, each exactly once.

One commit stores the rows of some windows together with the summary, which says where to resume reading.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files, index
from pipeline.store.changes import OUTBOX, Change, changing
from pipeline.store.checkpoints import prune_checkpoints
from pipeline.store.deletions import apply_pending, erase_in_sheets, record_deletions, store_rows
from pipeline.store.erasure import signed
from pipeline.store.forgetting import finish_forgetting, share_orders
from pipeline.store.manifest import Damaged, Summary
from pipeline.store.run import RunDirectory, add_up
from pipeline.store.sweeping import Sweeper
from pipeline.store.tables import TABLES, conform, lost_windows, table_of
from pipeline.store.upgrade import with_new_columns
from pipeline.store.verifying import mend_copy
from policy_state.errors import EarshotError
from transforms import ipc
from transforms.posts import MICROSECONDS
from transforms.windows.wire import Result, WindowStats

_log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30.0  # for a missing window to be sent again, once later ones have come
_MOST_WAITING_BYTES = 256 << 20
_IS_HISTORY = pc.field("why").isin(["history"])
_FAR_AHEAD = 1000  # windows
_LAST_SECOND = 253_402_300_799  # of the year 9999


class Sink(Protocol):
    """Is told, at least once, of every post that the run stores, changes or removes."""

    def stored(self, posts: pa.Table) -> None: ...

    def removed(self, ids: Sequence[str]) -> None: ...


@dataclass
class _Closed:
    """A closed window, or a part of one."""

    outcome: WindowStats
    tables: dict[str, pa.Table]


@dataclass
class _Arriving:
    """The parts of one window's result that have come so far. A restarted pipeline may send another attempt."""

    first_offset: int
    attempts: dict[tuple[str, int], dict[int, _Closed]] = field(default_factory=lambda: defaultdict(dict))
    size: int = 0
    is_spoilt: bool = False  # a part would not decode

    def whole(self) -> _Closed | None:
        for (_, count), parts in self.attempts.items():
            if len(parts) == count:
                return _Closed(parts[0].outcome, _joined(parts[number].tables for number in range(count)))
        return None


class Archiver:
    """Give it the results topic's messages in order, and call `commit` and `sweep` every second or so."""

    def __init__(self, run: RunDirectory, sink: Sink | None = None) -> None:
        self._run, self._sink = run, sink
        self._waiting: dict[int, _Arriving] = {}
        self._sweeper = Sweeper(run.path)
        self._may_forget = True
        self._stuck_since: float | None = None
        if run.summary().mode != "live":
            raise EarshotError(f"{run.path} holds a replay. Choose another `out`.")
        for line in mend_copy(run):
            _log.warning("The run was copied while it changed. %s", line)
        share_orders(run)
        with changing(run.path) as change:
            apply_pending(change)
            erase_in_sheets(change)
        assert change.summary.progress is not None
        self._last_window, self._window_seconds = change.summary.last_window, change.summary.window_seconds
        self.offset = change.summary.progress.results_offset
        try:
            run.require_whole()
        except Damaged as fault:  # a capture matters more than an old file
            _log.warning("%s", fault)

    def receive(self, offset: int, value: bytes) -> None:
        """Take one message. One that cannot be used is listed in rejected/."""
        self.offset, arriving = offset + 1, None
        try:
            result = msgspec.json.decode(value, type=Result)
            if result.window is not None:
                if self._last_window is not None and result.window <= self._last_window:
                    self._stuck_since = None  # the pipeline is repeating itself, and may yet reach a missing window
                    if "deletions" in result.tables:  # a repaired run may have the window without them
                        record_deletions(self._run, self._decoded(result).tables["deletions"])
                    return
                arriving = self._waiting.setdefault(result.window, _Arriving(offset))
            part = self._decoded(result)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError, OSError, pa.ArrowException) as error:
            _log.warning("Message %d of the results topic cannot be used: %s", offset, error)
            row = (f"results topic, offset {offset}", f"it is no usable result ({type(error).__name__})", "")
            self._run.append_once(f"result-{offset}", {"rejected": table_of("rejected", [row])})
            if arriving:
                arriving.is_spoilt = True
        else:
            if arriving:
                arriving.attempts[result.attempt, result.parts][result.part] = part
                arriving.size += sum(rows.nbytes for rows in part.tables.values())
            else:
                self._run.append_once(f"stray-{result.attempt}-{result.part}", part.tables)

    def commit(self) -> Summary | None:
        """Store the windows that are whole and next in line, if there are any."""
        expected = None if self._last_window is None else self._last_window + 1
        first = min(self._waiting, default=0) if expected is None else expected
        windows, missing = self._in_line(first, opening=expected is None), range(0)
        if not windows:
            if (resumed := self._given_up_until(first)) is None:
                return None
            missing = range(min(first, resumed - 1), resumed)
            _log.warning("The results of %d windows never came. They are recorded as a gap.", len(missing))
            windows = self._in_line(resumed)
        last = max(windows, default=missing.stop - 1)
        with changing(self._run.path) as change:
            self._store(change, windows, missing)
            self._let_go(last)
            self._advance(
                change.summary, [window.outcome for window in windows.values()], min(windows or missing), last
            )
        self._last_window, self._stuck_since = last, None
        with self._run.lock():
            prune_checkpoints(self._run.path, last)
        return change.summary

    def sweep(self, *, now: bool = False) -> None:
        """Keep forgotten accounts out of what others have written since, and tell the sink what has changed.

        With `now`, as the archiver stops, every file is gone over again.
        """
        self._may_forget = self._may_forget and finish_forgetting(self._run)  # after a failure, it takes a repair
        for fault in self._sweeper.sweep(again=now):
            _log.warning("%s", fault)
        if self._sink is not None:
            _publish(self._run, self._sink)

    def _decoded(self, result: Result) -> _Closed:
        """Raises for anything that could not be stored, so that a commit meets no surprise."""
        tables = {name: conform(name, ipc.from_bytes(rows)) for name, rows in result.tables.items() if name in TABLES}
        for rows in tables.values():
            rows.validate(full=True)
        required = [
            *tables.get("windows", pa.table({})).columns,
            *([tables["posts"]["id"]] if "posts" in tables else []),
        ]
        seconds = [result.outcome.sealed_at / 1000, ((result.window or 0) + 1) * self._window_seconds]
        if any(column.null_count for column in required) or not 0 <= result.part < result.parts:
            raise ValueError("it is incomplete")
        if not all(0 <= second <= _LAST_SECOND for second in seconds):
            raise ValueError("its time is out of range")
        return _Closed(result.outcome, {name: with_new_columns(name, rows) for name, rows in tables.items()})

    def _in_line(self, first: int, *, opening: bool = False) -> dict[int, _Closed]:
        windows: dict[int, _Closed] = {}
        while (arriving := self._waiting.get(first + len(windows))) and (closed := arriving.whole()):
            windows[first + len(windows)] = closed
        return {} if opening and windows and not windows[first].outcome.opening else windows

    def _given_up_until(self, expected: int) -> int | None:
        """The window to go on from, once it is plain that the one expected will not come."""
        whole = {window: closed for window, each in self._waiting.items() if (closed := each.whole())}
        # One message alone could be a stray, and skipping far ahead to it would shut out every real window.
        onward = [each for each in whole if each + 1 in whole or each <= expected + 1 or whole[each].outcome.final]
        if expected in self._waiting and self._waiting[expected].is_spoilt:
            onward.append(expected + 1)
        if not onward:
            self._stuck_since = None
            return None
        self._stuck_since = self._stuck_since or time.monotonic()
        is_crowded = sum(each.size for each in self._waiting.values()) > _MOST_WAITING_BYTES
        return min(onward) if is_crowded or time.monotonic() - self._stuck_since >= _PATIENCE_SECONDS else None

    def _let_go(self, last: int) -> None:
        """Drop what is stored or given up, and strays from far ahead that the real results have overtaken."""
        offset = self._waiting[last].first_offset if last in self._waiting else 0
        self._waiting = {
            window: each
            for window, each in self._waiting.items()
            if window > last and (window <= last + _FAR_AHEAD or each.first_offset > offset)
        }

    def _store(self, change: Change, windows: dict[int, _Closed], missing: range) -> None:
        first, counts = min(missing or windows), change.summary.counts
        lost = lost_windows(missing, self._window_seconds, "the window's result never reached the archiver")
        tables = _joined([{"gaps": lost}, *_without_repeats(change, [window.tables for window in windows.values()])])
        add_up(change.summary, {name: rows for name, rows in tables.items() if name != "deletions"})
        counts.withheld += store_rows(change, tables, first).withheld

    def _advance(self, summary: Summary, outcomes: list[WindowStats], first: int, last: int) -> None:
        progress = summary.progress
        assert progress is not None
        if summary.first_window is None:
            summary.first_window = first + 1 if outcomes and outcomes[0].opening else first
        summary.last_window, summary.finished = last, bool(outcomes) and outcomes[-1].final
        summary.counts.duplicates += sum(outcome.duplicates for outcome in outcomes)
        summary.counts.skipped += sum(outcome.skipped for outcome in outcomes)
        progress.archived_at = datetime.now(UTC)
        progress.results_offset = min((window.first_offset for window in self._waiting.values()), default=self.offset)
        if outcomes and not outcomes[-1].opening:
            progress.requested, progress.applied = outcomes[-1].requested, outcomes[-1].applied
            progress.sealed_at = datetime.fromtimestamp(outcomes[-1].sealed_at / 1000, UTC)
        if events := [outcome.last_event for outcome in outcomes if outcome.last_event]:
            progress.last_event = datetime.fromtimestamp(max(events) / MICROSECONDS, UTC)


def _without_repeats(change: Change, windows: list[dict[str, pa.Table]]) -> list[dict[str, pa.Table]]:
    """The windows' tables without posts that the run has had before. Those count as duplicates, not as captured."""
    holding = [tables for tables in windows if "posts" in tables]
    posts = (signed(tables["posts"]["id"], tables["posts"]["author"].fill_null("")) for tables in holding)
    keys = index.keys(index.Role.SIGNED, (post for column in posts for post in column.to_pylist()))
    is_new = np.zeros(len(keys), bool)
    is_new[np.unique(keys, return_index=True)[1]] = True
    is_new &= ~index.held_in(change.run, change.manifest, "posts", keys)
    for tables in holding:
        kept, is_new = np.split(is_new, [len(tables["posts"])])
        if not kept.all():
            repeats, tables["posts"] = tables["posts"].filter(~kept), tables["posts"].filter(kept)
            repeats = repeats.filter(~_IS_HISTORY)  # which no total counts
            change.summary.counts.duplicates += len(repeats)
            totals = tables.get("windows", TABLES["windows"].empty_table()).to_pydict()
            totals["posts"] = [count - len(repeats) for count in totals["posts"]]
            totals["on_topic"] = [count - len(repeats.filter(repeats["on_topic"])) for count in totals["on_topic"]]
            tables["windows"] = pa.table(totals, TABLES["windows"])
        change.summary.counts.history += len(tables["posts"].select(["why"]).filter(_IS_HISTORY))
    return windows


def _joined(pieces: Iterable[dict[str, pa.Table]]) -> dict[str, pa.Table]:
    by_name = defaultdict(list)
    for tables in pieces:
        for name, rows in tables.items():
            by_name[name].append(rows)
    return {name: pa.concat_tables(tables) for name, tables in by_name.items()}


def _publish(run: RunDirectory, sink: Sink) -> None:
    """Tell the sink the present state of each post in the outbox. A later change puts the post there again."""
    for name in files.names(run.file(OUTBOX)):
        try:
            ids = msgspec.json.decode(files.read(run.file(OUTBOX, name)), type=set[str])
            posts = run.posts_by_id(ids)
        except (msgspec.DecodeError, UnicodeError, Damaged):
            continue  # it waits for `earshot verify --repair`, which names it
        if len(posts):
            sink.stored(posts)
        if gone := ids - set(posts["id"].to_pylist()):
            sink.removed(sorted(gone))
        files.delete(run.file(OUTBOX, name))
