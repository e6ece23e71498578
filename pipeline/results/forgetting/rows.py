"""Take an account out of a table's rows."""

import re
from collections.abc import Callable, Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.forgetting.names import ERASED, Names, recognise
from policy_state.arrays import Bools

_ACCOUNT_COLUMNS = ("author", "target", "account")
_TEXT_COLUMNS = ("id", "original", "text", "raw", "cause", "place", "reason", "record")


def without_forgotten(tables: Mapping[str, pa.Table], digests: Collection[int]) -> dict[str, pa.Table]:
    """For rows about to be stored, when only the names' hashes are left."""
    if not digests:
        return dict(tables)
    accounts = _values(tables.values(), _ACCOUNT_COLUMNS)
    found = recognise(digests, _values(tables.values(), _TEXT_COLUMNS), accounts)
    if not found:
        return dict(tables)
    names = Names(found, accounts - found)
    return {table: without(table, rows, names) for table, rows in tables.items()}


def without(table: str, rows: pa.Table, names: Names) -> pa.Table:
    accounts = pa.array(names.names, pa.string())
    if "account" in rows.column_names:
        rows = rows.filter(~pc.field("account").isin(accounts))
    match table:
        case "posts":
            return _posts_without(rows, names, accounts)
        case "deletions":
            return rows.filter(~_where(rows["id"], names, lambda post: names.erased(post) != post))
        case "rejected":
            named = [_where(column, names, names.in_record) for column in (rows["record"], rows["reason"])]
            return _erase(rows.filter(~(named[0] | named[1])), "place", names)
        case "gaps":
            return _erase(rows, "cause", names)
    return rows


def may_name(column: pa.ChunkedArray, names: Collection[str]) -> Bools:
    """A quick sieve, which leaves few rows to look at closely."""
    pattern = "|".join(re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", name) for name in names)
    found: Bools = pc.match_substring_regex(column, pattern, ignore_case=True).fill_null(False).to_numpy().copy()
    return found


def _posts_without(posts: pa.Table, names: Names, accounts: pa.Array) -> pa.Table:
    is_repost = pc.field("kind") == "repost"
    posts = posts.filter(~(pc.field("author").isin(accounts) | (is_repost & pc.field("target").isin(accounts))))
    posts = posts.filter(~_where(posts["original"], names, lambda post: names.erased(post) != post))

    is_target = pc.is_in(posts["target"], accounts)
    cleaned = _with(posts, "target", pc.if_else(is_target, None, posts["target"]))
    cleaned = _erase(_erase(cleaned, "text", names), "id", names)
    # A payload that names the account may hold its profile or a whole quoted post, so none of it is kept.
    changed = pc.or_(is_target, pc.not_equal(cleaned["text"], posts["text"]).fill_null(False))
    tainted = pc.or_(changed, pa.array(_where(posts["raw"], names, names.in_payload)))
    cleaned = _with(cleaned, "raw", pc.if_else(tainted, None, posts["raw"]))
    return cleaned.filter(~(is_repost & pc.field("target").is_null() & (pc.field("text") == f"RT @{ERASED}")))


def _where(column: pa.ChunkedArray, names: Names, test: Callable[[str], bool]) -> Bools:
    found = may_name(column, names.names)
    found[found] = [test(text) for text in column.filter(found).to_pylist()]
    return found


def _erase(rows: pa.Table, name: str, names: Names) -> pa.Table:
    found = may_name(rows[name], names.names)
    if not np.any(found):
        return rows
    erased = pa.array(map(names.erased, rows[name].filter(found).to_pylist()), pa.string())
    return _with(rows, name, pc.replace_with_mask(rows[name].combine_chunks(), pa.array(found), erased))


def _with(rows: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), rows.schema.field(name), column)


def _values(tables: Collection[pa.Table], columns: Collection[str]) -> set[str]:
    found = (rows[name] for rows in tables for name in columns if name in rows.column_names)
    return {value for column in found for value in column.unique().drop_null().to_pylist()}
