"""The settings that replay and live capture share, and the options of reading recordings."""

from datetime import datetime
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from pipeline.config.keys import FLAT, from_keys, moment_in, with_keys
from policy_state.errors import EarshotError
from policy_state.rules import Rules, in_methods
from transforms.classify.spec import TopicSpec
from transforms.parse.times import DateOrder


class Settings(Struct, frozen=True, kw_only=True):
    """What is on topic, how accounts are chosen, and what a run starts from and keeps."""

    topic: Annotated[TopicSpec, FLAT] = TopicSpec()
    rules: Annotated[Rules, FLAT] = Rules(k=50)  # as they were given; `rules_for` completes them
    keep_matches: Annotated[
        bool,
        in_methods("We also kept every on-topic post, whoever wrote it."),
        Meta(description="With discover = topic, also store every on-topic message, whoever wrote it."),
    ] = False
    pilot: Annotated[
        str | None, Meta(description="Earlier posts or an earlier run, as evidence of who writes on the topic.")
    ] = None
    seeds: Annotated[str | None, Meta(description="A file of accounts to start from, one a line.")] = None

    def __post_init__(self) -> None:
        if self.keep_matches and self.rules.discover != "topic":
            raise EarshotError('keep_matches needs discover = "topic", which shows every on-topic message.')

    @classmethod
    def of(cls, **keys: Any) -> Self:
        """From keys as users write them, such as `keywords=["flood"], window="1h"`."""
        return from_keys(cls, keys)

    def but(self, **keys: Any) -> Self:
        """A copy with some of those keys changed."""
        return with_keys(self, keys)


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
        return moment_in(self.since, "--since"), moment_in(self.until, "--until")
