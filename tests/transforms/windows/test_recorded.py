"""Sorting a recording and playing it, without Beam."""

import random
from collections import defaultdict

import pytest

from policy_state import Listener, Rules
from transforms.blocks import Classification, classify_posts
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.posts import Post, post_table
from transforms.windows.recorded import RecordedChooser
from transforms.windows.sorting import Outline, as_span, by_id, by_span, reconciled
from transforms.windows.state import Chosen, LoopKeeper, State

HOW = Classification(topic=TopicSpec(keywords=["flood", "-film"]))
MINUTE = 60_000_000


def group(splits):
    groups = defaultdict(list)
    for parts in splits:
        for key, part in parts.items():
            groups[key].append(part)
    return sorted(groups.items())


def spans_of(posts, *, buckets=1, block_posts=1000, span_posts=1000):
    starts = range(0, len(posts), block_posts)
    blocks = [classify_posts(post_table(posts[start : start + block_posts]), HOW) for start in starts]
    spans = Outline.join(Outline.of(block, 60, []) for block in blocks).spans(60, [], span_posts)
    distinct = [reconciled(parts) for _, parts in group(by_id(block, buckets) for block in blocks)]
    return [as_span(start, parts, spans) for start, parts in group(by_span(block, spans, 60) for block in distinct)]


def sets_of(blocks, *, new_workers=False):
    def chooser():
        return RecordedChooser(LoopKeeper(lambda _: Loop(Listener(Rules(k=3, window_seconds=60)))))

    state, first = State(), chooser()
    outputs = [output for block in blocks for output in (chooser() if new_workers else first).receive(block, state)]
    assert not state.pending.read()
    return [output for output in outputs if isinstance(output, Chosen)]


@pytest.mark.parametrize("seed", range(3))
def test_buckets_spans_their_order_and_the_worker_change_nothing(seed):
    rng = random.Random(seed)
    posts = [
        Post(str(number), f"a{rng.randrange(12)}", rng.choice(["flood", "cats"]), rng.randrange(40 * MINUTE))
        for number in range(400)
    ]
    posts += [post._replace(time=45 * MINUTE) for post in posts[:60]]  # the last span holds only copies
    expected = sets_of(spans_of(posts))
    assert [chosen.window for chosen in expected] == list(range(46))
    blocks = spans_of(rng.sample(posts, len(posts)), buckets=7, block_posts=90, span_posts=50)
    assert (len(blocks), sum(map(len, blocks)), len(blocks[-1])) == (9, 400, 0)
    assert sets_of(rng.sample(blocks, len(blocks)), new_workers=True) == expected


@pytest.mark.parametrize("buckets", [1, 16])
def test_bluesky_reposts_and_quotes_get_the_text_that_they_lack(buckets):
    posts = [
        Post("at://ann/1", "ann", "Look", 0, attached="Flood destroys homes", links=["https://news.example"]),
        Post("at://bob/2", "bob", "", MINUTE, "repost", "ann", "at://ann/1"),
        Post("at://cat/3", "cat", "Awful", 2 * MINUTE, quoted="at://ann/1"),
        Post("at://dan/4", "dan", "A film", 3 * MINUTE, quoted="at://ann/1"),
        Post("at://eve/5", "eve", "", 4 * MINUTE, "repost", "cat", "at://cat/3"),
        Post("at://fay/6", "fay", "", 5 * MINUTE, "repost", "zed", "at://zed/0"),
    ]
    (block,) = spans_of(posts[::-1], buckets=buckets, block_posts=2)
    assert block["text"].to_pylist() == ["Look", "Look", "Awful", "A film", "Awful", ""]
    assert block["on_topic"].to_pylist() == [True, True, True, False, False, False]
    assert block["links"].to_pylist()[1] == ["https://news.example"]
