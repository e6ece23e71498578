"""A topic as words and phrases to look for, and others that rule a message out."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files
from policy_state.arrays import Floats
from policy_state.errors import EarshotError
from transforms.classify.cleaning import ENTITY, LETTER, clean, fold
from transforms.classify.topics.topic import digest

MAX_KEYWORDS = 2000
MAX_KEYWORD_LENGTH = 200
MATCHED, EXCLUDED, INSIDE_A_WORD = 1.0, 0.5, 0.25

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no space between words, and Korean none before particles.
# U+30FC only lengthens the letter before it, whatever its script.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3005-\u30fa\u3400-\u9fff\uac00-\ud7af\uff66-\uff9f\U00020000-\U000323af]"
_SPACED_LETTER = f"(?!{_UNSPACED}){LETTER}"
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_SEPARATOR = re.compile("[,\uff0c\u3001]")


class Keywords:
    """The scores below `MATCHED` mark the near misses that `earshot preview` shows."""

    threshold = MATCHED
    costly = False

    def __init__(self, keywords: Iterable[str]) -> None:
        entries = {_parse(keyword) for keyword in keywords}
        wanted = sorted(phrase for phrase, excludes in entries if not excludes)
        unwanted = sorted(phrase for phrase, excludes in entries if excludes)
        if not wanted:
            raise EarshotError("The keywords name nothing to look for. Add one without a leading '-'.")
        if len(entries) > MAX_KEYWORDS:
            raise EarshotError(f"There are {len(entries):,} keywords, and the limit is {MAX_KEYWORDS:,}.")
        self.fingerprint = digest("keywords", *wanted, "-", *unwanted)
        self._each = {phrase: _any_of([phrase], whole=True) for phrase in wanted}
        self._wanted = _any_of(wanted, whole=True)
        self._anywhere = _any_of(wanted, whole=False)
        self._unwanted = _any_of(unwanted, whole=True) if unwanted else None
        # An entity or a dotted capital I may turn into any keyword's letter.
        self._sieve = "|".join([*sorted({clue for phrase in wanted for clue in _clues(phrase)}), ENTITY.pattern, "İ"])

    def scores(self, texts: pa.Array) -> Floats:
        # Arrow's regular expressions are fast, but their word boundaries are ASCII: they only sieve.
        candidates = pc.indices_nonzero(pc.match_substring_regex(texts, self._sieve, ignore_case=True))
        scores = np.full(len(texts), -np.inf)
        scores[candidates.to_numpy()] = [self._score(fold(clean(text))) for text in texts.take(candidates).to_pylist()]
        return scores

    def matched(self, texts: pa.Array) -> pa.ListArray:
        hits = zip(texts.to_pylist(), self.scores(texts) >= MATCHED, strict=True)
        bodies = [fold(clean(text)) if hit else "" for text, hit in hits]
        found = [[phrase for phrase, pattern in self._each.items() if pattern.search(body)] for body in bodies]
        return pa.array(found, pa.list_(pa.string()))

    def _score(self, text: str) -> float:
        first = self._anywhere.search(text)
        if first is None:
            return -np.inf
        if not self._wanted.search(text, first.start()):
            return INSIDE_A_WORD
        return EXCLUDED if self._unwanted and self._unwanted.search(text) else MATCHED


def read_keywords(path: str) -> list[str]:
    """One a line, or separated by commas. A line that starts with `#` and a space is a comment; `#tag` is a keyword."""
    if not files.exists(path):
        raise EarshotError(f"--keywords-file: there is no file {path}.")
    try:
        lines = files.read(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise EarshotError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    keywords = []
    for number, line in enumerate(lines, 1):
        uncommented = re.sub(r"(?:^|\s)#+(?:\s.*|$)", "", line)
        for keyword in filter(None, map(str.strip, _SEPARATOR.split(uncommented))):
            try:
                _parse(keyword)
            except EarshotError as error:
                raise EarshotError(f"{path}, line {number}: {error}") from None
            keywords.append(keyword)
    if not keywords:
        raise EarshotError(f"{path} holds no keywords. Write one a line.")
    return keywords


def _parse(keyword: str) -> tuple[str, bool]:
    """The phrase as it is compared, and whether it excludes."""
    if len(keyword) > MAX_KEYWORD_LENGTH:
        raise EarshotError(f"The keyword {keyword[:40]!r}... is over {MAX_KEYWORD_LENGTH} characters long.")
    bare = keyword.strip().strip(_QUOTES)
    if re.match(r"[-*\u2022]\s", bare):
        raise EarshotError(f"{keyword!r} looks like an item of a list. Drop the bullet, or write -word to exclude.")
    phrase = " ".join(fold(bare.removeprefix("-").strip(_QUOTES)).split())
    if not phrase.rstrip("* ") or not phrase.replace("\u200c", "").replace("\u200d", "").isprintable():
        raise EarshotError(f"The keyword {keyword!r} is empty or holds an invisible character. Type it again.")
    if clean(phrase).count(" ") > phrase.count(" "):
        raise EarshotError(f"The keyword {keyword!r} can never match: links and @mentions are removed first.")
    if re.search(r"\s(?:OR|AND|NOT)\s|[;\t|]\s*\w", bare):
        raise EarshotError(f"{keyword!r} looks like several keywords. Separate them by commas; -word excludes.")
    return phrase, bare.startswith("-")


def _any_of(phrases: list[str], *, whole: bool) -> re.Pattern[str]:
    """Phrases are grouped by the boundaries that they need, which are slow to compile."""
    groups = defaultdict(list)
    for phrase in phrases:
        # A boundary means something only beside a letter: `c++`, `#tag` and `vaccin*` bring their own.
        before = f"(?<!{_SPACED_LETTER})" if whole and re.match(_SPACED_LETTER, phrase[0]) else ""
        after = f"(?!{_SPACED_LETTER})" if whole and re.match(_SPACED_LETTER, phrase[-1]) else ""
        groups[before, after].append(r"\s+".join(map(re.escape, phrase.rstrip("*").split())))
    return re.compile("|".join(f"{before}(?:{'|'.join(group)}){after}" for (before, after), group in groups.items()))


def _clues(phrase: str) -> set[str]:
    """RE2 patterns, one of which occurs in any spelling of the phrase."""
    longest = max(re.split("[ ']", phrase.rstrip("*")), key=len)
    spellings = {longest, unicodedata.normalize("NFD", longest)}
    return {"".join(rf"\x{{{ord(character):x}}}" for character in spelling) for spelling in spellings}
