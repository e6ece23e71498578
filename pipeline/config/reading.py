"""How recordings are read: what files cannot say for themselves, and which part of them to replay."""

from datetime import UTC, datetime
from typing import Annotated

import msgspec
from msgspec import Meta

from policy_state.errors import EarshotError
from transforms.parse.times import DateOrder


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    columns: Annotated[
        dict[str, str],
        Meta(description="Which of a table's columns holds what, as in author=Who,time=Sent; NAME= ignores one."),
    ] = {}
    date_order: Annotated[
        DateOrder | None, Meta(description="How to read a date such as 01/02/2024, where the file cannot settle it.")
    ] = None
    timezone: Annotated[str, Meta(description="The zone of times that name none, such as Europe/Paris.")] = "UTC"
    encoding: Annotated[str | None, Meta(description="The encoding of files that are not Unicode, such as cp1252.")] = (
        None
    )


class ReplayOptions(ReadOptions, frozen=True, kw_only=True):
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
