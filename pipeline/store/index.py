"""Find which of a live run's files name a post or an account, without reading them.

Each file of posts/, rejected/ and deletions/ has an index: its keys' 64-bit hashes, sorted, as little-endian integers.
A search maps the index and touches a few pages of it, so memory does not grow with the run. Keys are never taken out,
so a post's id is still known after the post has been deleted.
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

from pipeline.store import files
from pipeline.store.erasure import Deleted, distinct, signed, words_in
from pipeline.store.manifest import Damaged, ListedFile, Manifest, Part, open_file, read_part
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Hashes, no_hashes

INDEXED = ("posts", "rejected", "deletions")


class Role(IntEnum):
    """What a key is to a row. It is mixed into the key's hash."""

    POST = 0  # the post itself
    CARRIED = 1  # a post whose text it repeats
    ACCOUNT = 2  # an account whose text it holds
    SIGNED = 3  # the post itself, with its author


def keys(role: Role, values: Iterable[str]) -> Hashes:
    return hash_texts(values) ^ np.uint64(role)


def keys_of(table: str, rows: pa.Table) -> Hashes:
    """The index of some rows. That of deletions has the keys that they would be found by in other tables."""
    if table == "deletions":
        return keys_for(Deleted.named_in(rows))
    carried, accounts = words_in(table, rows)
    found = [keys(Role.CARRIED, carried), keys(Role.ACCOUNT, accounts)]
    if table == "posts":
        found += [
            keys(Role.POST, distinct(rows["id"])),
            keys(Role.SIGNED, distinct(signed(rows["id"], rows["author"]))),
        ]
    return np.sort(np.concatenate(found))


def keys_for(deleted: Deleted) -> Hashes:
    """A file that has none of these keys holds nothing of what was deleted."""
    named = {Role.POST: deleted.posts, Role.CARRIED: deleted.posts | deleted.copies}
    named |= {Role.ACCOUNT: deleted.accounts, Role.SIGNED: deleted.rows}
    return np.sort(np.concatenate([keys(role, values) for role, values in named.items()]))


def read_index(run: str, manifest: Manifest, part: Part) -> Hashes:
    """A file's whole index, checked. If that is absent or damaged, it is worked out from the rows."""
    with suppress(Damaged):
        if part.index:
            with open_file(run, manifest, part.index) as file:
                if sha256(data := file.read()).hexdigest() == part.index.sha256:
                    return np.frombuffer(data, "<u8")
    return keys_of(part.table, read_part(run, manifest, part))


def held_by(run: str, manifest: Manifest, part: Part, wanted: Hashes) -> Bools:
    """Which of the keys a file has."""
    index = _mapped(run, manifest, part.index) if part.index else None
    if index is None:
        index = read_index(run, manifest, part)
    if not len(index):
        return np.zeros(len(wanted), bool)
    found: Bools = index.take(np.searchsorted(index, wanted), mode="clip") == wanted
    return found


def held_in(run: str, manifest: Manifest, table: str, wanted: Hashes) -> Bools:
    """Which of the keys a table has. A file that has lost both its rows and its index has none."""
    found = np.zeros(len(wanted), bool)
    for part in manifest.tables[table] if len(wanted) else []:
        with suppress(Damaged):
            found |= held_by(run, manifest, part, wanted)
    return found


def _mapped(run: str, manifest: Manifest, index: ListedFile) -> Hashes | None:
    if not index.size:
        return no_hashes()
    try:
        if files.is_remote(run):
            return np.memmap(_downloaded(run, manifest, index), "<u8", "r")
        with open_file(run, manifest, index) as file:
            return np.memmap(file, "<u8", "r")
    except Damaged:
        return None


def _downloaded(run: str, manifest: Manifest, index: ListedFile) -> str:
    """A local copy of an index, which is fetched again only when it has changed."""
    folder = files.join(_cache(), sha256(files.join(run, index.path).encode()).hexdigest())
    if not os.path.exists(copy := files.join(folder, str(index.sha256))):
        files.delete(folder)
        with open_file(run, manifest, index) as file:
            files.write(copy, file.read(), durable=False)
    return copy


@functools.cache
def _cache() -> str:
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(files.scratch_folder())
