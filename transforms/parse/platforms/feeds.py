"""RSS, Atom and JSON Feed, from a server or from a saved file. A feed is an account, and each item a post."""

import hashlib
import io
import re
from calendar import timegm
from collections import Counter
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import urljoin
from xml.parsers import expat
from xml.sax import SAXException

import msgspec

from transforms.parse.platforms import Item, distinct
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time
from transforms.parse.values import storable
from transforms.posts import Post, Profile

_LONGEST_TEXT = 50_000  # characters, so that an item fits a message to Kafka
_LONGEST_LINK = 2000
_START = re.compile(rb"""<(rss|feed|rdf:RDF)[\s>]|"version"\s*:\s*"https?:\\?/\\?/jsonfeed""")
_BLOCKS = re.compile(r"p|br|div|li|tr|td|th|h\d|blockquote|pre|figcaption|section|article|dt|dd|hr")
_FEED_TYPES = ("application/rss+xml", "application/atom+xml", "application/feed+json")


class NoFeed(Unusable):
    """What was read is a web page, or anything else that is not a feed."""


class FeedEntry(NamedTuple):
    """One item, as its feed gives it."""

    guid: str
    link: str
    title: str
    text: str
    time: int | None
    tags: list[str]


class Feed(NamedTuple):
    address: str  # as the feed itself gives it, or else its site's
    title: str
    description: str
    language: str | None
    entries: list[FeedEntry]
    ttl: int = 0  # the minutes for which it asks not to be read again

    def profile(self, account: str, moment: int | None) -> Profile:
        return Profile(
            account, name=self.title[:200] or None, description=self.description[:1000] or None, fetched=moment
        )

    def marked(self) -> list[tuple[FeedEntry, list[str]]]:
        """Each entry, with the marks by which it is known again. Any one is enough, and the first makes its id.

        Feeds give every item one guid, change all their guids at once, correct titles and rewrite dates. So several
        marks are tried, none holds a date, and one that two entries of a page share is no mark.
        """
        candidates = [
            [
                (guid or link) and f"both {guid} {link}",
                len(self.entries) > 1 and guid and f"guid {guid}",  # alone, it may be the guid of every item
                link and f"link {link} {title}",
                not guid and text and f"words {title} {text}",
            ]
            for guid, link, title, text, *_ in self.entries
        ]
        shared = Counter(mark for marks in candidates for mark in marks)
        return [
            (entry, [mark for mark in marks if mark and shared[mark] == 1] or [f"all {entry[:4]}"])
            for entry, marks in zip(self.entries, candidates, strict=True)
        ]

    def post(self, account: str, entry: FeedEntry, mark: str, time: int) -> Post:
        """Its id begins with the item's link, which reports then lead to."""
        digest = hashlib.blake2b(f"{account} {mark}".encode(), digest_size=8).hexdigest()
        return Post(
            f"{(entry.link or account).partition('#')[0]}#{digest}",
            account,
            "\n".join(distinct([entry.title, entry.text]) or [])[:_LONGEST_TEXT],
            time,
            language=self.language,
            links=distinct([entry.link]),
            hashtags=distinct(tag[:100] for tag in entry.tags[:100]),
        )


def is_feed(head: bytes) -> bool:
    """Whether a file that begins like this is a saved feed."""
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    found = _START.search(start)
    return found is not None and start.startswith(b"<" if found[1] else b"{") and b"<html" not in start[: found.start()]


def read_feed(body: bytes, address: str = "", content_type: str = "") -> Feed:
    """Raises `Unusable`. Relative links start from `address`."""
    if body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return _json_feed(body, address)
    import feedparser  # slow to import

    refuse_entities(body)
    try:
        # Given a text, feedparser would open it as a file or an address.
        parsed = feedparser.parse(
            io.BytesIO(body),
            response_headers={"content-type": content_type or "application/xml"},
            sanitize_html=False,
            resolve_relative_uris=False,
        )
    except Exception:  # its loose parser fails in many ways
        raise Unusable("its XML cannot be read") from None
    if not parsed.get("version"):
        raise NoFeed("it is not a feed")
    if not parsed.entries and isinstance(parsed.get("bozo_exception"), SAXException):
        raise Unusable("its XML cannot be read")
    about = parsed.feed
    own = next((link.get("href") for link in about.get("links", []) if link.get("rel") == "self"), None)
    own = _link(address, own or about.get("link"))
    entries = [_entry(entry, address or own) for entry in parsed.entries]
    title, description = _text(about.get("title_detail")), _text(about.get("subtitle_detail"))
    ttl = int(minutes[0]) if (minutes := re.fullmatch(r"[0-9]{1,12}", str(about.get("ttl")))) else 0
    return Feed(own, title, description, _language(about.get("language")), entries, ttl)


class _Saved(msgspec.Struct):
    """One item of a saved feed, as a line of JSON. Its time is 0 if it has no date."""

    feed_item: Post
    feed: Profile


