"""A row of a table as a post, once it is settled which column holds what."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any

from transforms.parse.identifiers import Rounded, filled, handle, identifier, zero_filled
from transforms.parse.kinds import inferred_kind, named_kind, written_as
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import DateOrder, parse_time
from transforms.posts import POSTS, Post

Row = Mapping[Any, Any]  # by column name; a role that has no column is looked up as None

# Where an id is optional, databases and `fillna` put these for none.
_NO_ID = frozenset(["0", "0.0", "-1", "-1.0"])
_OPTIONAL_IDS = ("original", "parent", "reposted_id", "replied_id")


@dataclass(frozen=True)
class Layout:
    columns: Mapping[str, str]  # role -> column; the roles are those of `columns.USUAL_NAMES`
    date_order: DateOrder | None = None
    zone: tzinfo = UTC
    rounded: frozenset[str] = frozenset()  # the roles whose long ids lost their last digits
    account_ids: Mapping[str, str] = field(default_factory=dict)  # by handle, for targets given only as handles
    escaped_breaks: bool = False  # twarc-csv writes a line break as a backslash and an n
    canonical: bool = False  # Earshot's own columns, whose accounts are taken as they are

    @property
    def needed(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    def post(self, row: Row) -> Post:
        column = self.columns.get
        time = parse_time(self.time_cell(row), self.date_order, self.zone)
        text = _text(row.get(column("text")))
        if self.canonical:
            author, kind = identifier(row.get(column("author"))), named_kind(row.get(column("kind"))) or "post"
            target = None if kind == "post" else self._target_id(row, "target", None)
        else:
            author = self._account(*self.author(row))
            kind, target_id, target_handle = self.relation(row)
            target = self._account(target_id, target_handle)
            fuller = ("original_long_text", "original_text", "long_text") if kind == "repost" else ("long_text",)
            text = next(filter(None, (_text(filled(row.get(column(role)))) for role in fuller)), text)
            text = text.replace("\\n", "\n") if self.escaped_breaks else text
        if author is None:
            raise Unusable("it has no author")
        original = self._exact(row, "original") if kind == "repost" else None
        post_id = self._exact(row, "id") or _content_id(author, time, text, target, original)
        return Post(post_id, author, text, time, kind, target, original)

    def time_cell(self, row: Row) -> Any:
        time = row.get(self.columns["time"])
        if "date" not in self.columns:
            return time
        return f"{row.get(self.columns['date'])} {time} {row.get(self.columns.get('offset')) or ''}"

    def author(self, row: Row) -> tuple[str | None, str | None]:
        """The id and the handle, as far as the row gives them."""
        return identifier(row.get(self.columns.get("author_id"))), handle(row.get(self.columns.get("author")))

    def relation(self, row: Row) -> tuple[str, str | None, str | None]:
        """The kind, then the target's id and handle."""
        cells = {role: filled(row.get(name)) for role, name in self.columns.items()}
        cells.update({role: None for role in _OPTIONAL_IDS if str(cells.get(role)) in _NO_ID})
        written, written_name = written_as(str(cells["text"]))
        kind = named_kind(cells.get("kind")) or inferred_kind(cells, written)
        if kind == "post":
            return kind, None, None
        role = "reposted" if kind == "repost" else "replied"
        if not (cells.get(role) or cells.get(f"{role}_id")):
            role = "target"
        name = handle(cells.get(role) or (written_name if written == kind else None))
        if "author_id" not in self.columns or cells.get(f"{role}_id") is None:
            return kind, None, name  # an id would never match authors known only by handle
        target_id = self._target_id(row, f"{role}_id", name)
        return kind, target_id.split("/")[2] if target_id and target_id.startswith("at://") else target_id, name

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


CANONICAL = Layout({name: name for name in POSTS.names[:7]}, canonical=True)


def _content_id(*parts: str | int | None) -> str:
    """For a row with no trustworthy id, so that only true repeats are merged."""
    return "row-" + hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).hexdigest()


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise Unusable(f"the text is {quoted(value)}, not a string")
    return "" if value is None or value != value else str(value)
