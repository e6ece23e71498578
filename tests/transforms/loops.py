"""Play a loop on a few invented posts, with no files and no Beam."""

import itertools

import pyarrow as pa

from policy_state import Listener, Rules
from policy_state.feedback import Steering
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.messages import Messages
from transforms.posts import MICROSECONDS, POSTS, Post
from transforms.windows.recorded import play
from transforms.windows.sorting import with_windows, without_copies

HOUR, DAY = 3600, 86_400
START = 20_000 * DAY
ON, OFF = "rain again", "lunch"
ANALYSER = load_analyser(TopicSpec(keywords=["rain"]))
SEEDS = [f"u{number}" for number in range(8)]
_ids = itertools.count()


def post(second, author, text=ON, kind="post", target=None):
    return Post(f"p{next(_ids):06}", author, text, int((START + second) * MICROSECONDS), kind, target)


def messages_of(posts, length=HOUR):
    table = pa.Table.from_pylist([each._asdict() for each in posts], POSTS)
    table = table.append_column("on_topic", pa.nulls(len(table), pa.bool_()))  # left for `Messages` to settle
    return Messages(with_windows(without_copies(table), length))


def opened(seeds=SEEDS, pilot=(), **rules):
    usual = {"k": 4, "window_seconds": HOUR, "reward": "count", "discover": "interactions"}
    loop = Loop(Listener(Rules(**usual | rules)), ANALYSER.fingerprint)
    if pilot:
        loop.prime(messages_of(pilot, loop.rules.window_seconds), ANALYSER)
    loop.open(START // loop.rules.window_seconds, Steering(seeds=seeds))
    return loop


def played(loop, posts, windows=60):
    first = loop.choice.window
    return list(play(loop, messages_of(posts, loop.rules.window_seconds), range(first, first + windows), ANALYSER))
