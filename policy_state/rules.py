"""The rules of a study: everything that a listener's choices depend on, apart from what it hears.

Each is declared once, as a field of `Rules`. Its flag, study-file key and Python keyword follow from that.
"""

import dataclasses
import math
from enum import IntEnum
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from policy_state.arrays import as_builtins
from policy_state.errors import EarshotError
from policy_state.feedback import MESSAGE_KINDS

MAX_K = 40_000  # a control message must hold the whole set

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Changes(IntEnum):
    """When a rule may change. Each level allows all that the ones before it do."""

    NEVER = 0  # what was learned would mean nothing under another value
    AT_WARM_START = 1  # when a new study starts from an earlier run's policy
    BY_AMENDMENT = 2  # while a study runs


def _rule(changes: Changes, description: str | None = None, *, key: str | None = None) -> Meta:
    """Users can set a rule that has a description. They call it by `key`, or else by its name."""
    return Meta(description=description, extra={"changes": changes, "key": key})


def in_methods(sentence: str) -> Meta:
    """Annotates a setting with what a Methods paragraph says when it is not at its default.

    `{}` stands for its value, and `{%}` for that as a percentage.

    >>> class Chirps(msgspec.Struct):
    ...     wood: Annotated[str | None, in_methods("The log was kept in {}.")] = None
    """
    return Meta(extra={"methods": sentence})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """The facts of a study that a policy may depend on, as `self.setup`. Each is the rule of the same name.

    >>> Rules(k=5, window_seconds=600, stay_seconds=3600).setup().stay
    6
    """

    k: int
    dimensions: int = 0
    window_seconds: int = 900
    weights: tuple[float, ...] = (0.1, 0.0, 0.0, 0.1, 0.1)  # those in force, given the reward and what is heard
    reward: str = "topic"
    hears: str = "all"
    daily_posts: int | None = None
    stay: int = 1  # in windows
    search_every_seconds: int = 0
    random_share: float = 0.0
    page: int | None = None
    deadline_seconds: int = 0


