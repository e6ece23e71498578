"""Before a Bluesky study starts: its settings, its seeds' handles and `check`."""

import msgspec
import pytest

from pipeline.connectors import bluesky
from policy_state.errors import EarshotError
from tests.pipeline.connectors.bluesky.support import A, table
from tests.pipeline.connectors.jetstream import did
from tests.pipeline.connectors.rig import source_in


def test_resolving_asks_only_for_handles_and_names_those_it_cannot_find(network, tmp_path):
    handles = {f"user{number}.example.org": network.api.add_account(did(f"user{number}")) for number in range(30)}
    with source_in(tmp_path, table(network)) as source:
        assert source.resolve([A, "did:web:Example.org"]) == [A, "did:web:Example.org"]
        assert not network.api.calls
        assert source.resolve([*handles, A, "@User1.Example.org"]) == [
            *handles.values(),
            A,
            did("user1"),
        ]
        with pytest.raises(EarshotError, match=r"no account named 'nobody\.example\.org', 'heron'\."):
            source.resolve(["user1.example.org", "nobody.example.org", "heron"])
    assert not network.subscriptions()


def test_check_tries_each_host_and_the_api(network, tmp_path):
    first, second = network.hosts
    with source_in(tmp_path, table(network)) as source:
        assert source.check() == []
    first.refusal = network.api.refusals["*"] = 503
    with source_in(tmp_path, table(network), k=5000) as source:
        host, api, size = source.check()
        assert host == f"{first.url} refused the connection with HTTP 503."
        assert "Cannot look up handles" in api
        assert "27 connections" in size
    second.stalled = True
    with (
        source_in(tmp_path, table(network, patience=0.3)) as source,
        pytest.raises(EarshotError, match=r"No Jetstream host works.*sent nothing"),
    ):
        source.check()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hosts": ["jetstream.invalid"]}, "wss://HOST"),
        ({"hosts": "ws://jetstream.invalid"}, "wss://HOST"),
        ({"api": "https://me:secret@api.invalid"}, "no login"),
        ({"catch_up": 5}, "at least twice patience"),
    ],
)
def test_unusable_settings_are_refused(setting, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(setting, bluesky.BlueskySettings)
