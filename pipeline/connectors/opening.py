"""Open a study's source, and refuse a study that asks more of it than it can hear."""

from contextlib import closing
from typing import Any

from msgspec.structs import replace

from pipeline.config.study import Study
from pipeline.connectors.registry import open_source
from pipeline.connectors.source import Source, SourceContext
from policy_state.errors import EarshotError


def context_of(study: Study, resume_at: int | None = None, **more: Any) -> SourceContext:
    return SourceContext(
        study=study.name,
        k=study.k,
        window_seconds=study.window_seconds,
        sample_rate=study.sample_rate,
        sample_unit=study.sample_unit,
        seed=study.seed,
        run=study.out,
        folder=study.folder,
        resume_at=resume_at,
        hears=study.hears,
        daily_posts=study.daily_posts,
        **more,
    )


def source_of(study: Study, context: SourceContext | None = None) -> Source:
    source = open_source(study.source, context or context_of(study))
    if not source.sees_everyone and (study.sample_rate or study.discover in ("active", "topic")):
        source.close()
        wanted = "a sample_rate" if study.sample_rate else f'discover = "{study.discover}"'
        raise EarshotError(
            f"This source hears only followed accounts, so it does not allow {wanted}. "
            "Remove that and give seeds or a pilot, or use a source that sees everyone."
        )
    return source


def as_heard(study: Study) -> Study:
    """The study with `hears` as its source settles it, so that the policy never waits for replies that cannot come."""
    with closing(source_of(study)) as source:
        if study.hears == "all" and source.hears == "own":
            raise EarshotError(
                'As it is set up, this source delivers only what followed accounts write. Remove hears = "all", '
                "or set the source to deliver what they receive too."
            )
        return replace(study, hears=study.hears or source.hears)
