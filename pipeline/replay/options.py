"""How recordings are read. None of these changes which accounts a given set of posts leads to."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta

from policy_state.errors import EarshotError
from transforms.readers.options import ReadOptions


class Reading(ReadOptions, frozen=True, kw_only=True):
    since: Annotated[str | None, Meta(description="Leave out posts before this UTC date or time (ISO 8601).")] = None
    until: Annotated[str | None, Meta(description="Leave out posts from this UTC date or time on.")] = None
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Local processes. Default: every core, or one for a small input."),
    ] = None
    batch_size: Annotated[int, Meta(ge=1, description="Posts per block.")] = 100_000

    def period(self) -> tuple[datetime | None, datetime | None]:
        return _moment("since", self.since), _moment("until", self.until)


def _moment(name: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise EarshotError(f"--{name} {text!r} is not a date like 2024-05-31 or 2024-05-31T18:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
