"""What a platform must provide to be captured. All times are microseconds since the epoch.

A source reports events in order of time, on one clock: the platform's or this machine's, never a time that a
poster typed. An event's time also says "everything before this has been reported", which is what closes windows.

A source reports all that it hears. The capture loop decides what the study keeps: the follow set's posts within the
day's budget, the sample, the topic's matches, and the notices that concern any of those.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from pipeline.config.starter import Starter
from pipeline.wording import counted
from policy_state.errors import EarshotError
from policy_state.rules import Rules
from transforms.delivery import Parties
from transforms.parse.lists import read_accounts
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.parse.values import owner_of
from transforms.polling import Request
from transforms.posts import MICROSECONDS, NOT_IN_PUBLIC, Deletion, Post, Profile

Hears = Literal["all", "own"]  # what followed accounts write and receive, or only what they write


def is_hidden(profile: Profile) -> bool:
    return NOT_IN_PUBLIC in (profile.labels or ())


class Payload(NamedTuple):
    """One record from the platform, unchanged: a post, or a notice such as a deletion or a profile."""

    time: int
    raw: bytes
    accounts: tuple[str, ...] = ()  # its author, then any target; empty for notices and what would not parse
    text: str | None = None  # the original's text, for a repost that carries none
    subject: str | None = None  # whose notice this is; it is dropped unless that account was ever followed or captured
    attached: str | None = None  # more text for the topic that the record lacks, such as a quoted post's
    attached_from: list[str] | None = None  # to erase it by: the ids of the posts quoted, and their authors' after @
    is_history: bool = False  # fetched at `time`, from before its author was followed; it is stored, and earns nothing
    post: Post | None = None  # all that the record holds, if the source has read it; this saves reading it again

    def parties(self) -> list[str]:
        """Its accounts, and those whose words it quotes, as far as `attached_from` names them."""
        quoted = (each[1:] if each.startswith("@") else owner_of(each) for each in self.attached_from or ())
        return [*self.accounts, *filter(None, quoted)]

    def items(self) -> Sequence[object]:
        """What the pipeline will read in the record: nothing, if it cannot be used."""
        if self.post:
            return [self.post]
        try:
            return parse_record(self.raw)
        except Unusable:
            return []

    def first_post(self) -> Post | None:
        return self.post or next((item for item in self.items() if isinstance(item, Post)), None)


def accounts_of(post: Post) -> tuple[str, ...]:
    """Whom a post concerns, as its `Payload` must say: its author, then whoever it answers or reposts.

    >>> accounts_of(Post("2", "bo", "Stay safe", 0, kind="reply", target="ann"))
    ('bo', 'ann')
    """
    return (post.author, post.target) if post.target and post.kind != "post" else (post.author,)


class Watching(NamedTuple):
    """From `time` on, these accounts are really being delivered. This ends any interruption."""

    time: int
    accounts: frozenset[str]
    trouble: str | None = None  # what is missing all the same, and why; listed as a gap while it lasts


class Interrupted(NamedTuple):
    """From `time` until the next `Watching`, nobody is being heard."""

    time: int
    cause: str
    paused: bool = False  # on purpose, as the day's budget is spent; this is no fault, and raises no alert


def budget_spent(limit: int) -> str:
    """The cause of a pause."""
    return f"the daily budget of {counted(limit, 'post')} is spent"


class Tick(NamedTuple):
    """Nothing happened up to `time`."""

    time: int


class Finished(NamedTuple):
    """The source has no more to give."""

    time: int


Event = Payload | Request | Watching | Interrupted | Tick | Finished


class Links(NamedTuple):
    """Where a platform shows its accounts and posts, as pairs: a pattern for a whole id, and the address it gives.

    >>> Links(accounts=[(r"(\\w+)", r"https://chirps.example/\\1")]).posts
    ()
    """

    accounts: Sequence[tuple[str, str]] = ()
    posts: Sequence[tuple[str, str]] = ()
    formats: Sequence[str] = ()  # replays of files get these links if each one's format begins with one of these
    anywhere: bool = False  # its ids cannot be taken for another platform's, so every run gets these links


class Findings(NamedTuple):
    """What a platform said when it was asked about some stored posts."""

    asked: int  # how many posts, counting those that they repost or quote
    gone: list[Deletion]
    unavailable: Sequence[Deletion] = ()  # posts of accounts that are deactivated or suspended, and may come back
    profiles: Sequence[Profile] = ()


class AccountGroup(NamedTuple):
    """Some accounts for a file of seeds, and where they were found."""

    title: str
    members: list[Profile]
    warning: str | None = None


class SourceSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"):
    """A source's `[source]` table in the study file, and all that the other commands need to know of its platform.

    The fields never hold a secret, only where to find one. Every attribute and method below is optional.

    >>> class Chirps(SourceSettings, tag="chirps", frozen=True):
    ...     def find_accounts(self, groups, searches, limit):
    ...         return [AccountGroup("Birds", [Profile("wren", name="The wren")])]
    ...
    ...     def recheck(self, ids, folder):
    ...         yield Findings(asked=len(ids), gone=[Deletion(each, None) for each in ids if each != "1"])
    >>> [gone.id for findings in Chirps().recheck(["1", "2"], ".") for gone in findings.gone]
    ['2']
    """

    title: ClassVar[str | None] = None  # completes "We collected posts from", in a report's Methods
    starter: ClassVar[Starter] = Starter()
    links: ClassVar[Links] = Links()
    reads_wishes: ClassVar[bool] = False  # it reports every author's profile; until then their posts are withheld
    page: ClassVar[int | None] = None  # for a source that must be asked, the items in a usual page

    @classmethod
    def id_of(cls, typed: str) -> str | None:
        """An account's id, if it follows from what a person typed in a way that a handle's would not."""
        return None

    def read_seeds(self, path: str) -> list[str]:
        """The names in a study's file of seeds, which `Source.resolve` will turn into ids."""
        return read_accounts(path)

    def is_group(self, text: str) -> bool:
        """Whether `earshot seeds` should take this for the address of some accounts, and not for a file."""
        return False

    def find_accounts(self, groups: Sequence[str], searches: Sequence[str], limit: int) -> list[AccountGroup]:
        """For `earshot seeds`: the members of each group, and the first `limit` accounts that each search finds."""
        raise EarshotError(f"A {self.__struct_config__.tag} source cannot search for accounts. Give files of posts.")

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        """For `earshot recheck`: what became of these posts, some at a time. Raise if the platform does not answer.

        `folder` is the study file's, which relative paths start from.
        """
        raise EarshotError(
            f"a {self.__struct_config__.tag} source cannot be asked about posts. Name their platform with --source"
        )

    def profiles(self, accounts: Sequence[str]) -> Iterator[Sequence[Profile]]:
        """For `earshot recheck`: these accounts' profiles, some at a time, if asking for them costs nothing."""
        return iter(())


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """What a source is told of its study when it is opened. A field that is named like a rule is that rule.

    >>> context = SourceContext(study="floods", k=5, window_seconds=900, run="run", folder=".", resume_at=None)
    >>> context.shows(["bo", "ann"], 0, followed=frozenset(["ann"])), context.shows(["bo"], 0, frozenset(["ann"]))
    (True, False)
    """

    study: str
    k: int
    window_seconds: int
    sample_rate: float = 0.0
    sample_unit: Literal["account", "message"] = "account"
    seed: int = 0
    run: str  # the run directory; a source may keep its own small files under connector/
    folder: str  # of the study file, which relative paths start from
    resume_at: int | None  # the end of the last sealed window, after a restart
    hears: Hears | None = None
    daily_posts: int | None = None  # the capture loop enforces it; a source that pays by the post also hangs up
    in_force: frozenset[str] = frozenset()  # after a restart, the accounts that were last being watched
    holds_lease: Callable[[], bool] = lambda: True  # ask, from any thread, before changing anything on the platform
    search_every_seconds: int = 0

    def shows(self, accounts: Sequence[str], moment: int, followed: frozenset[str], post_id: str = "") -> bool:
        """Whether the follow set or the sample brings a post, for a source that must pay to complete one."""
        window = moment // (self.window_seconds * MICROSECONDS)
        return bool(accounts and Parties.of([accounts], [post_id]).heard(np.arange(1), followed, self, window)[1][0])


