"""Policies without contexts, against scores worked by hand and against SciPy's solvers."""

from math import log, sqrt

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import kl_div, rel_entr

from policy_state import EarshotError, Feedback, Listener, Rules, Setup
from policy_state.arrays import top_k
from policy_state.policies.kl import bernoulli_upper, empirical_upper, poisson_upper
from policy_state.registry import make_policy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rng(seed=0):
    return np.random.default_rng(seed)


def taught(name, lessons, accounts=3, k=2, **params):
    policy = make_policy(name, Setup(k=k), params)
    policy.add([str(row) for row in range(accounts)])
    for window, rewards in enumerate(lessons):
        followed = np.array(list(rewards), np.int64)
        feedback = Feedback(window=window, followed=followed, rewards=np.array(list(rewards.values()), float))
        policy.learn(feedback, rng(window))
    return policy


# Account 0: three plays, mean 0.4, variance 0.08. Account 1: one play. Account 2: none. The coming window is the 4th.
LESSONS = [{0: 0.2, 1: 0.0}, {0: 0.2}, {0: 0.8}]
LOG_T, INF = log(4), np.inf


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("epsilon-greedy", {}, [0.4, 0, INF]),
        ("cucb", {}, [1.361351, 1.665109, INF]),
        ("cucb", {"b": 2}, [0.4 + 2 * 0.961351, 2 * 1.665109, INF]),
        ("cucbv", {}, [0.4 + 0.271911 + 1.386294, 4.158883, INF]),
        ("cucbv", {"a": 4, "c": 0.01}, [0.4 + 2 * 0.271911 + 0.013863, 0.041589, INF]),
        ("ucb-delta", {}, [0.4 + sqrt(4 / 9 * (1 + 2 * log(120))), sqrt(2 * (1 + 2 * log(60 * sqrt(2)))), INF]),
        ("moss", {"horizon": 6}, [0.4, sqrt(log(2)), INF]),
        ("moss", {"horizon": 6, "per_slot": True}, [0.4 + sqrt(log(4 / 3) / 3), sqrt(log(4)), INF]),
        (
            "discounted-ucb",
            {"discount": 0.5},
            [0.95 / 1.75 + 2 * sqrt(0.6 * log(1.875) / 1.75), 2 * sqrt(0.6 * log(1.875) / 0.25), INF],
        ),
        ("sliding-window-ucb", {"history": 2}, [0.5 + sqrt(0.6 * log(2) / 2), INF, INF]),
        ("bayes-ucb", {}, stats.beta.ppf(0.75, [2.2, 1, 1], [2.8, 2, 1])),
        ("bayes-ucb", {"family": "poisson"}, [*stats.gamma.ppf(0.75, [1.7, 0.5], scale=[1 / 3, 1]), INF]),
        ("bayes-ucb", {"family": "gaussian"}, stats.norm.ppf(0.75, [0.3, 0, 0], [0.5, sqrt(0.5), 1])),
    ],
)
def test_scores_worked_by_hand(name, params, expected):
    assert taught(name, LESSONS, **params).score(0, rng()) == pytest.approx(expected, abs=2e-6)


def test_kl_ucb_spends_exactly_its_budget():
    bernoulli = taught("kl-ucb", LESSONS).score(0, rng())
    assert 3 * (rel_entr(0.4, bernoulli[0]) + rel_entr(0.6, 1 - bernoulli[0])) == pytest.approx(LOG_T)
    assert bernoulli[1:] == pytest.approx([0.75, INF])
    poisson = taught("kl-ucb", LESSONS, family="poisson", log_log=True).score(0, rng())
    assert [3, 1] * kl_div([0.4, 0], poisson[:2]) == pytest.approx(LOG_T + log(LOG_T))


def test_empirical_kl_ucb_is_kl_ucb_on_coin_flips():
    lessons = [{0: flip, 1: 0.0, 2: 1.0} for flip in (1.0, 0.0, 0.0, 1.0, 0.0)]
    expected = taught("kl-ucb", lessons, accounts=4, log_log=True).score(0, rng())
    assert taught("empirical-kl-ucb", lessons, accounts=4).score(0, rng()) == pytest.approx(expected, abs=1e-8)


