"""Jetstream's stand-in, with its talkers already talking."""

from contextlib import closing

import pytest

from tests.pipeline.connectors.bluesky.support import TALKERS, quick_rig
from tests.pipeline.connectors.jetstream import Network


@pytest.fixture
def network():
    with closing(Network(TALKERS)) as network:
        yield network


@pytest.fixture
def rig(tmp_path):
    return quick_rig(tmp_path)
