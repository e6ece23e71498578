"""Who a run's accounts are: their handles, their pages on the platform, and whether they may be shown in public."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.connectors.registry import links_for, platform_of
from pipeline.connectors.source import Links
from pipeline.store.erasure import opted_out_in
from pipeline.store.manifest import Summary
from pipeline.store.names import Names
from pipeline.store.payloads import NO_HANDLE
from pipeline.store.run import RunDirectory, batches, wishes_unknown
from pipeline.store.tables import TABLES, with_values
from pipeline.wording import counted, listed
from transforms.posts import NOT_IN_PUBLIC

WITHHELD = "[withheld]"

_TIE = ["account", "handle", "fetched"]
_NAME = re.compile(r"[a-z0-9]+(?:[.:%-]+[a-z0-9]+)*", re.IGNORECASE | re.ASCII)
_ADDRESS = re.compile(r"(?<![\w.-])[\w.-]+@[a-z0-9-]+(?:\.[a-z0-9-]+)+", re.IGNORECASE | re.ASCII)  # name@server


class Named(NamedTuple):
    """An account as a reader sees it."""

    label: str  # its @handle, or else its id
    name: str | None = None
    url: str | None = None
    withheld: str | None = None  # why, in a sentence


@dataclass(frozen=True)
class Profiles:
    latest: pa.Table  # one row of `profiles` for each account
    owners: dict[str, str]  # the account of every handle that the run has seen, in lower case
    links: Links

    @cached_property
    def opted_out(self) -> set[str]:
        """The accounts that ask not to be shown in public."""
        return opted_out_in(self.latest)

    def of(self, accounts: pa.Array | pa.ChunkedArray) -> pa.Table:
        """A row for each of these accounts, with its `url`. What is not known of it is empty."""
        rows = self.latest.take(self._rows(accounts))
        urls = _pages(accounts, self.links.accounts)
        return rows.set_column(0, "account", accounts).append_column("url", urls)

    def handles(self, accounts: pa.ChunkedArray) -> pa.ChunkedArray:
        return self.latest["handle"].take(self._rows(accounts))

    def have_labels(self, accounts: pa.ChunkedArray) -> pa.ChunkedArray:
        """Which of these accounts' labels the platform has given, even if there were none."""
        return self.latest["labels"].take(self._rows(accounts)).is_valid()

    def named(self, accounts: list[str]) -> list[Named]:
        rows = self.of(pa.array(accounts, pa.string())).to_pylist()
        return [
            Named(f"@{row['handle']}" if row["handle"] else row["account"], row["name"], row["url"]) for row in rows
        ]

    def post_urls(self, posts: pa.Table) -> pa.ChunkedArray:
        """A repost has no page of its own, so it gets its original's."""
        shown = pc.coalesce(posts["original"], posts["id"])
        return _pages(shown, self.links.posts)

    @cached_property
    def _places(self) -> dict[str, int]:
        """The row of each account that has a profile."""
        return {account: place for place, account in enumerate(self.latest["account"].to_pylist())}

    def _rows(self, accounts: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pa.array(map(self._places.get, accounts.to_pylist()), pa.int64())


@dataclass(frozen=True)
class Withheld:
    """The accounts that a report, a ranking or an export leaves out. Made with no arguments, it holds nobody."""

    opted_out: Set[str] = frozenset()
    unknown: Set[str] = frozenset()  # the platform has yet to say whether they opt out, or they are gone from it
    handles: Set[str] = frozenset()  # every one that any of them has had

    def __bool__(self) -> bool:
        return bool(self.opted_out or self.unknown)

    def __contains__(self, account: str) -> bool:
        return account in self.opted_out or account in self.unknown

    def __str__(self) -> str:
        reasons = {
            f"asking not to be shown in public ({NOT_IN_PUBLIC})": self.opted_out,
            "whose wish to be shown or not is unknown": self.unknown,
        }
        return listed([f"{counted(len(accounts), 'account')} {why}" for why, accounts in reasons.items() if accounts])

    @cached_property
    def names(self) -> Names:
        return Names(chain(self.opted_out, self.unknown, self.handles))

    def among(self, accounts: list[str]) -> "Withheld":
        return Withheld(self.opted_out & set(accounts), self.unknown & set(accounts))

    def named(self, profiles: Profiles, accounts: list[str]) -> list[Named]:
        """The accounts as the public may see them."""
        asks = Named(WITHHELD, withheld="It asks not to be shown in public.")
        may_ask = Named(WITHHELD, withheld="Whether it may be shown in public is unknown.")
        return [
            asks if account in self.opted_out else may_ask if account in self.unknown else shown
            for account, shown in zip(accounts, profiles.named(accounts), strict=True)
        ]

    def unnamed(self, text: str) -> str:
        """The text without their ids and handles."""

        def shown(word: re.Match[str]) -> str:
            return WITHHELD if word[0].lower() in self or word[0].lower() in self.handles else word[0]

        return _NAME.sub(shown, _ADDRESS.sub(shown, text)) if self else text


def profiles_of(run: RunDirectory, summary: Summary) -> Profiles:
    """Memory holds a row for each account and each handle, however often they were fetched."""
    latest = TABLES["profiles"].empty_table()
    pairs = latest.select(_TIE)
    for rows in batches(run, summary, "profiles"):
        rows = with_values(rows, "handle", pc.if_else(pc.equal(rows["handle"], NO_HANDLE), None, rows["handle"]))
        latest = _latest(pa.concat_tables([latest, rows]), ["account"])
        pairs = _latest(pa.concat_tables([pairs, rows.select(_TIE).filter(rows["handle"].is_valid())]), _TIE[:2])
    pairs = _in_order(pairs)
    owners = dict(zip(pc.utf8_lower(pairs["handle"]).to_pylist(), pairs["account"].to_pylist(), strict=True))
    return Profiles(latest, owners, links_for(source_type(summary), {each.format for each in summary.inputs}))


def withheld_in(run: RunDirectory, summary: Summary, profiles: Profiles, posts: pa.Table | None = None) -> Withheld:
    """Whoever opts out and, on a platform where accounts can, whoever has not been asked.

    A caller that shows only some `posts` gives them, which spares a scan of them all.
    """
    unknown = wishes_unknown(run, summary, posts) if reads_wishes(summary) else set()
    accounts = profiles.opted_out | unknown
    handles = {handle for handle, account in profiles.owners.items() if account in accounts}
    return Withheld(profiles.opted_out, unknown, handles)


def reads_wishes(summary: Summary) -> bool:
    return platform_of(source_type(summary)).reads_wishes


def source_type(summary: Summary) -> str | None:
    """None for a replay."""
    kind: str | None = summary.settings.get("source", {}).get("type")
    return kind


def _latest(rows: pa.Table, keys: list[str]) -> pa.Table:
    """Each column's last known value. A payload may give a handle alone, and that must not lift a label."""
    rows, columns = _in_order(rows), [name for name in rows.column_names if name not in keys]
    known = {name: pa.array(np.arange(len(rows)), mask=rows[name].is_null().to_numpy()) for name in columns}
    groups = pa.table({name: rows[name] for name in keys} | known).group_by(keys, use_threads=False)
    last = groups.aggregate([(name, "max") for name in columns])
    values = [last[name] if name in keys else rows[name].take(last[f"{name}_max"]) for name in rows.column_names]
    return pa.table(values, schema=rows.schema)


def _in_order(profiles: pa.Table) -> pa.Table:
    return profiles.take(pc.sort_indices(profiles["fetched"].cast(pa.int64()).fill_null(0)))


def _pages(ids: pa.Array | pa.ChunkedArray, pages: Sequence[tuple[str, str]]) -> pa.ChunkedArray:
    """Nothing but a whole match of a pattern goes into a link."""
    whole = [(f"^(?:{shape})$", page) for shape, page in pages]
    urls = [
        pc.if_else(pc.match_substring_regex(ids, shape), pc.replace_substring_regex(ids, shape, page), None)
        for shape, page in whole
    ]
    return pc.coalesce(*urls)
