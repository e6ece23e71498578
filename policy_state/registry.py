"""Find policies by name: those in `policy_state.policies`, and other packages' entry points."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec

from policy_state import policies
from policy_state.arrays import as_builtins
from policy_state.errors import EarshotError
from policy_state.policy import Parameters, Policy
from policy_state.rules import Setup

ENTRY_POINT_GROUP = "earshot.policies"


# The modules that hold several policies. Only the module of the policy asked for is imported, as some need SciPy.
_BUILT_IN = {
    "simple": "random static latest-search recent-leaders snowball",
    "schedules": "schedule round-robin by-rate",
    "indices": "epsilon-greedy cucb cucbv ucb-delta moss discounted-ucb sliding-window-ucb good-ucb",
    "kl": "kl-ucb empirical-kl-ucb markov-kl-ucb",
    "bayesian": "bayes-ucb thompson",
    "linear": "linucb oful linear-thompson glm-ucb gp-ucb",
    "profiles": "samp-linucb hidden-linucb",
    "recurrent": "relational-ts state-ts",
}


@cache
def _built_in_modules() -> dict[str, str]:
    """The module of each policy. One that is not listed above holds one policy, and is named after it."""
    modules = {module.name for module in pkgutil.iter_modules(policies.__path__)} - {"frames"}
    return {name: module for module in modules for name in _BUILT_IN.get(module, module.replace("_", "-")).split()}


def policy_names() -> list[str]:
    """Every policy that `Rules` accepts, other packages' included.

    >>> {"hybrid", "recent-leaders"} <= set(policy_names())
    True
    """
    return sorted({*_built_in_modules(), *entry_points(group=ENTRY_POINT_GROUP).names})


def policy_type(name: str) -> type[Policy]:
    candidates: list[Any]
    if module := _built_in_modules().get(name):
        candidates = list(vars(importlib.import_module(f"{policies.__name__}.{module}")).values())
    else:
        candidates = [entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP, name=name)]
    for candidate in candidates:
        if isinstance(candidate, type) and issubclass(candidate, Policy) and getattr(candidate, "name", "") == name:
            return candidate
    raise EarshotError(f"There is no policy named {name!r}. Choose from: {', '.join(policy_names())}.")


def summary_of(name: str) -> str:
    """The first paragraph of a policy's docstring."""
    return " ".join((inspect.getdoc(policy_type(name)) or "").partition("\n\n")[0].split())


def read_parameters(name: str, values: Mapping[str, Any]) -> Parameters:
    """Check `values`, which may be strings from the command line, against the policy's parameters."""
    schema = policy_type(name).Params
    try:
        return msgspec.convert(as_builtins(dict(values)), schema, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(schema.__struct_fields__) or "none"
        raise EarshotError(f"Bad parameter for the policy {name}: {error}. Its parameters: {known}.") from None


def default_parameters(name: str, reward: str) -> dict[str, Any]:
    """Those that the reward calls for: a count has no upper bound, which some policies assume by default."""
    return dict(policy_type(name).for_counts) if reward == "count" else {}


def make_policy(name: str, setup: Setup, params: Mapping[str, Any] | None = None) -> Policy:
    return policy_type(name)(read_parameters(name, default_parameters(name, setup.reward) | dict(params or {})), setup)
