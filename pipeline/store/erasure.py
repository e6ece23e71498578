"""Take accounts out of a table's rows: what they wrote, and their names wherever others' rows give them."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files
from pipeline.store.index import distinct
from pipeline.store.manifest import Damaged, Manifest, read_manifest, read_part
from pipeline.store.names import ERASED, Names, ids_with_handles, recognise
from pipeline.store.orders import forgetting_orders, read_order
from pipeline.store.tables import TABLES
from policy_state.arrays import Bools
from transforms.windows.orders import forgotten

ACCOUNT_COLUMNS = ("author", "target", "account", "handle")
# Free text, in which a name is replaced by a mark.
_PROSE = {
    "posts": ("id", "text", "attached", "hashtags", "keywords"),
    "profiles": ("name", "description"),
    "gaps": ("cause",),
    "rejected": ("place",),
    "amendments": ("before", "after"),
    "truth": ("keyword",),
}
_REFERENCES = ("parent", "root", "quoted")
_SEARCHED = {*(name for names in _PROSE.values() for name in names), *_REFERENCES}
_SEARCHED |= {"original", "links", "raw", "reason", "record"}


def without_forgotten(tables: Mapping[str, pa.Table], digests: Collection[int]) -> dict[str, pa.Table]:
    """Clean rows that are about to be stored, when only the hashes of the forgotten names are left."""
    if not digests:
        return dict(tables)
    accounts = _values(tables.values(), ACCOUNT_COLUMNS)
    found = recognise(digests, _values(tables.values(), _SEARCHED), accounts)
    if not found:
        return dict(tables)
    names = Names(found, accounts - found)
    return {table: without(table, rows, names) for table, rows in tables.items()}


def without(table: str, rows: pa.Table, names: Names) -> pa.Table:
    """A table's rows, with all its columns, less the named accounts."""
    accounts = pa.array(names.names, pa.string())
    if "account" in rows.column_names:
        rows = rows.filter(~pc.field("account").isin(accounts))
    match table:
        case "posts":
            return _posts_without(rows, names, accounts)
        case "deletions":
            rows = rows.filter(~_naming(rows["id"], names))
        case "profiles":
            rows = rows.filter(~pc.utf8_lower(pc.field("handle")).isin(accounts))
        case "rejected":
            named = [_where(column, names, names.in_record) for column in (rows["record"], rows["reason"])]
            rows = rows.filter(~(named[0] | named[1]))
    return _erased(rows, _PROSE.get(table, ()), names)


def blanked(rows: pa.Table, columns: Iterable[str], where: pa.Array | Bools) -> pa.Table:
    """Rows with these columns emptied where a mask is true."""
    for name in columns if pc.any(where).as_py() else ():
        rows = _with(rows, name, pc.if_else(where, None, rows[name]))
    return rows


def may_name(column: pa.ChunkedArray, names: Collection[str]) -> Bools:
    """A quick test of which texts hold any of the names, which leaves few to look at closely."""
    pattern = "|".join(re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", name) for name in names)
    found: Bools = pc.match_substring_regex(column, pattern, ignore_case=True).fill_null(False).to_numpy().copy()
    return found


def _posts_without(posts: pa.Table, names: Names, accounts: pa.Array) -> pa.Table:
    is_repost = pc.field("kind") == "repost"
    posts = posts.filter(~(pc.field("author").isin(accounts) | (is_repost & pc.field("target").isin(accounts))))
    posts = posts.filter(~_naming(posts["original"], names))

    cleaned = _erased(posts, _PROSE["posts"], names)
    is_target = pc.is_in(posts["target"], accounts).to_numpy()
    refers = {name: _naming(posts[name], names) for name in _REFERENCES}
    links_to = _naming(_joined(posts["links"]), names)
    in_payload = _where(posts["raw"], names, names.in_payload)
    for name, where in {**refers, "target": is_target}.items():
        cleaned = blanked(cleaned, [name], where)
    cleaned = _edited(cleaned, "links", links_to, lambda links: [url for url in links if names.erased(url) == url])
    # Where a quoted post's id does not tell its author, only the payload or a link does.
    may_quote = refers["quoted"] | (posts["quoted"].is_valid().to_numpy() & (in_payload | links_to))
    cleaned = blanked(cleaned, ["attached"], may_quote)
    # A payload that names the account may hold its profile or a whole quoted post, so none of it is kept.
    reworded = [pc.not_equal(cleaned[name], posts[name]).fill_null(False).to_numpy() for name in ("text", "attached")]
    cleaned = blanked(cleaned, ["raw"], np.any([is_target, in_payload, links_to, *refers.values(), *reworded], axis=0))
    return cleaned.filter(~(is_repost & pc.field("target").is_null() & pc.field("text").isin([f"RT @{ERASED}"])))


def _naming(column: pa.ChunkedArray, names: Names) -> Bools:
    return _where(column, names, lambda text: names.erased(text) != text)


def _where(column: pa.ChunkedArray, names: Names, test: Callable[[str], bool]) -> Bools:
    found = may_name(column, names.names)
    found[found] = [test(text) for text in column.filter(found).to_pylist()]
    return found


def _erased(rows: pa.Table, columns: Iterable[str], names: Names) -> pa.Table:
    for name in columns:
        if pa.types.is_list(rows[name].type):
            rows = _edited(rows, name, may_name(_joined(rows[name]), names.names), names.erased_throughout)
        else:
            rows = _edited(rows, name, may_name(rows[name], names.names), names.erased)
    return rows


def _edited(rows: pa.Table, name: str, where: Bools, edit: Callable[..., object]) -> pa.Table:
    if not where.any():
        return rows
    column = rows[name]
    edits = pa.array(map(edit, column.filter(where).to_pylist()), column.type)
    order = np.arange(len(column))
    order[where] = len(column) + np.arange(len(edits))
    return _with(rows, name, pa.chunked_array([*column.chunks, edits]).take(order))


def _joined(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(lists, " ")


def _with(rows: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), rows.schema.field(name), column)


def _values(tables: Collection[pa.Table], columns: Collection[str]) -> set[str]:
    found = (rows[name] for rows in tables for name in columns if name in rows.column_names)
    flat = (pc.list_flatten(column) if pa.types.is_list(column.type) else column for column in found)
    return {value for column in flat for value in column.unique().drop_null().to_pylist()}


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


def unfinished_orders(run: str, record: Manifest) -> tuple[str, ...]:
    return tuple(name for name in forgetting_orders(run) if name not in record.forgotten)


def typed_names(run: str) -> set[str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(files.read(files.join(run, TYPED)), type=set[str])
    return set()


def pending(run: str, record: Manifest) -> Forgetting | None:
    """What a reader must leave out."""
    orders = unfinished_orders(run, record)
    return _remembered(run, orders) if orders else None


@functools.lru_cache(maxsize=1)
def _remembered(run: str, orders: tuple[str, ...]) -> Forgetting | None:
    return survey(run, read_manifest(run), orders)


def survey(run: str, record: Manifest, orders: Sequence[str]) -> Forgetting | None:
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
