"""The feeds source, and through it what every polled source shares."""

import time
from contextlib import closing
from email.utils import formatdate

import pytest

from pipeline.connectors import polled
from pipeline.connectors.feeds import FeedSettings, feed_address
from policy_state.errors import EarshotError
from tests.pipeline.connectors.asking import HOUR, Site, item, rss
from tests.pipeline.connectors.rig import stored_bytes
from tests.pipeline.studies import wait_for
from transforms.polling import Request

FEEDS = {"type": "feeds", "allow_private": True, "gap": 0}


@pytest.fixture
def site():
    with closing(Site()) as site:
        yield site


def test_a_request_covers_the_time_since_the_last_unless_items_scrolled_off(site, asker):
    items = [item(1, age=HOUR), item(0, age=5 * HOUR)]
    feed = site.serve("/feed", rss(items))
    with asker.started(FEEDS):
        first = asker.ask(feed)
        assert (first.texts, first.requests[feed].seconds) == (["0", "1"], pytest.approx(5 * HOUR, abs=60))
        assert [(profile.account, profile.name) for profile in first.profiles] == [(feed, "River News")]

        site.serve("/feed", rss([item(2, age=60), items[0]]))
        second = asker.ask(feed)
        assert (second.texts, second.profiles) == (["2"], [])
        assert second.requests[feed] == Request(feed, second.requests[feed].time, first.requests[feed].time)

        site.serve("/feed", (500, b""))
        failed = asker.ask(feed).requests[feed]
        assert (failed.failure, failed.seconds) == ("it answered HTTP 500", 0)

        site.serve("/feed", rss([item(9, age=60), item(8, age=600)]))
        last = asker.ask(feed)
    assert last.texts == ["8", "9"]
    assert (last.requests[feed].scrolled_from, last.requests[feed].since) == (
        second.requests[feed].time,
        last.posts[0].time,
    )


