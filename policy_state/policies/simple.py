"""What a researcher would do without a bandit."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.errors import EarshotError
from policy_state.feedback import Feedback
from policy_state.policies.frames import Positive
from policy_state.policy import Parameters, PerAccount, Policy, Setup


class Random(Policy):
    """Follows a uniformly random k in each window."""

    name = "random"

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        return rng.random(self.size)


class Static(Policy):
    """A fixed list: the one given, or else the best earners of an opening period.

    The fixed panel that most studies use, and the baseline of the live experiments in Gisselbrecht's thesis.
    """

    name = "static"

    class Params(Parameters, frozen=True):
        accounts: Annotated[str | list[str], Meta(description="The ids to follow, separated by commas.")] = ""
        opening_hours: Annotated[
            Positive, Meta(description="Without a list, how long to listen at random before fixing one.")
        ] = 24.0

    earned = PerAccount()  # in the opening period, whether followed or sampled
    standing = PerAccount()  # the order of the panel; accounts met after the opening have 0

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        listed = params.accounts.split(",") if isinstance(params.accounts, str) else params.accounts
        self._listed = {account.strip().removeprefix("@").lower() for account in listed} - {""}
        self._opening = 0 if self._listed else math.ceil(params.opening_hours * 3600 / setup.window_seconds)
        if len(self._listed) > setup.k:
            raise EarshotError(
                f"The policy static was given {len(self._listed):,} accounts, but k is {setup.k:,}. "
                "Shorten the list or raise --k."
            )

    def add(self, accounts: Sequence[str]) -> None:
        start = self.size
        super().add(accounts)
        if self._listed:
            self.standing[start:] = [account.lower() in self._listed for account in accounts]

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        if self.t <= self._opening:
            self.earned[feedback.followed] += feedback.rewards
            self.earned[feedback.sampled] += feedback.sampled_rewards
        if self.t == self._opening:
            # Ties are drawn once, here, so that the panel never changes afterwards.
            self.standing[np.lexsort((rng.random(self.size), self.earned))] = np.arange(1, self.size + 1)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        if self._listed:
            return np.where(self.standing > 0, 1.0, -np.inf)
        if self.t <= self._opening:
            return rng.random(self.size)
        # Slots that the opening left empty go to the first accounts met afterwards.
        return np.where(self.standing > 0, self.standing, -np.arange(self.size))
