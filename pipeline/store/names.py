"""Find an account's id or handle in text, without harming longer names or ordinary words."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.accounts import hash_texts
from policy_state.arrays import Bools

ERASED = "[forgotten]"
SHORTEST_UNMARKED = 6  # a shorter name could be any word or number, so it counts only where marked as an account

# Not \w, because scripts without spaces run straight into a name.
_LETTER = "[0-9A-Za-z_\u00c0-\u052f]"
_WORD = re.compile(f"{_LETTER}+")
_HYPHENATED = re.compile(f"(?<!{_LETTER}){_LETTER}++(?:-{_LETTER}++)+")
_COMPOUND = re.compile(f"(?:did:[a-z]+:)?{_LETTER}+(?:[.@-]{_LETTER}+)*")
_MARK = re.compile(r"(?:@|://|\.com/|\b(?:u|users?|profile)/)$", re.IGNORECASE)
_ACCOUNT_KEY = re.compile(r'(?:id|id_str|name|author|target|user|handle|acct)\\?"\s*:\s*\\?"?$')
_SPACE_IN_JSON = re.compile(r"\\[nrt]|\\u00[01][0-9a-f]|\\u20[0-6][0-9a-f]")
_REPOSTING = re.compile(rf"\b([RMQ]T @{re.escape(ERASED)}).*", re.DOTALL)
_LOOK_BACK = 32
_FEW = 100  # names that one pattern looks for at once; among more, a text's words are looked up
_MOST_WORDS = 12  # in a name that can be looked up
_JOINER = "[.:@%-]+"
_TOKEN = re.compile(f"{_LETTER}+(?:{_JOINER}{_LETTER}+)*")
_USUAL_NAME = re.compile(f"{_LETTER}+(?:{_JOINER}{_LETTER}+){{0,{_MOST_WORDS - 1}}}")


def recognise(digests: Collection[int], texts: Iterable[str], accounts: Iterable[str] = ()) -> set[str]:
    """The names with these hashes that occur in the texts or among the accounts."""
    joined = _SPACE_IN_JSON.sub(" ", "\n".join(texts))
    words = {word for pattern in (_WORD, _HYPHENATED, _COMPOUND) for word in pattern.findall(joined)}
    candidates = list({*words, *map(str.lower, words), *accounts})
    found = np.isin(hash_texts(candidates), np.fromiter(digests, np.uint64))
    return {candidates[index] for index in np.flatnonzero(found)}


def unforgotten(accounts: Iterable[str], digests: Collection[int]) -> list[str]:
    """The accounts, less those with these hashes."""
    accounts = list(accounts)
    return [each for each, digest in zip(accounts, hash_texts(accounts).tolist(), strict=True) if digest not in digests]


def texts_in(value: Any) -> Iterator[str]:
    """Every string in JSON-like data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from texts_in(item)


def erased(value: Any, digests: Collection[int]) -> Any:
    """JSON-like data without the names that have these hashes."""
    texts = list(texts_in(value))
    items = {item.strip() for text in texts for item in [text, *text.split(",")]}
    found = recognise(digests, texts, items)
    return Names(found, items - found).erased_throughout(value) if found else value


