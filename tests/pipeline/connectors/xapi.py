"""X on loopback: rules, the filtered stream, user look-up and compliance jobs, with their limits and failures."""

import itertools
import json
import queue
import re
import select
import threading
import time
from datetime import datetime

from tests.pipeline.connectors.serving import HttpServer, Published, now

TOKEN = "AAAAAAAAAAAAAAAAAAAAAmade%2Fup%3Dtoken4tests"
STREAM = "/2/tweets/search/stream"
RULES = f"{STREAM}/rules"
SEARCH = "/2/tweets/search/recent"
JOBS = "/2/compliance/jobs"


def user(number):
    return str(1_500_000_000_000_000_001 + number)


def problem(name, **fields):
    return {"title": name.title(), "type": f"https://api.x.com/2/problems/{name}"} | fields


def user_object(account, username, fields):
    extra = {"description": f"All about {username}", "public_metrics": {"followers_count": 12, "tweet_count": 3}}
    basic = {"id": account, "username": username.title(), "name": f"The {username}"}
    return basic | {name: value for name, value in extra.items() if name in fields}


class Storage(HttpServer):
    """Another host, which takes a compliance job's ids and serves its results. Its addresses are signed."""

    def __init__(self, api):
        super().__init__()
        self.api = api

    def answer(self, request):
        if "Authorization" in request.headers:
            request.reply(400, b"<Error><Code>InvalidArgument</Code></Error>")
        else:
            self.api.transfer(request)


