"""Find the source that a study or a run names, and open it if it can hear what the study asks for."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pipeline.config.keys import from_keys
from pipeline.config.study import Study, read_study
from pipeline.connectors.source import Links, Source, SourceContext, SourceSettings, rules_told
from pipeline.store.upgrade import source_today
from policy_state.errors import EarshotError

DEFAULT_SOURCE = "bluesky"  # for the commands that are not told of one

_GROUP = "earshot.sources"
# Each source's settings, named as an entry point would. Their module also has `open_source(settings, context)`.
_SOURCES = {
    "bluesky": "pipeline.connectors.bluesky:BlueskySettings",
    "x": "pipeline.connectors.x:XSettings",
    "feeds": "pipeline.connectors.feeds:FeedSettings",
    "mastodon": "pipeline.connectors.mastodon:MastodonSettings",
    "kafka": "pipeline.connectors.kafka:TopicSettings",
    "recording": "pipeline.connectors.recording:RecordingSettings",
    "external": "pipeline.connectors.external:ExternalSettings",
}


def load_study(path: str) -> Study:
    """Read a study file, and check its [source] table against that source's settings."""
    study = read_study(path, settings_type)
    if (page := settings_type(study.source["type"]).page) is None:
        if study.rules.page and study.source["type"] != "external":
            raise EarshotError(f"{path}: page is for sources that must be asked, such as feeds. Remove it.")
        return study
    return study.but(page=study.rules.page or page)


def settings_type(name: object) -> type[SourceSettings]:
    """The class of a source's [source] table."""
    return _find(name)[0]


def settings_in(table: Mapping[str, Any]) -> SourceSettings:
    """A [source] table as its source's settings."""
    return from_keys(settings_type(table.get("type")), source_today(table))


def platform_of(name: object) -> type[SourceSettings]:
    """What is known of a run's source. A replay's, or one whose package is missing or broken, is the plain base."""
    try:
        return settings_type(name) if name else SourceSettings
    except EarshotError:
        return SourceSettings


def links_for(name: object, formats: Collection[str]) -> Links:
    """The links that fit a run from this source, or a replay of files in these formats."""
    fitting = []
    for each in _known():
        links = platform_of(each).links
        is_replayed = formats and all(format.startswith(tuple(links.formats)) for format in formats)
        if links.anywhere or is_replayed or each == name:
            fitting.append(links)
    fitting.sort(key=lambda links: not links.anywhere)
    return Links(
        [pair for each in fitting for pair in each.accounts], [pair for each in fitting for pair in each.posts]
    )


def open_source(table: Mapping[str, Any], context: SourceContext) -> Source:
    """Make the source that a [source] table describes. Nothing is contacted yet."""
    return _find(table.get("type"))[1](settings_in(table), context)


def _known() -> dict[str, str]:
    """Other packages add their sources as entry points, but cannot replace Earshot's."""
    return _installed(*sys.path) | _SOURCES


@cache
def _installed(*_path: str) -> dict[str, str]:
    """Read once for each module path, since it opens a file of every package there."""
    return {point.name: point.value for point in entry_points(group=_GROUP)}


def _find(name: object) -> tuple[type[SourceSettings], Callable[[Any, SourceContext], Source]]:
    """A source's settings and opener."""
    known = _known()
    name = {known_name.lower(): known_name for known_name in known}.get(str(name).lower(), name)
    if not isinstance(name, str) or name not in known:
        raise EarshotError(f"The source's type is {name!r}; it must be one of: {', '.join(sorted(known))}.")
    try:
        settings = pkgutil.resolve_name(known[name])
        opener = importlib.import_module(known[name].partition(":")[0]).open_source
    except Exception as error:  # another package's import can fail in any way
        raise EarshotError(f"The source {name} ({known[name]}) cannot be loaded: {error!r}.") from error
    if (
        not (isinstance(settings, type) and issubclass(settings, SourceSettings))
        or settings.__struct_config__.tag != name
    ):
        raise EarshotError(f'The source {name} ({known[name]}) must be a subclass of SourceSettings with tag="{name}".')
    return settings, opener


def context_of(study: Study, resume_at: int | None = None, **more: Any) -> SourceContext:
    told = rules_told(study.rules) | more
    return SourceContext(study=study.name, run=study.out, folder=study.folder, resume_at=resume_at, **told)


def source_of(study: Study, context: SourceContext | None = None) -> Source:
    """Open a study's source, unless it cannot hear what the study asks for."""
    source = open_source(study.source, context or context_of(study))
    if not source.sees_everyone and (study.rules.sample_rate or study.rules.discover in ("active", "topic")):
        source.close()
        wanted = "a sample_rate" if study.rules.sample_rate else f'discover = "{study.rules.discover}"'
        raise EarshotError(
            f"This source hears only followed accounts, so it does not allow {wanted}. "
            "Remove that and give seeds or a pilot, or use a source that sees everyone."
        )
    if study.rules.search_every_seconds and not source.sees_everyone:
        from pipeline.connectors.searching import require_searchable

        try:
            require_searchable(source, study.topic)
        except EarshotError:
            source.close()
            raise
    return source


def as_heard(study: Study) -> Study:
    """The study with `hears` as its source settles it, so that the policy never waits for replies that cannot come."""
    with closing(source_of(study)) as source:
        if "hears" in study.stated and study.rules.hears == "all" and source.hears == "own":
            raise EarshotError(
                'As it is set up, this source delivers only what followed accounts write. Remove hears = "all", '
                "or set the source to deliver what they receive too."
            )
        return study if "hears" in study.stated else study.but(hears=source.hears)
