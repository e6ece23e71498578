"""`earshot forget`: file the order, from which moment nothing shows the account, and then rewrite the run.

What goes from each row is in `pipeline.store.erasure`. The run keeps only hashes of the names that it must not hold,
and so does the study's folder, in case the run is restored from an older backup.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import permutations

import msgspec
from msgspec.structs import replace

from pipeline.store import files
from pipeline.store.changes import Change, changing
from pipeline.store.checkpoints import checkpoint_paths, read_checkpoint
from pipeline.store.deletions import apply_pending, keep_out
from pipeline.store.erasure import TYPED, Forgetting, holders_of, pending, survey, typed_names, unfinished_orders
from pipeline.store.manifest import NOTE, SET_ASIDE, Damaged, Summary, read_manifest
from pipeline.store.names import erased, recognise
from pipeline.store.orders import (
    digests_of,
    file_order,
    forgotten_in,
    give_order,
    is_forgetting,
    order_names,
    read_order,
)
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES
from policy_state.errors import EarshotError
from policy_state.feedback import Steering
from transforms.windows.orders import Order

_log = logging.getLogger(__name__)


@dataclass
class Erasure:
    """What forgetting took from a run."""

    names: list[str] = field(default_factory=list)
    removed: Counter[str] = field(default_factory=Counter)  # rows, by table
    edited: int = 0  # others' posts that named the account


def names_meant(run: RunDirectory, typed: Collection[tuple[str, str]]) -> set[str]:
    """The names to forget, given each one that was typed with the id that it was taken for.

    Handles pass from one account to another, so one that has had several ids is refused, unless one is typed too.
    """
    names, given = set(), {name for name, _ in typed}
    holders = holders_of(run.path, read_manifest(run.path), {name.lower() for name in given})
    for name, account in typed:
        is_id = account.lower() == name
        ids = holders[name.lower()] | (set() if is_id else {account})
        if len(ids) <= 1:
            names.update([account] if is_id else [account, name])
        elif ids.isdisjoint(given):
            raise EarshotError(
                f"{name} has been the handle of {len(ids)} accounts: {', '.join(sorted(ids))}. Nothing was changed. "
                "Give the id that you mean; `earshot why` shows each."
            )
        else:
            names.add(name)
    return names


def forget(run: RunDirectory, names: Collection[str]) -> Erasure:
    """Remove accounts from a run for good. This is safe while the study runs."""
    with run.lock():
        window = run.summary().last_window or 0
        files.write(run.file(TYPED), msgspec.json.encode(sorted(typed_names(run.path) | set(names))))
        give_order(run.path, "forget", sorted(names), window)
        return _carry_out(run)


def finish_forgetting(run: RunDirectory, then: Callable[[RunDirectory], object] = lambda run: None) -> bool:
    """Complete a `forget` that was interrupted, or that a restored run has missed. Returns False if that failed."""
    share_orders(run)
    manifest = read_manifest(run.path)
    # Format 1 did not note which orders were carried out, so there it takes a trace of the account to tell.
    is_due = unfinished_orders(run.path, manifest) if manifest.format_version > 1 else pending(run.path, manifest)
    if not (is_due or files.exists(run.file(TYPED))):
        return True
    try:
        with run.lock():
            _carry_out(run)
        then(run)
    except (EarshotError, OSError) as error:  # readers leave the account out all the same
        _log.warning("An earlier `earshot forget` is still unfinished: %s", error)
        return False
    return True


def share_orders(run: RunDirectory) -> None:
    """Give a live run and its study's folder each other's orders to forget."""
    if (copies := _copies_folder(run)) is None:
        return
    places = [run.file("steering"), copies]
    sizes = [{name: size for name, size in files.sizes(place).items() if is_forgetting(name)} for place in places]
    for (origin, target), (held, known) in zip(permutations(places), permutations(sizes), strict=True):
        for name in (name for name in held if held[name] > known.get(name, 0)):  # an order only ever gains names
            try:
                files.write(files.join(target, name), msgspec.json.encode(read_order(files.join(origin, name))))
            except (EarshotError, OSError) as error:
                _warn_once(f"An order to forget has no second copy, so a restored backup could miss it. {error}")


_warn_once = cache(_log.warning)  # the archiver tries again every second


def _copies_folder(run: RunDirectory) -> str | None:
    """NAME.forgotten in the study's folder, which may have moved with the run. A copy of a run elsewhere has none."""
    summary = run.summary()
    folder, out = summary.settings.get("folder"), summary.settings.get("out")
    if not (summary.mode == "live" and folder and out):
        return None
    if files.is_remote(run.path) or files.is_remote(out):
        is_its_run = run.path.rstrip("/") == out.rstrip("/")
    else:
        here, within = os.path.abspath(run.path), os.path.relpath(out, folder)
        if not (is_its_run := os.path.realpath(out) == os.path.realpath(here)):
            folder = here.removesuffix(f"/{within}")
            is_its_run = any(name.endswith(".toml") for name in files.names(folder)) and folder != here
    return os.path.join(folder, f"{summary.name}.forgotten") if is_its_run and os.path.isdir(folder) else None


