"""Beam's Python servers listen on every interface, take no login, and have no setting for either."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from grpc._server import _Server

from pipeline.broker.jvm import LOOPBACK


@contextmanager
def grpc_on_loopback() -> Iterator[None]:
    """Servers that start within the block are reachable from this machine alone."""
    add_port = _Server.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", LOOPBACK))

    with patch.object(_Server, "add_insecure_port", add_loopback_port):
        yield
