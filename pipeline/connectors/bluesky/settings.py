"""The [source] table of a Bluesky study."""

from typing import Annotated, Literal

from msgspec import Meta

from pipeline.connectors.remote import USUAL_PATIENCE, Patience, require_url
from pipeline.connectors.source import SourceSettings

PUBLIC_API = "https://public.api.bsky.app"
_PUBLIC_HOSTS = {
    "v1": [f"wss://jetstream{number}.us-{coast}.bsky.network" for number in (1, 2) for coast in ("east", "west")],
    "v2": [f"wss://jetstream.us-{coast}.bsky.network" for coast in ("east", "west")],
}


class BlueskySettings(SourceSettings, tag="bluesky", frozen=True, kw_only=True):
    mode: Annotated[
        Literal["filtered", "unfiltered"],
        Meta(description="Who filters: the server, or Earshot, which alone gives reposts and replies received."),
    ] = "filtered"
    protocol: Annotated[Literal["v1", "v2"], Meta(description="Jetstream's protocol.")] = "v2"
    hosts: Annotated[
        Annotated[list[str], Meta(min_length=1)] | str | None,
        Meta(description="Jetstream servers, tried in turn. Left out, Bluesky's own."),
    ] = None
    api: Annotated[str, Meta(description="Gives profiles, lists, and the text of reposted and quoted posts.")] = (
        PUBLIC_API
    )
    follow_hidden: Annotated[
        bool, Meta(description="Whether to follow accounts that ask to be hidden from logged-out viewers.")
    ] = True
    max_url_bytes: Annotated[
        int, Meta(ge=400, le=1_000_000, description="With v2, a longer list of accounts takes another connection.")
    ] = 8000
    catch_up: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds that windows wait for a host to answer again.")
    ] = 86400.0
    patience: Patience = USUAL_PATIENCE

    def __post_init__(self) -> None:
        for host in self.servers:
            require_url("hosts", host, "wss")
        require_url("api", self.api, "https")
        if self.catch_up < 2 * self.patience:
            raise ValueError(f"catch_up must be at least twice patience, so {2 * self.patience:g} seconds")

    @property
    def servers(self) -> list[str]:
        hosts = self.hosts.split(",") if isinstance(self.hosts, str) else self.hosts or _PUBLIC_HOSTS[self.protocol]
        # A host is often copied with its path.
        bare = (host.strip().partition("/xrpc/")[0].rstrip("/").removesuffix("/subscribe") for host in hosts)
        return list(dict.fromkeys(bare))

    @property
    def beat(self) -> float:
        """Seconds between looks at a quiet connection."""
        return self.patience / 30

    @property
    def rewind(self) -> float:
        """Seconds by which a cursor is set early, since hosts stamp an event at slightly different times."""
        return self.patience / 6
