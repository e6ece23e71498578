"""The Bluesky source against Jetstream's stand-in."""

import json
import subprocess
import sys
import time
from contextlib import closing

import msgspec
import pytest

from pipeline.connectors import bluesky, heard
from pipeline.connectors.bluesky import protocol
from pipeline.connectors.source import SourceContext
from policy_state.errors import EarshotError
from policy_state.sampling import hash_texts, is_sampled
from tests.pipeline.connectors.jetstream import GATE, LIKE, POST, Network, did
from tests.pipeline.connectors.loopback.sitecustomize import refused
from tests.pipeline.connectors.rig import Rig, also_through_up, source_in, stored_bytes
from tests.pipeline.connectors.serving import now
from tests.pipeline.studies import wait_for

TALKERS = A, B, C, D, E, F = [did(name) for name in ("heron", "otter", "coot", "vole", "pike", "newt")]
QUIET, STRANGER = did("quiet"), did("stranger")
both_protocols = pytest.mark.parametrize("version", ["v1", pytest.param("v2", marks=also_through_up)])


@pytest.fixture
def network():
    with closing(Network(TALKERS)) as network:
        yield network


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def table(network, **changes):
    return network.settings(patience=1.5) | changes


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


def test_a_set_chosen_during_an_outage_is_not_credited_for_the_replay(network, rig):
    with rig.capturing(table(network)):
        rig.hear(A)
        for host in network.hosts:
            host.refusal = 429
            host.drop()
        time.sleep(0.8)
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
def test_an_expired_cursor_is_a_gap_even_when_the_host_does_not_say_so(version, network, rig):
    with rig.capturing(table(network, protocol=version)):
        rig.hear(A)
        for host in network.hosts:
            host.refusal = 503
            host.drop()
        time.sleep(0.8)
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


def test_a_restart_replays_the_same_set_but_not_a_new_one(network, rig):
    with rig.capturing(table(network), crash=True):
        rig.hear(A)
    time.sleep(0.5)
    with rig.capturing(table(network), crash=True):
        rig.wait_until([A])
    assert not rig.failures()
    rig.follow(B)
    with rig.capturing(table(network)):
        rig.wait_until([B])
    rig.assert_true(network.published)
    assert rig.gaps("was not running")[-1].end == rig.spans()[B][0][0]


def test_reposts_take_the_text_of_their_originals(network, rig):
    old = {f"at://{STRANGER}/{POST}/old{number}": f"old flood {number}" for number in range(30)}
    network.api.texts = old
    with rig.capturing(table(network)):
        rig.hear(QUIET)
        recent = network.create(QUIET, text="the weir \ud83d")
        for uri in [recent, *old, f"at://{STRANGER}/{POST}/gone", f"at://{STRANGER}/{POST}/a b"]:
            network.repost(QUIET, uri)
        rig.wait_until([QUIET])
        assert not rig.failures()
        network.api.refusal = 429
        network.repost(QUIET, f"at://{STRANGER}/{POST}/another")
        rig.wait_for_gap("lack their text")
    texts = {post.original: mark.text for post, mark in rig.posts() if mark.text}
    assert texts.pop(recent).startswith("the weir")
    assert texts == old
    assert len(rig.posts()) == 35
    assert recent not in {uri for uris in network.api.asked for uri in uris}


def test_deletions_are_passed_on_and_a_resent_history_is_not(network, rig):
    with rig.capturing(table(network)):
        rig.hear(QUIET)
        network.delete(network.create(QUIET, text="oops"))
        network.send(QUIET, "sync", {})
        network.create(QUIET, text="history", createdAt="2024-01-01T00:00:00Z")
        network.create(QUIET, text="news")
        network.send(QUIET, "account", {"active": False, "status": "deleted", "seq": 7})
        network.call(lambda: [subscriber.send('{"cut": ') for subscriber in network.hosts[0].subscribers])
        rig.wait_until([QUIET])
    assert [post.text for post, _ in rig.posts()] == ["oops", "news"]
    for part in ('"delete"', '"deleted"', '{"cut": '):
        assert sum(part in notice for notice in rig.notices()) == 1


def test_unfiltered_keeps_only_what_concerns_the_study(network, rig):
    fan, settings = did("fan"), table(network, mode="unfiltered", protocol="v1")
    ours, theirs = f"at://{QUIET}/{POST}/old", f"at://{STRANGER}/{POST}/old"
    network.api.texts = {ours: "flood warning", theirs: "lunch"}
    with rig.capturing(settings):
        rig.hear(QUIET, A)
        kept = [network.repost(fan, ours), network.create(fan, text="yes", reply={"parent": {"uri": ours}})]
        network.repost(STRANGER, theirs)
        network.create(QUIET, LIKE, subject={"uri": theirs})
        rig.hear(B)
    with rig.capturing(settings):
        rig.wait_until([B])
        for uri in (kept[1], ours, theirs):
            network.delete(uri)
        for account in (fan, STRANGER):
            network.send(account, "account", {"active": False, "status": "deleted"})
        rig.wait_until([B])
    rig.assert_true(network.published)
    assert [post.id for post, _ in rig.posts() if post.author not in (A, B)] == kept
    assert network.api.asked == [[ours]]
    assert [json.loads(notice)["did"] for notice in rig.notices()] == [fan, QUIET, fan]
    assert b"did:" not in stored_bytes(rig.run)


