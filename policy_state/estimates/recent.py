"""A memory of the latest windows' plays."""

from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows, no_floats, no_rows
from policy_state.policy import Policy, Setup


class RecentPlays(Policy):
    """Keeps a row, a reward and a window number for each remembered play, oldest first."""

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.recent_rows, self.recent_rewards, self.recent_times = no_rows(), no_floats(), no_rows()

    def remember(self, rows: Rows, rewards: Floats, windows: int) -> tuple[Rows, Floats]:
        """Add this window's plays, and drop and return those that are no longer in the last `windows`."""
        cut = np.searchsorted(self.recent_times, self.t - windows, side="right")
        expired = self.recent_rows[:cut], self.recent_rewards[:cut]
        self.recent_rows = np.concatenate([self.recent_rows[cut:], rows])
        self.recent_rewards = np.concatenate([self.recent_rewards[cut:], rewards])
        self.recent_times = np.concatenate([self.recent_times[cut:], np.full(len(rows), self.t)])
        return expired

    def renumber(self, new_rows: Rows) -> None:
        super().renumber(new_rows)
        moved = new_rows[self.recent_rows]
        kept = moved >= 0
        self.recent_rows = moved[kept]
        self.recent_rewards, self.recent_times = self.recent_rewards[kept], self.recent_times[kept]
