"""What the hybrid policy does beyond the contract that every policy keeps."""

import numpy as np
import pytest
from scipy.optimize import minimize

from policy_state import Feedback, Setup
from policy_state.feedback import Pilot
from policy_state.hybrid import memory
from policy_state.hybrid.forecaster import newton_step
from policy_state.registry import make_policy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

POST, REPOST, REPLY, REPOSTED, ANSWERED = range(5)
NOBODY = np.empty(0, np.int64)


def hybrid(accounts, **setup):
    policy = make_policy("hybrid", Setup(**{"k": 4} | setup))
    policy.add([str(number) for number in range(accounts)])
    return policy


def teach(policy, window, followed, messages, on_topic=None, sampled=NOBODY, rewards=None, **rest):
    """`messages` and `on_topic` have a row for every account, and all of it is heard."""
    on_topic = messages if on_topic is None else on_topic
    rewards = np.tanh(on_topic @ policy.setup.weights) if rewards is None else rewards
    heard, followed = np.flatnonzero(messages.any(axis=1)), np.array(followed, np.int64)
    feedback = Feedback(
        window=window,
        followed=followed,
        rewards=rewards[followed],
        sampled=sampled,
        sampled_rewards=rewards[sampled],
        heard=heard,
        messages=messages[heard],
        on_topic=on_topic[heard],
        **rest,
    )
    policy.learn(feedback, np.random.default_rng(window))


def counts(accounts, *cells):
    table = np.zeros((accounts, 5), np.int64)
    for row, kind, number in cells:
        table[row, kind] = number
    return table


def scores(policy, window):
    return policy.score(window, np.random.default_rng(0))


def share_of_best_fixed(rates, topic_shares, windows, k=4):
    """Plays accounts that post at `rates(window)`. Expected rewards are compared, to leave luck out."""
    rng, policy = np.random.default_rng(0), hybrid(len(topic_shares), k=k, window_seconds=3600)
    earned, totals = 0.0, np.zeros(len(topic_shares))
    for window in range(windows):
        followed = policy.choose(k, window, rng)[0]
        messages = counts(len(totals), (followed, POST, rng.poisson(rates(window)[followed])))
        teach(policy, window, followed, messages, rng.binomial(messages, topic_shares[:, None]))
        if window >= windows // 2:
            totals += rates(window) * topic_shares
            earned += (rates(window) * topic_shares)[followed].sum()
    return earned / np.sort(totals)[-k:].sum()


@pytest.mark.parametrize("rate", [0.05, 1, 30])
def test_finds_the_on_topic_accounts_at_any_scale(rate):
    topic_shares = np.where(np.arange(40) % 10 == 0, 0.7, 0.02)
    assert share_of_best_fixed(lambda window: np.full(40, rate), topic_shares, 2000 if rate < 1 else 400) > 0.75


