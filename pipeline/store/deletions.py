"""Honour the platform's deletions: in the posts that are stored, and for good in those still to come.

New rows pass through here, so that nothing is stored which has already been deleted or forgotten.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files, index, sheets, upgrade
from pipeline.store.changes import Change, changing
from pipeline.store.erasure import Deleted, distinct, opted_out_in, signed, without_forgotten, words_in
from pipeline.store.index import Role
from pipeline.store.manifest import SET_ASIDE, Damaged, Manifest, Part, read_part, scan_readable
from pipeline.store.orders import digests_of, forgotten_in
from pipeline.store.tables import TABLES, conform, table_of
from policy_state.arrays import Hashes
from transforms.posts import latest_profiles

if TYPE_CHECKING:
    from pipeline.store.run import RunDirectory

_log = logging.getLogger(__name__)

WITH_WORDS = ("posts", "rejected", "profiles")  # the tables that a deletion changes
_QUOTED = re.compile(r'data-post="([0-9a-f]{16})"')


class Removed(NamedTuple):
    """Counts of posts."""

    withheld: int  # among the new rows
    deleted: int  # among the stored ones


def store_rows(change: Change, tables: Mapping[str, pa.Table], window: int | None = None) -> Removed:
    """Add what may be stored of new rows to their tables, and act on the deletions and opt-outs among them."""
    kept = without_forgotten({name: conform(name, rows) for name, rows in tables.items()}, forgotten_in(change.run))
    kept = {name: without_deleted(change, name, rows) for name, rows in kept.items()}
    deletions = kept.pop("deletions", None)
    for name, rows in kept.items():
        change.extend(name, rows, window)
    deleted = _store_deletions(change, deletions, window) if deletions else 0
    if (opting_out := opted_out_in(kept["profiles"]) if "profiles" in kept else set()) or deletions:
        erase_in_sheets(change, opting_out)
    return Removed(len(tables.get("posts", ())) - len(kept.get("posts", ())), deleted)


def record_deletions(run: "RunDirectory", deletions: pa.Table) -> int:
    """Add rows to deletions/ and apply them, in a running or a stopped run. Returns how many posts went."""
    with changing(run.path) as change:
        apply_pending(change)
        return store_rows(change, {"deletions": deletions}).deleted


def apply_deletions(run: "RunDirectory", deletions: pa.Table) -> None:
    """Apply deletions that the run has already recorded."""
    if len(deletions):
        with changing(run.path) as change:
            _apply(change, _with_their_posts(change, Deleted.named_in(deletions)))


def _store_deletions(change: Change, deletions: pa.Table, window: int | None) -> int:
    """Record and apply those that are new. Returns how many posts went."""
    rows = zip(*deletions.to_pydict().values(), strict=True)
    recorded = _recorded(change, Deleted.named_in(deletions))
    new = table_of("deletions", [row for row in rows if recorded.add(*row)])
    deleted = _with_their_posts(change, Deleted.named_in(new))
    # A later repost or quote may give only a post's id, so the ids of a deleted account's posts are remembered too.
    change.extend("deletions", new, window, more_keys=index.keys_for(deleted))
    change.summary.counts.deletions += len(new)
    return _apply(change, deleted)


def keep_out(change: Change, deleted: Deleted) -> None:
    """Have a live run treat later copies of these posts as deleted. It keeps their hashes, and no row."""
    if change.summary.mode == "live":
        change.extend("deletions", TABLES["deletions"].empty_table(), more_keys=index.keys_for(deleted))


def without_deleted(change: Change, table: str, rows: pa.Table) -> pa.Table:
    """What may be stored of new rows, given every deletion that the run has recorded."""
    if table not in WITH_WORDS or not change.manifest.tables["deletions"]:
        return rows
    carried, accounts = words_in(table, rows)
    named = Deleted(accounts=set(accounts), copies=set(carried))
    if table == "posts":
        named.copies.update(distinct(rows["id"]))
        named.rows.update(distinct(signed(rows["id"], rows["author"]), signed(rows["original"], rows["target"])))
    deleted = _recorded(change, named)
    if deleted.copies:
        deleted.rows |= _recorded(change, Deleted(rows=deleted.signatures_in(table, rows))).rows
    return deleted.removed_from(rows, table)


def erase_in_sheets(change: Change, opting_out: Collection[str] = ()) -> None:
    """Take what has been deleted or forgotten, or asks not to be shown, out of the run's sheets of answers.

    `opting_out` have just been found to ask that.
    """

    def cleaned(posts: pa.Table) -> pa.Table:
        posts = without_forgotten({"posts": posts}, forgotten_in(change.run))["posts"]
        return Deleted(accounts=shy()).removed_from(without_deleted(change, "posts", posts))

    @cache
    def shy() -> set[str]:
        return opted_out(change.run, change.manifest)

    @cache
    def removed_texts() -> list[str]:
        own = _posts_by(change, set(opting_out), ["text", "kind"])
        return [*change.removed_texts, *(row["text"] for row in own if row["kind"] != "repost")]

    for sheet in sheets.sheets_of(change.run, change.summary):
        sheets.erase_in(sheet, cleaned, removed_texts)


def opted_out(run: str, manifest: Manifest) -> set[str]:
    """The accounts that, by their latest labels, ask not to be shown in public."""
    columns = ["account", "labels", "fetched"]
    found = (rows.filter(rows["labels"].is_valid()) for rows in scan_readable(run, manifest, "profiles", columns))
    return opted_out_in(latest_profiles(pa.concat_tables([TABLES["profiles"].empty_table().select(columns), *found])))


def pending(run: str, manifest: Manifest) -> Deleted | None:
    """The deletions that the tables may not reflect: in an older format, or if a damaged file was in the way."""
    if not (manifest.deletions_pending or upgrade.missed_deleted_words(manifest)):
        return None
    recorded = (read_part(run, manifest, part) for part in manifest.tables["deletions"])
    return Deleted.named_in(pa.concat_tables([TABLES["deletions"].empty_table(), *recorded]))


def apply_pending(change: Change) -> None:
    try:
        deleted = pending(change.run, change.manifest)
    except Damaged as error:
        _log.warning("%s", error)
        return
    if deleted is not None:
        change.manifest.deletions_pending = False
        _apply(change, _with_their_posts(change, deleted))


def _recorded(change: Change, named: Deleted) -> Deleted:
    """Those of the named posts and accounts that the run's deletions include."""

    def held(role: Role, names: Collection[str]) -> set[str]:
        return set(compress(names, index.held_in(change.run, change.manifest, "deletions", index.keys(role, names))))

    accounts, posts = held(Role.ACCOUNT, named.accounts), held(Role.POST, named.posts | named.copies)
    return Deleted(accounts, posts, held(Role.SIGNED, named.rows), held(Role.CARRIED, named.copies))


