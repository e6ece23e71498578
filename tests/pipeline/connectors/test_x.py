"""The X source against the API's stand-in."""

import json
import logging
from contextlib import closing
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.connectors import x
from pipeline.connectors.registry import open_source, settings_in
from pipeline.connectors.remote import TransientError
from pipeline.connectors.source import Interrupted, Payload
from pipeline.connectors.x.rules import StreamRules, pack, rule_for
from pipeline.connectors.x.source import Budget
from policy_state.errors import EarshotError
from tests.pipeline.connectors.rig import Rig, also_through_up, context_in, source_in, stored_bytes
from tests.pipeline.connectors.serving import now
from tests.pipeline.connectors.xapi import RULES, STREAM, TOKEN, XApi, problem, user
from tests.pipeline.studies import wait_for
from transforms.parse.records import profiles_in

TALKERS = A, B, C, D = [user(number) for number in range(4)]
QUIET, STRANGER = user(50), user(51)
MARGIN = 250_000  # X's posts are stamped on arrival
BEYOND_MARGINS = 2 * MARGIN + 200_000


@pytest.fixture
def api(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("X_BEARER_TOKEN", TOKEN)
    caplog.set_level(logging.DEBUG)
    with closing(XApi(TALKERS)) as api:
        yield api
    assert not any(TOKEN in record.getMessage() for record in caplog.get_records("call"))
    assert TOKEN.encode() not in stored_bytes(tmp_path)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, window=0.25)


@pytest.fixture
def rules(api, tmp_path):
    """Three accounts fit in a rule, and five rules in the project."""
    api.rule_length, api.max_rules = 100, 5
    options = settings_in(api.settings(rule_length=100, max_rules=5))
    covered = []
    with closing(x.XApi(options, ".")) as client:
        rules = StreamRules(client, options, context_in(tmp_path), covered.append)
        rules.covered = covered
        yield rules


def table(api, **changes):
    return api.settings(patience=1.0) | changes


def users(*numbers):
    return frozenset(map(user, numbers))


def test_the_set_changes_and_only_our_rules_are_touched(api, rig):
    foreign = [api.add_rule(f"from:{D}", "earshot/flood-2"), api.add_rule("cats", "")]
    api.add_rule(f"from:{STRANGER}", "earshot/flood")  # left by a crash
    rig.chosen[STRANGER] = now()
    with rig.capturing(table(api)):
        rig.hear(A, B, QUIET)
        rig.hear(B, C)
        rig.wait_until([B, C], BEYOND_MARGINS)
        rig.hear()
        wait_for(lambda: not api.is_streaming, "the stream to close", 10)
        rig.hear(A)
    rig.assert_true(api.published, MARGIN)
    assert not rig.failures()
    assert len(rig.spans()[B]) == 1
    assert {post.author for post, _ in rig.posts()} == {A, B, C}
    assert list(api.rules.values()) == foreign