def test_empirical_kl_ucb_rounds_without_bias():
    policy = taught("empirical-kl-ucb", [dict.fromkeys(range(20_000), 0.13)], accounts=20_000)
    assert policy.histogram.mean(axis=0) == pytest.approx([0, 0.7, 0.3] + [0] * 8, abs=0.01)


def grid(means):
    return (axis.ravel() for axis in np.meshgrid(means, np.geomspace(1e-7, 30, 25)))


def test_bernoulli_bound_matches_a_root_finder():
    def solve(mean, budget):
        def excess(q):
            return rel_entr(mean, q) + rel_entr(1 - mean, 1 - q) - budget

        return 1 if mean == 1 or excess(1 - 1e-15) < 0 else optimize.brentq(excess, mean, 1 - 1e-15, xtol=1e-14)

    means, budgets = grid([0, 1e-12, 1e-6, 1e-3, 0.03, 0.3, 0.5, 0.8, 0.97, 0.999, 1 - 1e-9, 1])
    assert bernoulli_upper(means, budgets) == pytest.approx(list(map(solve, means, budgets)), abs=1e-9)


def test_poisson_bound_matches_a_root_finder():
    def solve(mean, budget):
        return optimize.brentq(lambda q: kl_div(mean, q) - budget, mean, 1000, xtol=1e-14)

    means, budgets = grid([0, 1e-12, 1e-4, 0.05, 1, 7, 100])
    assert poisson_upper(means, budgets) == pytest.approx(list(map(solve, means, budgets)), abs=1e-9)


@pytest.mark.parametrize("budget", [1e-3, 0.05, 0.7, 3])
@pytest.mark.parametrize("shares", [[0.5, 0.2, 0.2, 0.1], [0.9, 0.1, 0, 0], [0, 1, 0, 0], [0, 0.3, 0, 0.7]])
def test_empirical_bound_matches_a_constrained_solver(shares, budget):
    shares, values = np.array(shares, float), np.linspace(0, 1, 4)
    best = optimize.minimize(
        lambda law: -law @ values,
        0.999 * shares + 0.00025,
        method="SLSQP",
        bounds=[(1e-12, 1)] * 4,
        constraints=[
            {"type": "eq", "fun": lambda law: law.sum() - 1},
            {"type": "ineq", "fun": lambda law: budget - rel_entr(shares, law).sum()},
        ],
        options={"ftol": 1e-10, "maxiter": 500},
    )
    assert empirical_upper(shares[None], values, np.array([budget])) == pytest.approx([-best.fun], abs=1e-5)


@pytest.mark.parametrize(
    ("params", "rewards", "law"),
    [
        ({"family": "bernoulli"}, [0.1, 0, 0], stats.beta(2, 3).cdf),
        ({"family": "bernoulli"}, [0, 0, 0], stats.beta(1, 4).cdf),
        ({"b": 2}, [0.5], lambda x: 0.25 * stats.beta.cdf(x, 2, 1) + 0.75 * stats.beta.cdf(x, 1, 2)),
        ({"family": "gaussian", "noise": 0.5, "prior_mean": 1}, [0.2, 0.3], stats.norm(0.4, sqrt(0.2)).cdf),
    ],
)
def test_thompson_draws_from_the_posterior(params, rewards, law):
    policy = taught("thompson", [dict.fromkeys(range(5000), reward) for reward in rewards], accounts=5000, **params)
    assert stats.kstest(policy.score(0, rng(99)), law).pvalue > 0.01


def test_epsilon_greedy_explores_its_share_uniformly():
    lessons = [{row: row / 10 for row in range(10)}]
    assert taught("epsilon-greedy", lessons, accounts=10, c=0).choose(2, 0, rng())[0].tolist() == [8, 9]
    policy = taught("epsilon-greedy", lessons, accounts=10, c=0.2, gap=1)  # epsilon = 0.2 * 10 / (2 * 2)
    counts = np.bincount(np.concatenate([policy.choose(2, 0, rng(seed))[0] for seed in range(3000)]))
    by_chance = 0.5 / 9 + 0.25 * 2 / 10  # with one random slot, or with two
    assert counts / 3000 == pytest.approx([by_chance] * 8 + [0.25 + by_chance, 0.75 + 0.05], abs=0.025)


