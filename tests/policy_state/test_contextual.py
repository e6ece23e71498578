"""Policies with contexts, against scikit-learn and against their formulas written out plainly."""

from math import log, pi, sqrt

import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from policy_state import Feedback, Setup
from policy_state.registry import make_policy

D, ACCOUNTS, K = 3, 10, 4


def rng(seed=0):
    return np.random.default_rng(seed)


def taught(name, reward=lambda x, rng: x @ [0.5, -0.2, 0.1] + 0.1 * rng.random(len(x)), windows=15, **params):
    """The policy, the contexts and rewards that it learnt from, and the contexts that it now scores."""
    policy, draws = make_policy(name, Setup(k=K, dimensions=D), params), rng()
    policy.add([str(row) for row in range(ACCOUNTS)])
    contexts, played, rewards = draws.random((windows + 1, ACCOUNTS, D)), [], []
    for window in range(windows):
        policy.see(np.arange(ACCOUNTS), contexts[window])
        rows = np.sort(draws.choice(ACCOUNTS, K, replace=False))
        played.append(contexts[window, rows])
        rewards.append(reward(played[-1], draws).astype(float))
        policy.learn(Feedback(window=window, followed=rows, rewards=rewards[-1]), draws)
    policy.see(np.arange(ACCOUNTS), contexts[-1])
    return policy, np.concatenate(played), np.concatenate(rewards), contexts[-1]


def widths(vectors, precision):
    return np.sqrt(np.diag(vectors @ np.linalg.inv(precision) @ vectors.T))


@pytest.mark.parametrize("name", ["linucb", "oful"])
def test_linear_ucb_is_ridge_regression_plus_a_width(name):
    policy, x, r, now = taught(name, ridge=2)
    precision = 2 * np.eye(D) + x.T @ x
    alpha = 1.96 if name == "linucb" else sqrt(log(np.linalg.det(precision) / 2**D) + 2 * log(20)) + sqrt(2)
    expected = Ridge(alpha=2, fit_intercept=False).fit(x, r).predict(now) + alpha * widths(now, precision)
    assert policy.score(0, rng()) == pytest.approx(expected, abs=1e-5)


def test_an_account_keeps_its_last_context_and_one_never_seen_comes_first():
    policy, *_ = taught("linucb")
    before = policy.score(0, rng())
    policy.add(["new"])
    policy.see(np.array([0]), np.zeros((1, D)))
    assert policy.score(0, rng()) == pytest.approx([0, *before[1:], np.inf])


def test_linear_thompson_draws_one_weight_vector_for_everyone():
    policy, x, r, now = taught("linear-thompson", noise=0.25)
    draws = np.array([policy.score(0, rng(seed)) for seed in range(4000)])
    assert draws.mean(axis=0) == pytest.approx(Ridge(fit_intercept=False).fit(x, r).predict(now), abs=0.005)
    assert np.cov(draws.T) == pytest.approx(0.25 * now @ np.linalg.inv(np.eye(D) + x.T @ x) @ now.T, abs=0.001)


@pytest.mark.parametrize(("buffer", "tolerance"), [(2000, 1e-3), (100, 0.03)])
@pytest.mark.parametrize("link", ["logistic", "exp"])
def test_glm_ucb_fits_the_penalised_likelihood(link, buffer, tolerance):
    def reward(x, rng):
        return rng.random(len(x)) < x[:, 0] if link == "logistic" else rng.poisson(np.exp(x[:, 0] - x[:, 1]))

    policy, x, r, now = taught("glm-ucb", reward, windows=100, link=link, buffer=buffer)
    x, now = (np.column_stack([rows, np.ones(len(rows))]) for rows in (x, now))
    if link == "logistic":
        means = LogisticRegression(fit_intercept=False, tol=1e-8).fit(x, r).predict_proba(now)[:, 1]
    else:
        means = PoissonRegressor(alpha=1 / len(r), fit_intercept=False, tol=1e-8).fit(x, r).predict(now)
    expected = means + 0.1 * sqrt(log(101)) * widths(now, np.eye(D + 1) + x.T @ x)
    assert policy.score(0, rng()) == pytest.approx(expected, abs=tolerance)
    assert len(policy.recent_features) == min(buffer, len(r))


