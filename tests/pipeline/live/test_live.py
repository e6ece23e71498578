"""The closed loop through a real broker makes the choices that a replay makes."""

import json
import signal
import subprocess
from collections import Counter
from contextlib import closing

import pytest
from jsonschema import Draft202012Validator

from pipeline.broker.topics import ensure_topics
from pipeline.connectors.topics import PostsWriter, read_tail
from tests.pipeline.studies import (
    WINDOW_SECONDS,
    congress_recording,
    control_sets,
    follow_sets,
    read_topic,
    replay,
    rows_of,
    running,
    summary_of,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import ROOT, earshot, real_data
from transforms.windows.wire import Watched

pytestmark = pytest.mark.kafka

TOPIC = {"keywords": ["covid", "ginsburg", "court", "vote"], "k": 30}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return congress_recording(tmp_path_factory.mktemp("recording"))


def assert_same_run(live, replayed):
    for table, apart_from in (("exposure", ()), ("windows", ()), ("accounts", ()), ("posts", ("raw",))):
        ours, theirs = (
            [{key: value for key, value in row.items() if key not in apart_from} for row in rows_of(run, table)]
            for run in (live, replayed)
        )
        assert ours == theirs, table
    assert summary_of(live)["total_reward"] == summary_of(replayed)["total_reward"] > 0


@pytest.mark.parametrize(("policy", "minutes"), [("cucbv", 15), ("hidden-linucb", 60)])
def test_follow_sets_equal_those_of_replay(policy, minutes, broker, recording, tmp_path):
    settings = TOPIC | {"policy": policy, "window": f"{minutes}m", "discover": "active"}
    if policy == "hidden-linucb":
        settings["model"] = tmp_path / "model"
        earshot("train", "--corpus", real_data("streams/uk-election.jsonl.zst"), "--out", settings["model"])
    study = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings)
    earshot("up", study)
    replayed = replay(recording, tmp_path / "replayed", **settings)

    expected, sent = follow_sets(replayed), control_sets(broker, study)
    assert len(expected) >= 3000 // minutes
    assert {window: sent[window] for window in expected} == expected
    assert_same_run(tmp_path / "run", replayed)

    counts = summary_of(tmp_path / "run")["counts"]
    assert counts["rejected"] == 1
    assert summary_of(replayed)["counts"]["duplicates"] > counts["duplicates"] == 0  # the source plays each id once
    assert counts["gaps"] == 0
    assert any(row["followed"] and not row["posts"] for row in rows_of(tmp_path / "run", "windows"))
    records = read_topic(broker, topics_of(study).posts)
    assert len(Counter(record.partition for record in records if b'"payload"' in record.key)) == 3
    assert_messages_fit_their_schemas(broker, topics_of(study))


def test_a_pilot_and_a_budget_give_the_choices_of_replay(broker, recording, tmp_path):
    lines = recording.read_text().splitlines()[:2500]
    (pilot := tmp_path / "pilot.jsonl").write_text("\n".join(line for line in lines[:1000] if "court" in line.lower()))
    (later := tmp_path / "later.jsonl").write_text("\n".join(lines[1100:]))
    settings = TOPIC | {"reward": "count", "hears": "own", "discover": "interactions", "pilot": pilot}
    settings |= {"daily_posts": 25, "stay": "2h", "window": "50m"}  # midnight falls inside such a window
    settings |= {"sample_rate": 0.01, "sample_unit": "message"}
    earshot("up", write_study(tmp_path, broker, {"type": "recording", "files": [later]}, **settings))

    run = tmp_path / "run"
    assert_same_run(run, replay(later, tmp_path / "replayed", **settings))
    assert max(Counter(row["time"].date() for row in rows_of(run, "posts")).values()) == 25
    assert any(row["seconds"] < 3000 for row in rows_of(run, "exposure"))
    assert "pilot" in {row["how"] for row in rows_of(run, "accounts")}


@pytest.mark.parametrize(
    "more", [{"keep_matches": True, "daily_posts": 40, "sample_rate": 0.02}, {}], ids=["kept", "seen"]
)
def test_a_study_from_a_topic_alone_gives_the_choices_of_replay(more, broker, recording, tmp_path):
    settings = TOPIC | {"discover": "topic", "window": "2h"} | more
    study = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings)
    earshot("up", study)

    run = tmp_path / "run"
    assert_same_run(run, replay(recording, tmp_path / "replayed", **settings))
    stored = {row["id"]: row["why"] for row in rows_of(run, "posts")}
    assert ("matched" in stored.values()) == bool(more)
    sent = [(json.loads(record.key), record.value) for record in read_topic(broker, topics_of(study).posts)]
    posts = [json.loads(value) for key, value in sent if key["type"] == "payload" and key["why"] != "notice"]
    unstored = [post["text"].lower() for post in posts if post["id"] not in stored]
    assert bool(unstored) != bool(more)
    assert all(any(word in text for word in TOPIC["keywords"]) for text in unstored)


