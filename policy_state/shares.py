"""Keep some slots for each of a study's named topics, so that a large topic cannot starve a small one."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import zip_longest

Counts = Mapping[str, Mapping[str, int]]  # by topic, the on-topic messages that each account wrote

HALF_LIFE = 3 * 86400  # seconds
_KEPT_PER_SLOT = 20


class Leaders:
    """For each topic, the accounts that lately wrote most on it."""

    def __init__(self, merits: dict[str, dict[str, float]] | None = None) -> None:
        self.merits = merits or {}  # by topic, each best first

    def note(self, counts: Counts, seconds: float, k: int) -> None:
        """Take in what was written in a stretch of time. A topic that `counts` does not name is dropped."""
        fading, before, self.merits = 0.5 ** (seconds / HALF_LIFE), self.merits, {}
        for topic in sorted(counts):
            merits = {account: merit * fading for account, merit in before.get(topic, {}).items()}
            for account, count in counts[topic].items():
                merits[account] = merits.get(account, 0.0) + math.log1p(count)  # a thread is not ten signs
            self.merits[topic] = dict(
                sorted(merits.items(), key=lambda item: (-item[1], item[0]))[: _KEPT_PER_SLOT * k]
            )

    def due(self, slots: int) -> Iterator[str]:
        """Those who get half of the slots, in equal shares for each topic: every topic's first, then its second."""
        share = max(1, slots // (2 * len(self.merits))) if len(self.merits) > 1 else 0
        for accounts in zip_longest(*(list(merits)[:share] for merits in self.merits.values())):
            yield from filter(None, accounts)

    def accounts(self) -> set[str]:
        return set[str]().union(*self.merits.values())

    def drop(self, accounts: Collection[str]) -> None:
        for merits in self.merits.values():
            for account in merits.keys() & accounts:
                del merits[account]
