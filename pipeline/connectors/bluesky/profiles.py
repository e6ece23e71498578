"""Learn the handle of every account that is followed or stored, and whether it asks not to be shown.

During a capture this has a thread of its own, so that posts never wait for the API.
"""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

from cachetools import TTLCache

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import BATCH, AppView, Refusal
from pipeline.connectors.remote import RETRIES, BackOff, TransientError, batches
from pipeline.connectors.source import Payload, is_hidden
from pipeline.store.run import RunDirectory, wishes_unknown
from policy_state.errors import EarshotError
from transforms.parse.values import owner_of
from transforms.posts import Post, Profile

_log = logging.getLogger(__name__)

_FRESH_SECONDS = 86400  # Bluesky asks that a handle be cached for no longer
_AUTHORS_REMEMBERED = 500_000
_AT_ONCE = 20_000  # profiles between two commits of `earshot recheck`


class ProfileFetcher(threading.Thread):
    """Fetches each account that it is given, once a day. What fails stays in the queue, so names arrive later."""

    def __init__(self, settings: BlueskySettings, run: RunDirectory) -> None:
        super().__init__(daemon=True)
        self._settings, self._run = settings, run
        self._lock = threading.Lock()
        self._followed: frozenset[str] = frozenset()
        self._queue: set[str] = set()  # accounts that are or were followed
        self._answered: OrderedDict[str, float] = OrderedDict()  # when, oldest first
        self._hidden: set[str] = set()
        self._authors: dict[str, None] = {}  # a queue of all the others, which waits its turn
        self._noted = TTLCache[str, None](_AUTHORS_REMEMBERED, _FRESH_SECONDS)  # those lately put in it
        self._authors_due = 0.0
        self.fetched: deque[Profile] = deque()
        self.failure: str | None = None
        self.stopping = threading.Event()

    def want(self, accounts: frozenset[str]) -> None:
        """Queue those whose profile is missing or stale, ahead of all others."""
        with self._lock:
            while self._answered and next(iter(self._answered.values())) < time.time() - _FRESH_SECONDS:
                self._hidden.discard(self._answered.popitem(last=False)[0])
            self._followed = accounts
            self._queue.update(account for account in accounts if account not in self._answered)

    def note(self, posts: Sequence[Payload]) -> None:
        """Queue the accounts in posts that are being stored."""
        self._queue_authors([account for post in posts for account in _accounts_in(post)])

    def is_fetching(self, accounts: frozenset[str]) -> bool:
        """Whether answers about any of these are on their way."""
        with self._lock:
            return not (self.failure or self._queue.isdisjoint(accounts))

    def unknown(self, accounts: frozenset[str]) -> frozenset[str]:
        with self._lock:
            return frozenset(account for account in accounts if account not in self._answered)

    def hidden(self, accounts: frozenset[str]) -> frozenset[str]:
        with self._lock:
            return accounts & self._hidden

    def run(self) -> None:
        self._queue_unasked()
        back_off = BackOff(self._settings.beat, 10 * self._settings.patience)
        with closing(AppView(self._settings)) as appview:
            while not self.stopping.is_set():
                try:
                    pause = self._fetch_batch(appview)
                    self.failure = None
                    back_off.reset()
                except (TransientError, Refusal) as error:
                    if not self.failure:
                        _log.warning("Profiles will arrive later, as %s.", error)
                    self.failure = str(error)
                    pause = back_off.pause(error.wait if isinstance(error, TransientError) else 0)
                self.stopping.wait(pause)

    def _fetch_batch(self, appview: AppView) -> float:
        """Returns how long to wait before the next. Authors come one by one, so they are left to gather."""
        with self._lock:
            followed = set(islice(chain(self._queue & self._followed, self._queue), BATCH))
            is_due = followed or len(self._authors) >= BATCH or time.monotonic() >= self._authors_due
            authors = set(islice(self._authors, BATCH - len(followed))) if is_due else set()
        if not (followed or authors):
            return self._settings.beat / 10
        profiles = appview.profiles(sorted(followed | authors))
        with self._lock:
            self._queue -= followed
            self._answered.update(dict.fromkeys(followed, time.time()))
            self._hidden.update(each.account for each in profiles if is_hidden(each) and each.account in followed)
            for account in authors:
                del self._authors[account]
        self._authors_due = time.monotonic() + self._settings.beat
        # What an account says of itself is kept only if it is followed.
        self.fetched.extend(each if each.account in followed else each._replace(description=None) for each in profiles)
        return 0

    def _queue_unasked(self) -> None:
        """Take up the accounts that were still waiting when the connector last stopped."""
        try:
            unasked = wishes_unknown(self._run, self._run.summary()) if self._run.has_summary() else set()
        except (EarshotError, OSError) as error:
            _log.warning("Accounts that were heard earlier may stay without a profile: %s", error)
            return
        self._queue_authors(unasked)

    def _queue_authors(self, accounts: Iterable[str]) -> None:
        with self._lock:
            for account in accounts:
                if not (account in self._noted or account in self._answered or account in self._queue):
                    self._noted[account] = self._authors[account] = None


def fetch_all(settings: BlueskySettings, accounts: Sequence[str]) -> Iterator[Sequence[Profile]]:
    with closing(AppView(settings, RETRIES)) as appview:
        for some in batches(accounts, _AT_ONCE):
            yield appview.profiles(some)


def _accounts_in(payload: Payload) -> list[str]:
    """A quoted post's address names its author, even if its words could not be fetched."""
    quoted = (owner_of(item.quoted) for item in payload.items() if isinstance(item, Post))
    return [*payload.parties(), *filter(None, quoted)]
