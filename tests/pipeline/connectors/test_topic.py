"""The source that reads someone else's topic, against a real broker."""

import json
import time
import uuid
from contextlib import closing

import pytest
from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError

from pipeline.broker import clients
from pipeline.broker.local import LocalBroker
from pipeline.connectors.kafka.source import Fetched, Partition, Place
from policy_state.errors import EarshotError
from tests.pipeline.connectors.feed import Feed
from tests.pipeline.connectors.rig import also_through_up, source_in, stored_bytes
from tests.pipeline.connectors.serving import now
from tests.pipeline.studies import wait_for

TALKERS = A, B, C = ["heron", "otter", "coot"]


@pytest.fixture
def feed(broker):
    with closing(Feed(broker, TALKERS)) as feed:
        yield feed


def test_a_bookmark_holds_when_timestamps_are_out_of_order():
    records = [Fetched(moment, offset, b"") for offset, moment in enumerate([5, 12, 8, 11, 9, 7])]
    before = Partition(Place(0, 0, 0), 0)
    for record in records[:5]:
        before.add(record)
    assert [record.time for record in before.take_before(10)] == [5, 8, 9]
    after = Partition(before.place, 10)
    for record in records[after.next :]:
        after.add(record)
    assert [record.time for record in after.take_before(20)] == [7, 11, 12]


@pytest.mark.kafka
def test_a_crash_and_a_stop_lose_and_repeat_nothing(feed, rig):
    with rig.capturing(feed.settings(), crash=True):
        rig.hear(A, B)
        rig.hear(A)
    time.sleep(1)
    with rig.capturing(feed.settings()):
        rig.wait_until([A])
    with rig.capturing(feed.settings()):
        rig.wait_until([A])
    assert not rig.failures()
    ids, spans = [post.id for post, _ in rig.posts()], rig.spans()
    assert len(ids) == len(set(ids))
    rig.assert_complete(feed.published, ids, 0)
    # Even what was posted in the gap of the stop is kept.
    assert {
        post.id for post in feed.published if post.author == A and spans[A][0][0] <= post.time < spans[A][-1][1]
    } <= set(ids)
    assert {post.author for post, _ in rig.posts()} == {A, B}
    assert A.encode() not in stored_bytes(rig.run)


@pytest.mark.kafka
def test_records_of_every_sort(feed, rig):
    def post(author, text):
        return {"id": text, "author": author, "text": text, "time": "2026-01-01T00:00:00Z"}

    def deletion(author):
        return {"delete": {"status": {"id_str": "1", "user_id_str": author}}}

    with rig.capturing(feed.settings()):
        rig.hear("7001")
        feed.send(json.dumps([post("7001", "in a page"), post("7002", "beside it")]))
        feed.send(json.dumps(post("7001", "from long ago")), 10**15)
        feed.send(json.dumps(post("7001", "from the future")), now() + 10**12)
        for record in (json.dumps(deletion("7001")), json.dumps(deletion("7002")), "not JSON", ""):
            feed.send(record)
        rig.wait_until(["7001"])
        wait_for(lambda: len(rig.posts()) >= 3, "the posts", 20)
    whys = {post.text: "late" if mark.late else mark.why for post, mark in rig.posts()}
    assert whys == {"in a page": "followed", "from long ago": "late", "from the future": "followed"}
    deleted, rejected = sorted(rig.notices())
    assert (deleted, json.loads(rejected)["unusable"]["record"]) == (json.dumps(deletion("7001")), "not JSON")


@pytest.mark.kafka
def test_records_deleted_before_they_were_read_are_a_gap(feed, rig, broker):
    with rig.capturing(feed.settings(), crash=True):
        rig.hear(A)
    time.sleep(0.5)
    with clients.admin(broker) as admin:
        admin.delete_records({TopicPartition(feed.topic, number): -1 for number in range(2)})
    with rig.capturing(feed.settings()):
        rig.wait_until([A])
    assert rig.gaps("retention")
    rig.assert_complete(feed.published, [post.id for post, _ in rig.posts()], 0)


@pytest.mark.kafka
@also_through_up
def test_a_silent_producer_is_a_gap_from_its_last_record(feed, rig):
    with rig.capturing(feed.settings(max_silence=1.5)):
        rig.hear(A)
        feed.talkers = []
        rig.wait_for_gap("no record for over 1.5s")
        last = feed.published[-1].time
        feed.talkers = TALKERS
        rig.wait_until([A])
    resumed = next(post.time for post in feed.published if post.time > last)
    assert (last + 1, resumed) in {(a[1], b[0]) for a, b in zip(rig.spans()[A], rig.spans()[A][1:], strict=False)}
    rig.assert_complete(feed.published, [post.id for post, _ in rig.posts()], 0)


@pytest.mark.kafka
def test_a_broker_that_does_not_answer_holds_the_clock_and_then_is_a_gap(feed, rig, monkeypatch):
    """The broker is shared, so its silence is played by the client."""

    def time_out(*_):
        time.sleep(0.1)
        raise KafkaTimeoutError

    with rig.capturing(feed.settings(catch_up=2.0)):
        rig.hear(A)
        with monkeypatch.context() as patch:
            patch.setattr("kafka.KafkaConsumer.end_offsets", time_out)
            failed_at = now()
            rig.wait_for_gap("did not answer")
        rig.wait_until([A])
    assert rig.gaps("did not answer")[0].start < failed_at
    first, last = rig.spans()[A][0][0], rig.spans()[A][-1][1]
    due = [post.id for post in feed.published if post.author == A and first <= post.time < last]
    assert sorted(post.id for post, mark in rig.posts() if first <= mark.time < last) == sorted(due)


@pytest.mark.kafka
@pytest.mark.soak
def test_a_broker_that_stops_and_starts_again(java, rig, tmp_path_factory):
    with (
        LocalBroker(tmp_path_factory.mktemp("kafka"), login=False) as local,
        closing(Feed(local.settings, TALKERS)) as feed,
    ):
        with rig.capturing(feed.settings(catch_up=3.0)):
            rig.hear(A)
            local.stop()
            stopped_at = now()
            rig.wait_for_gap("did not answer")
            local.start()
            rig.wait_until([A])
            due = {post.id for post in feed.published if post.author == A and post.time >= rig.spans()[A][0][0]}
            wait_for(lambda: due <= {post.id for post, _ in rig.posts()}, "the posts made meanwhile", 60)
        assert not rig.watched_at(stopped_at)
        assert len({post.id for post, _ in rig.posts()}) == len(rig.posts())


@pytest.mark.kafka
def test_check_reads_the_latest_records(broker, tmp_path):
    with closing(Feed(broker, [])) as feed, source_in(tmp_path, feed.settings()) as source:
        assert source.check() == [f"The topic {feed.topic} holds no records yet."]
        for record in ("not JSON", ""):
            feed.send(record, 10**15).get(30)
        old, unusable = source.check()
    assert "timestamps decide windows" in old
    assert "cannot be used" in unusable
    with (
        source_in(tmp_path, feed.settings(topic=uuid.uuid4().hex)) as source,
        pytest.raises(EarshotError, match="no topic"),
    ):
        source.check()
    assert not list(tmp_path.iterdir())
