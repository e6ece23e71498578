"""Mastodon statuses and streaming frames.

Each server numbers accounts and posts for itself, so an account is known as name@server. A post keeps its number,
which is all that a reply or a deletion gives of it, and is told from another server's by its author.
"""

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from transforms.parse.platforms import Id, Item, attachment, decoder, distinct, head_count, required_id
from transforms.parse.times import parse_time
from transforms.parse.values import identifier, post_reference
from transforms.posts import Deletion, Parsed, Post, Profile, credit

# Servers sanitise a status down to a few plain tags, so patterns are enough.
_BREAK = re.compile(r"<br\s*/?>|</(?:p|li|blockquote|pre|h\d)>", re.IGNORECASE)
_SERVER = re.compile(r"https?://([^/]+)")
_TAG = re.compile(r"<[^<>]*>")
_LINK = re.compile(r"""<a href="([^"<>]+)"[^<>]*>(?!\s*[#@])""")  # mentions and hashtags are links too


def full_name(acct: str, url: str) -> str | None:
    """An account as name@server. A server leaves its own name out of `acct`, so then `url` must give it."""
    if "@" in acct:
        return acct.lower()
    server = _SERVER.match(url)
    return server and f"{acct}@{server[1]}".lower()


class _Account(msgspec.Struct, gc=False):
    id: Id = None
    acct: str | None = None  # without the server, if that is the one that was read
    url: str | None = None
    display_name: str | None = None
    note: str | None = None
    followers_count: Any = None
    bot: bool | None = None
    noindex: bool | None = None

    def address(self, fallback_url: str | None = None) -> str | None:
        """name@server; None for a record that was stripped of the server."""
        return self.acct and full_name(self.acct, self.url or fallback_url or "")


class _Part(msgspec.Struct, gc=False):
    """A link card, an image or a hashtag."""

    url: str | None = None
    name: str | None = None
    title: str | None = None
    description: str | None = None


class _Quote(msgspec.Struct, gc=False):
    quoted_status: "_Status | None" = None
    quoted_status_id: Id = None


class _Status(msgspec.Struct, gc=False):
    id: Id
    account: _Account
    created_at: Id = None
    content: str | None = None
    spoiler_text: str | None = None
    in_reply_to_id: Id = None
    in_reply_to_account_id: Id = None
    reblog: "_Status | None" = None
    language: str | None = None
    tags: list[_Part] | None = None
    card: _Part | None = None
    media_attachments: list[_Part] | None = None
    quote: _Quote | None = None
    mentions: list[_Account] | None = None
    uri: str | None = None
    url: str | None = None

    def author(self) -> str | None:
        return self.account.address(self.uri or self.url) or identifier(self.account.id)

    def answered(self) -> str | None:
        """The account that a reply is to, which is its own author or one that it mentions."""
        number = identifier(self.in_reply_to_account_id)
        if number is None or self.author() == identifier(self.account.id):
            return number
        if number == identifier(self.account.id):
            return self.author()
        return next((each.address() for each in self.mentions or [] if identifier(each.id) == number), None)

    def text(self) -> str:
        return f"{self.spoiler_text or ''}\n{plain_text(self.content or '')}".strip()

    def attached(self) -> list[str | None]:
        card = self.card or _Part()
        return [card.title, card.description, *(medium.description for medium in self.media_attachments or [])]


class _Frame(msgspec.Struct):
    event: str
    # A status comes as JSON within a string, unless a client undid that.
    payload: str | int | dict[str, Any] | None = None


_decode_status = decoder(_Status, "language tags card media_attachments quote mentions display_name note bot noindex")


def read_status(raw: bytes) -> list[Item]:
    return _items(_decode_status(raw))


def read_frame(raw: bytes) -> list[Item]:
    frame = msgspec.json.decode(raw, type=_Frame)
    if frame.event == "delete":
        return [Deletion(required_id(frame.payload, "id"), None)]
    if frame.event != "update":
        return []
    return read_status(frame.payload.encode() if isinstance(frame.payload, str) else msgspec.json.encode(frame.payload))


def plain_text(markup: str) -> str:
    """The text of a status's HTML."""
    return html.unescape(_TAG.sub("", _BREAK.sub("\n", markup)))


