"""Say in a few lines whether a capture is alive and what it has caught.

Windows are sealed even when nobody posts, which is what tells quiet from broken. What windows cannot tell, such as
why a process ended or what is holding it up, the process leaves as a `Sign` in the run's state/.
"""

import os
import shutil
import socket
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil
import pyarrow.compute as pc
from msgspec.structs import replace
from rich.filesize import decimal

from pipeline.results.coverage import Gaps, Interruption, Polling, gaps_of, polling_of, truth_of
from pipeline.results.protocol import is_scored, protocol_of
from pipeline.results.snapshot import Snapshot
from pipeline.store import files
from pipeline.store.manifest import Counts, Summary
from pipeline.store.run import RunDirectory
from pipeline.wording import counted, duration, moment, percent
from policy_state.errors import EarshotError

# The study's sign is that of `up`, or of a connector that runs by itself. It stands until a stop on purpose.
Part = Literal["study", "source"]
State = Literal[
    "starting", "capturing", "quiet", "paused", "broken", "stale", "interrupted", "stopped", "finished", "unfinished"
]

_RECENT_WINDOWS = 12
_GRACE_SECONDS = (30, 300)  # within these bounds, one window
_STARTING_SECONDS = 180
_RESUME = "`earshot up` resumes it, and `earshot stop` marks it as stopped on purpose."
_FULL_BYTES = 1 << 20
_FEW_DAYS = 3  # of room on the disk


class Sign(msgspec.Struct, frozen=True, kw_only=True):
    """What a process last said of itself. It never names an account."""

    format_version: Literal[1] = 1
    time: datetime
    host: str
    pid: int
    born: float  # seconds after the machine started, which tells the process from a later one with its number
    trouble: str | None = None
    ended: str | None = None  # what ended it

    def is_known_dead(self) -> bool:
        if self.host != _host():
            return False
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE or abs(_born(self.pid) - self.born) > 5
        return True


def leave_sign(run: RunDirectory, part: Part, *, trouble: str | None = None, ended: str | None = None) -> bool:
    """Tell `status` how this process is. Returns False if that could not be written, which must not stop a capture."""
    pid = os.getpid()
    sign = Sign(time=datetime.now(UTC), host=_host(), pid=pid, born=_born(pid), trouble=trouble, ended=ended)
    try:
        files.write(_path(run, part), msgspec.json.encode(sign))
    except EarshotError:
        return False
    return True


def read_sign(run: RunDirectory, part: Part) -> Sign | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(files.read(_path(run, part)), type=Sign)
    return None


def remove_signs(run: RunDirectory) -> None:
    for path in filter(files.exists, [_path(run, "source"), _path(run, "study")]):
        files.delete(path)


def _path(run: RunDirectory, part: Part) -> str:
    return run.file("state", f"{part}.sign")


