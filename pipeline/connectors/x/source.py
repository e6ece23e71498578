"""The X source. Its clock is this machine's, and while the stream is open it waits at the last line heard.

X replays nothing, so every moment without a stream is a gap.
"""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Literal

import httpx
import msgspec

from pipeline.connectors.remote import (
    RETRIES,
    UNREADABLE,
    StateFile,
    Timeline,
    TransientError,
    Worker,
    drained,
    iso_time,
    packed,
    present,
    span,
)
from pipeline.connectors.searching import in_quotes, newest_first
from pipeline.connectors.source import (
    Event,
    Interrupted,
    Payload,
    Query,
    Source,
    SourceContext,
    Watching,
    accounts_of,
    budget_spent,
)
from pipeline.connectors.x import USER_FIELDS, Paging, Problem, Waits, XApi, XSettings
from pipeline.connectors.x.rules import RuleKeeper, StreamRules, pack
from pipeline.wording import counted
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.parse.json_text import decoded
from transforms.parse.problems import MAX_RECORD_BYTES, Unusable
from transforms.parse.records import parse_record
from transforms.posts import MICROSECONDS, Post

_log = logging.getLogger(__name__)
_NOT_OPEN = "the stream was not yet open"
_DOLLARS_A_POST = 0.005
_SEARCH_LAG = 30  # seconds; X refuses a search that ends in the last ten
_QUERY_LENGTH, _SMALLEST_PAGE, _LARGEST_PAGE = 512, 10, 100
_SHORTEST_WINDOW = 60  # keep-alives come 20 s apart, and 100 changes of rules are allowed in 15 minutes


def _today() -> int:
    return present() // span(DAY)


class _Spent(msgspec.Struct):
    day: int  # since the epoch
    posts: int
    format_version: Literal[1] = 1


class Budget:
    """Counts what X may bill against the day's `limit`.

    X bills a post once a UTC day, however often it comes. The stored count runs a little ahead, and the ids are not
    stored, so a crash or a restart can only overstate what was spent.
    """

    def __init__(self, run: str, limit: int, holds_lease: Callable[[], bool] = lambda: True) -> None:
        self._file, self.limit = StateFile(run, "x-budget.json", _Spent, holds_lease), limit
        self._stored = 0
        self._billed: set[str] = set()  # the ids of today's posts
        self._turn = threading.Lock()  # the stream and a search spend at once

    @cached_property
    def _spent(self) -> _Spent:
        return self._file.read("Delete it to count today's posts from zero.") or _Spent(0, 0)

    @property
    def left(self) -> int:
        return max(0, self.limit - self._spent_today().posts)

    def spend(self, ids: Sequence[str | None]) -> None:
        """Count the posts of one line. One whose id could not be read always counts."""
        with self._turn:
            spent, new = self._spent_today(), set(filter(None, ids)) - self._billed
            self._billed |= new
            spent.posts += len(new) + ids.count(None)
            ahead = spent.posts + min(100, self.limit // 100)
            if spent.posts > self._stored and self._file.write(_Spent(spent.day, ahead)):
                self._stored = ahead

    def settle(self) -> None:
        """Store the exact count, on a clean stop."""
        if self._stored > self._spent.posts:
            self._file.write(self._spent)

    def _spent_today(self) -> _Spent:
        if (day := _today()) > self._spent.day:  # a clock that is set back earns no second budget
            self._spent, self._stored, self._billed = _Spent(day, 0), 0, set()
        return self._spent


# No user objects are asked for unless the study buys them, as X prices users too.
_FIELDS = {
    "tweet.fields": "created_at,author_id,lang,entities,conversation_id,in_reply_to_user_id,referenced_tweets,"
    "note_tweet,edit_history_tweet_ids",
    "expansions": "referenced_tweets.id",
}
_WITH_AUTHORS = _FIELDS | {"expansions": "referenced_tweets.id,author_id", "user.fields": USER_FIELDS}


class _Billed(msgspec.Struct):
    id: str | None = None


class _Included(msgspec.Struct, frozen=True):
    tweets: Sequence[_Billed] = ()
    posts: Sequence[_Billed] = ()

    def ids(self, asked: Sequence[_Billed]) -> list[str | None]:
        """Of all that X bills: the posts that were asked for, and these that came with them."""
        return [post.id for post in (*asked, *self.tweets, *self.posts)]


class _Line(msgspec.Struct):
    data: _Billed | None = None
    includes: _Included | None = None
    errors: list[Problem] = []


_decode_line = msgspec.json.Decoder(_Line).decode


class StreamReader(Worker):
    """Reads the stream into `news`: each line, a keep-alive's too, and each moment at which it was found closed.

    It connects only while there are rules of ours and budget left.
    """

    def __init__(self, api: XApi, settings: XSettings, keeper: RuleKeeper, budget: Budget) -> None:
        super().__init__(Waits(settings.scale))
        self._api, self._settings, self._keeper, self._budget = api, settings, keeper, budget
        self._socket: socket.socket | None = None
        self.news: deque[Payload | Interrupted] = deque()

    def hang_up(self) -> None:
        self.stopping.set()
        with suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def turn(self) -> float:
        if rest := self._rest():
            self.news.append(rest)
            return self._settings.scale / 2
        fields = _WITH_AUTHORS if self._settings.buy_profiles else _FIELDS
        with self._api.open("GET", "/2/tweets/search/stream", params=fields) as response:
            self._socket = response.extensions["network_stream"].get_extra_info("socket")
            self.news.append(Payload(present(), b""))
            for line in _lines(response):
                self._read(line)
                if self._rest():
                    return 0
        raise TransientError("X ended the stream", "network")

    def failed(self, failure: TransientError) -> None:
        self.news.append(Interrupted(present(), str(failure)))

    def _rest(self) -> Interrupted | None:
        """Why the stream is to be closed, if it is."""
        if not self._budget.left:
            return Interrupted(present(), budget_spent(self._budget.limit), paused=True)
        return None if self._keeper.covered else Interrupted(present(), _NOT_OPEN)

    def _read(self, line: bytes) -> None:
        content = _Line(_Billed() if line else None)  # what cannot be read counts as a post
        with suppress(Unusable):
            content = decoded(_decode_line, line) if line else content
        if content.data:
            self._budget.spend((content.includes or _Included()).ids([content.data]))
        elif ending := next((problem for problem in content.errors if problem.disconnect_type), None):
            raise TransientError(f"X closed the stream ({ending.name})", "network")
        self.pacing.reset()
        self.news.append(Payload(present(), line))


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split the stream into lines. httpx would also split at the Unicode separators that a post may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.strip() for line in lines)
        if len(rest) > MAX_RECORD_BYTES:
            raise TransientError("X sent a line with no end", "http")


