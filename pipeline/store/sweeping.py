"""Every file that a run may hold, and how a forgotten account leaves it.

A new kind of file must be added to one of the four groups here. The tests refuse any other that is written in a run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from pipeline.store import files, upgrade
from pipeline.store.changes import OUTBOX, locked
from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.manifest import MANIFEST, NOTE, SET_ASIDE, STAGED, SUMMARY, Damaged
from pipeline.store.names import erased, unforgotten
from pipeline.store.orders import forgotten_in, read_order
from pipeline.store.tables import TABLES
from policy_state.errors import EarshotError
from policy_state.feedback import Steering
from transforms.windows.orders import TOPIC_FILES, Order

TYPED = ".forgetting.json"  # the names as they were given, kept only for as long as the tables still hold them

Digests = Collection[int]  # the hashes of the forgotten names


def order_without(order: Order, digests: Digests) -> Order:
    search = order.search and order.search.without(digests)
    return replace(order, accounts=unforgotten(order.accounts, digests), search=search)


def _sweep_order(path: str, digests: Digests) -> None:
    order = read_order(path)
    if (cleaned := order_without(order, digests)) != order:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_json(path: str, digests: Digests) -> None:
    note = msgspec.json.decode(files.read(path))
    if (cleaned := erased(note, digests)) != note:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_text(path: str, digests: Digests) -> None:
    text = files.read(path).decode(errors="replace")
    if (cleaned := erased(text, digests)) != text:
        files.write(path, cleaned.encode())


def _sweep_cursors(path: str, digests: Digests) -> None:
    stored = msgspec.msgpack.decode(files.read(path), type=dict)
    kept = {key: cursor for key, cursor in stored["cursors"].items() if cursor.get("owner") not in digests}
    if len(kept) < len(stored["cursors"]):
        files.write(path, msgspec.msgpack.encode(stored | {"cursors": kept}))


def _sweep_checkpoint(path: str, digests: Digests) -> None:
    loop = read_checkpoint(path)
    listener, book = loop.listener, loop.orders
    before = (loop.rules, book.waiting, loop.unlisted, len(listener.excluded))
    loop.steer(Steering(pinned=listener.pinned, excluded=sorted(digests)))
    listener.rules = replace(loop.rules, params=erased(loop.rules.params, digests))
    book.waiting = [order_without(order, digests) for order in book.waiting]
    loop.unlisted = [(account, how) for account, how in loop.unlisted if unforgotten([account], digests)]
    if (loop.rules, book.waiting, loop.unlisted, len(listener.excluded)) != before:
        files.write(path, loop.to_bytes())


def _sweep_topic(path: str, digests: Digests) -> None:
    """The rest is the user's own model or code, or weights that stand for examples."""
    upgrade.replace_examples(path.rpartition(f"/{TOPIC_FILES}/")[0])


# 1. Files that `Sweeper` edits, each by its function. A running study writes these without knowing who is forgotten.
_EDITED: dict[str, Callable[[str, Digests], None]] = {
    "steering/????????T*.json": _sweep_order,
    "state/[-0-9]*.npz": _sweep_checkpoint,
    "state/*.sign": _sweep_json,
    f"{TOPIC_FILES}/*/*": _sweep_topic,
    "connector/*.json": _sweep_json,
    "connector/cursors/*.msgpack": _sweep_cursors,
    NOTE: _sweep_text,
}
# 2. Files that cannot be edited, which `delete_copies` deletes. Format 1 left such .tmp files when it was killed.
_DELETED = ["report.html", f"{SET_ASIDE}/*", ".*.tmp"]
_DELETED += [f"{folder}/.*.tmp" for folder in [*TABLES, "state", "steering", "connector"]]
# 3. Files that only a commit writes. `erasure.without` cleans each column of a table by what it holds.
_COMMITTED = [*(f"{table}/*.parquet" for table in TABLES), SUMMARY, MANIFEST, f"{STAGED}/*"]
# 4. Files with nothing to erase: hashes, a time, and what is deleted as soon as it has served.
_SPARED = ["index/*.keys", "connector/heard-*.v1", "connector/seeds.sha256", "state/*.running"]
_SPARED += [f"{OUTBOX}/*.json", TYPED, ".check", ".lock", ".lock/*", ".report.lock", ".report.lock/*"]

FILES = [*_EDITED, *_DELETED, *_COMMITTED, *_SPARED]


def has_rule(path: str) -> bool:
    """Whether a file, named from the run's folder, is in one of the groups.

    >>> has_rule("connector/bluesky.json"), has_rule("connector/drafts.txt")
    (True, False)
    """
    return any(PurePosixPath("/", path).match(f"/{pattern}") for pattern in FILES)


class Sweeper:
    """Takes the forgotten accounts out of the files that can be edited. It goes over each new file once."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._swept: set[tuple[str, frozenset[int]]] = set()

    def sweep(self, *, again: bool = False) -> list[EarshotError]:
        """Returns the faults of the files that may still hold an account."""
        faults: list[EarshotError] = []
        if not (digests := forgotten_in(self._run)):
            return faults
        sweeps = {path: sweep for pattern, sweep in _EDITED.items() for path in paths_like(self._run, pattern)}
        present = {(path, digests) for path in sweeps}
        for path, _ in sorted(present if again else present - self._swept):
            try:
                with locked(self._run), suppress(FileNotFoundError):  # its writer may have deleted it since
                    sweeps[path](path, digests)
            except (msgspec.DecodeError, UnicodeError, KeyError) as error:
                faults.append(Damaged.at(path, error, self._run))
            except EarshotError as fault:
                faults.append(fault)
        self._swept = present
        return faults


def delete_copies(run: str) -> None:
    """Delete the files that cannot be edited, and what killed processes left half written."""
    files.clear_leftovers()
    for folder in {folder for pattern in FILES for folder in paths_like(run, pattern.rpartition("/")[0])}:
        files.clear_leftovers(folder)
    for path in (path for pattern in _DELETED for path in paths_like(run, pattern)):
        if not path.endswith(files.PARTIAL):  # which a live process is still writing
            files.delete(path)
    files.delete(files.join(run, SET_ASIDE))


def paths_like(run: str, pattern: str) -> Iterable[str]:
    """The run's files that match a pattern."""

    def within(folders: Iterable[str], part: str) -> Iterator[str]:
        for folder in folders:
            yield from (files.join(folder, name) for name in matching(files.names(folder, hidden=part[0] == "."), part))

    paths: Iterable[str] = [run]
    for part in filter(None, pattern.split("/")):
        paths = within(paths, part)
    return paths
