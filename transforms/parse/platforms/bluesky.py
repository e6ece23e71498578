"""Bluesky: the events of Jetstream (v1 and v2) and Tap, and the posts, feeds and threads of its API.

A post's time is when the service saw it, since `createdAt` is whatever the poster's client wrote. Tap and a bare
record give no other time, so there `createdAt` is used. The Python SDK saves names in snake case, so both are read.
"""

import msgspec

from transforms.parse.platforms import Id, Item, attachment, decoder, distinct
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.parse.values import content_id, owner_of
from transforms.posts import Deletion, Loss, Post, Profile, credit

_POST = "app.bsky.feed.post"
_REPOST = "app.bsky.feed.repost"


class _Reference(msgspec.Struct, gc=False):
    uri: str


class _Reply(msgspec.Struct, gc=False):
    parent: _Reference
    root: _Reference | None = None


class _Feature(msgspec.Struct, gc=False):
    uri: str | None = None
    tag: str | None = None


class _Facet(msgspec.Struct, gc=False):
    features: list[_Feature] = []


class _Embed(msgspec.Struct, gc=False):
    """Any kind of embed, or a part of one: a link card, an image, a video or a quoted post."""

    uri: str | None = None
    title: str | None = None
    description: str | None = None
    alt: str | None = None
    external: "_Embed | None" = None
    images: "list[_Embed] | None" = None
    items: "list[_Embed] | None" = None  # a gallery's
    media: "_Embed | None" = None  # beside a quote
    record: "_Embed | None" = None
    value: "_Record | None" = None  # the quoted post itself, which only the API gives

    def quote(self) -> "_Embed | None":
        """The quoted post. Lists and feeds are embedded in the same way."""
        inner = self.record and (self.record.record or self.record)
        return inner if inner and f"/{_POST}/" in (inner.uri or "") else None


class _Record(msgspec.Struct, gc=False):
    text: str = ""
    reply: _Reply | None = None
    subject: _Reference | None = None
    langs: list[str] | None = None
    facets: list[_Facet] | None = None
    tags: list[str] | None = None
    embed: _Embed | None = None
    createdAt: Id = None
    created_at: Id = None


class _Commit(msgspec.Struct, gc=False):
    operation: str = ""
    collection: str = ""
    rkey: str = ""
    record: msgspec.Raw = msgspec.Raw(b"null")  # its shape depends on the collection


class _Account(msgspec.Struct, gc=False):
    did: str = ""
    active: bool = True
    status: str | None = None


class _Event(_Commit, gc=False):
    """Jetstream v1 holds the commit in a field; v2 and Tap spread it over the event."""

    did: str = ""
    time_us: Id = None
    time: str | None = None
    commit: _Commit | None = None
    account: _Account | None = None
    name: str | None = None
    action: str = ""  # Tap's word for the operation


class _Frame(msgspec.Struct, gc=False):
    payload: _Event | None = None


class _Tap(msgspec.Struct, gc=False):
    record: _Event | None = None
    identity: _Account | None = None


class _Label(msgspec.Struct, gc=False):
    val: str = ""


class _Actor(msgspec.Struct, gc=False):
    did: str
    handle: str | None = None
    displayName: str | None = None
    display_name: str | None = None
    description: str | None = None
    labels: list[_Label] | None = None


class _View(msgspec.Struct, gc=False):
    """Whatever the API wraps around a post: a feed's entry and its reason, a thread, or the post's own view."""

    uri: str | None = None
    author: _Actor | None = None
    record: _Record | None = None
    embed: _Embed | None = None
    indexedAt: Id = None
    indexed_at: Id = None
    post: "_View | None" = None
    reason: "_View | None" = None
    by: _Actor | None = None
    thread: "_View | None" = None
    parent: "_View | None" = None
    replies: "list[_View] | None" = None
    value: "_View | None" = None  # in a thread that is given as a list


class _Stored(msgspec.Struct, gc=False):
    uri: str
    value: msgspec.Raw


_EXTRAS = "embed facets tags langs root labels displayName display_name description"
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_frame = msgspec.json.Decoder(_Frame).decode
_decode_record = decoder(_Record, _EXTRAS)
_decode_view = decoder(_View, _EXTRAS)
_NO_EMBED = _Embed()


def read_event(raw: bytes) -> list[Item]:
    event = _decode_event(raw)
    return _event_items(event, event.time_us or event.time or "")


def read_frame(raw: bytes) -> list[Item]:
    event = _decode_frame(raw).payload
    return _event_items(event, event.time_us or event.time or "") if event else []


def read_tap(raw: bytes) -> list[Item]:
    tap = msgspec.json.decode(raw, type=_Tap)
    if tap.identity and tap.identity.status == "deleted" and tap.identity.did:
        return [Deletion(None, tap.identity.did)]
    return _event_items(tap.record, None) if tap.record else []


