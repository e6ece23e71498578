"""Polled sources through `earshot up` and a real broker: feeds from real nginx, and Mastodon from its stand-in."""

import signal
import subprocess
import time
import uuid
from collections import Counter
from contextlib import closing, contextmanager

import pandas as pd
import pytest

from pipeline.broker.jvm import free_ports
from pipeline.store.run import RunDirectory
from tests.pipeline.connectors.asking import item, rss
from tests.pipeline.connectors.fediverse import Fediverse
from tests.pipeline.runs import files_holding
from tests.pipeline.studies import processes_of, running, wait_for, windows_archived
from tests.support import earshot
from tests.wheel import program

pytestmark = pytest.mark.kafka

NGINX = """daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{
    log_format brief '$status $uri $gzip_ratio';
    access_log {folder}/access.log brief;
    {temporary}
    limit_req_zone $server_port zone=strict:1m rate=1r/m;
    limit_req_status 429;
    server {{
        {listen}
        root {folder}/site;
        default_type application/rss+xml;
        gzip on; gzip_types application/rss+xml; gzip_min_length 1;
        location = /old {{ return 301 /moved; }}
        location = /gone {{ return 410; }}
        location = /strict {{ limit_req zone=strict; }}
        location = /stalled {{ limit_rate 1; }}
    }}
}}"""


class Nginx:
    """Serves `publish`ed items at several loopback addresses, each of which is a site of its own."""

    def __init__(self, folder):
        self.folder, self.items, (self.port,) = folder, {}, free_ports(1)
        (folder / "site").mkdir(parents=True)

    def address(self, site, name):
        return f"http://127.0.0.{site}:{self.port}/{name}"

    def publish(self, name, *titles):
        self.items[name] = [*map(item, titles), *self.items.get(name, [])]
        (self.folder / "next").write_bytes(rss(self.items[name][:20], title=f"The {name} feed"))
        (self.folder / "next").replace(self.folder / "site" / name)

    def log(self):
        return [line.split() for line in (self.folder / "access.log").read_text().splitlines()]

    @contextmanager
    def running(self):
        listen = " ".join(f"listen 127.0.0.{site}:{self.port};" for site in range(1, 7))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        (self.folder / "conf").write_text(NGINX.format(folder=self.folder, listen=listen, temporary=temporary))
        with subprocess.Popen(
            [program("nginx", "nginx"), "-e", "stderr", "-c", self.folder / "conf"], stderr=subprocess.DEVNULL
        ) as server:
            try:
                wait_for((self.folder / "pid").exists, "nginx", 30)
                yield self
            finally:
                server.terminate()


class Study:
    """What `earshot init` writes, pointed at the test's broker and servers."""

    def __init__(self, folder, broker, kind, source):
        self.folder, self.path, self.run = folder, folder / "flood.toml", folder / "run"
        earshot("init", self.path, "--source", kind, "--keywords", "flood", "--k", 10, "--window", "2s")
        text = self.path.read_text().replace("[source]\n", f"[source]\nallow_private = true\ngap = 0.05\n{source}\n")
        text = text.replace("[kafka]\n", f'[kafka]\nservers = "{broker.servers}"\n')
        self.path.write_text(f'name = "test-{uuid.uuid4().hex[:8]}"\nout = "run"\n{text}')

    @contextmanager
    def up(self):
        with (
            (self.folder / "up.log").open("a") as log,
            running("up", self.path, stdout=log, stderr=log) as self.process,
        ):
            yield self.process
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGINT)
                assert self.process.wait(240) == 0
        assert "Traceback" not in (self.folder / "up.log").read_text()

    def rows(self, table):
        return RunDirectory(str(self.run)).read(table).to_pylist() if windows_archived(self.run) else []

    def until(self, condition, what):
        def attempt():
            assert self.process.poll() is None, (self.folder / "up.log").read_text()
            time.sleep(0.2)
            return condition()

        wait_for(attempt, what)

    def until_stored(self, *texts):
        self.until(lambda: set(texts) <= {row["text"] for row in self.rows("posts")}, texts)

    def failures(self):
        return {row["failure"] for row in self.rows("exposure")}