@also_through_up
def test_a_dropped_and_a_silent_stream_are_gaps_from_the_last_line(api, rig):
    with rig.capturing(table(api)):
        rig.hear(A, QUIET)
        api.send(None)
        rig.wait_for_gap("dropped the connection", since=1)
        rig.wait_until([A, QUIET])
        api.send(json.dumps({"errors": [problem("operational-disconnect", disconnect_type="OperationalDisconnect")]}))
        rig.wait_for_gap("operational-disconnect", since=1)
        rig.wait_until([A, QUIET])
        api.stalled, stalled_at = True, now()
        rig.wait_for_gap("sent nothing for 1s")
        resumed_at, api.stalled = now(), False
        rig.wait_until([A, QUIET], BEYOND_MARGINS)
    rig.assert_true(api.published, MARGIN)
    assert rig.gaps("sent nothing")[0].start < stalled_at + MARGIN
    assert not rig.watched_at((stalled_at + resumed_at) // 2)


def test_a_machine_that_slept_was_not_watching(api, rig, monkeypatch):
    with rig.capturing(table(api)):
        rig.hear(QUIET)
        monkeypatch.setattr("pipeline.connectors.x.source.present", lambda: now() + 5 * 10**6)
        rig.wait_for_gap("stood still")
    assert not rig.watched_at(rig.gaps("stood still")[0].start + 4 * 10**6)


@also_through_up
def test_a_429_is_a_gap_and_is_waited_out(api, rig):
    api.refusals[STREAM] = 429
    with rig.capturing(table(api, patience=0.45)):
        rig.follow(A)
        wait_for(lambda: sum(route == STREAM for _, route, _ in api.requests) == 2, "a second try", 20)
        api.refusals.clear()
        rig.wait_until([A], BEYOND_MARGINS)
    rig.assert_true(api.published, MARGIN)
    tries = [moment for _, route, moment in api.requests if route == STREAM]
    first, second = [later - earlier for earlier, later in pairwise(tries)][:2]
    assert first >= 0.9
    assert second >= 1.8
    assert rig.gaps("HTTP 429")[-1].end == rig.spans()[A][0][0]


def test_a_refused_rule_costs_one_account_and_a_failed_change_keeps_the_old_set(api, rig):
    api.banned = {B}
    with rig.capturing(table(api)):
        rig.follow(A, B, C, "cats OR dogs")
        rig.wait_until([A, C], BEYOND_MARGINS)
        api.refusals[RULES] = 503
        rig.follow(D)
        rig.wait_for_gap("1 account unheard, as X answered HTTP 503")
        api.refusals.clear()
        rig.wait_until([D])
    rig.assert_true(api.published, MARGIN)
    assert rig.gaps("2 accounts unheard, as X refused a rule (invalid-rules)")
    assert rig.watched_at(rig.gaps("HTTP 503")[0].start) == {A, C}
    assert B not in rig.spans()
    assert not any(B in cause for cause in rig.failures())


def test_the_budget_holds_across_a_restart_and_until_the_next_day(api, rig, monkeypatch):
    monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: 20_000)
    with rig.capturing(table(api, daily_posts=20)):
        rig.follow(A, B)
        rig.wait_for_gap("the daily budget of 20 posts is spent")
    billed = api.billed
    with rig.capturing(table(api, daily_posts=20)):
        rig.wait_for_gap("budget")
        assert (len(rig.posts()), api.billed, api.is_streaming) == (20, billed, False)
        monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: 20_001)
        wait_for(lambda: len(rig.posts()) == 40, "the next day's posts", 20)
        rig.wait_for_gap("budget")
    assert len(rig.posts()) == 40
    assert all(gap.paused for gap in rig.gaps("budget"))
    rig.assert_true(api.published, MARGIN)


def poll_until(source, condition, what):
    """The events up to the moment when a condition on them holds."""
    events = []
    wait_for(lambda: events.extend(source.poll(0)) or condition(events), what, 20)
    return events


def causes(events):
    return " ".join(event.cause for event in events if isinstance(event, Interrupted))


def test_the_studys_budget_drives_the_stream_and_follows_an_amendment(api, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: 20_000)
    settings = {key: value for key, value in table(api).items() if key != "daily_posts"}
    with pytest.raises(EarshotError, match="needs a budget"):
        open_source(settings, context_in(tmp_path, settings))
    with closing(open_source(settings, context_in(tmp_path, daily_posts=3))) as source:
        source.follow(frozenset([A]))
        events = poll_until(source, lambda events: "budget of 3 posts" in causes(events), "the first budget")
        source.amend(context_in(tmp_path, daily_posts=7))
        events += poll_until(source, lambda events: "budget of 7 posts" in causes(events), "the second")
    assert sum(isinstance(event, Payload) for event in events) == 7


def test_a_connector_that_lost_its_lease_leaves_the_rules_and_the_count_to_its_successor(api, tmp_path):
    leases = [True]
    with source_in(tmp_path, table(api), holds_lease=lambda: leases[-1]) as source:
        source.follow(frozenset([A]))
        poll_until(source, lambda events: any(isinstance(event, Payload) for event in events), "a post")
        leases.append(False)
        api.rules.clear()
        successors, stored, asked = (
            api.add_rule(f"from:{B}", "earshot/flood"),
            stored_bytes(tmp_path),
            len(api.requests),
        )
        source.follow(frozenset([C]))
        for _ in range(200):
            api.post(B)
        wait_for(lambda: len(api.requests) > asked + 1, "two looks at the rules", 20)
    assert list(api.rules.values()) == [successors]
    assert stored_bytes(tmp_path) == stored


def test_spent_credit_and_a_second_stream_are_explained_and_waited_out(api, tmp_path):
    api.refusals[STREAM] = 402
    settings = table(api, patience=0.3)
    with source_in(tmp_path, settings) as source:
        source.follow(frozenset([A]))
        poll_until(source, lambda events: "credit is spent" in causes(events), "the 402")
        api.refusals.clear()
        poll_until(source, lambda events: any(isinstance(event, Payload) for event in events), "a post")
        with (
            closing(x.XApi(settings_in(settings), ".")) as second,
            pytest.raises(TransientError, match=r"TooManyConnections.*in use by another program"),
        ):
            second.ask("GET", STREAM, dict, params={"tweet.fields": "author_id,created_at"})


