"""`status`, `report` and `why` tell the truth about runs whose contents are known."""

import itertools
import json
import math
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import rel_entr

from pipeline.results import report
from pipeline.results.charts import TimeAxis, following_of
from pipeline.results.coverage import RandomSlots
from pipeline.results.ranking import ranking_of
from pipeline.results.snapshot import Snapshot
from pipeline.results.status import closing_lines, status_of
from pipeline.results.why import reward_interval
from pipeline.store import run
from policy_state.errors import EarshotError
from tests.pipeline.runs import FIRST, HOSTILE, LENGTH, Live, Page, at, command, gap, post, watch
from tests.support import ROOT, earshot, real_data


def following_in(live, timeline):
    snapshot = Snapshot.of(live.run)
    return following_of(snapshot, timeline, ranking_of(snapshot))


def state_of(live, **later):
    return status_of(Snapshot.of(live.run), now=datetime.now(UTC) + timedelta(**later))


def test_status_tells_quiet_from_broken_from_stale(tmp_path):
    live = Live(tmp_path, ["a", "b"])
    assert [state_of(live).state, state_of(live, hours=1).state] == ["starting", "stale"]

    live.window([post("1", "a")], [watch("a", 0.1), watch("b", None)])
    shown = json.loads(command("status", live.study, "--json"))
    assert (shown["state"], shown["requested"], shown["applied"], shown["recent"]["posts"]) == ("capturing", 2, 1, 1)

    live.window([], [watch("a")]).window([], [watch("a")])
    assert (
        "quiet. Connected and sealing windows on time, but the accounts followed have been silent for 2 windows"
        in command("status", live.path)
    )

    live.window([], [watch("a", seconds=600)], gaps=[gap(3, 600)]).window(
        [], [watch("a", None, seconds=0)], gaps=[gap(4)]
    )
    said = command("status", live.path, expect=1)
    assert "broken. Posts have been going unheard since 2027-01-15 08:55 UTC: the platform refused" in said
    assert "1, with 20 min lost" in said

    live.window([post("2", "a")], [watch("a", 0.1)], gaps=[gap(5, 0, 60)])
    assert [state_of(live, minutes=minutes).state for minutes in (19, 21)] == ["capturing", "stale"]
    assert state_of(live, minutes=21).lag_seconds == pytest.approx(360, abs=30)

    live.window(final=True)
    assert state_of(live, days=9).state == "stopped"
    (live.path / "state/archiver.running").write_text(str(time.time_ns()))
    assert [state_of(live).state, state_of(live, hours=1).state] == ["starting", "stale"]


def test_a_stale_capture_exits_with_1(tmp_path):
    live = Live(tmp_path, ["a"]).window([], [watch("a")])
    summary = live.run.summary()
    summary.progress.sealed_at -= timedelta(hours=3)
    live.run.write_summary(summary)
    assert "stale. The last sign of life was 3 h ago" in earshot("status", live.path, expect=1).stdout
    command("status", live.path, "--grace", 86400)


def test_following_nobody_is_not_quiet(tmp_path):
    assert "as none is known" in command("status", Live(tmp_path).window().window().path, expect=1)


def test_strangers_text_is_inert_in_the_page_and_the_terminal(tmp_path):
    posts = [post(str(index), text, text) for index, text in enumerate(HOSTILE)]
    exposure = [watch(text, 0.1, on_topic=1) for text in HOSTILE]
    live = Live(tmp_path, HOSTILE, k=4).window(posts, exposure, gaps=[gap(0, 0, 5, " ".join(HOSTILE))])
    shown = Page(live.path)
    assert not shown.tags & {"script", "node", "data", "img", "a"}
    assert "src" not in shown.attributes
    assert shown.text.count(HOSTILE[0]) == 4  # in the picture, as a top account, as its post, and as a cause
    printed = command("status", live.path) + command("why", live.path, HOSTILE[2])
    for text in (shown.text, printed):
        assert r"\x1b[2J" in text
        assert not {"\x1b", "\x07", "\u202e"} & set(text)


def test_an_empty_run_says_why(tmp_path):
    live = Live(tmp_path, ["a"])
    assert "No window has been stored yet" in Page(live.path).text
    live.window([], [watch("a", None, seconds=0)], gaps=[gap(0)])
    assert "The gaps below say why" in Page(live.path).text
    live.window([], [watch("a")])
    assert "none of them posted" in Page(live.path).text


