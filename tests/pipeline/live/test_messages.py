"""Anyone who can write to a study's topics can send it data, but cannot have it run code or read a file."""

import json
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pyarrow as pa
import pytest

from pipeline.broker import clients
from pipeline.broker.topics import ensure_topics
from pipeline.connectors.topics import PostsWriter, read_tail
from pipeline.live.graph import results_of
from pipeline.store.orders import file_order
from pipeline.store.tables import TABLES
from tests.pipeline.runs import command
from tests.pipeline.studies import (
    WINDOW_SECONDS,
    edit,
    rows_of,
    running,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.transforms.windows.test_sealed import OPENING, Job, order, record_of, seals
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.windows.wire import Watched, WindowStats


def marking_scorer(folder, name):
    """A scorer that leaves the file `name` in the folder when it is imported."""
    source = f"open({str(folder / name)!r}, 'w').close()\nscore = lambda texts: ['storm' in text for text in texts]\n"
    (folder / f"{name}.py").write_text(source)
    return f"{folder / name}.py:score"


def refusals(job, amendment):
    return [row["reason"] for row in job.feed([*OPENING, record_of(amendment), *seals(0), *seals(1)]).rows("rejected")]


@pytest.mark.parametrize(
    "names",
    [
        {"scorer": "marker.py:score"},
        {"scorer": "marker:score"},
        {"keywords_file": "private.txt"},
        {"keywords": ["private.txt"]},
        {"examples": "private.txt"},
        {"keywords": ["flood"], "model": "private.txt"},
        {"describe": "Floods", "embedding_model": "."},
    ],
)
@pytest.mark.parametrize("another_is_filed", [False, True])
def test_nothing_that_an_unfiled_order_names_is_touched(names, another_is_filed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    marking_scorer(tmp_path, "marker")
    (tmp_path / "private.txt").write_text("secret\n")
    job = Job(tmp_path / "run")
    if another_is_filed:  # under the same id
        file_order(job.run, order("amend", second=1, topic=TopicSpec(keywords=["storm"])))
    [reason] = refusals(job, order("amend", second=1, topic=TopicSpec(**names)))
    assert "did not file it in the run" in reason
    assert not (tmp_path / "marker").exists()


def test_a_filed_scorer_is_loaded(tmp_path):
    job, topic = Job(tmp_path / "run"), TopicSpec(scorer=marking_scorer(tmp_path, "marker"))
    filed = file_order(job.run, order("amend", second=1, topic=topic, fingerprint=load_analyser(topic).fingerprint))
    assert not refusals(job, filed)
    assert "scorer" in [row["setting"] for row in job.rows("amendments")]


@pytest.mark.kafka
def test_no_message_on_any_topic_runs_a_scorer(broker, tmp_path):
    (tmp_path / "seeds.txt").write_text("ann\n")
    study = write_study(tmp_path, broker, {"type": "external"}, keywords=["flood"], k=1, seeds="seeds.txt")
    topics, run, scorer = topics_of(study), tmp_path / "run", marking_scorer(tmp_path, "strangers")
    amendment = record_of(order("amend", topic=TopicSpec(scorer=scorer)))
    row = {"window_start": datetime.now(UTC), "setting": "scorer", "before": "null", "after": json.dumps(scorer)}
    [result] = results_of(
        "test", None, WindowStats(), {"amendments": pa.Table.from_pylist([row], TABLES["amendments"])}, 9999
    )
    ensure_topics(broker, topics)

    with running("up", study), closing(PostsWriter(broker, topics.posts, read_tail(broker, topics.posts))) as posts:

        def capture(window):
            start, end = (edge * WINDOW_SECONDS * 10**6 for edge in (window, window + 1))
            post = {"id": str(window), "author": "ann", "text": "storm", "time": "2024-03-01T12:00:00Z"}
            posts.write(json.dumps(post).encode(), type="payload", window=window, why="followed", time=start)
            posts.seal(window=window, window_seconds=WINDOW_SECONDS, watched=[Watched(["ann"], [(start, end)])])

        wait_for((run / "summary.json").exists, "the run")
        posts.seal(window=100, window_seconds=WINDOW_SECONDS, opening=True)
        with closing(clients.producer(broker)) as stranger:
            for topic in (topics.posts, topics.control, topics.results):
                stranger.send(topic, amendment[1], amendment[0], partition=0).get()
            stranger.send(topics.results, msgspec.json.encode(result), b"test", partition=0).get()
        capture(101)
        wait_for(lambda: windows_archived(run) == 1, "the first window")

        # The owner's scorer is made in the same way, so a marker does show an import.
        edit(study, 'keywords = ["flood"]', f'scorer = "{marking_scorer(tmp_path, "owners")}"')
        command("amend", study)
        windows = iter(range(102, 10_000))

        def amended():
            capture(window := next(windows))
            wait_for(lambda: windows_archived(run) == window - 100, "the window")
            return rows_of(run, "posts")[-1]["on_topic"]

        wait_for(amended, "the owner's amendment")
    for reader in ("report", "status", "sources"):
        command(reader, run, expect=int(reader == "status"))  # the study was ended by a signal
    assert (tmp_path / "owners").exists()
    assert not (tmp_path / "strangers").exists()
    assert any("did not file it" in row["reason"] for row in rows_of(run, "rejected"))
