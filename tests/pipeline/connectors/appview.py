"""Bluesky's public API on loopback, as its lexicons and the AppView's source have it."""

import math
import re
import time
from datetime import datetime
from typing import NamedTuple

from tests.pipeline.connectors.serving import HttpServer

HIDDEN = "!no-unauthenticated"
LIST, PACK, FEED = "app.bsky.graph.list", "app.bsky.graph.starterpack", "app.bsky.feed.generator"

_DID = r"did:[a-z]+:[\w.:%-]*[\w.-]"
_ACTOR = re.compile(rf"{_DID}|([a-zA-Z0-9-]+\.)+[a-zA-Z][a-zA-Z0-9-]*")
_URI = re.compile(rf"at://({_ACTOR.pattern})/[\w.]+/[\w.:~-]+")
PASSWORD, _TOKEN = "made-upap-ppas-word", "made.up.jwt"
_THEN = "2026-01-01T00:00:00.000Z"


class Refused(Exception):
    def __init__(self, message, error="InvalidRequest"):
        self.body = {"error": error, "message": message}


class Call(NamedTuple):
    method: str
    query: dict
    time: float


class Api(HttpServer):
    """Each method is named as the last part of its lexicon's id."""

    def __init__(self):
        super().__init__()
        self.accounts, self.records, self.calls = {}, {}, []
        self.lists, self.packs, self.feeds = {}, {}, {}  # by address: (purpose, members), a list's address, authors
        self.refusals = {}  # a method, or "*": an HTTP status, or "hang"
        self.reset_seconds = 0  # from a 429 until the limit is lifted
        self.labels = {}
        self.statuses = {}  # of accounts that are not active: deleted, deactivated or takendown

    def add_account(self, did, handle=None, **profile):
        self.accounts[did] = {"handle": handle or f"{did.rpartition(':')[2].lstrip('2')}.example.org"} | profile
        return did

    def add_record(self, uri, record):
        if (author := uri.split("/")[2]) not in self.accounts:
            self.add_account(author)
        self.records[uri] = record

    def asked(self, method):
        """The accounts or posts of each call of a method."""
        return [call.query.get("actors") or call.query.get("uris") for call in self.calls if call.method == method]

    def answer(self, request):
        method = request.route.rpartition(".")[2]
        self.calls.append(Call(method, request.query, time.time()))
        refusal = self.refusals.get(method) or self.refusals.get("*")
        if refusal == "hang":
            self.stopping.wait(60)
        elif refusal == 429:
            reset = math.ceil(time.time() + self.reset_seconds) if self.reset_seconds else 0
            headers = {"RateLimit-Limit": 3000, "RateLimit-Remaining": 0, "RateLimit-Reset": reset}
            request.reply(429, {"error": "RateLimitExceeded", "message": "Rate Limit Exceeded"}, headers)
        elif refusal:
            request.reply(refusal, b"<html>A proxy's page</html>")
        elif method == "createSession" and request.body["password"] == PASSWORD:
            request.reply(200, {"accessJwt": _TOKEN, "refreshJwt": "other", "did": "did:plc:me", "handle": "me.test"})
        elif method in ("createSession", "searchPosts") and request.headers["Authorization"] != f"Bearer {_TOKEN}":
            request.reply(401, {"error": "AuthenticationRequired", "message": "Invalid identifier or password"})
        else:
            try:
                request.reply(200, getattr(self, method)(**request.query))
            except Refused as refused:
                request.reply(400, refused.body)

    def getProfiles(self, actors):
        """Accounts that cannot be seen are left out without a word, and the order is not the caller's."""
        _require(actors, _ACTOR)
        found = {self._did(name) for name in actors}
        return {"profiles": [self._detailed(did) for did in sorted(filter(self._is_active, found), reverse=True)]}

    def getProfile(self, actor):
        did = self._did(*actor)
        if self.statuses.get(did) == "deactivated":
            raise Refused("Account is deactivated", "AccountDeactivated")
        if self.statuses.get(did) == "takendown":
            raise Refused("Account has been suspended", "AccountTakedown")
        if not self._is_active(did):
            raise Refused("Profile not found")
        return self._detailed(did)

    def getPosts(self, uris):
        """It knows only posts, and those of active accounts."""
        _require(uris, _URI)
        posts = [uri for uri in uris if "/app.bsky.feed.post/" in uri and uri in self.records]
        return {"posts": [self._post(uri) for uri in posts if self._is_active(uri.split("/")[2])]}

    def getRecord(self, repo, collection, rkey):
        uri = "at://" + "/".join([*repo, *collection, *rkey])
        if uri not in self.records or not self._is_active(*repo):
            raise Refused(f"Could not locate record: {uri}", "RecordNotFound")
        return {"uri": uri, "cid": "bafy", "value": self.records[uri]}

    def getList(self, list, **paging):
        (uri,) = list
        if uri not in self.lists:  # as is one whose address has a handle in place of the DID
            raise Refused("List not found")
        page, cursor = _page(self.lists[uri][1], **paging)
        items = [{"uri": f"{uri}-item", "subject": self._view(did)} for did in page if self._is_active(did)]
        return {"list": self._list(uri) | {"creator": self._view(uri.split("/")[2])}, "items": items} | cursor

    def getStarterPack(self, starterPack):
        (uri,) = starterPack
        if uri not in self.packs:
            raise Refused("Starter pack not found")
        pack = {"uri": uri, "cid": "bafy", "record": {}, "creator": self._basic(uri.split("/")[2]), "indexedAt": _THEN}
        if (members := self.packs[uri]) in self.lists:
            sample = [{"uri": f"{uri}-item", "subject": self._view(did)} for did in self.lists[members][1][:12]]
            pack |= {"list": self._list(members), "listItemsSample": sample}
        return {"starterPack": pack}

    def getFeed(self, feed, limit, cursor=("0",)):
        """A feed has no last page."""
        if (authors := self.feeds.get(*feed)) is None:
            raise Refused("could not find feed")
        start, end = int(*cursor), int(*cursor) + int(*limit)
        uris = [f"at://{authors[n % len(authors)]}/app.bsky.feed.post/{n}" for n in range(start, end)]
        return {"feed": [{"post": self._post(uri)} for uri in uris], "cursor": str(end)}

    def getAuthorFeed(self, actor, **paging):
        """Newest first. A repost shows its original, and a reply also the posts that it answers."""
        if not self._is_active(*actor):
            raise Refused("Profile not found")
        own = [uri for uri in list(self.records) if uri.split("/")[2] in actor]
        page, cursor = _page(sorted(own, key=self._indexed, reverse=True), **paging)
        return {"feed": [self._entry(uri) for uri in page]} | cursor

    def _entry(self, uri):
        record = self.records[uri]
        if "subject" in record:
            reason = {"$type": "app.bsky.feed.defs#reasonRepost", "by": self._basic(uri.split("/")[2]), "uri": uri}
            return {"post": self._post(record["subject"]["uri"]), "reason": reason | {"indexedAt": self._indexed(uri)}}
        thread = {name: self._post(post["uri"]) for name, post in record.get("reply", {}).items()}
        return {"post": self._post(uri) | {"indexedAt": self._indexed(uri)}} | ({"reply": thread} if thread else {})

    def _indexed(self, uri):
        return self.records[uri].get("createdAt", _THEN)

    def searchActors(self, q, **paging):
        page, cursor = _page([did for did, each in self.accounts.items() if q[0] in str(each).lower()], **paging)
        return {"actors": [self._view(did) for did in page if self._is_active(did)]} | cursor

    def searchPosts(self, q, sort, since, until, limit):
        """Newest first, from `since` up to but not including `until`."""
        start, end, terms = *map(datetime.fromisoformat, since + until), re.findall(r'"(.*?)"', *q)
        dated = [(datetime.fromisoformat(each["createdAt"]), uri, each) for uri, each in list(self.records.items())]
        found = [
            self._post(uri) | {"indexedAt": each["createdAt"]}
            for moment, uri, each in sorted(dated, reverse=sort == ["latest"])
            if start <= moment < end and all(term in each.get("text", "") for term in terms)
        ]
        return {"posts": _page(found, limit)[0]}

    def _did(self, name):
        return next((did for did, each in list(self.accounts.items()) if name.lower() == each["handle"]), name)

    def _is_active(self, did):
        return did in self.accounts and did not in self.statuses

    def _basic(self, did):
        uri = f"at://{did}/app.bsky.actor.profile/self"
        labels = [{"src": did, "uri": uri, "val": label, "cts": _THEN} for label in self.labels.get(did, [])]
        shown = {key: value for key, value in self.accounts[did].items() if key in ("handle", "displayName")}
        return {"did": did, "labels": labels} | shown

    def _view(self, did):
        return self._basic(did) | {key: value for key, value in self.accounts[did].items() if key == "description"}

    def _detailed(self, did):
        return self._basic(did) | {"followersCount": 0, "followsCount": 0, "postsCount": 0} | self.accounts[did]

    def _post(self, uri):
        record = self.records.get(uri, {"text": ""})
        return {
            "uri": uri,
            "cid": "bafy",
            "author": self._basic(uri.split("/")[2]),
            "record": record,
            "indexedAt": _THEN,
        }

    def _list(self, uri):
        return {
            "uri": uri,
            "cid": "bafy",
            "name": "River people",
            "purpose": f"app.bsky.graph.defs#{self.lists[uri][0]}",
        }


def _require(values, form):
    if len(values) > 25 or not all(map(form.fullmatch, values)):
        raise Refused("Error: a parameter is not valid")


def _page(items, limit=("50",), cursor=("0",)):
    """Inactive accounts are removed after paging, so a page can be short or empty and yet not be the last."""
    start, end = int(*cursor), int(*cursor) + int(*limit)
    if end - start > 100:
        raise Refused("Error: limit can not be greater than 100")
    return items[start:end], {"cursor": str(end)} if items[start:end] else {}
