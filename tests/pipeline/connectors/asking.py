"""Drive a polled source by a clock that the test moves, and serve it feeds."""

import time
from contextlib import closing, contextmanager
from email.utils import formatdate
from typing import NamedTuple
from xml.sax.saxutils import escape

from pipeline.connectors.registry import open_source
from pipeline.connectors.source import Payload
from policy_state.rules import Rules
from tests.pipeline.connectors.rig import context_in
from tests.pipeline.connectors.serving import HttpServer
from transforms.polling import Request
from transforms.posts import MICROSECONDS, Post, Profile

HOUR = 3600


class Clock:
    """The whole process's time of day. It runs as usual, and jumps when it is told to."""

    def __init__(self, monkeypatch):
        real, self._ahead = time.time_ns, 0
        monkeypatch.setattr(time, "time_ns", lambda: real() + self._ahead)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    def jump(self, seconds):
        self._ahead += round(seconds * 10**9)

    def next_hour(self, hours=1):
        """Returns the moment jumped to, in microseconds."""
        self._ahead += -time.time_ns() % (HOUR * 10**9) + (hours - 1) * HOUR * 10**9
        return int(time.time()) // HOUR * HOUR * MICROSECONDS


class Answers(NamedTuple):
    requests: dict
    posts: list
    profiles: list
    skipped: int

    @property
    def texts(self):
        return [post.text for post in self.posts]

    @property
    def failures(self):
        return {account: request.failure for account, request in self.requests.items() if request.failure}


class Asker:
    """Plays the capture loop, with windows of an hour."""

    def __init__(self, folder, clock):
        self.folder, self.clock, self.sealed = folder, clock, None
        clock.next_hour()

    @contextmanager
    def started(self, table, k=100, **more):
        context = context_in(self.folder, resume_at=self.sealed, rules=Rules(k=k, window_seconds=HOUR), **more)
        with closing(open_source(table, context)) as self.source:
            yield self.source

    def ask(self, *accounts, seal=True):
        self.source.follow(frozenset(accounts))
        events, deadline = [], time.monotonic() + 60
        while set(accounts) - (requests := {each.account: each for each in events if isinstance(each, Request)}).keys():
            assert time.monotonic() < deadline, requests
            events += self.source.poll(0.005)
        if seal:
            self.sealed = self.clock.next_hour()
            self.source.sealing(self.sealed)
        payloads = [event for event in events if isinstance(event, Payload)]
        items = [item for payload in payloads for item in payload.items()]
        posts, profiles = ([item for item in items if isinstance(item, kind)] for kind in (Post, Profile))
        assert len(posts) + len(profiles) == sum(bool(payload.raw) for payload in payloads)
        return Answers(requests, posts, profiles, sum(not payload.raw for payload in payloads))


def item(name, age=0, **changes):
    """`age` is in seconds."""
    fields = {"guid": f"id-{name}", "link": f"https://news.example/{name}", "title": str(name)}
    return fields | {"pubDate": formatdate(time.time() - age)} | changes


def rss(items, title="River News"):
    entries = ("".join(f"<{tag}>{escape(text)}</{tag}>" for tag, text in each.items() if text) for each in items)
    body = "".join(f"<item>{entry}</item>" for entry in entries)
    return f'<?xml version="1.0"?><rss version="2.0"><channel><title>{title}</title>{body}</channel></rss>'.encode()


class Site(HttpServer):
    """Each of `pages` is a body, the arguments of a reply, or a function of the request."""

    def __init__(self, *address):
        super().__init__(*address)
        self.pages, self.requests = {}, []

    def serve(self, path, page):
        self.pages[path] = page
        return self.url + path

    def answer(self, request):
        self.requests.append((request.route, request.headers, time.monotonic()))
        page = self.pages.get(request.route, (404, b""))
        if callable(page):
            page(request)
        else:
            request.reply(*(page if isinstance(page, tuple) else (200, page)))
