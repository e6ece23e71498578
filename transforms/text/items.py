"""What a message brings that may be new."""

import re

from transforms.text.cleaning import LETTER, LINK, clean, fold

_REPOST_PREFIX = re.compile(r"\A(?:\s*RT @\w+:?)+")
_WORD = re.compile(LETTER + "+")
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
    normalised = " ".join(_WORD.findall(body) or body.split())
    return [normalised] if normalised else []
