"""The story of one account: how it was found, when it was watched, what it earned, and why it is in or out."""

import math
from datetime import datetime
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.profiles import Profiles, profiles_of
from pipeline.results.ranking import add_exposure, with_rates
from pipeline.results.requests import Polling, polling_of
from pipeline.results.snapshot import rows_of
from pipeline.results.status import last_follow_set
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.manifest import Summary
from pipeline.store.orders import read_orders
from pipeline.store.run import RunDirectory
from pipeline.wording import counted, moment, window_start
from policy_state.accounts import hash_texts
from policy_state.policies.kl import bernoulli_upper
from transforms.windows.orders import Order, forgotten

RISK = 0.05
_HORIZON = 1_000_000  # windows; the bound holds at every count up to a limit that is fixed beforehand
_HOW = {
    "seed": "given as a seed or pinned",
    "pilot": "in the pilot",
    "search": "found by a search",
    "active": "seen writing",
    "interaction": "met in a repost or reply",
    "topic": "the author or target of an on-topic post",
}


class Spell(msgspec.Struct):
    """Consecutive windows in which an account was watched, for one reason."""

    start: datetime
    end: datetime
    reason: str


class Story(msgspec.Struct, kw_only=True):
    format_version: Literal[1] = 1
    account: str
    handle: str | None = None
    name: str | None = None
    description: str | None = None
    followers: int | None = None
    url: str | None = None
    withheld: bool = False  # it asks not to be shown in public
    found: str | None = None
    found_at: datetime | None = None
    spells: list[Spell] = []
    windows: int = 0  # watched long enough to learn from
    windows_missed: int = 0  # asked for, but not watched long enough
    messages: int = 0
    on_topic: int = 0
    received: int = 0
    hours: float = 0.0  # watched
    per_hour: float | None = None  # on-topic messages
    per_hour_interval: tuple[float, float] | None = None
    reward: float = 0.0
    mean_reward: float | None = None
    interval: tuple[float, float] | None = None
    polling: Polling | None = None
    followed: bool = False  # in the last stored window
    explanation: str = ""


def reward_interval(mean: float, count: int) -> tuple[float, float]:
    """A 95% interval for a steady mean of rewards in [0, 1], which holds however the policy chose when to stop.

    Garivier's self-normalised bound: P(count x KL(mean, truth) >= d) <= 2e ceil(d ln n) exp(-d), for count <= n.
    """
    level = 1.0
    while (needed := math.log(2 * math.e * math.ceil(level * math.log(max(_HORIZON, count))) / RISK)) > level:
        level = needed
    below, above = bernoulli_upper(np.array([1 - mean, mean]), np.full(2, level / count))
    return 1 - float(below), float(above)


def story_of(run: RunDirectory, summary: Summary, account: str) -> Story:
    orders = list(read_orders(run.path).values())
    if int(hash_texts([account])[0]) in forgotten(orders):
        verdict = "It has been forgotten: the run holds nothing of it, and will never follow it."
        return Story(account=account, explanation=verdict)
    profiles, its_own = profiles_of(run, summary), pc.field("account") == account
    about = profiles.of(pa.array([account])).select(["handle", "name", "description", "followers", "url"])
    story = Story(account=account, withheld=account in profiles.opted_out, **about.to_pylist()[0])
    if found := rows_of(run, summary, "accounts", where=its_own).slice(0, 1).to_pylist():
        story.found, story.found_at = _HOW.get(found[0]["how"], found[0]["how"]), found[0]["window_start"]
        if found[0]["how"] == "interaction":
            story.found = _meeting(run, summary, profiles, account, found[0]["window_start"]) or story.found

    asked = rows_of(run, summary, "exposure", where=its_own)
    watched = asked.filter(pc.field("reward").is_valid())
    story.windows, story.windows_missed = len(watched), len(asked) - len(watched)
    story.spells = _spells(watched, summary.window_seconds)
    story.messages, story.on_topic, story.received, story.reward = (
        pc.sum(asked[name], min_count=0).as_py() for name in ("messages", "on_topic", "received", "reward")
    )
    story.polling = polling_of(run, summary, account=account)
    if pc.sum(watched["seconds"]).as_py():  # a first page without dates covers no time
        story.mean_reward = story.reward / story.windows
        story.interval = reward_interval(story.mean_reward, story.windows)
        rates = with_rates(add_exposure(None, asked, summary.window_seconds)).to_pylist()[0]
        story.hours, story.per_hour = rates["hours"], rates["per_hour"]
        story.per_hour_interval = rates["low"], rates["high"]

    last = last_follow_set(run, summary)
    row = next(iter(last.filter(its_own).to_pylist()), None)
    story.followed = row is not None and row["reason"] != "previous"
    given = [order for order in orders if account in order.accounts]
    story.explanation = _by_order(given, story) or _by_policy(run, summary, story, last, row)
    return story


