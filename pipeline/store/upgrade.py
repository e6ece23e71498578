"""Bring what an earlier release stored up to date. Every migration of a run is here.

A reader gets an old run's rows as they would be today, and changes nothing. The first writer rewrites the run.

Format 1 had a file for each window and no manifest. Format 2 did not record whose words `attached` holds, and kept
copies of a topic's examples.
"""

import functools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.keys import known_keys
from pipeline.store import files, payloads
from pipeline.store.manifest import (
    FORMAT_VERSION,
    SCHEMA_FILE,
    Damaged,
    Manifest,
    Part,
    Summary,
    read_manifest,
    read_part,
    read_summary,
    scan_readable,
)
from pipeline.store.orders import forgetting_orders, read_orders
from pipeline.store.tables import TABLES, table_of, window_numbers, with_values
from pipeline.store.topics import kept_topic
from policy_state.errors import EarshotError
from transforms.classify.analyser import load_analyser
from transforms.classify.meaning import Examples
from transforms.classify.spec import TopicSpec
from transforms.posts import MICROSECONDS, TEXTS, credit
from transforms.windows.orders import TOPIC_FILES, Order, fit_of_copy, in_run
from transforms.windows.wire import BUDGET_SPENT

if TYPE_CHECKING:
    from pipeline.store.changes import Change
    from pipeline.store.run import RunDirectory
    from transforms.loop import Loop

_log = logging.getLogger(__name__)

_SHORTEST_QUOTATION = 20  # a shorter line may equal a post's by chance


def with_new_columns(table: str, rows: pa.Table) -> pa.Table:
    """Rows from an older file or result, with what today's columns would have said. Newer rows come back unchanged."""
    if table == "posts":
        return with_values(rows, "late", pc.coalesce(rows["late"], pc.equal(rows["why"], "late")))
    if table == "gaps":
        return with_values(rows, "paused", pc.coalesce(rows["paused"], pc.starts_with(rows["cause"], BUDGET_SPENT)))
    return rows


def rows_today(run: str, manifest: Manifest, part: Part) -> pa.Table:
    """The rows of a file in a run of any format."""
    rows = read_part(run, manifest, part)
    if manifest.format_version == FORMAT_VERSION:
        return rows
    rows = with_new_columns(part.table, rows)
    return _credited(rows, *_quotations(run, manifest.summary.last_window)) if part.table == "posts" else rows


def to_today(change: "Change") -> None:
    """Rewrite a run's files in today's format, in one commit. Those that will not open are left for a repair."""
    old = Manifest(format_version=change.manifest.format_version, summary=change.summary, tables=change.manifest.tables)
    change.manifest.format_version, change.manifest.deletions_pending = FORMAT_VERSION, True
    change.write_schemas()
    if old.format_version == 1:
        _join_small_files(change, old)
    else:
        for parts in list(old.tables.values()):
            for part, rows in _readable(change.run, old, parts):
                change.replace(part, rows)
    change.commit()
    try:
        replace_examples(change.run)
    except EarshotError as error:  # `forget` tries again, and so does a study that resumes
        _log.warning("%s", error)


def missed_deleted_words(manifest: Manifest) -> bool:
    """Whether the run is from when a deletion left some copies of a post's words."""
    return manifest.format_version < 3


def absent_windows(run: "RunDirectory", summary: Summary) -> dict[str, list[range]]:
    """By table, the windows that a run of format 1 lacks. With no manifest, nothing else shows a missing file."""
    if summary.first_window is None or summary.last_window is None or not (summary.finished or summary.progress):
        return {}

    def windows_in(table: str, counting: str | None = None) -> np.ndarray:
        rows = run.read(table, ["window_start", counting] if counting else ["window_start"])
        windows = window_numbers(rows, summary.window_seconds)
        return windows[rows[counting].to_numpy() > 0] if counting else windows

    expected = {"windows": np.arange(summary.first_window, summary.last_window + 1)}
    if not forgetting_orders(run.path):  # which would explain it
        expected["exposure"] = windows_in("windows", "followed")
        if not summary.counts.deletions and len(run.read("posts", ["id"])) < summary.counts.posts:
            expected["posts"] = windows_in("windows", "posts")
    lacking = {table: np.setdiff1d(windows, windows_in(table)) for table, windows in expected.items()}
    runs = {
        table: np.split(each, np.flatnonzero(np.diff(each) > 1) + 1) for table, each in lacking.items() if len(each)
    }
    return {table: [range(span[0], span[-1] + 1) for span in spans] for table, spans in runs.items()}


