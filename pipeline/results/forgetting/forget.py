"""`earshot forget`. The order comes first, so the archiver stores nothing more of the account while we work."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.results.forgetting.names import Names, ids_with_handles
from pipeline.results.forgetting.rows import may_name, without
from pipeline.results.forgetting.state import Sweeper, erased, forgotten_in
from pipeline.results.report.page import write_report
from pipeline.store import files
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES

_ABANDONED_SECONDS = 60


@dataclass
class Erasure:
    names: list[str]
    removed: Counter[str] = field(default_factory=Counter)  # rows, by table
    edited: int = 0  # others' posts that named the account


def forget(run: RunDirectory, typed: Collection[str]) -> Erasure:
    """Safe while the study runs, and safe to repeat if it was interrupted."""
    names = _with_aliases(run, set(typed))
    with run.lock():
        give_order(run.path, "forget", sorted(names), run.summary().last_window or 0)
        parts = [(table, part) for table in TABLES for part in run.parts(table)]
    own, others = _survey(run, names)
    finder, erasure = Names(names, others), Erasure(sorted(names))
    for table, part in parts:
        # A restarted archiver discards the parts that it had not committed.
        with run.lock(), suppress(FileNotFoundError):
            rows = run.read_part(table, part)
            kept = without(table, rows.filter(~own) if table == "posts" else rows, finder)
            if not kept.equals(rows):
                run.write_part(table, part, kept)
                erasure.removed[table] += len(rows) - len(kept)
                erasure.edited += _edited(rows, kept) if table == "posts" else 0
    with run.lock():
        Sweeper(run).sweep()
        _clean_summary(run)
        _delete_abandoned_files(run)
    write_report(run)
    return erasure


def _with_aliases(run: RunDirectory, names: set[str]) -> set[str]:
    """Handles lead to ids, and those to the handles that the account had at other times."""
    pairs = _pairs_naming(run, names)
    ids = {account for account, handle in pairs if handle in names} - names
    if ids:
        pairs |= _pairs_naming(run, ids)
    return names | ids | {handle for account, handle in pairs if account in names or account in ids}


def _pairs_naming(run: RunDirectory, names: set[str]) -> set[tuple[str, str]]:
    payloads = (posts["raw"].filter(may_name(posts["raw"], names)) for posts in run.scan("posts", ["raw"]))
    return {pair for column in payloads for raw in column.to_pylist() for pair in ids_with_handles(raw)}


def _survey(run: RunDirectory, names: set[str]) -> tuple[pc.Expression, set[str]]:
    """Which reposts carry the account's posts without saying whose they are, and which accounts have names like it."""
    written, others = [TABLES["posts"].empty_table().select(["id", "text"])], set()
    is_repost = pc.field("kind") == "repost"
    for posts in run.scan("posts", ["id", "text", "author", "kind", "target"]):
        written.append(posts.filter(pc.field("author").isin(list(names)) & ~is_repost).select(["id", "text"]))
        for column in (posts["author"], posts["target"]):
            others.update(column.filter(may_name(column, names)).unique().to_pylist())
    for found in run.scan("accounts", ["account"]):
        others.update(found["account"].filter(may_name(found["account"], names)).to_pylist())
    own = pa.concat_tables(written)
    texts = own.filter(pc.field("text") != "")["text"].unique()
    unsigned = pc.field("target").is_null() & pc.field("text").isin(texts)
    return is_repost & (pc.field("original").isin(own["id"].unique()) | unsigned), others - names


def _edited(before: pa.Table, after: pa.Table) -> int:
    columns = ["id", "text", "target", "raw"]
    unchanged = set(zip(*before.select(columns).to_pydict().values(), strict=True))
    return sum(row not in unchanged for row in zip(*after.select(columns).to_pydict().values(), strict=True))


def _clean_summary(run: RunDirectory) -> None:
    summary, digests = run.summary(), forgotten_in(run)
    summary.settings = erased(summary.settings, digests)
    summary.topic_words = erased(summary.topic_words, digests)
    summary.warnings = erased(summary.warnings, digests)
    summary.inputs = [replace(each, name=erased(each.name, digests)) for each in summary.inputs]
    run.write_summary(summary)


def _delete_abandoned_files(run: RunDirectory) -> None:
    """Half-written files that a crash left behind. Tables are written under the lock; other files may be in hand."""
    for path in [] if files.is_remote(run.path) else Path(run.path).rglob(".*.tmp"):
        with suppress(FileNotFoundError):
            if path.parent.name in TABLES or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
