"""A message's words as trained models see them, and its items as the novelty reward does.

Stored models and studies depend on these exactly. Keywords read a message more closely, in `topics/spelling.py`.
"""

import html
import re
import unicodedata

LINK = re.compile(r"https?://\S+", re.IGNORECASE)
_LINK_OR_MENTION = re.compile(r"https?://\S*|@\w+", re.IGNORECASE)
# With its semicolon only: `html.unescape` alone would find a character in "R&regulation".
ENTITY = re.compile(r"&#?[0-9a-zA-Z]{1,8};")

# From Hebrew to Sinhala, vowels are combining marks, which `\w` leaves out.
_VOWEL_SIGNS = "".join(c for c in map(chr, range(0x0590, 0x0E00)) if unicodedata.category(c).startswith("M"))
LETTER = rf"[\w{_VOWEL_SIGNS}]"
_WORD = re.compile(LETTER + "{2,}")


def clean(text: str) -> str:
    """The text without its links and @mentions, and with HTML entities decoded."""
    text = _LINK_OR_MENTION.sub(" ", text) if "@" in text or "://" in text else text
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def fold(text: str) -> str:
    """Remove the differences that a reader ignores: case, the encoding of accents, the shape of apostrophes."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text).replace("\u0130", "i").replace("\u2019", "'").lower()


def words_of(text: str) -> list[str]:
    """The words of two characters or more, as the trained models see them."""
    return _WORD.findall(fold(clean(text)))


_REPOST_PREFIX = re.compile(r"\A(?:\s*RT @\w+:?)+")
_LETTERS = re.compile(LETTER + "+")
_PUNCTUATION_AFTER_LINKS = ".,;:!?)]}>\"'\u2019\u201d"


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
