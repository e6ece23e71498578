"""What a keyword is compared with: a message's prose in one plain spelling, and apart from it the message's links."""

import functools
import html
import re
import unicodedata
from collections.abc import Iterable

import regex

from transforms.classify.words import ENTITY

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no space between words, and Korean none before particles.
# U+30FC only lengthens the letter before it, whatever its script.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30fa\u3400-\u9fff\uac00-\ud7af\uff66-\uff9f\U00020000-\U000323af"
# A character that continues a word, in the syntax of the `regex` module's version 1.
LETTER = rf"[[\p{{L}}\p{{N}}\p{{Mn}}\p{{Mc}}_]--[{_UNSPACED}]]"
# Ends a text, so that no phrase runs on into the next.
BREAK = " \0 "

# A link stops where Chinese or Japanese begins, since no space need follow it there.
_NAME = rf"[^\W{_UNSPACED}]"
_REST_OF_LINK = rf"[!-~]*+(?:{_NAME}[!-~]*+)*+"
_URL = re.compile(rf"https?://({_REST_OF_LINK})")  # a pattern that begins with plain letters is found much faster
_URL_IN_ANY_CASE = re.compile(rf"(?i:https?)://({_REST_OF_LINK})")
_MENTION = re.compile(rf"@(?:(?:[0-9A-Za-z_-]{{1,63}}+\.){{1,8}}[a-z]{{2,63}}(?![0-9A-Za-z])|{_NAME}+|\w+)")
# Without a scheme, "flood.then" may just lack a space. So a link needs www, a path, a common ending, or
# three parts that are not initials as in "U.S.flood".
_ENDINGS = "com|org|net|gov|edu|info|io|app|social|news|tv|ly|eu|uk|de|fr|ru|jp|br|ca|au|nl|ch|pl"
_LABEL = r"[0-9A-Za-z-]{1,63}+\."
_BARE_LINK = re.compile(
    rf"(?<![0-9A-Za-z-])(?:(?i:www)\.[0-9A-Za-z]|(?:{_LABEL}){{1,8}}(?:[a-z]{{2,24}}/|(?:{_ENDINGS})(?![0-9A-Za-z]))"
    rf"|(?:{_LABEL}){{2,8}}(?<!\..\.)[a-z]{{2,24}}(?![0-9A-Za-z])){_REST_OF_LINK}"
)
_DOT_IN_A_WORD = re.compile(r"\.(?<=[0-9A-Za-z]\.)(?:[a-z]{2}|(?<=WWW\.))")

_TAG = re.compile("#([^\\s#]{1,140})")
_JOINT = regex.compile(r"(?<=\p{Ll}\p{M}?)(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll})|(?<=\p{L})(?=\d)|(?<=\d)(?=\p{L})")
_FLAG = re.compile("[\U0001f1e6-\U0001f1ff]{2}")
# Tag characters are invisible too, but they are all that tells Scotland's flag from England's.
INVISIBLE = regex.compile("(?V1)[\\p{Default_Ignorable_Code_Point}--[\U000e0020-\U000e007f]]")
# The accents of Latin, Greek and Cyrillic, the points of Hebrew, and the vowels and elongation of Arabic.
_ACCENT = regex.compile("(?V1)[[\\p{Mn}&&[\u0300-\u036f\u0590-\u06ff]]\u0640]")

# I is the capital of both i and Turkish's dotless i, so all of them must be one letter.
_ALIKE = str.maketrans(
    dict.fromkeys("\u0131\u0130", "i")
    | dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'")
    | dict.fromkeys("\u2010\u2011", "-")
)
_LOOSELY_ALIKE = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "œ": "oe", "æ": "ae", "\u2013": "-", "\u2212": "-"}
    # Arabic's forms of alef, yeh, kaf and heh, which keyboards and writers interchange.
    | dict(zip("\u0671\u0649\u06cc\u06a9\u0629\u06d5", "\u0627\u064a\u064a\u0643\u0647\u0647", strict=True))
)


