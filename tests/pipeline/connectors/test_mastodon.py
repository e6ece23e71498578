"""The Mastodon source against its servers' stand-in."""

from contextlib import closing

import pytest

from pipeline.connectors.registry import settings_in
from pipeline.store.orders import give_order
from policy_state.errors import EarshotError
from tests.pipeline.connectors.fediverse import Fediverse
from tests.pipeline.connectors.rig import stored_bytes
from transforms.posts import NOT_IN_PUBLIC, Deletion

ANN, BOB, CY = "ann@river.example", "bob@lake.example", "cy@river.example"


@pytest.fixture
def servers():
    with closing(Fediverse()) as servers:
        for account in (ANN, BOB, CY):
            servers.join(account)
        yield servers


def test_servers_numbers_never_mix_and_boosts_and_replies_name_their_targets(servers, asker):
    servers.hosts["lake.example"] = "social.lake.example"
    bobs, cys = servers.post(BOB, "The lake is high"), servers.post(CY, "Weir &amp; lock")
    servers.post(ANN, boosts=bobs)
    servers.post(ANN, "Yes", answers=cys)
    with asker.started(servers.settings()):
        answers = asker.ask(ANN, BOB)
    assert {(post.author, post.kind, post.target, post.text) for post in answers.posts} == {
        (BOB, "post", None, "The lake is high"),
        (ANN, "repost", BOB, "The lake is high"),
        (ANN, "reply", CY, "Yes"),
    }
    assert {post.id.partition("/")[0] for post in answers.posts} == {"river.example", "social.lake.example"}
    assert {(profile.account, profile.name) for profile in answers.profiles} == {(ANN, "The ann"), (BOB, "The bob")}
    servers.post(BOB, "Higher")
    with asker.started(servers.settings()):
        assert asker.ask(ANN, BOB).texts == ["Higher"]
    assert not any(word in stored_bytes(asker.folder) for word in (b"ann", b"bob", b"example"))


def test_only_public_words_of_willing_people_are_kept(servers, asker):
    shy = servers.post(servers.join("shy@lake.example", indexable=False), "secret")
    servers.post(ANN, "secret", "unlisted")
    servers.post(ANN, "secret", "private")
    servers.post(ANN, boosts=shy)
    servers.post(ANN, boosts=servers.post(BOB, "secret", "unlisted"))
    servers.post(ANN, "Look", quotes=shy)
    servers.post(ANN, "And here", quotes=servers.post(BOB, "open"))
    with asker.started(servers.settings()):
        answers = asker.ask(ANN)
    assert {(post.text, post.attached) for post in answers.posts} == {("Look", None), ("And here", "open")}
    assert answers.skipped == 3


@pytest.mark.parametrize(
    ("wish", "settings", "is_seed", "failure"),
    [
        ({"noindex": True}, {"only_indexable": False}, True, "it asks not to be indexed"),
        ({"indexable": False}, {}, True, "it has not opted in to search"),
        ({"indexable": False}, {"only_indexable": False}, True, None),
        ({"discoverable": None}, {}, False, "it was discovered, and has not opted in to discovery"),
        ({"discoverable": False}, {}, True, None),
        ({"moved": {"acct": BOB}}, {}, True, "it has moved to another account"),
    ],
)
def test_a_wish_is_read_at_every_request(wish, settings, is_seed, failure, servers, asker):
    if is_seed:
        give_order(str(asker.folder / "run"), "seed", [ANN], 0)
    servers.post(ANN, "before")
    with asker.started(servers.settings(**settings)):
        assert asker.ask(ANN).texts == ["before"]
        servers.join(ANN, **wish)
        servers.post(ANN, "after")
        answers = asker.ask(ANN)
        assert (answers.failures.get(ANN), answers.texts) == (failure, [] if failure else ["after"])
        is_hidden = bool(failure) and not wish.keys() & {"moved", "discoverable"}
        assert [profile.labels for profile in answers.profiles] == [[NOT_IN_PUBLIC]] * is_hidden
        servers.join(ANN)
        assert [profile.labels for profile in asker.ask(ANN).profiles] == [[]] * is_hidden