class Names:
    """The ids and handles to erase. `others` are accounts that stay, though one of the names is a part of theirs.

    The time that a text takes does not grow with the number of names.
    """

    def __init__(self, names: Iterable[str], others: Collection[str] = ()) -> None:
        self.names, self._others = set(names), others
        self._lowered = frozenset(map(_lower, self.names))
        self._unusual = [name for name in self._lowered if not _USUAL_NAME.fullmatch(name)]
        self._within = lru_cache(1 << 16)(self._names_within)

    def may_be_in(self, texts: pa.ChunkedArray) -> Bools:
        """A quick test of which texts hold any of the names, which leaves few to look at closely."""
        if len(self.names) > _FEW:
            return np.array([bool(text and self._candidates(text)) for text in texts.to_pylist()], bool)
        pattern = "|".join(re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", name) for name in self.names)
        return np.array(pc.match_substring_regex(texts, pattern, ignore_case=True).fill_null(False), bool)

    def erased(self, text: str) -> str:
        """Without the names, and without whatever `RT @name` or `QT @name` goes on to quote."""

        def replace(match: re.Match[str]) -> str:
            return match["before"] + ERASED + self.erased(match["after"]) if self._names_it(match) else match[0]

        cleaned = self._pattern_for(text).sub(replace, text)
        return text if cleaned == text else _REPOSTING.sub(r"\1", cleaned)

    def erased_throughout(self, value: Any) -> Any:
        """For settings and other JSON-like data, where a name may be a whole value or one of a list with commas."""
        if isinstance(value, str):
            items = (ERASED if item.strip().lower() in self.names else item for item in value.split(","))
            return ERASED if value in self.names else self.erased(",".join(items))
        if isinstance(value, dict):
            return {key: self.erased_throughout(item) for key, item in value.items()}
        return [self.erased_throughout(item) for item in value] if isinstance(value, list) else value

    def in_payload(self, raw: str) -> bool:
        matches = self._pattern_for(raw).finditer(_SPACE_IN_JSON.sub(" ", raw))
        return any(
            self._names_it(match) or (self._is_whole(match) and _follows(_ACCOUNT_KEY, match)) for match in matches
        )

    def in_record(self, record: str) -> bool:
        """A record that would not parse has no structure to go by, so even a short name counts anywhere."""
        return any(map(self._is_whole, self._pattern_for(record).finditer(_SPACE_IN_JSON.sub(" ", record))))

    def _pattern_for(self, text: str) -> re.Pattern[str]:
        return _pattern(self._candidates(text) if len(self.names) > _FEW else self._lowered)

    def _candidates(self, text: str) -> frozenset[str]:
        """Those of the names that stand in a text, which may be JSON, whatever is beside them."""
        text = _lower(f"{text} {_SPACE_IN_JSON.sub(' ', text)}" if "\\" in text else text)
        found = frozenset(name for name in self._unusual if name in text)
        return found.union(*filter(None, map(self._within, _TOKEN.findall(text))))

    def _names_within(self, token: str) -> frozenset[str]:
        words = [word.span() for word in _WORD.finditer(token)]
        parts = (token[start:end] for at, (start, _) in enumerate(words) for _, end in words[at : at + _MOST_WORDS])
        return self._lowered.intersection(parts)

    def _names_it(self, match: re.Match[str]) -> bool:
        return self._is_whole(match) and (len(match["name"]) >= SHORTEST_UNMARKED or _follows(_MARK, match))

    def _is_whole(self, match: re.Match[str]) -> bool:
        """`alice` stands in `@alice-led` and `@alice.Then`, but not in `@alice.bsky.social` or `@alice@host.org`."""
        name, token = match["name"], match[0]
        if token == name:
            return True
        if token in self._others or token.lower() in self._others:
            return False
        if "." in name or "@" in name:
            return not match["before"] and match["after"][1].isupper()
        return not (_follows(_MARK, match) and (token.count(".") > 1 or "@" in token))


@lru_cache(256)
def _pattern(names: frozenset[str]) -> re.Pattern[str]:
    """Finds a name with its neighbours: at most eight on each side, which keeps the time linear in a text's length."""
    any_name = "|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))) or "(?!)"
    return re.compile(
        rf"(?<!{_LETTER})(?P<before>(?:{_LETTER}++[.-]){{0,8}}?)(?P<name>(?i:{any_name}))"
        rf"(?!{_LETTER})(?P<after>(?:[.@-]{_LETTER}++){{0,8}})"
    )


def _lower(text: str) -> str:
    """Letter for letter, as a pattern ignores case: `str.lower` alone makes two characters of İ, and two sigmas."""
    return text.replace("İ", "i").lower().replace("ς", "σ")  # noqa: RUF001


def _follows(pattern: re.Pattern[str], match: re.Match[str]) -> bool:
    return pattern.search(match.string, max(0, match.start() - _LOOK_BACK), match.start()) is not None
