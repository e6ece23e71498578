from hashlib import sha256

import numpy as np
import pytest

from policy_state import EarshotError, Listener, Rules, snapshot
from policy_state.accounts import hash_texts, lottery
from policy_state.feedback import Observation, Steering

ACCOUNTS = [f"a{number:02d}" for number in range(20)]


def taught(**rules):
    """A listener that has seen each account earn more than the one before."""
    listener = Listener(Rules(policy="cucb", **rules))
    listener.add(ACCOUNTS)
    listener.learn(0, {account: rank / 20 for rank, account in enumerate(ACCOUNTS)})
    return listener


def test_the_least_promising_are_evicted():
    listener = taught(k=2, known_limit=10)
    assert listener.choose(1).accounts == ACCOUNTS[-2:]
    assert listener.accounts.ids == ACCOUNTS[-9:]
    assert listener.choose(2).accounts == ACCOUNTS[-2:]


def test_pins_take_slots_and_exclusion_is_for_good():
    listener = taught(k=3)
    listener.steer(Steering(pinned=["a00", "a19"], excluded=hash_texts(["a18"]).tolist()))
    choice = listener.choose(1)
    assert dict(zip(choice.accounts, choice.reasons, strict=True)) == {
        "a00": "pinned",
        "a19": "pinned",
        "a17": "policy",
    }
    restored = Listener.from_bytes(listener.to_bytes())
    assert restored.add(["a18", "new"]) == ["new"]
    assert b"a18" not in restored.to_bytes()


def test_random_slots_are_drawn_with_the_chance_that_they_record():
    listener = taught(k=4, random_share=0.5)
    choices = [listener.choose(window) for window in range(10_000)]
    assert {(*choice.accounts[:2], *choice.reasons[2:]) for choice in choices} == {("a18", "a19", "random", "random")}
    drawn = np.unique([choice.accounts[2:] for choice in choices], return_counts=True)[1]
    assert choices[0].chance == 2 / 18
    assert drawn / 10_000 == pytest.approx([2 / 18] * 18, abs=0.012)


def test_the_sample_follows_its_documented_rule():
    """Connectors in other languages depend on these exact bits."""

    def digest(text):
        return int.from_bytes(sha256(text.encode()).digest()[:8], "little")

    z = digest("ann") ^ digest("7/1900000")
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    assert lottery(hash_texts(["ann"]), 7, 1_900_000)[0] == ((z ^ z >> 31) >> 11) / 2**53


def test_damaged_or_newer_state_is_named(monkeypatch):
    with pytest.raises(EarshotError, match="damaged"):
        Listener.from_bytes(taught(k=1).to_bytes()[:-100])
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "FORMAT_VERSION", snapshot.FORMAT_VERSION + 1)
        newer = taught(k=1).to_bytes()
    with pytest.raises(EarshotError, match="Upgrade"):
        Listener.from_bytes(newer)


@pytest.mark.parametrize(
    "mistake",
    [{"k": 0}, {"discover": "everyone"}, {"sample_rate": float("nan")}, {"weights": (1.0,)}, {"daily_posts": 0}],
    ids=str,
)
def test_rules_that_cannot_work_are_refused_when_made(mistake):
    with pytest.raises(EarshotError, match=f"^{next(iter(mistake))} "):
        Rules(**{"k": 1} | mistake)


@pytest.mark.parametrize(
    ("lesson", "message"),
    [
        ({"rewards": {"a": float("nan")}}, "reward of a"),
        ({"rewards": {"a": 0}, "messages": {"a": 1}}, "Give both"),
        ({"rewards": {"a": 0}, "messages": {"a": 1}, "on_topic": {"a": 2}}, "Give both"),
        ({"rewards": {"a": 0}, "messages": {"a": [1, 2]}, "on_topic": {}}, "count for a"),
        ({"rewards": {"a": 0}, "messages": {"a": -1}, "on_topic": {}}, "count for a"),
    ],
)
def test_a_lesson_that_makes_no_sense_is_refused_and_teaches_nothing(lesson, message):
    listener = Listener(Rules(k=1))
    listener.add(["a"])
    before = listener.to_bytes()
    with pytest.raises(EarshotError, match=message):
        listener.learn(0, **lesson)
    assert listener.to_bytes() == before


def test_a_sample_of_messages_gives_its_authors_a_context():
    listener = Listener(Rules(k=1, policy="random", dimensions=2, sample_rate=1, sample_unit="message"))
    listener.add(["a", "b", "c"])
    counts = np.array([[1, 0, 0, 0, 0]])
    seen = {"rewards": np.zeros(1), "messages": counts, "on_topic": counts, "contexts": np.array([[0.25, 0.75]])}
    listener.observe(Observation(window=0, followed=["a"], heard=["c"], sample_rate=1, **seen))
    assert listener.policy.context_rows.tolist() == [0, 2]
    assert listener.policy.contexts.tolist() == [[0, 0], [0.25, 0.75]]
