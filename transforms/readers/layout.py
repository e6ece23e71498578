"""A row of a table as a post, once it is settled which column holds what."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any

from transforms.posts import KINDS, POSTS, Post
from transforms.readers.identifiers import MISSING, Rounded, handle, identifier, zero_filled
from transforms.readers.options import DateOrder
from transforms.readers.problems import Unusable, quoted
from transforms.readers.times import parse_time

Row = Mapping[Any, Any]  # by column name; a role that has no column is looked up as None

KIND_WORDS = {
    word: kind
    for kind, words in {
        "post": "post tweet original status quote quoted quote_tweet quotetweet submission toot mention",
        "repost": "repost reposted retweet retweeted rt reblog boost share",
        "reply": "reply replied_to replies_to reply_to comment",
    }.items()
    for word in words.split()
}
_TRUE = frozenset(["true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"])
_LEADING = re.compile(r"\s*(RT )?@(\w+(?:[.@-]+\w+)*)")


@dataclass(frozen=True)
class Layout:
    columns: Mapping[str, str]  # role -> column; the roles are those of `columns.USUAL_NAMES`
    date_order: DateOrder | None = None
    zone: tzinfo = UTC
    rounded_ids: bool = False
    account_ids: Mapping[str, str] = field(default_factory=dict)  # by handle, for targets given only as handles
    canonical: bool = False  # Earshot's own columns, whose accounts are taken as they are

    def post(self, row: Row) -> Post:
        column = self.columns.get
        time = parse_time(self.time_cell(row), self.date_order, self.zone)
        text = _text(row.get(column("text")))
        if self.canonical:
            author, target = identifier(row.get(column("author"))), identifier(row.get(column("target")))
            kind = _kind(row.get(column("kind"))) or "post"
        else:
            author = self._author(row)
            kind, target_id, target_handle = self.relation(row)
            target = target_id or self.account_ids.get(target_handle or "", target_handle)
        if author is None:
            raise Unusable("it has no author")
        original = None
        if kind == "repost":
            original = _exact(row.get(column("original")))
            text = _text(_filled(row.get(column("original_text")))) or text
        post_id = self._id(row.get(column("id")), author, time, text)
        return Post(post_id, author, text, time, kind, None if kind == "post" else target, original)

    def time_cell(self, row: Row) -> Any:
        time = row.get(self.columns["time"])
        return f"{row.get(self.columns['date'])} {time}" if "date" in self.columns else time

    def relation(self, row: Row) -> tuple[str, str | None, str | None]:
        """The kind, then the target's id and handle as far as the row gives them."""
        cells = {role: _filled(row.get(name)) for role, name in self.columns.items()}
        leading = _LEADING.match(str(cells["text"]))
        written_as = None if leading is None else "repost" if leading[1] else "reply"
        kind = _kind(cells.get("kind")) or _inferred_kind(cells, written_as)
        if kind == "post":
            return kind, None, None
        prefix = "reposted" if kind == "repost" else "replied"
        target_id = identifier(cells.get(f"{prefix}_id") or cells.get("target_id"))
        named = cells.get(prefix) or cells.get("target") or (leading[2] if leading and written_as == kind else None)
        return kind, target_id, handle(named)

    def _author(self, row: Row) -> str | None:
        name = handle(row.get(self.columns.get("author")))
        return identifier(row.get(self.columns.get("author_id"))) or self.account_ids.get(name or "", name)

    def _id(self, cell: object, author: str, time: int, text: str) -> str:
        """A row with no trustworthy id is known by its content, so that only true repeats are merged."""
        given = _exact(cell)
        if given and not (self.rounded_ids and zero_filled(given)):
            return given
        return "row-" + hashlib.blake2b(f"{author}\0{time}\0{text}".encode(), digest_size=12).hexdigest()


CANONICAL = Layout({name: name for name in POSTS.names}, canonical=True)


def kind_word(value: object) -> str:
    return str(value).strip().lower().replace(" ", "_")


def _kind(value: object) -> str | None:
    if value in KINDS:
        return str(value)
    if _filled(value) is None:
        return None
    if kind_word(value) not in KIND_WORDS:
        raise Unusable(f"the kind {quoted(value)} is not post, repost or reply")
    return KIND_WORDS[kind_word(value)]


def _inferred_kind(cells: Row, written_as: str | None) -> str:
    """Columns are believed first. The text speaks only for a kind that no column covers."""
    for kind, flag, signs in (
        ("repost", "is_repost", ("original", "reposted_id", "reposted")),
        ("reply", "is_reply", ("parent", "replied_id", "replied")),
    ):
        if cells.get(flag) is not None:
            if str(cells[flag]).strip().lower() in _TRUE:
                return kind
        elif any(cells.get(sign) for sign in signs) or (
            written_as == kind and not any(sign in cells for sign in signs)
        ):
            return kind
    return "reply" if "kind" not in cells and (cells.get("target") or cells.get("target_id")) else "post"


def _filled(value: Any) -> Any:
    if isinstance(value, str):
        return None if value.strip() in MISSING else value
    return value if value == value else None


def _exact(value: object) -> str | None:
    try:
        return identifier(value)
    except Rounded:
        return None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, dict | list):
        raise Unusable(f"the text is {quoted(value)}, not a string")
    return "" if value is None or value != value else str(value)
