"""The researcher's orders, kept as dated files in the run directory's steering/ and read at every window."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal

import msgspec

from pipeline.store import files
from policy_state.sampling import hash_texts
from policy_state.window import Steering

Action = Literal["seed", "pin", "unpin", "exclude", "forget"]


class Order(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    time: datetime
    window: int  # the first whose follow set it can affect
    action: Action
    accounts: list[str] = []
    digests: list[str] = []  # `forget` names accounts by hash alone


def give_order(run: str, action: Action, accounts: Sequence[str], window: int) -> None:
    now = datetime.now(UTC)
    digests = [f"{value:016x}" for value in hash_texts(accounts).tolist()] if action == "forget" else []
    order = Order(time=now, window=window, action=action, accounts=[] if digests else list(accounts), digests=digests)
    files.write(files.join(run, "steering", f"{now:%Y%m%dT%H%M%S.%f}-{action}.json"), msgspec.json.encode(order))


def read_orders(run: str) -> dict[str, Order]:
    """By path, oldest first."""
    folder = files.join(run, "steering")
    paths = [files.join(folder, name) for name in files.names(folder)]
    return {path: msgspec.json.decode(files.read(path), type=Order) for path in paths}


def forgotten(orders: Iterable[Order]) -> list[int]:
    return [int(digest, 16) for order in orders for digest in order.digests]


def steering_for(orders: Iterable[Order], window: int) -> Steering:
    """What the orders add up to. Forgetting holds for every window, so a restart cannot bring an account back."""
    due = [order for order in orders if order.window <= window or order.action == "forget"]
    pinned: set[str] = set()
    seeds: set[str] = set()
    excluded = set(forgotten(due))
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
