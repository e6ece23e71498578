"""The conditions of a real study: what each one shows the policy, and that it shows nothing more."""

import itertools

import msgspec
import numpy as np
import pytest

from policy_state import EarshotError, Listener, Rules
from policy_state.accounts import hash_texts
from policy_state.feedback import Steering
from tests.transforms.loops import ANALYSER, DAY, HOUR, OFF, ON, SEEDS, START, messages_of, opened, played, post
from transforms.loop import Loop
from transforms.posts import MICROSECONDS


def stream(first_hour=0, hours=60, accounts=40, per_hour=25):
    """The higher an account's number, the more often it is on topic."""
    rng, posts = np.random.default_rng(hours), []
    for second in np.sort(rng.choice(hours * HOUR, hours * per_hour, replace=False)):
        author, target = rng.integers(accounts, size=2)
        kind = str(rng.choice(["post", "repost", "reply"]))
        text = ON if rng.random() < (author / accounts) ** 3 else OFF
        posts.append(
            post(first_hour * HOUR + second, f"u{author}", text, kind, None if kind == "post" else f"u{target}")
        )
    return posts


def choices(windows):
    return [window.choice.accounts for window in windows]


def rewards(window):
    return dict(zip(window.seen.heard, window.seen.rewards.tolist(), strict=True))


def test_an_evicted_account_is_found_again_when_it_writes():
    posts, rules = stream(), {"discover": "active", "known_limit": 20}
    at_once, loop = played(opened(**rules), posts), opened(**rules)
    assert [window.found for window in at_once] == [played(loop, posts, 1)[0].found for _ in at_once]
    assert any(account == SEEDS[0] for window in at_once for account, _ in window.found)


CONDITIONS = {
    "count": {},
    "own": {"hears": "own"},
    "pilot": {"hears": "own", "pilot": stream(-30, 24), "seeds": ()},
    "scan": {"hears": "own", "discover": "topic", "seeds": ()},
    "budget": {"daily_posts": 30, "k": 10},
    "searches": {"hears": "own", "search_every_seconds": 8 * HOUR},
    "stay": {"stay_seconds": 3 * HOUR},
    "sampled messages": {"sample_rate": 0.2, "sample_unit": "message"},
    "everything": {"discover": "topic", "daily_posts": 30, "stay_seconds": 2 * HOUR, "sample_rate": 0.05},
}
each_condition = pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)


def sees_the_topic(rules):
    return rules.discover == "topic" or rules.search_every_seconds


def may_be_seen(each, window, rules):
    """Worked out from the follow set alone, so that a leak in `play` cannot excuse itself."""
    follows = set(window.choice.accounts)
    concerned = each.author in follows or (rules.hears == "all" and each.target in follows)
    in_time = each.time / MICROSECONDS - window.seen.window * HOUR < window.seconds
    return (concerned and in_time) or (sees_the_topic(rules) and each.text == ON)


