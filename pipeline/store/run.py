"""Read and write a run directory. Every file appears atomically."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from pipeline.config.rules import rules_for
from pipeline.config.settings import Settings
from pipeline.store import files
from pipeline.store.summary import FORMAT_VERSION, Summary
from pipeline.store.tables import TABLES, conform
from policy_state.errors import EarshotError
from transforms.classify.analyser import frozen, load_analyser

_SCHEMA_PART = "0"  # has no rows, so that a table with none yet still opens
_ENTRIES = {*TABLES, "state", "steering", "connector", "summary.json", "report.html"}


def window_part(window: int) -> str:
    """The name of the part that starts at a window; such names sort by time."""
    return f"{window:012d}"


class _Version(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class RunDirectory:
    """A folder or any URL that Beam knows."""

    path: str

    def file(self, *names: str) -> str:
        return files.join(self.path, *names)

    def has_summary(self) -> bool:
        return files.exists(self.file("summary.json"))

    def refuse_foreign_files(self) -> None:
        foreign = set(files.names(self.path)) - _ENTRIES
        if not self.has_summary():  # then a folder named like one of our tables is the user's, unless it is empty
            foreign |= {table for table in TABLES if set(files.names(self.file(table))) - {f"{_SCHEMA_PART}.parquet"}}
        if foreign:
            raise EarshotError(f"{self.path} holds {min(foreign)!r}, which is no part of a run. Choose another folder.")

    def make_room(self, *, overwrite: bool) -> None:
        """Refuse a folder that is in use. Asked to overwrite, remove an earlier replay and nothing else."""
        self.refuse_foreign_files()
        if not files.names(self.path):
            return
        if not self.has_summary():
            raise EarshotError(f"{self.path} is not empty, and holds no run to replace. Choose another folder.")
        if self.summary().mode == "live":
            raise EarshotError(f"{self.path} holds a live capture, which is never overwritten. Choose another folder.")
        if not overwrite:
            raise EarshotError(f"{self.path} already holds a run. Choose another --out, or pass --overwrite.")
        self.remove()

    def remove(self) -> None:
        for name in _ENTRIES:
            files.delete(self.file(name))

    def create(self, summary: Summary) -> None:
        for table, schema in TABLES.items():
            self.write_part(table, _SCHEMA_PART, schema.empty_table())
        self.write_summary(summary)

    def summary(self) -> Summary:
        if not self.has_summary():
            raise EarshotError(f"{self.path} is not a run directory: it has no summary.json.")
        data = files.read(self.file("summary.json"))
        try:
            if (version := msgspec.json.decode(data, type=_Version).format_version) > FORMAT_VERSION:
                raise EarshotError(f"{self.path} has format {version}. Upgrade Earshot to open it.")
            return msgspec.json.decode(data, type=Summary)
        except msgspec.DecodeError as error:
            raise EarshotError(f"{self.file('summary.json')} is damaged: {error}.") from None

    def write_summary(self, summary: Summary) -> None:
        files.write(self.file("summary.json"), msgspec.json.format(msgspec.json.encode(summary)) + b"\n")

    def parts(self, table: str) -> list[str]:
        names = [name.removesuffix(".parquet") for name in files.names(self.file(table)) if name.endswith(".parquet")]
        return [name for name in names if name != _SCHEMA_PART]

    def part_path(self, table: str, part: str) -> str:
        return self.file(table, f"{part}.parquet")

    def write_part(self, table: str, part: str, rows: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        # Statistics would copy ids and texts into the footer, where they are of no use.
        times = [field.name for field in rows.schema if pa.types.is_timestamp(field.type)]
        pq.write_table(rows, buffer, compression="zstd", write_statistics=times)
        files.write(self.part_path(table, part), memoryview(buffer.getvalue()))

    def append(self, part: str, tables: Mapping[str, pa.Table]) -> None:
        for table, rows in tables.items():
            if len(rows):
                self.write_part(table, part, rows)

    def append_once(
        self,
        part: str,
        tables: Mapping[str, pa.Table],
        storable: Callable[[dict[str, pa.Table]], dict[str, pa.Table]] = dict,
    ) -> None:
        """Add and count rows that belong to no window. Doing it again changes nothing."""
        with self.lock():
            summary = self.summary()
            new = {table: rows for table, rows in tables.items() if not files.exists(self.part_path(table, part))}
            new = storable(new)
            self.append(part, new)
            add_up(summary, new)
            self.write_summary(summary)

    def read_part(self, table: str, part: str, columns: Sequence[str] | None = None) -> pa.Table:
        with files.open_bytes(self.part_path(table, part)) as file:
            rows = pq.ParquetFile(file).read(columns, use_threads=False)
        return conform(table, rows).select(columns or TABLES[table].names)

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One part at a time, for tables that outgrow memory."""
        return (self.read_part(table, part, columns) for part in self.parts(table))

    def read(self, table: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None) -> pa.Table:
        empty = TABLES[table].empty_table().select(columns or TABLES[table].names)
        parts = (rows if where is None else rows.filter(where) for rows in self.scan(table, columns))
        return pa.concat_tables([empty, *parts])

    def lock(self) -> AbstractContextManager[object]:
        """Held while changing files, so that the archiver and `forget` take turns. Local folders only."""
        return nullcontext() if files.is_remote(self.path) else FileLock(self.file(".lock"))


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
        totals = tables["truth"].filter(pc.field("keyword").is_null())
        counts.on_topic_in_stream += pc.sum(totals["on_topic"], min_count=0).as_py()
    if counts.on_topic_in_stream:
        summary.recall = counts.on_topic / counts.on_topic_in_stream


def new_summary(settings: Settings, mode: Literal["replay", "live"], name: str) -> Summary:
    analyser, rules = load_analyser(settings), rules_for(settings)
    return Summary(
        mode=mode,
        name=name,
        window_seconds=rules.window_seconds,
        seed=settings.seed,
        settings=msgspec.to_builtins(settings) | {"discover": rules.discover, "set": rules.params},
        topic=msgspec.to_builtins(frozen(settings)),
        model_checksum=analyser.model_checksum,
        topic_words=analyser.topic_words(),
    )
