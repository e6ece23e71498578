"""The guard that keeps the connectors' tests on this machine."""

import subprocess
import sys

from tests.pipeline.connectors.loopback.sitecustomize import refused


def test_the_guard_knows_loopback_and_stands_in_child_processes():
    """Only its judgement is tried; no socket is involved."""
    subprocess.run([sys.executable, "-P", "-c", "import sys; sys.modules['sitecustomize'].refused"], check=True)
    assert refused("socket.getaddrinfo", ("platform.invalid", 443)) == "platform.invalid"
    assert refused("socket.connect", (None, ("192.0.2.1", 443))) == "192.0.2.1"
    assert refused("socket.connect", (None, ("127.0.0.1", 443))) is None
