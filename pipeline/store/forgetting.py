"""`earshot forget`: file the order, from which moment nothing shows the account, and then rewrite the run.

`erasure` says what goes from a table's rows, and `sweeping` what goes from each other file. The run keeps only hashes
of the names that it must not hold, and so does the study's folder, in case the run is restored from an older backup.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import permutations
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.store import files, payloads
from pipeline.store.changes import Change, changing
from pipeline.store.deletions import apply_pending, erase_in_sheets, keep_out
from pipeline.store.erasure import ACCOUNTS, PROSE, Deleted, distinct, values_in, without
from pipeline.store.manifest import Damaged, Manifest, Summary, read_manifest, scan_readable, study_folder
from pipeline.store.names import Names, erased, recognise
from pipeline.store.orders import (
    digests_of,
    file_order,
    forgetting_orders,
    forgotten_in,
    give_order,
    is_forgetting,
    read_order,
)
from pipeline.store.sweeping import TYPED, Sweeper, delete_copies
from pipeline.store.tables import TABLES, holding
from policy_state.errors import EarshotError
from transforms.posts import Holds
from transforms.windows.orders import forgotten

if TYPE_CHECKING:
    from pipeline.store.run import RunDirectory

_log = logging.getLogger(__name__)


@dataclass
class Erasure:
    """What forgetting took from a run."""

    names: list[str] = field(default_factory=list)
    removed: Counter[str] = field(default_factory=Counter)  # rows, by table
    edited: int = 0  # others' posts that named the account


def names_meant(run: "RunDirectory", typed: Collection[tuple[str, str]]) -> set[str]:
    """The names to forget, given each one that was typed with the id that it was taken for.

    Handles pass from one account to another, so one that has had several ids is refused, unless one is typed too.
    """
    names, given = set(), {name for name, _ in typed}
    holders = _holders(run.path, read_manifest(run.path), {name.lower() for name in given})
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


def forget(run: "RunDirectory", names: Collection[str]) -> Erasure:
    """Remove accounts from a run for good. This is safe while the study runs, and leaves the run with no report."""
    with run.lock():
        files.write(run.file(TYPED), msgspec.json.encode(sorted(_typed_names(run.path) | set(names))))
        give_order(run.path, "forget", sorted(names), run.summary().last_window or 0)
        return _carry_out(run)


def finish_forgetting(run: "RunDirectory", then: Callable[["RunDirectory"], object] = lambda run: None) -> bool:
    """Complete a `forget` that was interrupted, or that a restored run has missed. Returns False if that failed.

    `then` is called if there was one, to write the report again.
    """
    share_orders(run)
    manifest = read_manifest(run.path)
    # A run with no manifest has not noted which orders were carried out, so it takes a trace of the account to tell.
    is_due = _unfinished(run.path, manifest) if manifest.is_stored else pending(run.path, manifest)
    try:
        if is_due or files.exists(run.file(TYPED)):
            with run.lock():
                _carry_out(run)
            then(run)
    except (EarshotError, OSError) as error:  # readers leave the account out all the same
        _log.warning("An earlier `earshot forget` is still unfinished: %s", error)
        return False
    return True


def _carry_out(run: "RunDirectory") -> Erasure:
    with run.lock("report"):  # so that a page begun before the order cannot land afterwards
        delete_copies(run.path)
    erasure, faults = Erasure(), list[EarshotError]()
    with changing(run.path) as change:
        apply_pending(change)
        orders = _unfinished(run.path, change.manifest)
        if orders and (found := _survey(run.path, change.manifest, orders)):
            _file_other_names(run, found, orders[-1])
            faults += _rewrite_tables(change, found, erasure)
            if not faults:
                keep_out(change, found.written)
        share_orders(run)
        erase_in_sheets(change)
        faults += Sweeper(run.path).sweep()
        change.manifest.summary = _cleaned(change.summary, forgotten_in(run.path))
        for name in () if faults else _unfinished(run.path, change.manifest):
            change.manifest.forgotten[name] = read_order(run.file("steering", name))
    if faults:
        raise faults[0]
    files.delete(run.file(TYPED))
    return erasure


@dataclass(frozen=True)
class Forgetting:
    """What orders to forget take from a run. `forget` rewrites the tables by it, and until then readers apply it."""

    names: Names  # with the other ids and handles of the same accounts
    accounts: frozenset[str]  # those of the names that are accounts' ids
    written: Deleted  # their posts, since others' rows may carry one without saying whose it is
    texts: pa.Array

    def removed_from(self, table: str, rows: pa.Table) -> pa.Table:
        if table == "posts":
            unsigned = pc.field("kind").isin(["repost"]) & pc.field("target").is_null()
            rows = rows.filter(~(unsigned & pc.field("text").isin(self.texts)))
            rows = self.written.unreferenced(self.written.removed_from(rows))
        elif holding(table, Holds.UNPARSED):
            rows = self.written.removed_from(rows, table)
        return without(table, rows, self.names)


def pending(run: str, manifest: Manifest) -> Forgetting | None:
    """What a reader must leave out, because the run has not yet been rewritten."""
    orders = _unfinished(run, manifest)
    return _surveyed_once(run, orders) if orders else None


@lru_cache(maxsize=1)
def _surveyed_once(run: str, orders: tuple[str, ...]) -> Forgetting | None:
    return _survey(run, read_manifest(run), orders)


def _survey(run: str, manifest: Manifest, orders: Sequence[str]) -> Forgetting | None:
    """Find the accounts that the orders name, their other names and their posts. None if there is no trace."""
    scan, known = partial(scan_readable, run, manifest), set[str]()
    digests = forgotten(read_order(files.join(run, "steering", name)) for name in orders)
    names = recognise(digests, (), typed := _typed_names(run))
    for table in TABLES:
        if columns := holding(table, *ACCOUNTS):
            known.update(value for rows in scan(table, columns) for value in distinct(*rows.columns))
        if not typed and (columns := holding(table, *PROSE)):  # the orders have come from another copy of the run
            names.update(*(recognise(digests, values_in({table: rows}, PROSE)) for rows in scan(table, columns)))
    if not (names := names | recognise(digests, (), known)):
        return None

    # Handles lead to ids, and those to the handles that the account had at other times.
    ids = {one for handle, (one, *more) in _holders(run, manifest, names).items() if handle in names and not more}
    accounts = frozenset(ids | (names & known))
    names |= ids
    handles = {handle for handle, holders in _holders(run, manifest, names).items() if holders & names}
    if others := handles - names:  # one that somebody else has had too would take their mentions and profile with it
        holders = _holders(run, manifest, others)
        names |= {handle for handle in others if holders[handle] <= names}

    written, texts = Deleted(), set()
    is_own = pc.field("author").isin(list(names)) & (pc.field("kind") != "repost")
    for rows in scan("posts", ["id", "text", "author", "kind"]):
        for row in rows.filter(is_own).to_pylist():
            written.add_post(row["id"], row["author"])
            texts.add(row["text"] or None)
    return Forgetting(Names(names, known - names), accounts, written, pa.array(texts - {None}, pa.string()))


def _holders(run: str, manifest: Manifest, names: Collection[str]) -> dict[str, set[str]]:
    """The ids to which the platform has tied each handle, wherever the handle or the id is one of these names."""
    pairs, named = set[tuple[str, str]](), Names(names)
    for rows in scan_readable(run, manifest, "profiles", ["account", "handle"]):
        pairs.update((row["account"], row["handle"].lower()) for row in rows.drop_null().to_pylist())
    for rows in scan_readable(run, manifest, "posts", ["raw"]):
        pairs.update(*map(payloads.vouched_handles, rows["raw"].filter(named.may_be_in(rows["raw"])).to_pylist()))
    holders = defaultdict(set)
    for account, handle in pairs:
        # A handle of digits could have been chosen to pass for another account's id.
        if handle != payloads.NO_HANDLE and not handle.isdecimal() and (account in names or handle in names):
            holders[handle].add(account)
    return holders


def _unfinished(run: str, manifest: Manifest) -> tuple[str, ...]:
    return tuple(name for name in forgetting_orders(run) if name not in manifest.forgotten)


def _typed_names(run: str) -> set[str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(files.read(files.join(run, TYPED)), type=set[str])
    return set()


def _file_other_names(run: "RunDirectory", found: Forgetting, latest: str) -> None:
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


def share_orders(run: "RunDirectory") -> None:
    """Give a live run and NAME.forgotten, in its study's folder, each other's orders to forget."""
    if (folder := study_folder(run.path, summary := run.summary())) is None:
        return
    places = [run.file("steering"), os.path.join(folder, f"{summary.name}.forgotten")]
    sizes = [{name: size for name, size in files.sizes(place).items() if is_forgetting(name)} for place in places]
    for (origin, target), (held, known) in zip(permutations(places), permutations(sizes), strict=True):
        for name in (name for name in held if held[name] > known.get(name, 0)):  # an order only ever gains names
            try:
                files.write(files.join(target, name), msgspec.json.encode(read_order(files.join(origin, name))))
            except (EarshotError, OSError) as error:
                _warn_once(f"An order to forget has no second copy, so a restored backup could miss it. {error}")


_warn_once = cache(_log.warning)  # the archiver tries again every second
