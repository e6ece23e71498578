"""Find which of a live run's files name a post or an account, without reading them.

Each file of posts/ and deletions/ has an index: its keys' 64-bit hashes, sorted, as little-endian integers. A search
maps the index and touches a few pages of it, so memory does not grow with the run. Keys are never taken out, so a
post's id is still known after the post has been deleted.
"""

import atexit
import functools
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from enum import IntEnum
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import files
from pipeline.store.manifest import Damaged, File, Manifest, Part, open_file, read_part
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Hashes, no_hashes

INDEXED = {"posts": ["id", "author", "kind", "target", "original", "quoted"], "deletions": ["id", "account"]}


class Role(IntEnum):
    """What a key is to a row. It is mixed into the key's hash."""

    POST = 0  # the post itself
    CARRIED = 1  # a post whose text it repeats
    ACCOUNT = 2  # an account whose text it holds, or that was deleted


def keys(role: Role, values: Iterable[str]) -> Hashes:
    return hash_texts(values) ^ np.uint64(role)


def distinct(*columns: pa.ChunkedArray) -> list[str]:
    return list({value for column in columns for value in column.unique().drop_null().to_pylist()})


def owners(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """The author of each post whose id names one, as Bluesky's do."""
    return pc.struct_field(pc.extract_regex(ids, "^at://(?P<owner>[^/]+)/"), "owner")


def accounts_in(posts: pa.Table) -> list[str]:
    """The accounts whose own words these posts hold."""
    reposted = posts["target"].filter(pc.equal(posts["kind"], "repost"))
    return distinct(posts["author"], reposted, owners(posts["original"]), owners(posts["quoted"]))


def deleted_accounts(deletions: pa.Table) -> list[str]:
    """Those of rows with no id. Where a platform does not say whether an id is a post's, a row gives it as both."""
    return distinct(deletions["account"].filter(pc.equal(deletions["id"], deletions["account"]).fill_null(True)))


def keys_of(table: str, rows: pa.Table) -> Hashes:
    """The index of some rows."""
    if table == "posts":
        carried, accounts = distinct(rows["original"], rows["quoted"]), accounts_in(rows)
    else:
        carried, accounts = [], deleted_accounts(rows)
    found = [keys(Role.POST, distinct(rows["id"])), keys(Role.CARRIED, carried), keys(Role.ACCOUNT, accounts)]
    return np.sort(np.concatenate(found))


def read_index(run: str, record: Manifest, part: Part) -> Hashes:
    """A file's whole index, checked. If that is absent or damaged, it is worked out from the rows."""
    with suppress(Damaged):
        if part.index:
            with open_file(run, record, part.index) as file:
                if sha256(data := file.read()).hexdigest() == part.index.sha256:
                    return np.frombuffer(data, "<u8")
    table = part.path.partition("/")[0]
    return keys_of(table, read_part(run, record, part, INDEXED[table]))


def held_by(run: str, record: Manifest, part: Part, wanted: Hashes) -> Bools:
    """Which of the keys a file has."""
    index = _mapped(run, record, part.index) if part.index else None
    if index is None:
        index = read_index(run, record, part)
    if not len(index):
        return np.zeros(len(wanted), bool)
    found: Bools = index.take(np.searchsorted(index, wanted), mode="clip") == wanted
    return found


def held_in(run: str, record: Manifest, table: str, wanted: Hashes) -> Bools:
    """Which of the keys a table has. A file that has lost both its rows and its index has none."""
    found = np.zeros(len(wanted), bool)
    for part in record.tables[table] if len(wanted) else []:
        with suppress(Damaged):
            found |= held_by(run, record, part, wanted)
    return found


def _mapped(run: str, record: Manifest, index: File) -> Hashes | None:
    if not index.size:
        return no_hashes()
    try:
        if files.is_remote(run):
            return np.memmap(_downloaded(run, record, index), "<u8", "r")
        with open_file(run, record, index) as file:
            return np.memmap(file, "<u8", "r")
    except Damaged:
        return None


def _downloaded(run: str, record: Manifest, index: File) -> str:
    """A local copy of an index, which is fetched again only when it has changed."""
    folder = files.join(_cache(), sha256(files.join(run, index.path).encode()).hexdigest())
    if not os.path.exists(copy := files.join(folder, str(index.sha256))):
        files.delete(folder)
        with open_file(run, record, index) as file:
            files.write(copy, file.read(), durable=False)
    return copy


@functools.cache
def _cache() -> str:
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(files.scratch_folder())
