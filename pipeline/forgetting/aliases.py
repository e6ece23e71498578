"""Tables name an account by its id, and mentions by its handle. Raw payloads tie the two together."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

_ID_KEYS = ("id_str", "id", "did")
_HANDLE_KEYS = ("screen_name", "username", "handle")


def ids_with_handles(raw: str) -> set[tuple[str, str]]:
    pairs: set[tuple[str, str]] = set()
    # Anyone can write a record, so one of an unexpected shape ties nothing further.
    with suppress(msgspec.DecodeError, AttributeError, KeyError, TypeError, RecursionError):
        pairs.update(_pairs(msgspec.json.decode(raw)))
    return pairs


def _pairs(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        account = next((value[key] for key in _ID_KEYS if value.get(key)), None)
        # Mastodon's `username` lacks the server, so many accounts share it.
        handle = value.get("acct") or next((value[key] for key in _HANDLE_KEYS if value.get(key)), None)
        if account and isinstance(handle, str):
            yield str(account), handle.lower()
        for facet in value.get("facets") or []:
            yield from _mentioned(facet, value["text"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _pairs(item)


def _mentioned(facet: dict[str, Any], text: str) -> Iterator[tuple[str, str]]:
    """Bluesky marks a mention by the bytes of the text that it covers."""
    shown = text.encode()[facet["index"]["byteStart"] : facet["index"]["byteEnd"]].decode(errors="replace")
    for feature in facet["features"]:
        if "did" in feature and shown.startswith("@") and "." in shown:
            yield feature["did"], shown[1:].lower()
