"""What a capture fetches from the API beside the stream: profiles, and what accounts wrote before they were chosen.

Each has a thread of its own, so that posts never wait for it. What fails stays in its queue, and arrives later.
"""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Literal

import msgspec
from cachetools import LRUCache, TTLCache

from pipeline.config.keys import seconds_in
from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import BATCH, AppView, Paged
from pipeline.connectors.remote import BackOff, Refusal, StateFile, TransientError, Worker, drained, span
from pipeline.connectors.source import Payload, SourceContext, accounts_of, is_hidden
from pipeline.store.manifest import Summary
from pipeline.store.orders import digests_of
from pipeline.store.run import RunDirectory, accounts_heard, wishes_unknown
from pipeline.wording import counted
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.parse.platforms.canonical import as_record
from transforms.parse.values import owner_of
from transforms.posts import Loss, Profile, credit

_log = logging.getLogger(__name__)

_FRESH_SECONDS = DAY  # Bluesky asks that a handle be cached for no longer
_AUTHORS_REMEMBERED = 500_000
_FOLLOWED_REMEMBERED = 200_000
_HISTORY_PAGES = 10


class ProfileFetcher(Worker):
    """Learns, once a day, the handle of each account that is followed or stored, and whether it asks to be hidden."""

    def __init__(self, settings: BlueskySettings, run: RunDirectory, appview: AppView) -> None:
        super().__init__(BackOff(settings.beat, 10 * settings.patience))
        self._beat, self._run, self._appview = settings.beat, run, appview
        self._lock = threading.Lock()
        self._followed: frozenset[str] = frozenset()
        self._queue: set[str] = set()  # accounts that are or were followed
        self._answered: OrderedDict[str, float] = OrderedDict()  # when, oldest first
        self._hidden: set[str] = set()
        self._authors: dict[str, None] = {}  # a queue of all the others, which waits its turn
        self._noted = TTLCache[str, None](_AUTHORS_REMEMBERED, _FRESH_SECONDS)  # those lately put in it
        self._authors_due = 0.0
        self.fetched: deque[Profile] = deque()
        self._is_failing = False

    def want(self, accounts: frozenset[str]) -> None:
        """Queue those whose profile is missing or stale, ahead of all others."""
        with self._lock:
            while self._answered and next(iter(self._answered.values())) < time.time() - _FRESH_SECONDS:
                self._hidden.discard(self._answered.popitem(last=False)[0])
            self._followed = accounts
            self._queue.update(account for account in accounts if account not in self._answered)

    def note(self, posts: Sequence[Payload]) -> None:
        """Queue the accounts in posts that are being stored."""
        # A quoted post's address names its author, even if its words could not be fetched.
        quoted = (owner_of(post.quoted) for payload in posts if (post := payload.first_post()))
        self._queue_authors([*(account for payload in posts for account in payload.parties()), *filter(None, quoted)])

    def is_fetching(self, accounts: frozenset[str]) -> bool:
        """Whether answers about any of these are on their way."""
        with self._lock:
            return not (self._is_failing or self._queue.isdisjoint(accounts))

    def unknown(self, accounts: frozenset[str]) -> frozenset[str]:
        with self._lock:
            return frozenset(account for account in accounts if account not in self._answered)

    def hidden(self, accounts: frozenset[str]) -> frozenset[str]:
        with self._lock:
            return accounts & self._hidden

    def run(self) -> None:
        """First take up the accounts that were still waiting when the connector last stopped."""
        self._queue_authors(_in_run(self._run, wishes_unknown))
        super().run()

    def turn(self) -> float:
        """Fetch one batch. Authors come one by one, so they are left to gather."""
        with self._lock:
            followed = set(islice(chain(self._queue & self._followed, self._queue), BATCH))
            is_due = followed or len(self._authors) >= BATCH or time.monotonic() >= self._authors_due
            authors = set(islice(self._authors, BATCH - len(followed))) if is_due else set()
        if not (followed or authors):
            return self._beat / 10
        profiles = self._appview.profiles(sorted(followed | authors))
        with self._lock:
            self._is_failing = False
            self._queue -= followed
            self._answered.update(dict.fromkeys(followed, time.time()))
            self._hidden.update(each.account for each in profiles if is_hidden(each) and each.account in followed)
            for account in authors:
                del self._authors[account]
        self._authors_due = time.monotonic() + self._beat
        # What an account says of itself is kept only if it is followed.
        self.fetched.extend(each if each.account in followed else each._replace(description=None) for each in profiles)
        return 0

    def failed(self, failure: TransientError) -> None:
        self._is_failing = True

    def _queue_authors(self, accounts: Iterable[str]) -> None:
        with self._lock:
            for account in accounts:
                if not (account in self._noted or account in self._answered or account in self._queue):
                    self._noted[account] = self._authors[account] = None


def _in_run(run: RunDirectory, accounts: Callable[[RunDirectory, Summary], set[str]]) -> set[str]:
    """Some of a run's accounts. A run that cannot be read must not stop the capture."""
    try:
        return accounts(run, run.summary()) if run.has_summary() else set()
    except (EarshotError, OSError) as error:
        _log.warning("Accounts that were heard earlier may stay without a profile or a history: %s", error)
        return set()


