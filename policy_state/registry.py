"""Find policies by name: those in `policy_state.policies`, and other packages' entry points."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec

from policy_state import policies
from policy_state.arrays import as_builtins
from policy_state.errors import EarshotError
from policy_state.policy import Parameters, Policy, Setup

ENTRY_POINT_GROUP = "earshot.policies"


@cache
def _built_in_modules() -> dict[str, str]:
    """Each module is named after its policy, so only the one asked for is imported."""
    return {
        module.name.replace("_", "-"): f"{policies.__name__}.{module.name}"
        for module in pkgutil.iter_modules(policies.__path__)
    }


def policy_names() -> list[str]:
    return sorted({*_built_in_modules(), *entry_points(group=ENTRY_POINT_GROUP).names})


def policy_type(name: str) -> type[Policy]:
    candidates: list[Any]
    if name in _built_in_modules():
        candidates = list(vars(importlib.import_module(_built_in_modules()[name])).values())
    else:
        candidates = [entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP, name=name)]
    for candidate in candidates:
        if isinstance(candidate, type) and issubclass(candidate, Policy) and getattr(candidate, "name", "") == name:
            return candidate
    raise EarshotError(f"There is no policy named {name!r}. Choose from: {', '.join(policy_names())}.")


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
