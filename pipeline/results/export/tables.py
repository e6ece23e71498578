"""The tables as an export gives them: with handles and links, without whoever is withheld, and under pseudonyms."""

import hmac
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.methods import methods_paragraph
from pipeline.results.profiles import Withheld, reads_wishes, source_type
from pipeline.results.protocol import StudyProtocol, protocol_of
from pipeline.results.ranking import RANKING_COLUMNS, ranking_of, without_withheld
from pipeline.results.snapshot import Snapshot, is_on
from pipeline.store import files
from pipeline.store.erasure import without
from pipeline.store.names import SHORTEST_UNMARKED
from pipeline.store.run import accounts_heard
from pipeline.store.tables import TABLES, conform, holding, meanings, table_of, with_values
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
                return _mapped(values, self.account)
            case Holds.POST:
                return _mapped(values, self.post)
            case Holds.LINKS:
                return _mapped(values, self._link)
        # No name spans a space, and there are far fewer distinct words than words.
        words = pc.split_pattern(values.fill_null(""), " ")
        hidden = pa.ListArray.from_arrays(words.offsets, _mapped(words.values, self.text), mask=values.is_null())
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


def _mapped(values: pa.Array, function: Callable[[str], str]) -> pa.Array:
    encoded = values.dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


_as_json = partial(json.dumps, ensure_ascii=False)
_ADDED = {
    "posts": {
        "handle": "The author's handle, if known.",
        "url": "Its page on the platform; for a repost, the original's.",
    },
    "profiles": {"url": "Its page on the platform.", "withheld": "Whether it asks not to be shown in public."},
}


@dataclass(frozen=True)
class Exported:
    """A run, and how it is to be exported."""

    snapshot: Snapshot
    key: bytes | None = None  # for pseudonyms
    include_withheld: bool = False
    only: str | None = None  # the named topic to which the posts and the sources are limited

    @cached_property
    def withheld(self) -> Withheld:
        return self.snapshot.withheld()

    @cached_property
    def left_out(self) -> Withheld:
        return Withheld() if self.include_withheld else self.withheld

    @property
    def asks_first(self) -> bool:
        """Whether an account is shown only once its wish is known."""
        return not self.include_withheld and reads_wishes(self.snapshot.summary)

    @cached_property
    def pseudonyms(self) -> Pseudonyms | None:
        if not self.key:
            return None
        distinct = self.snapshot.distinct
        # An account that was only ever answered is often named by a plain word, like @senate.
        answered = {name for name in distinct("posts", "target") if not name.isalpha()}
        names = distinct("accounts", "account") | distinct("posts", "author") | answered
        return Pseudonyms(self.key, names, self.snapshot.profiles.owners)

    @cached_property
    def protocol(self) -> StudyProtocol:
        """The study's, without the names that the export leaves out or hides."""
        protocol = protocol_of(self.snapshot)
        if self.key and (parameters := protocol.settings.get("set")):  # a policy's parameters may list accounts
            protocol = replace(protocol, settings=protocol.settings | {"set": dict.fromkeys(parameters, "[hidden]")})
        return protocol.with_names_hidden(self.text)

    @cached_property
    def paragraph(self) -> str:
        only = self.only and self.text(self.only)
        return methods_paragraph(
            self.snapshot, self.protocol, left_out=self.left_out, pseudonyms=self.pseudonyms, only=only
        )

    def columns(self, table: str, *, raw: bool) -> dict[str, str]:
        """Each with its meaning."""
        own = RANKING_COLUMNS if table == "sources" else meanings(table)
        dropped = IDENTIFYING if self.key else () if raw and source_type(self.snapshot.summary) else ("raw",)
        return {name: text for name, text in (own | _ADDED.get(table, {})).items() if name not in dropped}

    def rows(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """At least one batch, which may be empty."""
        return (self._shown(table, rows, columns) for rows in self._stored(table, columns))

    def rows_of_a_run(self, table: str) -> Iterator[pa.Table]:
        """With a run's own columns, and the profile of everyone who appears in it."""
        hidden = [*IDENTIFYING, *holding(table, Holds.CREDITS)] if self.pseudonyms else []
        columns = [name for name in TABLES[table].names if name not in hidden]
        if table != "profiles":
            return self.rows(table, columns)
        snapshot = self.snapshot
        accounts = accounts_heard(snapshot.run, snapshot.summary) | snapshot.distinct("accounts", "account")
        latest = snapshot.profiles.latest.filter(pc.field("account").isin(pa.array(accounts, pa.string())))
        return iter([self._shown(table, latest, columns)])

    def accounts(self, accounts: Sequence[str]) -> list[str]:
        kept = [account for account in accounts if account not in self.left_out]
        return [self.pseudonyms.account(account) for account in kept] if self.pseudonyms else kept

    def text(self, text: str) -> str:
        text = self.left_out.unnamed(text)
        return self.pseudonyms.text(text) if self.pseudonyms else text

    def _shown(self, table: str, rows: pa.Table, columns: Sequence[str]) -> pa.Table:
        rows = rows.filter(is_on(rows, self.only)) if self.only and table == "posts" else rows
        rows = without(table, rows, self.left_out.names) if self.left_out and table in TABLES else rows
        if table == "posts" and "url" in columns:
            rows = self.snapshot.with_links(rows)
        elif table == "profiles":
            asks = [account in self.snapshot.profiles.opted_out for account in rows["account"].to_pylist()]
            rows = rows.append_column("withheld", pa.array(asks, pa.bool_()))
        return self.pseudonyms.rows(rows.select(columns)) if self.pseudonyms else rows.select(columns)

    def _stored(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        snapshot, profiles = self.snapshot, self.snapshot.profiles
        if table == "sources":
            ranked = without_withheld(ranking_of(snapshot, self.only), self.left_out)
            yield with_values(ranked, "name", _mapped(ranked["name"].combine_chunks(), self.left_out.unnamed))
        elif table == "profiles":
            yield profiles.of(pa.array(sorted(snapshot.distinct("exposure", "account")), pa.string()))
        elif table == "amendments":  # with files by their names alone
            changes = protocol_of(snapshot).amendments
            yield table_of(table, [(start, name, *map(_as_json, values)) for start, name, *values in changes])
        elif table == "accounts" and self.asks_first:  # that an account was a candidate can tell what it writes about
            for rows in snapshot.batches(table):
                yield rows.filter(pc.or_(pc.equal(rows["how"], "seed"), profiles.have_labels(rows["account"])))
        else:  # payloads are most of a run's bytes, so they are read only if they are wanted
            wanted = [name for name in TABLES[table].names if name != "raw" or name in columns]
            yield from (conform(table, rows) for rows in snapshot.batches(table, wanted))
