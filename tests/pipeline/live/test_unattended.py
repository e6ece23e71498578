"""A study that is left alone keeps running, and says when it cannot: in `status`, and at a server of the test's own."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pipeline.broker import jvm
from pipeline.cli import terminal
from pipeline.connectors import remote
from pipeline.connectors.registry import load_study
from pipeline.live.checks import check_study
from pipeline.live.monitoring import Alerts
from pipeline.results.status import leave_sign
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError
from tests.pipeline.connectors.conftest import only_loopback  # noqa: F401 (a fixture)
from tests.pipeline.connectors.jetstream import Network, did
from tests.pipeline.runs import Live, post, watch
from tests.pipeline.studies import rows_of, running, summary_of, wait_for, windows_archived, write_study
from tests.support import ROOT, earshot

SECRET = "s3cret-path"
ALERTS = '[alerts]\nto_env = "ALERT_TO"\nping_env = "ALERT_PING"\nafter = "1s"\n'
TALKERS = [did("ann"), did("bob")]


@pytest.fixture
def inbox(monkeypatch):
    """A server that keeps the alerts and counts the pings, whose addresses are put in the environment."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.pings += 1
            self.answer()

        def do_POST(self):
            alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.alerts.append(f"{alert['title']}. {alert['message']}")
            self.answer()

        def answer(self):
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts, server.pings, server.status = [], 0, 200
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        monkeypatch.setenv("ALERT_TO", f"json://127.0.0.1:{server.server_port}/{SECRET}")
        monkeypatch.setenv("ALERT_PING", f"http://127.0.0.1:{server.server_port}/{SECRET}")
        yield server
        server.shutdown()


@pytest.fixture
def network():
    with closing(Network(TALKERS)) as network:
        yield network


class Study:
    """A study of two accounts on a local Bluesky."""

    def __init__(self, folder, broker, network, inbox, log):
        (folder / "seeds.txt").write_text("\n".join(TALKERS))
        settings = {"k": 2, "window": "2s", "keywords": ["flood"], "seeds": "seeds.txt", "policy": "random"}
        self.path = write_study(folder, broker, network.settings(patience=5), **settings)
        self.path.write_text(self.path.read_text() + ALERTS)
        self.run, self.log, self._network, self._inbox = folder / "run", log, network, inbox

    @contextmanager
    def up(self, **options):
        with self.log.open("a") as log, running("up", self.path, stdout=log, stderr=log, **options) as self.process:
            yield self.process

    def status(self, expect):
        return json.loads(earshot("status", self.path, "--json", "--grace", 600, expect=expect).stdout)

    def wait_for_alert(self, words):
        """The next alert must have these words, and be the only one."""

        def has_come():
            assert self._inbox.alerts or self.process.poll() is None, self.log.read_text()
            return self._inbox.alerts

        (alert,) = wait_for(has_come, f"an alert of {words!r}")
        assert words in alert, self.log.read_text()
        self._inbox.alerts.clear()

    def wait_until_stored(self):
        """Until a post written now is in the run."""
        published = len(self._network.published)
        latest = wait_for(lambda: self._network.published[published:], "a post")[0]

        def is_stored():
            assert self.process.poll() is None, self.log.read_text()
            stored = (self.run / "summary.json").exists() and RunDirectory(str(self.run)).read("posts", ["id"])
            return stored and latest.id in stored["id"].to_pylist()

        wait_for(is_stored, "a new post")

    def wait_until_capturing(self):
        wait_for(lambda: windows_archived(self.run) and summary_of(self.run)["counts"]["posts"], "the first posts")
        self.wait_until_stored()

    def assert_nothing_lost(self, since, until):
        stored = [row["id"] for row in rows_of(self.run, "posts")]
        assert len(stored) == len(set(stored))
        assert {each.id for each in self._network.published[since:until]} <= set(stored)
        assert not self._inbox.alerts
        assert "Traceback" not in self.log.read_text()
        assert SECRET not in self.log.read_text()
        assert not any(SECRET.encode() in path.read_bytes() for path in self.run.rglob("*") if path.is_file())


