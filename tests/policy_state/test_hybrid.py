"""What the hybrid policy does beyond the contract that every policy keeps."""

import numpy as np
import pytest
from scipy.optimize import minimize

from policy_state import Feedback, Setup
from policy_state.hybrid import memory
from policy_state.hybrid.evidence import gather, worth_per_kind
from policy_state.hybrid.features import PRIOR, describe
from policy_state.hybrid.regression import newton_step
from policy_state.registry import make_policy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

POST, REPOST, REPLY, REPOSTED, ANSWERED = range(5)
NOBODY = np.empty(0, np.int64)


def hybrid(accounts, **setup):
    policy = make_policy("hybrid", Setup(**{"k": 4} | setup))
    policy.add([str(number) for number in range(accounts)])
    return policy


def teach(policy, window, followed, messages, on_topic=None, sampled=NOBODY, rewards=None):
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


def test_an_outage_is_not_silence():
    watched, unwatched = hybrid(2), hybrid(2)
    for policy, followed in ((watched, [0, 1]), (unwatched, [])):
        for window in range(20):
            teach(policy, window, [0, 1], counts(2, (0, POST, 1)))
        before = describe(policy, slice(None), 20).writing[0], policy.weights.copy()
        for window in range(20, 80):
            teach(policy, window, followed, counts(2))
    assert describe(unwatched, slice(None), 80).writing[0] == pytest.approx(before[0], rel=0.02)
    assert describe(watched, slice(None), 80).writing[0] < 0.7 * before[0]
    np.testing.assert_array_equal(unwatched.weights, before[1])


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


def test_evidence_separates_the_watched_from_the_overheard_and_damps_bursts():
    messages = counts(2, (0, ANSWERED, 1), (1, POST, 5), (1, REPOST, 15))
    feedback = Feedback(
        window=0,
        followed=np.array([3, 7]),
        rewards=np.zeros(2),
        heard=np.array([5, 7]),
        messages=messages,
        on_topic=counts(2, (0, ANSWERED, 1)),
    )
    seen = gather(feedback, worth_per_kind(Setup(k=2)), "topic")
    assert (seen.rows.tolist(), seen.watched) == ([3, 7, 5], 2)
    assert seen.written == pytest.approx([0, 5.249, 0], abs=1e-3)  # 1 + 1.7 ln(1 + 19 / 1.7)
    assert seen.paying == pytest.approx(seen.written / 4)
    assert seen.received.tolist() == seen.relevant.tolist() == [0, 0, 1]


def test_features_stand_in_the_order_of_their_names():
    policy = hybrid(3)
    for window in range(9):
        teach(policy, window, [0], counts(3, (1, REPLY, window == 8)), counts(3))
    features = dict(zip(PRIOR, describe(policy, slice(None), 9).features, strict=True))
    assert features["overheard writing, now"] == pytest.approx([0, np.log(2.5), 0])
    assert not features["overheard receiving, now"].any()
    assert features["just watched"] == pytest.approx([1, 0.01, 0.01], abs=1e-3)
    assert features["just heard"] == pytest.approx([1 / 3, 1, 1 / 3])
    assert features["discovered last window"] == pytest.approx([1 / 9] * 3)
    assert np.sign(features["silence"]).tolist() == [1, 0, 0]


def test_online_steps_reach_the_batch_estimate():
    rng = np.random.default_rng(0)
    features = np.vstack([np.ones(20_000), rng.normal(size=(2, 20_000))])
    observed = rng.poisson(np.exp([-2, 0.8, -0.4] @ features)).astype(float)
    batch = minimize(lambda w: (np.exp(w @ features) - observed * (w @ features)).mean(), np.zeros(3)).x
    prior = np.array([[-2.0, 0, 0]])
    weights, information = prior.copy(), np.zeros((1, 3, 3))
    for part in np.split(np.arange(20_000), 400):
        x, y = features[:, part], observed[None, part]
        step, information = newton_step(weights - prior, information, np.ones((1, 3)), x, y, np.exp(weights @ x))
        weights += step
    assert weights[0] == pytest.approx(batch, abs=0.05)


@pytest.mark.parametrize("window_seconds", [1, 900, 31 * 86400])
@pytest.mark.parametrize("weights", [Setup.weights, (0.0,) * 5, (1e9, 0, 0, 1e-9, 0)])
def test_scores_stay_finite_through_floods_and_droughts(window_seconds, weights):
    policy = hybrid(6, window_seconds=window_seconds, weights=weights)
    for window in range(150):
        flood = 10**7 * (window % 50 < 10)
        teach(policy, window, range(4), counts(6, (0, POST, flood), (1, ANSWERED, flood), (5, REPLY, flood)))
        assert np.isfinite(scores(policy, window + 1)).all()


def test_an_account_takes_under_400_bytes():
    def size(policy):
        return sum(array.nbytes for array in policy.state().values())

    assert size(hybrid(2000)) - size(hybrid(1000)) < 400 * 1000
