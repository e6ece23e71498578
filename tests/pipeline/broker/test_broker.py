import json
import logging
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing
from datetime import timedelta

import msgspec
import psutil
import pytest
from kafka.admin import ConfigResource
from msgspec.structs import replace

from pipeline.broker import clients, jvm, lease
from pipeline.broker.clients import BrokerError, admin, consumer, producer
from pipeline.broker.local import POM, LocalBroker, reach
from pipeline.broker.topics import Topics, check_topics, ensure_topics, longest_stay
from pipeline.config.kafka import KafkaSettings
from policy_state.errors import EarshotError
from tests.pipeline.studies import wait_for
from tests.support import ROOT

kafka = pytest.mark.kafka

HOLDER = """
import sys, time
from pipeline.broker.lease import hold
from pipeline.config.kafka import KafkaSettings
from pipeline.broker.topics import Topics
with hold(KafkaSettings(servers=sys.argv[1]), Topics(sys.argv[2]), "run"):
    print("holding", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def holder(broker, topics):
    command = [sys.executable, "-c", HOLDER, broker.servers, topics.study]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "holding\n"
        yield process
        process.kill()


def values(settings, topic):
    with closing(consumer(settings, topic)) as reader:
        count = sum(reader.end_offsets(list(reader.assignment())).values())
        return [next(reader).value for _ in range(count)]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"servers": "kafka"}, "HOST:PORT"),
        ({"servers": "kafka://host:9092"}, "HOST:PORT"),
        ({"servers": "a:1", "password": "hunter2"}, "unknown field `password`"),
        ({"servers": "a:1", "sasl": "PLAIN", "username": "me"}, "password_env or password_file"),
        ({"servers": "a:1", "username": "me"}, "needs sasl"),
        ({"servers": "a:1", "tls_ca_file": "ca.pem"}, "tls = true"),
        ({"tls": True}, "need servers"),
        ({"servers": "a:1", "sasl": "OAUTHBEARER"}, "needs token_url, or else only a token"),
        ({"servers": "a:1", "sasl": "AWS_MSK_IAM"}, "needs tls"),
        ({"servers": "a:1", "scope": "kafka"}, "need sasl"),
        ({"client": {"sasl": {"jaas": {"config": "secret"}}}}, "keep secrets out"),
        ({"client": {"enable_idempotence": False}}, "guarantees"),
        ({"topic": {"retention.ms": 5}}, "use kafka.retention_days"),
        ({"partitions": 0}, ">= 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(table, complaint):
    with pytest.raises(msgspec.ValidationError, match=complaint):
        msgspec.convert(table, KafkaSettings)


@pytest.fixture
def without_java(tmp_path, monkeypatch):
    """A PATH with the usual tools, but with no Java and no Maven."""
    (tools := tmp_path / "bin").mkdir()
    for name in ("sh", "uname", "dirname", "ls", "expr", "tr", "readlink"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setattr(jvm, "java", jvm.java.__wrapped__)


def test_without_java_or_a_network_the_message_says_what_to_install(without_java, tmp_path, monkeypatch):
    monkeypatch.setattr(jvm, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(jvm, "CHANNEL", (tmp_path / "no-channel").as_uri())
    for _ in range(2):  # a fetch that failed is not taken for a finished one
        with pytest.raises(EarshotError, match=r"(?s)could not be fetched.*apt install default-jdk-headless maven"):
            LocalBroker(tmp_path / "kafka").start()


@kafka
def test_missing_java_and_maven_are_fetched(java, without_java, tmp_path, monkeypatch):
    assert jvm.java().startswith(str(jvm.user_cache_path("earshot")))
    (pom := tmp_path / "small.pom.xml").write_text(
        re.sub(r"(?s)<dependency>.*?</dependency>", "", POM.read_text(), count=1)
    )
    (tmp_path / "programs").symlink_to(jvm.user_cache_path("earshot") / "programs")
    monkeypatch.setattr(jvm, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setenv("MAVEN_OPTS", f"-Dmaven.repo.local={tmp_path / 'repository'}")  # so that it must download them
    assert list(jvm.jars(pom).glob("slf4j-simple-*.jar"))


def test_a_stored_address_with_a_login_is_read(tmp_path):
    shutil.copy(ROOT / "tests" / "stored" / "broker-2.json", tmp_path / "broker.json")
    assert LocalBroker(tmp_path).settings.password_file == str(tmp_path / "password")


def test_an_unreachable_broker_is_called_that(monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_SECONDS", 0.3)
    (port,) = jvm.free_ports(1)
    with pytest.raises(BrokerError, match=f"127.0.0.1:{port} is unreachable"):
        producer(KafkaSettings(servers=f"127.0.0.1:{port}"))


@kafka
def test_topics_take_large_messages_and_keep_their_timestamps(broker, topics):
    ensure_topics(broker, topics)
    large = os.urandom(7 << 20)
    with closing(producer(broker)) as writer, closing(consumer(broker, topics.control)) as reader:
        writer.send(topics.control, key=b"k", value=large, timestamp_ms=1234).get(30)
        record = next(reader)
        assert (record.timestamp, record.value == large) == (1234, True)
        with pytest.raises(BrokerError, match="the limit is 8,388,608 bytes"), clients.explained(broker):
            writer.send(topics.control, key=b"k", value=large * 2).get(30)
    assert len(clients.partitions_of(broker, topics.posts)) == 3


@kafka
def test_topics_that_do_not_fit_are_refused(broker, topics):
    with pytest.raises(BrokerError, match="has 3 partitions, and the study needs 5"):
        ensure_topics(replace(broker, partitions=5), topics)
    other = Topics(uuid.uuid4().hex)
    with admin(broker) as client:
        client.create_topics([other.control], wait_for_metadata=True)
    with pytest.raises(BrokerError, match=r"cleanup.policy is delete and must be compact"):
        ensure_topics(broker, other)
    with pytest.raises(BrokerError, match="no topic absent"):
        consumer(broker, "absent")
    with pytest.raises(BrokerError, match="replication factor of 3"):
        ensure_topics(replace(broker, replication=3), Topics(uuid.uuid4().hex))


@kafka
def test_a_size_limit_on_a_topic_is_refused_until_the_study_accepts_it(broker):
    topics, capped = Topics(uuid.uuid4().hex), replace(broker, topic={"retention": {"bytes": 1 << 30}})
    ensure_topics(capped, topics)
    with admin(broker) as client:
        described = client.describe_configs([ConfigResource("topic", topics.posts)])["topic"][topics.posts]
    assert described["retention.bytes"]["value"] == "1073741824"
    assert check_topics(capped, topics) == []
    with pytest.raises(BrokerError, match=r'set "retention.bytes" = 1073741824 under \[kafka.topic\]'):
        check_topics(broker, topics)


@kafka
def test_new_topics_keep_a_post_for_a_week_and_older_ones_are_taken_as_they_are(broker, topics):
    assert longest_stay(broker, topics) == timedelta(days=7 + 1)
    with admin(broker) as client:
        client.alter_configs([ConfigResource("topic", topics.results, {"retention.ms": "-1"})])
    wait_for(lambda: longest_stay(broker, topics) is None, "the new retention", 20)
    assert check_topics(broker, topics) == []


@kafka
def test_client_settings_reach_each_client_that_has_them(broker, topics):
    table = {"linger": {"ms": 77}, "client.id": "007", "request_timeout_ms": "45000", "check.crcs": False}
    settings = replace(broker, client=table, compression="none")
    with closing(producer(settings)) as writer, closing(consumer(settings, topics.posts)) as reader:
        assert [writer.config[key] for key in ("linger_ms", "client_id", "compression_type")] == [77, "007", None]
        assert [reader.config[key] for key in ("request_timeout_ms", "check_crcs")] == [45000, False]
    for table, complaint in [({"linger.sm": 1}, "Did you mean linger.ms"), ({"linger.ms": "5s"}, "whole number")]:
        with pytest.raises(BrokerError, match=complaint):
            check_topics(replace(broker, client=table), topics)


@kafka
def test_an_abandoned_producer_leaves_no_thread_behind(broker, topics):
    before = set(threading.enumerate())
    writer = producer(broker, linger_ms=60_000)
    writer.send(topics.posts, b"unsent")
    started = set(threading.enumerate()) - before
    clients.abandon(writer)
    for thread in started:
        thread.join(60)
    assert started
    assert not any(thread.is_alive() for thread in started)


def assert_needs_its_login(local):
    assert stat.S_IMODE(local.data_dir.stat().st_mode) == 0o700
    ports = json.loads((local.data_dir / "broker.json").read_text())
    (wrong := local.data_dir.with_name("wrong")).write_text("a guess")
    for port in (ports["port"], ports["controller_port"]):
        servers = f"127.0.0.1:{port}"
        with (
            pytest.raises(BrokerError, match="need a login"),
            admin(KafkaSettings(servers=servers), bootstrap_timeout_ms=500),
        ):
            pass
        with pytest.raises(BrokerError, match="wrong user name or password"):
            producer(replace(local.settings, servers=servers, password_file=str(wrong)))


@kafka
def test_a_broker_left_open_gets_a_login_and_when_killed_keeps_its_address_records_and_leases(java, tmp_path):
    folder, topics = tmp_path / "étude 1", Topics("study")
    leave = "import sys; from pipeline.broker.local import LocalBroker; LocalBroker(sys.argv[1], login=False).start()"
    subprocess.run([sys.executable, "-c", leave, folder], check=True)
    with LocalBroker(folder) as local:
        settings = local.settings
        ensure_topics(settings, topics)
        listening = [c.laddr.ip for c in psutil.Process(local.pid).net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 2
        assert_needs_its_login(local)
        with LocalBroker(folder) as guest:
            assert guest.pid == local.pid
        assert reach(KafkaSettings(), folder).password_file == settings.password_file

        with lease.hold(settings, topics, "run"):
            with closing(producer(settings)) as writer:
                for number in range(100):
                    writer.send(topics.results, b"%d" % number).get(30)
            os.kill(local.pid, signal.SIGKILL)
            while local.pid:
                time.sleep(0.01)
            local.start()
            assert local.settings == settings
            assert values(settings, topics.results) == [b"%d" % number for number in range(100)]
            with pytest.raises(EarshotError, match="already running"), lease.hold(settings, topics, "run"):
                pass
    assert reach(KafkaSettings(), folder).servers is None


@kafka
def test_a_role_has_one_holder_and_passes_on_when_it_dies(broker, topics, holder, monkeypatch):
    with pytest.raises(EarshotError, match=f"as process {holder.pid} on "), lease.hold(broker, topics, "run"):
        pass
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 3600)  # nothing below may wait for silence
    with lease.hold(broker, topics, "capture"):
        pass
    holder.kill()
    for _ in range(2):
        with lease.hold(broker, topics, "run"):
            pass


@kafka
def test_a_patient_claim_waits_for_a_live_holder_to_leave(broker, topics, holder, caplog):
    class EndTheHolder(logging.Handler):
        def emit(self, record):
            holder.send_signal(signal.SIGINT)

    log = logging.getLogger(lease.__name__)
    log.addHandler(handler := EndTheHolder())
    try:
        with caplog.at_level(logging.INFO, lease.__name__), lease.hold(broker, topics, "run", patience=600) as held:
            held.confirm()
    finally:
        log.removeHandler(handler)
    assert caplog.text.count(f"process {holder.pid} on") == 1


@kafka
def test_after_a_sleep_a_lease_is_not_trusted_until_a_heartbeat_comes_back(broker, topics, monkeypatch):
    with lease.hold(broker, topics, "run") as held:
        held.confirm()
        clock, woken = lease.steady_clock, threading.current_thread()
        # At first only this thread has woken, so no heartbeat can come between the sleep and the question.
        monkeypatch.setattr(lease, "steady_clock", lambda: clock() + 3600 * (threading.current_thread() is woken))
        assert not held.is_held()
        monkeypatch.setattr(lease, "steady_clock", lambda: clock() + 3600)
        held.confirm()


@kafka
def test_a_suspended_holder_is_succeeded_and_stops_when_it_wakes(broker, topics, holder, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 2)
    holder.send_signal(signal.SIGSTOP)
    with lease.hold(broker, topics, "run"):
        holder.send_signal(signal.SIGCONT)
        assert "took over the study" in holder.communicate(timeout=60)[1]
