"""Each source through `earshot up` and a real broker, meeting one failure after another."""

import json
import signal
import time
import uuid
from collections import Counter
from contextlib import closing, contextmanager

import msgspec
import pandas as pd
import pyarrow.parquet as pq
import pytest

from pipeline.broker import clients
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory
from tests.pipeline.connectors.appview import HIDDEN
from tests.pipeline.connectors.feed import Feed
from tests.pipeline.connectors.jetstream import GATE, Network, did, link_card
from tests.pipeline.connectors.rig import Sealed
from tests.pipeline.connectors.serving import now
from tests.pipeline.connectors.xapi import STREAM, TOKEN, XApi, user
from tests.pipeline.studies import (
    control_sets,
    follow_sets,
    part_of,
    processes_of,
    read_topic,
    rows_of,
    running,
    summary_of,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import earshot
from transforms.windows.wire import Seal

pytestmark = pytest.mark.kafka

K, WINDOW = 3, 2


def microseconds(moment):
    return round(moment.timestamp() * 1e6)


class Study(Sealed):
    def __init__(self, folder, broker, source, seeds):
        self.folder, self.run, self.log, self._broker = folder, folder / "run", folder / "up.log", broker
        (folder / "seeds.txt").write_text("\n".join(seeds))
        settings = {"k": K, "window": f"{WINDOW}s", "policy": "random", "keywords": ["flood"], "seeds": "seeds.txt"}
        self.path = write_study(folder, broker, source, **settings)
        self._seals, self._reader = [], None

    @property
    def seals(self):
        for records in self._reader.poll(0).values() if self._reader else []:
            firsts = [record.value for record in records if record.partition == 0 and b'"seal"' in record.key]
            self._seals += [msgspec.json.decode(value, type=Seal) for value in firsts]
        return self._seals

    @contextmanager
    def up(self):
        with self.log.open("w") as log, running("up", self.path, stdout=log, stderr=log) as process:
            wait_for(lambda: process.poll() is not None or "Capturing into" in self.log.read_text(), "the start")
            assert process.poll() is None, self.log.read_text()
            with closing(clients.consumer(self._broker, topics_of(self.path).posts)) as self._reader:
                wait_for(self.spans, "the first set")
                yield process
                process.send_signal(signal.SIGINT)
                assert process.wait(240) == 0, self.log.read_text()
                wait_for(lambda: self.seals[-1].final, "the last seal", 30)
            self._reader = None

    def wait_until_well(self):
        moment = now()

        def is_well(seal):
            end = (seal.window + 1) * WINDOW * 10**6 - 1
            return end > moment and len(self.watched_at(end)) >= K and all(gap.end < end for gap in seal.gaps)

        wait_for(lambda: is_well(self.seals[-1]), "a full set", 90)

    def empty_the_set(self, accounts):
        give_order(str(self.run), "exclude", accounts, self.seals[-1].window + 2)
        wait_for(lambda: not (self.seals[-1].watched or self.seals[-1].gaps), "an empty window", 90)

    def assert_true(self, published, margin):
        """The run directory says what the seals said, and they said what happened."""
        assert "Traceback" not in self.log.read_text()
        posts, exposure = rows_of(self.run, "posts"), rows_of(self.run, "exposure")
        assert set(Counter(post["id"] for post in posts).values()) == {1}
        self.assert_complete(published, [post["id"] for post in posts], margin)
        assert not rows_of(self.run, "rejected")

        listed = [
            (microseconds(gap["start"]), microseconds(gap["end"]), gap["cause"]) for gap in rows_of(self.run, "gaps")
        ]
        assert sorted(listed) == sorted((gap.start, gap.end, gap.cause) for gap in self.gaps())
        spans = self.spans()
        for row in exposure:
            start = microseconds(row["window_start"])
            heard = sum(max(0, min(b, start + WINDOW * 10**6) - max(a, start)) for a, b in spans[row["account"]])
            assert row["seconds"] == pytest.approx(heard / 1e6)
            assert (row["reward"] is None) == (row["seconds"] < WINDOW / 2)
        assert any(row["reward"] for row in exposure)

        sets = control_sets(self._broker, self.path)
        assert len({frozenset(accounts) for accounts in sets.values()}) > 3
        assert set() in sets.values()
        for account in (account for account in spans if spans[account]):
            assert spans[account][0][0] >= min(window for window in sets if account in sets[window]) * WINDOW * 10**6


def everything_stored(folder, broker, study):
    """Parquet and Kafka compress, so their contents are read out."""
    for path in (path for path in folder.rglob("*") if path.is_file()):
        yield str(pq.read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes())
    topics = topics_of(study)
    for topic in (topics.posts, topics.control, topics.results, topics.leases):
        yield from (f"{record.key} {record.value}" for record in read_topic(broker, topic))


def test_bluesky(broker, tmp_path):
    accounts = [did(f"user{number}") for number in range(8)]
    with closing(Network(accounts)) as network:
        network.api.add_account(accounts[0], "heron.example.org")
        study = Study(tmp_path, broker, network.settings(patience=2, catch_up=6), ["@Heron.example.org", *accounts[1:]])

        def refuse(status):
            for host in network.hosts:
                host.refusal = status
                if status:
                    host.drop()

        with study.up():
            study.wait_until_well()
            deleted = [network.create(account, text="flood, in error") for account in accounts]
            for uri in deleted:
                network.delete(uri)
            deleted_at = now()
            for host in network.hosts:
                host.drop()
            study.wait_until_well()
            silent = wait_for(lambda: next((host for host in network.hosts if host.subscribers), None), "a host", 30)
            silent.stalled = True
            study.wait_until_well()
            silent.stalled = False
            assert f"{silent.url} sent nothing for 2s" in study.log.read_text()

            connector = part_of(study.path, "capture")
            connector.suspend()  # for longer than catch_up, as a closed laptop is
            for host in network.hosts:
                host.drop()
            time.sleep(7)
            connector.resume()
            study.wait_until_well()
            assert not study.failures()

            refuse(503)
            time.sleep(1)
            network.oldest = now()
            refuse(None)
            study.wait_until_well()
            refuse(429)
            refused_at = now()
            study.wait_for_gap("HTTP 429")
            refuse(None)
            study.wait_until_well()
            study.empty_the_set(accounts)
            wait_for(lambda: not any(host.open for host in network.hosts), "every connection to close", 10)

    study.assert_true(network.published, 5000)
    assert len(study.failures()) <= 3  # one host or both may be named
    assert study.gaps("cursor had expired")[-1].end >= network.oldest
    assert study.gaps("HTTP 429")[0].start <= refused_at + 5000
    assert {row["id"] for row in rows_of(study.run, "deletions")} & set(deleted)
    # The set may change between a post and its deletion, and a filtered stream tells only of those still followed.
    kept = {row["author"] for row in rows_of(study.run, "posts") if row["id"] in deleted}
    assert not kept & set(study.watched_at(deleted_at))
    assert all(0 < len(each.dids) <= K or each.collections == [GATE] for each in network.subscriptions())


def test_a_bluesky_study_from_a_topic_to_named_sources(broker, tmp_path):
    news, storms, shy, fan, cook = (did(name) for name in ("news", "storms", "shy", "fan", "cook"))
    with closing(Network([cook])) as network:
        network.saying = "A secret recipe"
        network.api.add_account(news, "rivernews.example.org", displayName="River News", followersCount=900)
        network.api.labels[shy] = [HIDDEN]
        network.api.refusals["getProfiles"] = 429
        path, run = tmp_path / "flood.toml", tmp_path / "flood-run"
        earshot("init", path, "--source", "bluesky", "--keywords", "flood", "--k", 3, "--window", f"{WINDOW}s")
        local = f"hosts = {[host.url for host in network.hosts]}\napi = {network.api.url!r}\npatience = 3\n"
        text = path.read_text().replace("[source]\n", f"[source]\n{local}")
        text = text.replace("[kafka]\n", f'[kafka]\nservers = "{broker.servers}"\n')
        path.write_text(f'name = "test-{uuid.uuid4().hex[:8]}"\nout = "flood-run"\n{text}')
        cards = []

        def chatter():
            cards.append(network.create(news, text="", embed=link_card("Flood destroys 200 homes")))
            network.create(news, text="Our office is shut today")
            network.create(shy, text="The flood is at my door")
            network.create(storms, text="#StormSurge at the harbour")
            network.repost(fan, cards[-1])

        def until(condition, what):
            def attempt():
                assert process.poll() is None, log.read_text()
                chatter()
                time.sleep(0.3)
                return windows_archived(run) and condition()

            wait_for(attempt, what)

        def rows(table, **wanted):
            stored = RunDirectory(str(run)).read(table).to_pylist()
            return [row for row in stored if wanted.items() <= row.items()]

        log = tmp_path / "up.log"
        with log.open("w") as output, running("up", path, stdout=output, stderr=output) as process:
            until(lambda: rows("posts", text="Our office is shut today"), "the link-card account's whole timeline")
            assert not rows("profiles")
            network.api.refusals.clear()
            until(lambda: rows("profiles", handle="rivernews.example.org"), "its name")
            until(lambda: rows("profiles", account=shy), "the label")
            assert not rows("posts", author=storms)

            path.write_text(path.read_text().replace('["flood"]', '["flood", "surge"]').replace("k = 3", "k = 4"))
            earshot("amend", path)
            until(lambda: any(len(chosen) == 4 for chosen in control_sets(broker, path).values()), "the amended set")
            for each in processes_of(path):
                each.kill()
        before = control_sets(broker, path)

        with log.open("a") as output, running("up", path, stdout=output, stderr=output) as process:
            until(lambda: rows("posts", author=storms, why="followed"), "the new topic's account")
            until(lambda: summary_of(run)["last_window"] > max(before), "windows after the kill")
            process.send_signal(signal.SIGINT)
            assert process.wait(240) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
        assert before.items() <= control_sets(broker, path).items()
        assert before.items() <= follow_sets(run).items()
        assert {row["setting"] for row in rows("amendments")} >= {"k", "keywords"}
        ids = [row["id"] for row in rows("posts")]
        assert len(ids) == len(set(ids))
        assert all(row["on_topic"] and row["text"] == "" for row in rows("posts") if row["id"] in cards)
        assert not any("secret recipe" in content for content in everything_stored(tmp_path, broker, path))

        withdrawn = rows("posts", kind="repost", on_topic=True)[0]["original"]
        del network.api.records[withdrawn]
        assert ": 2 removed" in earshot("recheck", path, "--older-than", "1s").stdout
        assert not rows("posts", id=withdrawn) + rows("posts", original=withdrawn)

    earshot("export", path, "--format", "csv", "--out", tmp_path / "tables")
    sources = pd.read_csv(tmp_path / "tables" / "sources.csv").set_index("account")
    assert list(sources.loc[news, ["handle", "name"]]) == ["rivernews.example.org", "River News"]
    assert sources.loc[storms, "handle"] == "storms.example.org"
    report = (run / "report.html").read_text()
    assert "@rivernews.example.org" in report
    for text in (report, *(file.read_text() for file in (tmp_path / "tables").iterdir())):
        assert not any(trace in text for trace in (shy, "shy.example.org", "at my door"))


def test_x(broker, tmp_path, monkeypatch):
    if -time.time() % 86400 < 600:
        pytest.skip("the budget would be renewed during the test, at midnight UTC")
    monkeypatch.setenv("X_BEARER_TOKEN", TOKEN)
    accounts, budget = [user(number) for number in range(6)], 20_000
    with closing(XApi(accounts)) as api:
        api.handles = {"heron": accounts[0]}
        foreign = api.add_rule(f"from:{user(99)}", "someone else's")
        study = Study(tmp_path, broker, api.settings(patience=1.0, daily_posts=budget), ["@Heron", *accounts[1:]])
        with study.up():
            study.wait_until_well()
            api.send(None)
            study.wait_for_gap("dropped the connection", since=1)
            study.wait_until_well()
            api.stalled, stalled_at = True, now()
            api.refusals[STREAM] = 429
            study.wait_for_gap("HTTP 429")
            api.stalled, api.refusals = False, {}
            study.wait_until_well()

            for account in accounts:
                first = api.post(account, "flood, in error")["id"]
                api.post(account, "flood, corrected", edit_history_tweet_ids=[first, f"9{first}"], id=f"9{first}")
            api.banned = set(accounts[:3])
            study.wait_for_gap("X refused a rule (invalid-rules)")
            api.banned = set()
            study.wait_until_well()

            # Someone else's rule matches a post with much included, all of which is counted.
            api.send(json.dumps({"data": api.post(user(98)), "includes": {"tweets": [{}] * budget}}))
            study.wait_for_gap("the daily budget of 20,000 posts is spent")
            billed = api.billed
            study.empty_the_set(accounts)
        assert api.billed == billed
        assert list(api.rules.values()) == [foreign]

    study.assert_true(api.published, 500_000)
    assert study.gaps("sent nothing")[0].start < stalled_at + 500_000
    assert {row["text"] for row in rows_of(study.run, "posts")} == {"flood", "flood, corrected"}
    assert max(end for spans in study.spans().values() for _, end in spans) == study.gaps("budget")[0].start
    assert not any(TOKEN in content for content in everything_stored(tmp_path, broker, study.path))


def test_a_topic(broker, tmp_path):
    accounts = [f"user{number}" for number in range(8)]
    with closing(Feed(broker, accounts)) as feed:
        source = feed.settings(max_silence=2.0)
        source["kafka.servers"] = source.pop("kafka")["servers"]
        study = Study(tmp_path, broker, source, accounts)
        with study.up():
            study.wait_until_well()
            part_of(study.path, "capture").kill()
            study.wait_until_well()
            assert not study.gaps("was not running")
            feed.talkers = []
            study.wait_for_gap("no record")
            feed.talkers = accounts
            study.wait_until_well()
            study.empty_the_set(accounts)
    study.assert_true(feed.published, 0)
