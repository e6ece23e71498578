"""The study file that `earshot init` writes."""

import json
import shlex
from typing import Any, NamedTuple

from pipeline.config.keys import LONGEST_SECONDS, written_length
from pipeline.wording import printable

_HEADING = """\
# An Earshot study. Try it with `earshot check {path}`, then start it with `earshot up {path}`.
# Paths start from this file's folder. Any option of `earshot replay` can be set here too.
"""

_COMMENTS = {
    "keywords": "what is on topic; a leading - excludes",
    "match": 'also inside #CamelCase hashtags, and whatever the accents; or "exact"',
    "describe": "posts close to this in meaning are on topic; `earshot preview` shows which",
    "examples": "posts like these are on topic; `earshot preview` shows which",
    "k": "how many accounts to listen to at once",
    "window": "how often to choose them again",
    "stay": "the least time for which a chosen account is followed, which keeps its timeline whole",
    "reward": "every on-topic post that an account brings counts alike",
    "random_share": "of the k, kept for random accounts to estimate what is missed",
}
_STAY_SECONDS = 6 * 3600

_BROKER = """\
# servers = "localhost:9092"   # your own broker; left out, one is started on this machine
"""


class Starter(NamedTuple):
    """A source's part of the study file that `earshot init` writes.

    >>> Starter(source='log = "chirps.jsonl"').advice
    'Edit it'
    """

    source: str = ""  # the lines of [source], after its type; {files} stands for what was given with --file
    study: str = 'discover = "active"   # anyone who writes becomes a candidate'  # lines above the first table
    advice: str = "Edit it"  # what to do before `earshot check`


def study_text(path: str, kind: str, starter: Starter, keys: dict[str, Any], recordings: list[str]) -> str:
    """The text of a new study file for one kind of source. Keys that are empty are left out."""
    lines = [f"{name} = {_toml(keys[name])}   # {comment}" for name, comment in _COMMENTS.items() if keys.get(name)]
    source = starter.source.replace("{files}", _toml(recordings))
    heading = _HEADING.format(path=printable(shlex.quote(path)))
    return "\n".join([heading, *lines, starter.study, f'\n[source]\ntype = "{kind}"', source, "\n[kafka]", _BROKER])


def usual_stay(window_seconds: int) -> str:
    """Six hours, which costs few posts; but at least two windows and at most 24.

    >>> usual_stay(60), usual_stay(900), usual_stay(86400)
    ('24m', '6h', '2d')
    """
    return written_length(min(max(_STAY_SECONDS, 2 * window_seconds), 24 * window_seconds, LONGEST_SECONDS))


def _toml(value: Any) -> str:
    """JSON's strings, numbers and arrays are TOML's too."""
    return json.dumps(value, ensure_ascii=False)
