"""The Bluesky source through changes of set, outages and restarts: it hears a post, or records a gap."""

import threading
import time
from contextlib import closing

import msgspec
import pytest

from pipeline.connectors import bluesky
from pipeline.connectors.bluesky import stream
from pipeline.connectors.bluesky.source import Bluesky
from pipeline.connectors.bluesky.stream import HostMarks, Session
from tests.pipeline.connectors.bluesky.support import QUIET, STRANGER, TALKERS, A, B, C, table
from tests.pipeline.connectors.jetstream import GATE, POST, REPOST, SEQUENCE_LIMIT
from tests.pipeline.connectors.rig import also_through_up
from tests.pipeline.connectors.serving import now
from tests.pipeline.studies import wait_for

both_protocols = pytest.mark.parametrize("version", ["v1", pytest.param("v2", marks=also_through_up)])


@both_protocols
def test_the_set_changes_and_an_empty_one_never_opens_the_filter(version, network, rig):
    with rig.capturing(table(network, protocol=version)):
        rig.hear(A, B, QUIET)
        rig.hear(B, C)
        rig.hear()
        wait_for(lambda: not any(host.open for host in network.hosts), "every connection to close", 10)
        rig.hear(QUIET)
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[B]) == 1
    assert {post.author for post, _ in rig.posts()} == {A, B, C}
    assert all(subscriber.dids or subscriber.collections == [GATE] for subscriber in network.subscriptions())


@pytest.mark.parametrize(("version", "mode"), [("v1", "filtered"), ("v2", "unfiltered")])
def test_a_dropped_and_a_silent_connection_lose_nothing(version, mode, network, rig, caplog):
    first, second = network.hosts
    with rig.capturing(table(network, protocol=version, mode=mode)):
        rig.hear(A, QUIET)
        first.drop("ConsumerTooSlow" if version == "v2" else None)
        wait_for(lambda: second.subscribers, "the other host", 20)
        second.stalled = True
        rig.wait_until([A, QUIET])
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[A]) == 1
    assert f"{second.url} sent nothing for 1.5s. Trying {first.url}" in caplog.text


def test_a_set_chosen_during_an_outage_is_not_credited_for_the_replay(network, rig, let_pass):
    with rig.capturing(table(network)):
        rig.hear(A)
        for host in network.hosts:
            host.refusal = 429
            host.drop()
        let_pass(0.8)
        rig.follow(B)
        time.sleep(0.3)
        for host in network.hosts:
            host.refusal = None
        rig.wait_until([B])
    rig.assert_true(network.published)
    assert not rig.failures()
    assert rig.spans()[A][-1][1] == rig.spans()[B][0][0]


@also_through_up
def test_a_long_outage_is_a_gap_from_the_last_good_moment(network, rig):
    with rig.capturing(table(network, patience=1.2, catch_up=2.4)):
        rig.hear(A, QUIET)
        for host in network.hosts:
            host.stalled = True
        stalled_at = now()
        rig.wait_for_gap("sent nothing")
        for host in network.hosts:
            host.stalled = False
        rig.wait_until([A, QUIET])
    rig.assert_true(network.published)
    assert rig.spans()[QUIET][0][1] == rig.gaps("sent nothing")[0].start <= stalled_at + 5000


@both_protocols
def test_an_expired_cursor_is_a_gap_even_when_the_host_does_not_say_so(version, network, rig, let_pass):
    with rig.capturing(table(network, protocol=version)):
        rig.hear(A)
        for host in network.hosts:
            host.refusal = 503
            host.drop()
        let_pass(0.8)
        network.oldest = now()
        for host in network.hosts:
            host.refusal = None
        rig.wait_until([A])
    rig.assert_true(network.published)
    assert rig.gaps("cursor had expired")[-1].end == rig.spans()[A][-1][0] >= network.oldest


def test_a_refused_connection_costs_only_its_own_accounts(network, rig):
    for host in network.hosts:
        host.longest_url, host.most_connections = 400, 2
    accounts = [*TALKERS, QUIET, STRANGER]
    with rig.capturing(table(network, max_url_bytes=400, patience=0.9)):
        rig.follow(*accounts, "heron.example.org")
        rig.wait_for_gap("HTTP 429")
        for host in network.hosts:
            host.most_connections = 10
        rig.wait_until(accounts)
    rig.assert_true(network.published)
    gap = rig.gaps("HTTP 429")[0]
    assert 0 < len(rig.watched_at(gap.start)) == len(accounts) - int(gap.cause.split()[0]) < len(accounts)
    assert "1 account unheard, for want of a valid DID" in rig.failures()


@pytest.mark.parametrize(("version", "mode"), [("v2", "filtered"), ("v1", "unfiltered")])
def test_the_open_segment_is_neither_stored_nor_fetched_again(version, mode, network, rig):
    """The hosts answer a recent time with everything since they started."""
    network.fill([A, B, STRANGER], 500, "flood, long ago")
    time.sleep(0.3)
    first, second = network.hosts
    with rig.capturing(table(network, protocol=version, mode=mode), crash=True):
        rig.hear(A, QUIET)
        rig.hear(A, B)
    with rig.capturing(table(network, protocol=version, mode=mode)):
        rig.wait_until([A, B])
        assert not any(subscriber.cursor and subscriber.cursor > SEQUENCE_LIMIT for subscriber in first.history)
        first.drop()
        rig.wait_until([A, B])
    rig.assert_true(network.published)
    assert not rig.failures()
    assert not any("long ago" in post.text for post, _ in rig.posts())
    # On the other host only the first connection has to go by time.
    assert [subscriber.cursor > SEQUENCE_LIMIT for subscriber in second.history] == [True] + [False] * (
        mode == "filtered"
    )


