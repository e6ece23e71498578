"""Mastodon's servers on loopback, as its controllers, serializers and rate limits have them. One port serves all."""

import itertools
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

from tests.pipeline.connectors.serving import HttpServer

PERIOD = 300


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Fediverse(HttpServer):
    """Every server numbers accounts and posts from 1, its copies of other servers' among them."""

    def __init__(self):
        super().__init__()
        self.accounts, self.posts, self.calls = {}, defaultdict(list), []
        self.hosts = {}  # of servers that are not where their accounts' names say
        self.closed, self.old = set(), set()  # hosts that need a login, and those from before 4.3
        self.limit, self.throttled = 300, 0
        self._numbers, self._used, self._keys = defaultdict(dict), Counter(), itertools.count()

    def settings(self, **changes):
        return {"type": "mastodon", "api": self.url + "/{server}", "allow_private": True, "gap": 0} | changes

    def join(self, account, **fields):
        self.accounts[account] = {"indexable": True, "discoverable": True, "noindex": False} | fields
        return account

    def post(self, account, text="", visibility="public", **fields):
        post = {"key": next(self._keys), "by": account, "text": text, "visibility": visibility, "at": time.time()}
        self.posts[account].insert(0, post | fields)
        return self.posts[account][0]

    def asked(self, ending):
        return sum(path.endswith(ending) for _, path in self.calls)

    def answer(self, request):
        _, host, path = request.route.split("/", 2)
        self.calls.append((host, path))
        assert "Authorization" not in request.headers
        servers = {self._host(account): account.partition("@")[2] for account in self.accounts}
        if path == ".well-known/webfinger":
            account = request.query["resource"][0].removeprefix("acct:")
            link = {"rel": "self", "href": f"https://{self._host(account)}/users/{account.partition('@')[0]}"}
            return request.reply(*((200, {"links": [link]}) if account in self.accounts else (404, b"")))
        if host not in servers:
            return request.reply(404, b"<html>Not found</html>")
        period = int(time.time()) // PERIOD
        self._used[host, period] += 1
        left = self.limit - self._used[host, period]
        headers = {"X-RateLimit-Remaining": max(left, 0), "X-RateLimit-Reset": iso((period + 1) * PERIOD)}
        if left < 0:
            self.throttled += 1
            return request.reply(429, {"error": "Too many requests"}, headers)
        if host in self.closed:
            return request.reply(401, {"error": "This method requires an authenticated user"}, headers)
        return request.reply(*self._api(host, servers[host], path.removeprefix("api/v1/"), request.query), headers)

    def _api(self, host, server, path, query):
        known = {number: key for key, number in self._numbers[host].items()}
        if path == "accounts/lookup" and (account := f"{query['acct'][0]}@{server}") in self.accounts:
            return 200, self._account(host, account)
        if path in ("accounts", "statuses") and host not in self.old:
            if len(query["id[]"]) > (40 if path == "accounts" else 20):
                return 422, {"error": "Validation failed"}
            keys = {known.get(number) for number in query["id[]"]}
            if path == "accounts":
                return 200, [self._account(host, key) for key in keys if key in self.accounts]
            posts = (post for account in self.accounts for post in self._visible(account) if post["key"] in keys)
            return 200, [self._status(host, post) for post in posts]
        if path.endswith("/statuses") and (account := known.get(path.split("/")[1])) in self.accounts:
            assert query.keys() == {"limit"}, "paging has a lower limit of its own"
            return 200, [self._status(host, post) for post in self._visible(account)[: min(int(query["limit"][0]), 40)]]
        return 404, {"error": "Record not found"}

    def _visible(self, account):
        posts = [] if self.accounts[account].get("suspended") else self.posts[account]
        return [post for post in posts if post["visibility"] in ("public", "unlisted")]

    def _host(self, account):
        server = account.partition("@")[2]
        return self.hosts.get(server, server)

    def _number(self, host, key):
        return self._numbers[host].setdefault(key, str(len(self._numbers[host]) + 1))

    def _account(self, host, account):
        name, is_local, posts = account.partition("@")[0], self._host(account) == host, self.posts[account]
        fields = {key: value for key, value in self.accounts[account].items() if is_local or key != "noindex"}
        return fields | {
            "id": self._number(host, account),
            "acct": name.title() if is_local else account,
            "url": f"https://{self._host(account)}/@{name}",
            "display_name": f"The {name}",
            "statuses_count": sum(post["visibility"] != "direct" for post in posts),
            "last_status_at": iso(posts[0]["at"])[:10] if posts else None,
        }

    def _status(self, host, post):
        boosted, parent, quoted = (post.get(name) for name in ("boosts", "answers", "quotes"))
        mentioned = parent and self._account(host, parent["by"])
        return {
            "id": self._number(host, post["key"]),
            "created_at": iso(post["at"]),
            "visibility": post["visibility"],
            "content": post["text"] and f"<p>{post['text']}</p>",
            "account": self._account(host, post["by"]),
            "in_reply_to_id": parent and self._number(host, parent["key"]),
            "in_reply_to_account_id": parent and mentioned["id"],
            "mentions": [{key: mentioned[key] for key in ("id", "acct", "url")}] if parent else [],
            "reblog": boosted and self._status(host, boosted),
            "quote": quoted and {"state": "accepted", "quoted_status": self._status(host, quoted)},
        }
