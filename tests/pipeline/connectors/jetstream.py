"""Bluesky on loopback: two Jetstream hosts with both protocols, which place cursors as the servers' source does."""

import asyncio
import itertools
import json
import re
import threading
from bisect import bisect_left
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

from websockets.asyncio.server import broadcast, serve
from websockets.exceptions import ConnectionClosed

from tests.pipeline.connectors.appview import Api
from tests.pipeline.connectors.serving import Published, now

POST, REPOST, LIKE, GATE = (f"app.bsky.feed.{name}" for name in ("post", "repost", "like", "threadgate"))
V2 = "network.bsky.jetstream.subscribeEvents"
SEQUENCE_LIMIT = 10**15  # a smaller cursor is a sequence number, and any other a time


def did(name):
    return f"did:plc:{name:2>24}"


def iso(moment):
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=moment)).isoformat().replace("+00:00", "Z")


def link_card(title):
    card = {"uri": "https://news.example.org/story", "title": title, "description": ""}
    return {"$type": "app.bsky.embed.external", "external": card}


def quoting(uri):
    return {"$type": "app.bsky.embed.record", "record": {"uri": uri, "cid": "bafy"}}


def valid(dids):
    return len(set(dids)) <= 10_000 and all(re.fullmatch(r"did:[a-z]+:[\w.:%-]*[\w.-]", name) for name in dids)


def cursor_in(query):
    return int(query["cursor"][0]) if "cursor" in query else None


class Subscriber:
    def __init__(self, socket):
        url = urlsplit(socket.request.path)
        self.socket, self.query, self.is_v2 = socket, parse_qs(url.query), url.path != "/subscribe"
        self.dids = set(self.query.get("dids" if self.is_v2 else "wantedDids", []))
        self.collections = self.query.get("collections" if self.is_v2 else "wantedCollections", [])
        self.cursor = cursor_in(self.query)
        self.sent = 0

    def offer(self, event, seq):
        collection = event.get("commit", {}).get("collection")
        if self.dids and event["did"] not in self.dids:  # an empty list lets everyone through
            return
        if (collection and self.collections and collection not in self.collections) or (
            event["kind"] == "sync" and not self.is_v2
        ):
            return
        self.sent += 1
        if self.is_v2:
            head = {"$type": f"{V2}#{event.pop('kind')}", "seq": seq, "time": iso(event.pop("time_us"))}
            commit = event.pop("commit", {})
            event = {"$type": "message", "payload": head | event | commit}
        elif seq:
            event["cursor"] = seq
        self.send(json.dumps(event))

    def send(self, text):
        broadcast([self.socket], text)


class Host:
    def __init__(self, network, skew, first_seq):
        self.network, self.skew, self.first_seq = network, skew, first_seq
        self.is_legacy = False  # the old server: v1 only, with exact times and no sequence numbers
        self.sealed_until = 0  # all that came later is in the open segment; None if no segment is sealed yet
        self.subscribers, self.history = [], []
        self.open = 0
        self.refusal = None  # an HTTP status
        self.stalled = False  # accepts connections and answers pings, but sends nothing
        self.most_connections = 1000
        self.longest_url = 8000
        self.pong_seconds = None  # after which a client that has not answered a ping is dropped
        self.dropped_as_deaf = 0

    def admit(self, socket, request):
        url = urlsplit(request.path)
        query = parse_qs(url.query)
        if len(request.path) > self.longest_url:
            return socket.respond(414, "too long")
        if self.refusal or self.open >= self.most_connections:
            return socket.respond(self.refusal or 429, "not now")
        is_v2, cursor = url.path == f"/xrpc/{V2}" and not self.is_legacy, cursor_in(query)
        if not (is_v2 or url.path == "/subscribe"):
            return socket.respond(404, "no such path")
        mixed = is_v2 and not query.keys() <= {"dids", "collections", "kinds", "cursor"}
        if mixed or not valid(query.get("dids", []) + query.get("wantedDids", [])):
            return socket.respond(400, '{"error": "InvalidRequest"}')
        if is_v2 and cursor is not None and cursor < SEQUENCE_LIMIT and self.place(cursor)[1]:
            return socket.respond(400, '{"error": "CursorTooOld"}')
        self.open += 1
        socket.connection_lost_waiter.add_done_callback(lambda _: setattr(self, "open", self.open - 1))
        return None

    async def handle(self, socket):
        subscriber = Subscriber(socket)
        with suppress(ConnectionClosed):
            if subscriber.query.get("requireHello") == ["true"]:
                while (hello := json.loads(await socket.recv()))["type"] != "options_update":
                    pass
                subscriber.dids = set(hello["payload"].get("wantedDids", []))
                subscriber.collections = hello["payload"].get("wantedCollections", [])
                if not valid(subscriber.dids):
                    return await socket.close(1008, "bad options")
            self.history.append(subscriber)
            if not self.stalled:
                self._replay(subscriber)
            self.subscribers.append(subscriber)
            pinging = asyncio.create_task(self._ping(socket))
            try:
                async for _ in socket:
                    await socket.close(1008, "unexpected message")
            finally:
                self.subscribers.remove(subscriber)
                pinging.cancel()
        return None

    async def _ping(self, socket):
        with suppress(ConnectionClosed):
            while self.pong_seconds:
                try:
                    await asyncio.wait_for(await socket.ping(), self.pong_seconds)
                except TimeoutError:
                    self.dropped_as_deaf += 1
                    socket.transport.abort()
                await asyncio.sleep(0.05)

    def place(self, cursor):
        """The index in the log at which a cursor starts, and whether it was moved up to the oldest event held."""
        log = self.network.log

        def index_at(moment):
            return bisect_left(log, moment, key=lambda event: event["time_us"] + self.skew)

        if cursor is None or cursor > now() or (self.is_legacy and cursor < SEQUENCE_LIMIT):
            return len(log), False
        if cursor < SEQUENCE_LIMIT:
            index = min(cursor - self.first_seq, len(log))
        elif self.is_legacy:
            index = index_at(cursor)
        elif self.sealed_until is None:
            return 0, True
        else:  # times are looked up in sealed segments only
            index = index_at(min(cursor, self.sealed_until))
        oldest = index_at(self.network.oldest)
        return max(index, oldest), index < oldest

    def _replay(self, subscriber):
        start, is_clamped = self.place(subscriber.cursor)
        if is_clamped and subscriber.is_v2:
            info = {"$type": f"{V2}#info", "name": "OutdatedCursor", "message": "too old"}
            subscriber.send(json.dumps({"$type": "message", "payload": info}))
        for index in range(start, len(self.network.log)):
            self.offer(subscriber, index)

    def offer(self, subscriber, index):
        event = self.network.log[index]
        seq = None if self.is_legacy else self.first_seq + index
        subscriber.offer(event | {"time_us": event["time_us"] + self.skew}, seq)

    def drop(self, error=None):
        def cut():
            for subscriber in self.subscribers:
                if error:
                    subscriber.send(json.dumps({"$type": "error", "error": error, "message": "free text"}))
                subscriber.socket.transport.abort()

        self.network.call(cut)


