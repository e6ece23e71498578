"""`earshot export`. It only reads the run, so it is safe during a capture."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from pipeline.config.wording import counted
from pipeline.results.export import formats, graph
from pipeline.results.export.note import Written, note_for
from pipeline.results.export.pseudonyms import Pseudonyms
from pipeline.store import files
from pipeline.store.deletions import deleted_by, pending_deletions
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES
from policy_state.errors import EarshotError

EXPORTED_TABLES = ("posts", "exposure", "windows", "accounts", "gaps")
_WRITERS = {"csv": formats.write_csv, "jsonl": formats.write_jsonl, "ids": formats.write_ids}
_SINGLE_FILES = {"ids": "ids.txt", "graphml": "graph.graphml"}
_NOTE = "README.md"
_DELETED_BY = ("id", "original", "author", "kind", "target")


def export(
    run: RunDirectory, form: str, out: str, *, table: str | None, key: bytes | None, overwrite: bool
) -> tuple[list[Written], Path]:
    """A path with an extension gets one table, and any other is a folder. Returns the files and their note."""
    if table and form in _SINGLE_FILES:
        raise EarshotError(f"--table goes with csv and jsonl. The format {form} is made from the posts.")
    if key and form == "ids":
        raise EarshotError("Ids are for fetching the posts again, which pseudonyms would prevent. Choose one.")
    paths, note = _destinations(form, out, table)
    require_outside(run, out)
    if not overwrite and (taken := [path for path in [*paths.values(), note] if path.exists()]):
        raise EarshotError(f"{taken[0]} already exists. Choose another --out, or pass --overwrite.")

    summary = run.summary()
    reader = _Reader(run, summary, Pseudonyms(key, _names_to_hide(run, summary)) if key else None)
    written = [_write(reader, form, name, path) for name, path in paths.items()]
    files.write(str(note), note_for(run, summary, written, reader.pseudonyms).encode())
    return written, note


def require_outside(run: RunDirectory, out: str) -> None:
    if Path(out).resolve().is_relative_to(Path(run.path).resolve()):
        raise EarshotError(f"{out} is inside the run, where `earshot forget` would miss it. Choose another --out.")


@dataclass(frozen=True)
class _Reader:
    run: RunDirectory
    summary: Summary
    pseudonyms: Pseudonyms | None

    def rows(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        if table != "posts":
            found = batches(self.run, self.summary, table, columns)
        else:
            kept = ~deleted_by(pending_deletions(self.run, self.summary))
            read = batches(self.run, self.summary, table, list({*columns, *_DELETED_BY}))
            found = (posts.filter(kept).select(columns) for posts in read)
        return map(self.pseudonyms.rows, found) if self.pseudonyms else found


def _destinations(form: str, out: str, table: str | None) -> tuple[dict[str, Path], Path]:
    if files.is_remote(out) or out == "-":
        raise EarshotError(f"--out {out}: an export comes with a note, so name a file or a folder on this machine.")
    path = Path(out)
    if path.is_file() or (path.suffix and not path.is_dir() and not out.endswith("/")):
        return {table or "posts": path}, path.with_name(f"{path.name}.{_NOTE}")
    if form in _SINGLE_FILES:
        return {"posts": path / _SINGLE_FILES[form]}, path / _NOTE
    return {name: path / f"{name}.{form}" for name in ([table] if table else EXPORTED_TABLES)}, path / _NOTE


def _write(reader: _Reader, form: str, table: str, path: Path) -> Written:
    with files.replacing(str(path)) as file:
        if form == "graphml":
            sources = reader.rows("posts", graph.POST_COLUMNS), reader.rows("exposure", graph.EXPOSURE_COLUMNS)
            nodes, edges = graph.write_graph(file, *sources)
            holds = f"{counted(nodes, 'account')} and {counted(edges, 'directed edge')} as GraphML"
            elements = {"node": graph.NODE_VALUES, "edge": graph.EDGE_VALUES}
            meanings = {f"{kind}: {name}": value[1] for kind in elements for name, value in elements[kind].items()}
        else:
            # A payload is too long for a cell, and too full of names to hide them all.
            with_raw = form == "jsonl" and reader.summary.mode == "live" and not reader.pseudonyms
            columns = ["id"] if form == "ids" else [name for name in TABLES[table].names if name != "raw" or with_raw]
            count = _WRITERS[form](file, columns, reader.rows(table, columns))
            holds = f"{counted(count, 'row')} of {table} as {'bare ids' if form == 'ids' else form.upper()}"
            meanings = {name: TABLES[table].field(name).metadata[b"description"].decode() for name in columns}
    with path.open("rb") as finished:
        return Written(path.name, holds, hashlib.file_digest(finished, "sha256").hexdigest(), meanings)


def _names_to_hide(run: RunDirectory, summary: Summary) -> set[str]:
    """Candidates and authors. An account that was only ever answered is often named by a plain word, like @senate."""
    names: set[str] = set()
    for rows in batches(run, summary, "accounts", ["account"]):
        names.update(rows["account"].to_pylist())
    for posts in batches(run, summary, "posts", ["author", "target"]):
        names.update(posts["author"].unique().to_pylist())
        names.update(name for name in posts["target"].unique().drop_null().to_pylist() if not name.isalpha())
    return names
