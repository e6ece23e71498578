"""The researcher's orders: seeds, pins, exclusions, amendments and searches. They reach a pipeline through its log."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

import fsspec
from msgspec import Meta, Struct, convert
from msgspec.structs import asdict, replace

from policy_state.accounts import hash_texts
from policy_state.errors import EarshotError
from policy_state.feedback import Steering
from policy_state.rules import Changes, Rules, changeable
from transforms.classify.spec import FITTED, PATH_FIELDS, Judge, TopicSpec, digest
from transforms.searches import Search

Action = Literal["seed", "pin", "unpin", "exclude", "forget", "amend", "search"]
TOPIC_FILES = "state/topics"  # where a run keeps unchanging copies of the files that its topics need
AMENDABLE = changeable(Changes.BY_AMENDMENT)


class Order(Struct, frozen=True, kw_only=True):
    """One order. It goes to partition 0 of the posts topic, any number of times, and no seal counts it."""

    format_version: Literal[1] = 1
    time: Annotated[datetime, Meta(description="When it was given. With the action, this identifies it.")]
    window: Annotated[int, Meta(description="The first window whose follow set it may affect.")]
    action: Action
    accounts: list[str] = []
    digests: Annotated[
        list[Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]], Meta(description="For forget: the accounts' hashes.")
    ] = []
    changes: Annotated[
        dict[str, Any], Meta(description="For amend: k, the five weights as a list, random_share or daily_posts.")
    ] = {}
    topic: Annotated[TopicSpec | None, Meta(description="For amend: the topic, in files that never change.")] = None
    fingerprint: Annotated[str, Meta(description="Of that topic's content.")] = ""
    judges: Annotated[list[Judge], Meta(description="The models that score that topic.")] = []
    search: Annotated[Search | None, Meta(description="For search: what it found.")] = None

    def __post_init__(self) -> None:
        if (self.action == "search") != bool(search := self.search):
            raise ValueError("an order has a search if, and only if, that is its action")
        if search and not (
            search.start <= search.stop <= self.window and all(hit[0] < search.stop for hit in search.hits)
        ):
            raise ValueError("a search must end after its hits, and no later than the order's window")

    @property
    def id(self) -> str:
        return f"{self.time:%Y%m%dT%H%M%S.%f}-{self.action}"

    def applied_to(self, rules: Rules) -> Rules:
        """The rules as this amendment leaves them."""
        if unknown := self.changes.keys() - set(AMENDABLE):
            raise EarshotError(f"{min(unknown)} is not a setting that can change.")
        return convert(asdict(rules) | self.changes, Rules)


class OrderBook(Struct, kw_only=True):
    """What a study's state keeps of its orders, so that each is obeyed once, and at its window."""

    received: list[str] = []
    waiting: list[Order] = []
    amendment: str | None = None  # the id of the latest one in force
    topic: TopicSpec | None = None  # the one in force, if the state was told of it

    def add(self, orders: Iterable[Order]) -> None:
        for order in orders:
            if order.id not in self.received:
                self.received.append(order.id)
                self.waiting.append(order)

    def take_due(self, window: int) -> list[Order]:
        """Remove and return the orders that bear on a window's follow set, in the order that they were given."""
        due = sorted((order for order in self.waiting if _is_due(order, window)), key=lambda order: order.id)
        self.waiting = [order for order in self.waiting if not _is_due(order, window)]
        due, unfinished = _with_whole_searches(due)
        self.waiting += unfinished
        return [order for order in due if order.action != "amend" or order.id > (self.amendment or "")]


def _with_whole_searches(orders: list[Order]) -> tuple[list[Order], list[Order]]:
    """The orders with each search's parts joined, and apart from them the parts whose others are still to come."""
    whole, parts = [], defaultdict[datetime, list[tuple[Order, Search]]](list)
    for order in orders:
        if not (search := order.search):
            whole.append(order)
            continue
        parts[time := order.time - timedelta(microseconds=search.part)].append((order, search))
        if len(parts[time]) == search.parts:
            hits = [hit for _, part in parts.pop(time) for hit in part.hits if hit[0] < search.stop]
            whole.append(replace(order, search=replace(search, hits=hits)))
    return whole, [order for some in parts.values() for order, _ in some]


def amendments_from(orders: Iterable[Order], window: int) -> tuple[Order | None, list[Order]]:
    """The amendment in force at a window, and those that will take effect after it.

    Each holds all the settings that can change, so one that was given earlier never takes effect after a later one.
    """
    standing: list[Order] = []
    for order in sorted((order for order in orders if order.action == "amend"), key=lambda order: order.id):
        standing = [*(earlier for earlier in standing if earlier.window <= order.window), order]
    begun = [order for order in standing if order.window <= window]
    return begun[-1] if begun else None, standing[len(begun) :]


def in_run(topic: TopicSpec, run: str) -> TopicSpec:
    """The topic with its copied files named where the run is now, since a study's folder may have been moved."""
    paths = {name: str(getattr(topic, name)).rpartition(f"/{TOPIC_FILES}/") for name in PATH_FIELDS}
    moved = {name: run.rstrip("/") + folder + rest for name, (_, folder, rest) in paths.items() if folder}
    topic = replace(topic, **moved, topics={name: in_run(each, run) for name, each in topic.topics.items()})
    if "examples" in moved and not topic.is_fitted:  # 0.2.0 copied them, and an upgrade puts weights in their place
        system, path = fsspec.url_to_fs(topic.examples, use_listings_cache=False)
        return topic if system.exists(path) else replace(topic, examples=fit_of_copy(topic))
    return topic


def fit_of_copy(topic: TopicSpec) -> str:
    """Where a run keeps what a topic learned from its copy of some examples."""
    return f"{topic.examples}.{digest(topic.describe or '', topic.embedding_model)}{FITTED}"


def forgotten(orders: Iterable[Order]) -> list[int]:
    """The hashes of the accounts that these orders forget."""
    return [int(digest, 16) for order in orders for digest in order.digests]


def steering_for(orders: Iterable[Order], window: int, already_pinned: Sequence[str] = ()) -> Steering:
    """What orders add up to at a window."""
    due = [order for order in orders if _is_due(order, window)]
    pinned, excluded = set(already_pinned), set(forgotten(due))
    seeds: set[str] = set()
    for order in due:
        match order.action:
            case "seed":
                seeds.update(order.accounts)
            case "pin":
                pinned.update(order.accounts)
            case "unpin":
                pinned.difference_update(order.accounts)
            case "exclude":
                excluded.update(hash_texts(order.accounts).tolist())
    return Steering(pinned=sorted(pinned), seeds=sorted(seeds), excluded=sorted(excluded))


def _is_due(order: Order, window: int) -> bool:
    return order.window <= window or order.action == "forget"  # forgetting waits for no window
