"""Make a post of a table's row, once it is settled which column holds what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any

from transforms.parse.columns import Cells, Tool
from transforms.parse.platforms import Item, attachment, head_count
from transforms.parse.platforms.mastodon import plain_text
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import DateOrder, parse_time, zone_of
from transforms.parse.values import (
    Rounded,
    bare,
    content_id,
    filled,
    handle,
    identifier,
    links_in,
    owner_of,
    post_reference,
    storable,
    unpacked,
    within,
    words_in,
    writer_of,
    zero_filled,
)
from transforms.posts import KINDS, POSTS, Deletion, Post, Profile, credit

Row = Mapping[Any, Any]  # by column name

KIND_WORDS = {
    spelling: kind
    for kind, spellings in {
        "post": "post tweet original status quote quoted quotetweet submission toot mention mentions update",
        "repost": "repost reposted retweet retweeted rt reblog boost share forward forwarded",
        "reply": "reply replied_to replies_to reply_to comment",
    }.items()
    for spelling in spellings.split()
}
_ANY_POST = ("post", "tweet", "status", "toot")  # some tools call replies and reposts so, too
FLAG_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"], False),
}
# For each kind: the role that says yes or no, the roles that only this kind fills, and X's word for it.
_EVIDENCE = {
    "repost": ("is_repost", ("original", "reposted_id", "reposted"), re.compile(r"type\W+retweeted")),
    "reply": ("is_reply", ("parent", "replied_id", "replied"), re.compile(r"type\W+replied_to")),
}
_REFERENCE_ROLES = {"retweeted": "original", "replied_to": "parent", "quoted": "quoted"}
# A handle may go on as @name@server or @name.example.org.
_LEADING = re.compile(r"\s*(RT ?)?@(\w+(?:@[\w.-]*\w|(?:-\w+)*(?:\.[a-z0-9-]+)*\.[a-z]{2,}\b)?)")
# Where an id is optional, databases, `fillna` and R put these for none.
NO_ID = frozenset(["0", "0.0", "-1", "-1.0", "[]", "{}", "list()", "False", "FALSE", "false"])
_OPTIONAL_IDS = ("original", "parent", "reposted_id", "replied_id", "root", "quoted")
# The fields to take where a cell holds a whole account or post.
_ID_FIELDS = ("id_str", "id", "did", "user_id", "channel_id", "chat_id")
_HANDLE_FIELDS = ("username", "screen_name", "userName", "acct", "handle", *_ID_FIELDS, "name")
_POST_FIELDS = ("id_str", "id", "uri", "reply_to_msg_id", "message_id")
_ATTACHED_ROLES = ("attached", "card_title", "card_description", "alt_text", "quoted_text")


@dataclass(frozen=True)
class Layout:
    """How the rows of one table are read."""

    columns: Mapping[str, str]  # role -> column; the roles are those of `columns.USUAL_NAMES`, and the tool's own
    date_order: DateOrder | None = None
    zone: tzinfo = UTC
    tool: Tool | None = None
    rounded: frozenset[str] = frozenset()  # the roles whose long ids lost their last digits
    accounts: Mapping[str, str] = field(default_factory=dict)  # by another name that some rows use for them
    unnamed: frozenset[str] = frozenset()  # the kinds that the `kind` column has no word for
    threaded: bool = False  # a thread's id is that of its first post, so any other post in it is a reply
    scope: str | None = None  # where ids are unique only in a file or a chat, what is put before this file's
    html: bool = False  # the texts are Mastodon's HTML
    canonical: bool = False  # Earshot's own columns, whose accounts are taken as they are

    @property
    def needed(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    @property
    def name(self) -> str | None:
        return self.tool.name if self.tool else None

    def cells(self, row: Row) -> Cells:
        """A row's cells by role, without its tool's quirks."""
        cells = {role: row.get(name) for role, name in self.columns.items()}
        for step in self.tool.steps if self.tool else ():
            step.apply(cells)
        if "date" in cells:
            cells["time"] = f"{cells['date']} {cells['time']}"
        if not self.canonical:
            cells.update({role: None for role in _OPTIONAL_IDS if role in cells and str(cells[role]) in NO_ID})
        return cells

    def items(self, row: Row) -> list[Item]:
        """A row's post, then its author's profile if the row has one; or why the row is of no use."""
        try:
            cells = self.cells(row)
            if self.canonical:
                return [self._post(cells, identifier(cells["author"]))]
            account_id, name = self.author(cells)
            post = self._post(cells, self._account(account_id, name))
            return [post, *_profiles(cells, post, account_id, name)]
        except Unusable as problem:
            return [problem]

    def with_account(self, notice: Item) -> Item:
        """A notice that stands among the rows, with its account spelled as their authors are."""
        if self.canonical or not isinstance(notice, Deletion | Profile) or notice.account is None:
            return notice
        name = notice.account if "author" not in self.columns else handle(notice.account)
        return notice._replace(account=self._account(None, name) or notice.account)

    def author(self, cells: Cells) -> tuple[str | None, str | None]:
        """The author's id and handle, as far as the row gives them."""
        account_id, name = _named(cells, "author")
        found = identifier(account_id), handle(name)
        if not any(found) and (cell := filled(cells.get("author_id")) or filled(cells.get("author"))):
            raise Unusable(f"the author {quoted(cell)} is neither an id nor a handle")
        return found

    def relation(self, row_cells: Cells) -> tuple[str, str | None, str | None]:
        """The post's kind, then its target's id and handle."""
        cells = {role: filled(cell) for role, cell in row_cells.items()}
        leading = _LEADING.match(str(cells["text"]))
        written = leading and ("repost" if leading[1] else "reply")
        kind = self._kind(cells, written)
        if kind == "post":
            return kind, None, None
        role = "reposted" if kind == "repost" else "replied"
        if not (cells.get(role) or cells.get(f"{role}_id")):
            role = "target"
        cells[f"{role}_id"], cells[role] = _named(cells, role)
        other = cells.get("original" if kind == "repost" else "parent")
        # A post's address names its author, who is the target wherever the address stands.
        if did := next(filter(None, map(owner_of, (cells[f"{role}_id"], cells[role], other))), None):
            return kind, did, None if owner_of(cells[role]) else handle(cells[role])
        name = handle(cells[role] or writer_of(other) or (leading[2] if leading and written == kind else None))
        if "author_id" not in cells or cells[f"{role}_id"] is None:
            return kind, None, name  # an id would never match authors known only by handle
        return kind, self._target_id(cells, f"{role}_id", name), name

    def _kind(self, cells: Cells, written: str | None) -> str:
        """What the `kind` column says, unless that is only "a post" and the row has more to say."""
        named, said = named_kind(cells.get("kind")), word(cells.get("kind"))
        if named in ("repost", "reply"):
            return named
        for kind, (flag, signs, reference) in _EVIDENCE.items():
            if cells.get(flag) is not None:
                found = FLAG_WORDS.get(word(cells[flag]), False)
            elif named and not (said in _ANY_POST and kind in self.unnamed):
                found = False
            elif "references" in cells:
                found = bool(reference.search(str(cells["references"])))
            elif any(sign in cells for sign in signs):
                found = any(cells.get(sign) for sign in signs)
            else:  # a leading "RT @name" or "@name" speaks for a kind that no column covers
                found = written == kind and (said, kind) != ("post", "reply")
                found |= kind == "reply" and self.threaded and str(cells["root"]) not in ("None", str(cells.get("id")))
            if found:
                return kind
        return "reply" if "kind" not in cells and (cells.get("target") or cells.get("target_id")) else "post"

    def _post(self, cells: Cells, author: str | None) -> Post:
        time = parse_time(bare(cells["time"]), self.date_order, zone_of(cells.get("offset"), self.zone) or self.zone)
        if self.canonical:
            kind = named_kind(cells.get("kind")) or "post"
            target = None if kind == "post" else self._target_id(cells, "target", None)
            text, target = _text(cells["text"]), owner_of(target) or target
        else:
            kind, target_id, target_handle = self.relation(cells)
            text, target = self._fullest_text(cells, kind), self._account(target_id, target_handle)
            cells = cells | _referenced(cells["references"]) if "references" in cells else cells
        if author is None:
            raise Unusable("it has no author")
        original = self._reference(cells, "original") if kind == "repost" else None
        languages = words_in(cells.get("language"))
        return Post(
            id=self._scoped(cells, self._exact(cells, "id")) or content_id(author, time, text, target, original),
            author=author,
            text=text,
            time=time,
            kind=kind,
            target=target,
            original=original,
            language=languages[0] if languages else None,
            links=links_in(cells.get("links")),
            hashtags=words_in(cells.get("hashtags")),
            parent=self._reference(cells, "parent") if kind == "reply" else None,
            root=self._reference(cells, "root") if kind == "reply" else None,
            quoted=self._reference(cells, "quoted"),
            attached=attachment([_optional_text(cells[role]) for role in _ATTACHED_ROLES if role in cells]),
            attached_from=words_in(cells.get("attached_from")) or self._credit(cells),
        )

    def _credit(self, cells: Cells) -> list[str] | None:
        """Whose words a row quotes."""
        if not _optional_text(cells.get("quoted_text")):
            return None
        account_id, name = _named(cells, "quoted_author")
        return credit(self._reference(cells, "quoted"), self._account(post_reference(account_id), handle(name)))

    def _fullest_text(self, cells: Cells, kind: str) -> str:
        fuller = ("original_long_text", "original_text", "long_text") if kind == "repost" else ("long_text",)
        text = next(filter(None, (_text(filled(cells.get(role))) for role in fuller)), None) or _text(cells["text"])
        if self.html:
            text = plain_text(text).strip()
        title = _optional_text(cells.get("title"))
        # Beside a reply, a title is its thread's.
        return f"{title}\n{text}".strip() if title and kind != "reply" and not text.startswith(title) else text

    def _account(self, account_id: str | None, name: str | None) -> str | None:
        if account_id and name and "author_id" not in self.columns:
            return name
        found = account_id or name
        return self.accounts.get(found or "", found)

    def _reference(self, cells: Cells, role: str) -> str | None:
        """The id of another post, from its id, its web address or the whole post."""
        if cells.get(role) is None:
            return None
        found = post_reference(unpacked(within(cells[role], _POST_FIELDS)))
        if found is None or (role in self.rounded and zero_filled(found)):
            return None
        if found.startswith("at://") and not owner_of(found):  # a web address has the handle in place of the DID
            name, _, rest = found.removeprefix("at://").partition("/")
            return f"at://{self.accounts.get(name, name)}/{rest}"
        return self._scoped(cells, storable(found))

    def _scoped(self, cells: Cells, post_id: str | None) -> str | None:
        if self.scope is None or post_id is None:
            return post_id
        return f"{chat_of(cells) or self.scope}:{post_id}"

    def _target_id(self, cells: Cells, role: str, name: str | None) -> str | None:
        """A rounded id rejects its row, unless the handle is there or the user was told of the whole column."""
        return self._exact(cells, role) if name or role in self.rounded else identifier(cells.get(role))

    def _exact(self, cells: Cells, role: str) -> str | None:
        try:
            text = identifier(bare(cells.get(role)))
        except Rounded:
            return None
        return None if text and role in self.rounded and zero_filled(text) else text


