"""What every registered policy promises, checked through the listener that replay and live capture use."""

import dataclasses

import msgspec
import numpy as np
import pytest
from scipy.stats import chisquare
from threadpoolctl import threadpool_limits

from policy_state import EarshotError, Feedback, Listener, Rules, Setup, policy_names
from policy_state.accounts import hash_texts
from policy_state.feedback import Observation, Steering
from policy_state.registry import make_policy, policy_type

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

K, DIMENSIONS = 3, 4
# Every other branch of a policy, and memories short enough to overflow within a test.
OTHER_PARAMS = [
    ("bayes-ucb", {"family": "gaussian"}),
    ("bayes-ucb", {"family": "poisson"}),
    ("discounted-ucb", {"discount": 1e-30}),
    ("epsilon-greedy", {"c": 0}),
    ("epsilon-greedy", {"c": 0.005}),
    ("glm-ucb", {"link": "exp", "buffer": 10}),
    ("hidden-linucb", {"history": 1}),
    ("kl-ucb", {"family": "poisson", "log_log": True}),
    ("relational-ts", {"history": 4}),
    ("relational-ts", {"history": 1, "memory": False}),
    ("sliding-window-ucb", {"history": 4}),
    ("state-ts", {"history": 4}),
    ("state-ts", {"history": 1, "account_memory": False, "transition_memory": False}),
    ("static", {"opening_hours": 0.5}),
    ("thompson", {"family": "bernoulli"}),
    ("thompson", {"family": "gaussian"}),
]
VARIANTS = [(name, {}) for name in policy_names()] + OTHER_PARAMS


@pytest.fixture(params=VARIANTS, ids=lambda variant: " ".join([variant[0], *map(str, variant[1].items())]))
def variant(request):
    return request.param


def ids(stop, start=0):
    return [f"user{number:03}" for number in range(start, stop)]


def listener_for(variant, accounts=12, **rules):
    name, params = variant
    listener = Listener(Rules(**{"k": K, "dimensions": DIMENSIONS, "policy": name, "params": params} | rules))
    listener.add(ids(accounts))
    return listener


def observation(window, followed, *, arrivals=(), dimensions=DIMENSIONS, sample_rate=0.0, keenness=None):
    """What the followed accounts said. By default the higher an account's number, the more it is on topic."""
    rng = np.random.default_rng(window)
    keen = np.array([(keenness or (lambda number: number % 12 / 12))(int(name[4:])) for name in followed])
    messages = np.zeros((len(followed), 5), np.int64)
    messages[:, 0] = rng.poisson(3, len(followed))
    on_topic = rng.binomial(messages, keen.reshape(-1, 1))
    contexts = np.column_stack([keen, (1 - keen[:, None]) * rng.dirichlet(np.ones(DIMENSIONS - 1), len(followed))])
    finders = np.repeat(np.arange(len(followed)), on_topic[:, 0])
    return Observation(
        window=window,
        followed=followed,
        heard=followed,
        rewards=np.tanh(0.5 * on_topic[:, 0]),
        messages=messages,
        on_topic=on_topic,
        contexts=contexts[:, :dimensions],
        item_finders=finders,
        items=rng.integers(5000, size=len(finders)).astype(np.uint64),
        active=arrivals,
        sample_rate=sample_rate,
    )


def choose(listener, window):
    choice = listener.choose(window)
    known = listener.accounts.ids
    assert len(set(choice.accounts)) == len(choice.accounts) == min(listener.rules.k, len(known))
    assert set(choice.accounts) <= set(known)
    assert not np.isnan(choice.scores).any()
    return choice


def play(listener, windows, *, growing=False, **options):
    """Every choice is checked on the way."""
    history = []
    for window in windows:
        choice = choose(listener, window)
        arrivals = ids(101 + window, 100 + window) if growing else ()
        listener.observe(observation(window, choice.accounts, arrivals=arrivals, **options))
        history.append((choice.accounts, choice.scores.tolist()))
    return history


