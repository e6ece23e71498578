"""Run a source through the real capture loop, and hold what it sealed against what the platform published."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import force_setattr, replace

from pipeline.config.settings import Settings
from pipeline.connectors.capture import Capture
from pipeline.connectors.registry import open_source
from pipeline.connectors.source import SourceContext, rules_told
from pipeline.connectors.topics import Tail
from pipeline.live.preparation import last_watched
from policy_state.rules import Rules
from tests.pipeline.connectors.serving import now
from tests.pipeline.studies import wait_for
from transforms.parse.records import parse_record
from transforms.posts import MICROSECONDS, Post
from transforms.windows.wire import MAX_PAYLOAD_BYTES, Control, RecordKey, Seal

# These cases wait on the clock, and every run already meets them through `earshot up`.
also_through_up = pytest.mark.soak


def source_in(folder, table, k=3, resume_at=None, **more):
    return closing(open_source(table, context_in(folder, table, k, resume_at, **more)))


def context_in(folder, table=None, k=3, resume_at=None, rules=None, **more):
    told = rules_told(rules or Rules(k=k, window_seconds=1)) | more
    told["daily_posts"] = told["daily_posts"] or (table or {}).get("daily_posts")  # as a study file is read
    return SourceContext(study="flood", run=str(folder / "run"), folder=str(folder), resume_at=resume_at, **told)


class Seconds(float):
    """A window shorter than a study's may be, which makes tests quick. In microseconds it is a whole number."""

    def __mul__(self, microseconds):
        return round(float(self) * microseconds)


class Sealed:
    """Questions about `seals`."""

    def __init__(self, seals):
        self.seals = seals

    def gaps(self, naming=""):
        return [gap for seal in self.seals for gap in seal.gaps if naming in gap.cause]

    def failures(self):
        """The causes of gaps, apart from starting and stopping."""
        routine = ("had not begun", "was stopped", "not yet open")
        return {gap.cause for gap in self.gaps() if not gap.cause.endswith(routine)}

    def spans(self):
        spans = defaultdict(list)
        for group in (group for seal in self.seals for group in seal.watched):
            for account in group.accounts:
                for start, end in group.spans:
                    joined = spans[account] and spans[account][-1][1] == start
                    spans[account].append((spans[account].pop()[0] if joined else start, end))
        return spans

    def watched_at(self, moment):
        return {account for account, spans in self.spans().items() if any(a <= moment < b for a, b in spans)}

    def wait_until(self, accounts, lasting=150_000):
        """Until a moment after this call is sealed, with just these accounts watched for long enough to post."""
        moment = now()

        def ends():
            return [(seal.window + 1) * (seal.window_seconds * MICROSECONDS) - 1 for seal in self.seals[-1:]]

        def is_settled(end):
            return end > moment and self.watched_at(end) == self.watched_at(end - lasting) == set(accounts)

        wait_for(lambda: any(map(is_settled, ends())), accounts, 60)

    def wait_for_gap(self, naming, since=None):
        moment = since or now()
        wait_for(lambda: any(gap.end > moment for gap in self.gaps(naming)), f"a gap of {naming}", 60)

    def assert_complete(self, published, ids, margin):
        """Whatever an account posted while it is said to have been watched was captured.

        `margin` allows for the difference between the platform's clock and the source's.
        """
        spans = self.spans()
        due = {p.id for p in published if any(a + margin <= p.time < b - margin for a, b in spans[p.author])}
        assert due
        assert not due - set(ids)


class Rig(Sealed):
    """Stands where both topics would."""

    max_payload_bytes = MAX_PAYLOAD_BYTES

    def __init__(self, folder, window=1, **settings):
        super().__init__([])
        self.folder, self.run = folder, folder / "run"
        self.settings = Settings.of(**settings)
        force_setattr(self.settings, "rules", replace(self.settings.rules))
        force_setattr(self.settings.rules, "window_seconds", Seconds(window) if window < 1 else window)
        self.length = self.settings.rules.window_seconds * MICROSECONDS
        self.records, self.chosen = [], {}
        self.newest, self.count, self.error = None, 0, None

    @contextmanager
    def capturing(self, table, *, crash=False, **more):
        """With `crash`, the last window's records and its seal never reach Kafka. `more` goes into the context."""
        last, stop = self.seals[-1] if self.seals else None, threading.Event()
        self.tail = Tail(last, [], 0, 0)
        in_force = frozenset(last_watched(last))
        resume_at = last and (last.window + 1) * self.length
        context = context_in(self.folder, table, 3, resume_at, self.settings.rules, in_force=in_force, **more)

        def capture():
            try:
                with closing(open_source(table, context)) as source:
                    Capture(self.settings, context, source, self, self).run(stop)
            except Exception as error:
                self.error = error

        thread = threading.Thread(target=capture, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join(60)
            if self.error:
                raise self.error
        if crash and self.seals[-1].final:
            lost = self.seals.pop().window
            self.records = [(mark, raw) for mark, raw in self.records if mark.window != lost]

    def follow(self, *accounts):
        self.chosen = dict.fromkeys(accounts, now()) | self.chosen
        self.newest = Control(run="flood", window=0, accounts=list(accounts))

    def hear(self, *accounts):
        self.follow(*accounts)
        self.wait_until(accounts)

    def posts(self):
        """Each captured post, with its mark."""
        payloads = [(mark, raw) for mark, raw in self.records if mark.type == "payload" and mark.why != "notice"]
        return [(post, mark) for mark, raw in payloads for post in parse_record(raw) if isinstance(post, Post)]

    def notices(self):
        return [raw.decode() for mark, raw in self.records if mark.type == "payload" and mark.why == "notice"]

    def assert_true(self, published, margin=5000):
        ids = Counter(post.id for post, _ in self.posts())
        assert set(ids.values()) == {1}
        self.assert_complete(published, ids, margin)
        assert all(spans[0][0] >= self.chosen[account] for account, spans in self.spans().items() if spans)
        for post, mark in self.posts():
            if mark.why not in ("sampled", "matched"):
                assert any(mark.time >= self.chosen.get(account, now()) for account in (post.author, post.target))
        assert [seal.window for seal in self.seals] == list(range(self.seals[0].window, self.seals[-1].window + 1))

    def poll(self, timeout):
        time.sleep(timeout)

    def write(self, value, **mark):
        self.records.append((RecordKey(**mark), value))
        self.count += 1

    def seal(self, **fields):
        self.seals.append(Seal(count=self.count, partitions=1, sealed_at=0, **fields))
        self.count = 0


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
