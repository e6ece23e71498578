"""Take forgotten accounts out of a run's other files: checkpoints, orders and the connector's notes.

The pipeline and the connector write these while a study runs, so the archiver goes over each new one too.
"""

from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from pipeline.store import files, orders
from pipeline.store.checkpoints import checkpoint_paths, read_checkpoint
from pipeline.store.names import erased, recognise
from pipeline.store.record import Damaged
from pipeline.store.run import RunDirectory
from policy_state.feedback import Steering
from transforms.windows.orders import Order


class Sweeper:
    """Goes over each file once for each set of forgotten accounts."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._swept: set[tuple[str, frozenset[int]]] = set()

    def sweep(self, *, again: bool = False) -> list[Damaged]:
        """Returns the files that could not be read."""
        run, faults = self._run, []
        if not (digests := orders.forgotten_in(run.path)):
            return []
        notes = [name for name in files.names(run.file("connector")) if name.endswith(".json")]  # others hold hashes
        sweeps = {run.file("steering", name): _sweep_order for name in orders.order_names(run.path)}
        sweeps |= {run.file("connector", name): _sweep_note for name in notes}
        sweeps |= dict.fromkeys(checkpoint_paths(run.path), _sweep_checkpoint)
        present = {(path, digests) for path in sweeps}
        for path, _ in sorted(present if again else present - self._swept):
            try:
                with run.lock(), suppress(FileNotFoundError):  # a checkpoint may have been pruned
                    sweeps[path](path, digests)
            except Damaged as fault:
                faults.append(fault)
        self._swept = present
        return faults


def _without_them(order: Order, digests: Collection[int]) -> Order:
    found = recognise(digests, (), order.accounts)
    return replace(order, accounts=[account for account in order.accounts if account not in found])


def _sweep_order(path: str, digests: Collection[int]) -> None:
    order = orders.read_order(path)
    if (cleaned := _without_them(order, digests)) != order:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_note(path: str, digests: Collection[int]) -> None:
    try:
        note = msgspec.json.decode(files.read(path))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Damaged.at(path, error) from None
    if (cleaned := erased(note, digests)) != note:
        files.write(path, msgspec.json.encode(cleaned))


def _sweep_checkpoint(path: str, digests: Collection[int]) -> None:
    loop = read_checkpoint(path)
    listener, book = loop.listener, loop.orders
    before = (loop.rules, book.waiting, loop.unlisted, len(listener.excluded))
    loop.steer(Steering(pinned=listener.pinned, excluded=sorted(digests)))
    listener.rules = replace(loop.rules, params=erased(loop.rules.params, digests))
    book.waiting = [_without_them(order, digests) for order in book.waiting]
    named = recognise(digests, (), [account for account, _ in loop.unlisted])
    loop.unlisted = [(account, how) for account, how in loop.unlisted if account not in named]
    if (loop.rules, book.waiting, loop.unlisted, len(listener.excluded)) != before:
        files.write(path, loop.to_bytes())
