"""The day's budget: count the posts that are delivered, and say until when there may be no more."""

from transforms.posts import MICROSECONDS

_DAY = 86_400 * MICROSECONDS


class DailyBudget:
    """Counts the posts of each UTC day, even without a limit, since an amendment may set one at any hour."""

    def __init__(self, limit: int | None, moment: int, delivered: int) -> None:
        self.limit = limit
        self._day, self._delivered = moment // _DAY, delivered

    def delivered(self, moment: int) -> int:
        """The posts counted so far in the day of this moment. A late post counts in the day that has begun."""
        return self._delivered if moment // _DAY <= self._day else 0

    def is_spent(self, moment: int) -> bool:
        return self.limit is not None and self.delivered(moment) >= self.limit

    def reopens(self, moment: int) -> int:
        """The next midnight if the budget is spent, and otherwise this very moment."""
        return (self._day + 1) * _DAY if self.is_spent(moment) else moment

    def spend(self, moment: int) -> None:
        self._delivered = self.delivered(moment) + 1
        self._day = max(self._day, moment // _DAY)
