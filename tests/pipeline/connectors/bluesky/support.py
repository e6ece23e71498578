"""The accounts and the source table that the Bluesky source's tests share."""

from tests.pipeline.connectors.jetstream import did
from tests.pipeline.connectors.rig import Rig

TALKERS = A, B, C, D, E, F = [did(name) for name in ("heron", "otter", "coot", "vole", "pike", "newt")]
QUIET, STRANGER = did("quiet"), did("stranger")


def table(network, **changes):
    return network.settings(patience=1.5) | changes


def quick_rig(folder, **settings):
    return Rig(folder, window=0.25, **settings)
