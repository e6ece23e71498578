"""The settings that replay and live capture share. Each field is a flag and a key of the study file."""

import math
import re
from typing import Annotated, Any, Literal

from msgspec import Meta

from policy_state.errors import EarshotError
from policy_state.feedback import MESSAGE_KINDS
from policy_state.listener import KNOWN_LIMIT, MAX_K
from policy_state.policy import Setup
from transforms.classify.spec import TopicSpec

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)", re.IGNORECASE)
_LONGEST_WINDOW = 31 * _UNIT_SECONDS["d"]


class Settings(TopicSpec, frozen=True, kw_only=True):
    window: Annotated[str, Meta(description="How long each follow set lasts: 100s, 15m, 1h or 1d.")] = "15m"
    k: Annotated[int, Meta(ge=1, le=MAX_K, description="How many accounts may be followed at once.")] = 50
    policy: Annotated[str, Meta(description="How to choose them; see `earshot policies`.")] = "hybrid"
    set: Annotated[dict[str, Any], Meta(description="A parameter of the policy. Repeatable.")] = {}  # noqa: RUF012
    seed: Annotated[int, Meta(ge=0, description="Fixes every random choice.")] = 0
    reward: Annotated[
        Literal["topic", "count", "activity", "novelty"],
        Meta(description="What earns: on-topic messages, weighted or counted; any writing; or new links and texts."),
    ] = "topic"
    weights: Annotated[
        dict[str, float], Meta(description=f"The weight of a kind of message: {', '.join(MESSAGE_KINDS)}.")
    ] = {}  # noqa: RUF012
    discover: Annotated[
        Literal["active", "interactions", "topic"] | None,
        Meta(description="Candidates: anyone who writes (replay's default), those met (live's), or anyone on topic."),
    ] = None
    keep_matches: Annotated[
        bool, Meta(description="With discover = topic, also store every on-topic message, whoever wrote it.")
    ] = False
    hears: Annotated[
        Literal["all", "own"] | None,
        Meta(description="What is delivered: what followed accounts write and receive (default), or only write."),
    ] = None
    pilot: Annotated[
        str | None, Meta(description="Earlier posts or an earlier run, as evidence of who writes on the topic.")
    ] = None
    daily_posts: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="The budget: most messages delivered in a UTC day.")
    ] = None
    stay: Annotated[
        str | None, Meta(description="The least time for which a chosen account is followed, as in 6h.")
    ] = None
    seeds: Annotated[str | None, Meta(description="A file of accounts to start from, one a line.")] = None
    newcomers: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Most accounts met per window to admit. Default: k/5.")
    ] = None
    sample_rate: Annotated[
        float, Meta(ge=0, le=1, description="Chance that the policy is also shown an unfollowed account's window.")
    ] = 0.0
    sample_unit: Annotated[
        Literal["account", "message"],
        Meta(description="What the sample draws: an account's whole window, or single messages."),
    ] = "account"
    random_share: Annotated[
        float, Meta(ge=0, le=1, description="Share of the k kept for random accounts, to estimate what is missed.")
    ] = 0.0
    max_accounts: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Consider only the first so many accounts discovered.")
    ] = None
    known_limit: Annotated[
        int, Meta(ge=10, description="Past this many known accounts, the least promising tenth is evicted.")
    ] = KNOWN_LIMIT

    def __post_init__(self) -> None:
        if self.known_limit < 2 * self.k:
            raise EarshotError(f"known_limit is {self.known_limit}; it must be at least twice k.")
        for kind, weight in self.weights.items():
            if kind not in MESSAGE_KINDS or not 0 <= weight < math.inf:
                raise EarshotError(f"weights: {kind}={weight} must give 0 or more to {', '.join(MESSAGE_KINDS)}.")
        if self.keep_matches and self.discover != "topic":
            raise EarshotError('keep_matches needs discover = "topic", which shows every on-topic message.')
        seconds_in(self.window)
        if self.stay is not None:
            seconds_in(self.stay, "stay")

    @property
    def window_seconds(self) -> int:
        return seconds_in(self.window)

    @property
    def stay_seconds(self) -> int:
        return 0 if self.stay is None else seconds_in(self.stay, "stay")

    @property
    def weight_per_kind(self) -> tuple[float, ...]:
        return tuple(self.weights.get(kind, usual) for kind, usual in zip(MESSAGE_KINDS, Setup.weights, strict=True))


def seconds_in(length: str, setting: str = "window") -> int:
    """A length of time as people write it, such as 15m."""
    match = _DURATION.fullmatch(length.strip())
    if match is None:
        raise EarshotError(f"The {setting} {length!r} needs a number and a unit, as in 100s, 15m, 1h or 1d.")
    seconds = round(float(match[1]) * _UNIT_SECONDS[match[2][0].lower()], 6)
    if not (1 <= seconds <= _LONGEST_WINDOW and seconds.is_integer()):
        raise EarshotError(f"The {setting} {length!r} must be a whole number of seconds, from 1s to 31d.")
    return int(seconds)
