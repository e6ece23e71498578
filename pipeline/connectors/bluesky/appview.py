"""Bluesky's public API: the ids behind handles, and the text behind reposts."""

import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import httpx
import msgspec

from pipeline.connectors.bluesky.protocol import is_did
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.remote import batches, require_found
from policy_state.errors import EarshotError
from transforms.parse.json_text import decoded
from transforms.parse.problems import Unusable

T = TypeVar("T")

_BATCH = 25
_TEXTS_KEPT = 100_000
_LONGEST_TEXT = 3000  # the platform's limit, which Jetstream does not enforce
_HANDLE = re.compile(r"(?=.{,253}$)([a-z0-9]([a-z0-9-]{,61}[a-z0-9])?\.)+[a-z]([a-z0-9-]{,61}[a-z0-9])?")
_POST_URI = re.compile(r"at://([^/]+)/app\.bsky\.feed\.post/[\w.:~-]{1,64}", re.ASCII)


class _Profile(msgspec.Struct):
    did: str
    handle: str


class _Profiles(msgspec.Struct):
    profiles: list[_Profile]


class _Record(msgspec.Struct):
    text: str = ""


class _Post(msgspec.Struct):
    uri: str
    record: _Record


class _Posts(msgspec.Struct):
    posts: list[_Post]


class AppView:
    def __init__(self, settings: BlueskySettings) -> None:
        self._settings = settings
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._retry_at = 0.0
        self.trouble: str | None = None  # why reposts are going without their text

    def resolve(self, names: Sequence[str]) -> list[str]:
        typed = [name if is_did(name) else name.removeprefix("@").lower() for name in names]
        found = {name: name for name in typed if is_did(name)}
        for batch in batches([name for name in dict.fromkeys(typed) if _HANDLE.fullmatch(name)], _BATCH):
            found |= self.look_up(batch)
        require_found("Bluesky", [name for name in typed if name not in found])
        return [found[name] for name in typed]

    def look_up(self, handles: Sequence[str]) -> dict[str, str]:
        try:
            answer = self._get("app.bsky.actor.getProfiles", {"actors": handles}, _Profiles, self._settings.patience)
        except EarshotError as error:
            raise EarshotError(f"Cannot look up handles: {error}. Check `api`, or try again later.") from None
        return {profile.handle.lower(): profile.did for profile in answer.profiles}

    def note(self, uri: str, text: str) -> None:
        self._texts[uri] = text[:_LONGEST_TEXT]
        if len(self._texts) > _TEXTS_KEPT:
            self._texts.popitem(last=False)

    def forget(self, uri: str) -> None:
        self._texts.pop(uri, None)

    def texts(self, uris: Iterable[str]) -> dict[str, str]:
        """Of the posts that still exist. It gives up after `patience`, and then rests for as long."""
        wanted = list(dict.fromkeys(uris))
        found = {uri: self._texts[uri] for uri in wanted if uri in self._texts}
        if time.monotonic() < self._retry_at:
            return found
        self.trouble, deadline = None, time.monotonic() + self._settings.patience
        try:
            # One malformed address would have its whole batch refused.
            for batch in batches([uri for uri in wanted if uri not in found and _is_post(uri)], _BATCH):
                if (left := deadline - time.monotonic()) <= 0:
                    raise EarshotError(f"{self._settings.api} is too slow")
                answer = self._get("app.bsky.feed.getPosts", {"uris": batch}, _Posts, left)
                for post in answer.posts:
                    self.note(post.uri, post.record.text)
                    found[post.uri] = self._texts[post.uri]
        except EarshotError as error:
            self.trouble = f"reposts of older posts lack their text, as {error}"
            self._retry_at = time.monotonic() + self._settings.patience
        return found

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(base_url=self._settings.api)

    def _get(self, method: str, query: dict[str, Sequence[str]], shape: type[T], timeout: float) -> T:
        try:
            response = self._client.get(f"/xrpc/{method}", params=query, timeout=timeout)
            if response.is_success:
                return decoded(lambda raw: msgspec.json.decode(raw, type=shape), response.content)
            cause = f"answered HTTP {response.status_code}"
        except httpx.RequestError as error:
            cause = f"is unreachable ({type(error).__name__})"
        except Unusable:
            cause = "gave an answer that is not Bluesky's"
        raise EarshotError(f"{self._settings.api} {cause}")


def _is_post(uri: str) -> bool:
    return bool((match := _POST_URI.fullmatch(uri)) and is_did(match[1]))