def test_a_post_that_a_connector_sends_again_is_stored_once_and_counted(broker, tmp_path):
    (tmp_path / "seeds.txt").write_text("ann\n")
    study = write_study(tmp_path, broker, {"type": "external"}, keywords=["flood"], k=1, seeds="seeds.txt")
    topics, run = topics_of(study), tmp_path / "run"
    ensure_topics(broker, topics)
    with running("up", study), closing(PostsWriter(broker, topics.posts, read_tail(broker, topics.posts))) as posts:
        posts.seal(window=100, window_seconds=WINDOW_SECONDS, opening=True)
        for window, ids in enumerate(["112", "3", "", "", "14"], 101):
            start, end = (edge * WINDOW_SECONDS * 10**6 for edge in (window, window + 1))
            for id_ in ids:
                post = {"id": id_, "author": "ann", "text": "flood", "time": "2024-03-01T12:00:00Z"}
                posts.write(json.dumps(post).encode(), type="payload", window=window, why="followed", time=start)
            posts.seal(window=window, window_seconds=WINDOW_SECONDS, watched=[Watched(["ann"], [(start, end)])])
        wait_for(lambda: windows_archived(run) == 5, "the windows")
    assert [row["id"] for row in rows_of(run, "posts")] == ["1", "2", "3", "4"]
    assert summary_of(run)["counts"]["duplicates"] == 2


def test_the_notices_in_a_recording_are_applied(broker, tmp_path):
    def tweet(number):
        time = f"Fri Mar 01 0{number}:00:00 +0000 2024"
        return {
            "id_str": str(number),
            "user": {"id_str": "10", "screen_name": "ann"},
            "text": "vote",
            "created_at": time,
        }

    notices = [{"delete": {"status": {"id": 2, "user_id": 10}}}, {"limit": {"track": 12}}]
    recording = tmp_path / "tweets.jsonl"
    recording.write_text("\n".join(map(json.dumps, [*map(tweet, range(1, 5)), *notices])))
    settings = TOPIC | {"discover": "active"}
    earshot("up", write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings))

    run = tmp_path / "run"
    assert [row["id"] for row in rows_of(run, "posts")] == ["3", "4"]
    assert [(row["account"], row["handle"]) for row in rows_of(run, "profiles")] == [("10", "ann")]
    assert ["12 posts withheld" in row["cause"] for row in rows_of(run, "gaps")] == [True]
    assert_same_run(run, replay(recording, tmp_path / "replayed", **settings))


def assert_messages_fit_their_schemas(broker, topics):
    posts = read_topic(broker, topics.posts)
    sent = {
        "posts-key": [record.key for record in posts],
        "posts-seal": [record.value for record in posts if json.loads(record.key)["type"] == "seal"],
        **{
            name: [record.value for record in read_topic(broker, getattr(topics, name)) if record.value]
            for name in ("control", "results", "leases")
        },
    }
    for name, messages in sent.items():
        validator = Draft202012Validator(json.loads((ROOT / "docs" / "schemas" / f"{name}.v1.json").read_text()))
        assert messages
        for message in messages[:50]:
            validator.validate(json.loads(message))


def test_ctrl_c_stops_cleanly_and_the_study_resumes(broker, recording, tmp_path):
    seeds = tmp_path / "seeds.txt"
    seeds.write_text("senategop\nsenatedems\nhousegop\nhousedemocrats\n")
    settings = TOPIC | {"discover": "interactions", "seeds": seeds, "sample_rate": 0.05, "random_share": 0.1}
    settings["window"] = "30m"
    study, run = (
        write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings),
        tmp_path / "run",
    )
    ensure_topics(broker, topics_of(study))

    with running("up", study, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(control_sets(broker, study)) > 5, "the first windows")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == 0
    assert summary_of(run)["finished"]
    stopped_at = windows_archived(run)

    original = study.read_text()
    study.write_text(original.replace("k = 30", "k = 31").replace('"vote"', '"ballot"'))
    refusal = earshot("up", study, expect=2).stderr
    assert "k was 30 and is now 31" in refusal
    assert "the topic or its model has changed" in refusal
    assert "earshot amend" in refusal

    study.write_text(original)
    earshot("up", study)
    assert windows_archived(run) > stopped_at
    assert_same_run(run, replay(recording, tmp_path / "replayed", **settings))
    assert {row["why"] for row in rows_of(run, "posts")} == {"followed", "sampled"}
    assert not rows_of(run, "gaps")
