"""Who takes part in a comparison."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.config.settings import Settings
from policy_state.errors import EarshotError
from policy_state.registry import policy_names, policy_type, read_parameters

BASELINES = ("greedy", "random")


def contenders(listed: Sequence[str], settings: Settings) -> dict[str, Settings]:
    """The settings of each contender, by its label: those listed, and then the baselines.

    An entry is NAME or NAME:PARAMETER=VALUE:..., or `all`. `settings.set` reaches every listed policy that has the
    parameter, and never a baseline.
    """
    labels = [label for entry in listed for label in (policy_names() if entry == "all" else [entry])]
    if not labels or settings.policy != Settings().policy:
        labels.insert(0, settings.policy)
    found, unused = {}, set(settings.set)
    for label in labels:
        if label not in BASELINES:
            name, own = _parse(label)
            fields = policy_type(name).Params.__struct_fields__
            shared = {key: value for key, value in settings.set.items() if key in fields}
            unused -= shared.keys()
            read_parameters(name, shared | own)
            found[label] = replace(settings, policy=name, set=shared | own)
    if unused:
        raise EarshotError(f"--set {min(unused)}: no listed policy has this parameter. See `earshot policies`.")
    return found | {
        "greedy": replace(settings, policy="epsilon-greedy", set={"c": 0}),
        "random": replace(settings, policy="random", set={}),
    }


def _parse(label: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = label.split(":")
    if "=" in name or not all("=" in pair for pair in pairs):
        raise EarshotError(f"--policies {label!r}: write NAME, or NAME:PARAMETER=VALUE as in cucbv:a=1:c=0.01.")
    return name, {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
