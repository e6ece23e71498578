import json
from collections import Counter

import pyarrow.parquet as pq
import pytest

from policy_state.errors import EarshotError
from tests.support import real_data
from tests.transforms.parse.samples import ids_of, posts_of, read


@pytest.mark.parametrize(
    ("name", "posts", "rejected"),
    [
        ("twitter_v1/tweepy_hometimeline.jsonl", 19, 0),
        ("twitter_v1/tweepy_searchtweets.jsonl", 15, 0),
        ("x_v2/brexit.jsonl", 100, 0),
        ("x_v2/flat.jsonl", 100, 0),
        ("x_v2/streaming_output_with_error.jsonl", 7, 1),
        ("x_v2/edited.jsonl", 1, 0),
        ("x_v2/payload-v2-tweet-retweet.json", 6, 0),
        ("bluesky/jetstream_v1.jsonl", 32, 0),
        ("mastodon/public_timeline_2017.json", 20, 0),
        ("mastodon/streaming_update.json", 1, 0),
        ("csv/getoldtweets3.csv", 300, 0),
        ("csv/snscrape_style.csv", 251, 0),
        ("csv/twitwi_tweets.csv", 4, 0),
        ("csv/kaggle_airline_excel_mangled.csv", 300, 0),
        ("other/congress-2020-11-08.json", 890, 0),
    ],
)
def test_each_file_gives_its_count(name, posts, rejected):
    block = read(real_data(f"formats/{name}"))
    assert (len(set(ids_of(block))), len(block.rejected)) == (posts, rejected)
    assert all(post.target for post in posts_of(block) if post.kind != "post")


@pytest.mark.parametrize(("name", "cause"), [("counts", "count of posts"), ("tweets_compliance", "2 deletions")])
def test_files_without_posts(name, cause):
    with pytest.raises(EarshotError, match=cause):
        read(real_data(f"formats/x_v2/{name}.jsonl"))


def test_jetstream_events_add_up():
    block = read(real_data("formats/bluesky/jetstream_v1.jsonl"))
    assert Counter(post.kind for post in posts_of(block))["repost"] == 15
    assert (len(block.deletions), block.skipped) == (1, 152 - 33)


def test_reposts_take_the_original_from_the_includes():
    path = real_data("formats/x_v2/brexit.jsonl")
    included = {tweet["id"]: tweet for tweet in json.loads(path.read_bytes())["includes"]["tweets"]}
    reposts = [post for post in posts_of(read(path)) if post.kind == "repost"]
    assert len(reposts) == 67
    for post in reposts:
        assert (post.text, post.target) == (included[post.original]["text"], included[post.original]["author_id"])


def test_flat_records_agree_with_the_canonical_copy_of_the_same_day():
    posts = posts_of(read(real_data("formats/other/congress-2020-11-08.json")))
    table = pq.read_table(real_data("streams/congress.parquet"), filters=[("id", "in", [post.id for post in posts])])
    expected = zip(
        table["id"].to_pylist(), table["time"].cast("int64").to_pylist(), table["kind"].to_pylist(), strict=True
    )
    assert {(post.id, post.time, post.kind) for post in posts} == set(expected)