@each_condition
def test_rewriting_what_the_policy_could_not_see_changes_no_choice(condition):
    posts, loop = stream(), opened(**condition)
    before = played(loop, posts)
    sampled = {position for window in before for position in window.visible[~window.is_followed].tolist()}
    assert bool(sampled) == ("sample_rate" in condition)
    rewritten = []
    for position, each in enumerate(posts):
        window = before[(each.time // MICROSECONDS - START) // HOUR]
        if position in sampled or may_be_seen(each, window, loop.rules):
            rewritten.append(each)
        elif position % 2:  # the others are dropped
            text = "supper" if sees_the_topic(loop.rules) else {ON: OFF, OFF: ON}[each.text]
            rewritten.append(each._replace(text=text, kind="post", target=None))
    assert len(rewritten) < 0.8 * len(posts)
    assert choices(played(opened(**condition), rewritten)) == choices(before)
    flipped = [each._replace(text={ON: OFF, OFF: ON}[each.text]) for each in posts]
    assert choices(played(opened(**condition), flipped)) != choices(before)


@each_condition
def test_a_restored_loop_goes_on_as_the_original_does(condition):
    posts, loop = stream(), opened(**condition)
    played(loop, posts, 13)
    restored = Loop.from_bytes(loop.to_bytes())
    assert choices(played(restored, posts, 20)) == choices(played(loop, posts, 20))


@pytest.mark.parametrize(("hears", "delivered", "reward"), [("all", 32, 31), ("own", 31, 30)])
def test_count_gives_one_for_each_on_topic_message_delivered(hears, delivered, reward):
    posts = [
        post(second, "ada", kind=kind, target="bob") for second in range(10) for kind in ("post", "repost", "reply")
    ]
    posts += [post(20, "ada", OFF), post(21, "cy", kind="reply", target="ada"), post(22, "cy")]
    (window,) = played(opened(["ada"], hears=hears), posts, 1)
    assert (len(window.visible), rewards(window)["ada"]) == (delivered, reward)


def test_novelty_counts_the_links_that_a_post_lists():
    """Its text may hide them, or give each post's own short form of one."""
    links = ["https://a.example", "https://b.example", "https://c.example", "https://a.example"]
    texts = [ON, ON, f"{ON} https://t.co/1", f"{ON} https://t.co/2"]
    posts = [post(n * HOUR, "u0", texts[n])._replace(links=[links[n]]) for n in range(4)]
    windows = played(opened(["u0"], reward="novelty"), posts, 4)
    assert [rewards(window)["u0"] for window in windows] == pytest.approx(np.tanh([0.1, 0.1, 0.1, 0]))


def test_a_reply_heard_only_because_its_author_is_followed_earns_its_target_nothing():
    loop = opened(["ada", "bob"], hears="own", reward="topic")
    assert rewards(played(loop, [post(1, "bob", kind="reply", target="ada")], 1)[0]) == {"ada": 0, "bob": 0}


def test_a_scan_finds_the_authors_and_targets_of_on_topic_messages_only():
    posts = [post(1, "ada", kind="reply", target="bob"), post(2, "cy", OFF), post(HOUR, "ada", OFF, "reply", "dee")]
    first, second = played(opened([], discover="topic"), posts, 2)
    assert (first.choice.accounts, first.visible.tolist(), first.matched.tolist()) == ([], [], [0])
    assert first.found == [("ada", "topic"), ("bob", "topic")]
    assert (second.visible.tolist(), second.found) == ([2], [])


def test_a_pilot_makes_its_authors_and_targets_known_and_its_keenest_come_first_if_not_all_fit():
    pilot = [post(-9, "ada", OFF, "reply", "bob"), post(-8, "zoe"), post(-7, "zoe"), post(-6, "cy")]
    everyone, two = (Loop(Listener(Rules(k=1, max_accounts=limit))) for limit in (None, 2))
    assert sorted(everyone.prime(messages_of(pilot), ANALYSER)) == [(a, "pilot") for a in ("ada", "bob", "cy", "zoe")]
    assert two.prime(messages_of(pilot), ANALYSER) == [("zoe", "pilot"), ("cy", "pilot")]


def test_delivery_stops_with_the_days_last_post_and_starts_again_at_midnight():
    posts = [post(second, "ada") for second in (10, HOUR + 5, HOUR + 60, HOUR + 61, 5 * HOUR, DAY + 1)]
    windows = played(opened(["ada"], policy="random", daily_posts=3), posts, 25)
    assert [position for window in windows for position in window.visible] == [0, 1, 2, 5]
    assert [round(window.seconds) for window in windows] == [HOUR, 60, *[0] * 22, HOUR]
    assert [bool(window.seen.followed) for window in windows] == [True, *[False] * 23, True]


@pytest.mark.parametrize("hours", [1, 7, 50])
def test_no_day_is_overspent_even_when_windows_span_midnight(hours):
    posts = stream(hours=120)
    windows = played(opened(policy="random", daily_posts=20, window_seconds=hours * HOUR), posts, 120 // hours + 2)
    days = [(posts[position].time // MICROSECONDS - START) // DAY for window in windows for position in window.visible]
    assert np.bincount(days).tolist() == [20] * 5


@pytest.mark.parametrize("policy", ["hybrid", "random"])
def test_a_chosen_account_stays_for_at_least_the_stay(policy):
    sets = choices(played(opened(policy=policy, stay_seconds=int(2.5 * HOUR)), stream()))
    spells = [
        len(list(spell))
        for account in set().union(*sets)
        for followed, spell in [(key, list(run)) for key, run in itertools.groupby(account in s for s in sets)][:-1]
        if followed
    ]
    assert min(spells) == 3
    assert {len(accounts) for accounts in sets} == {4}


def test_an_excluded_account_does_not_stay_and_leaves_no_name_behind():
    loop = opened(stay_seconds=DAY)
    gone = loop.choice.accounts[0]
    loop.open(loop.choice.window + 1, Steering(excluded=hash_texts([gone]).tolist()))
    assert gone not in loop.choice.accounts
    assert f'"{gone}"'.encode() not in loop.to_bytes()


def test_a_sample_of_messages_shows_that_share_and_nobodys_whole_window():
    posts, loop = stream(), opened([], k=1, max_accounts=1, policy="static", sample_rate=0.3, sample_unit="message")
    windows = played(loop, posts)
    shown = sum(np.count_nonzero(~window.is_followed) for window in windows)
    assert 0.25 < shown / len(posts) < 0.33
    assert len(loop.listener.accounts) == 1


def test_an_amendment_keeps_what_was_learned_and_refuses_what_would_void_it():
    posts, loop = stream(), opened(stay_seconds=DAY, policy="cucb")
    played(loop, posts, 10)
    plays = loop.listener.policy.plays.copy()
    loop.amend(msgspec.structs.replace(loop.rules, k=2, daily_posts=5), loop.topic)
    assert loop.listener.policy.plays.tolist() == plays.tolist()
    assert [len(accounts) for accounts in choices(played(loop, posts, 3))] == [4, 2, 2]
    before = loop.to_bytes()
    for change in ({"window_seconds": 60}, {"policy": "hybrid"}, {"params": {"b": 2}}):
        with pytest.raises(EarshotError, match="cannot change"):
            loop.amend(msgspec.structs.replace(loop.rules, **change), "another topic")
    assert loop.to_bytes() == before


def test_a_search_shows_its_period_when_that_ends_and_no_sooner():
    posts = [post(hour * HOUR, author) for hour, author in [(0, "ann"), (2, "ann"), (2, "bob"), (3, "bob")]]
    loop = opened(["cy"], k=1, policy="latest-search", search_every_seconds=3 * HOUR)
    windows = played(loop, [*posts, post(4 * HOUR, "dee", OFF)], 10)
    assert choices(windows) == [["cy"]] * 3 + [["ann"]] * 3 + [["bob"]] * 4  # the third search finds nothing
    assert [window.found for window in windows[:3]] == [[], [], [("ann", "search"), ("bob", "search")]]
    assert not any(len(window.visible) or window.seen.rewards.any() for window in windows)
    assert loop.listener.accounts.ids == ["cy", "ann", "bob"]


def test_what_was_written_since_the_last_search_changes_no_choice_before_the_next():
    posts, rules = stream(), {"hears": "own", "search_every_seconds": 20 * HOUR}
    before = played(opened(**rules), posts)
    heard = {position for window in before for position in window.visible.tolist()}
    since = (START + 20 * HOUR) * MICROSECONDS
    rewritten = [each if at in heard or each.time < since else each._replace(text=OFF) for at, each in enumerate(posts)]
    after = played(opened(**rules), rewritten)
    assert choices(after[:40]) == choices(before[:40])
    assert choices(after[40:]) != choices(before[40:])


def test_under_a_budget_a_search_waits_for_midnight_and_takes_at_most_half_of_the_day():
    posts = [post(minute * 60, "ann" if minute < 19 * 60 else "bob") for minute in range(26 * 60)]
    loop = opened(["cy"], k=1, policy="latest-search", search_every_seconds=20 * HOUR, daily_posts=40)
    windows = played(loop, posts, 26)
    assert loop.listener.accounts.ids == ["cy", "bob"]  # Ann wrote more, but the newest twenty are his
    assert [len(window.visible) for window in windows] == [*[0] * 24, 20, 0]
