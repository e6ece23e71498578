"""`earshot export`: write a run's tables for other tools. It only reads the run, so it is safe during a capture."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from pipeline.config.wording import counted
from pipeline.results.export import formats, graph
from pipeline.results.export.note import Written, note_for
from pipeline.results.export.pseudonyms import Pseudonyms
from pipeline.results.export.tables import Exported
from pipeline.results.profiles import profiles_of
from pipeline.store import files
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches
from pipeline.store.summary import Summary
from policy_state.errors import EarshotError

EXPORTED_TABLES = ("posts", "sources", "profiles", "exposure", "windows", "accounts", "gaps", "amendments", "truth")
_ENCODERS = {"csv": formats.as_csv, "jsonl": formats.as_jsonl, "ids": formats.as_ids}
_SINGLE_FILES = {"ids": "ids.txt", "graphml": "graph.graphml"}
_NOTE = "README.md"


def export(
    run: RunDirectory,
    form: str,
    out: str,
    *,
    table: str | None,
    key: bytes | None,
    overwrite: bool,
    include_withheld: bool = False,
) -> tuple[list[Written], Path, int]:
    """A path with an extension gets one table, and any other is a folder.

    Returns the files, their note, and the number of accounts that were left out at their own wish.
    """
    if table and form in _SINGLE_FILES:
        raise EarshotError(f"--table goes with csv and jsonl. The format {form} is made from the posts.")
    if key and form == "ids":
        raise EarshotError("Ids are for fetching the posts again, which pseudonyms would prevent. Choose one.")
    paths, note = _destinations(form, out, table)
    require_outside(run, out)
    if not overwrite and (taken := [path for path in [*paths.values(), note] if path.exists()]):
        raise EarshotError(f"{taken[0]} already exists. Choose another --out, or pass --overwrite.")

    summary = run.summary()
    profiles = profiles_of(run, summary)
    pseudonyms = Pseudonyms(key, _names_to_hide(run, summary), profiles.owners) if key else None
    exported = Exported(run, summary, profiles, set() if include_withheld else profiles.withheld_names, pseudonyms)
    with ExitStack() as together:
        note_file = together.enter_context(_unnamed_until_whole(note))  # opened first, so named last
        written = [
            _write(together.enter_context(_unnamed_until_whole(path)), path.name, exported, form, name)
            for name, path in paths.items()
        ]
        note_file.write(note_for(exported, written).encode())
    return written, note, len(profiles.withheld & exported.left_out)


def require_outside(run: RunDirectory, out: str) -> None:
    if Path(out).resolve().is_relative_to(Path(run.path).resolve()):
        raise EarshotError(f"{out} is inside the run, where `earshot forget` would miss it. Choose another --out.")


def _destinations(form: str, out: str, table: str | None) -> tuple[dict[str, Path], Path]:
    if files.is_remote(out) or out == "-":
        raise EarshotError(f"--out {out}: an export comes with a note, so name a file or a folder on this machine.")
    path = Path(out)
    if path.is_file() or (path.suffix and not path.is_dir() and not out.endswith("/")):
        return {table or "posts": path}, path.with_name(f"{path.name}.{_NOTE}")
    if form in _SINGLE_FILES:
        return {"posts": path / _SINGLE_FILES[form]}, path / _NOTE
    return {name: path / f"{name}.{form}" for name in ([table] if table else EXPORTED_TABLES)}, path / _NOTE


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

    if form == "graphml":
        network = graph.graph_of(exported)
        chunks, meanings = network.as_graphml(), network.meanings
    else:
        meanings = exported.columns(table, raw=form == "jsonl")  # a payload is too long for a cell
        meanings = {"id": meanings["id"]} if form == "ids" else meanings
        chunks = _ENCODERS[form](list(meanings), counting(exported.rows(table, list(meanings))))
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    if form == "graphml":
        holds = (
            f"{counted(len(network.nodes), 'account')} and {counted(len(network.edges), 'directed edge')} as GraphML"
        )
    else:
        holds = f"{counted(sum(sizes), 'row')} of {table} as {'bare ids' if form == 'ids' else form.upper()}"
    return Written(name, holds, digest.hexdigest(), meanings)


def _names_to_hide(run: RunDirectory, summary: Summary) -> set[str]:
    """Candidates and authors. An account that was only ever answered is often named by a plain word, like @senate."""
    names: set[str] = set()
    for rows in batches(run, summary, "accounts", ["account"]):
        names.update(rows["account"].to_pylist())
    for posts in batches(run, summary, "posts", ["author", "target"]):
        names.update(posts["author"].unique().to_pylist())
        names.update(name for name in posts["target"].unique().drop_null().to_pylist() if not name.isalpha())
    return names
