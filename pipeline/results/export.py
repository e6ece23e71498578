"""`earshot export`: write a run's tables for other tools and people. It only reads, so it is safe during a capture."""

import dataclasses
import hashlib
import json
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.results import formats
from pipeline.results.coverage import gaps_of
from pipeline.results.methods import facts_of, files_unchecked, methods_paragraph, repeating
from pipeline.results.profiles import Withheld, reads_wishes, source_type
from pipeline.results.protocol import StudyProtocol, protocol_of
from pipeline.results.pseudonyms import IDENTIFYING, Pseudonyms, mapped
from pipeline.results.ranking import RANKING_COLUMNS, ranking_of, without_withheld
from pipeline.results.report import write_report
from pipeline.results.snapshot import Snapshot, is_on
from pipeline.results.templates import render
from pipeline.store import files
from pipeline.store.changes import changing
from pipeline.store.erasure import without
from pipeline.store.manifest import NOTE, SUMMARY, Manifest, Summary
from pipeline.store.run import ENTRIES, RunDirectory, accounts_heard, window_part
from pipeline.store.tables import TABLES, conform, holding, meanings, table_of, with_values
from pipeline.wording import counted, printable
from policy_state.errors import EarshotError
from transforms.posts import Holds

_RUN_TABLES = ("posts", "profiles", "exposure", "windows", "accounts", "gaps", "amendments", "truth")
_TABLES = ("posts", "sources", *_RUN_TABLES[1:])
_ENCODERS = {"csv": formats.as_csv, "jsonl": formats.as_jsonl, "parquet": formats.as_parquet, "ids": formats.as_ids}
_FORMAT_NAMES = {"ids": "bare ids", "parquet": "Parquet"}
_SINGLE_FILES = {"ids": "ids.txt", "graphml": "graph.graphml"}
_ADDED = {
    "posts": {
        "handle": "The author's handle, if known.",
        "url": "Its page on the platform; for a repost, the original's.",
    },
    "profiles": {"url": "Its page on the platform.", "withheld": "Whether it asks not to be shown in public."},
}


