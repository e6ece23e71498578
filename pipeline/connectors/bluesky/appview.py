"""Bluesky's public API, the AppView: profiles, posts and pages of accounts. No call here needs a login."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import httpx
import msgspec

from pipeline.connectors.backoff import BackOff
from pipeline.connectors.bluesky.protocol import is_did
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.remote import TransientError, batches, require_found, retrying
from pipeline.connectors.timeline import present
from policy_state.errors import EarshotError
from transforms.posts import Profile

T = TypeVar("T")
Query = Mapping[str, str | int | Sequence[str]]

BATCH = 25  # accounts or posts in one call
HIDDEN = "!no-unauthenticated"  # the label of an account that asks not to be shown to logged-out viewers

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

    def get(self, method: str, query: Query, shape: type[T]) -> T:
        """Call one method of the API."""
        back_off = BackOff(self._settings.beat, 2 * self._settings.patience)
        return retrying(
            lambda: self._get_once(method, query, shape), lambda failure: back_off.pause(failure.wait), self._retries
        )

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(base_url=self._settings.api, timeout=self._settings.patience)

    def _get_once(self, method: str, query: Query, shape: type[T]) -> T:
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


def is_hidden(profile: Profile) -> bool:
    return HIDDEN in (profile.labels or ())


def _wait_asked(headers: httpx.Headers) -> float:
    """The seconds that a 429 asks for. Bluesky's own servers give the time of the reset, and a proxy a delay."""
    with suppress(LookupError, ValueError):
        return int(headers["Retry-After"])
    with suppress(LookupError, ValueError):
        return int(headers["RateLimit-Reset"]) - time.time()
    return 0