class Network:
    """Each of `talkers` posts ten times a second. The second host numbers events its own way, and is 3 ms late."""

    def __init__(self, talkers):
        self.talkers, self.log, self.published = talkers, [], []
        self.saying = "flood"
        self.oldest = 0  # the hosts have forgotten what came before
        self.api, self.hosts = Api(), [Host(self, 0, 5_000_000), Host(self, 3000, 70_000)]
        for account in talkers:  # a source may ask about one before its first post
            self.api.add_account(account)
        self._keys = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._wait_for(self._start())

    def settings(self, **changes):
        return {"type": "bluesky", "hosts": [host.url for host in self.hosts], "api": self.api.url} | changes

    def subscriptions(self):
        return [subscriber for host in self.hosts for subscriber in host.history]

    def call(self, function):
        async def run():
            return function()

        return self._wait_for(run())

    def create(self, author, collection=POST, **record):
        return self.call(lambda: self._create(author, collection, **record))

    def fill(self, authors, count, text):
        self.call(lambda: [self._create(authors[number % len(authors)], text=text) for number in range(count)])

    def repost(self, author, uri):
        return self.create(author, REPOST, subject={"uri": uri, "cid": "bafy"})

    def delete(self, uri):
        author, collection, rkey = uri.split("/")[2:]
        self.api.records.pop(uri, None)
        self.send(author, "commit", {"operation": "delete", "collection": collection, "rkey": rkey, "rev": "2"})

    def send(self, author, kind, body):
        self.call(lambda: self._publish({"did": author, "kind": kind, kind: body}))

    def close(self):
        self._wait_for(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self.api.close()

    def _wait_for(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start(self):
        for host in self.hosts:
            host.server = await serve(host.handle, "127.0.0.1", 0, process_request=host.admit, close_timeout=0.2)
            host.url = f"ws://127.0.0.1:{host.server.sockets[0].getsockname()[1]}"
        self._talking = asyncio.create_task(self._talk())

    async def _stop(self):
        self._talking.cancel()
        for host in self.hosts:
            host.server.close()
            await host.server.wait_closed()

    async def _talk(self):
        for turn in itertools.count():
            self._create(did("gatekeeper"), GATE)
            for author in self.talkers[turn % 4 :: 4]:
                self.published.append(
                    Published(self._create(author, text=self.saying), author, self.log[-1]["time_us"])
                )
            await asyncio.sleep(0.025)

    def _create(self, author, collection=POST, **record):
        rkey = f"3m{next(self._keys)}"
        record = {"$type": collection, "createdAt": iso(now())} | record
        commit = {"operation": "create", "collection": collection, "rkey": rkey, "rev": "1", "record": record}
        self.api.add_record(uri := f"at://{author}/{collection}/{rkey}", record)
        self._publish({"did": author, "kind": "commit", "commit": commit})
        return uri

    def _publish(self, event):
        self.log.append(event | {"time_us": now()})
        for host in self.hosts:
            for subscriber in [] if host.stalled else host.subscribers:
                host.offer(subscriber, len(self.log) - 1)
