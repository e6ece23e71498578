"""A policy with its accounts: the one step that replay, live capture and library users all take."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from policy_state import snapshot
from policy_state.accounts import Accounts
from policy_state.arrays import Floats, Hashes, Rows, as_builtins, no_hashes
from policy_state.feedback import Feedback
from policy_state.policy import Setup
from policy_state.ranking import top_k
from policy_state.registry import make_policy
from policy_state.sampling import hash_texts, is_sampled, lottery
from policy_state.window import Choice, Observation, Steering

MAX_K = 40_000  # a control message must hold the whole set
KNOWN_LIMIT = 2_000_000
_KEPT_AT_EVICTION = 0.9  # evicting in bulk keeps the cost of compacting rare
_CHOOSING, _LEARNING = 0, 1


class Rules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Everything that a listener's choices depend on, apart from what it hears."""

    k: Annotated[int, msgspec.Meta(ge=1, le=MAX_K)]
    policy: str = "hybrid"
    params: dict[str, Any] = {}
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    window_seconds: int = 900
    dimensions: int = 0
    reward: Literal["topic", "activity", "novelty"] = "topic"
    weights: tuple[float, ...] = Setup.weights
    discover: Literal["active", "interactions"] = "active"
    newcomers: int | None = None  # admitted per window through interactions; k/5 if unset
    max_accounts: int | None = None  # stop admitting at this many
    known_limit: int = KNOWN_LIMIT  # evict the least promising past this many
    sample_rate: float = 0.0  # asked of the source; each observation says what was really shown
    random_share: float = 0.0