def state_of(policy):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in policy.state().items()}


@pytest.mark.parametrize("sample_rate", [0, 0.3, 1])
def test_chooses_k_distinct_known_accounts_of_a_growing_set(variant, sample_rate):
    listener = listener_for(variant)
    play(listener, range(25), growing=True, sample_rate=sample_rate)
    assert listener.policy.size == 37


def test_starts_from_nobody_and_takes_everyone_while_there_are_fewer_than_k(variant):
    history = play(listener_for(variant, accounts=0, k=8), range(12), growing=True)
    assert [len(accounts) for accounts, _ in history] == [*range(9), 8, 8, 8]


def test_a_newcomer_is_followed_when_nobody_else_earns(variant):
    if variant[1].get("opening_hours") or variant[0] == "latest-search":
        pytest.skip("a fixed panel ignores newcomers by design")
    listener, followed = listener_for(variant, accounts=6), set()
    for window in range(60):
        if window == 10:
            listener.add(["user500"])
        accounts = choose(listener, window).accounts
        listener.learn(window, dict.fromkeys(accounts, 0.0))
        followed.update(accounts)
    assert "user500" in followed


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_constant_rewards_without_any_context(variant, reward):
    listener = listener_for(variant)
    for window in range(30):
        listener.learn(window, dict.fromkeys(choose(listener, window).accounts, reward))


@pytest.mark.parametrize("name", policy_names())
def test_any_real_parameter_may_be_at_either_end_of_its_range(name):
    for field in msgspec.inspect.type_info(policy_type(name).Params).fields:
        kind = getattr(field.type, "type", field.type)  # without its description
        if isinstance(kind, msgspec.inspect.FloatType):
            for end in (kind.ge if kind.gt is None else kind.gt + 1e-9, kind.le or kind.lt - 1e-9):
                play(listener_for((name, {field.name: end})), range(20))


def test_runs_without_a_model_or_says_that_it_needs_one(variant):
    if policy_type(variant[0]).needs_contexts:
        with pytest.raises(EarshotError, match=f"{variant[0]} needs contexts. Pass --model"):
            listener_for(variant, dimensions=0)
    else:
        play(listener_for(variant, dimensions=0), range(10), dimensions=0)


def test_survives_windows_in_which_nobody_was_followed(variant):
    listener = listener_for(variant)
    for outage, normal in [(range(3), range(3, 15)), (range(15, 45), range(45, 50))]:
        for window in outage:
            choose(listener, window)
            listener.observe(observation(window, []))
        play(listener, normal)


def test_ties_favour_no_account(variant):
    accounts = 9
    counts = np.zeros((2, accounts))
    for seed in range(60):
        listener = listener_for(variant, accounts=accounts, seed=seed)
        counts[0, listener.accounts.rows(listener.choose(0).accounts)] += 1
        for window in range(2):
            listener.learn(
                window, dict.fromkeys(ids(accounts), 0.5), dict.fromkeys(ids(accounts), (0.1, 0.2, 0.3, 0.4))
            )
        counts[1, listener.accounts.rows(listener.choose(2).accounts)] += 1
    assert chisquare(counts, axis=1).pvalue.min() > 1e-3


def test_the_seed_decides_the_choices(variant):
    first, again, other = (play(listener_for(variant, seed=seed), range(12), growing=True) for seed in (1, 1, 2))
    assert first == again
    assert first != other


