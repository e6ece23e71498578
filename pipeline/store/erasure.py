"""What a removal takes from a table's rows. Each column is treated by what its declaration says that it `Holds`.

There are two strengths. `Deleted` takes away words: posts, and every copy of them in others' rows. `without` also
takes away accounts' names, as forgetting and exports need.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store import payloads
from pipeline.store.names import ERASED, Names, recognise
from pipeline.store.tables import conform, holding, with_values
from policy_state.arrays import Bools
from transforms.parse.completion import LONG_ID
from transforms.posts import NOT_IN_PUBLIC, TEXTS, Holds

ACCOUNTS = (Holds.OWNER, Holds.ACCOUNT)
_REFERENCES = [name for name in holding("posts", Holds.POST) if name not in ("id", "original")]
PROSE = tuple(kind for kind in Holds if kind not in (Holds.NOTHING, *ACCOUNTS))


@dataclass
class Deleted:
    """What must go. A post is in `posts` if its id alone tells which it is, and otherwise in `rows` and `copies`."""

    accounts: set[str] = field(default_factory=set)
    posts: set[str] = field(default_factory=set)
    rows: set[str] = field(default_factory=set)  # as `signatures` gives them
    copies: set[str] = field(default_factory=set)  # ids of posts whose words must leave others' rows

    @classmethod
    def named_in(cls, deletions: pa.Table) -> "Deleted":
        deleted = cls()
        for row in zip(*conform("deletions", deletions).to_pydict().values(), strict=True):
            deleted.add(*row)
        return deleted

    def add(self, post: str | None, account: str | None, edited: bool | None = None) -> bool:
        """Take in a `Deletion`, and say whether it was news."""
        before = len(self)
        if account and post in (None, account):
            self.accounts.add(account)
        if post and post not in self.posts:
            self.add_post(post, None if account == post else account, edited=bool(edited))
        return len(self) > before

    def add_post(self, post: str, author: str | None, *, edited: bool = False) -> None:
        if author and edited:
            self.rows.add(signatures(post, author)[0])
        elif author and not post.startswith("at://"):
            self.rows.update(signatures(post, author, as_deleted=True))
            self.copies.add(post)
        else:
            self.posts.add(post)

    def __len__(self) -> int:
        return len(self.accounts) + len(self.posts) + len(self.rows) + len(self.copies)

    def removed_from(self, rows: pa.Table, table: str = "posts") -> pa.Table:
        """The rows without the deleted words. A quote stays, without the text that it quotes."""
        if not self:
            return rows
        if table == "profiles":
            return self._profiles_without(rows)
        if table == "posts":
            rows = rows.filter(~self._is_gone(rows))
            quotes = self._are_credited(credits_of(rows))
            rows = blanked(rows, holding(table, Holds.QUOTATION, Holds.CREDITS, Holds.PAYLOAD), quotes)
        for name in _present(rows, holding(table, Holds.PAYLOAD)):
            rows = blanked(rows, [name], self._are_credited(payloads.carried(rows[name])))
        for name in holding(table, Holds.UNPARSED):
            named = self._is_among(payloads.named(rows[name]))
            named[named] = [self._is_named_in(record) for record in rows[name].filter(named).to_pylist()]
            rows = rows.filter(~named)
        return rows

    def unreferenced(self, posts: pa.Table) -> pa.Table:
        """What `removed_from` has left of some posts, without the ids of the deleted ones that they answer or quote."""
        for name in _REFERENCES:
            is_meant = _is_in(posts[name], self.copies)
            if name == "quoted":  # one that has kept its credits quotes another author's post
                is_meant &= ~_any_signed(credits_of(posts))
            for row in np.flatnonzero(is_meant).tolist() if name == "parent" else ():
                is_meant[row] = self._may_be(posts[name][row].as_py(), posts["target"][row].as_py())
            posts = blanked(posts, [name], is_meant | _is_in(posts[name], self.posts))
        return posts

    def signatures_in(self, table: str, rows: pa.Table) -> set[str]:
        """All by which `removed_from` may ask whether one of `copies` is meant in these rows."""
        pairs = [pair for _, pair in self._namesakes(rows)] if table == "posts" else []
        lists = [credits_of(rows)] if table == "posts" else []
        for credits in lists + [payloads.carried(rows[name]) for name in _present(rows, holding(table, Holds.PAYLOAD))]:
            for names in credits.filter(self._is_among(credits)).to_pylist():
                pairs += product(*_posts_and_accounts(names))
        for name in holding(table, Holds.UNPARSED):
            pairs += filter(None, map(payloads.signed_post_in, distinct(rows[name])))
        return {signature for pair in pairs for signature in signatures(*pair)}

    def _is_gone(self, posts: pa.Table) -> Bools:
        reposted = pc.if_else(pc.equal(posts["kind"], "repost"), posts["target"], None)
        original = posts["original"]
        tests = [
            (self.accounts, posts["author"], reposted, owners(original)),
            (self.posts, posts["id"], original),
            (self.copies, pc.if_else(reposted.is_null(), original, None)),
        ]
        gone = np.any([_is_in(column, wanted) for wanted, *columns in tests for column in columns], axis=0)
        if self.rows:
            gone |= _is_in(signed(posts["id"], posts["author"]), self.rows)
            for row, pair in self._namesakes(posts):
                gone[row] |= not self.rows.isdisjoint(signatures(*pair))
        return np.asarray(gone)

    def _namesakes(self, posts: pa.Table) -> Iterator[tuple[int, tuple[str, str]]]:
        """The rows that are or repost a post with one of the ids in `copies`, each with that id and its author."""
        for ids, authors in ((posts["id"], posts["author"]), (posts["original"], posts["target"])):
            for row in np.flatnonzero(_is_in(ids, self.copies)).tolist():
                yield row, (ids[row].as_py(), authors[row].as_py() or "")

    def _may_be(self, post: str, author: str | None) -> bool:
        """Given one of `copies`: False if this author's post only shares its id."""
        return not author or not self.rows.isdisjoint(signatures(post, author))

    def _are_credited(self, lists: pa.Array) -> Bools:
        """Which lists of credits name something deleted, and not only another author's post with the same id."""

        def is_credited(credits: list[str | None]) -> bool:
            posts, accounts = _posts_and_accounts(credits)
            if len(accounts) < len(posts) or posts & self.posts or accounts & self.accounts or not posts & self.copies:
                return True
            return any(self._may_be(*pair) for pair in product(posts & self.copies, accounts))

        found = self._is_among(lists)
        found[found] = [is_credited(credits) for credits in lists.filter(found).to_pylist()]
        return found

    def _is_named_in(self, record: str) -> bool:
        """Given a record that has a deleted id: False if that is only its own, and it is plainly by another author."""
        post, author = payloads.signed_post_in(record) or ("", None)
        if post in self.posts or self._may_be(post, author):
            return True
        named = [name for name in payloads.named(pa.chunked_array([[record]]))[0].as_py() if name != post]
        return bool(self._is_among(pa.array([named], TEXTS))[0])

    def _is_among(self, credits: pa.Array) -> Bools:
        """Which of the lists of credits name a deleted post or account."""
        named = credits.flatten()
        is_deleted = _is_in(named, self.posts | self.copies) | _is_in(credited_accounts(named), self.accounts)
        return _any_item(is_deleted, credits)

    def _profiles_without(self, profiles: pa.Table) -> pa.Table:
        """The wish not to be shown outlives the account, and it takes the handle to honour it in others' texts."""
        is_gone = _is_in(profiles["account"], self.accounts)
        return blanked(profiles, ["name", "description", "followers"], is_gone).filter(~is_gone | _opts_out(profiles))


