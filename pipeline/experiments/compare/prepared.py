"""Play one policy over a featurised recording, or work out what hindsight would have earned on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from pipeline.config.reading import ReplayOptions
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.experiments.compare.results import Run
from pipeline.inputs.lists import read_seeds
from pipeline.inputs.sort import Recording, SortedRecording, put_in_order
from pipeline.store import files
from policy_state.arrays import Floats, Ints
from policy_state.window import Steering
from transforms.blocks import Classification, classify_posts
from transforms.classify.analyser import frozen, load_analyser
from transforms.loop import Loop
from transforms.messages import Messages
from transforms.windows.playing import play
from transforms.windows.sorting import Span

_POINTS_PER_CURVE = 200


@dataclass(frozen=True)
class Hindsight:
    earnings: dict[str, float]  # of every account that could have earned, the best first
    ceilings: list[Run]  # the best k of each window, for each k asked about
    posts: int
    on_topic: int


@dataclass(frozen=True)
class PreparedReplay:
    recording: Recording
    layout: SortedRecording
    seeds: Sequence[str]

    @property
    def windows(self) -> int:
        return len(self.layout.windows)

    @property
    def marks(self) -> Ints:
        """The numbers of windows after which a cumulative reward is kept."""
        return np.unique(np.linspace(0, self.windows, _POINTS_PER_CURVE + 1).round().astype(np.int64))

    def play(self, settings: Settings, loop: Loop | None = None) -> Run:
        """Exactly what `earshot replay` would earn with these settings."""
        loop, analyser = loop or new_loop(settings), load_analyser(settings)
        loop.open(self.layout.windows.start, Steering(seeds=self.seeds))
        rewards, changes, caught, on_topic = [], [], 0, 0
        before: set[str] = set()
        for shard, messages in self._shards():
            for played in play(loop, messages, range(shard.start, shard.stop), analyser):
                followed, seen = set(played.choice.accounts), played.seen
                rewards.append(seen.rewards[[account in followed for account in seen.heard]].sum())
                captured = played.visible[played.is_followed]
                caught += len(captured)
                on_topic += int(messages.on_topic(captured, analyser).sum())
                if before and followed:
                    changes.append(len(followed - before) / len(followed))
                before = followed
        turnover = float(np.mean(changes)) if changes else 0.0
        run = self._run(settings.k, np.array(rewards))
        return replace(run, seed=settings.seed, messages=caught, on_topic=on_topic, turnover=turnover)

    def play_fixed(self, settings: Settings, ranking: Iterable[str]) -> Run:
        """Follow the first k of `ranking`, each from the window in which it could be known."""
        panel = list(islice(ranking, settings.k))
        fixed = replace(settings, policy="static", set={"accounts": panel}, sample_rate=0, random_share=0)
        if settings.discover == "interactions":
            return replace(changed(self, seeds=panel).play(replace(fixed, max_accounts=None)), seed=None)
        return replace(self.play(fixed), seed=None)

    def hindsight(self, settings: Settings, ks: Sequence[int]) -> Hindsight:
        """Whom interactions reveal depends on the policy, so with them every account counts as known throughout."""
        everyone = settings.discover == "interactions"
        loop = new_loop(replace(settings, policy="random", set={}))
        listener, analyser = loop.listener, load_analyser(settings)
        listener.add(self.seeds)
        totals: defaultdict[str, float] = defaultdict(float)
        best, posts, on_topic = [], 0, 0
        for shard, messages in self._shards():
            flags = messages.on_topic(np.arange(len(messages)), analyser)
            posts, on_topic = posts + len(messages), on_topic + int(flags.sum())
            for window in range(shard.start, shard.stop):
                positions = messages.in_window(window)
                seen = loop.summarise(messages, positions, analyser, window=window, followed=())
                earners = np.flatnonzero((seen.rewards > 0) & (everyone | (listener.accounts.rows(seen.heard) >= 0)))
                for position in earners.tolist():
                    totals[seen.heard[position]] += seen.rewards[position]
                highest_first = np.sort(seen.rewards[earners])[::-1]
                best.append([highest_first[:k].sum() for k in ks])
                listener.add(messages.authors(positions))
        ceilings = [self._run(k, rewards) for k, rewards in zip(ks, np.array(best).T, strict=True)]
        earnings = dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
        return Hindsight(earnings, ceilings, posts, on_topic)

    def _shards(self) -> Iterator[tuple[Span, Messages]]:
        return ((span, Messages(self.layout.block(span))) for span in self.layout.spans)

    def _run(self, k: int, rewards: Floats) -> Run:
        cumulative = np.concatenate([[0.0], rewards.cumsum()])
        return Run(k=k, reward=float(cumulative[-1]), cumulative_reward=cumulative[self.marks].round(4).tolist())


@contextmanager
def prepare(
    paths: Sequence[str], settings: Settings, reading: ReplayOptions, *, terms: bool
) -> Iterator[PreparedReplay]:
    """Read, classify and sort a recording once, for callers that then play it many times."""
    classify = partial(classify_posts, how=Classification(topic=frozen(settings), terms=terms))
    with files.scratch_folder() as scratch:
        recording = Recording.open(paths, reading, scratch)
        layout = put_in_order(
            recording, settings.window_seconds, scratch, seeds=read_seeds(settings), classify=classify
        )
        yield PreparedReplay(recording, layout, layout.seeds)
