"""The X source. Its clock is this machine's, and while the stream is open it waits at the last line heard.

X replays nothing, so every moment without a stream is a gap.
"""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Literal, NamedTuple

import httpx
import msgspec

from pipeline.connectors.remote import RETRIES, Timeline, TransientError, iso_time, present, retrying, span
from pipeline.connectors.searching import in_quotes, newest_first
from pipeline.connectors.source import Event, Payload, Query, Source, SourceContext, accounts_of
from pipeline.connectors.x import XSettings
from pipeline.connectors.x.api import USER_FIELDS, Api, Problem, Waits, is_id
from pipeline.connectors.x.rules import StreamRules, pack
from pipeline.store import files
from pipeline.wording import counted
from policy_state.errors import EarshotError
from transforms.parse.json_text import decoded
from transforms.parse.problems import MAX_RECORD_BYTES, Unusable
from transforms.parse.records import parse_record
from transforms.posts import MICROSECONDS, Post
from transforms.windows.wire import BUDGET_SPENT

_DAY = span(86400)
_log = logging.getLogger(__name__)
_RECHECK_SECONDS = 300  # someone else may delete our rules, and a refusal may not last
_DOLLARS_A_POST = 0.005
_SEARCH_LAG = 30  # seconds; X refuses a search that ends in the last ten
_QUERY_LENGTH, _SMALLEST_PAGE, _LARGEST_PAGE = 512, 10, 100
_SHORTEST_WINDOW = 60  # keep-alives come 20 s apart, and 100 changes of rules are allowed in 15 minutes