class Listener:
    """Chooses whom to follow and learns from what they said.

    Randomness is seeded by (seed, window), so repeating a window repeats its choice.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        setup = Setup(
            k=rules.k,
            dimensions=rules.dimensions,
            window_seconds=rules.window_seconds,
            weights=rules.weights,
            reward=rules.reward,
        )
        self.policy = make_policy(rules.policy, setup, rules.params)
        self.accounts = Accounts()
        self.pinned: list[str] = []
        self.excluded: Hashes = no_hashes()

    def add(self, accounts: Sequence[str]) -> list[str]:
        """Make accounts candidates, and return those that were new."""
        return self._admit(self._eligible(accounts))

    def steer(self, steering: Steering) -> list[str]:
        """Follow the standing orders from now on, and return the accounts that they made known."""
        newly_excluded = np.setdiff1d(np.array(steering.excluded, np.uint64), self.excluded)
        if len(newly_excluded):
            self.excluded = np.union1d(self.excluded, newly_excluded)
            self._keep(np.flatnonzero(~np.isin(self.accounts.hashes, newly_excluded)))
        added = self.add([*steering.pinned, *steering.seeds])
        rows = self.accounts.rows(sorted(set(steering.pinned)))
        self.pinned = self.accounts.names(rows[rows >= 0])[: self.rules.k]
        return added

    def choose(self, window: int) -> Choice:
        rules, rng = self.rules, self._rng(window, _CHOOSING)
        pinned = self.accounts.rows(self.pinned)
        free = rules.k - len(pinned)
        random_slots = min(free, max(1, round(rules.random_share * rules.k))) if rules.random_share else 0
        picked, scores = self._pick(free - random_slots, pinned, window, rng)
        drawn, chance = self._draw(random_slots, np.concatenate([pinned, picked]), rng)
        rows = np.concatenate([pinned, picked, drawn])
        choice = Choice(
            window=window,
            accounts=self.accounts.names(rows),
            scores=scores[rows],
            reasons=["pinned"] * len(pinned) + ["policy"] * len(picked) + ["random"] * len(drawn),
            chance=chance,
            known=len(self.accounts),
        )
        if len(self.accounts) > rules.known_limit:
            self._evict(scores, rows, rng)
        return choice

    def learn(self, window: int, rewards: Mapping[str, float], contexts: Mapping[str, Any] | None = None) -> None:
        """Learn from the followed accounts' rewards alone, and any of their contexts for the next window."""
        followed, zeros = list(rewards), np.zeros(self.rules.dimensions)
        vectors = [(contexts or {}).get(account, zeros) for account in followed]
        counts = np.zeros((len(followed), len(self.rules.weights)), np.int64)
        self.observe(
            Observation(
                window=window,
                followed=followed,
                heard=followed,
                rewards=np.array(list(rewards.values()), float),
                messages=counts,
                on_topic=counts,
                contexts=np.array(vectors, float).reshape(len(followed), len(zeros)),
            )
        )

    def observe(self, seen: Observation) -> list[str]:
        """Learn from everything seen in a window, and return the accounts discovered in it."""
        discovered = self._discover(seen)
        followed, heard = self.accounts.rows(seen.followed), self.accounts.rows(seen.heard)
        followed = np.sort(followed[followed >= 0])
        sampled = self._sampled(seen, followed)
        known = heard >= 0
        # Where each known account stands in `seen.heard`; the silent point one past the end, at zeros.
        position = np.full(len(self.accounts), len(heard))
        position[heard[known]] = np.flatnonzero(known)
        rewards = np.append(seen.rewards, 0.0)
        finders = heard[seen.item_finders]
        feedback = Feedback(
            window=seen.window,
            followed=followed,
            rewards=rewards[position[followed]],
            sampled=sampled,
            sampled_rewards=rewards[position[sampled]],
            heard=heard[known],
            messages=seen.messages[known],
            on_topic=seen.on_topic[known],
            item_finders=finders[finders >= 0],
            items=seen.items[finders >= 0],
        )
        self.policy.learn(feedback, self._rng(seen.window, _LEARNING))
        if dimensions := self.rules.dimensions:
            observed = np.sort(np.concatenate([followed, sampled]))
            contexts = np.vstack([seen.contexts.reshape(len(heard), dimensions), np.zeros(dimensions)])
            self.policy.see(observed, contexts[position[observed]])
        return discovered

    def to_bytes(self) -> bytes:
        header = {"rules": as_builtins(self.rules), "accounts": self.accounts.ids, "pinned": self.pinned}
        arrays = {f"policy.{name}": array for name, array in self.policy.state().items()}
        return snapshot.pack(header, {"excluded": self.excluded, **arrays})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        listener = cls(msgspec.convert(header["rules"], Rules))
        listener.accounts = Accounts(header["accounts"])
        listener.pinned = header["pinned"]
        listener.excluded = arrays.pop("excluded")
        listener.policy.restore({name.removeprefix("policy."): array for name, array in arrays.items()})
        return listener

    def _rng(self, window: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.rules.seed, window % 2**64, purpose])

    def _pick(self, slots: int, pinned: Rows, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        """The policy's choice among the accounts not pinned."""
        if not len(self.accounts):
            return pinned, np.empty(0)
        rows, scores = self.policy.choose(slots + len(pinned), window, rng)
        if len(pinned):
            rows = np.setdiff1d(rows, pinned)
            rows = rows[top_k(scores[rows], slots, rng)]
        return rows, scores

    def _draw(self, slots: int, taken: Rows, rng: np.random.Generator) -> tuple[Rows, float]:
        """Uniformly random rows among those not taken, and the chance that each had."""
        if not slots or len(taken) == len(self.accounts):
            return taken[:0], 0.0
        rest = np.delete(np.arange(len(self.accounts)), taken)
        drawn = np.sort(rng.choice(rest, min(slots, len(rest)), replace=False))
        return drawn, len(drawn) / len(rest)

    def _sampled(self, seen: Observation, followed: Rows) -> Rows:
        if not seen.sample_rate:
            return followed[:0]
        shown = is_sampled(self.accounts.hashes, seen.sample_rate, self.rules.seed, seen.window)
        shown[followed] = False
        return np.flatnonzero(shown)

    def _discover(self, seen: Observation) -> list[str]:
        if self.rules.discover == "active":
            return self.add(seen.active)
        met = self._eligible(seen.heard)
        cap = max(1, self.rules.k // 5) if self.rules.newcomers is None else self.rules.newcomers
        if len(met) > cap:
            # Those met in the most on-topic messages come first, and lots settle the rest.
            relevance = dict(zip(seen.heard, seen.on_topic.sum(axis=1).tolist(), strict=True))
            merit = [relevance[account] for account in met] + lottery(hash_texts(met), self.rules.seed, ~seen.window)
            met = sorted(met[index] for index in np.argsort(-merit, kind="stable")[:cap])
        return self._admit(met)

    def _eligible(self, accounts: Sequence[str]) -> list[str]:
        unknown = self.accounts.unknown(accounts)
        if not len(self.excluded):
            return unknown
        allowed = ~np.isin(hash_texts(unknown), self.excluded)
        return [account for account, is_allowed in zip(unknown, allowed, strict=True) if is_allowed]

    def _admit(self, accounts: list[str]) -> list[str]:
        if self.rules.max_accounts is not None:
            accounts = accounts[: max(0, self.rules.max_accounts - len(self.accounts))]
        if accounts:
            self.policy.add(accounts)
            self.accounts.add(accounts)
        return accounts

    def _evict(self, scores: Floats, chosen: Rows, rng: np.random.Generator) -> None:
        promise = np.nan_to_num(scores)
        promise[chosen] = np.inf
        self._keep(top_k(promise, int(_KEPT_AT_EVICTION * self.rules.known_limit), rng))

    def _keep(self, rows: Rows) -> None:
        if len(rows) < len(self.accounts):
            self.policy.keep(rows)
            self.accounts = Accounts(self.accounts.names(rows))