def test_the_surplus_is_dropped_as_it_arrives(network):
    network.fill([STRANGER], 3000, "long ago")
    time.sleep(0.3)
    settings = msgspec.convert(table(network), bluesky.BlueskySettings)
    network.hosts[0].sealed_until = None  # it then calls every time outdated, though it has lost nothing
    with closing(Session(settings, HostMarks(network.hosts[0].url, 1), None, now(), replays=True)) as session:
        wait_for(lambda: session.pulse.reached > session.start, "the present", 20)
        assert network.subscriptions()[0].sent > 3000
        assert session.pulse.outdated
        assert session.history_begins == session.start
        assert not any(b"long ago" in frame.raw for frame in session.take())


@pytest.mark.parametrize("change", ["renumbered", pytest.param("legacy", marks=also_through_up)])
def test_a_host_whose_numbers_no_longer_hold_is_asked_by_time(change, network, rig, let_pass):
    host = network.hosts[0]
    with rig.capturing(table(network, protocol="v1", hosts=[host.url])):
        rig.hear(A)
        rig.wait_until([A])
        host.refusal = 503
        host.drop()
        let_pass(0.7)
        host.first_seq, host.is_legacy, host.refusal = 10, change == "legacy", None
        rig.hear(A, B)
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[A]) == 1


@pytest.mark.parametrize("mode", ["filtered", pytest.param("unfiltered", marks=also_through_up)])
def test_a_restart_recovers_the_whole_outage_for_the_set_in_force(mode, network, rig, let_pass):
    settings = table(network, mode=mode, patience=1, catch_up=2)
    with rig.capturing(settings, crash=True):
        rig.hear(A)
        rig.wait_until([A])
    let_pass(2.5)
    rig.follow(B)
    with rig.capturing(settings):
        rig.wait_until([B])
    rig.assert_true(network.published)
    assert not rig.failures()
    ((_, handover),), ((start, _),) = rig.spans()[A], rig.spans()[B]
    assert handover == start > rig.chosen[B]


@pytest.mark.parametrize("mode", ["filtered", "unfiltered"])
def test_a_restart_recovers_the_outage_though_kafka_has_lost_the_follow_sets(mode, network, rig):
    """As after a run is restored from a backup. The pipeline takes a while to send a set again."""
    with rig.capturing(table(network, mode=mode), crash=True):
        rig.hear(A)
    rig.newest = None
    time.sleep(0.3)
    with rig.capturing(table(network, mode=mode)):
        sealed = len(rig.seals)
        wait_for(lambda: len(rig.seals) > sealed, "the windows in between", 20)
        rig.hear(A)
    assert not rig.failures()
    rig.assert_true(network.published)


def test_a_restart_loses_only_what_the_host_has_forgotten(network, rig, let_pass):
    with rig.capturing(table(network), crash=True):
        rig.hear(A)
        rig.wait_until([A])
    let_pass(1)
    network.oldest = now()
    let_pass(0.5)
    restarted_at = now()
    with rig.capturing(table(network)):
        rig.wait_until([A])
    rig.assert_true(network.published)
    assert network.oldest <= rig.gaps("cursor had expired")[-1].end == rig.spans()[A][-1][0] < restarted_at


def test_a_sleep_longer_than_catch_up_loses_nothing(network, rig, let_pass, monkeypatch):
    awake, poll = threading.Event(), Bluesky.poll
    awake.set()
    monkeypatch.setattr(Bluesky, "poll", lambda source, timeout: awake.wait() and poll(source, timeout))
    with rig.capturing(table(network, patience=1, catch_up=2)):
        rig.hear(A, QUIET)
        awake.clear()
        for host in network.hosts:
            host.drop()
        let_pass(3)
        awake.set()
        rig.wait_until([A, QUIET])
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[A]) == 1


def test_a_silent_api_never_leaves_jetstream_waiting(network, rig, monkeypatch):
    """More events come than can be held, so the source must hang up by itself, and resume on the same host."""
    monkeypatch.setattr("pipeline.connectors.bluesky.stream._QUEUED_FRAMES", 100)
    first, second = network.hosts
    first.pong_seconds, network.api.refusals["getPosts"] = 1.5, "hang"
    with rig.capturing(table(network, mode="unfiltered", patience=3)):
        rig.hear(A)
        network.repost(A, f"at://{STRANGER}/{POST}/old")
        wait_for(lambda: network.api.asked("getPosts"), "the call", 20)
        network.fill([STRANGER], 600, "lunch")
        rig.wait_until([A])
    rig.assert_true(network.published)
    assert len(rig.spans()[A]) == 1
    assert (first.dropped_as_deaf, second.history) == (0, [])


@pytest.mark.parametrize(("version", "connections"), [("v1", 3), ("v2", 135)])
def test_a_large_set_is_spread_within_the_limits(version, connections):
    accounts = frozenset(f"did:plc:{number:024}" for number in range(25_000))
    settings, host = bluesky.BlueskySettings(protocol=version), "ws://127.0.0.1:1"
    groups = stream.groups(settings, host, accounts)
    assert len(groups) == connections
    assert sorted(account for group in groups for account in group) == sorted(accounts)
    assert all(len(stream.subscription(settings, host, now(), [POST, REPOST], group)[0]) <= 8000 for group in groups)
    assert all(0 < len(group) <= 10_000 for group in groups)
