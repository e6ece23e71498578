"""Honour the platform's deletions: in the posts that are stored, and for good in those still to come."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files, index, locks
from pipeline.store.changes import Change, changing
from pipeline.store.erasure import blanked, without_forgotten
from pipeline.store.index import Role
from pipeline.store.manifest import Damaged, Manifest, Part, scan
from pipeline.store.orders import digests_of, forgotten_in
from pipeline.store.tables import TABLES, conform, table_of

if TYPE_CHECKING:
    from pipeline.store.run import RunDirectory

_log = logging.getLogger(__name__)

_QUOTED = re.compile(r'data-post="([0-9a-f]{16})"')


class Deleted:
    """Posts and accounts that the platform has deleted."""

    def __init__(self, ids: Collection[str], accounts: Collection[str]) -> None:
        self.ids, self.accounts = pa.array(ids, pa.string()), pa.array(accounts, pa.string())

    @classmethod
    def named_in(cls, deletions: pa.Table) -> "Deleted":
        return cls(index.distinct(deletions["id"]), index.deleted_accounts(deletions))

    def removed_from(self, posts: pa.Table) -> pa.Table:
        """Posts without the deleted ones and their reposts. Quotes of them stay, without the text that they quote."""
        if not (len(self.ids) or len(self.accounts)):
            return posts
        posts = posts.filter(pc.invert(self._is_gone(posts)))
        carriers = [name for name in ("attached", "raw") if name in posts.column_names]
        return blanked(posts, carriers, self._includes(posts["quoted"]))

    def touch(self, posts: pa.Table) -> bool:
        return bool(pc.any(pc.or_(self._is_gone(posts), self._includes(posts["quoted"]))).as_py())

    def _is_gone(self, posts: pa.Table) -> pa.ChunkedArray:
        reposted = pc.if_else(pc.equal(posts["kind"], "repost"), posts["target"], None)
        by_account = pc.or_(pc.is_in(posts["author"], self.accounts), pc.is_in(reposted, self.accounts))
        return pc.or_(by_account, pc.or_(pc.is_in(posts["id"], self.ids), self._includes(posts["original"])))

    def _includes(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        listed = pc.is_in(ids, self.ids)
        return pc.or_(listed, pc.is_in(index.owners(ids), self.accounts)) if len(self.accounts) else listed


def record_deletions(run: "RunDirectory", deletions: pa.Table) -> int:
    """Add rows to deletions/ and apply them, in a running or a stopped run. Returns how many posts went."""
    with changing(run.path) as change:
        return store_deletions(change, without_forgotten({"deletions": deletions}, forgotten_in(run.path))["deletions"])


def apply_deletions(run: "RunDirectory", deletions: pa.Table) -> None:
    """Apply deletions that the run has already recorded."""
    if len(deletions):
        with changing(run.path) as change:
            _apply(change, _with_their_posts(change, Deleted.named_in(deletions)))


def store_deletions(change: Change, deletions: pa.Table, window: int | None = None) -> int:
    """Record and apply those that are new. Returns how many posts went."""
    pairs = zip(*conform("deletions", deletions).to_pydict().values(), strict=True)
    by_key = {(post, None if post else account): (post, account) for post, account in pairs if post or account}
    wanted = [index.keys(Role.POST, [post]) if post else index.keys(Role.ACCOUNT, [str(who)]) for post, who in by_key]
    if not wanted:
        return 0
    is_new = ~index.held_in(change.run, change.record, "deletions", np.concatenate(wanted))
    new = table_of("deletions", list(compress(by_key.values(), is_new)))
    deleted = _with_their_posts(change, Deleted.named_in(new))
    # A later repost or quote may give only a post's id, so the ids of a deleted account's posts are remembered too.
    change.extend("deletions", new, window, more_keys=index.keys(Role.POST, deleted.ids.to_pylist()))
    change.summary.counts.deletions += len(new)
    return _apply(change, deleted)


def without_deleted(change: Change, posts: pa.Table) -> pa.Table:
    """What may be stored of new posts, given every deletion that the run has recorded."""

    def recorded(role: Role, values: list[str]) -> list[str]:
        return list(compress(values, index.held_in(change.run, change.record, "deletions", index.keys(role, values))))

    if not change.record.tables["deletions"]:
        return posts
    ids = index.distinct(posts["id"], posts["original"], posts["quoted"])
    return Deleted(recorded(Role.POST, ids), recorded(Role.ACCOUNT, index.accounts_in(posts))).removed_from(posts)


def pending(run: str, record: Manifest) -> Deleted | None:
    """The deletions that posts/ may not reflect: in a run of format 1, or if a damaged file was in the way."""
    if not record.deletions_pending:
        return None
    return Deleted.named_in(pa.concat_tables([TABLES["deletions"].empty_table(), *scan(run, record, "deletions")]))


def apply_pending(change: Change) -> None:
    try:
        deleted = pending(change.run, change.record)
    except Damaged as error:
        _log.warning("%s", error)
        return
    if deleted:
        change.record.deletions_pending = False
        _apply(change, _with_their_posts(change, deleted))


def _with_their_posts(change: Change, deleted: Deleted) -> Deleted:
    """Add the ids of what the deleted accounts wrote."""
    ids, accounts = set(deleted.ids.to_pylist()), deleted.accounts.to_pylist()
    for part in _files_touched(change, Deleted([], accounts)):
        try:
            posts = change.read(part, ["id", "author"])
        except Damaged:
            continue  # `_apply` meets it too
        ids.update(index.distinct(posts["id"].filter(pc.is_in(posts["author"], deleted.accounts))))
    return Deleted(list(ids), accounts)


def _apply(change: Change, deleted: Deleted) -> int:
    gone: list[str] = []
    for part in _files_touched(change, deleted):
        try:
            removed, _ = change.rewrite(part, deleted.removed_from)
            gone += removed["id"].to_pylist()
        except Damaged as error:
            _log.warning("%s", error)
            change.record.deletions_pending = True
    for part in change.record.tables["profiles"] if len(deleted.accounts) else []:
        with suppress(Damaged):  # nothing can show its rows
            change.rewrite(part, lambda profiles: profiles.filter(~pc.field("account").isin(deleted.accounts)))
    if gone:
        _withdraw_report(change, gone)
    return len(gone)


def _files_touched(change: Change, deleted: Deleted) -> list[Part]:
    ids, accounts = deleted.ids.to_pylist(), deleted.accounts.to_pylist()
    wanted = [index.keys(Role.POST, ids), index.keys(Role.CARRIED, ids), index.keys(Role.ACCOUNT, accounts)]

    def is_touched(part: Part) -> bool:
        try:
            if part.index:
                return bool(index.held_by(change.run, change.record, part, np.concatenate(wanted)).any())
            return deleted.touch(change.read(part, index.INDEXED["posts"]))
        except Damaged:
            return True

    return list(filter(is_touched, change.record.tables["posts"])) if ids or accounts else []


def _withdraw_report(change: Change, ids: list[str]) -> None:
    """Have report.html removed if it quotes one of the posts. It is then written afresh."""
    path = files.join(change.run, "report.html")
    # The lock is kept until the commit, so that a page begun earlier cannot land afterwards.
    change.until_committed.enter_context(locks.hold(files.join(change.run, ".report.lock")))
    page = files.read(path).decode(errors="replace") if files.exists(path) else ""
    # A page from before quotations were marked with their posts' hashes may quote any.
    if "<blockquote>" in page or not set(_QUOTED.findall(page)).isdisjoint(digests_of(ids)):
        change.remove("report.html")
