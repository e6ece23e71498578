"""Copies of the loop's state in the run directory's state/, named by the window that each has chosen for.

The oldest copy is always safe to resume from: the archiver deletes a copy only once it has stored every window
that a newer one has learned.
"""

import re
from typing import NamedTuple

from pipeline.store import files
from pipeline.store.manifest import Damaged
from policy_state.snapshot import DamagedState, header_in
from transforms.loop import Loop

_NAME = re.compile(r"-?\d+\.npz")


class ResumePoint(NamedTuple):
    window: int  # the first that has not been learned from
    sealed_at: int  # the Kafka timestamp from which the posts topic is read again


def checkpoint_paths(run: str) -> list[str]:
    """Oldest first."""
    folder = files.join(run, "state")
    return [files.join(folder, name) for name in files.names(folder) if _NAME.fullmatch(name)]


def save_checkpoint(run: str, loop: Loop, encoded: bytes | None = None) -> None:
    files.write(_path(run, loop.choice.window if loop.choice else 0), encoded or loop.to_bytes())


def read_checkpoint(path: str) -> Loop:
    try:
        return Loop.from_bytes(files.read(path))
    except DamagedState as error:
        raise Damaged.at(path, error.__context__ or error) from None


def load_checkpoint(run: str) -> Loop | None:
    """The state that a study resumes from, if the run has one."""
    paths = checkpoint_paths(run)
    try:
        return read_checkpoint(paths[0]) if paths else None
    except FileNotFoundError:  # the archiver has just moved on to a newer one
        return load_checkpoint(run)


def resume_point(run: str) -> ResumePoint | None:
    """Where that state stands, found without loading it. None before its first choice."""
    if not (paths := checkpoint_paths(run)):
        return None
    try:
        with files.open_bytes(paths[0]) as file:
            header = header_in(file)
    except FileNotFoundError:
        return resume_point(run)
    except DamagedState as error:
        raise Damaged.at(paths[0], error.__context__ or error) from None
    return ResumePoint(header["choice"]["window"], header["sealed_at"]) if header["choice"] else None


def prune_checkpoints(run: str, archived_window: int) -> None:
    """Delete the copies that are no longer needed once a window has been stored."""
    safe = [path for path in checkpoint_paths(run) if path <= _path(run, archived_window + 1)]
    for path in safe[:-1]:
        files.delete(path)


def _path(run: str, window: int) -> str:
    return files.join(run, "state", f"{window:012d}.npz")
