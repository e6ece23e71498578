"""The study file that `earshot init` writes."""

import json
import shlex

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

_ACTIVE = 'discover = "active"   # anyone who writes becomes a candidate'
_DISCOVERY = {
    "bluesky": """\
discover = "topic"   # whoever writes on the topic becomes a candidate, so no seeds are needed
keep_matches = true   # store every on-topic post, as well as all that the k accounts write and receive""",
    "x": """\
seeds = "seeds.txt"   # accounts to start from, one a line; others are met in reposts and replies
daily_posts = 1000   # X charges for each post, so the stream stops for the day at this many""",
}

_SOURCES = {
    "bluesky": """\
mode = "unfiltered"   # reads the whole public stream; "filtered" reads the k alone, and needs seeds, not discover
follow_hidden = true   # false never follows accounts that ask to be hidden from logged-out viewers
""",
    "x": """\
token_env = "X_BEARER_TOKEN"   # the environment variable that holds your token
""",
    "kafka": """\
topic = "raw-posts"   # your own topic of JSON posts
kafka.servers = "localhost:9092"   # the broker that holds it
""",
    "recording": """\
files = {files}   # anything that `earshot replay` reads
# speed = 60   # times faster than real time; left out, as fast as the policy answers
""",
}

_BROKER = """\
# servers = "localhost:9092"   # your own broker; left out, one is started on this machine
retention_days = 7   # Kafka's copies of posts, which `earshot forget` cannot reach, expire after this
"""


def starter(path: str, source: str, *, keywords: list[str], recordings: list[str], k: int, window: str) -> str:
    """The text of a new study file for one kind of source."""
    text = f'{_COMMON}\n[source]\ntype = "{source}"\n{_SOURCES[source]}\n[kafka]\n{_BROKER}'
    return text.format(
        path=printable(shlex.quote(path)),
        keywords=_array(keywords),
        k=k,
        window=json.dumps(window),
        discovery=_DISCOVERY.get(source, _ACTIVE),
        files=_array(recordings),
    )


def next_steps(source: str, path: str) -> str:
    """What to tell someone who has just been given a study file."""
    steps = {
        "bluesky": "It starts from the topic alone, and so reads Bluesky's whole public stream. Edit it",
        "x": "Edit it, list some accounts in seeds.txt beside it",
    }
    return f"{steps.get(source, 'Edit it')}, then run: earshot check {shlex.quote(path)}"


def _array(texts: list[str]) -> str:
    """JSON's strings are TOML's too."""
    return json.dumps(texts, ensure_ascii=False)