def _items(status: _Status) -> list[Item]:
    post_id, author = required_id(status.id, "id"), required_id(status.author(), "author")
    shown = status.reblog or status
    quote = shown.quote or _Quote()
    quoted = quote.quoted_status
    post = Post(
        post_id,
        author,
        shown.text(),
        parse_time(status.created_at),
        language=shown.language,
        links=distinct([*map(html.unescape, _LINK.findall(shown.content or "")), (shown.card or _Part()).url]),
        hashtags=distinct(tag.name for tag in shown.tags or []),
        quoted=post_reference(quoted.id if quoted else quote.quoted_status_id),
        attached=attachment(shown.attached() + ([quoted.text(), *quoted.attached()] if quoted else [])),
        attached_from=credit(identifier(quoted.id), quoted.author()) if quoted else None,
    )
    accounts: list[tuple[str | None, _Account]] = [(author, status.account)]
    if status.reblog:
        post = post._replace(kind="repost", target=shown.author(), original=identifier(shown.id))
        accounts.append((post.target, shown.account))
    elif status.in_reply_to_account_id or status.in_reply_to_id:
        post = post._replace(kind="reply", target=status.answered(), parent=post_reference(status.in_reply_to_id))
    return [post, *(_profile(id, account, post.time) for id, account in accounts if id and account.acct)]


def _profile(account_id: str, account: _Account, time: int) -> Profile:
    description = plain_text(account.note or "").strip() or None
    labels = distinct(["bot" if account.bot else None, "noindex" if account.noindex else None])
    followers = head_count(account.followers_count)
    return Profile(account_id, account.acct, account.display_name or None, description, followers, labels, time)


def keep_to_servers(
    deletions: list[Deletion], pieces: Iterable[tuple[str, str, Callable[[], Iterator[Parsed]]]]
) -> list[Deletion]:
    """Give a deletion the author that it means, if another server in the recording uses its number too.

    A deletion gives only a number, but its file tells which server was read. Each of `pieces` is a part of a file: its
    format, its file's name, and a function that reads it.
    """
    numbers = {deletion.id for deletion in deletions if deletion.id and not deletion.account}
    readers = [(name, read) for format, name, read in pieces if numbers and format == "mastodon"]
    server_of = {name: _server(next(read(), Parsed())) for name, read in dict(reversed(readers)).items()}
    if len(set(server_of.values()) - {None}) < 2:
        return deletions

    deleted_on = defaultdict[str | None, list[str | None]](list)
    holders = defaultdict[str | None, set[tuple[str | None, str]]](set)  # of each number: its servers and authors
    for file, read in readers:
        server, wanted = server_of[file], pa.array(numbers, pa.string())
        for block in read():
            for deletion in block.deletions:
                deleted_on[deletion.id].append(server)
            is_named = pc.field("id").isin(wanted) | pc.field("original").isin(wanted) | pc.field("quoted").isin(wanted)
            for post in block.posts.filter(is_named).to_pylist():
                quoted = (post["attached_from"] or [""])[-1].removeprefix("@")
                for name, author in [("id", post["author"]), ("original", post["target"]), ("quoted", quoted)]:
                    holders[post[name]].update([(server, author)] if author else [])

    found = []
    for deletion in deletions:
        server = deleted_on[deletion.id].pop() if deleted_on[deletion.id] and not deletion.account else None
        own = {(place, author) for place, author in holders[deletion.id] if place in (server, None)}
        if server is None or own == holders[deletion.id]:
            found.append(deletion)
        else:  # if the recording lacks the post, it gets the id that a live study would have given it
            meant = [Deletion(deletion.id, author) for author in sorted({author for _, author in own})]
            found += meant or [Deletion(f"{server}/{deletion.id}", None)]
    return found


def _server(block: Parsed) -> str | None:
    """The server that was read, which leaves its own name out of its own accounts' handles."""
    profiles = block.profiles.to_pylist()
    servers = {row["account"].partition("@")[2] for row in profiles if "@" not in (row["handle"] or "@")} - {""}
    return servers.pop() if len(servers) == 1 else None
