import logging
import os
import signal
import uuid

import pytest

from pipeline.allocation import tune_allocation

# Before NumPy is imported: idle BLAS threads must not spin, and commands in this process get a real one's settings.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
tune_allocation()

# A shell's background jobs ignore Ctrl-C, and nohup's a hang-up. Children inherit that, and some tests send these.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
logging.getLogger("kafka").setLevel(logging.ERROR)  # it warns of every login without TLS


@pytest.fixture(scope="session")
def java():
    """For tests that start Kafka or Flink."""
    from pipeline.broker import jvm, local
    from tests.support import fetched

    fetched(lambda: jvm.java_command(local.POM, heap_mb=64))
    with pytest.MonkeyPatch.context() as patch:
        # Short-lived JVMs never earn back the optimising compiler's time, and much of the rest goes on loading classes.
        quick = "-XX:TieredStopAtLevel=1 -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
        patch.setenv("JDK_JAVA_OPTIONS", quick)
        yield


@pytest.fixture(scope="session")
def broker(java, tmp_path_factory):
    """The KafkaSettings of a real broker that all tests share, so each names its own study."""
    from pipeline.broker.local import LocalBroker

    properties = {
        "log.initial.task.delay.ms": str(10**9),  # stored samples bring records that are older than any retention
        "metadata.max.idle.interval.ms": "0",  # or it writes to its disk twice a second, even when idle
    }
    with LocalBroker(tmp_path_factory.mktemp("kafka"), login=False, properties=properties) as local:
        yield local.settings


@pytest.fixture
def topics(broker):
    """The topics of a new study on that broker."""
    from pipeline.broker.topics import Topics, ensure_topics

    topics = Topics(uuid.uuid4().hex)
    ensure_topics(broker, topics)
    return topics


def pytest_collection_modifyitems(items):
    """Begin with the files that need Flink, and then Kafka, so that no worker is left with a long one at the end."""
    needs = {(item.path, mark.name) for item in items for mark in item.iter_markers()}
    items.sort(key=lambda item: [(item.path, need) not in needs for need in ("flink", "kafka")])