def test_unfiltered_gives_the_sample_and_who_is_active(network, tmp_path):
    rig = Rig(tmp_path, sample_rate=0.5, discover="active")
    crowd, original = [did(f"crowd{number}") for number in range(12)], f"at://{QUIET}/{POST}/old"
    network.api.texts = {original + account[-2:]: "flood" for account in crowd}
    with rig.capturing(table(network, mode="unfiltered")):
        rig.hear()
        for account in crowd:
            network.repost(account, original + account[-2:])
        rig.wait_until([])
        rig.wait_until([])
    start, end = rig.gaps("had not begun")[-1].end, rig.gaps("was stopped")[0].start
    sampled = {
        post.id
        for post in network.published
        if start <= post.time < end and is_sampled(hash_texts([post.author]), 0.5, 0, post.time // 10**6)[0]
    }
    assert {post.id for post, _ in rig.posts() if post.kind == "post"} == sampled
    reposts = {post.original: mark.text for post, mark in rig.posts() if post.kind == "repost"}
    assert reposts == {uri: "flood" for uris in network.api.asked for uri in uris}
    active = {account for mark, raw in rig.records if mark.type == "active" for account in json.loads(raw)}
    assert active == {*crowd, *TALKERS}


def test_more_accounts_are_remembered_than_the_small_file_holds(rig):
    context = SourceContext(study="flood", k=3, window_seconds=1, run=str(rig.run), folder=".", resume_at=None)
    for accounts in (range(25_000), range(25_000, 25_010)):
        memory = heard.HeardAccounts(context)
        memory.remember(map(did, map(str, accounts)))
        memory.save()
    memory = heard.HeardAccounts(context)
    assert all(memory.remembers(did(str(number))) for number in range(3, 25_010, 7))
    assert not any(memory.remembers(did(f"other{number}")) for number in range(100))


@pytest.mark.parametrize(("version", "connections"), [("v1", 3), ("v2", 135)])
def test_a_large_set_is_spread_within_the_limits(version, connections):
    accounts = frozenset(f"did:plc:{number:024}" for number in range(25_000))
    requests = protocol.filtered(bluesky.BlueskySettings(protocol=version), "ws://127.0.0.1:1", now(), accounts)
    assert len(requests) == connections
    assert sorted(account for request in requests for account in request.accounts) == sorted(accounts)
    assert all(len(request.url) <= 8000 and 0 < len(request.accounts) <= 10_000 for request in requests)


def test_resolving_asks_only_for_handles_and_names_those_it_cannot_find(network, tmp_path):
    network.api.handles = {f"user{number}.example.org": did(f"user{number}") for number in range(30)}
    with source_in(tmp_path, table(network)) as source:
        assert source.resolve([A, "did:web:Example.org"]) == [A, "did:web:Example.org"]
        assert not network.api.asked
        assert source.resolve([*network.api.handles, A, "@User1.Example.org"]) == [
            *network.api.handles.values(),
            A,
            did("user1"),
        ]
        with pytest.raises(EarshotError, match=r"no account named 'nobody\.example\.org', 'heron'\."):
            source.resolve(["user1.example.org", "nobody.example.org", "heron"])
    assert not network.subscriptions()


def test_check_tries_each_host_and_the_api(network, tmp_path):
    first, second = network.hosts
    with source_in(tmp_path, table(network)) as source:
        assert source.check() == []
    first.refusal = network.api.refusal = 503
    with source_in(tmp_path, table(network), k=5000) as source:
        host, api, size = source.check()
        assert host == f"{first.url} refused the connection with HTTP 503."
        assert "Cannot look up handles" in api
        assert "27 connections" in size
        second.stalled = True
        with pytest.raises(EarshotError, match=r"No Jetstream host works.*sent nothing"):
            source.check()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hosts": ["jetstream.invalid"]}, "wss://HOST"),
        ({"hosts": "ws://jetstream.invalid"}, "wss://HOST"),
        ({"api": "https://me:secret@api.invalid"}, "no login"),
        ({"catch_up": 5}, "at least twice patience"),
    ],
)
def test_unusable_settings_are_refused(setting, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(setting, bluesky.BlueskySettings)


def test_the_guard_knows_loopback_and_stands_in_child_processes():
    """Only its judgement is tried; no socket is involved."""
    subprocess.run([sys.executable, "-P", "-c", "import sys; sys.modules['sitecustomize'].refused"], check=True)
    assert refused("socket.getaddrinfo", ("platform.invalid", 443)) == "platform.invalid"
    assert refused("socket.connect", (None, ("192.0.2.1", 443))) == "192.0.2.1"
    assert refused("socket.connect", (None, ("127.0.0.1", 443))) is None