def test_a_burst_in_the_second_of_the_last_request_is_known_to_have_scrolled_off(site, asker):
    feed = site.serve("/feed", rss([item(0, age=HOUR)]))
    with asker.started(FEEDS):
        asked = asker.ask(feed).requests[feed].time
        site.serve("/feed", rss([item(name, pubDate=formatdate(asked // 10**6)) for name in (9, 8)]))
        request = asker.ask(feed).requests[feed]
    assert request.scrolled_from == asked < request.since


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({"guid": "same"}, {"guid": "same"}, id="one guid for all"),
        pytest.param({}, {"guid": "new-{}"}, id="every guid changes"),
        pytest.param({}, {"title": "corrected {}"}, id="titles are corrected"),
        pytest.param({}, {"link": "https://news.example/moved/{}"}, id="links move"),
        pytest.param({}, {"pubDate": "Fri, 01 Jan 2094 00:00:00 GMT"}, id="dates run ahead"),
        pytest.param({"pubDate": ""}, {"pubDate": ""}, id="no dates"),
        pytest.param({"guid": ""}, {"guid": "", "link": "https://news.example/{}?utm=2"}, id="no guid, links change"),
        pytest.param({"guid": "", "link": ""}, {"guid": "", "link": ""}, id="words alone"),
        pytest.param(*[{"link": "https://news.example/", "title": "Update"}] * 2, id="guids alone"),
    ],
)
def test_each_item_is_passed_on_once_whatever_its_feed_does(before, after, site, asker):
    def page(names, changes):
        made = ({key: text.format(name) for key, text in changes.items()} for name in names)
        return rss([item(name, description=f"story {name}", **each) for name, each in zip(names, made, strict=True)])

    posts = []
    for names, changes in [("ab", before), ("bca", after), ("dc", after), ("ade", after)]:
        with asker.started(FEEDS):  # and across restarts
            answers = asker.ask(feed := site.serve("/feed", page(names, changes)))
        posts += answers.posts
        assert all(post.time <= answers.requests[feed].time for post in answers.posts)
    assert [post.text[-1] for post in posts] == list("abcde")
    assert len({post.id for post in posts}) == 5


def test_a_feed_of_one_item_with_one_guid_is_still_read(site, asker):
    with asker.started(FEEDS):
        pages = [rss([item(name, guid="latest")]) for name in "aab"]
        assert [asker.ask(site.serve("/feed", page)).texts for page in pages] == [["a"], [], ["b"]]


def test_requests_are_conditional_but_once_a_day(site, asker):
    def page(request):
        if request.headers["If-None-Match"] == 'W/"1"':  # though it has changed
            request.reply(304, b"")
        else:
            request.reply(200, rss(items), {"ETag": 'W/"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"})

    items, feed = [item("a")], site.serve("/feed", page)
    with asker.started(FEEDS | {"contact": "ann@example.org"}):
        asker.ask(feed)
        items.append(item("b"))
        for _ in range(2):
            answers = asker.ask(feed)
            assert (answers.posts, answers.requests[feed].seconds) == ([], pytest.approx(HOUR, abs=60))
        asker.clock.next_hour(24)
        assert asker.ask(feed).texts == ["b"]
    assert [bool(headers["If-Modified-Since"]) for _, headers, _ in site.requests] == [False, True, True, False]
    assert "ann@example.org" in site.requests[0][1]["User-Agent"]


@pytest.mark.parametrize(
    ("ttl", "headers", "hours"),
    [
        (150, {}, 2),
        (0, {"Cache-Control": "public, s-maxage=99999, max-age=9000"}, 2),
        (5, {"Expires": 3.5 * HOUR}, 3),
        (10**9, {}, 24),
        ("soon", {"Cache-Control": "no-cache", "Expires": "-1"}, 1),
    ],
)
def test_a_feed_is_left_alone_for_as_long_as_it_asks(ttl, headers, hours, site, asker):
    body = rss([]).replace(b"</title>", f"</title><ttl>{ttl}</ttl>".encode())
    dated = {
        name: value if isinstance(value, str) else formatdate(time.time() + value) for name, value in headers.items()
    }
    feed = site.serve("/feed", (200, body, dated))
    with asker.started(FEEDS):
        asker.ask(feed)
    with asker.started(FEEDS):  # and across a restart
        for _ in range(hours - 1):
            assert asker.ask(feed).failures == {feed: "not asked, as it asks to be read less often"}
        assert len(site.requests) == 1
        asker.clock.next_hour()
        assert not asker.ask(feed).failures


def test_a_move_is_remembered_while_its_site_may_not_be_asked(site, asker):
    site.serve("/new", rss([item("a")]))
    moved = site.serve("/old", (301, b"", {"Location": "/new"}))
    with asker.started(FEEDS):
        asker.ask(moved)
        asker.ask(site.serve("/busy", (429, b"", {"Retry-After": str(3 * HOUR)})))
        assert asker.ask(moved).failures[moved].startswith("not asked")
        asker.clock.next_hour(3)
        site.requests.clear()
        assert asker.ask(moved).failures == {}
    assert [route for route, *_ in site.requests] == ["/new"]


def test_sites_moves_and_failures(site, asker):
    site.serve("/blog/rss", (200, rss([item("a")]), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}))
    site.serve("/new", rss([item("b")]))
    home = site.serve("/blog/", b'<html><link rel="alternate" type="application/rss+xml" href="rss"><p>Hello')
    moved = site.serve("/old", (301, b"", {"Location": "/new"}))
    failing = {
        site.serve("/gone", (410, b"")): "it answered HTTP 410",
        site.url + "/missing": "it answered HTTP 404",
        site.serve("/page", b"<html><p>No feed here"): "it is not a feed, and names none",
        site.serve("/laughs", b'<!DOCTYPE rss [<!ENTITY a "ha">]><rss version="2.0"/>'): "it declares XML entities",
    }
    with asker.started(FEEDS):
        answers = asker.ask(home, moved, *failing)
        assert {(post.author, post.text) for post in answers.posts} == {(home, "a"), (moved, "b")}
        assert answers.failures == failing
        site.requests.clear()
        assert asker.ask(home, moved, *failing).failures.keys() == failing.keys()
        assert {route for route, *_ in site.requests} == {"/blog/rss", "/new", "/missing", "/page", "/laughs"}
    with asker.started(FEEDS):
        site.requests.clear()
        assert "another source of the study" in asker.ask(site.url + "/new").failures[site.url + "/new"]
        answers = asker.ask(home, moved)
        assert (answers.posts, answers.failures) == ([], {})
    assert {route for route, *_ in site.requests} == {"/blog/rss", "/new"}
    assert [route for route, headers, _ in site.requests if headers["If-Modified-Since"]] == ["/blog/rss"]
    assert not any(word in stored_bytes(asker.folder) for word in (b"127.0", b"news", b"River"))


def test_a_kill_before_the_seal_repeats_only_what_never_reached_the_log(site, asker):
    items = [item("a", age=9)]
    with asker.started(FEEDS):
        asker.ask(feed := site.serve("/feed", rss(items)))
        site.serve("/feed", rss([*items, item("b", age=2), item("c", age=1)]))
        written, _ = asker.ask(feed, seal=False).posts
        asker.source.sealing(asker.clock.next_hour())  # the cursors were stored, but the seal never went
    with asker.started(FEEDS) as source:
        source.resume([written])
        asker.ask()
    with asker.started(FEEDS):
        assert asker.ask(feed).texts == ["c"]


def test_cursor_files_are_joined_and_lose_nothing(site, asker, monkeypatch):
    monkeypatch.setattr(polled, "_FILES_KEPT", 3)
    feeds = [site.serve(f"/{number}", rss([item(number)])) for number in range(8)]
    for some in (feeds[:4], feeds[4:]):
        with asker.started(FEEDS):
            assert all(asker.ask(feed).posts for feed in some)
    assert len(list((asker.folder / "run" / "connector" / "cursors").iterdir())) <= 4
    with asker.started(FEEDS):
        monkeypatch.setattr(polled, "_FILES_KEPT", 100)
        assert not any(asker.ask(*feeds).posts for _ in range(12))
    assert len(list((asker.folder / "run" / "connector" / "cursors").iterdir())) <= 5


def test_a_window_has_k_requests_at_most_spread_over_it(site, asker, monkeypatch):
    monkeypatch.setattr(polled, "_SPREAD", 0.9 / HOUR)
    feeds = [site.serve(f"/{number}", rss([])) for number in range(6)]
    with asker.started(FEEDS, k=4) as source:
        began = time.monotonic()
        asker.ask(*feeds[:3], seal=False)
        assert [moment - began > 0.25 * place for place, (*_, moment) in enumerate(site.requests)] == [True] * 3
        source.follow(frozenset(feeds))
        wait_for(lambda: source.poll(0.05) and len(site.requests) == 4, "the fourth", 30)
        asker.clock.next_hour()
        asker.ask(feeds[5])
    assert sorted(route for route, *_ in site.requests) == ["/0", "/1", "/2", "/3", "/5"]


def test_check_tries_some_seeds_and_stores_nothing(site, asker):
    good = site.serve("/feed", rss([]))
    with closing(Site("127.0.0.2")) as other, asker.started(FEEDS | {"gap": 1800}) as source:
        missing, crowded = source.check_accounts([good, f"{other.url}/a?key=1", good + "2", good + "3"])
        assert missing == f"{other.url}/a: it answered HTTP 404."
        assert "127.0.0.1 has 3 of them" in crowded
    with asker.started({"type": "feeds"}) as source, pytest.raises(EarshotError, match="not public"):
        source.check_accounts([good])
    assert not stored_bytes(asker.folder)


@pytest.mark.parametrize(
    ("typed", "account"),
    [
        ("HTTP://Example.org/Feed.xml#top", "http://example.org/Feed.xml"),
        ("feed://example.org/rss", "https://example.org/rss"),
        ("https://old.reddit.com/r/Hydrology/", "https://www.reddit.com/r/hydrology/.rss"),
        ("youtube.com/channel/UCa-b/videos", "https://www.youtube.com/feeds/videos.xml?channel_id=UCa-b"),
        ("https://www.youtube.com/playlist?list=PL1", "https://www.youtube.com/feeds/videos.xml?playlist_id=PL1"),
        ("https://www.youtube.com/@weir", "https://www.youtube.com/@weir"),
    ],
)
def test_an_address_as_it_is_typed(typed, account):
    assert feed_address(typed) == account == feed_address(account)


OPML = """<?xml version="1.0" encoding="UTF-8"?><opml version="2.0"><body><outline text="Rivières">
<outline type="rss" text="A" xmlUrl="https://a.example/rss?x=1&y=2" htmlUrl="https://a.example/"/></outline>
<outline text="B" xmlUrl="https://b.example"/></body></opml>"""


@pytest.mark.parametrize(
    "saved",
    [
        OPML.encode(),
        OPML.replace("UTF-8", "UTF-16").encode("utf-16"),
        b'\xef\xbb\xbf# mine\r\n"https://a.example/rss?x=1&y=2"  # A\r\n\r\nb.example\r\nhttps://B.example/\r\n',
        b"Name;Site;Feed URL\nA, the paper;https://a.example;https://a.example/rss?x=1&y=2\nB;;b.example\n",
    ],
)
def test_a_list_of_feeds_as_it_is_saved(saved, tmp_path):
    (tmp_path / "feeds").write_bytes(saved)
    assert FeedSettings().read_seeds(str(tmp_path / "feeds")) == ["https://a.example/rss?x=1&y=2", "https://b.example/"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("a.example\nThe Times\n", "line 2: 'The Times' is not a web address"),
        ("https://ann:secret@a.example/", "line 1: an address holds a login"),
        ("file:///feed.xml", "not a web address"),
        (OPML.replace("<opml", '<!DOCTYPE opml [<!ENTITY a "b">]><opml'), "declares XML entities"),
        ("# nothing yet", "lists no feeds"),
    ],
)
def test_a_list_that_cannot_be_used(saved, message, tmp_path):
    (tmp_path / "feeds").write_text(saved)
    with pytest.raises(EarshotError, match=message):
        FeedSettings().read_seeds(str(tmp_path / "feeds"))