class XApi(HttpServer):
    """Each of `talkers` posts ten times a second."""

    def __init__(self, talkers):
        super().__init__()
        self.talkers, self.published, self.handles = talkers, [], {}
        self.rules, self.changes, self.requests = {}, [], []
        self.max_rules, self.rule_length, self.page = 1000, 1024, 3
        self.banned = set()  # accounts that no rule may name
        self.all_or_nothing = False
        self.refusals = {}  # route: HTTP status
        self.capped_until = None  # the day on which the account's spending cap is reset
        self.stalled = False
        self.billed = 0
        self.searchable, self.searches = [], []  # posts, oldest first, each with its time and any original; queries
        self.users_billed = set()
        self.compliance = {}  # a post's id: its action and reason
        self.jobs, self.job_outcome = {}, "complete"
        self.storage = Storage(self)
        self.transfers_at = self.storage.url  # X has used another host without the token, and its own with it
        self._stream_query = {}
        self._lines = None  # of the open stream
        self._ids = itertools.count(2_100_000_000_000_000_001)
        self._lock = threading.RLock()
        threading.Thread(target=self._talk, daemon=True).start()

    def settings(self, **changes):
        return {"type": "x", "api": self.url, "daily_posts": 1_000_000} | changes

    def close(self):
        self.storage.close()
        super().close()

    @property
    def is_streaming(self):
        return self._lines is not None

    def add_rule(self, value, tag):
        rule = {"id": str(next(self._ids)), "value": value, "tag": tag}
        self.rules[rule["id"]] = rule
        return rule

    def post(self, author, text="flood", original=None, **fields):
        with self._lock:
            created = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
            data = {"id": str(next(self._ids)), "author_id": author, "text": text, "created_at": created} | fields
            terms, line = {f"from:{author}", f"to:{fields.get('in_reply_to_user_id')}"}, {"data": data}
            if original:
                data["referenced_tweets"] = [{"type": "retweeted", "id": original["id"]}]
                line["includes"] = {"tweets": [original]}
                terms.add(f"retweets_of:{original['author_id']}")
            if matching := [rule for rule in self.rules.values() if terms & set(rule["value"].split(" OR "))]:
                if self.is_streaming and "author_id" in self._stream_query["expansions"][0].split(","):
                    fields = self._stream_query.get("user.fields", [""])[0]
                    line.setdefault("includes", {})["users"] = [user_object(author, f"u{author[-3:]}", fields)]
                    self.users_billed.add(author)
                matches = [{"id": rule["id"], "tag": rule["tag"]} for rule in matching]
                self.billed += self.send(json.dumps(line | {"matching_rules": matches}, ensure_ascii=False))
            return data

    def send(self, line):
        """None cuts the connection."""
        if delivered := (lines := self._lines) is not None and not self.stalled:
            lines.put(line)
        return delivered

    def answer(self, request):
        self.requests.append((request.command, request.route, time.monotonic()))
        if (offered := request.headers["Authorization"]) != f"Bearer {TOKEN}":
            request.reply(401, {"title": "Unauthorized", "type": "about:blank", "detail": f"{offered} is wrong"})
        elif self.capped_until:
            request.reply(403, problem("credits", title="SpendCapReached", reset_date=self.capped_until))
        elif self.refusals.get(request.route) == 402:
            request.reply(402, problem("credits", title="CreditsDepleted", detail=f"for {offered}"))
        elif status := self.refusals.get(request.route):
            headers = {"x-rate-limit-remaining": 0, "x-rate-limit-reset": int(time.time())}
            request.reply(status, problem("refusal", detail=f"for {offered}"), headers)
        elif request.route == STREAM:
            self._stream(request)
        elif request.route == SEARCH:
            request.reply(*self._search({name: value for name, (value,) in request.query.items()}))
        elif request.route == RULES:
            with self._lock:
                request.reply(*(self._list(request) if request.command == "GET" else self._change(request)))
        elif request.route.endswith(("/upload", "/download")):
            self.transfer(request)
        elif request.route.startswith(JOBS):
            request.reply(*self._job(request))
        else:
            assert request.route == "/2/users/by"
            names = request.query["usernames"][0].split(",")
            if len(names) > 100 or not all(re.fullmatch(r"\w{1,15}", name) for name in names):
                request.reply(400, problem("invalid-request"))
                return
            fields = request.query.get("user.fields", [""])[0]
            found = [user_object(self.handles[name], name, fields) for name in names if name in self.handles]
            self.users_billed.update(each["id"] for each in found)
            errors = [problem("resource-not-found", value=name) for name in names if name not in self.handles]
            request.reply(200, {key: value for key, value in (("data", found), ("errors", errors)) if value})

    def transfer(self, request):
        job = self.jobs[request.route.split("/")[-2]]
        if request.query.get("token") != ["signed"]:
            request.reply(403, b"")
        elif request.command == "PUT":
            assert request.headers["Content-Type"] == "text/plain"
            job.update(ids=request.content.decode().split(), status="in_progress")
            request.reply(200, b"")
        else:
            found = [{"id": post} | self.compliance[post] for post in job["ids"] if post in self.compliance]
            request.reply(200, "".join(f"{json.dumps(line)}\n" for line in found).encode())

    def _job(self, request):
        """A job is in progress when it is first asked about, and over the next time."""
        if request.command == "POST":
            if any(job["status"] in ("created", "in_progress") for job in self.jobs.values()):
                return 409, problem("conflict")
            name = str(next(self._ids))
            urls = {
                f"{way}_url": f"{self.transfers_at}{JOBS}/{name}/{way}?token=signed" for way in ("upload", "download")
            }
            self.jobs[name] = {"id": name, "type": request.body["type"], "status": "created"} | urls
            return 200, {"data": self.jobs[name]}
        job = self.jobs[request.route.rpartition("/")[2]]
        shown = {key: value for key, value in job.items() if key != "ids"}
        if request.command == "DELETE":
            job["status"] = "failed"
        elif job["status"] == "in_progress":
            job["status"] = self.job_outcome
        return 200, {"data": shown}

    def _search(self, asked):
        """Newest first. It refuses a period that is over seven days old, or that ends in the last moment."""
        self.searches.append(asked)
        start, end = (datetime.fromisoformat(asked[name]).timestamp() for name in ("start_time", "end_time"))
        size, skipped = int(asked["max_results"]), int(asked.get("next_token", 0))
        if len(asked["query"]) > 512 or not (10 <= size <= 100 and time.time() - 7 * 86400 < start < end < time.time()):
            return 400, problem("invalid-request")
        groups = [re.findall(r'"(.*?)"', group) for group in asked["query"].split(" OR ")]
        found = [
            (data, original)
            for moment, data, original in reversed(self.searchable)
            if start <= moment < end and any(all(term in data["text"] for term in group) for group in groups)
        ]
        page = found[skipped : skipped + size]
        originals = [original for _, original in page if original]
        self.billed += len(page) + len(originals)
        more = {"next_token": str(skipped + size)} if skipped + size < len(found) else {}
        body = {"data": [data for data, _ in page], "includes": originals and {"tweets": originals}}
        return 200, {key: value for key, value in body.items() if value} | {"meta": {"result_count": len(page)} | more}

    def _list(self, request):
        start, rules = int(request.query.get("pagination_token", [0])[0]), list(self.rules.values())
        more = {"next_token": str(start + self.page)} if start + self.page < len(rules) else {}
        return 200, {"meta": more} | ({"data": rules[start : start + self.page]} if rules else {})

    def _change(self, request):
        assert not request.query, "neither delete_all nor dry_run is ever needed"
        if "delete" in request.body:
            self.changes += [("delete", self.rules.pop(rule)["value"]) for rule in request.body["delete"]["ids"]]
            return 200, {"meta": {"summary": {"deleted": 1}}}
        accepted, errors = [], []
        for rule in request.body["add"]:
            value = rule["value"]
            terms = [re.fullmatch(r"(?:from|to|retweets_of):(\w+)", term) for term in value.split(" OR ")]
            if len(value) > self.rule_length or not all(term and term[1] not in self.banned for term in terms):
                errors.append(problem("invalid-rules", value=value, details=[f"{value} is wrong"]))
            elif any(value == other["value"] for other in self.rules.values()):
                errors.append(problem("duplicate-rules", value=value))
            elif len(self.rules) + len(accepted) >= self.max_rules:
                errors.append(problem("rule-cap", value=value))
            else:
                accepted.append(rule)
        added = [] if errors and self.all_or_nothing else [self.add_rule(**rule) for rule in accepted]
        self.changes += [("add", rule["value"]) for rule in added]
        body = {"meta": {"summary": {"created": len(added)}}, "data": added, "errors": errors}
        return 200 if errors else 201, {key: value for key, value in body.items() if value}

    def _stream(self, request):
        assert {"author_id", "created_at"} <= set(request.query["tweet.fields"][0].split(","))
        if not self.rules:
            request.reply(409, problem("no-rules"))
            return
        if self._lines is not None:
            request.reply(429, problem("streaming-connection", connection_issue="TooManyConnections"))
            return
        self._stream_query = request.query
        self._lines = lines = queue.SimpleQueue()
        request.close_connection = True
        try:
            request.send_response(200)
            request.send_header("Transfer-Encoding", "chunked")
            request.end_headers()
            while not self.stopping.is_set() and not hung_up(request.connection):
                try:
                    line = lines.get(timeout=0.02)
                except queue.Empty:
                    if self.stalled:
                        continue
                    line = ""  # a keep-alive
                if line is None:
                    return
                content = f"{line}\r\n".encode()
                for piece in filter(None, (content[:40], content[40:])):  # chunks are not lines
                    request.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        finally:
            self._lines = None

    def _talk(self):
        for turn in itertools.count():
            for author in self.talkers[turn % 4 :: 4]:
                moment = now()
                self.published.append(Published(self.post(author)["id"], author, moment))
            if self.stopping.wait(0.025):
                return


def hung_up(connection):
    return bool(select.select([connection], [], [], 0)[0])
