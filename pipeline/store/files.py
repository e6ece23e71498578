"""Read, write and lock files by path, or by any URL that fsspec knows. Every write appears whole or not at all."""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import fsspec
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem

from policy_state.errors import EarshotError

_log = logging.getLogger(__name__)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # by a URL's scheme
PARTIAL = ".earshot.tmp"
_SCRATCH = "earshot-scratch-"
_EXPIRY_SECONDS = 30.0  # without a sign of life from a lease's holder
_POLL_SECONDS = 0.2


class ChangedMeanwhile(EarshotError):
    """A file was not replaced, because somebody else has written it since it was read."""


def is_remote(path: str) -> bool:
    return "://" in path


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


@contextmanager
def located(path: str) -> Iterator[tuple[Any, str]]:
    """The fsspec file system of a path, and the path within it. A store's failures are explained with the URL."""
    if not is_remote(path):
        yield LocalFileSystem(), path
        return
    scheme = path.partition("://")[0]
    try:
        # Other processes change a run, so a listing must never be remembered.
        yield fsspec.url_to_fs(path, use_listings_cache=False)
    except (EarshotError, FileNotFoundError, FileExistsError):
        raise
    except Exception as error:  # each store's client has errors of its own
        if isinstance(error, ImportError) and scheme in _EXTRAS:
            hint = f"In Earshot's folder, run: pip install '.[{_EXTRAS[scheme]}]'"
            raise EarshotError(f"{path} needs a client. {hint}") from None
        raise EarshotError(f"{path} cannot be opened: {error}") from error


def exists(path: str) -> bool:
    with located(path) as (system, inner):
        return bool(system.exists(inner))


def require_free(*paths: str, overwrite: bool, inputs: Iterable[str | None] = ()) -> None:
    """Refuse to write a command's files over a folder, over one of its inputs or, unless asked, over anything."""
    read = {os.path.realpath(each) for each in inputs if each}
    for path in paths:
        if not path or path.endswith("/") or os.path.isdir(path):
            raise EarshotError(f"{path!r} is a folder, where a file is to be written. Choose another --out.")
        if os.path.realpath(path) in read:
            raise EarshotError(f"{path} is also an input. Choose another --out.")
        if not overwrite and exists(path):
            raise EarshotError(f"{path} already exists. Choose another --out, or pass --overwrite.")


def open_bytes(path: str) -> BinaryIO:
    with located(path) as (system, inner):
        return open(inner, "rb") if isinstance(system, LocalFileSystem) else cast(BinaryIO, system.open(inner))


def read(path: str) -> bytes:
    with located(path) as (system, inner):
        return bytes(system.cat_file(inner))


def sizes(folder: str) -> dict[str, int]:
    """The size in bytes of each entry directly in a folder, by name; none if the folder is absent."""
    with located(folder) as (system, inner), suppress(FileNotFoundError):
        entries = {entry["name"].rstrip("/"): entry["size"] for entry in system.ls(inner, detail=True)}
        if len(entries) != 1 or not system.isfile(inner):  # a file lists as itself
            return {name.rpartition("/")[2]: size for name, size in entries.items() if name != inner.rstrip("/")}
    return {}


def names(folder: str, *, hidden: bool = False) -> list[str]:
    """The sorted names directly in a folder; none if it is absent."""
    found = os.listdir(folder) if os.path.isdir(folder) else sizes(folder)
    return sorted(name for name in found if hidden or not name.startswith("."))


