"""Sources that must be asked. A slot is one request, which brings what an account wrote since the last.

A platform says how to fetch an account's newest page. `PolledSource` spreads the requests over the window, tells new
items from old, works out what time each request covered, and remembers all that across restarts.
"""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pipeline.connectors.remote import Timeline, batches, present, span
from pipeline.connectors.source import Event, Payload, Source, SourceContext, SourceSettings
from pipeline.store import files
from pipeline.wording import counted, duration
from policy_state.accounts import hash_texts
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.parse.platforms.canonical import as_record
from transforms.polling import Request
from transforms.posts import MICROSECONDS, Post, Profile

_log = logging.getLogger(__name__)

FULL_FETCH_SECONDS = DAY  # a server's word that nothing has changed can be wrong, so it is trusted this long

_MOST_REQUESTS = 10_000  # in a window, since its seal lists them all
_MARK_BYTES = 8
_OLDER_MARKS = 300  # kept beyond a page's own, for items that leave it and come back
_FILES_KEPT = 100  # of changed cursors, before they are joined
_COPIES_KEPT = 3  # of an average cursor, likewise
_SPREAD = 0.8  # of what is left of the window, so that most answers come within it
_ACCOUNTS_CHECKED = 10

Memo = dict[str, str]  # what a platform remembers of an account. It is stored, so it names nobody
SiteGap = Annotated[float, Meta(ge=0, le=3600, description="Seconds between one request to a site and the next.")]


class PolledSettings(SourceSettings, frozen=True, kw_only=True):
    contact: Annotated[
        Annotated[str, Meta(pattern=r"^[ -~]{1,200}\Z")] | None,
        Meta(description="An address at which a site's operator can reach you. It is sent with every request."),
    ] = None
    gap: SiteGap = 5.0
    patience: Annotated[float, Meta(ge=0.1, le=600, description="Seconds that one reply may take.")] = 20.0
    allow_private: Annotated[bool, Meta(description="Also connect to addresses that are not public.")] = False

    @property
    def user_agent(self) -> str:
        return f"Earshot (research; {self.contact or 'no contact given'})"


class Unanswered(Exception):
    """A request that brought nothing. Its cause is stored, so it never holds an address or a server's own words."""

    def __init__(self, cause: str, profile: Profile | None = None) -> None:
        super().__init__(cause)
        self.profile = profile  # if the request showed it all the same


class NoTurn(Unanswered):
    """A request that was never made, as its site may not be asked yet."""


class Listed(NamedTuple):
    """One item of a page."""

    id: str  # of its post
    marks: Sequence[str]  # it is old if any of these was seen before
    time: int | None
    raw: bytes  # empty for one that must not be stored, which is then counted as skipped


class Page(NamedTuple):
    """An account's newest items. It has none if nothing has changed."""

    items: Sequence[Listed] = ()
    profile: Profile | None = None
    is_whole: bool = False  # the account has no older items, so none can have scrolled off


def digest(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=_MARK_BYTES).digest()


class Cursor(msgspec.Struct, frozen=True, gc=False):
    """How far an account has been read. Items are known by hashes alone."""

    asked: int = 0  # when a request last succeeded
    seen: bytes = b""  # marks, the newest first
    sent: bytes = b""  # ids of posts that a killed connector wrote without moving the cursor
    profile: bytes = b""  # as last reported
    memo: Memo = {}
    owner: int = 0  # the account, hashed as in an order to forget it, which takes the cursor away


class _CursorFile(msgspec.Struct):
    cursors: dict[bytes, Cursor]  # by the account's hash
    format_version: Literal[1] = 1


class Cursors:
    """Every account's cursor. Those that a window moved are stored just before its seal, in a file named by its end.

    A restart drops the file of a window that was never sealed, and so agrees with the log.
    """

    def __init__(self, run: str, resume_at: int | None) -> None:
        self._folder = files.join(run, "connector", "cursors")
        self._stored: dict[bytes, Cursor] = {}
        self._moved: list[tuple[int, bytes, Cursor]] = []
        self._files: dict[str, int] = {}  # how many cursors each holds
        self._outdated: list[str] = []  # deleted by the next `store`, so that merely reading changes nothing
        for name in sorted(filter(re.compile(r"\d{18}\.msgpack").fullmatch, files.names(self._folder))):
            if int(name[:18]) > (resume_at or 0):
                self._outdated.append(name)
            else:
                self._stored |= (cursors := self._read(name).cursors)
                self._files[name] = len(cursors)
        self._latest = dict(self._stored)

    def of(self, account: str) -> Cursor:
        return self._latest.get(digest(account), Cursor())

    def move(self, account: str, cursor: Cursor, moment: int) -> None:
        if cursor != self.of(account):
            self._latest[digest(account)] = cursor = replace(cursor, owner=hash_texts([account]).item())
            self._moved.append((moment, digest(account), cursor))

    def all(self) -> Iterable[tuple[bytes, Cursor]]:
        return self._latest.items()

    def store(self, end: int) -> None:
        while self._outdated:  # only now is a file that joined others known to be sealed
            files.delete(files.join(self._folder, self._outdated.pop()))
        changed = {key: cursor for moment, key, cursor in self._moved if moment < end}
        if not changed:
            return
        self._moved = [move for move in self._moved if move[0] >= end]
        self._stored |= changed
        if len(self._files) >= _FILES_KEPT or sum(self._files.values()) > _COPIES_KEPT * len(self._stored):
            changed, self._outdated, self._files = self._stored, list(self._files), {}
        self._files[name := f"{end:018}.msgpack"] = len(changed)
        files.write(files.join(self._folder, name), msgspec.msgpack.encode(_CursorFile(changed)))

    def _read(self, name: str) -> _CursorFile:
        try:
            return msgspec.msgpack.decode(files.read(path := files.join(self._folder, name)), type=_CursorFile)
        except (msgspec.DecodeError, UnicodeError):
            raise EarshotError(f"{path} is damaged. Delete it to go on; some items may then be stored twice.") from None


