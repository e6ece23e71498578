"""The story of one account: how it was found, when it was watched, what it earned, and why it is in or out."""

import math
from datetime import datetime
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.wording import counted, moment, window_start
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.orders import Order, forgotten, read_orders
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches, committed_parts, part_holding
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES
from policy_state.estimates.divergences import bernoulli_upper
from policy_state.sampling import hash_texts

RISK = 0.05
_HORIZON = 1_000_000  # windows; the bound holds at every count up to a limit that is fixed beforehand
_HOW = {"seed": "given as a seed or pinned", "active": "seen writing", "interaction": "met in a repost or reply"}


class Spell(msgspec.Struct):
    """Consecutive windows in which an account was watched, for one reason."""

    start: datetime
    end: datetime
    reason: str


class Story(msgspec.Struct, kw_only=True):
    format_version: Literal[1] = 1
    account: str
    found: str | None = None
    found_at: datetime | None = None
    spells: list[Spell] = []
    windows: int = 0  # watched long enough to learn from
    windows_missed: int = 0  # asked for, but not watched long enough
    messages: int = 0
    on_topic: int = 0
    received: int = 0
    reward: float = 0.0
    mean_reward: float | None = None
    interval: tuple[float, float] | None = None
    followed: bool = False  # in the last stored window
    explanation: str = ""


def reward_interval(mean: float, count: int) -> tuple[float, float]:
    """Holds however the policy decided when to stop watching, for any reward in [0, 1] with a steady mean.

    Garivier's self-normalised bound: P(count x KL(mean, truth) >= d) <= 2e ceil(d ln n) exp(-d), for count <= n.
    """
    level = 1.0
    while (needed := math.log(2 * math.e * math.ceil(level * math.log(max(_HORIZON, count))) / RISK)) > level:
        level = needed
    below, above = bernoulli_upper(np.array([1 - mean, mean]), np.full(2, level / count))
    return 1 - float(below), float(above)


def story_of(run: RunDirectory, summary: Summary, account: str) -> Story:
    story, orders = Story(account=account), list(read_orders(run.path).values())
    if int(hash_texts([account])[0]) in forgotten(orders):
        story.explanation = "It has been forgotten: the run holds nothing of it, and will never follow it."
        return story
    if found := _rows_of(run, summary, "accounts", account).slice(0, 1).to_pylist():
        story.found, story.found_at = _HOW.get(found[0]["how"], found[0]["how"]), found[0]["window_start"]
        if found[0]["how"] == "interaction":
            story.found = _meeting(run, summary, account, found[0]["window_start"]) or story.found

    asked = _rows_of(run, summary, "exposure", account)
    watched = asked.filter(pc.field("reward").is_valid())
    story.windows, story.windows_missed = len(watched), len(asked) - len(watched)
    story.spells = _spells(watched, summary.window_seconds)
    story.messages, story.on_topic, story.received, story.reward = (
        pc.sum(asked[name], min_count=0).as_py() for name in ("messages", "on_topic", "received", "reward")
    )
    if story.windows:
        story.mean_reward = story.reward / story.windows
        story.interval = reward_interval(story.mean_reward, story.windows)

    last = _last_window(run, summary)
    row = next(iter(last.filter(pc.field("account") == account).to_pylist()), None)
    story.followed = row is not None and row["reason"] != "previous"
    given = [order for order in orders if account in order.accounts]
    story.explanation = _by_order(given, story) or _by_policy(run, summary, story, last, row)
    return story


def _rows_of(run: RunDirectory, summary: Summary, table: str, account: str) -> pa.Table:
    found = (rows.filter(pc.field("account") == account) for rows in batches(run, summary, table))
    return pa.concat_tables([TABLES[table].empty_table(), *found])


def _meeting(run: RunDirectory, summary: Summary, account: str, known_from: datetime) -> str | None:
    """A message of the window before it became known."""
    window = int(known_from.timestamp()) // summary.window_seconds - 1
    part = part_holding(committed_parts(run, summary, "posts"), window)
    if part is None:
        return None
    posts = run.read_part("posts", part, ["author", "target", "kind", "window_start"])
    here = pc.field("window_start") == window_start(window, summary.window_seconds)
    involved = (pc.field("author") == account) | (pc.field("target") == account)
    for post in posts.filter(here & involved & (pc.field("author") != pc.field("target"))).slice(0, 1).to_pylist():
        verb = "reposted" if post["kind"] == "repost" else "replied to"
        return (
            f"met when it {verb} {post['target']}"
            if post["author"] == account
            else f"met when {post['author']} {verb} it"
        )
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


def _last_window(run: RunDirectory, summary: Summary) -> pa.Table:
    parts = committed_parts(run, summary, "exposure")
    if not parts:
        return TABLES["exposure"].empty_table()
    rows = run.read_part("exposure", parts[-1])
    return rows.filter(pc.field("window_start") == pc.max(rows["window_start"]))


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
