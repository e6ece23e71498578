"""What a live study's windows cannot tell: why its process ended, what is holding it up, and how its disk stands.

A process leaves a small file in the run's state/ for `earshot status` to read. It never names an account.
"""

import os
import shutil
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from rich.filesize import decimal

from pipeline.store import files
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError

# The study's sign is that of `up`, or of a connector that runs by itself. It stands until a stop on purpose.
Part = Literal["study", "source"]

_FULL_BYTES = 1 << 20
_FEW_DAYS = 3


class Sign(msgspec.Struct, frozen=True, kw_only=True):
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
    """Returns False if it could not be written, which must not stop a capture."""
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
    """Containers can share a host name without seeing each other's processes."""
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


def disk_of(run: RunDirectory, summary: Summary) -> Disk | None:
    """None for a run that is not on this machine."""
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
