"""News sites, blogs, podcasts, channels and subreddits, through their feeds. An account is a feed's address."""

import asyncio
import operator
import re
import time
from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b, shake_256
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

from pipeline.config.starter import Starter
from pipeline.connectors.polled import (
    FULL_FETCH_SECONDS,
    Listed,
    Memo,
    NoTurn,
    Page,
    PolledSettings,
    PolledSource,
    Unanswered,
    digest,
)
from pipeline.connectors.remote import present, seconds_until, span
from pipeline.connectors.source import Links
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.parse.columns import matching
from transforms.parse.lists import ListFile
from transforms.parse.platforms.canonical import as_record
from transforms.parse.platforms.feeds import Feed, NoFeed, feed_named_in, read_feed, refuse_entities
from transforms.parse.problems import Unusable, quoted
from transforms.polling import TOO_SOON

if TYPE_CHECKING:
    from pipeline.connectors.web import Reply

_LONGEST_ADDRESS = 500
_LIST_MEGABYTES = 64
_CLAIM_SECONDS = 8 * DAY  # every source is asked weekly, so one that has not been is out of the study
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_COLUMNS = "feed feed_url feeds rss rss_url xml_url url urls address link site website".split()  # noqa: SIM905
_COMMENT = re.compile(r"(^|\s)#.*")
_EDGES = " \t\xa0\"',;"
_YOUTUBE = "https://www.youtube.com/feeds/videos.xml"


class FeedSettings(PolledSettings, tag="feeds", frozen=True, kw_only=True):
    title = "web feeds"
    page = 20
    starter = Starter(
        study='seeds = "feeds.opml"   # or a list of addresses, one a line; k is the requests in each window',
        source='# contact = "you@example.org"   # sent with every request, so that a site\'s operator can reach you',
        advice="Edit it, put your feeds in feeds.opml beside it",
    )
    links = Links(
        accounts=[(r'(https?://[^\s"<>]+)', r"\1")], posts=[(r'(https?://[^\s"<>#]+)#\w+', r"\1")], formats=["feed"]
    )

    @classmethod
    def id_of(cls, typed: str) -> str:
        return _account(typed)

    def read_seeds(self, path: str) -> list[str]:
        """The addresses in an OPML file, a list, or a table's column."""
        file = ListFile.read(path, "feed", _LIST_MEGABYTES)
        if file.text.lstrip().startswith("<"):
            accounts = [_account(address, f"{path}: ") for address in _outlines(file)]
        else:
            file = file.without(_COMMENT)
            table = file.table(lambda header: bool(matching(header, _COLUMNS)))
            cells = table.column(matching(table.header, _COLUMNS)[0]) if table else file.lines()
            typed = [(line, text) for line, cell in cells if (text := cell.strip(_EDGES))]
            is_headed = typed and matching([typed[0][1]], _COLUMNS)
            accounts = [_account(text, f"{path}, line {line}: ") for line, text in typed[bool(is_headed) :]]
        if not accounts:
            raise EarshotError(f"{path} lists no feeds. Write one address a line, or give an OPML file.")
        return list(dict.fromkeys(accounts))


def _outlines(file: ListFile) -> list[str]:
    import listparser

    opml = file.text.encode()  # given a text, listparser would fetch it as an address
    try:
        refuse_entities(opml)
    except Unusable as problem:
        raise EarshotError(f"{file.name} cannot be read: {problem}.") from None
    found = listparser.parse(opml)
    return [each.url for each in (*found.feeds, *found.opportunities)]


def _account(typed: str, place: str = "") -> str:
    try:
        return feed_address(typed)
    except Unusable as problem:
        raise EarshotError(f"{place}{problem}.") from None


def feed_address(typed: str) -> str:
    """The account that an address stands for. Where the feed's own address follows from it, it is that.

    >>> feed_address("Example.org"), feed_address("r/hydrology")
    ('https://example.org/', 'https://www.reddit.com/r/hydrology/.rss')
    """
    text = re.sub(r"^feed:(//)?", "", typed.strip(), flags=re.IGNORECASE)
    text = re.sub(r"^/?(?=(r|u|user)/)", "reddit.com/", text)
    try:
        parts = urlsplit(text if "://" in text else f"https://{text}")
        host, path, _ = parts.hostname or "", parts.path.rstrip("/"), parts.port
    except ValueError:
        raise Unusable(f"{quoted(typed)} is not a web address") from None
    if parts.username or parts.password:
        raise Unusable("an address holds a login, which would be stored in the run")
    is_named = re.fullmatch(r"([\w-]+\.)+[\w-]+\.?|localhost|[\da-f:]*:[\da-f:.]+", host)
    if parts.scheme not in ("http", "https") or not is_named or re.search(r"[\s<>]", text) or not text.isprintable():
        raise Unusable(f"{quoted(typed)} is not a web address")
    if len(text) > _LONGEST_ADDRESS:
        raise Unusable(f"{quoted(typed)} is longer than {_LONGEST_ADDRESS} characters")
    if re.fullmatch(r"(\w+\.)?reddit\.com", host) and (found := re.fullmatch(r"/(r|u|user)/([\w+-]+)", path)):
        return f"https://www.reddit.com/{'r' if found[1] == 'r' else 'user'}/{found[2].lower()}/.rss"
    if re.fullmatch(r"(\w+\.)?youtube\.com", host):
        if found := re.fullmatch(r"/channel/([\w-]+)(/\w+)?", path):
            return f"{_YOUTUBE}?channel_id={found[1]}"
        if path == "/playlist" and (lists := parse_qs(parts.query).get("list")):
            return f"{_YOUTUBE}?playlist_id={lists[0]}"
    return parts._replace(netloc=parts.netloc.lower(), path=parts.path or "/", fragment="").geturl()


