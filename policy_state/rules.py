"""The rules of a study: everything that a listener's choices depend on, apart from what it hears."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from policy_state.arrays import as_builtins
from policy_state.errors import EarshotError
from policy_state.feedback import MESSAGE_KINDS
from policy_state.policy import Setup

MAX_K = 40_000  # a control message must hold the whole set
KNOWN_LIMIT = 2_000_000

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Rules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a `Listener`. A value that cannot work raises `EarshotError` at once."""

    k: Annotated[int, Meta(ge=1, le=MAX_K)]
    policy: str = "hybrid"
    params: dict[str, Any] = {}
    seed: _Count = 0
    window_seconds: _Positive = 900
    dimensions: _Count = 0
    reward: Literal["topic", "count", "activity", "novelty"] = "topic"
    weights: tuple[float, ...] = Setup.weights
    discover: Literal["active", "interactions", "topic"] = "active"
    newcomers: _Count | None = None  # admitted per window through interactions; k/5 if unset
    max_accounts: _Positive | None = None  # stop admitting at this many
    known_limit: _Positive = KNOWN_LIMIT  # evict the least promising past this many
    sample_rate: _Share = 0.0  # asked of the source; each observation says what was really shown
    sample_unit: Literal["account", "message"] = "account"  # whether a draw shows a whole window or one message
    random_share: _Share = 0.0
    hears: Literal["all", "own"] = "all"  # whether what an account receives is delivered, besides what it writes
    daily_posts: _Positive | None = None  # delivery stops after this many messages in a UTC day
    stay_seconds: _Count = 0  # the least time for which the policy's choices are followed

    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            try:
                msgspec.convert(as_builtins(value), field.type)
            except msgspec.ValidationError as error:
                raise EarshotError(f"{field.name} cannot be {value!r}: {error}.") from None
        if len(self.weights) != len(MESSAGE_KINDS) or not all(0 <= weight < math.inf for weight in self.weights):
            raise EarshotError(f"weights must give 0 or more to each of {', '.join(MESSAGE_KINDS)}.")

    def setup(self) -> Setup:
        """The part of the rules that a policy is told, with the weights that are really in force."""
        weights = (1.0,) * len(MESSAGE_KINDS) if self.reward == "count" else tuple(self.weights)
        return Setup(
            k=self.k,
            dimensions=self.dimensions,
            window_seconds=self.window_seconds,
            weights=weights if self.hears == "all" else (*weights[:3], 0.0, 0.0),
            reward=self.reward,
            hears=self.hears,
            daily_posts=self.daily_posts,
            stay=max(1, math.ceil(self.stay_seconds / self.window_seconds)),
        )
