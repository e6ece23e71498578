"""A run's two descriptions of itself, and reading its tables' files as they are listed there.

summary.json says what the run was and how far it has got. files.json, the manifest, lists the files of its tables.
"""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import pairwise
from typing import Any, BinaryIO, Literal, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import __version__
from pipeline.store import files
from pipeline.store.tables import TABLES, conform
from policy_state.errors import EarshotError
from transforms.classify.spec import Judge
from transforms.windows.orders import Order

FORMAT_VERSION = 3  # of the whole run directory
MANIFEST, SUMMARY, STAGED = "files.json", "summary.json", ".staged"
SET_ASIDE = "damaged"  # the folder to which a repair moves the files that it cannot use
NOTE = "README.md"  # of an export
SCHEMA_FILE = "0.parquet"  # has no rows; it sorts first, so pandas takes a table's columns from it
_PACKAGES = ("apache-beam", "kafka-python", "numpy", "scipy", "scikit-learn", "gensim", "pyarrow")


class Counts(msgspec.Struct, kw_only=True):
    """Totals as captured: later deletions do not lower them."""

    windows: int = 0
    posts: int = 0
    on_topic: int = 0
    accounts: int = 0  # known
    gaps: int = 0
    rejected: int = 0
    duplicates: int = 0
    skipped: int = 0  # well-formed records that are not posts
    deletions: int = 0
    read: int = 0  # replay: distinct posts in the input, captured or not
    outside: int = 0  # replay: posts left out by --since and --until
    withheld: int = 0  # live: posts never stored, as they or their account had been deleted or forgotten
    history: int = 0  # live: posts from before their authors were followed, which `posts` and `on_topic` leave out
    exported: int = 0  # an export: the posts that it was given
    rechecked: int = 0  # posts that `earshot recheck` removed
    on_topic_in_stream: int = 0  # on-topic messages in the whole stream, in a run that sees them all


