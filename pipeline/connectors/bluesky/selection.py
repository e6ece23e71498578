"""From Jetstream's frames to the payloads that concern a study."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from pipeline.connectors.bluesky.appview import AppView
from pipeline.connectors.bluesky.protocol import Frame
from pipeline.connectors.heard import HeardAccounts, accounts_of
from pipeline.connectors.source import Payload
from pipeline.connectors.timeline import span
from transforms.parse.records import Unusable, parse_record
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Post

_SYNCS_KEPT = 10_000
_FRESH = span(60)  # a record written this shortly before a sync is taken for new


class Selection:
    """Without a heard the server filters, and each frame's author is checked again here."""

    def __init__(self, appview: AppView, heard: HeardAccounts | None) -> None:
        self._appview, self._heard_accounts = appview, heard
        self._followed: frozenset[str] = frozenset()
        self._since: dict[str, int] = {}
        self._began: int | None = None
        self._synced: OrderedDict[str, int] = OrderedDict()

    def follow(self, accounts: frozenset[str], moment: int) -> None:
        self._followed, self._began = accounts, self._began or moment
        self._since = {account: self._since.get(account, moment) for account in accounts}
        if self._heard_accounts:
            self._heard_accounts.remember(accounts)

    def payloads(self, frames: Sequence[Frame], requested: frozenset[str]) -> list[Payload]:
        """`requested` is the newest follow set, which may not be in force yet."""
        selected = [pair for frame in frames if self._is_wanted(frame) and (pair := self._select(frame, requested))]
        texts = self._appview.texts(original for _, original in selected if original)
        return [payload._replace(text=texts.get(original)) if original else payload for payload, original in selected]

    def _is_wanted(self, frame: Frame) -> bool:
        """A cursor is set early, so it also brings what came before an account was chosen."""
        since = self._began if self._heard_accounts or not frame.account else self._since.get(frame.account)
        return since is not None and frame.time >= since

    def _select(self, frame: Frame, requested: frozenset[str]) -> tuple[Payload, str | None] | None:
        """The payload, and the post whose text it needs."""
        if frame.kind == "sync":
            self._synced[frame.account] = frame.time
            if len(self._synced) > _SYNCS_KEPT:
                self._synced.popitem(last=False)
        item = None
        with suppress(Unusable):  # the pipeline rejects it again, and records why
            item = next(iter(parse_record(frame.raw)), None)
        if isinstance(item, Deletion) and item.id:
            self._appview.forget(item.id)
        if frame.kind != "create":
            matters = not (self._heard_accounts and frame.account) or self._heard_accounts.remembers(frame.account)
            return (Payload(frame.time, frame.raw), None) if matters else None
        if frame.account in self._synced and _written_before(frame, self._synced[frame.account] - _FRESH):
            return None

        post = item if isinstance(item, Post) else None
        if post and post.text:
            self._appview.note(post.id, post.text)
        accounts = accounts_of(post) if post else (frame.account,)
        if self._heard_accounts is None or self._heard_accounts.keeps(accounts, frame.time, self._followed):
            return Payload(frame.time, frame.raw, accounts), post.original if post else None
        # Not to be kept, but discovery learns that its author exists.
        return None if frame.account in requested else (Payload(frame.time, frame.raw, (frame.account,)), None)


def _written_before(frame: Frame, moment: int) -> bool:
    """After a sync an account's whole history is sent again, as if it were new."""
    try:
        return parse_time(msgspec.json.decode(frame.raw)["payload"]["record"]["createdAt"]) < moment
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError, Unusable):
        return False
