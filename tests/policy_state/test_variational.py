"""No variational update may lower the evidence lower bound, and together they must reach its maximum.

Each bound is written here from the model alone, term by term in plain loops, and shares no code with its policy.
"""

import copy

import numpy as np
import pytest
from numpy.linalg import inv, slogdet
from scipy import stats
from scipy.special import digamma

from policy_state import Feedback, Setup
from policy_state.registry import make_policy

ACCOUNTS, WINDOWS, D = 4, 8, 2
_draws = np.random.default_rng(1)
PLAYED = np.array([_draws.permutation(ACCOUNTS) < 2 for _ in range(WINDOWS)])
SEEN = _draws.random((WINDOWS, ACCOUNTS)) < [0.4, 0.4, 0.4, 2]  # the last account never has a latent context
CONTEXTS = _draws.normal(0.5, 1, (WINDOWS, ACCOUNTS, D))
REWARDS = _draws.normal(3 * np.sin(np.arange(WINDOWS))[:, None] * [1, -1, 0.5, 2] + 1, 0.3)
PLAYS = list(zip(*np.nonzero(PLAYED), strict=True))


def taught(name, **params):
    policy, rng = make_policy(name, Setup(k=2, dimensions=D), params), np.random.default_rng(0)
    policy.add([str(row) for row in range(ACCOUNTS)])
    for window in range(WINDOWS):
        policy.see(np.flatnonzero(SEEN[window]), CONTEXTS[window, SEEN[window]])
        rows = np.flatnonzero(PLAYED[window])
        policy.learn(Feedback(window=window, followed=rows, rewards=REWARDS[window, rows]), rng)
    return policy


def squared_error(target, target_variance, weights, weight_covariance, inputs, input_covariance):
    """E (y - w'x)^2 for independent y, w and x."""
    spread = weights @ input_covariance @ weights + inputs @ weight_covariance @ inputs
    return (target - weights @ inputs) ** 2 + target_variance + spread + np.trace(weight_covariance @ input_covariance)


def prior_and_entropy(mean, covariance, deviation):
    return (slogdet(covariance)[1] - (mean @ mean + np.trace(covariance)) / deviation**2) / 2


def assert_climbs_to_a_maximum(policy, bound, updates, free_parts, rounds):
    values = [bound(policy)]
    for update in updates * 10:
        update()
        values.append(bound(policy))
    assert np.diff(values).min() > -1e-9
    assert values[-1] > values[0] + 1e-3

    for update in updates * rounds:
        update()
    rng = np.random.default_rng(0)
    for name in free_parts * 3:
        part = getattr(policy, name).astype(float)
        direction = part * rng.standard_normal(part.shape) * (policy.variances > 0 if name == "rewards" else 1)
        sides = []
        for step in (1e-4, -1e-4):
            moved = copy.deepcopy(policy)
            setattr(moved, name, part + step * direction)
            sides.append(bound(moved))
        assert abs(sides[0] - sides[1]) / 2e-4 < 2e-3, name


def hidden_bound(policy):
    """The policy stores no latent context, so each is given its optimal law, which can only raise the bound."""
    noise, a0, b0 = policy.params.noise, policy.params.a0, policy.params.b0
    covariance = inv(policy.precision)
    beta = covariance @ policy.moment
    total = prior_and_entropy(beta, covariance, 1)
    for i in range(ACCOUNTS):
        windows = np.flatnonzero(SEEN[:, i] | PLAYED[:, i])
        tau, mu, shape = policy.tau[i], policy.profiles[i].astype(float), a0 + D * (1 + len(windows)) / 2
        log_tau, mu_variance = digamma(shape) - np.log(shape / tau), policy.doubt[i] ** 2
        total += (a0 - 1) * log_tau - b0 * tau + stats.gamma.entropy(shape, scale=tau / shape)
        total += (D * log_tau - tau * (mu @ mu + D * mu_variance) + D * np.log(mu_variance)) / 2
        for s in windows:
            x, x_covariance = CONTEXTS[s, i], np.zeros((D, D))
            if not SEEN[s, i]:
                x_covariance = inv((covariance + np.outer(beta, beta)) / noise + tau * np.eye(D))
                x = x_covariance @ (REWARDS[s, i] * beta / noise + tau * mu)
                total += slogdet(x_covariance)[1] / 2
            total += (D * log_tau - tau * ((x - mu) @ (x - mu) + np.trace(x_covariance) + D * mu_variance)) / 2
            if PLAYED[s, i]:
                total -= squared_error(REWARDS[s, i], 0, beta, covariance, x, x_covariance) / (2 * noise)
    return total


def test_hidden_linucb():
    policy = taught("hidden-linucb", noise=0.7, a0=2, b0=1.5)
    parts = ["precision", "moment", "profiles", "tau", "doubt"]
    assert_climbs_to_a_maximum(policy, hidden_bound, [policy.sweep], parts, rounds=300)


