"""Who a run's accounts are: their handles, their pages on the platform, and whether they ask not to be shown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.connectors.registry import links_for
from pipeline.connectors.source import HIDDEN, Links
from pipeline.results.rows import rows_of
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory

WITHHELD = "[withheld]"

_NO_HANDLE = "handle.invalid"  # what Bluesky gives for an account whose handle does not check out
_NAME = re.compile(r"[a-z0-9]+(?:[.:%-]+[a-z0-9]+)*", re.IGNORECASE | re.ASCII)


class Named(NamedTuple):
    """An account as a reader sees it."""

    label: str  # its @handle, or else its id
    name: str | None = None
    url: str | None = None
    withheld: bool = False


@dataclass(frozen=True)
class Profiles:
    latest: pa.Table  # one row of `profiles` for each account
    owners: dict[str, str]  # the account of every handle that the run has seen, in lower case
    links: Links

    @cached_property
    def withheld(self) -> set[str]:
        """The accounts that ask not to be shown in public."""
        labels = self.latest["labels"].combine_chunks()
        rows = pc.list_parent_indices(labels).filter(pc.equal(pc.list_flatten(labels), HIDDEN))
        return set(self.latest["account"].take(rows).to_pylist())

    @cached_property
    def withheld_names(self) -> set[str]:
        """Their ids, and every handle that they have had."""
        return self.withheld | {handle for handle, account in self.owners.items() if account in self.withheld}

    def of(self, accounts: pa.Array | pa.ChunkedArray) -> pa.Table:
        """A row for each of these accounts, with its `url`. What is not known of it is empty."""
        rows = self.latest.take(self._rows(accounts))
        urls = _pages(accounts, self.links.accounts)
        return rows.set_column(0, "account", accounts).append_column("url", urls)

    def handles(self, accounts: pa.ChunkedArray) -> pa.ChunkedArray:
        return self.latest["handle"].take(self._rows(accounts))

    def named(self, accounts: list[str], *, in_public: bool = False) -> list[Named]:
        found = []
        for row in self.of(pa.array(accounts, pa.string())).to_pylist():
            withheld, label = row["account"] in self.withheld, f"@{row['handle']}" if row["handle"] else row["account"]
            hidden = withheld and in_public
            found.append(Named(WITHHELD, withheld=True) if hidden else Named(label, row["name"], row["url"], withheld))
        return found

    def post_urls(self, posts: pa.Table) -> pa.ChunkedArray:
        """A repost has no page of its own, so it gets its original's."""
        shown = pc.coalesce(posts["original"], posts["id"])
        return _pages(shown, self.links.posts)

    def unnamed(self, text: str) -> str:
        """The text without the ids and handles of withheld accounts."""
        names = self.withheld_names
        return _NAME.sub(lambda word: WITHHELD if word[0].lower() in names else word[0], text) if names else text

    @cached_property
    def places(self) -> dict[str, int]:
        """The row of each account that has a profile."""
        return {account: place for place, account in enumerate(self.latest["account"].to_pylist())}

    def _rows(self, accounts: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pa.array(map(self.places.get, accounts.to_pylist()), pa.int64())


def profiles_of(run: RunDirectory, summary: Summary) -> Profiles:
    rows = rows_of(run, summary, "profiles")
    rows = rows.take(pc.sort_indices(rows["fetched"].cast(pa.int64()).fill_null(0)))
    handles = pc.if_else(pc.equal(rows["handle"], _NO_HANDLE), None, rows["handle"])
    rows = rows.set_column(rows.schema.get_field_index("handle"), "handle", handles)
    pairs = rows.select(["handle", "account"]).drop_null()
    owners = dict(zip(pc.utf8_lower(pairs["handle"]).to_pylist(), pairs["account"].to_pylist(), strict=True))
    formats = {each.format for each in summary.inputs}
    return Profiles(_latest(rows), owners, links_for(source_type(summary), formats))


def source_type(summary: Summary) -> str | None:
    """None for a replay."""
    kind: str | None = summary.settings.get("source", {}).get("type")
    return kind


def _latest(rows: pa.Table) -> pa.Table:
    """Each column's last known value. A payload may give a handle alone, and that must not lift a label."""
    places, columns = np.arange(len(rows)), rows.column_names[1:]
    known = {name: pa.array(places, mask=rows[name].is_null().to_numpy()) for name in columns}
    groups = pa.table({"account": rows["account"], **known}).group_by("account", use_threads=False)
    last = groups.aggregate([(name, "max") for name in columns])
    return pa.table({"account": last["account"]} | {name: rows[name].take(last[f"{name}_max"]) for name in columns})


def _pages(ids: pa.Array | pa.ChunkedArray, pages: Sequence[tuple[str, str]]) -> pa.ChunkedArray:
    """Nothing but a whole match of a pattern goes into a link."""
    whole = [(f"^(?:{shape})$", page) for shape, page in pages]
    urls = [
        pc.if_else(
            pc.match_substring_regex(ids, shape),
            pc.replace_substring_regex(ids, shape, page),
            None,
        )
        for shape, page in whole
    ]
    return pc.coalesce(*urls)
