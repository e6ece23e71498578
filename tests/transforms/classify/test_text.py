from itertools import pairwise

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transforms.classify import words
from transforms.classify.words import Encoder, items_of, words_of


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RT @ann: See HTTPS://t.co/x, #Climate &amp; co2!", ["rt", "see", "climate", "co2"]),
        ("caf&eacute; CAFE\u0301 &#67;afé", ["café"] * 3),
        ("R&regulation", ["regulation"]),
        ("İstanbul भारत", ["istanbul", "भारत"]),
        ("https://t.co/x\u00a0after", ["after"]),
    ],
)
def test_words(text, words):
    assert words_of(text) == words


def encoded_words(texts, offset=0):
    words = {}
    encoder = Encoder(lambda word: [words.setdefault(word, len(words))])
    offsets, ids = encoder.encode(pa.array(["skipped"] * offset + texts, pa.string())[offset:])
    spelled = [list(words)[number] for number in ids]
    return [spelled[start:end] for start, end in pairwise(offsets)]


PIECES = ["http://", "https://a.b", "@", "&amp;", "&#233;", "&nbsp;", "ab", "É", "\u00a0", "\n", " ", *".,:#'()&;_"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(), max_size=5), st.integers(0, 2))
def test_the_fast_encoder_finds_exactly_the_words_of_each_text(texts, offset):
    assert encoded_words(texts, offset) == [words_of(text) for text in texts]


def test_a_full_cache_changes_nothing(monkeypatch):
    monkeypatch.setattr(words, "_MAX_REMEMBERED", 2)
    assert encoded_words(["aa bb cc dd aa", "x" * 99]) == [["aa", "bb", "cc", "dd", "aa"], ["x" * 99]]


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("See (https://a.org/X?a=1&amp;b=2). Again: https://a.org/X?a=1&b=2", ["https://a.org/X?a=1&b=2"]),
        ("http://a.org and http://b.org", ["http://a.org", "http://b.org"]),
        ("RT @ann: Big  NEWS, @bob!", ["big news"]),
        ("Big news https://t.c\u2026", ["big news"]),
        ("🔥 🔥", ["🔥 🔥"]),
        ("@ann ", []),
    ],
)
def test_items(text, items):
    assert items_of(text) == items
