"""Keyed pseudonyms. One key gives an account the same pseudonym in every table, mention and export."""

import hmac
import os
import re
from collections.abc import Callable, Set

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.forgetting.names import SHORTEST_UNMARKED
from pipeline.store import files
from policy_state.errors import EarshotError

KEY_VARIABLE = "EARSHOT_PSEUDONYM_KEY"
_SHORTEST_KEY = 16

_PIECES = re.compile(
    r"""(?P<post>at://[^\s<>"]*\w)
    | (?P<link>(?:https?://|www\.|(?<![\w@.-])(?:[a-z0-9-]+\.)+[a-z]{2,}/)[^\s<>"]*[\w/])
    | (?P<did>did:[a-z]+:[\w.:%-]*\w)
    | (?P<mark>@|\uff20|(?<![\w/])/?u/)(?P<mention>(?!did:)(?u:\w)+(?:[.@-]\w+)*)
    | (?P<email>(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+)
    | (?P<bare>(?<![\w.-])(?:[\w-]+\.)+bsky\.social)""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_WORDS = re.compile(r"\w+"), re.compile(r"\w+(?:[.-]\w+)+")


def read_key(key_file: str | None) -> bytes:
    """Never from a flag, which the shell's history and the list of processes would show."""
    text = files.read(key_file) if key_file else os.fsencode(os.environ.get(KEY_VARIABLE, ""))
    key = text.removeprefix(b"\xef\xbb\xbf").strip()
    if len(key) < _SHORTEST_KEY:
        raise EarshotError(
            f"Pseudonyms need a secret key of at least {_SHORTEST_KEY} characters, in "
            f"{key_file or f'{KEY_VARIABLE} or a --key-file'}. `openssl rand -hex 32` makes one."
        )
    return key


class Pseudonyms:
    """The names of `accounts` are caught in a text even without an @."""

    def __init__(self, key: bytes, accounts: Set[str]) -> None:
        self._key = key
        self._names = {account.lower() for account in accounts if len(account) >= SHORTEST_UNMARKED}

    @property
    def fingerprint(self) -> str:
        """Tells whether two exports share a key, and nothing of the key."""
        return self._code("key", "")

    def account(self, account: str) -> str:
        return self._code("user", account)

    def post(self, post: str) -> str:
        """A post's id leads straight to its author."""
        return self._code("post", post)

    def text(self, text: str) -> str:
        text = _PIECES.sub(self._piece, text)
        for words in reversed(_WORDS):
            if not self._names.isdisjoint(words.findall(text.lower())):
                # Not its pseudonym: a name that is also a common word would give that away.
                text = words.sub(lambda word: "[account]" if word[0].lower() in self._names else word[0], text)
        return text

    def rows(self, rows: pa.Table) -> pa.Table:
        return pa.table({name: self._column(name, rows[name].combine_chunks()) for name in rows.column_names})

    def _column(self, name: str, values: pa.Array) -> pa.Array:
        match name:
            case "author" | "target" | "account":
                return _mapped(values, self.account)
            case "id" | "original":
                return _mapped(values, self.post)
            case "text" | "cause":
                # No name spans a space, and there are far fewer distinct words than words.
                words = pc.split_pattern(values.fill_null(""), " ")
                return pc.binary_join(pa.ListArray.from_arrays(words.offsets, _mapped(words.values, self.text)), " ")
        return values

    def _piece(self, match: re.Match[str]) -> str:
        if match["mention"]:
            return match["mark"] + self.account(match["mention"].lower())
        if match["post"]:
            return self.post(match[0])
        if match["link"]:
            return self._code("link", match[0])  # any link may lead to a profile, a shortened one included
        return self.account(match["did"] or match[0].lower())

    def _code(self, kind: str, value: str) -> str:
        return f"{kind}_{hmac.digest(self._key, f'{kind}:{value}'.encode(), 'sha256')[:10].hex()}"


def _mapped(values: pa.Array, function: Callable[[str], str]) -> pa.Array:
    encoded = values.dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
