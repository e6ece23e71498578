"""A run directory, as the rest of Earshot reads and writes it, and scans of tables that may outgrow memory."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.keys import as_keys
from pipeline.config.rules import rules_for
from pipeline.config.settings import Settings
from pipeline.store import deletions, erasure, files, forgetting, index, upgrade
from pipeline.store.changes import OUTBOX, changing, locked
from pipeline.store.erasure import without_forgotten
from pipeline.store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    NOTE,
    SCHEMA_FILE,
    SET_ASIDE,
    STAGED,
    SUMMARY,
    Manifest,
    Part,
    Summary,
    has_rows,
    read_manifest,
    read_part,
    read_summary,
)
from pipeline.store.orders import forgotten_in
from pipeline.store.sweeping import FILES, TYPED
from pipeline.store.tables import TABLES, conform, in_batches
from policy_state.errors import EarshotError
from transforms.classify.analyser import frozen, load_analyser
from transforms.posts import MICROSECONDS, TIMESTAMP

ENTRIES = {name for pattern in FILES if (name := pattern.partition("/")[0])[0] != "."} - {NOTE}
_LITTER = {"desktop.ini", "Thumbs.db"}  # which file managers leave in any folder
_TOKENS_KEPT = 1000
_ROWS_AT_ONCE = {"posts": 100_000, "rejected": 10_000}
_NARROW_ROWS_AT_ONCE = 1_000_000
_WINDOWS_AHEAD = {"posts": 0, "exposure": 0, "windows": 0, "accounts": 1}  # an account is listed for the next window


def window_part(window: int) -> str:
    """The name of the file that starts at a window; such names sort by time."""
    return f"{window:012d}"


@dataclass(frozen=True)
class RunDirectory:
    """A run in a folder or under a URL. What it reads leaves out whatever has been deleted or forgotten."""

    path: str

    def file(self, *names: str) -> str:
        return files.join(self.path, *names)

    def has_summary(self) -> bool:
        """Whether a run has been created here. If it has since lost its summary, reading that says so."""
        return files.exists(self.file(SUMMARY)) or files.exists(self.file(MANIFEST)) or has_rows(self.path)

    def refuse_foreign_files(self) -> None:
        foreign = set(files.names(self.path)) - ENTRIES - _LITTER
        if not self.has_summary():  # then a folder named like one of ours is the user's, unless it is empty
            folders = [*TABLES, "index", OUTBOX, SET_ASIDE]
            foreign |= {name for name in folders if set(files.names(self.file(name))) - {SCHEMA_FILE}}
        if foreign:
            raise EarshotError(f"{self.path} holds {min(foreign)!r}, which is no part of a run. Choose another folder.")

    def make_room(self, *, overwrite: bool) -> None:
        """Refuse a folder that is in use. Asked to overwrite, remove an earlier replay and nothing else."""
        self.refuse_foreign_files()
        if not set(files.names(self.path)) - _LITTER:
            return
        if not self.has_summary():
            raise EarshotError(f"{self.path} is not empty, and holds no run to replace. Choose another folder.")
        if self.summary().mode == "live":
            raise EarshotError(f"{self.path} holds a live capture, which is never overwritten. Choose another folder.")
        if not overwrite:
            raise EarshotError(f"{self.path} already holds a run. Choose another --out, or pass --overwrite.")
        self.remove()

    def remove(self) -> None:
        # The summary goes last, so that a removal that was interrupted can be done again.
        for name in [STAGED, TYPED, *(ENTRIES - {SUMMARY}), SUMMARY]:
            files.delete(self.file(name))

    def lock(self, purpose: Literal["files", "report"] = "files") -> AbstractContextManager[object]:
        """Take turns at changing the run's files, or at writing its report. To hold both, take them in that order."""
        return locked(self.path) if purpose == "files" else files.hold_lock(self.file(".report.lock"))

    def create(self, summary: Summary) -> None:
        """Begin a run. A retry keeps the files that have been stored since."""
        with changing(self.path, None if files.exists(self.file(MANIFEST)) else Manifest(summary=summary)) as change:
            change.manifest.summary = summary
            change.write_schemas()

    def write_summary(self, summary: Summary) -> None:
        with changing(self.path) as change:
            change.manifest.summary = summary

    def append(self, part: str, tables: Mapping[str, pa.Table]) -> None:
        """Store each table's rows as a file named `part`. Doing it again replaces those files."""
        with changing(self.path) as change:
            whole = {table: conform(table, rows) for table, rows in tables.items()}
            for table, rows in without_forgotten(whole, forgotten_in(self.path)).items():
                if len(rows):
                    change.put(table, part, rows)

    def append_once(self, token: str, tables: Mapping[str, pa.Table]) -> None:
        """Add and count rows that belong to no window. Doing it again with the same token changes nothing."""
        with changing(self.path) as change:
            if token not in change.manifest.appended:
                change.manifest.appended = [*change.manifest.appended[-_TOKENS_KEPT:], token]
                deletions.store_rows(change, tables)
                add_up(change.summary, {name: rows for name, rows in tables.items() if name != "deletions"})

    def summary(self) -> Summary:
        return read_summary(self.path)

    def require_whole(self) -> None:
        """Name the first file of a table that is missing or has the wrong size. This reads no rows."""
        manifest = read_manifest(self.path)
        for table, parts in manifest.tables.items():
            sizes = files.sizes(self.file(table)) if parts and parts[-1].size else {}
            for part in parts:
                if part.size and sizes.get(part.path.partition("/")[2]) != part.size:
                    read_part(self.path, manifest, part, [])  # raises, unless a writer has only just replaced it

    def scan(
        self, table: str, columns: Sequence[str] | None = None, *, windows: range | None = None
    ) -> Iterator[pa.Table]:
        """A table one file at a time, in order. With `windows`, only the files that may hold rows of those."""
        manifest = read_manifest(self.path)
        parts = [part for part in manifest.tables[table] if windows is None or _overlaps(part, windows)]
        return self._shown(manifest, table, parts, columns)

    def read(self, table: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None) -> pa.Table:
        empty = TABLES[table].empty_table().select(columns or TABLES[table].names)
        parts = (rows if where is None else rows.filter(where) for rows in self.scan(table, columns))
        return pa.concat_tables([empty, *parts])

    def posts_by_id(self, ids: Collection[str]) -> pa.Table:
        """Those of the posts that the run holds. Only the files that have them are read."""
        manifest, wanted = read_manifest(self.path), index.keys(index.Role.POST, ids)
        parts = [part for part in manifest.tables["posts"] if index.held_by(self.path, manifest, part, wanted).any()]
        is_wanted = pc.field("id").isin(pa.array(ids, pa.string()))
        found = (posts.filter(is_wanted) for posts in self._shown(manifest, "posts", parts, None))
        return pa.concat_tables([TABLES["posts"].empty_table(), *found])

    def _shown(
        self, manifest: Manifest, table: str, parts: list[Part], columns: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        deleted = deletions.pending(self.path, manifest) if table in deletions.WITH_WORDS else None
        forgotten = forgetting.pending(self.path, manifest)
        for part in parts:
            if not (deleted or forgotten) and manifest.format_version == FORMAT_VERSION:
                yield read_part(self.path, manifest, part, columns)
                continue
            rows = upgrade.rows_today(self.path, manifest, part)
            rows = deleted.removed_from(rows, table) if deleted else rows
            rows = forgotten.removed_from(table, rows) if forgotten else rows
            yield rows if columns is None else rows.select(columns)


def _overlaps(part: Part, windows: range) -> bool:
    too_early = part.last_window is not None and part.last_window < windows.start
    too_late = part.first_window is not None and part.first_window >= windows.stop
    return not (too_early or too_late)


def add_up(summary: Summary, tables: Mapping[str, pa.Table]) -> None:
    """Bring the summary's totals up to date with rows being appended."""
    counts = summary.counts
    for window in tables["windows"].drop_columns("window_start").to_pylist() if "windows" in tables else []:
        counts.windows += 1
        counts.posts += window["posts"]
        counts.on_topic += window["on_topic"]
        counts.accounts = window["known"]
        summary.total_reward += window["reward"]  # one at a time, so the sum does not depend on the batching
    counts.gaps += len(tables.get("gaps", ()))
    counts.rejected += len(tables.get("rejected", ()))
    counts.deletions += len(tables.get("deletions", ()))
    if "truth" in tables:
        totals = conform("truth", tables["truth"]).filter(pc.field("keyword").is_null() & pc.field("topic").is_null())
        counts.on_topic_in_stream += pc.sum(totals["on_topic"], min_count=0).as_py()
    if counts.on_topic_in_stream:
        summary.recall = counts.on_topic / counts.on_topic_in_stream


def new_summary(settings: Settings, mode: Literal["replay", "live"], name: str) -> Summary:
    analyser, rules = load_analyser(settings.topic), rules_for(settings)
    return Summary(
        mode=mode,
        name=name,
        window_seconds=rules.window_seconds,
        seed=settings.rules.seed,
        settings=as_keys(settings) | {"policy": rules.policy, "hears": rules.hears, "set": rules.params},
        topic=msgspec.to_builtins(frozen(settings.topic)),
        model_checksum=analyser.model_checksum,
        judges=analyser.judges(),
        topic_words=analyser.topic_words(),
    )


def batches(
    run: RunDirectory,
    summary: Summary,
    table: str,
    columns: Sequence[str] | None = None,
    *,
    windows: range | None = None,
) -> Iterator[pa.Table]:
    """A table's rows as of `summary`, in order, so that all tables are read as of one moment.

    No window is split between batches. With `windows`, files that hold no row of those are passed over.
    """
    at_once = _ROWS_AT_ONCE.get(table, _NARROW_ROWS_AT_ONCE)
    if summary.mode == "replay" or table not in _WINDOWS_AHEAD:
        return in_batches(run.scan(table, columns, windows=windows), at_once)
    last = (summary.last_window or 0) + _WINDOWS_AHEAD[table]
    is_covered = pc.field("window_start") <= pa.scalar(last * summary.window_seconds * MICROSECONDS, TIMESTAMP)
    wanted = list(columns or TABLES[table].names)
    parts = run.scan(table, list(dict.fromkeys([*wanted, "window_start"])), windows=windows)
    return in_batches((rows.filter(is_covered).select(wanted) for rows in parts), at_once)


def accounts_heard(run: RunDirectory, summary: Summary, posts: pa.Table | None = None) -> set[str]:
    """Every account that was followed, or that a stored post is by, answers or quotes. `posts` stands for them all."""
    accounts: set[str] = set()
    for rows in batches(run, summary, "exposure", ["account"]):
        accounts.update(erasure.distinct(rows["account"]))
    columns = ["author", "kind", "target", "original", "quoted", "attached_from"]
    for rows in batches(run, summary, "posts", columns) if posts is None else [posts]:
        accounts.update(erasure.words_in("posts", rows)[1], erasure.distinct(rows["target"]))
    return accounts


def wishes_unknown(run: RunDirectory, summary: Summary, posts: pa.Table | None = None) -> set[str]:
    """Those of the accounts heard whose labels the run has never been told. A profile may give a handle alone."""
    accounts = accounts_heard(run, summary, posts)
    for rows in batches(run, summary, "profiles", ["account", "labels"]):
        accounts.difference_update(rows["account"].filter(rows["labels"].is_valid()).to_pylist())
    return accounts
