"""The accounts behind a list, a starter pack, a feed or a search of profiles."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from pipeline.connectors.bluesky.appview import Actor, AppView, Query, Refusal
from policy_state.errors import EarshotError
from transforms.parse.problems import quoted
from transforms.posts import Profile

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


class Group(NamedTuple):
    """Some accounts, and where they were found."""

    title: str
    members: list[Profile]
    warning: str | None = None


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


def group_at(appview: AppView, address: str) -> Group:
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


def search(appview: AppView, words: str, limit: int) -> Group:
    """The first accounts that Bluesky finds for some words. It searches profiles, not posts."""
    members: dict[str, Profile] = {}
    for page in _pages(appview, "app.bsky.actor.searchActors", {"q": words}, _SEARCH_PAGES):
        members |= {actor.did: actor.profile() for actor in page.actors}
        if len(members) >= limit:
            break
    return Group(f"Profiles found for {words}", list(members.values())[:limit])


def _list(appview: AppView, uri: str) -> Group:
    pages = list(_pages(appview, "app.bsky.graph.getList", {"list": uri}, _MOST_MEMBERS // _PAGE))
    if pages[-1].cursor:
        raise EarshotError(f"it has over {_MOST_MEMBERS:,} members")
    about, warning = pages[0].about or _List(uri), None
    if about.purpose.endswith("#modlist"):
        warning = (
            f"{quoted(about.name)} is a moderation list: it names accounts that its owner wants muted or blocked. "
            "Check that you mean to follow them."
        )
    return Group(f"Members of {about.name}", [item.subject.profile() for page in pages for item in page.items], warning)


def _pack(appview: AppView, uri: str) -> Group:
    """A pack shows only a sample of its members. Its list has them all."""
    pack = appview.get("app.bsky.graph.getStarterPack", {"starterPack": uri}, _PackAnswer).starter_pack
    if pack.list is None:
        raise EarshotError("its list has been deleted")
    return _list(appview, pack.list.uri)


def _feed(appview: AppView, uri: str) -> Group:
    pages = _pages(appview, "app.bsky.feed.getFeed", {"feed": uri}, _FEED_PAGES)
    authors = {item.post.author.did: item.post.author.profile() for page in pages for item in page.feed}
    return Group(f"Authors of the latest posts in the feed {uri.rpartition('/')[2]}", list(authors.values()))


def _pages(appview: AppView, method: str, query: Query, most: int) -> Iterator[_Page]:
    """Pages until one comes without a cursor. A short or empty page is not the end."""
    cursor: dict[str, str] = {}
    for _ in range(most):
        yield (page := appview.get(method, {**query, "limit": _PAGE, **cursor}, _Page))
        if not page.cursor:
            return
        cursor = {"cursor": page.cursor}