@dataclass(frozen=True)
class Exported:
    """A run's tables as an export gives them: with handles and links, without the withheld, and under pseudonyms."""

    snapshot: Snapshot
    key: bytes | None = None  # for pseudonyms
    include_withheld: bool = False
    only: str | None = None  # the named topic to which the posts and the sources are limited

    @cached_property
    def withheld(self) -> Withheld:
        return self.snapshot.withheld()

    @cached_property
    def left_out(self) -> Withheld:
        return Withheld() if self.include_withheld else self.withheld

    @property
    def asks_first(self) -> bool:
        """Whether an account is shown only once its wish is known."""
        return not self.include_withheld and reads_wishes(self.snapshot.summary)

    @cached_property
    def pseudonyms(self) -> Pseudonyms | None:
        if not self.key:
            return None
        distinct = self.snapshot.distinct
        # An account that was only ever answered is often named by a plain word, like @senate.
        answered = {name for name in distinct("posts", "target") if not name.isalpha()}
        names = distinct("accounts", "account") | distinct("posts", "author") | answered
        return Pseudonyms(self.key, names, self.snapshot.profiles.owners)

    @cached_property
    def protocol(self) -> StudyProtocol:
        """The study's, without the names that the export leaves out or hides."""
        protocol = protocol_of(self.snapshot)
        if self.key and (parameters := protocol.settings.get("set")):  # a policy's parameters may list accounts
            protocol = dataclasses.replace(
                protocol, settings=protocol.settings | {"set": dict.fromkeys(parameters, "[hidden]")}
            )
        return protocol.with_names_hidden(self.text)

    @cached_property
    def paragraph(self) -> str:
        only = self.only and self.text(self.only)
        return methods_paragraph(
            self.snapshot, self.protocol, left_out=self.left_out, pseudonyms=self.pseudonyms, only=only
        )

    def columns(self, table: str, *, raw: bool) -> dict[str, str]:
        """A table's columns, each with its meaning."""
        own = RANKING_COLUMNS if table == "sources" else meanings(table)
        dropped = IDENTIFYING if self.key else () if raw and source_type(self.snapshot.summary) else ("raw",)
        return {name: text for name, text in (own | _ADDED.get(table, {})).items() if name not in dropped}

    def rows(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """A table in at least one batch, which may be empty."""
        return (self._shown(table, rows, columns) for rows in self._stored(table, columns))

    def rows_of_a_run(self, table: str) -> Iterator[pa.Table]:
        """A table for an export that is a run: it has a run's own columns, and everyone's profile."""
        hidden = [*IDENTIFYING, *holding(table, Holds.CREDITS)] if self.pseudonyms else []
        columns = [name for name in TABLES[table].names if name not in hidden]
        if table != "profiles":
            return self.rows(table, columns)
        snapshot = self.snapshot
        accounts = accounts_heard(snapshot.run, snapshot.summary) | snapshot.distinct("accounts", "account")
        latest = snapshot.profiles.latest.filter(pc.field("account").isin(pa.array(accounts, pa.string())))
        return iter([self._shown(table, latest, columns)])

    def accounts(self, accounts: Sequence[str]) -> list[str]:
        kept = [account for account in accounts if account not in self.left_out]
        return [self.pseudonyms.account(account) for account in kept] if self.pseudonyms else kept

    def text(self, text: str) -> str:
        text = self.left_out.unnamed(text)
        return self.pseudonyms.text(text) if self.pseudonyms else text

    def _shown(self, table: str, rows: pa.Table, columns: Sequence[str]) -> pa.Table:
        rows = rows.filter(is_on(rows, self.only)) if self.only and table == "posts" else rows
        rows = without(table, rows, self.left_out.names) if self.left_out and table in TABLES else rows
        if table == "posts" and "url" in columns:
            rows = self.snapshot.with_links(rows)
        elif table == "profiles":
            asks = [account in self.snapshot.profiles.opted_out for account in rows["account"].to_pylist()]
            rows = rows.append_column("withheld", pa.array(asks, pa.bool_()))
        return self.pseudonyms.rows(rows.select(columns)) if self.pseudonyms else rows.select(columns)

    def _stored(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        snapshot, profiles = self.snapshot, self.snapshot.profiles
        if table == "sources":
            ranked = without_withheld(ranking_of(snapshot, self.only), self.left_out)
            yield with_values(ranked, "name", mapped(ranked["name"].combine_chunks(), self.left_out.unnamed))
        elif table == "profiles":
            yield profiles.of(pa.array(sorted(snapshot.distinct("exposure", "account")), pa.string()))
        elif table == "amendments":  # with files by their names alone
            changes, as_json = protocol_of(snapshot).amendments, partial(json.dumps, ensure_ascii=False)
            yield table_of(table, [(start, name, *map(as_json, values)) for start, name, *values in changes])
        elif table == "accounts" and self.asks_first:  # that an account was a candidate can tell what it writes about
            for rows in snapshot.batches(table):
                yield rows.filter(pc.or_(pc.equal(rows["how"], "seed"), profiles.have_labels(rows["account"])))
        else:  # payloads are most of a run's bytes, so they are read only if they are wanted
            wanted = [name for name in TABLES[table].names if name != "raw" or name in columns]
            yield from (conform(table, rows) for rows in snapshot.batches(table, wanted))


class Written(NamedTuple):
    """A file of an export, or a table of one that is a run."""

    name: str
    holds: str
    sha256: str | None  # a run lists those of its files itself
    columns: dict[str, str]  # each with its meaning


def write_export(
    exported: Exported, form: str, out: str, *, table: str | None = None, overwrite: bool = False
) -> tuple[list[Written], Path]:
    """Write an export, and return what was written and the path of its note.

    An `out` with an extension gets one table, and any other is a folder. A whole folder of Parquet is a run.
    """
    if table and form in _SINGLE_FILES:
        raise EarshotError(f"--table goes with csv, jsonl and parquet. The format {form} is made from the posts.")
    if exported.key and form == "ids":
        raise EarshotError("Ids are for fetching the posts again, which pseudonyms would prevent. Choose one.")
    if files.is_remote(out) or out == "-":
        raise EarshotError(f"--out {out}: an export comes with a note, so name a file or a folder on this machine.")
    require_outside(exported.snapshot.run, out)
    exported.snapshot.require_topic(exported.only)
    if form == "parquet" and not table and (Path(out).is_dir() or not out.lower().endswith(".parquet")):
        if exported.only:
            raise EarshotError("A folder of Parquet is a whole run. With --only, name a file or another --format.")
        copy = RunDirectory(out)
        _require_room(copy, overwrite=overwrite)
        return _write_run(copy, exported), Path(out, NOTE)

    paths, note = _destinations(form, out, table)
    files.require_free(*map(str, [*paths.values(), note]), overwrite=overwrite)
    with ExitStack() as together:
        note_file = together.enter_context(_unnamed_until_whole(note))  # opened first, so named last
        written = [
            _write(together.enter_context(_unnamed_until_whole(path)), path.name, exported, form, name)
            for name, path in paths.items()
        ]
        note_file.write(note_for(exported, form, written))
    return written, note


def note_for(exported: Exported, form: str, written: list[Written]) -> bytes:
    """The export's README.md: how the data was collected, how to repeat that, and what each column means."""
    protocol = exported.protocol
    return render(
        "note.md",
        edit=printable,
        exported=exported,
        form=form,
        written=written,
        protocol=protocol,
        facts=facts_of(protocol),
        gaps=gaps_of(exported.snapshot),
        repeating=repeating(protocol),
        unchecked=files_unchecked(protocol),
        now=datetime.now(UTC),
        wrap=textwrap.wrap,
    ).encode()


def require_outside(run: RunDirectory, out: str) -> None:
    if Path(out).resolve().is_relative_to(Path(run.path).resolve()):
        raise EarshotError(f"{out} is inside the run, where `earshot forget` would miss it. Choose another --out.")


def _destinations(form: str, out: str, table: str | None) -> tuple[dict[str, Path], Path]:
    path = Path(out)
    if path.is_file() or (path.suffix and not path.is_dir() and not out.endswith("/")):
        return {table or "posts": path}, path.with_name(f"{path.name}.{NOTE}")
    if form in _SINGLE_FILES:
        return {"posts": path / _SINGLE_FILES[form]}, path / NOTE
    return {name: path / f"{name}.{form}" for name in ([table] if table else _TABLES)}, path / NOTE


@contextmanager
def _unnamed_until_whole(path: Path) -> Iterator[BinaryIO]:
    """Write a file that a kill cannot leave behind, since `forget` would never find the posts in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        descriptor = None
    if descriptor is None:  # only Linux has files without a name; elsewhere the next export clears what is left
        with files.replacing(str(path)) as file:
            yield file
        return
    with open(descriptor, "wb") as file:
        yield file
        file.flush()
        os.fsync(descriptor)
        path.unlink(missing_ok=True)
        # Given any folder's descriptor, Python asks the system to follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _write(file: BinaryIO, name: str, exported: Exported, form: str, table: str) -> Written:
    digest, sizes = hashlib.sha256(), []

    def counting(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for rows in tables:
            sizes.append(len(rows))
            yield rows

    graph = None
    if form == "graphml":
        graph = formats.graph_of(exported.rows, None if exported.key else exported.snapshot.profiles)
        chunks, columns = graph.as_graphml(), graph.meanings
    else:
        columns = exported.columns(table, raw=form != "csv")  # a payload is too long for a cell
        columns = {"id": columns["id"]} if form == "ids" else columns
        chunks = _ENCODERS[form](counting(exported.rows(table, list(columns))))
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    holds = str(graph or f"{counted(sum(sizes), 'row')} of {table} as {_FORMAT_NAMES.get(form, form.upper())}")
    return Written(name, holds, digest.hexdigest(), columns)


def _require_room(copy: RunDirectory, *, overwrite: bool) -> None:
    """Refuse a folder that holds any run but an earlier export."""
    if os.path.isfile(copy.path):
        raise EarshotError(f"{copy.path} is a file, and a run is a folder. Choose another --out.")
    is_export = copy.has_summary() and copy.summary().mode == "export"
    if not is_export and (taken := ENTRIES.intersection(files.names(copy.path))):
        raise EarshotError(f"{copy.path} holds {min(taken)!r}, and is no earlier export. Choose another --out.")
    files.require_free(copy.file(SUMMARY), copy.file(NOTE), overwrite=overwrite)


def _write_run(copy: RunDirectory, exported: Exported) -> list[Written]:
    """Write a run that appears at one commit. It has no policy's state, and no rejected or deleted records."""
    summary, written = _summary(exported), []
    copy.remove()
    with changing(copy.path, Manifest(summary=summary)) as change:
        change.write_schemas()
        for table in _RUN_TABLES:
            for number, rows in enumerate(filter(len, exported.rows_of_a_run(table))):
                change.put(table, window_part(number + 1), rows)
            count = sum(part.rows or 0 for part in change.manifest.tables[table])
            change.summary.counts.exported += count if table == "posts" else 0
            written.append(Written(table, f"{counted(count, 'row')} as Parquet", None, meanings(table)))
        for order in exported.protocol.orders:
            if not order.search:  # its hits are strangers, of whom nothing else is known
                # A hash would tell whoever guesses a forgotten account that the guess is right.
                shown = replace(order, accounts=exported.accounts(order.accounts), digests=[])
                change.write(f"steering/{order.id}.json", msgspec.json.encode(shown))
                if order.action == "forget":
                    change.manifest.forgotten[f"{order.id}.json"] = shown
        change.write(NOTE, note_for(exported, "parquet", written))
    write_report(copy)
    return written


def _summary(exported: Exported) -> Summary:
    """The summary of an export that is a run. It is made field by field, so that nothing tells where the study ran."""
    protocol, old, windows = exported.protocol, exported.protocol.summary, exported.snapshot.windows
    kept = "name created total_reward recall window_seconds first_window seed versions inputs pilot reading"
    kept += " model_checksum topic_words warnings rechecked"
    return Summary(
        mode="export",
        finished=True,
        counts=replace(old.counts, exported=0),
        last_window=windows[-1] if windows else old.last_window,
        settings=protocol.settings | ({"source": protocol.source} if protocol.source else {}),
        methods=exported.paragraph,
        **{name: getattr(old, name) for name in kept.split()},
    )