class Feeds(PolledSource):
    """Reads feeds. An account's memo says where its feed was found, and when and how to ask for it again."""

    @cached_property
    def _claims(self) -> dict[str, tuple[bytes, int]]:
        """By each feed's hash, that of the account that reads it, and when it last did."""
        return {each.memo["place"]: (key, each.asked) for key, each in self.cursors.all() if "place" in each.memo}

    def resolve(self, names: Sequence[str]) -> list[str]:
        return [_account(name) for name in names]

    def site_of(self, account: str) -> str:
        from pipeline.connectors.web import domain_of

        return domain_of(urlsplit(account).hostname or "")

    async def fetch(self, account: str, memo: Memo) -> Page:
        if "gone" in memo:
            raise Unanswered("not asked, as it once answered HTTP 410")
        if (fresh_until := int(memo.get("fresh", 0))) >= self.web.deadline:
            raise Unanswered(TOO_SOON)
        await asyncio.sleep(fresh_until - time.time())
        # Taken out, so that after a failure the search starts again from the account's own address.
        found = memo.pop("found", "")
        address = _masked(bytes.fromhex(found), account).decode(errors="replace") or account
        try:
            reply, feed = await self._read(address, memo)
        except NoTurn:
            memo["found"] = found
            raise
        self._claim(account, place := digest(reply.url).hex())
        page = await asyncio.to_thread(_page_of, account, feed, present()) if feed else Page()
        if feed:
            memo.clear()
            memo |= {
                name: value for name in _VALIDATORS if (value := reply.headers.get(name, "")[:200]).isascii() and value
            }
            memo |= {"place": place, "body": _checksum(reply), "read": str(int(time.time())), "ttl": str(feed.ttl)}
        if reply.moved_to != account:
            memo["found"] = _masked(reply.moved_to.encode(), account).hex()
        memo["fresh"] = str(int(time.time() + _seconds_fresh(reply, int(memo.get("ttl", 0)))))
        return page

    async def _read(self, address: str, memo: Memo, *, may_be_a_site: bool = True) -> "tuple[Reply, Feed | None]":
        """The reply, and its feed unless that is unchanged."""

        def conditions(url: str) -> dict[str, str]:
            is_valid = memo.get("place") == digest(url).hex() and time.time() - int(memo["read"]) < FULL_FETCH_SECONDS
            return {asked: memo[given] for given, asked in _VALIDATORS.items() if is_valid and given in memo}

        reply = await self.web.get(address, headers_for=conditions)
        if reply.status == HTTPStatus.NOT_MODIFIED and conditions(reply.url):
            return reply, None
        if reply.status == HTTPStatus.GONE and may_be_a_site:
            memo["gone"] = ""
        if reply.status != HTTPStatus.OK:
            raise Unanswered(f"it answered HTTP {reply.status}")
        if _checksum(reply) == memo.get("body"):
            return reply, Feed("", "", "", None, [], int(memo.get("ttl", 0)))
        try:
            return reply, await asyncio.to_thread(
                read_feed, reply.body, reply.url, reply.headers.get("Content-Type", "")
            )
        except NoFeed:
            if not (may_be_a_site and (named := await asyncio.to_thread(feed_named_in, reply.body, reply.url))):
                raise Unanswered("it is not a feed, and names none") from None
        except Unusable as problem:
            raise Unanswered(str(problem)) from None
        return await self._read(named, memo, may_be_a_site=False)

    def _claim(self, account: str, place: str) -> None:
        """Refuse a feed that another account reads already, as when a list has both a site and its feed."""
        owner, claimed_at = self._claims.get(place, (b"", 0))
        if owner != digest(account) and present() - claimed_at < span(_CLAIM_SECONDS):
            raise Unanswered("it leads to a feed that another source of the study reads")
        self._claims[place] = digest(account), present()


def _seconds_fresh(reply: "Reply", ttl: int) -> float:
    """The longest wait that a feed's `ttl` or its cache headers ask for, up to a day."""
    max_age = re.search(r"\bmax-age=([0-9]{1,12})", reply.headers.get("Cache-Control", ""))
    return min(DAY, max(60 * ttl, int(max_age[1]) if max_age else 0, seconds_until(reply.headers.get("Expires", ""))))


def _masked(address: bytes, account: str) -> bytes:
    """An address as only one who knows its account can read it, since a memo names nobody. Twice gives it back."""
    return bytes(map(operator.xor, address, shake_256(account.encode()).digest(len(address))))


def _checksum(reply: "Reply") -> str:
    return blake2b(reply.body, digest_size=8).hexdigest()


def _page_of(account: str, feed: Feed, now: int) -> Page:
    items = []
    for entry, marks in feed.marked():
        written = entry.time if entry.time and entry.time <= now else None
        post = feed.post(account, entry, marks[0], written or now)
        items.append(Listed(post.id, marks, written, as_record(post)))
    return Page(items, feed.profile(account, now) if feed.title else None)


open_source = Feeds
