"""`hybrid` beside the simple methods, on the kinds of stream where a policy that learns is most likely to lose."""

import numpy as np
import pytest

from tests.transforms.loops import HOUR, OFF, ON, START, opened, played, post
from transforms.posts import MICROSECONDS

TEN_MINUTES, MIDNIGHT = 600, START * MICROSECONDS


def bursty(seed, hours, accounts=300):
    """Accounts of unequal activity, which break into bursts. The first hour is before midnight, and serves as pilot."""
    rng, posts = np.random.default_rng(seed), []
    rates, shares, bursts = rng.lognormal(-2, 1.2, accounts), rng.beta(0.6, 3.4, accounts), np.zeros(accounts)
    for start in range(-HOUR, hours * HOUR, TEN_MINUTES):
        bursts = 0.7 * bursts + 15 * (rng.random(accounts) < 0.02)
        for author in np.repeat(np.arange(accounts), rng.poisson(rates * (1 + bursts))):
            text = ON if rng.random() < shares[author] else OFF
            posts.append(post(start + rng.uniform(0, TEN_MINUTES), f"u{author}", text))
    pilot = [each for each in posts if each.time < MIDNIGHT and each.text == ON]
    return pilot, [each for each in posts if each.time >= MIDNIGHT]


def on_topic(windows):
    return sum(window.seen.on_topic[:, :3].sum() for window in windows)


@pytest.mark.parametrize("hours", [3, 8])
def test_a_study_that_ends_long_before_midnight_has_not_saved_its_budget_in_vain(hours):
    ours = theirs = 0
    for seed in range(3):
        pilot, posts = bursty(seed, hours)
        study = {"seeds": (), "pilot": pilot, "hears": "own", "window_seconds": TEN_MINUTES}
        frozen = played(opened(policy="latest-search", k=10, **study), posts, 6 * hours)
        budget = sum(len(window.visible) for window in frozen)
        ours += on_topic(played(opened(k=100, daily_posts=budget, **study), posts, 6 * hours))
        theirs += on_topic(frozen)
    assert ours > 0.9 * theirs


def test_a_budget_is_spent_faster_while_news_breaks():
    """Everyone writes as much as ever, but from six to ten on the fourth day four times as much is on topic."""
    rng, posts, news = np.random.default_rng(0), [], range(78, 82)
    for hour in range(news.stop):
        for author in np.repeat(np.arange(40), rng.poisson(3, 40)):
            text = ON if rng.random() < (0.05 + author / 200) * (4 if hour in news else 1) else OFF
            posts.append(post((hour + rng.random()) * HOUR, f"u{author}", text))
    everyone = [f"u{author}" for author in range(40)]
    windows = played(opened(everyone, k=40, hears="own", daily_posts=720), posts, news.stop)
    spent = np.array([len(window.visible) for window in windows])
    assert spent[news].sum() > 2 * spent[np.array(news) - 24].sum()


def eruption(seed, accounts=600, crowd=60):
    """A day of chatter. From noon, a few strangers post on the topic, and their crowd reposts each post for a while."""
    rng, posts = np.random.default_rng(seed), []
    chatter = rng.uniform(0, 24 * HOUR, 3000), *rng.integers(accounts, size=(2, 3000))
    for second, author, target in zip(*chatter, strict=True):
        posts.append(post(second, f"u{author}", OFF, "repost", f"u{target}"))
    for second, voice in zip(rng.uniform(12 * HOUR, 22 * HOUR, 60), rng.integers(8, size=60), strict=True):
        posts.append(post(second, f"voice{voice}"))
        for reposter in accounts - 1 - rng.integers(crowd, size=rng.poisson(rng.lognormal(2.3, 1))):
            posts.append(post(second + rng.exponential(1200), f"u{reposter}", ON, "repost", f"voice{voice}"))
    return posts


def test_a_topic_that_erupts_among_strangers_is_traced_to_them_through_reposts():
    caught, written = {"hybrid": 0, "snowball": 0}, 0
    for seed in range(3):
        posts = eruption(seed)
        written += sum(each.text == ON for each in posts)
        for policy in caught:
            windows = played(opened(policy=policy, k=15, window_seconds=900), posts, 96)
            caught[policy] += on_topic(windows)
    assert caught["hybrid"] > max(caught["snowball"], 0.6 * written)
