"""Bluesky, through Jetstream: the source's settings, and what `earshot seeds` and `earshot recheck` ask of its API."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from pipeline.config.keys import seconds_in
from pipeline.config.starter import Starter
from pipeline.connectors.bluesky.appview import DID, PAGE, POST, REPOST, Actor, AppView, Paged, is_post
from pipeline.connectors.remote import RETRIES, USUAL_PATIENCE, Patience, Refusal, batches, require_url
from pipeline.connectors.source import AccountGroup, Findings, Links, Source, SourceContext, SourceSettings
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from policy_state.rules import in_methods
from transforms.parse.lists import read_accounts
from transforms.parse.problems import quoted
from transforms.posts import Deletion, Profile

_log = logging.getLogger(__name__)

_MOST_MEMBERS = 50_000
_FEED_PAGES = 5  # a feed has no end, so its latest posts stand for it
_SEARCH_PAGES = 50
# How much `earshot recheck` asks about between two commits, so that a failure hours in does not undo the work.
_POSTS_AT_ONCE, _PROFILES_AT_ONCE = 2000, 20_000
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
        float, Meta(gt=0, le=DAY, description="Seconds that windows wait for a host to answer again.")
    ] = float(DAY)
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
        accounts=[(f"({DID})", r"https://bsky.app/profile/\1")],
        posts=[(rf"at://({DID})/app\.bsky\.feed\.post/(\w[\w.:~-]*)", r"https://bsky.app/profile/\1/post/\2")],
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
        return read_accounts(path, groups=True)

    def is_group(self, text: str) -> bool:
        return bool(_ANY_ADDRESS.match(text))

    def find_accounts(self, groups: Sequence[str], searches: Sequence[str], limit: int) -> list[AccountGroup]:
        with self.asking() as appview:
            found = [_group_at(appview, address) for address in groups]
            return found + [_search(appview, words, limit) for words in searches]

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        uris = sorted(uri for uri in ids if is_post(uri.replace(REPOST, POST)))  # by author
        with self.asking() as appview:
            yield from (_findings(appview, some) for some in batches(uris, _POSTS_AT_ONCE))

    def profiles(self, accounts: Sequence[str]) -> Iterator[Sequence[Profile]]:
        with self.asking() as appview:
            yield from map(appview.profiles, batches(accounts, _PROFILES_AT_ONCE))

    def asking(self, url: str | None = None) -> closing[AppView]:
        """The API, for a command that waits until it answers."""
        return closing(AppView(url or self.api, self.patience, RETRIES))


def open_source(settings: BlueskySettings, context: SourceContext) -> Source:
    from pipeline.connectors.bluesky.source import Bluesky

    return Bluesky(settings, context)


_LIST, _PACK, _FEED = "app.bsky.graph.list", "app.bsky.graph.starterpack", "app.bsky.feed.generator"
_OWNER, _KEY = r"@?(?P<owner>[\w.:%-]+)", r"(?P<key>[\w.:~-]+)"
_SITE = r"(?:https?://)?(?:\w+\.)?bsky\.app"
_ADDRESSES = [
    (re.compile(pattern, re.ASCII | re.IGNORECASE), collection)
    for pattern, collection in [
        (rf"{_SITE}/profile/{_OWNER}/lists/{_KEY}", _LIST),
        (rf"{_SITE}/profile/{_OWNER}/feed/{_KEY}", _FEED),
        (rf"{_SITE}/(?:starter-pack|start)/{_OWNER}/{_KEY}", _PACK),
        *((rf"at://{_OWNER}/{re.escape(collection)}/{_KEY}", collection) for collection in (_LIST, _PACK, _FEED)),
    ]
]
_ANY_ADDRESS = re.compile(rf"{_SITE}/|at://", re.ASCII | re.IGNORECASE)


class _List(msgspec.Struct):
    uri: str
    name: str = ""
    purpose: str = ""


class _Pack(msgspec.Struct):
    list: _List | None = None  # absent once its owner has deleted the list


class _PackAnswer(msgspec.Struct, rename="camel"):
    starter_pack: _Pack


class _Member(msgspec.Struct):
    subject: Actor


class _FeedPost(msgspec.Struct):
    author: Actor


class _FeedItem(msgspec.Struct):
    post: _FeedPost


class _AccountsPage(Paged):
    """A page of a list, of a feed or of a search."""

    items: Sequence[_Member] = ()
    feed: Sequence[_FeedItem] = ()
    actors: Sequence[Actor] = ()
    about: _List | None = msgspec.field(default=None, name="list")


def _group_at(appview: AppView, address: str) -> AccountGroup:
    """The members of a list or a starter pack, or the authors of a feed's latest posts."""
    matches = ((match, collection) for pattern, collection in _ADDRESSES if (match := pattern.match(address)))
    if (found := next(matches, None)) is None:
        raise EarshotError(
            f"{address} is not the full address of a list, a starter pack or a feed. "
            "If it is a short link, open it in a browser and give the address that it leads to."
        )
    match, collection = found
    (owner,) = appview.ids([match["owner"]])  # the API takes no handle inside an address
    uri = f"at://{owner}/{collection}/{match['key']}"
    try:
        group = {_LIST: _list, _PACK: _pack, _FEED: _feed}[collection](appview, uri)
    except EarshotError as error:
        cause = quoted(error.message or error.error) if isinstance(error, Refusal) else error
        raise EarshotError(f"Cannot read {address}: {cause}. Check the address, or try again later.") from None
    if group.warning:
        _log.warning("%s", group.warning)
    return group