@pytest.mark.kafka
def test_an_outage_a_hang_up_and_a_shutdown_are_told_and_only_stop_is_on_purpose(broker, network, inbox, tmp_path):
    study = Study(tmp_path, broker, network, inbox, tmp_path / "up.log")
    with study.up() as process:
        study.wait_until_capturing()
        wait_for(lambda: inbox.pings, "a ping")
        since = len(network.published)
        for host in network.hosts:
            host.refusal = 503
            host.drop()
        wait_for(lambda: inbox.alerts and "HTTP 503" in study.status(1)["explanation"], "the cause")
        study.wait_for_alert("is not capturing. The source cannot be heard")
        assert study.status(1)["state"] == "broken"
        pings = inbox.pings
        for host in network.hosts:
            host.refusal = None
        study.wait_for_alert("has recovered")
        wait_for(lambda: inbox.pings > pings, "another ping")
        study.wait_until_stored()
        until = len(network.published)
        study.wait_until_stored()

        process.send_signal(signal.SIGHUP)
        study.wait_for_alert("was interrupted")
        assert process.wait(120) == 0
    assert (shown := study.status(1))["state"] == "interrupted"
    assert "hang-up" in shown["explanation"]

    with study.up() as process:
        study.wait_for_alert("has recovered")
        process.terminate()
        study.wait_for_alert("SIGTERM")
    assert "shuts down" in study.status(1)["explanation"]

    with study.up() as process:
        study.wait_for_alert("has recovered")
        assert "has stopped" in earshot("stop", study.path).stdout
        assert study.status(0)["state"] == "stopped"
        assert process.wait(120) == 0
    study.assert_nothing_lost(since, until)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        pytest.skip("filling a disk needs the right to mount a small one")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.kafka
def test_a_full_disk_is_waited_out_with_nothing_lost(java, small_disk, network, inbox, tmp_path):
    study = Study(small_disk, None, network, inbox, tmp_path / "up.log")
    with study.up():
        study.wait_until_capturing()
        since, kafka = len(network.published), json.loads(next(small_disk.glob("*.kafka/broker.json")).read_text())
        with (small_disk / "ballast").open("ab", buffering=0) as ballast:

            def has_killed_kafka():
                with suppress(OSError):
                    os.posix_fallocate(
                        ballast.fileno(), os.fstat(ballast.fileno()).st_size, shutil.disk_usage(small_disk).free
                    )
                return not jvm.is_alive(kafka["pid"])

            wait_for(has_killed_kafka, "Kafka to die")
            study.wait_for_alert("is full")
            assert "is full" in study.status(1)["explanation"]
        (small_disk / "ballast").unlink()
        until = len(network.published)
        study.wait_for_alert("has recovered")
        study.wait_until_stored()
        earshot("stop", study.path)
    assert "is full" in study.log.read_text()
    study.assert_nothing_lost(since, until)
    earshot("verify", study.run)


