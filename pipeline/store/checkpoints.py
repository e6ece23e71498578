"""Copies of the loop's state in the run directory's state/, named by the window that each has chosen for.

The oldest copy is always safe to resume from: the archiver deletes a copy only once it has stored every window
that a newer one has learned.
"""

from pipeline.store import files
from transforms.loop import Loop

_SUFFIX = ".npz"


def checkpoint_paths(run: str) -> list[str]:
    """Oldest first."""
    folder = files.join(run, "state")
    return [files.join(folder, name) for name in files.names(folder) if name.endswith(_SUFFIX)]


def save_checkpoint(run: str, loop: Loop, encoded: bytes | None = None) -> None:
    files.write(_path(run, loop.choice.window if loop.choice else 0), encoded or loop.to_bytes())


def load_checkpoint(run: str) -> Loop | None:
    paths = checkpoint_paths(run)
    try:
        return Loop.from_bytes(files.read(paths[0])) if paths else None
    except FileNotFoundError:  # the archiver has just moved on to a newer one
        return load_checkpoint(run)


def prune_checkpoints(run: str, archived_window: int) -> None:
    safe = [path for path in checkpoint_paths(run) if path <= _path(run, archived_window + 1)]
    for path in safe[:-1]:
        files.delete(path)


def _path(run: str, window: int) -> str:
    return files.join(run, "state", f"{window:012d}{_SUFFIX}")
