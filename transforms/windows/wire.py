"""The JSON messages on a study's topics. Their schemas, under docs/schemas, are generated from these classes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from transforms.polling import Request

MAX_PAYLOAD_BYTES = 1 << 20
BUDGET_SPENT = "the daily budget"  # how the cause of a pause begins, which once was all that marked it

Version = Literal[1]
Window = Annotated[int, Meta(ge=0, lt=2**40, description="Seconds since the Unix epoch, divided by the window's.")]
Time = Annotated[int, Meta(ge=0, lt=2**57, description="Microseconds since the Unix epoch, on the source's clock.")]
Why = Literal["followed", "sampled", "matched", "history", "notice", "late", "oversize"]


class RecordKey(Struct, frozen=True, kw_only=True):
    """The key of every record on the posts topic."""

    format_version: Version = 1
    type: Annotated[
        Literal["payload", "active", "seal", "order"],
        Meta(
            description="The value is the platform's payload, a JSON list of accounts that wrote, a seal or an order."
        ),
    ]
    window: Window
    serial: Annotated[int, Meta(ge=0, lt=2**62, description="Distinct within the window; a resend keeps it.")] = 0
    why: Annotated[
        Why,
        Meta(
            description="matched: on topic, by anyone. history: from before its author was followed. "
            "oversize: cut short, as it exceeded 1 MiB. "
            "late: an older way to say `late`, which leaves the reason untold."
        ),
    ] = "followed"
    late: Annotated[bool, Meta(description="Its own window was already sealed, so it earns nothing.")] = False
    time: Time | None = None
    text: Annotated[str | None, Meta(description="The original's text, for a repost that carries none.")] = None
    attached: Annotated[
        str | None, Meta(description="More text for the topic that the payload lacks, such as a quoted post's.")
    ] = None
    attached_from: Annotated[
        list[str] | None,
        Meta(description="Whose words those are, so that they can be erased: posts' ids, and their authors' after @."),
    ] = None


class Watched(Struct, frozen=True):
    """Accounts that were all really delivered during the same spans of a window."""

    accounts: list[str]
    spans: list[tuple[Time, Time]]


class Gap(Struct, frozen=True):
    """An interruption within a window."""

    start: Time
    end: Time
    cause: str
    lost: Annotated[bool, Meta(description="False if posts were only delayed.")] = True
    paused: Annotated[bool, Meta(description="Delivery was stopped on purpose, as the day's budget was spent.")] = False

    def __post_init__(self) -> None:
        if self.cause.startswith(BUDGET_SPENT):
            force_setattr(self, "paused", True)


class Seal(Struct, frozen=True, kw_only=True):
    """Written to every partition once all of a window's records are acknowledged. No window is skipped."""

    format_version: Version = 1
    window: Window
    window_seconds: Annotated[int, Meta(ge=1)]
    partition: Annotated[int, Meta(ge=0, description="The one that this copy is on.")] = 0
    partitions: Annotated[int, Meta(ge=1)]
    count: Annotated[int, Meta(ge=0, description="The window's records on all partitions, seals aside.")] = 0
    watched: list[Watched] = []
    requests: Annotated[list[Request], Meta(description="Where sources are polled, in place of `watched`.")] = []
    gaps: list[Gap] = []
    sample_rate: Annotated[float, Meta(ge=0, le=1)] = 0.0
    delivered: Annotated[
        int, Meta(ge=0, description="Posts delivered, sampled ones too, in the UTC day in which the window ends.")
    ] = 0
    sealed_at: Annotated[
        int,
        Meta(
            ge=0,
            lt=2**47,
            description="This record's Kafka timestamp, in milliseconds. No later record has a smaller one.",
        ),
    ]
    opening: Annotated[bool, Meta(description="The empty window before a study's first, which asks for a set.")] = False
    final: Annotated[bool, Meta(description="The connector is stopping on purpose.")] = False


class Control(Struct, frozen=True, kw_only=True):
    """The whole follow set for a window. Apply it on arrival, unless one for the same or a later window was."""

    format_version: Version = 1
    run: Annotated[str, Meta(description="The study's name.")]
    window: Window
    accounts: list[str]
    amendment: Annotated[str | None, Meta(description="The id of the latest amendment in force.")] = None


class WindowStats(Struct, frozen=True, kw_only=True):
    """A closed window's counts and times, from which the archiver keeps the run's summary."""

    opening: bool = False
    final: bool = False
    sealed_at: int = 0
    requested: int = 0
    applied: int = 0
    duplicates: int = 0
    skipped: int = 0
    last_event: Time | None = None


class Result(Struct, frozen=True, kw_only=True):
    """One part of a closed window's rows. A window may be sent again; take any one attempt's parts, all of them."""

    format_version: Version = 1
    run: str
    window: Annotated[Window | None, Meta(description="Null for rejected records that belong to no open window.")]
    attempt: Annotated[str, Meta(description="A checksum of all the parts.")]
    part: int
    parts: int
    outcome: WindowStats
    tables: Annotated[dict[str, bytes], Meta(description="Rows for the run directory, as Arrow IPC streams.")]
