"""Keep each role of a study to one process.

A process claims a role by writing to the leases topic, which has one partition and so puts claims in order. It gives
way to any earlier claim whose heartbeat goes on, and deletes those that stay silent. No clocks are compared.
"""

import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError

from pipeline.broker import clients
from pipeline.broker.jvm import is_alive
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from policy_state.errors import EarshotError

_log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 8.0


class LeaseLost(EarshotError):
    """Another process has taken over the role, so this one must write nothing more."""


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
def hold(kafka: KafkaSettings, topics: Topics, role: str, patience: float = 0.0) -> Iterator["Lease"]:
    """Hold a role for the length of the block. Refuse if a live process still has it after `patience` seconds.

    A holder that was cut off for long enough to be succeeded is interrupted, and the block raises `LeaseLost`.
    """
    with ExitStack() as stack:
        reader = stack.enter_context(closing(clients.consumer(kafka, topics.leases)))
        writer = clients.producer(kafka, linger_ms=0, max_block_ms=clients.CONNECT_SECONDS * 1000)
        stack.callback(clients.abandon, writer)
        lease = Lease(kafka, topics, role, reader, writer)
        if interrupts := threading.current_thread() is threading.main_thread():
            # Not SIGINT, which asks a role to finish what it is writing.
            stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
        try:
            with clients.explained(kafka):
                lease.win(patience)
            lease.keep(interrupts=interrupts)
            yield lease
        finally:
            lease.release()


class Lease:
    """This process's claim to a role."""

    def __init__(
        self, kafka: KafkaSettings, topics: Topics, role: str, reader: KafkaConsumer, writer: KafkaProducer
    ) -> None:
        self._kafka, self._topics, self._role, self._reader, self._writer = kafka, topics, role, reader, writer
        self._key = f"{role}/{uuid.uuid4().hex}".encode()
        self._value = msgspec.json.encode(Holder.this_process())
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        self._heartbeat: Any = None  # the future of the latest one
        self._beat_at = -HEARTBEAT_SECONDS
        self._vouched_at = -SILENCE_SECONDS  # when the latest heartbeat that has come back was sent
        self._records = self._exchange()
        self.lost = False

    def is_held(self) -> bool:
        """Whether the role is certainly still this process's. Any thread may ask."""
        return not self.lost and steady_clock() - self._vouched_at <= SILENCE_SECONDS / 2

    def confirm(self) -> None:
        """Return once the role is certainly still this process's, which costs nothing while heartbeats come back.

        Call it before each write: after a suspension, nothing else tells that a successor may be at work.
        """
        began = time.monotonic()
        while not (self.lost or self.is_held()):
            if time.monotonic() - began > clients.OUTAGE_SECONDS:
                with clients.explained(self._kafka):
                    raise KafkaTimeoutError
            time.sleep(0.02)
        self._raise_if_lost()

    def win(self, patience: float) -> None:
        """Wait until every earlier claim has ended, died or fallen silent, and delete those that are left."""
        earlier = self._earlier_claims()
        heard_at = dict.fromkeys(earlier, time.monotonic())
        give_up_at, told = time.monotonic() + patience, False

        def may_be_alive(key: bytes) -> bool:
            return time.monotonic() - heard_at[key] < SILENCE_SECONDS and not earlier[key].is_known_dead()

        while any(map(may_be_alive, earlier)):
            key, value = next(self._records)
            self._raise_if_lost()
            if value is None:
                earlier.pop(key, None)
            elif key in earlier and not earlier[key].is_known_dead():
                heard_at[key], rival = time.monotonic(), f"process {earlier[key].pid} on {earlier[key].host}"
                if heard_at[key] >= give_up_at:
                    raise EarshotError(
                        f"`earshot {self._role}` is already running for the study {self._topics.study}, as {rival}. "
                        "Stop it first, or give this study another name."
                    )
                if not told:
                    _log.info("Waiting for the last `earshot %s`, %s, to end.", self._role, rival)
                told = True
        for key in earlier:
            self._writer.send(self._topics.leases, key=key, value=None).get(2 * clients.CONNECT_SECONDS)

    def keep(self, *, interrupts: bool) -> None:
        """Send heartbeats from now on. With `interrupts`, the main thread is interrupted if the role is lost."""
        self._heart = threading.Thread(target=self._beat, args=[interrupts], name=f"{self._role} lease", daemon=True)
        self._heart.start()

    def release(self) -> None:
        """End the claim, and raise if it had already been taken."""
        self._released.set()
        if self._heart:
            self._heart.join(2 * HEARTBEAT_SECONDS)
        # If the broker is away, the claim lapses by itself.
        with suppress(KafkaError):
            self._writer.send(self._topics.leases, key=self._key, value=None).get(2)
        self._raise_if_lost()

    def _raise_if_lost(self) -> None:
        if self.lost:
            raise LeaseLost(
                f"Another `earshot {self._role}` took over the study {self._topics.study} while this one was cut off "
                "from Kafka or suspended, so this one has stopped."
            ) from None

    def _earlier_claims(self) -> dict[bytes, Holder]:
        """The claims to this role that stand in the topic before this one's first heartbeat."""
        claims: dict[bytes, bytes | None] = {}
        heard_at = time.monotonic()
        for key, value in self._records:
            if key == self._key:
                break
            if key:
                claims[key], heard_at = value, time.monotonic()
            elif time.monotonic() - heard_at > 4 * clients.CONNECT_SECONDS:
                raise KafkaTimeoutError
            if self._heartbeat.failed():
                raise self._heartbeat.exception
        ours = f"{self._role}/".encode()
        return {k: msgspec.json.decode(v, type=Holder) for k, v in claims.items() if v and k.startswith(ours)}

    def _exchange(self) -> Iterator[tuple[bytes, bytes | None]]:
        """Send heartbeats when due, and give the topic's keys and values, with an empty key after each poll."""
        while not self._released.is_set():
            is_free = self._heartbeat is None or self._heartbeat.is_done  # heartbeats do not pile up in an outage
            if is_free and steady_clock() - self._beat_at >= HEARTBEAT_SECONDS:
                self._beat_at = steady_clock()
                headers = [("sent", str(self._beat_at).encode())]
                self._heartbeat = self._writer.send(self._topics.leases, self._value, self._key, headers)
            records = [record for batch in self._reader.poll(timeout_ms=200).values() for record in batch]
            own = [record for record in records if record.key == self._key]
            self.lost = self.lost or any(record.value is None for record in own)
            if own and not self.lost:
                self._vouched_at = float(dict(own[-1].headers)["sent"])
            yield from ((record.key, record.value) for record in records if record.key)
            yield b"", None

    def _beat(self, interrupts: bool) -> None:
        while not (self.lost or self._released.is_set()):
            try:
                next(self._records, None)
                if self._vouched_at == self._beat_at:  # it has come back, so nothing matters until the next is due
                    self._released.wait(self._beat_at + HEARTBEAT_SECONDS - steady_clock())
            except KafkaError:
                self._released.wait(HEARTBEAT_SECONDS)
                self._records = self._exchange()
        if interrupts and not self._released.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


def steady_clock() -> float:
    """Seconds that also pass while the machine sleeps. macOS has no CLOCK_BOOTTIME, but its monotonic clock does so."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
