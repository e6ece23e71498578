"""Settle what the posts of one input mean for each other: which are copies, and what one record leaves to another.

A retweet may have only the start of its text, and a Bluesky repost none. A comment on Reddit or Telegram names the
post that it answers, but not that post's author. A quote may give only the id of the post that it quotes.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Bools, Ints
from transforms.parse.platforms import attachment
from transforms.posts import TEXTS, credit

# What a post lends to those that refer to it.
LENT = ["id", "author", "text", "language", "links", "hashtags", "quoted", "attached", "attached_from"]

_CUT = r"(?s)^RT @\w+:? .*(…|\.\.\.)$|… https?://t\.co/\w+$"
_SHORTEST_CUT = 125  # Twitter cut texts at 140 characters, or at the word before
LONG_ID = 15  # characters; an id so long is known to its whole platform or server


def is_cut(posts: pa.Table) -> pa.Array:
    """Whether each post's text was cut short by Twitter."""
    text = posts["text"]
    # Few texts have an ellipsis at either place, and these tests are far cheaper than the pattern.
    end = pc.binary_slice(text.cast(pa.binary()), -28, None)
    suspect = pc.or_(pc.match_substring(end, "…"), pc.ends_with(text, "...")).combine_chunks()
    suspects = text.filter(suspect).combine_chunks()
    cut = pc.and_(pc.match_substring_regex(suspects, _CUT), pc.greater_equal(pc.utf8_length(suspects), _SHORTEST_CUT))
    return pc.replace_with_mask(suspect, suspect, cut)


def cut_warnings(cut: int, posts: int) -> list[str]:
    """What to say of the texts that are still cut, once all that can be has been filled in."""
    warning = (
        f"{cut:,} of {posts:,} texts were cut at 140 characters, so keywords may miss them. "
        "A cut retweet gets its whole text only if it names its original and the input has that."
    )
    return [warning] if 100 * cut > posts else []


def identity(post_id: str, author: str) -> str:
    """What only the copies of one post share. Each Telegram channel and Mastodon server has a post 17.

    >>> identity("17", "ann") == identity("17", "ben")
    False
    """
    return post_id if post_id.startswith("at://did:") else f"{post_id} {author}"


def first_copies(ids: Ints, authors: Ints, by_handle: Bools) -> Bools:
    """Which rows are the first of their id and author, each of which is given as a number.

    One tool may name a post's author by id and another by handle, so a row `by_handle` gives way to any that is not.
    """
    order = np.lexsort([authors, ids])
    first = np.ones(len(order), bool)
    first[order[1:]] = (np.diff(ids[order]) != 0) | (np.diff(authors[order]) != 0)
    if by_handle.any():
        first[by_handle] &= ~np.isin(ids[by_handle], ids[~by_handle])
    return first


def is_by_handle(posts: pa.Table) -> Bools:
    """Whether each post has an id that its whole platform knows, but only a handle for its author."""
    has_id = pc.or_(pc.ascii_is_decimal(posts["author"]), pc.starts_with(posts["author"], "did:"))
    return np.asarray(pc.and_not(pc.greater_equal(pc.binary_length(posts["id"]), LONG_ID), has_id))


def unambiguous(lenders: pa.Table) -> pa.Table:
    """Of distinct posts, those that an id alone can name."""
    counts = pc.value_counts(lenders["id"])
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return lenders.filter(pc.invert(pc.is_in(lenders["id"], shared))) if len(shared) else lenders


def lender_of(posts: pa.Table) -> pa.ChunkedArray:
    """For each post, the id of the post that has what it lacks; null if it lacks nothing."""
    no_target = posts["target"].is_null()
    original = pc.if_else(pc.or_(no_target, _lacks_content(posts)), posts["original"], None)
    # Bluesky's streams never give the quoted text, whatever else is attached.
    no_quote = pc.or_kleene(posts["attached"].is_null(), pc.starts_with(posts["quoted"], "at://"))
    return pc.coalesce(
        original, pc.if_else(no_target, posts["parent"], None), pc.if_else(no_quote, posts["quoted"], None)
    )


def completed(posts: pa.Table, lenders: pa.Table) -> pa.Table:
    """Give posts what they lack. `lenders` has, row for row, the columns `LENT` of each one's lender, or nulls."""

    def is_lent_by(role: str) -> pa.ChunkedArray:
        return pc.equal(posts[role], lenders["id"]).fill_null(False)

    is_addressed = pc.or_(is_lent_by("original"), is_lent_by("parent"))
    changed = {"target": pc.coalesce(posts["target"], pc.if_else(is_addressed, lenders["author"], None))}
    changed |= _with_quote(posts, lenders, is_lent_by("quoted").combine_chunks())
    borrows = pc.and_(is_lent_by("original"), _lacks_content(posts))
    for name in LENT[2:]:
        own = changed.get(name, posts[name])
        changed[name] = pc.if_else(borrows, pc.coalesce(lenders[name], own), own)
    for name, column in changed.items():
        posts = posts.set_column(posts.schema.get_field_index(name), posts.field(name), column)
    return posts


def _lacks_content(posts: pa.Table) -> pa.ChunkedArray:
    return pc.or_(pc.equal(posts["text"], ""), is_cut(posts))


def _with_quote(posts: pa.Table, lenders: pa.Table, quotes: pa.Array) -> dict[str, pa.Array]:
    """Add a quoted post's text and attached text, unless the platform already gave them, and say whose they are."""
    attached, credits = posts["attached"].combine_chunks(), posts["attached_from"].combine_chunks()
    texts, more_credits = [], []
    for own, quoted in zip(attached.filter(quotes).to_pylist(), lenders.filter(quotes).to_pylist(), strict=True):
        parts = [quoted["text"], quoted["attached"]]
        texts.append(attachment([own, *(part for part in parts if part and part not in (own or ""))]))
        more_credits.append(credit(quoted["id"], quoted["author"], quoted["attached_from"]))
    # Arrow cannot replace a list by a mask.
    order = pc.replace_with_mask(pa.arange(0, len(posts)), quotes, pa.arange(len(posts), len(posts) + len(texts)))
    return {
        "attached": pc.replace_with_mask(attached, quotes, pa.array(texts, pa.string())),
        "attached_from": pa.concat_arrays([credits, pa.array(more_credits, TEXTS)]).take(order),
    }
