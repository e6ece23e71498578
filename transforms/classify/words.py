"""A message's words, as text and as numbers for trained models, and its items for the novelty reward.

Stored models and studies depend on these exactly. Keywords read a message more closely, in `spelling.py`.
"""

import html
import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

LINK = re.compile(r"https?://\S+", re.IGNORECASE)
_LINK_OR_MENTION = re.compile(r"https?://\S*|@\w+", re.IGNORECASE)
# With its semicolon only: `html.unescape` alone would find a character in "R&regulation".
ENTITY = re.compile(r"&#?[0-9a-zA-Z]{1,8};")

# From Hebrew to Sinhala, vowels are combining marks, which `\w` leaves out.
_VOWEL_SIGNS = "".join(c for c in map(chr, range(0x0590, 0x0E00)) if unicodedata.category(c).startswith("M"))
LETTER = rf"[\w{_VOWEL_SIGNS}]"
_WORD = re.compile(LETTER + "{2,}")
_REPOST_PREFIX = re.compile(r"\A(?:\s*RT @\w+:?)+")
_LETTERS = re.compile(LETTER + "+")
_PUNCTUATION_AFTER_LINKS = ".,;:!?)]}>\"'\u2019\u201d"

_MAX_REMEMBERED = 300_000
_LONGEST_REMEMBERED = 60
# Most occur once, so they would crowd the cache only to be cleaned away.
_JUST_A_LINK_OR_MENTION = r"^(?:https?://[!-~]+|@\w+)$"
_PUNCTUATION = ".,:!?\"'()#"  # at either end of a piece, these change none of its words


def clean(text: str) -> str:
    """The text without its links and @mentions, and with HTML entities decoded."""
    return unescaped(_LINK_OR_MENTION.sub(" ", text) if "@" in text or "://" in text else text)


def unescaped(text: str) -> str:
    """The text with `&amp;` and its like decoded, as the platform would show it."""
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def one_line(text: str) -> str:
    """A post's text as a person should see it in a list."""
    return " ".join(unescaped(text).split())


def fold(text: str) -> str:
    """Remove the differences that a reader ignores: case, the encoding of accents, the shape of apostrophes."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text).replace("\u0130", "i").replace("\u2019", "'").lower()


def words_of(text: str) -> list[str]:
    """The words of two characters or more, as the trained models see them."""
    return _WORD.findall(fold(clean(text)))


def items_of(text: str) -> list[str]:
    """Its distinct links or, failing that, its normalised text; a repost has the items of its original."""
    links = [
        link.replace("&amp;", "&").rstrip(_PUNCTUATION_AFTER_LINKS)
        for link in LINK.findall(text)
        if not link.endswith(("\u2026", "..."))  # cut short by the platform, so it names nothing
    ]
    if links:
        return list(dict.fromkeys(links))
    body = fold(clean(_REPOST_PREFIX.sub("", text)))
    normalised = " ".join(_LETTERS.findall(body) or body.split())
    return [normalised] if normalised else []


class Bags(NamedTuple):
    """The words of many texts, as numbers. Text i has the numbers `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: NDArray[np.int32]
    ids: NDArray[np.int32]

    def where(self, wanted: NDArray[np.bool_]) -> Self:
        kept = np.flatnonzero(wanted)
        return type(self)(np.searchsorted(kept, self.offsets).astype(np.int32), self.ids[kept])

    def counts(self, width: int) -> "csr_array":
        """A row for each text, with its columns in order, so that sums over a row have a fixed order too."""
        from scipy.sparse import csr_array  # slow to import, and keywords have no need of it

        ones = np.ones(len(self.ids), np.float32)
        matrix = csr_array((ones, self.ids.copy(), self.offsets.copy()), shape=(len(self.offsets) - 1, width))
        matrix.sum_duplicates()
        return matrix


class _Memo(dict[str, bytes]):
    def __init__(self, compute: Callable[[str], bytes]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> bytes:
        value = self._compute(key)
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        if len(key) <= _LONGEST_REMEMBERED:
            self[key] = value
        return value


class Encoder:
    """Turns texts into numbers: what `ids_of` says for each of `words_of(text)`.

    No word, link, mention or entity spans a space. So Arrow splits at spaces and finds the distinct pieces, and
    Python cleans only the pieces that it has not met before.
    """

    def __init__(self, ids_of: Callable[[str], Sequence[int]]) -> None:
        by_word = _Memo(lambda word: array("i", ids_of(word)).tobytes())
        self._by_piece = _Memo(lambda piece: b"".join(map(by_word.__getitem__, words_of(piece))))

    def encode(self, texts: pa.Array) -> Bags:
        split = pc.ascii_split_whitespace(texts)
        pieces = split.values.dictionary_encode()
        distinct = pc.ascii_trim(pieces.dictionary, _PUNCTUATION)
        distinct = pc.if_else(pc.match_substring_regex(distinct, _JUST_A_LINK_OR_MENTION), "", distinct)
        packed = pa.array(list(map(self._by_piece.__getitem__, distinct.to_pylist())), pa.binary()).take(pieces.indices)
        # Arrow lays binary values end to end, so its buffer is already the ids of every text in order.
        _, starts, ids = packed.buffers()
        offsets = np.frombuffer(starts, np.int32, len(packed) + 1)[split.offsets.to_numpy()] // 4
        return Bags(offsets, np.frombuffer(ids, np.int32, offsets[-1]))
