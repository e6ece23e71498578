"""What a user can say about files that cannot speak for themselves."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

DateOrder = Literal["dmy", "mdy", "ymd"]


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