WRONG_CLOCK = """
import pathlib, runpy, time
runpy.run_path({guard!r})
real, error = time.time_ns, pathlib.Path({error!r})
time.time_ns = lambda: real() + 10**9 * 7200 * error.exists()
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.mark.kafka
def test_a_wrong_clock_is_named_and_waited_out(broker, network, inbox, tmp_path, monkeypatch):
    guard = Path(os.environ["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(WRONG_CLOCK.format(guard=str(guard), error=str(fast := site / "fast")))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    study = Study(tmp_path, broker, network, inbox, tmp_path / "up.log")
    fast.touch()
    with study.up(afresh=True):
        for when in ("at the first start", "in mid-study"):
            since = len(network.published)
            fast.touch()
            study.wait_for_alert("clock is 2 h ahead")
            assert "clock is 2 h ahead" in study.status(1)["explanation"], when
            fast.unlink()
            until = len(network.published)
            study.wait_for_alert("has recovered")
            study.wait_until_stored()
        earshot("stop", study.path)
    study.assert_nothing_lost(since, until)
    assert max(row["window_start"].timestamp() for row in rows_of(study.run, "windows")) < time.time()


def test_check_compares_the_clock_with_the_date_of_any_answer_from_x(inbox, tmp_path, monkeypatch):
    monkeypatch.setenv("X_BEARER_TOKEN", "dummy")
    monkeypatch.setattr(remote, "present", lambda: time.time_ns() // 1000 - 600 * 10**6)
    source = {"type": "x", "api": f"http://127.0.0.1:{inbox.server_port}"}
    study = load_study(str(write_study(tmp_path, None, source, keywords=["flood"], daily_posts=10)))
    finding = next(each for each in check_study(study) if each.part == "source")
    assert finding.verdict == "problem"
    assert "clock is 10 min behind" in finding.text


def alerting(live):
    live.study.write_text(live.study.read_text() + ALERTS.replace('"1s"', '"5m"'))
    return Alerts(load_study(str(live.study)))


def test_a_trouble_is_told_once_it_has_lasted_and_again_if_nobody_was_reached(inbox, tmp_path):
    live = Live(tmp_path, ["a"]).window([post("1", "a")], [watch("a", 0.1)])
    alerts = alerting(live)
    leave_sign(live.run, "study")
    leave_sign(live.run, "source", trouble="It is away.")
    for now, status in [(0, 200), (299, 200), (301, 500)]:
        inbox.status = status
        alerts.look(now)
    assert (inbox.alerts, inbox.pings) == ([], 0)
    inbox.status = 200
    for now in (330, 360):
        alerts.look(now)
    leave_sign(live.run, "source")
    for now in (390, 420):
        alerts.look(now)
    assert [alert.split(" ", 4)[4][:29] for alert in inbox.alerts] == [
        "is not capturing. It is away.",
        "has recovered. Windows are ar",
    ]
    assert inbox.pings == 2


def test_a_study_that_keeps_failing_at_its_start_is_told_of_once(inbox, tmp_path):
    live = Live(tmp_path, ["a"]).window([post("1", "a")], [watch("a", 0.1)])
    alerting(live)
    for ended in ("an error", "an error", None):
        alerts = Alerts(load_study(str(live.study)))
        leave_sign(live.run, "study", ended=ended)
        alerts.look()
    assert [alert.split(" ", 4)[4].partition(".")[0] for alert in inbox.alerts] == ["was interrupted", "has recovered"]


def test_the_first_format_of_a_sign_is_read(tmp_path):
    live = Live(tmp_path, ["a"]).window([], [watch("a")])
    shutil.copy(ROOT / "tests" / "stored" / "study-1.sign", live.path / "state" / "study.sign")
    assert "by a signal to terminate" in earshot("status", live.path, expect=1).stdout


def test_a_filling_disk_is_foretold(inbox, tmp_path, monkeypatch):
    live = Live(tmp_path, ["a"])
    for _ in range(4):
        live.window([], [watch("a")])
    alerts, usage = alerting(live), shutil.disk_usage(tmp_path)
    an_hour = json.loads(earshot("status", live.path, "--json").stdout)["disk"]["used_bytes"]
    assert (
        an_hour == int(subprocess.check_output(["du", "-sB1", live.path]).split()[0]) - live.path.stat().st_blocks * 512
    )
    for days, expect in [(2, 1), (2, 1), (30, 0)]:
        free = an_hour * 24 * days
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(total=2 * free, free=free))
        assert f"lasts {days} days" in earshot("status", live.path, expect=expect).stdout
        alerts.look()
    assert ["filling its disk" in inbox.alerts[0], "room again" in inbox.alerts[1], len(inbox.alerts)] == [
        True,
        True,
        2,
    ]


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("ALERT_TO", "", "is not set"),
        ("ALERT_TO", f"nonsense://{SECRET}", "Apprise cannot use"),
        ("ALERT_PING", f"127.0.0.1/{SECRET}", "begins with https://"),
    ],
)
def test_an_address_that_cannot_work_is_refused_without_being_shown(
    variable, value, complaint, inbox, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(EarshotError, match=complaint) as raised:
        alerting(Live(tmp_path, ["a"]))
    assert SECRET not in f"{raised.value} {caplog.text}"


def test_a_study_file_cannot_hold_an_address(tmp_path):
    study = write_study(tmp_path, None, {"type": "external"}, keywords=["flood"])
    study.write_text(f'{study.read_text()}[alerts]\nto_env = "slack://{SECRET}"\n')
    said = earshot("service", study, expect=2).stderr
    assert "names of environment variables" in said
    assert SECRET not in said


def test_a_killed_study_is_interrupted_at_once_until_it_is_stopped_on_purpose(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    killed, well = (Live(tmp_path / name, ["a"]).window([], [watch("a")]) for name in "ab")
    leave_sign(killed.run, "study")
    earshot("status", killed.path, well.path)
    sign = killed.path / "state" / "study.sign"
    sign.write_text(json.dumps(json.loads(sign.read_text()) | {"born": -60}))  # its number has gone to this process
    shown = json.loads(earshot("status", killed.path, well.path, "--json", expect=1).stdout)
    assert [each["state"] for each in shown] == ["interrupted", "quiet"]
    assert "quiet" in earshot("status", tmp_path / "absent", well.path, expect=2).stdout
    assert "was not running" in earshot("stop", killed.study).stdout
    assert "stopped on purpose" in earshot("status", killed.path).stdout


def test_a_study_from_a_topic_is_not_broken_while_it_finds_its_first_accounts(tmp_path):
    assert "starting" in earshot("status", Live(tmp_path, discover="topic").window().window().path).stdout


def test_the_unit_passes_systemds_own_check(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not on the PATH")
    (folder := tmp_path / 'my "100%" $tudy').mkdir()
    study = write_study(folder, None, {"type": "external"}, name="flood", keywords=["flood"])
    (unit := tmp_path / "earshot-flood.service").write_text(earshot("service", study, "--runner=flink").stdout)
    done = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert r'my \"100%%\" $$tudy/study.toml" "--runner=flink"' in unit.read_text()
    assert "loginctl enable-linger" in unit.read_text()


def test_progress_is_reported_when_redirected(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "REPORT_SECONDS", 0.01)
    with terminal.progress_bars("reading", "playing") as show:
        show({"reading": 0.5})
        wait_for(lambda: "reading 50%, playing 0%" in capsys.readouterr().err, "a line")
