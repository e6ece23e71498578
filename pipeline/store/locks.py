"""Locks on a run, so that the processes that change it take turns, in a folder or in an object store."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock

from pipeline.store import files
from policy_state.errors import EarshotError

_log = logging.getLogger(__name__)

_EXPIRY_SECONDS = 30.0  # without a sign of life from a lease's holder
_POLL_SECONDS = 0.2


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: dict[str, object] = {}


_held = _Held()


@contextmanager
def hold(path: str) -> Iterator[bool]:
    """Wait for the lock at a path. A thread may take it again; the value says whether this is the first time."""
    if path in _held.locks:
        yield False
        return
    local = path.removeprefix("file://")
    lock: AbstractContextManager[object] = _Lease(path) if files.is_remote(local) else FileLock(local)
    with lock:
        _held.locks[path] = lock
        try:
            yield True
        finally:
            del _held.locks[path]


def confirm(path: str) -> None:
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
            files.delete(self._path(number))
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        files.write(self._path(self._number), b"")

    def is_current(self) -> bool:
        return max(self._numbers(), default=0) == self._number

    def _content(self, number: int) -> bytes:
        with suppress(FileNotFoundError):
            return files.read(self._path(number))
        return b""

    def _take(self, number: int) -> bool:
        try:
            with files.located(self._path(number)) as (system, inner):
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
                files.write(self._path(self._number), uuid.uuid4().bytes)
            except EarshotError as error:
                _log.warning("%s", error)

    def _numbers(self) -> list[int]:
        return [int(name) for name in files.names(self._folder) if name.isdecimal()]

    def _path(self, number: int) -> str:
        return files.join(self._folder, str(number))