def test_feeds(broker, tmp_path):
    nginx, study = Nginx(tmp_path / "nginx"), Study(tmp_path, broker, "feeds", "patience = 1.5")
    names = ["news", "old", "gone", "strict", "stalled", "busy"]
    feeds = {name: nginx.address(site, name) for site, name in enumerate(names, 1)}
    outlines = "".join(f'<outline text="{name}" xmlUrl="{address}"/>' for name, address in feeds.items())
    (tmp_path / "feeds.opml").write_text(f'<opml version="2.0"><body>{outlines}</body></opml>')
    for name in ("news", "moved", "strict", "stalled", "busy"):
        nginx.publish(name, f"flood at {name}")
    with nginx.running():
        checked = earshot("check", study.path).stdout
        assert "schedule will choose 10 accounts" in checked
        assert f"{feeds['gone']}: it answered HTTP 410" in checked
        with study.up() as process:
            study.until_stored("flood at news", "flood at moved", "flood at busy")
            expected = {"it answered HTTP 410", "it answered HTTP 429", "it took longer than 1.5s"}
            study.until(lambda: expected <= study.failures(), expected)
            nginx.publish("busy", *(f"burst {number}" for number in range(25)))
            study.until(lambda: any(row["account"] for row in study.rows("gaps")), "what scrolled off")

            # Killed just after an answer, when its item is most likely in the log and its cursor is not stored.
            family = processes_of(study.path)
            answered = [line[:2] for line in nginx.log()].count(["200", "/news"])
            nginx.publish("news", "flood before the kill")
            wait_for(lambda: [line[:2] for line in nginx.log()].count(["200", "/news"]) > answered, "an answer")
            time.sleep(0.4)
            for each in family:
                each.kill()
            process.wait()
        nginx.publish("moved", "lunch meanwhile")
        with study.up():
            nginx.publish("news", "flood after the kill")
            study.until_stored("flood before the kill", "lunch meanwhile", "flood after the kill")

    posts, log = study.rows("posts"), nginx.log()
    assert set(Counter(row["text"] for row in posts).values()) == {1}
    assert sum(row["text"].startswith("burst") for row in posts) == 20
    assert all(row["time"] <= row["caught"] and row["window_start"] <= row["caught"] for row in posts)
    assert all((row["reward"] is None) for row in study.rows("exposure") if row["failure"])
    assert [(row["account"], row["lost"]) for row in study.rows("gaps") if row["lost"]] == [(feeds["busy"], True)]
    assert {status for status, *_ in log} >= {"200", "301", "304", "410", "429"}
    assert any(ratio != "-" for *_, ratio in log)
    # By check, once by the study, and again only if a request failed, as one may on a busy machine.
    failed = [row["failure"] for row in study.rows("exposure") if row["account"] == feeds["old"] and row["failure"]]
    assert 2 <= Counter(path for _, path, _ in log)["/old"] <= 2 + sum("not asked" not in each for each in failed)

    assert "HTTP 410" in earshot("status", study.path).stdout
    assert "HTTP 410" in earshot("why", study.path, feeds["gone"]).stdout
    assert "The news feed" in earshot("sources", study.path).stdout
    report = (study.run / "report.html").read_text()
    assert all(part in report for part in ("from web feeds", "HTTP 410", "scrolled off", f'href="{feeds["news"]}"'))
    earshot("export", study.path, "--format", "csv", "--out", tmp_path / "tables")
    assert pd.read_csv(tmp_path / "tables" / "posts.csv")["caught"].notna().all()
    earshot("forget", study.path, feeds["busy"])
    assert not files_holding(study.run, "burst") + files_holding(study.run, "/busy")
    assert files_holding(study.run, "flood at news")


def test_mastodon(broker, tmp_path):
    with closing(Fediverse()) as servers:
        ann, bob = servers.join("ann@river.example"), servers.join("bob@lake.example")
        shy = servers.join("shy@lake.example", discoverable=False)
        study = Study(tmp_path, broker, "mastodon", f'api = "{servers.url}/{{server}}"')
        (tmp_path / "seeds.txt").write_text("@Ann@river.example\n")
        servers.post(bob, "Lunch by the lake")
        servers.post(shy, "A secret")
        servers.post(ann, boosts=servers.post(bob, "The lake is in flood"))
        servers.post(ann, "What a flood", answers=servers.post(shy, "Another secret"))
        with study.up():
            study.until_stored("Lunch by the lake")
            study.until(lambda: any("discovery" in (cause or "") for cause in study.failures()), "the refusal")
        assert {row["account"]: row["how"] for row in study.rows("accounts")} == {
            ann: "seed",
            bob: "interaction",
            shy: "interaction",
        }
        assert not files_holding(study.run, "secret")
        assert 'href="https://river.example/@ann"' in (study.run / "report.html").read_text()
        del servers.posts[bob][0]
        assert "2 removed" in earshot("recheck", study.path, "--older-than", "1s").stdout
    assert {row["text"] for row in study.rows("posts")} == {"Lunch by the lake", "What a flood"}
    earshot("forget", study.path, "@bob@lake.example")
    assert not files_holding(study.run, "Lunch") + files_holding(study.run, bob)
