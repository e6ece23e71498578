"""Studies of public streams under the conditions of real ones, for the benchmarks that fit and measure `hybrid`."""

import dataclasses
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import earshot
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.experiments.compare import rivals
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


# The network was never fitted on these topics.
CASES = {
    "congress-covid": Case("congress", "covid,covid19,coronavirus,pandemic,vaccine", "15m", 50),
    "congress-climate": Case("congress", "climate,energy,wildfire,wildfires,environment", "1h", 20),
    "trolls-election": Case("trolls", "trump,clinton,hillary,obama,election", "15m", 20),
    "forum-essays": Case("forum", "essay,essays,application,deadline,admission", "1h", 100),
    "london-schools": Case("london", "school,schools,teachers", "3h", 100),
    "feeds-gaza": Case("feeds", "israel,gaza,hamas", "2h", 10),
}

# Each condition's settings, and what a researcher would do there instead.
CONDITIONS = {
    "seeds": ({"discover": "interactions"}, rivals.Snowball),
    "pilot": ({"discover": "interactions", "hears": "own"}, rivals.FrozenList),
    "budget": ({"discover": "interactions", "hears": "own"}, rivals.FrozenList),
    "scan": ({"discover": "topic", "hears": "own"}, rivals.RecentLeaders),
    "open": ({"discover": "active"}, None),
}
_SEEDS, _SLOTS_UNDER_BUDGET = 10, 10


@cache
def posts_of(folder, stream):
    posts = pa.Table.from_pandas(earshot.read(folder / FILES[stream]), preserve_index=False).sort_by("time")
    texts = {name: posts[name].cast(pa.string()) for name in ("id", "author", "kind", "target", "text")}
    return pa.table(texts | {"time": posts["time"]})


@cache
def judged(folder, stream, keywords):
    posts = posts_of(folder, stream)
    on_topic = pa.array(earshot.topic(keywords.split(","))(posts["text"]), pa.bool_())
    return posts.drop_columns("text").append_column("on_topic", on_topic)


class Study:
    """The first tenth of the posts is the past, which gives the seeds or the pilot. The rest is played."""

    def __init__(self, posts, case, condition, **changes):
        fixed, self.rival = CONDITIONS[condition]
        given = {"keywords": case.keywords.split(","), "window": case.window, "k": case.k, "reward": "count"}
        self.settings = self.rivals_settings = Settings.of(**given | fixed | changes)
        posts = with_windows(posts, self.settings.rules.window_seconds)
        first, last = posts["window"][0].as_py(), posts["window"][-1].as_py()
        self.windows = range(first + (last - first) // 10 + 1, last + 1)
        self.messages = Messages(posts.filter(pc.field("window") >= self.windows.start))
        hits = Messages(posts.filter((pc.field("window") < self.windows.start) & pc.field("on_topic")))
        self.pilot = hits if condition in ("pilot", "budget") else None
        authors = np.random.default_rng(0).permutation(hits.authors(np.arange(len(hits)))).tolist()
        self.seeds = authors[:_SEEDS] if condition == "seeds" else []
        self.on_topic = self.messages.table["on_topic"].to_numpy()
        if condition == "budget":
            # As much as the frozen list would spend on an average day.
            panel = self.rival(self.settings, [], hits).panel
            cost = self.messages.concerning(np.arange(len(self.messages)), panel, "own").sum()
            days = (
                1
                + last * self.settings.rules.window_seconds // DAY
                - self.windows[0] * self.settings.rules.window_seconds // DAY
            )
            self.rivals_settings = self.settings.but(daily_posts=int(cost // days + 1))
            self.settings = self.rivals_settings.but(k=_SLOTS_UNDER_BUDGET * case.k)

    def start(self, policy=None, **changes):
        """A loop that is open at the first window. `policy` makes a stand-in from hybrid's parameters and setup."""
        loop = new_loop(self.settings.but(**changes))
        if policy:
            loop.listener.policy = policy(loop.listener.policy.params, loop.listener.policy.setup)
        if self.pilot:
            loop.prime(self.pilot, load_analyser(self.settings.topic))
        loop.open(self.windows.start, Steering(seeds=self.seeds))
        return loop

    def play(self, loop, windows=None):
        return play(loop, self.messages, windows or self.windows, load_analyser(self.settings.topic))

    def recall(self, policy=None, **changes):
        """The share of the on-topic messages that the follow sets bring."""
        return self.recall_of(self.play(self.start(policy, **changes)))

    def rivals_recall(self, rival, seed):
        chooser = rival(self.rivals_settings.but(seed=seed), self.seeds, self.pilot)
        loop = new_loop(self.rivals_settings.but(policy="random", max_accounts=1))  # only to enforce the rules
        loop.open(self.windows.start, Steering())

        def played():
            for window in self.windows:
                loop.choice = dataclasses.replace(loop.choice, accounts=chooser.choose(window))
                (one,) = self.play(loop, range(window, window + 1))
                chooser.see(window, self.messages, self.on_topic, one.visible)
                yield one

        return self.recall_of(played())

    def recall_of(self, played):
        return sum(self.on_topic[one.visible[one.is_followed]].sum() for one in played) / self.on_topic.sum()
