"""Turn Jetstream's frames into payloads, and give reposts and quotes the text that their records only point to."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, groupby
from typing import NamedTuple

import msgspec
import numpy as np
from cachetools import FIFOCache, LRUCache

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import BATCH, AppView, Refusal
from pipeline.connectors.bluesky.protocol import Frame
from pipeline.connectors.remote import BackOff, TransientError, batches, span
from pipeline.connectors.source import Payload, SourceContext, accounts_of
from transforms.delivery import Parties
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Post, credit

_POSTS_KEPT = 100_000
_LONGEST_TEXT = 3000  # the platform's limit, which Jetstream does not enforce
_SYNCS_KEPT = 10_000
_FRESH = span(60)  # a record written this shortly before a sync is taken for new


class _Content(NamedTuple):
    text: str
    attached: str
    quoted: str | None
    credits: list[str] | None  # of `attached`


class Originals:
    """What the posts that others repost or quote say: the latest ones seen, and older ones from the API."""

    def __init__(self, settings: BlueskySettings, appview: AppView) -> None:
        self._settings, self._appview = settings, appview
        self._contents = LRUCache[str, _Content](_POSTS_KEPT)  # what is still being shared stays
        self._back_off = BackOff(settings.patience, 2 * settings.patience)
        self._retry_at = 0.0
        self.trouble: str | None = None  # why reposts and quotes are going without that text

    def note(self, post: Post) -> None:
        attached = (post.attached or "")[:_LONGEST_TEXT]
        self._contents[post.id] = _Content(post.text[:_LONGEST_TEXT], attached, post.quoted, post.attached_from)

    def forget(self, uri: str) -> None:
        self._contents.pop(uri, None)

    def fetch(self, uris: Sequence[str]) -> None:
        """Ask for those not yet known. Capture waits meanwhile, so it gives up after `patience` and then rests."""
        if time.monotonic() < self._retry_at:
            return
        self.trouble, deadline = None, time.monotonic() + self._settings.patience
        try:
            for batch in batches([uri for uri in dict.fromkeys(uris) if uri not in self._contents], BATCH):
                if time.monotonic() > deadline:
                    raise TransientError(f"{self._settings.api} is too slow", "network")
                for _, view in self._appview.posts(batch):
                    if isinstance(post := _first_item(view), Post):
                        self.note(post)
                self._back_off.reset()
        except (TransientError, Refusal) as error:
            self.trouble = f"reposts and quotes of older posts lack their text, as {error}"
            wait = error.wait if isinstance(error, TransientError) else 0
            self._retry_at = time.monotonic() + self._back_off.pause(wait)

    def complete(self, payload: Payload, post: Post) -> Payload:
        """Add what is known of the post that this one reposts or quotes."""
        original = self._contents.get(post.original or "")
        quoted_id = original.quoted if original else post.quoted
        quoted = self._contents.get(quoted_id or "")
        if not (original or quoted):
            return payload
        attached = original.attached if original else ""
        added = [text for text in (quoted.text, quoted.attached) if text not in attached] if quoted else []
        joined = "\n".join(filter(None, [attached, *added]))
        credits = credit(quoted_id, None, quoted.credits if quoted else None)  # an address names its author
        return payload._replace(
            text=original.text if original else None, attached=joined or None, attached_from=credits
        )


class Selection:
    """Picks the frames to report. When the server filters, each frame's author is checked again here."""

    def __init__(self, originals: Originals, context: SourceContext, *, sees_everyone: bool) -> None:
        self._originals, self._context, self._sees_everyone = originals, context, sees_everyone
        self._followed: frozenset[str] = frozenset()
        self._since: dict[str, int] = {}
        self._began: int | None = None
        self._synced = FIFOCache[str, int](_SYNCS_KEPT)

    def follow(self, accounts: frozenset[str], moment: int) -> None:
        self._followed, self._began = accounts, self._began or moment
        self._since = {account: self._since.get(account, moment) for account in accounts}

    def payloads(self, frames: Sequence[Frame]) -> list[Payload]:
        read = [payload for frame in frames if self._is_due(frame) and (payload := self._read(frame))]
        # The API is asked only for the sake of posts that will be kept.
        referring = [(payload, post) for payload in read if (post := payload.post) and (post.original or post.quoted)]
        self._originals.fetch([post.original or post.quoted or "" for post in self._heard(referring)])
        return [self._originals.complete(payload, payload.post) if payload.post else payload for payload in read]

    def _heard(self, posts: Sequence[tuple[Payload, Post]]) -> Iterator[Post]:
        """Those that the follow set or the sample brings."""
        context = self._context
        for window, pairs in groupby(posts, lambda pair: pair[0].time // span(context.window_seconds)):
            payloads, group = zip(*pairs, strict=True)
            parties = Parties.of([payload.accounts for payload in payloads], [post.id for post in group])
            yield from compress(group, parties.heard(np.arange(len(group)), self._followed, context, window)[1])

    def _is_due(self, frame: Frame) -> bool:
        """Leave out what came before an account was chosen, which a cursor that is set early also brings."""
        since = self._began if self._sees_everyone or not frame.account else self._since.get(frame.account)
        return since is not None and frame.time >= since

    def _read(self, frame: Frame) -> Payload | None:
        if frame.kind == "sync":
            self._synced[frame.account] = frame.time
        item = _first_item(frame.raw)  # if it is unusable, the pipeline rejects it again and records why
        if isinstance(item, Deletion) and item.id:
            self._originals.forget(item.id)
        if frame.kind != "create":
            subject = frame.account if self._sees_everyone and frame.account else None
            return Payload(frame.time, frame.raw, subject=subject)
        if frame.account in self._synced and _written_before(frame, self._synced[frame.account] - _FRESH):
            return None
        if not isinstance(item, Post):
            return Payload(frame.time, frame.raw, (frame.account,))
        if item.kind != "repost":
            self._originals.note(item)
        return Payload(frame.time, frame.raw, accounts_of(item), post=item)


def _first_item(raw: bytes) -> object:
    with suppress(Unusable):
        return next(iter(parse_record(raw)), None)
    return None


def _written_before(frame: Frame, moment: int) -> bool:
    """Tell an old post from a new one, since after a sync an account's whole history is sent again."""
    try:
        return parse_time(msgspec.json.decode(frame.raw)["payload"]["record"]["createdAt"]) < moment
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError, Unusable):
        return False