def rules_told(rules: Rules) -> dict[str, Any]:
    """The fields of a `SourceContext` that come from the study's rules."""
    return {each.name: getattr(rules, each.name) for each in fields(SourceContext) if hasattr(rules, each.name)}


class Query(NamedTuple):
    """What a study's search asks a platform for."""

    keywords: Sequence[Sequence[str]]  # a post must hold all the words or phrases of any one
    start: int
    end: int
    limit: int  # no more posts than this will be taken


class Source(ABC):
    """A connection to a platform, which is told whom to follow and reports what it hears.

    It is used from one thread. Failures that waiting may mend are `Interrupted` events; others raise `EarshotError`.

    >>> class Script(Source):
    ...     def follow(self, accounts: frozenset[str]) -> None:
    ...         self.followed = accounts
    ...
    ...     def poll(self, timeout: float) -> list[Event]:
    ...         post = Payload(2, b'{"id": "1", "author": "ann", "text": "A flood", "time": 1700000000}', ("ann",))
    ...         return [Watching(1, self.followed), post, Tick(3), Interrupted(4, "the line dropped"), Finished(5)]
    >>> source = Script()
    >>> source.follow(frozenset(["ann"]))
    >>> [event.first_post().text for event in source.poll(0) if isinstance(event, Payload)]
    ['A flood']
    """

    sees_everyone = False  # reports unfollowed accounts too; sampling and discovery by activity or topic need that
    hears: Hears = "all"  # the most that it can deliver, as it is set up
    can_search = False  # it has `search`, which `search_every` needs unless the source sees everyone
    search_reach: int | None = None  # how many seconds into the past `search` can look
    lock_step = False  # wait for each window's follow set before going on; only a recording can
    resolved: Sequence[Profile] = ()  # the profiles that `resolve` came upon

    @abstractmethod
    def poll(self, timeout: float) -> Sequence[Event]:
        """The next events, waiting at most about `timeout` seconds. With nothing to report, a `Tick`."""

    @abstractmethod
    def follow(self, accounts: frozenset[str]) -> None:
        """Ask for a new set, which may be empty. A `Watching` event tells when, and how far, it took effect."""

    def amend(self, context: SourceContext) -> None:  # noqa: B027 (optional)
        """Take note that the study's rules have changed. The `follow` for that window comes next."""

    def describe(self, posts: Sequence[Payload]) -> Sequence[Profile]:
        """The run will store these. Return the profiles of the accounts in them that are new, or report them later."""
        return ()

    def search(self, query: Query) -> Iterator[Post]:
        """The matching posts, newest first. It runs on another thread. Raise `EarshotError` if it must stop short."""
        raise NotImplementedError

    def resolve(self, names: Sequence[str]) -> list[str]:
        """The stable ids of accounts as a person would type them; a list may give several. Works before `poll`."""
        return list(names)

    def clock(self) -> int | None:
        """The platform's own time, if it tells it. A study waits while this machine's differs. Works before `poll`."""
        return None

    @property
    def waiting_out(self) -> str | None:
        """The failure for which it is holding windows open, in the hope of a replay. `earshot status` shows it."""
        return None

    def check(self) -> list[str]:
        """Try the source and its credentials without capturing, and return what a user should be warned of."""
        return []

    def check_accounts(self, accounts: Sequence[str]) -> list[str]:
        """Like `check`, for the ids of the study's seeds."""
        return []

    def resume(self, written: Sequence[Post]) -> None:  # noqa: B027 (optional)
        """Where sources are polled, take note of the posts that a killed connector wrote after its last seal."""

    def sealing(self, end: int) -> None:  # noqa: B027 (optional)
        """The window that ends at this moment is about to be sealed. Store what a restart needs to go on from it."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Release connections and tidy up. It is skipped if another connector has taken the study over."""
