"""Check every file of a run against its manifest, and repair the run, keeping every row that can be read.

A copy of a running study is a case of damage: its files are sound, but they are from different commits.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config.settings import Settings
from pipeline.store import files, rebuilding
from pipeline.store.changes import OUTBOX, Change, changing
from pipeline.store.checkpoints import checkpoint_paths, read_checkpoint, save_checkpoint
from pipeline.store.deletions import apply_pending
from pipeline.store.erasure import without_forgotten
from pipeline.store.index import read_index
from pipeline.store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SCHEMA_FILE,
    SET_ASIDE,
    STAGED,
    SUMMARY,
    Damaged,
    ListedFile,
    Manifest,
    Part,
    Summary,
    listed_manifest,
    open_file,
    read_manifest,
    read_part,
    read_summary,
)
from pipeline.store.orders import file_order, forgotten_in, order_names, read_order
from pipeline.store.run import RunDirectory, add_up
from pipeline.store.sweeping import paths_like
from pipeline.store.tables import TABLES, conform, holding, lost_windows, window_numbers
from pipeline.store.upgrade import absent_windows, with_new_columns
from transforms.posts import MICROSECONDS, Holds

_STRAY = "is no part of the run, but pandas would read it with the table"
_LIVE_FILE = re.compile(r"\d{12}_\d{4}\.parquet")
_NOTES = ("connector/*.json", "connector/cursors/*.msgpack", "state/*.sign", f"{OUTBOX}/*.json")
_CAPTURE = ("posts", "exposure")  # without these, a window is as good as not captured


@dataclass
class Verification:
    checked: int = 0  # files
    faults: list[Damaged] = field(default_factory=list)
    absent: dict[str, list[range]] = field(default_factory=dict)  # as `absent_windows` gives them

    def check(self, test: Callable[[], object]) -> None:
        self.checked += 1
        try:
            test()
        except Damaged as fault:
            if all(fault.path != known.path for known in self.faults):
                self.faults.append(fault)


def verify(run: RunDirectory) -> Verification:
    """Read every file of a run. This changes nothing, and is safe while the study runs."""
    found = Verification()
    present = {table: files.names(run.file(table)) for table in TABLES}  # listed first, so no new file seems stray
    orders = order_names(run.path)
    found.check(run.summary)
    found.check(partial(read_manifest, run.path))
    found.check(partial(_check_moment, run))
    manifest = _best_manifest(run)
    for table, parts in manifest.tables.items():
        if manifest.is_stored:
            found.check(partial(_check_schema, run, manifest, table))
        for part in parts:
            found.check(partial(_check_part, run, manifest, part))
            if part.index:
                found.check(partial(_check_sum, run, manifest, part.index))
        ours = {part.path for part in parts} | {f"{table}/{SCHEMA_FILE}", *manifest.removals}
        for name in present[table]:
            is_uncommitted = not manifest.is_stored and name.endswith(".parquet")
            if f"{table}/{name}" not in ours and not (name.startswith("_") or is_uncommitted):
                found.faults.append(Damaged(run.path, f"{table}/{name}", _STRAY))
    for name in sorted({*orders, *manifest.orders}):
        found.check(partial(_check_order, run, name))
    _check_state(run, manifest.summary, found)
    for path in (path for pattern in _NOTES for path in paths_like(run.path, pattern)):
        found.check(partial(_check_note, run, path))
    if not (manifest.is_stored or found.faults):
        found.absent = absent_windows(run, manifest.summary)
    return found


def repair(run: RunDirectory, found: Verification, settings: Settings | None = None) -> list[str]:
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
        if manifest.format_version < FORMAT_VERSION and not done:
            done.append(f"Brought the run to format {FORMAT_VERSION}.")
        with changing(run.path, manifest) as change:
            done += _repair_tables(change, found)
            done += _repair_others(run, change, sorted(faulty - {part.path for part in _parts(change.manifest)}))
            apply_pending(change)
        if any(path.startswith("state/") for path in faulty) and not checkpoint_paths(run.path):
            save_checkpoint(run.path, rebuilding.state_of(run))
            done.append("Rebuilt the policy's state by going through the stored windows again.")
            with changing(run.path) as change:
                change.summary.warnings.append("The policy's state was lost, and was rebuilt from the tables.")
    return done


def mend_copy(run: RunDirectory) -> list[str]:
    """Repair what came of copying a run while it changed, before more is added. Other damage waits for the user."""
    with run.lock():
        manifest, found = read_manifest(run.path), Verification()
        found.check(partial(_check_moment, run))
        for table, parts in manifest.tables.items():
            sizes = {f"{table}/{name}": size for name, size in files.sizes(run.file(table)).items()}
            changed = [part.path for part in parts if part.size and sizes.get(part.path, part.size) != part.size]
            for path in [*changed, *_begun_since(table, parts, sizes)]:
                if _salvage(run.path, Part(path=path), manifest.summary).is_whole:
                    found.faults.append(Damaged(run.path, path, "is from another commit"))
        return repair(run, found) if found.faults else []


def _parts(manifest: Manifest) -> list[Part]:
    return [part for parts in manifest.tables.values() for part in parts]


def _has_no_summary(run: RunDirectory) -> bool:
    for read in (read_summary, read_manifest):
        with suppress(Damaged):
            read(run.path)
            return False
    return True


def _best_manifest(run: RunDirectory) -> Manifest:
    """The run's manifest or, if that is lost, a list of the files that are there."""
    with suppress(Damaged):
        return read_manifest(run.path)
    with suppress(Damaged):
        return listed_manifest(run.path, run.summary())
    return listed_manifest(run.path, Summary(mode="replay", name="", window_seconds=1, seed=0, settings={}))