def test_a_suspended_or_missing_account_is_not_silent(servers, asker):
    servers.post(ANN, "before")
    with asker.started(servers.settings()):
        asker.ask(ANN)
        servers.join(ANN, suspended=True)
        assert asker.ask(ANN, "nobody@river.example", "ann@nowhere.example").failures == {
            ANN: "it is suspended",
            "nobody@river.example": "it answered HTTP 404",
            "ann@nowhere.example": "it answered HTTP 404",
        }


@pytest.mark.parametrize(("is_old", "pages"), [(False, 1), (True, 50)])
def test_one_call_for_forty_counts_spares_those_who_have_not_posted(is_old, pages, servers, asker):
    servers.old = {"river.example"} if is_old else set()
    accounts = [servers.join(f"user{number}@river.example") for number in range(50)]
    for account in accounts:
        servers.post(account, "old")
    with asker.started(servers.settings()):
        asker.ask(*accounts)
        servers.calls.clear()
        servers.post(accounts[7], "new")
        answers = asker.ask(*accounts)
    assert (answers.texts, answers.failures) == (["new"], {})
    assert all(request.seconds > 3000 for request in answers.requests.values())
    assert (servers.asked("v1/accounts"), servers.asked("/statuses")) == (2, pages)


def test_more_than_a_page_scrolls_off(servers, asker):
    servers.post(ANN, "old")
    with asker.started(servers.settings()):
        first = asker.ask(ANN).requests[ANN]
        for number in range(45):
            servers.post(ANN, str(number))
        answers = asker.ask(ANN)
    assert sorted(map(int, answers.texts)) == list(range(5, 45))
    assert answers.requests[ANN].scrolled_from == first.time


def test_a_servers_limit_is_never_passed_and_one_that_refuses_is_left_alone(servers, asker, monkeypatch):
    monkeypatch.setattr("tests.pipeline.connectors.fediverse.PERIOD", 7200)
    while asker.clock.next_hour() % (7200 * 10**6):
        pass
    servers.limit, servers.closed = 3, {"lake.example"}
    with asker.started(servers.settings()):
        failures = asker.ask(ANN, BOB, CY).failures
    assert "refuses visitors who are not logged in (HTTP 401)" in failures.pop(BOB)
    assert list(failures.values()) == ["not asked, as its site's limit on requests was reached"]
    asker.clock.next_hour(24)
    with asker.started(servers.settings()):
        assert asker.ask(BOB, CY).failures.keys() == {BOB}
    assert (servers.throttled, [host for host, _ in servers.calls].count("lake.example")) == (0, 1)


def test_recheck_finds_deletions_and_new_wishes_and_trusts_no_silent_server(servers, asker, caplog):
    for account, number in [*((ANN, number) for number in range(25)), (BOB, 0), (CY, 0)]:
        servers.post(account, f"{account} {number}")
    with asker.started(servers.settings()):
        ids = {post.text: post.id for post in asker.ask(ANN, BOB, CY).posts}
    del servers.posts[ANN][0]
    servers.join(CY, noindex=True)
    servers.old = {"lake.example"}
    recheck = settings_in(servers.settings()).recheck
    (findings,) = recheck([*ids.values(), "12345"], ".")
    assert (findings.asked, findings.gone) == (26, [Deletion(ids[f"{ANN} 24"], None)])
    assert [(profile.account, profile.labels) for profile in findings.profiles] == [(CY, [NOT_IN_PUBLIC])]
    assert "1 of 2 servers were not checked" in caplog.text
    with pytest.raises(EarshotError, match="no server answered"):
        list(recheck([ids[f"{BOB} 0"]], "."))


def test_seeds_name_their_servers(servers, asker):
    with asker.started(servers.settings()) as source:
        assert source.resolve(["@Ann@River.example", "https://lake.example/@bob"]) == [ANN, BOB]
        with pytest.raises(EarshotError, match="@name@server"):
            source.resolve(["ann"])
    assert not servers.calls