@pytest.mark.parametrize("rows_at_once", [1, 1000])
def test_the_figures_match_a_run_worked_by_hand(rows_at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_NARROW_ROWS_AT_ONCE", rows_at_once)
    live = Live(tmp_path, list("abcd"), random_share=0.5)
    drawn = {"reason": "random", "chance": 0.25}
    live.window([post("1", "a", "an early post")], [watch("a", 0.5, messages=5, on_topic=4), watch("b", **drawn)])
    live.window([], [watch("a", 0.25), watch("c", 0.25, on_topic=2, **drawn), watch("d", None)])
    live.window([], [watch("a", None, seconds=0)], gaps=[gap(2)]).window([], [watch("b")]).window(
        [], [watch("b"), watch("a")]
    )

    following = following_in(live, TimeAxis(FIRST, FIRST + 5, LENGTH))
    np.testing.assert_array_equal(following.turnover, [np.nan, 0.5, np.nan, np.nan, 0.5])
    assert {band.account: band.shares.tolist() for band in following.bands} == {
        "a": [1, 1, 0, 0, 1],
        "b": [1, 0, 0, 1, 1],
        "c": [0, 1, 0, 0, 0],
    }
    text = Page(live.path).text
    assert "top 1 66.7% 42.9%" in text
    assert "a 0.14 to 30 an hour 4 of 5 posts in 45 min an early post" in text
    assert "15 min lost in 1 gap" in text


def test_a_gap_in_some_accounts_costs_only_their_share(tmp_path):
    live, whole = Live(tmp_path, list("abcd"), k=4), [watch(account) for account in "abc"]
    live.window([], [*whole, watch("d", None, seconds=0)], gaps=[gap(0, cause="one connection of two is down")])
    live.window([], [*whole, watch("d")], gaps=[gap(1, cause="reposts come without their text")])
    assert (state_of(live).gaps, state_of(live).seconds_lost) == (2, LENGTH / 4)
    live.window([], [watch("a", None)], gaps=[gap(2, cause="incomplete: 1 of the window's 2 records")])
    assert state_of(live).seconds_lost == LENGTH / 4 + LENGTH


@pytest.mark.parametrize(("known", "said"), [("", "3 accounts,"), ("ab", "3 accounts,"), ("abcd", "3 of 4 known")])
def test_the_closing_line_never_follows_more_than_are_known(known, said, tmp_path):
    assert f"Following up to {said}" in closing_lines(Live(tmp_path, list(known)).window(final=True).run)[1]


def test_gaps_are_counted_one_way_everywhere(tmp_path):
    live = Live(tmp_path, ["a"])
    for window in range(5):
        live.window([], [watch("a", None, seconds=0)], gaps=[gap(window)])
    live.window([], [watch("a")], final=True)
    command("export", live.path, "--out", tmp_path / "out")
    for said in (closing_lines(live.run)[0], (tmp_path / "out/README.md").read_text(), Page(live.path).text):
        assert "1 gap, with 1 h 15 min lost" in said
    shown = json.loads(command("status", live.path, "--json"))
    assert (shown["gaps"], shown["counts"]["gaps"], shown["seconds_lost"]) == (1, 1, 5 * LENGTH)


def test_a_spent_budget_is_a_pause_and_no_fault(tmp_path):
    live, spent = Live(tmp_path, ["a"]), "the daily budget of 1 post is spent"
    live.window([post("1", "a")], [watch("a", 0.1, seconds=600)], gaps=[gap(0, 600, cause=spent)])
    live.window([], [watch("a", None, seconds=0)], gaps=[gap(1, cause=spent)])
    found = state_of(live)
    assert (found.state, found.healthy, found.gaps, found.seconds_lost) == ("paused", True, 0, 0)
    assert "spent on 1 day, which left 20 min unwatched" in Page(live.path).text


@pytest.mark.parametrize(
    ("hits", "said", "unsaid"), [(0, "up to", "about"), (4, "up to", "about"), (5, "about 15 on-topic", "up to 1")]
)
def test_few_hits_give_a_bound_and_no_point_figure(hits, said, unsaid, tmp_path):
    drawn = [watch(f"r{slot}", reason="random", chance=0.25, on_topic=int(slot < hits)) for slot in range(20)]
    live = Live(tmp_path, k=21, random_share=0.9).window([], [watch("a", 0.5, on_topic=40), *drawn])
    text = Page(live.path).text
    assert f"known accounts wrote {said}" in text
    assert f"wrote {unsaid}" not in text
    assert ("about 75% recall" in text, "at least" in text) == (hits == 5, hits < 5)


def test_a_removed_match_is_not_credited_to_following(tmp_path):
    live = Live(tmp_path, ["a"], discover="topic", keep_matches=True)
    posts = [post("1", "a"), post("2", "passerby", why="matched"), post("3", "stranger", why="matched")]
    live.window(posts, [watch("a")], truth=[{"day": at(0), "kind": "post", "caught": 1, "on_topic": 3}])
    live.window(final=True)
    before = Page(live.path).text
    command("forget", live.path, "passerby")
    for text in (before, Page(live.path).text):
        assert "3 on-topic posts captured, 1 of them by following" in text
        assert " 1 posts delivered" in text


def test_caught_is_set_against_true(tmp_path):
    def row(day, caught, on_topic, language="en", kind="post", keyword=None):
        when = datetime(2027, 1, day, tzinfo=UTC)
        return {
            "day": when,
            "kind": kind,
            "language": language,
            "keyword": keyword,
            "caught": caught,
            "on_topic": on_topic,
        }

    live = Live(tmp_path, ["a"], discover="topic", random_share=0.5)
    live.window([], [watch("a", reason="random", chance=0.5)], truth=[row(1, 9, 10, "de"), row(2, 1, 40), row(3, 0, 5)])
    live.window(
        [], [watch("a")], truth=[row(3, 2, 25, kind="reply"), row(5, 3, 20), row(1, 9, 10, "de", keyword="flut")]
    )
    text, correlation = Page(live.path).text, np.corrcoef([9, 1, 2, 0, 3], [10, 40, 30, 0, 20])[0, 1]
    for expected in (
        "15% recall",
        "de 9 10 90%",
        "en 6 90 6.7%",
        "reply 2 25 8%",
        "flut 9 10 90%",
        f"{correlation:.2f}",
    ):
        assert expected in text
    assert "known accounts wrote" not in text
    assert "caught 15 of the 100 on-topic posts in the stream, or 15%" in closing_lines(live.run)[2]


def test_the_page_leads_with_its_topic_and_decodes_entities(tmp_path):
    live = Live(tmp_path, ["a"], keywords=["climate", "heat wave", "-climate control"])
    text = Page(live.window([post("1", "a", "Q&amp;A on climate")], [watch("a", 0.1, on_topic=1)]).path).text
    assert "Posts matching “climate” or “heat wave”, without “climate control”" in text[:200]
    assert "Q&A on climate" in text
    assert "reward" not in text.partition("Methods")[0]


def test_keywords_are_suggested_until_they_are_added(tmp_path):
    texts = [(f"climate #cop40 {n}", True) for n in range(12)] + [(f"at #cop40 {n}", False) for n in range(3)]
    texts += [(f"lunch {n}", False) for n in range(60)]
    posts = [post(str(n), f"writer{n}", text, on_topic=on_topic) for n, (text, on_topic) in enumerate(texts)]
    live = Live(tmp_path).window(posts, [watch("a")])
    assert "cop40 12 3" in Page(live.path).text.partition("Suggested keywords")[2]
    live.window([], [watch("a")], amendments=[{"setting": "keywords", "before": "[]", "after": '["#cop40"]'}])
    assert "Suggested keywords" not in Page(live.path).text


def test_the_picture_of_a_long_run_is_binned(tmp_path):
    live = Live(tmp_path).window([], [watch(f"account{number}") for number in range(2000)])
    timeline = TimeAxis(FIRST, FIRST + 17_000, LENGTH)
    bands = following_in(live, timeline).bands
    assert len(bands) <= 30
    assert timeline.bins <= 150
    assert sum(band.size * (band.shares * timeline.sizes).sum() for band in bands) == pytest.approx(2000)


def test_the_archiver_refreshes_the_report_now_and_then(tmp_path, monkeypatch):
    live, page = Live(tmp_path), tmp_path / "run/report.html"
    report.Refresher(live.run).refresh()
    assert not page.exists()
    monkeypatch.setattr(report, "_REFRESH_SECONDS", 0)
    report.Refresher(live.run).refresh()
    assert page.exists()


def test_a_deleted_post_leaves_the_report_however_slow_that_is_to_write(tmp_path, monkeypatch):
    live = Live(tmp_path, ["a"]).window([post("1", "a", "regretted")], [watch("a", 0.1, on_topic=1)])
    clock = itertools.count(0, 400)  # every write seems to take this long
    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    refresher = report.Refresher(live.run)
    refresher.refresh()
    assert "regretted" in (live.path / "report.html").read_text()
    live.window([], [watch("a")], deletions=[{"id": "1", "account": "a"}])
    refresher.refresh()
    assert "regretted" not in (live.path / "report.html").read_text()


def test_why_tells_an_accounts_story(tmp_path):
    live = Live(tmp_path, ["alice", "idle"])
    reply = post("1", "bob", kind="reply", target="alice")
    live.window(
        [reply], [watch("alice", 0.1)], accounts=[{"window_start": at(1), "account": "bob", "how": "interaction"}]
    )
    for reward in (0.5, 0.25, None):
        live.window([], [watch("bob", reward, messages=1)])
    live.window([], [watch("bob", 0.0, score=2.0), watch("alice", reason="random", chance=0.5), watch("c", score=3.0)])

    story = json.loads(command("why", live.path, "@Bob", "--json"))
    assert story["found"] == "met when it replied to alice"
    assert (story["windows"], story["windows_missed"], len(story["spells"]), story["mean_reward"]) == (3, 1, 2, 0.25)
    assert story["followed"]
    assert "ranked 2" in story["explanation"]
    assert "random slot, with a chance of 50" in command("why", live.path, "alice")
    assert "preferred others" in command("why", live.path, "idle")
    assert "never been a candidate" in command("why", live.path, "nobody")
    command("steer", live.path, "--exclude", "idle", "--pin", "nobody")
    assert "excluded for good" in command("why", live.path, "idle")
    assert "yet to take effect" in command("why", live.path, "nobody")


def test_the_reward_interval_meets_the_self_normalised_bound():
    for mean, count in [(0.0, 10), (0.02, 5000), (0.5, 100)]:
        low, high = reward_interval(mean, count)
        assert low <= mean < high
        for end in (low, high) if mean else (high,):
            level = count * (rel_entr(mean, end) + rel_entr(1 - mean, 1 - end))
            assert 2 * math.e * math.ceil(level * math.log(1e6)) * math.exp(-level) == pytest.approx(0.05, rel=1e-3)


def test_the_reward_interval_survives_stopping_when_it_looks_worst():
    counts = np.unique(np.geomspace(1, 2000, 30).astype(int))
    means = np.cumsum(np.random.default_rng(0).random((100, 2000)) < 0.1, axis=1)[:, counts - 1] / counts
    intervals = np.array([[reward_interval(*pair) for pair in zip(row, counts, strict=True)] for row in means])
    assert ((intervals[..., 0] > 0.1) | (intervals[..., 1] < 0.1)).any(axis=1).mean() <= 0.05


@pytest.mark.parametrize("windows", [30, 1000])
def test_the_interval_for_missed_activity_covers_sparse_bursts(windows):
    rng, covered, estimates, highs = np.random.default_rng(0), [], [], []
    written = (rng.random((windows, 500)) < 0.005) * np.minimum(rng.zipf(2.5, (windows, 500)), 30)
    for _ in range(400):
        heard = np.take_along_axis(written, (rng.integers(0, 500, (windows, 1)) + np.arange(10)) % 500, axis=1).ravel()
        slots = RandomSlots()
        slots.add(heard, np.full(len(heard), 10 / 500))
        missed, truth = slots.missed(), written.sum() - heard.sum()
        covered.append(missed.low <= truth <= missed.high)
        estimates.append(missed.estimate / truth)
        highs.append(missed.high / truth)
    assert np.mean(covered) >= 0.93
    assert np.mean(estimates) == pytest.approx(1, abs=0.12)
    assert windows < 1000 or np.median(highs) < 2.5


@pytest.mark.soak
def test_the_interval_for_missed_activity_covers_replays_of_a_real_stream():
    options = "--keywords clinton,hillary --window 6h --k 20 --policy thompson --seeds 100".split()  # noqa: SIM905
    benchmark = [sys.executable, ROOT / "benchmarks/coverage.py", real_data("streams/trolls.parquet"), *options]
    early, whole = subprocess.run(benchmark, capture_output=True, text=True, check=True).stdout.splitlines()[-2:]
    assert all(float(row.split()[3].rstrip("%")) >= 92 for row in (early, whole))
    assert float(whole.split()[2]) == pytest.approx(1, abs=0.15)


def test_what_is_not_a_run_is_refused(tmp_path):
    with pytest.raises(EarshotError, match="not a run directory"):
        command("status", tmp_path)
    command("init", tmp_path / "new.toml", "--source", "recording")
    with pytest.raises(EarshotError, match="has not begun"):
        command("report", tmp_path / "new.toml")
