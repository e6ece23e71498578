"""Erasing in the files of a built-in broker. Most tests write those as Kafka does, and start no broker."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, nullcontext, suppress

import msgspec
import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder

from pipeline.broker import segments
from pipeline.connectors.registry import load_study
from pipeline.results.kafka_copy import Scrubber
from pipeline.store.deletions import record_deletions
from pipeline.store.tables import table_of
from tests.pipeline.connectors.jetstream import Network, did
from tests.pipeline.runs import FIRST, LENGTH, Live, at, command, post
from tests.pipeline.studies import all_in_kafka, kafka_bytes, rows_of, topics_of, wait_for, write_study
from transforms.polling import Request
from transforms.searches import Search
from transforms.windows.orders import Order
from transforms.windows.wire import Gap, RecordKey, Seal

ANN = "ann@river.example"


def with_log(live, records):
    """Give a study a stopped broker whose posts topic has these (type, value) records. Returns its partition."""
    topics = topics_of(live.study)
    folder = live.study.with_name(f"{topics.study}.kafka")
    (partition := folder / "log" / f"{topics.posts}-0").mkdir(parents=True)
    (folder / "broker.json").write_text(json.dumps({"port": 1, "controller_port": 2}))
    batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_size=1 << 20)
    for offset, (kind, value) in enumerate(records):
        key = msgspec.json.encode(RecordKey(type=kind, window=FIRST + live.windows, serial=offset))
        batch.append(offset, int(time.time() * 1000), key, msgspec.json.encode(value), [])
    (partition / f"{0:020}.log").write_bytes(batch.build())
    return partition


def test_forget_reaches_searches_failures_and_gaps_in_the_log(tmp_path):
    live = Live(tmp_path, [ANN, "bob"])
    search = Search.of(range(FIRST - 2, FIRST), [(FIRST - 1, ANN, "", 0), (FIRST - 1, "bob", ANN, 2)])
    requests = [Request(ANN, 1, 0), Request("bob", 1, 1, failure=f"it has moved to {ANN}")]
    gaps = [Gap(0, 1, f"{ANN} was refused")]
    seal = Seal(window=FIRST, window_seconds=LENGTH, partitions=1, sealed_at=0, requests=requests, gaps=gaps)
    order = Order(time=at(0), window=FIRST, action="search", search=search)
    partition = with_log(live, [("order", order), ("active", [ANN, "bob"]), ("seal", seal)])
    command("forget", live.path, ANN)
    assert ANN.encode() not in all_in_kafka(partition)
    order, active, seal = (json.loads(record.value) for record in segments.records(partition))
    assert (order["search"]["hits"], active) == ([[FIRST - 1, "bob", "", 2]], ["bob"])
    assert ([each["account"] for each in seal["requests"]], len(seal["gaps"])) == (["bob"], 1)


def test_a_deletion_that_still_waits_in_the_log_takes_its_post_from_the_log_and_the_run(tmp_path):
    live = Live(tmp_path, ["bob"]).window([post("1", "bob", "bob-stored"), post("2", "bob", "bob-stays")])
    waiting = [post(id, "bob", text, time=at(1).isoformat()) for id, text in [("3", "bob-waiting"), ("4", "bob-kept")]]
    deletions = [{"deleted": {"id": id, "account": "bob"}} for id in "13"]
    partition = with_log(live, [("payload", each) for each in [*waiting, *deletions]])
    command("forget", live.path, "nobody")
    assert [word in all_in_kafka(partition) for word in (b"bob-waiting", b"bob-kept")] == [False, True]
    assert [row["text"] for row in rows_of(live.path, "posts")] == ["bob-stays"]


def test_forgetting_in_a_copy_beside_the_run_leaves_the_studys_broker_alone(tmp_path):
    live = Live(tmp_path, ["bob"])
    partition = with_log(live, [("payload", post("1", "bob", "bob-waiting", time=at(0).isoformat()))])
    command("forget", shutil.copytree(live.path, tmp_path / "copy"), "bob")
    assert b"bob-waiting" in all_in_kafka(partition)


def test_a_running_broker_is_paused_only_for_old_records_and_once_something_has_been_removed(tmp_path, monkeypatch):
    live, began, pauses = Live(tmp_path, ["bob"]), time.time(), []
    partition = with_log(live, [("payload", post("1", "bob", "bob-waiting", time=at(0).isoformat()))])
    scrubber = Scrubber(load_study(str(live.study)))
    for hours in (1, 10, 11, 18, 20, 21):
        if hours == 11:
            record_deletions(live.run, table_of("deletions", [("1", "bob")]))
        monkeypatch.setattr(time, "time", lambda hours=hours: began + 3600 * hours)
        scrubber.scrub_if_due(lambda hours=hours: nullcontext(pauses.append(hours)))
    assert pauses == [20]
    assert b"bob-waiting" not in all_in_kafka(partition)


# `earshot up`, whose scrubber finds that ten hours have passed once a file exists.
UP_UNTIL_LATER = """
import os, sys, time, types
from pipeline.cli import run_command
from pipeline.results import kafka_copy
kafka_copy.time = types.SimpleNamespace(time=lambda: time.time() + 36_000 * os.path.exists(sys.argv[2]))
run_command(["up", sys.argv[1]])
"""


@pytest.mark.kafka
def test_a_deleted_post_leaves_a_running_broker_long_before_its_window_ends(java, tmp_path):
    def is_in_kafka(word):
        with suppress(FileNotFoundError):  # its files are being rewritten
            return any(word.encode() in kafka_bytes(each) for each in tmp_path.glob("s.kafka/log/earshot.*/*.log*"))

    with closing(Network([did("cook")])) as network:
        network.saying, ann, source = "A recipe", did("ann"), network.settings(mode="unfiltered")
        settings = {"keywords": ["flood"], "k": 2, "discover": "topic", "keep_matches": True, "window": "7d"}
        study = write_study(tmp_path, None, source, name="s", **settings)
        with subprocess.Popen([sys.executable, "-c", UP_UNTIL_LATER, study, tmp_path / "later"]) as process:
            try:
                wait_for(lambda: network.create(ann, text="flood early") and is_in_kafka("flood early"), "the stream")
                network.delete(network.create(ann, text="flood regretted"))
                network.create(ann, text="flood before")
                wait_for(lambda: is_in_kafka("flood before"), "the deletion")
                assert is_in_kafka("flood regretted")
                (tmp_path / "later").touch()
                wait_for(lambda: is_in_kafka("flood regretted") is False, "the post to leave the disk")
                network.create(ann, text="flood after")
                wait_for(lambda: is_in_kafka("flood after"), "the connector to go on")
                assert not is_in_kafka("flood regretted")  # as it would be, had the connector started again
            finally:
                process.send_signal(signal.SIGINT)
        assert process.returncode == 0
    texts = [row["text"] for row in rows_of(tmp_path / "run", "posts")]
    assert [text for text in texts if text != "flood early"] == ["flood before", "flood after"]
    causes = {row["cause"] for row in rows_of(tmp_path / "run", "gaps") if row["lost"]}
    assert causes <= {"the capture had not begun", "the capture was stopped"}