@pytest.mark.parametrize("name", policy_names())
def test_the_number_of_blas_threads_changes_no_bit(name):
    accounts, states = policy_type(name).account_limit or 4000, []
    contexts = np.random.default_rng(0).random((accounts, 30))
    for threads in (1, 2):
        listener = listener_for((name, {}), accounts, k=accounts // 2, dimensions=30)
        with threadpool_limits(threads):
            for window in range(4):
                choice = listener.choose(window)
                seen = dict(zip(choice.accounts, contexts, strict=False))
                listener.learn(window, {account: context[0] for account, context in seen.items()}, seen)
        states.append((choice.scores.tobytes(), state_of(listener.policy)))
    assert states[0] == states[1]


def test_choosing_changes_nothing(variant):
    listener = listener_for(variant)
    play(listener, range(12), sample_rate=0.3)
    before = state_of(listener.policy)
    assert listener.choose(12).accounts == listener.choose(12).accounts
    assert state_of(listener.policy) == before


def test_a_listener_restored_in_every_window_continues_exactly(variant):
    original, restored = listener_for(variant), listener_for(variant)
    for window in range(16):
        restored = Listener.from_bytes(restored.to_bytes())
        if window == 9:
            for listener in (original, restored):
                listener.steer(Steering(excluded=hash_texts(["user004"]).tolist()))
        options = {"growing": True, "sample_rate": 0.3}
        assert play(restored, [window], **options) == play(original, [window], **options)
    assert state_of(restored.policy) == state_of(original.policy)


@pytest.mark.parametrize("survivors", [0, 2, 60])
def test_forgotten_accounts_leave_no_row(variant, survivors):
    listener = listener_for(variant, accounts=77)
    play(listener, range(15), sample_rate=0.3)
    listener.steer(Steering(excluded=hash_texts(ids(77 - survivors)).tolist()))
    for name, array in listener.policy.state().items():
        assert array.shape[:1] not in [(77,), (78,)], name
        if name.endswith("rows"):
            assert ((array >= 0) & (array < survivors)).all(), name
    history = play(listener, range(15, 25), growing=True)
    assert not {account for accounts, _ in history for account in accounts} & set(ids(77 - survivors))


def test_forgetting_an_account_leaves_the_others_with_their_own_histories(variant):
    """The same lessons, with the forgotten account in the first row or in the last, must end in the same state."""
    states = []
    for rows in (np.arange(8), np.roll(np.arange(8), -1)):  # of accounts 0 to 7; account 7 is forgotten
        policy = make_policy(variant[0], Setup(k=K, dimensions=DIMENSIONS), variant[1])
        policy.add(ids(8))
        for window in range(10):
            rng = np.random.default_rng(window)
            accounts = np.sort(rng.choice(8, K, replace=False))
            seen, followed = observation(window, [ids(8)[account] for account in accounts]), rows[accounts]
            counts = {"heard": followed, "messages": seen.messages, "on_topic": seen.on_topic}
            found = {"item_finders": followed[seen.item_finders], "items": seen.items}
            policy.learn(Feedback(window=window, followed=followed, rewards=seen.rewards, **counts, **found), rng)
            policy.see(followed, seen.contexts)
        policy.keep(rows[:7])
        states.append(policy.state())
    drawn_by_row = {"standing"}  # static's lots
    for name in states[0].keys() - drawn_by_row:
        np.testing.assert_allclose(states[0][name], states[1][name], rtol=1e-5, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("name", sorted(set(policy_names()) - {"random", "latest-search", "round-robin"}))
def test_learns_to_prefer_the_accounts_that_earn(name):
    # With the default memory and exploration, these two would still be trying everyone in so short a run.
    params = {"epsilon-greedy": {"c": 0.01}, "static": {"opening_hours": 10}}.get(name, {})
    history = play(listener_for((name, params)), range(200), keenness=lambda number: 0.9 if number % 4 == 1 else 0.02)
    share = np.mean([int(account[4:]) % 4 == 1 for accounts, _ in history[100:] for account in accounts])
    assert share > 0.4  # chance is 0.25


@pytest.mark.parametrize("name", policy_names())
def test_it_takes_counts_far_above_one_under_a_budget_and_a_stay(name):
    listener = listener_for((name, {}), reward="count", daily_posts=10_000, stay_seconds=1800)
    for window in range(25):
        choice = listener.choose(window)
        assert len(set(choice.accounts)) == K
        assert not np.isnan(choice.scores).any()
        seen = observation(window, choice.accounts)
        listener.observe(dataclasses.replace(seen, rewards=20.0 * seen.on_topic[:, 0]))
