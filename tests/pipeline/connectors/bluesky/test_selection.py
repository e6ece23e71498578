"""Which of Jetstream's events the Bluesky source keeps, and with what text."""

import json

from pipeline.connectors import searching
from policy_state.accounts import hash_texts, is_sampled
from tests.pipeline.connectors.bluesky.support import QUIET, STRANGER, TALKERS, A, B, C, D, E, F, quick_rig, table
from tests.pipeline.connectors.jetstream import LIKE, POST, did, link_card, quoting
from tests.pipeline.connectors.rig import stored_bytes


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
    rig = quick_rig(tmp_path, sample_rate=0.5, discover="active")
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
        if start <= post.time < end and is_sampled(hash_texts([post.author]), 0.5, 0, post.time // rig.length)[0]
    }
    assert {post.id for post, _ in rig.posts() if post.kind == "post"} == sampled
    reposts = {post.original: mark.text for post, mark in rig.posts() if post.kind == "repost"}
    assert reposts == {uri: "flood" for uris in network.api.asked("getPosts") for uri in uris}
    active = {account for mark, raw in rig.records if mark.type == "active" for account in json.loads(raw)}
    assert active == {*crowd, *TALKERS}


def test_unfiltered_finds_a_topic_in_cards_quotes_and_reposts(network, tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_POSTS_KEPT", 5)
    network.saying = "lunch"
    rig = quick_rig(tmp_path, discover="topic", keep_matches=True, keywords=["flood"])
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
    assert not network.api.asked("getPosts")