def opted_out_in(profiles: pa.Table) -> set[str]:
    """The accounts of the rows that ask not to be shown in public."""
    return set(profiles["account"].filter(_opts_out(profiles)).to_pylist())


def _opts_out(profiles: pa.Table) -> Bools:
    labels = profiles["labels"].combine_chunks()
    return _any_item(pc.equal(labels.flatten(), NOT_IN_PUBLIC), labels)


def signed(ids: pa.ChunkedArray, authors: pa.ChunkedArray) -> pa.ChunkedArray:
    """What tells one post from another: its id with its author."""
    return pc.binary_join_element_wise(ids, authors, "\n")


def signatures(post: str, author: str, *, as_deleted: bool = False) -> list[str]:
    """A deletion is of a post if they share one of these. The first is as `signed` gives it.

    An account's id cannot be compared with a handle, so between those two a long id of a post is enough.
    """
    is_id = author.isdecimal() or author.startswith("did:")
    either_way = [f"\n{is_id != as_deleted}"] if len(post) >= LONG_ID else []
    return [f"{post}\n{name}" for name in (author, author.lower(), *either_way)]


def _posts_and_accounts(credits: list[str | None]) -> tuple[set[str], set[str]]:
    names = set(filter(None, credits))
    return {name for name in names if name[0] != "@"}, {name[1:] for name in names if name[0] == "@"}


