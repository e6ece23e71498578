"""The connector's side of the control topic: the newest follow set."""

import logging
from typing import Any

import msgspec

from pipeline.broker import clients
from pipeline.broker.clients import read_until
from pipeline.config.kafka import KafkaSettings
from transforms.windows.wire import Control

_log = logging.getLogger(__name__)


class ControlReader:
    def __init__(self, kafka: KafkaSettings, topic: str, study: str) -> None:
        self._kafka, self._study = kafka, study
        self._reader = clients.consumer(kafka, topic)
        self.newest: Control | None = None
        # A restarted pipeline repeats older sets, so the last message need not be the newest.
        with clients.explained(kafka):
            for partition, end in self._reader.end_offsets(list(self._reader.assignment())).items():
                for record in read_until(self._reader, partition, end):
                    self._consider(record)

    def poll(self, timeout: float) -> None:
        with clients.explained(self._kafka):
            for records in self._reader.poll(timeout_ms=1000 * timeout).values():
                for record in records:
                    self._consider(record)

    def close(self) -> None:
        self._reader.close()

    def _consider(self, record: Any) -> None:
        try:
            control = msgspec.json.decode(record.value or b"", type=Control)
        except (msgspec.DecodeError, UnicodeError) as error:
            _log.warning("Ignoring message %d of the control topic: %s", record.offset, error)
            return
        if control.run == self._study and (self.newest is None or control.window > self.newest.window):
            self.newest = control
