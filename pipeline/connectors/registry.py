"""The sources that a study file can name. Each module has `Settings` and `open_source(settings, surroundings)`."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import msgspec

from pipeline.connectors.source import Source, SourceSettings, Surroundings
from policy_state.errors import EarshotError

_MODULES = {
    "bluesky": "pipeline.connectors.bluesky",
    "x": "pipeline.connectors.x",
    "kafka": "pipeline.connectors.topic",
    "recording": "pipeline.connectors.recording",
    "external": "pipeline.connectors.external",
}


def settings_type(name: object) -> type[SourceSettings]:
    settings: type[SourceSettings] = _module(name).Settings
    return settings


def open_source(table: Mapping[str, Any], surroundings: Surroundings) -> Source:
    module = _module(table.get("type"))
    source: Source = module.open_source(msgspec.convert(table, module.Settings, strict=False), surroundings)
    return source


def _module(name: object) -> ModuleType:
    if not isinstance(name, str) or name not in _MODULES:
        raise EarshotError(f"The source's type is {name!r}; it must be one of: {', '.join(_MODULES)}.")
    return importlib.import_module(_MODULES[name])
