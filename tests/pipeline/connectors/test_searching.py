"""A connector's own searches: what each platform is asked, and what the log is told."""

import time
from contextlib import closing
from functools import partial

import pytest

from pipeline.config.settings import Settings
from pipeline.connectors.registry import open_source
from pipeline.connectors.remote import iso_time
from pipeline.connectors.searching import Searcher, require_searchable
from pipeline.store.orders import give_order, read_orders
from policy_state.errors import EarshotError
from tests.pipeline.connectors import appview, xapi
from tests.pipeline.connectors.rig import Rig, context_in, stored_bytes
from tests.pipeline.studies import wait_for

HOUR = 3600
NOW = int(time.time()) // HOUR  # the window that is open


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setenv("X_BEARER_TOKEN", xapi.TOKEN)
    with closing(xapi.XApi([])) as server:
        yield server


@pytest.fixture
def bluesky(monkeypatch):
    monkeypatch.setenv("BLUESKY_APP_PASSWORD", appview.PASSWORD)
    with closing(appview.Api()) as server:
        yield server


def tweet(x, author, seconds, text="flood", original=None):
    data = x.post(xapi.user(author), text, original, created_at=iso_time(int(seconds * 1e6)))
    x.searchable.append((seconds, data, original))
    return data


def skeet(bluesky, author, seconds, text="flood"):
    record = {"$type": "app.bsky.feed.post", "text": text, "createdAt": iso_time(int(seconds * 1e6))}
    bluesky.add_record(f"at://did:plc:{author}/app.bsky.feed.post/{len(bluesky.records)}", record)


def bluesky_table(server, **more):
    return {"type": "bluesky", "api": server.url, "login_api": server.url, "handle": "me.test", "patience": 1} | more


def filed(folder):
    return [order.search for order in read_orders(str(folder / "run")).values() if order.search]


def searched(folder, table, hours=10, spent=0, until=None, **keys):
    """The search of the past hours, by a study that began that long ago."""
    settings = Settings.of(**{"keywords": ["flood"], "window": "1h", "search_every": f"{hours}h"} | keys)
    context = context_in(folder, table, rules=settings.rules)
    with closing(open_source(table, context)) as source:
        if table["type"] == "x":
            source.follow(frozenset())
        searcher = Searcher(context, source, NOW - hours)
        wait_for(lambda: searcher.open(NOW, settings, spent) or (until or filed)(folder), "the search", 60)
    return filed(folder)


def test_x_is_asked_for_the_keywords_and_the_topic_judges_the_answer(x, tmp_path):
    tweet(x, 9, (NOW - 11) * HOUR)  # before the period
    first = tweet(x, 1, (NOW - 10) * HOUR)
    tweet(x, 2, (NOW - 3) * HOUR, "RT @one: flood", first)
    tweet(x, 3, (NOW - 2) * HOUR, "flood of offers at the pub")
    tweet(x, 4, (NOW - 1) * HOUR, "the river has burst")
    keywords = ["flood", "river AND burst", "-pub", "storm*", *(f"{'x' * 40}{number}" for number in range(20))]
    (search,) = searched(tmp_path, x.settings(patience=1), keywords=keywords)
    assert (search.start, search.stop, search.paid) == (NOW - 10, NOW, 4)
    one, two, four = map(xapi.user, (1, 2, 4))
    assert search.hits == [(NOW - 10, one, "", 0), (NOW - 3, two, one, 1), (NOW - 1, four, "", 0)]
    assert x.searches[0]["query"].startswith('("flood") OR ("river" "burst") OR ')
    assert len(x.searches) == 3  # of at most 512 characters


def test_x_sells_a_search_no_more_than_half_of_the_budget_and_it_covers_what_it_reached(x, tmp_path):
    for minute in range(600):
        tweet(x, minute // 60, (NOW - 10) * HOUR + minute * 60)
    (search,) = searched(tmp_path, x.settings(patience=1, daily_posts=400))
    assert 180 < search.paid == len(search.hits) == x.billed <= 200
    assert (search.start, search.stop) == (NOW - 3, NOW)


def test_x_is_not_asked_about_more_than_seven_days(x, tmp_path):
    began = int(time.time()) // HOUR  # the hour may have turned since NOW, and may turn again
    (search,) = searched(tmp_path, x.settings(patience=1), hours=240)
    assert began <= search.start + 166 <= time.time() // HOUR
    assert (search.stop, search.hits) == (NOW, [])


def test_a_search_that_fails_is_not_read_as_silence(x, tmp_path, caplog):
    x.refusals[xapi.SEARCH] = 403
    assert not searched(tmp_path, x.settings(patience=1), until=lambda _: "will be tried again" in caplog.text)
    assert xapi.TOKEN not in caplog.text


def test_bluesky_is_searched_to_the_end_with_one_login(bluesky, tmp_path):
    for number in range(250):  # fifty share each moment, so pages end among equals
        skeet(bluesky, f"a{number % 5}", (NOW - 5 + number // 50) * HOUR, "flood and storm" if number % 2 else "flood")
    skeet(bluesky, "hidden", (NOW - 1) * HOUR, "storm")
    skeet(bluesky, "forgotten", (NOW - 1) * HOUR, "storm")
    bluesky.labels["did:plc:hidden"] = [appview.HIDDEN]
    give_order(str(tmp_path / "run"), "forget", ["did:plc:forgotten"], 0)
    (search,) = searched(tmp_path, bluesky_table(bluesky, follow_hidden=False), keywords=["flood", "storm"])
    assert (search.start, len(search.hits)) == (NOW - 10, 250)
    assert {hit[1] for hit in search.hits} == {f"did:plc:a{number}" for number in range(5)}
    assert len(bluesky.asked("createSession")) == 1
    assert appview.PASSWORD.encode() not in stored_bytes(tmp_path)


def test_a_wrong_app_password_is_named_and_never_shown(bluesky, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("BLUESKY_APP_PASSWORD", "not-this-one")
    assert not searched(tmp_path, bluesky_table(bluesky), until=lambda _: "BLUESKY_APP_PASSWORD" in caplog.text)
    assert "not-this-one" not in caplog.text


@pytest.mark.parametrize(
    ("handle", "keywords", "cause"), [(None, ["flood"], "needs `handle`"), ("me.test", ["flood*"], "without a \\*")]
)
def test_a_study_that_could_not_search_is_refused(bluesky, tmp_path, handle, keywords, cause):
    source = open_source(bluesky_table(bluesky, handle=handle), context_in(tmp_path))
    with closing(source), pytest.raises(EarshotError, match=cause):
        require_searchable(source, Settings.of(keywords=keywords).topic)


def test_capture_searches_each_period_once_across_a_restart(x, tmp_path):
    rig, table = Rig(tmp_path, keywords=["flood"], search_every="1s"), x.settings(patience=1)

    def has_found(searches):
        tweet(x, 7, time.time())
        return sum(bool(search.hits) for search in filed(tmp_path)) >= searches

    for count in (1, 2):
        with rig.capturing(table):
            rig.follow(xapi.user(1))
            wait_for(partial(has_found, count), "a search", 60)
    stops = [search.stop for search in filed(tmp_path)]
    assert stops == sorted(set(stops))
