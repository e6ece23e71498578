"""Bluesky's public API, the AppView: profiles, posts, groups of accounts, and which posts are gone."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import TypeVar

import httpx
import msgspec

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.protocol import POST, REPOST, is_did
from pipeline.connectors.remote import (
    RETRIES,
    BackOff,
    TransientError,
    batches,
    iso_time,
    present,
    require_found,
    retrying,
)
from pipeline.connectors.searching import in_quotes, newest_first
from pipeline.connectors.source import AccountGroup, Findings, Query, is_hidden
from policy_state.errors import EarshotError
from transforms.parse.platforms.bluesky import read_view
from transforms.parse.problems import Unusable, quoted
from transforms.posts import Deletion, Post, Profile

T = TypeVar("T")
_Parameters = Mapping[str, str | int | Sequence[str]]

BATCH = 25  # accounts or posts in one call

_HANDLE = re.compile(r"(?=.{,253}$)([a-z0-9]([a-z0-9-]{,61}[a-z0-9])?\.)+[a-z]([a-z0-9-]{,61}[a-z0-9])?")
_POST_URI = re.compile(r"at://([^/]+)/app\.bsky\.feed\.post/[\w.:~-]{1,64}", re.ASCII)


class _Label(msgspec.Struct):
    val: str
    neg: bool = False  # it withdraws the label


class Actor(msgspec.Struct, rename="camel"):
    """An account, in any of the API's views of one."""

    did: str
    handle: str
    display_name: str | None = None
    description: str | None = None
    followers_count: int | None = None
    labels: list[_Label] = []

    def profile(self) -> Profile:
        handle = None if self.handle == "handle.invalid" else self.handle.lower()
        labels = sorted({label.val for label in self.labels if not label.neg})
        name, description = self.display_name or None, self.description or None
        return Profile(self.did, handle, name, description, self.followers_count, labels, present())


class _Profiles(msgspec.Struct):
    profiles: list[Actor]


class _Post(msgspec.Struct):
    uri: str


class _Posts(msgspec.Struct, dict=True):
    posts: list[msgspec.Raw]

    def __post_init__(self) -> None:
        self.views = [(msgspec.json.decode(post, type=_Post).uri, bytes(post)) for post in self.posts]


class _Session(msgspec.Struct, rename="camel"):
    access_jwt: str


class _Error(msgspec.Struct):
    error: str
    message: str = ""


class Refusal(EarshotError):
    """The API understood a request and said no. Its `message` may name an account, so it is kept out of the text."""

    def __init__(self, cause: str, error: str, message: str) -> None:
        super().__init__(cause)
        self.error, self.message = error, message


