"""Time one window of a policy: learn from k rewards, then choose k.

    python benchmarks/policies.py scale [POLICY...]    every policy at 100,000 and 1,000,000 accounts
    python benchmarks/policies.py peers                beside plain NumPy and other bandit libraries

The peers are no dependency of Earshot. Give them an environment of their own, and run from the checkout:

    python -m venv /tmp/peers
    /tmp/peers/bin/pip install msgspec threadpoolctl SMPyBandits==0.9.7 contextualbandits==0.3.30
    PYTHONPATH=. /tmp/peers/bin/python benchmarks/policies.py peers

Times are median CPU milliseconds on one thread.
"""

import argparse
import contextlib
import io
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import numpy as np
import scipy.special
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from policy_state import Feedback, Listener, Rules, policy_names
from policy_state.registry import policy_type

ACCOUNTS, K, DIMENSIONS = 100_000, 5000, 30


class Crowd:
    """Accounts with fixed contexts, whose first coordinate is their chance of a reward."""

    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(0)
        self.contexts = self.rng.random((size, DIMENSIONS), np.float32)

    def rewards(self, rows):
        return (self.rng.random(len(rows)) < self.contexts[rows, 0]).astype(float)

    def tour(self, windows, k=K):
        """Everyone in turn, so that no contender is timed on the easy case of untried accounts."""
        return ((window * k + np.arange(k)) % self.size for window in range(windows))


