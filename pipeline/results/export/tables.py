"""The tables as an export gives them: with handles and links, and without whoever must be left out or hidden."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.export.pseudonyms import IDENTIFYING, Pseudonyms
from pipeline.results.methods import amendments_of
from pipeline.results.profiles import Profiles
from pipeline.results.sources import SOURCE_COLUMNS, sources_of, without_accounts
from pipeline.store.erasure import without
from pipeline.store.names import Names
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES, conform, table_of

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

    run: RunDirectory
    summary: Summary
    profiles: Profiles
    left_out: set[str]  # the ids and handles of accounts
    pseudonyms: Pseudonyms | None

    def columns(self, table: str, *, raw: bool) -> dict[str, str]:
        """Each with its meaning."""
        meanings = SOURCE_COLUMNS
        if table != "sources":
            meanings = {field.name: field.metadata[b"description"].decode() for field in TABLES[table]}
        dropped = {*(IDENTIFYING if self.pseudonyms else ()), *(() if raw and self.summary.mode == "live" else ["raw"])}
        return {name: text for name, text in (meanings | _ADDED.get(table, {})).items() if name not in dropped}

    def rows(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = Names(self.left_out) if self.left_out else None
        for rows in self._stored(table, columns):
            kept = without(table, rows, names) if names else rows
            chosen = self._with_added(table, kept).select(columns)
            yield self.pseudonyms.rows(chosen) if self.pseudonyms else chosen

    def accounts(self, accounts: Sequence[str]) -> list[str]:
        kept = [account for account in accounts if account not in self.left_out]
        return [self.pseudonyms.account(account) for account in kept] if self.pseudonyms else kept

    def text(self, text: str) -> str:
        text = self.profiles.unnamed(text) if self.left_out else text
        return self.pseudonyms.text(text) if self.pseudonyms else text

    def _stored(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        if table == "sources":
            yield without_accounts(sources_of(self.run, self.summary, self.profiles), self.left_out)
        elif table == "profiles":
            yield self.profiles.of(self._followed())
        elif table == "amendments":  # with files by their names alone
            changes = amendments_of(self.run, self.summary)
            yield table_of(table, [(start, name, *map(_as_json, values)) for start, name, *values in changes])
        elif "raw" in columns or table != "posts":
            yield from batches(self.run, self.summary, table)
        else:  # payloads are most of a run's bytes
            for rows in batches(self.run, self.summary, table, [name for name in TABLES[table].names if name != "raw"]):
                yield conform(table, rows)

    def _followed(self) -> pa.Array:
        accounts: set[str] = set()
        for rows in batches(self.run, self.summary, "exposure", ["account"]):
            accounts.update(rows["account"].unique().to_pylist())
        return pa.array(sorted(accounts), pa.string())

    def _with_added(self, table: str, rows: pa.Table) -> pa.Table:
        if table == "posts":
            rows = rows.append_column("handle", self.profiles.handles(rows["author"]))
            return rows.append_column("url", self.profiles.post_urls(rows))
        if table == "profiles":
            withheld = pa.array(self.profiles.withheld, pa.string())
            return rows.append_column("withheld", pc.is_in(rows["account"], withheld))
        return rows