def _carry_out(run: RunDirectory) -> Erasure:
    with run.lock("report"):  # so that a page begun before the order cannot land afterwards
        files.delete(run.file("report.html"))
    erasure, faults = Erasure(), []
    with changing(run.path) as change:
        apply_pending(change)
        orders = unfinished_orders(run.path, change.manifest)
        if orders and (found := survey(run.path, change.manifest, orders)):
            _file_other_names(run, found, orders[-1])
            faults = _rewrite_tables(change, found, erasure)
            if not faults:
                keep_out(change, found.written)
        share_orders(run)
        faults += Sweeper(run).sweep()
        change.manifest.summary = _cleaned(change.summary, forgotten_in(run.path))
        if change.summary.mode == "export" and files.exists(note := run.file(NOTE)):
            change.write(NOTE, erased(files.read(note).decode(errors="replace"), forgotten_in(run.path)).encode())
        _delete_leftovers(run)
        if not faults:
            for name in unfinished_orders(run.path, change.manifest):
                change.manifest.forgotten[name] = read_order(run.file("steering", name))
    if faults:
        raise faults[0]
    files.delete(run.file(TYPED))
    return erasure


def _file_other_names(run: RunDirectory, found: Forgetting, latest: str) -> None:
    """Add the ids and handles that the run ties to those given, so that the archiver keeps them out too."""
    order, filed = read_order(run.file("steering", latest)), {f"{digest:016x}" for digest in forgotten_in(run.path)}
    files.write(run.file(TYPED), msgspec.json.encode(sorted(found.names.names)))
    if not filed.issuperset(digests_of(found.accounts)):  # the pipeline must hear of these, and obeys an order once
        give_order(run.path, "forget", sorted(found.names.names), order.window)
    elif others := set(digests_of(found.names.names)) - filed:
        file_order(run.path, replace(order, digests=[*order.digests, *sorted(others)]))


def _rewrite_tables(change: Change, found: Forgetting, erasure: Erasure) -> list[Damaged]:
    """Returns the files that could not be read, and so may still hold the account."""
    erasure.names, faults = sorted(found.names.names), []
    for table in TABLES:
        for part in change.manifest.tables[table]:
            try:
                removed, edited = change.rewrite(part, partial(found.removed_from, table))
            except Damaged as fault:
                faults.append(fault)
            else:
                erasure.removed[table] += len(removed)
                erasure.edited += edited if table == "posts" else 0
    return faults


def _cleaned(summary: Summary, digests: Collection[int]) -> Summary:
    texts = ("settings", "topic", "reading", "topic_words", "warnings", "methods")
    cleaned = {name: erased(getattr(summary, name), digests) for name in texts}
    for name in ("inputs", "pilot"):
        cleaned[name] = [replace(each, name=erased(each.name, digests)) for each in getattr(summary, name)]
    return replace(summary, **cleaned)


def _delete_leftovers(run: RunDirectory) -> None:
    """Remove copies that cannot be cleaned: files that a repair set aside, and what killed processes left."""
    files.delete(run.file(SET_ASIDE))
    files.clear_leftovers()
    for folder in [run.path, *map(run.file, [*TABLES, "state", "steering", "connector"])]:
        for name in files.names(folder, hidden=True):
            if name.startswith(".") and name.endswith(".tmp") and not name.endswith(files.PARTIAL):  # of format 1
                files.delete(files.join(folder, name))
        files.clear_leftovers(folder)


class Sweeper:
    """Takes forgotten accounts out of checkpoints, orders, the connector's notes and each part's sign of life.

    The pipeline and the connector write these while a study runs, so the archiver goes over each new one, once.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._swept: set[tuple[str, frozenset[int]]] = set()

    def sweep(self, *, again: bool = False) -> list[Damaged]:
        """Returns the files that could not be read."""
        run, faults = self._run, []
        if not (digests := forgotten_in(run.path)):
            return []
        sweeps = {run.file("steering", name): _sweep_order for name in order_names(run.path)}
        for folder, ending in [("connector", ".json"), ("state", ".sign")]:
            notes = (name for name in files.names(run.file(folder)) if name.endswith(ending))
            sweeps |= {run.file(folder, name): _sweep_note for name in notes}
        sweeps |= dict.fromkeys(checkpoint_paths(run.path), _sweep_checkpoint)
        present = {(path, digests) for path in sweeps}
        for path, _ in sorted(present if again else present - self._swept):
            try:
                with run.lock(), suppress(FileNotFoundError):  # a checkpoint may have been pruned
                    sweeps[path](path, digests)
            except Damaged as fault:
                faults.append(fault)
        self._swept = present
        return faults


def _without_them(order: Order, digests: Collection[int]) -> Order:
    found = recognise(digests, (), order.accounts)
    accounts = [account for account in order.accounts if account not in found]
    return replace(order, accounts=accounts, search=order.search and order.search.without(digests))


def _sweep_order(path: str, digests: Collection[int]) -> None:
    order = read_order(path)
    if (cleaned := _without_them(order, digests)) != order:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_note(path: str, digests: Collection[int]) -> None:
    try:
        note = msgspec.json.decode(files.read(path))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged.at(path, error) from None
    if (cleaned := erased(note, digests)) != note:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_checkpoint(path: str, digests: Collection[int]) -> None:
    loop = read_checkpoint(path)
    listener, book = loop.listener, loop.orders
    before = (loop.rules, book.waiting, loop.unlisted, len(listener.excluded))
    loop.steer(Steering(pinned=listener.pinned, excluded=sorted(digests)))
    listener.rules = replace(loop.rules, params=erased(loop.rules.params, digests))
    book.waiting = [_without_them(order, digests) for order in book.waiting]
    named = recognise(digests, (), [account for account, _ in loop.unlisted])
    loop.unlisted = [(account, how) for account, how in loop.unlisted if account not in named]
    if (loop.rules, book.waiting, loop.unlisted, len(listener.excluded)) != before:
        files.write(path, loop.to_bytes())
