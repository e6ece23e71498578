"""Play one policy over a recording, or work out what hindsight would have earned on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from pipeline.config.rules import new_loop
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.experiments.compare.comparison import Trial
from pipeline.inputs.pilot import PilotPosts, read_pilot, read_seeds, refuse_overlap
from pipeline.inputs.recording import Recording, SortedRecording, put_in_order
from pipeline.store import files
from policy_state.arrays import Floats, Ints
from policy_state.feedback import Steering
from policy_state.rules import Rules
from transforms.blocks import Classification, classify_posts
from transforms.classify.analyser import frozen, load_analyser
from transforms.messages import Messages
from transforms.posts import MICROSECONDS
from transforms.windows.recorded import messages_for, play

_POINTS_PER_CURVE = 200


@dataclass(frozen=True)
class Hindsight:
    """What could have been earned by someone who knew the whole recording beforehand."""

    earnings: dict[str, float]  # of every account that could have earned, the best first
    ceilings: list[Trial]  # the best k of each window, for each k asked about
    posts: int
    on_topic: int


@dataclass(frozen=True)
class PreparedReplay:
    """A recording that is classified and in order, ready to be played any number of times."""

    recording: Recording
    layout: SortedRecording
    seeds: Sequence[str]
    pilot: PilotPosts | None

    @property
    def windows(self) -> int:
        return len(self.layout.windows)

    @property
    def marks(self) -> Ints:
        """The numbers of windows after which a cumulative reward is kept."""
        return np.unique(np.linspace(0, self.windows, _POINTS_PER_CURVE + 1).round().astype(np.int64))

    def with_window(self, window_seconds: int) -> "PreparedReplay":
        return changed(self, layout=self.layout.with_window(window_seconds, self.recording.options.batch_size))

    def play(self, settings: Settings) -> Trial:
        """Exactly what `earshot replay` would catch with these settings."""
        loop, analyser = new_loop(settings), load_analyser(settings.topic)
        if self.pilot:
            loop.prime(self.pilot.messages(settings.rules.window_seconds), analyser)
        loop.open(self.layout.windows.start, Steering(seeds=self.seeds))
        rewards, on_topic, changes, delivered, late = [], [], [], 0, 0
        before: set[str] = set()
        for span in self.layout.spans:
            messages = messages_for(loop, self.layout.block(span), span.windows)
            for played in play(loop, messages, span.windows, analyser):
                captured, followed = played.visible[played.is_followed], set(played.choice.accounts)
                earners = set(played.seen.followed)
                rewards.append(played.seen.rewards[[account in earners for account in played.seen.heard]].sum())
                hits = captured[messages.on_topic(captured, analyser)]
                on_topic.append(len(hits) - (missed := _late(messages.times[hits], played.seen.window, loop.rules)))
                late += missed
                delivered += len(captured)
                if before and followed:
                    changes.append(len(followed - before) / len(followed))
                before = followed
        return replace(
            self._trial(settings.rules.k, np.array(rewards)),
            seed=settings.rules.seed,
            messages=delivered,
            on_topic=sum(on_topic),
            late=late if loop.rules.deadline_seconds else None,
            cumulative_on_topic=np.cumsum([0, *on_topic])[self.marks].tolist(),
            turnover=float(np.mean(changes)) if changes else 0.0,
        )

    def play_fixed(self, settings: Settings, ranking: Iterable[str]) -> Trial:
        """Follow the first k of `ranking`, each from the window in which it could be known."""
        panel = list(islice(ranking, settings.rules.k))
        fixed = settings.but(policy="static", set={"accounts": panel}, sample_rate=0, random_share=0, search_every=None)
        if _knows_everyone(settings):
            return replace(changed(self, seeds=panel, pilot=None).play(fixed.but(max_accounts=None)), seed=None)
        return replace(self.play(fixed), seed=None)

    def hindsight(self, settings: Settings, ks: Sequence[int]) -> Hindsight:
        """What each account would have earned, and the most that any k could have in each window."""
        everyone = _knows_everyone(settings)
        loop = new_loop(settings.but(policy="random", set={}))
        listener, analyser = loop.listener, load_analyser(settings.topic)
        listener.add(self.seeds)
        totals: defaultdict[str, float] = defaultdict(float)
        best, posts, on_topic = [], 0, 0
        for span in self.layout.spans:
            messages = Messages(self.layout.block(span))
            flags = messages.on_topic(np.arange(len(messages)), analyser)
            posts, on_topic = posts + len(messages), on_topic + int(flags.sum())
            for window in span.windows:
                positions = messages.in_window(window)
                seen = loop.summarise(messages, positions, analyser, window=window, followed=())
                earners = np.flatnonzero((seen.rewards > 0) & (everyone | (listener.accounts.rows(seen.heard) >= 0)))
                for position in earners.tolist():
                    totals[seen.heard[position]] += seen.rewards[position]
                highest_first = np.sort(seen.rewards[earners])[::-1]
                best.append([highest_first[:k].sum() for k in ks])
                listener.add(messages.authors(positions))
        ceilings = [self._trial(k, rewards) for k, rewards in zip(ks, np.array(best).T, strict=True)]
        earnings = dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
        return Hindsight(earnings, ceilings, posts, on_topic)

    def _trial(self, k: int, rewards: Floats) -> Trial:
        cumulative = np.concatenate([[0.0], rewards.cumsum()])
        return Trial(k=k, reward=float(cumulative[-1]), cumulative_reward=cumulative[self.marks].round(4).tolist())


@contextmanager
def prepare(
    paths: Sequence[str], settings: Settings, reading: ReplayOptions, *, terms: bool
) -> Iterator[PreparedReplay]:
    """Read, classify and sort a recording once, for callers that then play it many times."""
    classify = partial(classify_posts, how=Classification(topic=frozen(settings.topic), terms=terms))
    with files.scratch_folder() as scratch:
        recording = Recording.open(paths, reading, scratch)
        layout = put_in_order(
            recording, settings.rules.window_seconds, scratch, seeds=read_seeds(settings), classify=classify
        )
        pilot = read_pilot(settings, reading)
        refuse_overlap(pilot, layout.first_time)
        yield PreparedReplay(recording, layout, layout.seeds, pilot)


def _late(times: Ints, window: int, rules: Rules) -> int:
    """How many items of these times missed the deadline, if there is one, when this window's requests brought them."""
    earliest = ((window + 1) * rules.window_seconds - rules.deadline_seconds) * MICROSECONDS
    return int(np.count_nonzero(times < earliest)) if rules.deadline_seconds else 0


def _knows_everyone(settings: Settings) -> bool:
    """Whom interactions, matches, searches or a pilot reveal has no simple bound, so hindsight then knows everyone."""
    return bool(settings.rules.discover != "active" or settings.pilot or settings.rules.search_every_seconds)
