"""Check every file of a run against its manifest, and repair the run around those that are damaged or missing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

import msgspec
import numpy as np

from pipeline.config.settings import Settings
from pipeline.store import files, rebuilding
from pipeline.store.changes import OUTBOX, Change, changing
from pipeline.store.checkpoints import checkpoint_paths, read_checkpoint, save_checkpoint
from pipeline.store.deletions import apply_pending
from pipeline.store.manifest import (
    MANIFEST,
    SCHEMA_FILE,
    SET_ASIDE,
    STAGED,
    SUMMARY,
    Damaged,
    File,
    Manifest,
    Part,
    Summary,
    listed_manifest,
    open_file,
    read_manifest,
    read_part,
    read_summary,
)
from pipeline.store.orders import file_order, order_names, read_order
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES, lost_windows

_STRAY = "is no part of the run, but pandas would read it with the table"
_CAPTURE = ("posts", "exposure")  # without these, a window is as good as not captured


@dataclass
class Findings:
    checked: int = 0  # files
    faults: list[Damaged] = field(default_factory=list)
    # Format 1 kept no manifest, so a missing file shows only as windows that a table lacks.
    absent: dict[str, list[range]] = field(default_factory=dict)

    def check(self, test: Callable[[], object]) -> None:
        self.checked += 1
        try:
            test()
        except Damaged as fault:
            if all(fault.path != known.path for known in self.faults):
                self.faults.append(fault)


def verify(run: RunDirectory) -> Findings:
    """Read every file of a run. This changes nothing, and is safe while the study runs."""
    found = Findings()
    present = {table: files.names(run.file(table)) for table in TABLES}  # listed first, so no new file seems stray
    orders = order_names(run.path)
    found.check(run.summary)
    found.check(partial(read_manifest, run.path))
    manifest = _best_manifest(run)
    for table, parts in manifest.tables.items():
        if manifest.format_version > 1:
            found.check(partial(_check_schema, run, manifest, table))
        for part in parts:
            found.check(partial(_check_part, run, manifest, part))
            if part.index:
                found.check(partial(_check_sum, run, manifest, part.index))
        ours = {part.path for part in parts} | {f"{table}/{SCHEMA_FILE}", *manifest.removals}
        for name in present[table]:
            is_uncommitted = manifest.format_version == 1 and name.endswith(".parquet")
            if f"{table}/{name}" not in ours and not (name.startswith("_") or is_uncommitted):
                found.faults.append(Damaged(run.path, f"{table}/{name}", _STRAY))
    for name in sorted({*orders, *manifest.orders}):
        found.check(partial(_check_order, run, name))
    _check_state(run, manifest.summary, found)
    for folder in ("connector", OUTBOX):
        for name in files.names(run.file(folder)):
            if name.endswith(".json"):
                found.check(partial(_check_json, run.file(folder, name)))
    if manifest.format_version == 1 and not found.faults:
        found.absent = _absent_windows(run, manifest)
    return found


def repair(run: RunDirectory, found: Findings, settings: Settings | None = None) -> list[str]:
    """Make the run whole again, and say what was done. `settings` are needed only if both summaries are lost."""
    faulty, done = {fault.path for fault in found.faults}, []
    rebuilt = rebuilding.summary_of(run, settings) if _has_no_summary(run) else None
    if MANIFEST in faulty:
        _set_aside(run, MANIFEST)
    with run.lock():
        manifest = listed_manifest(run.path, rebuilt) if rebuilt else _best_manifest(run)
        if MANIFEST in faulty or rebuilt:
            manifest.deletions_pending = True
            done.append(
                f"Recorded the files that are there in {MANIFEST}. One that was already missing cannot be named."
            )
        if SUMMARY in faulty:
            done.append(f"Rebuilt {SUMMARY} from the tables." if rebuilt else f"Restored {SUMMARY} from its copy.")
        if manifest.format_version == 1 and not done:
            done.append("Joined the run's small files and recorded them, which brings it to format 2.")
        with changing(run.path, manifest) as change:
            done += _repair_tables(run, change, found)
            done += _repair_others(run, change, sorted(faulty))
            apply_pending(change)
        if any(path.startswith("state/") for path in faulty) and not checkpoint_paths(run.path):
            save_checkpoint(run.path, rebuilding.state_of(run))
            done.append("Rebuilt the policy's state by going through the stored windows again.")
            with changing(run.path) as change:
                change.summary.warnings.append("The policy's state was lost, and was rebuilt from the tables.")
    return done


def _has_no_summary(run: RunDirectory) -> bool:
    for read in (read_summary, read_manifest):
        with suppress(Damaged):
            read(run.path)
            return False
    return True


def _best_manifest(run: RunDirectory) -> Manifest:
    """The run's manifest or, if that is lost, a list of the files that are there."""
    with suppress(Damaged):
        manifest = read_manifest(run.path)
        if not files.names(run.file(STAGED)):
            with suppress(Damaged):
                manifest.summary = run.summary()
        return manifest
    with suppress(Damaged):
        return listed_manifest(run.path, run.summary())
    return listed_manifest(run.path, Summary(mode="replay", name="", window_seconds=1, seed=0, settings={}))


def _check_part(run: RunDirectory, manifest: Manifest, part: Part) -> None:
    if part.sha256:
        _check_sum(run, manifest, part)
    else:
        read_part(run.path, manifest, part)