class PolledSource(Source):
    """Asks each account of a window's follow set once. Its clock is this machine's.

    Requests are coroutines, which run only while `poll` does.
    """

    hears = "own"

    def __init__(self, settings: PolledSettings, context: SourceContext) -> None:
        from pipeline.connectors.web import Web  # which is slow to import

        if context.k > _MOST_REQUESTS:
            raise EarshotError(f"k is the requests in a window, at most {_MOST_REQUESTS:,}. Use a shorter window.")
        self._gap, self._contact, self.context = settings.gap, settings.contact, context
        self.web = Web(settings, context)
        self._length = span(context.window_seconds)
        self._loop = asyncio.new_event_loop()
        self._timeline = Timeline(context.resume_at)
        self._wanted: frozenset[str] | None = None
        self._waiting: set[str] = set()
        self._slots = Counter[int]()  # taken, in the latest window
        self._reported: dict[str, int] = {}  # when, for those answered lately
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def fetch(self, account: str, memo: Memo) -> Page:
        """An account's newest page, through `self.web`. Raises `Unanswered`. What is put in `memo` comes back later."""

    @abstractmethod
    def site_of(self, account: str) -> str:
        """Whose turns a request for this account takes."""

    def together(self, accounts: list[str]) -> Iterable[Sequence[str]]:
        """These accounts in the groups that `unchanged` can answer for at once."""
        return batches(accounts, 1)

    async def unchanged(self, memos: dict[str, Memo]) -> set[str]:
        """Those of a group that are known to have written nothing, and so need no request of their own."""
        return set()

    @cached_property
    def cursors(self) -> Cursors:
        return Cursors(self.context.run, self.context.resume_at)

    def resume(self, written: Sequence[Post]) -> None:
        sent = defaultdict(list)
        for post in written:
            sent[post.author].append(digest(post.id))
        for account, ids in sent.items():
            cursor = self.cursors.of(account)
            self.cursors.move(account, replace(cursor, sent=cursor.sent + b"".join(ids)), 0)

    def follow(self, accounts: frozenset[str]) -> None:
        self._wanted = accounts

    def amend(self, context: SourceContext) -> None:
        self.context = context

    def poll(self, timeout: float) -> Sequence[Event]:
        self._timeline.advance(present())
        # After a clean stop, the last sealed window may not be over yet.
        if self._wanted is not None and self._timeline.now >= (self.context.resume_at or 0):
            self._timeline.watch(frozenset())
            self._begin_window(self._wanted)
            self._wanted = None
        self._loop.run_until_complete(asyncio.sleep(timeout))
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        return self._timeline.take()

    def sealing(self, end: int) -> None:
        if self.context.holds_lease():
            self.cursors.store(end)

    def check(self) -> list[str]:
        return [] if self._contact else ["Set `contact` under [source], so that a site's operator can reach you."]

    def check_accounts(self, accounts: Sequence[str]) -> list[str]:
        """Ask a few accounts, each at another site, and say how long it takes to ask them all."""
        context, sites = self.context, Counter(map(self.site_of, accounts))
        tried = list({self.site_of(account): account for account in accounts[::-1]}.values())[-_ACCOUNTS_CHECKED:]

        async def problem(account: str) -> str | None:
            answer = await self._answer(account, {})
            return f"{account.partition('?')[0]}: {answer}." if isinstance(answer, Unanswered) else None

        async def problems() -> list[str]:
            return list(filter(None, await asyncio.gather(*map(problem, tried))))

        self.web.deadline = time.time() + 10 * self._gap + 60
        if len(warnings := self._loop.run_until_complete(problems())) == len(tried):
            raise EarshotError(f"Of {counted(len(tried), 'seed')} tried, none answers. {warnings[0]}")
        sweep = -(-len(accounts) // context.k) * context.window_seconds
        site, count = sites.most_common(1)[0]
        if count * self._gap > sweep:
            warnings.append(
                f"k could ask every seed in {duration(sweep)}, but {site} has {count:,} of them, which take "
                f"{duration(round(count * self._gap))} at one request every {self._gap:g}s."
            )
        return warnings

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._loop.run_until_complete(asyncio.wait(self._tasks))
        self._loop.close()
        self.web.close()

    def _begin_window(self, accounts: frozenset[str]) -> None:
        """Spread requests over the rest of the window. Who has waited longest goes first, in case turns run out."""
        now = self._timeline.now
        end = (now // self._length + 1) * self._length
        self._reported = {account: at for account, at in self._reported.items() if at >= end - self._length}
        unasked = accounts - self._waiting - self._reported.keys()
        due = sorted(unasked, key=lambda account: (self.cursors.of(account).asked, account))
        del due[max(0, self.context.k - self._slots[end]) :]  # a pipeline that catches up sends several sets
        self._slots = Counter({end: self._slots[end] + len(due)})
        groups = list(self.together(due))
        self.web.deadline = end / MICROSECONDS
        if self.context.resume_at:  # the last connector may have asked a site a moment ago
            self.web.not_before = self.web.not_before or time.time() + self._gap
        for place, group in enumerate(groups):
            delay = _SPREAD * (end - now) / MICROSECONDS * place / len(groups)
            self._tasks.add(self._loop.create_task(self._ask(group, delay)))
        self._waiting.update(due)

    async def _ask(self, group: Sequence[str], delay: float) -> None:
        await asyncio.sleep(delay)
        memos = {account: dict(self.cursors.of(account).memo) for account in group}
        unchanged = set[str]()
        with suppress(Exception):  # each account's own request will show what is wrong
            unchanged = await self.unchanged(memos)
        for account in sorted(memos, key=lambda account: account not in unchanged):
            answer = Page() if account in unchanged else await self._answer(account, memos[account])
            self._report(account, answer, memos[account])

    async def _answer(self, account: str, memo: Memo) -> Page | Unanswered:
        try:
            return await self.fetch(account, memo)
        except Unanswered as failure:
            return failure
        except EarshotError:
            raise
        except Exception as error:  # no stranger's reply may stop the study
            _log.warning("A reply could not be read, because of %s.", type(error).__name__)
            return Unanswered(f"its reply could not be read ({type(error).__name__})")

    def _report(self, account: str, answer: Page | Unanswered, memo: Memo) -> None:
        timeline = self._timeline
        timeline.advance(present())
        now, cursor = timeline.now, replace(self.cursors.of(account), memo=memo)
        self._waiting.remove(account)
        self._reported[account] = now
        if answer.profile and (mark := digest(repr(answer.profile._replace(fetched=None)))) != cursor.profile:
            timeline.add(Payload(now, as_record(answer.profile)))
            cursor = replace(cursor, profile=mark)
        if isinstance(answer, Unanswered):
            request = Request(account, now, now, failure=str(answer))
        else:
            request, new, cursor = _read_on(account, cursor, answer, now)
            for item in new:
                timeline.add(Payload(now, item.raw, (account,) if item.raw else ()))
        timeline.add(request)
        self.cursors.move(account, cursor, now)


def _read_on(account: str, cursor: Cursor, page: Page, now: int) -> tuple[Request, list[Listed], Cursor]:
    """What a page adds to what was known: the time that it covers, the items to pass on, and the cursor after them."""
    seen, sent = _marks_in(cursor.seen), _marks_in(cursor.sent)
    marks = [[digest(mark) for mark in item.marks] for item in page.items]
    new = [item for item, own in zip(page.items, marks, strict=True) if seen.keys().isdisjoint(own)]
    oldest = min([now, *(item.time for item in new if item.time)])
    if oldest <= cursor.asked < oldest + MICROSECONDS:  # a date in whole seconds may stand for just after the request
        oldest = min(now, oldest + MICROSECONDS)
    if not cursor.asked:
        request = Request(account, now, oldest)
    elif new and len(new) == len(page.items) and seen and not page.is_whole and oldest > cursor.asked:
        request = Request(account, now, oldest, scrolled_from=cursor.asked)
    else:
        request = Request(account, now, min(cursor.asked, now))
    if page.items:
        on_page = dict.fromkeys(mark for own in marks for mark in own)
        kept = list(on_page | seen)[: len(on_page) + _OLDER_MARKS]
        cursor = replace(cursor, seen=b"".join(kept), sent=b"")
    unsent = {item.id: item for item in new if digest(item.id) not in sent}
    return request, sorted(unsent.values(), key=lambda item: item.time or now), replace(cursor, asked=now)


def _marks_in(joined: bytes) -> dict[bytes, None]:
    return dict.fromkeys(joined[at : at + _MARK_BYTES] for at in range(0, len(joined), _MARK_BYTES))
