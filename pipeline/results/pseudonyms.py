"""Replace the accounts, post ids and links in an export with keyed hashes, in its columns and inside its texts."""

import hmac
import os
import re
from collections.abc import Callable, Mapping, Set

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files
from pipeline.store.names import SHORTEST_UNMARKED
from pipeline.store.tables import TABLES
from policy_state.errors import EarshotError
from transforms.posts import Holds

KEY_VARIABLE = "EARSHOT_PSEUDONYM_KEY"
_SHORTEST_KEY = 16

# Columns that no pseudonym could make safe, and which are therefore left out.
IDENTIFYING = ("raw", "handle", "name", "description", "followers", "url")

# Each alternative starts at a fixed mark or at the start of a word. So a long word is read once, not from each letter.
_PIECES = re.compile(
    r"""(?P<post>at://[^\s<>"]*\w)
    | (?P<link>(?:https?://|www\.|(?<![\w@.-])(?:[a-z0-9-]+\.)+[a-z]{2,}/)[^\s<>"]*[\w/])
    | (?P<did>did:[a-z]+:[\w.:%-]*\w)
    | (?P<mark>@|\uff20|(?<![\w/])/?u/)(?P<mention>(?!did:)(?u:\w)+(?:[.@-]\w+)*)
    | (?P<email>(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+)
    | (?P<bare>(?<![\w.-])(?:[\w-]+\.)+bsky\.social)""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_WORDS = re.compile(r"\w+"), re.compile(r"\w+(?:[.-]\w+)*")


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
    """Hides names under a key. `accounts` are caught in a text even without an @; `owners` ties handles to them."""

    def __init__(self, key: bytes, accounts: Set[str], owners: Mapping[str, str] | None = None) -> None:
        self._key, self._owners = key, owners or {}
        self._names = {name.lower() for name in (*accounts, *self._owners) if len(name) >= SHORTEST_UNMARKED}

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
        """Rows without `IDENTIFYING` columns. Text in a column that is not known here is taken to hold names."""
        return pa.table(
            {each.name: self._column(_holds(each), rows[each.name].combine_chunks()) for each in rows.schema}
        )

    def _column(self, holds: Holds, values: pa.Array) -> pa.Array:
        if pa.types.is_list(values.type):
            return pa.ListArray.from_arrays(values.offsets, self._column(holds, values.values), mask=values.is_null())
        if not pa.types.is_string(values.type) or holds == Holds.NOTHING:
            return values
        match holds:
            case Holds.OWNER | Holds.ACCOUNT:
                return mapped(values, self.account)
            case Holds.POST:
                return mapped(values, self.post)
            case Holds.LINKS:
                return mapped(values, self._link)
        # No name spans a space, and there are far fewer distinct words than words.
        words = pc.split_pattern(values.fill_null(""), " ")
        hidden = pa.ListArray.from_arrays(words.offsets, mapped(words.values, self.text), mask=values.is_null())
        return pc.binary_join(hidden, " ")

    def _link(self, link: str) -> str:
        return self._code("link", link)  # any link may lead to a profile, a shortened one included

    def _handle(self, handle: str) -> str:
        return self.account(self._owners.get(handle.lower(), handle.lower()))

    def _piece(self, match: re.Match[str]) -> str:
        if match["mention"]:
            return match["mark"] + self._handle(match["mention"])
        if match["post"]:
            return self.post(match[0])
        if match["link"]:
            return self._link(match[0])
        return self.account(match["did"]) if match["did"] else self._handle(match[0])

    def _code(self, kind: str, value: str) -> str:
        return f"{kind}_{hmac.digest(self._key, f'{kind}:{value}'.encode(), 'sha256')[:10].hex()}"


def _holds(column: pa.Field) -> Holds:
    """What a column holds: as it is declared, or else as the first stored column of its name is."""
    declared = [column, *(table.field(column.name) for table in TABLES.values() if column.name in table.names)]
    return next((Holds(each.metadata[b"holds"].decode()) for each in declared if each.metadata), Holds.WORDS)


def mapped(values: pa.Array, function: Callable[[str], str]) -> pa.Array:
    """Apply a function to each text, calling it once for each distinct one."""
    encoded = values.dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
