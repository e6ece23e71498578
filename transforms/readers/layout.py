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
    rounded: frozenset[str] = frozenset()  # the roles whose long ids lost their last digits
    account_ids: Mapping[str, str] = field(default_factory=dict)  # by handle, for targets given only as handles
    canonical: bool = False  # Earshot's own columns, whose accounts are taken as they are

    @property
    def needed(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    def post(self, row: Row) -> Post:
        column = self.columns.get
        time = parse_time(self.time_cell(row), self.date_order, self.zone)
        text = _text(row.get(column("text")))
        if self.canonical:
            author, kind = identifier(row.get(column("author"))), _kind(row.get(column("kind"))) or "post"
            target = None if kind == "post" else self._target_id(row, "target", None)
        else:
            author = self._account(*self.author(row))
            kind, target_id, target_handle = self.relation(row)
            target = self._account(target_id, target_handle)
            fuller = ("original_long_text", "original_text", "long_text") if kind == "repost" else ("long_text",)
            text = next(filter(None, (_text(filled(row.get(column(role)))) for role in fuller)), text)
        if author is None:
            raise Unusable("it has no author")
        original = self._exact(row, "original") if kind == "repost" else None
        post_id = self._exact(row, "id") or _content_id(author, time, text)
        return Post(post_id, author, text, time, kind, target, original)

    def time_cell(self, row: Row) -> Any:
        time = row.get(self.columns["time"])
        return f"{row.get(self.columns['date'])} {time}" if "date" in self.columns else time

    def author(self, row: Row) -> tuple[str | None, str | None]:
        """The id and the handle, as far as the row gives them."""
        return identifier(row.get(self.columns.get("author_id"))), handle(row.get(self.columns.get("author")))

    def relation(self, row: Row) -> tuple[str, str | None, str | None]:
        """The kind, then the target's id and handle."""
        cells = {role: filled(row.get(name)) for role, name in self.columns.items()}
        leading = _LEADING.match(str(cells["text"]))
        written_as = None if leading is None else "repost" if leading[1] else "reply"
        kind = _kind(cells.get("kind")) or _inferred_kind(cells, written_as)
        if kind == "post":
            return kind, None, None
        role = "reposted" if kind == "repost" else "replied"
        if not (cells.get(role) or cells.get(f"{role}_id")):
            role = "target"
        name = handle(cells.get(role) or (leading[2] if leading and written_as == kind else None))
        # An id would never match an author who is known only by handle.
        return kind, self._target_id(row, f"{role}_id", name) if "author_id" in self.columns else None, name

    def _account(self, account_id: str | None, name: str | None) -> str | None:
        return account_id or self.account_ids.get(name or "", name)

    def _target_id(self, row: Row, role: str, name: str | None) -> str | None:
        """A rounded id rejects its row, unless the handle is there or the user was told of the whole column."""
        return self._exact(row, role) if name or role in self.rounded else identifier(row.get(self.columns.get(role)))

    def _exact(self, row: Row, role: str) -> str | None:
        try:
            text = identifier(row.get(self.columns.get(role)))
        except Rounded:
            return None
        return None if text and role in self.rounded and zero_filled(text) else text


CANONICAL = Layout({name: name for name in POSTS.names}, canonical=True)


def kind_word(value: object) -> str:
    return str(value).strip().lower().replace(" ", "_")


def _kind(value: object) -> str | None:
    if value in KINDS:
        return str(value)
    if filled(value) is None:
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


def filled(value: Any) -> Any:
    if isinstance(value, str):
        return None if value.strip() in MISSING else value
    return value if value == value else None


def _content_id(author: str, time: int, text: str) -> str:
    """For a row with no trustworthy id, so that only true repeats are merged."""
    return "row-" + hashlib.blake2b(f"{author}\0{time}\0{text}".encode(), digest_size=12).hexdigest()


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise Unusable(f"the text is {quoted(value)}, not a string")
    return "" if value is None or value != value else str(value)
