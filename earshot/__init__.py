"""Earshot from Python: replay and compare policies, open a run, read posts, and apply a topic.

The names in `__all__` are public. Anything slow to import, such as Beam, is loaded by the function that needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from earshot import _shadowing  # noqa: F401 (must come first: it explains why the imports below would fail)
from earshot._commands import compare, open, read, replay, topic
from earshot._results import Run, Topic
from policy_state import (
    Choice,
    EarshotError,
    Feedback,
    Listener,
    Parameters,
    PerAccount,
    Policy,
    Rules,
    Setup,
    policy_names,
)
from policy_state.rules import in_methods

if TYPE_CHECKING:
    from pipeline.config.starter import Starter
    from pipeline.connectors.source import (
        AccountGroup,
        Event,
        Findings,
        Finished,
        Interrupted,
        Links,
        Payload,
        Source,
        SourceContext,
        SourceSettings,
        Tick,
        Watching,
        accounts_of,
    )
    from transforms.posts import Deletion, Post, Profile

__all__ = [  # noqa: RUF022 (in groups)
    "replay",
    "compare",
    "open",
    "read",
    "topic",
    "Run",
    "Topic",
    "EarshotError",
    # The policy library
    "Choice",
    "Feedback",
    "Listener",
    "Parameters",
    "PerAccount",
    "Policy",
    "Rules",
    "Setup",
    "policy_names",
    # For a package that adds a source
    "AccountGroup",
    "Deletion",
    "Event",
    "Findings",
    "Finished",
    "Interrupted",
    "Links",
    "Payload",
    "Post",
    "Profile",
    "Source",
    "SourceContext",
    "SourceSettings",
    "Starter",
    "Tick",
    "Watching",
    "accounts_of",
    "in_methods",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'earshot' has no attribute {name!r}")
    return getattr(importlib.import_module("pipeline.connectors.source"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
