"""Find and open the source that a study file names."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import msgspec

from pipeline.config.study import Study, read_study
from pipeline.connectors.source import Source, SourceContext, SourceSettings
from policy_state.errors import EarshotError

# Each source's settings. Their module also has `open_source(settings, context)`.
_SOURCES = {
    "bluesky": "pipeline.connectors.bluesky:BlueskySettings",
    "x": "pipeline.connectors.x:XSettings",
    "kafka": "pipeline.connectors.kafka.source:TopicSettings",
    "recording": "pipeline.connectors.recording:RecordingSettings",
    "external": "pipeline.connectors.external:ExternalSettings",
}


def load_study(path: str) -> Study:
    """Read a study file, and check its [source] table against that source's settings."""
    return read_study(path, settings_type)


def settings_type(name: object) -> type[SourceSettings]:
    if not isinstance(name, str) or name not in _SOURCES:
        raise EarshotError(f"The source's type is {name!r}; it must be one of: {', '.join(_SOURCES)}.")
    settings: type[SourceSettings] = pkgutil.resolve_name(_SOURCES[name])
    return settings


def open_source(table: Mapping[str, Any], context: SourceContext) -> Source:
    settings = msgspec.convert(table, settings_type(table.get("type")), strict=False)
    source: Source = importlib.import_module(_SOURCES[table["type"]].partition(":")[0]).open_source(settings, context)
    return source


def source_of(study: Study, resume_at: int | None = None) -> Source:
    context = SourceContext(
        study=study.name,
        k=study.k,
        window_seconds=study.window_seconds,
        sample_rate=study.sample_rate,
        seed=study.seed,
        run=study.out,
        folder=study.folder,
        resume_at=resume_at,
    )
    source = open_source(study.source, context)
    if not source.sees_everyone and (study.sample_rate or study.discover == "active"):
        source.close()
        raise EarshotError(
            'This source hears only followed accounts, so it allows neither a sample_rate nor discover = "active".'
        )
    return source
