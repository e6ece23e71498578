"""The closed loop of one study: messages in, the next follow set out. Replay and live capture both run this."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from policy_state import snapshot
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Floats, Hashes, Ints, no_hashes, no_rows
from policy_state.feedback import Choice, Observation, Pilot, Steering
from policy_state.listener import DAY, Listener
from policy_state.rules import Rules
from transforms.classify.analyser import Analyser
from transforms.classify.words import items_of
from transforms.messages import Messages, novelty_rewards, rewards_of, sum_per_account
from transforms.polling import Backlog, Request, answers_of
from transforms.posts import MICROSECONDS, topic_text
from transforms.searches import Hit, Search
from transforms.windows.orders import Order, OrderBook, steering_for

Found = list[tuple[str, str]]  # each newly known account, and how it was found

_FOUND_AS = {"active": "active", "interactions": "interaction", "topic": "topic"}


class Loop:
    """All that a study remembers between windows: the policy's `listener`, the open follow set, and the rest."""

    def __init__(self, listener: Listener, topic: str = "") -> None:
        self.listener = listener
        self.topic = topic  # the analyser's fingerprint, to refuse a restart with another one
        self.choice: Choice | None = None  # for the window now open
        self.captured_items: set[int] = set()  # kept only for the novelty reward
        self.unlisted: Found = []  # known before the first window, and not yet in the run's table of accounts
        self.first_window: int | None = None  # replay: when searches are counted from
        self.unsearched: list[Hit] = []  # replay: what the next search will find
        self.backlog: Backlog | None = None  # replay: what polled sources have written and not yet been asked for
        self.orders = OrderBook()  # live
        self.recent_ids: Hashes = no_hashes()  # live: the latest posts, to catch a redelivery
        self.sealed_at = 0  # live: when the last window was sealed, which is where a restart resumes reading

    @property
    def rules(self) -> Rules:
        return self.listener.rules

    def prime(self, messages: Messages, analyser: Analyser) -> Found:
        """Learn from a pilot, before the first window is opened. Its messages earn nothing."""
        pilot = Pilot(
            times=messages.times // MICROSECONDS,
            authors=messages.author,
            targets=np.where(messages.target == messages.nobody, -1, messages.target),
            kinds=messages.kind,
            on_topic=messages.on_topic(np.arange(len(messages)), analyser),
        )
        found = self.listener.prime(messages.accounts.tolist(), pilot)
        self.listener.note_topics(_by_topic(messages, np.flatnonzero(pilot.on_topic), analyser))
        return [(account, "pilot") for account in found]

    def search(self, search: Search, window: int) -> Found:
        """Learn from a search, and pay for it, before `window` is opened. Its messages earn nothing."""
        length = self.rules.window_seconds
        if search.paid:
            self.listener.pay(window * length // DAY, search.paid)
        return [(account, "search") for account in self.listener.prime(*search.as_pilot(length))]

    def take_unlisted(self) -> Found:
        found, self.unlisted = self.unlisted, []
        return found

    def amend(self, rules: Rules, topic: str) -> None:
        """Take other rules, or another topic, from the next choice on. Call it between `learn` and `open`."""
        self.listener.amend(rules, new_topic=topic != self.topic)
        self.topic = topic

    def summarise(
        self,
        messages: Messages,
        visible: Ints,
        analyser: Analyser,
        *,
        window: int,
        followed: Sequence[str],
        active: Sequence[str] = (),
        sample_rate: float = 0.0,
        matched: Ints | None = None,
        complete: bool = True,
        requests: Sequence[Request] = (),
    ) -> Observation:
        """Reduce a window's messages to what a policy may learn from. Changes nothing.

        `visible` were delivered. `matched` were only seen in a scan of everyone, and count if they are on topic.
        A scan that was not `complete` says nothing of the accounts that it did not show. Where sources are polled,
        `requests` are those that brought `visible`, and `followed` the accounts that answered.
        """
        scanning = self.rules.discover == "topic"
        matched = matched[messages.on_topic(matched, analyser)] if scanning and matched is not None else no_rows()
        on_topic = messages.on_topic(visible, analyser)
        sums = sum_per_account(messages, visible, on_topic, matched)
        watched = set(followed)
        is_followed = np.array([account in watched for account in sums.accounts], bool)
        finders, items = self._items(messages, visible[on_topic], sums.authors[on_topic])
        if self.rules.reward == "novelty":
            earned = novelty_rewards(finders, items, is_followed, self.captured_items)
        else:
            earned = rewards_of(sums, self.rules.reward, self.listener.policy.setup.weights)
        # Only accounts seen in full have a context, so the others' texts need no inference.
        seen_in_full = np.ones_like(is_followed) if sample_rate else is_followed
        return Observation(
            window=window,
            followed=followed,
            heard=sums.accounts,
            rewards=earned,
            messages=sums.messages,
            on_topic=sums.on_topic,
            contexts=self._contexts(messages, visible, sums.authors, seen_in_full, analyser),
            item_finders=finders[is_followed[finders]],
            items=items[is_followed[finders]],
            active=self.listener.accounts.unknown(active),
            sample_rate=sample_rate,
            matched=sums.matched,
            scanned=scanning and complete,
            delivered=self._delivered(messages, visible, window),
            asked=[request.account for request in requests],
            answers=answers_of(requests, messages, visible, on_topic) if self.rules.page else None,
            by_topic=_by_topic(messages, np.concatenate([visible[on_topic], matched]), analyser),
        )

    def open(self, window: int, steering: Steering) -> Found:
        """Choose the follow set for a window."""
        found = self.steer(steering)
        self.choice = self.listener.choose(window)
        return found

    def obey(self, due: Sequence[Order], window: int) -> Found:
        """Open a window under the orders that are due. Their amendments must have been applied."""
        found = [each for order in due if order.search for each in self.search(order.search, window)]
        return found + self.open(window, steering_for(due, window, self.listener.pinned))

    def learn(self, seen: Observation) -> Found:
        """Show the policy a window, as `summarise` gave it."""
        found = [(account, _FOUND_AS[self.rules.discover]) for account in self.listener.observe(seen)]
        if self.rules.reward == "novelty":
            self.captured_items.update(seen.items.tolist())
        return found

    def steer(self, steering: Steering) -> Found:
        """Take seeds, pins and exclusions. An excluded account also leaves the set that is open."""
        found = [(account, "seed") for account in self.listener.steer(steering)]
        if self.choice is not None and steering.excluded:
            kept = np.flatnonzero(~np.isin(hash_texts(self.choice.accounts), self.listener.excluded))
            self.choice = dataclasses.replace(
                self.choice,
                accounts=[self.choice.accounts[index] for index in kept],
                reasons=[self.choice.reasons[index] for index in kept],
                scores=self.choice.scores[kept],
            )
        return found

    def to_bytes(self) -> bytes:
        choice = self.choice and vars(self.choice) | {"scores": self.choice.scores.tolist()}
        arrays: dict[str, NDArray[Any]] = {
            "listener": np.frombuffer(self.listener.to_bytes(), np.uint8),
            "captured_items": np.array(sorted(self.captured_items), np.uint64),
            "recent_ids": self.recent_ids,
        }
        if self.backlog:
            arrays["backlog"] = np.frombuffer(self.backlog.to_bytes(), np.uint8)
        header = {"topic": self.topic, "choice": choice, "sealed_at": self.sealed_at, "unlisted": self.unlisted}
        searching = {"first_window": self.first_window, "unsearched": self.unsearched}
        return snapshot.pack(header | searching | {"orders": msgspec.to_builtins(self.orders)}, arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        loop = cls(Listener.from_bytes(arrays.pop("listener").tobytes()), header["topic"])
        if choice := header["choice"]:
            loop.choice = Choice(**choice | {"scores": np.array(choice["scores"], float)})
        loop.captured_items = set(arrays["captured_items"].tolist())
        loop.recent_ids = arrays["recent_ids"]
        loop.sealed_at = header["sealed_at"]
        loop.backlog = Backlog.from_bytes(arrays["backlog"].tobytes()) if "backlog" in arrays else None
        loop.unlisted = [(account, how) for account, how in header.get("unlisted", [])]
        loop.first_window, loop.unsearched = header.get("first_window"), list(map(tuple, header.get("unsearched", [])))
        loop.orders = msgspec.convert(header.get("orders", {}), OrderBook)
        return loop

    def _delivered(self, messages: Messages, visible: Ints, window: int) -> int:
        """How many of the window's messages belong to the day in which it ends."""
        length = self.rules.window_seconds
        midnight = ((window + 1) * length - 1) // DAY * DAY
        if midnight <= window * length:
            return len(visible)
        return int(np.count_nonzero(messages.times[visible] >= midnight * MICROSECONDS))

    def _items(self, messages: Messages, positions: Ints, authors: Ints) -> tuple[Ints, Hashes]:
        if not (self.rules.reward == "novelty" or self.listener.policy.uses_items):
            return no_rows(), no_hashes()
        # Where a post lists its links in full, those in its text are the same ones, shortened anew for each post.
        texts, links = (messages.column(name, positions).to_pylist() for name in ("text", "links"))
        per_message = [listed or items_of(text) for text, listed in zip(texts, links, strict=True)]
        finders = np.repeat(authors, [len(items) for items in per_message])
        return finders, hash_texts(item for items in per_message for item in items)

    def _contexts(self, messages: Messages, visible: Ints, authors: Ints, wanted: Bools, analyser: Analyser) -> Floats:
        used = wanted[authors]
        if not self.rules.dimensions or not used.any():
            return np.zeros((len(wanted), self.rules.dimensions))
        return analyser.contexts(messages.column("terms", visible[used]), authors[used], len(wanted))


def _by_topic(messages: Messages, positions: Ints, analyser: Analyser) -> dict[str, dict[str, int]]:
    """For each named topic, how many of these messages each account wrote on it."""
    counts = {name: Counter[str]() for name in analyser.named}
    if counts and len(positions):
        topics = analyser.topics_of(topic_text(messages.table.take(positions))).to_pylist()
        for author, names in zip(messages.column("author", positions).to_pylist(), topics, strict=True):
            for name in names:
                counts[name][author] += 1
    return {name: dict(written) for name, written in counts.items()}
