"""Read Jetstream's frames, in either protocol, and turn those that concern the study into payloads."""

import time
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import msgspec
import numpy as np
from cachetools import FIFOCache

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import BATCH, COLLECTIONS, AppView
from pipeline.connectors.remote import BackOff, TransientError, batches, span
from pipeline.connectors.searching import Originals
from pipeline.connectors.source import Payload, SourceContext, accounts_of
from transforms.delivery import Parties
from transforms.parse.json_text import decoded
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time
from transforms.posts import Post

_LONGEST_TEXT = 3000  # the platform's limit, which Jetstream does not enforce
_SYNCS_KEPT = 10_000
_FRESH = span(60)  # a record written this shortly before a sync is taken for new


class Frame(NamedTuple):
    """One event, with what its envelope says."""

    time: int
    raw: bytes
    account: str = ""  # empty if it could not be read
    kind: str = ""  # create, update, delete, account, identity or sync; other for another collection
    key: Hashable = None  # the same on every host
    seq: int | None = None  # its number on this host; the old server has none


class Signal(NamedTuple):
    """The server's word about the connection."""

    name: str
    is_error: bool


class _CommitKey(msgspec.Struct, gc=False):
    operation: str = ""
    collection: str = ""
    rkey: str = ""
    rev: str = ""


class _Change(msgspec.Struct, gc=False):
    seq: int = 0  # the relay's
    time: str = ""


class _Envelope(_CommitKey, gc=False):
    payload: "_Envelope | None" = None
    did: str = ""
    seq: int | None = None  # v2
    cursor: int | None = None  # the same number in v1
    time_us: int | None = None
    time: str | None = None
    commit: _CommitKey | None = None
    account: _Change | None = None
    identity: _Change | None = None
    type: str = msgspec.field(default="", name="$type")
    name: str = ""
    error: str = ""


_decode = msgspec.json.Decoder(_Envelope).decode


def read_frame(raw: bytes) -> Frame | Signal:
    """Read the envelope of a message in either protocol. Raises `Unusable`."""
    outer = decoded(_decode, raw)
    event = outer.payload or outer
    if not event.did and (event.error or event.name):
        return Signal(event.error or event.name, bool(event.error))
    time, commit = parse_time(event.time_us or event.time), event.commit or event
    seq = event.seq or event.cursor
    if commit.collection:
        kind = commit.operation if commit.collection in COLLECTIONS else "other"
        return Frame(time, raw, event.did, kind, (event.did, kind, commit.collection, commit.rkey, commit.rev), seq)
    for kind, change in (("account", event.account), ("identity", event.identity)):
        if change:
            return Frame(time, raw, event.did, kind, (event.did, kind, change.seq, change.time), seq)
    return Frame(time, raw, event.did, "sync" if event.type.endswith("#sync") else "other", None, seq)


class Selection:
    """Picks the frames to report, and gives reposts and quotes the text that their records only point to.

    That text is from the latest posts seen, or else from the API. When the server filters, each frame's author is
    checked again here.
    """

    def __init__(self, settings: BlueskySettings, context: SourceContext, appview: AppView) -> None:
        self._settings, self._context, self._appview = settings, context, appview
        self._sees_everyone, self._originals = settings.mode == "unfiltered", Originals(_LONGEST_TEXT)
        self._followed: frozenset[str] = frozenset()
        self._since: dict[str, int] = {}
        self._began: int | None = None
        self._synced = FIFOCache[str, int](_SYNCS_KEPT)
        self._back_off, self._retry_at = BackOff(settings.patience, 2 * settings.patience), 0.0
        self.trouble: str | None = None  # why reposts and quotes are going without their text

    def follow(self, accounts: frozenset[str], moment: int) -> None:
        self._followed, self._began = accounts, self._began or moment
        self._since = {account: self._since.get(account, moment) for account in accounts}

    def payloads(self, frames: Sequence[Frame]) -> list[Payload]:
        read = [payload for frame in frames if self._is_due(frame) and (payload := self._read(frame))]
        # The API is asked only for the sake of posts that will be kept.
        referring = [(payload, post) for payload in read if (post := payload.post) and (post.original or post.quoted)]
        self._fetch([post.original or post.quoted or "" for post in self._heard(referring)])
        return [self._originals.complete(payload, payload.post) if payload.post else payload for payload in read]

    def _fetch(self, uris: Sequence[str]) -> None:
        """Ask for the posts not yet known. Capture waits meanwhile, so it gives up after `patience` and then rests."""
        if time.monotonic() < self._retry_at:
            return
        self.trouble, deadline = None, time.monotonic() + self._settings.patience
        try:
            for batch in batches([uri for uri in dict.fromkeys(uris) if uri not in self._originals.known], BATCH):
                if time.monotonic() > deadline:
                    raise TransientError(f"{self._settings.api} is too slow", "network")
                for _, view in self._appview.posts(batch):
                    if post := Payload(0, view).first_post():
                        self._originals.note(post)
                self._back_off.reset()
        except TransientError as error:
            self.trouble = f"reposts and quotes of older posts lack their text, as {error}"
            self._retry_at = time.monotonic() + self._back_off.after(error)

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
        payload = Payload(frame.time, frame.raw)
        if frame.kind != "create":
            self._originals.forget(payload.items())
            return payload._replace(subject=frame.account if self._sees_everyone and frame.account else None)
        if frame.account in self._synced and _written_before(frame, self._synced[frame.account] - _FRESH):
            return None
        if not (post := payload.first_post()):  # the pipeline rejects it again, and records why
            return Payload(frame.time, frame.raw, (frame.account,))
        self._originals.note(post)
        return Payload(frame.time, frame.raw, accounts_of(post), post=post)


def _written_before(frame: Frame, moment: int) -> bool:
    """Tell an old post from a new one, since after a sync an account's whole history is sent again."""
    try:
        return parse_time(msgspec.json.decode(frame.raw)["payload"]["record"]["createdAt"]) < moment
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError, Unusable):
        return False
