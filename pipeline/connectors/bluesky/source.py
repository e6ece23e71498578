"""The Bluesky source. Its clock is Jetstream's, and waits at the last moment that every connection vouches for."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import AppView, is_did
from pipeline.connectors.bluesky.fetchers import HistoryFetcher, ProfileFetcher
from pipeline.connectors.bluesky.frames import Selection
from pipeline.connectors.bluesky.stream import Mark, Reach, Stream, groups, time_at
from pipeline.connectors.remote import StateFile, Timeline, TransientError, drained, present, span, wrong_clock
from pipeline.connectors.searching import in_quotes, newest_first
from pipeline.connectors.source import Event, Payload, Query, Source, SourceContext, is_hidden
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory
from pipeline.wording import counted
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.parse.platforms.canonical import as_record
from transforms.posts import Post, Profile

_MANY_CONNECTIONS = 10


class _Choice(NamedTuple):
    """A follow set, and from when it holds."""

    time: int
    accounts: frozenset[str]


class _Bookmark(msgspec.Struct):
    """What a restart needs in order to replay the time in between. It names no account."""

    checksum: str = ""  # of the newest follow set
    time: int = 0  # when that was chosen
    host: str | None = None
    mark: Mark | None = None  # an event of that host from just before the open window
    format_version: Literal[1] = 1


class Bluesky(Source):
    """Reads Jetstream: the follow set's records, or in unfiltered mode everyone's."""

    def __init__(self, settings: BlueskySettings, context: SourceContext) -> None:
        self._settings, self._context = settings, context
        self.sees_everyone = settings.mode == "unfiltered"
        self.can_search = settings.handle is not None
        self.hears = "all" if self.sees_everyone else "own"
        self._resumes = bool(context.resume_at and (context.in_force or self.sees_everyone))
        self._timeline, self._stream = Timeline(context.resume_at), Stream(settings)
        self._appview = AppView(settings.api, settings.patience)
        self._selection = Selection(settings, context, self._appview)
        self._profiles = ProfileFetcher(settings, RunDirectory(context.run), self._appview)
        self._history = HistoryFetcher(settings, context, self._appview) if settings.history else None
        self._fetchers = [self._profiles, *filter(None, [self._history])]
        self._file = StateFile(context.run, "bluesky.json", _Bookmark, context.holds_lease)
        self._bookmark, self._bookmarked_window = _Bookmark(), 0

        self._requested: frozenset[str] | None = None  # the newest follow set
        self._pending: list[_Choice] = []  # sets whose moment the timeline has not reached
        self._chosen: frozenset[str] = frozenset()  # the set in force
        self._accounts: frozenset[str] | None = None  # those of it that may be asked for
        self._unheard: list[str] = []  # why the rest may not

        self._opened_at = self._stepped_at = present()
        self._next_step: float | None = None
        self._needs_history = False  # whether anyone was to be heard in the time that lies behind
        self._excused = 0  # how far behind the timeline is through no fault of a host
        self._has_given_up = False

    def poll(self, timeout: float) -> Sequence[Event]:
        if self._next_step is None:  # stand still once, in case a stored follow set is about to arrive
            self._next_step = time.monotonic()
            return self._timeline.take()
        if self._requested is None and self._resumes:  # Kafka has lost the sets, and the pipeline has sent none yet
            self.follow(self._context.in_force)
        self._bookmark_window()
        time.sleep(max(0, min(timeout, self._next_step - time.monotonic())))
        if time.monotonic() >= self._next_step:
            self._next_step = time.monotonic() + self._settings.beat
            self._step()
        return self._timeline.take()

    def follow(self, accounts: frozenset[str]) -> None:
        self._profiles.want(accounts)
        if accounts == self._requested:
            return
        checksum, chosen_at = sha256("\n".join(sorted(accounts)).encode()).hexdigest(), present()
        if self._requested is None:
            self._begin(accounts)
            if self._bookmark.checksum == checksum:
                chosen_at = min(chosen_at, self._bookmark.time)
        self._bookmark.checksum, self._bookmark.time = checksum, chosen_at
        self._file.write(self._bookmark)
        self._requested = accounts
        self._pending.append(_Choice(chosen_at, accounts))

    def describe(self, posts: Sequence[Payload]) -> Sequence[Profile]:
        self._profiles.note(posts)
        return ()

    def search(self, query: Query) -> Iterator[Post]:
        """The API has no OR, so each keyword is asked for by itself."""

        def posts_with(terms: Sequence[str]) -> Iterator[Post]:
            for post, profiles in appview.search_posts(in_quotes(terms), query.start, query.end):
                if self._settings.follow_hidden or not any(map(is_hidden, profiles)):
                    yield post

        with self._logged_in() as appview:
            yield from newest_first(map(posts_with, query.keywords))

    def resolve(self, names: Sequence[str]) -> list[str]:
        settings = self._settings
        with settings.asking() as appview:
            accounts = appview.ids([name for name in names if not settings.is_group(name)])
        found = settings.find_accounts(list(filter(settings.is_group, names)), [], 0)
        return accounts + [member.account for group in found for member in group.members]

    def clock(self) -> int:
        """One host may be behind, so the next is asked unless this one agrees with this machine."""
        times, failures = [], []
        for host in self._settings.servers:
            try:
                times.append(time_at(self._settings, host))
            except TransientError as failure:
                failures.append(failure)
            else:
                if wrong_clock(times[-1]) is None:
                    return times[-1]
        if not times:
            raise failures[0]
        return max(times)

    @property
    def waiting_out(self) -> str | None:
        return self._stream.failure if self._is_listening else None

    def check(self) -> list[str]:
        hosts = self._settings.servers
        warnings = [failure for host in hosts if (failure := self._try(host))]
        if len(warnings) == len(hosts):
            raise EarshotError(f"No Jetstream host works: {'; '.join(warnings)}. Check `hosts` and `protocol`.")
        try:
            self._appview.profiles(["bsky.app"])
        except EarshotError as error:
            warnings.append(f"Cannot look up handles: {error}. Until then, names and reposts' text will be missing")
        if self._context.search_every_seconds and not self.sees_everyone:
            with self._logged_in():
                if self._context.search_every_seconds < DAY:
                    warnings.append("Bluesky asks that its search be used sparingly. Search at most once a day")
        if not self.sees_everyone:
            typical = (f"did:plc:{number:024}" for number in range(self._context.k))
            if (needed := len(groups(self._settings, hosts[0], typical))) > _MANY_CONNECTIONS:
                warnings.append(f'This k takes {needed} connections, which a host may refuse. Try mode = "unfiltered"')
        return [f"{warning}." for warning in warnings]

    def sealing(self, end: int) -> None:
        if self._history:
            self._history.store(end)

    def close(self) -> None:
        for fetcher in self._fetchers:
            fetcher.stopping.set()
        self._stream.close()
        self._appview.close()

    @contextmanager
    def _logged_in(self) -> Iterator[AppView]:
        with self._settings.asking(self._settings.login_api) as appview:
            appview.log_in(self._settings.handle or "", self._settings.password_env)
            yield appview

    def _begin(self, accounts: frozenset[str]) -> None:
        """On the first follow set, take up where an earlier connector stopped, with the set that it had in force."""
        context, timeline = self._context, self._timeline
        self._excused = present() - timeline.now
        self._bookmark = self._file.read() or _Bookmark()  # without it, the cursor is a time
        if self._bookmark.mark and (host := self._bookmark.host) and host in self._settings.servers:
            self._stream.turn_to(host).note(*self._bookmark.mark)
        if self._resumes:
            self._pending.append(_Choice(timeline.now, context.in_force))
            self._profiles.want(context.in_force | accounts)
        for fetcher in self._fetchers:
            fetcher.start()

    def _bookmark_window(self) -> None:
        """Store the cursor for the open window. Called before a step, when all earlier windows have been sealed."""
        length = span(self._context.window_seconds)
        if self._requested is not None and (window := self._timeline.now // length) != self._bookmarked_window:
            self._bookmarked_window, cursors = window, self._stream.cursors
            if mark := cursors.keep_from(window * length - span(self._settings.rewind)):
                self._bookmark.host, self._bookmark.mark = cursors.host, mark
                self._file.write(self._bookmark)

    @property
    def _is_listening(self) -> bool:
        return self._accounts is not None and (self.sees_everyone or bool(self._accounts))

    def _step(self) -> None:
        timeline, stream = self._timeline, self._stream
        if error := next((fetcher.error for fetcher in self._fetchers if fetcher.error), None):
            raise error
        self._pass_on_profiles()
        for payload in self._history.take(timeline.now) if self._history else ():
            timeline.add(payload)
        if self._is_listening:
            progress = stream.progress(timeline.now)
            self._report(progress)
            stream.mend(progress)
        else:
            if self._accounts is not None:
                timeline.watch(frozenset(), *self._unheard)
            timeline.advance(min((choice.time for choice in self._pending), default=present()))
        self._give_up_if_overdue()
        self._switch_if_due()
        if self._is_listening:
            # Asking for no history spares the surplus of a time cursor, when there is nothing to make up.
            self._needs_history |= present() - timeline.now > span(self._settings.patience)
            accounts = None if self.sees_everyone else self._accounts
            stream.open_if_due(accounts, timeline.now, replays=self._needs_history)

    def _report(self, progress: Reach) -> None:
        """Move the timeline on as far as the stream can be vouched for, but not past a change of set."""
        assert self._accounts is not None
        timeline = self._timeline
        if progress.begins > timeline.now:
            if self._needs_history:
                timeline.interrupt("the cursor had expired: Jetstream no longer held this time")
            timeline.advance(progress.begins)
        reached = (choice.time for choice in self._pending if choice.time <= progress.until)
        if (until := max(reached, default=progress.until)) <= timeline.now:
            return
        payloads = self._selection.payloads(self._stream.take_before(until))
        down = frozenset[str]().union(*(line.accounts for line in progress.down))
        lacking = f"{counted(len(down), 'account')} unheard, as {progress.down[0].failure}" if down else None
        timeline.watch(self._accounts - down, lacking, *self._unheard, self._selection.trouble)
        for payload in payloads:
            timeline.add(payload)
        timeline.advance(until)
        self._needs_history, self._has_given_up = True, False

    def _give_up_if_overdue(self) -> None:
        """Stop holding windows open once the hosts have put the timeline `catch_up` behind.

        Time in which this process was asleep or not running does not count: a host may still replay all of it.
        """
        timeline, stream, now = self._timeline, self._stream, present()
        if now - self._stepped_at > span(self._settings.patience):
            self._excused += now - self._stepped_at
        self._stepped_at, self._excused = now, min(self._excused, now - timeline.now)
        if not self._is_listening:
            self._has_given_up = False
            return
        overdue = now - timeline.now - self._excused > span(self._settings.catch_up)
        if overdue and stream.is_open:
            stream.fail(stream.failure or f"Jetstream was read more than {self._settings.catch_up:g}s behind")
        if (overdue or self._has_given_up) and stream.failure and not stream.is_open:
            timeline.interrupt(stream.failure)
            timeline.advance(now)
            self._has_given_up = True

    def _switch_if_due(self) -> None:
        """Put the newest set that the timeline has reached in force."""
        now = self._timeline.now
        due = [choice for choice in self._pending if choice.time <= now]
        if not due:
            if self._is_outdated():
                self._pending.append(_Choice(present(), self._chosen))
            return
        if not self._settings.follow_hidden and self._profiles.is_fetching(due[-1].accounts):
            return  # nothing is lost by waiting, as the cursor will bring it
        if not self._is_listening:
            self._needs_history = due[-1].time <= self._opened_at
        self._pending = [choice for choice in self._pending if choice.time > now]
        self._chosen = due[-1].accounts
        before, (self._accounts, self._unheard) = self._accounts, self._admitted(self._chosen)
        self._selection.follow(self._accounts, now)
        if self._history:
            self._history.follow(self._accounts, now)
        if not self.sees_everyone and self._accounts != before:
            self._stream.close()

    def _is_outdated(self) -> bool:
        """Whether profiles that came since the set took effect change who may be followed."""
        if self._settings.follow_hidden or self._accounts is None or self._pending:
            return False
        return not self._profiles.is_fetching(self._chosen) and self._admitted(self._chosen)[0] != self._accounts

    def _admitted(self, chosen: frozenset[str]) -> tuple[frozenset[str], list[str]]:
        """The accounts of a set that may be asked for, and what to say of those that should have been."""
        accounts, causes = frozenset(filter(is_did, chosen)), []
        if invalid := len(chosen) - len(accounts):
            causes.append(f"{counted(invalid, 'account')} unheard, for want of a valid DID")
        if not self._settings.follow_hidden:
            if unknown := self._profiles.unknown(accounts):
                causes.append(f"{counted(len(unknown), 'account')} unheard until a profile shows they are not hidden")
            accounts -= unknown | self._profiles.hidden(accounts)
        return accounts, causes

    def _pass_on_profiles(self) -> None:
        """Report the profiles that have come, and tell the policy to stop choosing accounts that are not followed."""
        fetched = drained(self._profiles.fetched)
        for profile in fetched:
            self._timeline.add(Payload(self._timeline.now, as_record(profile)))
        hidden = sorted(self._profiles.hidden(frozenset(profile.account for profile in fetched)))
        if hidden and not self._settings.follow_hidden and self._context.holds_lease():
            give_order(self._context.run, "exclude", hidden, self._timeline.now // span(self._context.window_seconds))

    def _try(self, host: str) -> str | None:
        """What is wrong with a host, judged by its pulse alone."""
        try:
            is_behind = present() - time_at(self._settings, host) > span(3 * self._settings.patience)
        except TransientError as failure:
            return str(failure)
        return f"{host} is far behind this machine's clock" if is_behind else None
