"""From the same rewards, the published policies choose exactly as release 0.1.0 did.

Run as a script with that release on the path, this file prints tests/stored/choices-1.json.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from policy_state import Listener, Rules
from policy_state.feedback import Observation, Steering
from policy_state.registry import policy_names, policy_type

STORED = Path(__file__).parents[1] / "stored" / "choices-1.json"
ACCOUNTS, WINDOWS, DIMENSIONS = 30, 60, 3
# Each study's rules and standing orders.
STUDIES = {
    "plain": ({}, Steering()),
    "steered": ({"random_share": 0.2, "sample_rate": 0.3, "known_limit": 25}, Steering(pinned=["a03"])),
}


def digest_of_choices(policy, study):
    """Accounts appear one by one, and each writes at its own rate about its own mixture of topics."""
    extra, steering = STUDIES[study]
    kind = policy_type(policy)
    dimensions = DIMENSIONS if kind.needs_contexts or kind.uses_contexts else 0
    listener = Listener(Rules(k=5, policy=policy, seed=7, dimensions=dimensions, **extra))
    rng, names = np.random.RandomState(0), [f"a{number:02}" for number in range(ACCOUNTS)]
    rates, interests = rng.uniform(0.1, 1.5, (ACCOUNTS, 1)), rng.dirichlet(np.ones(DIMENSIONS), ACCOUNTS)
    listener.add(names[:8])
    chosen = []
    for window in range(WINDOWS):
        listener.steer(steering)
        chosen.append(listener.choose(window).accounts)
        messages = rng.poisson(rates, (ACCOUNTS, 5))
        on_topic = rng.binomial(messages, interests[:, :1])
        contexts = (interests + rng.dirichlet(np.ones(DIMENSIONS), ACCOUNTS)) / 2
        items = rng.randint(100, size=ACCOUNTS).astype(np.uint64)
        heard = [row for row, name in enumerate(names) if name in chosen[-1] or listener.rules.sample_rate]
        finders = np.flatnonzero([names[row] in chosen[-1] for row in heard])
        seen = Observation(
            window=window,
            followed=chosen[-1],
            heard=[names[row] for row in heard],
            rewards=np.minimum(on_topic[heard].sum(axis=1) / 8, 1),
            messages=messages[heard],
            on_topic=on_topic[heard],
            contexts=contexts[heard, :dimensions],
            item_finders=finders,
            items=items[heard][finders],
            active=names[: 8 + window],
            sample_rate=listener.rules.sample_rate,
        )
        listener.observe(seen)
    return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:16]


def released():
    return json.loads(STORED.read_text())


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("policy", released())
def test_a_policy_chooses_as_it_was_released(policy, study):
    assert digest_of_choices(policy, study) == released()[policy][study]


if __name__ == "__main__":
    names = [name for name in policy_names() if name != "hybrid"]  # which is ours, and has been improved since
    print(json.dumps({name: {study: digest_of_choices(name, study) for study in STUDIES} for name in names}, indent=1))
