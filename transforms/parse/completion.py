"""Fill in what a record leaves to another post of the same input, and find the texts that are cut or escaped.

A retweet may have only the start of its text, and a Bluesky repost none. A comment on Reddit or Telegram names the
post that it answers, but not that post's author. A quote may give only the id of the post that it quotes.
"""

import pyarrow as pa
import pyarrow.compute as pc

from transforms.parse.platforms.common import attachment
from transforms.posts import TEXTS, credit

# What a post lends to those that refer to it.
LENT = ["id", "author", "text", "language", "links", "hashtags", "quoted", "attached", "attached_from"]

_CUT = r"(?s)^RT @\w+:? .*(…|\.\.\.)$|… https?://t\.co/\w+$"
_SHORTEST_CUT = 125  # Twitter cut texts at 140 characters, or at the word before
_ESCAPED = (
    r"""(?s)^b['"].*['"]$|<U\+[0-9A-F]{4,8}>|\\u[0-9a-fA-F]{4}|(\\x[0-9a-f]{2}){2}|(<[c-f][0-9a-f]>)<[89ab][0-9a-f]>"""
)


def is_cut(posts: pa.Table) -> pa.ChunkedArray:
    """Whether each post's text was cut short by Twitter."""
    text = posts["text"]
    # Few texts have an ellipsis at either place, and these tests are far cheaper than the pattern.
    end = pc.binary_slice(text.cast(pa.binary()), -28, None)
    suspect = pc.or_(pc.match_substring(end, "…"), pc.ends_with(text, "...")).combine_chunks()
    suspects = text.filter(suspect).combine_chunks()
    cut = pc.and_(pc.match_substring_regex(suspects, _CUT), pc.greater_equal(pc.utf8_length(suspects), _SHORTEST_CUT))
    return pa.chunked_array([pc.replace_with_mask(suspect, suspect, cut)])


def is_escaped(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whether each text has letters as Python or R escape them, such as \\xc3\\xa9 or <U+00E9>."""
    return pc.match_substring_regex(texts, _ESCAPED)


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
