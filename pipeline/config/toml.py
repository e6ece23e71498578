"""Read the TOML of a study or of named topics, and find the files that it names."""

import os
import tomllib
from collections.abc import Iterable
from typing import Any

import fsspec

from policy_state.errors import EarshotError
from transforms.classify.spec import PATH_FIELDS

_SHARED = ("match", "embedding_model")  # given above the named topics, these are the defaults of each
_AS_TYPED = ("columns", "extensions")  # tables whose keys are someone else's names


def read_toml(path: str, if_absent: str) -> dict[str, Any]:
    try:
        system, name = fsspec.url_to_fs(path)
        return parse_toml(system.cat_file(name).decode("utf-8-sig"), path)
    except (FileNotFoundError, IsADirectoryError):
        raise EarshotError(if_absent) from None
    except UnicodeDecodeError:
        raise EarshotError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_toml(text: str, place: str) -> dict[str, Any]:
    try:
        return _tidy_keys(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise EarshotError(
            f"{place} is not valid TOML: {error}. Text needs straight quotes, and a path with backslashes single ones."
        ) from None


def _tidy_keys(table: dict[str, Any]) -> dict[str, Any]:
    """A key may be spelled as its flag is, with dashes. A topic's name stays as it was typed."""
    tidy = {key.replace("-", "_").lower(): value for key, value in table.items()}
    if len(tidy) < len(table):
        raise EarshotError(f"A setting is given twice, in two spellings, among: {', '.join(table)}.")
    for key, inner in tidy.items():
        if isinstance(inner, dict) and key == "topics":
            tidy[key] = {name: _tidy_keys(each) if isinstance(each, dict) else each for name, each in inner.items()}
        elif isinstance(inner, dict) and key not in _AS_TYPED:
            tidy[key] = _tidy_keys(inner)
    return tidy


def topic_tables(given: str) -> Any:
    """The [topics.NAME] tables of a file, such as a study's, or of an inline table."""
    if given.lstrip().startswith("{"):
        return parse_toml(f"topics = {given}", "--topics")["topics"]
    values = read_toml(given, f"There is no file of topics at {given}.")
    if not isinstance(values.get("topics"), dict) or not values["topics"]:
        raise EarshotError(f"{given} names no topic. Give each one a table that begins as in [topics.floods].")
    resolve_topic(values, "." if "://" in given else os.path.abspath(os.path.dirname(given)))
    return values["topics"]


def resolve_topic(table: dict[str, Any], folder: str) -> None:
    """Make the paths of a topic, and of any named ones in it, start from a folder, and hand down `_SHARED`."""

    def is_here(key: str) -> bool:
        value = str(table.get(key, ""))
        return os.path.exists(beside(folder, value.rpartition(":")[0] or value))

    # These may also name something that is no file: a Hugging Face model, or a module's function.
    resolve(table, [key for key in PATH_FIELDS if key not in ("embedding_model", "scorer") or is_here(key)], folder)
    resolve(table, ["topics"], folder)
    if isinstance(topics := table.get("topics"), dict) and topics:
        shared = {key: table.pop(key) for key in _SHARED if key in table}
        for name in (name for name in topics if isinstance(topics[name], dict)):
            resolve_topic(topics[name], folder)
            topics[name] = shared | topics[name]


def resolve(table: dict[str, Any], keys: Iterable[str], folder: str) -> None:
    table.update({key: beside(folder, table[key]) for key in keys if isinstance(table.get(key), str)})


def beside(folder: str, path: str) -> str:
    """A path from a study file, as seen from anywhere."""
    return path if "://" in path else os.path.join(folder, os.path.expanduser(path))
