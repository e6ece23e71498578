"""The two threads behind the X source: one keeps the rules in step with the follow set, one reads the stream."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import httpx
import msgspec

from pipeline.config.wording import counted
from pipeline.connectors.remote import TransientError, present
from pipeline.connectors.source import SourceContext
from pipeline.connectors.x.api import USER_FIELDS, Api, Problem, Waits, is_id
from pipeline.connectors.x.budget import Budget
from pipeline.connectors.x.rules import StreamRules
from pipeline.connectors.x.settings import XSettings
from transforms.parse.json_text import decoded
from transforms.parse.problems import MAX_RECORD_BYTES, Unusable

_log = logging.getLogger(__name__)

# No user objects are asked for unless the study buys them, as X prices users too.
_FIELDS = {
    "tweet.fields": "created_at,author_id,lang,entities,conversation_id,in_reply_to_user_id,referenced_tweets,"
    "note_tweet,edit_history_tweet_ids",
    "expansions": "referenced_tweets.id",
}
_WITH_AUTHORS = _FIELDS | {"expansions": "referenced_tweets.id,author_id", "user.fields": USER_FIELDS}
_RECHECK_SECONDS = 300  # someone else may delete our rules, and a refusal may not last


class Coverage(NamedTuple):
    """From `time` on, X has confirmed rules for these accounts."""

    time: int
    accounts: frozenset[str]
    trouble: str | None = None


class Heard(NamedTuple):
    """The stream was alive at `time`."""

    time: int
    line: bytes = b""


class Down(NamedTuple):
    """It was noticed at `time` that the stream is closed."""

    time: int
    cause: str


class _Worker(threading.Thread):
    """Takes turns until it is stopped. An error that waiting cannot mend ends it, and is kept for the source."""

    def __init__(self, api: Api, settings: XSettings) -> None:
        super().__init__(daemon=True)
        self._api, self._settings = api, settings
        self._waits = Waits(settings.scale)
        self.stopping = threading.Event()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            while not self.stopping.is_set():
                self._turn()
        except Exception as error:
            self.error = error

    def _turn(self) -> None:
        raise NotImplementedError

    def _wait_after(self, failure: TransientError) -> None:
        pause = self._waits.after(failure)
        _log.warning("%s. Trying again in %.1fs.", failure, pause)
        self.stopping.wait(pause)


class RuleKeeper(_Worker):
    """Keeps X's rules in step with `wanted`, and lists in `changes` whom they cover."""

    def __init__(self, api: Api, settings: XSettings, context: SourceContext, wanted: frozenset[str]) -> None:
        super().__init__(api, settings)
        self.rules = StreamRules(api, settings, context, self._note)
        self.wanted = wanted
        self.changes: deque[Coverage] = deque()
        self.covered: frozenset[str] = frozenset()
        self._applied: frozenset[str] | None = None
        self._trouble: str | None = None
        self._recheck_at = 0.0

    def _turn(self) -> None:
        wanted, is_due = self.wanted, time.monotonic() >= self._recheck_at
        if wanted == self._applied and not is_due:
            self.stopping.wait(self._settings.scale / 2)
            return
        if is_due:
            self.rules.forget_refusals()
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS * self._settings.scale
        try:
            obstacle = self.rules.apply(frozenset(filter(is_id, wanted)))
        except TransientError as failure:
            self._applied = None
            self._conclude(wanted, str(failure))
            self._wait_after(failure)
        else:
            self._applied = wanted
            self._waits.reset()
            self._conclude(wanted, obstacle or "X knows accounts by their numeric ids")

    def _conclude(self, wanted: frozenset[str], cause: str) -> None:
        unheard = len(wanted - self.covered)
        self._trouble = f"{counted(unheard, 'account')} unheard, as {cause}" if unheard else None
        self._note(self.covered)

    def _note(self, covered: frozenset[str]) -> None:
        self.covered = covered
        self.changes.append(Coverage(present(), covered, self._trouble))


class _Includes(msgspec.Struct):
    tweets: list[msgspec.Raw] = []
    posts: list[msgspec.Raw] = []


class _Line(msgspec.Struct):
    data: msgspec.Raw = msgspec.Raw()
    includes: _Includes | None = None
    errors: list[Problem] = []


_decode_line = msgspec.json.Decoder(_Line).decode


class StreamReader(_Worker):
    """Reads the stream into `news`. It connects only while there are rules of ours and budget left."""

    def __init__(self, api: Api, settings: XSettings, keeper: RuleKeeper, budget: Budget) -> None:
        super().__init__(api, settings)
        self._keeper, self._budget = keeper, budget
        self._socket: socket.socket | None = None
        self._resting: str | None = None
        self.news: deque[Heard | Down] = deque()

    def hang_up(self) -> None:
        self.stopping.set()
        with suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _reason_to_rest(self) -> str | None:
        if not self._budget.left:
            return f"the daily budget of {counted(self._budget.limit, 'post')} is spent"
        return None if self._keeper.covered else "the stream was not yet open"

    def _turn(self) -> None:
        if reason := self._reason_to_rest():
            if reason != self._resting:
                self.news.append(Down(present(), reason))
            self._resting = reason
            self.stopping.wait(self._settings.scale / 2)
            return
        self._resting = None
        try:
            fields = _WITH_AUTHORS if self._settings.buy_profiles else _FIELDS
            with self._api.open("GET", "/2/tweets/search/stream", params=fields) as response:
                self._socket = response.extensions["network_stream"].get_extra_info("socket")
                self._read(response)
        except TransientError as failure:
            if not self.stopping.is_set():
                self.news.append(Down(present(), str(failure)))
                self._wait_after(failure)

    def _read(self, response: httpx.Response) -> None:
        self.news.append(Heard(present()))
        for line in _lines(response):
            content = _Line(msgspec.Raw(b"{}") if line else msgspec.Raw())  # what cannot be read counts as a post
            with suppress(Unusable):
                content = decoded(_decode_line, line) if line else content
            if content.data:
                included = content.includes or _Includes()
                self._budget.spend(1 + len(included.tweets) + len(included.posts))
            elif closing := next((problem for problem in content.errors if problem.disconnect_type), None):
                raise TransientError(f"X closed the stream ({closing.name})", "network")
            self._waits.reset()
            self.news.append(Heard(present(), line))
            if self._reason_to_rest():
                return
        raise TransientError("X ended the stream", "network")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split the stream into lines. httpx would also split at the Unicode separators that a post may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.strip() for line in lines)
        if len(rest) > MAX_RECORD_BYTES:
            raise TransientError("X sent a line with no end", "http")
