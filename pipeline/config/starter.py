"""The study file that `earshot init` writes."""

import json
import shlex
from typing import NamedTuple

from pipeline.config.wording import printable

_COMMON = """\
# An Earshot study. Try it with `earshot check {path}`, then start it with `earshot up {path}`.
# Paths start from this file's folder. Any option of `earshot replay` can be set here too.

keywords = {keywords}   # what is on topic; a leading - excludes
match = "loose"   # also inside #CamelCase hashtags, and whatever the accents; or "exact"
k = {k}   # how many accounts to listen to at once
window = {window}   # how often to choose them again
random_share = 0.1   # of the k, kept for random accounts to estimate what is missed
{discovery}
"""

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


def study_text(
    path: str, kind: str, starter: Starter, *, keywords: list[str], recordings: list[str], k: int, window: str
) -> str:
    """The text of a new study file for one kind of source."""
    common = _COMMON.format(
        path=printable(shlex.quote(path)),
        keywords=_array(keywords),
        k=k,
        window=json.dumps(window),
        discovery=starter.study,
    )
    source = starter.source.replace("{files}", _array(recordings))
    return f'{common}\n[source]\ntype = "{kind}"\n{source}\n\n[kafka]\n{_BROKER}'


def _array(texts: list[str]) -> str:
    """JSON's strings are TOML's too."""
    return json.dumps(texts, ensure_ascii=False)
