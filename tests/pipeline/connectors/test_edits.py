"""X sends an edit as a new post. Only the latest version is kept."""

import json

from tests.pipeline.studies import replay, rows_of
from transforms.parse.records import parse_record
from transforms.posts import Deletion

FIRST, SECOND, THIRD, REPOST = (str(2_100_000_000_000_000_001 + number) for number in range(4))


def line(id, text, minute, history=(), author="7001", **more):
    data = {"id": id, "author_id": author, "text": text, "created_at": f"2026-11-02T09:{minute:02}:00.000Z"}
    return json.dumps({"data": data | {"edit_history_tweet_ids": [*history] or [id]} | more, "matching_rules": []})


def test_an_edit_replaces_its_earlier_versions_and_leaves_other_peoples_posts(tmp_path):
    lines = [
        line("1", "hello", 0),
        line("2", "hello", 0, author="7002"),
        line(FIRST, "flood at 2 m", 11),
        line(REPOST, "RT flood at 2 m", 12, author="7002", referenced_tweets=[{"type": "retweeted", "id": FIRST}]),
        line(SECOND, "flood at 3 m", 13, [FIRST, SECOND]),
        line(THIRD, "flood at 4 m", 25, [FIRST, SECOND, THIRD]),
    ]
    (tmp_path / "stream.jsonl").write_text("\n".join(lines))
    run = replay(tmp_path / "stream.jsonl", tmp_path / "run", window="10m", keywords=["flood"], k=2)
    assert {row["id"]: row["text"] for row in rows_of(run, "posts")} == {
        REPOST: "RT flood at 2 m",
        THIRD: "flood at 4 m",
    }


def test_an_old_version_that_is_looked_up_later_removes_no_newer_one():
    _, *replaced = parse_record(line(SECOND, "flood at 3 m", 13, [FIRST, SECOND, THIRD]).encode())
    assert replaced == [Deletion(FIRST, "7001", edited=True)]