def owners(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """The author of each post whose id names one, as Bluesky's do."""
    return pc.struct_field(pc.extract_regex(ids, "^at://(?P<owner>[^/]+)/"), "owner")


def credits_of(posts: pa.Table) -> pa.Array:
    """For each post, the list of those whose words its `attached` may hold. The post that it quotes always counts."""
    quoted = posts["quoted"].combine_chunks()
    alone = pa.ListArray.from_arrays(pa.array(np.arange(len(quoted) + 1, dtype=np.int32)), quoted)
    given = posts["attached_from"].combine_chunks()
    if given.null_count == len(given):
        return alone
    return pa.array(
        [[one, *(more or ())] for one, more in zip(quoted.to_pylist(), given.to_pylist(), strict=True)], TEXTS
    )


def credited_accounts(credits: pa.Array) -> pa.Array:
    """The account that each credit names, if it names one."""
    return pc.if_else(pc.starts_with(credits, "@"), pc.utf8_slice_codeunits(credits, 1), owners(credits))


def words_in(table: str, rows: pa.Table) -> tuple[list[str], list[str]]:
    """The other posts whose words some rows hold, and all the accounts whose words they hold."""
    lists = [payloads.carried(rows[name]) for name in _present(rows, holding(table, Holds.PAYLOAD))]
    lists += [payloads.named(rows[name]) for name in holding(table, Holds.UNPARSED)]
    credits, accounts = [each.flatten() for each in lists], [rows[name] for name in holding(table, Holds.OWNER)[:1]]
    if table == "posts":
        credits += [credits_of(rows).flatten(), *rows["original"].chunks]
        accounts.append(rows["target"].filter(pc.equal(rows["kind"], "repost")))
    found = pa.chunked_array(credits, pa.string()).unique()
    return distinct(found.filter(pc.invert(pc.starts_with(found, "@")))), distinct(credited_accounts(found), *accounts)


def distinct(*columns: pa.ChunkedArray) -> list[str]:
    return list({value for column in columns for value in column.unique().drop_null().to_pylist()})


def without_forgotten(tables: Mapping[str, pa.Table], digests: Collection[int]) -> dict[str, pa.Table]:
    """Clean rows that are about to be stored, when only the hashes of the forgotten names are left."""
    if not digests:
        return dict(tables)
    accounts = values_in(tables, ACCOUNTS)
    found = recognise(digests, values_in(tables, PROSE), accounts)
    if not found:
        return dict(tables)
    names = Names(found, accounts - found)
    return {table: without(table, rows, names) for table, rows in tables.items()}


def without(table: str, rows: pa.Table, names: Names) -> pa.Table:
    """A table's rows, with all its columns, less the named accounts' words and names."""
    for name in holding(table, Holds.OWNER):
        rows = rows.filter(~_is_in(pc.utf8_lower(rows[name]) if name == "handle" else rows[name], names.names))
    for name in holding(table, Holds.UNPARSED):
        rows = rows.filter(~_where(rows[name], names, names.in_record))
    if table == "posts":
        return _posts_without(rows, names)
    for name in holding(table, Holds.POST):
        rows = rows.filter(~_naming(rows[name], names))
    return _erased(rows, holding(table, Holds.WORDS), names)


def blanked(rows: pa.Table, columns: Iterable[str], where: pa.Array | Bools) -> pa.Table:
    """Rows with these columns emptied where a mask is true."""
    for name in _present(rows, columns) if pc.any(where).as_py() else ():
        rows = with_values(rows, name, pc.if_else(where, None, rows[name]))
    return rows


def _posts_without(posts: pa.Table, names: Names) -> pa.Table:
    columns = partial(holding, "posts")
    posts = Deleted(accounts=names.names).removed_from(posts.filter(~_naming(posts["original"], names)))
    prose = columns(Holds.WORDS, Holds.QUOTATION)
    cleaned = _erased(_without_mentions(posts, names), ["id", *prose], names)
    named = {name: _is_in(posts[name], names.names) for name in columns(Holds.ACCOUNT)}
    named |= {name: _naming(posts[name], names) for name in _REFERENCES}
    for name, where in named.items():
        cleaned = blanked(cleaned, [name], where)
    elsewhere = [_where(posts[name], names, names.in_payload) for name in columns(Holds.PAYLOAD)]
    for name in columns(Holds.LINKS):
        elsewhere.append(_naming(_joined(posts[name]), names))
        cleaned = _edited(cleaned, name, elsewhere[-1], lambda urls: [url for url in urls if names.erased(url) == url])
    # Where nothing recorded whose a quoted post is, only the payload or a link can tell.
    is_unsigned = posts["quoted"].is_valid().to_numpy() & ~_any_signed(credits_of(posts))
    may_quote = named["quoted"] | (is_unsigned & np.any(elsewhere, axis=0))
    cleaned = blanked(cleaned, columns(Holds.QUOTATION, Holds.CREDITS), may_quote)
    # A payload that names the account may hold its profile or a whole quoted post, so none of it is kept.
    reworded = [pc.not_equal(_joined(cleaned[name]), _joined(posts[name])).fill_null(False) for name in prose]
    cleaned = blanked(cleaned, columns(Holds.PAYLOAD), np.any([*elsewhere, *named.values(), *reworded], axis=0))
    is_repost = pc.field("kind") == "repost"
    return cleaned.filter(~(is_repost & pc.field("target").is_null() & pc.field("text").isin([f"RT @{ERASED}"])))


def _without_mentions(posts: pa.Table, names: Names) -> pa.Table:
    """Erase what a post itself marks as a mention of the accounts. That can be false, so it counts only there."""
    may_mention = names.may_be_in(posts["raw"])
    raws = iter(posts["raw"].filter(may_mention).to_pylist())

    def erased(text: str | None) -> str | None:
        shown = [handle for account, handle in payloads.mentions(next(raws)) if account in names.names]
        return Names(shown).erased(text) if shown and text else text

    return _edited(posts, "text", may_mention, erased)


def _any_signed(credits: pa.Array) -> Bools:
    return _any_item(credited_accounts(credits.flatten()).is_valid(), credits)


def _any_item(chosen: pa.Array, lists: pa.Array) -> Bools:
    """Which lists have a chosen item, given a mask over all their items."""
    found = np.zeros(len(lists), bool)
    found[pc.list_parent_indices(lists).filter(chosen).to_numpy()] = True
    return found


def _is_in(column: pa.ChunkedArray, values: set[str]) -> Bools:
    if len(values) > len(column):
        values = values.intersection(distinct(column))
    return np.array(pc.is_in(column, pa.array(values, pa.string())), bool)


def _naming(column: pa.ChunkedArray, names: Names) -> Bools:
    return _where(column, names, lambda text: names.erased(text) != text)


def _where(column: pa.ChunkedArray, names: Names, test: Callable[[str], bool]) -> Bools:
    found = names.may_be_in(column)
    found[found] = [test(text) for text in column.filter(found).to_pylist()]
    return found


def _erased(rows: pa.Table, columns: Iterable[str], names: Names) -> pa.Table:
    for name in columns:
        erase = names.erased_throughout if pa.types.is_list(rows[name].type) else names.erased
        rows = _edited(rows, name, names.may_be_in(_joined(rows[name])), erase)
    return rows


def _edited(rows: pa.Table, name: str, where: Bools, edit: Callable[..., object]) -> pa.Table:
    if not where.any():
        return rows
    column = rows[name]
    edits = pa.array(map(edit, column.filter(where).to_pylist()), column.type)
    order = np.arange(len(column))
    order[where] = len(column) + np.arange(len(edits))
    return with_values(rows, name, pa.chunked_array([*column.chunks, edits]).take(order))


def _joined(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(column, " ") if pa.types.is_list(column.type) else column


def _present(rows: pa.Table, columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name in rows.column_names]


def values_in(tables: Mapping[str, pa.Table], kinds: Sequence[Holds]) -> set[str]:
    """The distinct texts in the columns of these kinds."""
    found = (rows[name] for table, rows in tables.items() for name in _present(rows, holding(table, *kinds)))
    return set(distinct(*(pc.list_flatten(each) if pa.types.is_list(each.type) else each for each in found)))