def read_stored(raw: bytes) -> list[Item]:
    """Read a record with its address, as `listRecords` and `getRecord` give it."""
    stored = msgspec.json.decode(raw, type=_Stored)
    if f"/{_POST}/" not in stored.uri and f"/{_REPOST}/" not in stored.uri:
        return []
    return [_post(stored.uri, _owner(stored.uri) or "", _decode_record(bytes(stored.value)), None)]


def read_view(raw: bytes) -> list[Item]:
    """Read a post, a feed's entry or a whole thread. A thread's blocked and deleted posts are only placeholders."""
    items: list[Item] = []
    waiting = [_decode_view(raw)]
    for view in waiting:
        waiting += [inner for inner in (view.thread, view.value, view.parent, *(view.replies or [])) if inner]
        shown = view.post or view
        if shown.uri and shown.author and shown.record:
            try:
                items += _view_items(shown.uri, shown.author, shown.record, shown, view.reason)
            except Unusable as problem:
                items.append(problem)
        elif view.post:
            items.append(Unusable("the post has no address, author or record"))
    return items


def _view_items(uri: str, author: _Actor, record: _Record, view: _View, reason: _View | None) -> list[Item]:
    post, actors = _post(uri, author.did, record, view.indexedAt or view.indexed_at), [author]
    if (quote := (view.embed or _NO_EMBED).quote()) and quote.value:
        attached = attachment([post.attached, quote.value.text, *_attached(quote.value)])
        post = post._replace(attached=attached, attached_from=credit(quote.uri))
    if reason and reason.by:
        actors.append(reason.by)
        post = post._replace(
            id=reason.uri or content_id(reason.by.did, uri),  # older replies do not give the repost's own address
            author=reason.by.did,
            time=parse_time(reason.indexedAt or reason.indexed_at),
            kind="repost",
            target=author.did,
            original=uri,
            parent=None,
            root=None,
        )
    return [post, *(_profile(actor, post.time) for actor in actors if actor.handle)]


def _profile(actor: _Actor, time: int) -> Profile:
    name, labels = actor.displayName or actor.display_name, distinct(label.val for label in actor.labels or [])
    return Profile(actor.did, actor.handle, name, actor.description, None, labels, time)


def _event_items(event: _Event, time: Id) -> list[Item]:
    if event.name == "OutdatedCursor":
        return [Loss(None, "Jetstream no longer held the events since the cursor")]
    # The other statuses are often reversed, and a deletion cannot be.
    if event.account and not event.account.active and event.account.status == "deleted" and event.did:
        return [Deletion(None, event.did)]
    commit = event.commit or event
    operation = commit.operation or event.action
    if commit.collection not in (_POST, _REPOST) or operation not in ("create", "delete"):
        return []
    if not (event.did and commit.rkey):
        raise Unusable("it has no account or no record key")
    uri = f"at://{event.did}/{commit.collection}/{commit.rkey}"
    if operation == "delete":
        return [Deletion(uri, event.did)]
    return [_post(uri, event.did, _decode_record(bytes(commit.record)), time)]


def _post(uri: str, author: str, record: _Record, seen: Id) -> Post:
    """`seen` is None where the format has no time of the service's own."""
    if not author:
        raise Unusable("it has no author")
    time = parse_time(record.createdAt or record.created_at if seen is None else seen)
    if f"/{_REPOST}/" in uri:
        if record.subject is None:
            raise Unusable("the repost does not say what was reposted")
        return Post(uri, author, "", time, "repost", _owner(record.subject.uri), record.subject.uri)
    reply, embed = record.reply, record.embed or _NO_EMBED
    features = [feature for facet in record.facets or [] for feature in facet.features]
    card, quote = (embed.media or embed).external, embed.quote()
    return Post(
        uri,
        author,
        record.text,
        time,
        kind="reply" if reply else "post",
        target=_owner(reply.parent.uri) if reply else None,
        language=record.langs[0] if record.langs else None,
        links=distinct([feature.uri for feature in features] + [card.uri if card else None]),
        hashtags=distinct([feature.tag for feature in features] + (record.tags or [])),
        parent=reply.parent.uri if reply else None,
        root=reply.root.uri if reply and reply.root else None,
        quoted=quote.uri if quote else None,
        attached=attachment(_attached(record)),
    )


def _attached(record: _Record) -> list[str | None]:
    """The texts of a post's link card, images and video, and the tags that are not in its text."""
    media = (record.embed.media or record.embed) if record.embed else _NO_EMBED
    card = media.external or _NO_EMBED
    images = [image.alt for image in media.images or media.items or []]
    return [card.title, card.description, media.alt, *images, " ".join([f"#{tag}" for tag in record.tags or []])]


def _owner(uri: str) -> str | None:
    if not uri.startswith("at://"):
        raise Unusable(f"{quoted(uri)} is not the address of a post")
    return owner_of(uri)
