"""One module a platform. Each turns the bytes of one of its JSON records into what the record holds.

This module has what they share.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import msgspec

from transforms.parse.json_text import shallow
from transforms.parse.problems import Unusable
from transforms.parse.values import identifier
from transforms.posts import Deletion, Loss, Post, Profile

T = TypeVar("T")

# A page may hold good posts and bad ones, so a bad one is an item like the others.
Item = Post | Deletion | Loss | Profile | Unusable
Id = str | int | float | None


def decoder(kind: type[T], extras: str = "") -> Callable[[bytes], T]:
    """Make a function that decodes a record into a struct, though it has been through R, pandas or a database.

    R writes {} for an empty list, and [] for an empty object, so empty fields count as absent. `extras` names the
    fields that a post can do without: if the record still does not fit, they are left out rather than the post.
    """
    exact = msgspec.json.Decoder(kind, strict=False).decode

    def decode(raw: bytes) -> T:
        try:
            return exact(raw)
        except msgspec.ValidationError:
            record = shallow(raw)
        try:
            return exact(msgspec.json.encode(_without(record, ())))
        except msgspec.ValidationError:
            return exact(msgspec.json.encode(_without(record, extras.split())))

    return decode


def _without(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_without(element, names) for element in value]
    if not isinstance(value, dict):
        return value
    return {key: _without(part, names) for key, part in value.items() if key not in names and part not in ({}, [])}


def required_id(value: object, what: str) -> str:
    text = identifier(value)
    if text is None:
        raise Unusable(f"it has no {what}")
    return text


def distinct(texts: Iterable[str | None]) -> list[str] | None:
    """Each text once, without the empty ones; None if that leaves none."""
    return list(dict.fromkeys(filter(None, texts))) or None


def attachment(texts: Iterable[str | None]) -> str | None:
    """A post's `attached` text, from its parts."""
    return "\n".join(dict.fromkeys(filter(None, texts))) or None


def head_count(value: object) -> int | None:
    """A number of followers, if the value is one."""
    if type(value) is int and 0 <= value < 10**15:
        return value
    digits = str(value).removesuffix(".0")
    return int(digits) if len(digits) < 16 and digits.isdecimal() else None
