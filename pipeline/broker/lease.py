"""One process for each role of a study.

A process claims a role by writing to the leases topic, which has one partition and so puts claims in order. It gives
way to any earlier claim whose heartbeat goes on, and deletes those that stay silent. No clocks are compared.
"""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError

from pipeline.broker.clients import CONNECT_SECONDS, abandon, consumer, explained, producer
from pipeline.broker.jvm import is_alive
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from policy_state.errors import EarshotError

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 8.0


class Holder(msgspec.Struct, frozen=True):
    """The value of a heartbeat. Its key is ROLE/TOKEN, and a null value ends the claim."""

    host: str
    pid: int
    pid_namespace: int  # containers can share a host name without seeing each other's processes
    format_version: int = 1

    @classmethod
    def this_process(cls) -> "Holder":
        namespace = Path("/proc/self/ns/pid")
        return cls(socket.gethostname(), os.getpid(), namespace.stat().st_ino if namespace.exists() else 0)

    def is_known_dead(self) -> bool:
        here = Holder.this_process()
        return (self.host, self.pid_namespace) == (here.host, here.pid_namespace) and not is_alive(self.pid)


@contextmanager
def hold(kafka: KafkaSettings, topics: Topics, role: str) -> Iterator[None]:
    """Hold a role for the length of the block, or refuse if a live process has it.

    A holder that was cut off for long enough to be succeeded is interrupted, as by Ctrl-C, and the block raises.
    """
    with closing(consumer(kafka, topics.leases)) as reader:
        claim = _Claim(topics, role, reader, producer(kafka, linger_ms=0, max_block_ms=CONNECT_SECONDS * 1000))
        try:
            with explained(kafka):
                claim.win()
            claim.heart.start()
            yield
        finally:
            claim.release()
            if claim.lost:
                raise EarshotError(
                    f"Another `earshot {role}` took over the study {topics.study} while this one was cut off "
                    "from Kafka or suspended, so this one has stopped."
                ) from None


class _Claim:
    def __init__(self, topics: Topics, role: str, reader: KafkaConsumer, writer: KafkaProducer) -> None:
        self._topics, self._role, self._reader, self._writer = topics, role, reader, writer
        self._key = f"{role}/{uuid.uuid4().hex}".encode()
        self._value = msgspec.json.encode(Holder.this_process())
        self._released = threading.Event()
        self.heart = threading.Thread(target=self._beat, name=f"lease of {role}", daemon=True)
        self.lost = False

    def win(self) -> None:
        self._write(self._key, self._value)
        earlier: dict[bytes, Holder] = {}
        records = self._records()
        deadline = time.monotonic() + 4 * CONNECT_SECONDS
        for key, value in records:
            if key == self._key:
                break
            if time.monotonic() > deadline:
                raise KafkaTimeoutError
            if value is None:
                earlier.pop(key, None)
            elif key.startswith(f"{self._role}/".encode()):
                earlier[key] = msgspec.json.decode(value, type=Holder)

        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and not all(holder.is_known_dead() for holder in earlier.values()):
            key, value = next(records)
            if not key:
                self._write(self._key, self._value)  # later claims must not take this wait for death
            elif value is None:
                earlier.pop(key, None)
            elif key in earlier and not earlier[key].is_known_dead():
                raise EarshotError(
                    f"`earshot {self._role}` is already running for the study {self._topics.study}, as process "
                    f"{earlier[key].pid} on {earlier[key].host}. Stop it first, or give this study another name."
                )
        for key in earlier:
            self._write(key, None)

    def release(self) -> None:
        self._released.set()
        if self.heart.is_alive():
            self.heart.join(2 * HEARTBEAT_SECONDS)
        # If the broker is away, the claim lapses by itself.
        with suppress(KafkaError):
            self._writer.send(self._topics.leases, key=self._key, value=None).get(2)
        abandon(self._writer)

    def _write(self, key: bytes, value: bytes | None) -> None:
        self._writer.send(self._topics.leases, key=key, value=value).get(2 * CONNECT_SECONDS)

    def _records(self) -> Iterator[tuple[bytes, bytes | None]]:
        """The topic's keys and values, with an empty key whenever a heartbeat is due."""
        due = time.monotonic() + HEARTBEAT_SECONDS
        while not self._released.is_set():
            for batch in self._reader.poll(timeout_ms=200).values():
                yield from ((record.key, record.value) for record in batch if record.key)
            if time.monotonic() >= due:
                yield b"", None
                due = time.monotonic() + HEARTBEAT_SECONDS

    def _beat(self) -> None:
        sent = None
        while not self._released.is_set():
            try:
                for key, value in self._records():
                    if key == self._key and value is None:
                        self.lost = True
                        os.kill(os.getpid(), signal.SIGINT)
                        return
                    if not key and (sent is None or sent.is_done):  # heartbeats do not pile up in an outage
                        sent = self._writer.send(self._topics.leases, key=self._key, value=self._value)
            except KafkaError:
                self._released.wait(HEARTBEAT_SECONDS)
