"""What a run was, in the words that the report and an export's note both use."""

import json
from typing import Any

from pipeline.config.wording import duration, moment
from pipeline.results.rows import rows_of
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary

_TOPIC_SETTINGS = ("keywords", "keywords_file", "model", "topic", "scorer", "describe", "examples", "threshold")
_PATHS = ("keywords_file", "model", "scorer", "examples")


def settings_now(run: RunDirectory, summary: Summary) -> dict[str, Any]:
    changes = rows_of(run, summary, "amendments").to_pylist()
    return summary.settings | {change["setting"]: json.loads(change["after"]) for change in changes}


def facts_of(summary: Summary) -> dict[str, str]:
    """Files appear by name alone, since their folders say who ran the study and where."""
    settings = summary.settings
    topic = {name: settings[name] for name in _TOPIC_SETTINGS if settings.get(name) not in (None, [])}
    topic |= {name: _file_name(topic[name]) for name in _PATHS if name in topic}
    inputs = (f"{_file_name(each.name)} ({each.format}, SHA-256 {each.sha256})" for each in summary.inputs)
    facts = {
        "Source": f"live, from {settings['source']['type']}"
        if "source" in settings
        else "replay of " + "; ".join(inputs),
        "Topic": _listed(topic) or "none",
        "Model checksum": summary.model_checksum or "",
        "Follow set": f"{settings['k']:,} accounts, chosen every {duration(summary.window_seconds)}",
        "Policy": settings["policy"],
        "Parameters": _listed(settings["set"]),
        "Reward": "; ".join(filter(None, [settings["reward"], _listed(settings["weights"])])),
        "Discovery": settings["discover"],
        "Random share": f"{settings['random_share']:g}",
        "Sample rate": f"{settings['sample_rate']:g}",
        "Seed": str(summary.seed),
        "Begun": moment(summary.created),
        "Software": ", ".join(f"{name} {version}" for name, version in summary.versions.items()),
    }
    return {label: value for label, value in facts.items() if value}


def _listed(values: dict[str, object]) -> str:
    shown = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in values.items()}
    return "; ".join(f"{name} = {value}" for name, value in shown.items() if value != "")


def _file_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