class _Results(msgspec.Struct):
    meta: Paging
    data: list[_Billed] = []
    includes: _Included = _Included()


def _search(api: XApi, budget: Budget, query: Query) -> Iterator[Post]:
    """Search the last seven days. It buys no more than the query's limit, reposted originals included."""
    allowance = min(query.limit, budget.left // 2)
    keywords = [f"({in_quotes(terms)})" for terms in query.keywords]
    groups = packed(keywords, lambda keyword: len(keyword + " OR "), _QUERY_LENGTH + len(" OR "))
    period = {"start_time": iso_time(query.start), "end_time": iso_time(query.end), "sort_order": "recency"}

    def results(words: str) -> Iterator[Post]:
        nonlocal allowance
        more: dict[str, str] | None = {}
        while more is not None:
            # Each post may bring the one that it refers to, and X has no page of under ten.
            if (affordable := min(allowance, budget.left) // 2) < _SMALLEST_PAGE:
                raise EarshotError("its share of the day's budget is spent")
            size = max(_SMALLEST_PAGE, min(_LARGEST_PAGE, affordable // len(groups)))
            params = _FIELDS | period | more | {"query": words, "max_results": size}
            raw = bytes(api.ask("GET", "/2/tweets/search/recent", msgspec.Raw, params=params))
            try:
                page = msgspec.json.decode(raw, type=_Results)
                budget.spend(billed := page.includes.ids(page.data))
                allowance -= len(billed)
                items = parse_record(raw) if page.data else []
            except (Unusable, *UNREADABLE):
                raise EarshotError("X's answer to a search cannot be read") from None
            yield from (item for item in items if isinstance(item, Post))
            more = {"next_token": page.meta.next_token} if page.meta.next_token else None

    return newest_first([results(" OR ".join(group)) for group in groups])


class X(Source):
    """Follows accounts through rules on X's filtered stream, within a daily budget of posts."""

    can_search = True
    search_reach = 7 * DAY - 3600  # X refuses a start of over seven days ago, even on a search's last page

    def __init__(self, settings: XSettings, context: SourceContext) -> None:
        if context.hears == "own":  # what the study would drop is not bought
            settings = msgspec.structs.replace(settings, received=False)
        self._settings, self._context = settings, context
        self.hears = "all" if settings.received else "own"
        self._api, self._timeline = XApi(settings, context.folder), Timeline(context.resume_at)
        self._budget = Budget(context.run, _limit_in(context), context.holds_lease)
        self._keeper = RuleKeeper(self._api, settings, context)
        self._reader = StreamReader(self._api, settings, self._keeper, self._budget)
        self._has_begun = False
        self._coverage: Watching | None = None
        self._down: Interrupted | None = Interrupted(0, _NOT_OPEN)

    def poll(self, timeout: float) -> Sequence[Event]:
        self._api.client  # noqa: B018 (a missing token is reported at the start, not with the first follow set)
        time.sleep(timeout)
        moment, error, news = present(), self._keeper.error or self._reader.error, drained(self._reader.news)
        if error and not any(isinstance(each, Payload) for each in news):  # what was paid for is passed on first
            raise error
        for each in news:
            self._take(each)
        if self._down:
            self._advance(moment)
        return self._timeline.take()

    def follow(self, accounts: frozenset[str]) -> None:
        self._keeper.wanted = accounts
        if not self._has_begun:
            self._has_begun = True
            self._keeper.start()
            self._reader.start()

    def amend(self, context: SourceContext) -> None:
        self._budget.limit = _limit_in(context)

    def search(self, query: Query) -> Iterator[Post]:
        time.sleep(max(0, (query.end - present()) / MICROSECONDS + _SEARCH_LAG * self._settings.scale))
        with closing(XApi(self._settings, self._context.folder, RETRIES)) as api:
            yield from _search(api, self._budget, query)

    def resolve(self, names: Sequence[str]) -> list[str]:
        try:
            accounts, self.resolved = self._api.resolve(names)
        except TransientError as failure:
            raise EarshotError(f"Cannot look up handles: {failure}. Try again later, or give numeric ids.") from None
        return accounts

    def clock(self) -> int | None:
        """Any answer has a date, so this needs no token and costs nothing."""
        try:
            date = httpx.head(self._settings.api, timeout=self._settings.patience).headers["Date"]
            return span(parsedate_to_datetime(date).timestamp())
        except (httpx.HTTPError, KeyError, ValueError):  # the stream will tell what is wrong
            return None

    def check(self) -> list[str]:
        """Try the token by listing the rules, which is free."""
        settings, context, rules = self._settings, self._context, self._keeper.rules
        rules.read()
        cost = self._budget.limit * _DOLLARS_A_POST
        warnings = [
            f"The budget allows about ${cost:,.2f} a day, at ${_DOLLARS_A_POST} a post.",
            "X's terms bar tracking users without its written approval. Check that your agreement allows this study.",
        ]
        if rules.foreign:
            others = counted(rules.foreign, "other rule")
            warnings.append(f"The app has {others}. What they match is paid for from the budget, and not kept.")
        needed = len(pack((f"{number:019}" for number in range(context.k)), settings))
        if needed > (room := settings.max_rules - rules.foreign):
            warnings.append(f"This k may take {needed:,} rules, and there is room for {max(room, 0):,}. Lower k.")
        if context.window_seconds < _SHORTEST_WINDOW:
            warnings.append(f"X cannot change rules fast enough for windows under {_SHORTEST_WINDOW}s.")
        if not self._budget.left:
            warnings.append("Today's budget is spent. The stream will open at midnight UTC.")
        return warnings

    def close(self) -> None:
        if self._has_begun:
            self._has_begun = False
            self._keeper.stopping.set()
            self._reader.hang_up()
            for worker in (self._reader, self._keeper):
                worker.join(self._settings.patience / 3)
            self._remove_rules()
            self._budget.settle()
        self._api.close()

    def _remove_rules(self) -> None:
        """Delete the study's rules, which would outlive the process and cost whoever next opened the stream."""
        study = self._context.study
        try:  # not through the keeper, which may still be waiting for an answer
            obstacle = StreamRules(self._api, self._settings, self._context, lambda covered: None).apply(frozenset())
        except EarshotError as error:
            obstacle = str(error)
        if obstacle:
            _log.warning("Rules tagged earshot/%s may remain at X until the next start: %s", study, obstacle)

    def _take(self, news: Payload | Interrupted) -> None:
        if isinstance(news, Interrupted):
            self._show(news)  # from the last line heard, or the last failure
            self._advance(news.time)
            return
        # X would have been given up for dead by now, unless this machine was asleep.
        if not self._down and news.time - self._timeline.now > span(2 * self._settings.patience):
            self._show(Interrupted(news.time, "the connector stood still"))
        self._advance(news.time)
        self._show(None)
        if news.raw:  # rules also match what a post quotes, and the stream carries the app's other rules
            accounts = accounts_of(post) if (post := news.first_post()) else ()
            self._timeline.add(Payload(self._timeline.now, news.raw, accounts))

    def _advance(self, moment: int) -> None:
        while (changes := self._keeper.changes) and changes[0].time <= moment:
            self._coverage = changes.popleft()
            self._timeline.advance(self._coverage.time)
            self._show(self._down)
        self._timeline.advance(moment)

    def _show(self, down: Interrupted | None) -> None:
        """Say who is heard from now on: those whom the rules cover, unless the stream is down."""
        self._down = down
        if self._coverage and down and self._coverage.accounts:
            self._timeline.interrupt(down.cause, down.paused)
        elif self._coverage:
            self._timeline.watch(self._coverage.accounts, self._coverage.trouble)


def _limit_in(context: SourceContext) -> int:
    if (limit := context.daily_posts) is None:
        raise EarshotError("X charges for each post, so a study on X needs a budget, as in daily_posts = 1000.")
    return limit