class Input(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    format: str
    sha256: str


class LiveProgress(msgspec.Struct, kw_only=True):
    """A live run's latest archived window. These times are the machine's, whatever the source's clock says."""

    requested: int = 0  # accounts asked for
    applied: int = 0  # accounts watched long enough
    last_event: datetime | None = None  # by the source's clock
    sealed_at: datetime | None = None
    archived_at: datetime | None = None
    results_offset: int = 0  # where the archiver resumes


class Summary(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    mode: Literal["replay", "live", "export"]
    name: str
    finished: bool = False  # a live run: stopped on purpose, and it can be resumed
    created: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    total_reward: float = 0.0
    recall: float | None = None  # on-topic messages stored over those in the stream, in a run that sees them all
    counts: Counts = msgspec.field(default_factory=Counts)
    window_seconds: int
    first_window: int | None = None  # windows count from the Unix epoch
    last_window: int | None = None
    seed: int
    settings: dict[str, Any]
    versions: dict[str, str] = msgspec.field(
        default_factory=lambda: (
            {"python": platform.python_version(), "earshot": __version__} | {name: version(name) for name in _PACKAGES}
        )
    )
    inputs: list[Input] = []
    pilot: list[Input] = []
    reading: dict[str, Any] = {}  # the options with which the inputs were read
    topic: dict[str, Any] = {}  # as it was at the start, with a keywords file's content written in
    later_examples: list[str] = []  # the files of examples that amendments have named
    model_checksum: str | None = None
    judges: list[Judge] = []  # the models that scored the topic at the start
    topic_words: list[list[str]] = []
    warnings: list[str] = []
    progress: LiveProgress | None = None
    methods: str = ""  # an export: its study's Methods paragraph
    rechecked: datetime | None = None  # when `earshot recheck` last went through the whole run


class Damaged(EarshotError):
    """One of a run's files is missing, or is not what was written."""

    def __init__(self, run: str, path: str, fault: str) -> None:
        super().__init__(f"{files.join(run, path)} {fault}. Restore it, or run `earshot verify {run} --repair`.")
        self.path, self.fault = path, fault

    @classmethod
    def at(cls, path: str, error: BaseException, run: str | None = None) -> "Damaged":
        """For a file that would not decode. Without `run`, it must be directly in one of the run's folders."""
        run = run or path.rsplit("/", 2)[0]
        return cls(run, path.removeprefix(files.join(run, "")), f"is damaged ({str(error).rstrip('.')})")

    def __reduce__(self) -> tuple[object, ...]:
        return EarshotError, self.args  # a Beam worker's error is pickled


class ListedFile(msgspec.Struct, frozen=True, kw_only=True):
    path: str  # within the run
    size: int | None = None  # unknown in format 1
    sha256: str | None = None


class Part(ListedFile, frozen=True, kw_only=True):
    """One Parquet file of a table."""

    rows: int | None = None
    first_window: int | None = None  # no row is earlier
    last_window: int | None = None
    groups: list[int] = []  # the sizes of its row groups
    is_full: bool = True  # otherwise new rows are added to it
    index: ListedFile | None = None

    @property
    def table(self) -> str:
        return self.path.partition("/")[0]


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    summary: Summary  # a copy, from which summary.json can be restored
    tables: dict[str, list[Part]] = msgspec.field(default_factory=lambda: {table: [] for table in TABLES})
    # The last change. If its writer was killed, some of these are still to be done.
    removals: list[str] = []
    moves: dict[str, str] = {}  # by path, the name of its new content in .staged/
    appended: list[str] = []  # the latest tokens given to `append_once`
    orders: list[str] = []  # the names in steering/
    forgotten: dict[str, Order] = {}  # a copy of each order to forget that has been carried out, by its name
    deletions_pending: bool = False  # whether a table may hold something that deletions/ names

    @property
    def is_stored(self) -> bool:
        """Otherwise the run has no files.json, and this only lists the files that are there."""
        return self.format_version > 1


_Stored = TypeVar("_Stored", Summary, Manifest)


class _Version(msgspec.Struct):
    format_version: int


def read_summary(run: str) -> Summary:
    try:
        return _decoded(run, SUMMARY, Summary)
    except (FileNotFoundError, NotADirectoryError):
        pass
    if files.exists(files.join(run, MANIFEST)) and files.names(files.join(run, STAGED)):
        return read_manifest(run).summary  # the run is being created
    if has_rows(run) or files.exists(files.join(run, MANIFEST)):
        raise Damaged(run, SUMMARY, "is missing")
    raise EarshotError(f"{run} is not a run directory: it has no summary.json.")


def read_manifest(run: str) -> Manifest:
    with suppress(FileNotFoundError):
        return _decoded(run, MANIFEST, Manifest)
    summary = read_summary(run)
    if summary.format_version > 1:
        raise Damaged(run, MANIFEST, "is missing")
    return listed_manifest(run, summary)


def study_folder(run: str, summary: Summary) -> str | None:
    """The folder of a live run's study, which may have moved with the run. A copy of the run elsewhere has none."""
    folder, out = summary.settings.get("folder"), summary.settings.get("out")
    if not (summary.mode == "live" and folder and out):
        return None
    if files.is_remote(run) or files.is_remote(out):
        is_its_run = run.rstrip("/") == out.rstrip("/")
    else:
        here, within = os.path.abspath(run), os.path.relpath(out, folder)
        if not (is_its_run := os.path.realpath(out) == os.path.realpath(here)):
            folder = here.removesuffix(f"/{within}")
            is_its_run = any(name.endswith(".toml") for name in files.names(folder)) and folder != here
    return folder if is_its_run and os.path.isdir(folder) else None


def has_rows(run: str) -> bool:
    """Whether a folder holds windows that Earshot wrote, whatever else it has lost."""
    names = files.names(files.join(run, "windows"))
    return SCHEMA_FILE in names and len(names) > 1


def listed_manifest(run: str, summary: Summary) -> Manifest:
    """The manifest of a run that has none, from the files that are there. Format 1 named each by its first window."""
    manifest = Manifest(format_version=1, summary=summary, deletions_pending=True)
    for table in TABLES:
        names = [name for name in files.names(files.join(run, table)) if name.endswith(".parquet")]
        stems = [name.removesuffix(".parquet") for name in names if name != SCHEMA_FILE]
        for stem, following in pairwise([*stems, ""]):
            first, last = (int(name) if name.isdecimal() else None for name in (stem, following))
            if summary.mode == "replay" or (first or 0) <= (summary.last_window or 0):  # else it was never committed
                # A late post is filed under a window before its file's first.
                first = None if table == "posts" else first
                manifest.tables[table].append(
                    Part(path=f"{table}/{stem}.parquet", first_window=first, last_window=last)
                )
    return manifest


def scan_readable(run: str, manifest: Manifest, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """A table as it is stored, a file at a time. A damaged file is passed over: whoever shows the table names it."""
    for part in manifest.tables[table]:
        with suppress(Damaged):
            yield read_part(run, manifest, part, columns)


def read_part(run: str, manifest: Manifest, part: Part, columns: Sequence[str] | None = None) -> pa.Table:
    """A file's rows with today's columns. If a writer has replaced the file since `manifest`, the newer rows."""
    table = part.table
    try:
        with open_file(run, manifest, part) as file:
            rows = pq.ParquetFile(file, page_checksum_verification=True).read(columns, use_threads=False)
        return conform(table, rows).select(TABLES[table].names if columns is None else columns)
    except (Damaged, pa.ArrowException, OSError, UnicodeError) as error:
        latest = read_manifest(run)
        newer = next((each for each in latest.tables[table] if each.path == part.path), None)
        if newer is None and latest.format_version > manifest.format_version:
            raise EarshotError(f"The files of {run} were rearranged while they were being read. Try again.") from None
        if newer and newer != part and newer.size:
            return read_part(run, latest, newer, columns)
        if isinstance(error, Damaged | MemoryError) or getattr(error, "errno", None):  # or the machine is at fault
            raise
        raise Damaged(run, part.path, f"is damaged ({str(error).strip().rstrip('.')})") from None


def open_file(run: str, manifest: Manifest, file: ListedFile) -> BinaryIO:
    """Open a recorded file, which is still in .staged/ if the last change has not been finished."""
    staged = [f"{STAGED}/{manifest.moves[file.path]}"] if file.path in manifest.moves else []
    for path in [*staged, file.path]:
        with suppress(FileNotFoundError):
            opened = files.open_bytes(files.join(run, path))
            size = opened.seek(0, 2)
            if file.size in (None, size):
                opened.seek(0)
                return opened
            opened.close()
            raise Damaged(run, file.path, f"is damaged (it has {size:,} bytes, and was written with {file.size:,})")
    raise Damaged(run, file.path, "is missing")


def _decoded(run: str, name: str, kind: type[_Stored]) -> _Stored:
    data = files.read(files.join(run, name))
    try:
        if (version := msgspec.json.decode(data, type=_Version).format_version) > FORMAT_VERSION:
            raise EarshotError(f"{run} has format {version}. Upgrade Earshot to open it.")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged(run, name, f"is damaged ({error})") from None
