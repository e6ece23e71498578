"""The story of one account: how it was found, when it was watched, what it earned, and why it is in or out."""

import math
from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.coverage import Polling, polling_of
from pipeline.results.ranking import account_totals, with_rates
from pipeline.results.snapshot import Snapshot
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.orders import read_orders
from pipeline.wording import counted, moment
from policy_state.accounts import hash_texts
from policy_state.policies.kl import bernoulli_upper
from transforms.windows.orders import Order, forgotten

_RISK = 0.05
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
    """What `earshot why --json` prints."""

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
    while (needed := math.log(2 * math.e * math.ceil(level * math.log(max(_HORIZON, count))) / _RISK)) > level:
        level = needed
    below, above = bernoulli_upper(np.array([1 - mean, mean]), np.full(2, level / count))
    return 1 - float(below), float(above)


def story_of(snapshot: Snapshot, account: str) -> Story:
    orders = list(read_orders(snapshot.run.path).values())
    if int(hash_texts([account])[0]) in forgotten(orders):
        verdict = "It has been forgotten: the run holds nothing of it, and will never follow it."
        return Story(account=account, explanation=verdict)
    profiles, length, its_own = snapshot.profiles, snapshot.summary.window_seconds, pc.field("account") == account
    about = profiles.of(pa.array([account])).select(["handle", "name", "description", "followers", "url"])
    story = Story(account=account, withheld=account in profiles.opted_out, **about.to_pylist()[0])
    if found := snapshot.rows("accounts", where=its_own).slice(0, 1).to_pylist():
        story.found, story.found_at = _HOW.get(found[0]["how"], found[0]["how"]), found[0]["window_start"]
        if found[0]["how"] == "interaction":
            story.found = _meeting(snapshot, account, found[0]["window_start"]) or story.found

    asked = snapshot.rows("exposure", where=its_own)
    watched = asked.filter(pc.field("reward").is_valid())
    story.windows, story.windows_missed = len(watched), len(asked) - len(watched)
    story.spells = _spells(watched, timedelta(seconds=length))
    story.messages, story.on_topic, story.received, story.reward = (
        pc.sum(asked[name], min_count=0).as_py() for name in ("messages", "on_topic", "received", "reward")
    )
    story.polling = polling_of(snapshot, account=account)
    if pc.sum(watched["seconds"]).as_py():  # a first page without dates covers no time
        story.mean_reward = story.reward / story.windows
        story.interval = reward_interval(story.mean_reward, story.windows)
        rates = with_rates(account_totals([asked], length)).to_pylist()[0]
        story.hours, story.per_hour = rates["hours"], rates["per_hour"]
        story.per_hour_interval = rates["low"], rates["high"]

    last = snapshot.last_follow_set()
    row = next(iter(last.filter(its_own).to_pylist()), dict[str, Any]())
    story.followed = bool(row) and row["reason"] != "previous"
    given = [order for order in orders if account in order.accounts]
    story.explanation = _by_order(given, story) or _by_policy(snapshot, story, last, row)
    return story


def _meeting(snapshot: Snapshot, account: str, known_from: datetime) -> str | None:
    """How it was met, going by a message of the window before it became known."""
    window = int(known_from.timestamp()) // snapshot.summary.window_seconds - 1
    author, target = pc.field("author"), pc.field("target")
    involved = ((author == account) | (target == account)) & (author != target)
    columns = ["author", "target", "kind", "window_start"]
    posts = snapshot.rows("posts", columns, windows=range(window, window + 1), where=involved)
    for post in posts[:1].to_pylist():
        verb, wrote_it = "reposted" if post["kind"] == "repost" else "replied to", post["author"] == account
        other = snapshot.profiles.named([post["target" if wrote_it else "author"]])[0].label
        return f"met when it {verb} {other}" if wrote_it else f"met when {other} {verb} it"
    return None


def _spells(watched: pa.Table, length: timedelta) -> list[Spell]:
    spells: list[Spell] = []
    for start, reason in zip(watched["window_start"].to_pylist(), watched["reason"].to_pylist(), strict=True):
        if spells and (spells[-1].end, spells[-1].reason) == (start, reason):
            spells[-1].end += length
        else:
            spells.append(Spell(start, start + length, reason))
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


def _by_policy(snapshot: Snapshot, story: Story, last: pa.Table, row: dict[str, Any]) -> str:
    """`last` is the last follow set, and `row` the account's own row of it, or empty."""
    policy = snapshot.summary.settings["policy"]
    match row.get("reason"):
        case "random":
            return f"It was drawn for a random slot, with a chance of {row['chance']:.2%}."
        case "pinned":
            return "It was still pinned in the last window."
        case "topic":
            return "It lately wrote more than most on one of the named topics, and has one of the slots kept for that."
        case "policy":
            score, scores = row["score"], last.filter(pc.field("reason") == "policy")["score"].drop_null().to_numpy()
            rank = "" if score is None else f": its score, {score:.3g}, ranked {1 + np.sum(scores > score)}"
            return f"The policy {policy} chose it among {counted(len(scores), 'account')}{rank}."
    if not story.found:
        return (
            "It has never been a candidate, so it could not be chosen. Check the spelling or give its id; "
            "`earshot steer RUN --seed` makes an account a candidate."
        )
    return f"The policy {policy} preferred others. {_standing(snapshot, story.account)}".strip()


def _standing(snapshot: Snapshot, account: str) -> str:
    """The tables hold only the scores of accounts followed, so the others' come from the stored state."""
    loop = load_checkpoint(snapshot.run.path)
    if loop is None or loop.choice is None:
        return ""
    listener, as_of = loop.listener, moment(snapshot.start_of(loop.choice.window))
    row = int(listener.accounts.rows([account])[0])
    if row < 0:
        return f"It is not in the state stored for {as_of}: it was found later, or evicted as unpromising."
    _, scores = listener.policy.choose(loop.rules.k, loop.choice.window, np.random.default_rng(loop.rules.seed))
    return (
        f"In the state stored for {as_of} its score, {scores[row]:.3g}, ranks about "
        f"{1 + np.sum(scores > scores[row]):,} of {len(scores):,}, and k is {loop.rules.k:,}."
    )
