"""The built-in broker keeps only what recovery needs, and nothing that the run has erased."""

import json
import re
import shutil
import time
import zipfile
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from kafka.admin import ConfigResource

from pipeline.broker import clients, jvm
from pipeline.broker.local import LocalBroker
from pipeline.connectors.registry import load_study
from pipeline.connectors.topics import PostsWriter, read_tail
from pipeline.live.preparation import connect, prepare_run
from pipeline.results.kafka_copy import erase_kafka_copy, trim
from pipeline.store.run import RunDirectory
from tests.pipeline.studies import (
    WINDOW_SECONDS,
    all_in_kafka,
    edit,
    follow_sets,
    read_topic,
    rows_of,
    running,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import ROOT, earshot
from transforms.windows.wire import Watched

pytestmark = pytest.mark.kafka


def external_study(folder):
    (folder / "seeds.txt").write_text("ann\nbob\n")
    study = write_study(folder, None, {"type": "external"}, name="s", keywords=["flood"], k=2, seeds="seeds.txt")
    study.write_text(study.read_text() + "[kafka]\nevents = true\n")
    return study, folder / "run", LocalBroker(folder / "s.kafka")


def post(id, author, text, **more):
    return {"id": id, "author": author, "text": text, "time": "2024-03-01T12:00:00Z"} | more


def send(kafka, study, window, *records, **seal):
    """Play a connector for one window. With `sealed=False`, it dies before the seal."""
    topic, (start, end) = topics_of(study).posts, (edge * WINDOW_SECONDS * 10**6 for edge in (window, window + 1))
    with closing(PostsWriter(kafka, topic, read_tail(kafka, topic))) as posts:
        for record in records:
            posts.write(json.dumps(record).encode(), type="payload", window=window, why="followed", time=start)
        posts.flush()
        if seal.pop("sealed", True):
            watched = [Watched(["ann", "bob"], [(start, end)])]
            posts.seal(window=window, window_seconds=WINDOW_SECONDS, watched=watched, **seal)


def test_forgetting_in_a_crashed_study_reaches_every_topic_and_costs_others_nothing(java, tmp_path):
    study, run, broker = external_study(tmp_path)
    with broker:
        kafka = connect(load_study(str(study)))
        with running("up", study):
            send(kafka, study, 100, opening=True)
            send(kafka, study, 101, post("1", "ann", "ann-archived"), post("2", "bob", "bob-archived"))
            send(kafka, study, 102, post("3", "bob", "bob-deleted"))
            send(kafka, study, 103, {"deleted": {"id": "3"}})
            wait_for(lambda: len(read_topic(kafka, topics_of(study).events)) >= 2, "the events")
            wait_for(lambda: windows_archived(run) == 3, "the windows")
            assert "within a day" in erase_kafka_copy(RunDirectory(str(run)))
        repost = post("6", "bob", "RT @ann ann-waiting", kind="repost", target="ann", original="4")
        reply = post("7", "bob", "bob-replied", kind="reply", target="ann", parent="4")
        profile = {"profile": {"account": "ann", "description": "ann-profile"}}
        send(kafka, study, 104, post("4", "ann", "ann-waiting"), post("5", "bob", "bob-waiting"), repost, sealed=False)
        send(kafka, study, 104, reply, profile, sealed=False)
    erased = [b"ann-archived", b"ann-waiting", b"ann-profile", b"bob-deleted", b'"ann"']
    assert all(word in all_in_kafka(broker.data_dir) for word in erased)

    assert "Kafka's copy is gone" in earshot("forget", run, "ann").stdout
    assert [word for word in erased if word in all_in_kafka(broker.data_dir)] == []

    with broker, running("up", study):
        send(kafka, study, 104, post("8", "bob", "bob-later"))
        wait_for(lambda: windows_archived(run) == 4 and not any(run.glob("outbox/*")), "the open window")
        events = {record.key: record.value for record in read_topic(kafka, topics_of(study).events)}
    assert [row["text"] for row in rows_of(run, "posts")] == ["bob-archived", "bob-waiting", "bob-replied", "bob-later"]
    assert sorted(key for key, value in events.items() if value) == [b"2", b"5", b"7", b"8"]
    assert not [gap for gap in rows_of(run, "gaps") if gap["lost"]]
    assert not rows_of(run, "rejected")


def test_a_running_broker_drops_what_is_archived_and_keeps_what_recovery_needs(java, tmp_path, monkeypatch):
    study, run, _ = external_study(tmp_path)
    chores = ("initial.task.delay", "retention.check.interval", "segment.delete.delay", "cleaner.backoff")
    with LocalBroker(tmp_path / "s.kafka", properties={f"log.{chore}.ms": "100" for chore in chores}) as broker:
        kafka, topics = connect(load_study(str(study))), topics_of(study)
        with running("up", study):
            send(kafka, study, 100, opening=True)
            send(kafka, study, 101, post("1", "ann", "ann-deleted"))
            wait_for(lambda: windows_archived(run) == 1 and read_topic(kafka, topics.events), "the first window")
            assert b"ann-deleted" in all_in_kafka(broker.data_dir)
            with clients.admin(kafka) as admin:
                wait_for(lambda: segment_ms(admin, topics.results) == "3600000", "the archiver's first trimming")
                # Hours pass: Kafka's are shortened, and the pipeline takes a checkpoint at a final seal.
                monkeypatch.setattr("pipeline.results.kafka_copy._HOUR_MS", 1)
                admin.alter_configs([ConfigResource("topic", topics.control, {"min.compaction.lag.ms": "0"})])
            trim(kafka, topics, RunDirectory(str(run)), margin_ms=0)
            send(kafka, study, 102, {"deleted": {"id": "1"}}, final=True)
            send(kafka, study, 103, post("2", "bob", "bob-needed"), sealed=False)
            wait_for(lambda: windows_archived(run) == 2, "the deletion")

            def is_gone():
                trim(kafka, topics, RunDirectory(str(run)), margin_ms=0)
                time.sleep(0.2)
                with suppress(FileNotFoundError):  # Kafka is deleting files
                    return b"ann-deleted" not in all_in_kafka(broker.data_dir)

            wait_for(is_gone, "the deleted post to leave the disk", 60)
        with running("up", study):
            send(kafka, study, 103)
            wait_for(lambda: windows_archived(run) == 3, "the open window")
    assert [row["text"] for row in rows_of(run, "posts")] == ["bob-needed"]


def segment_ms(admin, topic):
    return admin.describe_configs([ConfigResource("topic", topic)])["topic"][topic]["segment.ms"]["value"]


def test_on_a_users_cluster_forget_says_when_the_last_copy_goes(broker, tmp_path):
    (tmp_path / "seeds.txt").write_text("ann\n")
    study = write_study(tmp_path, broker, {"type": "external"}, keywords=["flood"], k=1, seeds="seeds.txt")
    settings = load_study(str(study))
    prepare_run(settings, connect(settings))
    said = earshot("forget", study, "ann").stdout
    due = datetime.fromisoformat(re.search(r"deletes its last copy by (.*) UTC", said)[1] + "Z")
    assert timedelta(days=7, hours=23) < due - datetime.now(UTC) < timedelta(days=8, hours=1)


def test_forgetting_in_a_copy_of_a_study_leaves_the_originals_broker_alone(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    with zipfile.ZipFile(ROOT / "tests" / "stored" / "stopped-with-broker-2.zip") as archive:
        archive.extractall(original)
    run = RunDirectory(str(original / "run"))
    (summary := run.summary()).settings.update(folder=str(original), out=run.path)
    run.write_summary(summary)
    shutil.copytree(original, copy)
    assert "Kafka's copy is gone" in earshot("forget", copy / "run", "a1").stdout
    assert [b"words" in all_in_kafka(folder / "study.kafka") for folder in (original, copy)] == [True, False]


@pytest.mark.parametrize("version", [1, 2])
def test_a_study_resumes_on_the_broker_folder_of_an_earlier_release(version, java, tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "stored" / f"stopped-with-broker-{version}.zip") as archive:
        archive.extractall(tmp_path)
    study, run, folder = tmp_path / "study.toml", tmp_path / "run", tmp_path / "study.kafka"
    address = json.loads((folder / "broker.json").read_text())
    address["port"], address["controller_port"] = jvm.free_ports(2)  # its own may be in use here
    (folder / "broker.json").write_text(json.dumps(address))
    edit(study, "speed = 3600\n", "")
    before = RunDirectory(str(run)).read("posts", ["id"]).to_pylist()
    assert b"words" in all_in_kafka(folder)
    shutil.copytree(run, tmp_path / "backup")

    assert "no longer holds" not in earshot("up", study).stderr
    stored, sets = [row["id"] for row in rows_of(run, "posts")], follow_sets(run)
    assert stored[: len(before)] == [row["id"] for row in before]
    assert len(sets) == 60
    assert len(stored) > 2 * len(before) > 0
    assert b"words" not in all_in_kafka(folder)
    assert json.loads((folder / "broker.json").read_text())["login"]

    if version == 2:  # a run that is put back from a backup finds a log that begins after its end
        shutil.rmtree(run)
        shutil.move(tmp_path / "backup", run)
        earshot("up", study)
        assert [row["id"] for row in rows_of(run, "posts")] == stored
