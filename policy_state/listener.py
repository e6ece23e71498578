"""A policy with its accounts: the one step that replay, live capture and library users all take."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from policy_state import snapshot
from policy_state.accounts import Accounts, hash_texts, is_sampled, lottery
from policy_state.arrays import Floats, Hashes, Ints, Rows, as_builtins, no_hashes, top_k
from policy_state.errors import EarshotError
from policy_state.feedback import MESSAGE_KINDS, OWN, Choice, Feedback, Observation, Pilot, Steering
from policy_state.registry import make_policy
from policy_state.rules import Changes, Rules, changeable
from policy_state.shares import Counts, Leaders

DAY = 86_400
_KEPT_AT_EVICTION = 0.9  # evicting in bulk keeps the cost of compacting rare
_CHOOSING, _LEARNING = 0, 1


class Listener:
    """Chooses whom to follow and learns from what they said.

    Randomness is seeded by (seed, window), so repeating a window repeats its choice.

    >>> earns = {"ada": 0.9, "bob": 0.1, "cy": 0.0}
    >>> listener = Listener(Rules(k=1, policy="kl-ucb"))
    >>> listener.add(list(earns))
    ['ada', 'bob', 'cy']
    >>> for window in range(30):
    ...     listener.learn(window, {account: earns[account] for account in listener.choose(window).accounts})
    >>> listener.choose(30).accounts
    ['ada']
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.policy = make_policy(rules.policy, rules.setup(), rules.params)
        self.accounts = Accounts()
        self.pinned: list[str] = []
        self.excluded: Hashes = no_hashes()
        self.chosen_at: dict[str, int] = {}  # with a stay: the window since which each of the policy's is followed
        self.leaders = Leaders()  # of each named topic
        self.spending = (0, 0)  # a UTC day, counted from 1970, and the messages delivered in it so far

    def add(self, accounts: Sequence[str]) -> list[str]:
        """Make accounts candidates, and return those that were new."""
        return self._admit(self._eligible(accounts))

    def prime(self, accounts: Sequence[str], pilot: Pilot) -> list[str]:
        """Learn from a pilot or a search, and return the accounts that they made known.

        The pilot's authors and targets are positions in `accounts`.
        """
        hits = pilot.hits(len(accounts))
        eligible = set(self._eligible(accounts))
        ranked = [accounts[index] for index in np.argsort(-hits, kind="stable")]  # in case not all fit
        added = self._admit([account for account in ranked if account in eligible])
        rows = np.append(self.accounts.rows(accounts), -1)
        if len(pilot.times):
            self.policy.prime(pilot._replace(authors=rows[pilot.authors], targets=rows[pilot.targets]))
        return added

    def amend(self, rules: Rules, *, new_topic: bool = False) -> None:
        """Go on under other rules, keeping what was learned. With a new topic, evidence of the old one counts less."""
        free = (*changeable(Changes.AT_WARM_START), "params")  # those are compared below, with defaults filled in
        before, after = msgspec.structs.asdict(self.rules), msgspec.structs.asdict(rules)
        if fixed := [name for name in before if name not in free and before[name] != after[name]]:
            raise EarshotError(f"A study cannot change its {' or '.join(fixed)}. Start a new one, with this as pilot.")
        policy = make_policy(rules.policy, rules.setup(), rules.params)
        if policy.params != self.policy.params:
            raise EarshotError("A study cannot change its policy's parameters. Start a new one, with this as pilot.")
        policy.restore(self.policy.state())
        if new_topic:
            policy.discount()
        self.rules, self.policy, self.pinned = rules, policy, self.pinned[: rules.k]

    def spent(self, day: int) -> int:
        """How many messages have been delivered in a UTC day, if it is the present one."""
        return self.spending[1] if self.spending[0] == day else 0

    def pay(self, day: int, messages: int) -> None:
        """Count messages against the budget of a UTC day."""
        self.spending = (day, self.spent(day) + messages)

    def steer(self, steering: Steering) -> list[str]:
        """Follow the standing orders from now on, and return the accounts that they made known."""
        if not (self.pinned or len(steering.pinned) or len(steering.seeds) or len(steering.excluded)):
            return []
        newly_excluded = np.setdiff1d(np.array(steering.excluded, np.uint64), self.excluded)
        if len(newly_excluded):
            self.excluded = np.union1d(self.excluded, newly_excluded)
            self._keep(np.flatnonzero(~np.isin(self.accounts.hashes, newly_excluded)))
        added = self.add([*steering.pinned, *steering.seeds])
        rows = self.accounts.rows(sorted(set(steering.pinned)))
        self.pinned = self.accounts.names(rows[rows >= 0])[: self.rules.k]
        return added

    def choose(self, window: int) -> Choice:
        """Pick the follow set for a window: the pinned accounts, the policy's and named topics', the random ones."""
        rules, rng = self.rules, self._rng(window, _CHOOSING)
        pinned = self.accounts.rows(self.pinned)
        free = rules.k - len(pinned)
        random_slots = min(free, max(1, round(rules.random_share * rules.k))) if rules.random_share else 0
        staying = self._staying(window)[: free - random_slots]
        due = [account for account in self.leaders.due(free - random_slots) if account not in self.pinned]
        held = np.array([*dict.fromkeys([*staying, *self.accounts.rows(due)])][: free - random_slots], np.int64)
        picked, scores = self._pick(free - random_slots - len(held), np.concatenate([pinned, held]), window, rng)
        picked = np.sort(np.concatenate([held, picked])) if rules.stay_seconds or due else picked
        if rules.stay_seconds:
            self.chosen_at = {account: self.chosen_at.get(account, window) for account in self.accounts.names(picked)}
        else:
            self.chosen_at = {}
        drawn, chance = self._draw(random_slots, np.concatenate([pinned, picked]), rng)
        rows = np.concatenate([pinned, picked, drawn])
        reasons = ["policy"] * len(picked)
        if due:
            reasons = np.where(np.isin(picked, self.accounts.rows(due)), "topic", "policy").tolist()
        choice = Choice(
            window=window,
            accounts=self.accounts.names(rows),
            scores=scores[rows],
            reasons=["pinned"] * len(pinned) + reasons + ["random"] * len(drawn),
            chance=chance,
            known=len(self.accounts),
        )
        if len(self.accounts) > rules.known_limit:
            self._evict(scores, rows, rng)
        return choice

    def learn(
        self,
        window: int,
        rewards: Mapping[str, float],
        contexts: Mapping[str, Any] | None = None,
        *,
        messages: Mapping[str, int | Sequence[int]] | None = None,
        on_topic: Mapping[str, int | Sequence[int]] | None = None,
    ) -> None:
        """Learn from the followed accounts' rewards, and from any of their contexts for the next window.

        `hybrid` learns faster if it is also told how many `messages` each account brought, and how many of those were
        `on_topic`. Each is a number of posts, or five numbers: posts, reposts and replies written, then reposts and
        replies received.
        """
        followed, zeros = list(rewards), np.zeros(self.rules.dimensions)
        vectors = [(contexts or {}).get(account, zeros) for account in followed]
        counts, relevant = _by_kind(messages or {}, followed), _by_kind(on_topic or {}, followed)
        if (messages is None) != (on_topic is None) or (relevant > counts).any():
            raise EarshotError("Give both messages and on_topic, which counts some of the same messages.")
        self.observe(
            Observation(
                window=window,
                followed=followed,
                heard=followed,
                rewards=np.array(list(rewards.values()), float),
                messages=counts,
                on_topic=relevant,
                contexts=np.array(vectors, float).reshape(len(followed), len(zeros)),
                delivered=int(counts.sum()),
            )
        )

    def observe(self, seen: Observation) -> list[str]:
        """Learn from everything seen in a window, and return the accounts discovered in it."""
        if not np.isfinite(seen.rewards).all():
            account = seen.heard[int(np.isfinite(seen.rewards).argmin())]
            raise EarshotError(f"The reward of {account} is not a finite number. Leave out an account not watched.")
        end = (seen.window + 1) * self.rules.window_seconds
        self.pay((end - 1) // DAY, seen.delivered)
        discovered = self._discover(seen)
        self.note_topics(seen.by_topic, self.rules.window_seconds)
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
            matched=seen.matched[known] if len(seen.matched) else seen.matched,
            scanned=seen.scanned,
            spent=self.spent(end // DAY),
            item_finders=finders[finders >= 0],
            items=seen.items[finders >= 0],
            answers=seen.answers and seen.answers.of_rows(self.accounts.rows(seen.asked)),
        )
        self.policy.learn(feedback, self._rng(seen.window, _LEARNING))
        if dimensions := self.rules.dimensions:
            contexts = np.vstack([seen.contexts.reshape(len(heard), dimensions), np.zeros(dimensions)])
            observed = np.sort(np.concatenate([followed, sampled]))
            if seen.sample_rate and self.rules.sample_unit == "message":
                observed = np.union1d(observed, heard[known & seen.messages[:, OWN].any(axis=1)])
            self.policy.see(observed, contexts[position[observed]])
        return discovered

    def note_topics(self, counts: Counts, seconds: float = 0) -> None:
        """Learn who wrote on each named topic, in so many seconds since the last time."""
        known = {}
        for topic, written in counts.items():
            strangers = set(self.accounts.unknown(written))
            known[topic] = {account: count for account, count in written.items() if account not in strangers}
        self.leaders.note(known, seconds, self.rules.k)

    def to_bytes(self) -> bytes:
        header = {
            "rules": as_builtins(self.rules),
            "accounts": self.accounts.ids,
            "pinned": self.pinned,
            "chosen_at": {account: int(window) for account, window in self.chosen_at.items()},
            "leaders": self.leaders.merits,
            "spending": [int(number) for number in self.spending],
        }
        arrays = {f"policy.{name}": array for name, array in self.policy.state().items()}
        return snapshot.pack(header, {"excluded": self.excluded, **arrays})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        rules = header["rules"]
        rules["known_limit"] = max(rules["known_limit"], 2 * rules["k"])  # formats 1 and 2 allowed less
        listener = cls(msgspec.convert(rules, Rules))
        listener.accounts = Accounts(header["accounts"])
        listener.pinned = header["pinned"]
        listener.chosen_at = header.get("chosen_at", {})
        listener.leaders = Leaders(header.get("leaders"))
        listener.spending = tuple(header.get("spending", (0, 0)))
        listener.excluded = arrays.pop("excluded")
        listener.policy.restore({name.removeprefix("policy."): array for name, array in arrays.items()})
        return listener

    def _rng(self, window: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.rules.seed, window % 2**64, purpose])

    def _staying(self, window: int) -> Rows:
        """The policy's earlier choices whose stay is not over, the latest first."""
        stay, pinned = self.policy.setup.stay, set(self.pinned)
        held = [name for name, since in self.chosen_at.items() if since < window < since + stay and name not in pinned]
        return self.accounts.rows(sorted(held, key=self.chosen_at.__getitem__, reverse=True))

    def _pick(self, slots: int, taken: Rows, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        if not len(self.accounts):
            return taken, np.empty(0)
        self.policy.reserve(taken)
        rows, scores = self.policy.choose(slots + len(taken), window, rng)
        if len(taken):
            rows = np.setdiff1d(rows, taken)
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
        if not seen.sample_rate or self.rules.sample_unit == "message":
            return followed[:0]
        shown = is_sampled(self.accounts.hashes, seen.sample_rate, self.rules.seed, seen.window)
        shown[followed] = False
        return np.flatnonzero(shown)

    def _discover(self, seen: Observation) -> list[str]:
        if self.rules.discover == "active":
            return self.add(seen.active)
        if self.rules.discover == "topic":
            relevant = seen.on_topic + seen.matched if len(seen.matched) else seen.on_topic
            return self.add([seen.heard[index] for index in np.flatnonzero(relevant.any(axis=1)).tolist()])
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
            for account in self.accounts.unknown(self.chosen_at):
                del self.chosen_at[account]
            self.leaders.drop(self.accounts.unknown(self.leaders.accounts()))


def _by_kind(given: Mapping[str, int | Sequence[int]], accounts: list[str]) -> Ints:
    """A row of counts for each account, from a caller's totals or lists."""
    counts = np.zeros((len(accounts), len(MESSAGE_KINDS)), np.int64)
    for row, account in enumerate(accounts if given else ()):
        numbers = np.atleast_1d(given.get(account, 0))
        if numbers.shape not in ((1,), (len(MESSAGE_KINDS),)) or not ((numbers >= 0) & (numbers % 1 == 0)).all():
            raise EarshotError(f"The count for {account} must be a whole number of posts, or one for each of 5 kinds.")
        counts[row, : len(numbers)] = numbers
    return counts