def _check_moment(run: RunDirectory) -> None:
    """The summary is read between two looks at the manifest, so that a commit meanwhile is no fault."""
    try:
        before, summary, is_moving = read_manifest(run.path), run.summary(), files.names(run.file(STAGED))
        lags = summary.last_window != before.summary.last_window and not is_moving
        is_faulty = lags and (summary, before.summary) == (run.summary(), read_manifest(run.path).summary)
    except Damaged:
        return  # their own checks say so
    if is_faulty:
        raise Damaged(run.path, SUMMARY, f"is from another commit than {MANIFEST}")


def _check_part(run: RunDirectory, manifest: Manifest, part: Part) -> None:
    if part.sha256:
        _check_sum(run, manifest, part)
    else:
        read_part(run.path, manifest, part)


def _check_sum(run: RunDirectory, manifest: Manifest, file: ListedFile) -> None:
    try:
        with open_file(run.path, manifest, file) as opened:
            if sha256(opened.read()).hexdigest() != file.sha256:
                raise Damaged(run.path, file.path, "is damaged (its checksum has changed)")
    except (Damaged, OSError):
        latest = read_manifest(run.path)
        listed = (each for part in _parts(latest) for each in (part, part.index))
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


def _check_note(run: RunDirectory, path: str) -> None:
    try:
        with suppress(FileNotFoundError):
            (msgspec.msgpack if path.endswith(".msgpack") else msgspec.json).decode(files.read(path))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged.at(path, error, run.path) from None


def _check_state(run: RunDirectory, summary: Summary, found: Verification) -> None:
    paths = checkpoint_paths(run.path)
    for path in paths:
        with suppress(FileNotFoundError):  # the archiver has just moved on to a newer one
            found.check(partial(read_checkpoint, path))
    if not paths and (summary.mode == "live" or (summary.mode == "replay" and summary.finished)):
        found.faults.append(Damaged(run.path, "state/", "has lost the policy's state"))


@dataclass
class _Salvage:
    """What could be read of a file."""

    rows: pa.Table
    holes: list[range]  # the windows of the rows that could not
    is_whole: bool


def _salvage(run: str, part: Part, summary: Summary) -> _Salvage:
    """Read a file a row group at a time. Payloads are most of the bytes, so rows are kept without them if need be."""
    found = _Salvage(TABLES[part.table].empty_table(), [], is_whole=True)
    try:
        file = pq.ParquetFile(pa.BufferReader(files.read(files.join(run, part.path))), page_checksum_verification=True)
        names = file.schema_arrow.names
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise  # the machine is at fault
        names = []
    if not names or not set(names) <= set(TABLES[part.table].names):
        return _Salvage(found.rows, [_span(part, summary)], is_whole=False)
    for group in range(file.num_row_groups):
        for columns in (names, [name for name in names if name not in holding(part.table, Holds.PAYLOAD)]):
            with suppress(pa.ArrowException, OSError, UnicodeError):
                rows = conform(part.table, file.read_row_group(group, columns, use_threads=False))
                rows.validate(full=True)
                found.rows = pa.concat_tables([found.rows, with_new_columns(part.table, rows)])
                break
            found.is_whole = False
        else:
            found.holes.append(_group_span(file.metadata.row_group(group), summary) or _span(part, summary))
    return found


