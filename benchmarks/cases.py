"""Studies of public streams under the conditions of real ones, for the benchmarks that fit and measure `hybrid`."""

from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import earshot
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from policy_state.feedback import Steering
from policy_state.listener import DAY
from transforms.classify.analyser import load_analyser
from transforms.messages import Messages
from transforms.windows.recorded import play
from transforms.windows.sorting import with_windows

FILES = {name: f"{name}.parquet" for name in ("congress", "trolls", "forum", "london", "feeds")}
FILES["uk"] = "uk-election.jsonl.zst"


class Case(NamedTuple):
    stream: str
    keywords: str
    window: str
    k: int
    since: str = "1970-01-01"


# The network was never fitted on these topics.
CASES = {
    "congress-covid": Case("congress", "covid,covid19,coronavirus,pandemic,vaccine", "15m", 50),
    "congress-climate": Case("congress", "climate,energy,wildfire,wildfires,environment", "1h", 20),
    "trolls-election": Case("trolls", "trump,clinton,hillary,obama,election", "15m", 20),
    "forum-essays": Case("forum", "essay,essays,application,deadline,admission", "1h", 100),
    "london-schools": Case("london", "school,schools,teachers", "3h", 100),
    "feeds-gaza": Case("feeds", "israel,gaza,hamas", "2h", 10),
}

# These were fixed before `hybrid` was played on them, and nothing in it was chosen by them. Keep it so.
UNSEEN = {
    "congress-relief": Case("congress", "stimulus,relief,unemployment", "1h", 30, "2020-10-15"),
    "trolls-emails": Case("trolls", "wikileaks,podesta,emails,fbi", "1h", 15, "2016-10-05"),
    "forum-transfer": Case("forum", "transfer,credits,gpa", "2h", 50, "2021-11-05"),
    "london-masks": Case("london", "mask,masks", "2h", 200, "2020-05-01"),
    "feeds-openai": Case("feeds", "openai,altman,chatgpt", "2h", 15, "2023-10-20"),
    "uk-welfare": Case("uk", "nhs,welfare,austerity", "60s", 100),
}

# Each condition's settings, and what a researcher would do there instead.
_OWN = {"discover": "interactions", "hears": "own"}
CONDITIONS = {
    "seeds": ({"discover": "interactions"}, "snowball"),
    "pilot": (_OWN, "latest-search"),
    "budget": (_OWN, "latest-search"),
    "weekly": (_OWN | {"search_every": "7d"}, "latest-search"),
    "scan": ({"discover": "topic", "hears": "own"}, "recent-leaders"),
    "open": ({"discover": "active"}, None),
}
_SEEDS, _SLOTS_UNDER_BUDGET = 10, 10


def row(*cells):
    """Print a row of a Markdown table."""
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


@cache
def posts_of(folder, stream):
    posts = pa.Table.from_pandas(earshot.read(folder / FILES[stream]), preserve_index=False).sort_by("time")
    texts = {name: posts[name].cast(pa.string()) for name in ("id", "author", "kind", "target", "text")}
    return pa.table(texts | {"time": posts["time"]})


@cache
def judged(folder, stream, keywords, since):
    posts = posts_of(folder, stream).filter(pc.field("time") >= datetime.fromisoformat(since).replace(tzinfo=UTC))
    on_topic = pa.array(earshot.topic(keywords.split(","))(posts["text"]), pa.bool_())
    return posts.drop_columns("text").append_column("on_topic", on_topic)


class Study:
    """The first tenth of the posts is the past, which gives the seeds or the pilot. The rest is played."""

    def __init__(self, posts, case, condition, **changes):
        fixed, self.rival = CONDITIONS[condition]
        given = {"keywords": case.keywords.split(","), "window": case.window, "k": case.k, "reward": "count"}
        self.k = case.k
        self.settings = Settings.of(**given | fixed | changes)
        posts = with_windows(posts, self.settings.rules.window_seconds)
        first, last = posts["window"][0].as_py(), posts["window"][-1].as_py()
        self.windows = range(first + (last - first) // 10 + 1, last + 1)
        self.messages = Messages(posts.filter(pc.field("window") >= self.windows.start))
        hits = Messages(posts.filter((pc.field("window") < self.windows.start) & pc.field("on_topic")))
        self.pilot = hits if condition in ("pilot", "budget", "weekly") else None
        authors = np.random.default_rng(0).permutation(hits.authors(np.arange(len(hits)))).tolist()
        self.seeds = authors[:_SEEDS] if condition == "seeds" else []
        self.on_topic = self.messages.table["on_topic"].to_numpy()
        if condition == "budget":
            # As much as the frozen list would spend on an average day.
            panel = self.start(policy="latest-search").choice.accounts
            cost = self.messages.concerning(np.arange(len(self.messages)), panel, "own").sum()
            days = np.ptp(np.array([self.windows[0], last]) * self.settings.rules.window_seconds // DAY) + 1
            self.settings = self.settings.but(daily_posts=int(cost // days + 1), k=_SLOTS_UNDER_BUDGET * case.k)

    def start(self, variant=None, **changes):
        """A loop that is open at the first window. `variant` makes a stand-in from hybrid's parameters and setup."""
        loop = new_loop(self.settings.but(**changes))
        if variant:
            loop.listener.policy = variant(loop.listener.policy.params, loop.listener.policy.setup)
        if self.pilot:
            loop.prime(self.pilot, load_analyser(self.settings.topic))
        loop.open(self.windows.start, Steering(seeds=self.seeds))
        return loop

    def play(self, loop, windows=None):
        return play(loop, self.messages, windows or self.windows, load_analyser(self.settings.topic))

    def recall(self, variant=None, **changes):
        """The share of the on-topic messages that the follow sets bring."""
        return self.recall_of(self.play(self.start(variant, **changes)))

    def rivals_recall(self, seed):
        return self.recall(policy=self.rival, k=self.k, seed=seed)

    def recall_of(self, played):
        return sum(self.on_topic[one.visible[one.is_followed]].sum() for one in played) / self.on_topic.sum()
