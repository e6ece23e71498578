"""The events topic on a real broker, read by the manual's recipe, which knows nothing of Earshot."""

import json
import random
import re
import subprocess
import sys

import duckdb
import jsonschema
import pytest
from msgspec.structs import replace

from pipeline.broker.topics import ensure_topics
from pipeline.live.events import Event
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES
from tests.pipeline.studies import read_topic, running, summary_of, topics_of, wait_for, windows_archived, write_study
from tests.support import ROOT, earshot

LIMIT = 1_000_000
WINDOWS = 30


def recording(folder):
    """Four authors. One window holds 3 MB that compress poorly, and two early posts are deleted near the end."""
    noise, lines = random.Random(0), []
    for window in range(WINDOWS):
        for number in range(40 if window == 3 else 4):
            text = ("flood é " if number % 2 else "lunch ") + noise.randbytes(40_000 if window == 3 else 4).hex()
            post = {"id": f"{window}-{number}", "author": f"author{number % 4}", "text": text}
            lines.append(post | {"time": f"2024-03-01T12:{window:02}:{number:02}Z"})
        if window == WINDOWS - 3:
            lines += [{"deleted": {"id": "1-1"}}, {"deleted": {"id": "2-0"}}]
    (folder / "posts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "seeds.txt").write_text("".join(f"author{number}\n" for number in range(4)))
    return {"type": "recording", "files": ["posts.jsonl"]}


def mirrored(broker, study):
    (recipe,) = re.findall(r"```python\n(import sys\n.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
    database = study.with_name("posts.duckdb")
    subprocess.run([sys.executable, "-c", recipe, broker.servers, topics_of(study).events, database], check=True)
    with duckdb.connect(database) as db:
        return sorted(db.sql("SELECT id, author, text, on_topic FROM posts").fetchall())


def stored(run):
    rows = RunDirectory(str(run)).read("posts", ["id", "author", "text", "on_topic"]).to_pylist()
    return sorted(tuple(row.values()) for row in rows)


def archive_until_published(study, run):
    def is_published():
        marker = run / "connector/events.json"
        return marker.exists() and json.loads(marker.read_text())["in_step"] and not any(run.glob("outbox/*"))

    with running("archive", study):
        wait_for(lambda: summary_of(run)["finished"] and is_published(), "the events")


def test_an_event_has_every_column_of_a_post_but_its_payload_and_credits():
    assert set(TABLES["posts"].names) - set(Event.__struct_fields__) == {"raw", "attached_from"}


@pytest.mark.kafka
def test_a_stranger_rebuilds_the_posts_across_a_kill_deletions_and_forgetting_under_a_1_mb_limit(broker, tmp_path):
    settings = {"keywords": ["flood"], "k": 4, "window": "60s", "seeds": "seeds.txt"}
    study, run = write_study(tmp_path, broker, recording(tmp_path), **settings), tmp_path / "run"
    without_events = study.read_text()
    study.write_text(without_events + "events = true\n")
    # An administrator made the topics, and the study does not mention their limit.
    ensure_topics(replace(broker, max_message_bytes=LIMIT, events=True), topics_of(study))

    with running("run", study):
        with running("archive", study) as archiver, running("capture", study) as connector:
            wait_for(lambda: windows_archived(run) > 3, "the first windows")
            archiver.kill()
            assert connector.wait(240) == 0
        mirrored(broker, study)
        archive_until_published(study, run)
    posts = stored(run)
    assert len(posts) == 4 * WINDOWS + 36 - 2
    assert mirrored(broker, study) == posts
    results = read_topic(broker, topics_of(study).results)
    assert LIMIT / 10 < max(len(record.value) for record in results) < LIMIT

    earshot("forget", run, "author1")
    archive_until_published(study, run)
    assert mirrored(broker, study) == stored(run) == [post for post in posts if post[1] != "author1"]

    # What changes while events are off is made up for when they are on again.
    study.write_text(without_events)
    with running("archive", study):
        wait_for(lambda: not (run / "connector/events.json").exists(), "events to be off")
    earshot("forget", run, "author2")
    study.write_text(without_events + "events = true\n")
    archive_until_published(study, run)
    assert mirrored(broker, study) == [post for post in posts if post[1] not in ("author1", "author2")]

    schema = json.loads((ROOT / "docs/schemas/events.v1.json").read_text())
    record = next(record for record in read_topic(broker, topics_of(study).events) if record.key == b"0-3")
    jsonschema.validate(event := json.loads(record.value), schema)
    expected = {"study": topics_of(study).study, "window_start": "2024-03-01T12:00:00Z", "on_topic": True}
    assert expected.items() <= event.items()
