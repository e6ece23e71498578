"""Bluesky, through Jetstream.

Every report reads this class, so what talks to the network is imported only where it is used.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, Literal

from msgspec import Meta

from pipeline.config.keys import seconds_in
from pipeline.config.starter import Starter
from pipeline.connectors.remote import RETRIES, USUAL_PATIENCE, Patience, require_url
from pipeline.connectors.source import AccountGroup, Findings, Links, Source, SourceContext, SourceSettings
from policy_state.rules import in_methods
from transforms.posts import Profile

_DID = r"(did:[a-z]+:[\w.:%-]+)"
_PUBLIC_API = "https://public.api.bsky.app"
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
        _PUBLIC_API
    )
    follow_hidden: Annotated[
        bool,
        in_methods("We followed no account that asked not to be shown to logged-out viewers."),
        Meta(description="Whether to follow accounts that ask to be hidden from logged-out viewers."),
    ] = True
    handle: Annotated[str | None, Meta(description="For search_every: your account, which logs in to search.")] = None
    password_env: Annotated[str, Meta(description="Environment variable that holds its app password.")] = (
        "BLUESKY_APP_PASSWORD"
    )
    login_api: Annotated[str, Meta(description="The server that hosts that account.")] = "https://bsky.social"
    history: Annotated[
        str | None,
        in_methods("When an account was chosen, we also fetched up to 1,000 of its posts of the {} before."),
        Meta(description="Also fetch what an account wrote for this long before it was chosen, as in 7d."),
    ] = None
    max_url_bytes: Annotated[
        int, Meta(ge=400, le=1_000_000, description="With v2, a longer list of accounts takes another connection.")
    ] = 8000
    catch_up: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds that windows wait for a host to answer again.")
    ] = 86400.0
    patience: Patience = USUAL_PATIENCE

    title = "Bluesky's Jetstream"
    reads_wishes = True
    starter = Starter(
        study="""\
discover = "topic"   # whoever writes on the topic becomes a candidate, so no seeds are needed
keep_matches = true   # store every on-topic post, as well as all that the k accounts write and receive""",
        source="""\
mode = "unfiltered"   # reads the whole public stream; "filtered" reads the k alone, and needs seeds, not discover
follow_hidden = true   # false never follows accounts that ask to be hidden from logged-out viewers
# history = "7d"   # also fetch what an account wrote in the week before it was chosen""",
        advice="It starts from the topic alone, and so reads Bluesky's whole public stream. Edit it",
    )
    links = Links(
        accounts=[(_DID, r"https://bsky.app/profile/\1")],
        posts=[(rf"at://{_DID}/app\.bsky\.feed\.post/(\w[\w.:~-]*)", r"https://bsky.app/profile/\1/post/\2")],
        anywhere=True,
    )

    def __post_init__(self) -> None:
        if self.history is not None:
            seconds_in(self.history, "history")
        for host in self.servers:
            require_url("hosts", host, "wss")
        require_url("api", self.api, "https")
        require_url("login_api", self.login_api, "https")
        if not self.password_env.isidentifier():
            raise ValueError("password_env is the name of an environment variable, not the password or $NAME")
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

    def read_seeds(self, path: str) -> list[str]:
        from pipeline.inputs.lists import read_accounts

        return read_accounts(path, groups=True)

    def is_group(self, text: str) -> bool:
        from pipeline.connectors.bluesky.appview import is_address

        return is_address(text)

    def find_accounts(self, groups: Sequence[str], searches: Sequence[str], limit: int) -> list[AccountGroup]:
        from pipeline.connectors.bluesky.appview import AppView, group_at, search

        with closing(AppView(self, RETRIES)) as appview:
            found = [group_at(appview, address) for address in groups]
            return found + [search(appview, words, limit) for words in searches]

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        from pipeline.connectors.bluesky.appview import recheck

        return recheck(self, ids)

    def profiles(self, accounts: Sequence[str]) -> Iterator[Sequence[Profile]]:
        from pipeline.connectors.bluesky.profiles import fetch_all

        return fetch_all(self, accounts)


def open_source(settings: BlueskySettings, context: SourceContext) -> Source:
    from pipeline.connectors.bluesky.source import Bluesky

    return Bluesky(settings, context)