@pytest.mark.parametrize("buy_profiles", [False, True])
def test_no_user_is_paid_for_unless_the_study_asks(buy_profiles, api, tmp_path):
    with source_in(tmp_path, table(api, buy_profiles=buy_profiles)) as source:
        source.follow(frozenset([A]))
        events = poll_until(source, lambda events: any(isinstance(event, Payload) for event in events), "a post")
    named = {profile.account for event in events if isinstance(event, Payload) for profile in profiles_in(event.raw)}
    assert named == api.users_billed == ({A} if buy_profiles else set())


@pytest.mark.parametrize(
    ("received", "asked", "hears"), [(False, "all", "own"), (True, "all", "all"), (True, "own", "own")]
)
def test_it_says_what_it_hears(received, asked, hears, api, tmp_path):
    with source_in(tmp_path, table(api, received=received), hears=asked) as source:
        assert source.hears == hears


def test_a_crash_never_understates_what_was_spent(tmp_path):
    spending = Budget(str(tmp_path), 1000)
    for spent in range(1, 40):
        spending.spend([str(spent)])
        assert 1000 - spent - 10 <= Budget(str(tmp_path), 1000).left <= 1000 - spent
    spending.settle()
    assert Budget(str(tmp_path), 1000).left == 961


def test_a_post_is_billed_once_a_day_however_often_it_is_included(api, tmp_path, monkeypatch):
    def repost_five_times():
        for _ in range(5):
            api.post(QUIET, "RT", {"id": "77", "author_id": STRANGER, "text": "flood"})
        poll_until(source, lambda events: sum(isinstance(each, Payload) for each in events) == 5, "the reposts")

    monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: 20_000)
    with source_in(tmp_path, table(api, daily_posts=7, patience=5)) as source:
        source.follow(frozenset([QUIET]))
        wait_for(lambda: api.is_streaming, "the stream", 20)
        repost_five_times()
        assert Budget(str(tmp_path / "run"), 7).left == 1
        monkeypatch.setattr("pipeline.connectors.x.source._today", lambda: 20_001)
        repost_five_times()
        assert Budget(str(tmp_path / "run"), 7).left == 1


def test_a_spending_cap_is_a_gap_until_it_is_lifted(api, tmp_path):
    with source_in(tmp_path, table(api, patience=0.3)) as source:
        source.follow(frozenset([A]))
        poll_until(source, lambda events: any(isinstance(event, Payload) for event in events), "a post")
        api.capped_until = "2031-05-13"
        api.send(None)
        poll_until(source, lambda events: "spending limit blocks it until 2031-05-13" in causes(events), "the cap")
        api.capped_until = None
        poll_until(source, lambda events: any(isinstance(event, Payload) for event in events), "another post")
        api.refusals[STREAM] = 403
        api.send(None)
        with pytest.raises(EarshotError, match="has access"):
            poll_until(source, lambda events: False, "the refusal")


def test_attention_received_is_captured_whole(api, rig):
    with rig.capturing(table(api, received=True)):
        rig.hear(QUIET)
        original = api.post(QUIET, "line\u2028break \x85 flood")
        api.post(STRANGER, "RT @quiet: line…", original)
        api.post(STRANGER, "yes", in_reply_to_user_id=QUIET)
        api.send('{"data": {"id": "1", "te')
        rig.wait_until([QUIET])
    assert [(post.kind, post.target, post.text) for post, _ in rig.posts()] == [
        ("post", None, original["text"]),
        ("repost", QUIET, original["text"]),
        ("reply", QUIET, "yes"),
    ]
    assert rig.notices() == ['{"data": {"id": "1", "te']
    assert Budget(str(rig.run), 100).left == 96  # the damaged line counts too, and the original once


def test_few_rules_change_and_adding_comes_first(api, rules):
    rules.apply(users(*range(9)))
    api.changes.clear()
    assert rules.apply(users(*range(8), 20)) is None
    assert api.changes == [
        ("add", f"from:{user(6)} OR from:{user(7)} OR from:{user(20)}"),
        ("delete", f"from:{user(6)} OR from:{user(7)} OR from:{user(8)}"),
    ]
    rules.apply(users(*range(8), 20))
    assert len(api.changes) == 2