def relational_bound(policy):
    noise, z, c = policy.params.sigma**2, policy.rewards, policy.variances
    total = sum(prior_and_entropy(row, policy.covariance, policy.params.alpha) for row in policy.effects)
    for s, i in np.ndindex(WINDOWS, ACCOUNTS):
        mean, variance = (REWARDS[s, i], 0) if PLAYED[s, i] else (z[s, i + 1], c[s, i + 1])
        error = mean**2 + variance
        if s:
            error = squared_error(mean, variance, policy.effects[i], policy.covariance, z[s - 1], np.diag(c[s - 1]))
        total += (np.log(variance) / 2 if variance else 0) - error / (2 * noise)
    return total


def test_relational_ts():
    policy = taught("relational-ts", sigma=0.7, alpha=1.3)
    parts = ["rewards", "variances", "effects", "covariance"]
    updates = [policy.infer_rewards, policy.infer_effects]
    assert_climbs_to_a_maximum(policy, relational_bound, updates, parts, rounds=500)
    assert np.array_equal(policy.rewards[:, 1:][PLAYED], REWARDS[PLAYED])


def state_bound(policy):
    params, h, f = policy.params, policy.states, policy.state_covariances
    w, v = policy.loadings, policy.loading_covariances
    total = sum(prior_and_entropy(row, policy.transition_covariance, params.alpha) for row in policy.transition)
    total += sum(prior_and_entropy(w[i], v[i], params.gamma) for i in range(ACCOUNTS))
    total += prior_and_entropy(h[0], f[0], params.delta) + slogdet(f[1:])[1].sum() / 2
    for s, j in np.ndindex(WINDOWS - 1, D):
        row = policy.transition[j], policy.transition_covariance
        total -= squared_error(h[s + 1, j], f[s + 1, j, j], *row, h[s], f[s]) / (2 * params.delta**2)
    for s, i in PLAYS:
        error = squared_error(REWARDS[s, i], 0, w[i], v[i], np.append(h[s], 1), np.pad(f[s], (0, 1)))
        total -= error / (2 * params.sigma**2)
    return total


def test_state_ts():
    # Four different scales, so that confusing any two would show.
    policy = taught("state-ts", d=D, sigma=0.5, delta=0.8, alpha=1.2, gamma=1.7)
    plays = policy.live_plays(newest=WINDOWS)
    updates = [lambda: policy.infer_states(*plays), policy.infer_transition, lambda: policy.infer_loadings(*plays)]
    parts = ["states", "state_covariances", "transition", "transition_covariance", "loadings", "loading_covariances"]
    assert_climbs_to_a_maximum(policy, state_bound, updates, parts, rounds=2000)
    assert np.abs(policy.states).max() > 0.3  # not the fixed point at zero


def test_relational_memory_counts_each_window_once():
    """With every reward seen nothing is approximate, so any history must give the exact ridge regression."""
    before = np.column_stack([np.ones(WINDOWS - 1), REWARDS[:-1]])
    exact = np.linalg.solve(np.eye(ACCOUNTS + 1) + before.T @ before, before.T @ REWARDS[1:]).T
    for history in (1, 3, 200):
        policy = make_policy("relational-ts", Setup(k=ACCOUNTS), {"history": history})
        policy.add([str(row) for row in range(ACCOUNTS)])
        for window, rewards in enumerate(REWARDS):
            policy.learn(Feedback(window=window, followed=np.arange(ACCOUNTS), rewards=rewards), _draws)
        assert policy.effects == pytest.approx(exact)


@pytest.mark.parametrize(("memory", "windows"), [(True, slice(None)), (False, slice(-3, None))])
def test_state_memory_counts_each_play_once(memory, windows):
    policy = taught("state-ts", d=D, sigma=1, history=3, account_memory=memory)
    precisions = inv(policy.loading_covariances)
    # The bias's input is always 1, so its statistics are plain counts and sums.
    assert precisions[:, -1, -1] == pytest.approx(1 + PLAYED[windows].sum(axis=0))
    assert np.vecdot(precisions[:, -1], policy.loadings) == pytest.approx((REWARDS * PLAYED)[windows].sum(axis=0))


@pytest.mark.parametrize(
    ("name", "params"), [("relational-ts", {"sigma": 0.01}), ("state-ts", {"sigma": 0.01, "delta": 0.01})]
)
def test_forecasts_stay_finite_through_a_long_outage(name, params):
    policy, rng = make_policy(name, Setup(k=3), params), np.random.default_rng(0)
    policy.add([str(row) for row in range(12)])
    for window in range(260):
        rows, scores = policy.choose(3, window, rng)
        assert np.abs(scores).max() < 1e6
        rows = rows[:0] if 100 < window < 250 else rows
        policy.learn(Feedback(window=window, followed=rows, rewards=np.tanh(0.5 * rng.poisson(rows / 4))), rng)
