"""RSS, Atom and JSON Feed give the same posts, from a server or from a saved file."""

import gzip
import json

import pytest

import earshot
from transforms.parse.platforms.feeds import read_feed
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time

ADDRESS = "https://news.example/feed"
MARKUP = "<p>The weir &amp; <b>lock</b>\n are shut.</p><script>alert(1)</script><p>Café too</p>"
RSS = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<rss version="2.0" xmlns:atom="http://www.w3.org/2005/Atom"><channel><title>News</title><language>en-GB</language>
<atom:link rel="self" href="{ADDRESS}"/><item><guid isPermaLink="false">7</guid><title>Flood</title><link>/7</link>
<description><![CDATA[{MARKUP}]]></description><category>rivers</category>
<pubDate>Mon, 01 Jul 2024 14:00:00 CEST</pubDate></item></channel></rss>""".encode("latin-1")
ATOM = f"""<feed xmlns="http://www.w3.org/2005/Atom" xml:lang="en"><title>News</title>
<link rel="self" href="{ADDRESS}"/>
<entry><id>7</id><title>Flood</title><link href="/7"/><summary>Short</summary><category term="rivers"/>
<content type="html"><![CDATA[{MARKUP}]]></content><published>2024-07-01T12:00:00Z</published>
<updated>2024-07-02T00:00:00Z</updated></entry></feed>""".encode()
ITEM = {"id": 7, "url": "/7", "title": "Flood", "content_html": MARKUP, "tags": ["rivers"]}
JSON = json.dumps(
    {"version": "https://jsonfeed.org/version/1.1", "title": "News", "feed_url": ADDRESS, "language": "en"}
    | {"items": [ITEM | {"date_published": "2024-07-01T13:00:00+01:00"}]}
).encode()
TEXT = "Flood\nThe weir & lock are shut.\nCafé too"


@pytest.mark.parametrize("body", [RSS, ATOM, JSON], ids=["rss", "atom", "json"])
def test_each_format_gives_the_same_post(body):
    feed = read_feed(body, ADDRESS)
    ((entry, marks),) = feed.marked()
    post = feed.post(ADDRESS, entry, marks[0], entry.time)
    assert (post.text, post.time, post.language) == (TEXT, parse_time("2024-07-01T12:00:00Z"), "en")
    assert (post.links, post.hashtags, feed.title) == (["https://news.example/7"], ["rivers"], "News")
    assert post.id == "https://news.example/7#4a7975f7003b3225"  # stored runs hold such ids


@pytest.mark.filterwarnings("error::UserWarning")
def test_saved_feeds_are_read_as_posts_and_an_item_is_one_post(tmp_path):
    for name, body in {"a.rss": RSS, "b.xml.gz": gzip.compress(ATOM), "c.json": JSON}.items():
        (tmp_path / name).write_bytes(body)
    posts = earshot.read(tmp_path)
    assert posts[["author", "text"]].to_numpy().tolist() == [[ADDRESS, TEXT]]


@pytest.mark.parametrize(
    "prolog",
    [
        '<!DOCTYPE rss [<!ENTITY a "ha">]>',
        '<!-- <rss> --><!DOCTYPE rss [<!ENTITY a SYSTEM "secret.txt">]>',
        '\n<?xml version="1.0"?><!DOCTYPE rss [<!ENTITY a "ha">]>',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_declared_entity_is_refused(prolog, encoding):
    with pytest.raises(Unusable, match="declares XML entities"):
        read_feed(f'{prolog}<rss version="2.0"><channel><title>&a;</title></channel></rss>'.encode(encoding))


def test_an_item_may_speak_of_entities_and_never_links_to_a_script():
    body = RSS.replace(b"Flood", b"<![CDATA[On <!ENTITY]]>").replace(b"/7<", b"javascript:alert(1)<")
    (entry,) = read_feed(body, ADDRESS).entries
    assert (entry.title.startswith("On"), entry.link) == (True, "")


@pytest.mark.parametrize(
    "body", [b"", b"<html><p>Hello", b'{"error": 1}', b'<rss version="2.0"><chan', b"\xff\xd8\xff"]
)
def test_anything_else_is_unusable(body):
    with pytest.raises(Unusable):
        read_feed(body)