def _group_span(group: pq.RowGroupMetaData, summary: Summary) -> range | None:
    length = summary.window_seconds * MICROSECONDS
    for column in map(group.column, range(group.num_columns)):
        if column.path_in_schema == "window_start" and column.is_stats_set and column.statistics.has_min_max:
            return range(column.statistics.min_raw // length, column.statistics.max_raw // length + 1)
    return None


def _begun_since(table: str, parts: list[Part], paths: Iterable[str]) -> list[str]:
    """The files that a live study began after those that its manifest lists."""
    ours = (path for path in paths if path.startswith(f"{table}/") and _LIVE_FILE.fullmatch(path.partition("/")[2]))
    return sorted(path for path in ours if path > max((part.path for part in parts), default=""))


def _repair_tables(change: Change, found: Verification) -> Iterator[str]:
    faulty, manifest = {fault.path for fault in found.faults}, change.manifest
    if any(path.endswith(f"/{SCHEMA_FILE}") for path in faulty):
        change.write_schemas()
        yield "Wrote the files that give the tables' columns again."
    # Gaps are added to their table as others are repaired, and windows' totals are worked out from the others.
    for table in sorted(TABLES, key=lambda table: (table != "gaps", table == "windows")):
        parts = manifest.tables[table]
        newer = [Part(path=path, size=0, rows=0, is_full=False) for path in _begun_since(table, parts, faulty)]
        for part in [*parts, *newer]:
            if part.path in faulty:
                yield from _repair_file(change, part, is_last=part in [*parts[-1:], *newer])
            elif part.index and part.index.path in faulty:
                change.reindex(part)
                yield f"Rebuilt {part.index.path}."
        for span in found.absent.get(table, []):
            if table == "windows":
                change.put(table, f"{span.start:012d}", rebuilding.windows_of(change, span))
            yield _note_loss(change, table, [span], f"a file of {table}/")
    yield from _take_in_newer_windows(change)


def _repair_file(change: Change, part: Part, *, is_last: bool) -> Iterator[str]:
    summary, span = change.summary, _span(part, change.summary)
    found = _salvage(change.run, part, summary)
    rows, holes = found.rows, found.holes
    if span and not holes:
        windows = window_numbers(rows, summary.window_seconds)
        rows = rows if is_last else rows.filter(windows < span.stop)  # any later ones were stored again in the next
        holes = [range(max(int(windows.max(initial=0)) + 1, span.start), span.stop)]  # if it is an older version
    if found.is_whole:
        add_up(summary, {part.table: rows[part.rows or 0 :]})
    else:
        _set_aside_with_index(change, part)
    if len(rows):
        yield f"Kept the {len(rows):,} rows that {part.path} has."
    is_short = any(holes) or len(rows) < (part.rows or 0) or not (found.is_whole or len(rows))
    if part.table == "windows":
        rebuilt = [rebuilding.windows_of(change, hole) for hole in holes]
        rows = pa.concat_tables([rows, *rebuilt]).sort_by("window_start")
    if len(rows):
        # A sound file of another commit may be from before a removal.
        change.replace(part, without_forgotten({part.table: rows}, forgotten_in(change.run))[part.table])
        change.manifest.deletions_pending |= found.is_whole
    else:
        change.manifest.tables[part.table] = [each for each in change.manifest.tables[part.table] if each != part]
        for file in filter(None, [part, part.index]):
            change.remove(file.path)
    if is_short:
        yield _note_loss(change, part.table, holes, part.path)
    if summary.progress:  # the archiver then reads what Kafka still has, and applies any deletion that the run lacks
        summary.progress.results_offset = 0


def _take_in_newer_windows(change: Change) -> Iterator[str]:
    """Extend a live run to the last window of which any rows were kept, so that none is stored twice."""
    summary = change.summary
    stored = summary.last_window or 0

    def reach(table: str) -> int:
        return max([stored, *(part.last_window or 0 for part in change.manifest.tables[table])])

    reached = [reach(table) for table in ("windows", *_CAPTURE)]
    if summary.mode != "live" or (last := max(reached)) <= stored or summary.last_window is None:
        return
    totals = rebuilding.windows_of(change, range(reach("windows") + 1, last + 1))
    change.extend("windows", totals)
    add_up(summary, {"windows": totals})
    summary.last_window = last
    if partial_windows := range(min(reached) + 1, last + 1):
        _add_gap(change, partial_windows, "the run was copied while the window was being stored")
    yield f"Took in {last - stored:,} windows that {MANIFEST} lacked, {len(partial_windows):,} of them as a gap."


def _note_loss(change: Change, table: str, spans: list[range], name: str) -> str:
    if table == "windows":
        return f"Worked out the lost rows of {name} again from the other tables."
    change.summary.warnings.append(f"Rows of {name} were damaged or lost.")
    if table not in _CAPTURE or not any(spans):
        return f"Rows of {name} are lost."
    for span in spans:
        _add_gap(change, span, f"{name} was damaged or lost")
    return f"Rows of {name} are lost. Their {sum(map(len, spans)):,} windows are a gap."


def _add_gap(change: Change, windows: range, cause: str) -> None:
    gaps = lost_windows(windows, change.summary.window_seconds, cause)
    change.extend("gaps", gaps)
    change.summary.counts.gaps += len(gaps)


def _set_aside_with_index(change: Change, part: Part) -> None:
    """Copy a damaged file to damaged/. Its index tells which deletions must take it away."""
    copy = f"{SET_ASIDE}/{part.path.replace('/', '-')}"
    with suppress(FileNotFoundError, Damaged):
        files.write(files.join(change.run, copy), files.read(files.join(change.run, part.path)))
        if part.index:
            keys = read_index(change.run, change.manifest, part).tobytes()
            files.write(files.join(change.run, copy.removesuffix(".parquet") + ".keys"), keys)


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
    """The windows that a file covered. One that no manifest lists runs from the window in its name to the next."""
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
