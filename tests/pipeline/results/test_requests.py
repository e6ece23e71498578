"""What the commands say of a run whose sources are polled."""

import json

import pytest

from tests.pipeline.runs import LENGTH, Live, Page, at, command, files_holding, post, watch
from tests.pipeline.studies import write_study

NEWS, DEAD, FLAKY = "https://news.example/RSS", "https://dead.example/", "https://flaky.example/"


@pytest.fixture
def live(tmp_path, monkeypatch):
    def of_feeds(folder, broker, source, **settings):
        return write_study(folder, broker, {"type": "feeds"}, **settings)

    def failed(account, cause):
        return watch(account, None, seconds=0, failure=cause)

    def caught(window, delay):
        return post(f"{NEWS}#{window}{delay}", NEWS, time=at(window, -delay), caught=at(window))

    monkeypatch.setattr("tests.pipeline.runs.write_study", of_feeds)
    live = Live(tmp_path, [NEWS, DEAD, FLAKY], deadline="10m", discover="interactions")
    live.window([caught(0, 86400)], [watch(NEWS), watch(DEAD, seconds=0), failed(FLAKY, "it answered HTTP 500")])
    scrolled = {"start": at(0), "end": at(0, 600), "cause": "scrolled off", "lost": True, "account": NEWS}
    return live.window(
        [caught(1, 60), caught(1, 120), caught(1, LENGTH)],
        [watch(NEWS, 0.3, messages=3, on_topic=3), failed(DEAD, "it answered HTTP 410"), watch(FLAKY)],
        gaps=[scrolled],
    )


def test_requests_delay_what_scrolled_off_and_who_is_failing(live):
    polling = json.loads(command("status", live.path, "--json"))["polling"]
    assert polling | {"long_delay": None} == {
        "requests": 6,
        "failed": 2,
        "too_soon": 0,
        "median_delay": 120,
        "long_delay": None,
        "in_time": pytest.approx(2 / 3),
        "overflows": 1,
        "seconds_scrolled_off": 600,
        "failing": [{"account": DEAD, "cause": "it answered HTTP 410", "last_answer": f"{at(0):%Y-%m-%dT%H:%M:%SZ}"}],
    }
    page = Page(live.path)
    for text in (command("status", live.path), page.text):
        assert all(part in text for part in ("6, of which 2 failed", "half within 2", "1 source: it answered HTTP 410"))
    assert {NEWS, DEAD} <= page.links
    assert f"{DEAD}  it answered HTTP 410" in command("sources", live.path)
    assert "it answered HTTP 410" in command("why", live.path, "dead.example")
    assert "scrolled off, at 1 request" in command("why", live.path, NEWS)


def test_a_window_of_failures_alone_is_no_outage_until_nothing_answers(live):
    for _ in range(11):
        live.window([], [watch(DEAD, None, seconds=0, failure="its name cannot be looked up")])
    assert ": quiet." in command("status", live.path)
    live.window([], [watch(DEAD, None, seconds=0, failure="its name cannot be looked up")])
    assert "broken. No request has been answered" in command("status", live.path, expect=1)


def test_a_feed_that_asks_to_be_left_alone_is_not_failing(live):
    resting = watch(NEWS, None, seconds=0, failure="not asked, as it asks to be read less often")
    for _ in range(12):
        live.window([], [resting])
    said = command("status", live.path)
    assert ": quiet." in said
    assert "18, of which 2 failed, and 12 came before a feed was ready to be read again" in said
    assert "The last request to 1 source failed" in command("sources", live.path)


def test_steering_takes_addresses_as_the_seeds_do(live, tmp_path):
    (tmp_path / "more.opml").write_text('<opml><body><outline xmlUrl="https://new.example/Feed"/></body></opml>')
    said = command("steer", live.study, "--seeds", tmp_path / "more.opml", "--pin", "youtube.com/channel/UCaB")
    assert "https://new.example/Feed" in said
    assert "videos.xml?channel_id=UCaB" in said


def test_pseudonyms_hide_addresses_and_forget_reaches_failures_and_gaps(live, tmp_path, monkeypatch):
    monkeypatch.setenv("EARSHOT_PSEUDONYM_KEY", "a key that is long enough to be one")
    command("export", live.path, "--pseudonyms", "--out", tmp_path / "tables")
    assert not files_holding(tmp_path / "tables", ".example")
    command("forget", live.study, NEWS, DEAD)
    assert not files_holding(live.path, "news.example") + files_holding(live.path, "dead.example")
    assert files_holding(live.path, FLAKY)