def saved_records(body: bytes, name: str) -> list[bytes]:
    """A saved feed as records for `read_saved`. Its author is the address that it gives, or else `name`."""
    feed = read_feed(body)
    account = feed.address or name
    posts = (feed.post(account, entry, marks[0], entry.time or 0) for entry, marks in feed.marked())
    return [msgspec.json.encode(_Saved(post, feed.profile(account, post.time))) for post in posts]


def read_saved(raw: bytes) -> list[Item]:
    saved = msgspec.json.decode(raw, type=_Saved)
    return [saved.feed_item._replace(time=parse_time(saved.feed_item.time or None)), saved.feed]


def refuse_entities(xml: bytes) -> None:
    """An entity can name a file, or expand to gigabytes, and no feed needs one."""

    class Begun(Exception):
        pass

    def begin(*_: object) -> None:
        raise Begun

    def refuse(*_: object) -> None:
        raise Unusable("it declares XML entities")

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = refuse, begin
    try:
        parser.Parse(xml, True)
    except Begun:
        pass
    except (expat.ExpatError, ValueError, LookupError):  # a laxer parser may yet read it
        if b"<!ENTITY" in xml.replace(b"\0", b""):
            refuse()


def feed_named_in(page: bytes, address: str) -> str | None:
    """The address of the first feed that a web page names as its own."""
    feeds = _Markup(page.decode(errors="replace")).feeds
    return next(filter(None, (_link(address, each) for each in feeds)), None)


class _Markup(HTMLParser):
    """The text of some HTML, and the feeds that it names."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.feeds: list[str | None] = []
        self._parts: list[str] = []
        self._is_code = False
        with suppress(AssertionError):  # which is how it meets an unknown <![ section
            self.feed(markup)
            self.close()

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (" ".join(line.split()) for line in "".join(self._parts).split("\n"))))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_endtag(tag)
        self._is_code, named = tag in ("script", "style"), dict(attrs)
        if tag == "link" and "alternate" in (named.get("rel") or "").lower() and named.get("type") in _FEED_TYPES:
            self.feeds.append(named.get("href"))

    def handle_endtag(self, tag: str) -> None:
        self._is_code = False
        if _BLOCKS.fullmatch(tag):
            self._parts.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._is_code:
            self._parts.append(data.replace("\n", " "))


def _entry(entry: Any, address: str) -> FeedEntry:
    # Asked for as keys of a plain dict, since feedparser fills a missing date from the other, with a warning.
    fields = dict(entry)
    texts = [_text(part) for part in (*fields.get("content", []), fields.get("summary_detail"))]
    return FeedEntry(
        storable(fields.get("id") or "").strip(),
        _link(address, fields.get("link")),
        _text(fields.get("title_detail")),
        max(texts, key=len),
        _time(fields.get("published"), fields.get("published_parsed"))
        or _time(fields.get("updated"), fields.get("updated_parsed")),
        [storable(term) for tag in fields.get("tags", []) if (term := tag.get("term"))],
    )


def _text(detail: Any) -> str:
    value = storable((detail or {}).get("value") or "")[: 10 * _LONGEST_TEXT]
    return _Markup(value).text if value and "html" in detail.get("type", "") else value.strip()


def _time(written: object, parsed: Any = None) -> int | None:
    """feedparser's reading comes second, as it takes CEST and other zones for UTC."""
    for value in (written, parsed and timegm(parsed)):
        with suppress(Unusable):
            return parse_time(value)
    return None


def _link(base: str, written: str | None) -> str:
    with suppress(ValueError):
        link = storable(urljoin(base, written.strip())) if written else ""
        return link if re.fullmatch(rf"https?://\S{{1,{_LONGEST_LINK}}}", link) else ""
    return ""


def _language(written: str | None) -> str | None:
    return found[0].lower() if (found := re.match(r"[A-Za-z]{2,3}\b", written or "")) else None


class _JsonItem(msgspec.Struct):
    id: str | int | float | None = None
    url: str | None = None
    title: str | None = None
    content_text: str | None = None
    content_html: str | None = None
    summary: str | None = None
    date_published: str | None = None
    date_modified: str | None = None
    tags: list[str] | None = None


class _JsonFeed(msgspec.Struct):
    version: str
    items: list[_JsonItem]
    title: str | None = None
    description: str | None = None
    language: str | None = None
    feed_url: str | None = None
    home_page_url: str | None = None


def _json_feed(body: bytes, address: str) -> Feed:
    try:
        feed = msgspec.json.decode(body.decode("utf-8-sig", "replace"), type=_JsonFeed)
    except (msgspec.DecodeError, RecursionError):
        raise Unusable("it is JSON, and not a JSON Feed") from None
    own = _link(address, feed.feed_url or feed.home_page_url)
    entries = [
        FeedEntry(
            "" if item.id is None else str(item.id),
            _link(address or own, item.url),
            item.title or "",
            item.content_text or _text({"value": item.content_html, "type": "html"}) or item.summary or "",
            _time(item.date_published) or _time(item.date_modified),
            item.tags or [],
        )
        for item in feed.items
    ]
    return Feed(own, feed.title or "", feed.description or "", _language(feed.language), entries)
