"""Check the researcher's orders against the study, and file them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.inputs.pilot import read_pilot
from pipeline.results.lookup import Opened
from pipeline.results.snapshot import Snapshot
from pipeline.store.manifest import Summary
from pipeline.store.orders import give_order, give_search, read_orders
from pipeline.store.upgrade import topic_under
from pipeline.wording import moment
from policy_state.accounts import hash_texts
from policy_state.errors import EarshotError
from transforms.classify.analyser import load_analyser
from transforms.searches import MOST_HITS, Search, hits_at
from transforms.windows.orders import Action, amendments_from, in_run, steering_for

_CLOCKS_DIFFER = timedelta(minutes=10)


def pinned_accounts(snapshot: Snapshot) -> list[str]:
    """The accounts that are pinned once every order given has taken effect."""
    return _standing(snapshot)[0]


def slots(snapshot: Snapshot) -> int:
    """The k of the next follow set."""
    return _ks(snapshot)[0]


def next_choice(summary: Summary) -> int:
    """The first window that an order can still affect. The set of the one after the last archived is already chosen."""
    return 0 if summary.last_window is None else summary.last_window + 2


def steer(
    opened: Opened, typed: Mapping[Action, Sequence[str]], search: Search | None = None
) -> dict[Action, list[str]]:
    """Give all the orders or none, and return them with their accounts' ids."""
    if opened.summary.mode != "live":
        raise EarshotError(f"{opened.run.path} holds a replay or an export, and only a live study can be steered.")
    orders = {action: list(dict.fromkeys(opened.accounts(names))) for action, names in typed.items() if names}
    with opened.run.lock():
        _check(opened, orders)
        window = opened.run.summary().last_window or 0
        for action, accounts in orders.items():
            give_order(opened.run.path, action, accounts, window)
        if search:
            give_search(opened.run.path, search, max(window, search.stop))
    return orders


def read_search(snapshot: Snapshot, path: str) -> tuple[Search, list[str]]:
    """A search that the researcher ran, judged by the topic in force, and any warnings about its file."""
    summary, run = snapshot.summary, snapshot.run.path
    amendment, _ = amendments_from(read_orders(run).values(), next_choice(summary))
    topic = in_run(topic_under(summary, amendment), run)
    pilot = read_pilot(Settings(topic=topic, pilot=path), ReplayOptions())
    assert pilot is not None
    messages = pilot.messages(summary.window_seconds)
    hits = hits_at(messages, np.flatnonzero(messages.on_topic(np.arange(len(messages)), load_analyser(topic))))
    if not hits:
        raise EarshotError(f"No post of {path} is on the study's topic. To add its accounts, use --seeds.")
    if (last := pilot.posts["time"][-1].as_py()) > datetime.now(UTC) + _CLOCKS_DIFFER:
        raise EarshotError(f"{path} has a post of {moment(last)}, which is in the future. Give its times a zone.")
    search = Search.of(range(int(messages.window[0]), int(messages.window[-1]) + 1), hits, scheduled=False)
    warnings = [f"Only the newest {MOST_HITS:,} on-topic posts are used."] if len(hits) > MOST_HITS else []
    return search, pilot.warnings + warnings


def _ks(snapshot: Snapshot) -> list[int]:
    """The k in force, and that of each amendment still to come."""
    in_force, later = amendments_from(read_orders(snapshot.run.path).values(), next_choice(snapshot.summary))
    return [int(order.changes["k"] if order else snapshot.summary.settings["k"]) for order in (in_force, *later)]


def _standing(snapshot: Snapshot) -> tuple[list[str], set[int]]:
    """The accounts that are pinned, and the hashes of those that are excluded, by all the orders given."""
    orders = list(read_orders(snapshot.run.path).values())
    steering = steering_for(orders, max((order.window for order in orders), default=0))
    excluded = set(steering.excluded)
    return [account for account in steering.pinned if _digest(account) not in excluded], excluded


def _check(snapshot: Snapshot, orders: Mapping[Action, Sequence[str]]) -> None:
    pinned, excluded = _standing(snapshot)
    pins, seeds = set(orders.get("pin", ())), set(orders.get("seed", ()))
    unpins, exclusions = set(orders.get("unpin", ())), set(orders.get("exclude", ()))
    if torn := (pins & unpins) | ((pins | seeds) & exclusions):
        raise EarshotError(f"{min(torn)} is given two orders that contradict each other. Keep one.")
    # Any order that named a forgotten account would write its id into the run again.
    if gone := [account for accounts in orders.values() for account in accounts if _digest(account) in excluded]:
        raise EarshotError(f"{gone[0]} has been excluded or forgotten, and that is for good. Leave it out.")
    if loose := unpins - set(pinned):
        raise EarshotError(f"{min(loose)} is not pinned. `earshot steer RUN` lists the accounts that are.")
    count, k = len({*pinned, *pins} - unpins - exclusions), min(_ks(snapshot))
    if count > k:
        verb = "is" if k == slots(snapshot) else "is to become"
        raise EarshotError(f"That would pin {count:,} accounts, and k {verb} {k:,}. Unpin {count - k:,} first.")


def _digest(account: str) -> int:
    return int(hash_texts([account])[0])