class Rules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a `Listener`. A value that cannot work raises `EarshotError` at once.

    >>> Rules(k=20, policy="kl-ucb").window_seconds
    900
    >>> Rules(k=20, known_limit=10)
    Traceback (most recent call last):
    policy_state.errors.EarshotError: known_limit is 10; it must be at least twice k.
    """

    k: Annotated[int, Meta(ge=1, le=MAX_K), _rule(Changes.BY_AMENDMENT, "How many accounts may be followed at once.")]
    policy: Annotated[str, _rule(Changes.NEVER, "How to choose them; see `earshot policies`.")] = "hybrid"
    params: Annotated[
        dict[str, Any],
        in_methods("The policy was given {}."),
        _rule(Changes.NEVER, "A parameter of the policy. Repeatable.", key="set"),
    ] = {}
    seed: Annotated[_Count, _rule(Changes.AT_WARM_START, "Fixes every random choice.")] = 0
    window_seconds: Annotated[
        _Positive, _rule(Changes.NEVER, "How long each follow set lasts: 100s, 15m, 1h or 1d.")
    ] = Setup.window_seconds
    dimensions: Annotated[_Count, _rule(Changes.NEVER)] = 0  # of a context; 0 without a model
    reward: Annotated[
        Literal["topic", "count", "activity", "novelty"],
        _rule(
            Changes.NEVER, "What earns: on-topic messages, weighted or counted; any writing; or new links and texts."
        ),
    ] = "topic"
    weights: Annotated[
        tuple[float, ...],
        in_methods("The kinds of message had their usual weights, but for {}."),
        _rule(Changes.BY_AMENDMENT, f"The weight of a kind of message: {', '.join(MESSAGE_KINDS)}."),
    ] = Setup.weights
    discover: Annotated[
        Literal["active", "interactions", "topic"],
        _rule(Changes.AT_WARM_START, "Candidates: anyone who writes, those met (in a live study), or anyone on topic."),
    ] = "active"
    newcomers: Annotated[
        _Count | None,
        in_methods("At most {} of the accounts met in a window became candidates."),
        _rule(Changes.AT_WARM_START, "Most accounts met per window to admit. Default: k/5."),
    ] = None
    max_accounts: Annotated[
        _Positive | None,
        in_methods("Only the first {} accounts discovered were candidates."),
        _rule(Changes.AT_WARM_START, "Consider only the first so many accounts discovered."),
    ] = None
    known_limit: Annotated[
        _Positive,
        in_methods("Past {} candidates, the least promising tenth was dropped."),
        _rule(Changes.AT_WARM_START, "Past this many known accounts, the least promising tenth is evicted."),
    ] = 2_000_000
    sample_rate: Annotated[
        _Share, _rule(Changes.AT_WARM_START, "Chance that the policy is also shown an unfollowed account's window.")
    ] = 0.0
    sample_unit: Annotated[
        Literal["account", "message"],
        _rule(Changes.AT_WARM_START, "What the sample draws: an account's whole window, or single messages."),
    ] = "account"
    random_share: Annotated[
        _Share,
        in_methods("We filled {%} of the slots with known accounts drawn at random."),
        _rule(Changes.BY_AMENDMENT, "Share of the k kept for random accounts, to estimate what is missed."),
    ] = 0.0
    hears: Annotated[
        Literal["all", "own"],
        _rule(Changes.AT_WARM_START, "What is delivered: what followed accounts write and receive, or only write."),
    ] = "all"
    daily_posts: Annotated[
        _Positive | None,
        in_methods("Delivery stopped after {} posts in a UTC day."),
        _rule(Changes.BY_AMENDMENT, "The budget: most messages delivered in a UTC day."),
    ] = None
    stay_seconds: Annotated[
        _Count,
        in_methods("An account that the policy chose was followed for at least {}."),
        _rule(Changes.AT_WARM_START, "The least time for which a chosen account is followed, as in 6h."),
    ] = 0
    search_every_seconds: Annotated[
        _Count,
        in_methods("Every {}, a search for the topic showed the policy who had written on it."),
        _rule(Changes.AT_WARM_START, "Search for the topic this often, as in 7d, to find who writes on it."),
    ] = 0
    page: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        in_methods("A slot was one request, which brought an account's newest {} messages."),
        _rule(Changes.NEVER, "Poll: a slot is one request, which brings so many of an account's newest messages."),
    ] = None
    deadline_seconds: Annotated[
        _Count,
        in_methods("An on-topic post counted only if it was caught within {}."),
        _rule(Changes.BY_AMENDMENT, "Where sources are polled, what counts is an item caught within this time."),
    ] = 0

    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            try:
                msgspec.convert(as_builtins(value), field.type)
            except msgspec.ValidationError as error:
                raise EarshotError(f"{field.name} cannot be {value!r}: {error}.") from None
        if len(self.weights) != len(MESSAGE_KINDS) or not all(0 <= weight < math.inf for weight in self.weights):
            raise EarshotError(f"weights must give 0 or more to each of {', '.join(MESSAGE_KINDS)}.")
        if self.known_limit < 2 * self.k:  # an eviction must leave the follow set, and others to choose from
            raise EarshotError(f"known_limit is {self.known_limit}; it must be at least twice k.")

    def setup(self) -> Setup:
        """The part of the rules that a policy is told."""
        weights = (1.0,) * len(MESSAGE_KINDS) if self.reward == "count" else tuple(self.weights)
        facts: dict[str, Any] = msgspec.structs.asdict(self) | {
            "weights": weights if self.hears == "all" else (*weights[:3], 0.0, 0.0),
            "stay": max(1, math.ceil(self.stay_seconds / self.window_seconds)),
        }
        return Setup(**{field.name: facts[field.name] for field in dataclasses.fields(Setup)})


def changeable(when: Changes) -> tuple[str, ...]:
    """The names of the rules that may change at that point."""
    fields = msgspec.structs.fields(Rules)
    return tuple(field.name for field in fields if get_args(field.type)[-1].extra["changes"] >= when)
