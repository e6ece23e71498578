"""Take forgotten accounts out of a run's other files: checkpoints, orders and the connector's notes.

The pipeline and the connector write these while a study runs, so the archiver goes over each new one too.
"""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.results.forgetting.names import Names, recognise, texts_in
from pipeline.store import files
from pipeline.store.checkpoints import checkpoint_paths
from pipeline.store.orders import Order, forgotten, read_orders
from pipeline.store.run import RunDirectory
from policy_state.window import Steering
from transforms.loop import Loop


def forgotten_in(run: RunDirectory) -> frozenset[int]:
    return frozenset(forgotten(read_orders(run.path).values()))


def erased(value: Any, digests: Collection[int]) -> Any:
    """JSON-like data without the names that have these hashes."""
    texts = list(texts_in(value))
    items = {item.strip() for text in texts for item in [text, *text.split(",")]}
    found = recognise(digests, texts, items)
    return Names(found, items - found).erased_throughout(value) if found else value


class Sweeper:
    """Goes over each file once for each set of forgotten accounts. Call it while holding the run's lock."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._swept: set[tuple[str, frozenset[int]]] = set()

    def sweep(self, *, again: bool = False) -> None:
        orders = read_orders(self._run.path)
        if not (digests := frozenset(forgotten(orders.values()))):
            return
        notes = [self._run.file("connector", name) for name in files.names(self._run.file("connector"))]
        present = {(path, digests) for path in [*orders, *checkpoint_paths(self._run.path), *notes]}
        for path, _ in present if again else present - self._swept:
            if path in orders:
                _sweep_order(path, orders[path], digests)
            elif path in notes:
                _sweep_note(path, digests)
            else:
                _sweep_checkpoint(path, digests)
        self._swept = present


def _sweep_order(path: str, order: Order, digests: Collection[int]) -> None:
    found = recognise(digests, (), order.accounts)
    if found:
        kept = [account for account in order.accounts if account not in found]
        files.write(path, msgspec.json.encode(replace(order, accounts=kept)))


def _sweep_note(path: str, digests: Collection[int]) -> None:
    if path.endswith(".json"):  # the others hold only hashes
        note = msgspec.json.decode(files.read(path))
        if (cleaned := erased(note, digests)) != note:
            files.write(path, msgspec.json.encode(cleaned))


def _sweep_checkpoint(path: str, digests: Collection[int]) -> None:
    loop = Loop.from_bytes(files.read(path))
    listener, params = loop.listener, erased(loop.rules.params, digests)
    if params != loop.rules.params or not set(digests) <= set(listener.excluded.tolist()):
        loop.steer(Steering(pinned=listener.pinned, excluded=sorted(digests)))
        listener.rules = replace(loop.rules, params=params)
        files.write(path, loop.to_bytes())
