"""The study file: the shared settings, plus where posts come from and where they go."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from pipeline.config import kafka as broker
from pipeline.config.keys import FLAT, HIDDEN, S, as_keys, from_keys, keys_of, seconds_in
from pipeline.config.settings import Settings
from pipeline.config.toml import read_toml, resolve, resolve_topic
from policy_state.errors import EarshotError
from policy_state.rules import Rules
from transforms.classify.spec import TopicSpec


class AlertSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A study's [alerts] table. The addresses are secrets, so it only says where they are."""

    to_env: Annotated[str | None, Meta(description="Environment variable with Apprise addresses to alert.")] = None
    ping_env: Annotated[
        str | None, Meta(description="Environment variable with a web address to ping while all is well.")
    ] = None
    after: Annotated[str, Meta(description="How long a stall or a gap must last before it is told.")] = "5m"

    def __post_init__(self) -> None:
        if not all(name.isidentifier() for name in (self.to_env, self.ping_env) if name is not None):
            raise ValueError("to_env and ping_env are the names of environment variables, not the addresses")
        seconds_in(self.after, "after")


class Study(Settings, frozen=True, kw_only=True):
    """A live study, as its file describes it."""

    rules: Annotated[Rules, FLAT] = Rules(k=Settings().rules.k, discover="interactions")
    stated: Annotated[frozenset[str], HIDDEN] = frozenset()  # the keys that the file gives
    format_version: Literal[1] = 1
    name: Annotated[str, Meta(description="Names the Kafka topics. Default: the study file's name.")]
    out: Annotated[str, Meta(description="The run directory: a folder or a URL, such as s3://.... Default: NAME-run.")]
    folder: Annotated[str, Meta(description="Where relative paths start. Default: the study file's folder.")]
    warm_start: Annotated[str | None, Meta(description="A replay's run directory, whose policy to start from.")] = None
    metrics_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, Meta(description="Serve Prometheus metrics on this port.")
    ] = None
    metrics_host: Annotated[str, Meta(description="The address to serve them on.")] = "127.0.0.1"
    source: Annotated[dict[str, Any], Meta(description="A table: the source's `type` and its settings.")]
    kafka: Annotated[broker.KafkaSettings, Meta(description="A table: the broker.")] = broker.KafkaSettings()
    alerts: Annotated[AlertSettings, Meta(description="A table: whom to tell of trouble.")] = AlertSettings()

    @property
    def broker_folder(self) -> str:
        """Of the local broker. It lies outside the run directory, which can then be shared without Kafka's copy."""
        return os.path.join(self.folder, f"{self.name}.kafka")


def read_study(path: str, settings_type: Callable[[object], type[msgspec.Struct]]) -> Study:
    """The study in a TOML file. `settings_type` gives the settings of the kind of source that it names."""
    values = read_toml(path, f"There is no study file {path}. `earshot init {path}` writes one.")
    here = "." if "://" in path else os.path.dirname(path)
    folder = os.path.abspath(os.path.join(here, str(values.get("folder", "."))))
    name = values.setdefault("name", re.sub(r"[^A-Za-z0-9._-]+", "-", Path(path).stem))
    values = {"out": f"{name}-run"} | values | {"folder": folder}
    if not isinstance(source := values.get("source"), dict):
        raise EarshotError(f'{path} needs a [source] table, with for instance type = "bluesky".')

    resolve(values, ["out", "seeds", "pilot", "warm_start"], folder)
    resolve_topic(values, folder)
    if isinstance(kafka := values.get("kafka"), dict):
        resolve(kafka, broker.PATH_FIELDS, folder)
        _refuse_misplaced(kafka, broker.KafkaSettings, f"{path}, [kafka]")
    for name, table in values["topics"].items() if isinstance(values.get("topics"), dict) else ():
        _refuse_misplaced(table if isinstance(table, dict) else {}, TopicSpec, f"{path}, [topics.{name}]")
    stated, kind = frozenset(values), settings_type(source.get("type"))
    if "daily_posts" in source:  # where the first study files had it
        budget = source["daily_posts"] if "daily_posts" in keys_of(kind) else source.pop("daily_posts")
        if values.setdefault("daily_posts", budget) != budget:
            raise EarshotError(f"{path} gives two values of daily_posts. Keep the one above the first [table] line.")
    _refuse_misplaced(source, kind, f"{path}, [source]")
    checked = as_keys(_from_table(kind, source, f"{path}, [source]")) | {"type": kind.__struct_config__.tag}
    # A choice among words is kept in the letter case that the source declares.
    source.update({key: checked[key] for key in source if isinstance(checked[key], str)})
    return msgspec.structs.replace(_from_table(Study, values, path), stated=stated)


def _refuse_misplaced(table: dict[str, Any], struct: type[msgspec.Struct], place: str) -> None:
    for key in sorted((table.keys() - keys_of(struct)) & keys_of(Study).keys()):
        raise EarshotError(f"{place}: move `{key}` up, above the first [table] line.")


def _from_table(struct: type[S], table: dict[str, Any], place: str) -> S:
    try:
        return from_keys(struct, table)
    except EarshotError as error:
        raise EarshotError(f"{place}: {error}") from None
