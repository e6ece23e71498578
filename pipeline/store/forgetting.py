"""Work out what the orders to forget that are not yet carried out must take from a run's tables.

`earshot forget` rewrites the tables by it, and until then every reader applies it to what it reads.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files
from pipeline.store.erasure import ACCOUNT_COLUMNS, blanked, may_name, without
from pipeline.store.index import distinct
from pipeline.store.names import Names, ids_with_handles, recognise
from pipeline.store.orders import forgetting_orders, read_order
from pipeline.store.record import Damaged, Record, read_part, read_record
from pipeline.store.tables import TABLES
from transforms.windows.orders import forgotten

TYPED = ".forgetting.json"  # the names as they were given, kept only for as long as the tables still hold them


@dataclass(frozen=True)
class Forgetting:
    names: Names  # with the other ids and handles of the same accounts
    accounts: frozenset[str]  # those of the names that are accounts' ids
    ids: pa.Array  # of the posts that they wrote
    texts: pa.Array

    def removed_from(self, table: str, rows: pa.Table) -> pa.Table:
        if table == "posts":
            # A repost may carry one of their posts without saying whose it is.
            unsigned = pc.field("target").is_null() & pc.field("text").isin(self.texts)
            is_repost = pc.field("kind").isin(["repost"])
            rows = rows.filter(~(is_repost & (pc.field("original").isin(self.ids) | unsigned)))
            rows = blanked(rows, ["quoted", "attached", "raw"], pc.is_in(rows["quoted"], self.ids))
            for name in ("parent", "root"):
                rows = blanked(rows, [name], pc.is_in(rows[name], self.ids))
        return without(table, rows, self.names)


def unfinished_orders(run: str, record: Record) -> tuple[str, ...]:
    return tuple(name for name in forgetting_orders(run) if name not in record.forgotten)


def typed_names(run: str) -> set[str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(files.read(files.join(run, TYPED)), type=set[str])
    return set()


def pending(run: str, record: Record) -> Forgetting | None:
    """What a reader must leave out."""
    orders = unfinished_orders(run, record)
    return _remembered(run, orders) if orders else None


@functools.lru_cache(maxsize=1)
def _remembered(run: str, orders: tuple[str, ...]) -> Forgetting | None:
    return survey(run, read_record(run), orders)


def survey(run: str, record: Record, orders: Sequence[str]) -> Forgetting | None:
    """Find the accounts that the orders name, their other names and their posts. None if there is no trace."""

    def scan(table: str, columns: list[str]) -> Iterator[pa.Table]:
        for part in record.tables[table]:
            with suppress(Damaged):  # whoever reads or rewrites that file names it
                yield read_part(run, record, part, columns)

    def pairs_naming(names: Collection[str]) -> set[tuple[str, str]]:
        payloads = (posts["raw"].filter(may_name(posts["raw"], names)) for posts in scan("posts", ["raw"]))
        return handles | {pair for column in payloads for raw in column.to_pylist() for pair in ids_with_handles(raw)}

    known: set[str] = set()
    for table, schema in TABLES.items():
        if columns := [name for name in ACCOUNT_COLUMNS if name in schema.names]:
            for rows in scan(table, columns):
                known.update(distinct(*rows.columns))
    digests = forgotten(read_order(files.join(run, "steering", name)) for name in orders)
    names = recognise(digests, (), known | typed_names(run))
    if not names:
        return None

    # Handles lead to ids, and those to the handles that the account had at other times.
    profiles = (row for rows in scan("profiles", ["account", "handle"]) for row in rows.drop_null().to_pylist())
    handles = {(row["account"], row["handle"].lower()) for row in profiles}
    pairs = pairs_naming(names)
    if ids := {account for account, handle in pairs if handle in names} - names:
        pairs |= pairs_naming(ids)
    names |= ids
    accounts = frozenset(ids | (names & known))
    names |= {handle for account, handle in pairs if account in names}

    is_own = pc.field("author").isin(list(names)) & (pc.field("kind") != "repost")
    written = [rows.filter(is_own) for rows in scan("posts", ["id", "text", "author", "kind"])]
    own_ids, own_texts = (distinct(*(rows[name] for rows in written)) for name in ("id", "text"))
    texts = pa.array([text for text in own_texts if text], pa.string())
    return Forgetting(Names(names, known - names), accounts, pa.array(own_ids, pa.string()), texts)
