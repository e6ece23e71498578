"""Move closed windows from the results topic into the run directory, each exactly once.

A commit writes the tables' parts and then summary.json, which holds the last window and where to resume reading.
After a crash in between, the parts that the summary does not cover are deleted and written again.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.forgetting.rows import without_forgotten
from pipeline.results.forgetting.state import Sweeper, forgotten_in
from pipeline.store import files
from pipeline.store.checkpoints import prune_checkpoints
from pipeline.store.deletions import apply_deletions
from pipeline.store.run import RunDirectory, add_up, window_part
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES, conform
from policy_state.errors import EarshotError
from transforms import ipc
from transforms.posts import MICROSECONDS
from transforms.windows.wire import Result

_log = logging.getLogger(__name__)

_DELETING_EVERY_SECONDS = 300  # applying deletions reads the ids of every stored post


@dataclass
class _Window:
    first_offset: int
    attempts: dict[str, dict[int, Result]] = field(default_factory=lambda: defaultdict(dict))

    def whole(self) -> list[Result] | None:
        complete = (parts for parts in self.attempts.values() if 0 in parts and len(parts) == parts[0].parts)
        return next(([parts[index] for index in range(len(parts))] for parts in complete), None)


class Archiver:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._waiting: dict[int, _Window] = {}
        self._sweeper = Sweeper(run)
        self._deleted_at = -float(_DELETING_EVERY_SECONDS)
        with run.lock():
            summary = run.summary()
            self._discard_uncommitted(summary)
        assert summary.progress is not None
        self._last_window = summary.last_window
        self.offset = summary.progress.results_offset
        self._deleted_ids = set(run.read("deletions", ["id"])["id"].drop_null().to_pylist())

    def receive(self, offset: int, value: bytes) -> None:
        try:
            result = msgspec.json.decode(value, type=Result)
        except (msgspec.DecodeError, UnicodeError) as error:
            _log.warning("Ignoring message %d of the results topic: %s", offset, error)
        else:
            if result.window is None:
                self._run.append_once(f"stray-{result.attempt}-{result.part}", _tables([result]), self._storable)
            elif self._last_window is None or result.window > self._last_window:
                self._waiting.setdefault(result.window, _Window(offset)).attempts[result.attempt][result.part] = result
        self.offset = offset + 1

    def commit(self) -> Summary | None:
        """Store the windows that are whole and next in line, if there are any."""
        windows = self._next_in_line()
        if not windows:
            return None
        tables = _tables([result for results in windows.values() for result in results])
        if "deletions" in tables:
            self._deleted_ids.update(tables["deletions"]["id"].drop_null().to_pylist())
        with self._run.lock():
            summary = self._run.summary()
            self._advance(summary, windows)
            add_up(summary, tables)
            self._run.append(window_part(min(windows)), self._storable(tables))
            self._run.write_summary(summary)
            prune_checkpoints(self._run.path, max(windows))
        self._last_window = max(windows)
        return summary

    def apply_deletions(self, *, now: bool = False) -> None:
        """The platform's, to the posts; and the researcher's, to what the pipeline has written since."""
        with self._run.lock():
            self._sweeper.sweep(again=now)
        if not now and time.monotonic() - self._deleted_at < _DELETING_EVERY_SECONDS:
            return
        self._deleted_at = time.monotonic()
        with self._run.lock():
            summary = self._run.summary()
            assert summary.progress is not None
            if parts := [part for part in self._run.parts("deletions") if part > summary.progress.deletions_applied]:
                apply_deletions(self._run, pa.concat_tables(self._run.read_part("deletions", part) for part in parts))
                summary.progress.deletions_applied = parts[-1]
                self._run.write_summary(summary)

    def _storable(self, tables: dict[str, pa.Table]) -> dict[str, pa.Table]:
        """A platform may deliver a post again after it was deleted. Called under the lock, so `forget` misses none."""
        tables = without_forgotten(tables, forgotten_in(self._run))
        posts = tables.get("posts")
        if posts is None or not self._deleted_ids:
            return tables
        named = {*posts["id"].to_pylist(), *posts["original"].to_pylist()}
        deleted = pa.array(list(named & self._deleted_ids), pa.string())
        return tables | {"posts": posts.filter(~(pc.field("id").isin(deleted) | pc.field("original").isin(deleted)))}

    def _next_in_line(self) -> dict[int, list[Result]]:
        windows: dict[int, list[Result]] = {}
        window = min(self._waiting, default=0) if self._last_window is None else self._last_window + 1
        while window in self._waiting and (results := self._waiting[window].whole()):
            if self._last_window is None and not windows and not results[0].outcome.opening:
                break
            windows[window] = results
            del self._waiting[window]
            window += 1
        return windows

    def _advance(self, summary: Summary, windows: dict[int, list[Result]]) -> None:
        progress, outcomes = summary.progress, [results[0].outcome for results in windows.values()]
        assert progress is not None
        if outcomes[0].opening:
            summary.first_window = min(windows) + 1
        summary.last_window, summary.finished = max(windows), outcomes[-1].final
        summary.counts.duplicates += sum(outcome.duplicates for outcome in outcomes)
        summary.counts.skipped += sum(outcome.skipped for outcome in outcomes)
        progress.archived_at = datetime.now(UTC)
        progress.results_offset = min((window.first_offset for window in self._waiting.values()), default=self.offset)
        if not outcomes[-1].opening:
            progress.requested, progress.applied = outcomes[-1].requested, outcomes[-1].applied
            progress.sealed_at = datetime.fromtimestamp(outcomes[-1].sealed_at / 1000, UTC)
        if events := [outcome.last_event for outcome in outcomes if outcome.last_event]:
            progress.last_event = datetime.fromtimestamp(max(events) / MICROSECONDS, UTC)

    def _discard_uncommitted(self, summary: Summary) -> None:
        if summary.mode != "live":
            raise EarshotError(f"{self._run.path} holds a replay. Choose another `out`.")
        committed = window_part(summary.last_window or 0)
        for table in TABLES:
            for name in files.names(self._run.file(table), hidden=True):
                part = name.removesuffix(".parquet")
                if name.endswith(".tmp") or (part.isdecimal() and part > committed):
                    files.delete(self._run.file(table, name))


def _tables(results: Sequence[Result]) -> dict[str, pa.Table]:
    pieces = defaultdict(list)
    for result in results:
        for name, rows in result.tables.items():
            pieces[name].append(conform(name, ipc.from_bytes(rows)))
    return {name: pa.concat_tables(pieces[name]) for name in TABLES if name in pieces}