def test_good_ucb_counts_the_items_seen_exactly_once():
    policy = taught("good-ucb", [])
    sightings = [
        ([(0, 10), (0, 11), (0, 12), (1, 20), (1, 20), (2, 30)], [3, 0, 0]),  # 20 came twice; 2 was not followed
        ([(1, 10), (1, 5), (0, 30)], [2, 1, 0]),  # a second sighting takes the credit back
        ([(0, 10), (1, 20), (1, 11), (1, 11)], [1, 1, 0]),  # a third does nothing
    ]
    for window, (found, hapaxes) in enumerate(sightings):
        finders, items = np.array(found).T
        found = {"item_finders": finders, "items": items.astype(np.uint64)}
        policy.learn(Feedback(window=window, followed=np.arange(2), rewards=np.zeros(2), **found), rng())
        assert policy.hapaxes.tolist() == hapaxes
    assert policy.score(0, rng()) == pytest.approx([1 / 3 + 0.5 * sqrt(LOG_T / 3)] * 2 + [INF])


@pytest.mark.parametrize("listed", [" b, @D ,,x", ["b", "d", "x"]])
def test_static_follows_its_list_and_nobody_else(listed):
    listener = Listener(Rules(k=3, policy="static", params={"accounts": listed}))
    listener.add(["a", "b", "c"])
    assert listener.choose(0).accounts == ["b"]
    listener.add(["d", "e"])
    assert listener.choose(1).accounts == ["b", "d"]


def test_static_refuses_a_list_longer_than_k():
    with pytest.raises(EarshotError, match="given 3 accounts, but k is 2"):
        make_policy("static", Setup(k=2), {"accounts": "a,b,c"})


def test_static_fixes_the_best_earners_of_its_opening():
    policy = taught("static", [{0: 0.1, 1: 0.3}], accounts=6, opening_hours=0.5)
    sample = {"sampled": np.array([4]), "sampled_rewards": np.array([0.2])}
    policy.learn(Feedback(window=1, followed=np.array([2]), rewards=np.zeros(1), **sample), rng())
    policy.add(["late"])
    policy.learn(Feedback(window=2, followed=np.array([0, 6]), rewards=np.ones(2)), rng())
    assert policy.choose(2, 3, rng())[0].tolist() == [1, 4]
    assert len({tuple(policy.choose(4, 3, rng(seed))[0]) for seed in range(20)}) == 1


@pytest.mark.parametrize("size", [0, 7, 1000, 100_000])
@pytest.mark.parametrize("k", [0, 1, 50, 5000])
@pytest.mark.parametrize("levels", [1, 5, 10**9])
def test_top_k_agrees_with_sorting(size, k, levels):
    scores = rng().integers(levels, size=size).astype(float)
    scores[::5], scores[1::700] = -INF, INF
    rows = top_k(scores, k, rng())
    assert (np.diff(rows) > 0).all()
    assert np.array_equal(np.sort(scores[rows])[::-1], np.sort(scores[scores > -INF])[::-1][:k])


def test_markov_kl_ucb_carries_its_belief_through_the_windows_not_watched():
    policy, rng = make_policy("markov-kl-ucb", Setup(k=1)), np.random.default_rng(0)
    policy.add(["a"])
    for window, reward in enumerate([0, 0, 0.5, 0, 0, 0, 0.3, 0.4, 0, 0.4, None, None]):
        watched = [] if reward is None else [reward]
        policy.learn(Feedback(window=window, followed=np.zeros(len(watched), int), rewards=np.array(watched)), rng)
    # It woke in 3 of 6 pairs of windows that began quiet, and stayed active in 1 of 3.
    wakes, stays = bernoulli_upper(np.array([3 / 6, 1 / 3]), np.log(13) / np.array([6, 3]))
    belief = 1
    for _ in range(3):
        belief = belief * stays + (1 - belief) * wakes
    assert policy.score(12, rng) == pytest.approx([belief * 0.4])


@pytest.mark.parametrize(("log_log", "level"), [(True, np.log(21) + np.log(np.log(21))), (False, np.log(21))])
def test_empirical_kl_ucb_explores_by_the_level_asked_for(log_log, level):
    policy, rng = make_policy("empirical-kl-ucb", Setup(k=1), {"log_log": log_log}), np.random.default_rng(0)
    policy.add(["a"])
    for window in range(20):
        policy.learn(Feedback(window=window, followed=np.array([0]), rewards=np.zeros(1)), rng)
    assert policy.score(20, rng) == pytest.approx([1 - np.exp(-level / 20)])