def test_any_set_that_fits_the_cap_is_covered(api, rules):
    api.add_rule("cats", "pets")

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.sets(st.integers(0, 15), max_size=12))
    def follow(numbers):
        assert rules.apply(users(*numbers)) is None
        named = [term[5:] for rule in api.rules.values() for term in rule["value"].split(" OR ") if term != "cats"]
        assert sorted(named) == sorted(rules.covered[-1]) == sorted(users(*numbers))

    follow()
    assert "no more than 5 rules" in rules.apply(users(*range(15)))
    assert len(rules.covered[-1]) == 12


@pytest.mark.parametrize("all_or_nothing", [False, True])
def test_errors_in_a_reply_of_200_are_read(all_or_nothing, api, rules):
    api.banned, api.all_or_nothing = {user(4)}, all_or_nothing
    assert "invalid-rules" in rules.apply(users(*range(6)))
    assert rules.covered[-1] == users(0, 1, 2, 3, 5)
    api.max_rules = len(api.rules)
    assert "rule-cap" in rules.apply(users(0, 1, 2, 3, 5, 30))
    assert rules.covered[-1] == users(0, 1, 2, 3, 5)


@pytest.mark.parametrize(("received", "accounts"), [(False, 36), (True, 11)])
def test_rules_are_packed_full(received, accounts):
    options = x.XSettings(received=received)
    groups = pack(users(*range(100)), options)
    assert len(groups[0]) == accounts
    assert max(len(rule_for(group, options)) for group in groups) <= 1024


def test_the_waits_are_those_that_x_documents():
    def waits(kind, count, asked=0):
        back_off = x.Waits(1)
        return [back_off.after(TransientError("", kind, asked)) for _ in range(count)]

    assert waits("network", 70)[:3] == [0.25, 0.5, 0.75]
    assert waits("network", 70)[-1] == 16
    assert waits("http", 8) == [5, 10, 20, 40, 80, 160, 320, 320]
    assert waits("limit", 3) == [60, 120, 240]
    assert waits("limit", 2, 900) == [900, 900]
    assert waits("limit", 1, 10**9) == [3600]


def test_resolving_needs_a_token_only_for_handles(api, tmp_path, monkeypatch):
    api.handles = {f"user{number}": user(number) for number in range(120)}
    with source_in(tmp_path, table(api)) as source:
        monkeypatch.delenv("X_BEARER_TOKEN")
        assert source.resolve([A, B]) == [A, B]
        with pytest.raises(EarshotError, match="variable X_BEARER_TOKEN"):
            source.resolve(["user1"])
        assert not api.requests
        monkeypatch.setenv("X_BEARER_TOKEN", TOKEN)
        assert source.resolve([*api.handles, "@User1"]) == [*api.handles.values(), B]
        assert source.resolved[1][:5] == (B, "user1", "The user1", "All about user1", 12)
        with pytest.raises(EarshotError, match="is a list"):
            source.resolve(["https://x.com/i/lists/17"])
        for name in ("nobody", "not.a.handle"):
            with pytest.raises(EarshotError, match=f"no account named '{name}'"):
                source.resolve(["user1", name])


def test_check_tries_the_token_and_changes_nothing(api, tmp_path, tmp_path_factory):
    api.add_rule("cats", "pets")
    secret = tmp_path_factory.mktemp("secret") / "token.txt"
    secret.write_text(f"Bearer {TOKEN}\r\n", "utf-8-sig")
    with source_in(tmp_path, table(api, daily_posts=2000, token_file=str(secret)), k=40_000) as source:
        warnings = " ".join(source.check())
    for part in ("$10.00 a day", "tracking users", "1 other rule", "1,112 rules", "windows under"):
        assert part in warnings
    assert {(method, route) for method, route, _ in api.requests} == {("GET", RULES)}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("token", [f"{TOKEN}x", f"{TOKEN}\nX-Other: 1", f"{TOKEN}é"])
def test_a_bad_token_stops_the_capture_without_being_shown(token, api, rig, monkeypatch):
    monkeypatch.setenv("X_BEARER_TOKEN", token)
    rig.follow(A)
    with pytest.raises(EarshotError, match="variable X_BEARER_TOKEN") as raised, rig.capturing(table(api)):
        wait_for(lambda: rig.error, "the refusal", 20)
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"token_env": TOKEN}, "not the token"),
        ({"token_file": TOKEN}, "not the token"),
        ({"api": "http://api.invalid"}, "https://HOST"),
    ],
)
def test_unusable_settings_are_refused(setting, message):
    with pytest.raises(msgspec.ValidationError, match=message) as raised:
        msgspec.convert(setting, x.XSettings)
    assert TOKEN not in str(raised.value)
