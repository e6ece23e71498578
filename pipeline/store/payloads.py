"""Whose words and names a platform's payload holds, read from the payload itself, whatever the platform.

Posts and accounts are given as credits: a post's id, or an account's after @.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.names import SHORTEST_UNMARKED
from transforms.parse.platforms.mastodon import full_name
from transforms.posts import TEXTS

NO_HANDLE = "handle.invalid"  # Bluesky's for every account that has none

_WORDS = ("text", "full_text", "content", "description")
_POST_PARTS = ("text", "full_text", "content", "record", "value")
_IDS = ("id_str", "id", "did", "uri")
_AUTHORS = ("author_id", "user_id_str", "author", "user", "account")
_HANDLES = ("acct", "screen_name", "username", "handle")  # Mastodon's `username` lacks the server, so `acct` is first
_USERS_OWN = ("record", "value")  # on Bluesky, whatever the poster's client chose to write
_LONGEST_MENTION = 254  # a handle is a domain name

_TOKEN = re.compile(r"(?:at|https?)://[\w.:%~@/-]+|did:[\w.:%-]+|[\w-]+", re.ASCII)
_ID = re.compile(r'(?:id|id_str|author|account|user)\\?"\s*:\s*\\?"?([\w.:%@-]+)', re.ASCII)
_ADDRESS = [re.compile(rf'"{key}"\s*:\s*"([^"]+)') for key in ("did", "collection", "rkey")]
_OWN_ID = re.compile(
    r'\s*\{(?:\s*"data"\s*:\s*\{)?[^{]*?"(?:id|uri)"\s*:\s*"?([\w.:%~/-]+)'
)  # before any object within
_ESCAPE = re.compile(r"\\[nrt]")


def carried(payloads: pa.ChunkedArray) -> pa.Array:
    """For each payload, the posts and profiles whose words it holds. One with a single text holds only its own."""
    texts = pc.count_substring_regex(payloads, f'"(?:{"|".join(_WORDS)})"')
    return _for_each(pc.if_else(pc.greater(texts, 1), payloads, None), _carried)


def named(records: pa.ChunkedArray) -> pa.Array:
    """For each record that would not parse, all that could be the id of a post or an account whose words it holds."""
    return _for_each(records, _named)


def post_in(record: str) -> str | None:
    """The id of the post that a record which would not parse is of, if that can be made out."""
    if all(parts := [pattern.search(record) for pattern in _ADDRESS]):  # Jetstream gives a post's address in parts
        return "at://" + "/".join(part[1] for part in parts if part)
    return found[1] if (found := _OWN_ID.match(record)) else None


def signed_post_in(record: str) -> tuple[str, str] | None:
    """The same with its author, if the record is whole enough to tell."""
    author = (post := post_in(record)) and author_of(post, record)
    return (post, author) if post and author else None


def author_of(post: str, payload: str) -> str | None:
    """The author of a post that the payload includes."""
    return next(filter(None, (_author(each) for each in _objects(payload) if _id(each) == post)), None)


def vouched_handles(payload: str) -> set[tuple[str, str]]:
    """The accounts that the platform itself gives by both id and handle."""
    pairs = ((_id(each), _first(each, _HANDLES)) for each in _objects(payload, skipping=_USERS_OWN))
    return {(account, handle.lower()) for account, handle in pairs if account and isinstance(handle, str)}


def mentions(payload: str) -> Iterator[tuple[str, str]]:
    """The ids that a Bluesky post says that it mentions, each with the name that it shows. These can be false."""
    for record in _objects(payload):
        with suppress(AttributeError, KeyError, TypeError, UnicodeError):  # it has none, or is of another shape
            text = record["text"].encode()
            for facet in record["facets"]:
                start, end = facet["index"]["byteStart"], facet["index"]["byteEnd"]
                shown = text[start:end].decode(errors="replace") if 0 <= start < end <= start + _LONGEST_MENTION else ""
                if shown.startswith("@") and "." in shown:
                    yield from ((each["did"], shown[1:].lower()) for each in facet["features"] if "did" in each)


def _for_each(texts: pa.ChunkedArray, credits_in: Callable[[str], Iterable[str]]) -> pa.Array:
    encoded = texts.combine_chunks().dictionary_encode()  # the posts of one page share its payload
    return pa.array([list(set(credits_in(text))) for text in encoded.dictionary.to_pylist()], TEXTS).take(
        encoded.indices
    )


def _carried(payload: str) -> Iterator[str]:
    for each in _objects(payload):
        if (name := _id(each)) and _first(each, _POST_PARTS):
            yield from (name, f"@{_author(each) or ''}")  # a bare @ says that it may be anybody's
        elif name and _first(each, _HANDLES) and "description" in each:
            yield f"@{name}"


def _author(post: dict[str, Any]) -> str | None:
    """As the run names it. On Mastodon that is name@server, since each server has its own numbers."""
    author = _first(post, _AUTHORS)
    if isinstance(author, dict) and isinstance(name := author.get("acct"), str):
        return full_name(name, str(author.get("url") or _first(post, ("uri", "url")))) or _id(author)
    return _id(author)


def _id(value: Any) -> str | None:
    """The id of a post or an account that is given whole, or by its id alone."""
    value = _first(value, _IDS) if isinstance(value, dict) else value
    return str(value) if isinstance(value, str | int) else None


def _named(record: str) -> Iterator[str]:
    record = _ESCAPE.sub(" ", record).replace("\\/", "/")
    for token in _TOKEN.findall(record):
        if len(token) >= SHORTEST_UNMARKED:
            yield from (token, f"@{token}")
    # A shorter id could be any number, so it counts only as an id's value or as a cell of a line of text.
    cells = [] if record.lstrip().startswith("{") else [cell.strip('" ') for cell in re.split("[,;\t]", record)]
    for name in [*_ID.findall(record), *(cell for cell in cells if " " not in cell)]:
        yield from (name, f"@{name}")
    yield from filter(None, [post_in(record)])


def _objects(payload: str, skipping: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Every JSON object in a payload, but for those under the keys to skip."""
    waiting = []
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        waiting.append(msgspec.json.decode(payload))
    for value in waiting:
        if isinstance(value, dict):
            yield value
            waiting += [item for key, item in value.items() if isinstance(item, dict | list) and key not in skipping]
        elif isinstance(value, list):
            waiting += value


def _first(values: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((values[key] for key in keys if values.get(key)), None)
