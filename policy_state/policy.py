"""The interface of a policy: learn from a window, choose the next k."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from policy_state.arrays import Floats, Rows, no_rows, one_thread, top_k
from policy_state.errors import EarshotError
from policy_state.feedback import Feedback, Pilot
from policy_state.rules import Setup


class Parameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of each policy's settable parameters. Annotate fields with `msgspec.Meta` for bounds and help.

    >>> from typing import Annotated
    >>> class Params(Parameters, frozen=True):
    ...     speed: Annotated[float, msgspec.Meta(gt=0, le=1, description="How fast to forget.")] = 0.1
    >>> Params(speed=0.5)
    Params(speed=0.5)
    """


class PerAccount:
    """Declares an array with a row per account, which the policy then grows, compacts and saves.

    `fill` is a newcomer's value and `shape` that of one row; both may be functions of the policy. `Policy` has an
    example.
    """

    def __init__(
        self,
        fill: float | Callable[[Any], Any] = 0.0,
        *,
        shape: Callable[[Any], tuple[int, ...]] = lambda policy: (),
        dtype: DTypeLike = np.float64,
    ) -> None:
        self.fill = fill if callable(fill) else lambda policy: fill
        self.shape, self.dtype = shape, dtype

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, policy: "Policy", owner: type | None = None) -> NDArray[Any]:
        return policy._buffers[self.name][: policy.size]

    def __set__(self, policy: "Policy", values: Any) -> None:
        policy._buffers[self.name][: policy.size] = values


@cache
def _declared_columns(policy_type: type) -> dict[str, PerAccount]:
    members = {name: value for base in reversed(policy_type.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if isinstance(value, PerAccount)}


class Policy(ABC):
    """Chooses k of a growing set of accounts, which it knows only as rows 0 to `size` - 1.

    Each window the caller runs `see`, `reserve`, `choose`, `add` and `learn`, in that order. A subclass writes `score`
    and usually `update`. Its state is its `PerAccount` arrays and its public attributes, which must be arrays or
    numbers; names that start with an underscore are constants or caches, and are not saved. All randomness comes from
    the generator passed in.

    >>> class Latest(Policy):
    ...     name = "latest"
    ...     reward = PerAccount()
    ...
    ...     def update(self, feedback, rng):
    ...         self.reward[feedback.followed] = feedback.rewards
    ...
    ...     def score(self, window, rng):
    ...         return self.reward.copy()
    >>> policy, rng = Latest(Parameters(), Setup(k=1)), np.random.default_rng(0)
    >>> policy.add(["ada", "bob"])
    >>> policy.learn(Feedback(window=0, followed=np.array([1]), rewards=np.array([0.5])), rng)
    >>> policy.choose(1, 1, rng)
    (array([1]), array([0. , 0.5]))
    """

    name: ClassVar[str]
    Params: ClassVar[type[Parameters]] = Parameters
    needs_contexts: ClassVar[bool] = False
    uses_contexts: ClassVar[bool] = False  # takes them when there is a model, but can do without
    uses_items: ClassVar[bool] = False
    account_limit: ClassVar[int | None] = None
    for_counts: ClassVar[Mapping[str, Any]] = {}  # the default parameters that differ when rewards are counts

    def __init__(self, params: Any, setup: Setup) -> None:
        if self.needs_contexts and not setup.dimensions:
            raise EarshotError(f"The policy {self.name} needs contexts. Pass --model, made by `earshot train`.")
        self.params = params
        self.setup = setup
        self.size = 0
        self.t = 1  # the number of the coming window, from 1
        self.context_rows: Rows = no_rows()
        self.contexts: Floats = np.empty((0, setup.dimensions))
        self._reserved = no_rows()
        self._columns = _declared_columns(type(self))
        self._buffers = {name: np.empty((0, *col.shape(self)), col.dtype) for name, col in self._columns.items()}

    @abstractmethod
    def score(self, window: int, rng: np.random.Generator) -> Floats:
        """A score per account for the coming window: higher is better, and -inf is "never"."""

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:  # noqa: B027 (optional)
        """Take in one window. `contexts` still holds those that the choice was made with."""

    def choose(self, k: int, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        """The rows to follow, and every account's score. Choosing never changes the state."""
        with one_thread(self):
            scores = self.score(window, rng)
        return top_k(scores, k, rng), scores

    def reserve(self, rows: Rows) -> None:
        """Note the rows that the coming window follows in any case. The k of `choose` includes them."""
        self._reserved = rows

    def prime(self, pilot: Pilot) -> None:  # noqa: B027 (optional)
        """Take in past messages: a pilot's before the study, or a search's during it. Their accounts are known."""

    def discount(self) -> None:  # noqa: B027 (optional)
        """Trust less what was learned about the topic, because it has changed."""

    def learn(self, feedback: Feedback, rng: np.random.Generator) -> None:
        with one_thread(self):
            self.update(feedback, rng)
        self.t += 1

    def see(self, rows: Rows, contexts: Floats) -> None:
        """Receive the contexts for the coming window. An account seen to write nothing has a row of zeros."""
        self.context_rows, self.contexts = rows, contexts

    def add(self, accounts: Sequence[str]) -> None:
        """Append a row for each newcomer."""
        start, end = self.size, self.size + len(accounts)
        if self.account_limit is not None and end > self.account_limit:
            raise EarshotError(
                f"The policy {self.name} cannot handle more than {self.account_limit:,} accounts, and this study "
                f"has met {end:,}. Run it on a subset with --max-accounts {self.account_limit}."
            )
        for name, column in self._columns.items():
            buffer = self._buffers[name]
            if end > len(buffer):
                grown = np.empty((max(end, 2 * len(buffer)), *buffer.shape[1:]), buffer.dtype)
                grown[:start] = buffer[:start]
                self._buffers[name] = buffer = grown
            buffer[start:end] = column.fill(self)
        self.size = end

    def keep(self, rows: Rows) -> None:
        """Forget all accounts but those in `rows` (ascending), which become rows 0, 1, 2 and so on."""
        new_rows = np.full(self.size, -1)
        new_rows[rows] = np.arange(len(rows))
        self.renumber(new_rows)
        self._buffers = {name: buffer[rows] for name, buffer in self._buffers.items()}
        self.size = len(rows)

    def renumber(self, new_rows: Rows) -> None:
        """Rewrite row numbers held outside `PerAccount` arrays. Forgotten accounts map to -1."""
        moved = new_rows[self.context_rows]
        self.context_rows, self.contexts = moved[moved >= 0], self.contexts[moved >= 0]

    def state(self) -> dict[str, NDArray[Any]]:
        shared = {name: value for name, value in vars(self).items() if name[0] != "_"}
        del shared["params"], shared["setup"]
        return {name: np.asarray(value) for name, value in shared.items()} | {
            name: getattr(self, name) for name in self._columns
        }

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Go on from a stored state. An array that the policy has gained since then starts as for newcomers."""
        for name in self._columns.keys() - state.keys():
            column = self._columns[name]
            self._buffers[name] = np.full((int(state["size"]), *column.shape(self)), column.fill(self), column.dtype)
        for name, array in state.items():
            if name in self._columns:
                self._buffers[name] = array.copy()
            else:
                setattr(self, name, array.item() if array.ndim == 0 else array.copy())