class _Entry(msgspec.Struct, omit_defaults=True):
    """Without its `reply`, which holds the whole of the other posts in the thread."""

    post: msgspec.Raw
    reason: msgspec.Raw = msgspec.Raw()


class _AuthorFeed(Paged):
    feed: list[_Entry]


class _History(msgspec.Struct):
    """A stretch of one account's posts that is to be fetched."""

    digest: str  # of the account, so that the file names nobody
    since: int
    until: int
    passed_on: int | None = None  # when


class _Histories(msgspec.Struct):
    unsealed: list[_History]
    format_version: Literal[1] = 1


class HistoryFetcher(Worker):
    """Goes back `history` for an account that joins the set, or to when it last left.

    Histories that are in no sealed window yet are stored with each seal, and a restart takes them up.
    """

    def __init__(self, settings: BlueskySettings, context: SourceContext, appview: AppView) -> None:
        super().__init__(BackOff(settings.beat, 10 * settings.patience))
        self._beat, self._context, self._appview = settings.beat, context, appview
        self._reach = span(seconds_in(settings.history or "", "history"))
        self._file = StateFile(context.run, "bluesky-history.json", _Histories, context.holds_lease)
        self._followed: frozenset[str] = frozenset()
        self._left = LRUCache[str, int](_FOLLOWED_REMEMBERED)
        self._inherited: list[_History] = []
        self._unsealed: list[_History] = []
        self._queue: deque[tuple[str, _History]] = deque()
        self._fetched: deque[tuple[Sequence[_History], list[Payload]]] = deque()

    def start(self) -> None:
        if stored := self._file.read():
            left = _unsealed_at(self._context.resume_at or 0, stored.unsealed)
            self._inherited = [_History(each.digest, each.since, each.until) for each in left]
            self._unsealed, self._followed = list(self._inherited), self._context.in_force
        super().start()

    def follow(self, accounts: frozenset[str], moment: int) -> None:
        """Take note of the set that is heard from `moment` on."""
        self._left.update(dict.fromkeys(self._followed - accounts, moment))
        joined, self._followed = sorted(accounts - self._followed), accounts
        for account, digest in zip(joined, digests_of(joined), strict=True):
            self._unsealed.append(_History(digest, max(moment - self._reach, self._left.get(account, 0)), moment))
            self._queue.append((account, self._unsealed[-1]))

    def take(self, moment: int) -> Iterator[Payload]:
        """What has been fetched, to be passed on at this moment."""
        for histories, payloads in drained(self._fetched):
            for history in histories:
                history.passed_on = moment
            yield from (payload._replace(time=moment) for payload in payloads)

    def store(self, end: int) -> None:
        """Before the seal of the window with this end. A restart must not count on that seal having been written."""
        if self.ident:  # or the last connector's file has not been read yet
            self._unsealed = _unsealed_at(end - span(self._context.window_seconds), self._unsealed)
            self._file.write(_Histories(self._unsealed))

    def run(self) -> None:
        """First queue what the last connector left. The run tells whose it is."""
        if self._inherited:
            accounts = [*self._context.in_force, *_in_run(RunDirectory(self._context.run), accounts_heard)]
            named = dict(zip(digests_of(accounts), accounts, strict=True))
            self._queue.extend([(named[each.digest], each) for each in self._inherited if each.digest in named])
            if lost := [each for each in self._inherited if each.digest not in named]:
                cause = f"the history of {counted(len(lost), 'account')} was not fetched before a stop"
                self._fetched.append((lost, [Payload(0, as_record(Loss(lost[0].until, cause)))]))
        super().run()

    def turn(self) -> float:
        if not self._queue:
            return self._beat / 5
        (account, history), payloads = self._queue[0], []
        with suppress(Refusal):  # the account is gone, or cannot be seen for now
            payloads = list(self._written(account, history.since, history.until))
        self._fetched.append(([history], payloads))
        self._queue.popleft()
        return self._beat / 5

    def failed(self, failure: TransientError) -> None:
        self._queue.rotate(-1)  # so that one account's fault holds up nobody else

    def _written(self, account: str, since: int, until: int) -> Iterator[Payload]:
        """What came later than `until` is left to the stream, where it earns a reward."""
        for page in self._appview.pages("app.bsky.feed.getAuthorFeed", {"actor": account}, _AuthorFeed, _HISTORY_PAGES):
            oldest = until
            for entry in page.feed:
                payload = Payload(until, msgspec.json.encode(entry), is_history=True)
                if post := payload.first_post():
                    oldest = post.time
                    if since <= post.time < until and post.author == account:
                        yield payload._replace(accounts=accounts_of(post), attached_from=credit(post.quoted))
            if oldest < since:
                return


def _unsealed_at(moment: int, histories: Iterable[_History]) -> list[_History]:
    return [each for each in histories if each.passed_on is None or each.passed_on >= moment]
