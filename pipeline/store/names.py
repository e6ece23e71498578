"""Find an account's id or handle in text, without harming longer names or ordinary words."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from policy_state.accounts import hash_texts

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


def recognise(digests: Collection[int], texts: Iterable[str], accounts: Iterable[str] = ()) -> set[str]:
    """The names with these hashes that occur in the texts or among the accounts."""
    joined = _SPACE_IN_JSON.sub(" ", "\n".join(texts))
    words = {word for pattern in (_WORD, _HYPHENATED, _COMPOUND) for word in pattern.findall(joined)}
    candidates = list({*words, *map(str.lower, words), *accounts})
    found = np.isin(hash_texts(candidates), np.fromiter(digests, np.uint64))
    return {candidates[index] for index in np.flatnonzero(found)}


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
    """The ids and handles to erase. `others` are accounts that stay, though one of the names is a part of theirs."""

    def __init__(self, names: Collection[str], others: Collection[str] = ()) -> None:
        self.names = sorted(names, key=lambda name: (-len(name), name))
        self._others = others
        # At most eight neighbours on each side are looked at, which keeps the time linear in a text's length.
        self._pattern = re.compile(
            rf"(?<!{_LETTER})(?P<before>(?:{_LETTER}++[.-]){{0,8}}?)(?P<name>{'|'.join(map(re.escape, self.names))})"
            rf"(?!{_LETTER})(?P<after>(?:[.@-]{_LETTER}++){{0,8}})",
            re.IGNORECASE,
        )

    def erased(self, text: str) -> str:
        """Without the names, and without whatever `RT @name` or `QT @name` goes on to quote."""

        def replace(match: re.Match[str]) -> str:
            return match["before"] + ERASED + self.erased(match["after"]) if self._names_it(match) else match[0]

        cleaned = self._pattern.sub(replace, text)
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
        matches = self._pattern.finditer(_SPACE_IN_JSON.sub(" ", raw))
        return any(
            self._names_it(match) or (self._is_whole(match) and _follows(_ACCOUNT_KEY, match)) for match in matches
        )

    def in_record(self, record: str) -> bool:
        """A record that would not parse has no structure to go by, so even a short name counts anywhere."""
        return any(map(self._is_whole, self._pattern.finditer(_SPACE_IN_JSON.sub(" ", record))))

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


def _follows(pattern: re.Pattern[str], match: re.Match[str]) -> bool:
    return pattern.search(match.string, max(0, match.start() - _LOOK_BACK), match.start()) is not None
