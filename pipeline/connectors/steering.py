"""Carry the orders filed in a run's steering/ into the posts topic, and read what an amendment asks of a connector."""

import logging
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from pipeline.broker import clients
from pipeline.config.kafka import KafkaSettings
from pipeline.config.settings import Settings
from pipeline.store import files
from pipeline.store.orders import order_names, read_order
from policy_state.errors import EarshotError
from transforms.windows.orders import Order, in_run
from transforms.windows.wire import RecordKey

S = TypeVar("S", bound=Settings)

_log = logging.getLogger(__name__)

_ACCOUNTS_PER_RECORD = 1000


class OrderRelay:
    """Sends each filed order to the pipeline. A new relay sends them all again, and the pipeline obeys each once."""

    def __init__(self, kafka: KafkaSettings, topic: str, run: str) -> None:
        self._kafka, self._topic, self._run = kafka, topic, run
        self._producer = clients.producer(kafka)
        self._handled: set[str] = set()

    def send_new(self) -> None:
        """Return once every order filed so far is in the log."""
        for name in order_names(self._run):
            if name not in self._handled:
                self._send(files.join(self._run, "steering", name))
                self._handled.add(name)

    def close(self) -> None:
        clients.abandon(self._producer)

    def _send(self, path: str) -> None:
        try:
            order = read_order(path)
        except EarshotError as error:  # one bad file must not stop the capture
            _log.warning("An order is not obeyed: %s", error)
            return
        values = [msgspec.json.encode(piece) for piece in in_pieces(order)]
        if max(map(len, values)) > self._kafka.max_payload_bytes:
            _log.warning("An order is not obeyed: %s is larger than a message to Kafka may be.", path)
            return
        key = msgspec.json.encode(RecordKey(type="order", window=order.window))
        with clients.explained(self._kafka):
            sent = [self._producer.send(self._topic, value, key, partition=0) for value in values]
        clients.confirm(self._kafka, self._producer, sent)


def in_pieces(order: Order) -> Iterator[Order]:
    """An order as orders that each fit a message. They are a microsecond apart, as the time identifies an order."""
    for index, start in enumerate(range(0, max(len(order.accounts), len(order.digests), 1), _ACCOUNTS_PER_RECORD)):
        piece = slice(start, start + _ACCOUNTS_PER_RECORD)
        time = order.time + timedelta(microseconds=index)
        yield replace(order, time=time, accounts=order.accounts[piece], digests=order.digests[piece])


def amended(settings: S, run: str, amendment: str) -> S:
    """The settings with the topic, k and budget of the amendment of this id."""
    if (name := f"{amendment}.json") not in order_names(run):
        _log.warning("The connector cannot follow the amendment %r, which is not in the run's steering/.", amendment)
        return settings
    order = read_order(files.join(run, "steering", name))
    changes = {key: order.changes[key] for key in ("k", "daily_posts") if key in order.changes}
    return replace(settings, **changes, **(asdict(in_run(order.topic, run)) if order.topic else {}))
