"""Bluesky's public API, the AppView, which gives profiles and posts."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar

import msgspec

from pipeline.connectors.remote import (
    UNREADABLE,
    Api,
    BackOff,
    Refusal,
    TransientError,
    batches,
    iso_time,
    present,
    require_found,
)
from policy_state.errors import EarshotError
from transforms.parse.platforms.bluesky import read_view
from transforms.parse.problems import Unusable
from transforms.posts import Post, Profile

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")
Page = TypeVar("Page", bound="Paged")
_Parameters = Mapping[str, str | int | Sequence[str]]

POST, REPOST = COLLECTIONS = ("app.bsky.feed.post", "app.bsky.feed.repost")
DID = r"did:[a-z]+:[\w.:%-]{0,255}[\w.-]"
PAGE = 100
BATCH = 25  # accounts or posts in one call

_DID = re.compile(DID, re.ASCII)
_HANDLE = re.compile(r"(?=.{,253}$)([a-z0-9]([a-z0-9-]{,61}[a-z0-9])?\.)+[a-z]([a-z0-9-]{,61}[a-z0-9])?")
_POST_URI = re.compile(r"at://([^/]+)/app\.bsky\.feed\.post/[\w.:~-]{1,64}", re.ASCII)


def is_did(name: str) -> bool:
    """Whether a name is a well-formed account id. A malformed one would end the connection of all the others."""
    return bool(_DID.fullmatch(name))


def is_post(uri: str) -> bool:
    """Whether this is the well-formed address of a post, and not of a repost, a list or a feed."""
    return bool((match := _POST_URI.fullmatch(uri)) and is_did(match[1]))


class _LabelChange(msgspec.Struct):
    val: str
    neg: bool = False  # it withdraws the label


class Actor(msgspec.Struct, rename="camel"):
    """An account, in any of the API's views of one."""

    did: str
    handle: str
    display_name: str | None = None
    description: str | None = None
    followers_count: int | None = None
    labels: list[_LabelChange] = []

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


class Paged(msgspec.Struct, kw_only=True):
    """An answer that may have a next page."""

    cursor: str | None = None


class AppView(Api):
    """Asks the API at `url`: the public one, or after `log_in` the researcher's own server."""

    def __init__(self, url: str, patience: float, retries: int = 0) -> None:
        super().__init__(url, url, patience, BackOff(patience / 30, 2 * patience), retries)

    def get(self, method: str, query: _Parameters, shape: type[T]) -> T:
        """Call one method of the API."""
        return self.ask("GET", f"/xrpc/{method}", shape, params=query)

    def pages(self, method: str, query: _Parameters, shape: type[Page], most: int) -> Iterator[Page]:
        """Pages until one comes without a cursor. A short or empty page is not the end."""
        cursor: dict[str, str] = {}
        for _ in range(most):
            yield (page := self.get(method, {**query, "limit": PAGE, **cursor}, shape))
            if not page.cursor:
                return
            cursor = {"cursor": page.cursor}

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

    def search_posts(self, words: str, since: int, until: int) -> Iterator[tuple[Post, list[Profile]]]:
        """The posts found, newest first, each with the profiles in it.

        A cursor may give out before the results do, so each page is asked for by the time at which the last ended.
        """
        seen = set[str]()
        while True:
            query = {"q": words, "sort": "latest", "since": iso_time(since), "until": iso_time(until)}
            page = self.get("app.bsky.feed.searchPosts", {**query, "limit": PAGE}, _Posts)
            if not (views := [view for uri, view in page.views if uri not in seen]):
                return
            seen.update(uri for uri, _ in page.views)
            for view in views:
                items: Sequence[object] = []
                with suppress(Unusable, *UNREADABLE):  # anyone can write a record that is not a post
                    items = read_view(view)
                for post in (item for item in items if isinstance(item, Post)):
                    until = min(until, post.time + 1000)  # the bound is left out, and others may share the millisecond
                    yield post, [item for item in items if isinstance(item, Profile)]

    def log_in(self, handle: str, variable: str) -> None:
        """Make later calls as this account, whose app password is in an environment variable."""
        if not (password := os.getenv(variable, "").strip()):
            raise EarshotError(f"Searching Bluesky needs an app password. Put it in the variable {variable}")
        login = {"identifier": handle.removeprefix("@"), "password": password}
        try:  # only once, as a server limits failed logins
            session = self.ask_once("POST", "/xrpc/com.atproto.server.createSession", _Session, json=login)
        except TransientError as error:
            advice = "" if error.kind == "network" else f". Check `handle`, and the app password in {variable}"
            raise EarshotError(f"Cannot log in: {error}{advice}") from None
        self.client.headers["Authorization"] = f"Bearer {session.access_jwt}"

    def failure(self, response: "httpx.Response") -> EarshotError:
        failure = super().failure(response)
        with suppress(*UNREADABLE):
            if response.status_code == HTTPStatus.BAD_REQUEST:
                refusal = msgspec.json.decode(response.read(), type=_Error)
                return Refusal(str(failure), refusal.error, refusal.message)
        return failure
