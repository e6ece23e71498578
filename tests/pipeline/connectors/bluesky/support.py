"""The accounts and the source table that the Bluesky source's tests share."""

from tests.pipeline.connectors.jetstream import did

TALKERS = A, B, C, D, E, F = [did(name) for name in ("heron", "otter", "coot", "vole", "pike", "newt")]
QUIET, STRANGER = did("quiet"), did("stranger")


def table(network, **changes):
    return network.settings(patience=1.5) | changes
