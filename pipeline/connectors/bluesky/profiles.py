"""Fetch the profiles of followed accounts, on a thread of their own so that capture never depends on the API."""

import logging
import threading
import time
from collections import OrderedDict, deque
from contextlib import closing
from itertools import chain, islice

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import BATCH, AppView, Refusal
from pipeline.connectors.remote import BackOff, TransientError
from pipeline.connectors.source import is_hidden
from pipeline.store.run import RunDirectory, batches
from policy_state.errors import EarshotError
from transforms.posts import Profile

_log = logging.getLogger(__name__)

_FRESH_SECONDS = 86400  # Bluesky asks that a handle be cached for no longer


class ProfileFetcher(threading.Thread):
    """Fetches each account that it is given, once a day. What fails stays in the queue, so names arrive later."""

    def __init__(self, settings: BlueskySettings, run: RunDirectory) -> None:
        super().__init__(daemon=True)
        self._settings, self._run = settings, run
        self._lock = threading.Lock()
        self._followed: frozenset[str] = frozenset()
        self._queue: set[str] = set()
        self._answered: OrderedDict[str, float] = OrderedDict()  # when, oldest first
        self._hidden: set[str] = set()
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
        self._queue_unnamed()
        back_off = BackOff(self._settings.beat, 10 * self._settings.patience)
        with closing(AppView(self._settings)) as appview:
            while not self.stopping.is_set():
                try:
                    pause = 0 if self._fetch_batch(appview) else self._settings.beat / 10
                    self.failure = None
                    back_off.reset()
                except (TransientError, Refusal) as error:
                    if not self.failure:
                        _log.warning("Profiles will arrive later, as %s.", error)
                    self.failure = str(error)
                    pause = back_off.pause(error.wait if isinstance(error, TransientError) else 0)
                self.stopping.wait(pause)

    def _fetch_batch(self, appview: AppView) -> bool:
        """Returns whether there was anything to fetch."""
        with self._lock:
            batch = set(islice(chain(self._queue & self._followed, self._queue), BATCH))
        profiles = appview.profiles(sorted(batch))
        with self._lock:
            self._queue -= batch
            self._answered.update(dict.fromkeys(batch, time.time()))
            self._hidden.update(profile.account for profile in profiles if is_hidden(profile))
        self.fetched.extend(profiles)
        return bool(batch)

    def _queue_unnamed(self) -> None:
        """Take up the accounts that were still waiting when the connector last stopped."""
        try:
            unnamed = accounts_in(self._run, "exposure") - accounts_in(self._run, "profiles")
        except (EarshotError, OSError) as error:
            _log.warning("Accounts that were followed earlier may stay without a profile: %s", error)
            return
        with self._lock:
            self._queue.update(account for account in unnamed if account not in self._answered)


def accounts_in(run: RunDirectory, table: str) -> set[str]:
    """The distinct accounts of one of a run's tables; none if the run has not begun."""
    parts = batches(run, run.summary(), table, ["account"]) if run.has_summary() else []
    return {account for rows in parts for account in rows["account"].unique().to_pylist()}