CANONICAL = Layout({name: name for name in POSTS.names}, canonical=True)


def word(value: object) -> str:
    """A cell as it is looked up among `KIND_WORDS` and `FLAG_WORDS`."""
    return str(value).strip().lower().replace(" ", "_")


def kind_word(value: object) -> str | None:
    """The kind that a cell names, alone or after one other word; None for anything else.

    >>> kind_word("Replies to"), kind_word("Twitter Retweet"), kind_word("Quote Retweet"), kind_word("like")
    ('reply', 'repost', 'post', None)
    """
    first, _, rest = word(value).partition("_")
    if first in ("no", "not", "non"):
        return None
    return KIND_WORDS.get(word(value)) or ("post" if first == "quote" else KIND_WORDS.get(rest))


def named_kind(value: object) -> str | None:
    """The kind that a cell must name, unless it is empty."""
    if value in KINDS:
        return str(value)
    if filled(value) is None:
        return None
    if (kind := kind_word(value)) is None:
        raise Unusable(f"the kind {quoted(value)} is not post, repost or reply")
    return kind


def chat_of(cells: Cells) -> str | None:
    """The chat or channel in which a row's post is numbered, if the table says."""
    chat = within(filled(cells.get("chat")), _HANDLE_FIELDS)
    return None if chat is None else storable(str(chat).strip().removesuffix(".0"))


