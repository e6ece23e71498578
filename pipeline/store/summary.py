"""summary.json: what a run was, and how far it has got."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Literal

import msgspec

FORMAT_VERSION = 2  # of the whole run directory
_PACKAGES = ("earshot", "apache-beam", "kafka-python", "numpy", "scipy", "scikit-learn", "gensim", "pyarrow")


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
    on_topic_in_stream: int = 0  # on-topic messages in the whole stream, in a run that sees them all


class Input(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    format: str
    sha256: str


class Progress(msgspec.Struct, kw_only=True):
    """A live run's latest archived window. These times are the machine's, whatever the source's clock says."""

    requested: int = 0  # accounts asked for
    applied: int = 0  # accounts watched long enough
    last_event: datetime | None = None  # by the source's clock
    sealed_at: datetime | None = None
    archived_at: datetime | None = None
    results_offset: int = 0  # where the archiver resumes
    deletions_applied: str = ""  # format 1: the last file of deletions/ that posts/ reflects


class Summary(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    mode: Literal["replay", "live"]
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
        default_factory=lambda: {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    )
    inputs: list[Input] = []
    pilot: list[Input] = []
    reading: dict[str, Any] = {}  # the options with which the inputs were read
    topic: dict[str, Any] = {}  # as it was at the start, with a keywords file's content written in
    model_checksum: str | None = None
    topic_words: list[list[str]] = []
    warnings: list[str] = []
    progress: Progress | None = None