@pytest.mark.parametrize(("waves", "tolerance"), [(64, 0.08), (512, 0.03)])
def test_gp_ucb_approaches_the_exact_gaussian_process(waves, tolerance):
    options = {"reward": lambda x, rng: np.sin(5 * x[:, 0]) * x[:, 1], "waves": waves}
    (greedy, x, r, now), (hopeful, *_) = taught("gp-ucb", c=0, **options), taught("gp-ucb", **options)
    exact = GaussianProcessRegressor(RBF(0.5), alpha=0.1, optimizer=None).fit(x, r)
    means, deviations = exact.predict(now, return_std=True)
    root_beta = sqrt(2 * log(ACCOUNTS * 16**2 * pi**2 / (6 * 0.05)))
    assert greedy.score(0, rng()) == pytest.approx(means, abs=tolerance)
    assert (hopeful.score(0, rng()) - greedy.score(0, rng())) / root_beta == pytest.approx(deviations, abs=tolerance)


@pytest.mark.parametrize("c_rho", [0.003, 1])
def test_samp_linucb_running_sums_equal_the_formula_from_scratch(c_rho):
    policy, draws = make_policy("samp-linucb", Setup(k=K, dimensions=D), {"c_rho": c_rho, "noise": 0.5}), rng()
    policy.add([str(row) for row in range(ACCOUNTS + 1)])
    seen, played = draws.random((2, 40, ACCOUNTS)) < 0.3
    contexts, rewards = draws.random((40, ACCOUNTS, D)), draws.random((40, ACCOUNTS)) * played
    for window in range(40):
        policy.see(np.flatnonzero(seen[window]), contexts[window, seen[window]])
        rows = np.flatnonzero(played[window])
        policy.learn(Feedback(window=window, followed=rows, rewards=rewards[window, rows]), draws)

    samples = seen.sum(axis=0)
    profiles, trust = (contexts * seen[..., None]).sum(axis=0) / samples[:, None], 1 / (0.5 + 1 / samples)
    precision = 2 * np.eye(D) + np.einsum("i,ij,ik", played.sum(axis=0) * trust, profiles, profiles)
    beta = np.linalg.solve(precision, rewards.sum(axis=0) * trust @ profiles)
    alpha = 0.25 * (sqrt(log(np.linalg.det(precision) / 2**D) + 2 * log(20)) + sqrt(2))
    rho = np.minimum(2, c_rho * D * np.sqrt(2 * log(2 * D * 41**2 / 0.05) / samples))
    expected = profiles @ beta + alpha * widths(profiles, precision) + rho * (np.linalg.norm(beta) + alpha / sqrt(2))
    assert policy.score(0, rng()) == pytest.approx([*expected, np.inf], abs=1e-5)


def test_hidden_linucb_is_linucb_when_every_context_is_seen():
    hidden, plain = taught("hidden-linucb")[0], taught("linucb", alpha=1.959964)[0]
    assert hidden.score(0, rng()) == pytest.approx(plain.score(0, rng()), abs=1e-5)


def test_hidden_linucb_scores_a_hidden_context_by_its_profile():
    policy = make_policy("hidden-linucb", Setup(k=1, dimensions=2))
    policy.add(["seen once", "never seen"])
    policy.see(np.array([0]), np.array([[1.0, 0.0]]))
    policy.learn(Feedback(window=0, followed=np.array([0]), rewards=np.array([0.6])), rng())
    policy.see(np.array([], int), np.empty((0, 2)))
    # beta = (0.3, 0), V = diag(2, 1), the profile is (0.5, 0) and tau = (10 + 1) / (1 + 0.25).
    alpha1, alpha2 = stats.norm.ppf(1 - 0.0125), sqrt(stats.chi2.ppf(0.975, 2))
    expected = [0.15 + alpha1 * 0.5 / sqrt(2) + alpha2 / sqrt(8.8 * 2), alpha2 / sqrt(10)]
    assert policy.score(0, rng()) == pytest.approx(expected)
