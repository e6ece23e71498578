"""From the same answers, a live study of polled sources chooses and stores what a replay does."""

import random

import msgspec
import pandas as pd
import pytest

import earshot
from tests.transforms.windows.test_sealed import FIRST, LENGTH, OPENING, Job, seals
from transforms.parse.platforms.canonical import as_record
from transforms.polling import Request
from transforms.posts import MICROSECONDS, Post
from transforms.windows.wire import RecordKey

WINDOWS, PAGE, SPAN = 40, 3, LENGTH * MICROSECONDS
RULES = {"k": 1, "page": PAGE, "reward": "count", "discover": "interactions", "hears": "own"}


def answered(window, requests, posts=(), count=None):
    """A window's records, as the connector writes them."""
    keys = (
        RecordKey(type="payload", window=FIRST + window, serial=n, time=requests[0].time) for n in range(len(posts))
    )
    records = [(msgspec.json.encode(key), as_record(post)) for key, post in zip(keys, posts, strict=True)]
    return [*records, *seals(window, count or len(posts), {}, requests=requests)]


def test_live_equals_replay(tmp_path):
    draw, start = random.Random(0), FIRST * SPAN
    rates = {("ann", "flood"): 50, ("bob", "lunch"): 70, ("bob", "flood"): 10, ("cat", "lunch"): 10}
    written = [(start + draw.randrange(WINDOWS * SPAN), *said) for said, count in rates.items() for _ in range(count)]
    posts = [Post(f"p{time}", author, text, time) for time, author, text in sorted([(start, "cat", "hello"), *written])]
    (tmp_path / "posts.jsonl").write_bytes(b"\n".join(map(as_record, posts)))
    given = {
        "keywords": ["flood"],
        "seeds": ["ann", "bob", "cat"],
        "window": f"{LENGTH}s",
        "deadline": f"{2 * LENGTH}s",
    }
    run = earshot.replay(tmp_path / "posts.jsonl", out=tmp_path / "replay", **given, **RULES)

    job, asked = Job(tmp_path / "live", "schedule", deadline_seconds=2 * LENGTH, **RULES).feed(OPENING), {}
    for window in range(WINDOWS):
        (account,), now = job.controls[window], start + (window + 1) * SPAN
        last, asked[account] = asked.get(account, start), now
        page = [post for post in posts if post.author == account and last <= post.time < now][-PAGE:]
        request = Request(account, now, page[0].time, last) if len(page) == PAGE else Request(account, now, last)
        job.feed(answered(window, [request], page))

    exposure = pd.DataFrame(job.rows("exposure"))
    assert exposure["account"].value_counts().nunique() == 3
    for column in ("account", "seconds", "reward", "score", "messages"):
        assert exposure[column].tolist() == pytest.approx(run.exposure[column].tolist(), nan_ok=True)
    caught = dict(zip(run.posts["id"], run.posts["caught"], strict=True))
    assert {row["id"]: row["caught"] for row in job.rows("posts")} == caught
    assert sorted(row["account"] for row in job.rows("gaps")) == sorted(run.gaps["account"]) != []


def test_a_failed_request_and_one_whose_records_were_lost_are_not_silence(tmp_path):
    job, now = Job(tmp_path, "schedule", **RULES).feed(OPENING), FIRST * SPAN + 1
    job.feed(answered(0, [Request(*job.controls[0], now, now, failure="it answered HTTP 500")]))
    job.feed(answered(1, [Request(*job.controls[1], now + SPAN, now)], count=1))
    job.feed([record for window in (2, 3, 4) for record in seals(window, 0, {})])
    failed, short, *_ = job.rows("exposure")
    assert (failed["failure"], failed["reward"], short["reward"]) == ("it answered HTTP 500", None, None)
    assert short["failure"].startswith("incomplete")
