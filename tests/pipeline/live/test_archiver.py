from datetime import UTC, datetime

import msgspec
import pyarrow as pa
import pytest

from pipeline.live.archiver import Archiver
from pipeline.store.changes import Change
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Progress, Summary
from pipeline.store.tables import TABLES, table_of
from policy_state import EarshotError
from transforms.windows import results
from transforms.windows.wire import Outcome

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
POST = {"author": "ann", "text": "text", "kind": "post", "window_start": NOON, "on_topic": True}


def messages(window, posts=(), deleted=(), **outcome):
    tables = {
        "posts": pa.Table.from_pylist([POST | {"id": name} for name in posts], TABLES["posts"]),
        "deletions": table_of("deletions", [(name, "ann") for name in deleted]),
        "windows": table_of("windows", [] if outcome.get("opening") else [(NOON, 1, 1, len(posts), len(posts), 0.5)]),
    }
    return [msgspec.json.encode(result) for result in results.results_of("study", window, Outcome(**outcome), tables)]


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(str(tmp_path))
    run.create(Summary(mode="live", name="study", window_seconds=60, seed=0, settings={}, progress=Progress()))
    return run


def archive(run, topic):
    """Start an archiver, and let it catch up with a topic one message at a time."""
    archiver = Archiver(run)
    for offset in range(archiver.offset, len(topic)):
        archiver.receive(offset, topic[offset])
        archiver.commit()
    archiver.apply_deletions(now=True)
    return run.read("posts")["id"].to_pylist()


def test_repeated_and_half_sent_windows_are_stored_once(run, monkeypatch):
    monkeypatch.setattr(results, "_PART_BYTES", 1)
    first, second, third = messages(10, "abc"), messages(11, "de"), messages(12, "f")
    assert len(first) > 2
    topic = [*messages(9, opening=True), *first[:2], *third]
    assert archive(run, topic) == []
    topic += [*first, b"not a result", *second[:-1]]
    assert archive(run, topic) == list("abc")
    topic += [*first, *second, *third]
    assert archive(run, topic) == list("abcdef")
    assert (run.summary().counts.windows, run.summary().total_reward, run.summary().first_window) == (3, 1.5, 10)


def test_a_crash_between_the_tables_and_the_summary_leaves_no_double(run, monkeypatch):
    topic = [*messages(9, opening=True), *messages(10, "a"), *messages(11, "b")]
    archive(run, topic[:1])
    archiver = Archiver(run)
    for offset in (1, 2):
        archiver.receive(offset, topic[offset])
    with monkeypatch.context() as patch:
        patch.setattr(Change, "commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            archiver.commit()
    assert archive(run, topic[:2]) == ["a"]
    assert archive(run, topic) == ["a", "b"]


def test_a_deleted_post_stays_deleted(run):
    topic = [*messages(9, opening=True), *messages(10, "ab"), *messages(11, deleted="a")]
    assert archive(run, topic) == ["b"]
    assert archive(run, [*topic, *topic, *messages(12, "ac")]) == ["b", "c"]


def test_a_newer_format_is_refused(run):
    run.write_summary(msgspec.structs.replace(run.summary(), format_version=3))
    with pytest.raises(EarshotError, match="Upgrade Earshot"):
        run.summary()