def write(path: str, data: bytes | memoryview, *, durable: bool = True, in_place_of: bytes | None = None) -> None:
    """Replace a file. A scratch file need not be `durable` across a power cut.

    With `in_place_of`, a local file is replaced only if that is still its content.
    """
    try:
        with located(path) as (system, inner):
            if isinstance(system, LocalFileSystem):
                with _replacing_local(inner, durable, in_place_of) as file:
                    file.write(data)
            else:
                system.pipe_file(inner, bytes(data))
    except OSError as error:
        raise EarshotError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: str, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write a file that is too large to hold in memory. It takes its name only if the block ends well."""
    with located(path) as (system, inner):
        is_local = isinstance(system, LocalFileSystem)
    if is_local:
        with _replacing_local(inner, durable) as file:
            yield file
        return
    with scratch_folder() as folder:
        with open(copy := join(folder, "upload"), "wb") as file:
            yield file
        with located(path):
            system.put_file(copy, inner)


def move(source: str, target: str) -> None:
    """Give a file another name in the same store, replacing any file of that name at one stroke."""
    with located(source) as (system, old), located(target) as (_, new):
        if isinstance(system, LocalFileSystem):
            os.makedirs(os.path.dirname(new) or ".", exist_ok=True)
            os.replace(old, new)
        else:
            system.cp_file(old, new)
            system.rm_file(old)


def delete(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    with located(path) as (system, inner), suppress(FileNotFoundError):
        if isinstance(system, LocalFileSystem):
            (shutil.rmtree if os.path.isdir(inner) else os.unlink)(inner)
        else:
            for found in system.find(inner):  # `rm` would read a name with brackets as a pattern
                system.rm_file(found)


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A private temporary folder. If the process is killed, the next one to ask for a scratch folder removes it."""
    clear_leftovers()
    os.makedirs(folder := join(tempfile.gettempdir(), _SCRATCH + uuid.uuid4().hex), mode=0o700)
    fcntl.flock(claim := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        yield folder
    finally:
        delete(folder)
        os.close(claim)


def clear_leftovers(folder: str | None = None) -> None:
    """Remove the scratch folders and half-written files that killed processes left in a local folder.

    Their writers hold a lock on them, which the system releases when a process dies.
    """
    place = Path(folder or tempfile.gettempdir())
    for path in [*place.glob(f"{_SCRATCH}*"), *place.glob(f".*{PARTIAL}")]:
        with suppress(OSError):  # it is in use, or another user's
            # An empty one may be so new that it is not locked yet.
            if any(path.iterdir()) if path.is_dir() else path.stat().st_size:
                claim = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    delete(str(path))
                finally:
                    os.close(claim)


@contextmanager
def _replacing_local(path: str, durable: bool, in_place_of: bytes | None = None) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    if durable:
        clear_leftovers(folder)
    partial = join(folder, f".{uuid.uuid4().hex}{PARTIAL}")  # the leading dot hides it from Parquet readers
    try:
        with open(partial, "wb") as file:
            claim = os.dup(file.fileno())  # outlasts a writer that closes the file itself
            try:
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(claim, fcntl.LOCK_EX)
                yield file
                file.close()
                if durable:
                    os.fsync(claim)
                with ExitStack() as turn:
                    with suppress(OSError):  # writers take turns, so that none comes between the look and the move
                        turn.callback(os.close, old := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                        fcntl.flock(old, fcntl.LOCK_EX)
                    if in_place_of is not None and in_place_of != read(path):
                        raise ChangedMeanwhile(f"{path} was changed by another program.")
                    os.replace(partial, path)
            finally:
                os.close(claim)
    finally:
        with suppress(OSError):
            os.unlink(partial)


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: dict[str, object] = {}


_held = _Held()


@contextmanager
def hold_lock(path: str) -> Iterator[bool]:
    """Wait for the lock at a path. A thread may take it again; the value says whether this is the first time."""
    if path in _held.locks:
        yield False
        return
    local = path.removeprefix("file://")
    lock: AbstractContextManager[object] = _Lease(path) if is_remote(local) else FileLock(local)
    with lock:
        _held.locks[path] = lock
        try:
            yield True
        finally:
            del _held.locks[path]


def confirm_lock(path: str) -> None:
    """Raise if this thread's lease has passed to another process, as it does when a laptop sleeps."""
    lock = _held.locks[path]
    if isinstance(lock, _Lease) and not lock.is_current():
        raise EarshotError(f"Another process took over the lock {path} while this one was paused. Run it again.")


class _Lease:
    """A lock made of numbered objects, since a store cannot tell when a process dies.

    Whoever creates the highest number holds it; a store lets only one client create a name. The holder keeps changing
    that object, and empties it when done. The next number may be taken once it is empty or has stopped changing.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._number = folder, 0
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> None:
        seen, since = None, time.monotonic()
        while True:
            numbers = self._numbers()
            content = self._content(latest := max(numbers, default=0))
            if content != seen:
                seen, since = content, time.monotonic()
            if (not content or time.monotonic() - since > _EXPIRY_SECONDS) and self._take(latest + 1):
                break
            time.sleep(_POLL_SECONDS)
        for number in numbers:
            delete(self._path(number))
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        write(self._path(self._number), b"")

    def is_current(self) -> bool:
        return max(self._numbers(), default=0) == self._number

    def _content(self, number: int) -> bytes:
        with suppress(FileNotFoundError):
            return read(self._path(number))
        return b""

    def _take(self, number: int) -> bool:
        try:
            with located(self._path(number)) as (system, inner):
                system.pipe_file(inner, uuid.uuid4().bytes, mode="create")
        except (EarshotError, OSError) as error:
            if max(self._numbers(), default=0) >= number:  # another process was quicker; clients differ in saying so
                return False
            raise EarshotError(f"Cannot write in {self._folder.rpartition('/')[0]}: {error}") from None
        self._number = number
        return self.is_current()  # the number may have been used and cleared away since it was listed

    def _renew(self) -> None:
        while not self._done.wait(_EXPIRY_SECONDS / 6):
            try:
                write(self._path(self._number), uuid.uuid4().bytes)
            except EarshotError as error:
                _log.warning("%s", error)

    def _numbers(self) -> list[int]:
        return [int(name) for name in names(self._folder) if name.isdecimal()]

    def _path(self, number: int) -> str:
        return join(self._folder, str(number))
