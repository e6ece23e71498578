"""The settings that replay and live capture share."""

from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from pipeline.config.keys import FLAT, from_keys, with_keys
from policy_state.errors import EarshotError
from policy_state.rules import Rules
from transforms.classify.spec import TopicSpec


class Settings(Struct, frozen=True, kw_only=True):
    """What is on topic, how accounts are chosen, and what a run starts from and keeps."""

    topic: Annotated[TopicSpec, FLAT] = TopicSpec()
    rules: Annotated[Rules, FLAT] = Rules(k=50)  # as they were given; `rules_for` completes them
    keep_matches: Annotated[
        bool, Meta(description="With discover = topic, also store every on-topic message, whoever wrote it.")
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