class ByRow:
    """Earshot's policy alone. Like the peers, it knows accounts by number."""

    def __init__(self, name, crowd, k=K):
        dimensions = DIMENSIONS if policy_type(name).needs_contexts else 0
        self.listener = Listener(Rules(k=k, policy=name, dimensions=dimensions))
        self.listener.add([f"account{row:07}" for row in range(crowd.size)])
        self.policy, self.rng, self.crowd, self.k = self.listener.policy, np.random.default_rng(1), crowd, k
        if dimensions:
            for rows in crowd.tour(crowd.size // k, k):
                self.policy.see(rows, crowd.contexts[rows].astype(float))

    def learn(self, rows, rewards):
        self.policy.learn(Feedback(window=self.policy.t, followed=rows, rewards=rewards), self.rng)

    def choose(self):
        return self.policy.choose(self.k, self.policy.t, self.rng)[0]


class ById(ByRow):
    """Earshot's listener, which also turns ids into rows and back, and takes the followed accounts' contexts."""

    def lesson(self, rows, rewards):
        ids = self.listener.accounts.names(rows)
        contexts = self.crowd.contexts[rows].astype(float) if self.policy.needs_contexts else []
        return dict(zip(ids, rewards.tolist(), strict=True)), dict(zip(ids, contexts, strict=False))

    def learn(self, rewards, contexts):
        self.listener.learn(self.policy.t, rewards, contexts)

    def choose(self):
        return self.listener.choose(self.policy.t).accounts


class PlainNumpy:
    """The bare arithmetic: no newcomers, no fair ties, no snapshots."""

    def __init__(self, name, crowd):
        self.score, self.contexts = getattr(self, name.replace("-", "_")), crowd.contexts
        self.plays, self.totals, self.t = np.zeros(crowd.size), np.zeros(crowd.size), 1
        self.precision, self.moment = np.eye(DIMENSIONS), np.zeros(DIMENSIONS)
        self.rng, self.linear = np.random.default_rng(1), name == "linucb"

    def learn(self, rows, rewards):
        if self.linear:
            contexts = self.contexts[rows]
            self.precision += contexts.T @ contexts
            self.moment += rewards @ contexts
        else:
            self.plays[rows] += 1
            self.totals[rows] += rewards
            self.t += 1

    def choose(self):
        return np.argpartition(self.score(), -K)[-K:]

    def cucb(self):
        return self.totals / self.plays + np.sqrt(2 * np.log(self.t) / self.plays)

    def thompson(self):
        return self.rng.beta(1 + self.totals, 1 + self.plays - self.totals)

    def kl_ucb(self):
        means, budgets = np.clip(self.totals / self.plays, 1e-9, 1 - 1e-9), np.log(self.t) / self.plays
        floor = means * np.log(means) + (1 - means) * np.log(1 - means) - budgets
        low, step = means, 1 - means
        for _ in range(14):
            step = step / 2
            trial = low + step
            low = low + step * (means * np.log(trial) + (1 - means) * np.log(1 - trial) > floor)
        return low

    def linucb(self):
        inverse = np.linalg.inv(self.precision)
        widths = np.sqrt(np.einsum("kd,kd->k", self.contexts @ inverse.astype(np.float32), self.contexts))
        return self.contexts @ (inverse @ self.moment).astype(np.float32) + 1.96 * widths


class SMPyBandits:
    def __init__(self, name, crowd):
        scipy.special.btdtri = scipy.special.betaincinv  # it imports this function under a name that SciPy dropped
        with contextlib.redirect_stdout(io.StringIO()):
            from SMPyBandits.Policies import UCB, Thompson, klUCB
        self.policy = {"cucb": UCB, "kl-ucb": klUCB, "thompson": Thompson}[name](crowd.size)
        self.policy.startGame()

    def lesson(self, rows, rewards):
        return rows.tolist(), rewards.tolist()

    def learn(self, rows, rewards):
        for row, reward in zip(rows, rewards, strict=True):
            self.policy.getReward(row, reward)

    def choose(self):
        return self.policy.choiceMultiple(K)


class ContextualBandits:
    """Its policies keep a model per arm, so this drives its regressor, in single precision."""

    def __init__(self, name, crowd):
        from contextualbandits.linreg import LinearRegression

        self.model, self.contexts = LinearRegression(fit_intercept=False, method="chol"), crowd.contexts

    def learn(self, rows, rewards):
        self.model.partial_fit(self.contexts[rows], rewards)

    def choose(self):
        return np.argpartition(self.model.predict_ucb(self.contexts, alpha=1.96), -K)[-K:]


def lesson(contender, crowd, rows):
    """A window's rewards in the form that the contender takes, made outside the timing."""
    return getattr(contender, "lesson", lambda *plain: plain)(rows, crowd.rewards(rows))


def timed_windows(contender, crowd, tour, k=K):
    """Teach the tour, then yield the time of each further window."""
    for rows in tour:
        contender.learn(*lesson(contender, crowd, rows))
    while True:
        taught = lesson(contender, crowd, rows)
        start = time.process_time()
        contender.learn(*taught)
        chosen = contender.choose()
        elapsed = time.process_time() - start
        rows = contender.listener.accounts.rows(chosen) if isinstance(contender, ById) else chosen
        assert len(np.unique(rows)) == k
        yield 1000 * elapsed


def medians(timers, rounds=5, windows=5):
    """Contenders take turns, so that a busy moment on the machine slows them all."""
    times = [[[next(timer) for _ in range(windows)] for timer in timers] for _ in range(rounds)]
    return np.median(times, axis=(0, 2))


def peers():
    if not (find_spec("SMPyBandits") and find_spec("contextualbandits")):
        raise SystemExit("The peers are not installed here. See --help.")
    print("| Policy | Earshot | by id | NumPy | Peer | Peer's time | Peer / Earshot | Earshot / NumPy |")
    for name in ("cucb", "kl-ucb", "thompson", "linucb"):
        crowd, peer = Crowd(ACCOUNTS), ContextualBandits if name == "linucb" else SMPyBandits
        contenders = [kind(name, crowd) for kind in (ByRow, ById, PlainNumpy, peer)]
        with threadpool_limits(1):
            ours, by_id, plain, theirs = medians([timed_windows(each, crowd, crowd.tour(80)) for each in contenders])
        times = f"{ours:.2f} | {by_id:.2f} | {plain:.2f} | {peer.__name__} | {theirs:.2f}"
        print(f"| {name} | {times} | {theirs / ours:.1f} | {ours / plain:.2f} |", flush=True)


class Seeing(ByRow):
    """As in a real run, each window also shows the contexts of the accounts followed in it."""

    def lesson(self, rows, rewards):
        contexts = self.crowd.contexts[rows].astype(float)
        # Rewards of exactly 0 or 1 would let the KL and Bayes indices skip their solvers on the larger table.
        return rows, contexts[:, 0].copy(), contexts if self.policy.needs_contexts else None

    def learn(self, rows, rewards, contexts):
        super().learn(rows, rewards)
        if contexts is not None:
            self.policy.see(rows, contexts)


def without_sweeps(policy, tour):
    """Fill a recurrent sampler's history without the minutes of inference, which the timed windows then do in full."""
    params = policy.params
    if hasattr(params, "sweeps"):
        policy.params = replace(params, sweeps=0)
    yield from tour
    policy.params = params


def measure_scale(name):
    """Runs in a process of its own, so that the peak memory is this policy's, with both tables held at once."""
    limit = policy_type(name).account_limit
    timers = []
    for size, k in [(limit, 50)] if limit else [(ACCOUNTS, K), (10 * ACCOUNTS, K)]:
        crowd = Crowd(size)
        contender = Seeing(name, crowd, k)
        timers.append(timed_windows(contender, crowd, without_sweeps(contender.policy, crowd.tour(200, k)), k))
    with threadpool_limits(1):
        times = medians(timers, rounds=2, windows=3)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if limit:
        return f"| {name} | {times[0]:.1f} at {limit} accounts, k = 50 | | | {gigabytes:.2f} |"
    return f"| {name} | {times[0]:.1f} | {times[1]:.1f} | {times[1] / times[0]:.1f} | {gigabytes:.2f} |"


def scale(names):
    print("| Policy | 100,000 | 1,000,000 | Ratio | Peak GB |")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(measure_scale, names or policy_names()):
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["peers", "scale"])
    parser.add_argument("policies", nargs="*")
    arguments = parser.parse_args()
    peers() if arguments.table == "peers" else scale(arguments.policies)
