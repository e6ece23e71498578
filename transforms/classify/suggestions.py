"""Suggest keywords and hashtags that a topic may be missing, for the researcher to accept or not."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Ints
from transforms.classify.keywords import Keywords
from transforms.posts import topic_text

_FEWEST_POSTS, _FEWEST_AUTHORS = 5, 3  # fewer would suggest accidents, or one account's slogan
_LEAST_LIFT = 5  # how many times commoner a term must be on topic than elsewhere
_LEAST_SHARE = 0.15  # of the posts that hold a term, those on topic
# One word or tag between spaces, without its punctuation. Links, @mentions and entities do not fit.
_TERM = r"^[^\pL\pN#@&]*(?P<term>#?\pN*\pL[\pL\pN\pM_]+(?:-[\pL\pN]+)?)(?:['\x{2019}]s)?[^\pL\pN\x{2026}]*$"
_LONGEST_TERM = 40


class Suggestion(NamedTuple):
    term: str
    on_topic: int  # the on-topic posts that hold it
    other: int  # the other posts that hold it, which it would add as a keyword


def suggest(posts: pa.Table, keywords: Sequence[str] = (), limit: int = 10, *, loose: bool = False) -> list[Suggestion]:
    """Terms that are common in on-topic posts and rare in the others, best first, but none that `keywords` cover.

    `posts` has `author`, `on_topic` and the columns of `topic_text`. A text counts once, however often it is reposted.
    """
    texts = topic_text(posts).fill_null("")
    first = np.unique(texts.dictionary_encode().indices.to_numpy(), return_index=True)[1]
    on_topic = posts["on_topic"].fill_null(False).to_numpy()[first]
    if on_topic.all() or not on_topic.any():
        return []
    authors = posts["author"].combine_chunks().dictionary_encode().indices.to_numpy()[first]
    terms, rows, ids = _terms_in(texts.take(first))

    hit = on_topic[rows]
    inside, outside = (np.bincount(ids[side], minlength=len(terms)) for side in (hit, ~hit))
    users = np.bincount(_distinct(authors[rows[hit]] * np.int64(len(terms)) + ids[hit]) % len(terms), None, len(terms))
    share = inside / (inside + outside).clip(1)
    rare_elsewhere = inside / on_topic.sum() >= _LEAST_LIFT * outside / (~on_topic).sum()
    worthy = (inside >= _FEWEST_POSTS) & (users >= _FEWEST_AUTHORS) & (outside > 0) & (share >= _LEAST_SHARE)
    candidates = np.flatnonzero(worthy & rare_elsewhere)

    # Purity counts twice, since a keyword that drags in the wrong posts costs more than one left out.
    ranked = candidates[np.argsort(-(inside * share**2)[candidates], kind="stable")]
    names = terms.take(ranked)
    if keywords:
        covered = Keywords(keywords, loose=loose).matched(names, exclude=False)
        ranked = ranked[pc.list_value_length(covered).to_numpy() == 0]
    return [Suggestion(terms[term].as_py(), int(inside[term]), int(outside[term])) for term in ranked[:limit].tolist()]


def _terms_in(texts: pa.Array) -> tuple[pa.Array, Ints, Ints]:
    """The distinct words and tags in sorted order, then a text's row and a term's place for each term of each text."""
    split = pc.ascii_split_whitespace(texts)
    pieces = split.flatten().dictionary_encode()
    words = pc.struct_field(pc.extract_regex(pc.utf8_lower(pieces.dictionary), _TERM), "term")
    terms = words.filter(pc.less_equal(pc.utf8_length(words), _LONGEST_TERM)).unique().sort()
    ids = pc.index_in(words, value_set=terms).fill_null(-1).to_numpy()[pieces.indices.to_numpy()]
    rows = pc.list_parent_indices(split).to_numpy()
    rows, ids = np.divmod(_distinct(rows[ids >= 0] * len(terms) + ids[ids >= 0]), max(1, len(terms)))
    return terms, rows, ids


def _distinct(numbers: Ints) -> Ints:
    """In no order. Arrow finds them ten times as fast as NumPy."""
    found: Ints = pc.unique(numbers).to_numpy()
    return found
