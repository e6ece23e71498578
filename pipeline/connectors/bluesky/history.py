"""Fetch what an account wrote shortly before it was followed, on a thread of its own."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing

import msgspec
from cachetools import LRUCache

from pipeline.config.keys import seconds_in
from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import AppView, Refusal
from pipeline.connectors.remote import BackOff, TransientError, span
from pipeline.connectors.source import Payload, accounts_of
from transforms.posts import Post, credit

_log = logging.getLogger(__name__)

_PAGE, _MOST_PAGES = 100, 10
_ACCOUNTS_REMEMBERED = 200_000


class _Entry(msgspec.Struct, omit_defaults=True):
    """Without its `reply`, which holds the whole of the other posts in the thread."""

    post: msgspec.Raw
    reason: msgspec.Raw = msgspec.Raw()


class _Page(msgspec.Struct):
    feed: list[_Entry]
    cursor: str | None = None


class HistoryFetcher(threading.Thread):
    """Goes back `history` for an account that joins the set, or to when it last left. What fails is tried again."""

    def __init__(self, settings: BlueskySettings) -> None:
        super().__init__(daemon=True)
        self._settings, self._reach = settings, span(seconds_in(settings.history or "", "history"))
        self._followed: frozenset[str] = frozenset()
        self._left = LRUCache[str, int](_ACCOUNTS_REMEMBERED)
        self._queue: deque[tuple[str, int, int]] = deque()  # an account, and from when until when
        self.fetched: deque[Payload] = deque()
        self.stopping = threading.Event()

    def follow(self, accounts: frozenset[str], moment: int) -> None:
        """Take note of the set that is heard from `moment` on."""
        self._left.update(dict.fromkeys(self._followed - accounts, moment))
        for account in sorted(accounts - self._followed):
            self._queue.append((account, max(moment - self._reach, self._left.get(account, 0)), moment))
        self._followed = accounts

    def run(self) -> None:
        back_off, is_failing = BackOff(self._settings.beat, 10 * self._settings.patience), False
        with closing(AppView(self._settings)) as appview:
            while not self.stopping.wait(self._settings.beat / 5):
                if not self._queue:
                    continue
                try:
                    self.fetched.extend(list(self._written(appview, *self._queue[0])))
                except TransientError as error:
                    if not is_failing:
                        _log.warning("Accounts' histories will arrive later, as %s.", error)
                    is_failing = True
                    self._queue.rotate(-1)  # so that one account's fault holds up nobody else
                    self.stopping.wait(back_off.pause(error.wait))
                    continue
                except Refusal:  # the account is gone, or cannot be seen for now
                    pass
                self._queue.popleft()
                back_off.reset()
                is_failing = False

    def _written(self, appview: AppView, account: str, since: int, until: int) -> Iterator[Payload]:
        """What came later than `until` is left to the stream, where it earns a reward."""
        query: dict[str, str | int] = {"actor": account, "limit": _PAGE}
        for _ in range(_MOST_PAGES):
            page, oldest = appview.get("app.bsky.feed.getAuthorFeed", query, _Page), until
            for entry in page.feed:
                payload = Payload(until, msgspec.json.encode(entry), is_history=True)
                if post := next((item for item in payload.items() if isinstance(item, Post)), None):
                    oldest = post.time
                    if since <= post.time < until and post.author == account:
                        yield payload._replace(accounts=accounts_of(post), attached_from=credit(post.quoted))
            if oldest < since or not page.cursor:
                return
            query["cursor"] = page.cursor