def _with_their_posts(change: Change, deleted: Deleted) -> Deleted:
    """Add what the deleted accounts wrote."""
    for row in _posts_by(change, deleted.accounts, ["id"]):
        deleted.add_post(row["id"], row["author"])
    return deleted


def _posts_by(change: Change, accounts: set[str], columns: list[str]) -> Iterator[dict[str, str]]:
    for part in _files_touched(change, "posts", index.keys(Role.ACCOUNT, accounts)):
        with suppress(Damaged):  # `_apply` meets it too
            yield from change.read(part, ["author", *columns]).filter(pc.field("author").isin(accounts)).to_pylist()


def _apply(change: Change, deleted: Deleted) -> int:
    gone: list[str] = []
    wanted = np.concatenate([index.keys_for(deleted), index.keys(Role.POST, deleted.copies)])
    for table in WITH_WORDS if deleted.accounts else WITH_WORDS[:-1]:
        for part in _files_touched(change, table, wanted):
            try:
                removed, _ = change.rewrite(part, partial(deleted.removed_from, table=table))
                gone += removed["id"].to_pylist() if table == "posts" else []
            except Damaged as error:
                _log.warning("%s", error)
                change.manifest.deletions_pending = True
    for path in _set_aside_touched(change, wanted):
        change.remove(path)
    if gone or deleted.accounts:
        _withdraw_report(change, gone, deleted.accounts)
    return len(gone)


def _files_touched(change: Change, table: str, wanted: Hashes) -> list[Part]:
    """The files that may have any of the keys. One with no index has to be read to tell."""

    def is_touched(part: Part) -> bool:
        with suppress(Damaged):
            return not part.index or bool(index.held_by(change.run, change.manifest, part, wanted).any())
        return True

    return list(filter(is_touched, change.manifest.tables[table])) if len(wanted) else []


def _set_aside_touched(change: Change, wanted: Hashes) -> Iterator[str]:
    """A damaged file cannot be edited, so it goes whole, unless the index that was set aside with it clears it."""
    for name in files.names(files.join(change.run, SET_ASIDE)) if len(wanted) else []:
        if name.partition("-")[0] in WITH_WORDS and name.endswith(".parquet"):
            keys = f"{SET_ASIDE}/{name.removesuffix('.parquet')}.keys"
            with suppress(FileNotFoundError):
                if not np.isin(wanted, np.frombuffer(files.read(files.join(change.run, keys)), "<u8")).any():
                    continue
            yield from (f"{SET_ASIDE}/{name}", keys)


def _withdraw_report(change: Change, ids: list[str], accounts: Collection[str]) -> None:
    """Have report.html removed if it quotes one of the posts or names one of the accounts. It is written afresh."""
    path = files.join(change.run, "report.html")
    # The lock is kept until the commit, so that a page begun earlier cannot land afterwards.
    change.until_committed.enter_context(files.hold_lock(files.join(change.run, ".report.lock")))
    page = files.read(path).decode(errors="replace") if files.exists(path) else ""
    # A page from before quotations were marked with their posts' hashes may quote any.
    is_quoted = "<blockquote>" in page or not set(_QUOTED.findall(page)).isdisjoint(digests_of(ids))
    if is_quoted or any(account in page for account in accounts):
        change.remove("report.html")