def _meeting(run: RunDirectory, summary: Summary, profiles: Profiles, account: str, known_from: datetime) -> str | None:
    """How it was met, going by a message of the window before it became known."""
    window = int(known_from.timestamp()) // summary.window_seconds - 1
    author, target = pc.field("author"), pc.field("target")
    involved = ((author == account) | (target == account)) & (author != target)
    columns = ["author", "target", "kind", "window_start"]
    for post in rows_of(run, summary, "posts", columns, windows=range(window, window + 1), where=involved)[
        :1
    ].to_pylist():
        verb, wrote_it = "reposted" if post["kind"] == "repost" else "replied to", post["author"] == account
        other = profiles.named([post["target" if wrote_it else "author"]])[0].label
        return f"met when it {verb} {other}" if wrote_it else f"met when {other} {verb} it"
    return None


def _spells(watched: pa.Table, window_seconds: int) -> list[Spell]:
    spells: list[Spell] = []
    for start, reason in zip(watched["window_start"].to_pylist(), watched["reason"].to_pylist(), strict=True):
        end = window_start(int(start.timestamp()) // window_seconds + 1, window_seconds)
        if spells and (spells[-1].end, spells[-1].reason) == (start, reason):
            spells[-1].end = end
        else:
            spells.append(Spell(start, end, reason))
    return spells


def _by_order(given: list[Order], story: Story) -> str | None:
    if exclusion := next((order for order in given if order.action == "exclude"), None):
        return f"It was excluded for good on {moment(exclusion.time)}."
    pins = [order for order in given if order.action in ("pin", "unpin")]
    if pins and pins[-1].action == "pin":
        return f"It was pinned on {moment(pins[-1].time)}{'' if story.followed else ', which has yet to take effect'}."
    if given and not story.found:
        return f"It was given as a seed on {moment(given[-1].time)}, and is not yet a candidate."
    return None


def _by_policy(
    run: RunDirectory, summary: Summary, story: Story, last: pa.Table, row: dict[str, str | float] | None
) -> str:
    policy = summary.settings["policy"]
    scores = last.filter(pc.field("reason") == "policy")["score"].drop_null().to_numpy()
    if row and row["reason"] == "random":
        return f"It was drawn for a random slot, with a chance of {row['chance']:.2%}."
    if row and row["reason"] == "pinned":
        return "It was still pinned in the last window."
    if row and row["reason"] == "topic":
        return "It lately wrote more than most on one of the named topics, and has one of the slots kept for that."
    if row and row["reason"] == "policy":
        rank = (
            f": its score, {row['score']:.3g}, ranked {1 + np.sum(scores > row['score'])}"
            if row["score"] is not None
            else ""
        )
        return f"The policy {policy} chose it among {counted(len(scores), 'account')}{rank}."
    if not story.found:
        return (
            "It has never been a candidate, so it could not be chosen. Check the spelling or give its id; "
            "`earshot steer RUN --seed` makes an account a candidate."
        )
    return f"The policy {policy} preferred others. {_standing(run, story.account)}".strip()


def _standing(run: RunDirectory, account: str) -> str:
    """The tables hold only the scores of accounts followed, so the others' come from the stored state."""
    loop = load_checkpoint(run.path)
    if loop is None or loop.choice is None:
        return ""
    listener, as_of = loop.listener, moment(window_start(loop.choice.window, loop.rules.window_seconds))
    row = int(listener.accounts.rows([account])[0])
    if row < 0:
        return f"It is not in the state stored for {as_of}: it was found later, or evicted as unpromising."
    _, scores = listener.policy.choose(loop.rules.k, loop.choice.window, np.random.default_rng(loop.rules.seed))
    return (
        f"In the state stored for {as_of} its score, {scores[row]:.3g}, ranks about "
        f"{1 + np.sum(scores > scores[row]):,} of {len(scores):,}, and k is {loop.rules.k:,}."
    )
