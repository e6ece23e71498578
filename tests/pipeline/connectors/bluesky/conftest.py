"""Jetstream's stand-in, with its talkers already talking."""

from contextlib import closing

import pytest

from tests.pipeline.connectors.asking import Clock
from tests.pipeline.connectors.bluesky.support import TALKERS, quick_rig
from tests.pipeline.connectors.jetstream import Network
from tests.pipeline.studies import wait_for


@pytest.fixture
def network():
    with closing(Network(TALKERS)) as network:
        yield network


@pytest.fixture
def rig(tmp_path):
    return quick_rig(tmp_path)


@pytest.fixture
def let_pass(network, monkeypatch):
    """Lets some seconds pass at once, but for a round of the talkers' posts in the middle of them."""
    clock = Clock(monkeypatch)

    def let_pass(seconds):
        clock.jump(seconds / 2)
        posted = len(network.published)
        wait_for(lambda: len(network.published) >= posted + len(TALKERS), "a round of posts", 20)
        clock.jump(seconds / 2)

    return let_pass
