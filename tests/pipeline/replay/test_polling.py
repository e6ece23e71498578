"""Replays of polled sources, and the schedules that choose whom to ask."""

import numpy as np
import pandas as pd
import pytest

import earshot
from policy_state import EarshotError, Listener, Rules
from policy_state.feedback import Answers, Observation
from transforms.windows.state import Step

START = pd.Timestamp("2030-01-01", tz="UTC")
HOUR = 3600


def recording(rates, hours, seed=0):
    """Each source posts at its rate an hour. Those named `hot...` are on topic."""
    rng = np.random.default_rng(seed)
    rows = [
        (name, "a flood" if name.startswith("hot") else "lunch", START + pd.Timedelta(seconds=int(second)))
        for name, rate in rates.items()
        for second in rng.choice(hours * HOUR, rng.poisson(rate * hours), replace=False)
    ]
    return pd.DataFrame(rows, columns=["author", "text", "time"]).assign(id=lambda posts: "p" + posts.index.astype(str))


def polled(posts, **settings):
    given = {"keywords": ["flood"], "window": "1h", "reward": "count", "discover": "interactions"}
    return given | {"seeds": sorted(set(posts["author"]))} | settings


@pytest.mark.parametrize("batch_size", [100_000, 150])
def test_each_request_brings_the_newest_page_that_is_not_yet_stored(batch_size, tmp_path):
    posts = recording({"hot": 4, "busy": 9, "slow": 0.2, "other": 1, "more": 2}, 48)
    run = earshot.replay(posts, out=tmp_path / "run", **polled(posts, k=2, page=5, batch_size=batch_size))
    caught, gaps, seconds, last = {}, [], [], {}
    requests = run.exposure.sort_values("window_start")
    for start, account in zip(requests["window_start"], requests["account"], strict=True):
        now, since = start + pd.Timedelta(hours=1), last.get(account, START)
        page = posts.query("author == @account and @since <= time < @now").sort_values("time").tail(5)
        caught |= dict.fromkeys(page["id"], now)
        gaps += [(account, since, page["time"].iloc[0])] if len(page) == 5 else []
        seconds.append((now - (page["time"].iloc[0] if len(page) == 5 else since)).total_seconds())
        last[account] = now

    stored = run.posts
    assert dict(zip(stored["id"], stored["caught"], strict=True)) == caught
    assert len(stored) == len(caught) < len(posts)
    assert (stored["caught"] - stored["window_start"] == pd.Timedelta(hours=1)).all()
    assert sorted(run.gaps[["account", "start", "end"]].itertuples(index=False, name=None)) == sorted(gaps)
    assert run.summary["counts"]["gaps"] == len(gaps) > 0
    assert requests["seconds"].tolist() == seconds
    assert run.summary["recall"] == pytest.approx(stored["on_topic"].sum() / (posts["author"] == "hot").sum())
    assert run.summary["settings"]["policy"] == "schedule"


def test_compare_sets_the_schedule_beside_feed_readers_and_counts_what_is_in_time():
    posts = recording({f"hot{n}": 0.5 for n in range(3)} | {f"cold{n}": 0.5 for n in range(37)}, 150)
    table = earshot.compare(posts, **polled(posts, k=2, page=20, deadline="3h", repeats=2, other_k=[]))
    assert set(table.index) == {"hybrid", "round-robin", "by-rate", "random"}
    assert table.loc["hybrid", "on_topic"] > 3 * table.loc[["round-robin", "by-rate"], "on_topic"].max()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"deadline": "6h"}, "add --page"), ({"page": 5, "daily_posts": 9}, "daily_posts needs a stream")],
)
def test_settings_of_streams_and_of_polling_do_not_mix(settings, cause, tmp_path):
    with pytest.raises(EarshotError, match=cause):
        earshot.replay(recording({"hot": 1}, 5), out=tmp_path / "run", keywords=["flood"], **settings)


def ask(listener, window, failing=()):
    """One window in which source s0 always has an on-topic item, and no other has any."""
    asked = listener.choose(window).accounts
    until = np.full(len(asked), (window + 1.0) * HOUR)
    since = np.array([np.nan if account in failing else window * HOUR for account in asked])
    item_of = np.array([index for index, account in enumerate(asked) if account == "s0" not in failing], int)
    answers = Answers(np.arange(len(asked)), since, until, item_of, until[item_of] - 1, np.ones(len(item_of), bool))
    step = Step(Observation(window=window, asked=asked, answers=answers), np.empty(0, np.uint64), 0)
    listener.observe(Step.from_bytes(step.to_bytes()).seen)
    return asked


def listening(sources, **rules):
    listener = Listener(Rules(policy="schedule", window_seconds=HOUR, page=20, **rules))
    listener.add([f"s{number}" for number in range(sources)])
    return listener


@pytest.mark.parametrize(("sources", "deadline", "longest"), [(280, 2, 144), (330, 2, 168), (12, 6, 6)])
def test_no_source_waits_longer_than_a_week_or_than_a_deadline_that_a_sweep_fits(sources, deadline, longest):
    listener, last = listening(sources, k=2, deadline_seconds=deadline * HOUR), {}
    for window in range(500_000, 500_400):
        last |= dict.fromkeys(ask(listener, window), window)
        assert window - min(last.values()) < longest
    assert len(last) == sources


def test_a_failed_request_leaves_the_rate_as_it_was_and_the_source_is_rested():
    listener = listening(30, k=2, deadline_seconds=HOUR)
    for window in range(500_000, 500_040):
        ask(listener, window)
    before = listener.policy.hits[0].copy(), listener.policy.covered[0].copy()
    tried = ["s0" in ask(listener, window, failing=["s0"]) for window in range(500_040, 500_080)]
    assert np.array_equal(before, (listener.policy.hits[0], listener.policy.covered[0]))
    assert 3 <= sum(tried) <= 6
