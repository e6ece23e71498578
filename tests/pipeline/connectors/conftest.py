import os
from pathlib import Path

import pytest

from tests.pipeline.connectors.asking import Asker, Clock
from tests.pipeline.connectors.loopback import sitecustomize
from tests.pipeline.connectors.rig import Rig


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path_factory):
    """A source takes a refusal for an outage and carries on, so the refusals are listed and fail the test."""
    record = tmp_path_factory.mktemp("guard") / "refused"
    monkeypatch.setenv(sitecustomize.RECORD, str(record))
    monkeypatch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(record.parent))  # or every client would load all the public authorities
    yield
    assert not record.exists(), f"tried to reach {record.read_text()}"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def asker(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.connectors.polled._SPREAD", 0)
    return Asker(tmp_path, Clock(monkeypatch))