def source_today(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run's record of its [source] table. X's once held the budget, which is now a rule of the study."""
    return {key: value for key, value in table.items() if (table.get("type"), key) != ("x", "daily_posts")}


def hears_of(settings: dict[str, Any]) -> str:
    """What a run's source heard. Format 1 did not record it, and there it follows from the source's settings."""
    source = settings.get("source") or {}
    filtered = source.get("type") == "bluesky" and source.get("mode", "filtered") == "filtered"
    usual = "own" if filtered or (source.get("type") == "x" and not source.get("received")) else "all"
    return str(settings.get("hears", usual))


def unrecorded(summary: Summary, stated: Collection[str], *, is_amended: bool = False) -> list[str]:
    """The rules that a run began without, and that its study file still does not state. They stay as in its state.

    What a source hears was once assumed. The budget was the source's own affair, and is until an amendment sets it.
    """
    rules = ["hears"] if is_amended else ["hears", "daily_posts"]
    return [name for name in rules if name not in summary.settings and name not in stated]


def topic_under(summary: Summary, amendment: Order | None = None) -> TopicSpec:
    """The topic of this amendment, or else the one that the run began with, which format 1 kept among the settings."""
    first = summary.topic or known_keys(TopicSpec, summary.settings)
    return (amendment and amendment.topic) or msgspec.convert(first, TopicSpec, strict=False)


def fingerprint_today(stored: str, topic: TopicSpec, run: str) -> str:
    """A topic's stored fingerprint, or a new one if it is by meaning and 0.2.0 judged it with other models."""
    if not (topic.describe or topic.examples):
        return stored
    analyser = load_analyser(in_run(topic, run))
    return analyser.fingerprint if analyser.is_known_as(stored) else stored


def topics_to_today(run: "RunDirectory", given: TopicSpec, stored: "Loop") -> None:
    """Bring an older run's topics up to date, before its study goes on. `given` is the study file's."""
    _note_new_judge(run, stored)
    replace_examples(run.path)
    if run.summary().topic:
        return
    began = topic_under(run.summary())  # format 1 kept no copy, so one is taken while the topic can still be found
    for spec in (given, began):
        if _fingerprint(spec) == fingerprint_today(stored.topic, began, run.path):
            topic = kept_topic(spec, run.path)
            with run.lock():
                summary = run.summary()
                summary.topic = msgspec.to_builtins(topic)
                run.write_summary(summary)
            return
    raise EarshotError(
        f"{run.path} keeps no copy of its topic, and the topic's file has changed. Set the file back and run "
        "`earshot amend`, which takes a copy. Then change it, and amend again."
    )


def replace_examples(run: str) -> None:
    """Put what was learned from them in place of the copies of examples in state/topics. `in_run` then names that."""
    if not files.names(files.join(run, TOPIC_FILES)):
        return
    wholes = [topic_under(read_summary(run)), *(order.topic for order in read_orders(run).values() if order.topic)]
    topics = [in_run(each, run) for whole in wholes for each in (whole, *whole.topics.values())]
    copied = [each for each in topics if f"/{TOPIC_FILES}/" in (each.examples or "") and not each.is_fitted]
    for topic in copied:
        try:
            learned = Examples(topic).topic().fit
        except EarshotError as error:
            raise EarshotError(f"{topic.examples} holds posts, and cannot yet give way to weights. {error}") from None
        files.write(fit_of_copy(topic), msgspec.json.encode(learned))
    for topic in copied:  # only now, as two descriptions may share one file
        files.delete(str(topic.examples))


def _note_new_judge(run: "RunDirectory", stored: "Loop") -> None:
    """Record it as an amendment when a topic by meaning is first judged in today's way."""
    summary = run.summary()
    topic = stored.orders.topic or topic_under(summary)
    if fingerprint_today(stored.topic, topic, run.path) != stored.topic and summary.last_window is not None:
        [judge] = load_analyser(in_run(topic, run.path)).judges()
        start = (summary.last_window + 1) * summary.window_seconds * MICROSECONDS
        after = f"{judge.model} (SHA-256 {judge.checksum}), with a new scale of scores"
        row = (start, "embedding_model", json.dumps(topic.embedding_model), json.dumps(after))
        run.append_once("new-judge", {"amendments": table_of("amendments", [row])})


def _fingerprint(spec: TopicSpec) -> str | None:
    with suppress(EarshotError):
        return load_analyser(spec).fingerprint
    return None


def _join_small_files(change: "Change", old: Manifest) -> None:
    change.manifest.tables = {table: [] for table in TABLES}
    for name in files.names(files.join(change.run, "index")):  # of a run that has lost its manifest
        change.remove(f"index/{name}")
    for table, parts in old.tables.items():
        stems = [part.path.partition("/")[2].removesuffix(".parquet") for part in parts]
        change.manifest.appended += [stem for stem in stems if stem.startswith(("stray-", "outage-"))]
        for name in files.names(files.join(change.run, table), hidden=True):
            if name != SCHEMA_FILE and name.endswith((".parquet", ".tmp")):
                change.remove(f"{table}/{name}")
        unread = {part.path: part for part in parts}
        pieces = (rows for part, rows in _readable(change.run, old, parts) if unread.pop(part.path))
        change.refill(table, pieces, max((change.summary.first_window or 0) - 1, 0))
        change.manifest.tables[table][:0] = unread.values()
        change.manifest.removals = [path for path in change.manifest.removals if path not in unread]


def _readable(run: str, manifest: Manifest, parts: Iterable[Part]) -> Iterator[tuple[Part, pa.Table]]:
    for part in parts:
        try:
            yield part, rows_today(run, manifest, part)
        except Damaged as error:
            _log.warning("%s", error)


Credits = dict[str, list[str] | None]


@functools.lru_cache(maxsize=1)
def _quotations(run: str, last_window: int | None) -> tuple[dict[str, tuple[str, str]], Credits]:
    """What the stored posts tell of each other, for rows that do not say whose words they were given.

    By each quote's id, its `attached` and the post that it quotes. And by their first lines, the posts that a repost
    seems to quote.
    """
    manifest, quotes, lines, by_line = read_manifest(run), {}, set[str](), Credits()

    def posts(columns: list[str], where: pc.Expression) -> Iterator[dict[str, Any]]:
        for rows in scan_readable(run, manifest, "posts", columns):
            yield from rows.filter(where).to_pylist()

    is_quote = pc.field("quoted").is_valid()
    for row in posts(["id", "kind", "quoted", "attached"], pc.field("attached").is_valid() | is_quote):
        if row["quoted"]:
            quotes[row["id"]] = (row["attached"] or "", row["quoted"])
        elif row["kind"] == "repost":
            lines.update(line for line in row["attached"].split("\n") if len(line) >= _SHORTEST_QUOTATION)
    for row in posts(["id", "author", "kind", "text"], pc.field("kind") != "repost") if lines else ():
        if (line := (row["text"] or "").partition("\n")[0]) in lines:
            by_line[line] = credit(row["id"], row["author"], by_line.get(line))
    return quotes, by_line


def _credited(posts: pa.Table, quotes: dict[str, tuple[str, str]], by_line: Credits) -> pa.Table:
    """Fill in `attached_from`, as far as the payload and the run's other posts tell."""

    def credits(row: dict[str, Any]) -> list[str] | None:
        found, lender = row["attached_from"], row["quoted"] or row["original"]
        if found:
            return list(found)
        if row["quoted"]:
            found = credit(row["quoted"], payloads.author_of(row["quoted"], row["raw"] or ""))
        attached, quoted = quotes.get(lender, ("", None))
        if quoted and attached in row["attached"]:  # as it is, too, if a deletion has emptied it
            found = credit(None, None, [*(found or ()), quoted])
        for line in row["attached"].split("\n") if row["kind"] == "repost" and not found else ():
            found = credit(None, None, [*(found or ()), *(by_line.get(line) or ())])
        return list(found) if found else None

    has_attached = posts["attached"].is_valid()
    rows = posts.filter(has_attached).select(["kind", "original", "quoted", "attached", "attached_from", "raw"])
    found = map(credits, rows.to_pylist())
    return with_values(
        posts, "attached_from", pa.array([next(found) if has else None for has in has_attached.to_pylist()], TEXTS)
    )
