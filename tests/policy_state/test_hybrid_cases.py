"""`hybrid` beside the simple methods, on the kinds of stream where a policy that learns is most likely to lose."""

import numpy as np
import pytest

from tests.transforms.test_conditions import HOUR, OFF, ON, opened, played, post

TEN_MINUTES = 600


def bursty(seed, hours, accounts=300):
    """Accounts of unequal activity, which break into bursts. The first hour is before midnight, and serves as pilot."""
    rng, posts = np.random.default_rng(seed), []
    rates, shares, bursts = rng.lognormal(-2, 1.2, accounts), rng.beta(0.6, 3.4, accounts), np.zeros(accounts)
    for start in range(-HOUR, hours * HOUR, TEN_MINUTES):
        bursts = 0.7 * bursts + 15 * (rng.random(accounts) < 0.02)
        for author in np.repeat(np.arange(accounts), rng.poisson(rates * (1 + bursts))):
            text = ON if rng.random() < shares[author] else OFF
            posts.append(post(start + rng.uniform(0, TEN_MINUTES), f"u{author}", text))
    midnight = post(0, "").time
    pilot = [each for each in posts if each.time < midnight and each.text == ON]
    return pilot, [each for each in posts if each.time >= midnight]


def caught(windows):
    return sum(window.seen.on_topic[:, :3].sum() for window in windows)


@pytest.mark.parametrize("hours", [3, 8])
def test_a_study_that_ends_long_before_midnight_has_not_saved_its_budget_in_vain(hours):
    ours = theirs = 0
    for seed in range(3):
        pilot, posts = bursty(seed, hours)
        study = {"seeds": (), "pilot": pilot, "hears": "own", "window_seconds": TEN_MINUTES}
        frozen = played(opened(policy="latest-search", k=10, **study), posts, 6 * hours)
        budget = sum(len(window.visible) for window in frozen)
        ours += caught(played(opened(k=100, daily_posts=budget, **study), posts, 6 * hours))
        theirs += caught(frozen)
    assert ours > 0.9 * theirs