def _host() -> str:
    """This machine's name and process namespace: containers can share a name without seeing each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _born(pid: int) -> float:
    return float(psutil.Process(pid).create_time() - psutil.boot_time())


class Disk(msgspec.Struct):
    used_bytes: int  # by the run and the built-in broker
    free_bytes: int  # on the fuller of their disks
    days_left: float | None  # at the rate at which the run has grown; unknown in its first hour
    is_filling: bool

    def __str__(self) -> str:
        lasting = "" if self.days_left is None else f", which at this rate lasts {self.days_left:,.0f} days"
        return f"{decimal(self.used_bytes)} used and {decimal(self.free_bytes)} free{lasting}"


def _disk_of(run: RunDirectory, summary: Summary) -> Disk | None:
    """How much room the study takes and has left; None if it is not on this machine."""
    if files.is_remote(run.path):
        return None
    folders = folders_of(run, summary)
    sizes = [sum(map(_size, Path(folder).rglob("*"))) for folder in folders]
    total, _, free = min(map(shutil.disk_usage, folders), key=lambda usage: usage.free)
    hours = summary.counts.windows * summary.window_seconds / 3600
    days = round(free / max(sizes[0], 1) * hours / 24, 1) if hours >= 1 else None  # the broker's log does not grow
    return Disk(sum(sizes), free, days, free < min(total / 20, 1 << 30) or (days is not None and days < _FEW_DAYS))


def folders_of(run: RunDirectory, summary: Summary) -> list[str]:
    """The folders on this machine that a study writes in, the run first."""
    broker = os.path.join(str(summary.settings.get("folder")), f"{summary.name}.kafka")
    return [folder for folder in (run.path, broker) if os.path.isdir(folder)]


def full_disk(folders: list[str]) -> str | None:
    """A sentence, if the disk of one of these folders is full."""
    for folder in filter(os.path.isdir, folders):
        if shutil.disk_usage(folder).free < _FULL_BYTES:
            return f"The disk that holds {folder} is full. The study waits, and goes on by itself once there is room."
    return None


def _size(path: Path) -> int:
    with suppress(OSError):  # files come and go
        return path.stat().st_blocks * 512  # Kafka's indexes are sparse
    return 0


class Yield(msgspec.Struct):
    """The totals of the latest windows."""

    windows: int = 0
    posts: int = 0
    on_topic: int = 0
    reward: float = 0.0


class Followed(msgspec.Struct):
    account: str
    handle: str | None
    name: str | None
    url: str | None
    withheld: bool


class FollowSet(msgspec.Struct):
    window_start: datetime | None
    accounts: list[Followed]


class Status(msgspec.Struct, kw_only=True):
    """What `earshot status --json` prints."""

    format_version: Literal[1] = 1
    name: str
    mode: str
    state: State
    healthy: bool
    explanation: str
    requested: int | None  # accounts, in the last window
    applied: int
    last_window: datetime | None  # its start
    last_event: datetime | None
    archived_at: datetime | None
    lag_seconds: float | None  # how long the next window is overdue, or else how long the last took to be stored
    gaps: int
    seconds_lost: float
    seconds_paused: float  # after a day's budget was spent
    last_gap: Interruption | None
    counts: Counts
    total_reward: float
    recall: float | None  # where the run sees every on-topic message
    scored: bool  # a model judged the posts, so `recall` is a share of those that it accepted
    recent: Yield
    topics: dict[str, int]  # the stored posts on each named topic
    disk: Disk | None  # of a live study on this machine
    polling: Polling | None = None  # the command adds it, as it takes longer
    following: FollowSet | None = None  # only if asked for


def status_of(snapshot: Snapshot, grace: float | None = None, now: datetime | None = None) -> Status:
    """`grace` is how many seconds late a window may be."""
    run, summary = snapshot.run, snapshot.summary
    progress, gaps, truth = summary.progress, gaps_of(snapshot), truth_of(snapshot)
    recent = snapshot.rows("windows", windows=snapshot.windows[-_RECENT_WINDOWS:]).to_pylist()
    lag = disk = None
    state: State
    if progress is None:
        state = "finished" if summary.finished else "unfinished"
        explanation = "The replay ran to its end." if summary.finished else "The replay is running, or was cut short."
        explanation = "This is an export, which never grows." if summary.mode == "export" else explanation
    else:
        now = now or datetime.now(UTC)
        if grace is None:
            grace = min(max(summary.window_seconds, _GRACE_SECONDS[0]), _GRACE_SECONDS[1])
        state, explanation = (
            _judge_signs(run, summary)
            or _judge_clock(run, summary, grace, now)
            or _judge_windows(snapshot, recent, gaps)
        )
        disk = _disk_of(run, summary)
        if progress.sealed_at and progress.archived_at and state not in ("stopped", "interrupted"):
            overdue = (now - progress.sealed_at).total_seconds() - summary.window_seconds
            lag = round(max(0.0, overdue, (progress.archived_at - progress.sealed_at).total_seconds()), 1)
    return Status(
        name=summary.name,
        mode=summary.mode,
        state=state,
        healthy=state not in ("broken", "stale", "interrupted")
        and not (state != "stopped" and disk and disk.is_filling),
        explanation=explanation,
        requested=progress.requested if progress else None,
        applied=recent[-1]["followed"] if recent else 0,
        last_window=recent[-1]["window_start"] if recent else None,
        last_event=progress.last_event if progress else None,
        archived_at=progress.archived_at if progress else None,
        lag_seconds=lag,
        gaps=len(gaps.faults),
        seconds_lost=gaps.seconds_lost,
        seconds_paused=gaps.seconds_paused,
        last_gap=gaps.faults[-1] if gaps.faults else None,
        counts=replace(summary.counts, gaps=len(gaps.faults)),  # the summary counts the table's rows
        recall=truth.total.recall if truth else None,
        scored=is_scored(snapshot),
        total_reward=summary.total_reward,
        disk=disk,
        topics=_posts_by_topic(snapshot),
        recent=Yield(len(recent), *(sum(window[name] for window in recent) for name in Yield.__struct_fields__[1:])),
    )


def _posts_by_topic(snapshot: Snapshot) -> dict[str, int]:
    counts = Counter(dict.fromkeys(snapshot.topic_names(), 0))
    for posts in snapshot.batches("posts", ["topics"]) if counts else ():
        counts.update({each["values"]: each["counts"] for each in pc.list_flatten(posts[0]).value_counts().to_pylist()})
    return dict(counts)


def progress_line(summary: Summary) -> str:
    """A running study's totals, for its log."""
    counts = summary.counts
    return (
        f"{counted(counts.windows, 'window')} archived: {counted(counts.posts, 'post')}, {counts.on_topic:,} on topic."
    )


