"""The Bluesky source against Jetstream's stand-in."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import pairwise

import msgspec
import pytest

from pipeline.connectors import bluesky
from pipeline.connectors.bluesky import protocol, selection
from pipeline.connectors.bluesky.cursors import Cursors
from pipeline.connectors.bluesky.profiles import ProfileFetcher
from pipeline.connectors.bluesky.session import Session
from pipeline.connectors.bluesky.source import Bluesky
from pipeline.store.orders import read_orders
from policy_state.errors import EarshotError
from policy_state.sampling import hash_texts, is_sampled
from tests.pipeline.connectors.appview import HIDDEN
from tests.pipeline.connectors.jetstream import GATE, LIKE, POST, SEQUENCE_LIMIT, Network, did, link_card, quoting
from tests.pipeline.connectors.loopback.sitecustomize import refused
from tests.pipeline.connectors.rig import Rig, also_through_up, source_in, stored_bytes
from tests.pipeline.connectors.serving import now
from tests.pipeline.runs import Live, watch
from tests.pipeline.studies import wait_for
from transforms.parse.records import parse_record
from transforms.posts import Profile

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
    with closing(Session(settings, Cursors(network.hosts[0].url, 1), None, now(), replays=True)) as session:
        wait_for(lambda: session.pulse.reached > session.start, "the present", 20)
        assert network.subscriptions()[0].sent > 3000
        assert session.pulse.outdated
        assert session.history_begins == session.start
        assert not any(b"long ago" in frame.raw for frame in session.take())


@pytest.mark.parametrize("change", ["renumbered", pytest.param("legacy", marks=also_through_up)])
def test_a_host_whose_numbers_no_longer_hold_is_asked_by_time(change, network, rig):
    host = network.hosts[0]
    with rig.capturing(table(network, protocol="v1", hosts=[host.url])):
        rig.hear(A)
        rig.wait_until([A])
        host.refusal = 503
        host.drop()
        time.sleep(0.7)
        host.first_seq, host.is_legacy, host.refusal = 10, change == "legacy", None
        rig.hear(A, B)
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[A]) == 1


@pytest.mark.parametrize("mode", ["filtered", pytest.param("unfiltered", marks=also_through_up)])
def test_a_restart_recovers_the_whole_outage_for_the_set_in_force(mode, network, rig):
    settings = table(network, mode=mode, patience=1, catch_up=2)
    with rig.capturing(settings, crash=True):
        rig.hear(A)
        rig.wait_until([A])
    time.sleep(2.5)
    rig.follow(B)
    with rig.capturing(settings):
        rig.wait_until([B])
    rig.assert_true(network.published)
    assert not rig.failures()
    ((_, handover),), ((start, _),) = rig.spans()[A], rig.spans()[B]
    assert handover == start > rig.chosen[B]


def test_a_restart_loses_only_what_the_host_has_forgotten(network, rig):
    with rig.capturing(table(network), crash=True):
        rig.hear(A)
        rig.wait_until([A])
    time.sleep(1)
    network.oldest = now()
    time.sleep(0.5)
    restarted_at = now()
    with rig.capturing(table(network)):
        rig.wait_until([A])
    rig.assert_true(network.published)
    assert network.oldest <= rig.gaps("cursor had expired")[-1].end == rig.spans()[A][-1][0] < restarted_at


def test_a_sleep_longer_than_catch_up_loses_nothing(network, rig, monkeypatch):
    awake, poll = threading.Event(), Bluesky.poll
    awake.set()
    monkeypatch.setattr(Bluesky, "poll", lambda source, timeout: awake.wait() and poll(source, timeout))
    with rig.capturing(table(network, patience=1, catch_up=2)):
        rig.hear(A, QUIET)
        awake.clear()
        for host in network.hosts:
            host.drop()
        time.sleep(3)
        awake.set()
        rig.wait_until([A, QUIET])
    rig.assert_true(network.published)
    assert not rig.failures()
    assert len(rig.spans()[A]) == 1


def test_reposts_and_quotes_take_the_text_of_their_originals(network, rig):
    old = {f"at://{STRANGER}/{POST}/old{number}": f"old flood {number}" for number in range(30)}
    for uri, text in old.items():
        network.api.add_record(uri, {"text": text})
    card = network.create(STRANGER, text="", embed=link_card("Flood destroys 200 homes"))
    with rig.capturing(table(network)):
        rig.hear(QUIET)
        recent = network.create(QUIET, text="the weir \ud83d")
        for uri in [recent, card, *old, f"at://{STRANGER}/{POST}/gone", f"at://{STRANGER}/{POST}/a b"]:
            network.repost(QUIET, uri)
        quotes = [network.create(QUIET, text="look", embed=quoting(uri)) for uri in (min(old), card)]
        rig.wait_until([QUIET])
        assert not rig.failures()
        network.api.refusals["getPosts"] = 429
        network.repost(QUIET, f"at://{STRANGER}/{POST}/another")
        rig.wait_for_gap("lack their text")
    texts = {post.original: mark.text for post, mark in rig.posts() if mark.text}
    assert texts.pop(recent).startswith("the weir")
    assert texts == old
    attached = {post.original or post.id: mark.attached for post, mark in rig.posts() if mark.attached}
    assert attached.keys() == {card, *quotes}
    assert attached[quotes[0]] == "old flood 0"
    assert all("Flood destroys 200 homes" in attached[uri] for uri in (card, quotes[1]))
    assert len(rig.posts()) == 38
    assert recent not in {uri for uris in network.api.asked("getPosts") for uri in uris}


def profiles_in(rig):
    items = (item for notice in rig.notices() if '"profile"' in notice for item in parse_record(notice.encode()))
    return [item._replace(fetched=None) for item in items]


def test_profiles_are_fetched_once_and_in_batches(network, rig):
    crowd = [network.api.add_account(did(f"crowd{number}")) for number in range(60)]
    network.api.add_account(QUIET, "quiet.example.org", displayName="Quiet", description="Rivers", followersCount=7)
    network.api.add_account(STRANGER, "handle.invalid")
    network.api.labels[QUIET] = [HIDDEN]
    network.api.statuses[crowd[0]] = "deactivated"
    with rig.capturing(table(network)):
        rig.hear(QUIET, *crowd)
        rig.hear(QUIET, STRANGER)
        wait_for(lambda: len(profiles_in(rig)) == 61, "the profiles", 20)
    assert [len(batch) for batch in network.api.asked("getProfiles")] == [25, 25, 11, 1]
    assert Profile(QUIET, "quiet.example.org", "Quiet", "Rivers", 7, [HIDDEN]) in profiles_in(rig)
    assert Profile(STRANGER, None, None, None, 0, []) in profiles_in(rig)


@pytest.mark.parametrize("failure", [429, pytest.param(502, marks=also_through_up), "hang"])
def test_capture_goes_on_without_the_profile_service_and_names_arrive_later(failure, network, rig):
    network.api.refusals["*"], network.api.reset_seconds = failure, 2
    with rig.capturing(table(network)):
        rig.hear(A)
        rig.hear(B)
        assert not profiles_in(rig)
        network.api.refusals.clear()
        wait_for(lambda: len(profiles_in(rig)) == 2, "the names", 30)
    rig.assert_true(network.published)
    assert not rig.failures()
    assert {profile.handle for profile in profiles_in(rig)} == {"heron.example.org", "otter.example.org"}
    if failure == 429:
        assert all(later.time - earlier.time >= 2 for earlier, later in pairwise(network.api.calls))


def test_a_restart_fetches_the_names_that_were_still_missing(network, tmp_path):
    live = Live(tmp_path, [A, B]).window(exposure=[watch(A), watch(B)], profiles=[{"account": A, "handle": "heron"}])
    fetcher = ProfileFetcher(msgspec.convert(table(network), bluesky.BlueskySettings), live.run)
    network.api.add_account(B)
    fetcher.start()
    wait_for(lambda: fetcher.fetched, "the name", 20)
    fetcher.stopping.set()
    assert network.api.asked("getProfiles") == [[B]]


@pytest.mark.parametrize("mode", ["filtered", pytest.param("unfiltered", marks=also_through_up)])
def test_a_study_can_leave_hidden_accounts_alone(mode, network, rig):
    network.api.labels = {B: [HIDDEN], D: [HIDDEN]}
    with rig.capturing(table(network, mode=mode, follow_hidden=False)):
        rig.follow(A, B)
        rig.wait_until([A])
        assert not rig.failures()
        network.api.refusals["*"] = 503
        rig.follow(A, C, D)
        rig.wait_for_gap("2 accounts unheard until a profile shows")
        network.api.refusals.clear()
        rig.wait_until([A, C])
    rig.assert_true(network.published)
    assert len(rig.spans()[A]) == 1
    assert {post.author for post, _ in rig.posts()} == {A, C}
    assert not any({B, D} & subscriber.dids for subscriber in network.subscriptions())
    orders = read_orders(str(rig.run)).values()
    assert [(order.action, order.accounts) for order in orders] == [("exclude", [B]), ("exclude", [D])]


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
    network.api.add_record(ours, {"text": "flood warning"})
    network.api.add_record(theirs, {"text": "lunch"})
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
    assert network.api.asked("getPosts") == [[ours]]
    assert [json.loads(notice)["did"] for notice in rig.notices() if '"profile"' not in notice] == [fan, QUIET, fan]
    assert b"did:" not in stored_bytes(rig.run)


def test_unfiltered_gives_the_sample_and_who_is_active(network, tmp_path):
    rig = Rig(tmp_path, sample_rate=0.5, discover="active")
    crowd, original = [did(f"crowd{number}") for number in range(12)], f"at://{QUIET}/{POST}/old"
    for account in crowd:
        network.api.add_record(original + account[-2:], {"text": "flood"})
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
    assert reposts == {uri: "flood" for uris in network.api.asked("getPosts") for uri in uris}
    active = {account for mark, raw in rig.records if mark.type == "active" for account in json.loads(raw)}
    assert active == {*crowd, *TALKERS}


def test_unfiltered_finds_a_topic_in_cards_quotes_and_reposts(network, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_POSTS_KEPT", 5)
    network.saying = "lunch"
    rig = Rig(tmp_path, discover="topic", keep_matches=True, keywords=["flood"])
    with rig.capturing(table(network, mode="unfiltered")):
        rig.hear()
        card = network.create(A, text="", embed=link_card("Flood destroys 200 homes"))
        matches = [card, network.repost(B, card), network.create(C, text="look", embed=quoting(card))]
        matches.append(network.repost(D, matches[-1]))
        rig.wait_until([])
        for _ in range(10):
            network.repost(D, network.create(STRANGER, text="lunch"))
        rig.wait_until([])
        matches += [network.repost(E, card), network.create(F, text="still", embed=quoting(card))]
        rig.wait_until([])
    assert [(post.id, mark.why) for post, mark in rig.posts()] == [(uri, "matched") for uri in matches]
    assert not network.api.calls


@pytest.mark.parametrize(("version", "connections"), [("v1", 3), ("v2", 135)])
def test_a_large_set_is_spread_within_the_limits(version, connections):
    accounts = frozenset(f"did:plc:{number:024}" for number in range(25_000))
    settings, host = bluesky.BlueskySettings(protocol=version), "ws://127.0.0.1:1"
    groups = protocol.groups(settings, host, accounts)
    assert len(groups) == connections
    assert sorted(account for group in groups for account in group) == sorted(accounts)
    assert all(len(protocol.filtered(settings, host, now(), group).url) <= 8000 for group in groups)
    assert all(0 < len(group) <= 10_000 for group in groups)


def test_resolving_asks_only_for_handles_and_names_those_it_cannot_find(network, tmp_path):
    handles = {f"user{number}.example.org": network.api.add_account(did(f"user{number}")) for number in range(30)}
    with source_in(tmp_path, table(network)) as source:
        assert source.resolve([A, "did:web:Example.org"]) == [A, "did:web:Example.org"]
        assert not network.api.calls
        assert source.resolve([*handles, A, "@User1.Example.org"]) == [
            *handles.values(),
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
    first.refusal = network.api.refusals["*"] = 503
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
