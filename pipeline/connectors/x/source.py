"""The X source. Its clock is this machine's, and while the stream is open it waits at the last line heard.

X replays nothing, so every moment without a stream is a gap.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from pipeline.config.wording import counted
from pipeline.connectors.remote import Timeline, TransientError, present, span
from pipeline.connectors.source import Event, Payload, Source, SourceContext, accounts_of
from pipeline.connectors.x.api import Api
from pipeline.connectors.x.budget import Budget
from pipeline.connectors.x.rules import StreamRules, pack
from pipeline.connectors.x.settings import XSettings
from pipeline.connectors.x.workers import Coverage, Down, Heard, RuleKeeper, StreamReader
from policy_state.errors import EarshotError
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.posts import Post

_log = logging.getLogger(__name__)

_DOLLARS_A_POST = 0.005
_SHORTEST_WINDOW = 60  # keep-alives come 20 s apart, and 100 changes of rules are allowed in 15 minutes


class X(Source):
    """Follows accounts through rules on X's filtered stream, within a daily budget of posts."""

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

    def resolve(self, names: Sequence[str]) -> list[str]:
        try:
            accounts, self.resolved = self._api.resolve(names)
        except TransientError as failure:
            raise EarshotError(f"Cannot look up handles: {failure}. Try again later, or give numeric ids.") from None
        return accounts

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
        if (limit := context.daily_posts or self._settings.daily_posts) is None:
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


def open_source(settings: XSettings, context: SourceContext) -> Source:
    return X(settings, context)


def _accounts_in(line: bytes) -> tuple[str, ...]:
    """Whom a line concerns. Rules also match what a post quotes, and the stream carries the app's other rules."""
    with suppress(Unusable):
        return next((accounts_of(item) for item in parse_record(line) if isinstance(item, Post)), ())
    return ()