def closing_lines(run: RunDirectory) -> list[str]:
    """What `replay` and `up` print when they end."""
    snapshot = Snapshot.of(run)
    summary, counts = snapshot.summary, snapshot.summary.counts
    truth, protocol = truth_of(snapshot), protocol_of(snapshot)
    windows, k = counted(counts.windows, "window"), protocol.settings_now["k"]
    done = f"Played {counted(counts.read, 'post')} in {windows}" if summary.mode == "replay" else f"Ran for {windows}"
    # Fewer than k are known at the end if few were found, or if orders have since excluded them.
    among = f"{k:,} of {counted(counts.accounts, 'known account')}" if counts.accounts >= k else counted(k, "account")
    lines = [
        f"{done}; {counted(counts.duplicates, 'duplicate')} dropped, {counted(counts.rejected, 'record')} rejected, "
        f"{gaps_of(snapshot)}.",
        f"Following up to {among}, {summary.settings['policy']} "
        f"captured {counted(counts.posts, 'post')}, {counts.on_topic:,} of them on topic.",
    ]
    if truth:
        total = truth.total
        lines.append(
            f"Recall: following caught {total.caught:,} of the {counted(total.on_topic, 'on-topic post')} "
            f"{'that the model accepted' if protocol.is_scored else 'in the stream'}, or {percent(total.recall)}."
        )
    return [*lines, f"The run is in {run.path}"]


def _judge_signs(run: RunDirectory, summary: Summary) -> tuple[State, str] | None:
    """The state and its explanation, if the study's processes or its disk tell of trouble."""
    if (study := read_sign(run, "study")) is None:
        return None
    if study.ended:
        return "interrupted", f"It was ended at {moment(study.time)} by {study.ended}. {_RESUME}"
    if study.is_known_dead():
        return "interrupted", f"Its process has died, as after a kill, a crash or a power cut. {_RESUME}"
    source = read_sign(run, "source")
    trouble = full_disk(folders_of(run, summary)) or (source and source.trouble)
    return ("broken", trouble) if trouble else None