def _today() -> int:
    return present() // _DAY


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
        self._holds_lease = holds_lease
        self._path, self.limit = files.join(run, "connector", "x-budget.json"), limit
        try:
            stored = files.exists(self._path)
            self._spent = msgspec.json.decode(files.read(self._path), type=_Spent) if stored else _Spent(0, 0)
        except (msgspec.DecodeError, UnicodeError):
            raise EarshotError(f"{self._path} is damaged. Delete it to count today's posts from zero.") from None
        self._stored = self._spent.posts
        self._billed: set[str] = set()  # the ids of today's posts
        self._turn = threading.Lock()  # the stream and a search spend at once

    @property
    def left(self) -> int:
        return max(0, self.limit - self._spent_today().posts)

    def spend(self, ids: Sequence[str | None]) -> None:
        """Count the posts of one line. One whose id could not be read always counts."""
        with self._turn:
            spent, new = self._spent_today(), set(filter(None, ids)) - self._billed
            self._billed |= new
            spent.posts += len(new) + ids.count(None)
            if spent.posts > self._stored:
                self._store(spent.posts + min(100, self.limit // 100))

    def settle(self) -> None:
        """Store the exact count, on a clean stop."""
        if self._stored != self._spent.posts:
            self._store(self._spent.posts)

    def _spent_today(self) -> _Spent:
        if (day := _today()) > self._spent.day:  # a clock that is set back earns no second budget
            self._spent, self._stored, self._billed = _Spent(day, 0), 0, set()
        return self._spent

    def _store(self, posts: int) -> None:
        if self._holds_lease():  # or the file may be a successor's
            files.write(self._path, msgspec.json.encode(_Spent(self._spent.day, posts)))
            self._stored = posts


# No user objects are asked for unless the study buys them, as X prices users too.
_FIELDS = {
    "tweet.fields": "created_at,author_id,lang,entities,conversation_id,in_reply_to_user_id,referenced_tweets,"
    "note_tweet,edit_history_tweet_ids",
    "expansions": "referenced_tweets.id",
}
_WITH_AUTHORS = _FIELDS | {"expansions": "referenced_tweets.id,author_id", "user.fields": USER_FIELDS}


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


class _Billed(msgspec.Struct):
    id: str | None = None


class _Included(msgspec.Struct):
    tweets: list[_Billed] = []
    posts: list[_Billed] = []


class _Line(msgspec.Struct):
    data: _Billed | None = None
    includes: _Included | None = None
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
            return f"{BUDGET_SPENT} of {counted(self._budget.limit, 'post')} is spent"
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
            content = _Line(_Billed() if line else None)  # what cannot be read counts as a post
            with suppress(Unusable):
                content = decoded(_decode_line, line) if line else content
            if content.data:
                included = content.includes or _Included()
                self._budget.spend([post.id for post in (content.data, *included.tweets, *included.posts)])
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


class _Meta(msgspec.Struct):
    next_token: str | None = None


class _Results(msgspec.Struct):
    meta: _Meta
    data: list[_Billed] = []
    includes: _Included = msgspec.field(default_factory=_Included)


class _RecentSearch:
    """One search of the last seven days. It buys no more than the query's limit, reposted originals included."""

    def __init__(self, api: Api, settings: XSettings, budget: Budget, query: Query) -> None:
        self._api, self._settings, self._budget, self._query = api, settings, budget, query
        self._allowance = min(query.limit, budget.left // 2)

    def posts(self) -> Iterator[Post]:
        time.sleep(max(0, (self._query.end - present()) / MICROSECONDS + _SEARCH_LAG * self._settings.scale))
        queries: list[str] = []
        for keyword in (f"({in_quotes(terms)})" for terms in self._query.keywords):
            if queries and len(joined := f"{queries[-1]} OR {keyword}") <= _QUERY_LENGTH:
                queries[-1] = joined
            else:
                queries.append(keyword)
        return newest_first([self._results(words, len(queries)) for words in queries])

    def _results(self, words: str, sharing: int) -> Iterator[Post]:
        period = {"start_time": iso_time(self._query.start), "end_time": iso_time(self._query.end)}
        more: dict[str, str] | None = {}
        while more is not None:
            # Each post may bring the one that it refers to, and X has no page of under ten.
            if (affordable := min(self._allowance, self._budget.left) // 2) < _SMALLEST_PAGE:
                raise EarshotError("its share of the day's budget is spent")
            size = max(_SMALLEST_PAGE, min(_LARGEST_PAGE, affordable // sharing))
            params = _FIELDS | period | more | {"query": words, "sort_order": "recency", "max_results": size}
            ask = partial(self._api.ask, "GET", "/2/tweets/search/recent", msgspec.Raw, params=params)
            raw = bytes(retrying(ask, Waits(self._settings.scale).after, RETRIES))
            try:
                page = msgspec.json.decode(raw, type=_Results)
                billed = [post.id for post in (*page.data, *page.includes.tweets, *page.includes.posts)]
                self._budget.spend(billed)
                self._allowance -= len(billed)
                items = parse_record(raw) if page.data else []
            except (msgspec.DecodeError, Unusable):
                raise EarshotError("X's answer to a search cannot be read") from None
            yield from (item for item in items if isinstance(item, Post))
            more = {"next_token": page.meta.next_token} if page.meta.next_token else None


class X(Source):
    """Follows accounts through rules on X's filtered stream, within a daily budget of posts."""

    can_search = True
    search_reach = 7 * 86400 - 3600  # X refuses a start of over seven days ago, even on a search's last page

    def __init__(self, settings: XSettings, context: SourceContext) -> None:
        if context.hears == "own":  # what the study would drop is not bought
            settings = msgspec.structs.replace(settings, received=False)
        self._settings, self._context = settings, context
        self.hears = "all" if settings.received else "own"
        self._daily_posts = self._limit_in(context)
        self._api = Api(settings, context.folder)
        self._timeline = Timeline(context.resume_at)
        self._workers: tuple[RuleKeeper, StreamReader, Budget] | None = None
        self._coverage: Coverage | None = None
        self._down: str | None = "the stream was not yet open"

    def poll(self, timeout: float) -> Sequence[Event]:
        self._api.client  # noqa: B018 (a missing token is reported at the start, not with the first follow set)
        time.sleep(timeout)
        moment = present()
        if self._workers:
            keeper, reader, _ = self._workers
            if (error := keeper.error or reader.error) and not reader.news:
                raise error
            for _ in range(len(reader.news)):
                self._take(reader.news.popleft())
        if self._down:
            self._advance(moment)
        return self._timeline.take()

    def follow(self, accounts: frozenset[str]) -> None:
        if self._workers:
            self._workers[0].wanted = accounts
            return
        budget = Budget(self._context.run, self._daily_posts, self._context.holds_lease)
        keeper = RuleKeeper(self._api, self._settings, self._context, accounts)
        reader = StreamReader(self._api, self._settings, keeper, budget)
        self._workers = keeper, reader, budget
        keeper.start()
        reader.start()

    def amend(self, context: SourceContext) -> None:
        self._daily_posts = self._limit_in(context)
        if self._workers:
            self._workers[2].limit = self._daily_posts

    def search(self, query: Query) -> Iterator[Post]:
        if not self._workers:
            raise EarshotError("the stream is not open yet")
        return _RecentSearch(self._api, self._settings, self._workers[2], query).posts()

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
        settings, context = self._settings, self._context
        rules = StreamRules(self._api, settings, context, lambda covered: None)
        rules.read()
        cost = self._daily_posts * _DOLLARS_A_POST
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
        if not Budget(context.run, self._daily_posts).left:
            warnings.append("Today's budget is spent. The stream will open at midnight UTC.")
        return warnings

    def close(self) -> None:
        if self._workers:
            keeper, reader, budget = self._workers
            self._workers = None
            keeper.stopping.set()
            reader.hang_up()
            for worker in (reader, keeper):
                worker.join(self._settings.patience / 3)
            self._remove_rules()
            budget.settle()
        self._api.close()

    def _limit_in(self, context: SourceContext) -> int:
        if (limit := context.daily_posts) is None:
            raise EarshotError("X charges for each post, so a study on X needs a budget, as in daily_posts = 1000.")
        return limit

    def _remove_rules(self) -> None:
        """Delete the study's rules, which would outlive the process and cost whoever next opened the stream."""
        study = self._context.study
        try:
            obstacle = StreamRules(self._api, self._settings, self._context, lambda covered: None).apply(frozenset())
        except EarshotError as error:
            obstacle = str(error)
        if obstacle:
            _log.warning("Rules tagged earshot/%s may remain at X until the next start: %s", study, obstacle)

    def _take(self, news: Heard | Down) -> None:
        if isinstance(news, Down):
            self._down = news.cause
            self._describe()  # from the last line heard, or the last failure
            self._advance(news.time)
            return
        # X would have been given up for dead by now, unless this machine was asleep.
        if not self._down and news.time - self._timeline.now > span(2 * self._settings.patience):
            self._down = "the connector stood still"
            self._describe()
        self._advance(news.time)
        self._down = None
        self._describe()
        if news.line:
            self._timeline.add(Payload(self._timeline.now, news.line, _accounts_in(news.line)))

    def _advance(self, moment: int) -> None:
        while self._workers and (changes := self._workers[0].changes) and changes[0].time <= moment:
            self._coverage = changes.popleft()
            self._timeline.advance(self._coverage.time)
            self._describe()
        self._timeline.advance(moment)

    def _describe(self) -> None:
        if self._coverage is None:
            return
        if self._down and self._coverage.accounts:
            self._timeline.interrupt(self._down)
        else:
            self._timeline.watch(self._coverage.accounts, self._coverage.trouble)


def _accounts_in(line: bytes) -> tuple[str, ...]:
    """Whom a line concerns. Rules also match what a post quotes, and the stream carries the app's other rules."""
    with suppress(Unusable):
        return next((accounts_of(item) for item in parse_record(line) if isinstance(item, Post)), ())
    return ()