def _list(appview: AppView, uri: str) -> AccountGroup:
    pages = list(appview.pages("app.bsky.graph.getList", {"list": uri}, _AccountsPage, _MOST_MEMBERS // PAGE))
    if pages[-1].cursor:
        raise EarshotError(f"it has over {_MOST_MEMBERS:,} members")
    about, warning = pages[0].about or _List(uri), None
    if about.purpose.endswith("#modlist"):
        warning = (
            f"{quoted(about.name)} is a moderation list: it names accounts that its owner wants muted or blocked. "
            "Check that you mean to follow them."
        )
    return AccountGroup(
        f"Members of {about.name}", [item.subject.profile() for page in pages for item in page.items], warning
    )


def _pack(appview: AppView, uri: str) -> AccountGroup:
    """A pack shows only a sample of its members. Its list has them all."""
    pack = appview.get("app.bsky.graph.getStarterPack", {"starterPack": uri}, _PackAnswer).starter_pack
    if pack.list is None:
        raise EarshotError("its list has been deleted")
    return _list(appview, pack.list.uri)


def _feed(appview: AppView, uri: str) -> AccountGroup:
    pages = appview.pages("app.bsky.feed.getFeed", {"feed": uri}, _AccountsPage, _FEED_PAGES)
    authors = {item.post.author.did: item.post.author.profile() for page in pages for item in page.feed}
    return AccountGroup(f"Authors of the latest posts in the feed {uri.rpartition('/')[2]}", list(authors.values()))


def _search(appview: AppView, words: str, limit: int) -> AccountGroup:
    """The first accounts that Bluesky finds for some words. It searches profiles, not posts."""
    members: dict[str, Profile] = {}
    for page in appview.pages("app.bsky.actor.searchActors", {"q": words}, _AccountsPage, _SEARCH_PAGES):
        members |= {actor.did: actor.profile() for actor in page.actors}
        if len(members) >= limit:
            break
    return AccountGroup(f"Profiles found for {words}", list(members.values())[:limit])


def _findings(appview: AppView, uris: Sequence[str]) -> Findings:
    """What became of some posts and reposts. A call that fails raises, and so finds nothing gone.

    The API leaves a post out, with no reason, both when it was deleted and when its author cannot be seen for now. So
    every absence is followed by a question about the author.
    """
    profiles = appview.profiles(map(_author, uris))
    active = {profile.account for profile in profiles}
    asked = [uri for uri in uris if _author(uri) in active]
    present = {uri for uri, _ in appview.posts(asked)}
    present.update(uri for uri in asked if not is_post(uri) and _repost_exists(appview, uri))
    absent = [Deletion(uri, _author(uri)) for uri in uris if uri not in present]

    # Asked again, since an account may have been deactivated in the meantime.
    authors = {_author(uri) for uri in uris if uri not in present}
    active = {profile.account for profile in appview.profiles(sorted(authors & active))}
    deleted = {account for account in sorted(authors - active) if _is_deleted(appview, account)}
    certain = active | deleted
    gone = [post for post in absent if post.account in certain] + [Deletion(None, each) for each in sorted(deleted)]
    return Findings(len(uris), gone, [post for post in absent if post.account not in certain], profiles)


def _author(uri: str) -> str:
    return uri.split("/")[2]


def _repost_exists(appview: AppView, uri: str) -> bool:
    """`getPosts` never returns a repost, so each takes a call of its own."""
    query = dict(zip(("repo", "collection", "rkey"), uri.split("/")[2:], strict=True))
    try:
        appview.get("com.atproto.repo.getRecord", query, msgspec.Raw)
    except Refusal as refusal:
        return refusal.error != "RecordNotFound"
    return True


def _is_deleted(appview: AppView, account: str) -> bool:
    """Only the call for a single profile tells a deleted account from a deactivated or a suspended one."""
    try:
        appview.get("app.bsky.actor.getProfile", {"actor": account}, msgspec.Raw)
    except Refusal as refusal:
        return refusal.message == "Profile not found"
    return False