class AppView:
    """Asks the API. A failure that waiting may mend is tried `retries` more times, and then raises `TransientError`."""

    def __init__(self, settings: BlueskySettings, retries: int = 0) -> None:
        self._settings, self._retries = settings, retries

    def profiles(self, names: Iterable[str]) -> list[Profile]:
        """The profiles of ids or handles. Unknown, deleted, deactivated and suspended accounts are left out."""
        # One malformed name would have its whole batch refused.
        valid = [name for name in dict.fromkeys(names) if is_did(name) or _HANDLE.fullmatch(name)]
        pages = (
            self.get("app.bsky.actor.getProfiles", {"actors": batch}, _Profiles) for batch in batches(valid, BATCH)
        )
        return [actor.profile() for page in pages for actor in page.profiles]

    def ids(self, names: Sequence[str]) -> list[str]:
        """The ids of accounts as a person would type them, in the same order."""
        typed = [name if is_did(name) else name.removeprefix("@").lower() for name in names]
        try:
            profiles = self.profiles(name for name in typed if not is_did(name))
        except EarshotError as error:
            raise EarshotError(f"Cannot look up handles: {error}. Check `api`, or try again later.") from None
        found = {profile.handle: profile.account for profile in profiles}
        require_found("Bluesky", [name for name in typed if not (is_did(name) or name in found)])
        return [found.get(name, name) for name in typed]

    def posts(self, uris: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """The address and JSON view of each of these posts that can still be seen. A repost is never among them."""
        for batch in batches([uri for uri in dict.fromkeys(uris) if is_post(uri)], BATCH):
            yield from self.get("app.bsky.feed.getPosts", {"uris": batch}, _Posts).views

    def get(self, method: str, query: _Parameters, shape: type[T]) -> T:
        """Call one method of the API."""
        back_off = BackOff(self._settings.beat, 2 * self._settings.patience)
        return retrying(
            lambda: self._get_once(method, query, shape), lambda failure: back_off.pause(failure.wait), self._retries
        )

    def log_in(self) -> None:
        """Make later calls as the researcher, whose own server `api` must be."""
        settings = self._settings
        if not (password := os.getenv(settings.password_env, "").strip()):
            raise EarshotError(
                f"Searching Bluesky needs an app password. Put it in the variable {settings.password_env}"
            )
        login = {"identifier": (settings.handle or "").removeprefix("@"), "password": password}
        try:
            response = self._client.post("/xrpc/com.atproto.server.createSession", json=login)
            token = msgspec.json.decode(response.raise_for_status().content, type=_Session).access_jwt
        except httpx.HTTPStatusError as error:
            advice = f"Check `handle`, and the app password in {settings.password_env}"
            raise EarshotError(
                f"{settings.api} refused the login (HTTP {error.response.status_code}). {advice}"
            ) from None
        except (httpx.RequestError, msgspec.DecodeError, UnicodeError) as error:
            raise EarshotError(f"Cannot log in at {settings.api} ({type(error).__name__})") from None
        self._client.headers["Authorization"] = f"Bearer {token}"

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(base_url=self._settings.api, timeout=self._settings.patience)

    def _get_once(self, method: str, query: _Parameters, shape: type[T]) -> T:
        api = self._settings.api
        try:
            response = self._client.get(f"/xrpc/{method}", params=query)
        except httpx.RequestError as error:
            raise TransientError(f"{api} is unreachable ({type(error).__name__})", "network") from None
        cause = f"{api} answered HTTP {response.status_code}"
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise TransientError(cause, "limit", _wait_asked(response.headers))
        with suppress(msgspec.DecodeError, UnicodeError):
            if response.is_success:
                return msgspec.json.decode(response.content, type=shape)
            if response.status_code == httpx.codes.BAD_REQUEST:
                refusal = msgspec.json.decode(response.content, type=_Error)
                raise Refusal(cause, refusal.error, refusal.message)
        raise TransientError(f"{api} gave an answer that is not Bluesky's" if response.is_success else cause, "http")


def is_post(uri: str) -> bool:
    """Whether this is the well-formed address of a post, and not of a repost, a list or a feed."""
    return bool((match := _POST_URI.fullmatch(uri)) and is_did(match[1]))


def _wait_asked(headers: httpx.Headers) -> float:
    """The seconds that a 429 asks for. Bluesky's own servers give the time of the reset, and a proxy a delay."""
    with suppress(LookupError, ValueError):
        return int(headers["Retry-After"])
    with suppress(LookupError, ValueError):
        return int(headers["RateLimit-Reset"]) - time.time()
    return 0


_log = logging.getLogger(__name__)

_LIST, _PACK, _FEED = "app.bsky.graph.list", "app.bsky.graph.starterpack", "app.bsky.feed.generator"
_OWNER, _KEY = r"@?(?P<owner>[\w.:%-]+)", r"(?P<key>[\w.:~-]+)"
_SITE = r"(?:https?://)?(?:\w+\.)?bsky\.app"
_ADDRESSES = [
    (re.compile(pattern, re.ASCII | re.IGNORECASE), collection)
    for pattern, collection in [
        (rf"{_SITE}/profile/{_OWNER}/lists/{_KEY}", _LIST),
        (rf"{_SITE}/profile/{_OWNER}/feed/{_KEY}", _FEED),
        (rf"{_SITE}/(?:starter-pack|start)/{_OWNER}/{_KEY}", _PACK),
        *((rf"at://{_OWNER}/{re.escape(collection)}/{_KEY}", collection) for collection in (_LIST, _PACK, _FEED)),
    ]
]
_ANY_ADDRESS = re.compile(rf"{_SITE}/|at://", re.ASCII | re.IGNORECASE)

_PAGE = 100
_MOST_MEMBERS = 50_000
_FEED_PAGES = 5  # a feed has no end, so its latest posts stand for it
_SEARCH_PAGES = 50


class _List(msgspec.Struct):
    uri: str
    name: str = ""
    purpose: str = ""


class _Pack(msgspec.Struct):
    list: _List | None = None  # absent once its owner has deleted the list


class _PackAnswer(msgspec.Struct, rename="camel"):
    starter_pack: _Pack


class _Member(msgspec.Struct):
    subject: Actor


class _FeedPost(msgspec.Struct):
    author: Actor


class _FeedItem(msgspec.Struct):
    post: _FeedPost


class _Page(msgspec.Struct):
    """A page of any of the three kinds."""

    cursor: str | None = None
    items: list[_Member] = []
    feed: list[_FeedItem] = []
    actors: list[Actor] = []
    about: _List | None = msgspec.field(default=None, name="list")


def is_address(name: str) -> bool:
    """Whether this is an address on Bluesky, and so neither a handle, an id nor a file."""
    return bool(_ANY_ADDRESS.match(name))


def group_at(appview: AppView, address: str) -> AccountGroup:
    """The members of a list or a starter pack, or the authors of a feed's latest posts."""
    matches = ((match, collection) for pattern, collection in _ADDRESSES if (match := pattern.match(address)))
    if (found := next(matches, None)) is None:
        raise EarshotError(
            f"{address} is not the full address of a list, a starter pack or a feed. "
            "If it is a short link, open it in a browser and give the address that it leads to."
        )
    match, collection = found
    (owner,) = appview.ids([match["owner"]])  # the API takes no handle inside an address
    uri = f"at://{owner}/{collection}/{match['key']}"
    try:
        group = {_LIST: _list, _PACK: _pack, _FEED: _feed}[collection](appview, uri)
    except EarshotError as error:
        cause = quoted(error.message or error.error) if isinstance(error, Refusal) else error
        raise EarshotError(f"Cannot read {address}: {cause}. Check the address, or try again later.") from None
    if group.warning:
        _log.warning("%s", group.warning)
    return group


def search(appview: AppView, words: str, limit: int) -> AccountGroup:
    """The first accounts that Bluesky finds for some words. It searches profiles, not posts."""
    members: dict[str, Profile] = {}
    for page in _pages(appview, "app.bsky.actor.searchActors", {"q": words}, _SEARCH_PAGES):
        members |= {actor.did: actor.profile() for actor in page.actors}
        if len(members) >= limit:
            break
    return AccountGroup(f"Profiles found for {words}", list(members.values())[:limit])


@contextmanager
def logged_in(settings: BlueskySettings) -> Iterator[AppView]:
    with closing(AppView(msgspec.structs.replace(settings, api=settings.login_api), RETRIES)) as appview:
        appview.log_in()
        yield appview


def search_posts(settings: BlueskySettings, query: Query) -> Iterator[Post]:
    """The posts that match any of the keywords. The API has no OR, so each is asked for by itself."""
    with logged_in(settings) as appview:
        yield from newest_first([_posts_found(appview, settings, in_quotes(terms), query) for terms in query.keywords])


def _posts_found(appview: AppView, settings: BlueskySettings, words: str, query: Query) -> Iterator[Post]:
    """A cursor may give out before the results do, so each page is asked for by the time at which the last ended."""
    until, seen = query.end, set[str]()
    while True:
        asked = {"q": words, "sort": "latest", "since": iso_time(query.start), "until": iso_time(until)}
        page = appview.get("app.bsky.feed.searchPosts", {**asked, "limit": _PAGE}, _Posts)
        if not (views := [view for uri, view in page.views if uri not in seen]):
            return
        seen.update(uri for uri, _ in page.views)
        for items in map(_read_view, views):
            is_allowed = settings.follow_hidden or not any(
                isinstance(item, Profile) and is_hidden(item) for item in items
            )
            for post in (item for item in items if isinstance(item, Post)):
                until = min(until, post.time + 1000)  # the bound is left out, and others may share the millisecond
                if is_allowed:
                    yield post


def _read_view(view: bytes) -> Sequence[object]:
    try:
        return read_view(view)
    except (Unusable, msgspec.DecodeError):  # anyone can write a record that is not a post
        return []


def _list(appview: AppView, uri: str) -> AccountGroup:
    pages = list(_pages(appview, "app.bsky.graph.getList", {"list": uri}, _MOST_MEMBERS // _PAGE))
    if pages[-1].cursor:
        raise EarshotError(f"it has over {_MOST_MEMBERS:,} members")
    about, warning = pages[0].about or _List(uri), None
    if about.purpose.endswith("#modlist"):
        warning = (
            f"{quoted(about.name)} is a moderation list: it names accounts that its owner wants muted or blocked. "
            "Check that you mean to follow them."
        )
    return AccountGroup(
        f"Members of {about.name}", [item.subject.profile() for page in pages for item in page.items], warning
    )


def _pack(appview: AppView, uri: str) -> AccountGroup:
    """A pack shows only a sample of its members. Its list has them all."""
    pack = appview.get("app.bsky.graph.getStarterPack", {"starterPack": uri}, _PackAnswer).starter_pack
    if pack.list is None:
        raise EarshotError("its list has been deleted")
    return _list(appview, pack.list.uri)


def _feed(appview: AppView, uri: str) -> AccountGroup:
    pages = _pages(appview, "app.bsky.feed.getFeed", {"feed": uri}, _FEED_PAGES)
    authors = {item.post.author.did: item.post.author.profile() for page in pages for item in page.feed}
    return AccountGroup(f"Authors of the latest posts in the feed {uri.rpartition('/')[2]}", list(authors.values()))


def _pages(appview: AppView, method: str, query: _Parameters, most: int) -> Iterator[_Page]:
    """Pages until one comes without a cursor. A short or empty page is not the end."""
    cursor: dict[str, str] = {}
    for _ in range(most):
        yield (page := appview.get(method, {**query, "limit": _PAGE, **cursor}, _Page))
        if not page.cursor:
            return
        cursor = {"cursor": page.cursor}


_AT_ONCE = 2000  # between one removal and the next, so that a failure hours in does not undo the work


def recheck(settings: BlueskySettings, ids: Sequence[str]) -> Iterator[Findings]:
    """What became of posts and reposts, some at a time. A call that fails raises, and so finds nothing gone.

    The API leaves a post out, with no reason, both when it was deleted and when its author cannot be seen for now. So
    every absence is followed by a question about the author.
    """
    uris = sorted(uri for uri in ids if is_post(uri.replace(REPOST, POST)))  # by author
    with closing(AppView(settings, RETRIES)) as appview:
        for batch in batches(uris, _AT_ONCE):
            yield _findings(appview, batch)


def _findings(appview: AppView, uris: Sequence[str]) -> Findings:
    profiles = appview.profiles(map(_author, uris))
    active = {profile.account for profile in profiles}
    asked = [uri for uri in uris if _author(uri) in active]
    present = {uri for uri, _ in appview.posts(asked)}
    present.update(uri for uri in asked if not is_post(uri) and _repost_exists(appview, uri))
    absent = [Deletion(uri, _author(uri)) for uri in uris if uri not in present]

    # Asked again, since an account may have been deactivated in the meantime.
    authors = {_author(uri) for uri in uris if uri not in present}
    active = {profile.account for profile in appview.profiles(sorted(authors & active))}
    deleted = {account for account in sorted(authors - active) if _is_deleted(appview, account)}
    certain = active | deleted
    gone = [post for post in absent if post.account in certain] + [Deletion(None, each) for each in sorted(deleted)]
    return Findings(len(uris), gone, [post for post in absent if post.account not in certain], profiles)


def _author(uri: str) -> str:
    return uri.split("/")[2]


def _repost_exists(appview: AppView, uri: str) -> bool:
    """`getPosts` never returns a repost, so each takes a call of its own."""
    query = dict(zip(("repo", "collection", "rkey"), uri.split("/")[2:], strict=True))
    try:
        appview.get("com.atproto.repo.getRecord", query, msgspec.Raw)
    except Refusal as refusal:
        return refusal.error != "RecordNotFound"
    return True


def _is_deleted(appview: AppView, account: str) -> bool:
    """Only the call for a single profile tells a deleted account from a deactivated or a suspended one."""
    try:
        appview.get("app.bsky.actor.getProfile", {"actor": account}, msgspec.Raw)
    except Refusal as refusal:
        return refusal.message == "Profile not found"
    return False
