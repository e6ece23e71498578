"""The Bluesky source. Its clock is Jetstream's, and waits at the last moment that every connection vouches for."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from pipeline.config.wording import counted
from pipeline.connectors.bluesky import protocol
from pipeline.connectors.bluesky.appview import AppView
from pipeline.connectors.bluesky.selection import Selection
from pipeline.connectors.bluesky.session import Session
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.bluesky.stream import Progress, Stream
from pipeline.connectors.heard import HeardAccounts
from pipeline.connectors.source import Event, Source, SourceContext
from pipeline.connectors.timeline import Timeline, present, span
from pipeline.store import files
from policy_state.errors import EarshotError

_MANY_CONNECTIONS = 10


class _Choice(NamedTuple):
    time: int
    accounts: frozenset[str]


class _LastChoice(msgspec.Struct):
    """After a restart, the same set may be replayed from when it was chosen."""

    checksum: str
    time: int
    format_version: Literal[1] = 1


class Bluesky(Source):
    def __init__(self, settings: BlueskySettings, context: SourceContext) -> None:
        self._settings, self._context = settings, context
        self.sees_everyone = settings.mode == "unfiltered"
        self._timeline = Timeline(context.resume_at)
        self._stream, self._appview = Stream(settings), AppView(settings)
        self._heard_accounts: HeardAccounts | None = None
        self._selection: Selection | None = None  # both are made when the first set arrives
        self._pending: list[_Choice] = []
        self._requested: frozenset[str] = frozenset()
        self._accounts: frozenset[str] | None = None  # the valid ids of the set in force
        self._invalid: str | None = None
        self._began = present()
        self._next_step: float | None = None

    def poll(self, timeout: float) -> Sequence[Event]:
        if self._next_step is None:  # stand still once, in case a stored follow set is about to arrive
            self._next_step = time.monotonic()
            return self._timeline.take()
        time.sleep(max(0, min(timeout, self._next_step - time.monotonic())))
        if time.monotonic() >= self._next_step:
            self._next_step = time.monotonic() + self._settings.beat
            self._step()
        return self._timeline.take()

    def follow(self, accounts: frozenset[str]) -> None:
        if self._selection and accounts == self._requested:
            return
        path = files.join(self._context.run, "connector", "bluesky.json")
        choice = _LastChoice(sha256("\n".join(sorted(accounts)).encode()).hexdigest(), present())
        if self._selection is None:
            self._began = present()
            self._heard_accounts = HeardAccounts(self._context) if self.sees_everyone else None
            self._selection = Selection(self._appview, self._heard_accounts)
            with suppress(msgspec.DecodeError):  # without it, the outage is a gap
                last = msgspec.json.decode(files.read(path), type=_LastChoice) if files.exists(path) else choice
                if last.checksum == choice.checksum:
                    choice.time = min(choice.time, max(last.time, choice.time - span(self._settings.catch_up)))
        files.write(path, msgspec.json.encode(choice))
        self._requested = accounts
        self._pending.append(_Choice(choice.time, accounts))

    def resolve(self, names: Sequence[str]) -> list[str]:
        return self._appview.resolve(names)

    def check(self) -> list[str]:
        hosts = self._settings.servers
        warnings = [failure for host in hosts if (failure := self._try(host))]
        if len(warnings) == len(hosts):
            raise EarshotError(f"No Jetstream host works: {'; '.join(warnings)}. Check `hosts` and `protocol`.")
        try:
            self._appview.look_up(["bsky.app"])
        except EarshotError as error:
            warnings.append(f"{error} Until then, reposts will lack their text")
        if not self.sees_everyone:
            typical = frozenset(f"did:plc:{number:024}" for number in range(self._context.k))
            if (needed := len(protocol.filtered(self._settings, hosts[0], present(), typical))) > _MANY_CONNECTIONS:
                warnings.append(f'This k takes {needed} connections, which a host may refuse. Try mode = "unfiltered"')
        return [f"{warning}." for warning in warnings]

    def close(self) -> None:
        self._stream.close()
        self._appview.close()
        if self._heard_accounts:
            self._heard_accounts.save()

    @property
    def _is_listening(self) -> bool:
        return self._accounts is not None and (self.sees_everyone or bool(self._accounts))

    def _step(self) -> None:
        timeline, stream = self._timeline, self._stream
        if self._is_listening:
            progress = stream.progress(timeline.now)
            self._report(progress)
            stream.mend(progress)
            self._give_up_if_overdue()
        else:
            if self._accounts is not None:
                timeline.watch(frozenset(), self._invalid)
            timeline.advance(self._stopping_at_a_choice(present()))
        if due := [choice for choice in self._pending if choice.time <= timeline.now]:
            self._pending = [choice for choice in self._pending if choice.time > timeline.now]
            self._switch(due[-1].accounts)
        if self._is_listening:
            stream.open_if_due(None if self.sees_everyone else self._accounts, timeline.now)
        if self._heard_accounts:
            self._heard_accounts.save_if_due(timeline.now)

    def _report(self, progress: Progress) -> None:
        assert self._selection is not None
        assert self._accounts is not None
        timeline = self._timeline
        if progress.begins > timeline.now:
            timeline.interrupt("the cursor had expired: Jetstream no longer held this time")
            timeline.advance(progress.begins)
        if (until := self._stopping_at_a_choice(progress.until)) <= timeline.now:
            return
        payloads = self._selection.payloads(self._stream.take_before(until), self._requested)
        unheard = frozenset[str]().union(*(line.accounts for line in progress.down))
        lacking = f"{counted(len(unheard), 'account')} unheard, as {progress.down[0].failure}" if unheard else None
        timeline.watch(self._accounts - unheard, lacking, self._invalid, self._appview.trouble)
        for payload in payloads:
            timeline.add(payload)
        timeline.advance(until)

    def _give_up_if_overdue(self) -> None:
        timeline, stream = self._timeline, self._stream
        overdue = present() - max(timeline.now, self._began) > span(self._settings.catch_up)
        if overdue and stream.is_open:
            stream.fail(stream.failure or f"Jetstream was read more than {self._settings.catch_up:g}s behind")
        if (overdue or timeline.interrupted) and stream.failure and not stream.is_open:
            timeline.interrupt(stream.failure)
            timeline.advance(present())

    def _stopping_at_a_choice(self, until: int) -> int:
        return max((choice.time for choice in self._pending if choice.time <= until), default=until)

    def _switch(self, accounts: frozenset[str]) -> None:
        assert self._selection is not None
        self._accounts = frozenset(filter(protocol.is_did, accounts))
        invalid = len(accounts) - len(self._accounts)
        self._invalid = f"{counted(invalid, 'account')} unheard, for want of a valid DID" if invalid else None
        self._selection.follow(self._accounts, self._timeline.now)
        if not self.sees_everyone:
            self._stream.close()

    def _try(self, host: str) -> str | None:
        """What is wrong with a host, judged by its pulse alone."""
        with closing(Session(self._settings, host, frozenset(), present())) as session:
            deadline = time.monotonic() + 3 * self._settings.patience
            while session.pulse.reached == session.start and not session.pulse.failure:
                if time.monotonic() > deadline:
                    return f"{host} is far behind this machine's clock"
                time.sleep(self._settings.beat)
            return session.pulse.failure


def open_source(settings: BlueskySettings, context: SourceContext) -> Source:
    return Bluesky(settings, context)
