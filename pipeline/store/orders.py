"""File the researcher's orders in a run's steering/, one dated JSON file each, and read them back."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from pipeline.store import files
from pipeline.store.manifest import MANIFEST, Damaged, read_manifest
from policy_state.accounts import hash_texts
from transforms.searches import Search
from transforms.windows.orders import Action, Order, forgotten

_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}-[a-z]+\.json")  # anything else there, such as desktop.ini, is not ours


def give_order(run: str, action: Action, accounts: Sequence[str], window: int) -> Order:
    """File an order about accounts. One to forget them names them by hash alone."""
    digests = digests_of(accounts) if action == "forget" else []
    named = [] if digests else list(accounts)
    return file_order(run, Order(time=datetime.now(UTC), window=window, action=action, accounts=named, digests=digests))


def give_search(run: str, search: Search, window: int) -> Order:
    """File a search, without the accounts that the run has forgotten."""
    kept = search.without(forgotten_in(run))
    return file_order(run, Order(time=datetime.now(UTC), window=window, action="search", search=kept))


def digests_of(names: Iterable[str]) -> list[str]:
    return [f"{value:016x}" for value in hash_texts(names).tolist()]


def file_order(run: str, order: Order) -> Order:
    files.write(files.join(run, "steering", f"{order.id}.json"), msgspec.json.encode(order))
    return order


def order_names(run: str) -> list[str]:
    """The names of the files in steering/ that hold orders, oldest first."""
    return list(filter(_NAME.fullmatch, files.names(files.join(run, "steering"))))


def read_order(path: str) -> Order:
    try:
        return msgspec.json.decode(files.read(path).decode(), type=Order)  # or a damaged key is just skipped
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged.at(path, error) from None


def read_orders(run: str) -> dict[str, Order]:
    """Every order by its path, oldest first."""
    paths = [files.join(run, "steering", name) for name in order_names(run)]
    return {path: read_order(path) for path in paths}


def forgotten_in(run: str) -> frozenset[int]:
    """The hashes of every name that the run has been told to forget, even if an order's file has since been lost."""
    copies: dict[str, Order] = {}
    with suppress(Damaged):
        copies = read_manifest(run).forgotten if files.exists(files.join(run, MANIFEST)) else {}
    others = [read_order(files.join(run, "steering", name)) for name in forgetting_orders(run) if name not in copies]
    return frozenset(forgotten([*copies.values(), *others]))


def forgetting_orders(run: str) -> list[str]:
    return list(filter(is_forgetting, order_names(run)))


def is_forgetting(name: str) -> bool:
    """Whether a file's name is that of an order to forget."""
    return bool(_NAME.fullmatch(name)) and name.endswith("-forget.json")