def _check_sum(run: RunDirectory, manifest: Manifest, file: File) -> None:
    try:
        with open_file(run.path, manifest, file) as opened:
            if sha256(opened.read()).hexdigest() != file.sha256:
                raise Damaged(run.path, file.path, "is damaged (its checksum has changed)")
    except (Damaged, OSError):
        latest = read_manifest(run.path)
        listed = (each for parts in latest.tables.values() for part in parts for each in (part, part.index))
        newer = next((each for each in listed if each and each.path == file.path), file)
        if newer.sha256 == file.sha256:
            raise
        _check_sum(run, latest, newer)  # a writer has just replaced it


def _check_schema(run: RunDirectory, manifest: Manifest, table: str) -> None:
    read_part(run.path, manifest, Part(path=f"{table}/{SCHEMA_FILE}"))


def _check_order(run: RunDirectory, name: str) -> None:
    try:
        read_order(run.file("steering", name))
    except FileNotFoundError:
        raise Damaged(run.path, f"steering/{name}", "is missing") from None


def _check_json(path: str) -> None:
    try:
        with suppress(FileNotFoundError):
            msgspec.json.decode(files.read(path))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged.at(path, error) from None


def _check_state(run: RunDirectory, summary: Summary, found: Findings) -> None:
    paths = checkpoint_paths(run.path)
    for path in paths:
        with suppress(FileNotFoundError):  # the archiver has just moved on to a newer one
            found.check(partial(read_checkpoint, path))
    if not paths and (summary.mode == "live" or summary.finished):
        found.faults.append(Damaged(run.path, "state/", "has lost the policy's state"))


def _absent_windows(run: RunDirectory, manifest: Manifest) -> dict[str, list[range]]:
    summary = manifest.summary
    if summary.first_window is None or summary.last_window is None or not (summary.finished or summary.progress):
        return {}

    def windows_in(table: str, counting: str | None = None) -> np.ndarray:
        rows = run.read(table, ["window_start", counting] if counting else ["window_start"])
        windows = rebuilding.window_numbers(rows, summary)
        return windows[rows[counting].to_numpy() > 0] if counting else windows

    expected = {"windows": np.arange(summary.first_window, summary.last_window + 1)}
    if not any(name.endswith("-forget.json") for name in order_names(run.path)):  # which would explain it
        expected["exposure"] = windows_in("windows", "followed")
        if not summary.counts.deletions and len(run.read("posts", ["id"])) < summary.counts.posts:
            expected["posts"] = windows_in("windows", "posts")
    lacking = {table: np.setdiff1d(windows, windows_in(table)) for table, windows in expected.items()}
    runs = {
        table: np.split(each, np.flatnonzero(np.diff(each) > 1) + 1) for table, each in lacking.items() if len(each)
    }
    return {table: [range(span[0], span[-1] + 1) for span in spans] for table, spans in runs.items()}


def _repair_tables(run: RunDirectory, change: Change, found: Findings) -> Iterator[str]:
    faulty, lost = {fault.path for fault in found.faults}, []
    if any(path.endswith(f"/{SCHEMA_FILE}") for path in faulty):
        change.write_schemas()
        yield "Wrote the files that give the tables' columns again."
    for table, parts in list(change.manifest.tables.items()):
        change.manifest.tables[table] = [part for part in parts if part.path not in faulty]
        lost += [(table, span, f"a file of {table}/") for span in found.absent.get(table, [])]
        for part in parts:
            if part.path in faulty:
                lost.append((table, _span(part, change.summary), part.path))
                _set_aside(run, part.path)
                if part.index:
                    change.remove(part.index.path)
            elif part.index and part.index.path in faulty:
                change.reindex(part)
                yield f"Rebuilt {part.index.path}."
    for table, span, name in lost:
        if table == "windows":
            change.put(table, f"{span.start:012d}", rebuilding.windows_of(change, span))
            yield f"Worked out the rows of {name} again from the other tables."
            continue
        if table in _CAPTURE:
            gaps = lost_windows(span, change.summary.window_seconds, f"{name} was damaged or lost")
            change.extend("gaps", gaps)
            change.summary.counts.gaps += len(gaps)
        change.summary.warnings.append(f"The rows of {name} were damaged or lost.")
        yield f"The rows of {name} are lost." + (f" Its {len(span):,} windows are a gap." if table in _CAPTURE else "")


def _repair_others(run: RunDirectory, change: Change, faulty: list[str]) -> Iterator[str]:
    for path in faulty:
        folder, _, name = path.partition("/")
        is_stray = folder in TABLES and name != SCHEMA_FILE
        if name and (is_stray or folder in ("state", "steering", "connector", OUTBOX)) and _set_aside(run, path):
            yield f"Moved {path} to {SET_ASIDE}/."
        if folder == "steering" and name in change.manifest.forgotten:
            file_order(run.path, change.manifest.forgotten[name])
            yield f"Restored {path} from its copy."
        elif folder == "steering":
            change.manifest.orders = [each for each in change.manifest.orders if each != name]
            yield f"The order in {path} is lost. Give it again if it still matters."


def _span(part: Part, summary: Summary) -> range:
    """The windows that a file covered. One of format 1 runs from the window in its name to that of the next file."""
    first, last = summary.first_window or 0, summary.last_window or 0
    if part.size is None:
        stem = part.path.partition("/")[2].removesuffix(".parquet")
        return range(max(int(stem), first) if stem.isdecimal() else first, part.last_window or last + 1)
    if part.first_window is None or part.last_window is None:
        return range(0)
    return range(max(part.first_window, first), part.last_window + 1)


def _set_aside(run: RunDirectory, path: str) -> bool:
    try:
        files.move(run.file(path), run.file(SET_ASIDE, path.replace("/", "-")))
    except FileNotFoundError:
        return False
    return True