def test_beats_any_fixed_set_when_accounts_keep_different_hours():
    shift = np.arange(12) % 3
    assert share_of_best_fixed(lambda window: 1.0 * (window % 24 // 8 == shift), np.full(12, 0.5), 500) > 2


def test_returns_to_an_account_that_woke_up():
    def rates(window):
        return np.array([0.2] * 19 + [5.0 * (window > 300)])

    assert share_of_best_fixed(rates, np.full(20, 0.5), 1200, k=2) > 0.8


def test_an_overheard_account_rises_but_gains_no_exposure():
    policy = hybrid(3)
    teach(policy, 0, [0], counts(3, (0, REPOST, 2), (1, REPOSTED, 2)))
    assert scores(policy, 1)[1] > scores(policy, 1)[2] + 0.5
    assert not policy.tallies[1:, memory.EXPOSURE].any()


def test_a_sampled_window_teaches_as_much_as_a_followed_one():
    following, sampling = hybrid(3), hybrid(3)
    for window in range(5):
        messages = counts(3, (0, POST, 1), (1, POST, window))
        teach(following, window, [0, 1, 2], messages)
        teach(sampling, window, [0], messages, sampled=np.array([1, 2]))
    np.testing.assert_array_equal(scores(following, 5), scores(sampling, 5))


@pytest.mark.parametrize("paid", range(5))
def test_prefers_the_kind_of_message_that_the_weights_pay_for(paid):
    policy = hybrid(5, weights=tuple(0.1 * np.eye(5)[paid]))
    for window in range(40):
        teach(policy, window, range(5), np.eye(5, dtype=np.int64))
    assert scores(policy, 40).argmax() == paid


@pytest.mark.parametrize(
    ("reward", "rewards", "best"),
    [("topic", [0, 0.3, 0.1], 1), ("activity", [1, 0, 0], 0), ("novelty", [0, 0, 0.1], 2)],
)
def test_pursues_the_reward_in_force(reward, rewards, best):
    """Account 0 is always writing, off topic. Of the two who write at times, only the quieter says anything new."""
    policy = hybrid(3, reward=reward)
    for window in range(60):
        both = int(window % 2 == 0)
        on_topic = counts(3, (1, POST, 3 * both), (2, POST, both))
        earned = np.maximum(rewards, both * (reward == "activity")) * [1, both, both]
        teach(policy, window, range(3), on_topic + counts(3, (0, REPLY, 1)), on_topic, rewards=earned)
    assert scores(policy, 60).argmax() == best


def test_rewards_alone_are_enough_to_rank_accounts():
    policy, rng = hybrid(4), np.random.default_rng(0)
    for window in range(50):
        policy.learn(Feedback(window=window, followed=np.arange(4), rewards=np.array([0.2, 0, 0.9, 0.03])), rng)
    assert scores(policy, 50).argsort().tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("window_seconds", [1, 900, 31 * 86400])
@pytest.mark.parametrize("weights", [Setup.weights, (0.0,) * 5, (1e9, 0, 0, 1e-9, 0)])
def test_scores_stay_finite_through_floods_and_droughts(window_seconds, weights):
    policy = hybrid(6, window_seconds=window_seconds, weights=weights)
    for window in range(150):
        flood = 10**7 * (window % 50 < 10)
        teach(policy, window, range(4), counts(6, (0, POST, flood), (1, ANSWERED, flood), (5, REPLY, flood)))
        assert np.isfinite(scores(policy, window + 1)).all()


def test_an_account_takes_under_450_bytes():
    def size(policy):
        return sum(array.nbytes for array in policy.state().values())

    assert size(hybrid(2000)) - size(hybrid(1000)) < 450 * 1000


def test_an_outage_is_not_silence():
    watched, unwatched = hybrid(2), hybrid(2)
    for policy, followed in ((watched, [0, 1]), (unwatched, [])):
        for window in range(20):
            teach(policy, window, [0, 1], counts(2, (0, POST, 1)))
        learned = policy.drift.copy()
        for window in range(20, 80):
            teach(policy, window, followed, counts(2))
    assert unwatched.silence[0] == 0 < watched.silence[0]
    assert scores(unwatched, 80)[0] > scores(watched, 80)[0] + 0.5
    np.testing.assert_array_equal(unwatched.drift, learned)


def test_evidence_separates_the_watched_from_the_overheard_and_damps_bursts():
    feedback = Feedback(
        window=0,
        followed=np.array([3, 7]),
        rewards=np.array([0, 0.2]),
        heard=np.array([5, 7]),
        messages=counts(2, (0, ANSWERED, 1), (1, POST, 5), (1, REPOST, 15)),
        on_topic=counts(2, (0, ANSWERED, 1), (1, POST, 2)),
    )
    seen = memory.EvidenceReader(Setup(k=2)).read(feedback, 8)
    amounts, damped = seen.amounts.T, 1 + 1.7 * np.log(1 + 19 / 1.7)
    assert (seen.rows.tolist(), seen.watched) == ([3, 7, 5], 2)
    assert amounts[memory.WRITTEN] == pytest.approx([0, damped, 0])
    assert amounts[memory.POSTED] == pytest.approx([0, damped / 4, 0])
    assert amounts[memory.WATCHED_ON_TOPIC] == pytest.approx([0, damped / 10, 0])
    assert amounts[memory.ANSWERED_ON_TOPIC].tolist() == [0, 0, 1]
    assert amounts[memory.DELIVERED].tolist() == [0, 20, 0]
    assert amounts[memory.EARNED].tolist() == [0, 2, 0]
    assert seen.earned.tolist() == [0, 2, 1]


def test_online_steps_reach_the_batch_estimate():
    rng = np.random.default_rng(0)
    features = np.column_stack([np.ones(60_000), rng.normal(size=(60_000, 2))])
    observed = rng.poisson(np.exp(features @ [-1, 0.8, -0.4])).astype(float)
    batch = minimize(lambda w: (np.exp(features @ w) - observed * (features @ w)).mean(), np.zeros(3)).x
    prior = np.array([[-1.0, 0, 0]])
    weights, information = prior.copy(), np.zeros((1, 3, 3))
    for part in np.split(np.arange(60_000), 400):
        x, y = features[part], observed[None, part]
        step, information = newton_step(weights - prior, information, x, y, np.exp(weights @ x.T))
        weights += step
    assert weights[0] == pytest.approx(batch, abs=0.05)


def pilot_of(authors, seconds, period=None):
    nobody, posts = np.full(len(authors), -1), np.zeros(len(authors), np.int64)
    return Pilot(np.array(seconds), np.array(authors), nobody, posts, np.ones(len(authors), bool), period)


def test_a_pilot_is_tallied_as_a_scan_of_the_same_windows_would_be():
    authors, windows = np.array([0, 1, 1, 1, 0, 2, 0]), np.array([0, 0, 3, 3, 4, 9, 11])
    primed, scanning = hybrid(3), hybrid(3)
    primed.prime(pilot_of(authors, windows * 900 + 5))
    for window in range(12):
        written = counts(3, (slice(None), POST, np.bincount(authors[windows == window], minlength=3)))
        teach(scanning, window, [], written, scanned=True)
    np.testing.assert_allclose(primed.tallies, scanning.tallies, rtol=1e-4)
    np.testing.assert_allclose(primed.searched, scanning.searched, rtol=1e-4)
    np.testing.assert_array_equal(primed.t - primed.last[:, memory.HEARD], scanning.t - scanning.last[:, memory.HEARD])


@pytest.mark.parametrize("days_later", [0, 400])
def test_a_pilots_keenest_authors_come_first_however_old_it_is(days_later):
    policy, authors = hybrid(3), np.tile([0, 2, 2, 1, 2, 2, 1, 2, 2, 1, 2, 2], 3)
    policy.prime(pilot_of(authors, np.arange(len(authors)) * 86400))  # all at one hour, so no rhythm decides
    start = (36 + days_later) * 96
    assert scores(policy, start).argsort().tolist() == [0, 1, 2]
    teach(policy, start, [], counts(3))
    assert scores(policy, start + 1).argmax() == 2


def searched(writers, *periods, followed=(), scanning=False):
    """After twelve windows, in each of which the writers post once, and searches of some periods of them."""
    policy = hybrid(4, hears="own")
    for window in range(12):
        heard = [row for row in writers if row in followed or scanning]
        teach(policy, window, followed, counts(4, (heard, POST, 1)), scanned=scanning)
        for first, stop, at in periods:
            if at == window + 1:
                seconds = np.repeat(np.arange(first, stop), len(writers)) * 900
                policy.prime(pilot_of(np.tile(writers, stop - first), seconds, range(first * 900, stop * 900)))
    return policy


@pytest.mark.parametrize(
    "periods",
    [[(0, 12, 12)], [(0, 5, 5), (5, 12, 12)], [(0, 5, 8), (5, 12, 12)], [(0, 8, 8), (3, 12, 12), (3, 12, 12)]],
    ids=["once", "twice", "late", "overlapping"],
)
def test_searches_are_tallied_as_a_scan_would_be_and_count_no_post_twice(periods):
    ours, scan = searched([0, 1], *periods, followed=[0, 2]), searched([0, 1], followed=[0, 2], scanning=True)
    for amount in (memory.WRITTEN, memory.WRITTEN_ON_TOPIC):
        np.testing.assert_allclose(ours.tallies[:, amount], scan.tallies[:, amount], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(ours.searched, scan.searched, rtol=1e-4)


def test_a_search_that_was_cut_short_says_nothing_of_the_time_that_it_missed():
    whole, cut = searched([1], (0, 12, 12)), searched([1], (9, 12, 12))
    assert cut.searched[memory.LASTING] / whole.searched[memory.LASTING] == pytest.approx(0.25, abs=0.01)
    assert scores(cut, 12)[3] > scores(whole, 12)[3]  # who was in neither, and is only known to be silent in one


def test_a_match_lifts_an_account_that_is_not_followed():
    policy, nothing = hybrid(3, hears="own"), np.zeros((1, 5), np.int64)
    for window in range(5):
        seen = {"heard": np.array([1]), "messages": nothing, "on_topic": nothing, "matched": counts(1, (0, POST, 1))}
        feedback = Feedback(window=window, followed=NOBODY, rewards=np.empty(0), scanned=True, **seen)
        policy.learn(feedback, np.random.default_rng(0))
    assert scores(policy, 5)[1] > scores(policy, 5)[[0, 2]].max() + 1


def test_a_budget_is_spent_over_the_whole_day_on_those_most_often_on_topic():
    """The busy accounts bring the most on-topic posts, but the quiet ones are on topic four times as often."""
    rates, shares, budget = np.repeat([10.0, 1.0], [5, 20]), np.repeat([0.2, 0.8], [5, 20]), 240
    policy = hybrid(
        25, k=25, window_seconds=3600, reward="count", hears="own", weights=(1, 1, 1, 0, 0), daily_posts=budget
    )
    rng, spent, caught = np.random.default_rng(0), np.zeros((8, 24), int), np.zeros(8)
    for window in range(8 * 24):
        day, hour = divmod(window, 24)
        followed = policy.choose(25, window, rng)[0] if spent[day].sum() < budget else NOBODY
        messages = counts(25, (followed, POST, rng.poisson(rates[followed])))
        on_topic = rng.binomial(messages, shares[:, None])
        spent[day, hour], caught[day] = messages.sum(), caught[day] + on_topic.sum()
        so_far = 0 if hour == 23 else spent[day].sum()
        teach(policy, window, followed, messages, on_topic, rewards=on_topic.sum(axis=1) * 1.0, spent=so_far)
    assert spent[3:].sum(axis=1) == pytest.approx([budget] * 5, rel=0.15)
    assert 0.3 < spent[3:, 12:].sum() / spent[3:].sum() < 0.7
    assert caught[3:].sum() / spent[3:].sum() > 0.72


def test_a_new_topic_weakens_what_was_learned_of_the_old_and_keeps_what_was_learned_of_activity():
    policy = hybrid(2)
    for window in range(50):
        teach(policy, window, [0, 1], counts(2, (0, POST, 1), (1, POST, 1)), counts(2, (0, POST, 1)))
    before = policy.tallies[:, :, memory.LASTING].copy()
    policy.discount()
    after = policy.tallies[:, :, memory.LASTING]
    np.testing.assert_array_equal(after[:, memory.WRITTEN], before[:, memory.WRITTEN])
    assert after[:, memory.WRITTEN_ON_TOPIC] / after[:, memory.WRITTEN] == pytest.approx([0.625, 0.375], abs=0.01)


def test_in_a_large_population_an_account_just_overheard_is_forecast_anew_at_once():
    policy = hybrid(3000)
    for window in range(3):
        teach(policy, window, [0], counts(3000))
    teach(policy, 3, [0], counts(3000, (0, REPOST, 5), (2999, REPOSTED, 5)))
    assert 2999 in policy.choose(4, 4, np.random.default_rng(0))[0]


def test_the_first_releases_state_keeps_its_accounts_history():
    tallies = np.zeros((3, 8, 4), np.float32)
    tallies[:, 0] = [100, 60, 15, 3]  # exposure
    tallies[:, [1, 2, 4]] = tallies[:, :1] * 0.5  # written, paying and judged
    tallies[:, 5] = tallies[:, 4] * np.array([[0.1], [0.9], [0.0]])  # relevant
    stored = {"size": 3, "t": 101, "context_rows": NOBODY, "contexts": np.empty((0, 0)), "traffic": np.ones(2)}
    stored |= {"tallies": tallies, "by_hour": np.ones((3, 24, 2), np.float32), "silence": np.zeros(3, np.float32)}
    stored |= {"last": np.tile(np.int32([1, 100, 100, 90]), (3, 1)), "weights": np.zeros((3, 32))}
    policy = hybrid(0)
    policy.restore({name: np.asarray(value) for name, value in stored.items()})
    assert scores(policy, 100).argsort().tolist() == [2, 0, 1]
    teach(policy, 100, [0, 1, 2], counts(3))
    assert scores(policy, 101).argmax() == 1