class Spelling(dict[int, str]):
    """Removes the differences that a keyword ignores. It is a table for `str.translate`, filled as it is used."""

    def __init__(self, *, loose: bool) -> None:
        self.loose = loose

    def __missing__(self, code: int) -> str:
        """Unicode's NFKC_Casefold of one character, and with `loose` its base letter."""
        character = chr(code).translate(_ALIKE)
        plain = INVISIBLE.sub("", unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", character).casefold()))
        if len(plain) > 1 and unicodedata.category(character).startswith("S"):
            plain = character  # or "Flood" with a trademark sign would become the word "floodtm"
        if self.loose and plain != "\u0439":  # Russian's short i is a letter of its own
            plain = _ACCENT.sub("", unicodedata.normalize("NFD", plain)).translate(_LOOSELY_ALIKE)
        self[code] = unicodedata.normalize("NFC", plain)
        return self[code]

    def plain(self, text: str) -> str:
        """A text or a keyword in the one spelling in which they are compared."""
        if text.isascii():
            return text.lower()
        text = self._unusual.sub(self._translated, unicodedata.normalize("NFC", text))
        return unicodedata.normalize("NFC", text.casefold())

    @functools.cached_property
    def _unusual(self) -> re.Pattern[str]:
        """Runs of the characters that need more than `casefold`, which is far faster than `translate`."""
        changed = "".join(c for c in _changeable() if c <= "\uffff" and self[ord(c)] != c.casefold())
        one = f"[{changed}\U00010000-\U0010ffff]"
        return re.compile(f"{one}{one}*")

    def _translated(self, run: re.Match[str]) -> str:
        # A flag is two letters, so the flags of Germany and Sweden side by side would hold that of Spain.
        return _FLAG.sub(_padded, run[0].translate(self))

    def read(self, text: str) -> tuple[str, list[str]]:
        """A message's prose, and its links without their scheme.

        If some words could also be taken apart, as in #FloodWarning, the prose is followed by that second reading.
        """
        links: list[str] = []
        if "://" in text:
            parts = _URL.split(text)
            if len(parts) // 2 < text.count("://"):
                parts = _URL_IN_ANY_CASE.split(text)
            text, links = " ".join(parts[::2]), parts[1::2]
        if "&" in text:
            text = ENTITY.sub(_decoded, text)
        if "@" in text or "\uff20" in text:
            text = _MENTION.sub(" ", text.replace("\uff20", "@"))
        if _DOT_IN_A_WORD.search(text):
            links += _BARE_LINK.findall(text)
            text = _BARE_LINK.sub(" ", text)
        if text.isascii() and not self.loose:
            return text.lower(), links
        apart = text.replace("\u200b", " ").replace("\u200c", " ")
        if self.loose:
            apart = _TAG.sub(_tag_apart, apart.replace("\uff03", "#")).replace("_", " ")
        return self.plain(text if apart == text else text + BREAK + apart), links

    def sieve(self, clues: Iterable[str]) -> str:
        """An RE2 pattern for raw texts. It finds all in whose prose or links one of the clues occurs, and few others.

        Those hold a clue in some case, or else something that `read` might turn into part of one.
        """
        clues = sorted(set(clues))
        letters = set("".join(clues))
        disguises = [c for c in _changeable() if self[ord(c)] != _simply_folded(c) and letters & set(self[ord(c)])]
        vanishing = [c for c in _changeable() if not self[ord(c)]] + ["\U000e0000-\U000e0fff"]
        patterns = [f"(?i:{'|'.join(map(_escaped, clues))})", _ENTITY_FOR_A_LETTER]
        patterns.append(f"[{_escaped(disguises + _composing())}]")
        if letters:
            patterns.append(f"(?i:[{_escaped(sorted(letters))}])[{''.join(vanishing)}]")
        return "|".join(patterns)


def clue_in(phrase: str) -> str:
    """The longest part of a plain phrase that a text must spell out to match it. It may be empty."""
    parts: list[str] = regex.split(r"(?V1)[\s*'&<>.#_\-\P{ccc=0}]", phrase)
    return max(parts, key=len)


# Any but &amp;, &lt; and &gt;, which are common and which no clue holds.
_ENTITY_FOR_A_LETTER = r"&(?:#|\w{4}|[^agl\W]|a[^m]|[gl][^t])\w{0,8};"


@functools.cache
def _changeable() -> list[str]:
    """Every character but the ASCII ones and Hangul's syllables that `Spelling` may change."""
    everything = "".join(map(chr, [*range(0x80, 0xAC00), *range(0xF900, 0x1FC00), *range(0x2F800, 0x2FB00)]))
    found = regex.findall(r"[\p{NFKD_QC=N}\p{Changes_When_Casefolded}\p{Default_Ignorable_Code_Point}]", everything)
    return sorted({*found, *_ACCENT.findall(everything), *map(chr, _ALIKE), *map(chr, _LOOSELY_ALIKE)})


@functools.cache
def _composing() -> list[str]:
    """Characters that may merge with the one before into another."""
    composes = regex.compile(r"\p{NFC_QC=M}")
    found = composes.findall("".join(map(chr, [*range(0x300, 0x3100), *range(0x11000, 0x17000)])))
    return [*found, *(c for c in _changeable() if composes.match(unicodedata.normalize("NFKC", c)))]


def _simply_folded(character: str) -> str | None:
    """The letter that RE2 takes this one for when it ignores case."""
    folded = character.casefold()
    return folded if len(folded) == 1 else None


def _escaped(characters: Iterable[str]) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)


def _decoded(entity: re.Match[str]) -> str:
    return "&" if entity[0] == "&amp;" else html.unescape(entity[0])


def _padded(flag: re.Match[str]) -> str:
    return f" {flag[0]} "


def _tag_apart(tag: re.Match[str]) -> str:
    return " " + _words_of_tag(tag[1])


@functools.lru_cache(maxsize=10_000)
def _words_of_tag(tag: str) -> str:
    return str(_JOINT.sub(" ", tag))