def _named(cells: Cells, role: str) -> tuple[Any, Any]:
    """The cells for an account's id and for its handle. An object in either gives its field, and never its type."""
    return within(cells.get(f"{role}_id"), _ID_FIELDS), within(cells.get(role), _HANDLE_FIELDS)


def _profiles(cells: Cells, post: Post, account_id: str | None, name: str | None) -> list[Profile]:
    details = [_optional_text(cells.get("name")), _optional_text(cells.get("description"))]
    followers = head_count(cells.get("followers"))
    if not ((account_id and name) or any(details) or followers is not None):
        return []
    return [Profile(post.author, name, details[0], details[1], followers, None, post.time)]


def _referenced(cell: Any) -> Cells:
    """The ids in X's `referenced_tweets`, by role."""
    references = unpacked(cell)
    found = [each for each in references if isinstance(each, dict)] if isinstance(references, list) else []
    return {_REFERENCE_ROLES.get(str(each.get("type")), ""): each.get("id") for each in found}


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise Unusable(f"the text is {quoted(value)}, not a string")
    return "" if value is None or value != value else str(value)


def _optional_text(cell: object) -> str | None:
    if isinstance(cell, list):
        return attachment([part for part in cell if isinstance(part, str)])
    return cell if isinstance(cell, str) and filled(cell) else None