def _judge_clock(run: RunDirectory, summary: Summary, grace: float, now: datetime) -> tuple[State, str] | None:
    """The state and its explanation, unless windows are arriving on time."""
    progress, sign = summary.progress, read_sign(run, "study")
    started = _archiver_started(run) or (sign.time if sign else None)
    assert progress is not None
    restarted = started if started and (progress.archived_at is None or started > progress.archived_at) else None
    if summary.finished and not (restarted or sign):
        return "stopped", "The capture was stopped on purpose, or its recording ended. `earshot up` resumes it."
    # A crash is not excused by a restart, or an archiver that kept crashing would look healthy for ever.
    fresh_start = summary.finished or progress.sealed_at is None
    since = (restarted or summary.created) if fresh_start else progress.sealed_at or summary.created
    silence = (now - since).total_seconds()
    if silence > summary.window_seconds + grace + (_STARTING_SECONDS if fresh_start else 0):
        cause = "The connector, the broker, the pipeline or the archiver has stopped or fallen behind"
        if sign and sign.trouble and sign.time > since:
            cause = f"At {moment(sign.time)}, {sign.trouble}"
        return "stale", (
            f"The last sign of life was {duration(silence)} ago, and a window is due every "
            f"{duration(summary.window_seconds)}, even if nobody posts. {cause}: see the log."
        )
    if fresh_start:
        return "starting", f"Waiting for a window to end, which takes up to {duration(summary.window_seconds)}."
    return None


def _judge_windows(snapshot: Snapshot, recent: list[dict[str, Any]], gaps: Gaps) -> tuple[State, str]:
    summary, last = snapshot.summary, recent[-1]
    assert summary.progress is not None
    start, end = last["window_start"], last["window_start"] + timedelta(seconds=summary.window_seconds)
    if gaps.pauses and (pause := gaps.pauses[-1]).end and pause.end >= end:
        return "paused", f"The daily budget was spent at {moment(pause.start)}. Delivery resumes at midnight UTC."
    losses = [gap for gap in gaps.faults if gap.lost and gap.end and gap.end > start]
    if unended := [gap for gap in losses if gap.end and gap.end >= end]:
        return "broken", f"Posts have been going unheard since {moment(unended[-1].start)}: {unended[-1].cause}."
    # The few sources of one window may all be failing, while the study is well.
    is_polled = summary.settings.get("page") and summary.counts.accounts and len(recent) > 1
    if is_polled and not any(window["followed"] for window in recent):
        polling = polling_of(snapshot, last=len(recent) * (end - start))
        if polling and polling.too_soon >= max(1, polling.failed):
            return "quiet", "Windows are arriving on time, but the feeds have asked to be read less often."
        return "broken", f"No request has been answered in {counted(len(recent), 'window')}."
    if not (last["followed"] or is_polled):
        if len(recent) == 1:
            return "starting", "The first window was too short to learn from."
        if gaps.pauses and (resumed := gaps.pauses[-1].end) and resumed > start:
            return "starting", "Listening again, with a new day's budget."
        if losses and summary.progress.requested:
            return "starting", f"Listening again after a gap: {losses[-1].cause}."
        if summary.progress.requested:
            return "broken", "The source applied none of the accounts asked for. See the connector's log."
        if summary.settings.get("discover") == "topic":
            state: State = "starting" if len(recent) < _RECENT_WINDOWS else "quiet"
            return state, "Connected. Whoever writes on the topic is followed from the next window; nobody was yet."
        return "broken", "No account is being followed, as none is known. Add some with `earshot steer RUN --seed`."
    if not last["posts"]:
        silent = next((count for count, window in enumerate(reversed(recent)) if window["posts"]), len(recent))
        span = f"{'at least ' if silent == _RECENT_WINDOWS else ''}{counted(silent, 'window')}"
        return "quiet", f"Connected and sealing windows on time, but the accounts followed have been silent for {span}."
    return "capturing", "Windows are arriving on time, with posts in them."


def _archiver_started(run: RunDirectory) -> datetime | None:
    """When the archiver last started; None if it has since stopped on purpose."""
    try:
        return datetime.fromtimestamp(int(files.read(run.file("state", "archiver.running"))) / 1e9, UTC)
    except OSError:
        return None
