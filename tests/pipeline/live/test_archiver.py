from datetime import UTC, datetime

import msgspec
import pyarrow as pa
import pytest

from pipeline.live import archiver as archiving
from pipeline.live import graph
from pipeline.live.archiver import Archiver
from pipeline.store.changes import Change
from pipeline.store.deletions import record_deletions
from pipeline.store.manifest import LiveProgress, Summary
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES, table_of
from policy_state import EarshotError
from transforms import ipc
from transforms.windows.wire import Result, WindowStats

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
POST = {"author": "ann", "text": "text", "kind": "post", "window_start": NOON, "on_topic": True}


def messages(window, posts=(), deleted=(), **outcome):
    tables = {
        "posts": pa.Table.from_pylist([POST | {"id": name} for name in posts], TABLES["posts"]),
        "deletions": table_of("deletions", [(name, "ann") for name in deleted]),
        "windows": table_of("windows", [] if outcome.get("opening") else [(NOON, 1, 1, len(posts), len(posts), 0.5)]),
    }
    return [
        msgspec.json.encode(result)
        for result in graph.results_of("study", window, WindowStats(**outcome), tables, 1 << 20)
    ]


def in_parts(window, posts):
    """The same result with a part for each post, and one for the totals."""
    tables = [{"posts": ipc.to_bytes(pa.Table.from_pylist([POST | {"id": name}], TABLES["posts"]))} for name in posts]
    (whole,) = messages(window, posts)
    tables.append({"windows": msgspec.json.decode(whole, type=Result).tables["windows"]})
    return [altered(whole, tables=each, part=part, parts=len(tables)) for part, each in enumerate(tables)]


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(str(tmp_path))
    run.create(Summary(mode="live", name="study", window_seconds=60, seed=0, settings={}, progress=LiveProgress()))
    return run


def archive(run, topic):
    """Start an archiver, and let it catch up with a topic one message at a time."""
    archiver = Archiver(run)
    for offset in range(archiver.offset, len(topic)):
        archiver.receive(offset, topic[offset])
        archiver.commit()
    archiver.sweep(now=True)
    return run.read("posts")["id"].to_pylist()


def test_repeated_and_half_sent_windows_are_stored_once(run):
    first, second, third = in_parts(10, "abc"), in_parts(11, "de"), messages(12, "f")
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
    run.write_summary(msgspec.structs.replace(run.summary(), format_version=99))
    with pytest.raises(EarshotError, match="Upgrade Earshot"):
        run.summary()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(archiving, "_PATIENCE_SECONDS", 0)


def altered(message, **changes):
    return msgspec.json.encode(msgspec.structs.replace(msgspec.json.decode(message, type=Result), **changes))


def lost_windows(run):
    return [gap["start"].timestamp() // 60 for gap in run.read("gaps").to_pylist() if gap["lost"]]


def test_results_that_never_come_are_a_gap(run, impatient):
    topic = [*messages(9, opening=True), *messages(10, "a"), *messages(14, "b"), *messages(15, "c")]
    assert archive(run, topic) == list("abc")
    assert lost_windows(run) == [11, 12, 13]
    assert (run.summary().last_window, run.summary().counts.gaps) == (15, 3)


def test_a_study_whose_first_results_have_expired_begins_with_a_gap(run, impatient):
    assert archive(run, [*messages(14, "a"), *messages(15, "b")]) == list("ab")
    assert lost_windows(run) == [13]


@pytest.mark.parametrize(
    "changes",
    [
        {"tables": {"posts": b"not Arrow"}},
        {"tables": {"posts": ipc.to_bytes(pa.table({"id": [None]}))}},
        {"tables": {"posts": ipc.to_bytes(pa.table({"id": ["x"], "time": [[1]]}))}},
        {"tables": {"windows": ipc.to_bytes(pa.table({"known": [1]}))}},
        {"outcome": WindowStats(sealed_at=10**18)},
        {"part": 3},
        {"format_version": 99},
    ],
)
def test_a_result_that_cannot_be_used_is_listed_and_its_window_is_a_gap(run, impatient, changes):
    topic = [*messages(9, opening=True), altered(messages(10, "a")[0], **changes), *messages(11, "b")]
    assert archive(run, topic) == ["b"]
    assert lost_windows(run) == [10]
    assert run.read("rejected")["place"].to_pylist() == ["results topic, offset 1"]


def test_a_stray_result_from_far_ahead_does_not_shut_out_the_real_ones(run, impatient):
    topic = [*messages(9, opening=True), *messages(10**6, "x"), b"", *messages(10, "a"), *messages(11, "b")]
    assert archive(run, topic) == list("ab")
    assert (lost_windows(run), run.summary().progress.results_offset) == ([], len(topic))


def test_a_sink_hears_of_every_post_that_comes_or_goes_even_while_no_archiver_runs(run, tmp_path):
    class Mirror(set):
        def stored(self, posts):
            self.update(posts["id"].to_pylist())

        removed = set.difference_update

    (tmp_path / "connector").mkdir()
    (tmp_path / "connector" / "events.json").write_text("{}")
    archive(run, [*messages(9, opening=True), *messages(10, "abc"), *messages(11, deleted="a")])
    Archiver(run, mirror := Mirror()).sweep()
    assert mirror == {"b", "c"}
    record_deletions(run, table_of("deletions", [("b", None)]))
    Archiver(run, mirror).sweep()
    assert (mirror, list((tmp_path / "outbox").iterdir())) == ({"c"}, [])
